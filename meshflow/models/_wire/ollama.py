"""Finding an Ollama server as its own clients do, and keeping it from shortening a prompt."""

from __future__ import annotations

import contextlib
import ipaddress
import re
from collections.abc import Iterable, Sequence
from typing import Any

import anyio
import httpx2

from meshflow._data.errors import ModelError
from meshflow._data.files import as_base64
from meshflow._data.messages import Message, ToolSpec
from meshflow._data.usage import Usage
from meshflow._http.failures import NETWORK_ERRORS
from meshflow._http.transport import Exchange
from meshflow._http.urls import endpoint
from meshflow.models._base import Request
from meshflow.models._wire.refusals import MAX_ERROR_BYTES, refused
from meshflow.models._wire.schemas import explicit

OLLAMA_PORT = 11434
SURE_TO_FIT = 500
"""In estimated tokens. It is a quarter of the smallest context that Ollama has by default."""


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


def trial_url(url: httpx2.URL, path: str) -> httpx2.URL:
    return url.copy_with(path=url.path.removesuffix(path).removesuffix("/v1") + "/api/chat")


async def check_length(
    exchange: Exchange, request: httpx2.Request, name: str, seconds: float | None
) -> bool:
    """Raise `ModelError` if the prompt is too long. Returns whether it is known to fit.

    Ollama 0.24 shortens such a prompt and says nothing, and only its own API can be told not to. So
    that API is asked for one token. Ollama keeps the prompt that it has read for the real request.
    This can go once its other protocols take `truncate`.
    """
    said = b""
    with anyio.move_on_after(seconds), contextlib.suppress(*NETWORK_ERRORS):
        async with exchange:
            _, body = await exchange.send(request)
            async for chunk in body:
                if len(said := said + chunk) > MAX_ERROR_BYTES:
                    break
    if (response := exchange.response) is None or response.is_success:
        return b'"prompt_eval_count"' in said
    if refused(response, said).code == "context_length":
        raise too_long(name)
    return False  # the real request will meet the same fault, and report it


def trial_body(name: str, messages: Iterable[Message], tools: Iterable[ToolSpec]) -> dict[str, Any]:
    """The request in the form of Ollama's own API."""
    return {
        "model": name,
        "messages": list(map(_native, messages)),
        "tools": [{"type": "function", "function": _function(tool)} for tool in tools],
        "stream": False,
        "truncate": False,
        "options": {"num_predict": 1},
    }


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
