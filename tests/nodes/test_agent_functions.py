"""The functions that an agent or a run may be given: instructions, validate and model."""

import anyio
import pytest

from meshflow import Agent, Budget, Crew, MeshflowError, OutputError, Task, Team, ToolCall
from meshflow.models import Price
from meshflow.testing import ScriptedModel
from tests.support.fakes import FOREVER, Talker, prompt_of, scripted
from tests.support.grammar import collect

pytestmark = pytest.mark.anyio


def as_async(fn):
    async def later(*args):
        await anyio.lowlevel.checkpoint()
        return fn(*args)

    return later


plain_or_async = pytest.mark.parametrize("form", [lambda fn: fn, as_async], ids=["plain", "async"])


def now():
    return "noon"


@plain_or_async
async def test_instructions_are_made_once_for_each_task(form):
    calls = []

    def instructions(ctx):
        calls.append((ctx.name, ctx.task))
        return f"Serve {ctx.deps}."

    agent = scripted("a", ToolCall("now"), "1", "2", tools=[now], instructions=form(instructions))
    await agent.run("one", deps="Ada")
    await agent.run("two", deps="Bo")
    systems = [request.messages[0].content for request in agent.model.requests]
    assert systems == ["Serve Ada.", "Serve Ada.", "Serve Bo."]
    assert calls == [("a", "one"), ("a", "two")]


async def test_instructions_that_are_no_text_fail_the_agent_before_any_request():
    agent = scripted("a", "Hi", instructions=lambda ctx: None)
    with pytest.raises(TypeError, match="instructions of a return must be of type str"):
        await agent.run("go")
    assert not agent.model.requests


@pytest.mark.parametrize("keyword", ["instructions", "validate"])
async def test_a_node_that_either_function_runs_is_counted_and_stopped(keyword):
    talker = Talker()

    async def fn(ctx, *value):
        await ctx.run(talker.agent("b", then=FOREVER), "think")

    async with scripted("a", "Hi", **{keyword: fn}).stream_chunks("go") as stream:
        await anyio.wait_all_tasks_blocked()
        assert talker.at_work == 1
    assert talker.at_work == 0 and stream.result.usage_by_model["function"].requests == 1


def even(ctx, value):
    if int(value) % 2:
        raise OutputError(f"{value!r} is odd")


@plain_or_async
@pytest.mark.parametrize(("output_type", "value", "said"), [(None, None, "'3'"), (int, 4, ": 3")])
async def test_validate_takes_a_reply_back_and_tells_the_model_why(form, output_type, value, said):
    agent = scripted("a", "3", "4", validate=form(even), output_type=output_type)
    stream = agent.stream_chunks("A number")
    chunks = await collect(stream)
    assert [c.content for c in chunks if c.kind in ("token", "reset")] == ["3", "", "4"]
    assert (stream.result.output, stream.result.value) == ("4", value)
    assert f"{said} is odd" in prompt_of(agent)


async def test_refusals_and_misfits_share_the_output_retries():
    agent = scripted("a", "many", "3", "4", validate=even, output_type=int)
    with pytest.raises(OutputError, match="3 is odd"):
        await agent.run("A number")
    assert len(agent.model.requests) == 2


@pytest.mark.parametrize("returned", [False, "too short"])
async def test_a_validate_that_returns_a_verdict_is_not_taken_for_a_pass(returned):
    with pytest.raises(TypeError, match="raise OutputError"):
        await scripted("a", "Hi", validate=lambda ctx, value: returned).run("go")
    assert (await scripted("a", "Hi", validate=lambda ctx, value: value).run("go")).output == "Hi"


async def test_a_function_picks_a_model_for_each_agent_as_it_was_defined():
    leader = scripted("leader")
    helper = scripted("helper", "own")
    writer = scripted("writer")
    team = Team([leader, helper], "hierarchical")
    crew = Crew([Task("a", agent=team), Task("b", agent=writer, output_type=int)])
    models = {
        id(leader): ScriptedModel(ToolCall("helper", {"task": "x"}), "led"),
        id(writer): ScriptedModel("7"),
    }
    result = await crew.kickoff(model=lambda agent: models.get(id(agent)))
    assert result.outputs == {"leader": "led", "helper": "own", "writer": "7"}


async def test_a_budget_in_dollars_looks_at_the_models_that_the_function_picks():
    priced = ScriptedModel("Hi", price=Price(input=1, output=1))
    budget, team = Budget(cost_usd=1), Team([Agent("a", model=priced), scripted("b", "Ho")])
    with pytest.raises(MeshflowError, match="needs a price"):
        await team.run("go", model=lambda agent: None, budget=budget)
    assert not priced.requests
    assert (await scripted("b").run("go", model=lambda agent: priced, budget=budget)).output == "Hi"


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (ScriptedModel, "not ABCMeta"),
        (as_async(str), "must be plain"),
        (lambda agent: 3, "not int"),
    ],
)
async def test_a_wrong_model_function_is_named(model, cause):
    with pytest.raises(TypeError, match=cause):
        await scripted("a", "Hi").run("go", model=model)
