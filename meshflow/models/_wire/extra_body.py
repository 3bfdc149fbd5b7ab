"""Laying a user's `extra_body` over a request. No I/O."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

_MERGED_OBJECTS = (
    *("output_config", "text", "stream_options", "reasoning"),
    *("generationConfig", "thinkingConfig", "toolConfig", "functionCallingConfig"),
)


def merged(name: str, ours: Any, extra: Any) -> Any:
    """A field of `extra_body` must not cost the agent its tools, its schema or its usage."""
    if isinstance(extra, dict) and name in _MERGED_OBJECTS:
        ours = ours or {}
        return ours | {
            key: merged(key, ours.get(key), value) if key in _MERGED_OBJECTS else value
            for key, value in extra.items()
        }
    if isinstance(extra, list) and name in ("include", "tools"):
        replaced = list(map(_identity, extra))
        return [*(each for each in ours or () if _identity(each) not in replaced), *extra] or None
    return extra


def _identity(item: Any) -> object:
    match item:
        case {"function": {"name": name}} | {"name": name}:
            return name
        case {"type": "web_search" | "openrouter:web_search" as kind}:
            return kind
        case {"googleSearch": _}:
            return "googleSearch"
    return item


def json_copy(extra_body: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return dict(json.loads(json.dumps(dict(extra_body), allow_nan=False)))
    except (TypeError, ValueError) as error:
        raise type(error)(f"extra_body must hold only JSON values: {error}") from None
