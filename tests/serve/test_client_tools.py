"""Tools that run on a client, over HTTP. `test_clients` has the real clients do the same."""

import pytest

from meshflow import StreamChunk
from meshflow.durable import Journal
from tests.serve.desk import open_desk
from tests.serve.studio import Studio, order
from tests.support.fakes import scripted

pytestmark = pytest.mark.anyio

PAINT = {"name": "paint", "description": "Paints.", "parameters": {"type": "object"}}


@pytest.fixture
def studio():
    studio = Studio()
    with studio.server:
        yield studio


def plain_desk(studio):
    """It has no journal, and takes no verdicts."""
    return open_desk(studio.agent(), prepare_resume=lambda owner, run_id: {})


@pytest.fixture
def journal():
    with Journal(":memory:") as journal:
        yield journal


def ag_ui(task, *more, tools=()):
    messages = [{"id": "1", "role": "user", "content": task}, *more]
    return {
        "threadId": "t",
        "runId": "r",
        "messages": messages,
        "tools": list(tools),
        "context": [],
    }


def vercel(task, *parts):
    said = [{"id": "1", "role": "user", "parts": [{"type": "text", "text": task}]}]
    return {
        "id": "t",
        "messages": said + [{"id": "2", "role": "assistant", "parts": parts}] * bool(parts),
    }


@pytest.mark.parametrize(
    ("body", "told"),
    [({"answer": [1]}, "[1]"), ({"answer": "no signal", "failed": True}, "Error: no signal")],
)
async def test_only_the_owner_gives_the_result_and_needs_no_may_answer(studio, body, told):
    async with plain_desk(studio) as ann:
        run = await ann.once(await ann.start(order("locate"), None), "paused")
        (call,), path = run["pending"], f"/runs/{run['id']}/answers"
        assert call["on_client"] and call["may_answer"]
        body = body | {"call_id": call["call_id"]}
        assert (await ann.named("bob").call("POST", path, body)).status == 403
        assert (await ann.call("POST", path, body)).status == 202
        assert (await ann.once(run["id"], "completed"))["output"] == f"Got {told}"
    assert not studio.effects


async def test_an_approver_can_neither_list_nor_answer_it(studio, journal):
    async with open_desk(studio.agent(), journal=journal) as ann:
        run = await ann.once(await ann.start(order("locate")), "paused")
        assert (await ann.named("boss").call("GET", "/approvals")).json["approvals"] == []
        assert (await ann.named("boss").approve(run)).status == 403


async def test_having_a_client_tool_gives_the_owner_no_verdicts(studio):
    async with plain_desk(studio) as ann:
        run = await ann.once(
            await ann.start(f"{order('refund', cents=5)} and {order('locate')}", None), "paused"
        )
        assert run["pending"][0]["tool"] == "refund" and (await ann.approve(run)).status == 403
    assert not studio.effects


@pytest.mark.parametrize("front_end", ["/ag-ui", "/vercel"])
async def test_a_client_cannot_give_a_result_for_a_tool_of_the_servers(studio, journal, front_end):
    async with open_desk(studio.agent(), journal=journal) as ann:
        run = await ann.once(await ann.start(task := order("refund", cents=5)), "paused")
        named = f"{run['id']}:{run['pending'][0]['call_id']}"
        part = {
            "type": "tool-refund",
            "toolCallId": "c0",
            "state": "output-available",
            "output": True,
        }
        part["callProviderMetadata"] = {"meshflow": {"answer_to": named}}
        result = {"id": "3", "role": "tool", "toolCallId": f"client:{named}", "content": "true"}
        body = ag_ui(task, result) if front_end == "/ag-ui" else vercel(task, part)
        reply = await ann.call("POST", front_end, body)
        assert reply.status == 422 and "does not run on the client" in reply.json["detail"]
        assert (await ann.once(run["id"], "paused"))["pending"] == run["pending"]
    assert not studio.effects


async def test_a_declared_tool_cannot_shadow_the_servers(studio):
    declared = [PAINT | {"name": name} for name in ("write", "stop_call", "paint", "paint")]
    async with plain_desk(studio) as ann:
        await ann.call("POST", "/ag-ui", ag_ui(order("write", text="x"), tools=declared))
    offered = {
        each["function"]["name"]: each["function"]
        for each in studio.server.requests[0].json["tools"]
    }
    assert [name for name, each in offered.items() if each.get("description") == "Paints."] == [
        "paint"
    ]
    assert studio.effects == ["write x"]


@pytest.mark.parametrize(
    ("tools", "words"),
    [
        ([PAINT | {"name": "a b"}], "`tools[0]`: a tool's name"),
        ([PAINT, PAINT | {"parameters": "text"}], "`tools[1]`"),
        ([PAINT | {"parameters": {"type": "string"}}], "`tools[0]`"),
        ([PAINT] * 129, "at most 128"),
    ],
)
async def test_a_bad_declaration_is_refused(studio, tools, words):
    async with plain_desk(studio) as ann:
        reply = await ann.call("POST", "/ag-ui", ag_ui("hi", tools=tools))
    assert reply.status == 422 and words in reply.json["detail"] and not studio.server.requests


async def test_another_server_takes_the_result_of_a_declared_tool(studio, tmp_path):
    with Journal(tmp_path / "runs.db") as journal:
        async with open_desk(studio.agent(), journal=journal) as ann:
            events = (await ann.call("POST", "/ag-ui", ag_ui(order("paint"), tools=[PAINT]))).events
        (call_id,) = events[-1]["outcome"]["pendingToolCallIds"]
        result = {"id": "3", "role": "tool", "toolCallId": call_id, "content": "red"}
        async with open_desk(studio.agent(), journal=journal) as ann:
            for _ in range(2):  # the second is a repeat, after a response that was lost
                events = (await ann.call("POST", "/ag-ui", ag_ui(order("paint"), result))).events
                assert events[-1]["result"] == "Got red"
                assert "TOOL_CALL_RESULT" not in [event["type"] for event in events]
    assert len(studio.server.requests) == 2


async def test_a_client_that_cannot_run_tools_has_the_call_fail(studio):
    body = {"model": "artist", "messages": [{"role": "user", "content": order("locate")}]}
    async with plain_desk(studio) as ann:
        reply = await ann.call("POST", "/v1/chat/completions", body)
    assert "cannot run it" in reply.json["choices"][0]["message"]["content"]


async def test_a_kept_stream_has_no_pieces_but_a_live_one_has(studio, journal):
    async with open_desk(studio.agent(), journal=journal) as ann:
        live = await ann.say(order("write", text="a long text"))
        assert [event["kind"] for event in live.events].count("tool_call_delta") == 6
        _, piece, *_ = live.events
        assert (piece["content"], piece["metadata"]) == ('{"te', {"tool": "write", "call_id": "c0"})
        assert StreamChunk.from_dict(piece).to_dict() == piece and piece["node_name"] == "artist"
        saved = await ann.app._runs.dispatcher.table.entry(live.id, "stream")
    assert "tool_call_delta" not in repr(saved) and "tool_call" in repr(saved)


async def test_an_app_that_takes_no_declared_tools_refuses_none(journal):
    async with open_desk(scripted("a", "hi"), journal=journal) as ann:
        reply = await ann.call("POST", "/ag-ui", ag_ui("hi", tools=[PAINT | {"name": "a.b"}] * 200))
    assert reply.events[-1]["result"] == "hi"


async def test_a_tab_whose_result_came_second_is_shown_the_first(studio, journal):
    async with open_desk(studio.agent(), journal=journal) as ann:
        events = (await ann.call("POST", "/vercel", vercel(task := order("locate")))).events
        (call,) = [event for event in events if event["type"] == "tool-input-available"]
        part = {
            "type": "tool-locate",
            "toolCallId": call["toolCallId"],
            "state": "output-available",
        }
        part["callProviderMetadata"] = call["providerMetadata"]
        for city in ("Oslo", "Rome"):
            events = (
                await ann.call("POST", "/vercel", vercel(task, part | {"output": city}))
            ).events
            assert [event["output"] for event in events if "output" in event][-1] == "Oslo"
