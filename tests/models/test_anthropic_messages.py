import json

import attrs
import pytest

from meshflow import Agent, Budget, BudgetExceeded, Message, ModelError, ToolCall, Usage
from meshflow.models import AnthropicMessages, OpenAIChat, OpenAIResponses, ToolSpec
from meshflow.models._anthropic.messages_parser import MessagesParser
from meshflow.models._names import resolve_model
from tests.models import wire
from tests.models.wire import block, body, named, stop
from tests.support.server import HANG, Response, Server, refusal
from tests.support.transports import on_every_transport

pytestmark = on_every_transport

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
        ("compaction", "compaction"),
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


async def requests_of(*responses, agent=None, **settings):
    with Server(*map(Response, responses)) as server:
        model = AnthropicMessages("m", base_url=server.url, **settings)
        result = await (agent or Agent("a")).run("Hi", model=model)
    return server.requests, result


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("settings", "version"),
    [
        ({"temperature": 0}, "2023-06-01"),
        ({"extra_body": {"top_p": 0.5}}, "2023-06-01"),
        ({"extra_body": {"top_k": 5}}, "2023-06-01"),
        ({"temperature": 0, "extra_body": {"temperature": None}}, "2026-10-21"),
        ({"temperature": 0, "headers": {"Anthropic-Version": "mine"}}, "mine"),
    ],
)
async def test_sampling_settings_go_with_the_version_that_takes_them(settings, version):
    [request], _ = await requests_of([HELLO, stop()], **settings)
    assert request.headers["anthropic-version"] == version


def test_caching_marks_the_end_of_the_conversation_and_of_what_an_agent_always_sends():
    mark, hour = {"type": "ephemeral"}, {"type": "ephemeral", "ttl": "1h"}
    rules, task, tools = Message("system", "Rules."), Message("user", "Hi"), [ToolSpec("f", "", {})]
    model = AnthropicMessages("m", cache=True)
    sent = body(model, rules, task, tools=tools)
    assert sent["system"] == [{"type": "text", "text": "Rules.", "cache_control": mark}]
    assert (sent["cache_control"], str(sent).count("cache_control")) == (mark, 2)
    assert body(model, task, tools=tools)["tools"][0]["cache_control"] == mark
    assert "cache_control" not in str(body(AnthropicMessages("m"), rules, task, tools=tools))
    sent = body(AnthropicMessages("m", cache=True, extra_body={"cache_control": hour}), rules, task)
    assert sent["cache_control"] == sent["system"][0]["cache_control"] == hour


SUMMARY = {"type": "compaction", "content": "So far...", "encrypted_content": "E"}


@pytest.mark.parametrize(("text", "after"), [("", []), ("Hi", [{"type": "text", "text": "Hi"}])])
def test_a_compaction_is_not_shown_but_goes_back(text, after):
    compaction = block(0, {"type": "compaction"}, SUMMARY | {"type": "compaction_delta"})
    pieces, reply = parse(compaction, block(1, {"type": "text"}, {"text": text}), stop())
    assert "".join(piece for _, piece in pieces) == text
    opaque = {"anthropic-messages:api.anthropic.com": reply.opaque["here"]}
    history = Message("user", "1"), Message("assistant", text, opaque=opaque), Message("user", "2")
    assert body(AnthropicMessages("m"), *history)["messages"][1]["content"] == [SUMMARY, *after]


@pytest.mark.anyio
async def test_a_call_that_comes_whole_in_the_opening_event_is_run():
    call = CALL | {"input": {"n": 2}, "caller": {"type": "code_execution"}}
    usage = {"input_tokens": 5, "output_tokens": 7}
    message = {"content": [call], "stop_reason": "tool_use", "usage": usage}
    whole = [named("message_start", message=message), named("message_stop")]
    ending = [HELLO, stop(**usage)]
    requests, result = await requests_of(whole, ending, agent=Agent("a", tools=[double]))
    assert (result.messages[2].content, result.usage.output_tokens) == ("4", 14)
    assert requests[1].json["messages"][1]["content"] == [call]


def searching(id, text=""):
    search = {"type": "server_tool_use", "id": id, "input": {}}
    said = block(0, {"type": "text", "text": text})
    return [said, block(1, search), stop("pause_turn", input_tokens=10, output_tokens=1)]


@pytest.mark.anyio
async def test_a_paused_turn_is_resumed_and_becomes_one_reply():
    ending = [HELLO, stop(input_tokens=10, output_tokens=1)]
    requests, result = await requests_of(searching("s1"), searching("s2", "Wait. "), ending)
    assert (result.output, result.finish_reason) == ("Wait. Hello", "stop")
    assert (result.usage.requests, result.usage.tokens, len(result.messages)) == (3, 33, 2)
    _, paused = requests[2].json["messages"]
    assert [each.get("id", each.get("text")) for each in paused["content"]] == [
        "s1",
        "Wait. ",
        "s2",
    ]
    [kept] = result.messages[1].opaque.values()
    assert kept["content"][-2:] == [paused["content"][-1], {"type": "text", "text": "Hello"}]


@pytest.mark.anyio
async def test_a_turn_that_never_stops_pausing_ends_at_the_budget_or_the_limit():
    with Server(Response(searching("s"))) as server:
        agent = Agent("a", model=AnthropicMessages("m", base_url=server.url))
        with pytest.raises(BudgetExceeded):
            await agent.run("Hi", budget=Budget(requests=3))
        assert len(server.requests) == 3
        with pytest.raises(ModelError, match="paused its turn more than 20 times"):
            await agent.run("Hi")
        assert len(server.requests) == 3 + 21


@pytest.mark.anyio
async def test_leaving_a_resumed_turn_keeps_the_text_and_the_usage_of_both_requests():
    with Server(Response(searching("s", "Wait. ")), Response([HELLO, HANG])) as server:
        agent = Agent("a", model=AnthropicMessages("m", base_url=server.url))
        async with agent.stream("Hi") as stream:
            assert [await anext(stream) for _ in range(3)] == ["Wait. ", "Hel", "lo"]
        server.join()
    assert (stream.result.outputs, stream.usage.requests) == ({"a": "Wait. Hello"}, 2)


@pytest.mark.anyio
async def test_thinking_that_was_refused_before_a_pause_stays_out_afterwards():
    thinks = [block(0, {"type": "thinking"}, {"signature": "OLD"}), HELLO, stop()]
    stale = refusal(400, "The block is bound to a different conversation.")
    script = Response(thinks), stale, Response(searching("s")), Response([HELLO, stop()])
    with Server(*script) as server:
        agent, history = Agent("a", model=AnthropicMessages("m", base_url=server.url)), []
        for _ in range(3):
            history += (await agent.run("Hi", history=history)).messages
    assert ["OLD" in str(each.json) for each in server.requests] == [False, True, *[False] * 3]
