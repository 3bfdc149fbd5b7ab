"""Replacing matches in a text and in the values of any JSON within it. It does no I/O.

JSON may write a value with escapes, which hide it from a pattern. So each string and number is
first searched by itself, as the value that it stands for. Then the whole text is searched as it is
written, since a pattern may also reach from a key to its value.
"""

from __future__ import annotations

import json
import re
from collections import deque

from meshflow.middleware._search import Marks, Rule, Substitution

MAX_DEPTH = 4
"""How many levels of JSON within JSON strings are read."""

_SYNTAX = re.compile(r'[][{}"]')
_SYNTAX_OR_NUMBER = re.compile(r'[][{}"]|(?<![^\s,:[])-?\d[\d.eE+-]{0,100}')
_PLAIN = re.compile(r'[^"\\\n]+')
_ESCAPE = re.compile(
    r'\\(?:u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|["\\/bfnrt])'
)
_OPEN_ESCAPE = re.compile(r"(?:\\u[dD][89abAB][0-9a-fA-F]{2})?(?:\\(?:u[0-9a-fA-F]{0,3})?)?")


class Masking:
    """Feed it a text in pieces. What it gives back still has the marks of `marks`.

    With `is_json`, the text may also be a lone string or number.
    """

    def __init__(self, rule: Rule, marks: Marks, depth: int = 0, *, is_json: bool = False) -> None:
        self._rule = rule
        self._marks = marks
        self._depth = depth
        self._as_written = Substitution(rule, marks, depth)
        self._is_json = is_json
        self._reads_numbers = is_json
        """Prose has numbers in brackets too, so those are values only once a string has come."""
        self._brackets = 0
        self._last = "\n"
        """The latest character outside a string, spaces aside."""
        self._string: _String | None = None
        self._unread = ""
        """The start of an escape or of a number."""

    @property
    def is_holding(self) -> bool:
        return bool(self._string or self._unread) or self._as_written.is_holding

    def feed(self, piece: str, *, is_last: bool = False) -> str:
        if self._depth < MAX_DEPTH:
            piece = self._in_values(self._unread + piece, is_last)
        return self._as_written.feed(piece, is_last=is_last)

    def _in_values(self, text: str, is_last: bool) -> str:
        done, position, self._unread = list[str](), 0, ""
        while position < len(text):
            read = self._outside if self._string is None else self._inside
            position = read(text, position, is_last, done)
        if is_last and self._string is not None:
            done.append(self._string.feed([], is_last=True))
        return "".join(done)

    def _outside(self, text: str, start: int, is_last: bool, done: list[str]) -> int:
        found = (_SYNTAX_OR_NUMBER if self._reads_numbers else _SYNTAX).search(text, start)
        end = len(text) if found is None else found.start()
        done.append(between := text[start:end])
        self._last = between.rstrip(" \t\r")[-1:] or self._last
        if found is None:
            return end
        token = found[0]
        is_value = (
            self._last in "{[,:\n" if self._brackets else self._is_json and self._last == "\n"
        )
        if token in "{[":
            self._brackets += 1
        elif token in "]}":
            self._brackets = max(0, self._brackets - 1)
            self._reads_numbers &= self._is_json or self._brackets > 0
        elif is_value and token == '"':
            self._string = _String(Masking(self._rule, self._marks, self._depth + 1), self._marks)
            self._reads_numbers = True
        elif is_value and found.end() == len(text) and not is_last:
            self._unread = token
            return len(text)
        elif is_value:
            masked = Substitution(self._rule, self._marks, 1).feed(token, is_last=True)
            if masked != token:  # it is no number now, and the JSON must stay valid
                token = self._marks.mark(f'"{self._marks.expand(masked)}"', self._depth)
        done.append(token)
        self._last = token[-1]
        return found.end()

    def _inside(self, text: str, position: int, is_last: bool, done: list[str]) -> int:
        assert self._string is not None
        parts: list[tuple[str, str]] = []
        while position < len(text) and text[position] not in '"\n':
            if found := _PLAIN.match(text, position):
                parts.append((found[0], found[0]))
            elif not is_last and _OPEN_ESCAPE.fullmatch(text, position):
                self._unread, position = text[position:], len(text)
                break
            elif found := _ESCAPE.match(text, position):
                parts.append((found[0], json.loads(f'"{found[0]}"')))
            else:
                parts.append(("\\", "\\"))
            position += len(parts[-1][0])
        is_closed = position < len(text)
        done.append(self._string.feed(parts, is_last=is_closed))
        if is_closed:
            done.append(text[position])
            self._string, self._last = None, text[position]
        return position + is_closed


class _String:
    """One JSON string. Up to its first match, it comes back as it was written."""

    def __init__(self, value: Masking, marks: Marks) -> None:
        self._value = value
        self._marks = marks
        self._held: deque[tuple[str, str]] | None = deque()
        """The parts that have not come back, each as written and as read, until a match."""

    def feed(self, parts: list[tuple[str, str]], *, is_last: bool) -> str:
        masked = self._value.feed("".join(read for _, read in parts), is_last=is_last)
        if (held := self._held) is None:
            return _escaped(masked)
        held += parts
        done, wanted = [], (unchanged := self._marks.first_in(masked))
        while wanted:
            written, read = held.popleft()
            if len(read) > wanted:  # only plain text is longer than one character
                held.appendleft((written[wanted:], read[wanted:]))
                written = read = read[:wanted]
            done.append(written)
            wanted -= len(read)
        if unchanged < len(masked):
            self._held = None
        return "".join(done) + _escaped(masked[unchanged:])


def _escaped(value: str) -> str:
    return json.dumps(value, ensure_ascii=False)[1:-1].encode(errors="backslashreplace").decode()
