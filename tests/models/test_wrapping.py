"""Models that call other models: each real request is counted and budgeted once."""

import itertools
import threading

import anyio
import attrs
import pytest

from meshflow import (
    Agent,
    Budget,
    BudgetExceeded,
    Flow,
    MeshflowError,
    Message,
    ModelError,
    ToolCall,
    Usage,
    tool,
)
from meshflow.models import Fallback, Model, OpenAIChat, Price, Reply, Request, ask
from meshflow.testing import ScriptedModel
from tests.support.fakes import FOREVER, scripted
from tests.support.grammar import collect
from tests.support.server import DONE, Response, Server, answer, delta, refusal, token
from tests.support.sinks import Collector, Through, upper
from tests.support.trees import Pushing

pytestmark = pytest.mark.anyio

PRICE = Price(input=1_000, output=1_000)
GO = Request((Message("user", "go"),))


def generate(model, request, emit):
    return model.generate(request, emit)


async def plain(call, request, emit):
    return await call(request, emit)


async def prefix(call, request, emit):
    await emit("A long prefix. ")
    return await call(request, emit)


async def suffix(call, request, emit):
    reply = await call(request, emit)
    await emit(" A long suffix.")
    return reply


async def own_emit(call, request, emit):
    return await call(request, Through(emit, upper))


async def own_request(call, request, emit):
    return await call(GO, emit)


async def twice_at_once(call, request, emit):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(call, request, Collector())
        return await call(request, emit)


async def twice_in_turn(call, request, emit):
    await call(request, Collector())
    return await call(request, emit)


STYLES = [plain, prefix, suffix, own_emit, own_request, twice_at_once, twice_in_turn]


class Wrapper(Model):
    name = "wrapper"

    def __init__(self, inner, style=plain, how=generate):
        self.inner, self._style, self._how = inner, style, how

    async def generate(self, request, emit):
        return await self._style(lambda *a: self._how(self.inner, *a), request, emit)


def hidden(wrapper):
    """The same, but nothing about it shows that it wraps a model."""
    return Pushing(lambda request, emit: wrapper.generate(request, emit))


def run(model, task="go", **options):
    return Agent("a", model=model).run(task, **options)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("how", [generate, ask])
@pytest.mark.parametrize("wrap", [lambda w: w, hidden, Wrapper], ids=["seen", "hidden", "nested"])
async def test_each_request_counts_once_however_it_is_wrapped(style, how, wrap):
    count = 2 if style in (twice_at_once, twice_in_turn) else 1
    budget = Budget(requests=count * 3, tokens=12 * count * 3)
    with Server(answer("Hi", "!")) as server:
        model = wrap(Wrapper(OpenAIChat("m", base_url=server.url), style, how))
        for _ in range(3):  # an exact fit, so anything left reserved would show
            result = await run(model, budget=budget)
            expected = Usage(input_tokens=10 * count, output_tokens=2 * count, requests=count)
            assert result.usage_by_model == {"m": expected}
    assert (budget.spent.requests, len(server.requests)) == (3 * count, 3 * count)
    assert ("HI!" if style is own_emit else "Hi!") in result.output


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize(("how", "name"), [(generate, "wrapper"), (ask, "scripted")])
async def test_a_model_in_this_process_counts_once_too(style, how, name):
    inner = ScriptedModel(*[["Hi", 0, Usage(input_tokens=10, output_tokens=2)]] * 2, price=PRICE)
    usage = (await run(Wrapper(inner, style, how))).usage_by_model
    count = len(inner.requests)
    assert usage.keys() == {name}
    assert (usage[name].requests, usage[name].tokens) == (count, 12 * count)
    assert usage[name].cost_usd == pytest.approx(0.012 * count)


async def test_a_second_request_at_once_is_refused_by_a_budget_of_one():
    with Server(answer("Hi")) as server:
        model = Wrapper(OpenAIChat("m", base_url=server.url), twice_at_once)
        with pytest.raises(BudgetExceeded):
            await run(model, budget=Budget(requests=1))
    assert len(server.requests) <= 1


async def test_a_budget_sees_the_request_that_is_sent_and_the_text_that_is_not_shown():
    async def swallow(call, request, emit):
        return await call(GO, Collector())

    budget = Budget(tokens=100)
    with Server(Response(itertools.repeat(token("x")))) as server, pytest.raises(BudgetExceeded):
        await run(Wrapper(OpenAIChat("m", base_url=server.url), swallow), "x" * 9999, budget=budget)
    assert (budget.spent.tokens, budget.spent.requests) == (101, 1)


async def test_a_wrapper_needs_no_price_of_its_own_but_its_models_do():
    with Server(answer("Hi")) as server:
        priced = Wrapper(OpenAIChat("m", base_url=server.url, price=PRICE), prefix)
        result = await run(Wrapper(priced), budget=Budget(cost_usd=1))
        assert result.usage.cost_usd == pytest.approx(0.011)
        with pytest.raises(MeshflowError, match="price for the model 'n'"):
            await run(Wrapper(OpenAIChat("n", base_url=server.url)), budget=Budget(cost_usd=1))
    assert len(server.requests) == 1


async def test_a_wrapper_that_makes_an_unpriced_request_itself_fails_a_dollar_budget():
    inner = Pushing(lambda request, emit: emit("Hi"))
    inner.price = PRICE
    with pytest.raises(MeshflowError, match="price for the model 'wrapper'"):
        await run(Wrapper(inner), budget=Budget(cost_usd=1))


@pytest.mark.parametrize("price", [None, PRICE])
async def test_a_model_that_keeps_a_spare_is_billed_for_its_own_interrupted_request(price):
    async def own(call, request, emit):
        await emit("x" * 400)
        await anyio.sleep_forever()

    model = Wrapper(ScriptedModel(), own)
    model.price = price
    async with Agent("a", model=model).stream("go") as stream:
        await anext(stream)
    assert (stream.usage.requests, stream.usage.output_tokens) == (1, 100)


async def own_then_backup(call, request, emit):
    await emit("x" * 400)
    await emit.reset(ModelError("cut"))
    return await call(request, emit)


async def consult_then_own(call, request, emit):
    await call(request, Collector())
    await emit("My own answer")
    return Reply(usage=Usage(input_tokens=100, output_tokens=4))


async def best_of_two(call, request, emit):
    first, second = await call(request, said := Collector()), await call(request, Collector())
    await emit(said.text)
    return Reply(usage=first.usage + second.usage)


async def own_figures(call, request, emit):
    await call(request, emit)
    return Reply(usage=Usage(input_tokens=100, output_tokens=4))


@pytest.mark.parametrize(
    ("style", "tokens"),
    [
        (own_then_backup, {"wrapper": 104, "m": 11}),
        (consult_then_own, {"wrapper": 104, "m": 11}),
        (best_of_two, {"m": 22}),
        (own_figures, {"m": 11}),
    ],
)
async def test_a_model_may_make_a_request_of_its_own_beside_those_that_it_asks_for(style, tokens):
    budget = Budget(tokens=999)
    with Server(answer("Hi")) as server:
        inner = Fallback(OpenAIChat("m", base_url=server.url))
        result = await run(Wrapper(Wrapper(inner, style, ask), suffix, ask), budget=budget)
    assert {name: usage.tokens for name, usage in result.usage_by_model.items()} == tokens
    assert budget.spent == result.usage


async def test_a_request_of_its_own_that_a_wrapper_has_reported_counts_too():
    async def hybrid(call, request, emit):
        emit.count(input_tokens=100, output_tokens=5)
        return await call(request, emit)

    result = await run(Wrapper(ScriptedModel(["Hi", Usage(input_tokens=10)]), hybrid, ask))
    assert {name: u.tokens for name, u in result.usage_by_model.items()} == {
        "wrapper": 105,
        "scripted": 10,
    }


async def test_an_emit_that_asks_a_model_does_not_make_the_speaker_free():
    async def translate(text):
        await ask(ScriptedModel("Hallo", name="translator"), GO, translation := Collector())
        return translation.text

    async def translated(call, request, emit):
        return await call(request, Through(emit, translate))

    result = await run(Wrapper(Pushing(lambda request, emit: emit("Hello")), translated, ask))
    assert (result.output, result.usage_by_model.keys()) == ("Hallo", {"model", "translator"})


async def test_a_prefix_does_not_switch_off_retries_or_a_fallback():
    busy = refusal(503, headers={"retry-after-ms": "1"})
    with Server(busy, refusal(401), answer("Hi")) as server:
        models = (OpenAIChat(name, base_url=server.url) for name in "12")
        result = await run(Wrapper(Fallback(*models), prefix))
    assert (result.output, result.usage.requests) == ("A long prefix. Hi", 3)


@pytest.mark.parametrize("error", [OSError("mine"), ModelError("mine", retryable=True)])
@pytest.mark.parametrize("limit", [None, 1])
async def test_what_an_emit_raises_is_not_taken_for_the_servers_failure(error, limit):
    async def refuse(text):
        raise error

    async def guarded(call, request, emit):
        return await call(request, Through(emit, refuse))

    with Server(answer("Hi")) as server, pytest.raises(type(error)) as caught:
        await run(Wrapper(OpenAIChat("m", base_url=server.url, max_concurrency=limit), guarded))
    assert (caught.value, len(server.requests)) == (error, 1)


@pytest.mark.parametrize("caller", ["tool", "flow", "nobody"])
async def test_ask_takes_a_string_and_is_paid_for_by_the_run_that_it_is_in(caller, monkeypatch):
    async def consult(ctx=None, task=None):
        await ask("openai:m", GO, said := Collector())
        return said.text

    with Server(answer("Hi")) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        if caller == "nobody":
            assert await consult() == "Hi"
        else:
            agent = scripted("a", ToolCall("consult"), "ok", tools=[consult])
            result = await (agent if caller == "tool" else Flow(consult)).run("go")
            assert result.usage_by_model["m"].tokens == 11
        await server.wait_closed()


@pytest.mark.parametrize(
    ("model", "request_", "message"),
    [(None, GO, "not None"), ("gpt", GO, "PROVIDER:NAME"), ("openai:m", "go", "type Request")],
)
async def test_ask_names_a_wrong_argument(model, request_, message):
    with pytest.raises((TypeError, ValueError), match=message):
        await ask(model, request_, Collector())


@pytest.mark.parametrize(
    "piece",
    [
        token("x"),
        delta(reasoning="x"),
        delta(tool_calls=[{"function": {"name": "f", "arguments": "x"}}]),
    ],
    ids=["text", "reasoning", "arguments"],
)
@pytest.mark.parametrize("shield", [False, True])
async def test_a_budget_stops_every_kind_of_output_even_under_a_shield(piece, shield):
    budget = Budget(tokens=200)
    with Server(Response([piece * 1000] * 20)) as server:
        helper = tool(Agent("b", model=OpenAIChat("m", base_url=server.url)), shield=shield)
        agent = scripted("a", ToolCall("b", {"task": "x"}), tools=[helper])
        chunks = await collect(agent.stream_chunks("go", budget=budget))
    assert [chunk.metadata["type"] for chunk in chunks if chunk.is_error] == ["BudgetExceeded"]
    assert budget.spent.tokens == 201


async def test_estimate_is_what_an_interrupted_request_is_charged_for_its_prompt():
    agent = scripted("a", ["x", FOREVER], instructions="y" * 400, tools=[scripted("b")])
    async with agent.stream("go") as stream:
        await anext(stream)
    [request] = agent.model.requests
    assert request.estimate() == stream.result.usage.input_tokens
    assert attrs.evolve(request, tools=()).estimate() == 402 // 4 + 2 * 4 < request.estimate()


async def test_a_task_that_on_chunk_starts_may_ask_a_model_without_freeing_the_speaker():
    def on_chunk(chunk):
        if chunk.content == "first":
            tasks.start_soon(ask, ScriptedModel("Hi", name="other"), GO, Collector())

    async with anyio.create_task_group() as tasks:
        result = await run(ScriptedModel(["first", *[0, "x"] * 20]), on_chunk=on_chunk)
    assert result.usage_by_model["scripted"].output_tokens == 21


async def test_ask_under_another_threads_event_loop_is_outside_the_run():
    def consult():
        anyio.run(ask, OpenAIChat("m", base_url=server.url), GO, said := Collector())
        return said.text

    with Server(answer("Hi")) as server:
        result = await scripted("a", ToolCall("consult"), "ok", tools=[consult]).run("go")
        await server.wait_closed()
    assert (result.messages[2].content, list(result.usage_by_model)) == ("Hi", ["scripted"])


async def test_a_request_that_outlives_its_run_closes_its_connection():
    async def note(text):
        begun.set()
        return text

    async def start():
        model = OpenAIChat("m", base_url=server.url)
        tasks.start_soon(ask, model, GO, Through(Collector(), note))
        await begun.wait()

    begun, gate = anyio.Event(), threading.Event()
    with Server(Response([token("x"), gate, DONE])) as server:
        async with anyio.create_task_group() as tasks:
            await scripted("a", ToolCall("start"), "ok", tools=[start]).run("go")
            gate.set()
        await server.wait_closed()
    assert len(server.requests) == 1


async def test_a_fallback_does_not_move_on_from_a_failure_of_its_callers_emit():
    async def refuse(text):
        raise ModelError("the judge is down")

    spare = ScriptedModel("unused")
    model = Fallback(ScriptedModel("Hi"), spare, midstream=True)
    with pytest.raises(ModelError, match=r"^the judge is down$"):
        await ask(model, GO, Through(Collector(), refuse))
    assert spare.requests == []
