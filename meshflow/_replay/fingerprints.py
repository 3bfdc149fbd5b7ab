"""What tells a call from another at the same address. These digests are a part of the format."""

from __future__ import annotations

import hashlib
from typing import Any, TypeAlias

from meshflow._data.files import File
from meshflow._data.messages import Message
from meshflow._journal.encoding import dumps

Fingerprint: TypeAlias = dict[str, str]
Identity: TypeAlias = tuple[Fingerprint, dict[str, Any]]
"""A fingerprint, and details that are saved beside it, where the first release ignores them."""


def fingerprint(kind: str, name: str, **inputs: object) -> Fingerprint:
    """An input that is `None` is the parent's own, and so is in the parent's fingerprint."""
    digests = {part: digest(value) for part, value in inputs.items() if value is not None}
    return {"kind": kind, "name": name, **digests}


def digest(value: object) -> str:
    return hashlib.sha256(dumps(_plain(value))).hexdigest()[:32]


def _plain(value: object) -> object:
    match value:
        case Message():
            calls = [(call.name, call.arguments, call.id) for call in value.tool_calls]
            files = _plain(value.files)
            return value.role, value.content, value.sender, calls, value.call_id, files
        case File():
            return value.media_type, value.name, value.url, hashlib.sha256(value.data).hexdigest()
        case list() | tuple():
            return [_plain(item) for item in value]
    return value
