"""Whether exporting and replaying are linear: `python -m benchmarks.recordings`.

It exits non-zero if 2,000 steps take more than 12 times the CPU of 200. With `--no-gc`, Python's
cycle collector runs only between the measurements.
"""

import gc
import statistics
import sys
import tempfile
import time
from pathlib import Path

import anyio

from meshflow import Agent, Crew, Flow, GroupChat, GroupChatManager, Task, Team, ToolCall
from meshflow.durable import Journal, Recording
from meshflow.models import Model, Reply

SIZES, LIMIT, ROUNDS = (200, 2_000), 12, 7
TEXT = "word " * 40


class Writer(Model):
    """It calls a tool until its request has `messages`."""

    name = "writer"

    def __init__(self, messages=0):
        self._messages = messages

    async def generate(self, request, emit):
        await emit(TEXT)
        is_done = len(request.messages) >= self._messages
        return Reply(tool_calls=[] if is_done else [ToolCall("read")])


async def read() -> str:
    return TEXT


def writers(count):
    return [Agent(f"a{number}", model=Writer()) for number in range(count)]


def agent(steps):
    return Agent("a", model=Writer(steps), tools=[read], max_steps=steps)


def flow(steps):
    (writer,) = writers(1)

    async def work(ctx, task):
        for _ in range(steps // 2):
            result = await ctx.run(writer, await ctx.step(read))
        return result

    return Flow(work)


def chat(steps):
    return GroupChatManager(GroupChat(writers(3), max_turns=steps))


def parallel(steps):
    return Team(writers(steps), "parallel", name="team")


def crew(steps):
    return Crew([Task("Write", agent=each, context=[]) for each in writers(steps)], name="crew")


async def measure(make, folder):
    """Returns the median CPU seconds of each size's export and replay. The sizes take turns."""
    nodes, figures = {size: make(size) for size in SIZES}, {}
    with Journal(folder / f"{make.__name__}.db") as journal:
        for size, node in nodes.items():
            await node.run("Go", journal=journal, run_id=str(size))
        for size in SIZES * ROUNDS:
            gc.collect()
            start = time.process_time()
            (exported := await journal.export(str(size))).save(folder / "run.json")
            assert len(exported.steps) >= size
            middle = time.process_time()
            result = await Recording.load(folder / "run.json").replay(nodes[size])
            figures.setdefault(size, []).append((middle - start, time.process_time() - middle))
            assert result.output == exported.output and not result.usage.requests
            del exported, result
    return [
        [statistics.median(each) for each in zip(*figures[size], strict=True)] for size in SIZES
    ]


def main():
    print(f"{'':18}{'export, save and steps':>30}{'load and replay':>30}")
    if "--no-gc" in sys.argv:
        gc.disable()
    worst = 0
    for backend in ("asyncio", "trio"):
        for make in (agent, flow, chat, parallel, crew):
            with tempfile.TemporaryDirectory() as folder:
                small, large = anyio.run(measure, make, Path(folder), backend=backend)
            pairs = list(zip(small, large, strict=True))
            cells = (f"{a * 1e3:.0f} ms, {b * 1e3:.0f} ms, {b / a:.1f}x" for a, b in pairs)
            print(f"{make.__name__:10}{backend:8}", *(f"{cell:>30}" for cell in cells), sep="")
            worst = max(worst, *(b / a for a, b in pairs))
    sys.exit(worst > LIMIT)


if __name__ == "__main__":
    main()
