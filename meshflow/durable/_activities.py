"""The activities keep Temporal informed, and call into the App's own event loop for the work."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager
from datetime import timedelta
from typing import TypeVar, TypeVarTuple

import anyio
from anyio.from_thread import BlockingPortal, start_blocking_portal
from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from meshflow._journal.database import finished
from meshflow._journal.queue import Attempts, NotNow
from meshflow._util.task_group import TaskGroup
from meshflow.durable._workflow import ATTEMPT, STOP

T = TypeVar("T")

HEARTBEAT_SECONDS = 3.1
"""Temporal's cloud bills each one. No stop waits for them: it goes through the journal."""

Args = TypeVarTuple("Args")


class Activities:
    def __init__(self, attempts: Attempts, app_loop: BlockingPortal) -> None:
        self._attempts = attempts
        self._app_loop = app_loop

    @activity.defn(name=ATTEMPT)
    async def attempt(self, run_id: str) -> str:
        return await self._with_heartbeats(self._attempts.attempt, run_id)

    @activity.defn(name=STOP)
    async def stop(self, run_id: str) -> None:
        await self._with_heartbeats(self._attempts.stop, run_id)

    async def _with_heartbeats(self, fn: Callable[[str], Awaitable[T]], run_id: str) -> T:
        async with TaskGroup() as tasks:
            tasks.start_soon(_beat, name="meshflow heartbeat")
            try:
                return await call(self._app_loop, fn, run_id)
            except NotNow as error:
                why, seconds = str(error), error.seconds
            except Exception as error:  # only its type, since Temporal would store its text
                why, seconds = f"the worker failed with {type(error).__name__}", 1
            finally:
                tasks.cancel_scope.cancel()
        delay, category = timedelta(seconds=seconds), ApplicationErrorCategory.BENIGN
        raise ApplicationError(why, type="NotNow", next_retry_delay=delay, category=category)


async def _beat() -> None:
    while True:
        await anyio.sleep(HEARTBEAT_SECONDS)
        activity.heartbeat()


@asynccontextmanager
async def asyncio_thread(name: str) -> AsyncIterator[BlockingPortal]:
    stack = ExitStack()
    portal = stack.enter_context(start_blocking_portal("asyncio", name=name))
    try:
        yield portal
    finally:
        with anyio.CancelScope(shield=True):
            await _in_thread(stack.close)


async def call(portal: BlockingPortal, fn: Callable[[*Args], Awaitable[T]], *args: *Args) -> T:
    """Await `fn` in the portal's loop. A cancellation is passed on, but is not waited for."""
    # Both starting and cancelling block until that loop takes a turn, and it may be busy.
    future = await _in_thread(lambda: portal.start_task_soon(fn, *args))
    try:
        await finished(future)
    finally:
        if not future.done():
            with anyio.CancelScope(shield=True):
                await _in_thread(future.cancel)
    return future.result()


async def _in_thread(fn: Callable[[], T]) -> T:
    """With a limiter of its own, since the user's code may have used up the default one."""
    return await anyio.to_thread.run_sync(fn, limiter=anyio.CapacityLimiter(1))
