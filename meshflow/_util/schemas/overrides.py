"""Calling the `model_json_schema` or `model_validate_json` that a pydantic model overrides.

A `TypeAdapter` calls neither.
"""

from __future__ import annotations

import re
from contextvars import ContextVar
from functools import partial
from typing import Annotated, Any

import pydantic
from pydantic_core import to_json

from meshflow._util.schemas.schema_tree import Schema, subschemas

_METHODS = ("model_json_schema", "model_validate_json")
_MODEL = "x-meshflow-model"

is_strict: ContextVar[bool] = ContextVar("meshflow strict validation", default=False)


def has_overrides(cls: object) -> bool:
    if not (isinstance(cls, type) and issubclass(cls, pydantic.BaseModel)):
        return False
    own = cls.__mro__[: cls.__mro__.index(pydantic.BaseModel)]
    return any(name in vars(base) for base in own for name in _METHODS)


def through_overrides(cls: type[pydantic.BaseModel]) -> Any:
    """Its schema is a placeholder, which `fill_in_schemas` replaces."""
    validator = pydantic.PlainValidator(partial(_validate, cls))
    return Annotated[Any, validator, pydantic.WithJsonSchema({_MODEL: cls})]


def _validate(cls: type[pydantic.BaseModel], value: object) -> object:
    return cls.model_validate_json(to_json(value), strict=is_strict.get() or None)


def fill_in_schemas(root: Schema) -> None:
    for place in [each for each in subschemas(root) if _MODEL in each]:
        cls = place.pop(_MODEL)
        prefix = re.sub(r"\W", "_", cls.__name__) + "_"
        schema = cls.model_json_schema(ref_template=f"#/$defs/{prefix}{{model}}")
        for name, definition in schema.get("$defs", {}).items():
            root.setdefault("$defs", {})[prefix + name] = definition
        place.update((key, value) for key, value in schema.items() if key != "$defs")
