"""Picking out of a run's chunks what a chat user should see."""

from __future__ import annotations

from meshflow._data.chunks import StreamChunk


class AnswerText:
    """The tokens of the nodes that are marked `answers`, or else the whole output at the end."""

    def __init__(self) -> None:
        self._live_node: int | None = None
        self._is_shown = False

    def pick(self, chunk: StreamChunk) -> str | None:
        kind = chunk.kind
        if chunk.node_id == self._live_node:
            if kind == "token":
                return chunk.content
            if kind in ("node_end", "task_end"):
                self._is_shown = chunk.metadata["finish_reason"] != "handoff"
        elif kind in ("node_start", "task_start") and chunk.metadata.get("answers"):
            self._live_node = chunk.node_id
        elif kind == "done" and not self._is_shown:
            return chunk.content or None
        return None
