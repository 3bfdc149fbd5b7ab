"""What one process holds while it serves: its runners, its followers, and the way to end them."""

from __future__ import annotations

import abc
import signal
import threading
from collections import ChainMap
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from types import FrameType
from typing import Any

import anyio
import attrs

from meshflow._engine.run import Run
from meshflow._journal.journal import Journal
from meshflow._journal.queue import RunQueue
from meshflow._journal.served_queries import RunRow
from meshflow._nodes.crew.crew import Crew, inputs_of
from meshflow._nodes.node import Node
from meshflow._nodes.options import RunOptions
from meshflow._runs.errors import Busy, Refusal, ShuttingDown, log_failure
from meshflow._runs.follower import Follower, Position
from meshflow._runs.log_table import LogTable
from meshflow._runs.runner import STOPPED, Runner
from meshflow._runs.seen import Seen
from meshflow._runs.store import RunLogs, Store, open_store
from meshflow._runs.table import ServedAttempt, StoredRun
from meshflow._runs.view import ClientView
from meshflow._util.host import current_loop
from meshflow._util.task_group import TaskGroup
from meshflow._util.timings import timings

FOLLOWERS_PER_RUN = 10
"""A replica takes this many followers for each run that it could hold."""


@attrs.frozen(kw_only=True, repr=False)
class ServiceConfig(abc.ABC):
    """The settings that the service needs. `App` documents and checks them."""

    node: Node[Any]
    store: Store
    max_runs: int
    background_timeout: float
    journal: Journal | None
    prepare_resume: Callable[[str, str], Any] | None
    queue: RunQueue | None
    debug: bool
    enable: frozenset[str]

    @property
    @abc.abstractmethod
    def can_pause(self) -> bool:
        """Whether runs have a journal. Without `journal`, the service keeps one in memory."""

    @abc.abstractmethod
    async def resume_settings(self, owner: str, run_id: str) -> RunOptions:
        """Returns the keywords of an attempt that no request has started."""


class Replica:
    """Holds this process's runners and followers, and keeps them within the limits."""

    def __init__(self, config: ServiceConfig, logs: RunLogs, tasks: TaskGroup) -> None:
        self.config = config
        self.logs = logs
        self.runners: dict[str, Runner] = {}
        self.followers: set[Follower] = set()
        self.on_attempt_end: Callable[[Runner], None] = lambda runner: None
        self._owing: dict[str, Runner] = {}
        """The runners that have ended, and whose last events the store has yet to take."""
        self.log_table = LogTable(logs, config.node.name, ChainMap(self.runners, self._owing))
        self._tasks = tasks
        self._closing = anyio.Event()
        self._starting: set[str] = set()
        self._waiting: set[str] = set()
        """These runners wait in their threads' lines, and have no slot."""
        self._freed = anyio.Event()
        self._is_renewing = False
        self._idle = anyio.CancelScope()
        """It is around the wait between two renewals, which a shutdown need not sit out."""

    # Runners

    @property
    def room(self) -> int:
        """How many more runs it would take."""
        taken = len(self._starting) + len(self.runners) - len(self._waiting)
        return 0 if self._closing.is_set() else max(self.config.max_runs - taken, 0)

    def has(self, run_id: str) -> bool:
        return run_id in self.runners or run_id in self._starting

    @contextmanager
    def slot(self, run_id: str, *, is_limited: bool = True) -> Iterator[None]:
        """Keep a slot for a run until its `launch`, or refuse."""
        if is_limited and not self.room:
            raise self._refusal("runs", self.config.max_runs)
        self._starting.add(run_id)
        try:
            yield
        finally:
            self._starting.remove(run_id)

    def refusal_of_turn(self) -> Refusal | None:
        """Returns why a new turn cannot run now. This raises if it could not wait here either."""
        if self.room:
            return None
        refusal = self._refusal("runs", self.config.max_runs)
        if self._closing.is_set() or len(self._waiting) >= self.config.max_runs * FOLLOWERS_PER_RUN:
            raise refusal
        return refusal

    @asynccontextmanager
    async def _without_slot(self, run_id: str) -> AsyncIterator[None]:
        self._waiting.add(run_id)
        try:
            yield
            while not (self.room or self._closing.is_set()):
                with anyio.move_on_after(timings.poll):
                    await self._freed.wait()
        finally:
            self._waiting.remove(run_id)

    def launch(self, attempt: ServedAttempt, run: Run, *, could_pause: bool = False) -> Runner:
        debug, seen = self.config.debug, Seen(attempt.shown) if attempt.number else None
        takes_task = not isinstance(node := self.config.node, Crew) or "task" in inputs_of(node)
        view = ClientView(
            run,
            attempt.run_id,
            debug=debug,
            could_pause=could_pause,
            can_go_on=takes_task and not attempt.table.needs_log,
            seen=seen,
        )
        runner = self.runners[attempt.run_id] = Runner(attempt, view)
        run.recorder.while_queued = partial(self._without_slot, runner.id)
        if run.job.takes_messages:
            run.inbox.fetch = attempt.table.fetcher(attempt, run)
        self._tasks.start_soon(self._keep, runner, name="meshflow served run")
        if not self._is_renewing:
            self._is_renewing = True
            self._tasks.start_soon(self._keep_leases, name="meshflow leases")
        if self._closing.is_set():
            runner.shut_down()
        return runner

    def obey(self, row: RunRow) -> None:
        """Stop the run if `row` says so and it is at work here."""
        runner = self.runners.get(row.id)
        # A later attempt has read the stop for itself, or is a retry that the stop is not for.
        if row.is_stopped and runner is not None and runner.attempt.number <= row.attempt:
            runner.stop(STOPPED)

    async def hear(self, run_id: str) -> None:
        """If the run waits here for an approver, have it look for a message that ends that wait."""
        if (runner := self.runners.get(run_id)) is not None and runner.attempt.table.needs_log:
            inbox = runner.run.inbox
            if inbox.waits and inbox.fetch is not None:
                await inbox.fetch()

    async def _keep(self, runner: Runner) -> None:
        try:
            await runner.main()
        finally:
            del self.runners[runner.id]
            self._freed.set()
            self._freed = anyio.Event()
            self.on_attempt_end(runner)
            if self._closing.is_set() and not self.runners:
                self._idle.cancel()
        if runner.attempt.log.unwritten:
            self._owing[runner.id] = runner
            self._tasks.start_soon(self._log_late, runner, name="meshflow late log")
        if runner.unreported is not None:
            await runner.unreported.keep_trying(self._closing)

    async def _log_late(self, runner: Runner) -> None:
        try:
            await runner.attempt.log.write_late(self._closing)
        except Exception as error:  # it would bring down every other run
            log_failure(f"logging the run {runner.id}", error)
        finally:
            del self._owing[runner.id]

    async def _keep_leases(self) -> None:
        """Renew the leases of all the logs together, for as long as there are any."""
        while self.runners:
            with anyio.CancelScope() as self._idle:
                await anyio.sleep(timings.poll)
                held = [runner.attempt for runner in self.runners.values()]
                for row in (await self.log_table.poll(held, ())).stopped:
                    self.obey(row)
                for run_id in list(self.runners):
                    await self.hear(run_id)
            for runner in self.runners.values():
                runner.check()
        self._is_renewing = False

    # Followers

    @contextmanager
    def follower(self, run: StoredRun, at: Position) -> Iterator[Follower]:
        """Take a follower's slot, or refuse."""
        limit = self.config.max_runs * FOLLOWERS_PER_RUN
        if self._closing.is_set() or len(self.followers) >= limit:
            raise self._refusal("followers", limit)
        self.followers.add(follower := Follower(self.logs, self.config.node.name, run, at))
        del run  # or each follower would hold on to a summary
        try:
            yield follower
        finally:
            self.followers.remove(follower)

    # The end

    def shut_down(self) -> None:
        """A signal calls this from outside any task, so it must start none."""
        self._closing.set()
        for runner in self.runners.values():
            runner.shut_down()
        for follower in self.followers:
            runner_here = self.runners.get(follower.run_id)
            if runner_here is None or runner_here.is_suspended:  # the others read their run's end
                follower.scope.cancel()
        if not self.runners:
            self._idle.cancel()

    async def until_empty(self) -> None:
        while self.runners:
            await next(iter(self.runners.values())).ended.wait()

    async def cut_slow_suspends(self) -> None:
        await self._closing.wait()
        with anyio.move_on_after(timings.suspend):
            await self.until_empty()
        for runner in self.runners.values():
            if runner.is_suspended:
                runner.run.pause()

    def _refusal(self, what: str, limit: int) -> Refusal:
        if self._closing.is_set():
            return ShuttingDown()
        return Busy(f"the server is at its {limit} {what}")


@asynccontextmanager
async def open_replica(config: ServiceConfig) -> AsyncIterator[Replica]:
    async with open_store(config.store) as logs, TaskGroup() as tasks:
        replica = Replica(config, logs, tasks)
        tasks.start_soon(replica.cut_slow_suspends, name="meshflow suspending")
        try:
            with _before_exit_signals(partial(current_loop().call_soon, replica.shut_down)):
                yield replica
        finally:
            replica.shut_down()


@contextmanager
def _before_exit_signals(callback: Callable[[], None]) -> Iterator[None]:
    """ASGI tells an app of a shutdown only once its responses have ended, and ours would not end.

    So listen in on the server's own signal handlers, which still do what they did.
    """

    def handle(number: int, frame: FrameType | None) -> None:
        callback()
        theirs[number](number, frame)

    theirs: dict[int, Callable[[int, FrameType | None], object]] = {}
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGTERM, signal.SIGINT):
            if callable(handler := signal.getsignal(number)):
                theirs[number] = handler
                signal.signal(number, handle)
    try:
        yield
    finally:
        for taken, original in theirs.items():
            if signal.getsignal(taken) is handle:
                signal.signal(taken, original)
