"""Edits over HTTP, and the list of the calls that wait."""

import pytest

from meshflow import Agent, Flow, tool
from tests.serve.desk import open_desk
from tests.serve.shop import Play, refund, user_of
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
