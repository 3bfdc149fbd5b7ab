"""Putting the tool calls of a Chat Completions reply together from their fragments. No I/O.

By the protocol, an index names a call, and its first fragment has the id and the name. Real servers
leave out, repeat or vary each of the three, so the arguments help to tell where a call ends.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

import attrs

from meshflow.models._wire.parser import check_call_count

_DECODER = json.JSONDecoder()
_SPACE = re.compile(r"\s*")
_PUNCTUATION = re.compile(r'[{}"\\]')


@attrs.define
class Call:
    id: str = ""
    name: str = ""
    fragments: list[str] = attrs.field(factory=list)
    extra_content: dict[str, Any] | None = None
    ids_vary: bool = False
    # How far `is_whole` has read, so that it reads each fragment once.
    _read: int = 0
    _depth: int = 0
    _in_string: bool = False
    _escaped_at: int = -1

    def is_whole(self) -> bool:
        """Whether the arguments have begun, and every brace in them is closed."""
        for fragment in self.fragments[self._read :]:
            for mark in _PUNCTUATION.finditer(fragment):
                if mark.start() == self._escaped_at:
                    continue
                if mark[0] == "\\":
                    self._escaped_at = mark.end()
                elif mark[0] == '"':
                    self._in_string = not self._in_string
                elif not self._in_string:
                    self._depth += 1 if mark[0] == "{" else -1
            self._escaped_at -= len(fragment)
        self._read = len(self.fragments)
        return bool(self.fragments) and self._depth <= 0

    def continues_with(self, id: str, name: str, arguments: str) -> bool:
        if not (name and self.name):
            return True
        if name != self.name:
            return False
        opens = arguments.lstrip().startswith("{")
        if not (id or self.id):  # whole calls that have only a name, or a name in every fragment
            is_placeholder = self.fragments == ["{}"] and arguments != "{}"
            return is_placeholder or not (opens and self.is_whole())
        if not (id and self.id) or id == self.id:
            return True
        if self.is_whole():
            return self.ids_vary and not opens
        # After a call with no arguments, only a fragment that is not whole goes on with it.
        return bool(self.fragments or (arguments and not _objects_in(arguments)))

    def arguments(self) -> list[str]:
        """Those of each call that is here. Usually there is one, which may be broken."""
        text = "".join(self.fragments)
        objects = _objects_in(text)
        if not objects and len(self.fragments) > 1:
            *earlier, last = self.fragments
            # A server may send all that it has so far, each time or just at the end.
            if last.startswith("".join(earlier)) or all(map(last.startswith, earlier)):
                objects = _objects_in(last)
        # An empty object is a placeholder, and an equal one is the same arguments again.
        distinct = {json.dumps(value, sort_keys=True): source for source, value in objects if value}
        return list(distinct.values()) or [objects[0][0] if objects else text]


class Calls:
    def __init__(self) -> None:
        self._calls: list[Call] = []
        self._by_id: dict[str, Call] = {}
        self._by_index: dict[int, Call] = {}
        self._early_extra_content: dict[str, Any] | None = None

    def add(self, index: int | None, id: str, name: str, arguments: str) -> tuple[Call, str]:
        """Returns the call that this fragment belongs to, and what the model wrote in it."""
        call = self._find(index, id, name, arguments)
        if call is None or not call.continues_with(id, name, arguments):
            check_call_count(len(self._calls) + 1)
            self._calls.append(call := Call(extra_content=self._early_extra_content))
            self._early_extra_content = None
        if index is not None:
            self._by_index[index] = call
        if id and not call.id:
            call.id, self._by_id[id] = id, call
        call.ids_vary |= id not in ("", call.id)
        if arguments:
            call.fragments.append(arguments)
        written = arguments if call.name else name + arguments
        call.name = call.name or name
        return call, written

    def has_id(self, id: str) -> bool:
        return id in self._by_id

    def add_extra_content(self, extra_content: dict[str, Any]) -> None:
        """What came beside the calls is for the latest, or else for the first to come."""
        if self._calls:
            self._calls[-1].extra_content = extra_content
        else:
            self._early_extra_content = extra_content

    def _find(self, index: int | None, id: str, name: str, arguments: str) -> Call | None:
        latest = self._calls[-1] if self._calls else None
        if index is None:
            return self._by_id.get(id, latest)
        if call := self._by_index.get(index):
            return call if call.id == id else self._by_id.get(id, call)
        if name:
            return None
        unfinished = latest if arguments and latest and not latest.is_whole() else None
        return self._by_id.get(id, unfinished)

    def finish(self) -> Iterator[tuple[Call, str]]:
        """Each call with its arguments. One that was found within another has only its name."""
        for call, following in zip_longest(self._calls, self._calls[1:]):
            goes_on = following and following.ids_vary and following.name == call.name
            if goes_on and call.fragments == ["{}"]:
                continue  # the placeholder of a server that gives each fragment an id
            first, *others = call.arguments()
            yield call, first
            yield from ((Call(name=call.name), arguments) for arguments in others)


def _objects_in(text: str) -> list[tuple[str, dict[str, Any]]]:
    """The source and value of each, if `text` is nothing but JSON objects one after another."""
    objects, end = [], 0
    while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, end = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError):
            return []
        if not isinstance(value, dict):
            return []
        objects.append((text[start:end], value))
        check_call_count(len(objects))
    return objects
