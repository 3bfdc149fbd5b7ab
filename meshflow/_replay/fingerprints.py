"""What tells a call from another at the same address. These digests are a part of the format."""

from __future__ import annotations

from typing import Any, TypeAlias

from meshflow._journal.encoding import digest

Fingerprint: TypeAlias = dict[str, str]
Identity: TypeAlias = tuple[Fingerprint, dict[str, Any]]
"""A fingerprint, and details that are saved beside it, where the first release ignores them."""


def fingerprint(kind: str, name: str, **inputs: object) -> Fingerprint:
    """An input that is `None` is the parent's own, and so is in the parent's fingerprint."""
    digests = {part: digest(value) for part, value in inputs.items() if value is not None}
    return {"kind": kind, "name": name, **digests}
