"""A turn's outcome and stream repeat its replies several times, so they only point at long texts.

In a packed entry, such a text is a NUL and then JSON: the node and the key of another entry of the
run, and the keys within that which lead to the text.
"""

from __future__ import annotations

import functools
import json
import operator
from collections.abc import Callable, Mapping
from typing import Any

from meshflow._journal.database import Transaction
from meshflow._journal.encoding import digest, loads
from meshflow._journal.rows import RUN_NODE

PACKED = "packed"
SHORTEST = 100


def pack(tx: Transaction, serial: int, entries: Mapping[str, object]) -> dict[str, object]:
    """Returns `entries` packed, and one more for each long text that the run does not have yet."""
    places: dict[str, list[object]] = {}
    added: dict[str, object] = {}
    rows = tx.execute(
        "SELECT node, key, value FROM meshflow_entries"
        " WHERE run = ? AND (key = 'start' OR (key LIKE ? AND key NOT LIKE ?))",
        *(serial, "reply %", "% / %"),
    )
    for node, key, data in rows.fetchall():
        path = ["task"] if key == "start" else ["message", "content"]
        match loads(data):  # neither kind of entry ever changes
            case {"task": str(text)} | {"message": {"content": str(text)}}:
                places[text] = [node, key, *path]

    def pointer(text: str) -> str:
        if len(text) < SHORTEST and not text.startswith("\0"):
            return text
        if text not in places:
            added[key := f"text {digest(text)}"] = {"text": text}
            places[text] = [RUN_NODE, key, "text"]
        return "\0" + json.dumps(places[text], separators=(",", ":"))

    return {key: {PACKED: _mapped(value, pointer)} for key, value in entries.items()} | added


def unpack(tx: Transaction, serial: int, packed: object) -> Any:
    @functools.cache
    def pointed_at(text: str) -> Any:
        if not text.startswith("\0"):
            return text
        node, key, *path = json.loads(text[1:])
        sql = "SELECT value FROM meshflow_entries WHERE run = ? AND node = ? AND key = ?"
        entry = loads(tx.execute(sql, serial, node, key).fetchone()[0])
        return functools.reduce(operator.getitem, path, entry)

    return _mapped(packed, pointed_at)


def _mapped(value: object, change: Callable[[str], object]) -> object:
    match value:
        case str():
            return change(value)
        case dict():
            return {key: _mapped(each, change) for key, each in value.items()}
        case list() | tuple():
            return [_mapped(each, change) for each in value]
    return value
