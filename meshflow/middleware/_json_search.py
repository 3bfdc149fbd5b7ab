"""Finding matches in a text and in the values of any JSON within it. It does no I/O.

JSON may write a value with escapes, which hide it from a pattern. So each string and number is
searched by itself, as the value that it stands for. The whole text is also searched as it is
written, since a pattern may reach from a key to its value. What either search finds is replaced.
"""

from __future__ import annotations

import json
import re
from collections import deque

from meshflow.middleware._escapes import ESCAPE, MAX_DEPTH, unescaped
from meshflow.middleware._search import Rule, Search, Span, Value, replaced

_SYNTAX = re.compile(r'[][{}"]')
_SYNTAX_OR_NUMBER = re.compile(r'[][{}"]|(?<![^\s,:[])-?\d[\d.eE+-]{0,100}')
_PLAIN = re.compile(r'[^"\\\n]+')
_OPEN_ESCAPE = re.compile(r"(?:\\u[dD][89abAB][0-9a-fA-F]{2})?(?:\\(?:u[0-9a-fA-F]{0,3})?)?")
_REST_OF_KEY = re.compile(r'"?[^"]*"\s*:')


class JsonSearch:
    """Like a `Search`. With `is_json` the whole text is JSON, which has to stay valid."""

    def __init__(self, rule: Rule, depth: int = 0, *, is_json: bool = False) -> None:
        self.settled = 0
        self._is_json = is_json
        self._as_written = Search(rule)
        self._values = _Values(rule, depth, is_json) if depth < MAX_DEPTH else None
        self._found: list[Span] = []
        self._limit = 0

    def feed(self, piece: str, *, is_last: bool) -> list[Span]:
        self._found += self._as_written.feed(piece, is_last=is_last)
        limit = self._as_written.settled
        if self._values is not None:
            self._found += self._values.feed(piece, is_last)
            limit = min(limit, self._values.settled)
        if not self._found:
            self.settled = limit
        elif limit > self._limit or is_last:
            return self._settle(limit)
        return []

    def _settle(self, limit: int) -> list[Span]:
        found = sorted(self._found, key=lambda span: (span.start, span.end))
        done, first = list[Span](), 0
        while first < len(found):
            after, end = first + 1, found[first].end
            while after < len(found) and found[after].start < end:
                after, end = after + 1, max(end, found[after].end)
            if end > limit:
                break
            done += self._merged(found[first:after], end)
            first = after
        self._found, self._limit = found[first:], limit
        self.settled = min(limit, self._found[0].start) if self._found else limit
        return done

    def _merged(self, group: list[Span], end: int) -> list[Span]:
        """What stands for overlapping spans, which reach as far as `end`."""
        written = [span for span in group if span.value is None]
        own = [span for span in group if span.value is not None]
        if not (written and own and (value := own[0].value)):
            return group
        start = group[0].start
        if own[-1].value is value and all(_adds_only_syntax(span, value) for span in written):
            if value.has_escapes:  # of which a match as written may take half
                return own
            return [Span(max(start, value.start), min(end, value.end), own[0].replacement)]
        # A pattern such as \S+ runs on into the next values. One that begins at a key means to.
        if self._is_json and not any(_begins_at_key(span, own) for span in written):
            return own
        return [Span(start, end, written[0].replacement)]


def _adds_only_syntax(written: Span, value: Value) -> bool:
    before, after = max(0, value.start - written.start), max(0, value.end - written.start)
    return not (written.text[:before] + written.text[after:]).strip('[]{}",: \t\r\n')


def _begins_at_key(written: Span, own: list[Span]) -> bool:
    starts = [written.start, *(span.start for span in own if written.start <= span.start)]
    return any(_REST_OF_KEY.match(written.text, start - written.start) for start in starts)


class _Values:
    """Reads just enough of JSON to search its strings and numbers."""

    def __init__(self, rule: Rule, depth: int, is_json: bool) -> None:
        self._rule = rule
        self._depth = depth
        self._is_json = is_json
        self._reads_numbers = is_json
        """Prose has numbers in brackets too, so those are values only once a string has come."""
        self._brackets = 0
        self._last = "\n"
        """The latest character outside a string, spaces aside."""
        self._string: _String | None = None
        self._unread = ""
        """The start of an escape or of a number."""
        self._offset = 0
        """Where that begins in the whole text."""

    @property
    def settled(self) -> int:
        return self._offset if self._string is None else self._string.settled

    def feed(self, piece: str, is_last: bool) -> list[Span]:
        text, self._unread = self._unread + piece, ""
        found, position = list[Span](), 0
        while position < len(text):
            read = self._outside if self._string is None else self._inside
            position = read(text, position, is_last, found)
        if is_last and self._string is not None:
            found += self._string.search(is_last=True)
        self._offset += len(text) - len(self._unread)
        return found

    def _outside(self, text: str, start: int, is_last: bool, found: list[Span]) -> int:
        match = (_SYNTAX_OR_NUMBER if self._reads_numbers else _SYNTAX).search(text, start)
        end = len(text) if match is None else match.start()
        self._last = text[start:end].rstrip(" \t\r")[-1:] or self._last
        if match is None:
            return end
        token = match[0]
        is_value = (
            self._last in "{[,:\n" if self._brackets else self._is_json and self._last == "\n"
        )
        if token in "{[":
            self._brackets += 1
        elif token in "]}":
            self._brackets = max(0, self._brackets - 1)
            self._reads_numbers &= self._is_json or self._brackets > 0
        elif is_value and token == '"':
            self._string = _String(JsonSearch(self._rule, self._depth + 1), self._offset + end + 1)
            self._reads_numbers = True
        elif is_value and match.end() == len(text) and not is_last:
            self._unread = token
            return len(text)
        elif is_value and (spans := Search(self._rule).feed(token, is_last=True)):
            value = Value(self._offset + end, self._offset + match.end())
            as_string = f'"{_escaped(replaced(token, spans))}"'  # so that the JSON stays valid
            found.append(Span(value.start, value.end, as_string, value=value))
        self._last = token[-1]
        return match.end()

    def _inside(self, text: str, position: int, is_last: bool, found: list[Span]) -> int:
        string = self._string
        assert string is not None
        while position < len(text) and text[position] not in '"\n':
            if match := _PLAIN.match(text, position):
                position += string.add(match[0], match[0])
            elif not is_last and _OPEN_ESCAPE.fullmatch(text, position):
                self._unread, position = text[position:], len(text)
            elif match := ESCAPE.match(text, position):
                position += string.add(match[0], unescaped(match[0]))
            else:
                position += string.add("\\", "\\")
        is_closed = position < len(text)
        found += string.search(is_last=is_closed)
        if is_closed:
            self._string, self._last = None, text[position]
        return position + is_closed


class _String:
    """One JSON string. It is searched as it reads, and its spans say where that is written."""

    def __init__(self, search: JsonSearch, start: int) -> None:
        self.settled = start
        self._search = search
        self._value = Value(start, start)
        self._unsearched: list[str] = []
        self._length = 0
        self._shifts = deque([(0, start)])
        """From each of these positions on, the string is written that much further on."""

    def add(self, written: str, read: str) -> int:
        self._unsearched.append(read)
        self._length += len(read)
        self._value.end += len(written)
        if len(written) != len(read):
            self._value.has_escapes = True
            self._shifts.append((self._length, self._value.end - self._length))
        return len(written)

    def search(self, *, is_last: bool) -> list[Span]:
        piece, self._unsearched = "".join(self._unsearched), []
        spans = [
            Span(self._at(s.start), self._at(s.end), _escaped(s.replacement), value=self._value)
            for s in self._search.feed(piece, is_last=is_last)
        ]
        self.settled = self._at(self._search.settled)
        return spans

    def _at(self, position: int) -> int:
        """Where `position` is written. It is never asked about an earlier one again."""
        while len(self._shifts) > 1 and self._shifts[1][0] <= position:
            self._shifts.popleft()
        return position + self._shifts[0][1]


def _escaped(value: str) -> str:
    return json.dumps(value, ensure_ascii=False)[1:-1].encode(errors="backslashreplace").decode()
