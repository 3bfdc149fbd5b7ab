import json

import attrs
import pytest

from meshflow import Agent, Message, ModelError, ToolCall, Usage
from meshflow.models import OpenAIChat, OpenAIResponses
from meshflow.models._openai.responses_parser import ResponsesParser
from tests.models import wire
from tests.models.wire import body, item, named
from tests.support.server import Response, Server
from tests.support.transports import on_every_transport

pytestmark = on_every_transport

token = wire.TOKEN["responses"]
COMPLETED = wire.ENDING["responses"]
REASONING = {"type": "reasoning", "id": "rs", "summary": [], "encrypted_content": "WHOLE"}
SAID = {
    "type": "message",
    "id": "msg",
    "role": "assistant",
    "phase": "commentary",
    "content": [{"type": "output_text", "text": "Wait."}],
}
CALL = {"type": "function_call", "id": "fc", "call_id": "a", "name": "double"}
CALLED = CALL | {"arguments": '{"n":2}'}
THOUGHTFUL = b"".join(
    [
        named("response.output_item.added", item=REASONING | {"encrypted_content": "WH"}),
        named("response.reasoning_summary_text.delta", delta="Hm"),
        named("response.reasoning_summary_part.added", summary_index=1),
        named("response.reasoning_text.delta", delta="so"),
        item(**REASONING),
        token("Wait."),
        item(**SAID),
        named("response.output_item.added", item=CALL),
        named("response.function_call_arguments.delta", delta='{"n":2}'),
        item(**CALLED),
        COMPLETED,
    ]
)


def parse(*chunks, cap=None):
    return wire.parse(ResponsesParser("here", cap), *chunks)


def double(n: int) -> int:
    return 2 * n


@pytest.mark.anyio
async def test_a_request_holds_only_what_was_set_and_is_not_stored(monkeypatch):
    usage = {"input_tokens": 9, "output_tokens": 2, "input_tokens_details": {"cached_tokens": 4}}
    ending = named("response.completed", response={"usage": usage})
    with Server(Response([token("Hi"), ending])) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "key")
        result = await Agent("a", model="openai-responses:m").run("Hello")
    [request] = server.requests
    assert result.usage == Usage(input_tokens=9, output_tokens=2, cached_tokens=4, requests=1)
    assert (request.path, request.headers["authorization"]) == ("/v1/responses", "Bearer key")
    assert request.json == {
        "model": "m",
        "input": [{"type": "message", "role": "user", "content": "Hello"}],
        "stream": True,
        "store": False,
    }


@pytest.mark.anyio
async def test_finished_items_go_back_unchanged_in_order_and_only_to_their_maker():
    with Server(Response([THOUGHTFUL]), Response([token("4"), COMPLETED])) as server:
        model = OpenAIResponses("m", base_url=server.url)
        stream = Agent("a", model=model, tools=[double]).stream_chunks("Hi")
        assert "".join([c.content async for c in stream if c.kind == "reasoning"]) == "Hm\n\nso"
    sent = [
        REASONING,
        SAID,
        CALLED,
        {"type": "function_call_output", "call_id": "a", "output": "4"},
    ]
    assert server.requests[1].json["input"][1:] == sent
    assert server.requests[1].json["tools"][0]["strict"] is False
    stored = json.dumps([message.to_dict() for message in stream.result.messages])
    history = [Message.from_dict(message) for message in json.loads(stored)]
    assert body(model, *history)["input"][1:5] == sent
    for other in OpenAIChat("m", base_url=server.url), OpenAIResponses("m"):
        assert "WHOLE" not in str(body(other, *history))
    assert body(model, attrs.evolve(history[1], content="New."))["input"][1]["content"] == "New."


def test_the_stored_form_of_items_is_read():
    opaque = {"openai-responses:api.openai.com": {"output": [REASONING, SAID, CALL]}}
    call = ToolCall("double", '{"n":2}', id="a")
    message = Message("assistant", "Wait.", tool_calls=[call], opaque=opaque)
    assert body(OpenAIResponses("m"), message)["input"][:-1] == [REASONING, SAID, CALLED]


def test_reasoning_that_would_be_refused_is_not_kept():
    only_an_id = item(type="reasoning", id="rs", summary=[])
    reply = parse(only_an_id, token("Wait."), item(**SAID), item(**REASONING), COMPLETED)[1]
    assert reply.opaque == {"here": {"output": [SAID]}}


def test_output_that_comes_only_with_the_ending_is_not_lost():
    output = [SAID, CALL | {"arguments": {"n": 2}}]
    pieces, reply = parse(named("response.completed", response={"output": output}))
    assert pieces == [("text", "Wait.")]
    assert reply.tool_calls == (ToolCall("double", '{"n": 2}', id="a"),)


@pytest.mark.parametrize(
    ("sent", "reason"),
    [("max_output_tokens", "length"), ("content_filter", "content_filter"), (None, "incomplete")],
)
def test_an_incomplete_reply_says_why_and_unknown_events_are_skipped(sent, reason):
    ending = named("response.incomplete", response={"incomplete_details": {"reason": sent}})
    pieces, reply = parse(named("response.novel.delta", delta={"x": 1}), token("Hi"), ending)
    assert (pieces, reply.finish_reason) == ([("text", "Hi")], reason)


@pytest.mark.parametrize(("cap", "reason"), [(6, "length"), (7, "stop"), (None, "stop")])
def test_a_completed_reply_that_used_up_its_cap_was_cut_short(cap, reason):
    ending = named("response.completed", response={"usage": {"output_tokens": 6}})
    assert parse(ending, cap=cap)[1].finish_reason == reason


def test_a_refusal_is_shown_but_is_no_ordinary_stop():
    pieces, reply = parse(named("response.refusal.delta", delta="No."), COMPLETED)
    assert (pieces, reply.finish_reason) == ([("text", "No.")], "content_filter")


@pytest.mark.parametrize(
    ("stream", "cause", "retryable"),
    [
        (b'data: {"type":"error","code":"rate_limit_exceeded","message":"Slow"}\n\n', "Slow", True),
        (named("error", code="invalid_prompt", message="Bad"), "Bad", False),
        (named("response.failed", response={"error": {"code": "server_error"}}), "server_", True),
        (named("response.failed"), "no reason", False),
        (b'data: {"error": {"code": 400, "message": "Oops"}}\n\n', "Oops", False),
        (named("response.output_item.added", item=CALL) + COMPLETED, "never finished", True),
        (token(1), "malformed", False),
        (item(**CALLED) * 1001, "1,000 tool calls", False),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_bad_stream_is_a_classed_error(stream, cause, retryable):
    with pytest.raises(ModelError, match=cause) as caught:
        parse(stream)
    assert caught.value.retryable is retryable
