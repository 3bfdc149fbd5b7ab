"""The summaries that one `Trim` has paid for."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Awaitable, Callable

import anyio
import anyio.lowlevel

MAX_CHARACTERS = 8_000_000
_PER_ENTRY = 200
"""What an entry counts as beside its text, so that short summaries are bounded too."""


class SummaryCache:
    """Keeps those that were used last. Any thread and any event loop may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._summaries: OrderedDict[bytes, str] = OrderedDict()
        self._characters = 0
        self._in_progress: dict[tuple[object, bytes], anyio.Event] = {}

    def __reduce__(self) -> tuple[object, ...]:
        """A copy or a pickle starts empty."""
        return type(self), ()

    def get(self, key: bytes) -> str | None:
        with self._lock:
            if key in self._summaries:
                self._summaries.move_to_end(key)
            return self._summaries.get(key)

    def put(self, key: bytes, summary: str) -> None:
        with self._lock:
            if key in self._summaries:
                self._remove(key)
            self._summaries[key] = summary
            self._characters += len(summary) + _PER_ENTRY
            while self._characters > MAX_CHARACTERS:
                self._remove(next(iter(self._summaries)))

    def _remove(self, key: bytes) -> None:
        self._characters -= len(self._summaries.pop(key)) + _PER_ENTRY

    async def get_or_make(self, key: bytes, make: Callable[[], Awaitable[str]]) -> str:
        """The tasks of one event loop wait for the first. If that one fails, the next has a try."""
        place = anyio.lowlevel.current_token(), key
        while place in self._in_progress:
            await self._in_progress[place].wait()
        if (summary := self.get(key)) is None:
            self._in_progress[place] = anyio.Event()
            try:
                self.put(key, summary := await make())
            finally:
                self._in_progress.pop(place).set()
        return summary
