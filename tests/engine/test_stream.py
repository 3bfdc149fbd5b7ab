"""The Stream handle: its two forms and its methods."""

import asyncio
import contextvars
import gc
from collections.abc import AsyncGenerator
from contextlib import aclosing

import anyio
import pytest
from anyio.streams.memory import MemoryObjectReceiveStream, MemoryObjectSendStream

from meshflow import Agent, Team, Usage
from meshflow.testing import FunctionModel
from tests.support.fakes import FOREVER, Talker, Witness, echo, no_cycle_collector, scripted
from tests.support.grammar import check_grammar, collect, kinds

pytestmark = pytest.mark.anyio


async def test_nothing_starts_until_the_first_read():
    agent = scripted("a", "hi")
    stream = await agent.stream_chunks("go")
    assert isinstance(stream, AsyncGenerator)
    await anyio.wait_all_tasks_blocked()
    assert (agent.model.requests, stream.result) == ([], None)
    assert kinds(await collect(stream)) == ["node_start", "token", "node_end", "done"]


async def test_a_stream_is_entered_once():
    stream = echo("a").stream("go")
    await anext(stream)
    with pytest.raises(RuntimeError, match="already"):
        await stream.__aenter__()
    await stream.aclose()


async def test_context_variables_are_copied_at_the_start():
    variable = contextvars.ContextVar("variable")

    async def reply(request):
        yield variable.get()
        variable.set("leaked")

    stream = Agent("a", model=FunctionModel(reply)).stream("go")
    variable.set("at the start")
    assert [token async for token in stream] == ["at the start"]
    assert variable.get() == "at the start"


async def test_cancel_before_the_start_makes_no_request():
    agent, witness = scripted("a", "hi"), Witness()
    stream = agent.stream_chunks("go", **witness.hooks)
    stream.cancel("no need")
    stream.cancel("ignored")
    error, _ = await collect(stream)
    assert (error.content, error.node_name) == ("cancelled: no need", "a")
    assert (witness.check(), agent.model.requests) == ("cancelled", [])


async def test_closing_an_unstarted_stream_does_not_call_on_end():
    witness = Witness()
    stream = scripted("a").stream_chunks("go", **witness.hooks)
    await stream.aclose()
    assert kinds(await collect(stream)) == ["error", "done"]
    assert witness.results == []


async def test_cancel_from_another_thread():
    stream = scripted("a", ["one", FOREVER]).stream("go")
    assert await anext(stream) == "one"
    await anyio.to_thread.run_sync(stream.cancel)
    assert [token async for token in stream] == []
    assert stream.result.status == "cancelled"
    assert stream.result.outputs == {"a": "one"}
    assert stream.result.usage.output_tokens == 1 and stream.result.usage.estimated
    assert stream.result.messages[-1].interrupted


async def test_cancel_from_on_chunk_stops_at_that_token():
    talker = Talker()
    stream = talker.agent("a", 50, eager=True).stream_chunks(
        "go", on_chunk=lambda chunk: chunk.is_token and stream.cancel()
    )
    assert (await stream.wait()).status == "cancelled"
    assert talker.tokens == 1


async def test_cancel_after_the_answer_changes_nothing():
    async def on_end(result):
        stream.cancel()
        await stream.aclose()

    stream = echo("a").stream_chunks("go", on_end=on_end)
    assert (await stream.wait()).status == "completed"


async def test_dropping_a_stream_cancels_it():
    witness = Witness()
    with no_cycle_collector():
        stream = scripted("a", ["one", FOREVER]).stream("go", **witness.hooks)
        await anext(stream)
        del stream
        await witness.wait()
    assert witness.check() == "cancelled"


async def test_a_wrapping_generator_that_is_closed_stops_the_run():
    witness = Witness()

    async def shout():
        async for token in scripted("a", ["one", FOREVER]).stream("go", **witness.hooks):
            yield token.upper()

    async with aclosing(shout()) as tokens:
        assert await anext(tokens) == "ONE"
    await witness.wait()
    assert witness.check() == "cancelled"


# trio warns about the user's own generator, whatever it holds.
@pytest.mark.filterwarnings("ignore:Async generator .*shout.*:ResourceWarning")
async def test_a_wrapping_generator_that_is_dropped_stops_the_run():
    witness = Witness()

    async def shout():
        async for token in scripted("a", ["one", FOREVER]).stream("go", **witness.hooks):
            yield token.upper()

    async for _ in shout():
        break
    gc.collect()
    await witness.wait()
    assert witness.check() == "cancelled"


async def test_a_bare_stream_is_advanced_and_closed_from_any_task():
    stream, seen = Talker().agent("a", 3, then=FOREVER).stream_chunks("go"), []

    async def advance():
        seen.append(await anext(stream))

    for step in (advance, advance, advance, stream.aclose):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(step)
    assert check_grammar(seen + [chunk async for chunk in stream]) == "cancelled"


async def test_a_scoped_run_survives_cancelled_waits_and_breaks():
    proceed = anyio.Event()

    async def reply(request):
        yield "one"
        await proceed.wait()
        yield "two"

    async with Agent("a", model=FunctionModel(reply)).stream("go") as stream:
        async for token in stream:
            assert token == "one"
            break
        with anyio.move_on_after(0.001) as heartbeat:
            await anext(stream)
        assert heartbeat.cancelled_caught
        proceed.set()
        assert [token async for token in stream] == ["two"]
    assert stream.result.status == "completed"


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_native_cancel_in_the_tick_of_a_send_loses_no_chunk():
    proceed = anyio.Event()

    async def reply(request):
        await proceed.wait()
        yield "one"

    def on_chunk(chunk):
        if chunk.is_token:
            waiter.cancel()

    agent = Agent("a", model=FunctionModel(reply))
    async with agent.stream("go", on_chunk=on_chunk) as stream:
        waiter = asyncio.ensure_future(anext(stream))
        await anyio.wait_all_tasks_blocked()
        proceed.set()
        await asyncio.wait([waiter])
        assert waiter.cancelled()
        assert [token async for token in stream] == ["one"]


async def test_an_outer_scope_cancels_a_scoped_run_directly():
    witness = Witness()
    with anyio.CancelScope() as scope:
        async with scripted("a", ["one", FOREVER]).stream("go", **witness.hooks) as stream:
            await anext(stream)
            scope.cancel()
            with anyio.CancelScope(shield=True):
                await witness.wait()
    assert witness.check() == "cancelled"


async def test_the_callers_exception_survives_a_cancelled_scope():
    with pytest.raises(KeyError), anyio.CancelScope() as scope:
        async with Talker().agent("a", then=FOREVER).stream("go") as stream:
            await anext(stream)
            scope.cancel()
            raise KeyError


async def test_map_transforms_drops_and_shares_the_run():
    stream = Team([scripted("a", "one two")]).stream("go")
    words = stream.map(lambda c: c.content if c.is_token else None).map(str.strip).map(len)
    del stream
    assert [length async for length in words] == [3, 3]
    assert words.result.output == "one two"


async def test_an_exception_in_map_closes_a_bare_run():
    stream = scripted("a", ["one", FOREVER]).stream("go").map(int)
    with pytest.raises(ValueError, match="one"):
        await anext(stream)
    assert stream.result.status == "cancelled"


@pytest.mark.parametrize("thrown", [(KeyError,), (KeyError("k"),), (KeyError, "k")])
async def test_athrow_closes_and_raises(thrown):
    stream = scripted("a", ["one", FOREVER]).stream("go")
    assert await stream.asend(None) == "one"
    with pytest.raises(KeyError):
        await stream.athrow(*thrown)
    assert stream.result.status == "cancelled"


async def test_wait_returns_a_failed_result_without_raising():
    error = ValueError("boom")
    result = await scripted("a", ["one", error]).stream("go").wait()
    assert (result.status, result.error, result.output) == ("failed", error, "")
    assert result.outputs == {"a": "one"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"timeot": 1}, "no keyword 'timeot'"),
        ({"timeout": -1}, "timeout must be zero or more"),
        ({"timeout": float("nan")}, "timeout must be zero or more"),
        ({"buffer_size": -1}, "buffer_size must be at least 0"),
        ({"history": [{"role": "user"}]}, "history must be of type Message"),
        ({"on_chunk": anyio.sleep}, "plain function"),
        ({"on_end": 3}, "on_end must be a function"),
        ({"model": "gpt"}, "PROVIDER:NAME"),
    ],
)
async def test_a_bad_keyword_is_refused_at_the_call(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        echo("a").stream("go", **options)


async def test_a_bare_stream_inside_a_run_has_ended_when_the_run_has():
    inner = Witness()

    async def relay(request):
        async for token in Talker().agent("inner", then=FOREVER).stream("go", **inner.hooks):
            yield token

    async with Agent("outer", model=FunctionModel(relay)).stream("go", buffer_size=1) as stream:
        await anext(stream)
    assert inner.check() == "cancelled"


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("scoped", [True, False])
async def test_cancelling_every_task_does_not_cut_on_end_short(scoped):
    entered, proceed, saved = asyncio.Event(), asyncio.Event(), []

    async def on_end(result):
        entered.set()
        await proceed.wait()
        with pytest.raises(TimeoutError):  # its own cancellations still work
            async with asyncio.timeout(0):
                await anyio.sleep_forever()
        saved.append(result.status)

    agent, before = echo("a"), asyncio.all_tasks()
    reading = agent.run("go", on_end=on_end) if scoped else agent.stream("go", on_end=on_end).wait()
    reader = asyncio.ensure_future(reading)
    await entered.wait()
    for task in asyncio.all_tasks() - before:
        task.cancel()
    await anyio.wait_all_tasks_blocked()
    proceed.set()
    await asyncio.wait([reader])
    assert (reader.cancelled(), saved) == (True, ["completed"])


async def test_every_chunk_goes_through_one_memory_object_stream(monkeypatch):
    sent, received = [], []
    send, receive = MemoryObjectSendStream.send_nowait, MemoryObjectReceiveStream.receive_nowait

    def send_nowait(self, item):
        sent.append((self, item))
        send(self, item)

    def receive_nowait(self):
        received.append(receive(self))
        return received[-1]

    monkeypatch.setattr(MemoryObjectSendStream, "send_nowait", send_nowait)
    monkeypatch.setattr(MemoryObjectReceiveStream, "receive_nowait", receive_nowait)
    talker, chunks = Talker(), []
    team = Team([talker.agent("a", 100), talker.agent("b", 100, eager=True)], "parallel")
    async for chunk in team.stream("go"):
        assert received[-1] is chunk
        chunks.append(chunk)
    assert sum(chunk.is_token for chunk in chunks) == 200
    assert [item for _, item in sent] == received == chunks
    assert len({id(stream) for stream, _ in sent}) == 1


async def test_usage_so_far_is_that_of_the_requests_that_have_ended():
    first = scripted("a", ["Hi", Usage(input_tokens=7, output_tokens=1)])
    stream = Team([first, scripted("b", ["x", FOREVER])]).stream("go")
    assert stream.usage == Usage()
    async with stream:
        await anyio.wait_all_tasks_blocked()
        assert stream.map(str).usage == Usage(input_tokens=7, output_tokens=1, requests=1)
    assert stream.usage == stream.result.usage and stream.usage.requests == 2


class Saver:
    async def __call__(self, chunk):
        raise AssertionError("it is never awaited")


async def save_lazily(chunk):
    yield


@pytest.mark.parametrize("on_chunk", [lambda chunk: Saver()(chunk), Saver(), save_lazily])
async def test_an_on_chunk_whose_work_nobody_would_await_fails_the_run(on_chunk):
    with pytest.raises(TypeError, match="on_chunk must be a plain function"):
        await echo("a").run("go", on_chunk=on_chunk)


async def test_an_on_chunk_may_return_a_task_that_it_started():
    saved = []

    async def save(chunk):
        saved.append(chunk.kind)

    async with anyio.create_task_group() as tasks:
        result = await echo("a").run("go", on_chunk=lambda chunk: tasks.start_soon(save, chunk))
    assert (result.status, len(saved)) == ("completed", 4)
