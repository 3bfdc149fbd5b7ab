"""A replica's durable runs: what requests do to them, and taking up those that nobody runs."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial

import anyio

from meshflow._journal.database import StorageError
from meshflow._journal.journal import Journal
from meshflow._journal.queue import NotNow, OpenQueue, QueueError, open_queue
from meshflow._journal.served import Conflict, ServedRuns, UnknownRun
from meshflow._journal.served_queries import ServedRun, Taken
from meshflow._nodes.options import RunOptions
from meshflow._util.task_group import TaskGroup
from meshflow.serve._config import Config
from meshflow.serve._durable.attempts import Launcher
from meshflow.serve._durable.following import Follower, Position
from meshflow.serve._durable.job import Job
from meshflow.serve._durable.runner import DurableRunner
from meshflow.serve._runs.replica import Replica, open_replica
from meshflow.serve._runs.responses import Following
from meshflow.serve._runs.runner import STOPPED, Runner, new_run_id
from meshflow.serve._web.bodies import RunRequest
from meshflow.serve._web.events import log_failure
from meshflow.serve._web.response import Write

SURVEY_SECONDS = 0.5
RETRY_SECONDS = 2
MEMORY_TTL = 3600


class DurableRuns:
    def __init__(
        self,
        config: Config,
        replica: Replica,
        served: ServedRuns,
        queue: OpenQueue | None,
        tasks: TaskGroup,
    ) -> None:
        self.served = served
        self._config = config
        self._replica = replica
        self._queue = queue
        self._tasks = tasks
        self._launcher = Launcher(config, replica, served, self._after_attempt)
        self._followers: set[Follower] = set()
        self._being_told: set[tuple[str, float]] = set()
        self._has_news = anyio.Event()

    # For requests

    async def start(self, wanted: RunRequest, options: RunOptions, owner: str) -> Runner | str:
        """Returns the runner of an attached run, or the id of a background one."""
        task, lease = wanted.task_for(self._config.node), self.served.new_lease(new_run_id())
        wanted.add_to(options)
        job = Job(task, tuple(options["history"]), tuple(options["files"]), options.get("timeout"))
        # Before anything is saved, since this finds fault with the options.
        stream = self._launcher.open(job, options, lease, answer_is_text=wanted.answer_is_text)
        if wanted.background and self._queue is not None:
            self._pass_on(await self.served.create(lease.run_id, owner, job.to_entries()))
            return lease.run_id
        with self._replica.place(lease.run_id):
            is_attached = not wanted.background
            taken = await self.served.create_and_take(
                lease, owner, job.to_entries(), is_attached=is_attached
            )
            terms = self._launcher.terms(lease, taken, is_attached=is_attached)
            runner = self._launcher.launch(stream, terms)
        return runner if is_attached else runner.id

    async def answer(self, run_id: str, verdicts: Mapping[str, object]) -> None:
        """The run goes on in the background."""
        self._pass_on(await self.served.answer(run_id, verdicts))

    async def answer_attached(
        self, run: ServedRun, verdicts: Mapping[str, object], *, answer_is_text: bool
    ) -> Runner:
        before = self._replica.runners.get(run.id)
        if before is not None and before.view.stream.result is not None:
            await before.ended.wait()  # a client may answer as soon as it has read of the pause
        options = await self._launcher.settings(run.owner, run.id)
        if self._replica.has(run.id):
            raise Conflict("the run is at work; answer again once it has paused")
        with self._replica.place(run.id):
            lease = self.served.new_lease(run.id)
            taken = await self.served.answer_and_take(lease, verdicts)
            self._has_news.set()
            return self._launcher.resume_attached(
                lease, taken, options, answer_is_text=answer_is_text
            )

    async def stop(self, run_id: str) -> None:
        with suppress(UnknownRun):
            run = await self.served.stop(run_id)
            if (runner := self._replica.runners.get(run_id)) is not None:
                runner.stop(STOPPED)
            self._pass_on(run)

    def events(self, run: ServedRun, at: Position) -> Following:
        is_ended_by_shutdown = run.is_attached or self._config.journal is None
        place = self._replica.follower(run.id if is_ended_by_shutdown else None)
        return Following(place, partial(self._follow, run, at))

    async def _follow(
        self, run: ServedRun, at: Position, until_shutdown: anyio.CancelScope, write: Write
    ) -> None:
        """It may end without a `done`, and the reader then connects again."""
        name = self._config.node.name
        self._followers.add(follower := Follower(self.served, self._replica.store, name, run, at))
        try:
            with until_shutdown, suppress(UnknownRun):
                await follower.follow(write)
        except StorageError as error:
            log_failure(f"following the run {run.id}", error)
        finally:
            self._followers.remove(follower)

    # For a worker

    async def work(self, until: Callable[[], Awaitable[object]]) -> None:
        async def until_suspended() -> None:
            await until()
            self._replica.shut_down()

        assert self._queue is not None
        await self._queue.work(self, self._config.max_runs, until_suspended)

    async def attempt(self, run_id: str) -> str:
        if not self._replica.room:
            raise NotNow("the worker is full, or is shutting down", 0.1)
        found = await self._take_up(run_id, by_worker=True)
        run = found if isinstance(found, ServedRun) else await found.wait_or_suspend()
        if run is None or not run.is_settled:
            return "due"
        return "ended" if run.has_ended else "paused"

    # Taking runs up

    async def _take_up(self, run_id: str, *, by_worker: bool) -> DurableRunner | ServedRun:
        """Returns the attempt, or the run if it needs none. Otherwise it raises `NotNow`."""
        if self._replica.has(run_id):
            raise NotNow("an earlier attempt is still ending", 1)
        try:
            with self._replica.place(run_id, is_limited=False):
                lease = self.served.new_lease(run_id)
                if isinstance(found := await self.served.take(lease), Taken):
                    self._look_again_for(run_id)
                    return await self._launcher.resume(lease, found, by_worker=by_worker)
        except Exception as error:  # the lease lapses, and that counts as one of the run's tries
            log_failure(f"taking up the run {run_id}", error)
        else:
            if found.is_settled:
                return found
            raise NotNow("another attempt has the run's lease", found.lease_left)
        raise NotNow("the run could not be taken up; the worker's log has the cause", RETRY_SECONDS)

    async def _take_up_if_free(self, run_id: str, is_limited: bool) -> None:
        if self._replica.room or not is_limited:
            with suppress(NotNow):
                await self._take_up(run_id, by_worker=False)

    def _after_attempt(self, runner: DurableRunner) -> None:
        if (run := runner.outcome) is not None and not run.is_settled:
            self._has_news.set()
        self._look_again_for(runner.id)

    def _look_again_for(self, run_id: str) -> None:
        if any(follower.run_id == run_id for follower in self._followers):
            self._has_news.set()

    def _pass_on(self, run: ServedRun) -> None:
        """After a change that may call for an attempt."""
        if self._queue is None or run.is_stopped:
            self._has_news.set()
        if self._queue is not None and run.untold_since is not None:
            self._tasks.start_soon(self._tell, self._queue, run, name="meshflow queueing")

    async def _tell(self, queue: OpenQueue, run: ServedRun) -> None:
        if (news := (run.id, run.untold_since or 0)) in self._being_told:
            return
        self._being_told.add(news)
        try:
            await queue.tell(run.id, is_stopped=run.is_stopped and not run.has_ended)
            await self.served.told(run)
        except (QueueError, StorageError) as error:  # a later survey finds it untold
            log_failure(f"queueing the run {run.id}", error)
            await anyio.sleep(RETRY_SECONDS)
        finally:
            self._being_told.remove(news)

    async def keep_surveying(self) -> None:
        is_failing = False
        while True:
            self._has_news = anyio.Event()
            try:
                await self._survey()
                is_failing = False
            except Exception as error:  # it would bring down every run
                if not is_failing:
                    log_failure("looking through the journal", error)
                is_failing = True
            with anyio.move_on_after(SURVEY_SECONDS):
                await self._has_news.wait()

    async def _survey(self) -> None:
        replica, followers = self._replica, list(self._followers)
        followed = list({follower.run_id for follower in followers})
        survey = await self.served.survey(followed, has_queue=self._queue is not None)
        runs = {run.id: run for run in survey.followed}
        for follower in followers:
            follower.update(runs.get(follower.run_id))
        for run in survey.stopped:
            if (runner := replica.runners.get(run.id)) is not None:
                runner.stop(STOPPED)
            elif run.can_be_taken:  # to end it, for which it need not wait its turn
                self._tasks.start_soon(self._take_up_if_free, run.id, False, name="meshflow ending")
        for run in [run for run in survey.unattended if not replica.has(run.id)][: replica.room]:
            self._tasks.start_soon(self._take_up_if_free, run.id, True, name="meshflow taking up")
        for run in survey.untold:
            self._pass_on(run)
        for run in survey.answered:
            self._pass_on(await self.served.wake(run.id))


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
            runs = DurableRuns(config, replica, served, queue, tasks)
            tasks.start_soon(runs.keep_surveying, name="meshflow survey")
            try:
                yield replica, runs
            finally:
                replica.shut_down()
                while replica.runners:  # the survey goes on, so that a stop still reaches them
                    await next(iter(replica.runners.values())).ended.wait()
                tasks.cancel_scope.cancel()
