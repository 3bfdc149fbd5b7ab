"""What a tool can do through its context: report progress, and run nodes."""

import copy
import pickle
from functools import partial

import anyio
import pytest

from meshflow import Budget, BudgetExceeded, Crew, Flow, Task, ToolCall, ToolContext, Usage, tool
from meshflow.middleware import Middleware
from tests.support.fakes import FOREVER, Talker, echo, prompt_of, scripted
from tests.support.grammar import collect, kinds

pytestmark = pytest.mark.anyio


def calling(fn, **settings):
    return scripted(
        "a", ToolCall("work", id="c"), "Done", tools=[tool(fn, name="work", **settings)]
    )


class OwnContext(ToolContext):
    pass


async def report(ctx: ToolContext):
    await ctx.progress("half")


async def report_through_a_subclass(ctx: OwnContext):
    await ctx.progress("half")


def report_from_a_thread(ctx: ToolContext):
    anyio.from_thread.run(ctx.progress, "half")


@pytest.mark.parametrize("fn", [report, report_through_a_subclass, report_from_a_thread])
async def test_progress_comes_between_the_call_and_its_result_and_not_to_the_model(fn):
    agent = calling(fn)
    chunks = await collect(agent.stream_chunks("go"))
    assert kinds(chunks)[1:4] == ["tool_call", "progress", "tool_result"]
    chunk = chunks[2]
    assert (chunk.content, chunk.node_id) == ("half", 1)
    assert chunk.metadata == {"tool": "work", "call_id": "c"}
    assert "half" not in repr(agent.model.requests[-1].messages)


async def test_progress_waits_for_the_reader():
    sent = []

    async def work(ctx: ToolContext):
        while True:
            await ctx.progress("more")
            sent.append(1)

    async with calling(work).stream_chunks("go", buffer_size=8):
        await anyio.wait_all_tasks_blocked()
        assert 0 < len(sent) <= 8


async def test_a_quiet_agent_sends_no_progress():
    @Flow
    async def flow(ctx, task):
        return await ctx.run(calling(report), task, quiet=True)

    assert kinds(await collect(flow.stream("go"))) == ["done"]


async def test_a_context_ends_with_its_call_and_stays_plain_data():
    kept = []

    async def work(ctx: ToolContext):
        kept.append(ctx)

    await calling(work).run("go", deps=7)
    (ctx,) = kept
    assert pickle.loads(pickle.dumps(ctx)) == copy.deepcopy(ctx) == ToolContext(7, "c")
    for late in (partial(ctx.progress, "x"), partial(ctx.run, echo("b"), "x")):
        with pytest.raises(RuntimeError, match="the call of work has ended"):
            await late()


async def test_a_context_made_in_a_test_takes_progress_but_runs_nothing():
    await report(ToolContext(None))
    with pytest.raises(RuntimeError, match="belongs to no run"):
        await ToolContext(None).run(echo("b"), "x")


async def test_a_node_run_by_a_tool_is_loud_counted_and_under_the_runs_middleware():
    seen = []

    class Note(Middleware):
        async def model(self, ctx, request, emit, proceed):
            seen.append(ctx.name)
            return await proceed(request, emit)

    async def work(ctx: ToolContext):
        return (await ctx.run(scripted("b", "41", output_type=int), "count")).value + 1

    stream = calling(work).stream_chunks("go", middleware=[Note()])
    chunks = await collect(stream)
    assert (chunks[2].node_name, chunks[2].metadata["parent_id"]) == ("b", 1)
    assert stream.result.messages[2].content == "42"
    assert (seen, stream.result.usage.requests) == (["a", "b", "a"], 3)


@pytest.mark.parametrize("shield", [False, True])
async def test_a_node_run_by_a_tool_cannot_spend_past_the_budget(shield):
    talker, budget = Talker(), Budget(tokens=1000)

    async def work(ctx: ToolContext):
        await ctx.run(talker.agent("b", FOREVER), "talk")

    with pytest.raises(BudgetExceeded):
        await calling(work, shield=shield).run("go", budget=budget)
    assert budget.spent.tokens <= 1001 and talker.at_work == 0


@pytest.mark.parametrize("in_thread", [False, True])
async def test_leaving_stops_a_node_that_a_tool_runs(in_thread):
    talker = Talker()

    async def work(ctx: ToolContext):
        await ctx.run(talker.agent("b", then=FOREVER), "talk")

    def plain(ctx: ToolContext):
        anyio.from_thread.run(work, ctx)

    async with calling(plain if in_thread else work).stream_chunks("go") as stream:
        async for chunk in stream:
            if chunk.is_token:
                break
    assert (stream.result.status, stream.result.usage.requests, talker.at_work) == (
        "cancelled",
        2,
        0,
    )


async def test_a_tool_may_go_on_from_a_failed_node():
    async def work(ctx: ToolContext):
        failing = scripted("b", [Usage(input_tokens=5), ValueError("no")])
        return (await ctx.run(failing, "x", check=False)).status

    stream = calling(work).stream_chunks("go")
    await collect(stream)
    assert (stream.result.status, stream.result.messages[2].content) == ("partial", "failed")


async def test_a_flow_gives_a_crew_its_inputs():
    writer = scripted("writer", "Text")
    crew = Crew([Task("Write {count} lines on {topic}", agent=writer)])

    @Flow
    async def flow(ctx, task):
        with pytest.raises(TypeError, match="only a Crew takes a dict"):
            await ctx.run(writer, {"topic": task})
        result = await ctx.run(crew, {"topic": task, "count": 3})
        assert result.task_outputs[0].output == "Text"
        return await ctx.run(crew, {"topic": task})

    with pytest.raises(ValueError, match="no input for 'count'"):
        await flow.run("owls")
    assert prompt_of(writer) == "Write 3 lines on owls"
