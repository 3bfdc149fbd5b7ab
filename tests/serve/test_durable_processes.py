"""`meshflow serve --journal` on a SQLite file, through real signals."""

import signal
from contextlib import suppress

import anyio
import httpx2
import pytest

from meshflow._runs.inputs import Stop
from meshflow.durable import Journal
from tests.serve.fleet import ROOT, Fleet, Reader, obey, text_of
from tests.serve.servers import Events, Process, model_of, until, with_timings
from tests.serve.test_answers import paused
from tests.serve.test_durable import table_of
from tests.serve.worker_team import agent
from tests.support.grammar import check_grammar
from tests.support.ports import free_port
from tests.support.server import Server

pytestmark = pytest.mark.slow


@pytest.fixture
def fleet(stack, tmp_path):
    upstream = stack.enter_context(Server(obey))
    return Fleet(stack, tmp_path, upstream, "--journal", "runs.db", lease=1)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_run_goes_through_a_deploy_a_crash_and_a_pause(fleet, backend):
    port, script = free_port(), "one two refund"

    def start():
        server = fleet.replica("--backend", backend, port=port)
        return server, server.client()

    server, http = start()
    run_id = http.start(script)
    reader = Reader(run_id, http.base_url)
    fleet.inside("one")
    with http.follow(run_id) as response:
        events = Events(response).to_token()
        server.popen.send_signal(signal.SIGTERM)
        assert not any(chunk.is_done or chunk.is_error for chunk in events.to_end().chunks)
    fleet.finish("one")
    assert (server.wait(), len(fleet.upstream.requests)) == (0, 1)

    server, _ = start()
    fleet.inside("two")
    server.kill()

    server, http = start()
    _, (call_id,) = paused(http, run_id)
    until(lambda: reader.statuses)
    server.popen.send_signal(signal.SIGTERM)
    assert server.wait() == 0

    server, http = start()
    assert http.answer(run_id, call_id).status_code == 202
    assert (reader.text(), reader.statuses) == (text_of(script), ["paused", "completed"])
    assert check_grammar(reader.chunks) == "completed"
    results = [m["content"] for m in http.once(run_id, "completed")["messages"] if m["call_id"]]
    assert (results[0], "interrupted" in results[1]) == ("one is done", True)
    assert (fleet.count(), len(fleet.upstream.requests)) == ({"one": 1, "two": 1, "refund": 1}, 4)


def test_a_run_that_kills_its_process_every_time_ends_as_failed(fleet):
    server = fleet.replica()
    http = server.client()
    run_id, (call_id,) = paused(http, http.start("refund crash"))  # so that its id gets out
    with suppress(httpx2.TransportError):
        http.answer(run_id, call_id)
    assert server.wait() == -signal.SIGKILL
    for _ in range(5):
        assert fleet.replica().wait() == -signal.SIGKILL
    http = fleet.replica().client()
    assert http.once(run_id, "failed")["usage"]["requests"] == 2
    assert http.log(run_id).ending == ("ReplicaLost", "failed")
    assert fleet.count() == {"refund": 1, "crash": 6}


def test_a_stopped_run_never_comes_back_and_an_attached_one_fails(fleet):
    server = fleet.replica()
    http = server.client()
    stopped, witness = http.start("hang"), http.start("one")
    with http.attend("hang") as response:
        Events(response).to_token()
        fleet.inside("one")
        fleet.upstream.block_until(lambda: len(fleet.upstream.requests) == 3)
        assert http.delete(f"/runs/{stopped}").status_code == 202
        server.kill()
    http = fleet.replica().client()
    http.once(witness, "completed")
    http.once(stopped, "cancelled")
    http.once(response.headers["x-run-id"], "failed")
    assert len(fleet.upstream.requests) == 3 + 1


def test_with_a_journal_in_memory_a_shutdown_closes_every_stream(stack, tmp_path):
    server = Fleet(stack, tmp_path, stack.enter_context(Server(obey))).replica()
    http = server.client()
    with http.follow(http.start("hang")) as response:
        events = Events(response).to_token()
        server.popen.send_signal(signal.SIGTERM)
        assert events.to_end().status == "cancelled"
    assert server.wait() == 0


def test_the_runs_beside_one_that_kills_its_process_do_not_fail(fleet):
    server = fleet.replica()
    http = server.client()
    healthy = [http.start("hang") for _ in range(3)]
    fleet.upstream.block_until(lambda: len(fleet.upstream.requests) == 3)
    run_id, (call_id,) = paused(http, http.start("refund crash"))
    with suppress(httpx2.TransportError):
        http.answer(run_id, call_id)
    assert server.wait() == -signal.SIGKILL
    for _ in range(5):
        assert fleet.replica().wait() == -signal.SIGKILL
    http = fleet.replica().client()
    http.once(run_id, "failed")
    asked = len(fleet.upstream.requests)
    for each in healthy:
        assert http.status(each) == "running"
        http.delete(f"/runs/{each}")
        http.once(each, "cancelled")
    assert fleet.count() == {"refund": 1, "crash": 6} and asked > 3


def test_a_run_that_is_stopped_on_a_dead_server_ends_with_all_that_it_did(fleet):
    server = fleet.replica()
    http = server.client()
    run_id, (call_id,) = paused(http, http.start("refund hang"))
    http.answer(run_id, call_id)
    fleet.upstream.block_until(lambda: len(fleet.upstream.requests) == 2)
    server.kill()
    with Journal(fleet.folder / "runs.db") as journal:
        anyio.run(table_of(journal, agent.name).post, run_id, Stop())
    http = fleet.replica().client()
    messages, events = http.once(run_id, "cancelled")["messages"], http.log(run_id)
    (result,) = (chunk for chunk in events.chunks if chunk.kind == "tool_result")
    assert (messages[2]["content"], result.metadata["failed"]) == (result.content, False)
    assert (events.status, len(fleet.upstream.requests)) == ("cancelled", 2)


UNDER_UVICORN = """
import sys, uvicorn
from meshflow.durable import Journal
from meshflow.serve import App
from tests.serve.worker_team import agent
with Journal("runs.db") as journal:
    uvicorn.run(App(agent, journal=journal), port=0)
"""


def test_under_uvicorns_own_signal_handler_sigterm_suspends_and_stops(fleet, stack):
    program = with_timings(suspend=0.1) + UNDER_UVICORN
    environment = {"PYTHONPATH": str(ROOT), **model_of(fleet.upstream)}
    server = stack.enter_context(Process(fleet.folder, "-c", program, **environment))
    http = server.client()
    background = http.start("hang")
    with http.attend("hang") as response:
        events = Events(response).to_token()
        server.popen.send_signal(signal.SIGTERM)
        assert events.to_end().status == "cancelled"
    server.wait()
    with Journal(fleet.folder / "runs.db") as journal:
        assert anyio.run(table_of(journal, agent.name).row, background).state == "due"
