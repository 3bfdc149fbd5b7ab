import math

import anyio
import pytest

from meshflow import Agent, Budget, BudgetExceeded, Flow, MeshflowError, Team, ToolCall, Usage, tool
from meshflow.models import Fallback, Price
from meshflow.testing import ScriptedModel
from tests.support.fakes import Talker, echo, scripted
from tests.support.grammar import collect, outline

pytestmark = pytest.mark.anyio

PRICE = Price(input=1_000, output=2_000, cached_input=100)


async def test_a_request_that_would_pass_the_limit_is_not_made():
    b = scripted("b", "unused")
    stream = Team([echo("a"), b], on_error="continue").stream("go", budget=Budget(requests=1))
    chunks = await collect(stream)
    assert outline(chunks)[-3:] == ["node_cancelled b", "error a+b", "done a+b"]
    assert (stream.result.status, b.model.requests) == ("failed", [])
    assert isinstance(stream.result.error, BudgetExceeded)


async def test_endless_agents_are_stopped_within_a_token_each():
    talker, budget = Talker(), Budget(tokens=100)
    team = Team([talker.agent(name, math.inf, eager=True) for name in "abc"], "parallel")
    with pytest.raises(BudgetExceeded, match="100 tokens"):
        await team.run("go", budget=budget)
    assert 100 < budget.spent.tokens <= 103 and budget.spent.estimated


async def test_the_providers_count_is_checked_after_the_reply():
    budget, agent = Budget(tokens=100), scripted("a", ["Hi", Usage(input_tokens=500)])
    result = await agent.stream_chunks("go", budget=budget).wait()
    assert (result.status, result.outputs, budget.spent.tokens) == ("failed", {"a": "Hi"}, 500)
    assert not result.messages[-1].interrupted


async def test_one_budget_caps_many_runs():
    budget, agent, statuses = Budget(requests=7), echo("a"), []

    async def one():
        statuses.append((await agent.stream_chunks("go", budget=budget).wait()).status)

    async with anyio.create_task_group() as tasks:
        for _ in range(20):
            tasks.start_soon(one)
    assert (statuses.count("completed"), budget.spent.requests) == (7, 7)


async def test_cost_follows_the_price_and_an_exact_fit_passes():
    usage = Usage(input_tokens=100, cached_tokens=50, output_tokens=10)
    agent = Agent("a", model=ScriptedModel(["Hi", usage], ["Hi", usage], price=PRICE))
    budget = Budget(cost_usd=0.075)
    assert (await agent.run("go", budget=budget)).usage.cost_usd == pytest.approx(0.075)
    with pytest.raises(BudgetExceeded, match=r"\$0.075"):
        await agent.run("go", budget=budget)


async def test_an_unpriced_model_anywhere_fails_a_dollar_budget_before_the_first_request():
    priced = ScriptedModel("unused", price=PRICE)
    helper = Agent("c", model=Fallback(priced, ScriptedModel(name="unpriced")))
    team = Team([Agent("a", model=priced), Agent("b", model=priced, tools=[helper])])
    with pytest.raises(MeshflowError, match="needs a price for the model 'unpriced'"):
        await team.run("go", budget=Budget(cost_usd=1))
    assert priced.requests == []


async def test_a_total_with_an_unpriced_part_is_unknown():
    a = Agent("a", model=ScriptedModel("Hi", name="priced", price=PRICE))
    result = await Team([a, echo("b")]).run("go")
    assert result.usage.cost_usd is None and result.usage_by_model["priced"].cost_usd > 0


async def test_a_shield_does_not_let_a_node_spend_on():
    budget, helper = Budget(tokens=200), tool(Talker().agent("b", math.inf), shield=True)
    agent = scripted("a", ToolCall("b", {"task": "x"}), tools=[helper])
    chunks = await collect(agent.stream_chunks("go", budget=budget))
    assert [chunk.metadata["type"] for chunk in chunks if chunk.is_error] == ["BudgetExceeded"]
    assert budget.spent.tokens == 201


@pytest.mark.parametrize("how", ["tool", "thread", "flow", "flow in a flow"])
async def test_a_run_that_a_live_run_waits_for_counts_against_its_budget_too(how):
    inner, budget, own = scripted("inner", *["ok"] * 10), Budget(requests=3), Budget(requests=99)

    async def ask_often(ctx=None, task=""):
        for _ in range(10):
            await inner.run("go", budget=own)

    async def in_a_tool():
        await ask_often()

    def in_a_thread():
        for _ in range(10):
            inner.run_sync("go", budget=own)

    async def start_a_flow(ctx, task):
        await Flow(ask_often).run("go", budget=budget)

    node = {
        "tool": scripted("a", ToolCall("in_a_tool"), tools=[in_a_tool]),
        "thread": scripted("a", ToolCall("in_a_thread"), tools=[in_a_thread]),
        "flow": Flow(ask_often),
        "flow in a flow": Flow(start_a_flow),
    }[how]
    with pytest.raises(BudgetExceeded, match="3 requests"):
        await node.run("go", budget=budget)
    made = len(inner.model.requests)
    assert (made + isinstance(node, Agent), budget.spent.requests) == (3, 3)
    assert own.spent.requests == made


async def test_a_run_that_outlives_its_tool_or_follows_the_end_is_outside_the_budget():
    budget, go, later = Budget(requests=2), anyio.Event(), scripted("later", "ok", "ok")

    async def afterwards():
        await go.wait()
        await later.run("go")

    async def start():
        tasks.start_soon(afterwards)

    async with anyio.create_task_group() as tasks:
        agent = scripted("a", ToolCall("start"), "Done", tools=[start])
        await agent.run("go", budget=budget, on_end=lambda result: later.run("go"))
        go.set()
    assert (budget.spent.requests, len(later.model.requests)) == (2, 2)
