"""The keywords of a run that the engine itself acts on."""

from __future__ import annotations

import inspect
from collections.abc import Iterable

import attrs

from meshflow._data.files import File, checked_files
from meshflow._data.messages import Message
from meshflow._engine.hooks import NOT_PLAIN, OnChunk, OnEnd
from meshflow._util import checks


def checked_history(history: Iterable[Message]) -> tuple[Message, ...]:
    return checks.each("history", history, Message)


@attrs.frozen(kw_only=True)
class Options:
    """See `RunOptions`, which is how callers meet these."""

    history: tuple[Message, ...] = attrs.field(default=(), converter=checked_history)
    files: tuple[File, ...] = attrs.field(default=(), converter=checked_files)
    timeout: float | None = None
    on_chunk: OnChunk | None = None
    on_end: OnEnd | None = None
    buffer_size: int = 64

    def __attrs_post_init__(self) -> None:
        checks.amount("timeout", self.timeout)
        checks.count("buffer_size", self.buffer_size, minimum=0)
        checks.function("on_chunk", self.on_chunk)
        checks.function("on_end", self.on_end)
        if inspect.iscoroutinefunction(self.on_chunk):
            raise TypeError(NOT_PLAIN)
