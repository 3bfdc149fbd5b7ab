"""Google's Gemini protocol, at the Gemini API and on Vertex AI."""

from __future__ import annotations

from typing import Any

import attrs

from meshflow._data.files import PDF
from meshflow._data.searches import WebSearch
from meshflow.models._base import Reply, Request
from meshflow.models._gemini.contents import contents
from meshflow.models._gemini.parser import GeminiParser, is_before_gemini_3
from meshflow.models._profiles import PROFILES
from meshflow.models._wire import history, schemas
from meshflow.models._wire.files import Carrier, Part
from meshflow.models._wire.model import HTTPModel
from meshflow.models._wire.quirks import Quirks
from meshflow.models._wire.tool_choice import REQUIRED

_BUDGETS = {"none": 0, "minimal": 128, "low": 2048, "medium": 8192, "high": 24_576}


@attrs.frozen(getstate_setstate=False)
class _Continued(Request):
    """The request again, for the rest of a reply that has `parts` so far."""

    token: str = attrs.field(default="", kw_only=True, repr=False)
    parts: tuple[Part, ...] = attrs.field(default=(), kw_only=True, repr=False)


class Gemini(HTTPModel):
    """A model on a server that speaks Google's Gemini protocol.

    `name`, `max_tokens`, `temperature`, `reasoning`, `extra_body`, `headers`, `max_retries`,
    `stall_timeout`, `max_concurrency`, `price`, `http_client` and `require_end_marker` are as for
    `OpenAIChat`.

    Args:
        provider: `"vertex"` for Vertex AI. Without it, this is the Gemini API.
        base_url: All that comes before `/models`. Defaults to `$GEMINI_BASE_URL`, then to Google's.
        api_key: Defaults to `$GOOGLE_API_KEY`, then to `$GEMINI_API_KEY`, but only at Google or at
            `$GEMINI_BASE_URL`. On Vertex AI it is a token, which google-auth gets by default.
    """

    _protocol = "gemini"
    _default_provider = "gemini"
    _query = (("alt", "sse"),)

    @property
    def _provider(self) -> str:
        """The two services refuse each other's signatures, even behind one gateway."""
        return "vertex-" * self._profile.in_google + super()._provider

    @property
    def _carrier(self) -> Carrier:
        types = (*PROFILES["gemini"].images, PDF)
        return Carrier(name="Gemini", as_data=types, at_url=types, in_results=not self._is_old)

    @property
    def _is_old(self) -> bool:
        return is_before_gemini_3(self.name)

    @property
    def _takes_schemas_with_tools(self) -> bool:
        return not self._is_old

    @property
    def _takes_any_order(self) -> bool:
        return False

    @property
    def _has_own_level(self) -> bool:
        match self._extra_body:
            case {
                "generationConfig": {"thinkingConfig": {"thinkingLevel": _} | {"thinkingBudget": _}}
            }:
                return True
        return False

    def _objection_to(self, search: WebSearch) -> str:
        if search.domains or search.max_uses:
            return "Gemini can limit neither the domains nor the number of its searches"
        return super()._objection_to(search)

    def _parser(self, request: Request, quirks: Quirks) -> GeminiParser:
        earlier = request.parts if isinstance(request, _Continued) else ()
        return GeminiParser(self._provider, quirks, self.name, earlier)

    def _rest_of(self, request: Request, reply: Reply) -> Request | None:
        fields = history.kept(reply.opaque, self._provider)
        if not (token := fields.get("continuation")):
            return None
        asked = {field.name: getattr(request, field.name) for field in attrs.fields(Request)}
        return _Continued(**asked, token=token, parts=tuple(fields.get("parts", ())))

    def _body(self, request: Request, quirks: Quirks) -> dict[str, Any]:
        messages = self._history(request, quirks, ".+")
        system = [{"text": each.content} for each in messages if each.role == "system"]
        functions = [
            {
                "name": tool.name,
                "description": tool.description,
                "parametersJsonSchema": schemas.explicit(tool.parameters),
            }
            for tool in request.tools
        ]
        tools: list[Part] = [{"functionDeclarations": functions}] if functions else []
        tools += [{"googleSearch": {}}] if request.web_search else []
        # The server refuses a schema together with a forced call.
        schema = None if request.tool_choice else self._output_schema(request, quirks)
        settings = {
            "maxOutputTokens": self._max_tokens,
            "temperature": self._temperature,
            "responseMimeType": schema and "application/json",
            "responseJsonSchema": schema and schemas.explicit(schema),
            "thinkingConfig": self._thinking(request, quirks),
        }
        return {
            "systemInstruction": {"parts": system} if system else None,
            "contents": contents(messages, self._provider, signs_calls=not self._is_old),
            "tools": tools or None,
            "toolConfig": self._tool_config(request) or None,
            "generationConfig": {k: v for k, v in settings.items() if v is not None} or None,
            "continuationToken": request.token if isinstance(request, _Continued) else None,
        }

    def _thinking(self, request: Request, quirks: Quirks) -> dict[str, Any] | None:
        if (
            level := self._level(request, quirks, lacking=() if self._is_old else ["none"])
        ) is None:
            return None
        shown = {} if self._asked_level(request) == "none" else {"includeThoughts": True}
        if self._is_old:
            return {"thinkingBudget": _BUDGETS[level], **shown}
        return {"thinkingLevel": level.upper(), **shown}

    def _tool_config(self, request: Request) -> dict[str, Any]:
        config: dict[str, Any] = {}
        if (choice := request.tool_choice) is not None:
            named = {} if choice == REQUIRED else {"allowedFunctionNames": [choice]}
            config["functionCallingConfig"] = {"mode": "ANY", **named}
        has_own_tools = request.web_search or self._extra_body.get("tools")
        if request.tools and has_own_tools and not (self._is_old or self._profile.in_google):
            config["includeServerSideToolInvocations"] = True
        return config
