"""The page at `/`. It holds no secret and no data, so it needs no token."""

from __future__ import annotations

import base64
import hashlib
from importlib import resources

from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

_HTML = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")


def _hash_of(tag: str) -> str:
    source = _HTML.partition(f"<{tag}>")[2].partition(f"</{tag}>")[0]
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


_POLICY = (
    "default-src 'none'",
    f"script-src {_hash_of('script')}",
    f"style-src {_hash_of('style')}",
    "connect-src 'self'",
    "img-src data:",  # the icon
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # the browser refuses to parse any string as markup
)
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


async def page(request: Request) -> Response:
    return HTMLResponse(_HTML, headers=_HEADERS)
