"""Killing the tree at one point, resuming it to its end, and judging by the outside record."""

import multiprocessing
import os
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.endings import attempt, model, witness

MOST_ATTEMPTS = 6

# Each attempt is forked from a process that has done the slow imports.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(
    """
    benchmarks.endings.attempt anyio._backends._asyncio anyio._backends._trio httpcore2 psycopg
    genai_prices mcp.client.stdio meshflow.tools.mcp._connection meshflow.tools._parameters
    meshflow._engine.durable.attempt meshflow._engine.durable.user_calls
    """.split()  # noqa: SIM905
)


def play(point="", backends=("asyncio", "asyncio"), *, location=None, broken=None):
    """Returns the record. The first backend is for the attempts up to the kill."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "record")
        place = location or str(Path(folder, "runs.db")), os.urandom(8).hex()
        with model.serving(path) as server:
            backend = backends[0]
            for number in range(1, MOST_ATTEMPTS):
                arguments = (*place, path, server.port, number, backend, point, broken)
                process = _processes.Process(target=attempt.run, args=arguments)
                process.start()
                process.join()
                # `exitcode` cannot be trusted while other threads start processes.
                events = [event for event in witness.read(path) if event["attempt"] == number]
                if was_killed(events):
                    point, backend = "", backends[1]
                elif [event["status"] for event in _having(events, "status")] != ["paused"]:
                    break
        return witness.read(path)


def _having(record, key):
    return [event for event in record if key in event]


def points_of(record):
    return sorted({event["point"] for event in _having(record, "point")})


def was_killed(record):
    return any(event["kills"] for event in _having(record, "point"))


def faults(record, unbroken):
    """What is wrong with `record`, in words."""
    work = _having(record, "stage")
    for event in work:
        earlier = [each for each in work if each["attempt"] < event["attempt"]]
        if any(event.get("request") in each.get("uses", ()) for each in earlier):
            yield f"a reply that had been used was asked for again: {event}"
        if any(each["stage"] > event["stage"] for each in earlier):
            yield f"a stage was done again after a later one: {event}"
    if len({tuple(event["order"]) for event in _having(record, "order")}) > 1:
        yield "the flow's calls returned in another order"

    last, expected = ((_having(each, "status") or [{}])[-1] for each in (record, unbroken))
    if last.get("status") != "partial" or last["result"] != expected["result"]:
        yield f"it ended with {last.get('status')}: {last.get('result')}"
        return

    def effects(events):
        # Repeats of an idempotent call are one effect if they have one key.
        done = {(e["effect"], e["stage"], e.get("key", id(e))) for e in _having(events, "effect")}
        return Counter(each[:2] for each in done)

    requests = _having(record, "request")
    told = {event["stage"] for event in requests if event["interrupted"]}
    if twice := effects(record) - effects(unbroken):
        yield f"an effect happened twice: {twice}"
    if missing := [each for each in effects(unbroken) - effects(record) if each[1] not in told]:
        yield f"an effect is missing, and the model was not told: {missing}"

    # A request is counted from just before it is sent, so a few may never have arrived.
    if not len(requests) <= last["total"] <= len(requests) + 4:
        yield f"{last['total']} requests were counted, and the server saw {len(requests)}"
    bills = _having(record, "bill")
    ended = {event["attempt"] for event in _having(record, "status")}
    unrecorded = sum(event["bill"] for event in bills if event["attempt"] not in ended)
    if sum(event["bill"] for event in bills) - last["total"] not in (0, unrecorded):
        yield f"of {last['total']} requests, on_end was told of {bills}"
