"""Putting the tool calls of a Chat Completions reply together from their fragments. No I/O.

By the protocol, an index names a call, and its first fragment has the id and the name. Real servers
leave out, repeat or vary each of the three, so the arguments help to tell where a call ends.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

import attrs

from meshflow.models._wire.arguments import objects_in, split_arguments
from meshflow.models._wire.parser import Kind, Piece, check_call_count, new_draft

_PUNCTUATION = re.compile(r'[{}"\\]')


@attrs.define
class Call:
    id: str = ""
    name: str = ""
    fragments: list[str] = attrs.field(factory=list)
    extra_content: dict[str, Any] | None = None
    ids_vary: bool = False
    kind: Kind = "call"
    """Of the pieces of its arguments."""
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
        return bool(self.fragments or (arguments and not objects_in(arguments)))


class Calls:
    def __init__(self) -> None:
        self._calls: list[Call] = []
        self._by_id: dict[str, Call] = {}
        self.by_index: dict[int, Call] = {}
        """A fragment that has only an index belongs to the call that is here."""
        self._early_extra_content: dict[str, Any] | None = None

    def add(
        self, index: int | None, id: str, name: str, arguments: str
    ) -> tuple[Call, list[Piece]]:
        """Returns the call that this fragment belongs to, and what the model wrote in it."""
        call = self._find(index, id, name, arguments)
        if call is None or not call.continues_with(id, name, arguments):
            check_call_count(len(self._calls) + 1)
            self._calls.append(call := Call(extra_content=self._early_extra_content))
            self._early_extra_content = None
        if index is not None:
            self.by_index[index] = call
        if id and not call.id:
            call.id, self._by_id[id] = id, call
        call.ids_vary |= id not in ("", call.id)
        written: list[Piece] = []
        if name and not call.name:
            call.name, written = name, [("call", name)]
            call.kind = "call" if call.fragments else new_draft(name, call.id)
        if arguments:
            call.fragments.append(arguments)
            written.append((call.kind, arguments))
        return call, written

    def has_id(self, id: str) -> bool:
        return id in self._by_id

    def add_extra_content(self, extra_content: dict[str, Any]) -> None:
        """Give a delta's own `extra_content` to the latest call, or else to the next one."""
        if self._calls:
            self._calls[-1].extra_content = extra_content
        else:
            self._early_extra_content = extra_content

    def _find(self, index: int | None, id: str, name: str, arguments: str) -> Call | None:
        latest = self._calls[-1] if self._calls else None
        if index is None:
            return self._by_id.get(id, latest)
        if call := self.by_index.get(index):
            return call if call.id == id else self._by_id.get(id, call)
        if name:
            return None
        unfinished = latest if arguments and latest and not latest.is_whole() else None
        return self._by_id.get(id, unfinished)

    def finish(self) -> Iterator[tuple[Call, str]]:
        """Each call with its arguments. A call that is split off from another has no id."""
        for call, following in zip_longest(self._calls, self._calls[1:]):
            goes_on = following and following.ids_vary and following.name == call.name
            if goes_on and call.fragments == ["{}"]:
                continue  # the placeholder of a server that gives each fragment an id
            first, *others = split_arguments(call.fragments)
            yield call, first
            yield from ((Call(name=call.name), arguments) for arguments in others)
