"""Remembering something about one conversation, which has no id but how it begins."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Generic, TypeVar

from meshflow._data.messages import Message

T = TypeVar("T")

MAX_REMEMBERED = 4096

_lock = threading.Lock()


class PrefixMemory(Generic[T]):
    """It keeps only hashes of the messages, and forgets the oldest entry first."""

    def __init__(self) -> None:
        self._values: dict[int, frozenset[T]] = {}

    def remember(self, scope: Hashable, messages: Sequence[Message], items: Iterable[T]) -> None:
        *_, key = _keys(scope, messages)
        with _lock:
            self._values[key] = frozenset(items)
            if len(self._values) > MAX_REMEMBERED:
                del self._values[next(iter(self._values))]

    def recall(self, scope: Hashable, messages: Sequence[Message]) -> set[T]:
        """What was remembered in `scope` of `messages`, or of any beginning of them."""
        keys = _keys(scope, messages) if self._values else ()
        return {item for key in keys for item in self._values.get(key, ())}


def _keys(scope: Hashable, messages: Sequence[Message]) -> Iterator[int]:
    """Instructions are passed over, since they may tell the time."""
    said = ((m.role, m.role != "system" and m.content, m.call_id, m.files) for m in messages)
    return itertools.accumulate(said, lambda key, each: hash((key, each)), initial=hash(scope))
