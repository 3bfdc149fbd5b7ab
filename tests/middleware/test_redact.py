import json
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

# Each with a `longest`, which is too small for some.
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
    r"(?i)A+ ?B": 9,
    r"(?s)a.*?b\n": 9,
    r"a\s*$": 9,
    "(?x) a [ ]+ b  # a comment with [ and $": 9,
}


@pytest.mark.slow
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


async def test_text_that_cannot_begin_a_match_is_not_held_and_the_reader_sets_the_pace():
    model, chunks = Pieces(*"x" * 5000), []
    agent = Agent("a", model=model, middleware=[CARD])
    async with agent.stream("go", buffer_size=5, on_chunk=chunks.append):
        await anyio.wait_all_tasks_blocked()
        assert model.sent == len(said(chunks)) < 20


async def test_a_match_that_outgrows_longest_is_still_replaced_whole():
    agent = Agent("a", model=Pieces("key ", *"7" * 50, "."))
    result = await agent.run("go", middleware=[Redact(r"\d+", longest=5)])
    assert result.output == "key [redacted]."


JWT = r"eyJ[\w-]+\.[\w-]+\.[\w-]+", f"eyJ{'a' * 300}.{'b' * 900}.{'c' * 300}"
PEM = (
    r"(?s)-----BEGIN [A-Z ]*KEY-----.*?-----END [A-Z ]*KEY-----",
    "-----BEGIN PRIVATE KEY-----\n" + ("Q" * 64 + "\n") * 50 + "-----END PRIVATE KEY-----",
)


@pytest.mark.parametrize("kind", [str, Thought])
@pytest.mark.parametrize(("pattern", "secret"), [JWT, PEM], ids=["jwt", "pem"])
async def test_a_long_secret_is_held_until_it_is_whole(kind, pattern, secret):
    after = " and so on" * 3000
    model = Pieces(*map(kind, [*re.findall("(?s).{1,4}", f"It is {secret}"), after]))
    chunks = await collect(Agent("a", model=model, middleware=[Redact(pattern)]).stream_chunks("x"))
    assert said(chunks, "token" if kind is str else "reasoning") == "It is [redacted]" + after


@pytest.mark.parametrize("reason", ["length", "content_filter"])
async def test_most_of_a_key_is_not_shown_when_the_reply_is_cut(reason):
    model = Pieces("It is ", PEM[1][:-30], finish_reason=reason)
    result = await Agent("a", model=model, middleware=[Redact(PEM[0])]).run("go")
    assert (result.output, result.finish_reason) == ("It is ", reason)


@pytest.mark.parametrize("kind", [str, Thought])
async def test_most_of_a_key_in_a_cut_reply_is_not_kept_in_opaque_data(kind):
    model = Pieces("It is ", kind(PEM[1][:-30]), finish_reason="length", opaque={"p": PEM[1][:-30]})
    result = await Agent("a", model=model, middleware=[Redact(PEM[0])]).run("go")
    assert result.messages[1].opaque == {}


async def test_reasoning_that_text_interrupts_is_searched_as_one():
    model = Pieces(Thought("It is 1234-"), "Hm.", Thought("5678. "), " No.")
    chunks = await collect(Agent("a", model=model, middleware=[CARD]).stream_chunks("go"))
    assert (said(chunks, "reasoning"), said(chunks)) == ("It is [redacted]. ", "Hm. No.")


@pytest.mark.parametrize("pattern", PATTERNS)
async def test_a_long_reply_is_searched_as_a_whole(pattern):
    pieces = random.Random(0).choices(["a", "ab", "b\n", " ", "aab aab aab " * 9], k=600)
    agent = Agent("a", model=Pieces(*pieces))
    result = await agent.run("go", middleware=[Redact(pattern, "-", longest=PATTERNS[pattern])])
    assert result.output == re.sub(pattern, "-", "".join(pieces)) and agent.model.sent > 3 * 4096


async def test_a_match_without_end_fails_rather_than_be_held_or_shown():
    model = Pieces(*["7" * 100] * 1000)
    stream = Agent("a", model=model, middleware=[Redact(r"\d+")]).stream_chunks("go")
    assert said(await collect(stream)) == "" and model.sent < 21_000
    assert isinstance(stream.result.error, MeshflowError) and "longest" in str(stream.result.error)


@pytest.mark.parametrize("end", [ModelError("cut"), anyio.sleep_forever])
async def test_half_a_match_is_not_shown_when_the_reply_breaks_off(end):
    model = Pieces("Your card is ", "1234-56", end)
    async with Agent("a", model=model, middleware=[CARD]).stream_chunks("go") as stream:
        await anyio.wait_all_tasks_blocked()
    assert stream.result.outputs == {"a": "Your card is "}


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


@pytest.mark.parametrize(
    ("thought", "calls", "kept"),
    [("Hm", [], True), ("1234-5678", [], False), ("1234-5678", [ToolCall("none")], True)],
)
async def test_opaque_data_with_a_match_stays_only_if_calls_need_it(thought, calls, kept):
    model = Pieces(Thought(thought), opaque={"p": thought}, tool_calls=calls)
    result = await Agent("a", model=model, middleware=[CARD], max_steps=1).stream_chunks("x").wait()
    assert bool(result.messages[1].opaque) == kept


IN_VALUES = [
    (r"Zo\w+ \"Z\" Li", "x", 'Dear Zoë "Z" Li!'),
    (r"\b\d{4}\b", "[redacted]", "pin:\n1234\t5678"),
    (r"(?s)BEGIN.*?END", 'a "b"\n', "x BEGIN\n😀\\\nEND y"),
    (r"^\d+$", "0", "123"),
    (r"key=\S+", "key=***", "key=abc"),
    (r"\S+@\S+", lambda match: f"{match[0][0]}***@x", "zoë@example.org"),
    (r"C:\\new", "-", "in C:\\new"),
]


@pytest.mark.parametrize("is_typed", [True, False])
@pytest.mark.parametrize(("pattern", "replacement", "value"), IN_VALUES)
async def test_in_json_it_matches_each_value_as_plain_text(is_typed, pattern, replacement, value):
    rng, expected = random.Random(0), re.sub(pattern, replacement, value)
    for ascii_only in (True, False):
        text = json.dumps({"v": [value, "é"]}, ensure_ascii=ascii_only)
        text = text.replace('": [', '":[').replace('", "', '","') if is_typed else text
        for size in (1, 2, 3, 5, 1000):
            pieces = re.findall(f"(?s).{{1,{rng.randint(1, size)}}}", text)
            kind = dict[str, list[str]] if is_typed else None
            agent = Agent("a", model=Pieces(*pieces), output_type=kind)
            result = await agent.run("go", middleware=[Redact(pattern, replacement)])
            assert json.loads(result.output) == {"v": [expected, "é"]}
            assert result.output.endswith(text[-6:])  # what has no match stays as it was written


@pytest.mark.parametrize(
    ("pattern", "text", "shown"),
    [
        (r"\d{16}", '{"card": 4242424242424242, "n": 1}', '{"card": "[redacted]", "n": 1}'),
        (r'(?<="pin": ")[^"]+', '{"pin": "12", "n": "1"}', '{"pin": "[redacted]", "n": "1"}'),
        ("Zoë", json.dumps([json.dumps(["Zoë"])]), json.dumps([json.dumps(["[redacted]"])])),
        ("Zoë", '{"Zo\\u00eb": "a\\q', '{"[redacted]": "a\\q'),
        ("Zoë", '"Zo\\u00eb"', '"[redacted]"'),
        (r'"key": "\w+"|\d{9}', '{"key": "sk123456789x"}', "{[redacted]}"),
        (r'(?<="key": ")\w+|\d{9}', '{"key": "sk123456789x"}', '{"key": "[redacted]"}'),
        ("password.*", '["--password", "hunter2"]', '["--[redacted]'),
        (r"pw=.*", 'see [1], "a": pw=x"y', 'see [1], "a": [redacted]'),
    ],
)
def test_it_shows_a_tools_json_without_a_match_at_any_level(pattern, text, shown):
    assert Redact(pattern).show(ToolCall("t"), text) == shown
    assert Redact(pattern, tools=False).show(ToolCall("t"), text) == text


@pytest.mark.parametrize("is_typed", [True, False])
@pytest.mark.parametrize("pattern", ["pass.*", "(?m)^.*pass.*$", "pass[^,}]*", r"pass\W*\w*"])
async def test_a_match_in_a_key_does_not_uncover_its_value(pattern, is_typed):
    model = Pieces(*'{"pass": "hunter", "hint": "a pass"}')
    agent = Agent("a", model=model, output_type=dict[str, str] if is_typed else None)
    chunks = await collect(agent.stream_chunks("go", middleware=[Redact(pattern)]))
    assert "[redacted]" in said(chunks) and "hunter" not in str(chunks)


@pytest.mark.parametrize("pattern", ["k.*", r"k\S*", r"k\W+\w+", r"(?s)k.*?(e|$)", r'k":|\d'])
async def test_json_that_is_not_typed_output_shows_no_word_that_re_sub_would_replace(pattern):
    rng = random.Random(pattern)
    for _ in range(60):
        names = iter("ABCDEFGH")
        words = [next(names) + "".join(rng.choices("ke1 ", k=3)) + next(names) for _ in range(4)]
        text = json.dumps({words[0]: words[1:3], words[3]: 1}, indent=rng.choice([None, 1]))
        model = Pieces(*re.findall(f"(?s).{{1,{rng.randint(1, 9)}}}", text))
        result = await Agent("a", model=model, middleware=[Redact(pattern, "-")]).run("go")
        assert set(filter(str.isupper, result.output)) <= set(re.sub(pattern, "-", text))
        assert result.output == Redact(pattern, "-").show(ToolCall("t"), text)


@pytest.mark.slow
def test_a_result_that_the_pattern_cannot_search_in_time_is_not_shown():
    shown = Redact(r"\w+@\w+").show(ToolCall("t"), "a" * 500_000 + " a@b")
    assert shown.startswith("[not shown: Redact's pattern took over")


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
