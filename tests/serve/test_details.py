"""What the page's runs send beyond the documented chunks, and that no other run does."""

import json
import math
import time

import pytest

from meshflow import Agent, Crew, Flow, ModelError, Task, Team, ToolCall
from meshflow._nodes.node import open_run
from meshflow.models import Fallback, OpenAIChat
from meshflow.serve import App
from meshflow.serve._frontends.conversation import approval_id
from meshflow.testing import ScriptedModel
from tests.serve.servers import Events
from tests.serve.test_ag_ui import body
from tests.support.fakes import Witness, echo, live_tasks, scripted
from tests.support.leaving import WAYS
from tests.support.server import Server, answer, refusal

AS_PAGE = {"X-Meshflow-Page": "1"}


def chunks_of(http, headers=AS_PAGE):
    with http.stream("POST", "/runs", json={"task": "go"}, headers=headers) as response:
        events = Events(response).to_end()
    assert events.status
    return events.chunks


def starts(chunks):
    return {chunk.node_name: chunk.metadata for chunk in chunks if chunk.kind.endswith("_start")}


def shape(start):
    return [(group["kind"], group["position"]) for group in start["groups"]] + [start["position"]]


def test_a_start_names_the_groups_between_it_and_its_parent(serve, server):
    helpers = Team([echo("x"), echo("y")], "race", name="helpers")
    lead = scripted("lead", ToolCall("helpers", {"task": "t"}), "Done", tools=[helpers])
    pair = Team([echo("a"), Team([echo("b"), echo("c")])], "parallel", name="pair")
    crew = Crew([Task("One", agent=lead), Task("Two", agent=pair)])
    found = starts(chunks_of(serve(App(crew), server)))
    assert shape(found["lead"]) == [("sequential crew", 0), 0]
    assert shape(found["pair"]) == [("sequential crew", 0), 1]
    assert shape(found["a"]) == [("parallel team", 1), 0]
    assert shape(found["c"]) == [("parallel team", 1), ("sequential team", 1), 1]
    assert shape(found.get("x") or found["y"])[0] == ("race team", 0)
    assert found["b"]["groups"] == found["c"]["groups"]
    assert len({start["place"] for start in found.values()}) == len(found)


def test_a_team_that_a_flow_runs_is_a_group(serve):
    @Flow
    async def flow(ctx, task):
        await ctx.run(echo("first"), task)
        return await ctx.run(Team([echo("a"), echo("b")], "parallel"), task)

    found = starts(chunks_of(serve(App(flow))))
    assert shape(found["first"]) == [("flow", 0), 1]
    assert shape(found["b"]) == [("flow", 0), ("parallel team", 2), 1]


def test_a_flows_keys_are_not_sent_and_its_state_keeps_every_digit(serve):
    @Flow
    async def flow(ctx, task):
        await ctx.publish({"order": 2**53 + 1})
        return await ctx.run(echo("a"), task, key="member of a secret club")

    began, chunks = time.time(), chunks_of(serve(App(flow)))
    assert "secret" not in repr(chunks)
    assert json.loads(chunks[0].content) == {"order": 2**53 + 1}
    times = [chunk.metadata["time"] for chunk in chunks if not chunk.is_token]
    assert [began, *times] == sorted([began, *times])
    assert [message["content"] for message in chunks[-1].metadata["messages"]] == ["go", "go"]


@pytest.mark.parametrize("debug", [False, True])
def test_each_failed_request_is_told_once_and_its_cause_only_with_debug(serve, server, debug):
    busy = refusal(429, "slow down, sk-0123456789", {"retry-after-ms": "1"})
    with Server(busy, answer("Hi")) as upstream:
        remote = OpenAIChat("m", base_url=upstream.url, api_key="sk-0123456789")
        model = Fallback(Fallback(ScriptedModel(ModelError("down"))), remote)
        chunks = chunks_of(serve(App(Agent("a", model=model), debug=debug), server))
    first, second = [chunk for chunk in chunks if chunk.kind == "request_failed"]
    assert (first.node_id, first.content) == (1, "down" * debug)
    assert ("slow down" in second.content) == debug
    assert "0123456789" not in second.content


def test_other_clients_get_none_of_it(serve):
    model = Fallback(ScriptedModel(ModelError("down")), ScriptedModel("Hi"))
    start, _, end, done = chunks_of(serve(App(Agent("a", model=model))), {})
    assert start.metadata == {"parent_id": 0, "answers": True}
    assert not {"time", "messages"} & {*end.metadata, *done.metadata}


def test_a_later_attempt_is_detailed_too_and_has_the_same_places(serve, journal, shop):
    team = Team([echo("first"), shop.clerk()])
    http = serve(App(team, journal=journal, **shop.settings()))
    run_id = http.start(headers=AS_PAGE)
    before = http.log(run_id).chunks
    http.answer(run_id, before[-1].metadata["pending"][0]["call_id"])
    http.once(run_id, "completed")
    places = [
        {name: (start["place"], start["groups"]) for name, start in starts(chunks).items()}
        for chunks in (before, http.log(run_id).chunks)
    ]
    assert places[0] == places[1]
    assert list(places[0]) == ["first", "clerk"]


@pytest.mark.parametrize("is_late", [False, True])
def test_another_front_end_that_answers_gets_none_of_it(serve, journal, shop, is_late):
    http = serve(App(Team([echo("first"), shop.clerk()]), journal=journal, **shop.settings()))
    run_id = http.start(headers=AS_PAGE)
    call_id = http.once(run_id, "paused")["pending"][0]["call_id"]
    if is_late:
        http.answer(run_id, call_id)
        http.once(run_id, "completed")
    resume = {"interruptId": approval_id(run_id, call_id), "status": "resolved"}
    text = http.post("/ag-ui", json=body(resume=[resume | {"payload": {"approved": True}}])).text
    assert "It is done." in text
    assert '"time"' not in text
    assert '"opaque"' not in text


@pytest.mark.anyio
@pytest.mark.parametrize(("anyio_backend", "leave"), WAYS)
async def test_leaving_a_detailed_run_at_any_chunk_stops_everything(leave):
    def open_stream():
        replies = ModelError("down"), ["Half", ModelError("cut")], ["Again", math.inf]
        model = Fallback(*map(ScriptedModel, replies), midstream=True)
        team, options = Team([Agent("a", model=model)]), {**witness.hooks, "buffer_size": 1}
        return open_run(team, "go", options, answer_is_text=False, lease=None, is_detailed=True)

    kinds = ["node_start", "request_failed", "token", "request_failed", "reset", "token"]
    for count in range(1, len(kinds) + 1):
        witness, before = Witness(), live_tasks()
        seen, _ = await leave(open_stream, count, True)
        assert [chunk.kind for chunk in seen[:count]] == kinds[:count]
        assert witness.check() == "cancelled"
        assert live_tasks() <= before
