import random
import re

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshflow import Agent, MeshflowError, ModelError, ToolCall, tool
from meshflow.middleware import Redact
from meshflow.models import Fallback
from tests.support.fakes import scripted
from tests.support.grammar import collect
from tests.support.guards import Pieces, Thought, said

pytestmark = pytest.mark.anyio

CARD = Redact(r"\d{4}-\d{4}", longest=9)

# Each with the most characters that one of its matches can need.
PATTERNS = {
    r"ab": 2,
    r"a{1,4}": 4,
    r"a{0,2}": 2,
    r"a{0,2}?": 2,
    r"a|aab|ab": 3,
    r"aab|a": 3,
    r"\bab?\b": 2,
    r"\B": 1,
    r"(?<=ab)a": 3,
    r"(?<!b)a(?!ab)": 4,
    r"a(?=.{2}b)": 4,
    r"^a": 1,
    r"(?m)^a|b$": 1,
    r"b$": 1,
    r"a\Z": 1,
    r"(?s)a.{0,3}b": 5,
    r"(.)\1": 2,
    r"|a": 1,
}


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
@settings(max_examples=400)
@given(
    pattern=st.sampled_from(list(PATTERNS)),
    replacement=st.sampled_from(["", "ab", r"<\g<0>>", lambda match: match[0].upper()]),
    pieces=st.lists(st.text("aab \n", max_size=4), max_size=20),
    kind=st.sampled_from(["token", "reasoning"]),
)
def test_it_equals_re_sub_however_the_text_is_split(backend, pattern, replacement, pieces, kind):
    model = Pieces(*map(Thought if kind == "reasoning" else str, pieces))
    redact = Redact(pattern, replacement, longest=PATTERNS[pattern])
    stream = Agent("a", model=model, middleware=[redact]).stream_chunks("go")
    whole = "".join(pieces)
    expected = whole and re.sub(pattern, replacement, whole)
    assert said(anyio.run(collect, stream, backend=backend), kind) == expected


async def test_the_reader_is_only_a_match_behind_and_still_holds_the_model_up():
    model, chunks = Pieces(*"x" * 5000), []
    agent = Agent("a", model=model, middleware=[CARD])
    async with agent.stream("go", buffer_size=5, on_chunk=chunks.append):
        await anyio.wait_all_tasks_blocked()
        assert model.sent < 20 and model.sent - len(said(chunks)) == 10


async def test_a_match_that_outgrows_longest_is_still_replaced_whole():
    agent = Agent("a", model=Pieces("key ", *"7" * 50, "."))
    result = await agent.run("go", middleware=[Redact(r"\d+", longest=5)])
    assert result.output == "key [redacted]."


@pytest.mark.parametrize("kind", [str, Thought])
async def test_a_match_that_slips_past_a_small_longest_is_an_error(kind):
    agent = Agent("a", model=Pieces(*map(kind, "It is 1234-5678.")))
    with pytest.raises(MeshflowError, match="more than longest=4"):
        await agent.run("go", middleware=[Redact(r"\d{4}-\d{4}", longest=4)])


@pytest.mark.parametrize("pattern", PATTERNS)
async def test_a_long_reply_raises_no_false_alarm(pattern):
    pieces = random.Random(0).choices(["a", "ab", "b\n", " ", "aab aab aab " * 9], k=600)
    agent = Agent("a", model=Pieces(*pieces))
    result = await agent.run("go", middleware=[Redact(pattern, "-", longest=PATTERNS[pattern])])
    assert result.output == re.sub(pattern, "-", "".join(pieces)) and agent.model.sent > 3 * 4096


async def test_a_match_without_end_fails_rather_than_be_held_or_shown():
    model = Pieces(*["7" * 100] * 1000)
    stream = Agent("a", model=model, middleware=[Redact(r"\d+")]).stream_chunks("go")
    assert said(await collect(stream)) == "" and model.sent < 5000
    assert isinstance(stream.result.error, MeshflowError) and "longest" in str(stream.result.error)


@pytest.mark.parametrize("end", [ModelError("cut"), anyio.sleep_forever])
async def test_half_a_match_is_not_shown_when_the_reply_breaks_off(end):
    model = Pieces("Your card is ", "1234-56", end)
    async with Agent("a", model=model, middleware=[CARD]).stream_chunks("go") as stream:
        await anyio.wait_all_tasks_blocked()
    assert stream.result.outputs == {"a": "Your card "}


async def test_a_reset_discards_what_is_held():
    model = Fallback(
        Pieces("1234-", ModelError("cut", retryable=True)), Pieces("5678"), midstream=True
    )
    assert [t async for t in Agent("a", model=model, middleware=[CARD]).stream("go")] == ["5678"]


async def test_reasoning_ends_before_the_text_begins():
    model = Pieces(Thought("It is 1234"), Thought("-5678"), "I cannot tell you that.")
    chunks = await collect(Agent("a", model=model, middleware=[CARD]).stream_chunks("go"))
    first_token = next(i for i, chunk in enumerate(chunks) if chunk.is_token)
    assert said(chunks[:first_token], "reasoning") == "It is [redacted]"


@pytest.mark.parametrize(("thought", "kept"), [("Hm", True), ("1234-5678", False)])
async def test_opaque_data_is_dropped_only_where_it_holds_some(thought, kept):
    calls = [ToolCall("none", opaque={"p": data}) for data in ("signature", thought)]
    model = Pieces(Thought(thought), opaque={"p": thought}, tool_calls=calls)
    result = await Agent("a", model=model, middleware=[CARD], max_steps=1).stream_chunks("x").wait()
    reply = result.messages[1]
    assert [bool(each.opaque) for each in (reply, *reply.tool_calls)] == [kept, True, kept]


async def test_typed_output_and_its_snapshots_see_the_redacted_text():
    model = Pieces(*'{"card": "1234-5678"}')
    agent = Agent("a", model=model, output_type=dict[str, str], middleware=[CARD])
    snapshots = [snapshot async for snapshot in agent.stream_values("go")]
    assert snapshots[-1] == {"card": "[redacted]"} and "1" not in str(snapshots)


async def test_a_final_tools_result_is_redacted_as_a_reply():
    tools = [tool(lambda: "It is 1234-5678", name="look", final=True)]
    result = await scripted("a", ToolCall("look"), tools=tools, middleware=[CARD]).run("go")
    assert result.output == "It is [redacted]"


@pytest.mark.parametrize(
    ("arguments", "error"), [(["("], re.error), (["a", r"\1"], re.error), ([b"a"], TypeError)]
)
def test_a_bad_pattern_or_template_fails_at_once(arguments, error):
    with pytest.raises(error):
        Redact(*arguments)
