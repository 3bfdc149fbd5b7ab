"""What an App holds while it is up: its runs, its followers, and the way to end them all."""

from __future__ import annotations

import signal
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from types import FrameType

import anyio
from starlette.exceptions import HTTPException

from meshflow._data.chunks import StreamChunk
from meshflow._engine.stream import Stream
from meshflow._util.host import current_loop
from meshflow._util.task_group import TaskGroup
from meshflow.serve._runs.following import Cursor, LogReader
from meshflow.serve._runs.runner import STOPPED, Runner
from meshflow.serve._runs.store import RunLogs, Store, open_store, with_retries
from meshflow.serve._web.response import Write

FOLLOWERS_PER_RUN = 10
"""A replica takes this many followers for each run that it could hold."""

SHUTTING_DOWN = "the server is shutting down"


class Replica:
    def __init__(self, name: str, store: RunLogs, tasks: TaskGroup, max_runs: int) -> None:
        self._store = store
        self._tasks = tasks
        self._max_runs = max_runs
        self._runners: dict[str, Runner] = {}
        self._followers: dict[anyio.CancelScope, str] = {}
        self._is_closing = False
        self.reader = LogReader(store, name, self._runners)

    async def start(self, stream: Stream[StreamChunk], owner: str, *, attached: bool) -> Runner:
        self._admit("runs", len(self._runners), self._max_runs)
        runner = Runner(self._store, stream, attached=attached)
        self._runners[runner.id] = runner
        try:
            await runner.create_log(owner)
            self._tasks.start_soon(self._keep, runner, name="meshflow served run")
        except BaseException:
            del self._runners[runner.id]
            raise
        return runner

    async def stop(self, run_id: str) -> None:
        if run_id in self._runners:
            self._runners[run_id].stop(STOPPED)
        else:
            await with_retries(self._store.request_stop, run_id)

    @contextmanager
    def follower(self, run_id: str) -> Iterator[Callable[[int, Write], Awaitable[None]]]:
        """Take a follower's place, or refuse. Yields what writes the events after a position."""
        self._admit("followers", len(self._followers), self._max_runs * FOLLOWERS_PER_RUN)
        self._followers[scope := anyio.CancelScope()] = run_id
        try:
            yield partial(self._follow, scope, run_id)
        finally:
            del self._followers[scope]

    async def _follow(
        self, scope: anyio.CancelScope, run_id: str, after: int, write: Write
    ) -> None:
        cursor = Cursor(after)
        with scope:
            await self.reader.follow(run_id, cursor, write)
        if scope.cancelled_caught and not cursor.is_done:
            message = f"{SHUTTING_DOWN}; the run may be going on elsewhere"
            await write(self.reader.unlogged_ending("cancelled", "ServerShutdown", message))

    def shut_down(self) -> None:
        self._is_closing = True
        for runner in self._runners.values():
            runner.stop(SHUTTING_DOWN)
        for scope, run_id in self._followers.items():
            if run_id not in self._runners:  # the others are about to read their runs' own ends
                scope.cancel()

    async def _keep(self, runner: Runner) -> None:
        try:
            await runner.main()
        finally:
            del self._runners[runner.id]

    def _admit(self, what: str, count: int, limit: int) -> None:
        if self._is_closing:
            raise HTTPException(503, SHUTTING_DOWN)
        if count >= limit:
            raise HTTPException(429, f"the server is at its {limit} {what}", {"Retry-After": "1"})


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
