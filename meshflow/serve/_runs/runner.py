"""A run on this replica: it writes the log, holds the lease, and obeys a stop."""

from __future__ import annotations

import re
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
from meshflow.serve._web.events import log_failure, log_failures, to_line
from meshflow.serve._web.files import served_message
from meshflow.serve._web.view import ClientView

POLL_SECONDS = 0.5
MAX_LOG_BYTES = 64 * 2**20
STOPPED = "a client asked to stop"
SHUTTING_DOWN = "the server is shutting down"
RUN_ID = re.compile(r"[\w-]{24}", re.ASCII)
_LOG_LOST = "its log has been lost, or closed by another replica"

Event = tuple[int | str | None, StreamChunk, str]
"""An id, unless the log lacks it; the chunk; and its JSON."""

Render = Callable[[Event], str]
"""Turns one run's events into what its client is sent."""


def new_run_id() -> str:
    run_id = secrets.token_urlsafe(18)
    return new_run_id() if run_id.startswith("-") else run_id  # which a command takes for a flag


def summary(status: str, usage: Usage) -> dict[str, Any]:
    """What `GET /runs/{id}` says of a run that has no result."""
    return {"status": status, "usage": usage.to_dict(), "output": "", "messages": []}


def final_summary(result: Result[Any], done: StreamChunk) -> dict[str, Any]:
    said = {"output": result.output, "messages": list(map(served_message, result.messages))}
    value = {"value": done.metadata["value"]} if "value" in done.metadata else {}
    return summary(result.status, result.total_usage) | said | value


class Runner:
    def __init__(self, store: RunLogs, view: ClientView, *, attached: bool) -> None:
        self.id = self._log_id = view.run_id
        self.view = view
        self.ended = anyio.Event()
        self._store = store
        self._stream: Stream[StreamChunk] = view.stream
        self._length = self._bytes = 0
        self._is_logged = True
        # An attached run goes at the pace of the client that started it.
        self._attached = attached
        self._undelivered: list[Event] = []
        self._changed = anyio.Event()

    async def create_log(self, owner: str) -> None:
        state = to_line(summary("running", NO_USAGE))
        await with_retries(self._store.create, self._log_id, owner, state)

    def stop(self, reason: str) -> None:
        self._stream.cancel(reason)

    def shut_down(self) -> None:
        self.stop(SHUTTING_DOWN)

    async def main(self) -> None:
        try:
            async with TaskGroup() as tasks:
                await self._run(tasks)
                tasks.cancel_scope.cancel()
        except Exception as error:  # it would bring down every other run
            log_failure(f"serving the run {self.id}", error)
        finally:
            self.ended.set()
            self._notify()

    async def _run(self, helpers: TaskGroup) -> None:
        helpers.start_soon(self._hold_lease, name="meshflow lease")
        async with self._stream as stream:
            async for chunk in stream:
                # Whatever else has arrived shares this trip to the store.
                chunks = [chunk] + [await anext(stream) for _ in range(unread_count(stream))]
                if chunks[-1].is_done:
                    log_failures(f"the run {self.id}", stream)
                await self._deliver(await self._log(list(map(self.view.chunk, chunks))))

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
        if (result := self._stream.result) is not None and chunks[-1].is_done:
            state = final_summary(result, chunks[-1])
        else:
            state = summary("running", total_usage_of(self._stream))
        return await self._append(chunks, to_line(state))

    async def _append(self, chunks: list[StreamChunk], state: str) -> list[Event]:
        lines = [to_line(chunk.to_dict()) for chunk in chunks]
        after, is_last = self._length, chunks[-1].is_done
        self._length += len(lines)
        self._bytes += sum(map(len, lines))
        if self._bytes > MAX_LOG_BYTES:
            self.stop(f"the run's log is over {MAX_LOG_BYTES:,} bytes")
        if self._is_logged:
            try:
                append = self._store.append
                if not await with_retries(append, self._log_id, after, lines, state, is_last):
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
                renew = self._store.renew
                stop = await with_retries(renew, self._log_id) if self._is_logged else False
                if stop is None and self._stream.result is None:
                    raise StoreError(_LOG_LOST)
            except StoreError as error:
                self._lose_log(error)
            else:
                if stop:
                    self.stop(STOPPED)

    def _lose_log(self, error: StoreError) -> None:
        if self._is_logged:
            self._is_logged = False
            log_failure(f"logging the run {self.id}", error)
            self._without_log()

    def _without_log(self) -> None:
        """Nobody could follow or stop the run any more, so it must not go on spending."""
        self.stop("the run's log is unavailable")
