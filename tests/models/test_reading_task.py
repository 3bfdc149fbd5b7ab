"""A reply is read in a task of its own, unless the user's code would then run there."""

import contextvars

import anyio
import httpx2
import pytest

from meshflow import Agent, Connections
from meshflow.middleware import Middleware
from meshflow.models import OpenAIChat
from tests.models.test_connections import agent
from tests.support.fakes import Outcome, live_tasks, no_cycle_collector
from tests.support.leaving import WAYS
from tests.support.server import HANG, Response, Server, answer, token
from tests.support.transports import on_both_kinds

pytestmark = pytest.mark.anyio

last_seen = contextvars.ContextVar("last seen", default=None)


async def test_an_emit_may_take_a_lock_that_its_middleware_releases():
    class TakingTheFloor:
        def __init__(self, emit):
            self.emit = emit

        def __getattr__(self, name):
            return getattr(self.emit, name)

        async def __call__(self, text):
            await floor.acquire()
            await self.emit(text)

    class OneAtATime(Middleware):
        async def model(self, ctx, request, emit, proceed):
            reply = await proceed(request, TakingTheFloor(emit))
            floor.release()
            return reply

    floor = anyio.Lock()
    with Server(answer("ok")) as server:
        assert (await agent(server).run("Hi", middleware=[OneAtATime()])).output == "ok"
    assert not floor.locked()


async def test_on_chunk_keeps_its_context_variables_from_a_token_to_the_nodes_end():
    def on_chunk(chunk):
        before[chunk.kind] = last_seen.get()
        last_seen.set(chunk.kind)

    before = {}
    with Server(answer("ok")) as server:
        await agent(server).run("Hi", on_chunk=on_chunk)
    assert (before["token"], before["node_end"]) == ("node_start", "token")


async def test_the_users_client_opens_and_closes_a_response_in_one_context():
    class Body(httpx2.AsyncByteStream):
        async def __aiter__(self):
            yield b"".join(answer("ok").steps)

        async def aclose(self):
            at_close.append(last_seen.get())

    def respond(request):
        last_seen.set("request")
        return httpx2.Response(200, stream=Body())

    at_close = []
    async with httpx2.AsyncClient(transport=httpx2.MockTransport(respond)) as client:
        model = OpenAIChat("m", base_url="http://model.test/v1", http_client=client)
        assert (await Agent("a", model=model).run("Hi")).output == "ok"
    assert at_close == ["request"]


@on_both_kinds
@pytest.mark.parametrize("count", [1, 2], ids=["connecting", "reading"])
@pytest.mark.parametrize("scoped", [True, False], ids=["scoped", "bare"])
@pytest.mark.parametrize(("anyio_backend", "leave"), WAYS)
async def test_leaving_stops_the_task_that_reads(leave, scoped, count, fast):
    """The other tests of leaving watch through `on_chunk`, and so have no such task."""
    outcome = Outcome()
    with Server(Response([token("x"), HANG])) as server, no_cycle_collector():
        async with Connections(fast=fast) as connections:
            node, before = agent(server), live_tasks()
            options = {"connections": connections, "on_end": outcome.on_end}
            seen, _ = await leave(lambda: node.stream_chunks("go", **options), count, scoped)
            await outcome.wait()
            await anyio.wait_all_tasks_blocked()
            assert live_tasks() <= before
            await server.wait_closed()
    result = outcome.result
    assert result.status == "cancelled"
    if any(chunk.is_token for chunk in seen):
        assert (result.outputs, result.usage.output_tokens) == ({"a": "x"}, 1)
