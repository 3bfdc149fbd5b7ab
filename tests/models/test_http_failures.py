"""How a request fails, and when it is tried again."""

import email.utils
import gzip
import itertools
import socket
import time
import traceback

import httpx2
import pytest

from meshflow import Agent, ModelError, Usage
from meshflow._http import retry
from meshflow.models import OpenAIChat
from tests.support.server import (
    CUT,
    DONE,
    HANG,
    Response,
    Server,
    answer,
    delta,
    event,
    refusal,
    token,
    usage,
)
from tests.support.transports import on_every_transport

pytestmark = on_every_transport

SOON = {"retry-after-ms": "1"}
JSON = {"content-type": "application/json"}
HTML = {"content-type": "text/html"}
GZIP = {"content-encoding": "gzip"}
FLOOD = itertools.repeat(b"x" * 2**16)


async def outcome(url, **settings):
    agent = Agent("a", model=OpenAIChat("tiny", base_url=url, **settings))
    async with agent.stream_chunks("Hi") as stream:
        return await stream.wait()


FAILURES = {
    "401 Unauthorized .*API key.*wrong": (refusal(401, "wrong"), 401, False),
    "404 Not Found .*name.*no such": (refusal(404, "no such model"), 404, False),
    "429 Too Many Requests: slow down": (refusal(429, "slow down"), 429, True),
    "insufficient_quota": (refusal(429, {"code": "insufficient_quota"}), 429, False),
    r"too long \[context\]": (refusal(400, {"message": "too long", "type": "context"}), 400, False),
    "500.*xxx": (Response(FLOOD, 500), 500, True),
    "502.*partial": (Response([b"partial", HANG], 502), 502, True),
    "redirect to /elsewhere": (Response([], 307, {"location": "/elsewhere"}), 307, False),
    "event stream.*text/html: <h1>Log": (Response([b"<h1>Log in"], 200, HTML), None, False),
    "event stream.*application/json": (Response([b'{"choices": []}'], 200, JSON), None, False),
    "reported an error: busy": (Response(refusal(0, "busy").steps, 200, JSON), None, False),
    "line or event .* 8 MiB": (Response(FLOOD), None, False),
    "4,194,304 characters": (Response(itertools.repeat(token("x" * 2**16))), None, False),
    "before its first event": (Response([b":\n\n"]), None, True),
    "cut off": (Response([token("Hi")]), None, True),
    "broke off.*incomplete": (Response([token("Hi"), CUT]), None, True),
    "broke off.*without sending": (Response([], None), None, True),
    "decompressed": (Response([b"not gzip", HANG], 200, GZIP), None, False),
    "stalled": (Response([HANG], None), None, True),
}


@pytest.mark.anyio
@pytest.mark.parametrize("cause", FAILURES)
async def test_a_failure_names_the_model_and_the_cause_and_closes_the_socket(cause):
    response, status, retryable = FAILURES[cause]
    patience = 0.3 if cause in ("stalled", "502.*partial") else 300
    with Server(response) as server:
        result = await outcome(server.url, max_retries=0, stall_timeout=patience)
        await server.wait_closed()
    with pytest.raises(ModelError, match=f"^model 'tiny' at https?://127.0.0.1:[0-9]+: .*{cause}"):
        raise result.error
    assert (result.error.status_code, result.error.retryable) == (status, retryable)
    assert len(str(result.error)) < 700


@pytest.mark.anyio
async def test_a_refused_connection_says_so_and_costs_nothing():
    with socket.socket() as unlistened:
        unlistened.bind(("127.0.0.1", 0))
        result = await outcome(f"http://127.0.0.1:{unlistened.getsockname()[1]}", max_retries=0)
    assert "connection refused" in str(result.error)
    assert result.usage == Usage(requests=1)


@pytest.mark.anyio
@pytest.mark.parametrize("userinfo", ["", "me:SECRET-1@"])
@pytest.mark.parametrize(
    "echo",
    [
        lambda text: refusal(401, text),
        lambda text: refusal(401, "x" * 545 + "SECRET-2 " + text),
        lambda text: Response([event({"error": text})]),
        lambda text: Response([f"data: {text}\n\n".encode()]),
        lambda text: Response([f"{text}\r\n\r\n".encode()], None),
    ],
    ids=["status", "cut", "event", "malformed", "not-http"],
)
async def test_an_echoed_credential_appears_nowhere(echo, userinfo):
    def respond(request):
        return echo(f"{request.path} {request.headers['authorization']} {request.headers['x-key']}")

    with Server(respond) as server:
        url = server.url.replace("//", f"//{userinfo}") + "/SECRET-4-in-a-long-path?key=SECRET%2F5"
        key = {"api_key": "SECRET-2", "headers": {"x-key": "SECRET-3", "x-also": "SECRET-2"}}
        error = (await outcome(url, max_retries=0, **key)).error
        shown = "".join(traceback.format_exception(error)) + repr(OpenAIChat("m", base_url=url))
    assert "***" in str(error) or "not valid HTTP" in str(error)  # httptools quotes nothing
    assert "SEC" not in shown
    assert server.requests[0].headers["authorization"].split()[1] not in shown
    assert error.__cause__ is error.__context__ is None


@pytest.mark.anyio
async def test_a_servers_words_stay_one_printable_line():
    with Server(refusal(400, "a\x1b[2J\nb\ud83d")) as server:
        assert str((await outcome(server.url)).error).endswith("a\ufffd[2J b\ufffd")


@pytest.mark.anyio
@pytest.mark.parametrize(
    "ending",
    [[DONE], [delta("stop")], [delta("stop"), CUT], [DONE, HANG], [DONE + b"data: junk\n\n"]],
)
async def test_either_end_marker_is_enough(ending):
    with Server(Response([token("Hi"), *ending])) as server:
        result = await outcome(server.url)
        await server.wait_closed()
    assert (result.status, result.output) == ("completed", "Hi")


@pytest.mark.anyio
async def test_doing_without_an_end_marker_does_not_excuse_a_broken_connection():
    with Server(Response([token("Hi")]), Response([token("Hi"), CUT])) as server:
        results = [await outcome(server.url, require_end_marker=False) for _ in range(2)]
    assert [result.status for result in results] == ["completed", "failed"]


@pytest.mark.anyio
async def test_a_compressed_stream_is_read():
    with Server(Response([gzip.compress(b"".join(answer("a", "b").steps))], 200, GZIP)) as server:
        assert (await outcome(server.url)).output == "ab"


@pytest.mark.anyio
async def test_failures_before_any_output_are_retried_and_refusals_are_free():
    overloaded = Response([usage(7, 0), event({"error": "overloaded"})], 200, SOON)
    with Server(refusal(429, headers=SOON), overloaded, answer("ok")) as server:
        result = await outcome(server.url)
    assert (result.status, result.output) == ("completed", "ok")
    assert result.usage == Usage(input_tokens=17, output_tokens=1, requests=3, estimated=True)


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("response", "requests"),
    [
        *((refusal(status, headers=SOON), 3) for status in (408, 409, 429, 500, 529)),
        (refusal(400, headers=SOON), 1),
        (refusal(400, headers={"x-should-retry": "true", **SOON}), 3),
        (refusal(503, headers={"x-should-retry": "false"}), 1),
        (refusal(429, headers={"retry-after": "121"}), 1),
        (Response([token("Hi"), CUT]), 1),
        (Response([delta(reasoning="Hm"), event({"error": {"code": 503}})]), 1),
    ],
)
async def test_only_some_failures_are_tried_again(response, requests):
    with Server(response) as server:
        assert (await outcome(server.url)).status == "failed"
    assert len(server.requests) == requests


@pytest.mark.anyio
async def test_a_broken_reply_keeps_its_text_and_the_running_totals():
    call = delta(tool_calls=[{"function": {"name": "f", "arguments": "x" * 39}}])
    with Server(Response([token("Hi"), usage(50, 20), call, CUT])) as server:
        result = await outcome(server.url)
    assert result.outputs == {"a": "Hi"}
    assert result.usage == Usage(input_tokens=50, output_tokens=30, requests=1, estimated=True)


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After-Ms": "250", "Retry-After": "9"}, 0.25),
        ({"Retry-After-Ms": "soon", "Retry-After": "1.5"}, 1.5),
        ({"Retry-After": email.utils.formatdate(1_000_030, usegmt=True)}, 30),
        *(({"Retry-After": text}, None) for text in ("0", "-1", "nan", "soon", "")),
    ],
)
def test_a_hint_is_read_in_each_of_its_forms(monkeypatch, headers, seconds):
    monkeypatch.setattr(time, "time", lambda: 1_000_000)
    assert retry.hinted_delay(httpx2.Headers(headers)) == seconds


@pytest.mark.anyio
@pytest.mark.parametrize("own_client", [False, True])
async def test_a_urls_credentials_are_sent_but_not_logged(own_client, transport, caplog):
    caplog.set_level("DEBUG")
    with Server(answer("ok")) as server:
        url = server.url.replace("//", "//me:SECRET-1@") + "/SECRET-2-in-a-long-path?key=SECRET-3"
        async with httpx2.AsyncClient() as client:
            await outcome(url, http_client=client if own_client else None)
            await client.get(f"{server.url}?not=ours")
    assert server.requests[0].path.endswith("?key=SECRET-3")
    logged = f"://***@127.0.0.1:{server.port}/v1/***/chat/completions?*** "
    assert (logged in caplog.text) == (own_client or "httpx2" in transport)
    assert "SECRET" not in caplog.text and "?not=ours" in caplog.text
