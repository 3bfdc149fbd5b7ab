"""What tools cost in a service: `python -m benchmarks.tools`. It needs the `test` extra.

It exits non-zero if a figure is past its limit.
"""

import argparse
import sqlite3
import statistics
import sys
import tempfile
import time
from contextlib import AsyncExitStack, closing, nullcontext
from functools import partial
from pathlib import Path

import anyio

from meshflow import Agent, ToolCall, tool
from meshflow.durable import Journal
from meshflow.models import AnthropicMessages, OpenAIChat, OpenAIResponses
from tests.models.wire import ENDING, OPENING, TOKEN, streamed_call
from tests.serve.desk import open_desk
from tests.support.background import Chief
from tests.support.server import Response, Server
from tests.support.steering import Store

PIECES, ROUNDS = 5000, 15
ENDED_RUNS, WAITING = 100_000, 100
MODELS = {"chat": OpenAIChat, "responses": OpenAIResponses, "messages": AnthropicMessages}
BODIES = {
    "/runs": {"task": "go"},
    "/vercel": {"messages": [{"role": "user", "parts": [{"type": "text", "text": "go"}]}]},
    "/ag-ui": {
        "threadId": "t",
        "runId": "r",
        "messages": [{"id": "1", "role": "user", "content": "go"}],
    },
}


async def compared(work, baseline, clock):
    """Returns the median seconds of each, and of their ratios. The first round is discarded."""
    rounds = []
    for _ in range(ROUNDS + 1):
        times = []
        for each in (work, baseline):
            started = clock()
            await each()
            times.append(clock() - started)
        rounds.append((*times, times[0] / times[1]))
    return [statistics.median(column) for column in zip(*rounds[1:], strict=True)]


@tool(final=True)
async def write(text: str) -> str:
    return "written"


async def pieces(protocol, route):
    """The server's threads are not counted."""
    words = [" word"] * PIECES
    replies = (
        streamed_call(protocol, "write", "c", '{"text": "', *words, '"}'),
        map(TOKEN[protocol], words),
    )

    async def read(agent):
        assert sum([1 async for _ in agent.stream_chunks("go")]) > PIECES

    async def post(ann):
        assert (await ann.call("POST", route, BODIES[route])).body.count(b"data: ") > PIECES

    async with AsyncExitStack() as stack:
        works = []
        for events in replies:
            body = b"".join([OPENING[protocol], *events, ENDING[protocol]])
            model = MODELS[protocol](
                "m", base_url=stack.enter_context(Server(Response([body]))).url
            )
            agent = Agent("a", model=model, tools=[write])
            if route:
                works.append(partial(post, await stack.enter_async_context(open_desk(agent))))
            else:
                works.append(partial(read, agent))
        piece, token, ratio = await compared(*works, time.thread_time)
    each = f"{piece / PIECES * 1e6:.1f} / {token / PIECES * 1e6:.1f} us"
    return f"a piece of arguments over a token, {route or protocol}: {each}", ratio, 1.2


def copy_run(path, run_id, count):
    """Add `count` copies of an ended run, with its entries and its answered question."""
    with closing(sqlite3.connect(path)) as database, database:
        (serial,) = database.execute(
            "SELECT serial FROM meshflow_runs WHERE id = ?", [run_id]
        ).fetchone()
        database.execute("CREATE TEMP TABLE copies (n)")
        database.executemany("INSERT INTO copies VALUES (?)", zip(range(1, count + 1)))
        for table in ("runs", "served", "questions", "entries"):
            names = [row[1] for row in database.execute(f"PRAGMA table_info(meshflow_{table})")]
            key = "serial" if table == "runs" else "run"
            values = ", ".join({key: "n", "id": "'copy ' || n"}.get(name, name) for name in names)
            few = " AND key IN ('owner', 'start')" * (table == "entries")
            database.execute(
                f"INSERT INTO meshflow_{table} SELECT {values} FROM meshflow_{table}, copies"
                f" WHERE {key} = ?{few}",
                [serial],
            )


async def approvals(folder):
    async def page(boss):
        assert len((await boss.call("GET", "/approvals")).json["approvals"]) == WAITING

    async with AsyncExitStack() as stack:
        works = []
        for count in (ENDED_RUNS, 0):
            journal = stack.enter_context(Journal(path := folder / f"{count}.db"))
            ann = await stack.enter_async_context(open_desk(Store().agent(), journal=journal))
            first, *_ = [await ann.say("refund 1", None) for _ in range(WAITING + 1)]
            await ann.approve(await ann.once(first.id, "paused"))
            await ann.once(first.id, "completed")
            await anyio.to_thread.run_sync(copy_run, path, first.id, count)
            works.append(partial(page, ann.named("boss")))
        many, none, ratio = await compared(*works, time.process_time)
    each = f"{many * 1e3:.1f} / {none * 1e3:.1f} ms"
    return f"a page of approvals among {ENDED_RUNS:,} ended runs, over none: {each}", ratio, 1.2


async def background(is_durable):
    """The calls end one at a time, so the agent is woken as often as its steps allow."""

    async def run(count):
        turn = anyio.Lock()

        @tool(background=True)
        async def work():
            async with turn:
                await anyio.lowlevel.checkpoint()

        agent = Agent("a", model=Chief([ToolCall("work")] * count), tools=[work])
        with Journal(":memory:") if is_durable else nullcontext() as journal:
            for number in range(100 // count):
                saved = {"journal": journal, "run_id": str(number)} if journal else {}
                assert (await agent.run("go", **saved)).output == f"Got {count}."

    many, few, ratio = await compared(partial(run, 100), partial(run, 10), time.process_time)
    each = f"{many * 1e4:.0f} / {few * 1e4:.0f} us"
    return (
        f"one of 100 background calls over one of 10{', journaled' * is_durable}: {each}",
        ratio,
        1,
    )


async def measure(folder):
    works = [
        *(partial(pieces, protocol, "") for protocol in MODELS),
        *(partial(pieces, "chat", route) for route in BODIES),
        partial(approvals, folder),
        *(partial(background, is_durable) for is_durable in (False, True)),
    ]
    is_over = False
    for work in works:
        name, ratio, limit = await work()
        print(f"{name}, {ratio:.2f}x (limit {limit}x)", flush=True)
        is_over |= ratio > limit
    return is_over


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=("asyncio", "trio"), default="asyncio")
    with tempfile.TemporaryDirectory() as folder:
        return anyio.run(measure, Path(folder), backend=parser.parse_args().backend)


if __name__ == "__main__":
    sys.exit(main())
