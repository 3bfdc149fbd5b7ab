"""Changes to a model's JSON before it is validated. Each is a `Change` for `rewrite`."""

from __future__ import annotations

import re
from contextlib import suppress
from typing import Any

import msgspec

from meshflow._util.schemas.schema_tree import Path, Schema, allows, where

# Floats stay as they were written, so that a Decimal loses no digits on the way through.
decode = msgspec.json.Decoder(float_hook=msgspec.Raw).decode

DATE = "x-meshflow-date"
"""Marks the schema of a real date or time, since a `str` may state the same `format`."""

_UP_TO_MINUTES = re.compile(r"^((?:\d{4}-\d\d-\d\d[Tt ])?\d\d:\d\d)(?=[Zz+-]|\Z)")


def refuse_epochs(value: Any, options: list[Schema], path: Path, *, strict: bool) -> Any:
    """msgspec and pydantic both read 20270304 as seconds since 1970, even from a string."""
    dates = _dates(options)
    if not dates or not is_numeric(value):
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
    raise not_a_date(path, dates[0].get("format", ""))


def add_seconds(value: Any, options: list[Schema], path: Path) -> Any:
    """ISO 8601 lets a time leave them out. msgspec keeps to RFC 3339, which does not."""
    if isinstance(value, str) and _dates(options):
        return _UP_TO_MINUTES.sub(r"\1:00", value)
    return value


def forgive_slips(value: Any, options: list[Schema], path: Path) -> Any:
    """Read a list, an object or a choice within a string, and a `null` that means the default."""
    types = [option.get("type") for option in options]
    if not path:
        value = {} if value is None else value
    elif isinstance(value, str) and not any(_takes_text(option, value) for option in options):
        with suppress(msgspec.DecodeError):
            inner = decode(value)
            for name, cls in (("array", list), ("object", dict)):
                if name in types and isinstance(inner, cls):
                    value = inner
            if type(inner) is int and any(inner in _choices(option) for option in options):
                value = inner
    if isinstance(value, dict) and types.count("object") == 1:
        members = options[types.index("object")].get("properties", {})
        return {
            key: item
            for key, item in value.items()
            if item is not None or not _null_means_default(members.get(key, {}))
        }
    return value


def _choices(schema: Schema) -> list[Any]:
    return list(schema.get("enum", [schema.get("const")]))


def _null_means_default(member: Schema) -> bool:
    """Where `null` is a value, it stays: a model may tell a cleared field from an absent one."""
    takes_null = any(each.get("type") == "null" for each in member.get("anyOf", ()))
    return member.get("default", ...) is None and not takes_null


def _takes_text(schema: Schema, value: str) -> bool:
    return schema.get("type", "string") == "string" and allows(schema, value)


def _takes_number(schema: Schema, value: object) -> bool:
    names = ("number", "integer") if isinstance(value, int) else ("number",)
    is_number = isinstance(value, int | msgspec.Raw)
    return is_number and schema.get("type", "number") in names and allows(schema, value)


def _dates(options: list[Schema]) -> list[Schema]:
    return [option for option in options if DATE in option]


def is_numeric(value: object) -> bool:
    if isinstance(value, str):
        with suppress(ValueError):
            value = float(value)
    return type(value) in (int, float, msgspec.Raw)


def not_a_date(path: Path, format: str = "date-time") -> ValueError:
    example = {"date": "2030-01-31", "time": "09:30:00"}.get(format, "2030-01-31T09:30:00")
    return ValueError(f'Expected ISO 8601 such as "{example}", got a number - at {where(path)}')
