"""Anthropic's Messages protocol."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import httpx2

from meshflow._data.files import COMMON_IMAGES, PDF, File, as_base64
from meshflow._data.messages import Message
from meshflow._data.searches import limits_of
from meshflow._data.usage import Price
from meshflow._util import checks
from meshflow.models._anthropic.messages_parser import MessagesParser, text_of
from meshflow.models._anthropic.thinking import Thinking, thinking_for
from meshflow.models._base import Reply, Request
from meshflow.models._profiles import Quirk, quirks_of
from meshflow.models._wire import history, schemas
from meshflow.models._wire.files import Carrier, Part, as_parts
from meshflow.models._wire.model import HTTPModel
from meshflow.models._wire.parser import REASONING_RESTARTS
from meshflow.models._wire.quirks import Quirks
from meshflow.models._wire.tokens import KeyFunction
from meshflow.models._wire.tool_choice import REQUIRED, asks_for_one_call

VERSION = "2026-10-21"
VERSION_WITH_SAMPLING = "2023-06-01"
"""The last that takes `temperature`, `top_p` and `top_k`."""
VERTEX_VERSION_WITH_SAMPLING = "vertex-2023-10-16"
DEFAULT_MAX_TOKENS = 8192
THINKING_MAX_TOKENS = 64_000

_CACHE = {"type": "ephemeral"}
# Later versions start a container for code, and Vertex AI has none of them.
_SEARCH: dict[str, Any] = {"type": "web_search_20250305", "name": "web_search"}


class AnthropicMessages(HTTPModel):
    """A model on a server that speaks Anthropic's Messages protocol.

    `name`, `provider`, `temperature`, `reasoning`, `extra_body`, `headers`, `max_retries`,
    `stall_timeout`, `max_concurrency`, `price`, `http_client` and `require_end_marker` are as for
    `OpenAIChat`.

    Args:
        base_url: Needs no `/v1`. Defaults to `$ANTHROPIC_BASE_URL`, then to Anthropic's own.
        api_key: Defaults to `$ANTHROPIC_API_KEY`, then to `$ANTHROPIC_AUTH_TOKEN`, but only at
            Anthropic or at `$ANTHROPIC_BASE_URL`.
        max_tokens: The protocol demands a cap, so this defaults to 8,192 and any budget for
            thinking, or to 64,000 where the model decides how long to think.
        cache: Ask the provider to cache the prompt. Writing costs more, and reading far less.
    """

    _protocol = "messages"
    _default_provider = "anthropic"

    def __init__(
        self,
        name: str,
        *,
        provider: str | None = None,
        base_url: str | None = None,
        api_key: str | KeyFunction | None = None,
        max_tokens: int | None = None,
        temperature: float | None = None,
        reasoning: str | None = None,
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
            reasoning=reasoning,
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

    def _rest_of(self, request: Request, reply: Reply) -> Request | None:
        """The server pauses a long use of its own tools, and goes on from the reply so far."""
        if reply.finish_reason != "pause_turn" or reply.tool_calls:
            return None
        paused = Message("assistant", opaque=reply.opaque)
        text = text_of(history.parts_of(paused, self._provider, "content"))
        messages = (*request.messages, attrs.evolve(paused, content=text))
        # A turn pauses only after a use of a tool, so the choice has been met.
        return attrs.evolve(request, messages=messages, tool_choice=None)

    @property
    def _carrier(self) -> Carrier:
        types = (*COMMON_IMAGES, PDF)
        at_url = () if self._profile.in_google else types
        return Carrier(name="Messages", as_data=types, at_url=at_url, in_results=True)

    def _known_quirks(self, request: Request) -> set[str]:
        """The server refuses a forced call together with thinking, or else does not think."""
        quirks = super()._known_quirks(request)
        thinks = self._level(request, frozenset(self._learnt)) not in (None, "none")
        return quirks | {Quirk.NO_FORCED_CHOICE} if thinks or self._own_budget else quirks

    @property
    def _has_own_level(self) -> bool:
        match self._extra_body:
            case {"thinking": {"type": "adaptive"}}:
                return False
        return "thinking" in self._extra_body

    @property
    def _own_budget(self) -> int:
        match self._extra_body:
            case {"thinking": {"type": "enabled", "budget_tokens": int(budget)}}:
                return budget
        return 0

    def _cap(self, thinking: Thinking, quirks: Quirks) -> int:
        """Thinking counts towards the cap, so the default leaves room for it."""
        adapts = thinking.effort or Quirk.THINKS_UNASKED in quirks_of(self.name)
        if adapts and Quirk.SMALL_CAP not in quirks:
            return self._max_tokens or THINKING_MAX_TOKENS
        return self._max_tokens or DEFAULT_MAX_TOKENS + (thinking.budget or self._own_budget)

    @property
    def _samples(self) -> bool:
        fields = {"temperature": self._temperature} | self._extra_body
        return any(fields.get(name) is not None for name in ("temperature", "top_p", "top_k"))

    def _protocol_headers(self) -> dict[str, str]:
        is_old = self._samples and not self._profile.in_google
        return {"anthropic-version": VERSION_WITH_SAMPLING if is_old else VERSION}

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
        if request.web_search is not None:
            tools.append(_SEARCH | limits_of(request.web_search))
        level = self._level(request, quirks)
        match self._extra_body:
            case {"output_config": {"effort": str(effort)}} if level == "none":
                level = effort
        cap = self._extra_body.get("max_tokens", self._max_tokens)
        cap = cap if isinstance(cap, int) else None
        thinking = thinking_for(level, self.name, quirks, cap, messages)
        cache = self._extra_body.get("cache_control") or _CACHE if self._cache else None
        # The top-level field marks the end of the conversation. A second mark after the tools and
        # the system message lets other conversations of the same agent share those.
        if cache and system:
            system = [{"type": "text", "text": system, "cache_control": cache}]
        elif cache and tools:
            tools[-1]["cache_control"] = cache
        schema = self._output_schema(request, quirks)
        schema = schema and schemas.strict(schema, optional_fields=True)
        output = {
            "format": schema and {"type": "json_schema", "schema": schema},
            "effort": thinking.effort,
        }
        version = VERTEX_VERSION_WITH_SAMPLING if self._samples else VERSION
        return {
            **({"anthropic_version": version} if self._profile.in_google else {"model": self.name}),
            "system": system or None,
            "messages": messages,
            "stream": True,
            "max_tokens": self._cap(thinking, quirks),
            "temperature": None if thinking.effort or thinking.budget else self._temperature,
            "thinking": thinking.field,
            "tools": tools or None,
            "tool_choice": _tool_choice(request, quirks),
            "cache_control": cache,
            "output_config": {name: value for name, value in output.items() if value} or None,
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
    blocks = history.replayed(own, "tool_use", calls) if text_of(own) == message.content else None
    if not blocks:
        # The message is another's, or was edited. Thinking that led to calls is still demanded.
        kept = [block for block in own if block["type"] in (*history.THINKING, "compaction")]
        blocks = [*kept, {"type": "text", "text": message.content}, *calls]
    return [block for block in blocks if block["type"] != "text" or block["text"].strip()]
