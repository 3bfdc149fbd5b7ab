"""Noticing data under a key that its type does not have.

A validator skips such a key. If the field that was meant is optional, the data is lost unnoticed.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from typing import Any

from meshflow._util.schemas.schema_tree import Path, Schema, where

_SEPARATORS = re.compile(r"[\s_-]+")


def folded(key: str) -> str:
    """What `due_date`, `dueDate` and `Due Date` have in common."""
    return _SEPARATORS.sub("", key).casefold()


def may_lose_data(schema: Schema) -> bool:
    """Whether `schema` is of a class that has an optional field, and skips unknown keys."""
    optional = schema.get("properties", {}).keys() - set(schema.get("required", ()))
    return bool(optional) and schema.get("additionalProperties") is not False and _is_class(schema)


def refuse_strays(
    value: Any, options: list[Schema], path: Path, *, synonyms: Collection[str]
) -> Any:
    """A `Change` that changes nothing. `synonyms` are keys that are read, though not listed."""
    if isinstance(value, dict):
        objects = [each for each in options if each.get("type", "object") == "object"]
        strays = [_stray_key(value, each, synonyms) for each in objects]
        if strays and None not in strays:
            fields = dict.fromkeys(name for each in objects for name in each["properties"])
            raise ValueError(
                f"Object has no field `{strays[0]}`; its fields are {', '.join(fields)} "
                f"- at {where(path)}"
            )
    return value


def _is_class(schema: Schema) -> bool:
    is_open = schema.get("additionalProperties", False) is not False
    return bool(schema.get("properties")) and not is_open


def _stray_key(value: dict[str, Any], schema: Schema, synonyms: Collection[str]) -> str | None:
    """An unknown key that seems to hold what was asked for. One that only adds to it is let be."""
    if not _is_class(schema):
        return None
    fields = schema["properties"]
    unknown = [key for key in value if key not in fields and key not in synonyms]
    if unknown and len(unknown) == len(value):
        return unknown[0]
    absent = {folded(name) for name in fields if value.get(name) is None} if unknown else set()
    for key in unknown:
        if not absent.isdisjoint(map(folded, (key, *_keys_in(value[key])))):
            return key
    return None


def _keys_in(value: object) -> Iterator[str]:
    """At any depth."""
    left = [value]
    while left:
        if isinstance(each := left.pop(), dict):
            yield from each
            left += each.values()
        elif isinstance(each, list):
            left += each
