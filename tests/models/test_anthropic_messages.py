import json

import attrs
import pytest

from meshflow import Agent, Message, ModelError, ToolCall, Usage
from meshflow.models import AnthropicMessages, OpenAIChat, OpenAIResponses
from meshflow.models._anthropic.messages_parser import MessagesParser
from meshflow.models._names import resolve_model
from tests.models import wire
from tests.models.wire import block, body, named, stop
from tests.support.server import Response, Server

HELLO = block(0, {"type": "text", "text": "Hel"}, {"text": "lo"})
CALL = {"type": "tool_use", "id": "a", "name": "double"}
THOUGHTFUL = b"".join(
    [
        block(0, {"type": "thinking", "thinking": ""}, {"signature": "old"}, {"signature": "S1"}),
        block(1, {"type": "redacted_thinking", "data": "R"}),
        block(2, {"type": "text", "text": ""}, {"text": "Wait."}, {"citation": {"url": "u"}}),
        block(3, {"type": "server_tool_use", "id": "s", "input": {}}, {"partial_json": '{"q":1}'}),
        block(4, {"type": "thinking"}, {"thinking": "H"}, {"thinking": "m"}, {"signature": "S2"}),
        block(5, CALL | {"input": {}}, {"partial_json": '{"n"'}, {"partial_json": ":2}"}),
        stop("tool_use"),
    ]
)
BLOCKS = [
    {"type": "thinking", "thinking": "", "signature": "S1"},
    {"type": "redacted_thinking", "data": "R"},
    {"type": "text", "text": "Wait.", "citations": [{"url": "u"}]},
    {"type": "server_tool_use", "id": "s", "input": {"q": 1}},
    {"type": "thinking", "thinking": "Hm", "signature": "S2"},
    CALL | {"input": {"n": 2}},
]


def parse(*chunks):
    return wire.parse(MessagesParser("here"), *chunks)


def double(n: int) -> int:
    return 2 * n


@pytest.mark.anyio
@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/messages/"])
async def test_a_string_finds_the_server_and_the_key_and_sends_only_what_is_set(
    monkeypatch, suffix
):
    with Server(Response([HELLO, stop()])) as server:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url.removesuffix("/v1") + suffix)
        monkeypatch.setenv("ANTHROPIC_API_KEY", "key")
        monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "token")
        result = await Agent("a", model="Anthropic:m", instructions="Be brief.").run("Hi")
    [request] = server.requests
    assert (result.output, request.path) == ("Hello", "/v1/messages")
    assert request.headers["authorization"] == "Bearer key"
    assert request.headers["anthropic-version"] == "2026-10-21"
    assert request.json == {
        "model": "m",
        "system": "Be brief.",
        "messages": [{"role": "user", "content": "Hi"}],
        "stream": True,
        "max_tokens": 8192,
    }


def test_the_token_stands_in_for_a_key_but_openais_key_does_not(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "other")
    assert "authorization" not in resolve_model("anthropic:m")._headers
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "token")
    assert resolve_model("anthropic:m")._headers["authorization"] == "Bearer token"


@pytest.mark.anyio
async def test_anthropic_itself_is_not_contacted_without_a_key(monkeypatch):
    monkeypatch.setattr(AnthropicMessages, "_outgoing", None)
    with pytest.raises(ModelError, match="set ANTHROPIC_API_KEY"):
        await Agent("a", model="anthropic:m").run("Hi")


@pytest.mark.anyio
async def test_signed_blocks_go_back_unchanged_in_order_and_only_to_their_maker():
    with Server(Response([THOUGHTFUL]), Response([HELLO, stop()])) as server:
        model = AnthropicMessages("m", base_url=server.url)
        stream = Agent("a", model=model, tools=[double]).stream_chunks("Hi")
        assert [c.content async for c in stream if c.kind == "reasoning"] == ["H", "m"]
    assert server.requests[1].json["messages"][1:] == [
        {"role": "assistant", "content": BLOCKS},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "4"}]},
    ]
    stored = json.dumps([message.to_dict() for message in stream.result.messages])
    history = [Message.from_dict(message) for message in json.loads(stored)]
    assert body(model, *history)["messages"][1]["content"] == BLOCKS
    for other in OpenAIChat, OpenAIResponses:
        assert "S1" not in str(body(other("m", base_url=server.url), *history))
    assert "S1" not in str(body(AnthropicMessages("m"), *history))

    edited = attrs.evolve(history[1], content="New.")
    assert body(model, history[0], edited)["messages"][1]["content"] == [
        *(BLOCKS[n] for n in (0, 1, 4)),
        {"type": "text", "text": "New."},
        BLOCKS[5],
    ]


def test_the_stored_form_of_blocks_is_read():
    opaque = {"anthropic-messages:api.anthropic.com": {"content": [*BLOCKS[:3], CALL]}}
    call = ToolCall("double", {"n": 2}, id="a")
    message = Message("assistant", "Wait.", tool_calls=[call], opaque=opaque)
    sent = body(AnthropicMessages("m"), message)["messages"][1]
    assert sent["content"] == [*BLOCKS[:3], BLOCKS[5]]


def test_thinking_that_was_cut_off_is_not_kept():
    pieces, reply = parse(block(0, {"type": "thinking"}, {"thinking": "Hm"}), stop("max_tokens"))
    assert (pieces, reply.opaque) == ([("reasoning", "Hm")], {})


@pytest.mark.parametrize(
    ("start", "sent", "kept"),
    [({}, "", "{}"), ({"input": {"n": 1}}, "", '{"n": 1}'), ({"input": {}}, '{"n":', '{"n":')],
)
def test_arguments_come_from_the_deltas_or_else_the_start(start, sent, kept):
    reply = parse(block(0, CALL | start, {"partial_json": sent}), stop())[1]
    assert reply.tool_calls == (ToolCall("double", kept, id="a"),)
    assert reply.finish_reason == "tool_calls"


def test_usage_is_overwritten_and_includes_the_cache():
    counts = {"cache_read_input_tokens": 100, "cache_creation_input_tokens": 20}
    start = named(
        "message_start", message={"usage": counts | {"input_tokens": 3, "output_tokens": 1}}
    )
    end = stop(input_tokens=5, cache_read_input_tokens=None, output_tokens=9)
    assert parse(start, end)[1].usage == Usage(
        input_tokens=125, output_tokens=9, cached_tokens=100, cache_write_tokens=20
    )
    assert parse(start, HELLO, stop())[1].usage is None


@pytest.mark.parametrize(
    ("sent", "reason"),
    [
        ("end_turn", "stop"),
        ("stop_sequence", "stop"),
        ("max_tokens", "length"),
        ("model_context_window_exceeded", "length"),
        ("refusal", "content_filter"),
        ("pause_turn", "pause_turn"),
    ],
)
def test_each_ending_has_its_reason_and_unknown_events_are_skipped(sent, reason):
    pieces, reply = parse(named("ping"), b"event: novel\ndata: ?\n\n", HELLO, stop(sent))
    assert (pieces, reply.finish_reason) == ([("text", "Hel"), ("text", "lo")], reason)


@pytest.mark.parametrize(
    ("stream", "cause", "retryable"),
    [
        (named("error", error={"type": "overloaded_error", "message": "Busy"}), "Busy", True),
        (named("error", error={"type": "billing_error", "message": "Pay"}), "Pay", False),
        (b"event: error\ndata: not JSON\n\n", "not JSON", False),
        (b'data: {"error": {"code": 500, "message": "Oops"}}\n\n', "Oops", True),
        (block(0, CALL) + stop("schema_enforcement_failed"), "schema", True),
        (wire.TOKEN["messages"]("Hi"), "before the start", False),
        (block(0, {"type": "tool_use"}), "without a name", False),
        (block(0, CALL) * 1001, "1,000 tool calls", False),
        (block(0, {"type": "x", "data": json.loads("[" * 70 + "]" * 70)}), "too deeply", False),
        (block(0, {"type": "x", "data": [0] * 200_000}), "200,000 JSON values", False),
        (block(0, {"type": "x", "data": "x" * 2**22}) * 2, "8,388,608 characters", False),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_bad_stream_is_a_classed_error(stream, cause, retryable):
    with pytest.raises(ModelError, match=cause) as caught:
        parse(stream)
    assert caught.value.retryable is retryable
