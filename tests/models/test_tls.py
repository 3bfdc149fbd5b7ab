"""Real TLS with a local authority, on both kinds of connection."""

import contextlib
import gc
import itertools
import socket

import anyio
import pytest
import trustme
from anyio.abc import SocketAttribute

from meshflow import Agent, Connections, Usage
from meshflow.models import OpenAIChat
from tests.support.fakes import no_cycle_collector
from tests.support.server import HANG, Response, Server, answer
from tests.support.transports import on_both_kinds, presenting

pytestmark = [pytest.mark.anyio, on_both_kinds]


async def outcome(url, fast, **settings):
    async with Connections(fast=fast) as connections:
        agent = Agent("a", model=OpenAIChat("m", base_url=url, **settings))
        return await agent.stream_chunks("Hi", connections=connections).wait()


@pytest.mark.parametrize("fault", ["unable to get local issuer", "mismatch"])
async def test_a_bad_certificate_gets_no_request_and_no_retry(fast, fault, authority):
    context = presenting(authority, "other.test") if fault == "mismatch" else None
    with Server(answer("ok"), tls=context or presenting(trustme.CA())) as server:
        result = await outcome(server.url, fast)
        await server.wait_closed()
    assert "cannot connect" in str(result.error) and fault in str(result.error)
    assert (server.requests, server.connections, result.error.retryable) == ([], 1, False)
    assert result.usage.tokens == 0


async def test_a_certificate_is_checked_against_the_name_that_was_asked_for(fast, authority):
    with Server(answer("ok"), tls=presenting(authority, "localhost")) as server:
        by_name = await outcome(server.url.replace("127.0.0.1", "localhost"), fast)
        assert (by_name.status, (await outcome(server.url, fast)).status) == ("completed", "failed")


async def test_authorities_that_cannot_be_read_fail_only_https(fast, authority, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", "missing.pem")
    with Server(answer("ok")) as server:
        assert (await outcome(server.url, fast)).output == "ok"
        error = (await outcome(server.url.replace("http", "https"), fast)).error
    assert "certificate settings" in str(error) and "FileNotFoundError" in str(error)


@contextlib.asynccontextmanager
async def listening(handle):
    listener = await anyio.create_tcp_listener(local_host="127.0.0.1")
    async with listener, anyio.create_task_group() as tasks:
        tasks.start_soon(listener.serve, handle)
        yield listener.extra(SocketAttribute.local_port)
        tasks.cancel_scope.cancel()


@pytest.mark.parametrize("reply", [b"", b"HTTP/1.1 400 Bad Request\r\n\r\n"])
async def test_a_server_that_does_not_speak_tls_is_a_failure_to_connect(fast, reply, authority):
    async def handle(client):
        async with client:
            await client.receive()
            await client.send(reply)

    async with listening(handle) as port:
        result = await outcome(f"https://127.0.0.1:{port}", fast, max_retries=0)
    assert "cannot connect" in str(result.error) and result.usage == Usage(requests=1)


async def test_a_handshake_that_hangs_times_out_and_closes(fast, authority, monkeypatch):
    monkeypatch.setattr("meshflow.models._wire.model.TIMEOUT.connect", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent, no_cycle_collector():
        url = f"https://127.0.0.1:{silent.getsockname()[1]}"
        result = await outcome(url, fast, max_retries=0)
        with silent.accept()[0] as accepted:
            accepted.settimeout(10)
            while accepted.recv(4096):
                pass
    assert "cannot connect: the server did not answer in time" in str(result.error)


async def test_a_cancel_in_mid_handshake_closes_the_socket(fast, authority):
    greeted, closed = anyio.Event(), anyio.Event()

    async def handle(client):
        async with client:
            async for _ in client:
                greeted.set()
        closed.set()

    async with listening(handle) as port, Connections(fast=fast) as connections:
        agent = Agent("a", model=OpenAIChat("m", base_url=f"https://127.0.0.1:{port}"))
        with no_cycle_collector(), anyio.fail_after(10):
            async with agent.stream("Hi", connections=connections) as stream:
                await greeted.wait()
            await closed.wait()
    assert stream.result.status == "cancelled"


async def test_a_cancel_at_any_moment_of_a_handshake_leaves_no_socket(fast, authority):
    with Server(Response([HANG], None), tls=presenting(authority)) as server:
        agent = Agent("a", model=OpenAIChat("m", base_url=server.url))
        async with Connections(fast=fast) as connections:
            for ticks in itertools.count():
                async with agent.stream("Hi", connections=connections):
                    for _ in range(ticks):
                        await anyio.lowlevel.checkpoint()
                server.join()
                if server.requests:
                    break
    gc.collect()


async def test_a_proxys_tunnel_is_used_and_kept(fast, authority, monkeypatch):
    asked = []

    async def pump(source, sink):
        with contextlib.suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            async for data in source:
                await sink.send(data)

    async def tunnel(client):
        async with client, await anyio.connect_tcp("127.0.0.1", server.port) as target:
            asked.append((await client.receive()).split()[:2])
            await client.send(b"HTTP/1.1 200 OK\r\n\r\n")
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(pump, target, client)
                await pump(client, target)
                tasks.cancel_scope.cancel()

    with Server(answer("ok"), tls=presenting(authority)) as server:
        direct = Agent("a", model=OpenAIChat("m", base_url=server.url))
        async with listening(tunnel) as port, Connections(fast=fast) as connections:
            monkeypatch.setenv("no_proxy", "")
            monkeypatch.setenv("https_proxy", f"127.0.0.1:{port}")
            proxied = Agent("a", model=OpenAIChat("m", base_url=server.url))
            for agent in (direct, proxied, proxied, direct):
                assert (await agent.run("Hi", connections=connections)).output == "ok"
    assert (asked, server.connections) == ([[b"CONNECT", b"127.0.0.1:%d" % server.port]], 2)
