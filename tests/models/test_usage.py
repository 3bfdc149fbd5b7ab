"""Everything that a provider bills is counted, under whatever name it reports it."""

import pickle

import pytest

from meshflow import Agent, Budget, Usage
from meshflow.models import AnthropicMessages, OpenAIChat, Price
from tests.models.wire import MODELS, OPENING, PARSERS, TOKEN, named, parse, stop
from tests.support.server import DONE, HANG, Response, Server, delta, event

PLAIN = {"prompt_tokens": 10, "completion_tokens": 2}


def counted(protocol, ending):
    stream = OPENING[protocol] + TOKEN[protocol]("Hi") + ending
    usage = parse(PARSERS[protocol]("here"), stream)[1].usage
    return usage.input_tokens, usage.output_tokens, usage.cached_tokens, usage.cache_write_tokens


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"total_tokens": 312}, (10, 302, 0, 0)),
        ({"total_tokens": 310, "completion_tokens": None}, (10, 300, 0, 0)),
        ({"completion_tokens_details": {"reasoning_tokens": 300}}, (10, 302, 0, 0)),
        ({"total_tokens": 12, "completion_tokens_details": {"reasoning_tokens": 1}}, (10, 2, 0, 0)),
        ({"total_tokens": 0}, (10, 2, 0, 0)),
        ({"prompt_cache_hit_tokens": 8}, (10, 2, 8, 0)),
        ({"cached_tokens": 8, "prompt_tokens_details": {"cached_tokens": 0}}, (10, 2, 8, 0)),
        ({"prompt_tokens_details": {"cached_tokens": 3, "cache_write_tokens": 5}}, (10, 2, 3, 5)),
        (
            {"cache_read_input_tokens": 70, "cache_creation_input_tokens": 30, "total_tokens": 112},
            (110, 2, 70, 30),
        ),
    ],
)
def test_chat_counts_in_each_dialect(fields, expected):
    assert counted("chat", event({"choices": [], "usage": PLAIN | fields})) == expected


def test_groq_counts_under_its_own_key():
    assert counted("chat", event({"choices": [], "x_groq": {"usage": PLAIN}})) == (10, 2, 0, 0)


def test_responses_counts_hidden_reasoning_and_cache_writes():
    details = {"cached_tokens": 3, "cache_write_tokens": 5}
    usage = {"input_tokens": 10, "output_tokens": 2, "total_tokens": 312}
    end = named("response.completed", response={"usage": usage | {"input_tokens_details": details}})
    assert counted("responses", end) == (10, 302, 3, 5)


@pytest.mark.parametrize("kind", ["compaction", "advisor_message"])
def test_messages_counts_each_iteration_once(kind):
    own = {"input_tokens": 10, "output_tokens": 2}
    other = {"input_tokens": 900, "output_tokens": 50, "cache_creation_input_tokens": 7}
    iterations = [other | {"type": kind}, own | {"type": "message"}]
    assert counted("messages", stop(**own, iterations=iterations)) == (917, 52, 0, 7)
    assert counted("messages", stop(**own, iterations=iterations[1:])) == (10, 2, 0, 0)


@pytest.mark.anyio
async def test_hidden_reasoning_is_priced_and_uses_up_a_budget():
    counts = event({"choices": [], "usage": PLAIN | {"total_tokens": 312}})
    with Server(Response([delta("stop", content="Hi"), counts, DONE])) as server:
        model = OpenAIChat("m", base_url=server.url, price=Price(input=0, output=1e6))
        stream = Agent("a", model=model).stream_chunks("Hi", budget=Budget(tokens=100))
        result = await stream.wait()
    assert (result.status, result.usage.cost_usd) == ("failed", 302)


@pytest.mark.anyio
async def test_cache_writes_are_priced_even_in_a_request_that_is_left():
    counts = {"input_tokens": 1, "cache_read_input_tokens": 20, "cache_creation_input_tokens": 300}
    start = named("message_start", message={"usage": counts})
    price = Price(input=1e6, output=0, cached_input=1e5, cache_write=2e6)
    with Server(Response([start, OPENING["messages"], TOKEN["messages"]("Hi"), HANG])) as server:
        model = MODELS["messages"]("m", base_url=server.url, price=price)
        async with Agent("a", model=model).stream("Hi") as stream:
            await anext(stream)
    assert (stream.usage.cache_write_tokens, stream.usage.cost_usd) == (300, 1 + 2 + 600)


def test_a_cache_write_costs_as_much_as_input_unless_it_has_a_price():
    usage = Usage(input_tokens=10, cache_write_tokens=4)
    assert Price(input=1e6, output=0).cost(usage) == 10
    assert (usage + usage).to_dict()["cache_write_tokens"] == 8
    with pytest.raises(ValueError, match="cache_write"):
        Price(input=1, output=1, cache_write=-1)


def test_a_list_price_includes_the_surcharge_for_cache_writes():
    pytest.importorskip("genai_prices")
    usage = Usage(input_tokens=1000, cached_tokens=400, cache_write_tokens=500, output_tokens=10)
    listed = Price(input=1, cached_input=0.1, cache_write=1.25, output=5)
    assert AnthropicMessages("claude-haiku-4-5")._cost(usage) == pytest.approx(listed.cost(usage))


def test_a_price_pickled_before_cache_writes_were_counted_still_works():
    pickled = (
        b"\x80\x02cmeshflow.models\nPrice\n)\x81}(X\x05\x00\x00\x00inputK\x01"
        b"X\x06\x00\x00\x00outputK\x02X\x0c\x00\x00\x00cached_inputNub."
    )
    assert pickle.loads(pickled) == Price(input=1, output=2)
