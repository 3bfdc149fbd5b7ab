"""The activities. They only keep Temporal informed: the work is in the App's own event loop."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import TypeVar

import anyio
from anyio.from_thread import BlockingPortal
from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from meshflow._journal.queue import Attempts, NotNow
from meshflow._util.task_group import TaskGroup
from meshflow.durable._temporal.portals import call
from meshflow.durable._temporal.workflow import ATTEMPT, STOP

T = TypeVar("T")

HEARTBEAT_SECONDS = 3.1
"""Temporal's cloud bills each one. No stop waits for them: it goes through the journal."""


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
