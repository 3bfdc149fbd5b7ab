"""What the page asks for. Its files hold no secret and no data, so they alone need no token."""

from __future__ import annotations

import functools
import hashlib
import secrets
import time
from importlib import resources
from pathlib import Path, PurePath
from typing import Any

import anyio
import msgspec
from anyio.lowlevel import RunVar
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from meshflow._nodes.agent import own_tools_of
from meshflow._nodes.crew.crew import Crew, inputs_of
from meshflow._nodes.node import agents_of, has_flow, kind_of
from meshflow.serve._config import Config
from meshflow.serve._frontends.front_end import converted

# A nonce, and not 'self': the app that mounts this one may serve scripts that are not its own.
_POLICY = (
    "default-src 'none'",
    "script-src 'nonce-{nonce}'",
    "style-src 'nonce-{nonce}'",
    "connect-src 'self'",
    "img-src data:",  # the icons
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # the browser refuses to parse any string as markup
)
_HEADERS = {"x-content-type-options": "nosniff", "cache-control": "no-cache"}
_MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css"}

_FOLDER = Path.cwd()

_rendering = RunVar[anyio.CapacityLimiter]("meshflow markdown")


@functools.cache
def _files() -> dict[str, str]:
    folder = resources.files(__package__) / "files"
    known = (".html", *_MEDIA_TYPES)
    return {
        each.name: each.read_text(encoding="utf-8")
        for each in folder.iterdir()
        if each.name.endswith(known)
    }


async def index(request: Request) -> Response:
    nonce = secrets.token_urlsafe()
    policy = {"content-security-policy": "; ".join(_POLICY).format(nonce=nonce)}
    return HTMLResponse(_files()["index.html"].format(nonce=nonce), headers=_HEADERS | policy)


async def file(request: Request) -> Response:
    name = request.path_params["name"]
    media_type = _MEDIA_TYPES.get(PurePath(name).suffix)
    if media_type is None or name not in _files():
        raise HTTPException(404, "the page has no such file")
    return Response(_files()[name], headers=_HEADERS, media_type=media_type)


def describe_node(config: Config, owner: str) -> dict[str, Any]:
    node = config.node
    inputs = inputs_of(node) if isinstance(node, Crew) else None
    tools = sorted((name, sorted(own_tools_of(agent))) for name, agent in agents_of(node).items())
    return {
        "name": node.name,
        "kind": kind_of(node),
        "inputs": inputs,
        "has_flow": has_flow(node),
        "can_pause": config.can_pause,
        "takes_answers": config.takes_answers,
        "can_list": bool(owner),
        "enabled": sorted(config.enable),
        "debug": config.debug,
        "max_body_bytes": config.max_body_bytes,
        "time": time.time(),
        # Browsers have stored conversations under this key, so what it is made of is a format.
        "conversation": _digest(node.name, kind_of(node), inputs, owner),
        "project": _digest(_FOLDER, tools),
    }


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(list(parts)).encode()).hexdigest()


class _Markdown(msgspec.Struct, forbid_unknown_fields=True):
    text: str


async def render_markdown(body: object) -> object:
    """Render in a thread, one text at a time, since each busy thread slows the event loop."""
    from meshflow.serve._page import markdown

    text = converted(body, _Markdown).text
    if (limiter := _rendering.get(None)) is None:
        _rendering.set(limiter := anyio.CapacityLimiter(1))
    return await anyio.to_thread.run_sync(markdown.render, text, limiter=limiter)
