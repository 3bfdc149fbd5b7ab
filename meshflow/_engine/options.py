"""The keywords that every way of starting a run takes."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import attrs

from meshflow._data.chunks import StreamChunk
from meshflow._data.messages import Message, ToolCall
from meshflow._data.results import Result
from meshflow._steps.budget import Budget
from meshflow._util import checks

Approver = Callable[[ToolCall], Awaitable[bool | str]]


def checked_history(history: Iterable[Message]) -> tuple[Message, ...]:
    return checks.each("history", history, Message)


@attrs.frozen(kw_only=True)
class Options:
    """See `RunOptions`, which is how callers meet these."""

    history: tuple[Message, ...] = attrs.field(default=(), converter=checked_history)
    deps: Any = None
    model: Any = None  # the engine only carries it
    timeout: float | None = None
    budget: Budget | None = None
    approve: Approver | None = None
    on_chunk: Callable[[StreamChunk], object] | None = None
    on_end: Callable[[Result[Any]], Awaitable[object]] | None = None
    buffer_size: int = 64

    def __attrs_post_init__(self) -> None:
        checks.amount("timeout", self.timeout)
        checks.count("buffer_size", self.buffer_size, minimum=0)
        if self.budget is not None:
            checks.instance("budget", self.budget, Budget)
        for name in ("approve", "on_chunk", "on_end"):
            checks.function(name, getattr(self, name))
        if inspect.iscoroutinefunction(self.on_chunk):
            raise TypeError("on_chunk must be a plain function; await things in on_end instead")
