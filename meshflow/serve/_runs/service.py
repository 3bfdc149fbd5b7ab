"""What requests do to durable runs: start, answer and follow them."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from functools import partial

import anyio
from starlette.exceptions import HTTPException

from meshflow._engine.job import Job
from meshflow._journal.database import StorageError
from meshflow._journal.journal import Journal
from meshflow._journal.queue import open_queue
from meshflow._journal.served_queries import RunRow
from meshflow._nodes.options import RunOptions
from meshflow._util.task_group import TaskGroup
from meshflow.serve._config import Config
from meshflow.serve._durable.catching_up import catch_up, what_is_lacking
from meshflow.serve._durable.job import job_entries
from meshflow.serve._runs.arrears import keep_reporting
from meshflow.serve._runs.dispatcher import Dispatcher
from meshflow.serve._runs.follower import Follower, Position, SavedEvents
from meshflow.serve._runs.journal_table import Conflict, ServedRuns, UnknownRun
from meshflow.serve._runs.log import log_failure
from meshflow.serve._runs.replica import Replica, open_replica
from meshflow.serve._runs.responses import Following, Renderer, run_header
from meshflow.serve._runs.runner import SHUTTING_DOWN, Runner, new_run_id
from meshflow.serve._web.bodies import Answers
from meshflow.serve._web.response import Write

MEMORY_TTL = 3600
NEXT = "next"
"""The key of an entry."""


class DurableRuns:
    def __init__(
        self, config: Config, replica: Replica, served: ServedRuns, dispatcher: Dispatcher
    ) -> None:
        self.served = served
        self.dispatcher = dispatcher
        self._config = config
        self._replica = replica
        self._launcher = dispatcher.launcher
        self._saved = SavedEvents(served)

    async def start(
        self, job: Job, options: RunOptions, owner: str, background: bool
    ) -> Runner | str:
        lease = self.served.new_lease(new_run_id())
        stream = self._launcher.open(job, options, lease)
        if background and self._config.queue is not None:
            self.dispatcher.pass_on(await self.served.create(lease.run_id, owner, job_entries(job)))
            return lease.run_id
        with self._replica.place(lease.run_id):
            is_attached = not background
            taken = await self.served.create_and_take(
                lease, owner, job_entries(job), is_attached=is_attached
            )
            terms = self._launcher.terms(lease, taken, is_attached=is_attached)
            return self._launcher.launch(stream, terms)

    async def answer(self, run_id: str, verdicts: Mapping[str, object]) -> None:
        """The run goes on in the background."""
        self.dispatcher.pass_on(await self.served.answer(run_id, verdicts))

    async def answer_attached(
        self, run: RunRow, verdicts: Mapping[str, object], sent: Answers
    ) -> Runner | None:
        """Returns the next attempt, unless the run is going on without this client, or has."""
        if not verdicts:
            return None
        before = self._replica.runners.get(run.id)
        if before is not None and before.view.run.result is not None:
            await before.ended.wait()  # a client may answer as soon as it has read of the pause
        options = await self._launcher.settings(run.owner, run.id)
        if self._replica.room and not self._replica.has(run.id):
            with self._replica.place(run.id), suppress(Conflict):
                lease = self.served.new_lease(run.id)
                taken = await self.served.answer_and_take(lease, verdicts)
                self.dispatcher.look_again_for(run.id)
                return self._launcher.resume_attached(
                    lease, taken, options, answer_is_text=sent.answer_is_text
                )
        with suppress(Conflict):  # a repeat has overtaken this one
            await self.answer(run.id, verdicts)
        return None

    async def conclude(
        self, run: RunRow, verdicts: Mapping[str, object], sent: Answers, renderer: Renderer
    ) -> str:
        """Bring a run to its end, since its client has moved on. Returns what the client lacks."""
        texts: list[str] = []

        async def keep(text: str) -> None:
            texts.append(text)

        with suppress(UnknownRun):
            if verdicts:
                with suppress(Conflict):
                    await self.answer(run.id, verdicts)
            if not sent.gives_up:
                await self._until_settled(run.id)
            await self.dispatcher.stop(run.id)
            await self._until_settled(run.id)
            await what_is_lacking(self.served, renderer, sent, keep)
        return "".join(texts)

    async def next_run(self, sent: Answers) -> RunRow | None:
        """The run that the message beside these verdicts has started, if this is a repeat."""
        with suppress(UnknownRun):
            _, saved = await self.served.read(sent.run_id, NEXT)
            if saved is not None and saved["message_id"] == sent.message_id:
                return await self.served.find(saved["run_id"])
        return None

    async def note_next_run(self, sent: Answers, run_id: str) -> None:
        with suppress(UnknownRun, StorageError):  # the run has begun, and needs its response
            await self.served.put(
                sent.run_id, {NEXT: {"message_id": sent.message_id, "run_id": run_id}}
            )

    async def _until_settled(self, run_id: str) -> None:
        run = await self.served.find(run_id)
        place, following = self._replica.follower(None), self._follower(run, Position())
        with place as until_shutdown, until_shutdown, following as follower:
            return await follower.until_settled()
        raise HTTPException(503, SHUTTING_DOWN)

    @contextmanager
    def _follower(self, run: RunRow, at: Position) -> Iterator[Follower]:
        logs, name = self._replica.store, self._config.node.name
        self.dispatcher.followers.add(
            follower := Follower(self.served, self._saved, logs, name, run, at)
        )
        try:
            yield follower
        finally:
            self.dispatcher.followers.remove(follower)

    def events(self, run: RunRow, at: Position) -> Following:
        return self._following(run, at, Follower.follow, {})

    def catching_up(
        self, run: RunRow, sent: Answers, renderer: Renderer, headers: Mapping[str, str]
    ) -> Following:
        follow = partial(catch_up, self.served, renderer, sent)
        return self._following(run, Position(), follow, {**headers, **run_header(run.id)})

    def _following(
        self,
        run: RunRow,
        at: Position,
        follow: Callable[[Follower, Write], Awaitable[None]],
        headers: Mapping[str, str],
    ) -> Following:
        """It may end without a `done`, and the reader then connects again."""

        async def produce(until_shutdown: anyio.CancelScope, write: Write) -> None:
            try:
                with self._follower(run, at) as follower, until_shutdown, suppress(UnknownRun):
                    await follow(follower, write)
            except StorageError as error:
                log_failure(f"following the run {run.id}", error)

        is_ended_by_shutdown = run.is_attached or self._config.journal is None
        place = self._replica.follower(run.id if is_ended_by_shutdown else None)
        return Following(place, produce, headers)


@asynccontextmanager
async def open_durable_replica(config: Config) -> AsyncIterator[tuple[Replica, DurableRuns]]:
    async with AsyncExitStack() as stack:
        # These come before any task group, which would wrap a failure to start.
        journal = config.journal or stack.enter_context(Journal(":memory:", ttl=MEMORY_TTL))
        served = ServedRuns(journal, config.node.name)
        await served.create_tables()
        queue = None
        if config.queue is not None:
            queue = await stack.enter_async_context(open_queue(config.queue))
        opening = open_replica(config.node.name, config.store, config.max_runs)
        async with opening as replica, TaskGroup() as tasks:
            dispatcher = Dispatcher(config, replica, served, queue, tasks)
            tasks.start_soon(dispatcher.keep_polling, name="meshflow poll")
            if config.journal is not None and config.prepare_resume is not None:
                tasks.start_soon(keep_reporting, dispatcher.launcher, name="meshflow reports")
            if queue is not None:
                tasks.start_soon(dispatcher.keep_queued, name="meshflow queue check")
            try:
                yield replica, DurableRuns(config, replica, served, dispatcher)
            finally:
                replica.shut_down()
                while replica.runners:  # the poll goes on, so that a stop still reaches them
                    await next(iter(replica.runners.values())).ended.wait()
                tasks.cancel_scope.cancel()
