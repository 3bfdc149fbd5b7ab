"""Asks on the terminal about the calls that need approval, one at a time, beside any display."""

from __future__ import annotations

import json
import os
import sys
from collections import deque
from contextlib import suppress

import anyio
import attrs

from meshflow._data.chunks import StreamChunk
from meshflow._data.messages import ToolCall
from meshflow.cli._displays import Display
from meshflow.cli._terminal import exact

_STDIN, _STDERR = 0, 2
_ANSWERS = {"y": True, "yes": True, "n": False, "no": False}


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


def can_ask() -> bool:
    return os.name == "posix" and os.isatty(_STDIN) and os.isatty(_STDERR)


async def confirm(details: str, question: str) -> bool:
    """Both texts must be safe to print. The end of the input, or a lost terminal, means no."""
    text = f"\n{details}\n{question} [y/n] "
    try:
        while True:
            _discard_input()  # what was typed before the question is no answer to it
            _write(text)
            line = await _read_line()
            if (answer := _ANSWERS.get(line.strip().rstrip(".!").lower())) is not None:
                return answer
            text = f"Please type y or n. {question} [y/n] "
    except (EOFError, OSError):
        _abandon("no answer, so it is denied")
        return False
    except anyio.get_cancelled_exc_class():
        _abandon("the question is withdrawn")
        raise


async def _read_line() -> str:
    line = b""
    while not line.endswith((b"\n", b"\r")):
        await anyio.wait_readable(_STDIN)
        with suppress(BlockingIOError):
            if not (data := _read_now()):
                raise EOFError
            line += data
    return line.decode(errors="replace")


def _read_now() -> bytes:
    """Ctrl-C empties the terminal's input, so even a read that was ready could block."""
    was_blocking = os.get_blocking(_STDIN)
    os.set_blocking(_STDIN, False)  # only for a moment, since stdout and the shell share the flag
    try:
        return os.read(_STDIN, 4096)
    finally:
        os.set_blocking(_STDIN, was_blocking)


def _abandon(note: str) -> None:
    with suppress(OSError):
        _discard_input()  # or half an answer would go to the shell
        _write(f"\n({note})\n")


def _discard_input() -> None:
    import termios  # Windows has none

    try:
        termios.tcflush(_STDIN, termios.TCIFLUSH)
    except termios.error as error:
        raise OSError(*error.args) from None


def _write(text: str) -> None:
    print(text, end="", file=sys.stderr, flush=True)
