"""Making the address of an endpoint from a base URL."""

from __future__ import annotations

import contextlib

import httpx2


def endpoint(setting: str, base_url: str, path: str) -> httpx2.URL:
    """`path` under `base_url`, whose query is kept. An error never quotes the URL."""
    with contextlib.suppress(httpx2.InvalidURL, ValueError):
        url = httpx2.URL(base_url)
        if url.scheme in ("http", "https") and url.host and 0 <= (url.port or 0) < 2**16:
            base = url.raw_path.decode().partition("?")[0].rstrip("/").removesuffix(path)
            base = base.removesuffix("/v1") if path.startswith("/v1/") else base
            return url.copy_with(path=base + path)
    raise ValueError(f"{setting} must be an http or https URL, such as http://localhost:8080/v1")
