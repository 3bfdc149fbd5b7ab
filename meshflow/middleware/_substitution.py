"""`re.sub` on a text that comes in pieces. It does no I/O."""

from __future__ import annotations

import re
from collections.abc import Callable

from meshflow import MeshflowError
from meshflow.middleware._shared import MAX_HELD

Replacement = str | Callable[[re.Match[str]], str]


class Substitution:
    """Gives back the text that nothing later can change, if no match needs more than `longest`.

    A second search follows with a far larger window. It comes too late to hide a match that the
    first has missed, but turns a silent leak into an error.
    """

    def __init__(self, pattern: re.Pattern[str], replacement: Replacement, longest: int) -> None:
        self.has_begun = False
        self._replacement = replacement
        self._longest = longest
        self._near = _Search(pattern, longest)
        self._far = _Search(pattern, longest + MAX_HELD)
        self._replaced: set[tuple[int, int]] = set()
        self._for_far = ""

    @property
    def has_replaced(self) -> bool:
        return bool(self._replaced)

    def feed(self, piece: str, *, is_last: bool = False) -> str:
        self.has_begun |= bool(piece)
        done = self._near.feed(piece, is_last, self._replace)
        if self._near.held > 2 * self._longest + MAX_HELD:
            raise self._too_long()
        self._for_far += piece
        if is_last or len(self._for_far) > MAX_HELD:
            self._far.feed(self._for_far, is_last, self._confirm)
            self._for_far = ""
        return done

    def finish(self) -> str:
        return self.feed("", is_last=True)

    def _replace(self, match: re.Match[str], span: tuple[int, int]) -> str:
        self._replaced.add(span)
        replacement = self._replacement
        return replacement(match) if callable(replacement) else match.expand(replacement)

    def _confirm(self, match: re.Match[str], span: tuple[int, int]) -> str:
        if span not in self._replaced:
            raise self._too_long()
        return ""

    def _too_long(self) -> MeshflowError:
        return MeshflowError(f"Redact has a match of more than longest={self._longest}; raise that")


class _Search:
    """`_text` begins at `_offset` in the whole. What it has before `_start` is for lookbehinds."""

    def __init__(self, pattern: re.Pattern[str], longest: int) -> None:
        self._pattern = pattern
        self._longest = longest
        self._text = ""
        self._start = self._offset = 0

    @property
    def held(self) -> int:
        return len(self._text) - self._start

    def feed(
        self, piece: str, is_last: bool, replace: Callable[[re.Match[str], tuple[int, int]], str]
    ) -> str:
        """`replace` gets each match that is settled, and its span in the whole."""
        text, position, offset = self._text + piece, self._start, self._offset
        # Two characters after a match can matter: `$` matches before a last newline.
        settled = len(text) + 1 if is_last else len(text) - self._longest - 1
        if settled <= position:
            self._text = text
            return ""
        matches = list(self._pattern.finditer(text, position))
        # A match that reaches into the unsettled part may yet grow, so all of it is held.
        end = min([settled, *(match.start() for match in matches if match.end() >= settled)])
        done: list[str] = []
        for match in matches:
            start, stop = match.span()
            if start < end:
                done += text[position:start], replace(match, (offset + start, offset + stop))
                position = stop
        cut = max(0, end - self._longest - 1)
        self._text, self._start, self._offset = text[cut:], end - cut, offset + cut
        return "".join(done) + text[position:end]
