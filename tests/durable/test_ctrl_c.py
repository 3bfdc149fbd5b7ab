"""Ctrl-C stops a durable run as it stops any other, and leaves it fit to be resumed."""

import itertools
import signal

import anyio
import pytest
import trio

from meshflow import Agent, Flow, ToolCall
from meshflow._util.host import protected
from meshflow.durable import Journal
from meshflow.models import Model, Reply
from tests.support.durable import Outbox, Runs


class Sender(Model):
    async def generate(self, request, emit):
        if request.messages[-1].role != "tool":
            return Reply(tool_calls=[ToolCall("send")])
        await emit("Over.")
        return Reply()


def errand(outbox):
    async def flow(ctx, task):
        await ctx.step(str)
        agent = Agent("a", model=Sender(), tools=[outbox.tool()])
        return await ctx.run(agent, task)

    return Flow(flow)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@pytest.mark.parametrize("lands_in", ["reader", "run"])
def test_a_run_is_resumed_after_ctrl_c_at_any_chunk(tmp_path, backend, lands_in):
    async def interrupt(runs, node, count):
        numbers = itertools.count(1)

        def press(chunk):
            if next(numbers) == count:
                signal.raise_signal(signal.SIGINT)

        hook = press if lands_in == "run" else None
        async with node.stream_chunks("go", on_chunk=hook, **runs.keywords) as stream:
            async for chunk in stream:
                if hook is None:
                    press(chunk)

    with Journal(tmp_path / "runs.db", lease=3600) as journal:  # so it must be given back
        anyio.run((unbroken := Runs(journal)).attempt, errand(Outbox()))
        for count in range(1, len(unbroken.chunks)):
            runs, outbox = Runs(journal, str(count)), Outbox()
            with pytest.raises(KeyboardInterrupt):
                anyio.run(interrupt, runs, errand(outbox), count, backend=backend)
            assert anyio.run(runs.attempt, errand(outbox), backend=backend).output == "Over."
            assert outbox.sent == ["ann"]


@pytest.mark.trio
async def test_code_that_is_imported_after_trios_first_use_is_protected_too():
    await errand(Outbox()).run("go")
    assert protected(lambda: trio.lowlevel.currently_ki_protected())()
