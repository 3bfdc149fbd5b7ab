"""Making any `str` safe to encode as UTF-8."""

from __future__ import annotations


def fix_surrogates(text: str) -> str:
    """Join surrogate pairs, and replace orphans with U+FFFD."""
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")
