"""Calling the user's `on_chunk` and `on_end`."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable
from typing import Any

from meshflow._data.chunks import StreamChunk
from meshflow._data.results import Result
from meshflow._engine.failures import find_interrupt, stray_cancellation, time_limit

ON_END_SECONDS = 10

NOT_PLAIN = "on_chunk must be a plain function; await things in on_end instead"

OnChunk = Callable[[StreamChunk], object]
OnEnd = Callable[[Result[Any]], Awaitable[object]]


def call_on_chunk(on_chunk: OnChunk, chunk: StreamChunk) -> None:
    """Raises `TypeError` if the hook returns work that does nothing until it is awaited."""
    if (returned := on_chunk(chunk)) is None:
        return
    # A task or a future is awaitable too, but runs by itself, and so can be cancelled.
    if inspect.isasyncgen(returned) or (
        inspect.isawaitable(returned) and not hasattr(returned, "cancel")
    ):
        if inspect.iscoroutine(returned):
            returned.close()  # or it would warn as well
        raise TypeError(NOT_PLAIN)


async def call_on_end(on_end: OnEnd, result: Result[Any]) -> None:
    """The caller shields this, so a cancellation that comes out of the hook is a failure."""
    try:
        with time_limit("on_end", ON_END_SECONDS):
            if inspect.isawaitable(returned := on_end(result)):
                await returned
    except BaseException as error:
        if isinstance(error, Exception) or find_interrupt(error) is not None:
            raise
        raise stray_cancellation("on_end", error) from error
