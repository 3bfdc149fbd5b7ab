"""A run on this replica: it writes the log, holds the lease, and obeys a stop."""

from __future__ import annotations

import secrets
from collections.abc import Awaitable, Callable
from typing import Any

import anyio

from meshflow._data.chunks import StreamChunk
from meshflow._data.results import Result
from meshflow._data.usage import NO_USAGE, Usage
from meshflow._engine.stream import Stream, total_usage_of, unread_count
from meshflow._util.task_group import TaskGroup
from meshflow.serve._runs.store import RunLogs, StoreError, with_retries
from meshflow.serve._web.events import log_failure, log_failures, redacted, to_line
from meshflow.serve._web.files import served_message

POLL_SECONDS = 0.5
MAX_LOG_BYTES = 64 * 2**20
STOPPED = "a client asked to stop"
_LOG_LOST = "its log has been lost, or closed by another replica"

Event = tuple[int | None, StreamChunk, str]
"""A position, unless the log lacks it; the chunk; and its JSON."""

Render = Callable[[Event], str]
"""Turns one run's events into what its client is sent."""


def summary(status: str, usage: Usage, result: Result[Any] | None = None) -> str:
    messages = [] if result is None else list(map(served_message, result.messages))
    output = "" if result is None else result.output
    return to_line(
        {"status": status, "usage": usage.to_dict(), "output": output, "messages": messages}
    )


class Runner:
    def __init__(self, store: RunLogs, stream: Stream[StreamChunk], *, attached: bool) -> None:
        self.id = secrets.token_urlsafe(18)
        self.ended = anyio.Event()
        self._store = store
        self._stream = stream
        self._length = self._bytes = 0
        self._is_logged = True
        # An attached run goes at the pace of the client that started it.
        self._attached = attached
        self._undelivered: list[Event] = []
        self._changed = anyio.Event()

    async def create_log(self, owner: str) -> None:
        await with_retries(self._store.create, self.id, owner, summary("running", NO_USAGE))

    def stop(self, reason: str) -> None:
        self._stream.cancel(reason)

    async def main(self) -> None:
        stream = self._stream
        try:
            async with TaskGroup() as tasks:
                tasks.start_soon(self._hold_lease, name="meshflow lease")
                async with stream:
                    async for chunk in stream:
                        # Whatever else has arrived shares this trip to the store.
                        chunks = [chunk] + [
                            await anext(stream) for _ in range(unread_count(stream))
                        ]
                        await self._deliver(await self._log(chunks))
                tasks.cancel_scope.cancel()
        except Exception as error:  # it would bring down every other run
            log_failure(f"serving the run {self.id}", error)
        finally:
            self.ended.set()
            self._notify()

    async def relay(self, deliver: Callable[[list[Event]], Awaitable[None]]) -> None:
        """Pass on the events as they come."""
        while self._undelivered or not self.ended.is_set():
            if events := list(self._undelivered):
                await deliver(events)
                del self._undelivered[: len(events)]
                self._notify()
            else:
                await self._changed.wait()

    async def leave(self) -> None:
        """The client has gone: stop the run, and wait until its end is in the log."""
        self._attached = False
        self.stop("the client left")
        self._notify()
        with anyio.CancelScope(shield=True):
            await self.ended.wait()

    def _notify(self) -> None:
        changed, self._changed = self._changed, anyio.Event()
        changed.set()

    async def _deliver(self, events: list[Event]) -> None:
        if self._attached:
            self._undelivered += events
            self._notify()
        # A client that has stopped reading does not keep the end out of the log.
        while self._attached and self._undelivered and self._stream.result is None:
            await self._changed.wait()

    async def _log(self, chunks: list[StreamChunk]) -> list[Event]:
        chunks = [redacted(chunk, self._stream) for chunk in chunks]
        lines = [to_line(chunk.to_dict()) for chunk in chunks]
        after, result = self._length, self._stream.result if chunks[-1].is_done else None
        if result is None:
            state = summary("running", total_usage_of(self._stream))
        else:
            state = summary(result.status, result.total_usage, result)
            log_failures(f"the run {self.id}", self._stream)
        self._length += len(lines)
        self._bytes += sum(map(len, lines))
        if self._bytes > MAX_LOG_BYTES:
            self.stop(f"the run's log is over {MAX_LOG_BYTES:,} bytes")
        if self._is_logged:
            try:
                append = self._store.append
                if not await with_retries(append, self.id, after, lines, state, result is not None):
                    raise StoreError(_LOG_LOST)
            except StoreError as error:
                self._lose_log(error)
        return [
            (position if self._is_logged else None, chunk, line)
            for position, (chunk, line) in enumerate(zip(chunks, lines, strict=True), after + 1)
        ]

    async def _hold_lease(self) -> None:
        while True:
            await anyio.sleep(POLL_SECONDS)
            self._notify()  # the run may have ended while its client was not reading
            try:
                stop = await with_retries(self._store.renew, self.id) if self._is_logged else False
                if stop is None and self._stream.result is None:
                    raise StoreError(_LOG_LOST)
            except StoreError as error:
                self._lose_log(error)
            else:
                if stop:
                    self.stop(STOPPED)

    def _lose_log(self, error: StoreError) -> None:
        """Nobody could follow or stop the run any more, so it must not go on spending."""
        if self._is_logged:
            self._is_logged = False
            log_failure(f"logging the run {self.id}", error)
            self.stop("the run's log is unavailable")
