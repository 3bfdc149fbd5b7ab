"""Telling reasoning from the answer where a model writes both as text. No I/O."""

from __future__ import annotations

from typing import Literal

OPEN, CLOSE = "<think>", "</think>"

Piece = tuple[Literal["text", "reasoning"], str]


class ThinkSplitter:
    """Reads a reply that opens with `<think>` as reasoning up to `</think>`, however it is split.

    The tags and the blank space after each are dropped. Any other reply passes unchanged.
    """

    def __init__(self) -> None:
        self.is_done = False
        """The answer has begun, and everything from now on is text."""
        self._stage: Literal["before", "opened", "thinking", "closed"] = "before"
        self._held: list[str] = []
        """The opening pieces, while they may still turn out to be the first tag."""
        self._partial_tag = ""

    @property
    def has_thought(self) -> bool:
        return self._stage != "before"

    def feed(self, text: str) -> list[Piece]:
        if self.is_done:
            return [("text", text)]
        if self._stage == "before":
            return self._look_for_opening(text)
        if self._stage != "thinking" and not (text := text.lstrip()):
            return []
        if self._stage == "closed":
            self.is_done = True
            return [("text", text)]
        self._stage = "thinking"
        return self._look_for_close(text)

    def end(self) -> list[Piece]:
        """What was held back for a tag that never came."""
        if self._stage == "before":
            held, self._held = self._held, []
            self.is_done |= bool(held)
            return [("text", text) for text in held]
        return [("reasoning", self._partial_tag)] if self._partial_tag else []

    def _look_for_opening(self, text: str) -> list[Piece]:
        self._held.append(text)
        start = self._partial_tag = (self._partial_tag + text).lstrip()
        if start.startswith(OPEN):
            self._stage, self._partial_tag = "opened", ""
            return self.feed(start.removeprefix(OPEN))
        return [] if OPEN.startswith(start) else self.end()

    def _look_for_close(self, text: str) -> list[Piece]:
        thought, tag, rest = (self._partial_tag + text).partition(CLOSE)
        self._partial_tag = ""
        if tag:
            self._stage = "closed"
        elif (start := thought.rfind("<")) >= 0 and CLOSE.startswith(thought[start:]):
            thought, self._partial_tag = thought[:start], thought[start:]
        pieces: list[Piece] = [("reasoning", thought)] if thought else []
        return pieces + self.feed(rest) if tag else pieces
