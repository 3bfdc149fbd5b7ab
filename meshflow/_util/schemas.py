"""A Python type as a JSON Schema and as a validator. Import this where it is used: see `values`."""

from __future__ import annotations

import json
import re
from functools import partial
from pathlib import PurePath
from typing import Any

import msgspec


def schema_of(what: str, kind: Any) -> dict[str, Any]:
    """The schema of `kind`, whose top is spelled out even if it is a class."""
    definitions: dict[str, Any] = {}

    def describe(cls: Any) -> dict[str, Any]:
        if issubclass(cls, PurePath):
            return {"type": "string"}
        if not hasattr(cls, "model_json_schema"):
            raise TypeError(f"{cls.__name__} cannot be read from JSON")
        prefix = re.sub(r"\W", "_", cls.__name__) + "_"
        schema: dict[str, Any] = cls.model_json_schema(ref_template=f"#/$defs/{prefix}{{model}}")
        definitions.update({prefix + name: part for name, part in schema.pop("$defs", {}).items()})
        return schema

    try:
        schema = msgspec.json.schema(kind, schema_hook=describe)
    except (TypeError, NameError) as error:
        raise TypeError(f"{what} has no JSON Schema: {error}") from None
    definitions |= schema.pop("$defs", {})
    if reference := schema.pop("$ref", None):
        name = reference.rpartition("/")[2]
        is_recursive = json.dumps(reference) in json.dumps(definitions, default=str)
        schema |= definitions[name] if is_recursive else definitions.pop(name)
    whole = {**schema, "$defs": definitions} if definitions else schema
    return dict(msgspec.json.decode(msgspec.json.encode(whole, enc_hook=str)))


def parse(text: str, kind: Any, *, strict: bool = False) -> Any:
    """Validate JSON `text` as `kind`. Raises `ValueError`, which says what is wrong and where."""
    try:
        # Seldom strict, since models often write 3 as "3".
        return msgspec.json.decode(
            text, type=kind, strict=strict, dec_hook=partial(_load, strict=strict)
        )
    except msgspec.DecodeError as error:
        raise ValueError(str(error)) from None
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None


def _load(cls: Any, value: Any, *, strict: bool) -> Any:
    if issubclass(cls, PurePath):
        return cls(value)
    return cls.model_validate_json(msgspec.json.encode(value), strict=strict or None)
