"""Keeping the credentials of a request out of errors and logs."""

from __future__ import annotations

from collections.abc import Iterator

import httpx2

from meshflow._util.redaction import redact

MAX_CAUSE_CHARACTERS = 600
SHORTEST_SECRET = 4
SHORTEST_SECRET_IN_PATH = 20

_PLAIN_HEADERS = frozenset(
    {"accept", "accept-encoding", "connection", "content-length", "content-type", "host"}
    | {"anthropic-version", "x-goog-user-project"}
)


def presentable(cause: str, request: httpx2.Request) -> str:
    """`cause` as one short printable line, without anything that might be a credential."""
    secrets = (secret for secret in secrets_in(request) if len(secret) >= SHORTEST_SECRET)
    # Hidden before it is shortened, or the cut could leave half a key unrecognised.
    cause = redact(cause, secrets)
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


def redacted_url(url: httpx2.URL) -> str:
    parts = url.raw_path.decode().partition("?")[0].split("/")
    path = "/".join("***" if len(part) >= SHORTEST_SECRET_IN_PATH else part for part in parts)
    user, query = "***@" * bool(url.userinfo), "?***" * bool(url.query)
    return f"{url.scheme}://{user}{url.netloc.decode()}{path}{query}"
