"""One run: its task group, the ways it is stopped, and its closing chunks."""

from __future__ import annotations

import inspect
import itertools
import math
import threading
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

import anyio
import attrs

from meshflow._data.chunks import StreamChunk
from meshflow._data.errors import describe, leaves
from meshflow._data.results import Result, Status
from meshflow._data.usage import Usage
from meshflow._engine.buffer import Buffer, done_chunk, error_chunk
from meshflow._engine.context import Body, Context
from meshflow._engine.failures import (
    ErrorLog,
    find_interrupt,
    scope_is_cancelled,
    stray_cancellation,
    time_limit,
    timed_out,
)
from meshflow._engine.options import Options
from meshflow._engine.resources import Resources
from meshflow._util import tracing
from meshflow._util.host import Event, Loop, current_loop, protected
from meshflow._util.task_group import TaskGroup

ON_END_SECONDS = 10

# A task switch costs as much as ten chunks, so senders and readers make one only this often.
CHUNKS_PER_CHECKPOINT = 64

_enclosing: ContextVar[Run | None] = ContextVar("meshflow run", default=None)


def _never() -> int:
    return 0


class Run:
    """The state of one run. It never refers to its reader, whose going must be noticed."""

    # These exist once the run has started.
    loop: Loop
    resources: Resources
    interrupt_settled: Event
    _ended: Event

    def __init__(
        self, name: str, body: Body, task: str, options: Options, *, can_reset: bool = True
    ) -> None:
        self.name = name
        self.options = options
        self.can_reset = can_reset
        """Whether the reader understands a `reset` of the top node's text."""
        self.buffer = Buffer(options.buffer_size)
        self.send: Callable[[StreamChunk], None] = (
            self.buffer.send if options.on_chunk is None else self._observe_and_send
        )
        self.errors = ErrorLog(self.send)
        self.node_ids = itertools.count(1)
        self.started = False
        self.cause: Exception | str | None = None
        """Why the run is stopping: a failure of the whole run, or the reason for a cancel."""
        self.interrupt: BaseException | None = None
        self.result: Result[Any] | None = None
        self.fatal: Exception | None = None
        """Why the run failed. Failures that it recovered from may have come before."""
        self.failures: list[Exception] = []
        """All that were reported, once the run has ended."""
        self.calls = 0
        """How many calls of nodes are in progress."""
        self._root = Context(self, name, body, task, history=options.history)
        self._scope: anyio.CancelScope | None = None
        self._deadline = math.inf
        self._working = False
        self._answered = False
        self._stopped = False
        self._thread = 0
        self._outer: Run | None = None
        self._inner: set[Run] = set()
        """Runs that this one's models, tools or flows have started, and that have not ended."""
        self.turn = CHUNKS_PER_CHECKPOINT
        """Chunks that may be sent before the next checkpoint."""
        self._on_chunk = options.on_chunk
        self._on_chunk_error: Exception | None = None
        self._failure: Exception | None = None
        self._host_cancels: Callable[[], int] = _never

    @property
    def usage(self) -> Usage:
        """Of the requests that have ended so far."""
        return self._root.usage if self.result is None else self.result.usage

    # Sending

    def _observe_and_send(self, chunk: StreamChunk) -> None:
        if self._on_chunk is not None:
            self._observe(chunk)
        self.buffer.send(chunk)

    def needs_checkpoint(self) -> bool:
        """After sending: whether to await `checkpoint`. It seldom is, which saves a coroutine."""
        self.turn -= 1
        return self.turn <= 0 or self.buffer.waiting >= self.buffer.capacity

    async def checkpoint(self, *, for_room: bool = True) -> None:
        """A checkpoint that also waits while the reader is behind."""
        if self.cause is not None:
            self.stop(self.cause)
        self.turn = CHUNKS_PER_CHECKPOINT
        if for_room and self.cause is None and not self.buffer.has_room:
            await self.buffer.wait_in_line(self.loop)
        else:
            await self.loop.checkpoint()
        await self.raise_if_stopped()

    async def raise_if_stopped(self) -> None:
        """Let a cancellation take effect now, even one that is still on its way to the loop."""
        if self.cause is not None:
            self.stop(self.cause)
        await self.loop.checkpoint_if_cancelled()

    def _observe(self, chunk: StreamChunk) -> None:
        assert self._on_chunk is not None
        try:
            self._on_chunk(chunk)
        except Exception as error:
            if self._on_chunk_error is None:
                self._on_chunk_error = error
                self.stop(error)
        except BaseException as error:
            self.crash(error)

    # Stopping

    def cancel(self, reason: str) -> None:
        """Like `stop`, but safe from any thread, signal handler or finalizer."""
        if self.cause is None and self.result is None:
            self.cause = reason
            self.turn = 0
            if self.started:
                self.loop.call_soon(lambda: self.stop(reason))

    def stop(self, cause: Exception | str) -> None:
        """Cancel everything in the run. The first cause stands."""
        if self._timed_out():
            self.cause = timed_out(f"the run of {self.name}", self.options.timeout or 0)
        elif self.cause is None:
            self.cause = cause
        self._stopped = True
        self.turn = 0
        if self._scope is not None:
            self._scope.cancel()
        self.buffer.wake_senders()

    def crash(self, error: BaseException) -> None:
        """Stop because of an exception at the top of one of our tasks, with nowhere to go."""
        if interrupt := find_interrupt(error):
            self.interrupt = self.interrupt or interrupt
            self.stop(type(interrupt).__name__)
        elif failures := [leaf for leaf in leaves(error) if isinstance(leaf, Exception)]:
            self.stop(failures[0])
        elif not self.is_stopping():
            self.stop(stray_cancellation(self.name, error))

    def is_stopping(self) -> bool:
        return self.cause is not None or self._timed_out() or self._host_cancels() > 0

    def _timed_out(self) -> bool:
        return not self._stopped and self._scope is not None and self._scope.cancel_called

    async def join(self) -> None:
        """Wait for the end. asyncio's `task.cancel()` gets through a shield, so it is put off."""
        if _enclosing.get() is self:
            # The caller may be a part of this run, which ends only if the caller does.
            if self._working:
                await self._ended.wait()
            return
        put_off = None
        while self.result is None:
            try:
                with anyio.CancelScope(shield=True):
                    await self._ended.wait()
            except self.loop.cancelled as cancellation:
                put_off = cancellation
        if put_off is not None:
            raise put_off

    # Running

    def start(self) -> None:
        """Start the clock. The caller sees to it that some task runs `main`."""
        self.loop = current_loop()
        self._ended = self.loop.new_event()
        self.interrupt_settled = self.loop.new_event()
        if self.options.timeout is not None:
            self._deadline = anyio.current_time() + self.options.timeout
        self._thread = threading.get_ident()
        if (outer := _enclosing.get()) is not None and outer._working:
            self._root.depth = outer._root.depth + 1
            if outer._thread == self._thread:
                self._outer = outer
                outer._inner.add(self)
        self.started = True

    @protected
    async def main(self) -> None:
        """Do the work, then close the stream. Only a cancellation from outside is raised."""
        with tracing.tracer.run(self):
            await self._work_and_finish()

    async def _work_and_finish(self) -> None:
        _enclosing.set(self)
        self._host_cancels = self.loop.native_cancels()
        self.buffer.open_channel()
        self._working = True
        try:
            async with TaskGroup() as tasks:
                self.resources = Resources(tasks, self.crash)
                tasks.start_soon(self._work, name=f"meshflow run of {self.name}")
        except GeneratorExit:
            raise
        except BaseException as error:
            if find_interrupt(error) is None:
                self.stop("")
                await self._finish()
                raise
            self.crash(error)
        await self._finish()

    @protected
    async def _work(self) -> None:
        root = self._root
        try:
            with anyio.CancelScope(deadline=self._deadline) as self._scope:
                try:
                    await root.execute()
                    self._answered = self.cause is None and not scope_is_cancelled()
                finally:
                    if self._timed_out() or scope_is_cancelled():
                        self.stop("")  # by its deadline, or by a scope around the reader's block
        except Exception as error:
            self._failure = error  # and `execute` has reported it
        except GeneratorExit:
            raise
        except BaseException as error:
            self.crash(error)
        finally:
            self._scope = None
            self.resources.close()

    async def _finish(self) -> None:
        self._working = False
        del self.resources
        result = self._conclude()

        async def wind_up() -> None:
            nonlocal result
            # Leaving a bare stream only sets its end in motion.
            for run in [run for run in self._inner if run.cause is not None]:
                await run.join()
            if self.options.on_end is not None:
                result = await self._call_on_end(self.options.on_end, result)

        if self._inner or self.options.on_end is not None:
            await self.loop.undisturbed(wind_up)
        self._close(result)

    def close_unstarted(self) -> None:
        """Close a run whose `main` will never be called."""
        if self.result is None:
            self.stop("")
            self._close(self._conclude())

    def _conclude(self) -> Result[Any]:
        """Decide the status, and send the `error` chunks that are still owed."""
        root, cause, failure = self._root, self.cause, self._failure
        status: Status
        aftermath = failure is not None and cause is not None and self.errors.is_deferred(failure)
        if failure is not None and failure is not cause and not aftermath:
            status = "failed"  # by itself; a reader who left on seeing that changes nothing
            self.fatal = failure
        elif isinstance(cause, Exception):
            status = "failed"
            self._report(cause)
        elif self._answered:
            status = "completed"
        else:
            status = "cancelled"
            message = f"cancelled: {cause}" if cause else "cancelled"
            self.errors.report(None, error_chunk(message, "Cancelled", root.name, root.usage))
        self.errors.finish()
        if self._on_chunk_error is not None:
            status = "failed"
            self._report(self._on_chunk_error)
        if status == "completed" and self.errors.first is not None:
            status = "partial"
        return root.result(status, self.errors.first)

    async def _call_on_end(
        self, on_end: Callable[[Result[Any]], Awaitable[object]], result: Result[Any]
    ) -> Result[Any]:
        try:
            with time_limit("on_end", ON_END_SECONDS):
                if inspect.isawaitable(returned := on_end(result)):
                    await returned
        except Exception as error:
            return self._fail_late(result, error)
        except GeneratorExit:
            raise
        except BaseException as error:
            if find_interrupt(error) is None:
                return self._fail_late(result, stray_cancellation("on_end", error))
            self.crash(error)
        return result

    def _close(self, result: Result[Any]) -> None:
        self.result = result
        done = done_chunk(self.name, result)
        if self._on_chunk is not None:
            self._observe(done)
            self._on_chunk = None  # it has seen its `done`
            if (
                self._on_chunk_error is not None
                and id(self._on_chunk_error) not in self._root.errors
            ):
                self.result = self._fail_late(result, self._on_chunk_error)
                done = done_chunk(self.name, self.result)
        self.buffer.close(done)
        if self._outer is not None:
            self._outer._inner.discard(self)
        if self.started:
            self._ended.set()
        self.failures = list({id(error): error for error in self._root.errors.values()}.values())
        # These refer back here, which would leave the whole run to the cycle collector.
        del self._root, self.errors, self.send
        self._host_cancels = _never

    def _fail_late(self, result: Result[Any], error: Exception) -> Result[Any]:
        self._report(error)
        return attrs.evolve(result, status="failed", output="", value=None, error=self.errors.first)

    def _report(self, error: Exception) -> None:
        root = self._root
        if self.fatal is None:
            self.fatal = error
        if id(error) not in root.errors:
            root.errors[id(error)] = error
            chunk = error_chunk(describe(error), type(error).__name__, root.name, root.usage)
            self.errors.report(error, chunk)
