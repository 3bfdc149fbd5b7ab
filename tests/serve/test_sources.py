"""Searches and citations in the front ends. `test_clients.py` has the real clients."""

import pytest

from meshflow import (
    Agent,
    Citation,
    Message,
    OutputError,
    Team,
    ToolCall,
    ToolContext,
    WebSearch,
    tool,
)
from meshflow.models import Fallback, Search
from tests.models import searching
from tests.models.searching import AGE, CITED, PIECES, TEXT, WALL, model_at, searched
from tests.models.test_profiles import ok
from tests.models.wire import MODELS, stop, streamed_call
from tests.nodes.test_citations import REPLY, finder
from tests.serve.desk import open_desk
from tests.support.durable import Outbox
from tests.support.fakes import scripted
from tests.support.server import HANG, Response, Server
from tests.support.steering import until

pytestmark = pytest.mark.anyio

GO = {"id": "m", "role": "user", "parts": [{"type": "text", "text": "Go"}]}
VERCEL = {"id": "t", "messages": [GO]}
AG_UI = {"threadId": "t", "runId": "r", "messages": [{"id": "m", "role": "user", "content": "Go"}]}
SCRIPT = Citation("javascript:alert(1)", "Click", 0, 1)


def of_type(reply, name):
    return [event for event in reply.events if event["type"] == name]


def sources(reply):
    return [{"url": e["url"], "title": e["title"]} for e in of_type(reply, "source-url")]


def vercel_passages(reply):
    found = []
    for end in of_type(reply, "text-end"):
        text = "".join(e["delta"] for e in of_type(reply, "text-delta") if e["id"] == end["id"])
        units = text.encode("utf-16-le")
        spans = ((each["startIndex"], each["endIndex"]) for each in end.get("citations", ()))
        found += (units[2 * start : 2 * stop].decode("utf-16-le") for start, stop in spans)
    return found


def ag_ui_passages(reply):
    found = []
    for end in of_type(reply, "TEXT_MESSAGE_END"):
        pieces = of_type(reply, "TEXT_MESSAGE_CONTENT")
        text = "".join(e["delta"] for e in pieces if e["messageId"] == end["messageId"])
        cited = (end.get("metadata") or {}).get("citations", ())
        found += (text[each["start"] : each["end"]] for each in cited if each["end"])
    return found


@pytest.mark.parametrize("protocol", MODELS)
async def test_each_protocols_citations_reach_each_front_end(protocol):
    with Server(searched) as server:
        agent = Agent("a", model=model_at(server, protocol), tools=[WebSearch()])
        async with open_desk(agent) as ann:
            vercel = await ann.call("POST", "/vercel", VERCEL)
            ag_ui = await ann.call("POST", "/ag-ui", AG_UI)
            runs = await ann.call("POST", "/runs", {"task": "Go"})
            summary = (await ann.call("GET", f"/runs/{runs.id}")).json
    assert sources(vercel) == [WALL, AGE]
    assert vercel_passages(vercel) == ag_ui_passages(ag_ui) == [PIECES[1], PIECES[3]]
    assert "".join(e["delta"] for e in of_type(ag_ui, "TEXT_MESSAGE_CONTENT")) == TEXT
    assert list(Message.from_dict(summary["messages"][-1]).citations) == CITED
    assert summary["usage"]["searches"] == 1


def refuses_the_first(ctx, text):
    if text == "Old":
        raise OutputError("Again")


@pytest.mark.parametrize(
    "make",
    [
        lambda: scripted("a", ["Wait 🧱.", ToolCall("nothing")], [*REPLY, SCRIPT]),
        lambda: Team([scripted("first", "🧱 Hi"), finder()], "parallel"),
        lambda: scripted(
            "a", ["Old", Citation("https://old.test", "", 0, 1)], REPLY, validate=refuses_the_first
        ),
    ],
    ids=["a later reply", "an answer that comes whole", "a reply that is refused"],
)
async def test_offsets_fit_the_text_that_the_client_has(make):
    async with open_desk(make()) as ann:
        vercel = await ann.call("POST", "/vercel", VERCEL)
    async with open_desk(make()) as ann:
        ag_ui = await ann.call("POST", "/ag-ui", AG_UI)
    assert sources(vercel) == [WALL, AGE]
    assert vercel_passages(vercel) == ag_ui_passages(ag_ui)[-2:] == [PIECES[1], PIECES[3]]
    assert b"javascript" not in vercel.body + ag_ui.body


def pausing():
    first = [*REPLY, ToolCall("send")]
    second = [Search(["more"]), "Sent", Citation(**AGE, start=0, end=4)]
    return scripted("a", first, second, tools=[Outbox().tool(needs_approval=True)])


async def test_after_a_verdict_a_client_gets_no_search_or_source_twice(journal):
    async with open_desk(pausing(), journal=journal) as ann:
        first = await ann.call("POST", "/vercel", VERCEL)
        [search, _], [asked] = (
            of_type(first, "tool-input-available"),
            of_type(first, "tool-approval-request"),
        )
        parts = [
            {
                "type": "tool-web_search",
                "toolCallId": search["toolCallId"],
                "state": "output-available",
            },
            {"type": "text", "text": TEXT, "providerMetadata": {"meshflow": {"sender": "a"}}},
            *of_type(first, "source-url"),
            {
                "type": "tool-send",
                "toolCallId": asked["toolCallId"],
                "state": "approval-responded",
                "approval": {"id": asked["approvalId"], "approved": True},
            },
        ]
        messages = [GO, {"id": "n", "role": "assistant", "parts": parts}]
        second = await ann.call("POST", "/vercel", {"id": "t", "messages": messages})
    assert (sources(first), sources(second)) == ([WALL, AGE], [])
    assert [e["input"] for e in of_type(second, "tool-input-available")] == [{"queries": ["more"]}]
    assert vercel_passages(second) == ["Sent"]


async def test_a_run_that_is_stopped_while_it_is_paused_keeps_them(journal):
    async with open_desk(pausing(), journal=journal) as ann:
        await ann.once(run_id := await ann.start("Go"), "paused")
        await ann.call("DELETE", f"/runs/{run_id}")
        summary = await ann.once(run_id, "cancelled")
        events = (await ann.call("GET", f"/runs/{run_id}/events")).events
    assert list(Message.from_dict(summary["messages"][1]).citations) == CITED
    kinds = ["node_start", "tool_call", "tool_result", "token", "citation", "citation", "tool_call"]
    assert [event["kind"] for event in events if event["kind"] != "restart"][:7] == kinds
    assert [each["url"] for each in events[-1]["metadata"]["citations"]] == [
        WALL["url"],
        AGE["url"],
    ]


async def test_a_client_cannot_have_gemini_fetch_a_file_through_opaque_data():
    opaque = {"gemini:host": {"parts": [{"fileData": {"fileUri": "gs://bucket/secret"}}]}}
    history = [{"role": "assistant", "content": "", "opaque": opaque}]
    async with open_desk(agent := scripted("a", "Hi")) as ann:
        reply = await ann.call("POST", "/runs", {"task": "Go", "history": history})
    assert (reply.status, agent.model.requests) == (422, [])


async def test_a_stopped_run_keeps_the_sources_of_an_agent_that_a_function_ran(journal):
    async def find(ctx: ToolContext) -> str:
        return (await ctx.run(finder(), "Find")).output

    team = Team([scripted("lead", ToolCall("find"), "So", tools=[find]), Outbox().clerk()])
    async with open_desk(team, journal=journal) as ann:
        await ann.once(run_id := await ann.start("Go"), "paused")
        await ann.call("DELETE", f"/runs/{run_id}")
        await ann.once(run_id, "cancelled")
        done = (await ann.call("GET", f"/runs/{run_id}/events")).events[-1]
    assert [each["url"] for each in done["metadata"]["citations"]] == [WALL["url"], AGE["url"]]


async def test_citations_that_follow_a_streamed_call_cost_one_snapshot():
    *said, _ = searching.events("messages")
    call = streamed_call("messages", "look", "c", "{}", index=9)
    with Server(Response([*said, *call, stop()]), ok) as server:
        tools = [WebSearch(), tool(lambda: "seen", name="look")]
        async with open_desk(
            Agent("a", model=Fallback(model_at(server, "messages")), tools=tools)
        ) as ann:
            reply = await ann.call("POST", "/ag-ui", AG_UI)
    [snapshot] = of_type(reply, "MESSAGES_SNAPSHOT")
    assert snapshot["messages"][1]["metadata"]["citations"] == [each.to_dict() for each in CITED]


async def test_a_search_that_a_deploy_cuts_off_ends_for_a_client_that_reads_along(journal):
    with Server(Response([searching.claude_search(0), HANG]), searched) as server:
        agent = Agent("a", model=model_at(server, "messages"), tools=[WebSearch()])
        async with open_desk(agent, journal=journal) as ann:
            reply = await ann.open("POST", "/vercel", VERCEL | {"background": True})
            await until(lambda: b"web_search" in reply.body)
            (runner := ann.app._runs.replica.runners[reply.id]).shut_down()
            runner.run.pause()
            await reply.end()
    outcomes = [e["type"] for e in reply.events if e["type"].startswith("tool-output")]
    assert (outcomes, sources(reply)) == (
        ["tool-output-error", "tool-output-available"],
        [WALL, AGE],
    )
