"""Stand-ins for the keys of a schema that a provider would refuse, such as `$top`.

An alias ends in a checksum of its key. So it is the same in every request, it meets no other key,
and a document can be translated without following its schema.
"""

from __future__ import annotations

import json
import re
import zlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from meshflow._util.schemas.schema_tree import Schema

# Anthropic refuses a whole request if one key of one tool does not match.
_ACCEPTED = re.compile(r"[A-Za-z0-9_.-]{1,64}")
_STRING = re.compile(r'("(?:[^"\\]|\\.)*+"?)(\s*+:)?', re.DOTALL)
_STEP_TO_PROPERTY = re.compile(r"(?<=/properties/)[^/]*")

_DATA = ("const", "default", "enum", "example", "examples")
_BY_KEY = ("properties", "dependencies", "dependentRequired", "dependentSchemas")
_BY_OTHER_NAME = ("$defs", "definitions", "patternProperties")


def with_aliases(schema: Schema) -> tuple[Schema, dict[str, str]]:
    """A copy of `schema` with only accepted keys, and the alias of each key that was replaced."""
    aliases: dict[str, str] = {}

    def rename(key: Any) -> Any:
        if not isinstance(key, str) or _ACCEPTED.fullmatch(key):
            return key
        stem = "_".join(re.findall(r"[A-Za-z0-9]+", key)) or "key"
        return aliases.setdefault(key, f"{stem[:55]}_{zlib.crc32(ascii(key).encode()):08x}")

    def rename_step(step: re.Match[str]) -> str:
        key = unquote(step[0]).replace("~1", "/").replace("~0", "~")
        return str(rename(key))

    def visit_member(key: str, member: Any) -> Any:
        if isinstance(member, list):  # the keys that this one needs beside it
            return list(map(rename, member))
        member = visit(member)
        if isinstance(member, dict) and rename(key) != key:
            note = member.get("description")
            member["description"] = f"{key}: {note}" if note else key
        return member

    def visit_keyword(keyword: str, value: Any) -> Any:
        match value:
            case dict() if keyword in _BY_KEY:
                return {rename(key): visit_member(key, each) for key, each in value.items()}
            case dict() if keyword in _BY_OTHER_NAME:
                return {name: visit(each) for name, each in value.items()}
            case list() if keyword == "required":
                return list(map(rename, value))
            case str() if keyword == "$ref":
                return _STEP_TO_PROPERTY.sub(rename_step, value)
        return value if keyword in _DATA else visit(value)

    def visit(node: Any) -> Any:
        if isinstance(node, dict):
            return {keyword: visit_keyword(keyword, value) for keyword, value in node.items()}
        return list(map(visit, node)) if isinstance(node, list) else node

    return visit(schema), aliases


def with_keys_renamed(text: str, names: Mapping[str, str]) -> str:
    """JSON `text`, which may be broken, with `names` for its keys and all else as written."""

    def rename(string: re.Match[str]) -> str:
        with suppress(ValueError, KeyError):
            if string[2]:
                return json.dumps(names[json.loads(string[1])], ensure_ascii=False) + string[2]
        return string[0]

    return _STRING.sub(rename, text)
