"""The Chat Completions protocol, spoken by OpenAI and by most other servers."""

from __future__ import annotations

import re
from functools import partial
from typing import Any

from meshflow._data.files import PDF, File
from meshflow._data.messages import Message, ToolCall
from meshflow._data.searches import WebSearch, limits_of
from meshflow.models._base import Request
from meshflow.models._openai.chat_parser import ChatParser
from meshflow.models._openai.shared import OpenAIModel, function, pdf_data
from meshflow.models._profiles import Profile, Quirk
from meshflow.models._wire import history
from meshflow.models._wire.files import Carrier, Part, as_parts, as_url
from meshflow.models._wire.quirks import Quirks
from meshflow.models._wire.tool_choice import REQUIRED, asks_for_one_call

_CAP_FIELDS = {"max_tokens": "max_completion_tokens", "max_completion_tokens": "max_tokens"}
_POINTS_TO_RESPONSES = re.compile(r"(use|only supported in) /?v1/responses", re.IGNORECASE)

# What DeepSeek, Moonshot and Gemini take in place of reasoning that another model did not leave.
_NO_REASONING = {"reasoning_content": " "}
_NO_SIGNATURE = {
    "extra_content": {"google": {"thought_signature": "skip_thought_signature_validator"}}
}


class OpenAIChat(OpenAIModel):
    """A model on any server that speaks OpenAI's Chat Completions protocol.

    Args:
        name: The server's name for the model.
        provider: Such as `"groq"`. Sets the address, the key's variable and the form of requests.
            Without it, the variables are OpenAI's, and the host decides the form.
        base_url: Usually ends in `/v1`. Defaults to `$OPENAI_BASE_URL`, then to OpenAI's own.
        api_key: Defaults to `$OPENAI_API_KEY`, but only at OpenAI or at `$OPENAI_BASE_URL`. With
            `""`, none is sent. A function, plain or async, is called for each request's.
        max_tokens: A cap on the reply. Reaching it gives `finish_reason="length"`.
        temperature: Sent only if set.
        reasoning: How hard it thinks, unless its agent or the run says otherwise.
        extra_body: Fields that add to the request's, or replace them. `None` removes one.
        headers: Headers that add to the request's, or replace them.
        max_retries: Further tries after a transient failure that came before any output.
        stall_timeout: Seconds that the model may go without output, or `None` for no limit.
        max_concurrency: Requests at once, across all the runs on an event loop.
        price: What turns usage into `cost_usd`. Defaults to the `prices` extra's, if it has one.
        http_client: Your own client, to set up TLS or a proxy yourself. It is never closed.
        require_end_marker: Turn this off for a server that ends a reply by just ending the body.
    """

    _protocol = "chat"

    @property
    def _carrier(self) -> Carrier:
        types = self._profile.images + ((PDF,) if self._profile.pdf_part else ())
        return Carrier(
            name="Chat Completions", as_data=types, at_url=("image/*",), in_results=False
        )

    def _parser(self, request: Request, quirks: Quirks) -> ChatParser:
        return ChatParser(self._provider, quirks, reads_cost=self._reads_cost)

    def _body(self, request: Request, quirks: Quirks) -> dict[str, Any]:
        messages = self._history(request, quirks, self._profile.call_id)
        output = self._output_format(request, quirks)
        tools: list[Part] = [
            {"type": "function", "function": function(tool)} for tool in request.tools
        ]
        if (search := request.web_search) is not None:
            tools.append({"type": "openrouter:web_search", "parameters": limits_of(search)})
        # Only Responses has OpenAI's highest level, unless a gateway translates.
        is_capped = "gpt-" in self.name.lower() and not self._profile.reasoning_object
        level = self._level(request, quirks, lacking=["max"] * is_capped)
        cap_field = self._profile.cap_field
        if Quirk.OTHER_CAP_FIELD in quirks:
            cap_field = _CAP_FIELDS[cap_field]
        return {
            "model": self.name,
            "messages": [_message(m, self._provider, self._profile, quirks) for m in messages],
            "stream": True,
            "stream_options": None
            if Quirk.NO_STREAM_OPTIONS in quirks
            else {"include_usage": True},
            "temperature": self._temperature_at(level),
            **_reasoning(level, self._profile),
            "tools": tools or None,
            "tool_choice": _tool_choice(request.tool_choice, self._profile),
            "parallel_tool_calls": False if asks_for_one_call(request, quirks) else None,
            "response_format": output and {"type": "json_schema", "json_schema": output},
            cap_field: self._max_tokens,
        }

    @property
    def _reads_cost(self) -> bool:
        return self._profile.reports_cost and self.price is None

    def _objection_to(self, search: WebSearch) -> str:
        objection = super()._objection_to(search)
        has_responses = "responses" in self._profile.searches_over
        return objection and objection + responses_advice(self.name) * has_responses

    def _advice(self, cause: str) -> str:
        if _POINTS_TO_RESPONSES.search(cause):
            return responses_advice(self.name)
        return ""


def responses_advice(name: str) -> str:
    return f" (use OpenAIResponses({name!r}) in place of OpenAIChat)"


def _reasoning(level: str | None, profile: Profile) -> dict[str, Any]:
    if level == "none" and profile.thinking_switch:
        return {"thinking": {"type": "disabled"}}
    if level and profile.reasoning_object:
        return {"reasoning": {"effort": level}}
    return {"reasoning_effort": level}


def _tool_choice(choice: str | None, profile: Profile) -> str | dict[str, Any] | None:
    if choice == REQUIRED:
        return profile.required_choice
    return None if choice is None else {"type": "function", "function": {"name": choice}}


def _message(message: Message, provider: str, profile: Profile, quirks: Quirks) -> dict[str, Any]:
    if message.role == "tool":
        content = history.result_text(message)
        return {"role": "tool", "tool_call_id": message.call_id, "content": content}
    said = as_parts(message.content, message, "text", partial(_file, profile))
    fields: dict[str, Any] = {"role": message.role, "content": said}
    if message.tool_calls:
        calls = [_call(call, provider) for call in message.tool_calls]
        # Gemini signs only the first of its own calls, so one signature is enough for a reply.
        if Quirk.NEEDS_THOUGHT_SIGNATURE in quirks and not any("extra_content" in c for c in calls):
            calls = [call | _NO_SIGNATURE for call in calls]
        fields |= {"content": message.content or None, "tool_calls": calls}
    fields = history.kept(message.opaque, provider) | fields
    if message.role == "assistant" and Quirk.NEEDS_REASONING_CONTENT in quirks:
        return _NO_REASONING | fields
    return fields


def _file(profile: Profile, file: File) -> Part:
    if file.media_type != PDF or profile.pdf_part == "image_url":
        return {"type": "image_url", "image_url": {"url": as_url(file)}}
    if profile.pdf_part == "document_url":
        return {"type": "document_url", "document_url": as_url(file)}
    return {"type": "file", "file": pdf_data(file)}


def _call(call: ToolCall, provider: str) -> dict[str, Any]:
    fields = {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
    return history.kept(call.opaque, provider) | {"id": call.id, **fields}
