"""The calls that a model meant to make, however a server sends them, and no others."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshflow import Agent, Message, ModelError, ToolCall, tool
from meshflow.models import OpenAIChat, Reply
from tests.models import wire
from tests.models.test_openai_chat_parser import call, parse
from tests.models.test_sse import cut
from tests.models.wire import ENDING, MODELS, OPENING, PARSERS, TOKEN, block, item, named, stop
from tests.support.fakes import scripted
from tests.support.grammar import collect
from tests.support.server import DONE, Response, Server, answer, delta

ONE, TWO = {"n": 1}, {"n": 2}


def made(*fragments, index=0):
    """Each fragment is an id, a name and arguments."""
    stream = [call(name, arguments, id=id, index=index) for id, name, arguments in fragments]
    calls = parse(*stream, delta("tool_calls"))[1].tool_calls
    assert len({each.id for each in calls}) == len(calls)
    return [(each.name, each.args) for each in calls]


@pytest.mark.parametrize("index", [0, None])
@pytest.mark.parametrize(
    "fragments",
    [
        [("a", "f", ""), ("b", None, '{"n"'), ("c", None, ":1}")],
        [("a", "f", ""), ("b", "f", '{"n"'), ("c", "f", ":1}"), ("d", "f", "")],
        [("a", "f", "{}"), (None, None, '{"n"'), (None, None, ":1}")],
        [("a", "f", "{}"), ("a", "f", '{"n":1}')],
        [("a", "f", "{}"), ("b", "f", '{"n"'), ("c", "f", ":1}")],
        [(None, "f", "{}"), (None, "f", '{"n":1}')],
        [("a", "f", '{"n":1}'), (None, None, "{}")],
        [("a", "f", '{"n"'), (None, None, ":1}"), (None, None, '{"n": 1}')],
        [("a", "f", '{"n":1}'), ("a", "f", '{"n":1}')],
        [("a", "f", "{"), ("a", "f", '{"n"'), ("a", "f", '{"n":1}')],
    ],
)
def test_one_call_stays_one(fragments, index):
    assert made(*fragments, index=index) == [("f", ONE)]


@pytest.mark.parametrize("index", [0, None])
@pytest.mark.parametrize(
    ("fragments", "expected"),
    [
        ([("a", "f", '{"n":1}'), ("a", "f", '{"n":2}')], [("f", ONE), ("f", TWO)]),
        ([("a", "f", '{"n":1}'), ("a", "g", '{"n":1}')], [("f", ONE), ("g", ONE)]),
        ([("a", "f", '{"n":1}\n{"n":2}')], [("f", ONE), ("f", TWO)]),
        ([("a", "f", '{"n":1}'), ("b", "f", '{"n":1}')], [("f", ONE), ("f", ONE)]),
        ([("a", "f", ""), ("b", "f", '{"n":1}')], [("f", {}), ("f", ONE)]),
        ([(None, "f", "{}")] * 2, [("f", {}), ("f", {})]),
        ([("a", "f", ""), ("b", "f", "")], [("f", {}), ("f", {})]),
        ([(None, "f", '{"n":1}')] * 2, [("f", ONE), ("f", ONE)]),
    ],
)
def test_two_calls_stay_two(fragments, expected, index):
    assert made(*fragments, index=index) == expected


@pytest.mark.parametrize(
    ("fragments", "expected"),
    [(["{}", '{"n":1}'], [ONE]), (['{"n":1}'] * 2, [ONE]), (['{"n":1}', '{"n":2}'], [ONE, TWO])],
)
def test_gateways_to_the_other_protocols_garble_arguments_alike(fragments, expected):
    deltas = ({"partial_json": each} for each in fragments)
    streams = {
        "messages": block(0, {"type": "tool_use", "id": "a", "name": "f"}, *deltas),
        "responses": item(
            type="function_call", call_id="a", name="f", arguments="".join(fragments)
        ),
    }
    for protocol, stream in streams.items():
        _, reply = wire.parse(PARSERS[protocol]("here"), stream, ENDING[protocol])
        assert [each.args for each in reply.tool_calls] == expected


def test_an_index_that_counts_fragments_does_not_split_a_call():
    stream = call("f", '{"n"', id="a", index=0), call(None, ":1}", index=1)
    assert [each.args for each in parse(*stream)[1].tool_calls] == [ONE]


@pytest.mark.parametrize("text", ['{}{"n":', '{"n":1}{"n"', '{"n":1}]'])
def test_arguments_that_are_partly_broken_are_not_trimmed_until_they_fit(text):
    assert parse(call("f", text, id="a"))[1].tool_calls == (ToolCall("f", text, id="a"),)


@pytest.mark.parametrize("copies", [1, 2])
def test_arguments_near_the_limit_of_recursion_still_make_a_call(copies):
    for depth in range(800, 1000):
        text = '{"n":' * depth + "1" + "}" * depth
        [made] = parse(call("f", text * copies, id="a"))[1].tool_calls
        assert made.arguments in (text, text * copies)


def test_calls_within_calls_count_towards_the_limit():
    arguments = "".join(json.dumps({"n": n}) for n in range(600))
    with pytest.raises(ModelError, match="1,000 tool calls"):
        parse(call("f", arguments, id="a"), call("f", arguments, id="b"))


AWKWARD_TEXT = st.text('{}"\\ a')
ARGUMENTS = st.fixed_dictionaries({"a": AWKWARD_TEXT | st.dictionaries(AWKWARD_TEXT, st.just({}))})


@given(st.lists(st.tuples(ARGUMENTS, st.lists(st.integers(0))), min_size=1, max_size=3))
def test_calls_with_a_new_id_and_the_name_in_every_fragment_end_where_their_arguments_do(calls):
    parts = [part for value, points in calls for part in cut(json.dumps(value), points) if part]
    fragments = [(str(n), "f", part) for n, part in enumerate(parts)]
    assert made(*fragments) == [("f", value) for value, _ in calls]


def cut_call(protocol, reason):
    """A reply whose call has valid arguments, although the model had more to write."""
    if protocol == "chat":
        return [call("wipe", "", id="a"), delta(reason), DONE]
    if protocol == "messages":
        return [block(0, {"type": "tool_use", "id": "a", "name": "wipe"}), stop(reason)]
    ending = named("response.incomplete", response={"incomplete_details": {"reason": reason}})
    return [item(type="function_call", call_id="a", name="wipe", arguments=""), ending]


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("protocol", "reason", "why"),
    [
        ("chat", "length", "token limit"),
        ("chat", "MAX_TOKENS", "token limit"),
        ("chat", "content_filter", "filtered"),
        ("chat", "content_filter: RECITATION", "filtered"),
        ("chat", "insufficient_system_resource", "cut short"),
        ("chat", "guardrail_intervened", "filtered"),
        ("chat", "function_call_filter: MALFORMED_FUNCTION_CALL", "cut short"),
        ("messages", "max_tokens", "token limit"),
        ("messages", "refusal", "refused"),
        ("responses", "max_output_tokens", "token limit"),
        ("responses", "reasoning_deadline_exceeded", "cut short"),
    ],
)
async def test_a_call_of_a_reply_that_was_cut_is_not_run_and_the_model_is_told(
    protocol, reason, why
):
    ran = []
    wipe = tool(lambda path="/": ran.append(path), name="wipe")
    then = Response([OPENING[protocol], TOKEN[protocol]("Sorry."), ENDING[protocol]])
    with Server(Response(cut_call(protocol, reason)), then) as server:
        agent = Agent("a", model=MODELS[protocol]("m", base_url=server.url), tools=[wipe])
        [result] = [c for c in await collect(agent.stream_chunks("Hi")) if c.kind == "tool_result"]
    assert (ran, result.metadata["failed"]) == ([], True)
    assert why in result.content and result.content in str(server.requests[1].json)


@pytest.mark.parametrize("reason", ["STOP", "tool_use", "eos", "function_call", "end_turn"])
def test_a_servers_own_word_for_a_normal_ending_does_not_stop_its_calls(reason):
    assert parse(call("f", id="a"), delta(reason))[1].finish_reason in ("tool_calls", reason)


def test_a_later_event_does_not_make_a_cut_reply_whole():
    assert (
        parse(call("f", id="a"), delta("length"), delta("tool_calls"))[1].finish_reason == "length"
    )


@pytest.mark.parametrize(("status", "reason"), [("incomplete",) * 2, ("completed", "tool_calls")])
def test_a_completed_response_is_judged_by_its_items_and_not_by_hidden_reasoning(status, reason):
    usage = {"input_tokens": 10, "output_tokens": 20, "total_tokens": 330}
    stream = item(type="function_call", call_id="a", name="f", status=status)
    stream += named("response.completed", response={"usage": usage})
    assert wire.parse(PARSERS["responses"]("here", 100), stream)[1].finish_reason == reason


@pytest.mark.parametrize("details", [{"text": "Hm"}, "Hm", [None]])
def test_reasoning_details_of_an_unknown_shape_are_passed_over(details):
    assert parse(delta(content="Hi", reasoning_details=details))[0] == [("text", "Hi")]


@pytest.mark.anyio
async def test_nobody_is_asked_to_approve_a_call_that_was_cut():
    cut_off = Reply(tool_calls=[ToolCall("pay")], finish_reason="length")
    agent = scripted("a", cut_off, "ok", tools=[tool(lambda: 1, name="pay", needs_approval=True)])
    assert (await agent.run("Hi")).messages[2].failed


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("ending", "reason"),
    [(delta("length"), "length"), (delta("SAFETY"), "content_filter"), (delta("eos"), "eos")],
)
async def test_a_result_says_that_its_reply_was_cut_or_filtered(ending, reason):
    with Server(Response([TOKEN["chat"]("Half"), ending, DONE])) as server:
        result = await Agent("a", model=OpenAIChat("m", base_url=server.url)).run("Hi")
    assert (result.output, result.finish_reason) == ("Half", reason)


def thought(text, **fields):
    return {"type": "reasoning.text", "text": text, "index": 0, "format": "f", **fields}


SEALED = [{"type": "reasoning.encrypted", "data": data, "index": 0} for data in "XY"]


@pytest.mark.anyio
@pytest.mark.parametrize(
    "thinking",
    [
        [delta(reasoning=text, reasoning_details=[thought(text)]) for text in ("H", "m")],
        [delta(reasoning_details=[thought(text)]) for text in ("H", "m")],
        [delta(reasoning="H"), delta(reasoning="m"), delta(reasoning_details=[thought("Hm")])],
    ],
    ids=["twice", "alone", "afterwards"],
)
async def test_reasoning_details_are_shown_once_and_go_back_merged(thinking):
    signed = delta(reasoning_details=[thought(None, signature="S"), *SEALED])
    asks = Response([*thinking, signed, call("f", "{}", id="a"), DONE])
    with Server(asks, answer("ok")) as server:
        model = OpenAIChat("m", base_url=server.url)
        stream = Agent("a", model=model, tools=[tool(lambda: 1, name="f")]).stream_chunks("Hi")
        assert [c.content async for c in stream if c.kind == "reasoning"] == ["H", "m"]
        stored = json.loads(json.dumps([each.to_dict() for each in stream.result.messages]))
        await Agent("a", model=model).run("More", history=map(Message.from_dict, stored))
    for request in server.requests[1:]:
        sent = request.json["messages"][1]["reasoning_details"]
        assert sent == [thought("Hm", signature="S"), *SEALED]


@pytest.mark.parametrize(
    ("details", "limit"),
    [([thought("x" * 2**22)], "8,388,608 characters"), (SEALED * 12_000, "200,000 JSON values")],
    ids=["text", "blocks"],
)
def test_reasoning_details_that_are_not_shown_have_limits_too(details, limit):
    with pytest.raises(ModelError, match=limit):
        parse(delta(reasoning="Hm"), delta(reasoning_details=details) * 3)


def test_reasoning_details_of_another_index_or_after_a_signature_stay_apart():
    details = [thought("a", signature="S"), thought("b"), thought("c", index=1)]
    _, reply = parse(*(delta(reasoning_details=[each]) for each in details), delta("stop"))
    assert reply.opaque == {"here": {"reasoning_details": details}}
