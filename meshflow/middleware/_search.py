"""Finding a regular expression's matches in a text that comes in pieces. It does no I/O."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import Any

import attrs

from meshflow import MeshflowError
from meshflow.middleware._shared import MAX_HELD

Replacement = str | Callable[[re.Match[str]], str]

# Each search reads all that is held. Past this length, that must first grow by an eighth, which
# makes the total cost linear.
EVERY_PIECE_BELOW = 64

SLOWEST_CHARACTERS_A_SECOND = 1_000_000

# regex 2026.12 takes the end of a partial text for the real end in `$` and `\Z`. These ask for one
# more character there instead. They can go once it reports a partial match.
_ENDS = {"$": r"(?:\n?\Z[\s\S]|$)", r"\Z": r"(?:\Z[\s\S])", r"\z": r"(?:\Z[\s\S])"}
_TOKENS = r"\\.|\[\^?]?(?:\\.|[^]])*]|\(\?#[^)]*\)|\$"


class TooSlow(MeshflowError):
    """A search was given up."""


class Rule:
    """What to look for, and what to put in its place."""

    def __init__(
        self, pattern: str | re.Pattern[str], replacement: Replacement, longest: int
    ) -> None:
        import regex

        given = re.compile(pattern)
        given.sub(replacement, "")  # so that a bad template or a bytes pattern fails here
        if not isinstance(given.pattern, str):
            raise TypeError("pattern must be text, not bytes")
        flags = sum(getattr(regex, flag.name or "") for flag in re.RegexFlag(given.flags))
        self.pattern = regex.compile(given.pattern, flags | regex.VERSION0)
        self.replacement: Any = replacement
        self.longest = longest
        # `regex` reports a partial match only if there is no whole one. So this passes over each
        # whole match, and stops at the first attempt that needs text beyond the end.
        is_verbose = given.flags & re.VERBOSE
        tokens = _TOKENS + "|#.*" if is_verbose else _TOKENS
        source = re.sub(tokens, lambda token: _ENDS.get(token[0], token[0]), given.pattern)
        passing = "(?:" + source + ("\n" if is_verbose else "") + ")(*SKIP)(*FAIL)"
        self._passing = regex.compile(passing, flags | regex.VERSION0)

    def matches(self, text: str, start: int, *, is_last: bool) -> tuple[list[Any], int]:
        """The matches from `start` on that no more text can change, and where the rest begins."""
        size = len(text) - start
        # Some patterns take quadratic time on a long word, and would hold up the event loop.
        seconds = None if size < 1000 else 1 + size / SLOWEST_CHARACTERS_A_SECOND
        try:
            end = len(text) + 1
            if not is_last:
                partial = self._passing.search(text, start, partial=True, timeout=seconds)
                end = len(text) if partial is None else partial.start()
            matches: list[Any] = []
            for match in self.pattern.finditer(text, start, timeout=seconds) if end > start else ():
                if match.start() >= end or (match.end() == len(text) and not is_last):
                    end = min(end, match.start())
                    return [each for each in matches if each.start() < end], end
                matches.append(match)
        except TimeoutError:
            raise TooSlow(
                f"Redact's pattern took over {seconds:.1f} s for {size:,} characters; "
                r"begin it with \b, or give its repeats a limit such as {1,64}"
            ) from None
        return matches, end


@attrs.define
class Value:
    """Where a JSON string or number is written, without its quotes."""

    start: int
    end: int
    has_escapes: bool = False


@attrs.frozen
class Span:
    """A part of the whole text that is to be replaced."""

    start: int
    end: int
    replacement: str
    text: str = ""
    """What is written there, if that is what matched."""
    value: Value | None = None
    """The value in which it matched, otherwise."""


def replaced(text: str, spans: Iterable[Span], offset: int = 0) -> str:
    """`text` begins at `offset` of the whole, and has all the `spans`."""
    done, position = list[str](), 0
    for span in spans:
        done += text[position : span.start - offset], span.replacement
        position = span.end - offset
    return "".join(done) + text[position:]


class Search:
    """Feed it a text in pieces. It gives each match, in order, once nothing can change that."""

    def __init__(self, rule: Rule) -> None:
        self.settled = 0
        """It has given all the matches that begin before this position."""
        self._rule = rule
        self._text = ""
        self._offset = 0
        """Where `_text` begins. That is before `settled`, for lookbehinds."""
        self._due = 0

    def feed(self, piece: str, *, is_last: bool) -> list[Span]:
        offset, how = self._offset, self._rule.replacement
        text = self._text = self._text + piece
        start = self.settled - offset
        if not is_last and len(text) - start < self._due:
            return []
        matches, end = self._rule.matches(text, start, is_last=is_last)
        spans = []
        for match in matches:
            new = how(match) or "" if callable(how) else match.expand(how)
            spans.append(Span(offset + match.start(), offset + match.end(), new, match[0]))
            end = max(end, match.end())
        self._hold_from(min(end, len(text)))
        return spans

    def _hold_from(self, start: int) -> None:
        held, limit = len(self._text) - start, self._rule.longest + MAX_HELD
        if held > limit:
            raise MeshflowError(
                f"Redact has held {held:,} characters that may be one match, and has shown none "
                f"of them; make the pattern stop sooner, or raise longest={self._rule.longest}"
            )
        self._due = 0 if held < EVERY_PIECE_BELOW else min(held + held // 8, limit + 1)
        self.settled, cut = self._offset + start, max(0, start - MAX_HELD)
        self._text, self._offset = self._text[cut:], self._offset + cut
