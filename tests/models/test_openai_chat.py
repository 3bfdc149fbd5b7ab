"""What is sent, and to whom."""

import attrs
import httpx2
import pytest

from meshflow import Agent, Message, ModelError, ToolCall, Usage
from meshflow.models import OpenAIChat, Price, Request, ToolSpec
from meshflow.models._names import resolve_model
from tests.support.server import DONE, Response, Server, answer, delta, refusal, token
from tests.support.transports import on_every_transport

pytestmark = on_every_transport


async def run(model, **options):
    return await Agent("a", model=model).run("Hi", **options)


def body(model, *messages, **request):
    return model._body(Request(messages, **request), frozenset())


@pytest.mark.anyio
async def test_a_request_holds_only_what_was_set_and_the_reply_has_the_providers_usage():
    with Server(answer("Hel", "lo")) as server:
        model = OpenAIChat("m", base_url=server.url, price=Price(input=1e6, output=2e6))
        result = await Agent("a", model=model, instructions="Be brief.").run("Hi")
    assert result.output == "Hello"
    assert result.usage == Usage(input_tokens=10, output_tokens=2, requests=1, cost_usd=14)
    [request] = server.requests
    assert request.path == "/v1/chat/completions"
    assert "authorization" not in request.headers
    assert request.json == {
        "model": "m",
        "messages": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}],
        "stream": True,
        "stream_options": {"include_usage": True},
    }


@pytest.mark.anyio
async def test_settings_add_to_the_request_and_none_removes_a_field():
    with Server(answer("ok")) as server:
        model = OpenAIChat(
            "m",
            base_url=f" {server.url}/?api-version=1\n",
            api_key="unused",
            max_tokens=5,
            temperature=0,
            extra_body={"seed": 1, "stream_options": None},
            headers={"AUTHORIZATION": "Mine"},
        )
        await run(model)
    [request] = server.requests
    assert request.path == "/v1/chat/completions?api-version=1"
    assert request.headers["authorization"] == "Mine"
    del request.json["messages"]
    assert request.json == {
        "model": "m",
        "stream": True,
        "max_tokens": 5,
        "temperature": 0,
        "seed": 1,
    }


@pytest.mark.anyio
async def test_openai_variables_reach_an_openai_model_and_never_ollama(monkeypatch):
    with Server(answer("ok")) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url + "/\r\n")
        monkeypatch.setenv("OPENAI_API_KEY", '\ufeff"sk-secret"\r\n')
        monkeypatch.setenv("OPENAI_ORG_ID", "org")
        monkeypatch.setenv("OPENAI_PROJECT_ID", "project")
        monkeypatch.setenv("OLLAMA_HOST", server.url.removesuffix("/v1").removeprefix("http://"))
        await run("openai:m")
        await run(resolve_model("ollama:llama3.2:1b", max_tokens=5))
    openai, ollama = server.requests
    names = "authorization", "openai-organization", "openai-project"
    assert [openai.headers[name] for name in names] == ["Bearer sk-secret", "org", "project"]
    assert not ollama.headers.keys() & names
    assert (ollama.json["model"], ollama.json["max_tokens"]) == ("llama3.2:1b", 5)


def test_the_default_model_is_read_as_an_env_file_leaves_it(monkeypatch):
    monkeypatch.setenv("MESHFLOW_MODEL", '\ufeff"ollama:llama3.2"\r\n')
    assert resolve_model(None).name == "llama3.2"


@pytest.mark.parametrize(
    ("host", "base"),
    [
        ("", "http://127.0.0.1:11434"),
        (" Box ", "http://box:11434"),
        ("box:81/", "http://box:81"),
        (":81", "http://127.0.0.1:81"),
        ("0.0.0.0", "http://127.0.0.1:11434"),
        ("::1", "http://[::1]:11434"),
        ("[::]:81", "http://[::1]:81"),
        ("HTTPS://box/llm/", "https://box/llm"),
        ("http://box:11434/v1/", "http://box:11434"),
    ],
)
def test_ollama_host_is_read_as_people_write_it(monkeypatch, host, base):
    monkeypatch.setenv("OLLAMA_HOST", host)
    assert str(resolve_model("ollama:m")._url) == base + "/v1/chat/completions"


@pytest.mark.anyio
async def test_openai_itself_is_not_contacted_without_a_key(monkeypatch):
    monkeypatch.delattr(httpx2.AsyncClient, "send")
    with pytest.raises(ModelError, match="set OPENAI_API_KEY"):
        await run("openai:m")


@pytest.mark.parametrize(
    "setting",
    [
        {"base_url": "localhost:8080/SECRET"},
        {"base_url": "http://box:SECRET"},
        {"api_key": "SECRET\nmore"},
        {"api_key": b"SECRET"},
        {"headers": {"X-Key": "SECRETé"}},
        {"headers": {"X-Key: SECRET": ""}},
        {"extra_body": {"a": object()}},
        {"max_tokens": 0},
        {"max_retries": -1},
        {"max_concurrency": 0},
        {"stall_timeout": 0},
        {"temperature": "1"},
        {"price": 1},
        {"http_client": "client"},
    ],
)
def test_a_bad_setting_is_named_at_once_but_not_quoted(setting):
    [name] = setting
    word = {"api_key": "key", "headers": "header"}.get(name, name)
    with pytest.raises((TypeError, ValueError), match=word) as caught:
        OpenAIChat("m", **setting)
    assert "SECRET" not in str(caught.value)
    assert caught.value.__cause__ is None


def test_openai_itself_gets_the_cap_under_its_new_name():
    fields = body(OpenAIChat("m", max_tokens=5))
    assert (fields["max_completion_tokens"], fields.get("max_tokens")) == (5, None)


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("field", "status", "error", "cap"),
    [
        ("stream_options", 422, {"detail": [{"loc": ["body", "stream_options"]}]}, "max_tokens"),
        ("max_tokens", 400, "Unsupported parameter: 'max_tokens'", "max_completion_tokens"),
    ],
)
async def test_a_refused_field_is_worked_around_and_remembered(field, status, error, cap):
    with Server(lambda r: refusal(status, error) if field in r.json else answer("ok")) as server:
        model = OpenAIChat("m", base_url=server.url, max_tokens=5, max_retries=0)
        assert [(await run(model)).output for _ in range(2)] == ["ok", "ok"]
    assert [field in request.json for request in server.requests] == [True, False, False]
    assert server.requests[-1].json[cap] == 5


@pytest.mark.anyio
async def test_a_workaround_that_does_not_help_is_forgotten():
    with Server(*[refusal(400, "bad: stream_options")] * 2, answer("ok")) as server:
        model = OpenAIChat("m", base_url=server.url)
        with pytest.raises(ModelError, match="bad"):
            await run(model)
        await run(model)
    assert ["stream_options" in request.json for request in server.requests] == [True, False, True]


def test_tools_and_a_schema_are_sent_in_the_protocols_shape():
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
    fields = body(OpenAIChat("m"), tools=(ToolSpec("f", "Does.", schema),), output_schema=schema)
    function = {"name": "f", "description": "Does.", "parameters": schema}
    assert fields["tools"] == [{"type": "function", "function": function}]
    assert fields["response_format"] == {
        "type": "json_schema",
        "json_schema": {"name": "output", "schema": schema},
    }


def test_a_broken_call_and_its_failure_can_be_replayed():
    asked = Message("assistant", tool_calls=[ToolCall("f", '{"n":', id="a")])
    failed = Message("tool", "not JSON", call_id="a", failed=True)
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    assert body(OpenAIChat("m"), asked, failed)["messages"] == [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "Error: not JSON"},
    ]


def test_opaque_data_goes_back_only_to_the_server_that_made_it():
    maker, other = (OpenAIChat("m", base_url=f"http://{host}/v1") for host in ("maker", "other"))
    call = {"id": "a", "function": {"name": "f", "arguments": {"n": 1}}, "extra_content": {"s": 1}}
    parser = maker._parser(Request(()), frozenset())
    parser.feed(b"", delta(reasoning_content="Hm", tool_calls=[call]).removeprefix(b"data: "))
    reply = parser.reply()
    assert list(reply.opaque) == ["openai-chat:maker"]
    message = Message("assistant", tool_calls=reply.tool_calls, opaque=reply.opaque)

    _, sent, _ = body(maker, message)["messages"]
    assert (sent["reasoning_content"], sent["tool_calls"][0]["extra_content"]) == ("Hm", {"s": 1})
    assert sent["tool_calls"][0]["function"]["arguments"] == '{"n": 1}'
    plain = Message("assistant", tool_calls=[attrs.evolve(reply.tool_calls[0], opaque={})])
    assert body(other, message) == body(other, plain)


@pytest.mark.anyio
async def test_reasoning_streams_apart_and_text_survives_one_byte_reads():
    text = token("?\ud83d").replace(b"?", "你\u2028好".encode())
    stream = delta(reasoning="Hm") + text + delta("length") + DONE
    with Server(Response([bytes([byte]) for byte in stream])) as server:
        agent = Agent("a", model=OpenAIChat("m", base_url=server.url))
        _, reasoning, *_, end, done = [chunk async for chunk in agent.stream_chunks("Hi \ud83d")]
    assert (reasoning.kind, reasoning.content) == ("reasoning", "Hm")
    assert (done.content, end.metadata["finish_reason"]) == ("你\u2028好\ufffd", "length")
    assert done.metadata["estimated"]
