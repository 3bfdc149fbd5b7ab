"""What tells a call from another at the same address. These digests are a part of the format."""

from __future__ import annotations

from typing import Any, TypeAlias

import attrs

from meshflow._journal.encoding import digest

Fingerprint: TypeAlias = dict[str, str]


@attrs.frozen
class Identity:
    fingerprint: Fingerprint
    details: dict[str, Any]
    """These are saved beside it, where the first release ignores them."""
    input: str | None = None
    """What the call was given, as text."""


Side: TypeAlias = int | Identity | str | tuple[str, str] | None
"""One side of a change: a saved node's number, a new call, or some words and a text after them."""


def fingerprint(kind: str, name: str, **inputs: object) -> Fingerprint:
    """An input that is `None` is the parent's own, and so is in the parent's fingerprint."""
    digests = {part: digest(value) for part, value in inputs.items() if value is not None}
    return {"kind": kind, "name": name, **digests}
