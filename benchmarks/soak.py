"""Nested runs against a hostile server, left in random ways: `python -m benchmarks.soak [RUNS]`.

The runs use each kind of connection, with a journal and without. It needs the `test` extra and
uvloop. It fails unless every run ends properly, nothing warns or logs, and tasks, descriptors,
connections and memory return to where they began.
"""

import collections
import gc
import logging
import random
import sys
import tempfile
import time
import warnings
from functools import partial

import anyio

from benchmarks import server
from benchmarks.gauges import ask_server, descriptors, resident_bytes
from meshflow import (
    Agent,
    Connections,
    Crew,
    Flow,
    GroupChat,
    GroupChatManager,
    ModelError,
    Task,
    Team,
)
from meshflow.durable import Journal
from meshflow.models import Fallback, OpenAIChat
from tests.support import leaving
from tests.support.fakes import Outcome, Witness, live_tasks

WORKERS = 20
WARM_UP = 1000
JOURNALED = 0.25
SLACK_BYTES = 8_000_000
LOOPS = {
    "asyncio": {"backend": "asyncio"},
    "uvloop": {"backend": "asyncio", "backend_options": {"use_uvloop": True}},
    "trio": {"backend": "trio"},
}


def build_nodes(address):
    model = OpenAIChat("m", base_url=f"{address}/mixture/v1", stall_timeout=0.3, max_retries=1)
    a, b = Agent("a", model=model), Agent("b", model=model)
    c = Agent("c", model=Fallback(model, model, midstream=True))

    @Flow
    async def flow(ctx, task):
        await ctx.publish(task)
        return await ctx.run(Team([b, c], "race"), task)

    return [
        Team([a, Team([b, c], "parallel")]),
        Crew([Task("{task}", agent=a), Task("go", agent=flow)], process="parallel"),
        GroupChatManager(
            GroupChat([Team([a, b], "parallel", on_error="continue"), c], max_turns=2)
        ),
    ]


async def leave_after_a_while(open_stream, count, scoped):
    """Unlike the tests' ways, this lands between chunks: in a connect, a retry or a close."""
    stream = open_stream()
    with anyio.move_on_after(count * count / 2000):
        async with leaving.form(stream, scoped):
            await stream.wait()


async def stall_then_leave(open_stream, count, scoped):
    async def stall():
        await anyio.sleep(0.05)
        return True

    await leaving.read(open_stream(), scoped, count, [], stall)


WAYS = [
    *(leaving.break_and_drop, leaving.break_and_hold, leaving.call_cancel, leaving.call_aclose),
    *(leave_after_a_while, leave_after_a_while, stall_then_leave),
]


async def run_watched(leave, node, options):
    witness = Witness()
    await leave(lambda: node.stream_chunks("go", **options, **witness.hooks))
    await witness.wait()
    kinds = {chunk.metadata["type"] for chunk in witness.chunks if chunk.is_error}
    assert kinds <= {"Cancelled", "ModelError"}
    return witness.check()


async def run_unwatched(leave, node, options):
    outcome = Outcome()
    await leave(lambda: node.stream_chunks("go", on_end=outcome.on_end, **options))
    await outcome.wait()
    assert isinstance(outcome.result.error, ModelError | None)
    return outcome.result.status


async def run_many(nodes, runs, dice, journal):
    statuses, remaining = collections.Counter(), iter(range(runs))

    async def run_one():
        options = {"buffer_size": dice.choice([1, 64]), "connections": dice.choice(connections)}
        if dice.random() < JOURNALED:
            options |= {"journal": journal, "run_id": f"{dice.getrandbits(64):x}"}
        leave = partial(dice.choice(WAYS), count=dice.randint(1, 30), scoped=dice.random() < 0.5)
        run = dice.choice([run_watched, run_unwatched])
        statuses[await run(leave, dice.choice(nodes), options)] += 1

    async def work():
        for _ in remaining:
            await run_one()

    async with Connections() as usual, Connections(fast=True) as fast:
        connections = [None, usual, fast, fast]
        async with anyio.create_task_group() as tasks:
            for _ in range(WORKERS):
                tasks.start_soon(work)
    await anyio.sleep(0.5)  # for the server to notice
    return statuses


async def soak(address, runs, journal):
    def holdings():
        # Before any collection, which would close what had been left open.
        return len(live_tasks()), descriptors(), ask_server(f"{address}/open")

    nodes, dice, start = build_nodes(address), random.Random(0), time.monotonic()
    await run_many(nodes, WARM_UP, dice, journal)
    before, memory, objects = holdings(), resident_bytes(), len(gc.get_objects())
    with anyio.fail_after(900):
        statuses = await run_many(nodes, runs, dice, journal)
    after, growth = holdings(), resident_bytes() - memory
    print(f"  {dict(statuses)} in {time.monotonic() - start:.0f} s")
    print(f"  tasks, descriptors, connections: {before} before, {after} after")
    print(f"  memory {growth / 1e6:+.1f} MB, objects {len(gc.get_objects()) - objects:+}")
    return after == before and not after[2] and growth < SLACK_BYTES


def main(runs=20_000):
    complaints = []
    warnings.simplefilter("error")
    sys.unraisablehook = lambda hook: complaints.append(repr(hook.exc_value))
    logging.lastResort.emit = lambda record: complaints.append(record.getMessage())
    clean = True
    with server.running("benchmarks.hostile") as address:
        for name, options in LOOPS.items():
            print(name, flush=True)
            with tempfile.TemporaryDirectory() as folder, Journal(f"{folder}/runs.db") as journal:
                clean &= anyio.run(soak, address, runs, journal, **options)
            print(f"  warnings and log records: {len(complaints)}", *complaints[:5], sep="\n    ")
            clean &= not complaints
            complaints.clear()
    return 0 if clean else 1


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
