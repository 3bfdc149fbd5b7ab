"""Two replicas on one Redis, one on each backend, and the failures between them."""

import gc
import threading

import pytest

from meshflow import Agent, ToolCall
from meshflow.models import OpenAIChat
from meshflow.serve import App
from meshflow.serve.redis import RedisStore
from tests.serve.servers import IN_HASTE, Events, command, model_of, until
from tests.support.server import DONE, Response, Server, delta, token

pytestmark = pytest.mark.slow

WORDS = [f"{number} " for number in range(700)]  # more than one read of the log takes


@pytest.fixture(autouse=True)
def _hasty_and_leaving_nothing_open(haste):
    yield
    gc.collect()


@pytest.fixture
def go_on():
    return threading.Event()


@pytest.fixture
def upstream(stack, go_on):
    """A model that says one token, and the rest after `go_on`."""
    steps = [token("Hi "), go_on, *map(token, WORDS), delta("stop"), DONE]
    return stack.enter_context(Server(Response(steps)))


@pytest.fixture
def replica(redis, upstream, serve):
    agent = Agent("writer", model=OpenAIChat("m", base_url=upstream.url))
    return lambda server: serve(App(agent, store=RedisStore(redis.url)), server)


@pytest.fixture
def pair(replica, server):
    return replica(server), replica("uvicorn" if server == "hypercorn" else "hypercorn")


@pytest.fixture
def under_way(pair, stack):
    """A run on the first replica: its id, its own client's events, and a follower's elsewhere."""
    response = stack.enter_context(pair[0].attend())
    run_id = response.headers["x-run-id"]
    followed = Events(stack.enter_context(pair[1].follow(run_id)))
    return run_id, Events(response).to_token(), followed.to_token()


def check_both_serve(pair, go_on):
    go_on.set()
    for one, other in (pair, reversed(pair)):
        assert other.log(one.start()).status == "completed"


def test_a_reader_reconnects_on_another_replica_with_no_gap_or_repeat(pair, go_on):
    one, other = pair
    run_id = one.start()
    with one.follow(run_id) as response:
        first = Events(response).to_token()
    with other.follow(run_id, first.positions[-1]) as response:
        go_on.set()
        rest = Events(response).to_end()
    whole = one.log(run_id)
    assert first.chunks + rest.chunks == whole.chunks
    assert first.positions + rest.positions == list(range(1, len(whole.chunks) + 1))
    assert (whole.status, whole.chunks[-1].content) == ("completed", "Hi " + "".join(WORDS))


def test_another_replica_stops_a_run(pair, under_way, upstream):
    run_id, attended, followed = under_way
    assert pair[1].delete(f"/runs/{run_id}").status_code == 202
    assert attended.to_end().chunks == followed.to_end().chunks
    assert followed.status == pair[1].status(run_id) == "cancelled"
    upstream.join()


def test_readers_of_a_killed_replicas_run_all_get_one_ending(
    replica, redis, upstream, stack, tmp_path
):
    doomed = command(tmp_path, "--redis", redis.url, setup=IN_HASTE, **model_of(upstream))
    run_id = stack.enter_context(doomed).client().start()
    others = replica("uvicorn"), replica("hypercorn")
    one, two = (Events(stack.enter_context(other.follow(run_id))).to_token() for other in others)
    doomed.popen.kill()
    assert one.to_end().chunks == two.to_end().chunks == others[0].log(run_id).chunks
    assert (one.status, one.ending[0]) == ("failed", "ReplicaLost")
    assert one.chunks[-1].metadata["outputs"] == {"writer": "Hi "}
    assert others[1].status(run_id) == "failed"


@pytest.mark.parametrize("redis", [("--appendonly", "yes")], indirect=True, ids=["persistent"])
def test_a_run_rides_out_a_restart_of_redis(pair, redis, under_way, go_on):
    _, attended, followed = under_way
    redis.kill()
    go_on.set()
    redis.start()
    assert attended.to_end().chunks == followed.to_end().chunks
    assert followed.positions == list(range(1, len(followed.chunks) + 1))
    assert followed.status == "completed"
    check_both_serve(pair, go_on)


def test_a_run_whose_log_is_lost_in_a_restart_is_stopped(pair, redis, under_way, upstream, go_on):
    run_id, attended, followed = under_way
    redis.kill()
    redis.start()
    assert followed.to_end().ending == ("LogUnavailable", "failed")
    assert attended.to_end().status == "cancelled"
    assert pair[1].get(f"/runs/{run_id}").status_code == 404
    upstream.join()
    check_both_serve(pair, go_on)


def test_a_log_that_comes_back_from_an_old_snapshot_ends_as_failed(pair, redis, under_way, go_on):
    run_id, attended, _ = under_way
    redis.call("SAVE")
    go_on.set()
    assert attended.to_end().status == "completed"
    redis.kill()
    redis.start()
    events = pair[1].log(run_id)
    assert (events.status, events.ending[0]) == ("failed", "ReplicaLost")


def test_nothing_waits_for_ever_on_a_frozen_redis(pair, redis, under_way, upstream, go_on):
    run_id, attended, followed = under_way
    with redis.frozen():
        refused = pair[1].post("/runs", json={"task": "go"})
        assert (refused.status_code, len(upstream.requests)) == (503, 1)
        assert attended.to_end().status == "cancelled"
        assert followed.to_end().ending == ("LogUnavailable", "failed")
        assert followed.positions[-2:] == [None, None]
        upstream.join()
    check_both_serve(pair, go_on)
    until(lambda: pair[1].status(run_id) == "cancelled")


def test_a_run_that_ends_while_redis_is_away_has_one_outcome(serve, server, redis, shop, caplog):
    clerk = shop.agent(["Looking. ", ToolCall("look_up")], "Found it.")
    apps = [App(clerk, store=RedisStore(redis.url), prepare=lambda _: {"on_end": shop.on_end})]
    first, other = serve(apps[0], server), serve(App(clerk, store=RedisStore(redis.url)))
    with other.follow(run_id := first.start()) as response:
        events = Events(response).to_token()
        until(lambda: shop.lookups)
        with redis.frozen():
            shop.gate.set()
            until(lambda: shop.ended and f"logging the run {run_id} failed" in caplog.text)
        assert (events.to_end().status, events.text) == ("completed", "Looking. Found it.")
    assert (shop.ended[0].status, other.status(run_id)) == ("completed", "completed")
