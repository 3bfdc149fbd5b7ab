"""A run on this replica: it writes the log, passes the events to its client, and obeys a stop."""

from __future__ import annotations

import itertools
import re
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import anyio

from meshflow._data.chunks import StreamChunk
from meshflow._data.results import Result
from meshflow._data.usage import NO_USAGE, Usage
from meshflow._engine.hooks import OnEnd
from meshflow._engine.stream import chunks_of, read_ready
from meshflow._util.host import current_loop
from meshflow.serve._runs.log import chunk_line, log_failure, to_line
from meshflow.serve._runs.reporting import Unreported
from meshflow.serve._runs.store import RunLogs, StoreError, with_retries
from meshflow.serve._runs.view import ClientView

MAX_LOG_BYTES = 64 * 2**20
LATE_SECONDS = 300
"""How long an ended run's last events are kept for a store that is away."""
LATE_TRY_SECONDS = 1
STOPPED = "a client asked to stop"
SHUTTING_DOWN = "the server is shutting down"
RUN_ID = re.compile(r"[\w-]{24}", re.ASCII)
_LOG_LOST = "its log has been lost, or closed by another replica"

Event = tuple[int | str | None, StreamChunk, str]
"""An id, unless the log lacks it; the chunk; and its JSON."""

Batch = tuple[int, list[str], str, bool]
"""The arguments of one `RunLogs.append`, after the log's id."""

Render = Callable[[Event], str]
"""Turns one run's events into what its client is sent."""


def new_run_id() -> str:
    run_id = secrets.token_urlsafe(18)
    return new_run_id() if run_id.startswith("-") else run_id  # which a command takes for a flag


def summary(status: str, usage: Usage) -> dict[str, Any]:
    """What `GET /runs/{id}` says of a run that has no result."""
    return {"status": status, "usage": usage.to_dict(), "output": "", "messages": []}


def final_summary(view: ClientView, done: StreamChunk) -> dict[str, Any]:
    result = view.run.result
    assert result is not None
    said = {"output": result.output, **view.messages()}
    value = {"value": done.metadata["value"]} if "value" in done.metadata else {}
    return summary(result.status, result.total_usage) | said | value


class Runner:
    def __init__(self, store: RunLogs, view: ClientView, *, attached: bool) -> None:
        self.id = self.log_id = view.run_id
        self.view = view
        self.ended = anyio.Event()
        self._store = store
        self._stream = chunks_of(view.run)
        self._length = self._bytes = 0
        self._was_created = False
        self._is_logged = True
        self._usage = NO_USAGE
        self._running_summary = to_line(summary("running", NO_USAGE))
        # An attached run goes at the pace of the client that started it.
        self._attached = attached
        self._undelivered: list[Event] = []
        loop = current_loop()
        self._logged, self._delivered = loop.new_reusable_event(), loop.new_reusable_event()
        self.on_first_call: Callable[[str], Awaitable[None]] | None = None
        """It gets the run's id before any client learns of a tool call."""
        self.on_refused_task: Callable[[str], Awaitable[None]] | None = None
        """It is awaited before any client learns that the run has ended without its task."""
        self._unlogged: list[Batch] = []
        self._unreported: Unreported | None = None
        view.run.server = self

    async def create_log(self, owner: str) -> None:
        await with_retries(self._store.create, self.log_id, owner, self._running_summary)
        self._was_created = True

    def stop(self, reason: str) -> None:
        self._stream.cancel(reason)

    def shut_down(self) -> None:
        self.stop(SHUTTING_DOWN)

    async def main(self) -> None:
        try:
            await self._run()
        except Exception as error:  # it would bring down every other run
            log_failure(f"serving the run {self.id}", error)
        finally:
            self.ended.set()
            self._logged.wake()

    async def _run(self) -> None:
        async with self._stream as stream:
            async for chunk in stream:
                # Wait until the client has the earlier events, which it nearly always does by now.
                # But one that has stopped reading does not keep the run's end out of the log.
                while self._undelivered and self._attached and stream.result is None:
                    await self._delivered.wait()
                chunks = [chunk, *read_ready(stream)]  # so that they share a trip to the store
                if chunks[-1].is_done:
                    for error in self.view.run.ending.failures:
                        log_failure(f"the run {self.id}", error)
                    if self.on_refused_task and (refusal := self.view.refusal_of_task):
                        await self.on_refused_task(refusal)
                if self.on_first_call and any(each.kind == "tool_call" for each in chunks):
                    await self.on_first_call(self.id)
                    self.on_first_call = None
                events = await self._log(list(map(self.view.chunk, chunks)))
                if self._attached:
                    self._undelivered += events
                    self._logged.wake()

    # What is still owed once the run has ended

    def hook_failed(self, error: Exception, unreported: OnEnd | None, result: Result[Any]) -> None:
        log_failure(f"{'on_end' if unreported else 'recording on_end'} of the run {self.id}", error)
        if unreported is not None and result.status != "paused":  # or the next attempt reports it
            self._unreported = Unreported(
                unreported, result, getattr(self.view.run.recorder, "lease", None)
            )

    async def report_again(self, closing: anyio.Event) -> None:
        if self._unreported is not None:
            await self._unreported.keep_trying(closing)

    @property
    def owes_events(self) -> bool:
        return bool(self._unlogged)

    async def log_late(self, closing: anyio.Event) -> None:
        """Once the store is back, give its readers the ending that `on_end` got."""
        end = anyio.current_time() + LATE_SECONDS
        while self._unlogged:
            is_last = closing.is_set() or anyio.current_time() > end
            with anyio.move_on_after(LATE_TRY_SECONDS), suppress(StoreError):
                while self._unlogged:
                    if not await self._store.append(self.log_id, *self._unlogged[0]):
                        return
                    del self._unlogged[0]
            if is_last or not self._unlogged:
                return
            await anyio.sleep(0.2)

    def _keep_for_later(self, batch: Batch) -> None:
        self._unlogged.append(batch)

    # For the response that the run is attached to

    async def relay(self, deliver: Callable[[list[Event]], Awaitable[None]]) -> None:
        """Pass on the events as they come."""
        while self._undelivered or not self.ended.is_set():
            if events := list(self._undelivered):
                await deliver(events)
                del self._undelivered[: len(events)]
                self._delivered.wake()
            else:
                await self._logged.wait()

    async def leave(self) -> None:
        """The client has gone: stop the run, and wait until its end is in the log."""
        self._attached = False
        self.stop("the client left")
        self._delivered.wake()
        with anyio.CancelScope(shield=True):
            await self.ended.wait()

    # For `keep_leases`

    @property
    def has_lease(self) -> bool:
        return self._was_created and self._is_logged

    def check_for_end(self) -> None:
        """The run may have ended while its client was not reading."""
        self._delivered.wake()

    def renewed(self, stop: bool | None) -> None:
        """With the store's answer."""
        if stop:
            self.stop(STOPPED)
        elif stop is None and self._stream.result is None:
            self.lose_log(StoreError(_LOG_LOST))

    def lose_log(self, error: Exception) -> None:
        if self._is_logged and not self.ended.is_set():
            self._is_logged = False
            log_failure(f"logging the run {self.id}", error)
            self._without_log()

    def _without_log(self) -> None:
        """Nobody could follow or stop the run any more, so it must not go on spending."""
        self.stop("the run's log is unavailable")

    # Writing the log

    async def _log(self, chunks: list[StreamChunk]) -> list[Event]:
        if chunks[-1].is_done:
            return await self._append(chunks, to_line(final_summary(self.view, chunks[-1])))
        if (usage := self.view.run.total_usage) is not self._usage:
            self._usage, self._running_summary = usage, to_line(summary("running", usage))
        return await self._append(chunks, self._running_summary)

    async def _append(self, chunks: list[StreamChunk], state: str) -> list[Event]:
        lines = list(map(chunk_line, chunks))
        after, is_last = self._length, chunks[-1].is_done
        self._length += len(lines)
        self._bytes += sum(map(len, lines))
        if self._bytes > MAX_LOG_BYTES:
            self.stop(f"the run's log is over {MAX_LOG_BYTES:,} bytes")
        if self._is_logged:
            try:
                append = self._store.append_with_retries
                if not await append(self.log_id, after, lines, state, is_last):
                    raise StoreError(_LOG_LOST)
            except StoreError as error:
                self.lose_log(error)
        if not self._is_logged:
            self._keep_for_later((after, lines, state, is_last))
        positions = itertools.count(after + 1) if self._is_logged else itertools.repeat(None)
        return list(zip(positions, chunks, lines, strict=False))
