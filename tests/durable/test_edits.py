"""Approvals that depend on the call, and verdicts that edit it."""

import anyio
import pytest

from meshflow import Agent, Approve, Deny, ToolCall, ToolError, tool
from meshflow._journal import queries
from meshflow.durable import RunChanged
from meshflow.middleware import Redact
from tests.serve.shop import Play, Shop, refund
from tests.support.grammar import collect

pytestmark = pytest.mark.anyio

NOTICE = '[An approver edited this call, and set {"cents": 60}. Do not undo that.]\n'


@pytest.fixture
def shop():
    return Shop()


def over_50(ctx, call):
    return call.args["cents"] > 50


def clerk(shop, *calls, needs_approval=over_50, editable=True, **settings):
    refunding = tool(shop.refund, needs_approval=needs_approval, editable=editable, **settings)
    return Agent("clerk", model=Play(list(calls or [refund(90)]), "Done."), tools=[refunding])


async def test_only_the_calls_that_the_rule_picks_wait(runs, shop):
    asked = []

    async def rule(ctx, call):
        asked.append(call.args["cents"])
        return call.args["cents"] > ctx.deps

    agent = clerk(shop, refund(50), refund(90), refund("90"), needs_approval=rule)
    paused = await runs.attempt(agent, deps=50)
    assert [call.args for call in paused.pending] == [{"cents": 90}] and shop.refunds == [50]
    assert [c.metadata["needs_approval"] for c in runs.of_kind("tool_call")] == [False, True, False]
    assert (await runs.attempt(agent, deps=1000)).pending == paused.pending
    result = await runs.approve_and_resume(agent, paused, deps=0)
    assert (result.status, shop.refunds, asked) == ("completed", [50, 90], [50, 90])


def refuse(ctx, call):
    raise ToolError("not today")


@pytest.mark.parametrize(
    ("rule", "status"),
    [(lambda *_: None, "failed"), (lambda *_: {}["x"], "failed"), (refuse, "completed")],
)
async def test_a_rule_that_gives_no_answer_lets_nothing_run(runs, shop, rule, status):
    result = await runs.attempt(clerk(shop, needs_approval=rule))
    assert (result.status, shop.refunds) == (status, []) and result.messages[2].failed


async def test_the_history_has_an_edited_call_as_it_ran_in_every_attempt(stored, shop):
    agent = clerk(shop)
    (call,) = (await stored.attempt(agent)).pending
    assert await stored.answer(call, Approve({"cents": 60}))
    first, again = await stored.attempt(agent), await stored.attempt(agent)
    for messages in (first.messages, again.messages, agent.model.requests[-1].messages):
        assert messages[1].tool_calls[0].args == {"cents": 60}
        assert messages[2].content == NOTICE + "refunded 60"
    assert shop.refunds == [60]


async def test_an_edit_that_does_not_fit_leaves_the_call_waiting(stored, shop):
    agent = clerk(shop)
    (call,) = (await stored.attempt(agent)).pending
    for misfit, why in [({"cents": "60"}, "Expected `int`"), ({}, "missing"), ({"x": 1}, "`x`")]:
        assert await stored.answer(call, Approve(misfit))
        (waiting,) = (await stored.attempt(agent)).pending
        assert why in waiting.edit_error and (waiting.id, waiting.args) == (call.id, call.args)
        assert (await stored.info()).pending == [waiting] and shop.refunds == []
    assert await stored.answer(call, Approve({"cents": 60}))
    assert (await stored.attempt(agent)).status == "completed" and shop.refunds == [60]


async def test_a_tool_that_is_not_editable_never_runs_an_edit(runs, shop):
    (call,) = (await runs.attempt(clerk(shop, editable=False))).pending
    with pytest.raises(ValueError, match="refund is not editable"):
        await runs.answer(call, Approve({"cents": 60}))
    assert await runs.answer(call, Approve({"cents": 90}))  # which changes nothing
    result = await runs.attempt(clerk(shop, editable=False))
    assert result.messages[2].content == "refunded 90"


async def test_nor_does_one_that_a_deploy_has_made_so(runs, shop):
    (call,) = (await runs.attempt(clerk(shop))).pending
    await runs.answer(call, Approve({"cents": 60}))
    (call,) = (await runs.attempt(clerk(shop, editable=False))).pending
    assert call.edit_error == "the tool is not editable" and shop.refunds == []


async def test_two_approvers_at_once_give_one_outcome(stored, shop):
    (call,), won = (await stored.attempt(clerk(shop))).pending, []

    async def edit(cents):
        if await stored.answer(call, Approve({"cents": cents})):
            won.append(cents)

    async with anyio.create_task_group() as tasks:
        for cents in (60, 70, 80):
            tasks.start_soon(edit, cents)
    await stored.attempt(clerk(shop))
    assert len(won) == 1 and shop.refunds == won


@pytest.mark.parametrize("is_durable", [False, True])
async def test_an_approver_is_asked_again_until_it_repeats_a_misfit(runs, shop, is_durable):
    async def mend(call):
        return Approve({"cents": 60 if "Expected `int`" in call.edit_error else "60"})

    async def insist(call):
        return Approve({"cents": "60"})

    keywords = runs.keywords if is_durable else {}
    with pytest.raises(ValueError, match=r"repeated an edit of refund: .*Expected `int`"):
        await clerk(shop).run("go", approve=insist, **keywords)
    chunks = await collect(clerk(shop).stream_chunks("go", approve=mend, **keywords))
    (result,) = [chunk for chunk in chunks if chunk.kind == "tool_result"]
    assert (shop.refunds, result.metadata["arguments"]) == ([60], '{"cents": 60}')


@pytest.mark.parametrize(
    ("verdict", "told"),
    [
        (Approve(), "refunded 90"),
        (Deny("too much"), "the call was denied: too much"),
        (Deny("OK"), "the call was denied"),
        ({"arguments": '{"cents": 60}'}, "the call was denied"),
    ],
)
async def test_what_an_approver_returns(shop, verdict, told):
    async def approve(call):
        return verdict

    assert (await clerk(shop).run("go", approve=approve)).messages[2].content == told


async def test_a_call_that_is_stopped_after_an_edit_is_known_as_it_ran(runs):
    async def refund(cents: int):
        stream.cancel()
        await anyio.sleep_forever()

    refunding = tool(refund, needs_approval=True, editable=True)
    agent = Agent("clerk", model=Play(ToolCall("refund", {"cents": 90})), tools=[refunding])
    (call,) = (await agent.run("go", thread="t", **runs.keywords)).pending
    await runs.answer(call, Approve({"cents": 60}))
    await (stream := agent.stream_chunks("go", thread="t", **runs.keywords)).wait()
    (turn,) = await runs.journal.turns("t")
    assert turn.transcript[1].tool_calls[0].args == {"cents": 60}
    assert turn.transcript[2].content.startswith(NOTICE + "cancelled before it finished")


async def test_an_edited_final_call_answers_without_the_notice_and_is_masked(runs, shop):
    agent, guards = clerk(shop, final=True), [Redact("777")]
    (call,) = (await runs.attempt(agent, middleware=guards)).pending
    await runs.answer(call, Approve({"cents": 777}))
    result = await runs.attempt(agent, middleware=guards)
    assert result.output == "refunded [redacted]" and shop.refunds == [777]
    assert not any("777" in f"{c.content} {c.metadata.get('arguments')}" for c in runs.chunks)


async def test_a_release_without_edits_cannot_take_the_run(runs, shop, monkeypatch):
    await runs.attempt(clerk(shop))
    monkeypatch.setattr(queries, "FENCE", "unknown")
    assert isinstance((await runs.attempt(clerk(shop))).fatal_error, RunChanged)


@pytest.mark.parametrize("arguments", [[1], '{"cents": 1}', {"cents": object()}])
async def test_an_edit_is_a_json_object(arguments):
    with pytest.raises(TypeError, match=r"^arguments"):
        Approve(arguments)
