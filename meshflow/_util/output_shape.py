"""An `output_type`: what a model is told of it, and reading the reply."""

from __future__ import annotations

import json
import re
from functools import lru_cache
from typing import Any

import msgspec

from meshflow._util.schemas import parse, schema_of


class OutputShape:
    """An `output_type`. Providers take only objects, so any other type goes under `value`."""

    def __init__(self, kind: Any) -> None:
        self._kind = kind
        self._wrapper = None
        self.schema = schema_of("output_type", kind)
        if self.schema.get("type") != "object":
            self._wrapper = msgspec.defstruct("Output", [("value", kind)])
            self.schema = schema_of("output_type", self._wrapper)
        self.instruction = (
            "Your final reply must be nothing but a JSON object that fits this JSON Schema:\n"
            + json.dumps(self.schema, ensure_ascii=False)
        )

    def read(self, reply: str) -> Any:
        """The value in `reply`. Raises `ValueError` if there is none."""
        text = reply.removeprefix("\ufeff").strip()
        if text.startswith("<think>"):
            text = text.partition("</think>")[2]
        if not text.lstrip().startswith(("{", "[", '"')) and "```" in text:
            fenced = re.split(r"```[ \t]*(?:json)?", text, maxsplit=1, flags=re.IGNORECASE)[1]
            # JSON may hold a fence, but only in a string, and so never at the start of a line.
            text = re.split(r"\n[ \t]*```", fenced, maxsplit=1)[0].rstrip().removesuffix("```")
        if (
            self._wrapper is not None
            and isinstance(whole := parse(text, Any), dict)
            and "value" in whole
        ):
            return parse(text, self._wrapper).value
        return parse(text, self._kind)

    @staticmethod
    def correction(problem: Exception) -> str:
        return f"That does not fit the schema: {problem}\nReply again, with only the JSON."


@lru_cache(maxsize=256)
def output_shape(kind: Any) -> OutputShape:
    return OutputShape(kind)
