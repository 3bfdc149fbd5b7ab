"""When connections are reused, limited and closed."""

import asyncio
import gc
import gzip
import itertools
import threading
import weakref

import anyio
import httpx2
import pytest

from meshflow import Agent, Budget, BudgetExceeded, ModelError, Team
from meshflow._http.sse import EventSplitter
from meshflow.middleware import Middleware
from meshflow.models import OpenAIChat
from meshflow.models._wire.concurrency import Spool
from tests.support.server import CUT, DONE, HANG, Response, Server, answer, delta, refusal, token
from tests.support.sinks import Through
from tests.support.transports import on_every_transport

pytestmark = on_every_transport


def agents(count, server, **settings):
    model = OpenAIChat("m", base_url=server.url, **settings)
    return [Agent(f"a{n}", model=model) for n in range(count)]


@pytest.mark.anyio
async def test_a_run_reuses_its_connection_and_then_closes_it():
    with Server(answer("ok")) as server:
        await Team(agents(3, server)).run("Hi")
        server.join()
    assert (len(server.requests), server.connections) == (3, 1)


@pytest.mark.anyio
async def test_a_kept_connection_that_the_server_drops_costs_a_request_but_no_retry():
    with Server(answer("one"), Response([], None), answer("two")) as server:
        result = await Team(agents(2, server, max_retries=0)).run("Hi")
    assert (result.output, result.usage.requests, result.usage.estimated) == ("two", 3, False)


@pytest.mark.anyio
async def test_a_request_that_is_sent_again_needs_room_in_the_budget():
    with Server(answer("one"), Response([], None), answer("two")) as server:
        with pytest.raises(BudgetExceeded):
            await Team(agents(2, server, max_retries=0)).run("Hi", budget=Budget(requests=2))
        assert len(server.requests) == 2


@pytest.mark.anyio
async def test_a_request_is_sent_again_once_however_many_connections_are_stale():
    gate = threading.Barrier(3, timeout=10)
    with Server(*[lambda _: (gate.wait(), answer("ok"))[1]] * 3, Response([], None)) as server:
        last, *first = agents(4, server, max_retries=0)
        result = await Team([Team(first, "parallel"), last]).stream("Hi").wait()
    assert (result.status, result.usage.requests, len(server.requests)) == ("failed", 5, 5)


@pytest.mark.anyio
@pytest.mark.parametrize(
    "response",
    [
        Response([token("a"), HANG]),
        Response(itertools.repeat(token("a"))),
        Response([gzip.compress(token("a") * 999), HANG], 200, {"content-encoding": "gzip"}),
    ],
    ids=["waiting", "flooding", "compressed"],
)
async def test_leaving_in_mid_reply_closes_the_socket_and_every_generator(response):
    with Server(response) as server:
        async with agents(1, server)[0].stream("Hi") as stream:
            assert await anext(stream) == "a"
        server.join()
    assert stream.result.usage.estimated
    del stream
    gc.collect()  # trio warns here of a generator that was left suspended


@pytest.mark.anyio
async def test_a_cancel_at_any_moment_of_connecting_leaves_no_socket():
    with Server(Response([HANG], None)) as server:
        [agent] = agents(1, server)
        for ticks in itertools.count():
            async with agent.stream("Hi"):
                for _ in range(ticks):
                    await anyio.lowlevel.checkpoint()
            server.join()
            if len(server.requests) >= 3:
                break
    gc.collect()


@pytest.mark.anyio
@pytest.mark.parametrize(
    "response",
    [
        answer("a"),
        refusal(429),
        Response([token("a"), DONE, HANG]),
        Response([b"data: ?\n\n", HANG]),
    ],
)
async def test_your_own_small_pool_is_released_on_every_exit_and_left_open(response):
    with Server(*[response] * 3, answer("ok")) as server:
        limits = httpx2.Limits(max_connections=2)
        async with httpx2.AsyncClient(limits=limits, headers={"x-mine": "yes"}) as client:
            members = agents(3, server, http_client=client, max_retries=0, stall_timeout=5)
            team = Team(members, "parallel", on_error="continue")
            async with team.stream("Hi") as stream:
                await stream.wait()
            assert (await members[0].run("Hi")).output == "ok"
    assert [request.headers["x-mine"] for request in server.requests] == ["yes"] * 4


@pytest.mark.anyio
async def test_max_concurrency_holds_across_runs():
    gate = threading.Event()
    with Server(Response([token("a"), gate, DONE])) as server:
        [agent] = agents(1, server, max_concurrency=2)
        async with agent.stream("1") as one, agent.stream("2") as two:
            assert [await anext(one), await anext(two)] == ["a", "a"]
            async with agent.stream("3") as three:
                await anyio.wait_all_tasks_blocked()
                assert server.open_connections == 2
                one.cancel()
                assert await anext(three) == "a"


def test_a_limited_model_serves_one_loop_after_another_and_keeps_none_alive():
    loops = []

    async def run():
        loops.append(weakref.ref(asyncio.get_running_loop()))
        await team.run("Hi")

    with Server(answer("ok")) as server:
        team = Team(agents(3, server, max_concurrency=1), "parallel")
        asyncio.run(run())
        anyio.run(team.run, "Hi", backend="trio")
        asyncio.run(run())
    gc.collect()
    assert len(server.requests) == 9
    assert loops[0]() is None


@pytest.mark.anyio
@pytest.mark.parametrize("members", [1, 3])
async def test_a_reader_may_ask_the_limited_model_that_it_is_reading(members):
    with Server(answer(*"x" * 300)) as server:
        titler, *writers = agents(members + 1, server, max_concurrency=1)
        titles = []
        async with Team(writers, "parallel").stream("Hi", timeout=20) as stream:
            async for chunk in stream:
                if chunk.is_token and not titles:
                    titles.append((await titler.run("A title?", timeout=20)).output)
    assert {*titles, *stream.result.outputs.values()} == {"x" * 300}
    assert (stream.result.status, stream.usage.output_tokens) == ("completed", 300 * members)


@pytest.mark.anyio
async def test_middleware_may_ask_the_limited_model_whose_text_it_is_holding():
    class Check(Middleware):
        async def model(self, ctx, request, emit, proceed):
            async def check(text):
                return (await ctx.run(judge, text)).output if text == "?" else text

            return await proceed(request, Through(emit, check))

    with Server(answer("?", *"x" * 300), answer("ok")) as server:
        writer, judge = agents(2, server, max_concurrency=1)
        result = await writer.run("Hi", middleware=[Check()], timeout=20)
    assert result.output == "ok" + "x" * 300


@pytest.mark.anyio
async def test_a_limited_model_keeps_all_the_text_that_a_budget_paid_for():
    with Server(Response([token("a") * 1000, HANG])) as server:
        team = Team(agents(2, server, max_concurrency=1), "parallel")
        result = await team.stream("Hi", budget=Budget(tokens=50)).wait()
    assert len("".join(result.outputs.values())) == result.usage.output_tokens == 47


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("ending", "cause"),
    [
        ([CUT], "broke off"),
        ([HANG], "stalled"),
        ([b":" * 999 + b"\n"] * 500, "raise max_concurrency"),
    ],
    ids=["cut", "stalled", "flood"],
)
async def test_a_request_that_fails_while_its_reader_is_away_frees_its_place(
    ending, cause, monkeypatch
):
    monkeypatch.setattr("meshflow.models._wire.concurrency.MAX_SPOOLED_BYTES", 100_000)
    with Server(Response([token("a") * 200, *ending]), answer("ok")) as server:
        first, second = agents(2, server, max_concurrency=1, stall_timeout=0.5)
        async with first.stream_chunks("Hi", buffer_size=2) as stream:
            while not (await anext(stream)).is_token:
                pass
            assert (await second.run("Hi", timeout=20)).output == "ok"
            result = await stream.wait()
        await server.wait_closed()
    assert result.outputs == {"a0": "a" * 200} and cause in str(result.fatal_error)


@pytest.mark.anyio
async def test_leaving_while_a_response_is_read_ahead_closes_its_socket(monkeypatch):
    async def spy(self, spooled):
        reading.set()
        await read_into(self, spooled)

    reading, read_into = anyio.Event(), Spool._read_into
    monkeypatch.setattr(Spool, "_read_into", spy)
    with Server(Response([token("a") * 200, HANG])) as server:
        team = Team(agents(2, server, max_concurrency=1), "parallel")
        async with team.stream("Hi", buffer_size=8) as stream:
            await reading.wait()
        server.join()
    assert (stream.usage.requests, stream.usage.output_tokens) == (1, 6)
    del stream
    gc.collect()


@pytest.mark.anyio
@pytest.mark.parametrize(
    "filler",
    [b":\n", token(""), delta(tool_calls=[{"function": {"name": "f", "arguments": "x"}}])],
    ids=["comments", "empty deltas", "arguments"],
)
async def test_other_tasks_run_while_a_compressed_body_yields_no_text(filler, monkeypatch):
    fed, bytes_between_turns = [0], []
    feed = EventSplitter.feed

    def counting(self, chunk):
        fed[0] += len(chunk)
        return feed(self, chunk)

    async def take_turns():
        while True:
            bytes_between_turns.append(fed[0])
            fed[0] = 0
            await anyio.lowlevel.checkpoint()

    monkeypatch.setattr(EventSplitter, "feed", counting)
    body = gzip.compress(filler * (2**20 // len(filler)) + token("a") + DONE)
    with Server(Response([body], 200, {"content-encoding": "gzip"})) as server:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(take_turns)
            async with agents(1, server)[0].stream("Hi") as stream:
                assert await anext(stream) == "a"
            tasks.cancel_scope.cancel()
    assert 0 < max(bytes_between_turns) <= 2**16


@pytest.mark.filterwarnings("ignore::ResourceWarning")  # the first loop's socket cannot be closed
@pytest.mark.parametrize(
    "backends", [("asyncio", "asyncio"), ("asyncio", "trio"), ("trio", "asyncio")]
)
def test_your_own_client_under_a_second_loop_says_what_to_do(backends):
    with Server(answer("ok")) as server:
        [agent] = agents(1, server, http_client=httpx2.AsyncClient())
        anyio.run(agent.run, "Hi", backend=backends[0])
        with pytest.raises(ModelError, match=r"another event loop.*within the loop"):
            anyio.run(agent.run, "Hi", backend=backends[1])
    del agent
    gc.collect()


@pytest.mark.anyio
async def test_your_own_client_that_is_closed_says_so():
    async with httpx2.AsyncClient() as client:
        model = OpenAIChat("m", base_url="http://127.0.0.1:1", http_client=client)
    with pytest.raises(ModelError, match="http_client is closed"):
        await Agent("a", model=model).run("Hi")
