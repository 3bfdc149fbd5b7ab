"""Finding the way around a JSON Schema, and the JSON that it describes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

Schema = dict[str, Any]
Path = tuple[str | int, ...]
Change = Callable[[Any, list[Schema], Path], Any]
"""Takes a value, the schemas of which it has to fit one, and its place. Returns the new value."""


def subschemas(schema: Any) -> Iterator[Schema]:
    """`schema` and every schema within it, but no default or example that looks like one."""
    if isinstance(schema, dict):
        yield schema
        for key, value in schema.items():
            if key in ("$defs", "properties", "patternProperties"):
                value = list(value.values())
            elif key in ("additionalProperties", "contentSchema", "items", "propertyNames"):
                value = [value]
            elif key not in ("allOf", "anyOf", "oneOf", "prefixItems"):
                continue
            for child in value:
                yield from subschemas(child)


def alternatives(schemas: Iterable[Any], root: Schema) -> list[Schema]:
    """`schemas`, with their references followed and their unions taken apart."""
    waiting, seen, found = list(schemas)[::-1], set(), []
    while waiting:
        schema = waiting.pop()
        if isinstance(schema, dict) and id(schema) not in seen:
            seen.add(id(schema))
            if "$ref" in schema:
                waiting.append(root.get("$defs", {}).get(schema["$ref"].rpartition("/")[2], {}))
            elif members := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
                waiting += reversed(members)
            else:
                found.append(schema)
    return found


def allows(schema: Schema, value: object) -> bool:
    """Whether `value` is among those that `schema` lists, if it lists any."""
    return value in schema.get("enum", [schema.get("const", value)])


def rewrite(document: Any, root: Schema, change: Change) -> Any:
    """A copy of `document` in which `change` has seen every key and value, from the top down."""

    def visit(value: Any, schemas: list[Any], path: Path) -> Any:
        if not (options := alternatives(schemas, root)):
            return value
        value = change(value, options, path)
        if isinstance(value, list):
            return [
                visit(item, [_item(option, index) for option in options], (*path, index))
                for index, item in enumerate(value)
            ]
        if isinstance(value, dict):
            options = [option for option in options if _may_be(option, value)] or options
            keys = [option.get("propertyNames") for option in options]
            return {
                visit_key(key, keys, path): visit(
                    item,
                    [each for option in options for each in _member(option, key)],
                    (*path, key),
                )
                for key, item in value.items()
            }
        return value

    def visit_key(key: str, schemas: list[Any], path: Path) -> str:
        changed = visit(key, schemas, path)
        return changed if isinstance(changed, str) else key

    return visit(document, [root], ())


def _item(schema: Schema, index: int) -> Any:
    first = schema.get("prefixItems", ())
    return first[index] if index < len(first) else schema.get("items")


def _member(schema: Schema, key: str) -> list[Any]:
    if key in schema.get("properties", ()):
        return [schema["properties"][key]]
    return [schema.get("additionalProperties"), *schema.get("patternProperties", {}).values()]


def _may_be(schema: Schema, value: dict[str, Any]) -> bool:
    """Tells the classes of a union apart, by their required fields and their tags."""
    return all(key in value for key in schema.get("required", ())) and all(
        allows(member, value[key])
        for key, member in schema.get("properties", {}).items()
        if key in value and isinstance(member, dict)
    )


def where(path: Path) -> str:
    """A place in a document, written as msgspec writes it."""
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
    return f"`${''.join(steps)}`"
