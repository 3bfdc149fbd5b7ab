"""The routes, the hook, the guards and the limits, on one replica."""

import json

import anyio
import pytest
from starlette.exceptions import HTTPException

from meshflow import Agent, Budget, Crew, Flow, Task, ToolCall
from meshflow._util.timings import timings
from meshflow.durable import Journal
from meshflow.serve import App, MemoryStore
from meshflow.testing import FunctionModel
from tests.serve.asgi import Call
from tests.serve.servers import Events, until
from tests.support.fakes import FOREVER, echo, scripted

JSON = {"content-type": "application/json"}
GO = {"task": "go"}


def hanging():
    return scripted("a", *[["Hi", FOREVER]] * 3)


def test_a_run_streams_with_positions_and_can_be_read_again(new_app, setup, serve, server):
    client = serve(new_app(scripted("a", "one two")), server)
    response = client.post("/runs", json=GO)
    run_id, live = response.headers["x-run-id"], Events(response).to_end()
    assert live.status == "completed" and len(set(live.positions)) == 5
    assert "journal" in setup or live.positions == [1, 2, 3, 4, 5]
    for after, event_id in enumerate([0, *live.positions[:-1]]):
        replay = client.log(run_id, event_id)
        assert (replay.chunks, replay.positions) == (live.chunks[after:], live.positions[after:])
    with client.follow(run_id, live.positions[-1]) as response:
        assert response.status_code == 204
    assert client.delete(f"/runs/{run_id}").status_code == 202
    state = client.get(f"/runs/{run_id}").json()
    assert (state["id"], state["status"], state["output"]) == (run_id, "completed", "one two")
    assert state["usage"]["tokens"] == live.chunks[-1].metadata["tokens"] > 0


def test_a_run_with_a_journal_shows_the_usage_of_all_its_attempts(serve):
    with Journal(":memory:") as journal:
        keywords = {"journal": journal, "run_id": "r"}
        client = serve(App(scripted("a", "one two"), prepare=lambda request: keywords))
        for _ in range(2):
            assert client.log(run_id := client.start()).status == "completed"
            assert client.get(f"/runs/{run_id}").json()["usage"]["requests"] == 1


def test_a_background_run_outlives_its_readers_until_it_is_stopped(new_app, serve, server):
    client = serve(new_app(hanging()), server)
    run_id = client.start()
    with client.follow(run_id) as response:
        Events(response).to_token()
    with client.follow(run_id) as response:
        events = Events(response).to_token()
        assert client.status(run_id) == "running"
        assert client.delete(f"/runs/{run_id}").status_code == 202
        assert events.to_end().status == client.status(run_id) == "cancelled"


def test_a_background_run_has_a_deadline(new_app, serve):
    client = serve(new_app(hanging(), background_timeout=0.05))
    assert client.log(client.start()).ending == ("RunTimeout", "failed")


def test_the_end_of_the_lifespan_stops_background_runs(new_app, setup, serve, server, stack):
    ends = []
    serve(new_app(hanging(), prepare=lambda request: {"on_end": ends.append}), server).start()
    stack.close()
    assert [result.status for result in ends] == ["paused" if "journal" in setup else "cancelled"]


def test_the_messages_of_one_run_are_the_history_of_the_next(new_app, serve):
    agent = scripted("a", "one", "two")
    client = serve(new_app(agent))
    run_id = client.post("/runs", json=GO).headers["x-run-id"]
    history = client.get(f"/runs/{run_id}").json()["messages"]
    client.post("/runs", json={"task": "more", "history": history})
    assert [m.content for m in agent.model.requests[1].messages] == ["go", "one", "more"]


def test_a_crew_takes_inputs(new_app, serve):
    client = serve(new_app(Crew([Task("About {topic}", agent=echo("a"))])))
    events = Events(client.post("/runs", json={"inputs": {"topic": "bees"}})).to_end()
    assert "About bees" in events.chunks[-1].content
    refused = client.post("/runs", json={"inputs": {}})
    assert refused.status_code == 422 and "topic" in refused.json()["detail"]


def test_prepare_gives_a_run_its_settings_or_refuses_it(new_app, serve):
    ends = []

    async def prepare(request):
        if "user" not in request.headers:
            raise HTTPException(403, "who?")
        budget = Budget(requests=int(request.headers["requests"]))
        return {"deps": request.headers["user"], "budget": budget, "on_end": ends.append}

    @Flow
    async def twice(ctx, task):
        await ctx.run(echo("a"), task)
        return await ctx.run(echo("b"), ctx.deps)

    client = serve(new_app(twice, prepare=prepare))
    assert client.post("/runs", json=GO).json() == {"detail": "who?"}
    client.post("/runs", json=GO, headers={"user": "ann", "requests": "2"})
    poor = client.post("/runs", json=GO, headers={"user": "bob", "requests": "1"})
    assert Events(poor).to_end().ending == ("BudgetExceeded", "failed")
    assert [result.output for result in ends] == ["ann", ""]


def test_to_another_owner_a_run_does_not_exist(new_app, serve):
    client = serve(new_app(hanging(), prepare=lambda request: {"owner": request.headers["user"]}))
    run_id = client.start(headers={"user": "ann"})
    client.headers["user"] = "bob"
    for name in (run_id, "x" * 24, "short"):
        for method, path in [("GET", ""), ("GET", "/events"), ("DELETE", "")]:
            response = client.request(method, f"/runs/{name}{path}")
            assert (response.status_code, response.json()["detail"]) == (
                404,
                "there is no such run",
            )
    client.headers["user"] = "ann"
    assert client.status(run_id) == "running"
    assert len(run_id) == 24 and client.start() != run_id


def test_every_route_but_the_page_needs_the_token(serve):
    client = serve(App(echo("a"), token="sesame"))
    run = "/runs/" + client.start(headers={"authorization": "bearer  sesame"})
    routes = [("POST", "/runs"), ("POST", "/ag-ui"), ("GET", run), ("DELETE", run)]
    for method, path in [*routes, ("GET", f"{run}/events")]:
        for given in (b"", b"Bearer sesam", b"Basic sesame", b"Bearer \xe9"):
            # A server may close a connection whose body it has not read, so none is reused.
            headers = {b"authorization": given, b"connection": b"close"}
            response = client.request(method, path, json=GO, headers=headers)
            assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")
            assert ("is wrong" in response.text) == given.startswith(b"Bearer")
    assert client.get("/").status_code == 200


@pytest.mark.parametrize(
    ("options", "headers", "status"),
    [
        ({}, {"host": "LocalHost:1"}, 200),
        ({}, {"host": "[::1]:1"}, 200),
        ({}, {"host": "other.example"}, 403),
        ({}, {"host": "other.example", "origin": "http://other.example"}, 403),
        ({}, {"host": "localhost:1", "origin": "http://localhost:1"}, 200),
        ({}, {"host": "localhost:1", "origin": "http://localhost:2"}, 403),
        ({}, {"origin": "null"}, 403),
        ({"allowed_hosts": ["Mine.example"]}, {"host": "mine.example:80"}, 200),
        ({"allowed_hosts": ["fd00::1"]}, {"host": "[fd00::1]:80"}, 200),
        ({"allowed_hosts": ["*"]}, {"host": "other.example"}, 200),
        ({"allowed_origins": ["https://Mine.example/"]}, {"origin": "https://mine.example"}, 200),
        ({"token": "t"}, {"host": "other.example"}, 200),
        ({"token": "t"}, {"origin": "https://other.example"}, 403),
        ({"token": "t", "allowed_hosts": ["mine.example"]}, {"host": "other.example"}, 403),
    ],
)
def test_only_expected_hosts_and_origins_start_a_run(serve, options, headers, status):
    agent = scripted("a", "Hi")
    headers = {"authorization": "Bearer t", **headers}
    assert (
        serve(App(agent, **options)).post("/runs", json=GO, headers=headers).status_code == status
    )
    assert len(agent.model.requests) == (status == 200)


def test_a_bad_body_is_refused_with_its_cause(serve):
    agent = scripted("a")
    client = serve(App(agent, max_body_bytes=100_000))
    for body, status, cause in [
        (b"", 400, "not JSON"),
        (b'{"task": "\xff"}', 400, "not JSON"),
        (b'{"task": "\\ud800"}', 400, "not JSON"),
        (b"[" * 90_000, 400, "not JSON"),
        (b" " * 100_001, 413, "100,000"),
        (iter([b" " * 50_001] * 2), 413, "100,000"),  # with no Content-Length
        ([], 422, "object"),
        ({}, 422, "task"),
        ({"task": " "}, 422, "task"),
        ({"task": 1}, 422, "task"),
        ({"tusk": "go"}, 422, "tusk"),
        ({"inputs": {}}, 422, "inputs"),
        (GO | {"background": "yes"}, 422, "background"),
        (GO | {"history": [{"role": "system"}]}, 422, "history[0]"),
        (GO | {"history": [{"role": "user"}, {}]}, 422, "history[1]"),
        (GO | {"history": [{"role": "assistant", "tool_calls": [1]}]}, 422, "history[0]"),
        (GO | {"history": [{"role": "assistant", "tool_calls": 1}]}, 422, "history[0]"),
    ]:
        content = json.dumps(body) if isinstance(body, list | dict) else body
        response = client.post("/runs", content=content, headers=JSON | {"connection": "close"})
        assert response.status_code == status and cause in response.json()["detail"], body
    form = client.post("/runs", content=json.dumps(GO), headers={"content-type": "text/plain"})
    assert form.status_code == 415
    assert not agent.model.requests


def test_a_request_as_people_write_it_is_understood(serve):
    headers = {"content-type": "Application/JSON; charset=utf-8"}
    body = '\ufeff{"task": "é"}\r\n'.encode()
    response = serve(App(echo("a"))).post("/runs/", content=body, headers=headers)
    assert Events(response).to_end().chunks[-1].content == "é"


def test_a_position_that_the_log_lacks_is_refused(new_app, serve):
    client = serve(new_app(echo("a")))
    run_id = client.start()
    for position in ("-1", "x", "99", "9" * 5000):
        response = client.get(f"/runs/{run_id}/events", headers={"Last-Event-ID": position})
        assert response.status_code == 400 and "Last-Event-ID" in response.text


def test_runs_and_followers_past_the_limit_wait_their_turn(new_app, serve, monkeypatch):
    monkeypatch.setattr("meshflow._runs.replica.FOLLOWERS_PER_RUN", 1)
    client = serve(new_app(hanging(), max_runs=1))
    run_id = client.start()
    with client.follow(run_id) as response:
        events = Events(response).to_token()
        for refused in (client.post("/runs", json=GO), client.get(f"/runs/{run_id}/events")):
            assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        client.delete(f"/runs/{run_id}")
        events.to_end()
    until(lambda: client.post("/runs", json=GO | {"background": True}).status_code == 202)


def test_a_tools_exception_reaches_no_route(new_app, serve, caplog):
    def look():
        raise OSError("db.internal")

    client = serve(new_app(scripted("a", ToolCall("look", "{}"), tools=[look])))
    live = client.post("/runs", json=GO)
    run = f"/runs/{live.headers['x-run-id']}"
    assert Events(live).to_end().ending == ("OSError", "failed")
    assert "db.internal" not in live.text + client.get(run).text + client.get(f"{run}/events").text
    assert "db.internal" in caplog.text


def test_a_mistake_in_prepare_is_not_shown_to_the_client(serve):
    response = serve(App(echo("a"), prepare=lambda request: {"owner": 1})).post("/runs", json=GO)
    assert (response.status_code, response.text) == (500, "Internal Server Error")


@pytest.mark.usefixtures("haste")
@pytest.mark.parametrize("limit", ["of the run", "of the store"])
def test_a_run_whose_log_outgrows_a_limit_is_stopped(serve, monkeypatch, limit):
    async def flood(request):
        while True:
            yield "x" * 100

    monkeypatch.setattr(timings, "store_outage", 0.1)
    if limit == "of the run":
        monkeypatch.setattr("meshflow._runs.runner.MAX_LOG_BYTES", 50_000)
    store = MemoryStore(max_bytes=50_000) if limit == "of the store" else None
    client = serve(App(Agent("a", model=FunctionModel(flood)), store=store))
    events = Events(client.post("/runs", json=GO)).to_end()
    assert events.status == "cancelled" and "log" in events.chunks[-2].content


@pytest.mark.anyio
async def test_a_burst_of_followers_is_held_to_the_limit_and_their_places_come_back(new_app):
    app = new_app(hanging(), max_runs=1)
    async with app.lifespan():
        started = await Call(app, "POST", "/runs", GO | {"background": True}).run()
        path = f"/runs/{json.loads(started.body)['id']}/events"
        for _ in range(2):
            calls = [Call(app, "GET", path) for _ in range(200)]
            async with anyio.create_task_group() as tasks:
                for call in calls:
                    tasks.start_soon(call.run)
                for call in calls:
                    await call.responded.wait()
                for call in calls:
                    call.hang_up()
            assert sorted(call.status for call in calls) == [200] * 10 + [429] * 190


@pytest.mark.parametrize("is_browser", [False, True])
@pytest.mark.anyio
async def test_only_a_browser_that_has_hung_up_starts_no_background_run(is_browser):
    async with (app := App(echo("a"))).lifespan():
        headers = [(b"origin", b"http://localhost")] * is_browser
        call = Call(app, "POST", "/runs", GO | {"background": True}, headers)
        call.hang_up()
        assert (await call.run()).status == (400 if is_browser else 202)
