"""A typed reply as JSON data, while it is still being written."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import jiter

from meshflow._data.chunks import StreamChunk, is_between_replies
from meshflow._data.results import FINISHED, Result
from meshflow._engine.reader import NONE_ITEM

# Each snapshot parses the whole reply. Past this size, the reply must first grow by a share of
# its length, which makes the total cost linear.
EVERY_CHANGE_BELOW = 4096
GROWTH = 1 / 16

_OBJECT = re.compile(r"\{")
_OBJECT_OR_ARRAY = re.compile(r"\{|^[ \t\ufeff]*+\[", re.MULTILINE)
_OPEN_NUMBER = re.compile(r"\d(?:\.|[eE][+-]?)\Z")
_NOTHING = object()


class Snapshots:
    """Turns the chunks of an agent's run into the items of `stream_values`.

    With `is_wrapped`, the model was asked to put its answer under `value`.
    """

    def __init__(self, is_wrapped: bool, result: Callable[[], Result[Any] | None]) -> None:
        self._is_wrapped = is_wrapped
        self._result = result
        self._start_again()

    def _start_again(self) -> None:
        self._parts: list[str] = []
        self._size = 0
        self._due = 0.0
        self._latest: object = _NOTHING

    def pick(self, chunk: StreamChunk) -> object:
        if chunk.node_id == 1:
            if chunk.kind == "token":
                return self._add(chunk.content)
            is_reset = chunk.kind == "reset" and "keeps_text" not in chunk.metadata
            if is_reset or is_between_replies(chunk):  # what came before was not the answer
                self._start_again()
        elif chunk.kind == "done":
            result = self._result()
            if result is not None and result.status in FINISHED:
                return _as_item(result.value)
        return None

    def _add(self, token: str) -> object:
        self._parts.append(token)
        self._size += len(token)
        if self._size < self._due:
            return None
        if self._size >= EVERY_CHANGE_BELOW:
            self._due = self._size * (1 + GROWTH)
        self._parts = [text := "".join(self._parts)]
        data = self._read(text)
        if data is _NOTHING or data == self._latest:
            return None
        self._latest = data
        return _as_item(data)

    def _read(self, text: str) -> object:
        """What is not plain JSON gives no snapshot, and may yet be read once it is whole."""
        if (start := (_OBJECT_OR_ARRAY if self._is_wrapped else _OBJECT).search(text)) is None:
            return _NOTHING
        json = text[start.end() - 1 :].encode(errors="replace")
        try:
            data = jiter.from_json(json, partial_mode="trailing-strings", allow_inf_nan=False)
        except ValueError:
            return _NOTHING
        # jiter 0.21 leaves out an unfinished number such as `1.`, though the last snapshot had
        # its `1`. This check can go once jiter keeps the digits that it has read.
        if _OPEN_NUMBER.search(text[-3:]) and data == jiter.from_json(json, partial_mode="on"):
            return _NOTHING
        return data.get("value", _NOTHING) if self._is_wrapped and isinstance(data, dict) else data


def _as_item(value: object) -> object:
    return NONE_ITEM if value is None else value
