"""Hiding known secrets in a text."""

from __future__ import annotations

from collections.abc import Iterable
from urllib.parse import quote, unquote


def redact(text: str, secrets: Iterable[str]) -> str:
    """Replace each secret with `***`, also where a URL or JSON has escaped it."""
    forms = {
        form
        for secret in secrets
        for form in (secret, unquote(secret), quote(secret, safe=""), secret.replace("/", r"\/"))
    }
    for form in sorted(forms, key=len, reverse=True):
        text = text.replace(form, "***")
    return text
