"""Runs that are started, or closed, from inside another run."""

import anyio
import pytest

from meshflow import Agent, Flow, MeshflowError, ToolCall, tool
from meshflow.models import Model, Reply
from tests.support.fakes import FOREVER, Talker, echo, scripted
from tests.support.grammar import collect

pytestmark = pytest.mark.anyio


class CallsOnce(Model):
    """Calls its first tool, then waits for `proceed` and answers."""

    def __init__(self, proceed=anyio.lowlevel.checkpoint):
        self._proceed = proceed

    async def generate(self, request, emit):
        if request.messages[-1].role != "tool":
            return Reply(tool_calls=[ToolCall(request.tools[0].name)])
        await self._proceed()
        return Reply()


@pytest.mark.parametrize("starters_stay", [False, True])
async def test_a_chain_of_runs_that_tools_start_in_the_background_is_not_nesting(starters_stay):
    started, all_started = 1, anyio.Event()

    async def start_next():
        nonlocal started
        if started == 100:
            return all_started.set()
        started += 1
        tasks.start_soon(agent.run, "go")
        return await anyio.lowlevel.checkpoint()

    model = CallsOnce(all_started.wait) if starters_stay else CallsOnce()
    agent = Agent("a", model=model, tools=[start_next])
    async with anyio.create_task_group() as tasks:
        await agent.run("go")
    assert started == 100


async def test_a_chain_of_runs_that_flows_start_in_the_background_is_not_nesting():
    @Flow
    async def relay(ctx, task):
        if len(task) < 100:
            tasks.start_soon(relay.run, task + "x")
        lengths.append(len(task))
        await anyio.lowlevel.checkpoint()
        return ""

    lengths = []
    async with anyio.create_task_group() as tasks:
        await relay.run("x")
    assert max(lengths) == 100


async def test_runs_that_tools_wait_for_are_nesting():
    async def again():
        return (await agent.run("go")).output

    agent = Agent("a", model=CallsOnce(), tools=[again])
    with pytest.raises(MeshflowError, match="nested more than 64"):
        await agent.run("go")


@pytest.mark.parametrize("place", ["its task", "a child task", "a thread", "a nested run"])
async def test_a_shielded_tool_may_close_its_own_stream(place):
    async def close(ctx=None, task=None):
        await stream.aclose()
        return ""

    @tool(shield=True)
    async def hang_up():
        if place == "its task":
            await close()
        elif place == "a child task":
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(close)
        elif place == "a thread":
            await anyio.to_thread.run_sync(anyio.from_thread.run, close)
        else:
            await Flow(close).stream("go").wait()
        return "closed"

    stream = scripted("a", ToolCall("hang_up"), tools=[hang_up]).stream_chunks("go")
    await collect(stream)
    assert (stream.result.status, stream.result.messages[-1].content) == ("cancelled", "closed")


@pytest.mark.parametrize("shield", [False, True])
async def test_a_flow_may_close_its_own_stream(shield):
    @Flow
    async def flow(ctx, task):
        with anyio.CancelScope(shield=shield):
            await stream.aclose()
            went_on.append(True)
        return await ctx.run(echo("never"), task)

    went_on, stream = [], flow.stream("go")
    await collect(stream)
    assert (stream.result.status, stream.result.outputs) == ("cancelled", {})
    assert went_on == [True] * shield


async def test_a_task_that_a_hook_started_elsewhere_still_waits_for_the_end():
    async def close():
        await stream.aclose()
        results.append(stream.result)

    results, agent = [], Talker().agent("a", 1, then=FOREVER)
    async with anyio.create_task_group() as tasks:
        stream = agent.stream_chunks(
            "go", on_chunk=lambda c: c.is_token and tasks.start_soon(close)
        )
        await stream.wait()
    assert results == [stream.result]
