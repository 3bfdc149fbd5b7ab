"""What the routes that list things have in common."""

from __future__ import annotations

from starlette.exceptions import HTTPException
from starlette.requests import Request

LARGEST_PAGE = 1000


def require_named(owner: str, things: str) -> None:
    if not owner:
        raise HTTPException(
            403,
            f'the owner "" is everybody, and may not list {things}: '
            "have prepare give each caller an owner, or serve with --owner NAME",
        )


def page_limit(request: Request, usual: int) -> int:
    text = request.query_params.get("limit", "").strip() or str(usual)
    if not (text.isdecimal() and len(text) < 9 and 0 < int(text) <= LARGEST_PAGE):
        raise HTTPException(422, f"`limit` must be a whole number from 1 to {LARGEST_PAGE}")
    return int(text)
