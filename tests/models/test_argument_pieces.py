"""`tool_call_delta` chunks, from each protocol over a real socket."""

from collections import defaultdict
from functools import partial

import attrs
import pytest

from meshflow import Agent, Flow, Message, ToolCall, tool
from meshflow.middleware import Middleware, OutputGuard, Redact, Trim
from meshflow.models import AnthropicMessages, Fallback, OpenAIChat, OpenAIResponses, ToolSpec
from tests.models.wire import ENDING, OPENING, TOKEN, body, streamed_call
from tests.support.fakes import Witness, live_tasks, no_cycle_collector
from tests.support.grammar import collect, kinds
from tests.support.leaving import WAYS
from tests.support.server import CUT, HANG, Response, Server

pytestmark = pytest.mark.anyio

MODELS = {"chat": OpenAIChat, "responses": OpenAIResponses, "messages": AnthropicMessages}
PIECES = '{"text": ', '"a sec', 'ret"}'


async def write(text: str) -> str:
    return text


def reply(protocol, *events):
    return Response([OPENING[protocol], *events, ENDING[protocol]])


def writing(protocol="chat", call_id="c1"):
    return reply(protocol, *streamed_call(protocol, "write", call_id, *PIECES))


def done(protocol="chat"):
    return reply(protocol, TOKEN[protocol]("Done."))


def model_at(server, protocol="chat", **settings):
    return MODELS[protocol]("m", base_url=server.url, **{"max_retries": 0} | settings)


def pieces_and_calls(chunks):
    pieces = defaultdict(str)
    for chunk in chunks:
        if chunk.kind == "tool_call_delta":
            pieces[chunk.metadata["call_id"]] += chunk.content
    return pieces, {c.metadata["call_id"]: c.content for c in chunks if c.kind == "tool_call"}


@pytest.mark.parametrize("ids", [("c1", "c2"), ("same", "same"), ("", ""), ("old", "c2")])
@pytest.mark.parametrize("protocol", MODELS)
async def test_the_pieces_add_up_to_the_call_with_their_id(protocol, ids):
    first = streamed_call(protocol, "write", ids[0], *PIECES)
    second = streamed_call(protocol, "write", ids[1], '{"text"', ': "b"}', index=1)
    history = [Message("assistant", tool_calls=[ToolCall("write", id="old")])]
    with Server(reply(protocol, *first, *second), done(protocol)) as server:
        agent = Agent("a", model=model_at(server, protocol), tools=[write])
        chunks = await collect(agent.stream_chunks("go", history=history))
    pieces, calls = pieces_and_calls(chunks)
    assert pieces == calls and list(calls.values()) == ["".join(PIECES), '{"text": "b"}']
    assert "old" not in calls and "reset" not in kinds(chunks)
    assert chunks[1].metadata["tool"] == "write"


async def test_half_a_surrogate_pair_waits_for_the_other():
    events = streamed_call("chat", "write", "c1", '{"text": "', "\ud83d", '\ude00"}')
    with Server(reply("chat", *events), done()) as server:
        chunks = await collect(
            Agent("a", model=model_at(server), tools=[write]).stream_chunks("go")
        )
    assert pieces_and_calls(chunks) == ({"c1": '{"text": "😀"}'},) * 2


@pytest.mark.parametrize("how", ["retry", "fallback"])
@pytest.mark.parametrize("then", ["call", "text"])
async def test_a_request_that_breaks_amid_arguments_is_still_made_again(how, then):
    broken = Response([*streamed_call("chat", "write", "c1", *PIECES)[:2], CUT])
    with Server(broken, *[writing()] * (then == "call"), done()) as server:
        model = (
            model_at(server, max_retries=1) if how == "retry" else Fallback(*[model_at(server)] * 2)
        )
        witness = Witness()
        texts = Agent("a", model=model, tools=[write]).stream("go", **witness.hooks)
        assert [text async for text in texts] == ["Done."]
    assert witness.check() == "completed"
    reset = kinds(witness.chunks).index("reset")
    pieces, calls = pieces_and_calls(witness.chunks[reset:])
    assert witness.chunks[reset].metadata["keeps_text"]
    assert pieces == calls and len(calls) == (then == "call")


class Dropping(Middleware):
    async def model(self, ctx, request, emit, proceed):
        await emit("No.")
        return attrs.evolve(await proceed(request, emit), tool_calls=())


async def test_a_call_that_middleware_drops_is_taken_back():
    with Server(writing()) as server:
        agent = Agent("a", model=model_at(server), tools=[write], middleware=[Dropping()])
        chunks = await collect(agent.stream_chunks("go"))
    assert kinds(chunks)[-3:] == ["reset", "node_end", "done"] and chunks[-1].content == "No."


class Masking(Middleware):
    def show(self, call, text):
        return text.replace("secret", "*")


class Filtering(Middleware):
    """It knows only the five members of `Emit`, and hands any other on."""

    async def model(self, ctx, request, emit, proceed):
        class Filter:
            async def __call__(self, text):
                await emit(text)

            def __getattr__(self, name):
                return getattr(emit, name)

        return await proceed(request, Filter())


@pytest.mark.parametrize(
    ("layer", "count"),
    [
        (Middleware(), 3),
        (Trim(1000), 3),
        (Masking(), 0),
        (Filtering(), 0),
        (Redact("secret"), 0),
        (OutputGuard(lambda ctx, text: True), 0),
    ],
)
async def test_no_piece_passes_round_a_filter(layer, count):
    with Server(writing(), done()) as server:
        agent = Agent("a", model=model_at(server), tools=[write], middleware=[layer])
        assert kinds(await collect(agent.stream_chunks("go"))).count("tool_call_delta") == count


async def test_a_quiet_agent_and_a_request_with_aliased_keys_send_none():
    odd = tool(
        lambda **_: "", name="odd", parameters={"type": "object", "properties": {"$top": {}}}
    )
    with Server(writing(), done(), writing(), done()) as server:
        agent = Agent("a", model=model_at(server), tools=[write])
        quiet = Flow(lambda ctx, task: ctx.run(agent, task, quiet=True), name="flow")
        for node in (quiet, attrs.evolve(agent, tools=[write, odd])):
            assert "tool_call_delta" not in kinds(await collect(node.stream_chunks("go")))
        assert len(server.requests) == 4


@pytest.mark.parametrize(("anyio_backend", "leave"), WAYS)
async def test_leaving_amid_the_pieces_closes_the_request(leave):
    with Server(Response([*streamed_call("chat", "write", "c1", *PIECES), HANG])) as server:
        agent, witness, before = (
            Agent("a", model=model_at(server), tools=[write]),
            Witness(),
            live_tasks(),
        )
        with no_cycle_collector():
            await leave(partial(agent.stream_chunks, "go", **witness.hooks), 3, True)
            await witness.wait()
        await server.wait_closed()
    assert witness.check() == "cancelled" and live_tasks() <= before
    assert witness.results[0].usage.output_tokens >= 2


def test_only_anthropic_itself_is_asked_not_to_hold_arguments_back():
    tools = (ToolSpec("write", "", {"type": "object"}),)
    own, other = (
        AnthropicMessages("m", api_key="k"),
        AnthropicMessages("m", base_url="http://localhost:1"),
    )
    sent = [body(each, Message("user", "go"), tools=tools)["tools"][0] for each in (own, other)]
    assert [each.get("eager_input_streaming") for each in sent] == [True, None]
