"""Vertex AI, Bedrock, and keys that expire. Every request here goes to a server on loopback."""

import functools
import json
import sys
import threading
import traceback

import anyio
import pytest
import trustme

from meshflow import Agent, File, Message, ModelError, Usage
from meshflow.durable import Journal
from meshflow.models import Fallback, Gemini, OpenAIChat
from meshflow.models._names import resolve_model
from meshflow.models._wire import tokens
from tests.models.test_profiles import key_in, ok, received
from tests.models.wire import MODELS, body
from tests.support.server import Response, Server, refusal

pytestmark = pytest.mark.anyio

GEMINI = "/v1beta1/projects/p/locations/{}/publishers/google/models/gemini-3:streamGenerateContent"
CLAUDE = "/v1/projects/p/locations/{}/publishers/anthropic/models/claude-x@1:streamRawPredict"


@pytest.mark.parametrize(
    ("region", "host"),
    [
        ("", "aiplatform.googleapis.com"),
        ("eu", "aiplatform.eu.rep.googleapis.com"),
        (" Us-East5\r\n", "us-east5-aiplatform.googleapis.com"),
    ],
)
@pytest.mark.parametrize(
    ("name", "path"), [("gemini-3", GEMINI + "?alt=sse"), ("claude-x@1", CLAUDE)]
)
async def test_vertex_has_a_host_for_each_region(region, host, name, path, monkeypatch):
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "p")
    monkeypatch.setenv("GOOGLE_CLOUD_LOCATION", region)
    monkeypatch.setenv("GOOGLE_API_KEY", "another's")
    make = functools.partial(resolve_model, f"vertex:{name}", api_key=lambda: "token")
    sent = await received(make)
    assert (sent.headers["host"], sent.path) == (
        host,
        path.format(region.strip().lower() or "global"),
    )
    assert key_in(sent) == {"authorization": "Bearer token"} and "model" not in sent.json
    assert sent.json.get("anthropic_version") == ("2026-10-21" if "claude" in name else None)


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("anthropic.claude-sonnet-5-6", "/anthropic/v1/messages"),
        ("openai.gpt-5.6-luna", "/openai/v1/responses"),
        ("openai.gpt-oss-120b", "/v1/chat/completions"),
    ],
)
async def test_bedrock_has_a_path_for_each_family(name, path, monkeypatch):
    monkeypatch.setenv("AWS_DEFAULT_REGION", "eu-west-1")
    with pytest.raises(ModelError, match="set AWS_BEARER_TOKEN_BEDROCK"):
        await Agent("a", model=f"bedrock:{name}").run("Hi")
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", "own")
    sent = await received(functools.partial(resolve_model, f"bedrock:{name}"))
    assert (sent.headers["host"], sent.path) == ("bedrock-mantle.eu-west-1.api.aws", path)
    assert (key_in(sent), sent.json["model"]) == ({"authorization": "Bearer own"}, name)
    for given in ("", "/openai/v1/", "/v1", "/anthropic"):
        with Server(ok) as server:
            monkeypatch.setenv("AWS_BEDROCK_BASE_URL", f"http://127.0.0.1:{server.port}{given}")
            await Agent("a", model=f"bedrock:{name}").run("Hi")
        is_chosen = "openai" in given and "chat" in path
        assert server.requests[0].path == "/openai" * is_chosen + path


@pytest.mark.parametrize(
    ("name", "variables", "cause"),
    [
        ("vertex:m", {}, "set GOOGLE_CLOUD_PROJECT"),
        ("vertex:m", {"GOOGLE_CLOUD_PROJECT": "a/../b"}, "must be the name of a project"),
        ("vertex:m", {"GOOGLE_CLOUD_LOCATION": "evil.test/"}, "must be the name of a region"),
        ("bedrock:m", {}, "set AWS_REGION"),
    ],
)
def test_a_missing_or_odd_setting_is_named(name, variables, cause, monkeypatch):
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    with pytest.raises(ValueError, match=cause):
        resolve_model(name)


@pytest.mark.parametrize("name", ["vertex:gemini-2.5-flash", "bedrock:anthropic.claude-sonnet-4-6"])
def test_their_models_have_list_prices(name, monkeypatch):
    pytest.importorskip("genai_prices")
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "p")
    monkeypatch.setenv("AWS_REGION", "us-east-1")
    usage = Usage(input_tokens=1000)
    assert resolve_model(name)._cost(usage) > 0
    assert resolve_model(name, base_url="https://gateway.test/v1")._cost(usage) is None


@pytest.mark.parametrize(
    "address",
    [
        "https://us-central1-aiplatform.googleapis.com/v1/projects/p/locations/l/endpoints/openapi",
        "https://bedrock-mantle.us-east-1.api.aws/openai/v1",
    ],
)
async def test_openais_own_variables_hold_at_either_cloud(address, monkeypatch, tmp_path):
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "none"))
    monkeypatch.setenv("OPENAI_BASE_URL", address)
    monkeypatch.setenv("OPENAI_API_KEY", "mine")
    sent = await received(functools.partial(resolve_model, "openai:m"))
    assert f"https://{sent.headers['host']}{sent.path}" == f"{address}/chat/completions"
    assert key_in(sent) == {"authorization": "Bearer mine"}


def test_what_a_model_refuses_at_a_cloud_is_not_sent():
    there = {"base_url": "https://gateway.test/v1", "api_key": "k"}
    task = Message("user", "Hi", files=[File.from_url("https://a.test/", "image/png")])
    with pytest.raises(ModelError, match="only as bytes"):
        body(resolve_model("vertex:claude-x", **there), task)
    gpt = resolve_model("bedrock:openai.gpt-5.6-luna", temperature=0.2, **there)
    assert "temperature" not in body(gpt, task, reasoning="high")


# A function as the key


@pytest.mark.parametrize("protocol", MODELS)
@pytest.mark.parametrize("kind", ["plain", "async", "returns an awaitable"])
async def test_a_function_gives_each_request_its_key(protocol, kind):
    threads = []

    def plain():
        threads.append(threading.current_thread())
        return f"key {len(threads)}\n"

    async def later():
        return plain()

    fn = {"plain": plain, "async": later}.get(kind, lambda: later())
    with Server(refusal(503, headers={"retry-after-ms": "1"}), ok) as server:
        await Agent("a", model=MODELS[protocol]("m", base_url=server.url, api_key=fn)).run("Hi")
    keys = [next(iter(key_in(each).values())).removeprefix("Bearer ") for each in server.requests]
    assert keys == ["key 1", "key 2"]
    assert (threading.current_thread() in threads) == (kind != "plain")


def raises():
    raise RuntimeError("could not renew SECRETTOKEN")


@pytest.mark.parametrize(
    "fn", [raises, lambda: None, lambda: "SECRETTOKEN\nx: y", lambda: "SECRETTOKEN"]
)
async def test_a_token_is_in_no_error_chunk_or_journal(fn, tmp_path):
    def echo(request):
        return refusal(401, f"bad {request.headers['authorization']}")

    with Server(echo) as server, Journal(tmp_path / "runs.db") as journal:
        agent = Agent("a", model=OpenAIChat("m", base_url=server.url, api_key=fn))
        stream = agent.stream_chunks("Hi", journal=journal, run_id="r")
        chunks = [chunk async for chunk in stream]
    error = stream.result.error
    stored = b"".join(
        path.read_bytes() for path in await anyio.to_thread.run_sync(list, tmp_path.iterdir())
    )
    assert error.code == "auth" and (error.__cause__, error.__context__) == (None, None)
    assert "SECRETTOKEN" not in str([chunks, traceback.format_exception(error), stored, agent])


async def test_a_fallback_goes_on_from_a_function_that_fails():
    with Server(ok) as server:
        models = (OpenAIChat("m", base_url=server.url, api_key=key) for key in (raises, "k"))
        result = await Agent("a", model=Fallback(*models)).run("Hi")
    assert (result.output, result.usage.requests) == ("ok", 1)


async def test_a_stop_ends_the_wait_for_a_key():
    began = anyio.Event()

    async def never():
        began.set()
        await anyio.sleep_forever()

    with Server(ok) as server:
        agent = Agent("a", model=OpenAIChat("m", base_url=server.url, api_key=never))
        async with agent.stream_chunks("Hi") as stream:
            await began.wait()
    assert (stream.result.status, stream.result.usage.requests) == ("cancelled", 0)


# Google's own login, against a token server on loopback


@pytest.fixture
def google(tmp_path, monkeypatch):
    """Returns a server that is both Vertex AI and the giver of a service account's tokens."""
    pytest.importorskip("google.auth")
    key = trustme.CA(key_type=trustme.KeyType.RSA)

    def respond(request):
        if request.path != "/token":
            return ok(request)
        server.tokens += 1
        if server.refuses:
            said = {"error": "invalid_grant", "error_description": "SECRETTOKEN"}
            return Response([json.dumps(said).encode()], 400)
        given = {"access_token": f"token{server.tokens}", "expires_in": server.lifetime}
        return Response([json.dumps(given).encode()])

    with Server(respond) as server:
        server.tokens, server.lifetime, server.refuses = 0, 3600, False
        origin = server.url.removesuffix("/v1")
        account = {
            "type": "service_account",
            "client_email": "robot@p.test",
            "private_key": key.private_key_pem.bytes().decode(),
            "token_uri": f"{origin}/token",
            "project_id": "p",
        }
        (path := tmp_path / "account.json").write_text(json.dumps(account))
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(path))
        monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "p")
        monkeypatch.setenv("GOOGLE_CLOUD_QUOTA_PROJECT", "payer")
        monkeypatch.setenv("GOOGLE_VERTEX_BASE_URL", origin)
        yield server


def bearers(server):
    return [each.headers["authorization"] for each in server.requests if each.path != "/token"]


async def test_runs_share_one_token_until_it_expires(google):
    async with anyio.create_task_group() as tasks:
        for name in ("gemini-3", "claude-x@1") * 3:
            tasks.start_soon(Agent("a", model=f"vertex:{name}").run, "Hi")
    assert bearers(google) == ["Bearer token1"] * 6 and google.tokens == 1
    assert {each.path for each in google.requests[1:]} == {
        GEMINI.format("global") + "?alt=sse",
        CLAUDE.format("global"),
    }
    assert google.requests[-1].headers["x-goog-user-project"] == "payer"


async def test_a_token_that_has_expired_is_fetched_again(google):
    google.lifetime = 1  # google-auth counts that as expired already
    for _ in range(2):
        await Agent("a", model="vertex:gemini-3").run("Hi")
    assert bearers(google) == ["Bearer token1", "Bearer token2"]


async def test_googles_token_goes_to_no_other_server(google):
    with Server(ok) as other:
        await Agent("a", model=Gemini("m", provider="vertex", base_url=other.url)).run("Hi")
    assert (key_in(other.requests[0]), google.tokens) == ({}, 0)


async def test_a_login_that_fails_says_what_to_do_and_quotes_nothing(google):
    google.refuses = True
    with pytest.raises(ModelError, match=r"invalid_grant.*gcloud auth") as caught:
        await Agent("a", model="vertex:gemini-3").run("Hi")
    assert caught.value.code == "auth" and bearers(google) == []
    assert "SECRETTOKEN" not in "".join(traceback.format_exception(caught.value))


async def test_without_the_extra_it_is_named(google, monkeypatch):
    monkeypatch.setitem(sys.modules, "google.auth", None)
    with pytest.raises(ModelError, match="the `vertex` extra"):
        await Agent("a", model="vertex:gemini-3").run("Hi")


async def test_a_stop_does_not_wait_for_google(google, monkeypatch):
    began, may_end, ended = threading.Event(), threading.Event(), threading.Event()

    def slowly(credentials):
        began.set()
        may_end.wait()
        ended.set()

    monkeypatch.setattr(tokens, "_refreshed", slowly)
    async with Agent("a", model="vertex:gemini-3").stream_chunks("Hi") as stream:
        await anyio.to_thread.run_sync(began.wait)
    assert stream.result.status == "cancelled" and not ended.is_set()
    may_end.set()
    await anyio.to_thread.run_sync(ended.wait)
