"""Reading the fields of a record, whichever library has defined its class."""

from __future__ import annotations

import dataclasses
from typing import Any

import attrs


def fields_of(value: object) -> dict[str, Any] | None:
    """Those of a dataclass, an attrs class, a msgspec struct or a pydantic model, as they are."""
    cls: Any = type(value)
    if dataclasses.is_dataclass(cls):
        names = [field.name for field in dataclasses.fields(cls)]
    elif attrs.has(cls):
        names = [field.name for field in attrs.fields(cls)]
    else:
        names = getattr(cls, "__struct_fields__", None) or getattr(cls, "model_fields", None) or []
    return {name: getattr(value, name, None) for name in names} or None
