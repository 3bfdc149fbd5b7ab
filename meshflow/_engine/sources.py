"""Gathering the citations at and beneath one call into those of its result. No I/O."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from meshflow._data.citations import Citation, with_others, without_offsets
from meshflow._data.results import Result


class Sources:
    def __init__(self) -> None:
        self.of_replies: dict[tuple[str, ...], Sequence[Citation]] = {}
        """By the address of each reply."""
        self.of_answers: dict[str, Sequence[Citation]] = {}
        """By the output of each child, for a Flow or a final tool that passes on only that text."""

    def with_answer(self, answer: Result[Any]) -> list[Citation]:
        own: Sequence[Citation] = answer.citations
        replies = [each.content for each in answer.messages if each.role == "assistant"]
        if replies and answer.output != replies[-1]:  # a Flow has changed a child's result
            own = without_offsets(own)
        return with_others(own, self.without_answer())

    def without_answer(self) -> list[Citation]:
        """They are in the order of their addresses, since trio shuffles that of tasks."""
        if not self.of_replies:
            return []
        addresses = sorted(self.of_replies, key=lambda keys: [(len(key), key) for key in keys])
        return list(without_offsets(each for at in addresses for each in self.of_replies[at]))


NO_SOURCES = Sources()
"""Every call shares this until it has some, so nothing may be added to it."""
