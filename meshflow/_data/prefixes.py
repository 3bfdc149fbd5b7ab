"""Remembering something about one conversation, which has no id but how it begins."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Hashable, Iterator, Sequence
from typing import Generic, TypeVar

from meshflow._data.messages import Message

T = TypeVar("T")

MAX_REMEMBERED = 4096

_lock = threading.Lock()


class PrefixMemory(Generic[T]):
    """It keeps only hashes of the messages, and forgets the oldest entry first."""

    def __init__(self) -> None:
        self._values: dict[int, T] = {}

    def remember(self, scope: Hashable, messages: Sequence[Message], value: T) -> None:
        *_, key = _keys(scope, messages)
        with _lock:
            self._values[key] = value
            if len(self._values) > MAX_REMEMBERED:
                del self._values[next(iter(self._values))]

    def recall(self, scope: Hashable, messages: Sequence[Message]) -> list[T]:
        """What was remembered in `scope` of `messages`, or of any beginning of them."""
        found = map(self._values.get, _keys(scope, messages) if self._values else ())
        return [value for value in found if value is not None]


def _keys(scope: Hashable, messages: Sequence[Message]) -> Iterator[int]:
    """Instructions are passed over, since they may tell the time."""
    said = ((m.role, m.role != "system" and m.content, m.call_id, m.files) for m in messages)
    return itertools.accumulate(said, lambda key, each: hash((key, each)), initial=hash(scope))
