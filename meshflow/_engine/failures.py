"""Telling failures from cancellations and interrupts."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

import anyio

from meshflow._data.errors import MeshflowError, RunTimeout, leaves


class Unwinding(MeshflowError):
    """Stands in for a cancellation, in a shielded task that cannot go on in a stopped run."""

    def __str__(self) -> str:
        return "the run is stopping, so this call cannot go on"


def scope_is_cancelled() -> bool:
    return anyio.current_effective_deadline() == -math.inf


def real_failures(error: BaseException) -> list[Exception]:
    """The exceptions within `error`, without cancellations and what stands in for them."""
    return [e for e in leaves(error) if isinstance(e, Exception) and not isinstance(e, Unwinding)]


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
