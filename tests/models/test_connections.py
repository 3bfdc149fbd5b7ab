"""Connections that runs share."""

import asyncio
import gc
import subprocess
import sys
import threading

import anyio
import httpx2
import pytest

from meshflow import Agent, Connections, Flow, ModelError, Team
from meshflow._http import pool
from meshflow._util.timings import timings
from meshflow.models import AnthropicMessages, Fallback, OpenAIChat
from tests.models.wire import block, stop
from tests.support.fakes import Witness, live_tasks, no_cycle_collector
from tests.support.leaving import WAYS
from tests.support.server import CUT, DONE, HANG, Response, Server, answer, refusal, token
from tests.support.transports import on_both_kinds, presenting


def agent(server, name="a", **settings):
    return Agent(name, model=OpenAIChat("m", base_url=server.url, max_retries=0, **settings))


def together(count):
    """Replies that wait until `count` requests have come, each on a connection of its own."""
    gate = threading.Barrier(count, timeout=10)
    return [lambda _: (gate.wait(), answer("ok"))[1]] * count


@pytest.mark.anyio
@on_both_kinds
async def test_successive_runs_make_one_handshake_and_the_block_closes_it(fast, authority):
    with Server(answer("ok"), tls=presenting(authority)) as server:
        async with Connections(fast=fast) as connections:
            for _ in range(20):
                assert (await agent(server).run("Hi", connections=connections)).output == "ok"
            assert (server.connections, server.open_connections) == (1, 1)
        server.join()


@pytest.mark.anyio
@on_both_kinds
async def test_a_connection_serves_whatever_names_a_model_of_its_server(fast, monkeypatch):
    def respond(request):
        said = Response([block(0, {"type": "text", "text": "ok"}), stop()])
        return said if request.path.endswith("/messages") else answer("ok")

    with Server(respond) as server, Server(answer("other")) as other:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        models = [
            "openai:m",
            OpenAIChat("n", base_url=server.url, api_key="another"),
            Fallback(AnthropicMessages("m", base_url=server.url), "openai:m"),
        ]

        @Flow
        async def flow(ctx, task):
            return await ctx.run(Team([agent(other, "b"), agent(server)]), task)

        async with Connections(fast=fast) as connections:
            for node in [*(Agent("a", model=model) for model in models), flow, flow]:
                assert (await node.run("Hi", connections=connections)).output == "ok"
    assert (server.connections, other.connections) == (1, 1)
    keys = [request.headers.get("authorization") for request in server.requests]
    assert keys == [None, "Bearer another", None, None, None]


@pytest.mark.anyio
@on_both_kinds
@pytest.mark.parametrize(
    "response",
    [
        refusal(500),
        Response([token("a"), CUT]),
        Response([b"data: ?\n\n"]),
        Response([token("a"), DONE, HANG]),
        Response([token("a"), DONE], 200, {"connection": "close"}),
    ],
    ids=["refused", "cut", "malformed", "unended", "told to"],
)
async def test_a_connection_that_is_in_doubt_closes_at_once(fast, response):
    with Server(response, answer("ok")) as server:
        async with Connections(fast=fast) as connections:
            await agent(server).stream_chunks("Hi", connections=connections).wait()
            await server.wait_closed()
            assert (await agent(server).run("Hi", connections=connections)).usage.requests == 1


@pytest.mark.anyio
@on_both_kinds
@pytest.mark.parametrize("scoped", [True, False], ids=["scoped", "bare"])
@pytest.mark.parametrize(("anyio_backend", "leave"), WAYS)
async def test_leaving_closes_that_runs_connection_and_no_other(leave, scoped, fast):
    with Server(Response([token("x"), token("y"), HANG])) as server, Server(answer("ok")) as warm:
        team = Team([agent(warm), agent(server, "b")])
        async with Connections(fast=fast) as connections:
            witness, before = Witness(), live_tasks()
            with no_cycle_collector():
                options = {"connections": connections, **witness.hooks}
                await leave(lambda: team.stream("go", **options), 5, scoped)
                await witness.wait()
                assert live_tasks() <= before
                await server.wait_closed()
            assert (witness.check(), warm.open_connections) == ("cancelled", 1)
        warm.join()


@pytest.mark.anyio
@on_both_kinds
@pytest.mark.parametrize("with_tls", [False, True])
async def test_a_connection_that_the_server_has_closed_costs_nothing(fast, with_tls, authority):
    with Server(answer("ok"), tls=presenting(authority) if with_tls else None) as server:
        async with Connections(fast=fast) as connections:
            await agent(server).run("Hi", connections=connections)
            server.hang_up()
            await server.wait_closed()
            usage = (await agent(server).run("Hi", connections=connections)).usage
    assert (usage.requests, usage.estimated, server.connections) == (1, False, 2)


@pytest.mark.anyio
@on_both_kinds
@pytest.mark.parametrize("with_tls", [False, True])
@pytest.mark.parametrize("headers", [{}, {"connection": "close"}], ids=["unannounced", "announced"])
async def test_a_request_on_a_new_socket_is_not_sent_twice(headers, fast, with_tls, authority):
    responses = Response(answer("ok").steps, headers=headers), Response([CUT], None), answer("ok")
    with Server(*responses, tls=presenting(authority) if with_tls else None) as server:
        async with Connections(fast=fast) as connections:
            await agent(server).run("Hi", connections=connections)
            server.hang_up()
            await server.wait_closed()
            with pytest.raises(ModelError, match="broke off"):
                await agent(server).run("Hi", connections=connections)
    assert len(server.requests) == 2


@pytest.mark.anyio
@on_both_kinds
async def test_idle_connections_are_limited_in_number_and_in_age(fast, monkeypatch):
    monkeypatch.setattr(pool, "MAX_IDLE", 2)
    with Server(*together(5)) as server, Server(answer("ok")) as other:
        team = Team([agent(server, f"a{n}") for n in range(5)], "parallel")
        async with Connections(fast=fast) as connections:
            await team.run("Hi", connections=connections)
            server.block_until(lambda: server.open_connections == 2)
            monkeypatch.setattr(timings, "idle_connection", 0)
            await agent(other).run("Hi", connections=connections)
            server.join()


@pytest.mark.anyio
@on_both_kinds
@pytest.mark.parametrize("way", ["exception", "scope"])
async def test_the_block_closes_its_connections_however_it_is_left(fast, way):
    with Server(*together(3)) as server:
        team = Team([agent(server, f"a{n}") for n in range(3)], "parallel")
        with anyio.CancelScope() as scope, pytest.raises(KeyError):
            async with Connections(fast=fast) as connections:
                await team.run("Hi", connections=connections)
                if way == "scope":
                    scope.cancel()
                    await anyio.sleep_forever()
                raise KeyError
        server.join()


@on_both_kinds
def test_asyncios_own_cancel_in_the_midst_of_closing_leaves_none_open_and_goes_on(fast):
    async def main():
        async with Connections(fast=fast) as connections:
            await team.run("Hi", connections=connections)
            asyncio.current_task().cancel()

    with Server(*together(3)) as server:
        team = Team([agent(server, f"a{n}") for n in range(3)], "parallel")
        with no_cycle_collector():
            with pytest.raises(asyncio.CancelledError):
                asyncio.run(main())
            server.join()
    gc.collect()


@pytest.mark.anyio
@on_both_kinds
async def test_a_run_that_outlives_the_block_goes_on_and_keeps_no_connection(fast):
    gate = threading.Event()
    with Server(Response([token("a"), gate, DONE]), answer("b")) as server:
        async with Connections(fast=fast) as connections:
            stream = Team([agent(server), agent(server, "b")]).stream("Hi", connections=connections)
            while not (await anext(stream)).is_token:
                pass
        gate.set()
        assert (await stream.wait()).outputs == {"a": "a", "b": "b"}
        server.join()


@pytest.mark.anyio
async def test_misuse_is_named():
    connections = Connections()
    with Server(answer("ok")) as server:
        for _ in range(2):  # before its block, and after
            with pytest.raises(RuntimeError, match="not open"):
                agent(server).stream("Hi", connections=connections)
            async with connections:
                with pytest.raises(RuntimeError, match="open already"):
                    await connections.__aenter__()
                with pytest.raises(RuntimeError, match="another event loop"):
                    await anyio.to_thread.run_sync(
                        lambda: agent(server).run_sync("Hi", connections=connections)
                    )
        with pytest.raises(TypeError, match="connections must be"):
            agent(server).stream("Hi", connections=True)
        with pytest.raises(TypeError, match="fast must be"):
            Connections(fast="no")
    assert not server.requests


def test_fast_without_its_extra_says_which(monkeypatch):
    monkeypatch.setitem(sys.modules, "httptools", None)
    with pytest.raises(ModuleNotFoundError, match=r"httptools.*`fast` extra"):
        Connections(fast=True)


@pytest.mark.anyio
@on_both_kinds
async def test_a_mock_of_httpx2_is_passed_by_only_on_request(fast, monkeypatch):
    async def mocked(self, request):
        return httpx2.Response(200, stream=httpx2.ByteStream(token("mock") + DONE))

    monkeypatch.setattr(httpx2.AsyncHTTPTransport, "handle_async_request", mocked)
    with Server(answer("real")) as server:
        async with Connections(fast=fast) as connections, httpx2.AsyncClient() as client:
            results = [
                await agent(server).run("Hi"),
                await agent(server, http_client=client).run("Hi", connections=connections),
                await agent(server).run("Hi", connections=connections),
            ]
    assert [result.output for result in results] == ["mock", "mock", "real" if fast else "mock"]


@pytest.mark.anyio
async def test_both_kinds_send_the_same_request():
    with Server(answer("ok")) as server:
        url = server.url.replace("//", "//m%C3%A9:p%40ss@") + "/a b/é?x=1 2"
        node = Agent("a", model=OpenAIChat("m", base_url=url, headers={"X-Title": "Mine"}))
        for fast in (False, True):
            async with Connections(fast=fast) as connections:
                await node.run("Hé" * 100_000, connections=connections)
    assert server.requests[0] == server.requests[1]


@pytest.mark.anyio
@on_both_kinds
async def test_a_refused_connection_says_so(fast):
    with Server() as server:
        pass
    async with Connections(fast=fast) as connections:
        with pytest.raises(ModelError, match="connection refused"):
            await agent(server).run("Hi", connections=connections)


FIRST_REQUESTS = """
import ssl, sys, threading, anyio
from meshflow import Agent, Connections, Team
from meshflow.models import OpenAIChat

def note(what):
    print(what, "on the loop" if threading.current_thread().name == "MainThread" else "aside")

sys.addaudithook(lambda name, args: args[:1] == ("httpcore2._api",) and note(name))
load = ssl.SSLContext.load_verify_locations
ssl.SSLContext.load_verify_locations = lambda *args: (note("authorities"), load(*args))

async def main():
    for url in sys.argv[2:]:
        print(url.partition(":")[0])
        model = OpenAIChat("m", base_url=url)
        await Team([Agent(f"a{n}", model=model) for n in range(5)], "parallel").run("Hi")

anyio.run(main, backend=sys.argv[1])
"""


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_first_requests_load_only_what_they_need_once_and_off_the_loop(backend, authority):
    with Server(answer("ok")) as plain, Server(answer("ok"), tls=presenting(authority)) as secure:
        command = [sys.executable, "-c", FIRST_REQUESTS, backend, plain.url, secure.url]
        printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed.splitlines() == ["http", "import aside", "https", "authorities aside"]
