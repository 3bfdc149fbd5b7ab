"""`stream_values`: a typed reply, while it is being written."""

import itertools
import json
from dataclasses import dataclass

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshflow import Agent, OutputError, ToolCall, tool
from tests.support.fakes import FOREVER, scripted


@dataclass
class City:
    name: str
    size: float = 0


async def values_of(*replies, output_type=City, **settings):
    agent = scripted("a", *replies, output_type=output_type, **settings)
    return [value async for value in agent.stream_values("go")]


@pytest.mark.anyio
async def test_every_change_is_a_snapshot_and_the_value_comes_last():
    tokens = ['{"na', 'me": "Os', "lo 1.", '", ', '"size": 1', ".", "5", "}"]
    assert await values_of(tokens) == [
        {},
        {"name": "Os"},
        {"name": "Oslo 1."},
        {"name": "Oslo 1.", "size": 1},
        {"name": "Oslo 1.", "size": 1.5},
        City("Oslo 1.", 1.5),
    ]


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("opening", "closing"),
    [('{"value": ', "}"), ("", ""), ("\ufeff", ""), ("See [1].\r\n```json\r\n", "\r\n```")],
)
async def test_there_is_no_value_wrapper_nor_fence(opening, closing):
    tokens = [opening, "[7", ", 8]", closing]
    assert await values_of(tokens, output_type=list[int]) == [[7], [7, 8], [7, 8]]


@pytest.mark.anyio
async def test_a_field_that_is_named_value_stays():
    assert (await values_of('{"value":1}', output_type=dict[str, int]))[0] == {"value": 1}


@pytest.mark.anyio
async def test_none_is_a_value_too():
    assert await values_of(['{"value": ', "null}"], output_type=int | None) == [None, None]
    stream = scripted("a", "null", output_type=int | None).stream_values("go")
    assert [text async for text in stream.map(repr)] == ["None"]


@pytest.mark.anyio
async def test_it_starts_again_after_a_reply_is_taken_back():
    def not_paris(ctx, city):
        if city.name == "Paris":
            raise OutputError("not Paris")

    replies = ['{"size": 1}'], ['{"name": "Paris"}'], ['{"name": "Pa', 'u"}']
    assert await values_of(*replies, validate=not_paris, output_retries=2) == [
        {"size": 1},
        {"name": "Paris"},
        {"name": "Pa"},
        {"name": "Pau"},
        City("Pau"),
    ]


@pytest.mark.anyio
async def test_text_before_a_call_and_a_helpers_text_are_no_part_of_it():
    helper = scripted("helper", '{"name": "Nowhere"}')
    finish = tool(lambda: City("Oslo"), name="finish", final=True)
    replies = ["A {note} ", ToolCall("helper", {"task": "x"})], ToolCall("finish")
    values = await values_of(*replies, tools=[helper, finish])
    assert values == [{"name": "Oslo", "size": 0}, City("Oslo")]


@pytest.mark.anyio
async def test_loose_json_ends_the_snapshots_but_still_gives_its_value():
    assert await values_of(['{"name": "Oslo"', ",}"]) == [{"name": "Oslo"}, City("Oslo")]


@pytest.mark.anyio
async def test_a_failure_is_raised_and_a_cancel_gives_no_value():
    with pytest.raises(OutputError):
        await values_of("no", "no")
    stream = scripted("a", ["{", FOREVER], output_type=City).stream_values("go")
    assert await anext(stream) == {}
    stream.cancel()
    assert [value async for value in stream] == []


@pytest.mark.anyio
async def test_a_long_reply_is_parsed_a_linear_amount():
    tokens = ['{"name": "', *["x" * 50] * 4000, '"}']
    *snapshots, city = await values_of(tokens)
    sizes = [len(snapshot["name"]) for snapshot in snapshots]
    assert sizes[:81] == list(range(0, 4050, 50))
    assert len(city.name) * 0.9 < sizes[-1] and sum(sizes) < 20 * len(city.name)


def test_it_needs_a_type():
    with pytest.raises(TypeError, match="needs a to have an output_type"):
        Agent("a").stream_values("go")


scalars = st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | st.text()
data = st.recursive(scalars, lambda x: st.lists(x) | st.dictionaries(st.text(), x), max_leaves=8)


def grows_into(part, whole):
    if isinstance(part, dict):
        return all(key in whole and grows_into(part[key], whole[key]) for key in part)
    if isinstance(part, list):
        return len(part) <= len(whole) and all(map(grows_into, part, whole))
    return whole.startswith(part) if isinstance(part, str) else True


@pytest.mark.slow
@settings(max_examples=100)
@given(st.dictionaries(st.text(), data), st.booleans())
def test_snapshots_only_grow(value, in_ascii):
    tokens = list(json.dumps({"all": value}, ensure_ascii=in_ascii))
    *snapshots, last = anyio.run(lambda: values_of(tokens, output_type=dict))
    assert snapshots[-1] == last == {"all": value}
    assert all(a != b and grows_into(a, b) for a, b in itertools.pairwise(snapshots))
