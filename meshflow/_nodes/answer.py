"""Picking out of a run's chunks what a chat user should see."""

from __future__ import annotations

from meshflow._data.chunks import StreamChunk, is_between_replies


class AnswerText:
    """The tokens of the nodes that are marked `answers`, or else the whole output at the end.

    With `is_one_text`, the reader joins all that it gets, so a blank line goes between replies.
    """

    def __init__(self, *, is_one_text: bool = True) -> None:
        self._is_one_text = is_one_text
        self._live_node: int | None = None
        self._live_length = 0
        self._is_shown = False
        self._last = self._before_last = ""
        """The latest two pieces, which tell how the text so far ends."""
        self._is_between = False

    def pick(self, chunk: StreamChunk) -> str | None:
        kind = chunk.kind
        if chunk.node_id == self._live_node:
            if kind == "token":
                self._live_length += len(chunk.content)
                return self._next(chunk.content)
            if is_between_replies(chunk):
                self._is_between = self._is_one_text and bool(self._last)
            elif kind in ("node_end", "task_end"):
                self._is_shown = chunk.metadata["finish_reason"] != "handoff"
        elif kind in ("node_start", "task_start") and chunk.metadata.get("answers"):
            self._live_node, self._live_length = chunk.node_id, 0
        elif kind == "done" and not self._is_shown and chunk.content:
            return self._next(chunk.content)
        return None

    @property
    def live_length(self) -> int:
        """How much text the node that answers has sent."""
        return self._live_length

    def is_taken_back_by(self, reset: StreamChunk) -> bool:
        """Returns whether a `reset` chunk drops some of the text that has been picked."""
        return reset.node_id == self._live_node and len(reset.content) < self._live_length

    def _next(self, text: str) -> str:
        if self._is_between:
            self._is_between, before = False, (self._before_last + self._last)[-2:]
            breaks = len(before + text) - len(before.rstrip("\n") + text.lstrip("\n"))
            text = "\n" * (2 - breaks) + text
        self._before_last, self._last = self._last, text
        return text
