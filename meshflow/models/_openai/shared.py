"""What OpenAI's two protocols share: the forms of schemas, of PDFs and of token counts."""

from __future__ import annotations

import re
from typing import Any

from meshflow._data.files import File
from meshflow.models._base import Request, ToolSpec
from meshflow.models._wire import schemas
from meshflow.models._wire.files import as_url
from meshflow.models._wire.model import HTTPModel
from meshflow.models._wire.parser import token_count
from meshflow.models._wire.quirks import Quirks

_CACHED = (
    "prompt_tokens_details.cached_tokens",
    "input_tokens_details.cached_tokens",
    "prompt_cache_hit_tokens",  # DeepSeek
    "cached_tokens",  # Moonshot
    "num_cached_tokens",  # Mistral
    "cache_read_input_tokens",  # gateways to Claude
)
_WRITTEN = (
    "prompt_tokens_details.cache_write_tokens",
    "input_tokens_details.cache_write_tokens",
    "prompt_tokens_details.cache_creation_tokens",
    "prompt_tokens_details.cache_creation_input_tokens",
    "cache_creation_input_tokens",
)
_REASONING = (
    "completion_tokens_details.reasoning_tokens",
    "output_tokens_details.reasoning_tokens",
)
_SEARCHES = ("server_tool_use_details.web_search_requests", "server_tool_use.web_search_requests")


class OpenAIModel(HTTPModel):
    _default_provider = "openai"

    @property
    def _has_own_level(self) -> bool:
        match self._extra_body:
            case {"reasoning": {"effort": _} | {"max_tokens": _} | {"enabled": _}}:
                return True
        return not self._extra_body.keys().isdisjoint(("reasoning_effort", "thinking"))

    def _temperature_at(self, level: str | None) -> float | None:
        """OpenAI's own models refuse one while they reason, wherever they are served."""
        is_openais = self._profile.reasons_over_responses or re.search(r"gpt-\d", self.name.lower())
        is_refused = is_openais and level not in (None, "none")
        return None if is_refused else self._temperature

    def _output_format(self, request: Request, quirks: Quirks) -> dict[str, Any] | None:
        if (schema := self._output_schema(request, quirks)) is None:
            return None
        # Other servers enforce more than OpenAI's strict subset, and without being asked.
        strict = self._profile.strict_schemas and schemas.strict(schema, optional_fields=False)
        if strict:
            return {"name": "output", "schema": strict, "strict": True}
        return {"name": "output", "schema": schemas.explicit(schema)}


def function(tool: ToolSpec) -> dict[str, Any]:
    parameters = schemas.explicit(tool.parameters)
    return {"name": tool.name, "description": tool.description, "parameters": parameters}


def pdf_data(file: File) -> dict[str, str]:
    """OpenAI refuses a PDF without a name."""
    return {"filename": file.name or "document.pdf", "file_data": as_url(file)}


def read_usage(usage: object) -> dict[str, int | None]:
    """The counts in `usage`, by their names in `Usage`."""
    input = token_count(usage, "prompt_tokens", "input_tokens")
    output = token_count(usage, "completion_tokens", "output_tokens")
    cached, written = token_count(usage, *_CACHED), token_count(usage, *_WRITTEN)
    reasoning, total = token_count(usage, *_REASONING), token_count(usage, "total_tokens")

    # xAI and Gemini leave reasoning out of the output, and some gateways leave the cache out of the
    # input. Both are billed, and both are in the total.
    if input and total and (missing := total - input - (output or 0)) > 0:
        if output and missing == (cached or 0) + (written or 0) != reasoning:
            input += missing
        else:
            output = total - input
    elif output is not None and reasoning and reasoning > output and not total:
        output += reasoning
    return {
        "input_tokens": input,
        "output_tokens": output,
        "cached_tokens": cached,
        "cache_write_tokens": written,
        "searches": token_count(usage, *_SEARCHES),
    }


def reported_cost(usage: object) -> float | None:
    """Returns OpenRouter's figure. With the user's own key there, that is only a fee."""
    match usage:
        case {"cost": int(cost) | float(cost), **rest} if 0 <= cost < 2**40:
            return None if rest.get("is_byok") else float(cost)
    return None
