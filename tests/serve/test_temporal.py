"""Replicas and workers on real Temporal, PostgreSQL and Redis servers."""

import base64
import json
import re
import signal
import time
from contextlib import suppress
from datetime import datetime

import anyio
import httpx2
import pytest

from meshflow.durable import Journal
from tests.serve.fleet import Fleet, Reader, Temporal, obey, text_of
from tests.serve.servers import STARTUP, Redis, until
from tests.serve.test_answers import paused
from tests.support.server import Response, Server, answer

pytestmark = pytest.mark.slow

DIES_BEFORE_TELLING = (
    "import meshflow.durable.temporal as t\nt._OpenTemporal.tell = lambda *_, **__: os._exit(9)"
)
DELAY = """
import anyio
from meshflow._runs.dispatcher import Dispatcher
from meshflow.durable.temporal import _OpenTemporal
attempt, tell = Dispatcher.attempt, _OpenTemporal.tell
async def delay():
    while not os.path.exists("delay"):
        await anyio.sleep(0.01)
"""
CANCELS_LATE = f"""{DELAY}
async def tell_late(self, run_id, *, is_stopped):
    if is_stopped:
        await delay()
    await tell(self, run_id, is_stopped=is_stopped)
_OpenTemporal.tell = tell_late
"""
REPORTS_LATE = f"""{DELAY}
async def attempt_late(self, run_id):
    state = await attempt(self, run_id)
    await delay()
    return state
Dispatcher.attempt = attempt_late
"""


@pytest.fixture(scope="module")
def temporal(tmp_path_factory):
    with Temporal(tmp_path_factory.mktemp("temporal")) as server:
        yield server


@pytest.fixture
def make_fleet(stack, tmp_path, temporal, postgres):
    redis = stack.enter_context(Redis(tmp_path))
    location = postgres.new_location()
    flags = ["--temporal", temporal.address, "--task-queue", str(tmp_path), "--redis", redis.url]

    def make(lease=2, model=obey):
        upstream = stack.enter_context(Server(model))
        fleet = Fleet(stack, tmp_path, upstream, *flags, "--journal", location, lease=lease)
        fleet.redis, fleet.location = redis, location
        return fleet

    return make


def two_replicas(fleet):
    replicas = [fleet.replica(), fleet.replica("--backend", "trio")]
    return replicas, [replica.client() for replica in replicas]


def test_another_worker_finishes_the_run_of_one_that_is_killed(make_fleet, temporal):
    fleet, script = make_fleet(lease=None), "one two"
    workers, (_, (http, other)) = fleet.workers(2), two_replicas(fleet)
    fleet.finish("one")
    reader = Reader(run_id := http.start(script), other.base_url)
    pid = fleet.inside("two")
    next(worker for worker in workers if worker.popen.pid == pid).kill()
    killed_at = time.monotonic()
    assert (reader.text(), reader.statuses) == (text_of(script), ["completed"])
    assert time.monotonic() - killed_at < 15  # the promise, with the default lease of 10 s
    assert (fleet.count(), len(fleet.upstream.requests)) == ({"one": 1, "two": 1}, 3)

    until(lambda: temporal.status(run_id) == "completed")
    payloads = re.findall(r"'data': '(.*?)'", str(temporal.workflow("show", run_id)))
    assert {json.loads(base64.b64decode(each)) for each in payloads} <= {run_id, "ended", None}


def test_a_paused_run_outlasts_every_process(make_fleet, temporal):
    fleet = make_fleet()
    workers, (replicas, (http, _)) = fleet.workers(2), two_replicas(fleet)
    run_id, (call_id,) = paused(http, http.start("refund one"))
    for process in (*workers, *replicas):
        process.kill()
    temporal.kill()
    temporal.start()
    http = fleet.replica().client()
    assert http.answer(run_id, call_id).status_code == 202
    fleet.finish("one")
    fleet.workers(1, "--backend", "trio")
    assert Reader(run_id, http.base_url).text() == text_of("refund one")
    assert (fleet.count(), len(fleet.upstream.requests)) == ({"refund": 1, "one": 1}, 3)
    assert fleet.effects[-1][2].startswith("trio")


def test_runs_queue_past_a_workers_limit_and_are_stopped_wherever_they_are(make_fleet, temporal):
    fleet = make_fleet()
    _, (_, (http, other)) = fleet.workers(2, "--max-runs", "1"), two_replicas(fleet)
    waiting, _ = paused(http, http.start("refund"))
    running = [http.start("hang"), http.start("hang")]
    fleet.upstream.block_until(lambda: len(fleet.upstream.requests) == 3)
    queued, last = http.start("hang"), http.start("one")
    for run_id in (queued, waiting):
        other.delete(f"/runs/{run_id}")
        other.once(run_id, "cancelled")
    assert (len(fleet.upstream.requests), fleet.upstream.open_connections) == (3, 2)

    other.delete(f"/runs/{running[0]}")
    fleet.inside("one")  # which has its place
    fleet.finish("one")
    http.once(last, "completed")
    temporal.workflow("cancel", running[1])
    for run_id in running:
        assert http.once(run_id, "cancelled") and http.log(run_id).text == "hang, "
    for run_id in (queued, waiting, *running):
        until(lambda run_id=run_id: temporal.status(run_id) != "running")

    before = len(fleet.upstream.requests)
    run_id = http.start("hang")
    fleet.upstream.block_until(lambda: len(fleet.upstream.requests) > before)
    asked_at, with_idle_ones = time.monotonic(), fleet.upstream.open_connections
    other.delete(f"/runs/{run_id}")
    fleet.upstream.block_until(lambda: fleet.upstream.open_connections < with_idle_ones)
    assert time.monotonic() - asked_at < 2


def test_a_worker_that_is_told_to_stop_hands_its_run_on(make_fleet):
    fleet = make_fleet()
    (worker,), http = fleet.workers(), fleet.replica().client()
    reader = Reader(http.start("one two"), http.base_url)
    fleet.inside("one")
    worker.popen.send_signal(signal.SIGTERM)
    (successor,) = fleet.workers(1, "--fast")
    fleet.finish("one")
    assert (worker.wait(), fleet.inside("two")) == (0, successor.popen.pid)
    fleet.finish("two")
    assert (reader.text(), reader.statuses) == (text_of("one two"), ["completed"])
    assert not any(chunk.metadata.get("failed") for chunk in reader.chunks)


def test_each_server_is_restarted_in_mid_run(make_fleet, temporal, postgres):
    fleet, script = make_fleet(), "redis postgres temporal"
    _, (_, (http, other)) = fleet.workers(2), two_replicas(fleet)
    reader = Reader(http.start(script), http.base_url, other.base_url)
    for name, stop, start in (
        ("redis", fleet.redis.kill, fleet.redis.start),
        ("postgres", postgres.stop, postgres.start),
        ("temporal", temporal.kill, temporal.start),
    ):
        fleet.inside(name)
        stop()
        fleet.finish(name)  # so that the run needs the server while it is away
        start()
    assert (reader.text(), reader.statuses) == (text_of(script), ["completed"])
    assert (fleet.count(), len(fleet.upstream.requests)) == (dict.fromkeys(script.split(), 1), 4)
    assert Reader(other.start("redis"), http.base_url).text() == text_of("redis")


def test_a_replica_that_dies_before_it_tells_temporal_loses_nothing(make_fleet):
    fleet = make_fleet()

    def die_at(request):
        replica = fleet.replica(setup=DIES_BEFORE_TELLING)
        with suppress(httpx2.TransportError):
            request(replica.client())
        assert replica.wait() == 9

    die_at(lambda http: http.start("refund"))
    with Journal(fleet.location) as journal:
        (run,) = anyio.run(journal.runs)
    replica = fleet.replica()
    (worker,) = fleet.workers()
    _, (call_id,) = paused(replica.client(), run.id)
    replica.kill()
    worker.kill()
    die_at(lambda http: http.answer(run.id, call_id))
    fleet.workers()
    assert fleet.replica().client().once(run.id, "completed")["output"] == "The end."
    assert fleet.count() == {"refund": 1}


@pytest.mark.parametrize(
    ("variable", "value"), [("TEMPORAL_NAMESPACE", "nowhere"), ("TEMPORAL_API_KEY", "hunter2")]
)
def test_settings_come_from_the_environment_and_a_wrong_one_is_a_line(make_fleet, variable, value):
    worker = make_fleet().start("worker", **{variable: value})  # a key turns TLS on
    assert worker.popen.wait(STARTUP) == 1
    assert "Temporal at 127.0.0.1" in worker.stderr.splitlines()[-1]
    assert "hunter2" not in worker.stderr and "Traceback" not in worker.stderr


def test_forgetting_a_run_ends_its_workflow_and_deletes_its_logs(make_fleet, temporal):
    fleet = make_fleet()
    _, http = fleet.workers(), fleet.replica().client()
    run_ids = paused(http, http.start("refund"))[0], http.start("one")
    fleet.inside("one")
    with Journal(fleet.location) as journal:
        assert all(anyio.run(journal.forget, run_id) for run_id in run_ids)
    until(lambda: "running" not in map(temporal.status, run_ids))
    until(lambda: fleet.redis.call("DBSIZE") == ":0")


@pytest.mark.parametrize("loss", ["terminated", "data lost"])
def test_a_run_whose_workflow_is_gone_is_queued_again(make_fleet, temporal, loss):
    fleet = make_fleet()
    (worker,), http = fleet.workers(1, "--max-runs", "1"), fleet.replica().client()
    at_work = http.start("one")
    fleet.inside("one")
    queued = http.start("two")
    until(lambda: temporal.has(queued))
    worker.kill()
    if loss == "terminated":
        for run_id in (at_work, queued):
            temporal.workflow("terminate", run_id)
    else:
        temporal.lose_data()
    fleet.finish("two")
    fleet.workers()
    assert http.once(at_work, "completed") and http.once(queued, "completed")
    assert fleet.count() == {"one": 1, "two": 1}


def test_heartbeats_are_rare_and_a_cancel_in_temporal_does_not_wait_for_one(make_fleet, temporal):
    def last_heartbeat():
        (activity,) = temporal.workflow("describe", run_id)["pendingActivities"]
        return (at := activity.get("lastHeartbeatTime")) and datetime.fromisoformat(at)

    fleet = make_fleet()
    _, http = fleet.workers(1, "--max-runs", "1"), fleet.replica().client()
    run_id = http.start("one")
    fleet.inside("one")
    first = until(last_heartbeat)
    second = until(lambda: (beat := last_heartbeat()) != first and beat)
    assert (second - first).total_seconds() >= 3
    temporal.workflow("cancel", run_id)
    http.once(run_id, "cancelled")
    events = [event["eventType"] for event in temporal.workflow("show", run_id)["events"]]
    assert "EVENT_TYPE_ACTIVITY_TASK_CANCELED" not in events  # which a heartbeat would have led to


def test_workers_take_a_threads_turns_in_order_through_a_message_a_kill_and_a_retry(make_fleet):
    fleet = make_fleet()
    flags = [f"--enable={name}" for name in ("threads", "messages", "retry")]
    workers = fleet.workers(1) + fleet.workers(1, "--backend", "trio")
    http = fleet.replica(*flags).client()

    def say(task, thread="t"):
        return http.post("/runs", json={"task": task, "thread": thread, "background": True}).json()[
            "id"
        ]

    def said(request):
        return [m["content"] for m in request.json["messages"] if m["role"] == "user"]

    first, second, third = say("one"), say("second"), say("third")
    pid = fleet.inside("one")
    assert http.post(f"/runs/{first}/messages", json={"text": "more"}).status_code == 202
    assert [t["status"] for t in http.get("/threads/t").json()["turns"]] == [
        "running",
        "queued",
        "queued",
    ]
    http.delete(f"/runs/{second}")
    next(worker for worker in workers if worker.popen.pid == pid).kill()
    http.once(third, "completed")
    assert said(fleet.upstream.requests[-1]) == ["one", "more", "second\n\nthird"]
    assert fleet.count() == {"one": 1}

    stopped = say("two", "u")
    fleet.inside("two")
    http.delete(f"/runs/{stopped}")
    http.once(stopped, "cancelled")
    assert http.post(f"/runs/{stopped}/retry").status_code == 202
    assert http.once(stopped, "completed") and fleet.count() == {"one": 1, "two": 1}


def test_a_stop_that_reaches_temporal_late_does_not_stop_the_retry(make_fleet, temporal):
    fleet = make_fleet(lease=60)
    _, http = fleet.workers(), fleet.replica("--enable=retry", setup=CANCELS_LATE).client()
    run_id = http.start("one two")
    fleet.inside("one")
    http.delete(f"/runs/{run_id}")
    http.once(run_id, "cancelled")
    until(lambda: temporal.status(run_id) != "running")
    assert http.post(f"/runs/{run_id}/retry").status_code == 202
    fleet.inside("two")
    fleet.finish("delay")
    until(lambda: temporal.status(run_id) == "canceled")
    fleet.finish("two")
    assert http.once(run_id, "completed") and fleet.count() == {"one": 1, "two": 1}


def test_a_retry_wakes_a_workflow_that_has_yet_to_hear_of_the_end(make_fleet, temporal):
    replies = [Response([b"{}"], status=400), answer("The end.")]
    # The lease is so long that no check of the queue makes up for a lost wake.
    fleet = make_fleet(lease=60, model=lambda request: replies.pop(0))
    fleet.workers(setup=REPORTS_LATE)
    http = fleet.replica("--enable=retry").client()
    run_id = http.start()
    http.once(run_id, "failed")
    assert http.post(f"/runs/{run_id}/retry").status_code == 202
    until(lambda: str(temporal.workflow("show", run_id)).count("EXECUTION_SIGNALED") >= 2)
    fleet.finish("delay")
    assert http.once(run_id, "completed")["output"] == "The end."
