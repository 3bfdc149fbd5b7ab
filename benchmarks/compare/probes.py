"""The measurements. Each runs in a fresh process of one contestant's environment."""

import asyncio
import gc
import importlib
import json
import os
import sys
import time
from pathlib import Path

AGENTS = 4
WORD = " word"  # the server's one token
BURST_TOKENS = 2000
PACED_TOKENS = 150
RATE = 50
ENDLESS = 10**8
STALL_SECONDS = 3


class Reader:
    """Counts tokens, and says to leave once it has `limit` of them."""

    def __init__(self, limit=ENDLESS):
        self.limit = limit
        self.count = 0

    async def take(self, text):
        if text == WORD:
            self.count += 1
        elif text:
            raise ValueError(f"expected one token, got {text[:80]!r}")
        return self.count >= self.limit

    def expect(self, tokens):
        if self.count != tokens:
            raise ValueError(f"read {self.count} of {tokens} tokens")


async def read_all(contestant, jobs, reader):
    # Not anyio's task group: it cancels a task repeatedly, which would spoil a peer's cleanup.
    async with asyncio.TaskGroup() as tasks:
        for job in jobs:
            tasks.create_task(contestant.read(job, reader))


async def read_every_token(contestant, jobs, tokens):
    reader = Reader()
    await read_all(contestant, jobs, reader.take)
    reader.expect(tokens)


async def microseconds_per_token(contestant, address, tokens, rate):
    jobs = contestant.build(f"{address}/{tokens}/{rate}/v1", AGENTS)
    gc.collect()
    start = time.process_time()
    await read_every_token(contestant, jobs, AGENTS * tokens)
    return (time.process_time() - start) / (AGENTS * tokens) * 1e6


async def warm_up(contestant, address):
    await microseconds_per_token(contestant, address, 50, 0)


async def cpu(contestant, address):
    return {
        "burst_us": await microseconds_per_token(contestant, address, BURST_TOKENS, 0),
        "paced_us": await microseconds_per_token(contestant, address, PACED_TOKENS, RATE),
    }


def open_replies(address):
    from benchmarks.gauges import ask_server  # here, so that `timing` does not pay for urllib

    return ask_server(f"{address}/open")


async def leftovers(contestant, address, how):
    jobs = contestant.build(f"{address}/{ENDLESS}/{RATE}/v1", AGENTS)
    before = asyncio.all_tasks()
    reader = Reader()
    timeout = asyncio.timeout(None)

    async def read():
        async with timeout:
            await read_all(contestant, jobs, reader.take)

    reading = asyncio.create_task(read())
    while reader.count < 10 * AGENTS and not reading.done():
        await asyncio.wait([reading], timeout=0.01)
    if reading.done() or open_replies(address) != AGENTS:
        raise RuntimeError(f"expected {AGENTS} replies under way before leaving: {reading}")
    if how == "break":
        reader.limit = 0
    else:
        timeout.reschedule(asyncio.get_running_loop().time())
    await asyncio.sleep(1)
    if reading.done() and not isinstance(reading.exception(), TimeoutError):
        reading.result()  # a crash must not pass for a clean stop
    return {
        f"{how}_tasks": len(asyncio.all_tasks() - before),
        f"{how}_connections": open_replies(address),
    }


def resident_megabytes():
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 1e6


async def stall(contestant, address):
    jobs = contestant.build(f"{address}/{ENDLESS}/0/v1", AGENTS)
    stalled = asyncio.Event()

    async def reader(text):
        if text:
            stalled.set()
            await asyncio.Future()

    gc.collect()
    before = resident_megabytes()
    reading = asyncio.create_task(read_all(contestant, jobs, reader))
    await stalled.wait()
    await asyncio.sleep(STALL_SECONDS - 1)
    wall, spent = time.perf_counter(), time.process_time()
    await asyncio.sleep(1)
    busy = (time.process_time() - spent) / (time.perf_counter() - wall)
    if reading.done() or open_replies(address) != AGENTS:
        raise RuntimeError(f"expected {AGENTS} replies under way during the stall: {reading}")
    return {"stall_mb": resident_megabytes() - before, "stall_cpu": busy}


def on_trio(contestant, address):
    import trio

    reader = Reader()

    async def read():
        with trio.fail_after(20):
            async with trio.open_nursery() as nursery:
                for job in contestant.build(f"{address}/100/0/v1", AGENTS):
                    nursery.start_soon(contestant.read, job, reader.take)

    try:
        trio.run(read)
        reader.expect(AGENTS * 100)
    except Exception as error:
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        return {"trio_error": f"{type(error).__name__}: {error}"}
    return {"trio_error": ""}


def finish(figures):
    print(f"\n{json.dumps(figures)}", flush=True)
    os._exit(0)  # a run that was left behind could hold up an orderly exit for ever


async def on_asyncio(contestant, address, probe, *arguments):
    await warm_up(contestant, address)
    probes = {"leftovers": leftovers, "stall": stall}
    finish(await probes[probe](contestant, address, *arguments))


if __name__ == "__main__":
    name, address, *probe = sys.argv[1:]
    contestant = importlib.import_module(f"{__package__}.contestants.{name}")
    if probe == ["trio"]:
        finish(on_trio(contestant, address))
    asyncio.run(on_asyncio(contestant, address, *probe))
