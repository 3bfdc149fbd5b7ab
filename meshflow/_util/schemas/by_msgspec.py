"""A type's schema and validation, done by msgspec."""

from __future__ import annotations

from pathlib import PurePath
from typing import Any

import msgspec
from msgspec import inspect as info

from meshflow._util.schemas.loose_json import DATE
from meshflow._util.schemas.schema_tree import Schema, alternatives
from meshflow._util.schemas.type_parts import hints_of


class ByMsgspec:
    def __init__(self, kind: Any) -> None:
        self._kind = kind
        self.synonyms: set[str] | None = set()
        self.schema = msgspec.json.schema(kind, schema_hook=_describe)
        msgspec.json.Decoder(kind)  # JSON allows fewer types than the schema does
        _complete(info.type_info(kind), self.schema, self.schema, set())

    def validate(self, text: str | bytes, *, strict: bool, by_name: bool) -> Any:
        return msgspec.json.decode(text, type=self._kind, strict=strict, dec_hook=_load)


def _describe(cls: type) -> Schema:
    if not issubclass(cls, PurePath):
        raise TypeError(f"{cls.__name__} cannot be read from JSON")
    return {"type": "string"}


def _load(cls: type, value: object) -> object:
    return cls(value)


def _complete(kind: info.Type, schema: Schema, root: Schema, seen: set[int]) -> None:
    """Add what msgspec leaves out: the format of a time, and the declared order of fields."""
    # msgspec lists the tagged structs of a union last.
    members = sorted(_members(kind), key=lambda each: getattr(each, "array_like", None) is False)
    options = [each for each in alternatives([schema], root) if each.get("type") != "null"]
    for member, option in zip(members, options, strict=False):
        if id(option) not in seen:
            seen.add(id(option))
            _state_format(member, option)
            if isinstance(member, info.StructType | info.DataclassType | info.TypedDictType):
                _restore_order(member, option)
            for inner, part in _children(member, option):
                if isinstance(part, dict):
                    _complete(inner, part, root, seen)


def _members(kind: info.Type) -> list[info.Type]:
    match kind:
        case info.Metadata():
            return _members(kind.type)
        case info.UnionType():
            return [member for each in kind.types for member in _members(each)]
        case info.NoneType():
            return []
    return [kind]


def _children(kind: info.Type, schema: Schema) -> list[tuple[info.Type, Any]]:
    if isinstance(kind, info.CollectionType):
        return [(kind.item_type, schema.get("items"))]
    if isinstance(kind, info.DictType):
        return [(kind.value_type, schema.get("additionalProperties"))]
    fields = getattr(kind, "fields", ())
    if "properties" in schema:
        return [(field.type, schema["properties"].get(field.encode_name)) for field in fields]
    items = getattr(kind, "item_types", [field.type for field in fields])
    # From the end, since a tag may come first.
    return list(zip(items[::-1], schema.get("prefixItems", ())[::-1], strict=False))


def _state_format(kind: info.Type, schema: Schema) -> None:
    if isinstance(kind, info.DateTimeType | info.DateType | info.TimeType):
        schema[DATE] = True
    match kind:
        case info.DateTimeType(tz=tz):
            # `date-time` has an offset, which a server that enforces the schema would insist on.
            schema.setdefault("format", "date-time-local" if tz is False else "date-time")
        case info.TimeType():
            schema.setdefault("format", "time")
        case info.DictType(key_type=info.DateTimeType() | info.DateType() | info.TimeType() as key):
            _state_format(key, schema.setdefault("propertyNames", {}))


def _restore_order(
    kind: info.StructType | info.DataclassType | info.TypedDictType, schema: Schema
) -> None:
    """A model writes fields in the schema's order, which decides whether it reasons first."""
    if "properties" in schema:
        keys = {field.name: field.encode_name for field in kind.fields}
        position = {keys.get(name): index for index, name in enumerate(hints_of(kind.cls))}
        order = sorted(schema["properties"], key=lambda key: position.get(key, -1))
        schema["properties"] = {key: schema["properties"][key] for key in order}
        schema["required"] = [key for key in order if key in schema["required"]]
