"""Time an import and one agent, then tokens. Nothing is imported first, not even asyncio."""

import importlib
import sys
import time

if __name__ == "__main__":
    name, address = sys.argv[1:]
    start = time.perf_counter()
    contestant = importlib.import_module(f"{__package__}.contestants.{name}")
    jobs = contestant.build(f"{address}/1/0/v1", 1)
    built = time.perf_counter()

    import asyncio

    from benchmarks.compare import probes

    async def measure():
        await probes.read_every_token(contestant, jobs, 1)  # pays for imports that were put off
        answered = time.perf_counter()
        figures = {"import_ms": (built - start) * 1e3, "first_reply_ms": (answered - start) * 1e3}
        await probes.warm_up(contestant, address)
        probes.finish(figures | await probes.cpu(contestant, address))

    asyncio.run(measure())
