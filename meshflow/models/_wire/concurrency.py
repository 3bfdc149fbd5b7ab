"""A model's `max_concurrency`.

A request that waited for its `Emit` while it held a place could deadlock: the reader, or a
middleware, may itself be waiting for a place to ask the same model something. So a limited request
is read by a task of its own, into a backlog. While anybody is waiting for a place, that task does
not wait for the backlog to shrink, and so it finishes and gives its place up.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Awaitable, Callable
from typing import Self

import anyio

from meshflow._util.host import current_loop
from meshflow._util.task_group import TaskGroup
from meshflow.models._base import Emit, Reply

# How many pieces a request is read ahead of its `Emit` while nobody is waiting for a place.
READ_AHEAD = 64


class Limit:
    """The places of one model, on one event loop."""

    def __init__(self, places: int) -> None:
        self.waiting = 0
        self._semaphore = anyio.Semaphore(places)
        self._holders: set[Callable[[], None]] = set()

    async def acquire(self, on_demand: Callable[[], None]) -> None:
        """Until `release`, `on_demand` is called whenever others begin to wait."""
        try:
            self._semaphore.acquire_nowait()
        except anyio.WouldBlock:
            self.waiting += 1
            try:
                if self.waiting == 1:
                    for notify in self._holders:
                        notify()
                await self._semaphore.acquire()
            finally:
                self.waiting -= 1
        self._holders.add(on_demand)

    def release(self, on_demand: Callable[[], None]) -> None:
        """Does nothing the second time."""
        if on_demand in self._holders:
            self._holders.remove(on_demand)
            self._semaphore.release()


class Place:
    """One request's place, and the `Emit` that the request writes to while it holds it."""

    def __init__(self, limit: Limit, emit: Emit) -> None:
        self._limit = limit
        self._emit = emit
        self._backlog: deque[tuple[bool, str]] = deque()
        """Whether each piece is reasoning, and its text."""
        self._outcome: Reply | Exception | None = None
        loop = current_loop()
        self._has_more, self._may_read = loop.new_reusable_event(), loop.new_reusable_event()

    async def __aenter__(self) -> Self:
        await self._limit.acquire(self._may_read.wake)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._limit.release(self._may_read.wake)

    async def relay(self, request: Callable[[], Awaitable[Reply]]) -> Reply:
        """Make `request` in a child task, and pass on what it writes from this one."""
        failure = None
        async with TaskGroup() as tasks:
            tasks.start_soon(self._read, request, name="meshflow request")
            try:
                await self._pass_on()
            except Exception as error:
                failure = error  # raised outside the task group, which would wrap it
                tasks.cancel_scope.cancel()
        outcome, self._outcome = self._outcome if failure is None else failure, None
        if isinstance(outcome, Exception):
            raise outcome
        assert outcome is not None
        return outcome

    async def _read(self, request: Callable[[], Awaitable[Reply]]) -> None:
        try:
            self._outcome = await request()
        except Exception as error:
            self._outcome = error
        self._limit.release(self._may_read.wake)
        self._has_more.wake()

    async def _pass_on(self) -> None:
        while self._backlog or self._outcome is None:
            if not self._backlog:
                self._may_read.wake()
                await self._has_more.wait()
                continue
            is_reasoning, text = self._backlog.popleft()
            await (self._emit.reasoning(text) if is_reasoning else self._emit(text))

    async def _add(self, is_reasoning: bool, text: str) -> None:
        self._backlog.append((is_reasoning, text))
        self._has_more.wake()
        if len(self._backlog) >= READ_AHEAD and not self._limit.waiting:
            await self._may_read.wait()

    # `Emit`

    async def __call__(self, text: str) -> None:
        await self._add(False, text)

    async def reasoning(self, text: str) -> None:
        await self._add(True, text)

    def count(self, **totals: int | None) -> None:
        """Counts stop at the meter of the request that they are about."""

    @property
    def started(self) -> bool:
        return bool(self._backlog) or self._emit.started

    async def reset(self, error: Exception) -> None:
        self._backlog.clear()
        await self._emit.reset(error)
