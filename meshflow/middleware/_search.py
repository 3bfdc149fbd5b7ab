"""A regular expression's `sub` on a text that comes in pieces. It does no I/O."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import Any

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

_FIRST_MARK, _LAST_MARK = 0xF0000, 0x10FFFD  # the planes for private use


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


class Marks:
    """One character stands for each replacement until the text is shown.

    A text may be searched several times, and no search must find a match in a replacement.
    """

    def __init__(self) -> None:
        self.count = 0
        """How many replacements have been made."""
        self._marks: dict[str, str] = {}
        self._texts: dict[int, str] = {}

    def mark(self, replacement: str, depth: int) -> str:
        """`depth` is the number of JSON strings that it stands in."""
        self.count += 1
        text = self.expand(replacement)
        for _ in range(depth):
            text = json.dumps(text, ensure_ascii=False)[1:-1]
        if text not in self._marks and (code := _FIRST_MARK + len(self._marks)) <= _LAST_MARK:
            self._marks[text], self._texts[code] = chr(code), text
        return self._marks.get(text, text)

    def first_in(self, text: str) -> int:
        """The position of the first mark, or else the length."""
        marked = (i for i, character in enumerate(text) if ord(character) in self._texts)
        return len(text) if text.isascii() else next(marked, len(text))

    def expand(self, text: str) -> str:
        return text if text.isascii() else text.translate(self._texts)


class Substitution:
    """Gives back the text that nothing later can change, with a mark for each match."""

    def __init__(self, rule: Rule, marks: Marks, depth: int = 0) -> None:
        self._rule = rule
        self._marks = marks
        self._depth = depth
        self._text = ""
        self._start = 0
        """Where the held text begins. The text before it is kept for lookbehinds."""
        self._due = 0

    @property
    def is_holding(self) -> bool:
        return bool(self._text[self._start :].strip())

    def feed(self, piece: str, *, is_last: bool = False) -> str:
        rule, position = self._rule, self._start
        text = self._text = self._text + piece
        if not is_last and len(text) - position < self._due:
            return ""
        matches, end = rule.matches(text, position, is_last=is_last)
        done: list[str] = []
        for match in matches:
            how = rule.replacement
            new = how(match) or "" if callable(how) else match.expand(how)
            done += text[position : match.start()], self._marks.mark(new, self._depth)
            position = match.end()
        self._hold_from(max(end, position))
        return "".join(done) + text[position:end]

    def _hold_from(self, start: int) -> None:
        held, limit = len(self._text) - start, self._rule.longest + MAX_HELD
        if held > limit:
            raise MeshflowError(
                f"Redact has held {held:,} characters that may be one match, and has shown none "
                f"of them; make the pattern stop sooner, or raise longest={self._rule.longest}"
            )
        self._due = 0 if held < EVERY_PIECE_BELOW else min(held + held // 8, limit + 1)
        cut = max(0, start - MAX_HELD)
        self._text, self._start = self._text[cut:], start - cut
