"""The official MCP client against a served team, over real sockets and in both revisions."""

import json
import math
from contextlib import asynccontextmanager
from dataclasses import dataclass

import anyio
import pydantic
import pytest
from mcp import Client, MCPError, types
from mcp.client.streamable_http import streamable_http_client

from meshflow import Agent, Crew, Flow, Task, Team, ToolCall, ToolContext, tool
from meshflow.durable import Journal
from meshflow.models import Reply
from meshflow.tools.mcp import MCPServer
from tests.serve.peers import everywhere, lenient_with_generators, where_runs_pause
from tests.serve.shop import Play
from tests.support.durable import Runs
from tests.support.steering import until

pytestmark = [pytest.mark.anyio, lenient_with_generators]

REVISIONS = {"auto": "2026-07-28", "legacy": "2025-11-25"}


@pytest.fixture(params=REVISIONS)
def mode(request):
    return request.param


@asynccontextmanager
async def hosting(cluster, mode, person=None, user="ann"):
    async with cluster.client(user) as http:
        transport = streamable_http_client(f"{cluster.url}/mcp", http_client=http)
        async with Client(transport, mode=mode, elicitation_callback=person) as client:
            assert client.protocol_version == REVISIONS[mode]
            yield client


class Person:
    """Fills in each form with the next of `answers`: its content, or else an action."""

    def __init__(self, *answers):
        self.answers, self.asked = list(answers), []

    async def __call__(self, context, params):
        self.asked.append(params.message)
        if (answer := self.answers.pop(0)) is math.inf:
            await anyio.sleep_forever()
        if isinstance(answer, str):
            return types.ElicitResult(action=answer)
        return types.ElicitResult(action="accept", content=answer)


def texts(result):
    return [each.text for each in result.content]


def writer(*replies, **settings):
    return Agent("writer", model=Play(*replies), **settings)


@everywhere
async def test_a_team_is_one_tool_that_reports_its_progress(cluster, mode):
    async def look(ctx: ToolContext):
        await ctx.progress("half way")

    members = [Agent("scout", model=Play(ToolCall("look"), "Seen"), tools=[look]), writer("Done")]
    reports = []

    async def on_progress(progress, total, message):
        reports.append((progress, message))

    cluster.serve(Team(members, name="my team", description="It writes."))
    async with hosting(cluster, mode) as client:
        (listed,) = (await client.list_tools()).tools
        result = await client.call_tool(listed.name, {"task": "Go"}, progress_callback=on_progress)
        await until(lambda: len(reports) == 5)
    assert (listed.name, listed.description) == ("my_team", "my team: It writes.")
    assert (listed.input_schema["required"], listed.output_schema) == (["task"], None)
    assert (texts(result), result.is_error, result.structured_content) == (["Done"], False, None)
    assert [message for _, message in sorted(reports)] == [
        *("scout has started", "scout calls look", "half way", "scout is writing"),
        "writer has started",
    ]


@dataclass
class City:
    name: str


class Aliased(pydantic.BaseModel):
    full_name: str = pydantic.Field(alias="fullName")


@pytest.mark.parametrize(
    ("kind", "reply"),
    [
        (City, {"name": "Oslo"}),
        (list[int], {"value": [1, 2]}),
        (Aliased, {"full_name": "Ann"}),
        (list[Aliased], {"value": [{"full_name": "Ann"}]}),
    ],
    ids=["object", "list", "aliased", "list of those"],
)
async def test_a_typed_node_gives_a_structured_result(cluster, mode, kind, reply):
    fenced = f"```json\n{json.dumps(reply).replace('full_name', 'fullName')}\n```"
    team = Team([Agent("first", model=Play("Hm")), writer(fenced, output_type=kind)])
    async with hosting(cluster.serve(team), mode) as client:
        (listed,) = (await client.list_tools()).tools
        result = await client.call_tool(listed.name, {"task": "Go"})
    assert listed.output_schema["required"] == list(reply)
    assert (result.structured_content, result.is_error) == (reply, False)


@everywhere
async def test_a_crew_takes_its_inputs_and_its_value_is_structured_too(cluster, mode):
    task = Task("Name a city in {land}", agent=writer('{"name": "Oslo"}'), output_type=City)
    async with hosting(cluster.serve(Crew([task], name="crew")), mode) as client:
        assert (await client.list_tools()).tools[0].input_schema["required"] == ["land"]
        result = await client.call_tool("crew", {"land": "Norway"})
        assert "lacks 'land'" in texts(await client.call_tool("crew", {"task": "Go"}))[0]
    assert result.structured_content == {"name": "Oslo"}


@everywhere
async def test_cancelling_a_call_stops_its_run(cluster, mode, store):
    async with hosting(cluster.serve(store.agent()), mode) as client:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(client.call_tool, "clerk", {"task": "hold on"})
            await store.until_waiting()
            tasks.cancel_scope.cancel()
        (result,) = await until(lambda: cluster.ended)
        assert (result.status, store.waiting) == ("cancelled", 0)
        assert texts(await client.call_tool("clerk", {"task": "next"})) == ["So: next"]


@everywhere
async def test_a_cancellation_alone_stops_it_from_any_replica_and_only_for_its_owner(
    cluster, store
):
    cluster.serve(store.agent())
    headers = {"accept": "application/json, text/event-stream", "mcp-session-id": "s"}
    params = {"name": "clerk", "arguments": {"task": "hold on"}}
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    cancel = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}}
    with cluster.http.stream("POST", "/mcp", json=call, headers=headers) as response:
        await store.until_waiting()
        for user in ("bob", "ann"):
            assert store.waiting
            other = cluster.replicas[-1].post(
                "/mcp", json=cancel, headers=headers | {"x-user": user}
            )
            assert other.status_code == 202
        assert "the run is cancelled" in response.read().decode()
    assert "used the request's id" in cluster.http.post("/mcp", json=call, headers=headers).text
    headers["mcp-session-id"] = "another, whose cancellation overtakes its call"
    cluster.replicas[-1].post("/mcp", json=cancel, headers=headers)
    assert "has been cancelled" in cluster.http.post("/mcp", json=call, headers=headers).text
    assert len(store.model.requests) == 1


@where_runs_pause
async def test_each_waiting_call_is_an_elicitation(cluster, mode, store):
    calls = [ToolCall("refund", {"order": order}) for order in range(1, 6)]
    agent = writer(calls[:2], *calls[2:], "Done", tools=[tool(store.refund, needs_approval=True)])
    person = Person({}, "decline", {"reason": "too much"}, "cancel", {"approve": True})
    async with hosting(cluster.serve(agent, answers=["ann"]), mode, person) as client:
        assert texts(await client.call_tool("writer", {"task": "Go"})) == ["Done"]
    assert len(person.asked) == 5 and len(store.effects) == 2 and store.effects[-1] == "refund 5"
    assert store.effects[0][-1] in person.asked[0]
    assert person.asked[2] == 'writer wants to call refund with {"order": 3}. Do you approve?'
    assert "the call was denied: too much" in [m.content for m in agent.model.requests[-1].messages]


@where_runs_pause
async def test_a_flow_asks_through_a_form(cluster, mode):
    @Flow
    async def survey(ctx, task):
        return json.dumps([await ctx.ask("Which city?"), await ctx.ask("More?")])

    person = Person({"answer": "Oslo"}, "decline")
    async with hosting(cluster.serve(survey, answers=["ann"]), mode, person) as client:
        assert texts(await client.call_tool("survey", {"task": "Go"})) == ['["Oslo", false]']
    assert person.asked == ["Which city?", "More?"]


@where_runs_pause
async def test_a_caller_who_may_not_answer_is_not_asked(cluster, mode, store):
    person, boss = Person({}), {"x-user": "boss"}
    async with hosting(cluster.serve(store.agent(), answers=["boss"]), mode, person) as client:
        result = await client.call_tool("clerk", {"task": "refund 7"})
    (call,) = cluster.http.get("/approvals", headers=boss).json()["approvals"]
    assert result.is_error and f"{call['run_id']} is paused" in texts(result)[0]
    assert not (person.asked or store.effects)
    forged = {"id": f"{call['run_id']}:{call['call_id']}", "result": {"action": "accept"}}
    assert cluster.http.post("/mcp", json=forged).status_code == 403
    assert cluster.http.post("/mcp", json=forged, headers=boss).status_code == 404
    cluster.http.answer(call["run_id"], call["call_id"], headers=boss)
    assert await until(lambda: store.effects) == ["refund 7"]


async def test_a_forged_state_gives_no_verdict(cluster, store):
    cluster.serve(store.agent(), answers=["bob"])
    run = cluster.http.once(cluster.http.start("refund 7"), "paused")
    responses = {run["pending"][0]["call_id"]: types.ElicitResult(action="accept")}
    for user, cause in [("ann", "may not answer"), ("bob", "no such run")]:
        async with hosting(cluster, "auto", Person(), user) as client:
            forged = {"input_responses": responses, "request_state": run["id"]}
            assert cause in texts(await client.call_tool("clerk", {"task": "x"}, **forged))[0]
    assert (cluster.http.status(run["id"]), store.effects) == ("paused", [])


async def test_a_client_without_forms_has_its_calls_denied(cluster, mode, store):
    async with hosting(cluster.serve(store.agent(), answers=["ann"]), mode) as client:
        assert not (await client.call_tool("clerk", {"task": "refund 7"})).is_error
    assert not store.effects and "cannot ask" in store.model.requests[-1][-1].content


@where_runs_pause
async def test_cancelling_after_a_verdict_stops_the_run_for_good(cluster, mode, store):
    agent = writer(
        ToolCall("look_up", {"order": 1}), tools=[tool(store.look_up, needs_approval=True)]
    )
    async with hosting(cluster.serve(agent, answers=["ann"]), mode, Person({})) as client:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(client.call_tool, "writer", {"task": "Go"})
            await store.until_waiting()
            tasks.cancel_scope.cancel()
        await until(lambda: [result.status for result in cluster.ended] == ["paused", "cancelled"])
    assert (store.waiting, store.effects) == (0, ["look_up 1"])


async def test_a_failure_tells_what_the_run_did_and_hides_its_cause(cluster, mode, store):
    replies = ToolCall("ship", {"order": 1}), ["So far", RuntimeError("key-123")]
    async with hosting(cluster.serve(writer(*replies, tools=[store.ship])), mode) as client:
        result = await client.call_tool("writer", {"task": "Go"})
        for arguments, cause in [
            ({}, "`task` is required"),
            ({"tsak": "x"}, "'tsak' is no"),
            ({"task": 1}, "string"),
        ]:
            refused = await client.call_tool("writer", arguments)
            assert refused.is_error and cause in texts(refused)[0]
        with pytest.raises(MCPError, match="one tool is writer"):
            await client.call_tool("other", {"task": "Go"})
    cause, calls, draft = texts(result)
    assert result.is_error and "RuntimeError" in cause and "key-123" not in cause
    assert "ship" in calls and draft.endswith("So far")


async def test_an_answer_that_was_cut_short_says_so(cluster, mode):
    async with hosting(
        cluster.serve(writer(["Once", Reply(finish_reason="length")])), mode
    ) as client:
        answer, notice = texts(await client.call_tool("writer", {"task": "Go"}))
    assert answer == "Once" and "cut short" in notice


async def test_a_partial_answer_says_so(cluster, mode):
    members = [Agent("a", model=Play("Plan")), writer(RuntimeError())]
    async with hosting(cluster.serve(Team(members, on_error="continue", name="t")), mode) as client:
        answer, notice = texts(await client.call_tool("t", {"task": "Go"}))
    assert answer == "Plan" and "has failed" in notice


async def test_the_token_prepare_and_the_limits_hold(cluster, mode):
    async def whose(ctx: ToolContext):
        return ctx.deps

    agent = writer(ToolCall("whose"), tools=[tool(whose, final=True)])
    prepare = lambda request: {"deps": request.headers.get("x-user")}  # noqa: E731
    cluster.serve(agent, token="secret", prepare=prepare, max_body_bytes=2000)
    assert cluster.http.post("/mcp", json={}).status_code == 401
    cluster.http.headers["authorization"] = "Bearer secret"
    assert cluster.http.post("/mcp", json={"x": "x" * 2000}).status_code == 413
    assert cluster.http.post("/mcp", json={}, headers={"origin": "http://a.b"}).status_code == 403
    async with cluster.client("bob", authorization="Bearer secret") as http:
        transport = streamable_http_client(f"{cluster.url}/mcp/", http_client=http)
        async with Client(transport, mode=mode) as client:
            assert texts(await client.call_tool("writer", {"task": "Go"})) == ["bob"]


async def test_our_own_client_pauses_for_the_served_teams_approval(cluster, store):
    desk = MCPServer.http(f"{cluster.serve(store.agent(), answers=['ann']).url}/mcp")
    boss = writer(ToolCall("clerk", {"task": "refund 7"}), "Done", tools=[desk])
    with Journal(":memory:") as journal:
        paused = await (runs := Runs(journal)).attempt(boss)
        assert (await runs.approve_and_resume(boss, paused)).output == "Done"
    assert store.effects == ["refund 7"]
