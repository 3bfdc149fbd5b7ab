"""The background loop of a journal: it resumes runs, applies stops, and notifies the queue."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial

import anyio

from meshflow._journal import served_queries
from meshflow._journal.database import StorageError
from meshflow._journal.journal import Journal
from meshflow._journal.queue import NotNow, OpenQueue, QueueError
from meshflow._journal.served_queries import ROWS_AT_ONCE, RunRow
from meshflow._runs.arrears import keep_reporting
from meshflow._runs.attempts import Resumer
from meshflow._runs.errors import Conflict, UnknownRun, log_failure, logger
from meshflow._runs.inputs import Answer, Stop
from meshflow._runs.journal_table import MAX_TRIES, JournalAttempt, JournalTable
from meshflow._runs.log import log_id
from meshflow._runs.replica import Replica
from meshflow._runs.runner import Runner
from meshflow._runs.store import with_retries
from meshflow._util.task_group import TaskGroup
from meshflow._util.timings import timings

SUSPECT_TRIES = 2
"""A run whose process has died after this many tries without progress is a suspect."""
SHORTEST_SECONDS, LONGEST_SECONDS = 1, 60


@asynccontextmanager
async def open_dispatcher(
    replica: Replica, journal: Journal, queue: OpenQueue | None
) -> AsyncIterator[Dispatcher]:
    config, is_lasting = replica.config, replica.config.journal is not None
    table = JournalTable(journal, replica.logs, config.node.name, is_lasting=is_lasting)
    async with TaskGroup() as tasks:
        dispatcher = Dispatcher(replica, table, queue, tasks)
        tasks.start_soon(dispatcher.keep_polling, name="meshflow poll")
        if is_lasting and config.prepare_resume is not None:
            tasks.start_soon(keep_reporting, dispatcher.resumer, name="meshflow reports")
        if queue is not None:
            tasks.start_soon(dispatcher.keep_queued, name="meshflow queue check")
        try:
            yield dispatcher
        finally:
            replica.shut_down()
            await replica.until_empty()  # the poll goes on, so that a stop still reaches them
            tasks.cancel_scope.cancel()


class Dispatcher:
    """Gives an attempt to each of the journal's runs that needs one, here or on a worker."""

    def __init__(
        self, replica: Replica, table: JournalTable, queue: OpenQueue | None, tasks: TaskGroup
    ) -> None:
        self.table = table
        self.resumer = Resumer(replica, table)
        self._replica = replica
        self._queue = queue
        self._tasks = tasks
        self._trials = Trials(table, replica)
        self._notifying: set[tuple[str, float]] = set()
        self._is_clearing = False
        self._has_news = anyio.Event()
        replica.on_attempt_end = self._after_attempt

    async def stop(self, run_id: str) -> None:
        """The queue calls this when somebody has cancelled the run there."""
        with suppress(UnknownRun):
            self._replica.obey(run := await self.table.post(run_id, Stop()))
            self.pass_on(run)

    async def send_attached(
        self, run: RunRow, verdicts: Sequence[Answer], answer_is_text: bool
    ) -> Runner | None:
        """Post the verdicts. Returns `None` if this request does not get the next attempt."""
        replica, before = self._replica, self._replica.runners.get(run.id)
        if before is not None and before.run.result is not None:
            await before.ended.wait()  # a client may answer as soon as it has read of the pause
        options = await self.resumer.settings(run)
        with suppress(Conflict):  # a repeat has overtaken this one
            if replica.room and not replica.has(run.id):
                with replica.slot(run.id):
                    found = await self.table.take(run.id, *verdicts)
                    if isinstance(found, JournalAttempt):
                        self._look_again_for(run.id)
                        return self.resumer.resume_attached(found, options, answer_is_text)
            else:
                found = await self.table.post(run.id, *verdicts)
            self.pass_on(found)
        return None

    # For a worker

    async def work(self, until: Callable[[], Awaitable[object]]) -> None:
        async def until_suspended() -> None:
            await until()
            self._replica.shut_down()

        assert self._queue is not None
        await self._queue.work(self, self._replica.config.max_runs, until_suspended)

    async def attempt(self, run_id: str) -> str:
        if not self._replica.room:
            raise NotNow("the worker is full, or is shutting down", 0.1)
        run: RunRow | None
        if isinstance(found := await self._take_up(run_id, by_worker=True), RunRow):
            run = found
        else:
            await found.ended.wait()
            if isinstance(found.attempt, JournalAttempt) and found.attempt.is_forgotten:
                return "ended"
            run = found.row
        if run is None or not (run.is_settled or run.state == "queued"):
            return "due"
        return "ended" if run.has_ended else "paused"

    # Taking runs up

    async def _take_up(self, run_id: str, *, by_worker: bool) -> Runner | RunRow:
        """Returns the attempt, or the run if it needs none. Otherwise it raises `NotNow`."""
        if self._replica.has(run_id):
            raise NotNow("an earlier attempt is still at work", timings.retry)
        try:
            with self._replica.slot(run_id, is_limited=False):
                return await self._take_and_launch(run_id, by_worker)
        except NotNow:
            raise
        except UnknownRun:
            # It may be that this worker has the wrong journal or node, so the run is not given up.
            name = self._replica.config.node.name
            logger.error("the journal has no served run %r of %s", run_id, name)
            raise NotNow("the worker's journal has no such run of its node", 30) from None
        except Exception as error:  # it would bring down every other run
            log_failure(f"taking up the run {run_id}", error)
            raise NotNow("the journal cannot be used", timings.retry) from None

    async def _take_and_launch(self, run_id: str, by_worker: bool) -> Runner | RunRow:
        run = await self.table.row(run_id)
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

    async def _launch(self, run_id: str, by_worker: bool) -> Runner | RunRow:
        if isinstance(found := await self.table.take(run_id), RunRow):
            if found.is_settled or found.state == "queued":
                return found
            seconds = min(found.lease_left, self.table.lease_seconds)  # the clock may be wrong
            raise NotNow("another attempt has the run's lease", seconds)
        self._look_again_for(run_id)
        found.by_worker, taken = by_worker, found.taken
        try:
            if taken and taken.tries == MAX_TRIES + 1 and taken.run.has_crashed:
                name = self._replica.config.node.name
                await self.table.write(served_queries.acquit_others, name, run_id)
            return await self.resumer.resume(found)
        except Exception as error:
            log_failure(f"taking up the run {run_id}", error)
        seconds = await self.table.postpone(found)
        raise NotNow("the attempt could not begin; the worker's log has the cause", seconds)

    async def _take_up_if_free(self, run_id: str, is_limited: bool) -> None:
        if self._replica.room or not is_limited:
            with suppress(NotNow):
                await self._take_up(run_id, by_worker=False)

    def _after_attempt(self, runner: Runner) -> None:
        if (run := runner.row) is not None and (not run.is_settled or runner.run.job.thread):
            self._has_news.set()
        self._look_again_for(runner.id)

    def look(self) -> None:
        """Poll now, since turns may have been stopped or have moved up."""
        self._has_news.set()

    def _look_again_for(self, run_id: str) -> None:
        if any(follower.run_id == run_id for follower in self._replica.followers):
            self._has_news.set()

    def pass_on(self, run: RunRow) -> None:
        """Wake the poll or notify the queue, since the run may need an attempt."""
        if self._queue is None or run.is_stopped:
            self._has_news.set()
        self._notify_soon(run)

    def _notify_soon(self, run: RunRow) -> None:
        if self._queue is not None and run.notify_pending_since is not None:
            self._tasks.start_soon(self._notify, self._queue, run, name="meshflow queueing")

    async def _notify(self, queue: OpenQueue, run: RunRow) -> None:
        if (news := (run.id, run.notify_pending_since or 0)) in self._notifying:
            return
        self._notifying.add(news)
        try:
            await queue.tell(run.id, is_stopped=run.is_stopped and not run.has_ended)
            await self.table.write(served_queries.notified, run)
        except (QueueError, StorageError) as error:  # a later poll finds it again
            log_failure(f"queueing the run {run.id}", error)
            await anyio.sleep(timings.retry)
        finally:
            self._notifying.remove(news)

    async def keep_queued(self) -> None:
        """Queue again the waiting runs that the queue has lost, some in each lease period."""
        assert self._queue is not None
        after = -1
        while True:
            await anyio.sleep(max(self.table.lease_seconds, timings.retry))
            try:
                runs = await self.table.select(served_queries.waiting_for_worker, after)
                for run in runs:
                    await self._queue.ensure(run.id)
                after = runs[-1].serial if len(runs) == ROWS_AT_ONCE else -1
            except Exception as error:  # it would bring down every run
                log_failure("checking the queue", error)

    async def clear_forgotten(self) -> None:
        """Delete what is left of forgotten runs outside the journal."""
        while runs := await self.table.select(served_queries.forgotten, self._queue is not None):
            for run in runs:
                for attempt in range(1, run.attempts + 1):
                    await with_retries(self._replica.logs.delete, log_id(run.id, attempt))
                if self._queue is not None:
                    await self._queue.drop(run.id)
            await self.table.write(served_queries.cleared, runs)

    async def _clear(self) -> None:
        try:
            await self.clear_forgotten()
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
        replica, table = self._replica, self.table
        followers = [follower for follower in replica.followers if follower.table is table]
        followed = list({follower.run_id for follower in followers})
        poll = await table.poll((), followed, has_queue=self._queue is not None)
        runs = {run.id: run for run in poll.followed}
        for follower in followers:
            follower.update(runs.get(follower.run_id))
        for run in poll.stopped:
            replica.obey(run)
            if run.can_be_taken and run.id not in replica.runners:  # to end it, out of turn
                self._tasks.start_soon(self._take_up_if_free, run.id, False, name="meshflow ending")
        unattended = [run for run in poll.unattended if not replica.has(run.id)]
        for run in self._trials.in_turn(unattended)[: replica.room]:
            self._tasks.start_soon(self._take_up_if_free, run.id, True, name="meshflow taking up")
        for run in poll.overlong:
            await table.change(run.id, partial(served_queries.cap_lease, usual=table.lease_seconds))
        if poll.forgotten and not self._is_clearing:
            self._is_clearing = True
            self._tasks.start_soon(self._clear, name="meshflow clearing")
        for run in poll.to_notify:
            self._notify_soon(run)
        for run in poll.answered:
            with suppress(UnknownRun):
                self.pass_on(await table.change(run.id, table.rows.wake))
        for run in poll.unblocked:
            with suppress(UnknownRun):
                if (moved := await table.change(run.id, table.rows.move_up)).state == "due":
                    self.pass_on(moved)


def is_suspect(run: RunRow) -> bool:
    return run.has_crashed and run.tries >= SUSPECT_TRIES and not run.is_stopped


class Trials:
    """While a suspect is on trial, this process takes up no other run that has crashed."""

    def __init__(self, table: JournalTable, replica: Replica) -> None:
        self._table = table
        self._replica = replica
        self._on_trial: str | None = None
        self._others_wait = False

    def in_turn(self, runs: list[RunRow]) -> list[RunRow]:
        """Returns those of `runs` that need not wait. `runs` has the most tried first."""
        suspects = [run for run in runs if is_suspect(run)]
        if not (suspects or self._on_trial):
            return runs
        self._others_wait |= self._on_trial is not None and any(run.has_crashed for run in runs)
        first = suspects[:1] if self._on_trial is None else []
        return first + [run for run in runs if not run.has_crashed]

    def admit(self, run: RunRow) -> bool:
        """Whether `run` may be taken up now. For a suspect, `watch` or `dismiss` must follow."""
        if not run.has_crashed or run.is_stopped:
            return True
        if self._on_trial is not None:
            self._others_wait = True
            return False
        if is_suspect(run):
            self._on_trial, self._others_wait = run.id, False
        return True

    def dismiss(self, run: RunRow) -> None:
        if self._on_trial == run.id:
            self._on_trial = None

    async def watch(self, run: RunRow, runner: Runner) -> None:
        """If a suspect survives beside other runs, this try does not count against it.

        Each trial is longer than the last, so that a run which is slow to crash is found too.
        """
        seconds = max(self._table.lease_seconds / 2, SHORTEST_SECONDS)
        try:
            with anyio.move_on_after(min(seconds * max(run.attempt - 2, 1), LONGEST_SECONDS)):
                await runner.ended.wait()
            if not runner.ended.is_set() and (self._others_wait or len(self._replica.runners) > 1):
                with suppress(StorageError, UnknownRun):
                    await self._table.change(run.id, served_queries.give_try_back)
        finally:
            self.dismiss(run)
