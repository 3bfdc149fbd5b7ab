"""Making text from models, targets and users safe to print."""

from __future__ import annotations

import json
import sys
from contextlib import suppress

MAX_LINE_CHARACTERS = 200

# Every escape sequence starts with a control character. Spelling those out needs no state, so it
# makes no difference how a sequence is divided between tokens.
_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0))}
_VISIBLE = _CONTROLS | str.maketrans({"\n": "\n", "\t": "\t", "\r": ""})


def printable(text: str) -> str:
    return text.translate(_VISIBLE)


def exact(text: str) -> str:
    """One line that hides nothing: what is invisible, or would reorder the rest, is spelled out."""
    return "".join(each if each.isprintable() else json.dumps(each)[1:-1] for each in text)


def one_line(text: str) -> str:
    line = " ".join(printable(text[:MAX_LINE_CHARACTERS]).split())
    return line if len(text) <= MAX_LINE_CHARACTERS else f"{line}..."


def say(message: str) -> None:
    """Tell the user something, apart from the output."""
    with suppress(OSError):
        print(f"meshflow: {printable(message)}", file=sys.stderr, flush=True)
