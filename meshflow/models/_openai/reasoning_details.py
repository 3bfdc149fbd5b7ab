"""The `reasoning_details` of OpenRouter and other gateways, which want them back whole. No I/O."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs

from meshflow._data.errors import ModelError
from meshflow._util.surrogates import fix_surrogates
from meshflow.models._wire.parser import MAX_KEPT_CHARACTERS

Fields = dict[str, Any]


@attrs.define
class _Detail:
    fields: Fields
    text_field: str = ""
    pieces: list[str] = attrs.field(factory=list)


class ReasoningDetails:
    """`keep` copies what is to be stored, and counts it towards the reply's limits."""

    def __init__(self, keep: Callable[[Fields], Fields]) -> None:
        self._keep = keep
        self._details: list[_Detail] = []
        self._open: dict[str, _Detail] = {}
        self._characters = 0

    def add(self, fragment: Fields) -> str:
        """Returns the text in it."""
        text_field = "summary" if fragment.get("type") == "reasoning.summary" else "text"
        if not isinstance(text := fragment.get(text_field) or "", str):
            raise ValueError("the text of reasoning must be a string")
        self._characters += len(text)
        if self._characters > MAX_KEPT_CHARACTERS:
            raise ModelError(f"the reasoning is longer than {MAX_KEPT_CHARACTERS:,} characters")

        # One index may serve for several blocks. A block is closed once it is signed or encrypted.
        key = f"{fragment.get('type')} {fragment.get('index') or 0}"
        detail = self._open.get(key)
        if detail is None or detail.fields.get("data") or (text and detail.fields.get("signature")):
            detail = self._open[key] = _Detail(self._keep(fragment | {text_field: None}))
            del detail.fields[text_field]
            self._details.append(detail)
        elif new := {k: v for k, v in fragment.items() if v and v != detail.fields.get(k)}:
            new.pop(text_field, None)
            detail.fields |= self._keep(new) if new else {}
        if text_field in fragment:
            detail.text_field = text_field
        if text:
            detail.pieces.append(text)
        return text

    def finish(self) -> list[Fields]:
        return [
            each.fields | {each.text_field: fix_surrogates("".join(each.pieces))}
            if each.text_field
            else each.fields
            for each in self._details
        ]
