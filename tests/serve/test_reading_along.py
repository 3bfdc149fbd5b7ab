"""A chat client reads a background run across its attempts."""

import json

import pytest

from tests.serve.desk import open_desk
from tests.serve.test_messages import BODIES
from tests.support.steering import until

pytestmark = pytest.mark.anyio


def text_of(events):
    """Joins the pieces of text, in any of the three protocols."""
    choices = [choice for event in events for choice in event.get("choices", ())]
    deltas = [e["delta"] for e in events if e.get("type") in ("text-delta", "TEXT_MESSAGE_CONTENT")]
    return "".join([*deltas, *(choice["delta"].get("content", "") for choice in choices)])


async def across_a_deploy(store, journal, path, task, *, is_cut):
    """Returns the response of a run that is suspended once it has written `So: `."""
    body = json.loads(json.dumps(BODIES[path]).replace("hold", task)) | {"background": True}
    async with open_desk(store.agent(), journal=journal) as ann:
        reply = await ann.open("POST", path, body)
        await until(lambda: b"So: " in reply.body)
        (runner := ann.app._runs.replica.runners[reply.id]).shut_down()
        if is_cut:
            runner.run.pause()
            await runner.ended.wait()
        store.is_open = True
        await reply.end()
        assert (await ann.once(reply.id, "completed"))["output"] == f"So: {task}"
        assert runner.run.result.status == "paused"
        return reply


@pytest.mark.parametrize("path", BODIES)
async def test_a_reply_that_was_finished_first_is_sent_once(store, journal, path):
    reply = await across_a_deploy(store, journal, path, "hold, ship 7", is_cut=False)
    assert text_of(reply.events).replace("\n", "") == "So: So: hold, ship 7"
    assert store.effects == ["ship 7"]
    assert b"written again" not in reply.body and b"MESSAGES_SNAPSHOT" not in reply.body


async def test_ag_ui_takes_back_a_reply_that_was_cut_off(store, journal):
    events = (await across_a_deploy(store, journal, "/ag-ui", "hold", is_cut=True)).events
    at = [event["type"] for event in events].index("MESSAGES_SNAPSHOT")
    assert [message["role"] for message in events[at]["messages"]] == ["user"]
    assert text_of(events[at:]) == "So: hold"
    assert events[-1]["type"] == "RUN_FINISHED"


@pytest.mark.parametrize("path", ["/vercel", "/v1/chat/completions"])
async def test_a_protocol_that_cannot_take_it_back_ends_with_the_cause(store, journal, path):
    reply = await across_a_deploy(store, journal, path, "hold", is_cut=True)
    assert "being written again" in str(reply.events[-2:])
    assert reply.body.count(b"So: ") == reply.body.count(b"[DONE]") == 1


async def test_a_reader_that_leaves_a_paused_turn_leaves_it_paused(store, journal):
    async with open_desk(store.agent(), journal=journal) as ann:
        paused = await ann.once(await ann.start("refund 7"), "paused")
        reader = await ann.open("GET", "/vercel/t/stream")
        await until(lambda: b"tool-approval-request" in reader.body)
        reader.hang_up()
        await reader.end()
        assert not ann.app._runs.replica.followers
        await ann.approve(paused)
        await ann.turns("completed")
    assert store.effects == ["refund 7"]
