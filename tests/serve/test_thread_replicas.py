"""Threads on several servers, over real sockets."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from meshflow.durable import Journal
from meshflow.serve.redis import RedisStore
from tests.durable.test_formats import FORMATS
from tests.serve.desk import desk_app
from tests.serve.fleet import Fleet, obey
from tests.serve.servers import Client, until
from tests.serve.shop import by
from tests.serve.test_answers import paused
from tests.support.server import Server

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_twenty_clients_on_two_replicas_each_see_all_earlier_turns(
    request, database, stack, tmp_path, redis
):
    location = (
        "runs.db" if database == "sqlite" else request.getfixturevalue("postgres").new_location()
    )
    upstream = stack.enter_context(Server(obey))
    flags = "--journal", location, "--redis", redis.url, "--enable", "threads", "--owner", "ann"
    fleet = Fleet(stack, tmp_path, upstream, *flags)
    replicas = [fleet.replica(), fleet.replica("--backend", "trio")]
    clients = [replica.client() for replica in replicas]
    fleet.finish("seed")
    clients[0].post("/runs", json={"task": "seed", "thread": "t"})

    def say(number):
        with Client(clients[number % 2].base_url) as http:
            for turn in range(2):
                body = {"task": f"m{number}.{turn}", "thread": "t", "background": number % 4 > 1}
                response = http.post("/runs", json=body)
                assert response.is_success, response.text
                assert http.log(response.headers["x-run-id"]).status == "completed"

    with ThreadPoolExecutor(20) as pool:
        list(pool.map(say, range(20)))
    tasks = [
        turn["messages"][0]["content"] for turn in clients[1].get("/threads/t").json()["turns"]
    ]
    seen = [
        [m["content"] for m in r.json["messages"] if m["role"] == "user"] for r in upstream.requests
    ]
    assert len(set(tasks)) == 41 and seen[1:] == [tasks[: n + 1] for n in range(41)]
    assert len(clients[0].get("/threads").json()["threads"]) == 1
    assert not any("Traceback" in each.stderr or "ERROR" in each.stderr for each in replicas)


def test_nothing_of_a_forgotten_owner_stays_in_the_file_or_in_redis(
    serve, store, journal, redis, tmp_path
):
    def dumped():
        redis.call("CONFIG", "SET", "rdbcompression", "no")
        redis.call("SAVE")
        return (tmp_path / "dump.rdb").read_bytes()

    http = serve(desk_app(store.agent(), journal=journal, store=RedisStore(redis.url)))
    http.post("/runs", json={"task": "public", "thread": "t"}, **by("bob"))
    chat = {
        "id": "SECRET",
        "messages": [{"role": "user", "parts": [{"type": "text", "text": "SECRET"}]}],
    }
    for path, body in [
        ("/runs", {"task": "SECRET " * 30, "key": "SECRET"}),
        ("/runs", {"task": "SECRET refund 7", "thread": "t"}),
        ("/vercel", chat),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "SECRET"}]}),
        ("/runs", {"task": "SECRET hold", "thread": "t", "background": True}),
    ]:
        run_id = http.post(path, json=body).headers["x-run-id"]
    until(lambda: store.waiting)
    http.post(f"/runs/{run_id}/messages", json={"text": "SECRET"})
    http.patch("/threads/t", json={"title": "SECRET"})
    assert b"SECRET" in dumped()

    with Journal(tmp_path / "runs.db") as elsewhere:
        assert anyio.run(lambda: elsewhere.forget(owner="ann"))
    until(lambda: not store.waiting and b"SECRET" not in dumped())
    left = b"".join(path.read_bytes() for path in tmp_path.glob("runs.db*"))
    assert b"SECRET" not in left and b"public" in left and b"public" in dumped()


def test_servers_that_start_at_once_upgrade_a_journal_of_format_1(
    serve, shop, haste, tmp_path, storage
):
    path = shutil.copy(FORMATS / "journal-1-served.db", tmp_path)
    journals = [storage.enter_context(Journal(path)) for _ in range(3)]
    (run,) = anyio.run(journals[0].runs, "paused")
    first, second, third = [serve(desk_app(shop.clerk(), journal=each)) for each in journals]
    assert first.post("/runs", json={"task": "go", "thread": "t"}).is_success
    assert second.post(f"/runs/{run.id}/messages", json={"text": "again"}).status_code == 202
    until(lambda: third.get(f"/runs/{run.id}").json()["usage"]["requests"] == 2)
    third.answer(run.id, paused(third, run.id)[1][0])
    said = [message["content"] for message in first.once(run.id, "completed")["messages"]]
    assert said.count("again") == 1 and shop.refunds == [900]
