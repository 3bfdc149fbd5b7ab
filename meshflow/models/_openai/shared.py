"""What OpenAI's two protocols share: the address, the key, and the forms of schemas."""

from __future__ import annotations

from typing import Any, ClassVar

import httpx2

from meshflow._http.urls import endpoint
from meshflow._util.environment import environment
from meshflow.models._base import Request, ToolSpec
from meshflow.models._wire import schemas
from meshflow.models._wire.model import HTTPModel


class OpenAIModel(HTTPModel):
    _home = "api.openai.com"
    _variables = "OPENAI"
    _system = "openai"
    _path: ClassVar[str]

    def _endpoint(self, base_url: str | None) -> httpx2.URL:
        if base_url:
            return endpoint("base_url", base_url, self._path)
        default = environment("OPENAI_BASE_URL") or f"https://{self._home}/v1"
        return endpoint("OPENAI_BASE_URL", default, self._path)

    def _credentials(self, api_key: str | None) -> dict[str, str]:
        key = environment("OPENAI_API_KEY") if api_key is None else api_key
        headers = {
            "Authorization": f"Bearer {key}",
            "OpenAI-Organization": environment("OPENAI_ORG_ID"),
            "OpenAI-Project": environment("OPENAI_PROJECT_ID"),
        }
        return {name: value for name, value in headers.items() if key and value}

    @property
    def _first_party(self) -> bool:
        return self._url.host.endswith((self._home, ".openai.azure.com"))

    def _output_format(self, request: Request, quirks: frozenset[str]) -> dict[str, Any] | None:
        if (schema := self._output_schema(request, quirks)) is None:
            return None
        # Other servers enforce more than OpenAI's strict subset, and without being asked.
        if self._first_party and (strict := schemas.strict(schema, optional_fields=False)):
            return {"name": "output", "schema": strict, "strict": True}
        return {"name": "output", "schema": schemas.explicit(schema)}


def function(tool: ToolSpec) -> dict[str, Any]:
    parameters = schemas.explicit(tool.parameters)
    return {"name": tool.name, "description": tool.description, "parameters": parameters}
