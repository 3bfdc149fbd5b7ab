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
from meshflow._util.schemas.schema_tree import subschemas
from meshflow._util.schemas.scopes import is_type
from meshflow._util.schemas.stray_keys import folded

MAX_VALUES = 1000
"""How many of a reply's values are tried, from the last."""

_AMBIGUOUS = "it holds more than one value that could be the answer"
_FOOTNOTE = re.compile(r"\[\d+]")
_KEY = re.compile(r"""[{,]\s*+["']?+([^"':,{}]++)["']?+\s*+:""")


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
        self._all_keys = {
            folded(key) for each in subschemas(self.schema) for key in each.get("properties", ())
        }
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
        So in prose it counts only if nothing better fits. Nothing counts that comes before a failed
        attempt at an answer, since it may be a draft which that was to replace.
        """
        problem, longest, by_chance = "it holds no complete JSON value", 0, list[Any]()
        misfits = set[str]()  # the brackets that they open with
        has_rival = False  # a later value fits too, and has a label
        for text, stands_apart, is_labelled in islice(values_in(reply), MAX_VALUES):
            keys = _keys_of(text)
            try:
                if self._wrapped is not None and "value" in keys:
                    value = self._wrapped.parse(text).value
                else:
                    value = self._bare.parse(text)
            except ValueError as error:
                if self._is_attempt(text, stands_apart or is_labelled):
                    raise
                if _is_json(text):
                    misfits.add(text[0])
                if len(text) > longest:  # the likeliest to have been meant as the answer
                    problem, longest = str(error), len(text)
                continue
            if keys & self._keys:
                if has_rival:
                    raise ValueError(_AMBIGUOUS)
                return value
            has_rival |= is_labelled and not _FOOTNOTE.fullmatch(text)
            if text[0] in misfits:
                break  # no key tells which of the two was meant
            if not self._keys or (stands_apart and not keys):
                if by_chance:
                    raise ValueError(_AMBIGUOUS)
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
            return self._bare.parse(text, by_model=False)
        except ValueError:
            # A pydantic model is valid already, though it may be unable to read its own dump.
            if type(value) is self._kind and hasattr(value, "model_dump"):
                return value
            raise

    def _is_attempt(self, text: str, stands_apart: bool) -> bool:
        """Whether `text`, which does not fit and may not be JSON, seems meant as the answer."""
        keys = {folded(key) for key in _KEY.findall(text)}
        if keys & self._all_keys or (keys and not self._keys):
            return True
        return stands_apart and (bool(keys) or _is_json(text) or text.startswith("['"))

    @staticmethod
    def correction(problem: Exception) -> str:
        return f"That does not fit the schema: {problem}\nReply again, with only the JSON."


def _keys_of(text: str) -> set[str]:
    with suppress(msgspec.DecodeError, RecursionError):
        return set(msgspec.json.decode(text, type=dict[str, msgspec.Raw]))
    return set()


def _is_json(text: str) -> bool:
    with suppress(msgspec.DecodeError, RecursionError):
        msgspec.json.decode(text, type=msgspec.Raw)
        return True
    return False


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
