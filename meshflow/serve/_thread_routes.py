"""The routes of the caller's threads."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from meshflow._util import checks
from meshflow.serve._frontends.front_end import converted, reading
from meshflow.serve._web.listing import page_limit
from meshflow.serve._web.response import json_response

if TYPE_CHECKING:
    from meshflow._runs.threads import Threads

THREADS_PER_PAGE, TURNS_PER_PAGE = 50, 100


class _Changes(msgspec.Struct, forbid_unknown_fields=True):
    title: str


async def list_threads(threads: Threads, request: Request) -> Response:
    before = None
    if text := request.query_params.get("before", "").strip():
        before = math.nan
        with suppress(ValueError):
            before = float(text)
        if math.isnan(before):
            raise HTTPException(422, "`before` must be the `next` of an earlier page")
    return json_response(await threads.list(page_limit(request, THREADS_PER_PAGE), before))


async def read_thread(threads: Threads, request: Request) -> dict[str, Any]:
    with reading("before"):
        text = request.query_params.get("before", "").strip()
        before = checks.identifier("it", text) if text else None
    limit = page_limit(request, TURNS_PER_PAGE)
    return await threads.get(thread_id(request), limit, before)


async def rename_thread(threads: Threads, request: Request, body: object) -> Response:
    if not 0 < len(title := " ".join(converted(body, _Changes).title.split())) <= checks.MAX_ID:
        raise HTTPException(422, f"`title` must have 1 to {checks.MAX_ID} characters")
    return json_response(await threads.rename(thread_id(request), title))


async def delete_thread(threads: Threads, request: Request) -> Response:
    await threads.delete(thread_id(request))
    return Response(None, 204)


def thread_id(request: Request) -> str:
    try:
        return checks.identifier("a thread's id", request.path_params["id"])
    except ValueError as error:
        raise HTTPException(422, str(error)) from None
