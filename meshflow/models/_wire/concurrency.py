"""A model's `max_concurrency`.

A request keeps its place while it waits for its `Emit`. That could deadlock, because the reader or
a middleware may itself be waiting for a place, to ask the same model something. So if others are
waiting and a request makes no progress, the rest of its response is read into memory, where it
would otherwise have stayed in the socket's buffers, and its place is given up.
"""

from __future__ import annotations

from collections import deque
from collections.abc import AsyncIterator
from typing import Self

import anyio
import anyio.lowlevel

from meshflow._data.errors import ModelError
from meshflow.models._wire.refusals import stalled

HELD_UP_SECONDS = 0.05
MAX_SPOOLED_BYTES = 64 * 2**20


class Limit:
    """The places of one model, on one event loop."""

    def __init__(self, places: int) -> None:
        self._semaphore = anyio.Semaphore(places)
        self._waiting = 0
        self._wanted = anyio.Event()

    @property
    def is_wanted(self) -> bool:
        """Whether any request is waiting for a place."""
        return self._waiting > 0

    async def until_wanted(self) -> None:
        await self._wanted.wait()

    async def acquire(self) -> None:
        try:
            self._semaphore.acquire_nowait()
        except anyio.WouldBlock:
            self._waiting += 1
            self._wanted.set()
            try:
                await self._semaphore.acquire()
            finally:
                self._waiting -= 1
                if not self._waiting:
                    self._wanted = anyio.Event()

    def release(self) -> None:
        self._semaphore.release()


class Place:
    """One request's place: taken on entry, and given up on exit at the latest."""

    def __init__(self, limit: Limit) -> None:
        self.limit = limit
        self._is_held = False

    async def __aenter__(self) -> Self:
        await self.limit.acquire()
        self._is_held = True
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self.give_up()

    def give_up(self) -> None:
        if self._is_held:
            self._is_held = False
            self.limit.release()


class Spool:
    """The body of a response that holds a place. Run `read_ahead` in a task beside its reader."""

    def __init__(self, body: AsyncIterator[bytes], place: Place, stall_timeout: float) -> None:
        self.scope = anyio.CancelScope()
        """Cancel this to end `read_ahead`."""
        self._body = body
        self._place = place
        self._stall_timeout = stall_timeout
        self._reads = 0
        self._is_reading = False
        self._spooled: deque[bytes] | None = None
        self._end: Exception | None = None
        self._grown = anyio.Event()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        if self._spooled is None:
            self._reads += 1
            self._is_reading = True
            try:
                return await anext(self._body)
            finally:
                self._is_reading = False
        await anyio.lowlevel.checkpoint()
        while not self._spooled:
            if self._end is not None:
                raise self._end
            self._grown = anyio.Event()
            await self._grown.wait()
        return self._spooled.popleft()

    async def read_ahead(self) -> None:
        with self.scope:
            await self._until_held_up()
            self._spooled = deque()
            try:
                await self._read_into(self._spooled)
            except Exception as error:  # the end of the body is a StopAsyncIteration
                self._end = error
            self._grown.set()
            self._place.give_up()

    async def _until_held_up(self) -> None:
        limit = self._place.limit
        while True:
            await limit.until_wanted()
            reads = self._reads
            await anyio.sleep(HELD_UP_SECONDS)
            if limit.is_wanted and reads == self._reads and not self._is_reading:
                return

    async def _read_into(self, spooled: deque[bytes]) -> None:
        size = 0
        while size <= MAX_SPOOLED_BYTES:
            with anyio.move_on_after(self._stall_timeout) as wait:
                spooled.append(await anext(self._body))
            if wait.cancelled_caught:
                raise stalled(self._stall_timeout)
            size += len(spooled[-1])
            self._grown.set()
        raise ModelError(
            f"more than {MAX_SPOOLED_BYTES >> 20} MiB came while the reader was behind "
            "and others were waiting for its place; read faster, or raise max_concurrency"
        )
