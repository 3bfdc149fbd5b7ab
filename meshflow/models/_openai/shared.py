"""What OpenAI's two protocols share: the forms of schemas and of PDFs."""

from __future__ import annotations

from typing import Any

from meshflow._data.files import File
from meshflow.models._base import Request, ToolSpec
from meshflow.models._wire import schemas
from meshflow.models._wire.files import as_url
from meshflow.models._wire.model import HTTPModel
from meshflow.models._wire.quirks import Quirks


class OpenAIModel(HTTPModel):
    _default_provider = "openai"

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
