"""Finding the JSON in a reply that also has reasoning, prose or code fences. It takes one pass."""

from __future__ import annotations

import re
from collections.abc import Iterator

_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_WORD = r"(?:-?\d[\d.eE+-]*+|true|false|null)"
_COMMENT = r"//[^\n]*+|/\*(?s:.*?)(?:\*/|\Z)"
_FENCE = r"```++(?:[ \t]*+(?:(?i:json)[c5l]?|[A-Za-z]\w*+(?=[ \t\r]*+\n)))?"
# A string that has a line break, or no end. It is not JSON, but nor are the brackets in it.
_BROKEN_STRING = r'"(?:(?!</think>)[^"\\]|\\(?s:.))*+"?'

_IN_PROSE = re.compile(rf"[][{{}}]|{_FENCE}|</think>|(?<!`)<think>")
_IN_JSON = re.compile(rf"[][{{}}]|{_FENCE}|</think>|{_STRING}|{_BROKEN_STRING}|{_COMMENT}|\\.")
_OPENS_JSON = re.compile(
    r"""\{\s*+(?:["'/{]|\w++\s*+:|\Z)"""
    rf"""|\[\s*+(?:{_WORD}\s*+,\s*+)*+(?:["'/{{[]|[\w.-]*+\s*+(?:```|\Z))"""
)
_LONE_SCALAR = re.compile(rf"\s*+({_STRING}|{_WORD})\s*+(?=```|\Z)")
# What follows a value that is a member of something whose brackets do not match.
_GOES_ON = re.compile(r'\s*+(?:[]}]|,\s*+"[^"\n]*+"\s*+:)')
# Footnotes, indexes, check boxes and placeholders: [1], [ ], {}.
_PUNCTUATION = re.compile(r"[\[{]\s*+\d*+\s*+[]}]")
_INDEX = re.compile(r"(?<=[A-Za-z0-9_)\]])\[")  # as in result["value"]
_ENDS_LINE = re.compile(r"[ \t\r.]*+(?:\n|`|\Z)")
_COMMENTS = re.compile(rf"({_STRING}|{_BROKEN_STRING}|\\.)|{_COMMENT}")
_LAST_COMMAS = re.compile(rf"({_STRING}|{_BROKEN_STRING}|\\.)|,(?=\s*+[]}}])")


def values_in(reply: str) -> Iterator[tuple[str, bool, bool]]:
    """What may be JSON in `reply`, last first, without comments and trailing commas.

    With each comes whether it stands apart from any prose, on lines of its own or in a fence, and
    whether it would but for a label, such as `Final:`.

    Nothing comes from reasoning, from within other brackets, or from before a value that is
    never closed, since that may have been meant to replace it.
    """
    text = reply.removeprefix("\ufeff")
    for start, end in reversed(_Scan(text).run()):
        if _is_value(text, start, end):
            value = _LAST_COMMAS.sub(r"\1", _COMMENTS.sub(_unless_comment, text[start:end]))
            is_labelled = _stands_apart(text, start, end, after=":*")
            yield value, _stands_apart(text, start, end, after="\n`>"), is_labelled


def _unless_comment(match: re.Match[str]) -> str:
    return match[1] or " "


def _is_value(text: str, start: int, end: int) -> bool:
    if _GOES_ON.match(text, end):
        return False
    if _PUNCTUATION.fullmatch(text, start, end):
        return _stands_apart(text, start, end, after="\n:`>")
    return not _INDEX.match(text, start) or text.endswith("json", 0, start)


def _stands_apart(text: str, start: int, end: int, *, after: str) -> bool:
    while start and text[start - 1] in " \t":
        start -= 1
    opens_line = not start or text[start - 1] in after or text.endswith("json", 0, start)
    return opens_line and bool(_ENDS_LINE.match(text, end))


class _Scan:
    def __init__(self, text: str) -> None:
        self._text = text
        self._spans: list[tuple[int, int]] = []
        self._open: list[int] = []
        """Where each bracket is that has not been closed."""
        self._json_start: int | None = None
        """The first of those that looks like the start of JSON. Prose has brackets too."""

    def run(self) -> list[tuple[int, int]]:
        text, position = self._text, self._begin_part(0)
        while match := (_IN_PROSE if self._json_start is None else _IN_JSON).search(text, position):
            token, position = match[0], match.end()
            if token in ("[", "{"):
                self._open.append(match.start())
                if self._json_start is None and _OPENS_JSON.match(text, match.start()):
                    self._json_start = match.start()
            elif token in ("]", "}"):
                self._close(token, position)
            elif token == "<think>":
                end = text.find("</think>", position)
                position = len(text) if end < 0 else self._begin_part(end + len("</think>"))
            elif token == "</think>":  # some chat templates put the opening tag in the prompt
                self._spans.clear()
                position = self._begin_part(position)
            elif token.startswith("```"):
                position = self._begin_part(position)
        return self._spans if self._json_start is None else []

    def _close(self, bracket: str, end: int) -> None:
        if self._open and self._text[self._open[-1]] + bracket in ("[]", "{}"):
            start = self._open.pop()
            while self._spans and self._spans[-1][0] > start:
                self._spans.pop()
            self._spans.append((start, end))
            if start == self._json_start:
                self._json_start = None

    def _begin_part(self, position: int) -> int:
        """No value reaches across a fence or the end of reasoning. Returns where to go on."""
        if self._json_start is not None:
            self._spans.clear()
        self._open, self._json_start = [], None
        if match := _LONE_SCALAR.match(self._text, position):
            self._spans.append(match.span(1))
            return match.end()
        return position
