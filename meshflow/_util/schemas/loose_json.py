"""Changes to a model's JSON before it is validated. Each is a `Change` for `rewrite`."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any

import msgspec

from meshflow._util.schemas.schema_tree import Path, Schema, allows, where

# Floats stay as they were written, so that a Decimal loses no digits on the way through.
decode = msgspec.json.Decoder(float_hook=msgspec.Raw).decode

DATE_EXAMPLES = {
    "date": "2030-01-31",
    "date-time": "2030-01-31T09:30:00",
    "date-time-local": "2030-01-31T09:30:00",
    "time": "09:30:00",
    "partial-time": "09:30:00",
}
OWN_READER = "x-meshflow-reader"
"""The key in a date's schema for the function that its type applies to a value first."""

_UP_TO_MINUTES = re.compile(r"^((?:\d{4}-\d\d-\d\d[Tt ])?\d\d:\d\d)(?=[Zz+-]|\Z)")


def refuse_epochs(value: Any, options: list[Schema], path: Path, *, strict: bool) -> Any:
    """msgspec and pydantic both read 20270304 as seconds since 1970, even from a string."""
    dates = _dates(options)
    if not dates or not _is_numeric(value) or all(_reads_itself(each, value) for each in dates):
        return value
    number = value
    if isinstance(value, str):
        # To pydantic a string fits a date as well as it fits `str`, so the first of them wins.
        earlier = options[: options.index(dates[0])]
        if any("format" not in each and _takes_text(each, value) for each in earlier):
            return value
        with suppress(msgspec.DecodeError):
            number = value if strict else decode(value)
    if any(_takes_number(each, number) for each in options if each not in dates):
        return number
    example = DATE_EXAMPLES[dates[0]["format"]]
    raise ValueError(f'Expected ISO 8601 such as "{example}", got a number - at {where(path)}')


def add_seconds(value: Any, options: list[Schema], path: Path) -> Any:
    """ISO 8601 lets a time leave them out. msgspec keeps to RFC 3339, which does not."""
    if isinstance(value, str) and _dates(options):
        return _UP_TO_MINUTES.sub(r"\1:00", value)
    return value


def forgive_slips(value: Any, options: list[Schema], path: Path) -> Any:
    """Read a list or an object that was put in a string, and a `null` that means the default."""
    types = [option.get("type") for option in options]
    if not path:
        value = {} if value is None else value
    elif isinstance(value, str) and not any(_takes_text(option, value) for option in options):
        with suppress(msgspec.DecodeError):
            inner = decode(value)
            for name, cls in (("array", list), ("object", dict)):
                if name in types and isinstance(inner, cls):
                    value = inner
    if isinstance(value, dict) and types.count("object") == 1:
        members = options[types.index("object")].get("properties", {})
        return {
            key: item
            for key, item in value.items()
            if item is not None or members.get(key, {}).get("default", ...) is not None
        }
    return value


def _takes_text(schema: Schema, value: str) -> bool:
    return schema.get("type", "string") == "string" and allows(schema, value)


def _takes_number(schema: Schema, value: object) -> bool:
    names = ("number", "integer") if isinstance(value, int) else ("number",)
    is_number = isinstance(value, int | msgspec.Raw)
    return is_number and schema.get("type", "number") in names and allows(schema, value)


def _dates(options: list[Schema]) -> list[Schema]:
    return [option for option in options if option.get("format") in DATE_EXAMPLES]


def _is_numeric(value: object) -> bool:
    if isinstance(value, str):
        with suppress(ValueError):
            value = float(value)
    return type(value) in (int, float, msgspec.Raw)


def _reads_itself(schema: Schema, value: Any) -> bool:
    """Whether the type has a validator that takes these digits, and passes on something else."""
    if OWN_READER not in schema:
        return False
    try:
        return not _is_numeric(schema[OWN_READER](msgspec.json.encode(value)))
    except Exception:
        return True  # it may need the other fields, so the real validation decides
