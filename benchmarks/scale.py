"""Whether a Crew's time and memory are linear in its tasks: `python -m benchmarks.scale`."""

import gc
import time
import tracemalloc

import anyio

from meshflow import Agent, Crew, Task
from meshflow.testing import FunctionModel


async def reply(request):
    for _ in range(10):
        yield "word "


def kick_off(size, backend):
    agent = Agent("worker", model=FunctionModel(reply))
    tasks = [Task(f"row {row} of {{sheet}}", agent=agent) for row in range(size)]
    crew = Crew(tasks, process="parallel", max_concurrency=50)
    result = anyio.run(crew.kickoff, {"sheet": "sales"}, backend=backend)
    assert result.usage.requests == size


def measure(size, backend):
    """CPU seconds, the best of three, and peak bytes."""
    times = []
    for _ in range(3):
        gc.collect()
        start = time.process_time()
        kick_off(size, backend)
        times.append(time.process_time() - start)
    tracemalloc.start()
    kick_off(size, backend)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return min(times), peak


if __name__ == "__main__":
    for backend in ("asyncio", "trio"):
        for size in (1_000, 10_000):
            seconds, peak = measure(size, backend)
            each = f"{seconds / size * 1e6:.0f} us and {peak / size / 1000:.1f} kB a task"
            print(f"{backend:8} {size:6,} tasks: {each}")
