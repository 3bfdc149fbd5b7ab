"""Asking yes or no on the terminal. The event loop waits for the answer, so no thread is needed."""

from __future__ import annotations

import os
import sys
from contextlib import suppress

import anyio

_STDIN, _STDERR = 0, 2
_ANSWERS = {"y": True, "yes": True, "n": False, "no": False}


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
