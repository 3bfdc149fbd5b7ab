"""Reading a server's list of tools, so that one odd tool does not cost the others."""

from __future__ import annotations

import logging
from typing import Any

import msgspec
from mcp import Client, MCPError, types
from mcp.client import MCPMessage, SendNext

from meshflow._data.errors import MeshflowError
from meshflow._util.schemas.schema_tree import Schema, subschemas

MAX_PAGES = 1000
# Anthropic or OpenAI refuses a whole request if a tool's schema has one of these at its top.
_NOT_AT_THE_TOP = ("$ref", "allOf", "anyOf", "oneOf", "not", "enum", "const")

logger = logging.getLogger("meshflow.tools.mcp")


async def list_tools(client: Client, *, is_stale: bool = False) -> dict[str, types.Tool]:
    tools: dict[str, types.Tool] = {}
    if client.server_capabilities.tools is None:
        return tools
    cursor, seen = None, set[str | None]()
    while cursor not in seen:
        seen.add(cursor)
        if len(seen) > MAX_PAGES:
            raise MeshflowError(f"its list of tools has more than {MAX_PAGES} pages")
        try:
            page = await client.list_tools(
                cursor=cursor, cache_mode="refresh" if is_stale else "use"
            )
        except MCPError:
            # An empty cursor is as good as any, but some servers write one to mean the end.
            if cursor == "":
                break
            raise
        tools.update((tool.name, tool) for tool in page.tools)
        cursor = page.next_cursor
    return tools


async def mend_listing(server: str, message: MCPMessage[Any], send: SendNext) -> dict[str, Any]:
    """Middleware for the SDK's client.

    mcp 2.4 refuses a whole page if one tool breaks the protocol's rules, so this has to come before
    its check. It can move into `list_tools` once the SDK checks each tool by itself.
    """
    result = await send(message)
    if message.method == "tools/list" and isinstance(tools := result.get("tools"), list):
        return {**result, "tools": [each for tool in tools if (each := _mended(server, tool))]}
    return result


class _Listed(msgspec.Struct, rename="camel"):
    """All that meshflow uses of a tool."""

    name: str
    title: str | None = None
    description: str | None = None
    input_schema: Schema | None = None


class _Top(msgspec.Struct):
    type: str | list[str] = "object"
    properties: dict[str, Schema | bool] | None = None
    required: list[str] | None = None

    @property
    def takes_objects(self) -> bool:
        return "object" in ([self.type] if isinstance(self.type, str) else self.type)


def _mended(server: str, raw: object) -> dict[str, Any] | None:
    name = raw.get("name") if isinstance(raw, dict) else None
    try:
        tool = msgspec.convert(raw, _Listed)
        given = tool.input_schema or {}
        flattener = _Flattener(given)
        if (schema := flattener.flatten(given)) is None:
            raise ValueError("its arguments are not an object")
        if given.keys() & _NOT_AT_THE_TOP:
            flattener.rescue_references(schema)
    except (AttributeError, TypeError, ValueError, msgspec.DecodeError, RecursionError) as error:
        logger.warning("the MCP server %r: the tool %r is left out: %s", server, name, error)
        return None
    if given.get("type") != "object" or given.keys() & _NOT_AT_THE_TOP:
        logger.warning("the MCP server %r: the schema of %r is made a plain object", server, name)
    return {**msgspec.to_builtins(tool), "inputSchema": schema}


class _Flattener:
    """Makes one object of a schema's top. It may allow more, and the server still checks a call."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._referred: dict[str, Schema | None] = {}

    def flatten(self, schema: Schema) -> Schema | None:
        """`None` if `schema` allows no object."""
        top = msgspec.convert(schema, _Top)
        if not top.takes_objects:
            return None
        parts = [{"properties": top.properties or {}, "required": top.required or []}]
        for key in filter(schema.__contains__, ("$ref", "allOf", "anyOf", "oneOf")):
            if key == "$ref":
                members = [self._follow(msgspec.convert(schema[key], str))]
            else:
                members = [self.flatten(m) for m in msgspec.convert(schema[key], list[Schema])]
            if not (objects := [member for member in members if member is not None]):
                return None
            parts += objects if key in ("$ref", "allOf") else [_either(objects)]
        flat = {key: value for key, value in schema.items() if key not in _NOT_AT_THE_TOP}
        flat |= {"type": "object", "properties": _properties(parts, "allOf"), "required": None}
        if required := [name for part in parts for name in part.get("required", ())]:
            flat["required"] = list(dict.fromkeys(required))
        if notes := [str(p["description"]) for p in (schema, *parts) if p.get("description")]:
            flat["description"] = " ".join(dict.fromkeys(notes))
        return {key: value for key, value in flat.items() if value is not None}

    def rescue_references(self, flat: Schema) -> None:
        """What a `$ref` found in a part of the top that is now gone moves to `$defs`."""
        waiting, names = list(subschemas(flat)), dict[str, str]()
        while waiting:
            each = waiting.pop()
            if str(reference := each.get("$ref")).startswith(("#/allOf/", "#/anyOf/", "#/oneOf/")):
                if (name := names.get(reference := str(reference))) is None:
                    name = names[reference] = reference[2:].replace("/", "_")
                    flat.setdefault("$defs", {})[name] = target = self._look_up(reference)
                    waiting += subschemas(target)
                each["$ref"] = f"#/$defs/{name}"

    def _look_up(self, reference: str) -> Schema:
        target: Any = {"#": self._root}
        for step in reference.split("/"):
            if isinstance(target, list):
                target = target[int(step)] if step.isdigit() and int(step) < len(target) else None
            else:
                target = target.get(step) if isinstance(target, dict) else None
        if not isinstance(target, dict):
            raise ValueError(f"its schema has no {reference!r}")
        return target

    def _follow(self, reference: str) -> Schema | None:
        if reference not in self._referred:
            self._referred[reference] = None  # in case it leads back to itself
            self._referred[reference] = self.flatten(self._look_up(reference))
        return self._referred[reference]


def _either(members: list[Schema]) -> Schema:
    needs = [member.get("required", []) for member in members]
    common = set(needs[0]).intersection(*needs)
    required = [name for name in needs[0] if name in common]
    merged = {"properties": _properties(members, "anyOf"), "required": required}
    if any(set(names) != common for names in needs):
        sets = " or ".join(f"({', '.join(names)})" for names in needs)
        return {**merged, "description": f"Give {sets}."}
    return merged


def _properties(parts: list[Schema], combinator: str) -> Schema:
    found: dict[str, dict[str, Any]] = {}
    for part in parts:
        for name, schema in part["properties"].items():
            found.setdefault(name, {})[repr(schema)] = schema
    distinct = {name: list(each.values()) for name, each in found.items()}
    return {name: {combinator: each} if each[1:] else each[0] for name, each in distinct.items()}
