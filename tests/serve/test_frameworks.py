"""In an app of the user's own: FastAPI on uvicorn, and Starlette on Hypercorn under trio."""

import json

import anyio
import pytest
from fastapi import FastAPI, Request
from starlette.applications import Starlette

from meshflow import Agent, GroupChat, GroupChatManager, StreamChunk
from meshflow._util.timings import timings
from meshflow.models import OpenAIChat
from meshflow.serve import App, StreamResponse
from meshflow.testing import FunctionModel
from tests.serve.servers import Events, not_reading, until
from tests.support.fakes import FOREVER, echo, scripted
from tests.support.grammar import check_grammar
from tests.support.server import HANG, Response, Server, token

AWKWARD = "a\n\ndata: b\r\nid: 9\u2028\u2029\x85é"


class Ends(list):
    async def __call__(self, result):
        await anyio.lowlevel.checkpoint()  # where a cancellation would land
        self.append(result)


def framework(server, **options):
    return (FastAPI if server == "uvicorn" else Starlette)(**options)


def responding(server, respond):
    async def endpoint(request: Request):
        await request.body()  # a server closes a connection whose request it has not read
        return respond()

    app = framework(server)
    add = app.add_api_route if server == "uvicorn" else app.add_route
    add("/own/runs", endpoint, methods=["POST"])
    return app


def mounting(server, inner):
    app = framework(server, lifespan=inner.lifespan)
    app.mount("/own", inner)
    return app


@pytest.fixture(params=["response", "mounted"])
def hosting(request, server):
    def host(agent, on_end):
        if request.param == "mounted":
            return mounting(server, App(agent, prepare=lambda request: {"on_end": on_end}))
        return responding(server, lambda: StreamResponse(agent.stream_chunks("go", on_end=on_end)))

    return host


@pytest.mark.parametrize(
    "reply",
    [Response([HANG], status=None), Response([token("Hi"), HANG])],
    ids=["before the first token", "after it"],
)
def test_leaving_closes_the_model_connection_and_reports_usage_once(
    hosting, server, serve, stack, reply
):
    upstream, ends = stack.enter_context(Server(reply)), Ends()
    agent = Agent("a", model=OpenAIChat("m", base_url=upstream.url))
    client = serve(hosting(agent, ends), server)
    with client.stream("POST", "/own/runs", json={"task": "go"}) as response:
        events = Events(response)
        upstream.block_until(lambda: upstream.requests)
        if reply.status:
            events.to_token()
        assert (upstream.open_connections, ends) == (1, [])
    upstream.join()
    until(lambda: ends)
    stack.close()  # so that a second call would have come
    [result] = ends
    assert (result.status, result.usage.requests) == ("cancelled", 1)
    assert result.outputs.get("a", "") == ("Hi" if reply.status else "")


def test_a_client_that_stops_reading_holds_the_run_back_and_then_loses_it(
    hosting, server, serve, monkeypatch
):
    async def flood(request):
        while True:
            yield "x" * 20_000

    monkeypatch.setattr(timings, "write", 0.2)
    ends = Ends()
    client = serve(hosting(Agent("a", model=FunctionModel(flood)), ends), server)
    with not_reading(client, "/own/runs"):
        [result] = until(lambda: ends)
    assert result.status == "cancelled"
    assert len(result.outputs["a"]) < 30_000_000  # the sockets' buffers, and the run's


def test_a_connection_takes_another_request_after_a_stream(hosting, server, serve):
    client = serve(hosting(echo("a"), None), server)
    responses = [client.post("/own/runs", json={"task": "go"}) for _ in range(10)]
    assert {Events(response).to_end().status for response in responses} == {"completed"}
    assert len({id(response.extensions["network_stream"]) for response in responses}) == 1


def test_model_text_stays_text(hosting, server, serve):
    client = serve(hosting(scripted("a", [AWKWARD]), None), server)
    response = client.post("/own/runs", json={"task": "go"})
    events = Events(response).to_end()
    assert response.headers["content-type"].startswith("text/event-stream")
    assert response.content.isascii()
    assert (events.status, events.chunks[-1].content) == ("completed", AWKWARD)


def test_the_cause_of_a_failure_is_only_in_the_log(hosting, server, serve, caplog):
    client = serve(hosting(scripted("a", ["Hi", OSError("db.internal\nforged")]), None), server)
    response = client.post("/own/runs", json={"task": "go"})
    assert Events(response).to_end().ending == ("OSError", "failed")
    assert "db.internal" not in response.text
    assert caplog.text.count(r"db.internal\nforged") == 1


def test_ndjson_is_one_chunk_a_line(server, serve):
    stream = scripted("a", [AWKWARD]).stream_chunks("go")
    response = StreamResponse(stream, format=" NDJSON", headers={"X-Mine": "1"})
    response = serve(responding(server, lambda r=response: r), server).post("/own/runs")
    chunks = [StreamChunk.from_dict(json.loads(line)) for line in response.text.splitlines()]
    assert (check_grammar(chunks), chunks[-1].content) == ("completed", AWKWARD)
    assert response.headers["content-type"] == "application/x-ndjson"
    assert response.headers["x-mine"] == "1"


def test_any_stream_can_be_sent(server, serve):
    chat = GroupChat([scripted("a", "one"), scripted("b", "two")], max_turns=2)
    streams = [
        scripted("a", ["x", "\n"]).stream("go"),
        scripted("a", ["x"]).stream("go").map(lambda text: {"text": text}),
        GroupChatManager(chat).stream("go"),
    ]
    app = responding(server, lambda: StreamResponse(streams.pop(0), format="ndjson"))
    client = serve(app, server)
    texts, mapped, messages = (
        list(map(json.loads, client.post("/own/runs").text.splitlines())) for _ in range(3)
    )
    assert (texts, mapped) == (["x", "\n"], [{"text": "x"}])
    assert [(m["sender"], m["content"]) for m in messages] == [("a", "one"), ("b", "two")]


def test_a_stream_that_raises_ends_with_an_error_event(server, serve, caplog):
    stream = scripted("a", ["Hi", OSError("db.internal")]).stream("go")
    text = serve(responding(server, lambda: StreamResponse(stream)), server).post("/own/runs").text
    assert text.startswith('data: "Hi"\n\nevent: error\ndata: {')
    assert "db.internal" not in text
    assert caplog.text.count("OSError('db.internal')") == 1


@pytest.mark.parametrize(("format", "beat"), [("sse", ": keep-alive"), ("ndjson", "")])
def test_silence_is_filled_with_heartbeats(server, serve, format, beat):
    stream = scripted("a", [FOREVER]).stream("go")
    app = responding(server, lambda: StreamResponse(stream, format=format, heartbeat=0.01))
    with serve(app, server).stream("POST", "/own/runs") as response:
        lines = response.iter_lines()
        assert [next(lines) for _ in range(6)][::2] == [beat] * 3
        assert stream.result is None


def test_a_mounted_app_without_its_lifespan_says_so(serve, caplog):
    app = FastAPI()
    app.mount("/own", App(scripted("a")))
    assert serve(app, "uvicorn").post("/own/runs", json={"task": "go"}).status_code == 500
    until(lambda: "needs its lifespan" in caplog.text)


@pytest.mark.parametrize("option", [{"format": "xml"}, {"heartbeat": 0}, {"heartbeat": -1}])
def test_a_bad_option_is_refused_by_name(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        StreamResponse(scripted("a").stream("go"), **option)
