"""`GET /runs/{id}/steps`, and recordings of served runs."""

import pytest

from meshflow import Flow, ToolCall
from meshflow.durable import Journal, Recording
from meshflow.middleware import Redact
from meshflow.models import Reply
from tests.serve.desk import open_desk
from tests.support.fakes import echo, scripted
from tests.support.steering import Store

pytestmark = pytest.mark.anyio


@pytest.fixture
def journal():
    with Journal(":memory:") as journal:
        yield journal


async def test_with_debug_the_owner_alone_reads_a_runs_steps(journal):
    store = Store()
    async with open_desk(agent := store.agent(), journal=journal, debug=True) as ann:
        await ann.say("ship 7")
        run = await ann.once((await ann.say("refund 7")).id, "paused")
        path = f"/runs/{run['id']}/steps"
        assert [step["output"] for step in (await ann.call("GET", path)).json["steps"]] == [
            "So: ",
            None,
        ]
        await ann.approve(run)
        run = await ann.once(run["id"], "completed")
        body = (await ann.call("GET", f"{path}/")).json
        assert (await ann.named("bob").call("GET", path)).status == 404
    recording = await journal.export(run["id"])
    steps = [step.to_dict() for step in recording.steps]
    assert body == {"id": run["id"], "status": "completed", "error": "", "steps": steps}
    assert (await recording.replay(agent)).output == run["output"] == "So: ship 7 | refund 7"
    assert (await recording.replay(agent, until="reply 1")).output == run["output"]
    assert store.effects == ["ship 7", "refund 7"]


async def test_a_turn_that_waits_in_line_has_no_steps_yet(journal):
    store = Store()
    async with open_desk(store.agent(), journal=journal, debug=True) as ann:
        await ann.start("hold")
        await store.until_waiting()
        queued = await ann.start("ship 7")
        assert (await ann.call("GET", f"/runs/{queued}/steps")).json["steps"] == []
        assert (await journal.export(queued)).task == "ship 7"
        store.is_open = True


@pytest.mark.parametrize(
    ("debug", "status", "cause"), [(False, 404, "debug=True"), (True, 409, "not in a journal")]
)
@pytest.mark.parametrize("route", ["steps", "recording"])
async def test_it_needs_debug_and_a_journal(journal, debug, status, cause, route):
    async with open_desk(echo("a"), journal=None if debug else journal, debug=debug) as ann:
        run_id = (await ann.call("POST", "/runs", {"task": "Hi"})).id
        reply = await ann.call("GET", f"/runs/{run_id}/{route}")
    assert reply.status == status and cause in reply.body.decode()


@pytest.mark.parametrize("is_the_runs", [False, True])
@pytest.mark.parametrize("fails", [False, True])
async def test_it_lacks_what_middleware_keeps_from_readers(journal, is_the_runs, fails):
    def card(number: str) -> str:
        return f"the card {number} is good"

    @Flow
    async def check(ctx, task):
        await ctx.run(echo("helper"), task, key=task, quiet=True)
        return await ctx.step(int if fails else str, task)

    calls = ToolCall("card", {"number": "4242"}), ToolCall("check", {"task": "card 4242"})
    guard = {"middleware": [Redact("card 4242|4242")]}
    agent = scripted("a", *calls, "Fine.", tools=[card, check], **({} if is_the_runs else guard))
    settings = guard if is_the_runs else {}
    async with open_desk(agent, journal=journal, debug=True, settings=settings) as ann:
        run_id = (await ann.say("Pay")).id
        body = (await ann.call("GET", f"/runs/{run_id}/steps")).json
        later = (await ann.say("Thanks")).id  # which has the first turn in its history
        for each in (run_id,) if fails else (run_id, later):
            refusal = await ann.call("GET", f"/runs/{each}/recording")
            assert refusal.status == 409 and f"runs export {each}" in refusal.json["detail"]
    texts = repr([v for each in (body, *body["steps"]) for v in each.values() if type(v) is str])
    assert len(body["steps"]) == 5 - fails and "is good" in texts and "4242" not in texts
    assert "the card 4242 is good" in repr((await journal.export(run_id)).steps)


async def test_its_owner_gets_a_recording_that_replays_and_has_no_opaque_data(journal, tmp_path):
    def look() -> dict:
        return {"opaque": "a user's own"}

    secret = {"anthropic": {"thinking": "ann@example.com"}}
    calls = [ToolCall(name, opaque=secret) for name in ("look", "")]
    replies = Reply(tool_calls=calls, opaque=secret), "Seen."
    agent = scripted("a", *replies, *replies, tools=[look])
    async with open_desk(agent, journal=journal, debug=True) as ann:
        await ann.say("One")
        run_id = (await ann.say("Two")).id
        sent = (await ann.call("GET", path := f"/runs/{run_id}/recording")).body
        assert (await ann.named("bob").call("GET", path)).status == 404
    assert b"ann@example.com" not in sent and b"a user's own" in sent
    (file := tmp_path / "run.json").write_bytes(sent)
    assert (await Recording.load(file).replay(agent)).output == "Seen."
    assert Recording.load(file).steps == (await journal.export(run_id)).steps
