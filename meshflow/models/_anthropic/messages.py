"""Anthropic's Messages protocol."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import httpx2

from meshflow._data.errors import ModelError
from meshflow._data.files import COMMON_IMAGES, PDF, File, as_base64
from meshflow._data.messages import Message
from meshflow._data.usage import Price
from meshflow._util import checks
from meshflow.models._anthropic.messages_parser import MessagesParser
from meshflow.models._base import Emit, Reply, Request
from meshflow.models._profiles import Quirk
from meshflow.models._wire import history, schemas
from meshflow.models._wire.access import MESSAGES_PATH
from meshflow.models._wire.files import Carrier, Part, as_parts
from meshflow.models._wire.model import HTTPModel
from meshflow.models._wire.parser import REASONING_RESTARTS
from meshflow.models._wire.quirks import Quirks
from meshflow.models._wire.tool_choice import REQUIRED, asks_for_one_call

VERSION = "2026-10-21"
VERSION_WITH_SAMPLING = "2023-06-01"
"""The last that takes `temperature`, `top_p` and `top_k`."""
DEFAULT_MAX_TOKENS = 8192
THINKING_MAX_TOKENS = 64_000
MAX_PAUSES = 20

_CACHE = {"type": "ephemeral"}


class AnthropicMessages(HTTPModel):
    """A model on a server that speaks Anthropic's Messages protocol.

    `name`, `provider`, `temperature`, `extra_body`, `headers`, `max_retries`, `stall_timeout`,
    `max_concurrency`, `price`, `http_client` and `require_end_marker` are as for `OpenAIChat`.

    Args:
        base_url: Needs no `/v1`. Defaults to `$ANTHROPIC_BASE_URL`, then to Anthropic's own.
        api_key: Defaults to `$ANTHROPIC_API_KEY`, then to `$ANTHROPIC_AUTH_TOKEN`, but only at
            Anthropic or at `$ANTHROPIC_BASE_URL`.
        max_tokens: The protocol demands a cap, so this defaults to 8,192 and any budget for
            thinking, or to 64,000 from Claude 5 on.
        cache: Ask the provider to cache the prompt. Writing costs more, and reading far less.
    """

    _protocol = "anthropic-messages"
    _path = MESSAGES_PATH
    _default_provider = "anthropic"

    def __init__(
        self,
        name: str,
        *,
        provider: str | None = None,
        base_url: str | None = None,
        api_key: str | None = None,
        max_tokens: int | None = None,
        temperature: float | None = None,
        cache: bool = False,
        extra_body: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        max_retries: int = 2,
        stall_timeout: float | None = 300,
        max_concurrency: int | None = None,
        price: Price | None = None,
        http_client: httpx2.AsyncClient | None = None,
        require_end_marker: bool = True,
    ) -> None:
        super().__init__(
            name,
            provider=provider,
            base_url=base_url,
            api_key=api_key,
            max_tokens=max_tokens,
            temperature=temperature,
            extra_body=extra_body,
            headers=headers,
            max_retries=max_retries,
            stall_timeout=stall_timeout,
            max_concurrency=max_concurrency,
            price=price,
            http_client=http_client,
            require_end_marker=require_end_marker,
        )
        self._cache = checks.instance("cache", cache, bool)

    async def generate(self, request: Request, emit: Emit) -> Reply:
        """Write one reply through `emit`, in more than one request if the server pauses it.

        The server pauses a long use of its own tools, and goes on once it is sent the reply so far.
        """
        reply, pauses = await super().generate(request, emit), 0
        while reply.finish_reason == "pause_turn" and not reply.tool_calls:
            if (pauses := pauses + 1) > MAX_PAUSES:
                raise ModelError(
                    f"model {self.name!r} paused its turn more than {MAX_PAUSES} times"
                )
            paused, spent = Message("assistant", opaque=reply.opaque), reply.usage
            text = _text_of(history.parts_of(paused, self._provider, "content"))
            messages = (*request.messages, attrs.evolve(paused, content=text))
            # A turn pauses only after a use of a tool, so the choice has been met.
            resumed = attrs.evolve(request, messages=messages, tool_choice=None)
            reply = await super().generate(resumed, emit)
            reply = attrs.evolve(reply, usage=spent and reply.usage and spent + reply.usage)
        return reply

    @property
    def _carrier(self) -> Carrier:
        types = (*COMMON_IMAGES, PDF)
        return Carrier(name="Messages", as_data=types, at_url=types, in_results=True)

    def _known_quirks(self) -> set[str]:
        """The server refuses a forced call together with a budget for thinking."""
        return super()._known_quirks() | ({Quirk.NO_FORCED_CHOICE} if self._thinking else set())

    @property
    def _thinking(self) -> int:
        match self._extra_body:
            case {"thinking": {"type": "enabled", "budget_tokens": int(budget)}}:
                return budget
        return 0

    def _cap(self, quirks: Quirks) -> int:
        """Thinking counts towards the cap, so the default leaves room for it."""
        thinks = Quirk.THINKS_UNASKED in quirks and Quirk.SMALL_CAP not in quirks
        room = THINKING_MAX_TOKENS if thinks else DEFAULT_MAX_TOKENS + self._thinking
        return self._max_tokens or room

    def _protocol_headers(self) -> dict[str, str]:
        fields = {"temperature": self._temperature} | self._extra_body
        samples = any(fields.get(name) is not None for name in ("temperature", "top_p", "top_k"))
        return {"anthropic-version": VERSION_WITH_SAMPLING if samples else VERSION}

    def _parser(self, request: Request, quirks: Quirks) -> MessagesParser:
        if not request.messages or (paused := request.messages[-1]).role != "assistant":
            return MessagesParser(self._provider, quirks)
        if history.kept(paused.opaque, self._provider).get(REASONING_RESTARTS):
            quirks |= {Quirk.DROP_SIGNED_REASONING}  # so that the whole reply says so too
        earlier = history.parts_of(paused, self._provider, "content")
        return MessagesParser(self._provider, quirks, earlier)

    def _body(self, request: Request, quirks: Quirks) -> dict[str, Any]:
        mended = self._history(request, quirks, r"[A-Za-z0-9_-]{1,64}")
        system: Any = "\n\n".join(each.content for each in mended if each.role == "system")
        rest = [message for message in mended if message.role != "system"]
        messages = list(_wire_messages(rest, self._provider))
        if not messages or messages[0]["role"] != "user":
            messages.insert(0, {"role": "user", "content": history.NOTHING})
        tools = [
            {
                "name": tool.name,
                "description": tool.description,
                "input_schema": schemas.explicit(tool.parameters),
                **({"eager_input_streaming": True} if self._profile.eager_arguments else {}),
            }
            for tool in request.tools
        ]
        cache = self._extra_body.get("cache_control") or _CACHE if self._cache else None
        # The top-level field marks the end of the conversation. A second mark after the tools and
        # the system message lets other conversations of the same agent share those.
        if cache and system:
            system = [{"type": "text", "text": system, "cache_control": cache}]
        elif cache and tools:
            tools[-1]["cache_control"] = cache
        schema = self._output_schema(request, quirks)
        schema = schema and schemas.strict(schema, optional_fields=True)
        return {
            "model": self.name,
            "system": system or None,
            "messages": messages,
            "stream": True,
            "max_tokens": self._cap(quirks),
            "temperature": self._temperature,
            "tools": tools or None,
            "tool_choice": _tool_choice(request, quirks),
            "cache_control": cache,
            "output_config": schema and {"format": {"type": "json_schema", "schema": schema}},
        }


def _tool_choice(request: Request, quirks: Quirks) -> dict[str, Any] | None:
    one_call = {"disable_parallel_tool_use": True} if asks_for_one_call(request, quirks) else {}
    if request.tool_choice is None:
        return {"type": "auto", **one_call} if one_call else None
    if request.tool_choice == REQUIRED:
        return {"type": "any", **one_call}
    return {"type": "tool", "name": request.tool_choice, **one_call}


def _wire_messages(messages: list[Message], provider: str) -> Iterator[dict[str, Any]]:
    # The server joins messages of one role. Only results have to arrive as one message.
    for role, group in itertools.groupby(messages, lambda message: message.role):
        if role == "tool":
            yield {"role": "user", "content": [_result(message) for message in group]}
        elif role == "user":
            yield from ({"role": role, "content": _said(message)} for message in group)
        else:
            for message in group:
                content = _content(message, provider)
                yield {
                    "role": role,
                    "content": content if message is messages[-1] else _ended(content),
                }


def _ended(content: str | list[dict[str, Any]]) -> str | list[dict[str, Any]]:
    """A reply that was cut off may end in a thought or in a search, which the server refuses."""
    if isinstance(content, str) or any(block["type"] == "tool_use" for block in content):
        return content
    blocks = list(content)
    while blocks and blocks[-1]["type"] in (*history.THINKING, "server_tool_use", "mcp_tool_use"):
        blocks.pop()
    return blocks or history.NOTHING


def _text_of(blocks: list[dict[str, Any]]) -> str:
    return "".join(block["text"] for block in blocks if block["type"] == "text")


def _said(message: Message) -> str | list[Part]:
    if not (message.files or message.content.strip()):
        return history.NOTHING
    return as_parts(message.content, message, "text", _file)


def _file(file: File) -> Part:
    if file.url:
        source = {"type": "url", "url": file.url}
    else:
        source = {"type": "base64", "media_type": file.media_type, "data": as_base64(file)}
    return {"type": "document" if file.media_type == PDF else "image", "source": source}


def _result(message: Message) -> dict[str, Any]:
    block = {"type": "tool_result", "tool_use_id": message.call_id, "content": _said(message)}
    return {**block, "is_error": True} if message.failed else block


def _content(message: Message, provider: str) -> str | list[dict[str, Any]]:
    calls = [
        {"type": "tool_use", "id": call.id, "name": call.name, "input": call.args}
        for call in message.tool_calls
    ]
    own = history.parts_of(message, provider, "content")
    if not (own or calls):
        return message.content  # some chat templates print a list of blocks as it is
    blocks = history.replayed(own, "tool_use", calls) if _text_of(own) == message.content else None
    if not blocks:
        # The message is another's, or was edited. Thinking that led to calls is still demanded.
        kept = [block for block in own if block["type"] in (*history.THINKING, "compaction")]
        blocks = [*kept, {"type": "text", "text": message.content}, *calls]
    return [block for block in blocks if block["type"] != "text" or block["text"].strip()]
