"""Sharing the terminal between a display and the calls that need approval, one at a time."""

from __future__ import annotations

import json
from collections import deque

import anyio
import attrs

from meshflow._data.chunks import StreamChunk
from meshflow._data.messages import ToolCall
from meshflow.cli._displays import Display
from meshflow.cli._question import confirm
from meshflow.cli._terminal import exact


def needs_approval(chunk: StreamChunk) -> bool:
    return chunk.kind == "tool_call" and bool(chunk.metadata.get("needs_approval"))


@attrs.frozen
class _Question:
    turn: anyio.Event = attrs.field(factory=anyio.Event)
    scope: anyio.CancelScope = attrs.field(factory=anyio.CancelScope)


class Approvals(Display):
    """Wraps `display`, and holds its chunks back while a question is on the terminal.

    The run is still read meanwhile. Otherwise other agents and tools would wait for the reader, and
    could time out while the user thinks.
    """

    def __init__(self, display: Display) -> None:
        self._display = display
        self._held: deque[StreamChunk] = deque()
        self._callers: dict[str, str] = {}
        """The agent of each call that is yet to be decided, by id and in the order of the calls."""
        self._questions: dict[str, _Question] = {}
        self._asking: str | None = None

    async def approve(self, call: ToolCall) -> bool:
        question = self._questions[call.id] = _Question()
        try:
            with question.scope:
                await question.turn.wait()
                caller, tool = exact(self._callers[call.id]), exact(call.name)
                arguments = json.dumps(call.args, indent=2, ensure_ascii=False).split("\n")
                details = f"{caller} wants to call {tool} with " + "\n".join(map(exact, arguments))
                return await confirm(details, f"Allow {tool}?")
            return False
        finally:
            del self._questions[call.id]
            self._callers.pop(call.id, None)

    def deny_waiting(self) -> None:
        """Deny all open questions, since a cancel does not reach those beneath a shielded tool."""
        for question in self._questions.values():
            question.scope.cancel()

    def show(self, chunk: StreamChunk) -> None:
        if needs_approval(chunk):
            self._callers[chunk.metadata["call_id"]] = chunk.node_name
        self._held.append(chunk)
        if self._asking not in self._questions:
            self._release()

    def refresh(self) -> None:
        if self._asking in self._questions:
            return
        self._release()
        self._asking = next((key for key in self._callers if key in self._questions), None)
        if self._asking is None:
            self._display.refresh()
        else:
            self._display.pause()
            self._questions[self._asking].turn.set()

    def close(self) -> None:
        self._display.close()

    def _release(self) -> None:
        while self._held:
            self._display.show(self._held.popleft())
