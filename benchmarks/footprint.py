"""Memory, and the time that a stop takes: `python -m benchmarks.footprint`."""

import gc
import statistics
import subprocess
import sys
import time
from contextlib import AsyncExitStack

import anyio

from benchmarks import server
from benchmarks.gauges import ask_server, resident_bytes
from meshflow import Agent, Team
from meshflow.models import OpenAIChat


def agent_at(address, habit, name="agent"):
    return Agent(name, model=OpenAIChat("bench", base_url=f"{address}/{habit}/v1"))


async def leave_at_first_token(agent):
    """Returns the time of the cancel."""
    async with agent.stream("go") as stream:
        await anext(stream)
        left = time.monotonic()
        stream.cancel()
    return left


async def open_streams(address):
    agent, count = agent_at(address, "hang"), 1000
    await leave_at_first_token(agent)
    before = resident_bytes()
    async with AsyncExitStack() as stack:
        for _ in range(count):
            stream = agent.stream("go")
            stack.push_async_callback(stream.aclose)
            await anext(stream)
        return f"{(resident_bytes() - before) / count / 1000:.0f} kB for each of {count:,} streams"


async def stop_time(address):
    agent, count = agent_at(address, "hang"), 1000
    await anyio.sleep(0.5)
    ask_server(f"{address}/closed")
    cancels = [await leave_at_first_token(agent) for _ in range(count)]
    closes = ask_server(f"{address}/closed")
    delays = [(closed - left) * 1000 for left, closed in zip(cancels, closes, strict=True)]
    median, worst = statistics.median(delays), statistics.quantiles(delays, n=100)[-1]
    return f"median {median:.2f} ms, 99th percentile {worst:.2f} ms"


async def stalled_reader(address):
    team = Team([agent_at(address, "endless", name) for name in "abcd"], "parallel")
    async with team.stream("go") as stream:
        await anext(stream)
        await anyio.sleep(1)
        before = resident_bytes()
        await anyio.sleep(5)
        return f"{(resident_bytes() - before) / 1000:+.0f} kB from the 1st second to the 6th"


async def cancelled_runs(address):
    agent, sizes = agent_at(address, "hang"), []
    for _ in range(11):
        for _ in range(2000):
            await leave_at_first_token(agent)
        sizes.append((resident_bytes(), len(gc.get_objects())))
    (before, objects_before), *_, (after, objects) = sizes
    return f"{(after - before) / 1000:+.0f} kB, {objects - objects_before:+} objects over 20,000"


MEASURES = {
    each.__name__: each for each in (open_streams, stop_time, stalled_reader, cancelled_runs)
}

if __name__ == "__main__":
    if sys.argv[1:]:
        name, address, backend = sys.argv[1:]
        print(f"{name:16}{backend:9}{anyio.run(MEASURES[name], address, backend=backend)}")
    else:
        with server.running("benchmarks.hostile") as address:
            for name in MEASURES:
                for backend in ("asyncio", "trio"):  # a new process has no freed memory to reuse
                    command = [sys.executable, "-m", __spec__.name, name, address, backend]
                    subprocess.run(command, check=True)
