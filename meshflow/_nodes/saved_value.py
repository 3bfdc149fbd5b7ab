"""A typed answer's value as it was accepted, which reading the reply again need not give.

`validate` may have changed it, and a field's default may be a new id or the time.
"""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any

from meshflow._data.results import Result
from meshflow._engine.durable.record import Record
from meshflow._util.json_values import as_saved
from meshflow._util.schemas.output_shape import OutputShape
from meshflow._util.schemas.saved_model import SAVED_MODEL


def from_saved(shape: OutputShape, saved: dict[str, Any]) -> list[object]:
    """The saved value, or nothing if its type cannot read it back as it was."""
    with suppress(KeyError, ValueError):
        value = shape.read_result(json.dumps(saved["json"]), SAVED_MODEL)
        if _agree(as_saved(value)["json"], saved["json"]):
            return [value]
    return []


async def restored(
    record: Record,
    key: str,
    shape: OutputShape,
    value: object,
    validate: Callable[[object], Awaitable[object]] | None,
) -> object:
    """`value` has just been read from the reply. `validate` returns a refusal, if it has one."""
    saved = record.get(key) or {}  # the first release saved none
    if saved and as_saved(value) == saved:
        return value
    for each in from_saved(shape, saved):
        return each
    if validate is None:
        return value
    if await validate(value) is None and _agree(
        as_saved(value) | {"type": ""}, saved | {"type": ""}
    ):
        return value
    address = record.quoted_address((key,))
    raise record.attempt.changed(f"validate no longer gives the value {address}")


def of_task(result: Result[Any], saved: dict[str, Any], shapes: Iterable[OutputShape]) -> object:
    """The value of a failed Crew's task, which is not run again. `shapes` are those it may have."""
    for shape in shapes:
        with suppress(ValueError):
            for value in from_saved(shape, saved) if saved else [shape.read(result.output)]:
                if saved.get("type") in (None, type(value).__name__):
                    return value
    return saved.get("json")


def _agree(one: Any, other: Any) -> bool:
    """A deploy may add or drop a field, and the order of a set differs between processes."""
    if isinstance(one, dict) and isinstance(other, dict):
        return all(_agree(one[key], other[key]) for key in one.keys() & other.keys())
    if isinstance(one, list) and isinstance(other, list) and len(one) == len(other):
        return all(map(_agree, one, other)) or sorted(map(repr, one)) == sorted(map(repr, other))
    return bool(one == other)
