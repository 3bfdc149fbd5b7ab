"""Keeping the credentials of a request out of errors."""

from __future__ import annotations

from collections.abc import Iterator
from urllib.parse import quote, unquote

import httpx2

MAX_CAUSE_CHARACTERS = 600
SHORTEST_SECRET = 4
SHORTEST_SECRET_IN_PATH = 20

_PLAIN_HEADERS = frozenset(
    {"accept", "accept-encoding", "connection", "content-length", "content-type", "host"}
    | {"anthropic-version"}
)


def presentable(cause: str, request: httpx2.Request) -> str:
    """`cause` as one short printable line, without anything that might be a credential."""
    secrets = {
        form
        for secret in secrets_in(request)
        if len(secret) >= SHORTEST_SECRET
        for form in (secret, unquote(secret), quote(secret, safe=""), secret.replace("/", r"\/"))
    }
    # Hidden before it is shortened, or the cut could leave half a key unrecognised.
    for secret in sorted(secrets, key=len, reverse=True):
        cause = cause.replace(secret, "***")
    if len(cause) > MAX_CAUSE_CHARACTERS:
        cause = cause[:MAX_CAUSE_CHARACTERS] + "..."
    return "".join(c if c.isprintable() else "\ufffd" for c in " ".join(cause.split()))


def secrets_in(request: httpx2.Request) -> Iterator[str]:
    for name, value in request.headers.multi_items():
        if name not in _PLAIN_HEADERS:
            yield from (value, value.rpartition(" ")[2])  # with and without "Bearer"
    url = request.url
    yield from (url.username, url.password)
    yield from (pair.split("=", 1)[-1] for pair in url.query.decode().split("&"))
    yield from (part for part in url.path.split("/") if len(part) >= SHORTEST_SECRET_IN_PATH)
