"""Anthropic's Messages protocol."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from meshflow._data.messages import Message
from meshflow.models._anthropic.messages_parser import MessagesParser
from meshflow.models._base import Request
from meshflow.models._wire import history, schemas
from meshflow.models._wire.access import MESSAGES_PATH
from meshflow.models._wire.model import HTTPModel
from meshflow.models._wire.quirks import Quirks

VERSION = "2026-10-21"
DEFAULT_MAX_TOKENS = 8192


class AnthropicMessages(HTTPModel):
    """A model on a server that speaks Anthropic's Messages protocol.

    `name`, `provider`, `temperature`, `extra_body`, `headers`, `max_retries`, `stall_timeout`,
    `max_concurrency`, `price`, `http_client` and `require_end_marker` are as for `OpenAIChat`.

    Args:
        base_url: Needs no `/v1`. Defaults to `$ANTHROPIC_BASE_URL`, then to Anthropic's own.
        api_key: Defaults to `$ANTHROPIC_API_KEY`, then to `$ANTHROPIC_AUTH_TOKEN`.
        max_tokens: The protocol demands a cap, so this defaults to 8,192.
    """

    _protocol = "anthropic-messages"
    _path = MESSAGES_PATH
    _default_provider = "anthropic"

    def _protocol_headers(self) -> dict[str, str]:
        return {"anthropic-version": VERSION}

    def _parser(self, request: Request, quirks: Quirks) -> MessagesParser:
        return MessagesParser(self._provider, quirks)

    def _body(self, request: Request, quirks: Quirks) -> dict[str, Any]:
        mended = self._history(request, quirks, r"[A-Za-z0-9_-]{1,64}")
        system = [message.content for message in mended if message.role == "system"]
        rest = (message for message in mended if message.role != "system")
        messages = list(_wire_messages(rest, self._provider))
        if not messages or messages[0]["role"] != "user":
            messages.insert(0, {"role": "user", "content": history.NOTHING})
        tools = [
            {
                "name": tool.name,
                "description": tool.description,
                "input_schema": schemas.explicit(tool.parameters),
            }
            for tool in request.tools
        ]
        schema = self._output_schema(request, quirks)
        schema = schema and schemas.strict(schema, optional_fields=True)
        return {
            "model": self.name,
            "system": "\n\n".join(system) or None,
            "messages": messages,
            "stream": True,
            "max_tokens": self._max_tokens or DEFAULT_MAX_TOKENS,
            "temperature": self._temperature,
            "tools": tools or None,
            "output_config": schema and {"format": {"type": "json_schema", "schema": schema}},
        }


def _wire_messages(messages: Iterable[Message], provider: str) -> Iterator[dict[str, Any]]:
    # The server joins messages of one role. Only results have to arrive as one message.
    for role, group in itertools.groupby(messages, lambda message: message.role):
        if role == "tool":
            yield {"role": "user", "content": [_result(message) for message in group]}
        elif role == "user":
            yield from ({"role": role, "content": _said(message)} for message in group)
        else:
            yield from ({"role": role, "content": _content(message, provider)} for message in group)


def _said(message: Message) -> str:
    return message.content if message.content.strip() else history.NOTHING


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
    text = "".join(block["text"] for block in own if block["type"] == "text")
    blocks = history.replayed(own, "tool_use", calls) if text == message.content else None
    if not blocks:
        # The message is another's, or was edited. Thinking that led to calls is still demanded.
        thinking = [block for block in own if block["type"] in history.THINKING]
        blocks = [*thinking, {"type": "text", "text": message.content}, *calls]
    return [block for block in blocks if block["type"] != "text" or block["text"].strip()]
