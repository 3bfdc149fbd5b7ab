"""The routes."""

from __future__ import annotations

import inspect
import json
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from typing import Any

import anyio
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from meshflow._data.chunks import StreamChunk
from meshflow._engine.stream import Stream
from meshflow._nodes.node import Node
from meshflow._nodes.options import RunOptions
from meshflow._util import checks
from meshflow._util.task_group import TaskGroup
from meshflow.serve._frontends import ag_ui
from meshflow.serve._page.route import page
from meshflow.serve._runs.memory import MemoryStore
from meshflow.serve._runs.replica import Replica, open_replica
from meshflow.serve._runs.runner import Event, Render, Runner
from meshflow.serve._runs.store import Record, Store, StoreError
from meshflow.serve._web.access import AccessPolicy
from meshflow.serve._web.bodies import RunRequest, read_json, whole_number
from meshflow.serve._web.events import log_failure, sse, to_line
from meshflow.serve._web.response import LiveResponse, Write

_RUN_ID = re.compile(r"[\w-]{24}", re.ASCII)


class RunSettings(RunOptions, total=False):
    """What an App's `prepare` returns: any keywords of a run, and its owner."""

    owner: str
    """Only requests with the same owner can read or stop the run."""


class App:
    """An ASGI app that serves `node`. If you mount it, give the outer app its `lifespan`.

    Args:
        node: What each request runs.
        prepare: Called with each request. It may raise an `HTTPException` to refuse it.
        store: Where run logs are kept. By default, a `MemoryStore`.
        token: A bearer token that every request but the page's must carry.
        allowed_hosts: Names to answer to beside loopback ones. With a token and none, any.
        allowed_origins: Other sites whose pages may call it.
        max_runs: Runs at once on this replica.
        max_body_bytes: The largest request, with its files in base64.
        background_timeout: The deadline of a background run, unless `prepare` gives a `timeout`.
    """

    def __init__(
        self,
        node: Node[Any],
        *,
        prepare: Callable[[Request], RunSettings | Awaitable[RunSettings]] | None = None,
        store: Store | None = None,
        token: str | None = None,
        allowed_hosts: Iterable[str] = (),
        allowed_origins: Iterable[str] = (),
        max_runs: int = 100,
        max_body_bytes: int = 4 * 2**20,
        background_timeout: float = 900,
    ) -> None:
        self._node = checks.instance("node", node, Node)  # type: ignore[type-abstract]
        self._store = checks.instance("store", store or MemoryStore(), Store)  # type: ignore[type-abstract]
        checks.function("prepare", prepare)
        checks.count("max_runs", max_runs, minimum=1)
        checks.count("max_body_bytes", max_body_bytes, minimum=1)
        checks.amount("background_timeout", background_timeout)
        self._prepare = prepare
        self._access = AccessPolicy(token, allowed_hosts, allowed_origins)
        self._max_runs = max_runs
        self._max_body_bytes = max_body_bytes
        self._background_timeout = background_timeout
        self._current: Replica | None = None
        self._starlette = Starlette(
            routes=[
                Route("/", page, methods=["GET"]),
                Route("/ag-ui", self._post_ag_ui, methods=["POST"]),
                Route("/runs", self._post_run, methods=["POST"]),
                Route("/runs/{id}", self._get_run, methods=["GET"]),
                Route("/runs/{id}", self._delete_run, methods=["DELETE"]),
                Route("/runs/{id}/events", self._get_events, methods=["GET"]),
            ],
            exception_handlers={HTTPException: _refusal, StoreError: _refusal},
            lifespan=self.lifespan,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope = dict(scope)
        if scope["type"] == "http" and scope["path"] != scope.get("root_path", "") + "/":
            scope["path"] = scope["path"].removesuffix("/") or "/"
        await self._starlette(scope, receive, send)

    @asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """The task group that the runs belong to. Leaving it stops them."""
        if self._current is not None:
            raise RuntimeError("this App's lifespan has been entered already")
        try:
            async with open_replica(self._node.name, self._store, self._max_runs) as self._current:
                yield
        finally:
            self._current = None

    @property
    def _replica(self) -> Replica:
        if self._current is None:
            raise RuntimeError("a mounted App needs its lifespan: FastAPI(lifespan=app.lifespan)")
        return self._current

    async def _post_run(self, request: Request) -> Response:
        settings = await self._settings(request)
        wanted = RunRequest.from_json(await read_json(request, self._max_body_bytes))
        return await self._start(wanted, settings, lambda stream: _as_sse)

    async def _post_ag_ui(self, request: Request) -> Response:
        settings = await self._settings(request)
        wanted, renderer = ag_ui.begin(await read_json(request, self._max_body_bytes))
        return await self._start(wanted, settings, renderer)

    async def _get_run(self, request: Request) -> Response:
        run_id, record = await self._find(request)
        return _json({"id": run_id, **json.loads(record.summary)})

    async def _delete_run(self, request: Request) -> Response:
        run_id, record = await self._find(request)
        if not record.finished:
            await self._replica.stop(run_id)
        return _json({"id": run_id}, 202)

    async def _get_events(self, request: Request) -> Response:
        run_id, record = await self._find(request)
        after = whole_number(request.headers.get("last-event-id", "").strip() or "0")
        if after is None or after > record.length:
            raise HTTPException(400, f"Last-Event-ID must be a position from 0 to {record.length}")
        if record.finished and after == record.length:
            return Response(status_code=204)  # which tells an EventSource not to come back
        return _Following(self._replica, run_id, after)

    async def _settings(self, request: Request) -> RunSettings:
        self._access.check(request)
        settings = {} if self._prepare is None else self._prepare(request)
        if inspect.isawaitable(settings):
            settings = await settings
        checks.instance("what prepare returns", settings, dict)
        checks.instance("owner", settings.get("owner", ""), str)
        return settings.copy()

    async def _find(self, request: Request) -> tuple[str, Record]:
        owner, run_id = (await self._settings(request)).get("owner", ""), request.path_params["id"]
        record = await self._replica.reader.look_up(run_id) if _RUN_ID.fullmatch(run_id) else None
        if record is None or record.owner != owner:
            raise HTTPException(404, "there is no such run")
        return run_id, record

    async def _start(
        self,
        wanted: RunRequest,
        settings: RunSettings,
        renderer: Callable[[Stream[StreamChunk]], Render],
    ) -> Response:
        owner = settings.pop("owner", "")
        if wanted.background and settings.get("timeout") is None:
            settings["timeout"] = self._background_timeout
        stream = wanted.open(self._node, settings)
        runner = await self._replica.start(stream, owner, attached=not wanted.background)
        headers = {"X-Run-Id": runner.id}
        if wanted.background:
            return _json({"id": runner.id}, 202, headers)
        return _Attached(runner, renderer(stream), headers)


class _Attached(LiveResponse):
    def __init__(self, runner: Runner, render: Render, headers: dict[str, str]) -> None:
        super().__init__(headers)
        self._runner = runner
        self._render = render

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            await self._runner.leave()

    async def _produce(self, write: Write) -> None:
        async with TaskGroup() as tasks:
            tasks.start_soon(self._leave_once_cancelled, name="meshflow leaving")
            await self._runner.relay(lambda events: write("".join(map(self._render, events))))
            tasks.cancel_scope.cancel()

    async def _leave_once_cancelled(self) -> None:
        """Hypercorn on trio shields its writes, so one to a stalled client may never return."""
        try:
            await anyio.sleep_forever()
        finally:
            await self._runner.leave()


class _Following(LiveResponse):
    def __init__(self, replica: Replica, run_id: str, after: int) -> None:
        super().__init__()
        self._replica = replica
        self._run_id = run_id
        self._after = after

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Nothing has been sent yet, so a refusal from here is still an ordinary response.
        with self._replica.follower(self._run_id) as self._follow:
            await super().__call__(scope, receive, send)

    async def _produce(self, write: Write) -> None:
        await self._follow(self._after, write)


def _as_sse(event: Event) -> str:
    position, _, line = event
    return sse(line, position)


def _json(data: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    safe = {"cache-control": "no-store", "x-content-type-options": "nosniff"}
    return Response(to_line(data), status, safe | (headers or {}), "application/json")


async def _refusal(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        log_failure("a request", error)
        error = HTTPException(503, "the run log is unavailable")
    return _json({"detail": error.detail}, error.status_code, dict(error.headers or {}))
