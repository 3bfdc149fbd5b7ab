"""Users' own values as JSON. Import this where it is used: msgspec is slow to load."""

from __future__ import annotations

from pathlib import PurePath
from typing import Any

import msgspec


def to_json(what: str, value: object) -> bytes:
    try:
        return msgspec.json.encode(value, enc_hook=_dump)
    except (TypeError, ValueError, RecursionError) as error:
        raise TypeError(f"{what} cannot be written as JSON: {error}") from None


def snapshot(what: str, value: object) -> Any:
    """A copy made only of JSON's types, which later changes to `value` do not reach."""
    return msgspec.json.decode(to_json(what, value))


def _dump(value: Any) -> Any:
    if isinstance(value, PurePath):
        return str(value)
    if not hasattr(value, "model_dump"):
        raise TypeError(f"it holds a value of type {type(value).__name__}")
    return value.model_dump(mode="json")
