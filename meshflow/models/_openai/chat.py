"""The Chat Completions protocol, spoken by OpenAI and by most other servers."""

from __future__ import annotations

import re
from typing import Any

from meshflow._data.messages import Message, ToolCall
from meshflow.models._base import Request
from meshflow.models._openai.chat_parser import ChatParser
from meshflow.models._openai.shared import OpenAIModel, function
from meshflow.models._wire import history

_UNKNOWN_FIELD = re.compile(r"unsupported|not supported|unknown|unrecogni|not permitted", re.I)


class OpenAIChat(OpenAIModel):
    """A model on any server that speaks OpenAI's Chat Completions protocol.

    Args:
        name: The server's name for the model.
        base_url: Usually ends in `/v1`. Defaults to `$OPENAI_BASE_URL`, then to OpenAI's own.
        api_key: Defaults to `$OPENAI_API_KEY`. With `""`, none is sent.
        max_tokens: A cap on the reply. Reaching it gives `finish_reason="length"`.
        temperature: Sent only if set.
        extra_body: Fields that add to the request's, or replace them. `None` removes one.
        headers: Headers that add to the request's, or replace them.
        max_retries: Further tries after a transient failure that came before any output.
        stall_timeout: Seconds that the model may go without output, or `None` for no limit.
        max_concurrency: Requests at once, across all the runs on an event loop.
        price: What turns usage into `cost_usd`. Defaults to the `prices` extra's, if it has one.
        http_client: Your own client, to keep connections across runs. It is never closed.
        require_end_marker: Turn this off for a server that ends a reply by just ending the body.
    """

    _protocol = "openai-chat"
    _path = "/chat/completions"

    def _parser(self) -> ChatParser:
        return ChatParser(self._provider)

    def _body(self, request: Request, quirks: frozenset[str]) -> dict[str, Any]:
        messages = history.portable(request.messages, self._id_pattern)
        output = self._output_format(request, quirks)
        tools = [{"type": "function", "function": function(tool)} for tool in request.tools]
        return {
            "model": self.name,
            "messages": [_message(message, self._provider) for message in messages],
            "stream": True,
            "stream_options": None if "no_stream_options" in quirks else {"include_usage": True},
            "temperature": self._temperature,
            "tools": tools or None,
            "response_format": output and {"type": "json_schema", "json_schema": output},
            self._cap_field(other="other_cap_field" in quirks): self._max_tokens,
        }

    @property
    def _id_pattern(self) -> str:
        if self._url.host == "api.mistral.ai":
            return r"[A-Za-z0-9]{9}"
        # Some gateways carry a signature in the id, so it is left alone where that is possible.
        return r".{1,40}" if self._first_party else r".+"

    def _cap_field(self, *, other: bool = False) -> str:
        # OpenAI refuses the old name for some models. Ollama and others ignore the new one.
        return "max_completion_tokens" if self._first_party != other else "max_tokens"

    def _quirks_shown(self, refusal: str) -> set[str]:
        quirks = super()._quirks_shown(refusal)
        if "stream_options" in refusal or "include_usage" in refusal:
            quirks.add("no_stream_options")
        if self._cap_field() in refusal and _UNKNOWN_FIELD.search(refusal):
            quirks.add("other_cap_field")
        return quirks


def _message(message: Message, provider: str) -> dict[str, Any]:
    if message.role == "tool":
        content = history.result_text(message)
        return {"role": "tool", "tool_call_id": message.call_id, "content": content}
    fields: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.tool_calls:
        fields["content"] = message.content or None
        fields["tool_calls"] = [_call(call, provider) for call in message.tool_calls]
    return history.kept(message.opaque, provider) | fields


def _call(call: ToolCall, provider: str) -> dict[str, Any]:
    fields = {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
    return history.kept(call.opaque, provider) | {"id": call.id, **fields}
