"""An `output_type`: what a model is told of it, and reading the reply."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import Any

import msgspec

from meshflow._util.schemas.json_type import JsonType
from meshflow._util.schemas.replies import values_in
from meshflow._util.schemas.saved_model import SAVED_MODEL
from meshflow._util.schemas.scopes import is_type

MAX_VALUES = 1000
"""How many of a reply's values are tried, from the last."""

_FIRST_KEY = re.compile(r"""\{\s*["']?(\w+)["']?\s*:""")


class OutputShape:
    """An `output_type`. Providers take only object schemas, so any other goes under `value`."""

    def __init__(self, kind: Any) -> None:
        self._kind = kind
        self._bare = JsonType("output_type", kind)
        self._wrapped = None
        if self._bare.schema.get("type") != "object":
            self._wrapped = JsonType("output_type", msgspec.defstruct("Output", [("value", kind)]))
        self.schema = (self._wrapped or self._bare).schema
        self._keys = set(self.schema.get("properties", ()))
        self.instruction = (
            "Your final reply must be nothing but a JSON object that fits this JSON Schema:\n"
            + json.dumps(self.schema, ensure_ascii=False)
        )

    @property
    def is_wrapped(self) -> bool:
        return self._wrapped is not None

    def read(self, reply: str) -> Any:
        """The last value in `reply` that fits. Raises `ValueError` if there is none.

        One with none of the keys that were asked for may fit by chance, as a footnote fits a list.
        So in prose it counts only if nothing better fits.
        """
        problem, longest, by_chance = "it holds no complete JSON value", 0, []
        for text, stands_apart in islice(values_in(reply), MAX_VALUES):
            keys = _keys_of(text)
            try:
                if self._wrapped is not None and "value" in keys:
                    return self._wrapped.parse(text).value
                value = self._bare.parse(text)
            except ValueError as error:
                if not keys and self._is_broken_answer(text):
                    raise  # what comes before it may be a draft that it was to replace
                if len(text) > longest:  # the likeliest to have been meant as the answer
                    problem, longest = str(error), len(text)
                continue
            if not self._keys or keys & self._keys or (stands_apart and not keys):
                return value
            by_chance.append(value)
        if by_chance:
            return by_chance[0]
        raise ValueError(problem)

    def read_result(self, text: str, value: object) -> Any:
        """Read a tool's `value`, written as `text`. Unlike a model's reply, all of it must fit."""
        if isinstance(value, str):
            with suppress(ValueError):
                return self._bare.parse(json.dumps(text), strict=True)
        try:
            return self._bare.parse(text)
        except ValueError:
            # A pydantic model is valid already, though with aliases it cannot read its own dump.
            if type(value) is self._kind and hasattr(value, "model_dump"):
                return value
            if value is SAVED_MODEL and hasattr(self._kind, "model_validate_json"):
                with suppress(TypeError):  # before pydantic 2.11
                    return self._kind.model_validate_json(text, by_name=True)
            raise

    def _is_broken_answer(self, text: str) -> bool:
        return (first := _FIRST_KEY.match(text)) is not None and first[1] in self._keys

    @staticmethod
    def correction(problem: Exception) -> str:
        return f"That does not fit the schema: {problem}\nReply again, with only the JSON."


def _keys_of(text: str) -> set[str]:
    with suppress(msgspec.DecodeError, RecursionError):
        return set(msgspec.json.decode(text, type=dict[str, msgspec.Raw]))
    return set()


_cached = lru_cache(maxsize=256)(OutputShape)


def output_shape(kind: Any) -> OutputShape:
    if isinstance(kind, Mapping):
        raise TypeError(
            "output_type must be a Python type, not a JSON Schema or another dict; describe the "
            "fields with a dataclass or a TypedDict, or use dict[str, Any] for any object"
        )
    if not is_type(kind):
        raise TypeError(
            "output_type must be a type, such as a dataclass or list[int], "
            f"not a value of type {type(kind).__name__}"
        )
    try:
        hash(kind)
    except TypeError:  # `Annotated` may hold anything
        return OutputShape(kind)
    return _cached(kind)
