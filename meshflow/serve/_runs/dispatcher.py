"""What a process does for durable runs unasked: it takes them up, stops them and queues them."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio

from meshflow._journal.database import StorageError
from meshflow._journal.queue import NotNow, OpenQueue, QueueError
from meshflow._journal.served_queries import ROWS_AT_ONCE, Forgotten, RunRow, Taken
from meshflow._util.task_group import TaskGroup
from meshflow._util.timings import timings
from meshflow.serve._config import Config
from meshflow.serve._durable.runner import DurableRunner, log_id
from meshflow.serve._durable.suspects import Trials, is_suspect
from meshflow.serve._runs.attempts import MAX_TRIES, Launcher, periods_to_wait
from meshflow.serve._runs.follower import Follower
from meshflow.serve._runs.journal_table import ServedRuns, UnknownRun
from meshflow.serve._runs.log import log_failure, logger
from meshflow.serve._runs.replica import Replica
from meshflow.serve._runs.runner import STOPPED
from meshflow.serve._runs.store import with_retries


class Dispatcher:
    def __init__(
        self,
        config: Config,
        replica: Replica,
        served: ServedRuns,
        queue: OpenQueue | None,
        tasks: TaskGroup,
    ) -> None:
        self.launcher = Launcher(config, replica, served, self._after_attempt)
        self.followers: set[Follower] = set()
        """Each poll brings them up to date."""
        self._config = config
        self._replica = replica
        self._served = served
        self._queue = queue
        self._tasks = tasks
        self._trials = Trials(served, replica)
        self._being_told: set[tuple[str, float]] = set()
        self._is_clearing = False
        self._has_news = anyio.Event()

    async def stop(self, run_id: str) -> None:
        with suppress(UnknownRun):
            run = await self._served.stop(run_id)
            if (runner := self._replica.runners.get(run_id)) is not None:
                runner.stop(STOPPED)
            self.pass_on(run)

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
        run: RunRow | None
        if isinstance(found := await self._take_up(run_id, by_worker=True), RunRow):
            run = found
        else:
            await found.ended.wait()
            if found.is_forgotten:
                return "ended"
            run = found.outcome
        if run is None or not run.is_settled:
            return "due"
        return "ended" if run.has_ended else "paused"

    # Taking runs up

    async def _take_up(self, run_id: str, *, by_worker: bool) -> DurableRunner | RunRow:
        """Returns the attempt, or the run if it needs none. Otherwise it raises `NotNow`."""
        if self._replica.has(run_id):
            raise NotNow("an earlier attempt is still at work", timings.retry)
        try:
            with self._replica.place(run_id, is_limited=False):
                return await self._take_and_launch(run_id, by_worker)
        except NotNow:
            raise
        except UnknownRun as error:
            # It may be that this worker has the wrong journal or node, so the run is not given up.
            logger.error("%s", error)
            raise NotNow("the worker's journal has no such run of its node", 30) from None
        except Exception as error:  # it would bring down every other run
            log_failure(f"taking up the run {run_id}", error)
            raise NotNow("the journal cannot be used", timings.retry) from None

    async def _take_and_launch(self, run_id: str, by_worker: bool) -> DurableRunner | RunRow:
        run = await self._served.find(run_id)
        if not self._trials.admit(run):
            raise NotNow("another run is being tried alone, since it may crash", timings.poll)
        try:
            found = await self._launch(run_id, by_worker)
        except BaseException:
            self._trials.dismiss(run)
            raise
        if isinstance(found, RunRow):
            self._trials.dismiss(run)
        elif is_suspect(run):
            self._tasks.start_soon(self._trials.watch, run, found, name="meshflow trial")
        return found

    async def _launch(self, run_id: str, by_worker: bool) -> DurableRunner | RunRow:
        lease = self._served.new_lease(run_id)
        if not isinstance(found := await self._served.take(lease), Taken):
            if found.is_settled:
                return found
            seconds = min(found.lease_left, self._served.lease_seconds)  # the clock may be wrong
            raise NotNow("another attempt has the run's lease", seconds)
        self.look_again_for(run_id)
        try:
            if found.tries == MAX_TRIES + 1 and found.run.has_crashed:
                await self._served.acquit_others(run_id)
            return await self.launcher.resume(lease, found, by_worker=by_worker)
        except Exception as error:
            log_failure(f"taking up the run {run_id}", error)
        seconds = await self._served.postpone(lease, periods_to_wait(found))
        raise NotNow("the attempt could not begin; the worker's log has the cause", seconds)

    async def _take_up_if_free(self, run_id: str, is_limited: bool) -> None:
        if self._replica.room or not is_limited:
            with suppress(NotNow):
                await self._take_up(run_id, by_worker=False)

    def _after_attempt(self, runner: DurableRunner) -> None:
        if (run := runner.outcome) is not None and not run.is_settled:
            self._has_news.set()
        self.look_again_for(runner.id)

    def look_again_for(self, run_id: str) -> None:
        if any(follower.run_id == run_id for follower in self.followers):
            self._has_news.set()

    def pass_on(self, run: RunRow) -> None:
        """After a change that may call for an attempt."""
        if self._queue is None or run.is_stopped:
            self._has_news.set()
        self._tell_soon(run)

    def _tell_soon(self, run: RunRow) -> None:
        if self._queue is not None and run.notify_pending_since is not None:
            self._tasks.start_soon(self._tell, self._queue, run, name="meshflow queueing")

    async def _tell(self, queue: OpenQueue, run: RunRow) -> None:
        if (news := (run.id, run.notify_pending_since or 0)) in self._being_told:
            return
        self._being_told.add(news)
        try:
            await queue.tell(run.id, is_stopped=run.is_stopped and not run.has_ended)
            await self._served.notified(run)
        except (QueueError, StorageError) as error:  # a later poll finds it untold
            log_failure(f"queueing the run {run.id}", error)
            await anyio.sleep(timings.retry)
        finally:
            self._being_told.remove(news)

    async def keep_queued(self) -> None:
        """Queue again the waiting runs that the queue has lost, some in each lease period."""
        assert self._queue is not None
        after = -1
        while True:
            await anyio.sleep(max(self._served.lease_seconds, timings.retry))
            try:
                runs = await self._served.waiting_for_worker(after)
                for run in runs:
                    await self._queue.ensure(run.id)
                after = runs[-1].serial if len(runs) == ROWS_AT_ONCE else -1
            except Exception as error:  # it would bring down every run
                log_failure("checking the queue", error)

    async def _clear(self, runs: list[Forgotten]) -> None:
        """Delete what is left of forgotten runs outside the journal."""
        try:
            for run in runs:
                for attempt in range(1, run.attempts + 1):
                    await with_retries(self._replica.store.delete, log_id(run.id, attempt))
                if self._queue is not None:
                    await self._queue.drop(run.id)
                await self._served.cleared(run)
        except Exception as error:  # a later poll finds them again
            log_failure("clearing up after a forgotten run", error)
            await anyio.sleep(timings.retry)
        finally:
            self._is_clearing = False

    async def keep_polling(self) -> None:
        is_failing = False
        while True:
            self._has_news = anyio.Event()
            try:
                await self._poll()
                is_failing = False
            except Exception as error:  # it would bring down every run
                if not is_failing:
                    log_failure("looking through the journal", error)
                is_failing = True
            with anyio.move_on_after(timings.poll):
                await self._has_news.wait()

    async def _poll(self) -> None:
        replica, followers = self._replica, list(self.followers)
        followed = list({follower.run_id for follower in followers})
        poll = await self._served.poll(followed, has_queue=self._queue is not None)
        runs = {run.id: run for run in poll.followed}
        for follower in followers:
            follower.update(runs.get(follower.run_id))
        for run in poll.stopped:
            if (runner := replica.runners.get(run.id)) is not None:
                runner.stop(STOPPED)
            elif run.can_be_taken:  # to end it, for which it need not wait its turn
                self._tasks.start_soon(self._take_up_if_free, run.id, False, name="meshflow ending")
        unattended = [run for run in poll.unattended if not replica.has(run.id)]
        for run in self._trials.in_turn(unattended)[: replica.room]:
            self._tasks.start_soon(self._take_up_if_free, run.id, True, name="meshflow taking up")
        for run in poll.overlong:
            await self._served.cap_lease(run.id)
        if poll.forgotten and not self._is_clearing:
            self._is_clearing = True
            self._tasks.start_soon(self._clear, poll.forgotten, name="meshflow clearing")
        for run in poll.to_notify:
            self._tell_soon(run)
        for run in poll.answered:
            self.pass_on(await self._served.wake(run.id))
