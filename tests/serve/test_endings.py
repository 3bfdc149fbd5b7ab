"""However a served run ends, `on_end`, its summary and its stream agree on what it did."""

import math
import sqlite3
import threading
from contextlib import closing

import anyio
import pytest

from meshflow import Flow, Message, ModelError, Team, ToolCall, tool
from meshflow._util.timings import timings
from meshflow.durable import Journal
from meshflow.middleware import InputGuard
from meshflow.models import Reply
from meshflow.serve import App
from tests.serve.servers import Events, in_thread, until
from tests.serve.shop import by, on_each_database, refund, with_a_short_lease
from tests.serve.test_ag_ui import Client, body
from tests.serve.test_answers import paused
from tests.serve.test_vercel import Chat
from tests.support.fakes import scripted

pytestmark = pytest.mark.slow

LOOK_UP = ToolCall("look_up")


def in_flow(node, **options):
    async def flow(ctx, task):
        await ctx.publish({"stage": 1})
        return await ctx.run(node, task, **options)

    return Flow(flow, name="desk")


def beneath_leader(shop, node):
    leader = shop.agent(ToolCall(node.name, {"task": "Go"}), "All done.", name="leader")
    return Team([leader, node], "hierarchical")


AROUND = {
    "agent": lambda shop, node: node,
    "team": lambda shop, node: Team([shop.agent("A plan.", name="planner"), node]),
    "flow": lambda shop, node: in_flow(node),
    "leader": beneath_leader,
}
around_each = pytest.mark.parametrize("around", AROUND.values(), ids=AROUND)


def contents(messages):
    return [each["content"] if isinstance(each, dict) else each.content for each in messages]


def results_in(events):
    return [chunk.content for chunk in events.chunks if chunk.kind == "tool_result"]


def check_agreement(http, shop, run_id, status):
    """Returns the summary and the stream."""
    summary, events, result = http.once(run_id, status), http.log(run_id), shop.ended[-1]
    assert (result.status, result.run_id, events.status) == (status, run_id, status)
    assert contents(summary["messages"]) == contents(result.messages)
    assert events.chunks[-1].metadata["outputs"] == result.outputs
    assert summary["usage"] == result.total_usage.to_dict()
    return summary, events


@around_each
@on_each_database
def test_a_run_that_is_stopped_while_paused_has_its_refund(serve, journal, shop, around):
    clerk = shop.agent(["First. ", refund(900)], ["Second. ", refund(100)], "Done.")
    http = serve(App(around(shop, clerk), journal=journal, **shop.settings()))
    run_id, (first,) = paused(http)
    http.answer(run_id, first)
    until(lambda: len(shop.ended) == 2)
    paused(http, run_id)
    http.delete(f"/runs/{run_id}")
    summary, events = check_agreement(http, shop, run_id, "cancelled")
    assert sum("refunded 900" in text for text in contents(summary["messages"])) == 1
    assert results_in(events)[:2] == ["refunded 900", "cancelled before it started"]
    assert (shop.ended[-1].outputs["clerk"], shop.refunds) == ("First. Second. ", [900])
    assert [len(result.messages) for result in shop.ended[:2]] == [0, 0]


@pytest.mark.parametrize("pattern", ["sequential", "parallel"])
def test_a_run_that_is_stopped_while_paused_leaves_out_a_refused_task(
    serve, journal, shop, pattern
):
    picky = scripted("picky", "Hi", middleware=[InputGuard(lambda ctx, task: False)])
    team = Team([picky, shop.agent(refund(900), "Done.")], pattern, on_error="continue")
    http = serve(App(team, journal=journal, **shop.settings()))
    run_id, _ = paused(http)
    http.delete(f"/runs/{run_id}")
    summary, _ = check_agreement(http, shop, run_id, "cancelled")
    assert "user" not in [message["role"] for message in summary["messages"]]


def test_a_run_that_is_stopped_in_the_middle_of_its_replay_keeps_its_whole_stream(
    serve, journal, shop
):
    attempts = []

    @Flow
    async def desk(ctx, task):
        await ctx.run(shop.agent("A plan.", name="planner"), task)
        attempts.append(None)
        await anyio.sleep(math.inf if len(attempts) == 3 else 0)
        return await ctx.run(shop.agent(refund(900), refund(100), "Done."), task)

    http = serve(App(desk, journal=journal, **shop.settings()))
    run_id = http.start()
    for count in (1, 2):
        until(lambda count=count: len(shop.ended) == count)
        http.answer(run_id, paused(http, run_id)[1][0])
    until(lambda: len(attempts) == 3)
    http.delete(f"/runs/{run_id}")
    summary, events = http.once(run_id, "cancelled"), http.log(run_id)
    del events.chunks[: [chunk.kind for chunk in events.chunks].index("restart") + 1]
    assert (events.status, results_in(events)[0]) == ("cancelled", "refunded 900")
    assert "refunded 900" in summary["messages"][1]["content"] and shop.refunds == [900]


def test_an_attempt_that_a_shutdown_cuts_reports_a_pause(journal, shop, monkeypatch):
    monkeypatch.setattr(timings, "suspend", 0.01)
    app = App(shop.agent(LOOK_UP, "Sorry."), journal=journal, **shop.settings())
    with in_thread(app, "hypercorn") as http:
        run_id = http.start()
        until(lambda: shop.lookups)
    with in_thread(app, "uvicorn") as http:
        check_agreement(http, shop, run_id, "completed")
    assert [(r.status, len(r.messages)) for r in shop.ended] == [("paused", 0), ("completed", 4)]


def test_an_owner_that_was_replaced_reports_a_pause_and_the_whole_total(serve, journal, shop):
    is_frozen, thawed = threading.Event(), threading.Event()

    def freeze(chunk):
        if chunk.kind == "tool_result":
            is_frozen.set()
            thawed.wait()

    shop.gate.set()
    clerk, location = shop.agent(LOOK_UP, "Found it."), repr(journal)[9:-2]
    with Journal(location, lease=3600) as own, closing(sqlite3.connect(location)) as database:
        app = App(clerk, journal=own, **shop.settings(on_chunk=freeze))
        with in_thread(app, "uvicorn") as old:
            (starting := threading.Thread(target=old.start)).start()
            until(is_frozen.is_set)
            with database:
                database.execute("UPDATE meshflow_runs SET leased_until = 0")
            http = serve(App(clerk, journal=journal, **shop.settings()))
            (new,) = until(lambda: list(shop.ended))
            http.once(new.run_id, "completed")
            thawed.set()
            starting.join()
            until(lambda: len(shop.ended) == 2)
    late = shop.ended[1]
    assert (late.status, late.messages, late.run_id) == ("paused", [], new.run_id)
    assert late.total_usage == new.total_usage and late.usage.requests == 0


# What clients get


@pytest.mark.parametrize("ending", ["Done.", ModelError("down")], ids=["completed", "failed"])
def test_a_client_gets_no_note_of_a_quiet_call_unless_it_needed_approval(serve, shop, ending):
    shop.gate.set()
    clerk = shop.agent(["A secret. ", LOOK_UP, refund(900)], ending)
    settings = {"approve": lambda call: True, "on_end": shop.on_end}
    http = serve(App(in_flow(clerk, quiet=True), prepare=lambda request: settings))
    run_id = http.post("/runs", json={"task": "go"}).headers["x-run-id"]
    served = http.get(f"/runs/{run_id}").text
    assert "refunded 900" in served and "look_up" not in served and "secret" not in served
    assert "found" in str(shop.ended[0].transcript) and shop.ended[0].run_id == run_id


@pytest.mark.parametrize("quiet", ["leader", "race", "failed"])
def test_an_ending_from_the_journal_shows_nothing_of_a_quiet_call(serve, journal, shop, quiet):
    helper = shop.agent("A secret.", name="helper")
    node = {
        "leader": beneath_leader(shop, helper),
        "race": Team([helper, shop.agent(["A secret too.", math.inf], name="slow")], "race"),
        "failed": shop.agent(["A secret.", ValueError()]),
    }[quiet]

    @Flow
    async def desk(ctx, task):
        await ctx.run(node, task, quiet=True, check=False)
        return await ctx.ask("Go on?")

    http = serve(App(desk, journal=journal, **shop.settings()))
    http.delete(f"/runs/{(run_id := paused(http)[0])}")
    assert "secret" not in str(http.once(run_id, "cancelled")) + str(http.log(run_id).chunks)


@pytest.mark.parametrize("is_durable", [False, True])
def test_opaque_data_is_never_served(serve, journal, shop, is_durable):
    secret = {"anthropic": {"content": [{"type": "text", "text": "ann@example.com"}]}}
    call = ToolCall("look_up", opaque=secret)
    shop.gate.set()
    clerk = shop.agent(Reply(tool_calls=[call], opaque=secret), ["Done.", Reply(opaque=secret)])
    http = serve(App(Team([clerk]), **({"journal": journal} if is_durable else {})))
    live = http.post("/runs", json={"task": "go"})
    summary = http.get(f"/runs/{live.headers['x-run-id']}")
    assert "example.com" not in live.text + summary.text
    assert contents(summary.json()["transcript"]) == ["go", "", "found", "Done."]


@pytest.mark.parametrize("route", ["vercel", "ag-ui"])
def test_in_its_second_turn_a_leader_has_only_its_own_calls(serve, route):
    def search():
        return "A long page. " * 1000

    helper = scripted("helper", ToolCall("search"), "It is 42.", tools=[search])
    leader = scripted("leader", ToolCall("helper", {"task": "Go"}), "42.", "Yes.", tools=[helper])
    http = serve(App(leader))
    if route == "vercel":
        (chat := Chat(http)).say("Go")
        chat.say("Sure?")
    else:
        first = Client(http.post("/ag-ui", json=body()).text).messages.values()
        go, sure = ({"role": "user", "content": text} for text in ("Go", "Sure?"))
        http.post("/ag-ui", json=body(go, *first, sure))
    request = leader.model.requests[-1]
    assert [call.name for m in request.messages for call in m.tool_calls] == ["helper"]
    assert contents(request.messages).count("It is 42.") == 1 and request.estimate() < 300
    assert any("helper called search" in text for text in contents(request.messages))


def test_a_reply_that_is_written_again_knows_of_the_calls_that_the_client_still_has(serve, shop):
    clerk = scripted("clerk", refund(900), ModelError("down"), "Done.", tools=[shop.refund])
    http = serve(App(clerk))
    first = Client(http.post("/ag-ui", json=body()).text).messages.values()
    http.post("/ag-ui", json=body({"role": "user", "content": "Go"}, *first))
    assert "refunded 900" in clerk.model.requests[-1].messages[-2].content


@pytest.mark.parametrize("ending", ["failed", "paused"])
@pytest.mark.parametrize("how", [{"trigger": "regenerate-message"}, {"messageId": "u"}], ids=str)
def test_vercels_regenerate_knows_of_the_calls_of_the_reply_that_it_drops(
    serve, journal, shop, ending, how
):
    then = ModelError("down") if ending == "failed" else ToolCall("confirm")
    confirm = tool(lambda: "yes", name="confirm", needs_approval=True)
    clerk = scripted("clerk", refund(900), then, "A", "B", "C", tools=[shop.refund, confirm])
    settings = shop.settings() | {"journal": journal, "may_answer": lambda *_: True}
    http = serve(
        App(Team([clerk]), **settings if ending == "paused" else {"prepare": settings["prepare"]})
    )
    (chat := Chat(http)).say()
    for user in ("ann", "ann", "bob"):
        del chat.messages[1:]
        chat.send(how, **by(user))
        assert ("refunded 900" in str(clerk.model.requests[-1].messages)) == (user == "ann")
    assert not anyio.run(journal.runs, "paused")


def test_vercel_gets_a_call_that_approve_decides_before_it_acts(serve, journal, shop):
    slow = tool(shop.look_up, name="slow", needs_approval=True)
    clerk = shop.agent(ToolCall("slow"), "Done.", tools=[slow])
    http = serve(App(clerk, journal=journal, **shop.settings(approve=lambda call: True)))
    message = {"role": "user", "parts": [{"type": "text", "text": "Go"}]}
    with http.stream("POST", "/vercel", json={"messages": [message]}) as response:
        assert any("tool-input-available" in line for line in response.iter_lines())


# A hook that fails


@pytest.mark.parametrize("fails_at", ["paused", "shutdown", "completed"])
def test_an_on_end_that_raises_once_loses_neither_the_run_nor_its_usage(
    journal, shop, fails_at, monkeypatch
):
    monkeypatch.setattr(timings, "suspend", 0.01)
    calls = []

    async def bill(result):
        calls.append(result.status)
        if len(calls) == ["paused", "shutdown", "completed"].index(fails_at) + 1:
            raise OSError("no ledger")
        shop.ended.append(result)

    clerk = shop.agent(refund(900), LOOK_UP, "Done.")
    app = App(clerk, journal=journal, **shop.settings(on_end=bill))
    with in_thread(app, "hypercorn") as http:
        run_id, (call_id,) = paused(http)
        http.answer(run_id, call_id)
        until(lambda: shop.lookups)
    with in_thread(app, "uvicorn") as http:
        assert http.once(run_id, "completed")["output"] == "Done."
        assert http.log(run_id).status == "completed"
    assert sum(result.usage.requests for result in shop.ended) == 3 and shop.refunds == [900]


def test_without_a_journal_on_end_is_called_again_too(serve, server):
    results = []

    async def bill(result):
        results.append(result)
        if len(results) < 2:
            raise OSError("no ledger")

    http = serve(App(scripted("a", "Hi"), prepare=lambda request: {"on_end": bill}), server)
    with http.attend() as response:
        assert Events(response).to_end().status == "completed"
    until(lambda: len(results) == 2)
    assert results[0] is results[1] and http.status(results[0].run_id) == "completed"


def test_usage_that_one_server_could_not_report_is_reported_by_the_next(journal, shop):
    async def down(result):
        raise OSError("no ledger")

    shop.gate.set()
    clerk = shop.agent(LOOK_UP, "Found it.")
    with in_thread(App(clerk, journal=journal, **shop.settings(on_end=down)), "uvicorn") as http:
        http.once(run_id := http.start(), "completed")
    for server in ("hypercorn", "uvicorn"):
        with in_thread(App(clerk, journal=journal, **shop.settings()), server) as http:
            until(lambda: shop.ended)
            check_agreement(http, shop, run_id, "completed")
    assert [result.usage.requests for result in shop.ended] == [2]


@pytest.mark.parametrize("around", ["agent", "team", "flow"])
@pytest.mark.parametrize("by_filter", [False, True])
def test_a_late_report_leaves_out_a_refused_task_as_the_first_did(journal, shop, around, by_filter):
    first = []

    async def down(result):
        first.append(result)
        raise OSError("no ledger")

    guards = [InputGuard(lambda ctx, task: by_filter)]
    reply = ModelError("no", code="content_filter") if by_filter else "Hi"
    node = AROUND[around](shop, scripted("clerk", reply, middleware=guards))
    with in_thread(App(node, journal=journal, **shop.settings(on_end=down)), "uvicorn") as http:
        http.once(http.start(), "failed")
    with in_thread(App(node, journal=journal, **shop.settings()), "uvicorn"):
        until(lambda: shop.ended)
    assert shop.ended[0].messages == first[0].messages == []


def test_usage_that_a_later_attempt_has_reported_is_not_reported_again(journal, shop, monkeypatch):
    monkeypatch.setattr(timings, "on_end_retries", [math.inf])
    failures = [OSError("no ledger")]

    async def bill(result):
        if failures:
            raise failures.pop()
        shop.ended.append(result)

    settings = {"journal": journal, "run_id": "key", "on_end": bill}
    with in_thread(App(scripted("a", "Hi"), prepare=lambda _: dict(settings)), "uvicorn") as http:
        for _ in range(2):
            http.post("/runs", json={"task": "go"})
    assert [result.usage.requests for result in shop.ended] == [1]


# A deploy that cannot resume a run


def worded(shop, prompt):
    async def desk(ctx, task):
        return await ctx.run(shop.clerk(), prompt)

    return Flow(desk)


@pytest.mark.parametrize("then", ["rollback", "stop", "nothing"])
@pytest.mark.slow
def test_a_run_waits_for_code_that_can_resume_it(tmp_path, shop, haste, then):
    with Journal(tmp_path / "runs.db", lease=0.1 if then == "nothing" else 1) as journal:
        old, new = (App(worded(shop, p), journal=journal, **shop.settings()) for p in "AB")
        with in_thread(old, "uvicorn") as http:
            run_id, (call_id,) = paused(http)
        with in_thread(new, "hypercorn") as http:
            http.answer(run_id, call_id)
            until(lambda: len(shop.ended) > 1)
            assert (shop.ended[1].status, http.status(run_id)) == ("paused", "running")
            if then == "stop":
                http.delete(f"/runs/{run_id}")
                check_agreement(http, shop, run_id, "cancelled")
            elif then == "nothing":
                _, events = check_agreement(http, shop, run_id, "failed")
                assert events.ending == ("RunChanged", "failed") and len(shop.ended) == 7
        if then == "rollback":
            with in_thread(old, "uvicorn") as http:
                check_agreement(http, shop, run_id, "completed")
    assert shop.refunds == [900] * (then == "rollback")


@pytest.mark.parametrize("route", ["vercel", "ag-ui"])
@pytest.mark.parametrize("mishap", ["deploy", "lost response"])
@with_a_short_lease
def test_a_front_end_catches_up_by_sending_its_verdict_again(journal, shop, route, mishap):
    old, new = (App(worded(shop, p), journal=journal, **shop.settings()) for p in "AB")
    with in_thread(old, "uvicorn") as http:
        if route == "vercel":
            (chat := Chat(http)).say()
            (part,) = chat.parts("approval-requested")
            part |= {
                "state": "approval-responded",
                "approval": part["approval"] | {"approved": True},
            }
            verdict = {"messages": chat.messages}
        else:
            first = Client(http.post("/ag-ui", json=body()).text)
            entry = {"interruptId": first.last["outcome"]["interrupts"][0]["id"], "payload": True}
            thread = {"role": "user", "content": "Go"}, *first.messages.values()
            verdict = body(*thread, resume=[entry | {"status": "resolved"}])
    with in_thread(new if mishap == "deploy" else old, "hypercorn") as http:
        text = http.post(f"/{route}", json=verdict).text
        assert ('"RUN_ERROR"' in text or '"errorText"' in text) == (mishap == "deploy")
    with in_thread(old, "uvicorn") as http:
        text = http.post(f"/{route}", json=verdict).text
    assert "refunded 900" in text and "It is done." in text and shop.refunds == [900]
    assert '"tool-input-available"' not in text and '"TOOL_CALL_START"' not in text


def test_a_journal_from_prepare_never_gives_another_owners_run(serve, journal, shop):
    def prepare(request):
        owner, key = request.headers["x-user"], request.headers["x-key"]
        return {"owner": owner, "journal": journal, "run_id": key, "on_end": shop.on_end}

    http = serve(App(scripted("a", "Ann's balance"), prepare=prepare))
    ann, bob, again = (
        http.post("/runs", json={"task": "go"}, headers={"x-user": user, "x-key": "1"}).text
        for user in ("ann", "bob", "ann")
    )
    assert "balance" in ann and "balance" in again and "balance" not in bob
    refused = shop.ended[1]
    assert "another owner" in str(refused.fatal_error) and refused.run_id is None
    assert refused.messages == [Message("user", "go")] and refused.total_usage.requests == 0


# Verdicts


@pytest.mark.parametrize("route", ["vercel", "ag-ui"])
def test_a_verdict_for_a_full_server_is_saved_and_waits(serve, journal, shop, route):
    @Flow
    async def desk(ctx, task):
        return await ctx.run(
            shop.agent(LOOK_UP, "Found.") if task == "wait" else shop.clerk(), task
        )

    http = serve(App(desk, journal=journal, max_runs=1, **shop.settings()))
    if route == "vercel":
        (chat := Chat(http)).say()
    else:
        (asked,) = Client(http.post("/ag-ui", json=body()).text).last["outcome"]["interrupts"]
    until(lambda: http.post("/runs", json={"task": "wait", "background": True}).is_success)

    def make_room_once_it_is_saved():
        until(lambda: http.status(shop.ended[0].run_id) == "running")
        shop.gate.set()

    (helper := threading.Thread(target=make_room_once_it_is_saved)).start()
    if route == "vercel":
        chat.respond()
        assert chat.text == "It is done."
    else:
        entry = {"interruptId": asked["id"], "status": "resolved", "payload": True}
        assert Client(http.post("/ag-ui", json=body(resume=[entry])).text).last["result"]
    helper.join()
    assert shop.refunds == [900]


def test_an_answer_that_is_nested_too_deeply_is_refused(serve, journal, shop):
    @Flow
    async def desk(ctx, task):
        return str(await ctx.ask("Go on?"))

    http = serve(App(desk, journal=journal, **shop.settings()))
    run_id, (call_id,) = paused(http)
    text = f'{{"call_id": "{call_id}", "answer": {"[" * 600}{"]" * 600}}}'
    headers = {"content-type": "application/json", **by("ann")["headers"]}
    refused = http.post(f"/runs/{run_id}/answers", content=text, headers=headers)
    assert refused.status_code == 422 and "100 levels" in refused.text
    assert http.answer(run_id, call_id, [[1]]).is_success
    assert http.once(run_id, "completed")["output"] == "[[1]]"
