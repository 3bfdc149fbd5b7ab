"""What chunks say of their place, their time, the answer and a failed call."""

import math
import time
from types import SimpleNamespace

import pytest

from meshflow import Agent, Crew, Flow, ModelError, Task, Team, ToolCall, ToolError
from meshflow._engine.stream import run_of
from meshflow.models import Fallback, OpenAIChat
from meshflow.serve import App
from meshflow.serve._frontends.conversation import approval_id
from meshflow.testing import ScriptedModel
from tests.serve.servers import Events, until
from tests.serve.shop import refund
from tests.serve.test_ag_ui import body
from tests.support.fakes import Witness, echo, live_tasks, scripted
from tests.support.grammar import collect
from tests.support.leaving import WAYS
from tests.support.server import Server, answer, refusal


def chunks_of(http):
    with http.stream("POST", "/runs", json={"task": "go"}) as response:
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
    assert chunks[0].metadata["state"] == {"order": 2**53 + 1}
    assert [message["content"] for message in chunks[-1].metadata["messages"]] == ["go", "go"]
    assert all(began <= each.metadata["time"] for each in chunks if not each.is_token)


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


@pytest.mark.anyio
async def test_a_run_that_is_not_served_has_places_and_start_times_only():
    model = Fallback(ScriptedModel(ModelError("down")), ScriptedModel("Hi"))
    began, chunks = time.time(), await collect(Team([Agent("a", model=model)]).stream("go"))
    start, _, end, done = chunks
    assert shape(start.metadata) == [("sequential team", 0), 0]
    assert began <= start.metadata["time"] and "time" not in end.metadata | done.metadata


def flow_of(work):
    return Flow(lambda ctx, task: work(ctx), name="flow")


async def last_of_two(ctx):
    await ctx.run(echo("a"), "same")
    return (await ctx.run(echo("b"), "same")).output


async def own_text(ctx):
    return f"It said {(await ctx.run(echo('a'), 'one')).output}"


async def first_of_two(ctx):
    first = await ctx.run(echo("a"), "one")
    await ctx.run(echo("b"), "two")
    return first


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("node", "names"),
    [
        (echo("a"), ["a"]),
        (Team([echo("a"), echo("b")]), ["b"]),
        (Team([echo("a"), Team([echo("b"), echo("c")])], "parallel"), ["a", "c"]),
        (flow_of(first_of_two), ["a"]),
        (Team([echo("c"), flow_of(first_of_two)], "parallel"), ["a", "c"]),
        (Team([echo("c"), flow_of(own_text)], "parallel"), []),
        (flow_of(own_text), []),
        (Crew([Task("One", agent=echo("a")), Task("Two", agent=Team([echo("b")]))]), ["b"]),
        (flow_of(last_of_two), ["b"]),
        (flow_of(lambda ctx: ctx.run(echo("a"), "go", quiet=True)), []),
        (flow_of(lambda ctx: ctx.run(scripted("a", ModelError("down")), "go")), []),
    ],
)
async def test_done_names_the_agents_whose_replies_are_the_answer(node, names):
    chunks = await collect(node.stream_chunks("go"))
    started = {chunk.node_id: chunk.node_name for chunk in chunks if chunk.kind.endswith("_start")}
    assert sorted(map(started.get, chunks[-1].metadata["answered_by"])) == names


def test_a_failed_result_has_the_same_cause_live_replayed_and_retold(serve, journal, shop):
    def imitate():
        raise ToolError("the call was denied")

    clerk = shop.agent(refund(1), ToolCall("imitate"), refund(2), refund(3), tools=[imitate])
    http = serve(App(clerk, journal=journal, **shop.settings()))
    run_id, seen = http.start(), []
    for attempts, verdict in enumerate([False, True, None], 1):
        until(lambda attempts=attempts: len(shop.ended) == attempts)
        (call,) = http.once(run_id, "paused")["pending"]
        seen.append(http.log(run_id).chunks)
        if verdict is not None:
            http.answer(run_id, call["call_id"], verdict)
    http.delete(f"/runs/{run_id}")
    http.once(run_id, "cancelled")
    causes = [
        [chunk.metadata.get("cause") for chunk in chunks if chunk.kind == "tool_result"]
        for chunks in (*seen[1:], http.log(run_id).chunks)
    ]
    assert causes == [["denied", "error", None, "interrupted"][:count] for count in (2, 3, 4)]


def test_a_call_after_a_saved_step_keeps_its_place_and_a_key_cannot_be_guessed(
    serve, journal, shop
):
    @Flow
    async def flow(ctx, task):
        async def prepare():
            await ctx.run(echo("helper"), task)

        await ctx.step(prepare)
        await ctx.run(echo("keyed"), task, key="ann@example.com")
        return await ctx.run(shop.clerk(), task)

    http = serve(App(flow, journal=journal, **shop.settings()))
    before, other = (
        starts(http.log(run_id := http.start()).chunks),
        starts(http.log(http.start()).chunks),
    )
    http.answer(run_id, http.once(run_id, "paused")["pending"][0]["call_id"])
    http.once(run_id, "completed")
    after = starts(http.log(run_id).chunks)
    assert all(before[name]["place"] == after[name]["place"] for name in ("keyed", "clerk"))
    assert before["keyed"]["place"] != other["keyed"]["place"]


def test_a_later_attempt_has_the_same_places(serve, journal, shop):
    team = Team([echo("first"), shop.clerk()])
    http = serve(App(team, journal=journal, **shop.settings()))
    run_id = http.start()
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
def test_a_chat_client_that_answers_gets_no_times(serve, journal, shop, is_late):
    http = serve(App(Team([echo("first"), shop.clerk()]), journal=journal, **shop.settings()))
    run_id = http.start()
    call_id = http.once(run_id, "paused")["pending"][0]["call_id"]
    if is_late:
        http.answer(run_id, call_id)
        http.once(run_id, "completed")
    resume = {"interruptId": approval_id(run_id, call_id), "status": "resolved"}
    text = http.post("/ag-ui", json=body(resume=[resume | {"payload": {"approved": True}}])).text
    assert "It is done." in text
    assert '"time"' not in text
    assert '"messages"' not in text


@pytest.mark.anyio
@pytest.mark.parametrize(("anyio_backend", "leave"), WAYS)
async def test_leaving_a_served_run_at_any_chunk_stops_everything(leave):
    def open_stream():
        replies = ModelError("down"), ["Half", ModelError("cut")], ["Again", math.inf]
        model = Fallback(*map(ScriptedModel, replies), midstream=True)
        stream = Team([Agent("a", model=model)]).stream("go", **witness.hooks, buffer_size=1)
        run_of(stream).server = SimpleNamespace()
        return stream

    kinds = ["node_start", "request_failed", "token", "request_failed", "reset", "token"]
    for count in range(1, len(kinds) + 1):
        witness, before = Witness(), live_tasks()
        seen, _ = await leave(open_stream, count, True)
        assert [chunk.kind for chunk in seen[:count]] == kinds[:count]
        assert witness.check() == "cancelled"
        assert live_tasks() <= before
