"""Reading the escapes with which JSON hides a text from a guard. It does no I/O."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterator

MAX_DEPTH = 4
"""How many levels of JSON within JSON strings are read."""

LONGEST_ESCAPE = 12
ESCAPE = re.compile(
    r'\\(?:u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|["\\/bfnrt])'
)


def unescaped(text: str) -> str:
    return ESCAPE.sub(lambda escape: _character(escape[0]), text)


@functools.lru_cache(maxsize=4096)
def _character(escape: str) -> str:
    return str(json.loads(f'"{escape}"'))


def readings(text: str) -> Iterator[str]:
    """`text`, and then what it says at each level of escapes, as long as that differs."""
    yield text
    for _ in range(MAX_DEPTH):
        if text == (text := unescaped(text)):
            return
        yield text
