"""What a second turn depends on: who wrote each reply, and what a guard has refused."""

import json

import pytest
from starlette.applications import Starlette
from starlette.routing import Route

from meshflow import Agent, Blocked, Team, ToolCall, ToolContext
from meshflow.middleware import Middleware
from meshflow.serve import StreamResponse
from meshflow.testing import ScriptedModel
from tests.serve.test_ag_ui import Client, body, read
from tests.serve.test_files import SENT, post
from tests.support.fakes import scripted

REASON = "Ask about <b>flights</b>."


class OffTopic(Blocked):
    def __str__(self):
        return f"{self.reason} The secret rule matched."


class Guard(Middleware):
    """Raises `error` for a task that mentions homework."""

    def __init__(self, error):
        self.error = error

    async def model(self, ctx, request, emit, proceed):
        if "homework" in ctx.task:
            raise self.error
        return await proceed(request, emit)


def guarded(error, *replies):
    return scripted("desk", *replies, middleware=[Guard(error)])


def errors_in(text):
    chunks = [json.loads(line[6:]) for line in text.splitlines() if line[:6] == "data: "]
    return [chunk for chunk in chunks if chunk["kind"] == "error"]


def user(text):
    return {"role": "user", "content": text}


def airline():
    """Its first member has only one reply, so a second turn works only if `Seats` starts it."""
    seats = scripted("Seats", "Which seat?", "12A it is")
    return Team([scripted("triage", ToolCall("transfer_to_Seats")), seats], "handoff")


def test_a_handoff_team_goes_on_with_the_member_who_answered(new_app, serve, server):
    http = serve(new_app(airline()), server)
    history = []
    for task in ("Move me", "12A"):
        run_id = http.post("/runs", json={"task": task, "history": history}).headers["x-run-id"]
        history += http.get(f"/runs/{run_id}").json()["messages"]
    assert (history[-1]["sender"], history[-1]["content"]) == ("Seats", "12A it is")

    http = serve(new_app(airline()), server)
    first = Client(http.post("/ag-ui", json=body(user("Move me"))).text)
    thread = body(user("Move me"), *first.messages.values(), user("12A"))
    second = Client(http.post("/ag-ui", json=thread).text)
    assert [event["name"] for event in second.all("SUBAGENT_STARTED")] == ["Seats"]
    assert second.last["result"] == "12A it is"


def test_a_guards_reason_is_served_on_every_route(new_app, serve, server):
    agent = guarded(OffTopic(REASON, is_task=True))
    http = serve(new_app(agent), server)
    live = http.post("/runs", json={"task": "My homework"})
    log = http.get(f"/runs/{live.headers['x-run-id']}/events")
    routes = [
        Route("/tokens", lambda request: StreamResponse(agent.stream("My homework"))),
        Route("/chunks", lambda request: StreamResponse(agent.stream_chunks("My homework"))),
    ]
    own = serve(Starlette(routes=routes), server)
    for response in (live, log, own.get("/tokens"), own.get("/chunks")):
        [error] = errors_in(response.text)
        assert error["content"] == REASON
        assert error["metadata"].items() >= {"blocked": True, "is_task": True}.items()
        assert "secret" not in response.text
    assert http.get(f"/runs/{live.headers['x-run-id']}").json()["messages"] == []
    response = http.post("/ag-ui", json=body(user("My homework")))
    client = Client(response.text)
    assert [event["message"] for event in (*client.all("SUBAGENT_ERROR"), client.last)] == [
        REASON
    ] * 2
    assert (client.last["code"], client.last["metadata"]["blocked"]) == ("OffTopic", True)
    assert "secret" not in response.text


@pytest.mark.anyio
async def test_only_a_real_blocked_keeps_its_reason():
    namesake = type("Blocked", (Exception,), {})
    errors = [Blocked("One"), namesake("secret"), Blocked("Two"), Blocked(" ")]
    members = [scripted(f"a{number}", error) for number, error in enumerate(errors)]
    team = Team([*members, scripted("last", "Fine")], on_error="continue")
    response, *_ = await post(team, {"task": "Go"})
    served = errors_in(response.body.decode())
    said = [(c["content"].partition(" under")[0], c["metadata"].get("is_task")) for c in served]
    assert said == [
        ("One", False),
        ("failed with Blocked; the server's log has the cause", None),
        ("Two", False),
        ("blocked", False),
    ]


@pytest.mark.anyio
@pytest.mark.parametrize("is_task", [True, False])
async def test_a_blocked_task_is_taken_out_of_an_ag_ui_thread(is_task):
    thread = body(user("Hi"), {"role": "assistant", "content": "Hello"}, user("My homework"))
    client = await read(guarded(Blocked(REASON, is_task=is_task)), thread)
    snapshots = [[m["id"] for m in event["messages"]] for event in client.all("MESSAGES_SNAPSHOT")]
    assert snapshots == ([["m0", "m1"]] if is_task else [])


@pytest.mark.anyio
async def test_a_calls_progress_is_one_ag_ui_activity_and_no_part_of_the_history():
    async def search(ctx: ToolContext) -> str:
        await ctx.progress("1 of 2")
        await ctx.progress("2 of 2")
        return "Found"

    agent = scripted("a", [ToolCall("search"), ToolCall("search")], "Done", "More", tools=[search])
    client = await read(agent)
    activities = {event["messageId"]: event for event in client.all("ACTIVITY_SNAPSHOT")}
    assert len(client.all("ACTIVITY_SNAPSHOT")) == 4
    assert {e["content"]["toolCallId"]: e["content"]["text"] for e in activities.values()} == {
        event["toolCallId"]: "2 of 2" for event in client.all("TOOL_CALL_START")
    }
    kept = [{**event, "role": "activity"} for event in activities.values()]
    await read(agent, body(user("Go"), *client.messages.values(), *kept, user("Again")))
    assert "of 2" not in repr(agent.model.requests[2].messages)


@pytest.mark.anyio
async def test_a_failure_to_decode_a_file_does_not_put_it_in_the_servers_log(caplog):
    agent = scripted("a", instructions=lambda ctx: ctx.files[0].data.decode("utf-32"))
    await post(agent, {"files": [SENT]})
    assert "UnicodeDecodeError" in caplog.text
    assert "pixels" not in caplog.text


def test_every_route_starts_a_run_in_the_same_way(new_app, serve):
    class Overriding(Agent):
        def stream_chunks(self, task, **options):
            return super().stream_chunks("changed", **options)

    model = ScriptedModel(*["Hi"] * 4)
    http = serve(new_app(Overriding("a", model=model)))
    http.post("/runs", json={"task": "Go"})
    http.post("/ag-ui", json=body())
    http.post("/v1/chat/completions", json={"messages": [user("Go")]})
    parts = [{"type": "text", "text": "Go"}]
    http.post("/vercel", json={"messages": [{"role": "user", "parts": parts}]})
    assert [request.messages[-1].content for request in model.requests] == ["Go"] * 4
