"""The routes."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import attrs
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from meshflow._data.messages import Message
from meshflow._engine.job import Job
from meshflow._journal.database import StorageError
from meshflow._journal.journal import Journal
from meshflow._journal.queue import RunQueue
from meshflow._journal.served_queries import RunRow
from meshflow._nodes.node import Node, start
from meshflow._nodes.options import recorder_of
from meshflow._util import checks
from meshflow.serve._config import Config, MayAnswer, Prepare, PrepareResume, RunSettings
from meshflow.serve._durable.catching_up import NO_SUCH_RUN, gone
from meshflow.serve._durable.found import JournaledRun
from meshflow.serve._durable.verdicts import authorised_verdicts
from meshflow.serve._frontends import ag_ui, openai, vercel
from meshflow.serve._page import routes as page
from meshflow.serve._runs.found import FoundRun, LoggedRun
from meshflow.serve._runs.journal_table import Conflict, UnknownRun
from meshflow.serve._runs.log import log_failure
from meshflow.serve._runs.memory import MemoryStore
from meshflow.serve._runs.replica import Replica, open_replica
from meshflow.serve._runs.responses import (
    Attached,
    Renderer,
    as_sse,
    preceded,
    run_header,
)
from meshflow.serve._runs.retries import Listing, RefusedTasks, notes_of
from meshflow.serve._runs.runner import RUN_ID, SHUTTING_DOWN, Runner, new_run_id
from meshflow.serve._runs.service import DurableRuns, open_durable_replica
from meshflow.serve._runs.store import Store, StoreError
from meshflow.serve._runs.view import NOBODY_MAY_ANSWER, ClientView
from meshflow.serve._web.bodies import Answers, completed, read_job
from meshflow.serve._web.response import has_left, json_response
from meshflow.serve._web.uploads import Uploads


class App:
    """An ASGI app that serves `node`. If you mount it, give the outer app its `lifespan`.

    Args:
        node: What each request runs.
        prepare: Called with each request. It may raise an `HTTPException` to refuse it.
        store: Where run logs are kept. By default, a `MemoryStore`.
        token: A bearer token that every request must carry, but those for the page's files.
        allowed_hosts: Names to answer to beside loopback ones. With a token and none, any.
        allowed_origins: Other sites whose pages may call it.
        max_runs: Runs at once on this replica.
        max_body_bytes: The largest request, with its files in base64.
        background_timeout: The deadline of a background run, unless `prepare` gives a `timeout`.
        journal: Saves runs, so that they can pause, and background ones outlive the process.
        prepare_resume: Gives the settings of an attempt that no request has started, from the
            run's owner and id. A journal needs it beside `prepare`.
        may_answer: Given a request, the run's owner and a waiting call, returns `True` if that
            request may give the verdict. Without it nobody may.
        queue: A `TemporalQueue`, whose workers then run the background runs.
        debug: Show clients the text of exceptions.
        fast: As for `Connections`, which the App opens for its runs to share.
    """

    def __init__(
        self,
        node: Node[Any],
        *,
        prepare: Prepare | None = None,
        store: Store | None = None,
        token: str | None = None,
        allowed_hosts: Iterable[str] = (),
        allowed_origins: Iterable[str] = (),
        max_runs: int = 100,
        max_body_bytes: int = 4 * 2**20,
        background_timeout: float = 900,
        journal: Journal | None = None,
        prepare_resume: PrepareResume | None = None,
        may_answer: MayAnswer | None = None,
        queue: RunQueue | None = None,
        debug: bool = False,
        fast: bool = False,
    ) -> None:
        self._config = Config(
            node=node,
            prepare=prepare,
            store=store or MemoryStore(),
            token=token,
            allowed_hosts=checks.each("allowed_hosts", allowed_hosts, str),
            allowed_origins=checks.each("allowed_origins", allowed_origins, str),
            max_runs=max_runs,
            max_body_bytes=max_body_bytes,
            background_timeout=background_timeout,
            journal=journal,
            prepare_resume=prepare_resume,
            may_answer=may_answer,
            queue=queue,
            debug=debug,
            fast=fast,
        )
        self._current: Replica | None = None
        self._durable: DurableRuns | None = None
        self._uploads = Uploads()
        self._created = int(time.time())
        refused = (HTTPException, Conflict, UnknownRun, StoreError, StorageError)
        self._starlette = Starlette(
            routes=[
                Route("/", page.index, methods=["GET"]),
                Route("/_page/files/{name}", page.file, methods=["GET"]),
                Route("/node", self._get_node, methods=["GET"]),
                Route("/_page/markdown/{id}", self._get_markdown, methods=["GET"]),
                Route("/runs", self._post_run, methods=["POST"]),
                Route("/runs/{id}", self._get_run, methods=["GET"]),
                Route("/runs/{id}", self._delete_run, methods=["DELETE"]),
                Route("/runs/{id}/events", self._get_events, methods=["GET"]),
                Route("/runs/{id}/answers", self._post_answer, methods=["POST"]),
                Route("/ag-ui", self._post_ag_ui, methods=["POST"]),
                Route("/vercel", self._post_vercel, methods=["POST"]),
                Route("/v1/chat/completions", self._post_completion, methods=["POST"]),
                Route("/v1/models", self._get_models, methods=["GET"]),
            ],
            exception_handlers=dict.fromkeys(refused, _refusal),
            lifespan=self.lifespan,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope = dict(scope)
        if scope["type"] == "http" and scope["path"] != scope.get("root_path", "") + "/":
            scope["path"] = scope["path"].removesuffix("/") or "/"
        await self._starlette(scope, receive, send)

    @asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """The task group that the runs belong to. Leaving it stops them, or suspends them."""
        if self._current is not None:
            raise RuntimeError("this App's lifespan has been entered already")
        config = self._config
        config.check_models()
        try:
            async with config.connections:
                if config.is_durable:
                    async with open_durable_replica(config) as (self._current, self._durable):
                        yield
                else:
                    name = config.node.name
                    async with open_replica(name, config.store, config.max_runs) as self._current:
                        yield
        finally:
            self._current = self._durable = None

    @property
    def _replica(self) -> Replica:
        if self._current is None:
            raise RuntimeError("a mounted App needs its lifespan: FastAPI(lifespan=app.lifespan)")
        return self._current

    # Routes that start or resume a run

    async def _post_run(self, request: Request) -> Response:
        settings, data = await self._read(request)
        wanted, background = read_job(data)
        # A browser that has been reloaded meanwhile would never learn the id by which to stop it.
        if background and "origin" in request.headers and await has_left(request.receive):
            raise HTTPException(400, "the client has left")
        return await self._start(wanted, settings, lambda view: as_sse, {}, background)

    async def _post_answer(self, request: Request) -> Response:
        settings, data = await self._read(request)
        sent = Answers.from_json(request.path_params["id"], data)
        return await self._answer(request, settings, sent, None, {})

    async def _post_ag_ui(self, request: Request) -> Response:
        settings, data = await self._read(request, is_chat=True)
        wanted, renderer = ag_ui.begin(data, can_resume=self._config.is_durable)
        return await self._converse(request, settings, wanted, renderer, {})

    async def _post_vercel(self, request: Request) -> Response:
        settings, data = await self._read(request, is_chat=True)
        return await self._converse(request, settings, *vercel.begin(data), vercel.parts.HEADERS)

    async def _post_completion(self, request: Request) -> Response:
        settings, data = await self._read(request, is_chat=True)
        wanted, respond = openai.begin(data, self._config.node.name)
        settings["approve"] = settings.get("approve") or openai.deny
        refused = RefusedTasks(self._replica.store, settings.get("owner", ""))
        wanted = attrs.evolve(wanted, history=await refused.sift(wanted.history))
        # It can be neither paused nor resumed, so a journal would only cost time.
        runner = await self._start_plain(wanted, settings, could_pause=False, background=False)
        runner.on_refused_task = partial(refused.add, wanted.task or "", wanted.files)
        return respond(runner)

    async def _get_models(self, request: Request) -> Response:
        await self._config.settings_for(request)
        return json_response(openai.models(self._config.node.name, self._created))

    async def _read(self, request: Request, *, is_chat: bool = False) -> tuple[RunSettings, Any]:
        settings = await self._config.settings_for(request)
        limit = self._config.max_body_bytes
        return settings, await self._uploads.read_json(request, limit, is_chat=is_chat)

    async def _converse(
        self,
        request: Request,
        settings: RunSettings,
        wanted: Job | Answers,
        renderer: Renderer,
        headers: dict[str, str],
    ) -> Response:
        if isinstance(wanted, Answers):
            return await self._answer(request, settings, wanted, renderer, headers)
        return await self._start(wanted, settings, renderer, headers)

    async def _start(
        self,
        wanted: Job,
        settings: RunSettings,
        renderer: Renderer,
        headers: dict[str, str],
        background: bool = False,
    ) -> Response:
        if background and settings.get("timeout") is None:
            settings["timeout"] = self._config.background_timeout
        started: Runner | str
        replies = None
        if wanted.message_key:
            replies = Listing.under(
                self._replica.store, settings.get("owner", ""), wanted.message_key
            )
            if wanted.replaces:
                wanted = await self._after_dropped(wanted, replies)
        if self._durable is None:
            started = await self._start_plain(
                wanted, settings, could_pause=True, background=background
            )
        else:
            owner = settings.pop("owner", "")
            started = await self._durable.start(
                completed(wanted, self._config.node, settings), settings, owner, background
            )
        if isinstance(started, str):
            return _accepted(started)
        if background:
            return _accepted(started.id)
        started.on_first_call = None if replies is None else replies.add
        return Attached(started, renderer(started.view), headers)

    async def _after_dropped(self, wanted: Job, replies: Listing) -> Job:
        """The calls of the replies that the client has dropped must not be made again unawares."""
        runs = [await self._look_up(run_id) for run_id in await replies.items()]
        with self._replica.follower(None) as until_shutdown, until_shutdown:
            notes = await notes_of(filter(None, runs))
            earlier = [Message("user", wanted.task or ""), *notes] if notes else []
            return attrs.evolve(wanted, history=[*wanted.history, *earlier])
        raise HTTPException(503, SHUTTING_DOWN)

    async def _start_plain(
        self, wanted: Job, settings: RunSettings, *, could_pause: bool, background: bool
    ) -> Runner:
        owner, config, replica = settings.pop("owner", ""), self._config, self._replica
        run_id, job = new_run_id(), completed(wanted, config.node, settings)
        run = start(config.node, job, settings, recorder_of(settings, run_id, owner))
        view = ClientView(run, run_id, debug=config.debug, could_pause=could_pause)
        return await replica.start(view, owner, attached=not background)

    async def _answer(
        self,
        request: Request,
        settings: RunSettings,
        sent: Answers,
        renderer: Renderer | None,
        headers: dict[str, str],
    ) -> Response:
        """With `renderer`, the run's owner gets what follows."""
        config, durable, caller = self._config, self._durable, settings.get("owner", "")
        if durable is None or not (config.takes_answers or sent.gives_up):
            raise HTTPException(403, NOBODY_MAY_ANSWER)
        found = await JournaledRun.find(durable, sent.run_id)
        if renderer is not None and sent.then is not None:
            if found is None or found.owner != caller:
                return await self._start(sent.then(), settings, renderer, headers)
            return await self._move_on(request, durable, found.run, sent, renderer, headers)
        if found is None and renderer is not None and sent.must_end_well:
            return Response(gone(renderer, sent.run_id), 200, headers, "text/event-stream")
        if found is None:
            raise HTTPException(404, NO_SUCH_RUN)
        run = found.run
        renderer = renderer if caller == run.owner else None
        verdicts = await authorised_verdicts(
            config, durable.served, request, caller, run, sent.answers, only_pending=bool(renderer)
        )
        if renderer is None:
            await durable.answer(run.id, verdicts)
            return _accepted(run.id)
        runner = await durable.answer_attached(run, verdicts, sent)
        if runner is None:
            run = await durable.served.find(run.id)  # as the verdicts have left it
            return durable.catching_up(run, sent, renderer, headers)
        return Attached(runner, renderer(runner.view), headers)

    async def _move_on(
        self,
        request: Request,
        durable: DurableRuns,
        run: RunRow,
        sent: Answers,
        renderer: Renderer,
        headers: dict[str, str],
    ) -> Response:
        """The run's owner has sent a new message beside the verdicts."""
        assert sent.then is not None
        config, answers = self._config, [] if sent.gives_up else sent.answers
        verdicts = await authorised_verdicts(
            config, durable.served, request, run.owner, run, answers, only_pending=True
        )
        renderer = preceded(await durable.conclude(run, verdicts, sent, renderer), renderer)
        if (started := await durable.next_run(sent)) is not None:
            repeat = attrs.evolve(sent, run_id=started.id, then=None)
            return durable.catching_up(started, repeat, renderer, headers)
        settings = await config.settings_for(request)  # its history may have grown meanwhile
        response = await self._start(sent.then(), settings, renderer, headers)
        await durable.note_next_run(sent, response.headers["x-run-id"])
        return response

    # The page's own routes

    async def _get_node(self, request: Request) -> Response:
        settings = await self._config.settings_for(request)
        return json_response(page.describe_node(self._config, settings.get("owner", "")))

    async def _get_markdown(self, request: Request) -> Response:
        run = await (await self._find(request)).describe()
        return json_response(await page.render_markdown(run["output"]))

    # Routes for the owner of a run

    async def _get_run(self, request: Request) -> Response:
        return json_response(await (await self._find(request)).describe())

    async def _delete_run(self, request: Request) -> Response:
        await (await self._find(request)).stop()
        return json_response({"id": request.path_params["id"]}, 202)

    async def _get_events(self, request: Request) -> Response:
        run = await self._find(request)
        # A 204 tells an EventSource not to come back.
        return run.events(request.headers.get("last-event-id", "").strip()) or Response(None, 204)

    async def _find(self, request: Request) -> FoundRun:
        settings = await self._config.settings_for(request)
        found = await self._look_up(request.path_params["id"])
        if found is None or found.owner != settings.get("owner", ""):
            raise HTTPException(404, NO_SUCH_RUN)
        return found

    async def _look_up(self, run_id: str) -> FoundRun | None:
        found: FoundRun | None = None
        if self._durable is not None:
            found = await JournaledRun.find(self._durable, run_id)
        if found is None and RUN_ID.fullmatch(run_id):
            record = await self._replica.reader.look_up(run_id)
            found = None if record is None else LoggedRun(run_id, record, self._replica)
        return found


def _accepted(run_id: str) -> Response:
    return json_response({"id": run_id}, 202, run_header(run_id))


async def _refusal(request: Request, error: Exception) -> Response:
    if isinstance(error, Conflict):
        error = HTTPException(409, str(error))
    elif isinstance(error, UnknownRun):  # it has been forgotten just now
        error = HTTPException(404, NO_SUCH_RUN)
    elif not isinstance(error, HTTPException):
        log_failure("a request", error)
        what = "run log" if isinstance(error, StoreError) else "journal"
        error = HTTPException(503, f"the {what} is unavailable")
    if request.scope["path"].removeprefix(request.scope.get("root_path", "")).startswith("/v1/"):
        return openai.refusal(error)
    return json_response({"detail": error.detail}, error.status_code, error.headers)


# A public class hides these members from users, so the command gets at them through here.


def config_of(app: App) -> Config:
    return app._config


def configure(app: App, **changes: Any) -> None:
    """Before its lifespan. Raises `ValueError` if the settings then do not fit together."""
    app._config = attrs.evolve(app._config, **changes)


async def work(app: App, until: Callable[[], Awaitable[object]]) -> None:
    """Run the attempts that the App's queue hands out, until `until` returns."""
    async with app.lifespan():
        assert app._durable is not None
        await app._durable.dispatcher.work(until)
