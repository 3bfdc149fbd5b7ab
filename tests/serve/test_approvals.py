"""Edits over HTTP, and the list of the calls that wait."""

from functools import partial

import pytest
from starlette.exceptions import HTTPException

from meshflow import Agent, Flow, ToolCall, tool
from tests.serve.desk import open_desk
from tests.serve.shop import Play, on_each_database, refund, user_of
from tests.support.steering import until

pytestmark = pytest.mark.anyio


def clerk(shop, *beside):
    tools = [tool(shop.refund, needs_approval=True, editable=True), shop.look_up]
    return Agent("clerk", model=Play([refund(90), *beside], "Done."), tools=tools)


def up_to_100(request, owner, call):
    return user_of(request) == "boss" and call.args["cents"] <= 100


async def paused(customer, task="go", thread="t"):
    return await customer.once(await customer.start(task, thread), "paused")


async def edit(customer, run, arguments, answer=True):
    body = {"call_id": run["pending"][0]["call_id"], "answer": answer, "arguments": arguments}
    return await customer.named("boss").call("POST", f"/runs/{run['id']}/answers", body)


async def test_an_edit_runs_only_if_it_fits_and_may_answer_allows_it(shop, journal):
    async with open_desk(clerk(shop), journal=journal, may_answer=up_to_100) as ann:
        run = await paused(ann)
        assert run["pending"][0]["editable"] is True
        for arguments, answer, status, words in [
            ({"cents": "60"}, True, 422, "Expected `int`"),
            ({"cents": 60}, False, 422, "that is true"),
            ([60], True, 422, "object"),
            ({"cents": 101}, True, 403, "those arguments"),
        ]:
            refusal = await edit(ann, run, arguments, answer)
            assert refusal.status == status and words in refusal.json["detail"]
        assert (await edit(ann, run, {"cents": 60})).status == 202
        assert (await edit(ann, run, {"cents": 70})).status == 409
        messages = (await ann.once(run["id"], "completed"))["messages"]
    assert shop.refunds == [60] and messages[1]["tool_calls"][0]["arguments"] == '{"cents": 60}'


async def test_a_tool_that_is_not_editable_refuses_an_edit(shop, journal):
    async with open_desk(shop.clerk(), journal=journal) as ann:
        refusal = await edit(ann, run := await paused(ann), {"cents": 60})
        assert refusal.status == 422 and "not editable" in refusal.json["detail"]
        assert (await ann.once(run["id"], "paused"))["pending"] and shop.refunds == []


async def test_within_a_flow_the_run_refuses_any_number_of_misfits(shop, journal):
    @Flow
    async def desk(ctx, task):
        return await ctx.run(clerk(shop), task)

    async def waits_again():
        found = (await ann.call("GET", f"/runs/{run['id']}")).json
        return found["status"] == "paused" and found["pending"]

    async with open_desk(desk, journal=journal) as ann:
        run = await paused(ann)
        for number in range(7):  # more than a server takes a run up without progress
            assert (await edit(ann, run, {f"key{number}": 1})).status == 202
            assert f"key{number}" in (await until(waits_again))[0]["edit_error"]
        await edit(ann, run, {"cents": 60})
        await ann.once(run["id"], "completed")
    assert shop.refunds == [60]


@on_each_database
async def test_a_manager_finds_what_they_may_answer_even_in_a_run_at_work(shop, journal):
    def may_answer(request, owner, call):
        if user_of(request) == "mallory":
            raise HTTPException(401)
        return user_of(request) == "boss" and owner != "cy"

    async def listed(user="boss", query=""):
        return (await ann.named(user).call("GET", f"/approvals{query}")).json

    async with open_desk(
        clerk(shop, ToolCall("look_up")), journal=journal, may_answer=may_answer
    ) as ann:
        runs = {}
        for name in ("ann", "cy", "bob", "dan"):
            runs[name] = await ann.named(name).start(f"refund {name}")
            await until(partial(journal.waiting, name))
        first = await listed(query="?limit=2")
        rest = await listed(query=f"?limit=2&after={first['next']}")
        found = [*first["approvals"], *rest["approvals"]]
        assert [(each["run_id"], each["owner"], each["task"]) for each in found] == [
            (runs[name], name, f"refund {name}") for name in ("ann", "bob", "dan")
        ]
        assert rest["next"] is None and (found[0]["thread"], found[0]["tool"]) == ("t", "refund")
        assert await listed("ann") == await listed("mallory") == {"approvals": [], "next": None}
        assert "`after` must be" in (await listed(query="?after=x"))["detail"]
        assert "everybody" in (await listed(""))["detail"]

        await ann.named("bob").call("DELETE", f"/runs/{runs['bob']}")
        await edit(ann, {"id": runs["ann"], "pending": found}, None)
        assert [each["owner"] for each in (await listed())["approvals"]] == ["dan"]
        (cys,) = await journal.waiting(limit=1)
        (dans,) = await journal.waiting(after=cys)
        assert (cys.owner, cys.thread, dans.run_id) == ("cy", "t", runs["dan"])
        shop.gate.set()


async def test_pending_says_whether_the_caller_may_answer(shop, journal):
    async with open_desk(clerk(shop), journal=journal, may_answer=up_to_100) as ann:
        for customer, may in ((ann, False), (ann.named("boss"), True)):
            run, (turn,) = await paused(customer), await customer.turns("paused")
            assert run["pending"] == turn["pending"] and run["pending"][0]["may_answer"] is may


async def test_an_app_lists_neither_another_nodes_calls_nor_any_without_may_answer(shop, journal):
    await clerk(shop).run("go", journal=journal, run_id="own", owner="ann")
    async with open_desk(shop.clerk("other"), journal=journal, may_answer=None) as ann:
        await paused(ann)
        assert (await ann.call("GET", "/approvals")).status == 403
    async with open_desk(clerk(shop), journal=journal) as ann:
        assert (await ann.call("GET", "/approvals")).json["approvals"] == []
    assert [call.thread for call in await journal.waiting("ann")] == [None, "t"]


async def test_a_flows_question_is_told_from_a_tool_of_the_same_name(journal, shop):
    @Flow
    async def review(ctx, task):
        await ctx.ask("Go on?")

    ask = tool(shop.refund, name="ask", needs_approval=True)
    agent = Agent("a", model=Play(ToolCall("ask", {"cents": 1})), tools=[ask])
    for node, is_question in [(review, True), (agent, None)]:
        async with open_desk(node, journal=journal) as ann:
            (pending,) = (await paused(ann, thread=node.name))["pending"]
            (listed,) = (await ann.call("GET", "/approvals")).json["approvals"]
        assert pending.get("is_question") == listed.get("is_question") == is_question
