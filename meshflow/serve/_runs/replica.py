"""What an App holds while it is up: its runs, its followers, and the way to end them all."""

from __future__ import annotations

import signal
import threading
from collections import ChainMap
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from types import FrameType

import anyio
from starlette.exceptions import HTTPException

from meshflow._util.host import current_loop
from meshflow._util.task_group import TaskGroup
from meshflow.serve._runs.leases import keep_leases
from meshflow.serve._runs.log import log_failure
from meshflow.serve._runs.log_table import Cursor, LogReader
from meshflow.serve._runs.runner import SHUTTING_DOWN, STOPPED, Runner
from meshflow.serve._runs.store import RunLogs, Store, open_store, with_retries
from meshflow.serve._runs.view import ClientView
from meshflow.serve._web.response import Write

FOLLOWERS_PER_RUN = 10
"""A replica takes this many followers for each run that it could hold."""


class Replica:
    def __init__(self, name: str, store: RunLogs, tasks: TaskGroup, max_runs: int) -> None:
        self.store = store
        self.runners: dict[str, Runner] = {}
        self._owing: dict[str, Runner] = {}
        """Those that have ended, and whose last events the store has yet to take."""
        self.reader = LogReader(store, name, ChainMap(self.runners, self._owing))
        self._closing = anyio.Event()
        self._tasks = tasks
        self._max_runs = max_runs
        self._starting: set[str] = set()
        self._followers: dict[anyio.CancelScope, str | None] = {}
        self._renewing = anyio.CancelScope()
        """Around the task that keeps the leases, which lasts as long as there are runners."""

    @property
    def room(self) -> int:
        """How many more runs it would take."""
        taken = len(self._starting) + len(self.runners)
        return 0 if self._closing.is_set() else max(self._max_runs - taken, 0)

    def has(self, run_id: str) -> bool:
        return run_id in self.runners or run_id in self._starting

    @contextmanager
    def place(self, run_id: str, *, is_limited: bool = True) -> Iterator[None]:
        """Keep a run's place while it is got ready for `launch`, or refuse."""
        if is_limited and not self.room:
            raise self._refusal("runs", self._max_runs)
        self._starting.add(run_id)
        try:
            yield
        finally:
            self._starting.remove(run_id)

    def launch(self, runner: Runner) -> None:
        self._tasks.start_soon(self._keep, runner, name="meshflow served run")
        if not self.runners:
            self._renewing = anyio.CancelScope()
            self._tasks.start_soon(self._keep_leases, self._renewing, name="meshflow leases")
        self.runners[runner.id] = runner
        if self._closing.is_set():
            runner.shut_down()

    async def start(self, view: ClientView, owner: str, *, attached: bool) -> Runner:
        with self.place(view.run_id):
            runner = Runner(self.store, view, attached=attached)
            await runner.create_log(owner)
            self.launch(runner)
        return runner

    async def stop(self, run_id: str) -> None:
        if run_id in self.runners:
            self.runners[run_id].stop(STOPPED)
        else:
            await with_retries(self.store.request_stop, run_id)

    @contextmanager
    def follower(self, ends_with: str | None) -> Iterator[anyio.CancelScope]:
        """Take a follower's place, or refuse. Yields a scope that a shutdown cancels.

        Args:
            ends_with: A run that a shutdown ends. If it is this replica's, the follower is left
                to read that end.
        """
        limit = self._max_runs * FOLLOWERS_PER_RUN
        if self._closing.is_set() or len(self._followers) >= limit:
            raise self._refusal("followers", limit)
        self._followers[scope := anyio.CancelScope()] = ends_with
        try:
            yield scope
        finally:
            del self._followers[scope]

    async def follow(self, run_id: str, after: int, scope: anyio.CancelScope, write: Write) -> None:
        cursor = Cursor(after)
        with scope:
            await self.reader.follow(run_id, cursor, write)
        if scope.cancelled_caught and not cursor.is_done:
            message = f"{SHUTTING_DOWN}; the run may be going on elsewhere"
            await write(self.reader.unlogged_ending("cancelled", "ServerShutdown", message))

    def shut_down(self) -> None:
        self._closing.set()
        for runner in self.runners.values():
            runner.shut_down()
        for scope, run_id in self._followers.items():
            if run_id not in self.runners:
                scope.cancel()

    async def _keep(self, runner: Runner) -> None:
        try:
            await runner.main()
        finally:
            del self.runners[runner.id]
            if not self.runners:
                self._renewing.cancel()
        if runner.owes_events:
            self._owing[runner.id] = runner
            self._tasks.start_soon(self._log_late, runner, name="meshflow late log")
        await runner.report_again(self._closing)

    async def _log_late(self, runner: Runner) -> None:
        try:
            await runner.log_late(self._closing)
        except Exception as error:  # it would bring down every other run
            log_failure(f"logging the run {runner.id}", error)
        finally:
            del self._owing[runner.id]

    async def _keep_leases(self, scope: anyio.CancelScope) -> None:
        with scope:
            await keep_leases(self.store, self.runners.values())

    def _refusal(self, what: str, limit: int) -> HTTPException:
        if self._closing.is_set():
            return HTTPException(503, SHUTTING_DOWN)
        return HTTPException(429, f"the server is at its {limit} {what}", {"Retry-After": "1"})


@asynccontextmanager
async def open_replica(name: str, store: Store, max_runs: int) -> AsyncIterator[Replica]:
    async with open_store(store) as logs, TaskGroup() as tasks:
        replica = Replica(name, logs, tasks, max_runs)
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
