"""Models that think unseen, servers that shorten or skip unasked, and fields of `extra_body`."""

import json

import anyio
import attrs
import httpx2
import pytest

from meshflow import Agent, File, Message, ModelError, ToolCall, tool
from meshflow.middleware import Trim
from meshflow.models import AnthropicMessages, OpenAIChat
from meshflow.models._names import resolve_model
from tests.models import strict
from tests.models.test_profiles import ok, received
from tests.models.wire import COMPATIBLE, ENDING, OPENING, TOKEN, block, body, named, stop
from tests.support.server import DONE, HANG, Response, Server, answer, delta, refusal

everywhere = pytest.mark.parametrize("protocol", COMPATIBLE)

LOOK = tool(lambda: "seen", name="look")
GO = Message("user", "Go")
PDF = File(b"%PDF-1.7", "application/pdf", name="a.pdf")
PNG = File(b"\x89PNG\r\n\x1a\n", "image/png", name="a.png")
LOCAL = "http://127.0.0.1:1/v1"


@everywhere
def test_extra_body_adds_to_the_agents_tools(protocol):
    def tools(extra):
        model = COMPATIBLE[protocol]("m", base_url=LOCAL, extra_body={"tools": extra})
        return body(model, GO, tools=(LOOK.spec,)).get("tools")

    (own,) = tools([])
    assert tools([{"type": "web_search"}]) == [own, {"type": "web_search"}]
    assert tools([own | {"strict": True}]) == [own | {"strict": True}]
    assert tools(None) is None


def test_extra_body_keeps_the_request_for_usage():
    model = OpenAIChat("m", base_url=LOCAL, extra_body={"stream_options": {"other": 1}})
    assert body(model, GO)["stream_options"] == {"include_usage": True, "other": 1}


# Thinking


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("name", "settings", "cap"),
    [
        ("claude-sonnet-5", {}, 64_000),
        ("claude-sonnet-5-6", {"max_tokens": 9}, 9),
        ("claude-haiku-4-5", {}, 8192),
        ("m", {"extra_body": {"thinking": {"type": "enabled", "budget_tokens": 9000}}}, 17_192),
    ],
)
async def test_the_default_cap_leaves_room_for_a_thought(name, settings, cap):
    sent = await received(lambda **client: AnthropicMessages(name, **settings, **client))
    assert sent.json["max_tokens"] == cap


@pytest.mark.anyio
async def test_the_larger_cap_gives_way_where_it_is_refused():
    said = "input length and `max_tokens` exceed context limit: 190000 + 64000 > 200000"
    with Server(refusal(400, said), ok) as server:
        agent = Agent("a", model=AnthropicMessages("claude-opus-5", base_url=server.url))
        await agent.run("Go")
        await agent.run("Go")
    assert [each.json["max_tokens"] for each in server.requests] == [64_000, 8192, 64_000]


@pytest.mark.anyio
@everywhere
async def test_a_reply_that_is_cut_before_any_text_is_an_error_that_names_the_cap(protocol):
    cut = {
        "chat": [delta(reasoning="Hm"), delta("length"), DONE],
        "responses": [
            named(
                "response.incomplete",
                response={"incomplete_details": {"reason": "max_output_tokens"}},
            )
        ],
        "messages": [block(0, {"type": "thinking"}, {"signature": "s"}), stop("max_tokens")],
    }
    with Server(Response(cut[protocol])) as server, pytest.raises(ModelError, match="max_tokens"):
        await Agent("a", model=COMPATIBLE[protocol]("m", base_url=server.url)).run("Go")
    assert len(server.requests) == 1


THOUGHTS = {
    "messages": named("content_block_start", index=9, content_block={"type": "thinking"}),
    "responses": named("response.output_item.added", item={"type": "reasoning"}),
    "chat": OPENING["chat"],
}


async def after_a_thought(protocol, *silences):
    """The result and the number of requests. The server sends a keep-alive after each silence."""

    async def events():
        yield THOUGHTS[protocol]
        for seconds in silences:
            await anyio.sleep(seconds)
            yield b": ping\n\n"
        yield OPENING[protocol] + TOKEN[protocol]("ok") + ENDING[protocol]

    transport = httpx2.MockTransport(lambda request: httpx2.Response(200, content=Body(events())))
    async with httpx2.AsyncClient(transport=transport) as client:
        name = "claude-opus-5" if protocol == "chat" else "m"
        model = COMPATIBLE[protocol](name, base_url=LOCAL, http_client=client)
        result = await Agent("a", model=model).stream_chunks("Go").wait()
    return result, result.usage.requests


class Body:
    def __init__(self, events):
        self._events = events

    def __aiter__(self):
        return self._events


@pytest.mark.trio
@everywhere
async def test_a_thought_is_no_stall_and_is_never_paid_for_twice(protocol, autojump_clock):
    result, requests = await after_a_thought(protocol, *[1000] * 5)
    assert (result.output, requests) == ("ok", 1)
    result, requests = await after_a_thought(protocol, 1300)
    assert ("1200 s while the model thought" in str(result.error), requests) == (True, 1)


@pytest.mark.anyio
@pytest.mark.parametrize(
    "last", [{"type": "thinking", "signature": "t"}, {"type": "server_tool_use"}]
)
async def test_the_block_that_a_cut_reply_ends_in_is_left_out(last):
    thought = block(0, {"type": "thinking"}, {"thinking": "Hm"}, {"signature": "s"})
    cut = [thought, block(1, {"type": "text", "text": "So"}), block(2, last), stop("max_tokens")]
    with Server(Response(cut), ok) as server:
        agent = Agent("a", model=AnthropicMessages("m", base_url=server.url))
        await agent.run("More", history=(await agent.run("Go")).messages)
    sent = server.requests[1].json["messages"][1]["content"]
    assert [each["type"] for each in sent] == ["thinking", "text"]


# PDFs


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("provider", "path", "part"),
    [("gemini", "/chat/completions", "image_url"), ("azure", "/responses", "input_file")],
)
async def test_a_pdf_goes_as_its_provider_takes_it(provider, path, part):
    with Server(ok) as server:
        agent = Agent("a", model=resolve_model(f"{provider}:m", base_url=server.url))
        await agent.run("Go", files=[PDF])
        await agent.run("Go")
    with_pdf, without = server.requests
    assert (with_pdf.path, without.path) == (f"/v1{path}", "/v1/chat/completions")
    (said,) = with_pdf.json.get("messages") or with_pdf.json["input"]
    assert said["content"][1]["type"] == part and "data:application/pdf;base64," in str(said)


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("protocol", "settings"),
    [
        ("messages", {"provider": "ollama", "base_url": LOCAL}),
        ("messages", {"base_url": "http://ollama.invalid:11434"}),
        ("responses", {"provider": "ollama", "base_url": LOCAL}),
        ("chat", {"provider": "azure", "base_url": LOCAL}),
    ],
)
async def test_a_pdf_that_a_server_would_skip_or_refuse_fails_unsent(protocol, settings):
    agent = Agent("a", model=COMPATIBLE[protocol]("m", **settings))
    result = await agent.stream_chunks("Go", files=[PDF]).wait()
    assert (result.error.code, result.usage.requests) == ("file", 0)
    assert "'a.pdf'" in result.error.advice


# Ollama


def like_ollama(request):
    """Its context is 4,000 characters."""
    if request.path != "/api/chat":
        return ok(request)
    assert (request.json["truncate"], request.json["options"]) == (False, {"num_predict": 1})
    if len(str(request.json["messages"])) > 4000:
        return Response([b'{"error": "the input length exceeds the context length"}'], 400)
    return Response([json.dumps({"prompt_eval_count": 9}).encode()])


@pytest.mark.anyio
@everywhere
async def test_a_prompt_that_ollama_would_shorten_is_refused_and_trim_then_cuts_it(protocol):
    history = [Message(role, "word " * 100) for role in ("user", "assistant") * 5]
    with Server(like_ollama) as server:
        agent = Agent("a", model=COMPATIBLE[protocol]("m", provider="ollama", base_url=server.url))
        await agent.run("Go")
        with pytest.raises(ModelError, match="OLLAMA_CONTEXT_LENGTH") as caught:
            await agent.run("Go", history=history)
        assert [each.path == "/api/chat" for each in server.requests] == [False, True]
        result = await agent.run("Go", history=history, middleware=[Trim(8000)])
    assert (caught.value.code, result.output) == ("context_length", "ok")


@pytest.mark.anyio
async def test_without_ollamas_own_api_a_large_cut_is_noticed_by_its_count():
    with Server(refusal(404), answer("Wrong")) as server:
        agent = Agent("a", model=OpenAIChat("m", provider="ollama", base_url=server.url))
        result = await agent.stream_chunks("word " * 5000).wait()
    assert (result.error.code, result.output) == ("context_length", "")


def after_a_look(file):
    return [
        GO,
        Message("assistant", tool_calls=[ToolCall("look", id="a")]),
        Message("tool", call_id="a", files=[file]),
    ]


@pytest.mark.anyio
@everywhere
@pytest.mark.parametrize("can_see", [False, True])
async def test_ollama_is_asked_whether_a_model_can_see(protocol, can_see):
    def shows(request):
        about = {"capabilities": ["completion", *["vision"] * can_see]}
        return Response([json.dumps(about).encode()]) if "/api/" in request.path else ok(request)

    with Server(shows) as server:
        agent = Agent("a", model=COMPATIBLE[protocol]("m", provider="ollama", base_url=server.url))
        result = await agent.stream_chunks("Go", files=[PNG]).wait()
        await agent.run("And?", history=after_a_look(PNG))
    assert getattr(result.error, "code", "") == ("" if can_see else "file")
    assert ("not shown" in str(server.requests[-1].json)) != can_see


@pytest.mark.anyio
@pytest.mark.parametrize("how", ["break", "cancel", "timeout"])
@pytest.mark.parametrize(
    ("task", "files"), [("Go", [PNG]), ("word " * 900, [])], ids=["see", "fit"]
)
async def test_leaving_while_ollama_is_asked_closes_that_connection(task, files, how):
    with Server(Response([HANG])) as server:
        agent = Agent("a", model=OpenAIChat("m", provider="ollama", base_url=server.url))
        with anyio.CancelScope() as scope:
            async with agent.stream_chunks(task, files=files) as stream:
                await anyio.to_thread.run_sync(server.block_until, lambda: server.requests)
                if how != "break":
                    (stream if how == "cancel" else scope).cancel()
                    await stream.wait()
        server.join()
    assert (stream.result.status, len(server.requests)) == ("cancelled", 1)


def like_llama_cpp(request):
    return attrs.evolve(ok(request), headers={"server": "llama.cpp"})


@pytest.mark.anyio
async def test_a_pdf_that_llama_cpp_would_skip_is_an_error_and_then_a_note():
    with Server(like_llama_cpp) as server:
        agent = Agent("a", model=AnthropicMessages("m", base_url=server.url))
        result = await agent.stream_chunks("Go", files=[PDF]).wait()
        assert (result.error.code, result.outputs.get("a", "")) == ("file", "")
        await agent.run("And?", history=result.messages)
    assert '"a.pdf", not shown' in str(server.requests[-1].json)


@pytest.mark.anyio
async def test_a_tools_image_that_llama_cpp_would_skip_follows_the_result():
    with Server(like_llama_cpp) as server:
        agent = Agent("a", model=AnthropicMessages("m", base_url=server.url))
        await agent.run("And?", history=after_a_look(PNG))
    first, second = (str(request.json["messages"][2]["content"][0]) for request in server.requests)
    assert "'image'" in first and "'image'" not in second
    assert "'image'" in str(server.requests[1].json)


@pytest.mark.anyio
async def test_ollama_gets_its_reasoning_back_with_the_results():
    def thinks(request):
        return Response([delta(reasoning="Hm"), *strict.reply(request, "", ["a"]).steps])

    with Server(thinks, ok) as server:
        model = OpenAIChat("m", provider="ollama", base_url=server.url)
        await Agent("a", model=model, tools=[LOOK]).run("Go")
    assert server.requests[1].json["messages"][1]["reasoning"] == "Hm"
