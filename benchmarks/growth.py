"""What many AG-UI resets and a long chat cost: `python -m benchmarks.growth`.

Every figure is for one reset or one turn, so it stays level as long as the total is linear.
"""

import gc
import tempfile
import time
import tracemalloc
from contextlib import closing

import anyio

from meshflow import Agent, Flow, GroupChat, GroupChatManager, ModelError
from meshflow._engine.stream import chunks_of
from meshflow._nodes.node import start
from meshflow._runs.view import ClientView
from meshflow.durable import Journal
from meshflow.models import Fallback, Model, Reply
from meshflow.serve._frontends.ag_ui import AgUi

WORDS = ["word "] * 20


class Talker(Model):
    """Unlike the models of `meshflow.testing`, it keeps no requests."""

    name = "talker"

    def __init__(self, words, *, fails=False):
        self._words, self._fails = words, fails

    async def generate(self, request, emit):
        for word in self._words:
            await emit(word)
        if self._fails:
            raise ModelError("cut off")
        return Reply()


async def through_ag_ui(node):
    """Returns the number of bytes sent."""
    task = {"id": "m", "role": "user", "content": "go"}
    front_end = AgUi(node.name, can_pause=False)
    order = front_end.read({"threadId": "t", "runId": "r", "messages": [task]})
    sent = 0
    async with chunks_of(run := start(node, order, {})) as stream:
        render = front_end.renderer(view := ClientView(run))
        async for chunk in stream:
            sent += len(render((0, view.chunk(chunk), "")))
    return sent


async def tokens(size):
    return await through_ag_ui(Agent("a", model=Talker(WORDS[:1] * size)))


async def resets(size):
    model = Fallback(Talker(WORDS, fails=True), Talker(WORDS), midstream=True)
    agent = Agent("a", model=model)

    @Flow
    async def flow(ctx, task):
        for _ in range(size):
            result = await ctx.run(agent, task)
        return result.output

    return await through_ag_ui(flow)


async def turns(size, **options):
    members = [Agent(name, model=Talker(["".join(WORDS)])) for name in "abc"]
    await GroupChatManager(GroupChat(members, max_turns=size)).run("go", **options)
    return 0


async def journaled_turns(size):
    """Returns the size of the journal."""
    with tempfile.TemporaryDirectory() as folder:
        path = anyio.Path(folder, "journal.db")
        with closing(Journal(str(path))) as journal:
            await turns(size, journal=journal, run_id="r")
        return (await path.stat()).st_size


def measure(work, size):
    gc.collect()
    start = time.process_time()
    written = anyio.run(work, size)
    seconds = time.process_time() - start
    tracemalloc.start()  # in a run of its own, since it slows everything down
    anyio.run(work, size)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return seconds * 1e6 / size, written / size, peak / size


def main():
    print(f"{'':24}{'CPU, us':>12}{'bytes out':>12}{'peak bytes':>12}")
    for work, sizes in [
        (tokens, (10_000, 100_000)),
        (resets, (100, 1_000)),
        (turns, (100, 1_000, 3_000)),
        (journaled_turns, (100, 1_000, 3_000)),
    ]:
        anyio.run(work, 10)  # to warm up
        for size in sizes:
            cells = (f"{figure:12,.1f}" for figure in measure(work, size))
            print(f"{work.__name__:16}{size:8,}", *cells, sep="", flush=True)


if __name__ == "__main__":
    main()
