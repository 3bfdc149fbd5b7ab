"""Served Apps behind a balancer that knows no sessions, and the official A2A server."""

import itertools
import uuid
from contextlib import asynccontextmanager

import anyio
import httpx2
import pytest
from a2a.helpers import new_task_from_user_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCapabilities, AgentCard, AgentInterface, AgentSkill, Part
from starlette.applications import Starlette
from starlette.background import BackgroundTask
from starlette.responses import StreamingResponse
from starlette.routing import Route

from meshflow.durable import Journal
from meshflow.serve import App
from meshflow.serve.redis import RedisStore
from tests.serve.servers import in_thread
from tests.serve.shop import user_of

slow = pytest.mark.slow
SETUPS = [
    "memory",
    "sqlite",
    pytest.param("redis", marks=slow),
    pytest.param("postgres", marks=slow),
]
everywhere = pytest.mark.parametrize("where", SETUPS)
where_runs_pause = pytest.mark.parametrize("where", [*SETUPS[:2], SETUPS[3]])

# On trio, the official clients leave httpx2's generators to the collector.
lenient_with_generators = pytest.mark.filterwarnings("ignore:Async generator:ResourceWarning")


class Cluster:
    """With Redis it has two replicas, and each request goes to the other than the last."""

    def __init__(self, request, where, server, stack, storage, folder):
        self.ended, self.apps, self.replicas, self.journal = [], [], [], None
        self._request, self._where, self._server = request, where, server
        self._stack, self._storage, self._folder = stack, storage, folder

    def serve(self, node, *, answers=None, settings=None, **options):
        """The header `x-user` names the owner. `answers` are the users who may give verdicts."""

        async def on_end(result):
            self.ended.append(result)

        keywords = {"on_end": on_end, **(settings or {})}
        defaults = {
            "prepare": lambda request: {"owner": user_of(request), **keywords},
            "prepare_resume": lambda owner, run_id: keywords,
            "enable": ["a2a", "mcp"],
        }
        if answers is not None:
            defaults["may_answer"] = lambda request, owner, call: user_of(request) in answers
        location, prefix = None, uuid.uuid4().hex
        if self._where == "sqlite":
            location = self._folder / f"{prefix}.db"
        elif self._where == "postgres":
            location = self._request.getfixturevalue("postgres").new_location()
        is_shared = self._where in ("redis", "postgres")
        for _ in range(1 + is_shared):
            if location is not None:
                self.journal = defaults["journal"] = self._storage.enter_context(Journal(location))
            if is_shared:
                url = self._request.getfixturevalue("shared_redis").url
                defaults["store"] = RedisStore(url, prefix=prefix)
            self.apps.append(app := App(node, **defaults | options))
            self.replicas.append(self._stack.enter_context(in_thread(app, self._server)))
        self.http, self._ports = self.replicas[0], itertools.cycle(self.replicas)
        self.url = str(self.http.base_url).rstrip("/")
        return self

    def client(self, user="ann", **headers):
        async def balance(request):
            request.url = request.url.copy_with(port=next(self._ports).base_url.port)

        headers = {"x-user": user, **headers}
        hooks = {"request": [balance]}
        return httpx2.AsyncClient(headers=headers, event_hooks=hooks, timeout=20, trust_env=False)


def balancer(next_url):
    """A proxy for a browser, which sends each request to the server that `next_url` names."""

    async def forward(request):
        url = next_url().copy_with(
            raw_path=request.scope["raw_path"] + b"?" + request.scope["query_string"]
        )
        sent = httpx2.Request(
            request.method, url, headers=request.headers.raw, content=await request.body()
        )
        response = await client.send(sent, stream=True)
        close = BackgroundTask(response.aclose)
        return StreamingResponse(
            response.aiter_raw(), response.status_code, response.headers, background=close
        )

    @asynccontextmanager
    async def lifespan(app):
        async with client:
            yield

    client = httpx2.AsyncClient(
        limits=httpx2.Limits(max_keepalive_connections=0), timeout=None, trust_env=False
    )
    route = Route("/{path:path}", forward, methods=["GET", "POST", "PATCH", "DELETE"])
    return Starlette(routes=[route], lifespan=lifespan)


class Official(AgentExecutor):
    """An agent on the SDK's server. `work(self, updater, text)` does each of its turns."""

    def __init__(self, work):
        self.work, self.messages, self.cancelled, self.is_open = work, [], [], False

    async def execute(self, context, event_queue):
        self.messages.append(context.message)
        if context.current_task is None:
            await event_queue.enqueue_event(new_task_from_user_message(context.message))
        updater = TaskUpdater(event_queue, context.task_id, context.context_id)
        await updater.start_work()
        await self.work(self, updater, context.get_user_input())

    async def cancel(self, context, event_queue):
        self.cancelled.append(context.task_id)
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()

    async def wait(self):
        while not self.is_open:  # noqa: ASYNC110  (another thread opens it)
            await anyio.sleep(0.005)

    def app(self, *, streaming=True):
        card = AgentCard(
            name="official",
            description="It is for tests.",
            version="1",
            supported_interfaces=[
                AgentInterface(
                    url="http://localhost:1/rpc", protocol_binding="JSONRPC", protocol_version="1.0"
                )
            ],
            capabilities=AgentCapabilities(streaming=streaming),
            default_input_modes=["text/plain"],
            default_output_modes=["text/plain"],
            skills=[AgentSkill(id="s", name="s", description="s", tags=["s"])],
        )
        handler = DefaultRequestHandler(self, InMemoryTaskStore(), card)

        @asynccontextmanager
        async def lifespan(app):
            yield
            await handler.aclose()

        routes = [*create_agent_card_routes(card), *create_jsonrpc_routes(handler, "/rpc")]
        return Starlette(routes=routes, lifespan=lifespan)


async def write(updater, *tokens, begins=True):
    for number, text in enumerate(tokens):
        await updater.add_artifact([Part(text=text)], "a", append=bool(number) or not begins)
