"""Each provider's address, key and quirks. Every request here goes to a server on loopback."""

import base64
import re
from contextlib import asynccontextmanager
from pathlib import Path

import httpx2
import pytest

import meshflow
from meshflow import Agent, Message, ModelError, ToolCall, tool
from meshflow.models import AnthropicMessages, Fallback, OpenAIChat, OpenAIResponses
from meshflow.models._names import resolve_model
from meshflow.models._profiles import PROFILES, Profile
from meshflow.testing import ScriptedModel
from tests.models.test_openai_chat_parser import call
from tests.models.wire import ENDING, OPENING, TOKEN, body, protocol_of
from tests.support.server import DONE, Response, Server, answer, delta, refusal

USUAL = {
    "azure": ("https://mine.openai.azure.com", "/openai/v1", "AZURE_OPENAI_API_KEY"),
    "deepseek": ("https://api.deepseek.com", "", "DEEPSEEK_API_KEY"),
    "gemini": ("https://generativelanguage.googleapis.com", "/v1beta/openai", "GOOGLE_API_KEY"),
    "groq": ("https://api.groq.com", "/openai/v1", "GROQ_API_KEY"),
    "mistral": ("https://api.mistral.ai", "/v1", "MISTRAL_API_KEY"),
    "moonshot": ("https://api.moonshot.ai", "/v1", "MOONSHOT_API_KEY"),
    "openrouter": ("https://openrouter.ai", "/api/v1", "OPENROUTER_API_KEY"),
    "xai": ("https://api.x.ai", "/v1", "XAI_API_KEY"),
}
OVER_CHAT = [provider for provider in USUAL if provider != "gemini"]
LOOK = tool(lambda: "seen", name="look")


def ok(request):
    protocol = protocol_of(request)
    return Response([OPENING[protocol], TOKEN[protocol]("ok"), ENDING[protocol]])


@asynccontextmanager
async def diverted(server):
    """A client that sends every request to `server`, with the Host header that it had."""

    async def divert(request):
        request.url = request.url.copy_with(scheme="http", host="127.0.0.1", port=server.port)

    async with httpx2.AsyncClient(
        event_hooks={"request": [divert]}, trust_env=False, verify=False
    ) as client:
        yield client


async def received(make):
    """The request of the model that `make(http_client=...)` gives."""
    with Server(ok) as server:
        async with diverted(server) as client:
            await Agent("a", model=make(http_client=client)).run("Hi")
    [request] = server.requests
    return request


def key_in(request):
    return {k: v for k, v in request.headers.items() if re.search("auth|key|openai", k)}


def as_header(provider, key):
    return {"api-key": key} if provider == "azure" else {"authorization": f"Bearer {key}"}


@pytest.mark.anyio
@pytest.mark.parametrize("provider", OVER_CHAT)
async def test_a_prefix_has_its_providers_address_and_only_its_key(provider, monkeypatch):
    origin, path, variable = USUAL[provider]
    for name in ("API_KEY", "ORG_ID", "BASE_URL"):
        monkeypatch.setenv(f"OPENAI_{name}", "http://127.0.0.1:1")
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", USUAL["azure"][0] + "/")
    monkeypatch.setenv(variable, " own\r\n")
    sent = await received(lambda **client: resolve_model(f" {provider.upper()}: a/b:c", **client))
    assert f"https://{sent.headers['host']}{sent.path}" == f"{origin}{path}/chat/completions"
    assert (key_in(sent), sent.json["model"]) == (as_header(provider, "own"), "a/b:c")

    monkeypatch.delenv(variable)
    monkeypatch.delattr(httpx2.AsyncClient, "send")
    with pytest.raises(ModelError, match=f"set {variable}"):
        await Agent("a", model=f"{provider}:m").run("Hi")


@pytest.mark.anyio
@pytest.mark.parametrize("provider", OVER_CHAT)
@pytest.mark.parametrize("own_path", ["", "/gateway/v2"])
async def test_a_variable_moves_a_prefix_to_another_address(provider, own_path, monkeypatch):
    variable = "AZURE_OPENAI_ENDPOINT" if provider == "azure" else f"{provider.upper()}_BASE_URL"
    monkeypatch.setenv("OPENAI_API_KEY", "another's")
    with Server(ok) as server:
        monkeypatch.setenv(variable, f"http://127.0.0.1:{server.port}{own_path}/")
        assert (await Agent("a", model=f"{provider}:m").run("Hi")).output == "ok"
    [sent] = server.requests
    assert (sent.path, key_in(sent)) == ((own_path or USUAL[provider][1]) + "/chat/completions", {})


@pytest.mark.anyio
@pytest.mark.parametrize("provider", USUAL)
async def test_a_host_gives_its_profile_and_gets_only_its_own_key(provider, monkeypatch):
    def make(**client):
        return OpenAIChat("m", base_url=origin.upper() + path, max_tokens=5, **client)

    origin, path, variable = USUAL[provider]
    monkeypatch.setenv(variable, "own")
    sent = await received(make)
    assert key_in(sent) == as_header(provider, "own")
    assert ("max_completion_tokens" in sent.json) == (provider in ("azure", "groq"))
    assert ("stream_options" in sent.json) == (provider != "mistral")
    monkeypatch.setenv("OPENAI_API_KEY", "another's")
    assert key_in(await received(make)) == as_header(provider, "own")


@pytest.mark.anyio
async def test_of_googles_two_variables_the_one_that_its_sdk_prefers_wins(monkeypatch):
    def make(**client):
        return resolve_model("gemini:m", **client)

    for name in ("GEMINI_API_KEY", "GOOGLE_API_KEY"):
        monkeypatch.setenv(name, name)
        assert key_in(await received(make)) == {"x-goog-api-key": name}


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("cls", "provider", "name"),
    [
        (OpenAIChat, None, "OPENAI"),
        (OpenAIResponses, None, "OPENAI"),
        (AnthropicMessages, None, "ANTHROPIC"),
        (OpenAIChat, "groq", "GROQ"),
    ],
)
async def test_a_key_from_the_environment_goes_only_to_its_own_address(
    cls, provider, name, monkeypatch
):
    async def run(**settings):
        model = cls("m", provider=provider, base_url=server.url, **settings)
        await Agent("a", model=model).run("Hi")
        return key_in(server.requests[-1])

    for variable in (f"{name}_API_KEY", "ANTHROPIC_AUTH_TOKEN", "OPENAI_ORG_ID"):
        monkeypatch.setenv(variable, "secret")
    with Server(lambda sent: ok(sent) if key_in(sent) else refusal(401)) as server:
        for elsewhere in ("", "http://127.0.0.1:1/v1", server.url.replace("http", "https")):
            monkeypatch.setenv(f"{name}_BASE_URL", elsewhere)
            with pytest.raises(ModelError, match=f"pass api_key=.*{name}_BASE_URL"):
                await run()
        assert await run(api_key="given") == {"authorization": "Bearer given"}
        assert "secret" not in str(server.requests)
        monkeypatch.setenv(f"{name}_BASE_URL", server.url + "/")
        assert (await run())["authorization"] == "Bearer secret"


@pytest.mark.anyio
async def test_a_key_does_not_go_to_its_provider_unencrypted(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "own")
    plain = "http://api.openai.com/v1"
    assert not key_in(await received(lambda **client: OpenAIChat("m", base_url=plain, **client)))


@pytest.mark.anyio
@pytest.mark.parametrize("host", ["api.x.ai.example.org", "notapi.x.ai", "127.0.0.1"])
async def test_a_providers_key_does_not_go_to_a_host_that_resembles_its_own(host, monkeypatch):
    monkeypatch.setenv("XAI_API_KEY", "own")
    assert not key_in(await received(lambda **c: OpenAIChat("m", base_url=f"https://{host}", **c)))


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("cls", "provider", "address"),
    [
        (AnthropicMessages, "deepseek", "api.deepseek.com/anthropic/v1/messages"),
        (AnthropicMessages, "openrouter", "openrouter.ai/api/v1/messages"),
        (AnthropicMessages, "ollama", "127.0.0.1:11434/v1/messages"),
        (OpenAIResponses, " xAI", "api.x.ai/v1/responses"),
        (OpenAIChat, "anthropic", "api.anthropic.com/v1/chat/completions"),
    ],
)
async def test_each_protocol_takes_a_provider(cls, provider, address):
    sent = await received(lambda **client: cls("m", provider=provider, **client))
    assert sent.headers["host"] + sent.path == address


@pytest.mark.parametrize(
    ("cls", "provider", "cause"),
    [
        (OpenAIChat, "grok", "provider must be one of .*groq"),
        (OpenAIChat, "azure", "set AZURE_OPENAI_ENDPOINT"),
        (AnthropicMessages, "gemini", "use OpenAIChat"),
    ],
)
def test_a_provider_that_cannot_be_reached_is_refused_at_once(cls, provider, cause):
    with pytest.raises(ValueError, match=cause):
        cls("m", provider=provider)


@pytest.mark.anyio
async def test_a_new_row_is_all_that_a_provider_needs(monkeypatch):
    row = Profile(origin="https://llm.example", path="/v9", key_variables=("EXAMPLE_KEY",))
    monkeypatch.setitem(PROFILES, "example", row)
    monkeypatch.setenv("EXAMPLE_KEY", "own")
    sent = await received(lambda **client: resolve_model("example:m", **client))
    assert (sent.headers["host"], sent.path) == ("llm.example", "/v9/chat/completions")
    assert key_in(sent) == {"authorization": "Bearer own"}


def test_only_the_table_names_a_host():
    hosts = "|".join(re.escape(host) for each in PROFILES.values() for host in each.hosts)
    sources = Path(meshflow.__file__).parent.rglob("*.py")
    naming = [path.name for path in sources if re.search(hosts, path.read_text(encoding="utf-8"))]
    assert naming == ["_profiles.py"]


ENTRA = ".".join([base64.urlsafe_b64encode(b'{"typ":"JWT"}').decode().rstrip("="), "e30", "c2ln"])


@pytest.mark.anyio
@pytest.mark.parametrize("domain", ["openai", "services.ai", "cognitiveservices"])
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"api_key": "key"}, {"api-key": "key"}),
        ({"api_key": ENTRA}, {"authorization": f"Bearer {ENTRA}"}),
        ({"api_key": "key", "headers": {"authorization": "Mine"}}, {"authorization": "Mine"}),
        ({}, {"authorization": "Bearer token"}),
    ],
)
async def test_azure_gets_a_key_in_its_header_and_is_asked_for_encrypted_reasoning(
    domain, settings, expected, monkeypatch
):
    monkeypatch.setenv("AZURE_OPENAI_AD_TOKEN", "token")
    settings = settings | {"base_url": f"https://mine.{domain}.azure.com"}
    settings["extra_body"] = {"include": ["more"]}
    sent = await received(lambda **client: OpenAIResponses("m", **settings, **client))
    assert (sent.path, key_in(sent)) == ("/openai/v1/responses", expected)
    assert sent.json["include"] == ["reasoning.encrypted_content", "more"]


@pytest.mark.anyio
async def test_azure_gets_a_key_for_claude_in_both_headers_and_it_is_redacted():
    with Server(lambda sent: refusal(401, sent.headers["x-api-key"])) as server:
        url = server.url.removesuffix("/v1")
        model = AnthropicMessages("m", provider="azure", base_url=url, api_key="SECRET")
        with pytest.raises(ModelError, match=r": \*\*\*$"):
            await Agent("a", model=model).run("Hi")
    [sent] = server.requests
    assert (sent.path, sent.headers["api-key"]) == ("/anthropic/v1/messages", "SECRET")


@pytest.mark.anyio
async def test_a_model_with_no_reasoning_to_encrypt_is_asked_without():
    with Server(refusal(400, "Encrypted content is not supported with this model."), ok) as server:
        model = OpenAIResponses("m", provider="azure", base_url=server.url)
        await Agent("a", model=model).run("Hi")
    assert ["include" in request.json for request in server.requests] == [True, False]


@pytest.mark.anyio
async def test_a_string_remembers_what_its_server_refused(monkeypatch):
    def respond(request):
        return (
            refusal(400, "no stream_options") if "stream_options" in request.json else ok(request)
        )

    with Server(respond) as server, Server(ok) as other:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        for n in range(10):
            await Agent(f"a{n}", model=Fallback("openai:m") if n % 2 else "openai:m").run("Hi")
        monkeypatch.setenv("OPENAI_BASE_URL", other.url)
        await Agent("a", model="openai:m").run("Hi")
    assert len(server.requests) == 11
    assert "stream_options" in other.requests[0].json


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("text", "tools", "path"),
    [
        ("openai:gpt-5.6", [LOOK], "/v1/responses"),
        ("openai:gpt-6.1-sol", [LOOK], "/v1/responses"),
        ("azure:gpt-6-luna", [LOOK], "/openai/v1/responses"),
        ("openai:gpt-6-luna", [], "/v1/chat/completions"),
        ("openai:gpt-5.5", [LOOK], "/v1/chat/completions"),
        ("openrouter:gpt-6-luna", [LOOK], "/api/v1/chat/completions"),
    ],
)
async def test_a_string_goes_over_responses_only_where_chat_cannot_serve(
    text, tools, path, monkeypatch
):
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", USUAL["azure"][0])
    with Server(ok) as server:
        async with diverted(server) as client:
            await Agent("a", model=resolve_model(text, http_client=client), tools=tools).run("Hi")
    assert [request.path for request in server.requests] == [path]


def wants_responses(request):
    if "messages" in request.json and "tools" in request.json:
        return refusal(400, "Function tools are not supported here. Please use /v1/responses.")
    return ok(request)


@pytest.mark.anyio
async def test_a_string_learns_from_a_gateway_that_its_tools_need_responses(monkeypatch):
    with Server(wants_responses) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        for tools in ([LOOK], [LOOK], []):
            assert (await Agent("a", model="openai:alias", tools=tools).run("Hi")).output == "ok"
    paths = [request.path.rpartition("/")[2] for request in server.requests]
    assert paths == ["completions", "responses", "responses", "completions"]


@pytest.mark.anyio
async def test_a_string_finds_a_model_that_only_responses_serves(monkeypatch):
    only = refusal(404, "This model is only supported in v1/responses and not in v1/chat.")
    with Server(only, ok) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        assert (await Agent("a", model="openai:pro").run("Hi")).output == "ok"


@pytest.mark.anyio
async def test_the_class_keeps_to_chat_and_names_the_way_out():
    with Server(wants_responses) as server, pytest.raises(ModelError, match="use OpenAIResponses"):
        await Agent("a", model=OpenAIChat("gpt-6-sol", base_url=server.url), tools=[LOOK]).run("Hi")
    assert len(server.requests) == 1


@pytest.mark.anyio
@pytest.mark.parametrize("provider", ["deepseek", "moonshot"])
async def test_every_reply_goes_back_with_its_reasoning(provider):
    asks = Response([delta(reasoning_content="One"), call("look", "{}", id="a"), DONE])
    says = Response([delta("stop", reasoning_content="Two", content="ok"), DONE])
    with Server(asks, says) as server:
        agent = Agent(
            "a", model=OpenAIChat("m", provider=provider, base_url=server.url), tools=[LOOK]
        )
        history = [Message("user", "Hi"), Message("assistant", "Hello")]
        history += (await agent.run("Look", history=history)).messages
        await agent.run("Again", history=history)
    sent = server.requests[-1].json["messages"]
    assert [m["reasoning_content"] for m in sent if m["role"] == "assistant"] == [" ", "One", "Two"]


def lacks_reasoning(message):
    return "reasoning_content" not in message and "The reasoning_content must be passed back."


def lacks_signature(message):
    google = message["tool_calls"][0].get("extra_content", {}).get("google", {})
    skipped = google.get("thought_signature") == "skip_thought_signature_validator"
    return not skipped and "Function call is missing a thought_signature in functionCall parts."


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("provider", "fault", "requests"),
    [
        ("deepseek", lacks_reasoning, 1),
        ("gemini", lacks_signature, 1),
        (None, lacks_reasoning, 2),
        (None, lacks_signature, 2),
    ],
)
async def test_a_fallback_within_a_tool_loop_gives_the_calls_a_placeholder(
    provider, fault, requests
):
    def respond(request):
        cause = fault(request.json["messages"][1])
        return refusal(400, cause) if cause else answer("ok")

    with Server(respond) as server:
        second = OpenAIChat("m", provider=provider, base_url=server.url)
        model = Fallback(ScriptedModel(ToolCall("look"), ModelError("down")), second)
        assert (await Agent("a", model=model, tools=[LOOK]).run("Hi")).output == "ok"
    assert len(server.requests) == requests


def test_a_signature_of_geminis_own_is_not_replaced_nor_are_its_neighbours_given_one():
    own = {"extra_content": {"google": {"thought_signature": "S"}}}
    opaque = {"openai-chat:generativelanguage.googleapis.com": own}
    calls = [ToolCall("f", id="a", opaque=opaque), ToolCall("f", id="b")]
    sent = body(OpenAIChat("m", provider="gemini"), Message("assistant", tool_calls=calls))
    signatures = [each.get("extra_content") for each in sent["messages"][1]["tool_calls"]]
    assert signatures == [own["extra_content"], None]


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("given", "tools", "path"),
    [
        ("/gateway", [], "/gateway/openai/v1/chat/completions"),
        ("/openai/deployments/d?v=1", [], "/openai/deployments/d/chat/completions?v=1"),
        ("/openai/deployments/d?v=1", [LOOK], "/openai/responses?v=1"),
    ],
)
async def test_azures_endpoint_leads_where_it_does_in_the_sdk(given, tools, path, monkeypatch):
    with Server(ok) as server:
        monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", f"http://127.0.0.1:{server.port}{given}")
        await Agent("a", model="azure:gpt-6-luna", tools=tools).run("Hi")
    assert server.requests[0].path == path


def test_a_regional_host_has_its_providers_profile():
    assert "stream_options" not in body(OpenAIChat("m", base_url="https://api.eu.mistral.ai/v1"))
