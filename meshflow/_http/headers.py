"""Checking the headers that a user gives."""

from __future__ import annotations

import re
from collections.abc import Mapping

import httpx2

from meshflow._util import checks


def checked_headers(*layers: Mapping[str, str]) -> httpx2.Headers:
    headers = httpx2.Headers()
    for layer in layers:
        for name, value in layer.items():
            name = checks.instance("a header's name", name, str).strip()
            if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
                raise ValueError("a header's name must be one word, such as X-Title")
            value = checks.instance(f"the header {name}", value, str).strip()
            if not (value.isascii() and value.isprintable()):
                raise ValueError(f"the key or value for the header {name} must be printable ASCII")
            headers[name] = value
    return headers
