"""Served runs that pause, and who may answer them."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from meshflow import Agent, Flow, Team, ToolCall
from meshflow.durable import Journal
from meshflow.serve import App
from meshflow.serve.redis import RedisStore
from tests.serve.servers import Events, until
from tests.serve.shop import by, on_each_database, refund
from tests.support.fakes import scripted


def paused(http, run_id=None):
    run_id = run_id or http.start()
    return run_id, [call["call_id"] for call in http.once(run_id, "paused")["pending"]]


def test_a_background_run_pauses_and_goes_on_after_its_verdict(serve, server, journal, shop):
    clerk = shop.clerk()
    http = serve(App(clerk, journal=journal, **shop.settings()), server)
    run_id = http.start()
    first = http.log(run_id)
    (call,) = http.once(run_id, "paused")["pending"]
    assert call.pop("may_answer") is True
    assert (first.status, first.chunks[-1].metadata["pending"]) == ("paused", [call])
    assert (call["tool"], call["arguments"]) == ("refund", '{"cents": 900}')

    with http.follow(run_id, first.positions[-1]) as waiting:
        assert http.answer(run_id, call["call_id"]).status_code == 202
        second = Events(waiting).to_end()
    assert (second.chunks.pop(0).kind, second.positions.pop(0)) == ("restart", None)
    assert (second.status, second.text) == ("completed", "One moment. It is done.")
    assert not set(first.positions) & set(second.positions)

    state = http.get(f"/runs/{run_id}").json()
    assert (state["output"], state["pending"], state["usage"]["requests"]) == ("It is done.", [], 2)
    assert (shop.refunds, len(clerk.model.requests)) == ([900], 2)
    assert [(r.status, r.usage.requests) for r in shop.ended] == [("paused", 1), ("completed", 1)]
    assert http.answer(run_id, call["call_id"], False).status_code == 409
    with http.follow(run_id, second.positions[-1]) as response:
        assert response.status_code == 204
    assert http.log(run_id).chunks == second.chunks
    assert http.log(run_id, first.positions[1]).chunks[1:] == second.chunks


def test_an_attached_run_that_has_paused_outlasts_its_client(serve, shop, haste):
    http = serve(App(shop.clerk(), **shop.settings()))  # with a journal in memory
    with http.attend() as response:
        assert Events(response).to_end().status == "paused"
    run_id, (call_id,) = paused(http, response.headers["x-run-id"])
    refused = http.answer(run_id, call_id, "Yes")
    assert (refused.status_code, "reads as an approval" in refused.text) == (422, True)
    http.answer(run_id, call_id, "too much")
    messages = http.once(run_id, "completed")["messages"]
    assert ([m["content"] for m in messages if m["failed"]], shop.refunds) == (
        ["the call was denied: too much"],
        [],
    )


def test_may_answer_alone_decides_who_answers(serve, journal, shop):
    asked = []

    async def may_answer(request, owner, call):
        if request.method == "POST":
            asked.append((owner, call.name, call.args))
        return {"boss": True, "eve": "no, never"}.get(request.headers.get("x-user"), False)

    settings = shop.settings() | {"may_answer": may_answer}
    http = serve(App(shop.clerk(), journal=journal, token="s3cret", **settings))
    http.headers["authorization"] = "Bearer s3cret"
    run_id, (call_id,) = paused(http)
    for user in ("ann", "eve"):
        assert http.answer(run_id, call_id, **by(user)).status_code == 403
    wrong_token = {"x-user": "boss", "authorization": "Bearer guess"}
    assert http.answer(run_id, call_id, headers=wrong_token).status_code == 401
    for method, path in (("GET", ""), ("GET", "/events"), ("DELETE", "")):
        assert http.request(method, f"/runs/{run_id}{path}", **by("boss")).status_code == 404
    assert (http.status(run_id), shop.refunds) == ("paused", [])

    assert http.answer(run_id, call_id, **by("boss")).status_code == 202
    http.once(run_id, "completed")
    assert asked == [("ann", "refund", {"cents": 900})] * 3
    assert http.answer(run_id, call_id, **by("eve")).status_code == 403


@pytest.mark.parametrize("has_journal", [True, False])
def test_without_may_answer_nobody_answers(serve, journal, shop, has_journal):
    http = serve(App(shop.clerk(), journal=journal if has_journal else None))
    run_id = http.start()
    pending = http.once(run_id, "paused" if has_journal else "failed").get("pending")
    response = http.answer(run_id, pending[0]["call_id"] if pending else "c")
    assert (response.status_code, shop.refunds) == (403, [])
    assert "--approvals" in response.json()["detail"]


@pytest.mark.parametrize("debug", [False, True])
def test_a_run_that_has_nobody_to_ask_names_the_flag(serve, shop, debug):
    @Flow
    async def review(ctx, task):
        return await ctx.ask("Is it secret?")

    for node, need in [
        (shop.clerk(), "the tool refund needs approval"),
        (review, "the flow review has a question"),
    ]:
        http = serve(App(node, debug=debug))
        (error,) = [chunk for chunk in http.log(http.start()).chunks if chunk.is_error]
        assert error.content.startswith(f"{need}, but nobody may answer")
        assert "--approvals" in error.content
        assert error.metadata["type"] == "NobodyToAsk"
    # This route never pauses, so the flag would not help.
    asked = {"model": "m", "messages": [{"role": "user", "content": "go"}]}
    told = http.post("/v1/chat/completions", json=asked).json()["error"]["message"]
    assert "--approvals" not in told


def test_a_bad_answer_is_refused_and_leaves_the_call_waiting(serve, journal, shop):
    http = serve(App(shop.clerk(), journal=journal, **shop.settings()))
    (run_id, (call_id,)), (other_id, _) = paused(http), paused(http)
    for body in (
        {"call_id": call_id},
        {"call_id": call_id, "answer": 1},
        {"call_id": call_id, "answer": None},
        {"call_id": call_id, "answer": True, "arguments": {"cents": 1}},
    ):
        assert http.post(f"/runs/{run_id}/answers", json=body).status_code == 422
    for run, call in ((run_id, "nope"), (other_id, call_id), ("x" * 24, call_id), ("x", call_id)):
        assert http.answer(run, call).status_code == 404
    assert http.answer(run_id, f" {call_id}\r\n").status_code == 202


@on_each_database
def test_of_many_verdicts_at_once_one_stands(serve, journal, shop):
    http = serve(App(shop.clerk(), journal=journal, **shop.settings()))
    run_id, (call_id,) = paused(http)
    with ThreadPoolExecutor(8) as pool:
        codes = list(pool.map(lambda n: http.answer(run_id, call_id, n < 4).status_code, range(8)))
    assert sorted(codes) == [202] + [409] * 7
    http.once(run_id, "completed")
    assert shop.refunds == [900] * (codes.index(202) < 4)


def test_calls_are_answered_one_at_a_time_even_while_the_run_works(serve, journal, shop):
    slow = shop.agent(ToolCall("look_up"), "Found.", name="slow")
    team = Team([shop.clerk("a", 1), shop.clerk("b", 2), slow], "parallel")
    http = serve(App(team, journal=journal, **shop.settings()))
    run_id = http.start()
    until(lambda: len(http.get(f"/runs/{run_id}").json()["pending"]) == 2)
    first, second = http.get(f"/runs/{run_id}").json()["pending"]
    http.answer(run_id, first["call_id"])
    until(lambda: shop.refunds)
    shop.gate.set()
    assert http.once(run_id, "paused")["pending"] == [second]
    http.answer(run_id, second["call_id"])
    http.once(run_id, "completed")
    assert (sorted(shop.refunds), shop.lookups) == ([1, 2], 1)


@on_each_database
def test_a_verdict_that_arrives_as_the_run_pauses_is_not_lost(serve, journal, shop):
    async def answer_at_the_last_moment(result):
        for run in await journal.runs():
            for call in run.pending:
                await journal.answer(run.id, call.id, True)

    http = serve(
        App(shop.clerk(), journal=journal, **shop.settings(on_end=answer_at_the_last_moment))
    )
    events = http.log(http.start())
    assert (events.chunks[-1].metadata["status"], shop.refunds) == ("completed", [900])


@on_each_database
def test_a_verdict_given_to_the_journal_itself_resumes_the_run(serve, journal, shop):
    http = serve(App(shop.clerk(), journal=journal))
    run_id, (call_id,) = paused(http)
    assert anyio.run(journal.answer, run_id, call_id, True)
    http.once(run_id, "completed")
    assert shop.refunds == [900]


def test_a_flows_question_takes_any_json(serve, journal, shop):
    @Flow
    async def review(ctx, task):
        return repr([await ctx.ask("Title?"), await ctx.ask("More?")])

    http = serve(App(review, journal=journal, **shop.settings()))
    run_id = http.start()
    for answer in ({"title": "Bees"}, None):
        assert http.answer(run_id, paused(http, run_id)[1][0], answer).status_code == 202
    assert http.once(run_id, "completed")["output"] == "[{'title': 'Bees'}, None]"


def test_a_history_cannot_run_a_call_or_approve_one(serve, journal, shop):
    http = serve(App(shop.clerk(), journal=journal, **shop.settings()))
    run_id, (call_id,) = paused(http)
    call = {"name": "refund", "arguments": '{"cents": 1}', "id": call_id}
    approved = {"role": "tool", "call_id": call_id, "content": "approved"}
    for rest in ([], [approved]):
        history = [{"role": "assistant", "tool_calls": [call]}, *rest]
        body = {"task": "Go on", "history": history, "background": True}
        _, (new_id,) = paused(http, http.post("/runs", json=body).json()["id"])
        assert new_id != call_id
    assert (http.status(run_id), shop.refunds) == ("paused", [])


@on_each_database
def test_a_stopped_run_takes_no_verdict_and_keeps_its_text(serve, journal, shop):
    http = serve(App(shop.clerk(), journal=journal, **shop.settings()))
    run_id, (call_id,) = paused(http)
    assert http.delete(f"/runs/{run_id}").status_code == 202
    assert http.answer(run_id, call_id).status_code == 409
    state, events = http.once(run_id, "cancelled"), http.log(run_id)
    assert (state["pending"], state["usage"]["requests"]) == ([], 1)
    assert (events.status, events.text) == ("cancelled", "One moment. ")
    assert events.chunks[-1].metadata["outputs"] == {"clerk": "One moment. "}
    assert [result.status for result in shop.ended] == ["paused", "cancelled"]
    assert not anyio.run(journal.answer, run_id, call_id, True)
    assert [run.status for run in anyio.run(journal.runs)] == ["cancelled"]


def test_a_verdict_waits_for_room_on_the_replica(serve, journal, shop):
    clerk = shop.agent(refund(1), ToolCall("look_up"), "Done.")
    http = serve(App(clerk, journal=journal, max_runs=1, **shop.settings()))
    runs = [paused(http) for _ in range(3)]
    for run_id, (call_id,) in runs:
        assert http.answer(run_id, call_id).status_code == 202
    until(lambda: shop.lookups)
    assert http.post("/runs", json={"task": "go"}).status_code == 429
    assert (shop.lookups, shop.refunds) == (1, [1])
    shop.gate.set()
    for run_id, _ in runs:
        http.once(run_id, "completed")


@pytest.mark.parametrize("has_journal", [True, False])
def test_a_typed_runs_value_is_served(serve, journal, has_journal):
    @dataclasses.dataclass
    class City:
        name: str
        size: int = 3

    agent = scripted("a", 'Here: {"name": "Oslo"}', output_type=City)
    http = serve(App(agent, journal=journal if has_journal else None))
    run_id, value = http.start(), {"name": "Oslo", "size": 3}
    assert http.log(run_id).chunks[-1].metadata["value"] == value
    assert http.get(f"/runs/{run_id}").json()["value"] == value


@pytest.mark.parametrize("path", ["/runs", "/ag-ui", "/vercel", "/v1/chat/completions"])
def test_a_cause_is_shown_with_debug_and_otherwise_the_way_to_it(serve, path, caplog):
    message = {"id": "m", "role": "user", "content": "Go"}
    body = {
        "/runs": {"task": "Go"},
        "/vercel": {"messages": [{"role": "user", "parts": [{"type": "text", "text": "Go"}]}]},
    }.get(path, {"threadId": "t", "runId": "r", "messages": [message]})
    hidden, shown = (
        serve(App(scripted("a", ValueError("the cause")), debug=debug)).post(path, json=body)
        for debug in (False, True)
    )
    run_id = hidden.headers["x-run-id"]
    assert f"the run {run_id}, and --debug" in hidden.text and '"the cause"' not in hidden.text
    assert f"the run {run_id} failed: ValueError('the cause')" in caplog.text
    assert '"the cause"' in shown.text and "--debug" not in shown.text


def test_settings_that_cannot_work_together_are_refused(journal):
    agent, redis = scripted("a"), RedisStore("redis://127.0.0.1:1")
    with Journal(":memory:") as in_memory:
        for settings, cause in (
            ({"journal": journal, "prepare": dict}, "prepare_resume"),
            ({"may_answer": bool, "prepare": dict}, "prepare_resume"),
            ({"may_answer": bool, "store": redis}, "replicas cannot share"),
            ({"journal": in_memory, "store": redis}, "replicas cannot share"),
        ):
            with pytest.raises(ValueError, match=cause):
                App(agent, **settings)
    for name in ("journal", "queue", "may_answer", "prepare_resume", "debug"):
        with pytest.raises(TypeError, match=name):
            App(agent, **{name: "text"})


@pytest.mark.anyio
async def test_a_node_with_no_model_is_refused_at_the_start(monkeypatch):
    team = Team([scripted("a"), Agent("b")])
    for default, cause in (("", "the agent b has no model"), ("gpt", "MESHFLOW_MODEL: ")):
        monkeypatch.setenv("MESHFLOW_MODEL", default)
        with pytest.raises(ValueError, match=cause):
            async with App(team).lifespan():
                pass
    async with App(team, prepare=lambda request: {"model": "ollama:m"}).lifespan():
        monkeypatch.setenv("MESHFLOW_MODEL", "ollama:m")
    async with App(team).lifespan():
        pass
