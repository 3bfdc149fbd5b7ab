"""Values as the bytes of JSON. Any string survives, even one with a NUL or a lone surrogate."""

from __future__ import annotations

import json
from typing import Any

import attrs

from meshflow._data.usage import Usage

_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def dumps(value: object) -> bytes:
    return _encode(value).encode(errors="surrogatepass")


def loads(data: bytes) -> Any:
    return json.loads(data)


def compact(instance: Any) -> dict[str, Any]:
    """The fields of an attrs instance, less those that are empty by default and are so now."""
    return attrs.asdict(
        instance,
        recurse=False,
        filter=lambda field, value: bool(value) or (field.default is None and value is not None),
    )


def load_usage(data: bytes) -> Usage:
    return Usage(**loads(data))
