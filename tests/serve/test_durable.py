"""Served runs that outlive their server. Real crashes are in `test_durable_processes`."""

import math
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import anyio
import pytest

from meshflow import Crew, File, Message, ModelError, Task, ToolCall
from meshflow._engine.job import Job
from meshflow._journal.schema import create_served_tables
from meshflow._journal.served_queries import RunRow
from meshflow._replay.attempt import Attempt
from meshflow._runs.inputs import Stop
from meshflow._runs.journal_table import JournalTable
from meshflow._runs.service import new_run_id
from meshflow._util.timings import timings
from meshflow.durable import Journal
from meshflow.serve import App, MemoryStore
from meshflow.serve.redis import RedisStore
from tests.durable.test_formats import add_unknown_keys
from tests.serve.servers import Events, in_thread, until
from tests.serve.shop import by, on_each_database, refund, with_a_short_lease
from tests.serve.test_answers import paused
from tests.serve.test_files import SENT

pytestmark = pytest.mark.slow

LOOK_UP = ToolCall("look_up")


def table_of(journal, name="clerk"):
    return JournalTable(journal, None, name, is_lasting=True)


def orphan(journal, name="clerk", *, is_attached=False, timeout=None, owner="ann"):
    """The id of a run whose server took it and died."""
    table = table_of(journal, name)
    attempt = table.new_attempt(new_run_id(), owner, {}, is_attached=is_attached)
    anyio.run(table.write, create_served_tables)
    anyio.run(table.create, attempt, owner, Job(task="go", timeout=timeout))
    return attempt.run_id


def test_a_shutdown_suspends_a_run_and_the_next_server_finishes_it(
    journal, shop, server, monkeypatch
):
    suspend = Attempt.suspend
    monkeypatch.setattr(Attempt, "suspend", lambda *given: (suspend(*given), shop.gate.set()))
    clerk, store = shop.agent(["Looking. ", LOOK_UP], "Found it."), MemoryStore()
    app = App(clerk, journal=journal, store=store, **shop.settings())

    with in_thread(app, server) as http:
        run_id = http.start()
        with http.follow(run_id) as response:
            last_id = Events(response).to_token().positions[-1]
        until(lambda: shop.lookups)
    assert ([result.status for result in shop.ended], len(clerk.model.requests)) == (["paused"], 1)

    with in_thread(app, server) as http:
        events = http.log(run_id, last_id)
        while events.chunks[0].kind != "restart":  # the rest of the first attempt may come first
            assert not events.chunks.pop(0).is_done
        del events.chunks[0]
        assert (events.status, events.text) == ("completed", "Looking. Found it.")
        assert http.once(run_id, "completed")["messages"][2]["content"] == "found"
    assert (shop.lookups, len(clerk.model.requests)) == (1, 2)


def test_a_step_that_outlasts_the_shutdown_is_cut_and_the_run_goes_on(journal, shop, monkeypatch):
    monkeypatch.setattr(timings, "suspend", 0.01)
    app = App(shop.agent(LOOK_UP, "Sorry."), journal=journal, **shop.settings())
    with in_thread(app, "hypercorn") as http:
        run_id = http.start()
        until(lambda: shop.lookups)
    with in_thread(app, "uvicorn") as http:
        assert not any(chunk.is_error for chunk in http.log(run_id).chunks)
        assert "interrupted" in http.once(run_id, "completed")["messages"][2]["content"]
    assert (shop.lookups, sum(result.usage.requests for result in shop.ended)) == (1, 2)


def test_a_resume_has_the_first_attempts_request_and_the_new_settings(journal, shop):
    clerk, prepared = shop.clerk(), []
    crew = Crew([Task("Refund {order}", agent=clerk)], name="crew")
    earlier = Message("user", "Earlier", files=[File(b"x" * 50_000, "text/plain")])

    def prepare_resume(owner, run_id):
        prepared.append((owner, run_id))
        return {"owner": "ignored", "history": [], "on_end": shop.on_end}

    settings = shop.settings(history=[earlier], files=earlier.files)
    app = App(crew, journal=journal, **settings | {"prepare_resume": prepare_resume})
    with in_thread(app, "uvicorn") as http:
        body = {"inputs": {"order": 42}, "files": [SENT], "background": True}
        run_id, (call_id,) = paused(http, http.post("/runs", json=body).json()["id"])
    with in_thread(app, "hypercorn") as http:
        http.answer(run_id, call_id)
        http.once(run_id, "completed")
    first, second = (request.messages for request in clerk.model.requests)
    assert (second[: len(first)], prepared) == (first, [("ann", run_id)])
    assert first[0] == earlier and len(first[1].files) == 2
    with closing(sqlite3.connect(repr(journal)[9:-2])) as database:
        (size,) = database.execute("SELECT sum(length(value)) FROM meshflow_entries").fetchone()
    assert size < 50_000 * 2  # the file is stored once


def test_a_reader_gets_the_whole_stream_once_the_log_is_gone(journal, shop):
    clerk = shop.agent(["Look", "ing. ", LOOK_UP], "Found it.")
    shop.gate.set()
    with in_thread(App(clerk, journal=journal), "uvicorn") as http:
        live = http.log(run_id := http.start())
    with in_thread(App(clerk, journal=journal), "hypercorn") as http:
        saved = http.log(run_id)
        assert (saved.status, saved.text) == ("completed", live.text)
        assert saved.chunks[-1] == live.chunks[-1]
        assert http.log(run_id, saved.positions[1]).chunks == saved.chunks[2:]
        restart, *rest = http.log(run_id, live.positions[1]).chunks
        assert (restart.kind, rest) == ("restart", saved.chunks)
        for event_id, status in (
            (live.positions[-1], 204),
            (saved.positions[-1], 204),
            ("3", 400),
            ("9-1", 400),
        ):
            with http.follow(run_id, event_id) as response:
                assert response.status_code == status
    assert len(clerk.model.requests) == 2


def test_a_run_goes_on_without_its_log_and_its_reader_still_gets_all(serve, journal, shop, redis):
    clerk = shop.agent(["Looking. ", LOOK_UP], "Found it.")
    http = serve(App(clerk, journal=journal, store=RedisStore(redis.url)))
    with http.follow(run_id := http.start()) as response:
        events = Events(response).to_token()
        until(lambda: shop.lookups)
        redis.call("FLUSHALL")
        shop.gate.set()
        kinds = [chunk.kind for chunk in events.to_end().chunks]
    del events.chunks[: kinds.index("restart") + 1]
    assert (events.status, events.text) == ("completed", "Looking. Found it.")
    assert http.status(run_id) == "completed"


@on_each_database
@with_a_short_lease
def test_only_this_nodes_background_runs_are_taken_up(serve, journal, shop):
    clerk = shop.agent("Hello.")
    anyio.run(lambda: shop.clerk().run("go", journal=journal, run_id="x" * 24))
    anyio.run(journal.answer, "x" * 24, anyio.run(journal.runs)[0].pending[0].id, True)
    other, attached = orphan(journal, "other"), orphan(journal, is_attached=True)
    background = orphan(journal)
    http = serve(App(clerk, journal=journal, **shop.settings()))
    assert http.once(background, "completed")["output"] == "Hello."
    http.once(attached, "failed")
    assert http.log(attached).ending == ("ReplicaLost", "failed")
    assert [http.get(f"/runs/{run_id}").status_code for run_id in (other, "x" * 24)] == [404] * 2
    statuses = {run.id: run.status for run in anyio.run(journal.runs)}
    assert (statuses[other], statuses["x" * 24]) == ("running", "paused")
    assert (len(clerk.model.requests), shop.refunds) == (1, [])


@on_each_database
@with_a_short_lease
def test_two_servers_take_each_run_up_once(serve, journal, shop):
    clerk, run_ids = shop.agent("Hello."), [orphan(journal) for _ in range(10)]
    one, _ = (serve(App(clerk, journal=journal, **shop.settings())) for _ in range(2))
    for run_id in run_ids:
        assert one.log(run_id).text == "Hello."
    assert (len(clerk.model.requests), len(shop.ended)) == (10, 10)


@pytest.mark.parametrize("ending", ["failed", "stopped", "stopped elsewhere", "left"])
@with_a_short_lease
def test_a_run_that_has_ended_is_final(serve, journal, shop, ending):
    clerk = shop.agent(["Half", ModelError("x") if ending == "failed" else math.inf])
    http, other = (serve(App(clerk, journal=journal, **shop.settings())) for _ in range(2))
    if ending == "left":
        with http.attend() as response:
            Events(response).to_token()
        run_id = response.headers["x-run-id"]
    else:
        with http.follow(run_id := http.start()) as response:
            Events(response).to_token()
        assert other.delete(f"/runs/{run_id}", **by("eve")).status_code == 404
        if ending != "failed":
            (http if ending == "stopped" else other).delete(f"/runs/{run_id}")
    status = "failed" if ending == "failed" else "cancelled"
    other.once(run_id, status)
    assert (other.log(run_id).status, other.log(run_id).text) == (status, "Half")
    later = orphan(journal, timeout=0)  # once this has been taken up, the other would have been
    other.once(later, "failed")
    assert [result.status for result in shop.ended] == [status, "failed"]
    assert len(clerk.model.requests) == 1


@with_a_short_lease
def test_a_run_that_is_stopped_while_its_server_is_dead_never_comes_back(serve, journal, shop):
    clerk = shop.agent("Hello.")
    anyio.run(table_of(journal).post, run_id := orphan(journal, owner=""), Stop())
    http = serve(App(clerk, journal=journal))
    assert (http.log(run_id).status, clerk.model.requests) == ("cancelled", [])


def test_a_run_whose_settings_cannot_be_had_fails_after_five_tries(serve, tmp_path, shop, haste):
    calls = []

    def prepare_resume(owner, run_id):
        calls.append(run_id)
        raise KeyError("no such user")

    with Journal(tmp_path / "runs.db", lease=0.02) as journal:
        run_id = orphan(journal, owner="")
        app = App(shop.agent("Hi"), journal=journal, prepare_resume=prepare_resume)
        with in_thread(app, "uvicorn") as http:
            http.once(run_id, "failed")
            assert "5 times" in http.log(run_id).chunks[-2].content
    assert len(calls) == 5 + 1  # the last is only for its `on_end`


def test_the_deadline_spans_attempts_but_not_pauses(serve, journal, shop, tmp_path):
    def pass_time(seconds):
        with closing(sqlite3.connect(tmp_path / "runs.db")) as database, database:
            database.execute("UPDATE meshflow_served SET clock_since = clock_since - ?", [seconds])

    clerk = shop.agent(refund(1), LOOK_UP, refund(2), [math.inf])
    http = serve(App(clerk, journal=journal, background_timeout=100, **shop.settings()))
    run_id, (call_id,) = paused(http)
    pass_time(1000)
    http.answer(run_id, call_id)
    until(lambda: shop.lookups)
    pass_time(1000)
    shop.gate.set()
    http.answer(run_id, paused(http, run_id)[1][0])
    http.once(run_id, "failed")
    assert (http.log(run_id).ending, shop.refunds) == (("RunTimeout", "failed"), [1])
    assert http.log(run_id).status == "failed"


@with_a_short_lease
def test_a_resume_has_only_the_time_that_is_left(serve, journal, shop):
    run_id = orphan(journal, timeout=1.5, owner="")  # of which the lease takes a second
    http = serve(App(shop.agent([math.inf]), journal=journal, background_timeout=1000))
    assert http.log(run_id).ending == ("RunTimeout", "failed")


def test_forgetting_a_run_leaves_nothing_of_it(serve, journal, shop, tmp_path):
    http = serve(App(shop.clerk(), journal=journal))
    run_id, _ = paused(http)
    with http.follow(run_id, http.log(run_id).positions[-1]) as waiting:
        assert anyio.run(journal.forget, run_id)
        assert Events(waiting).to_end().chunks == []
    assert http.get(f"/runs/{run_id}").status_code == 404
    with closing(sqlite3.connect(tmp_path / "runs.db")) as database:
        for table in ("meshflow_served", "meshflow_entries"):
            assert database.execute(f"SELECT * FROM {table}").fetchall() == []


def test_runs_from_before_the_journal_are_still_read_from_their_logs(journal, shop):
    store, clerk = MemoryStore(), shop.agent("Hello.")
    with in_thread(App(clerk, store=store), "uvicorn") as http:
        before = http.log(run_id := http.start())
    with in_thread(App(clerk, store=store, journal=journal), "uvicorn") as http:
        assert (http.log(run_id).positions, http.status(run_id)) == (before.positions, "completed")


def test_a_journal_that_cannot_be_used_is_a_503(serve, journal, shop):
    http = serve(App(shop.clerk(), journal=journal))
    assert http.get("/").is_success  # it has started
    journal.close()
    response = http.post("/runs", json={"task": "go"})
    assert (response.status_code, response.json()) == (
        503,
        {"detail": "the journal is unavailable"},
    )


@pytest.mark.parametrize("has_later_keys", [False, True])
def test_the_served_runs_of_format_1_open_and_resume(tmp_path, shop, haste, has_later_keys):
    """The fixture was written by this clerk, and is never edited."""
    path = shutil.copy(Path(__file__).parent.parent / "formats/journal-1-served.db", tmp_path)
    if has_later_keys:
        add_unknown_keys(path)
    clerk = shop.clerk()
    with Journal(path) as journal:
        ids = {run.status: run.id for run in anyio.run(journal.runs)}
        with in_thread(App(clerk, journal=journal, **shop.settings()), "uvicorn") as http:
            assert http.log(ids["completed"]).text == "One moment. It is done."
            assert http.once(ids["completed"], "completed")["output"] == "It is done."
            http.answer(ids["paused"], paused(http, ids["paused"])[1][0])
            assert http.once(ids["paused"], "completed")["usage"]["requests"] == 2
    (request,) = clerk.model.requests
    assert [(m.content, len(m.files)) for m in request.messages[:2]] == [("Hello", 1), ("go", 1)]


def test_a_paused_run_of_format_1_can_be_stopped(serve, tmp_path, shop, haste, storage):
    path = shutil.copy(Path(__file__).parent.parent / "formats/journal-1-served.db", tmp_path)
    (run,) = anyio.run((journal := storage.enter_context(Journal(path))).runs, "paused")
    http = serve(App(shop.clerk(), journal=journal, **shop.settings()))
    http.delete(f"/runs/{run.id}")
    said = [message["content"] for message in http.once(run.id, "cancelled")["messages"]]
    assert said == ["go", "One moment. ", "cancelled before it started"]
    assert (http.log(run.id).status, http.log(run.id).text) == ("cancelled", "One moment. ")


class SlowSettings:
    """A `prepare_resume` that takes until its `gate` is set."""

    def __init__(self, shop):
        self.calls, self.shop = 0, shop

    async def __call__(self, owner, run_id):
        self.calls += 1
        await self.shop.look_up()
        return {}


def test_a_stop_while_the_settings_are_fetched_runs_nothing(serve, journal, shop):
    slow = SlowSettings(shop)
    http = serve(App(shop.clerk(), journal=journal, **shop.settings() | {"prepare_resume": slow}))
    run_id, (call_id,) = paused(http)
    http.answer(run_id, call_id)
    until(lambda: slow.calls)
    http.delete(f"/runs/{run_id}")
    shop.gate.set()
    assert (http.once(run_id, "cancelled")["usage"]["requests"], shop.refunds) == (1, [])


@with_a_short_lease
def test_the_lease_is_kept_while_the_settings_are_fetched(serve, journal, shop):
    slow, run_id = SlowSettings(shop), orphan(journal, owner="")
    http, _ = (serve(App(shop.agent("Hi"), journal=journal, prepare_resume=slow)) for _ in range(2))
    until(lambda: slow.calls)
    orphan(journal, owner="")  # by the time that this lease has lapsed, the other would have
    until(lambda: slow.calls > 1)
    shop.gate.set()
    assert (http.log(run_id).positions[-1][0], slow.calls) == ("2", 2)


@with_a_short_lease
def test_a_run_that_died_with_its_client_ends_even_if_the_first_try_is_cut(journal, shop):
    slow, clerk = SlowSettings(shop), shop.agent("Hi")
    run_id = orphan(journal, is_attached=True, owner="")
    with in_thread(App(clerk, journal=journal, prepare_resume=slow), "uvicorn"):
        until(lambda: slow.calls)
    with in_thread(App(clerk, journal=journal), "uvicorn") as http:
        assert (http.log(run_id).ending, clerk.model.requests) == (("ReplicaLost", "failed"), [])


@with_a_short_lease
def test_a_fault_in_taking_up_one_run_leaves_the_others_alone(
    serve, server, journal, shop, monkeypatch, caplog
):
    async def take(table, run_id):
        raise ValueError("a damaged row")

    clerk = shop.agent(LOOK_UP, "Found it.")
    http = serve(App(clerk, journal=journal, **shop.settings()), server)
    at_work = http.start()
    until(lambda: shop.lookups)
    with monkeypatch.context() as patch:
        patch.setattr(JournalTable, "take", take)
        damaged = orphan(journal)
        until(lambda: f"taking up the run {damaged}" in caplog.text)
    shop.gate.set()
    assert http.once(at_work, "completed") and http.once(damaged, "completed")
    assert shop.lookups == 2


def test_a_run_can_be_stopped_after_a_deploy_has_changed_its_node(journal, shop):
    crew = Crew([Task("Refund {order}", agent=shop.clerk())], name="desk")
    with in_thread(App(crew, journal=journal), "uvicorn") as http:
        body = {"inputs": {"order": 42}, "background": True}
        run_id, _ = paused(http, http.post("/runs", json=body).json()["id"])
    with in_thread(App(shop.agent("Hi", name="desk"), journal=journal), "uvicorn") as http:
        http.delete(f"/runs/{run_id}")
        assert http.once(run_id, "cancelled")["usage"]["requests"] == 1


@with_a_short_lease
def test_a_run_that_is_postponed_can_still_be_stopped(serve, journal, shop):
    table, run_id = table_of(journal), orphan(journal, owner="")
    while isinstance(attempt := anyio.run(table.take, run_id), RunRow):
        until(lambda: anyio.run(table.row, run_id).can_be_taken)
    table.lease_seconds = 1000
    anyio.run(table.postpone, attempt)
    http = serve(App(shop.agent("Hi"), journal=journal))
    http.delete(f"/runs/{run_id}")
    assert http.log(run_id).status == "cancelled"


@with_a_short_lease
def test_a_dead_servers_run_is_resumed_even_if_the_clock_was_set_back(
    serve, journal, shop, tmp_path
):
    run_id = orphan(journal, owner="")
    with closing(sqlite3.connect(tmp_path / "runs.db")) as database, database:
        database.execute("UPDATE meshflow_runs SET leased_until = leased_until + 3600")
    assert serve(App(shop.agent("Hi"), journal=journal)).once(run_id, "completed")


@on_each_database
def test_an_app_deletes_the_logs_of_a_run_that_was_forgotten_while_it_was_down(
    journal, shop, redis
):
    app = App(shop.clerk(), journal=journal, store=RedisStore(redis.url), **shop.settings())
    with in_thread(app, "uvicorn") as http:
        run_id, (call_id,) = paused(http)
        http.answer(run_id, call_id)
        http.once(run_id, "completed")
    assert anyio.run(journal.forget, run_id) and redis.call("DBSIZE") != ":0"
    with in_thread(app, "hypercorn"):
        until(lambda: redis.call("DBSIZE") == ":0")
