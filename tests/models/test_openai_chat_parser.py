import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshflow import Message, ModelError, ToolCall, Usage
from meshflow.models._openai.chat_parser import ChatParser
from tests.models import wire
from tests.models.test_sse import cut
from tests.support.server import DONE, delta, event, token, usage


def parse(*chunks):
    return wire.parse(ChatParser("here"), *chunks)


def call(name=None, arguments=None, **fields):
    return delta(tool_calls=[{**fields, "function": {"name": name, "arguments": arguments}}])


def calls(*chunks):
    return [(c.id, c.name, c.arguments) for c in parse(*chunks)[1].tool_calls]


def test_frames_without_choices_or_deltas_change_nothing():
    pieces, reply = parse(
        event({"id": "", "model": "", "choices": []}),
        delta(role="assistant", content=None, tool_calls=None),
        token("Hi"),
        delta("length"),
        event({"choices": [{"index": 0, "finish_reason": None}], "obfuscation": "x"}),
        event({"choices": [{"index": 1, "delta": {"content": "other"}}], "error": None}),
    )
    assert (pieces, reply.finish_reason, reply.usage) == ([("text", "Hi")], "length", None)


def test_interleaved_calls_are_joined_by_index():
    assert calls(
        call("f", "", id="a", index=0),
        call("g", '{"m"', id="b", index=1),
        call("", '{"n":1}', index=0),
        call("g", ":2}", index=1),
    ) == [("a", "f", '{"n":1}'), ("b", "g", '{"m":2}')]


def test_pieces_without_an_index_follow_their_id_or_the_latest_call():
    stream = call("f", id="a"), call("g", id="b"), call(None, "{ }"), call(None, "{}", id="a")
    assert calls(*stream) == [("a", "f", "{}"), ("b", "g", "{ }")]
    assert parse(*stream, delta("stop"))[1].finish_reason == "tool_calls"


def test_a_new_id_starts_a_new_call_at_the_same_index():
    assert calls(
        call("f", "{}", id="a", index=0), call("f", "{", id="b", index=0), call("", "}", index=0)
    ) == [("a", "f", "{}"), ("b", "f", "{}")]


@pytest.mark.parametrize(
    "fields", [({}, {}), ({"index": 0},) * 2, ({"index": 0, "id": "x"}, {"index": 1, "id": "x"})]
)
def test_calls_whose_ids_are_missing_or_repeated_get_their_own(fields):
    one, two = calls(call("f", '{"n":1}', **fields[0]), call("f", '{"n":2}', **fields[1]))
    assert (one[2], two[2]) == ('{"n":1}', '{"n":2}')
    assert len({"", one[0], two[0]}) == 3


@pytest.mark.parametrize(("sent", "kept"), [({"n": 1}, '{"n": 1}'), ("", "{}"), ('{"n":', '{"n":')])
def test_arguments_are_kept_as_text(sent, kept):
    _, reply = parse(call("f", sent, id="a"), delta("length"))
    assert (reply.tool_calls, reply.finish_reason) == ((ToolCall("f", kept, id="a"),), "length")


@pytest.mark.parametrize(
    "names", [["reasoning"], ["reasoning_content"], ["reasoning", "reasoning_content"]]
)
def test_reasoning_is_read_once_under_either_name(names):
    pieces, reply = parse(delta(content="Yes", **dict.fromkeys(names, "Hm")))
    assert (pieces, reply.opaque) == ([("reasoning", "Hm"), ("text", "Yes")], {})


def test_content_in_typed_parts_is_routed_by_type():
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]}
    parts = [thinking, {"type": "reference", "reference_ids": [1]}, {"type": "text", "text": "Yes"}]
    assert parse(token(parts))[0] == [("reasoning", "Hm"), ("text", "Yes")]


def test_a_refusal_is_shown_but_is_no_ordinary_stop():
    pieces, reply = parse(delta(refusal="No."), delta("stop"))
    assert (pieces, reply.finish_reason) == ([("text", "No.")], "content_filter")


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        (["a\ud83d", "\ude00b"], ["a", "😀b"]),
        (["\ud83d", "b"], ["\ufffdb"]),
        (["\ude00a", "\ud83d"], ["\ufffda", "\ufffd"]),
    ],
    ids=["pair", "orphan", "ends"],
)
def test_halves_of_a_surrogate_pair_are_joined_or_replaced(tokens, expected):
    assert parse(*map(token, tokens))[0] == [("text", text) for text in expected]


def test_a_surrogate_pair_is_joined_within_arguments():
    assert calls(call("f", '"\ud83d', id="a"), call(None, '\ude00"')) == [("a", "f", '"😀"')]


def test_bytes_that_are_not_utf8_are_replaced():
    assert parse(token("a?").replace(b"?", b"\xff"))[0] == [("text", "a\ufffd")]


def test_running_totals_replace_each_other_field_by_field():
    details = {"completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": 4}}
    _, reply = parse(usage(10, 1), usage(10, 2), event({"choices": [{"usage": details}]}))
    assert reply.usage == Usage(input_tokens=10, output_tokens=3, cached_tokens=4)


@pytest.mark.parametrize("counts", [(0, 0), (10, None), (-1, 2), ("10", 2), (10**400, 2)], ids=repr)
def test_usage_that_makes_no_sense_is_unknown(counts):
    assert parse(usage(*counts))[1].usage is None


@pytest.mark.parametrize(
    "alone", [call(extra_content={"sign": "s"}), delta(extra_content={"sign": "s"})]
)
def test_opaque_data_stays_with_its_call_through_storage(alone):
    _, reply = parse(delta(reasoning_content="Hm"), call("f", id="a"), alone)
    message = Message("assistant", tool_calls=reply.tool_calls, opaque=reply.opaque)
    stored = Message.from_dict(json.loads(json.dumps(message.to_dict())))
    assert stored.opaque == {"here": {"reasoning_content": "Hm"}}
    assert stored.tool_calls[0].opaque == {"here": {"extra_content": {"sign": "s"}}}


@pytest.mark.parametrize(
    ("stream", "cause", "status", "retryable"),
    [
        (event({"error": {"code": 400}, "choices": []}), "400", 400, False),
        (event({"error": {"code": "503", "message": "later"}}), "later", 503, True),
        (event({"error": "out of memory"}), "out of memory", None, False),
        (event({"choices": [{"error": {"type": "server_error"}}]}), "server_error", None, True),
        (b"event: error\ndata: Overloaded\n\n", "Overloaded", None, True),
        (delta("error"), "no reason", None, False),
        (b"data: {oops\n\n", "malformed.*oops", None, False),
        (token(7), "malformed.*content", None, False),
        (b'data: {"usage":' + b"[" * 10**5 + b"\n\n", "malformed", None, False),
        (delta(extra_content={"a": json.loads("[" * 99 + "]" * 99)}), "nested", None, False),
        (call(None, "{}"), "without a name", None, False),
        (b"".join(call("f", id=str(n)) for n in range(1001)), "1,000 tool calls", None, False),
        (call("f", "x" * 2**20, id="a") * 4, "4,194,304 characters", None, False),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_event_is_a_classed_error(stream, cause, status, retryable):
    with pytest.raises(ModelError, match=cause) as caught:
        parse(stream)
    assert (caught.value.status_code, caught.value.retryable) == (status, retryable)


@given(st.lists(st.text(min_size=1)), st.sampled_from([b"\n", b"\r\n"]), st.lists(st.integers(0)))
def test_a_reply_is_the_same_wherever_its_bytes_are_cut(texts, newline, points):
    frames = [{"choices": [{"delta": {"content": text}}]} for text in texts]
    stream = b"".join(f"data: {json.dumps(f, ensure_ascii=False)}\n\n".encode() for f in frames)
    stream += call("f", '{"n"', id="a") + b":\n\n" + call(None, ":1}") + usage(3, 4) + DONE
    pieces, reply = parse(*cut(stream.replace(b"\n", newline), points))
    assert pieces == [("text", text) for text in texts]
    assert reply.tool_calls == (ToolCall("f", '{"n":1}', id="a"),)
    assert reply.usage == Usage(input_tokens=3, output_tokens=4)


JUNK = st.sampled_from(
    [None, 0, -1, 1.5, float("nan"), "", "x", "\ud83d", [], [0], {}, {"\ude00": 1}]
)
WORDS = st.sampled_from(["", "a", "b", "{", "}", "\ud83d", "\ude00", None])


def objects(**fields):
    return st.fixed_dictionaries({}, optional=fields)


CALLS = objects(
    index=st.integers(0, 2),
    id=WORDS,
    function=objects(name=WORDS, arguments=WORDS | JUNK),
    extra_content=objects(sign=JUNK),
)
DELTAS = objects(
    content=WORDS | st.lists(objects(type=st.sampled_from(["text", "thinking"]), text=WORDS)),
    reasoning=JUNK,
    reasoning_content=WORDS,
    tool_calls=st.lists(CALLS, max_size=3),
)
CHOICES = objects(delta=DELTAS, finish_reason=WORDS, usage=objects(prompt_tokens=JUNK) | JUNK)
EVENTS = st.lists(CHOICES, max_size=2).map(lambda choices: event({"choices": choices}))
BROKEN = objects(choices=JUNK, usage=JUNK, error=objects(code=JUNK, message=JUNK) | JUNK).map(event)


@settings(max_examples=300)
@given(st.lists(EVENTS, max_size=5), BROKEN | st.binary().map(b"data: %b\n\n".__mod__) | EVENTS)
def test_any_events_give_an_error_or_a_reply_that_can_be_stored(events, last):
    try:
        pieces, reply = parse(*events, last)
    except ModelError:
        return
    message = Message("assistant", tool_calls=reply.tool_calls, opaque=reply.opaque)
    everything = [pieces, reply.finish_reason, message.to_dict()]
    assert json.dumps(everything, ensure_ascii=False, allow_nan=False).encode()
    assert all(text for _, text in pieces)
