"""What every store promises, the bounds of the one in memory, and Redis's stored format."""

import gc
import json
import math
import time
import warnings
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import pytest

from meshflow import Agent
from meshflow._runs.store import LogHeader, StoreError, open_store, with_retries
from meshflow._util.timings import timings
from meshflow.serve import App, MemoryStore
from meshflow.serve.redis import RedisStore
from meshflow.testing import FunctionModel, ScriptedModel
from tests.serve.asgi import Call
from tests.serve.servers import Events, Redis
from tests.support.fakes import echo
from tests.support.steering import until
from tests.support.stored import survives

FORMAT_1 = json.loads((Path(__file__).parents[1] / "formats/run-log-1.json").read_text())


@pytest.fixture(params=["memory", "redis"])
def store(request):
    if request.param == "memory":
        return MemoryStore()
    return RedisStore(request.getfixturevalue("redis").url)


@asynccontextmanager
async def with_a_log(store):
    async with open_store(store) as logs:
        await logs.create("r", "ann", "new")
        yield logs


@pytest.mark.anyio
async def test_a_log_grows_only_at_its_end_and_only_until_it_is_finished(store):
    async with with_a_log(store) as store:
        assert await store.append("r", 0, ["a", "é"], "going", False)
        assert not await store.append("r", 0, ["x", "y"], "rival", True)
        assert not await store.append("r", 3, ["x"], "gap", False)
        assert await store.append("r", 2, ["c"], "over", True)
        assert not await store.append("r", 3, ["x"], "late", False)
        assert [await store.read("r", n, 0) for n in (0, 2, 3)] == [["a", "é", "c"], ["c"], []]
        assert await store.header("r") == LogHeader(
            owner="ann", length=3, summary="over", finished=True, leased=True
        )
        assert await store.renew(["r"]) == [None]


@pytest.mark.anyio
async def test_a_stop_is_kept_and_an_unknown_run_stays_unknown(store):
    async with with_a_log(store) as store:
        await store.create("s", "ann", "new")
        await store.request_stop("r")
        await store.request_stop("other")
        for _ in range(2):
            assert await store.renew(["s", "other", "r"]) == [False, None, True]
        assert not await store.append("other", 0, ["a"], "", False)
        assert await store.header("other") is None
        assert await store.read("other", 0, 0) == []


@pytest.mark.anyio
@pytest.mark.parametrize("sizes", [[10] * 20_000, [100_000] * 20, [10] * 50 + [100_000] * 20])
async def test_reads_are_limited_in_bytes_and_add_up_to_the_log(store, sizes):
    events, reads = [f"{number:<{size}}" for number, size in enumerate(sizes)], []
    async with with_a_log(store) as store:
        for at in range(0, len(events), 1000):
            await store.append("r", at, events[at : at + 1000], "", False)
        while more := await store.read("r", sum(map(len, reads)), 0):
            reads.append(more)
    assert [event for read in reads for event in read] == events
    assert len(reads) <= 21
    assert all(sum(map(len, read[4:-1])) < 2**16 for read in reads)


@pytest.mark.anyio
async def test_one_trip_renews_every_lease_and_a_lost_log_stops_only_its_run(redis, haste):
    app, runs = (
        App(Agent("a", model=ScriptedModel(*[[math.inf]] * 30)), store=RedisStore(redis.url)),
        [],
    )
    async with app.lifespan():
        for _ in range(30):
            call = await Call(app, "POST", "/runs", {"task": "go", "background": True}).run()
            runs.append(json.loads(call.body)["id"])
        logs, trips = app._runs.replica.logs, []
        renew = logs.renew
        logs.renew = lambda run_ids: (trips.append(len(run_ids)), renew(run_ids))[1]
        await until(lambda: trips)  # an earlier one may be on its way
        lost, stopped = (app._runs.replica.runners[run_id] for run_id in runs[:2])
        redis.call("SET", f"meshflow:{{{lost.id}}}:run", "not a hash")
        await logs.request_stop(stopped.id)
        await lost.ended.wait()
        await stopped.ended.wait()
        assert (trips[0], list(app._runs.replica.runners)) == (30, runs[2:])


@pytest.mark.anyio
async def test_a_waiting_reader_is_woken(store):
    async def read():
        assert await store.read("r", 0, 1000) == ["a"]

    async with with_a_log(store) as store, anyio.create_task_group() as tasks:
        assert await store.read("r", 0, 0.01) == []
        tasks.start_soon(read)
        await anyio.wait_all_tasks_blocked()
        await store.append("r", 0, ["a"], "", False)


@pytest.mark.anyio
async def test_an_append_whose_answer_was_lost_can_be_repeated(redis):
    async with with_a_log(RedisStore(redis.url)) as store:
        assert [await store.append("r", 0, ["a", "b"], "", False) for _ in "12"] == [True, True]
        assert await store.read("r", 0, 0) == ["a", "b"]


@pytest.mark.anyio
async def test_readers_who_leave_do_not_use_up_the_connections(redis, monkeypatch):
    monkeypatch.setattr("meshflow.serve.redis.MAX_CONNECTIONS", 4)
    monkeypatch.setattr("meshflow.serve.redis.SPARE_CONNECTIONS", 1)
    async with with_a_log(RedisStore(redis.url)) as store:
        for _ in range(8):
            with anyio.move_on_after(0.05):
                await store.read("r", 0, 1000)
        with anyio.fail_after(5):
            assert await store.append("r", 0, ["a"], "", False)


@pytest.mark.anyio
async def test_a_reader_who_leaves_while_it_connects_leaves_nothing_open(redis, monkeypatch):
    async def leave(*address, **options):
        reader.cancel()
        await anyio.sleep_forever()

    with warnings.catch_warnings(record=True, action="always") as caught:
        async with with_a_log(RedisStore(redis.url)) as store, anyio.create_task_group() as tasks:
            monkeypatch.setattr("coredis.connection._tcp.connect_tcp", leave)
            tasks.start_soon(store.read, "r", 0, 1000)  # it holds the only connection
            await anyio.wait_all_tasks_blocked()
            reader = tasks.cancel_scope
            await store.read("r", 0, 1000)
        del store, tasks
        gc.collect()
    assert (reader.cancelled_caught, caught) == (True, [])


@pytest.mark.anyio
async def test_every_key_in_redis_expires(redis):
    async with with_a_log(RedisStore(redis.url, prefix="mine", ttl=100)) as store:
        await store.append("r", 0, ["a"], "", False)
    assert redis.call("DBSIZE") == ":3"
    for part in ("run", "events", "lease"):
        assert 0 < int(redis.call("TTL", f"mine:{{r}}:{part}")[1:]) <= 100


@pytest.mark.anyio
async def test_a_password_is_percent_decoded(tmp_path):
    with Redis(tmp_path, "--requirepass", "p@ss/word") as redis:
        store = RedisStore(f" VALKEY://:p%40ss%2Fword@127.0.0.1:{redis.port}/1/ ")
        async with with_a_log(store) as store:
            assert (await store.header("r")).owner == "ann"


@pytest.mark.parametrize(
    "url",
    [
        "127.0.0.1:1",
        "http://:hunter2@127.0.0.1:1",
        "redis://:hunter2/x@127.0.0.1:1",
        "redis://:hunter2#x@127.0.0.1:1",
        "redis://:[hunter2]@127.0.0.1:x",
        "redis://:hunter2",
        "redis://127.0.0.1:1/first",
        "redis://",
    ],
)
def test_a_malformed_url_is_refused_without_being_quoted(url):
    with pytest.raises(ValueError, match="a Redis URL looks like") as caught:
        RedisStore(url)
    assert "hunter2" not in str(caught.value)


@pytest.mark.trio
async def test_in_memory_a_lease_lapses_and_a_log_expires(autojump_clock):
    async with with_a_log(MemoryStore(ttl=100)) as store:
        await anyio.sleep(timings.log_lease + 1)
        assert not (await store.header("r")).leased
        await store.renew(["r"])
        assert (await store.header("r")).leased
        await anyio.sleep(99)
        assert await store.header("r")
        await anyio.sleep(2)
        assert (await store.header("r"), store._size) == (None, 0)


@pytest.mark.anyio
async def test_in_memory_the_oldest_finished_logs_make_room_and_running_ones_stay():
    async with with_a_log(MemoryStore(max_bytes=26_000)) as store:
        for name in "abc":
            await store.create(name, "", "")
            await store.append(name, 0, ["x" * 10_000], "", False)
            await store.append(name, 1, ["done"], "", True)
        assert [name for name in "rabc" if await store.header(name)] == ["r", "b", "c"]
        with pytest.raises(StoreError, match="26,000"):
            await store.append("r", 0, ["x" * 26_000], "", False)
        assert (await store.header("r")).length == 0


@pytest.fixture
def stored(redis, serve, stack):
    """A client of an app whose Redis holds the fixture."""
    for words in FORMAT_1:
        redis.call(*words)
    yield serve(App(echo("a"), store=RedisStore(redis.url), prepare=lambda _: {"owner": "ann"}))
    stack.close()


@pytest.mark.parametrize("run_id", ["finished-run-of-format-1", "orphaned-run-of-format-1"])
def test_a_log_of_format_1_opens_whole(stored, run_id):
    entries = [words for words in FORMAT_1 if run_id in words[1]]
    chunks = [json.loads(words[-1]) for words in entries if words[0] == "XADD"]
    events = stored.log(run_id)
    assert survives(chunks, [chunk.to_dict() for chunk in events.chunks[: len(chunks)]])
    assert events.positions == list(range(1, len(events.chunks) + 1))
    if run_id.startswith("finished"):
        summary = json.loads(entries[0][entries[0].index("summary") + 1])
        assert survives({"id": run_id, **summary}, stored.get(f"/runs/{run_id}").json())
        assert (events.status, len(events.chunks)) == ("completed", len(chunks))
    else:  # it breaks off in a tool call
        assert (events.status, events.ending[0]) == ("failed", "ReplicaLost")


def test_a_log_of_a_later_format_is_refused_and_left_alone(stored, redis, monkeypatch, caplog):
    monkeypatch.setattr(timings, "store_outage", 0.3)
    key = "meshflow:{orphaned-run-of-format-1}:run"
    redis.call("HSET", key, "format", 2)
    assert stored.get("/runs/orphaned-run-of-format-1").status_code == 503
    assert "format '2'" in caplog.text
    assert redis.call("HEXISTS", key, "finished") == ":0"


@pytest.mark.trio
@pytest.mark.parametrize("blocks", [[6], [5.01], [6, 6, 6]])
async def test_time_lost_to_a_blocked_loop_is_not_the_stores_fault(autojump_clock, blocks):
    async def healthy():
        if blocks:
            autojump_clock.jump(blocks.pop())
        await anyio.sleep(0.01)
        return "answer"

    blocks = list(blocks)
    assert await with_retries(healthy) == "answer"


@pytest.mark.trio
async def test_a_store_that_never_answers_is_given_up_within_a_lease(autojump_clock):
    with pytest.raises(StoreError, match="does not answer"):
        await with_retries(anyio.sleep_forever)
    assert anyio.current_time() == 6 < timings.log_lease


@pytest.mark.anyio
async def test_a_served_run_on_redis_survives_a_blocked_loop(redis, monkeypatch, caplog):
    async def block(request):
        yield "one"
        for _ in range(3):  # the runner is now waiting for Redis to take that token
            await anyio.lowlevel.checkpoint()
        time.sleep(1.2)  # noqa: ASYNC251
        await anyio.sleep(0.3)
        yield " two"

    monkeypatch.setattr(timings, "store_outage", 1)
    app = App(Agent("a", model=FunctionModel(block)), store=RedisStore(redis.url))
    async with app.lifespan():
        call = await Call(app, "POST", "/runs", {"task": "go"}).run()
    assert b'"status":"completed"' in call.body and not caplog.records


def test_a_run_on_this_replica_can_be_stopped_while_redis_is_full(serve, redis, stack):
    http = serve(
        App(Agent("a", model=ScriptedModel(["Hi", math.inf])), store=RedisStore(redis.url))
    )
    with http.attend() as response:
        Events(response).to_token()
        redis.call("CONFIG", "SET", "maxmemory", 1)
        assert http.delete(f"/runs/{response.headers['x-run-id']}").status_code == 202
        redis.call("CONFIG", "SET", "maxmemory", 0)
        http.once(response.headers["x-run-id"], "cancelled")
    stack.close()
