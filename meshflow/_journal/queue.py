"""What an App needs of a queue. Only ids pass through one: all else is in the journal."""

from __future__ import annotations

import abc
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from meshflow._data.errors import MeshflowError


class QueueError(MeshflowError):
    """The queue cannot be used now. Its message is for the server's log."""


class NotNow(Exception):
    """A worker cannot make an attempt yet. The queue should try again after `seconds`."""

    def __init__(self, why: str, seconds: float) -> None:
        super().__init__(why)
        self.seconds = seconds


class Attempts(Protocol):
    """What a worker does for the queue."""

    async def attempt(self, run_id: str) -> str:
        """Make the run's next attempt. Returns `due`, `paused` or `ended`, or raises `NotNow`.

        If this is cancelled the attempt goes on, since it has the lease and may be healthy.
        """

    async def stop(self, run_id: str) -> None:
        """End the run for good."""


class OpenQueue(Protocol):
    """Each method may raise `QueueError`."""

    async def tell(self, run_id: str, *, is_stopped: bool) -> None:
        """See that the run gets another attempt, or is cancelled. It is safe to repeat."""

    async def ensure(self, run_id: str) -> None:
        """Queue the run again if the queue has lost it. Otherwise this changes nothing."""

    async def drop(self, run_id: str) -> None:
        """Take a forgotten run out of the queue, if it is there."""

    async def work(
        self, attempts: Attempts, max_runs: int, until: Callable[[], Awaitable[object]]
    ) -> None:
        """Take tasks until `until` returns, and then wait for those that were taken."""


class RunQueue(abc.ABC):
    """Says where background runs are queued. Users pass one to an App, and call nothing on it."""

    @abc.abstractmethod
    def _open(self) -> AbstractAsyncContextManager[OpenQueue]: ...

    @abc.abstractmethod
    def _at(self, address: str | None, task_queue: str | None) -> RunQueue: ...


def queue_at(queue: RunQueue, address: str | None, task_queue: str | None) -> RunQueue:
    """A queue that differs from `queue` only in what is given."""
    return queue._at(address, task_queue)


def open_queue(queue: RunQueue) -> AbstractAsyncContextManager[OpenQueue]:
    """Entered for the life of the app."""
    return queue._open()
