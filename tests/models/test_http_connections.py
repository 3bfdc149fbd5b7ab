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

from meshflow import Agent, ModelError, Team
from meshflow.models import OpenAIChat
from tests.support.server import DONE, HANG, Response, Server, answer, refusal, token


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
async def test_a_kept_connection_that_the_server_drops_costs_no_retry():
    with Server(answer("one"), Response([], None), answer("two")) as server:
        result = await Team(agents(2, server, max_retries=0)).run("Hi")
    assert (result.output, result.usage.requests, result.usage.estimated) == ("two", 2, False)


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
async def test_an_unusable_proxy_setting_is_named_but_not_quoted(monkeypatch):
    monkeypatch.setenv("https_proxy", "gopher://me:SECRET@127.0.0.1")
    with Server(answer("ok")) as server, pytest.raises(ModelError, match="proxy") as caught:
        await agents(1, server)[0].run("Hi")
    assert "SECRET" not in str(caught.value)


@pytest.mark.anyio
async def test_a_proxy_in_the_environment_is_used(monkeypatch):
    with Server(answer("direct")) as server, Server(answer("proxied")) as proxy:
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/v1"))
        result = await Agent("a", model=OpenAIChat("m", base_url=server.url)).run("go")
    assert result.output == "proxied"
