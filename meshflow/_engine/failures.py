"""Telling failures from cancellations, and reporting each once, root cause first."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import anyio

from meshflow._data.chunks import StreamChunk
from meshflow._data.errors import MeshflowError, RunTimeout, leaves


def scope_is_cancelled() -> bool:
    return anyio.current_effective_deadline() == -math.inf


def find_interrupt(error: BaseException) -> BaseException | None:
    """The `KeyboardInterrupt`, `SystemExit` or the like within `error`."""
    ordinary = (Exception, anyio.get_cancelled_exc_class())
    return next((leaf for leaf in leaves(error) if not isinstance(leaf, ordinary)), None)


def stray_cancellation(name: str, error: BaseException) -> MeshflowError:
    failure = MeshflowError(f"{name} raised {type(error).__name__}, but nobody cancelled it")
    failure.__cause__ = error
    return failure


@contextmanager
def time_limit(what: str, seconds: float | None) -> Iterator[None]:
    """Raise `RunTimeout` if the block outlasts `seconds`, even if its cleanup fails too."""
    if seconds is None:
        yield
        return
    cause = None
    with anyio.move_on_after(seconds) as scope:
        try:
            yield
        except Exception as error:
            if not scope.cancel_called:
                raise
            cause = error
    if scope.cancelled_caught or cause is not None:
        raise timed_out(what, seconds) from cause


def timed_out(what: str, seconds: float) -> RunTimeout:
    return RunTimeout(f"{what} timed out after {seconds:g} s")


class ErrorLog:
    """Puts a run's `error` chunks in order.

    A node that fails is reported at once. A failure that belongs to no open node is held until
    the nodes that it brings down have closed. And what goes wrong in cleaning up after a
    cancellation is held until the cause of that cancellation is out.
    """

    def __init__(self, send: Callable[[StreamChunk], None]) -> None:
        self.first: Exception | None = None
        self._send = send
        self._held: list[StreamChunk] = []
        self._aftermath: dict[int, tuple[Exception, StreamChunk]] = {}

    def report(self, error: Exception | None, chunk: StreamChunk) -> None:
        self.hold(error, chunk)
        self.flush()

    def hold(self, error: Exception | None, chunk: StreamChunk) -> None:
        if self.first is None:
            self.first = error
        self._held.append(chunk)

    def flush(self) -> None:
        held, self._held = self._held, []
        for chunk in held:
            self._send(chunk)

    def defer(self, error: Exception, chunk: StreamChunk) -> None:
        self._aftermath[id(error)] = error, chunk

    def is_deferred(self, error: Exception) -> bool:
        return id(error) in self._aftermath

    def finish(self) -> None:
        for error, chunk in self._aftermath.values():
            self.hold(error, chunk)
        self._aftermath.clear()
        self.flush()
