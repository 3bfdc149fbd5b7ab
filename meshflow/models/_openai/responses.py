"""OpenAI's Responses protocol, and the model that chooses between it and Chat Completions."""

from __future__ import annotations

import re
from typing import Any

from meshflow._data.errors import ModelError
from meshflow._data.files import PDF, File, identified
from meshflow._data.messages import Message
from meshflow.models._base import Emit, Reply, Request
from meshflow.models._openai.chat import OpenAIChat, responses_advice
from meshflow.models._openai.responses_parser import ResponsesParser, text_of
from meshflow.models._openai.shared import OpenAIModel, function, pdf_data
from meshflow.models._profiles import Quirk
from meshflow.models._wire import history
from meshflow.models._wire.files import Carrier, Part, as_parts, as_url, files_in
from meshflow.models._wire.model import share_quirks
from meshflow.models._wire.quirks import Quirks
from meshflow.models._wire.tool_choice import REQUIRED, asks_for_one_call

# These quirks choose the protocol, and change nothing in a request.
_WITH_TOOLS, _WITHOUT_TOOLS = "responses with tools", "responses without tools"


class OpenAIResponses(OpenAIModel):
    """A model on a server that speaks OpenAI's Responses protocol.

    Every request holds the whole conversation, and asks the server not to store it.

    It reads the same variables as `OpenAIChat`, and takes the same arguments: `name`, `provider`,
    `base_url`, `api_key`, `max_tokens`, `temperature`, `reasoning`, `extra_body`, `headers`,
    `max_retries`, `stall_timeout`, `max_concurrency`, `price`, `http_client` and
    `require_end_marker`.
    """

    _protocol = "responses"

    @property
    def _carrier(self) -> Carrier:
        as_data, at_url = (*self._profile.images, PDF), ("image/*", PDF)
        return Carrier(name="Responses", as_data=as_data, at_url=at_url, in_results=True)

    def _parser(self, request: Request, quirks: Quirks) -> ResponsesParser:
        cap = self._extra_body.get("max_output_tokens", self._max_tokens)
        return ResponsesParser(self._provider, cap if isinstance(cap, int) else None, quirks)

    def _body(self, request: Request, quirks: Quirks) -> dict[str, Any]:
        messages = self._history(request, quirks, r".{1,64}")
        output = self._output_format(request, quirks)
        # Left to itself this protocol makes a tool strict, and so all its parameters required.
        tools = [{"type": "function", **function(tool), "strict": False} for tool in request.tools]
        include = ["reasoning.encrypted_content"] * self._profile.ask_for_encrypted_reasoning
        if Quirk.NO_ENCRYPTED_REASONING in quirks:
            include = []
        if (search := request.web_search) is not None:
            only = {"filters": {"allowed_domains": list(search.domains)}} if search.domains else {}
            tools.append({"type": "web_search", **only})
            include += ["web_search_call.action.sources"] * (Quirk.NO_SOURCES not in quirks)
        level = self._level(request, quirks)
        is_shown = self._asked_level(request) != "none" and Quirk.NO_SUMMARIES not in quirks
        return {
            "model": self.name,
            "input": [item for message in messages for item in _items(message, self._provider)],
            "stream": True,
            "store": False,
            "include": include or None,
            "max_output_tokens": self._max_tokens,
            "temperature": self._temperature_at(level),
            "reasoning": level and {"effort": level, **({"summary": "auto"} if is_shown else {})},
            "max_tool_calls": search and search.max_uses,
            "tools": tools or None,
            "tool_choice": _tool_choice(request.tool_choice),
            "parallel_tool_calls": False if asks_for_one_call(request, quirks) else None,
            "text": output and {"format": {"type": "json_schema", **output}},
        }


def _tool_choice(choice: str | None) -> str | dict[str, Any] | None:
    return choice if choice in (None, REQUIRED) else {"type": "function", "name": choice}


def _items(message: Message, provider: str) -> list[dict[str, Any]]:
    if message.role == "tool":
        output = as_parts(history.result_text(message), message, "input_text", _file)
        return [{"type": "function_call_output", "call_id": message.call_id, "output": output}]
    calls = [
        {"type": "function_call", "call_id": c.id, "name": c.name, "arguments": c.arguments}
        for c in message.tool_calls
    ]
    own = history.parts_of(message, provider, "output")
    # A message that has been edited since is sent as it now reads.
    if text_of(own) == message.content and (items := history.replayed(own, "function_call", calls)):
        return items
    if calls and not message.content:
        return calls
    content = as_parts(message.content, message, "input_text", _file)
    return [{"type": "message", "role": message.role, "content": content}, *calls]


def _file(file: File) -> Part:
    if file.media_type == PDF:
        return {"type": "input_file", **({"file_url": file.url} if file.url else pdf_data(file))}
    return {"type": "input_image", "image_url": as_url(file), "detail": "auto"}


class ChatOrResponses(OpenAIChat):
    """Speaks Chat, except for the requests that only Responses is known to do all of."""

    def __init__(self, name: str, **settings: Any) -> None:
        super().__init__(name, **settings)
        self._settings = settings

    async def generate(self, request: Request, emit: Emit) -> Reply:
        if self._needs_responses(request):
            return await self._responses().generate(request, emit)
        try:
            return await super().generate(request, emit)
        except ModelError as error:
            if error.status_code is None or not str(error).endswith(responses_advice(self.name)):
                raise
        reply = await self._responses().generate(request, emit)
        self._learnt.add(_WITH_TOOLS if request.tools else _WITHOUT_TOOLS)
        return reply

    def body(self, request: Request) -> dict[str, Any]:
        is_moved = self._needs_responses(request)
        return self._responses().body(request) if is_moved else super().body(request)

    def _responses(self) -> OpenAIResponses:
        share_quirks(responses := OpenAIResponses(self.name, **self._settings))
        return responses

    def _needs_responses(self, request: Request) -> bool:
        profile, models = self._profile, self._profile.tools_need_responses
        if (_WITH_TOOLS if request.tools else _WITHOUT_TOOLS) in self._learnt:
            return True
        if request.tools and models and re.match(models, self.name, re.IGNORECASE):
            return True
        if request.web_search and "chat" not in profile.searches_over:
            return "responses" in profile.searches_over
        level = self._level(request, frozenset()) if profile.reasons_over_responses else None
        if level not in (None, "none"):
            return True
        files = () if profile.pdf_part else files_in(request.messages)
        return any(identified(file).media_type == PDF for file in files)
