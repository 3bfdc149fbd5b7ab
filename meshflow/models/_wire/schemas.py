"""Fitting JSON Schemas to the subsets that providers accept. No I/O."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

from meshflow._util.schemas.schema_tree import Schema

_STRUCTURE = frozenset(
    {"$defs", "anyOf", "const", "enum", "items", "properties", "required", "title", "type"}
)


class _Inexpressible(Exception):
    pass


def explicit(schema: Schema) -> Schema:
    """`schema` with the `items` and `properties` that servers want even where they say nothing."""
    return {"properties": {}, **_with_items(schema)}


def _with_items(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    schema = _map_children(schema, _with_items)
    if schema.get("type") == "array" and not isinstance(schema.get("items"), dict):
        # A tuple's length is still held by its `maxItems`.
        schema["items"] = {"anyOf": schema["prefixItems"]} if schema.get("prefixItems") else {}
    return schema


def strict(schema: Schema, *, optional_fields: bool) -> Schema | None:
    """`schema` in the subset that hosted providers enforce, with its constraints as prose.

    It is `None` where that would forbid a valid answer. For instance every object has to be
    closed, which would leave a `dict` field no value but `{}`.
    """

    def narrow(node: Any) -> Schema:
        if not isinstance(node, dict) or node.keys() & {"allOf", "prefixItems"}:
            raise _Inexpressible
        if "$ref" in node:
            return {"$ref": node["$ref"]}  # nothing may stand beside it
        node = _map_children(node, narrow)
        if "oneOf" in node:
            node["anyOf"] = node.pop("oneOf")
        node.pop("discriminator", None)
        description = node.pop("description", "")
        extra = node.pop("additionalProperties", None)
        narrowed = {key: value for key, value in node.items() if key in _STRUCTURE}
        if not node.keys() & {"anyOf", "const", "enum", "type"}:
            raise _Inexpressible
        if node.get("type") == "array" and "items" not in node:
            raise _Inexpressible
        if node.get("type") == "object":
            required = node.get("required", [])
            if extra or "properties" not in node:
                raise _Inexpressible
            if not optional_fields and node["properties"].keys() - set(required):
                raise _Inexpressible
            narrowed |= {"required": required, "additionalProperties": False}
        if rest := {key: value for key, value in node.items() if key not in _STRUCTURE}:
            description = f"{description} {json.dumps(rest)}".strip()
        return narrowed | ({"description": description} if description else {})

    try:
        return None if _is_recursive(schema) else narrow(schema)
    except _Inexpressible:
        return None


def _is_recursive(schema: Schema) -> bool:
    def references(node: Any, found: set[str]) -> set[str]:
        if isinstance(node, dict):
            found.update([node["$ref"]] if "$ref" in node else [])
            _map_children(node, lambda child: references(child, found))
        return found

    needs = {f"#/$defs/{name}": references(d, set()) for name, d in schema.get("$defs", {}).items()}
    while settled := [name for name, needed in needs.items() if not needed & needs.keys()]:
        for name in settled:
            del needs[name]
    return bool(needs) or "#" in references(schema, set())


def _map_children(schema: Schema, change: Callable[[Any], Any]) -> Schema:
    changed = dict(schema)
    for key, value in schema.items():
        if key in ("$defs", "properties") and isinstance(value, dict):
            changed[key] = {name: change(child) for name, child in value.items()}
        elif key in ("allOf", "anyOf", "oneOf", "prefixItems") and isinstance(value, list):
            changed[key] = [change(child) for child in value]
        elif key in ("additionalProperties", "items") and isinstance(value, dict):
            changed[key] = change(value)
    return changed
