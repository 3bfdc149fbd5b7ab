"""Finding the arguments that a model meant, where a server has garbled them. No I/O."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from meshflow._data.messages import ToolCall
from meshflow._util.surrogates import fix_surrogates
from meshflow.models._wire.parser import check_call_count

_DECODER = json.JSONDecoder()
_SPACE = re.compile(r"\s*")


def calls_from(name: str, id: str, fragments: Sequence[str]) -> list[ToolCall]:
    """The calls in `fragments`. If there are several, `Parser._reply` makes their ids unique."""
    return [ToolCall(name, arguments, id=id) for arguments in split_arguments(fragments)]


def split_arguments(fragments: Sequence[str]) -> list[str]:
    """The JSON arguments of each call in `fragments`: usually one text, which may be broken."""
    text = "".join(fragments)
    objects = objects_in(text)
    if not objects and len(fragments) > 1:
        *earlier, last = fragments
        # A server may send all that it has so far, each time or just at the end.
        if last.startswith("".join(earlier)) or all(map(last.startswith, earlier)):
            objects = objects_in(last)
    found = [objects[0][0] if len(objects) == 1 else text]
    if len(objects) > 1:
        with suppress(RecursionError):  # what could just be parsed may be too deep to write
            # An empty object is a placeholder, and an equal one is the same arguments again.
            distinct = {json.dumps(v, sort_keys=True): source for source, v in objects if v}
            found = list(distinct.values()) or [objects[0][0]]
    return list(map(fix_surrogates, found))


def objects_in(text: str) -> list[tuple[str, dict[str, Any]]]:
    """The source and value of each, if `text` is nothing but JSON objects one after another."""
    objects, end = [], 0
    while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, end = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError):
            return []
        if not isinstance(value, dict):
            return []
        objects.append((text[start:end], value))
        check_call_count(len(objects))
    return objects
