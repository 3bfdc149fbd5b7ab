"""What `TemporalQueue` passes to the SDK. `test_temporal` has the real server."""

import anyio
import pytest
from anyio.abc import SocketAttribute
from temporalio.client import Client, TLSConfig

from meshflow import MeshflowError
from meshflow._journal.queue import open_queue, queue_at
from meshflow.durable.temporal import TemporalQueue
from meshflow.serve import App
from meshflow.serve.redis import RedisStore
from tests.support.fakes import scripted


@pytest.mark.anyio
async def test_tls_and_the_key_are_passed_on_and_the_key_is_never_shown(journal, monkeypatch):
    tls, calls = TLSConfig(domain="temporal.test"), []
    queue = TemporalQueue(" 127.0.0.1:1/ ", namespace="shop\r\n", tls=tls)

    async def connect(address, **settings):
        calls.append((address, settings))
        raise RuntimeError(f"the key {settings['api_key']} is wrong")

    monkeypatch.setattr(Client, "connect", connect)
    monkeypatch.setenv("TEMPORAL_API_KEY", '"hunter2-hunter2"\n')
    app = App(scripted("a"), journal=journal, store=RedisStore("redis://127.0.0.1:1"), queue=queue)
    with pytest.raises(MeshflowError, match="is wrong") as caught:
        async with app.lifespan():
            pass
    assert calls == [
        ("127.0.0.1:1", {"namespace": "shop", "api_key": "hunter2-hunter2", "tls": tls})
    ]
    assert "hunter2" not in f"{caught.value} {caught.value.__context__}"


@pytest.mark.anyio
@pytest.mark.parametrize(("key", "start"), [("hunter2", b"\x16\x03"), ("", b"PRI * HTTP/2")])
async def test_a_key_turns_tls_on(monkeypatch, key, start):
    monkeypatch.setenv("TEMPORAL_API_KEY", key)
    received = []

    async def hang_up(connection):
        async with connection:
            received.append(await connection.receive())

    listener = await anyio.create_tcp_listener(local_host="127.0.0.1")
    async with listener, anyio.create_task_group() as tasks:
        tasks.start_soon(listener.serve, hang_up)
        queue = TemporalQueue(f"127.0.0.1:{listener.extra(SocketAttribute.local_port)}")
        with pytest.raises(MeshflowError, match="cannot be used"):
            async with open_queue(queue):
                pass
        tasks.cancel_scope.cancel()
    assert received[0].startswith(start)


def test_a_key_is_not_in_the_repr():
    assert "hunter2" not in repr(TemporalQueue("127.0.0.1:1", api_key="hunter2"))


def test_a_bad_setting_is_refused_by_name():
    with pytest.raises(ValueError, match="host:port"):
        TemporalQueue("localhost")
    with pytest.raises(ValueError, match="task_queue"):
        TemporalQueue("localhost:7233", task_queue=" ")
    with pytest.raises(TypeError, match="ssl"):
        TemporalQueue("localhost:7233", ssl=True)


def test_a_flag_changes_only_its_own_setting_of_an_apps_queue():
    queue = TemporalQueue("a:1", namespace="shop", task_queue="support")
    assert repr(queue_at(queue, "b:2", None)) == repr(queue).replace("a:1", "b:2")
    assert repr(queue_at(queue, None, "sales")) == repr(queue).replace("support", "sales")
