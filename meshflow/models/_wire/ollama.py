"""Finding an Ollama server as its own clients do, and keeping it from skipping any input."""

from __future__ import annotations

import contextlib
import ipaddress
import re
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any

import anyio
import attrs
import httpx2
import msgspec

from meshflow._data.errors import ModelError
from meshflow._data.files import File, as_base64, has_text, identified
from meshflow._data.marks import files_owner
from meshflow._data.messages import Message, ToolSpec
from meshflow._data.usage import Usage
from meshflow._http.failures import NETWORK_ERRORS
from meshflow._http.transport import Exchange
from meshflow._http.urls import endpoint
from meshflow.models._base import Request
from meshflow.models._wire.files import ONLY_TEXT, refuse_files, with_notes
from meshflow.models._wire.refusals import MAX_ERROR_BYTES, refused
from meshflow.models._wire.schemas import explicit

OLLAMA_PORT = 11434
SURE_TO_FIT = 500
"""In estimated tokens. It is a quarter of the smallest context that Ollama has by default."""
MAX_ANSWER_BYTES = 8 * 2**20

Answer = tuple[httpx2.Response | None, bytes]
Ask = Callable[[str, dict[str, Any]], Awaitable[Answer]]
"""Posts a body to a route of Ollama's own API."""


def ollama_url(host: str) -> str:
    """The base URL for a value of `OLLAMA_HOST`, in which every part is optional.

    The default port is Ollama's if there is no scheme, and otherwise that of the scheme.
    """
    if "://" not in host:
        address, slash, path = host.partition("/")
        if _is_ipv6(address):
            address = f"[{address}]"
        if not re.search(r":\d+$", address):
            address += f":{OLLAMA_PORT}"
        host = f"http://{'127.0.0.1' if re.fullmatch(':[0-9]+', address) else ''}{address}"
        host += slash + path
    url = endpoint("OLLAMA_HOST", host, "/v1")
    # The variable also tells the server where to listen, and "everywhere" is not an address.
    return str(url.copy_with(host={"0.0.0.0": "127.0.0.1", "::": "::1"}.get(url.host, url.host)))


def _is_ipv6(address: str) -> bool:
    try:
        ipaddress.IPv6Address(address)
    except ValueError:
        return False
    return True


def may_shorten(name: str, request: Request) -> bool:
    """A model in Ollama's cloud reports the fault itself, and would bill a trial."""
    return not name.endswith("cloud") and request.estimate() > SURE_TO_FIT


def was_shortened(messages: Sequence[Message], usage: Usage) -> bool:
    """For a gateway without Ollama's own API, behind which only a large cut can be noticed."""
    return usage.input_tokens < sum(len(message.content) for message in messages) // 12


def url_of(route: str, url: httpx2.URL, path: str) -> httpx2.URL:
    """A route of Ollama's own API, beside the `url` that ends in a protocol's `path`."""
    return url.copy_with(path=url.path.removesuffix(path).removesuffix("/v1") + route)


async def answer_to(request: httpx2.Request, exchange: Exchange, seconds: float | None) -> Answer:
    """A failure is not raised, since the real request will meet the same one and report it."""
    said = bytearray()
    with anyio.move_on_after(seconds), contextlib.suppress(*NETWORK_ERRORS):
        async with exchange:
            _, body = await exchange.send(request)
            async for chunk in body:
                said += chunk
                if len(said) > MAX_ANSWER_BYTES:
                    break
    return exchange.response, bytes(said)


async def without_unseen_images(ask: Ask, name: str, request: Request) -> Request:
    """`request` with notes for the images that the model cannot see. The task's own are an error.

    Ollama 0.24 skips them for some models, and says nothing. This can go once it refuses them.
    """
    images = [[file for file in m.files if _is_image(file)] for m in request.messages]
    if not any(images):
        return request
    _, said = await ask("/api/show", {"model": name})
    try:
        if "vision" in msgspec.json.decode(said, type=_Shown).capabilities:
            return request
    except msgspec.DecodeError:  # as from a gateway without that route
        return request
    if (owner := files_owner(request.messages)) is not None and images[owner]:
        error = ModelError(f"the model {name!r} cannot see, and Ollama would skip its images")
        raise refuse_files(error, images[owner], ONLY_TEXT)
    return attrs.evolve(request, messages=tuple(map(with_notes, request.messages, images)))


def _is_image(file: File) -> bool:
    return not has_text(file) and identified(file).media_type.startswith("image/")


class _Shown(msgspec.Struct):
    capabilities: list[str]


async def check_length(
    ask: Ask, name: str, messages: Iterable[Message], tools: Iterable[ToolSpec]
) -> bool:
    """Raise `ModelError` if the prompt is too long. Returns whether it is known to fit.

    Ollama 0.24 shortens such a prompt and says nothing, and only its own API can be told not to. So
    that API is asked for one token. Ollama keeps the prompt that it has read for the real request.
    This can go once its other protocols take `truncate`.
    """
    trial = {
        "model": name,
        "messages": list(map(_native, messages)),
        "tools": [{"type": "function", "function": _function(tool)} for tool in tools],
        "stream": False,
        "truncate": False,
        "options": {"num_predict": 1},
    }
    response, said = await ask("/api/chat", trial)
    if response is None or response.is_success:
        return b'"prompt_eval_count"' in said
    if refused(response, said[:MAX_ERROR_BYTES]).code == "context_length":
        raise too_long(name)
    return False


def _native(message: Message) -> dict[str, Any]:
    calls = [{"function": {"name": c.name, "arguments": c.args}} for c in message.tool_calls]
    images = [as_base64(file) for file in message.files if file.data]
    return {"role": message.role, "content": message.content, "images": images, "tool_calls": calls}


def _function(tool: ToolSpec) -> dict[str, Any]:
    parameters = explicit(tool.parameters)
    return {"name": tool.name, "description": tool.description, "parameters": parameters}


def too_long(name: str) -> ModelError:
    return ModelError(
        f"the prompt is too long for the model {name!r}, and Ollama would shorten it unseen: "
        "start Ollama with a larger OLLAMA_CONTEXT_LENGTH, or use Trim",
        code="context_length",
    )
