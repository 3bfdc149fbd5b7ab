"""Verdicts, their saved form, and the words that only seem to be a denial's reason."""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Mapping
from typing import Any, TypeAlias

import attrs

from meshflow._data.marks import marked
from meshflow._data.messages import ToolCall
from meshflow._util import checks

WITHDRAWAL = {"withdrawn": True}
"""A call gets this in place of a verdict, if a message to its run comes first."""

_ASSENT = re.compile(
    r"(?:(?:y|ye[sap]h?|yup|ok(?:ay)?|k|sure|fine|true|1|lgtm|al(?:l )?right|of course|absolutely"
    r"|certainly|definitely|(?:sounds |looks )?good|do|go(?: ahead| on| for)?|proceed|continue"
    r"|(?:i )?(?:approved?|agreed?|confirm(?:ed)?|accept(?:ed)?|allow(?:ed)?|granted)"
    r"|please|thanks|thank you"
    r"|ja|oui|si|sim|tak|да|是的?|好的?|同意|可以|确认|はい|네|예|نعم|हा|👍|✅|✔|👌)"
    r"(?: it| this| that)?(?: |$))+"
)
_LONGEST = 60


def _as_json(arguments: Mapping[str, Any] | None) -> dict[str, Any] | None:
    if arguments is None:
        return None
    from meshflow._util.json_values import require_shallow, snapshot

    if not isinstance(arguments, Mapping):
        raise TypeError(f"arguments must be a JSON object, not {type(arguments).__name__}")
    copy: dict[str, Any] = snapshot("arguments", dict(arguments))
    require_shallow("arguments", copy)
    return copy


@attrs.frozen
class Approve:
    """A verdict that lets a tool call run.

    Args:
        arguments: They replace all of the model's own. The tool must be `editable`.
    """

    arguments: dict[str, Any] | None = attrs.field(default=None, converter=_as_json, hash=False)


@attrs.frozen
class Deny:
    """A verdict that refuses a tool call.

    Args:
        reason: What the model is told.
    """

    reason: str = ""

    def __attrs_post_init__(self) -> None:
        checks.instance("reason", self.reason, str)


Verdict: TypeAlias = bool | str | Approve | Deny


def saved_verdict(verdict: object, call: ToolCall) -> object:
    """Returns `True`, `False`, a reason or an edit. Whatever is no verdict denies the call."""
    if isinstance(verdict, Approve):
        arguments = verdict.arguments
        if arguments is None or _sorted_json(arguments) == _sorted_json(call.args):
            return True
        return {"arguments": json.dumps(arguments, ensure_ascii=False)}
    if isinstance(verdict, Deny):
        return denial(verdict.reason)
    check_verdict(verdict)
    return verdict if isinstance(verdict, str) else verdict is True


def edit_in(saved: object) -> str | None:
    """Returns the arguments that a saved verdict gives its call, if it is an edit."""
    return saved.get("arguments") if isinstance(saved, dict) else None


def allows(saved: object) -> bool:
    return saved is True or edit_in(saved) is not None


def edited(call: ToolCall, arguments: str) -> ToolCall:
    """Returns `call` with an approver's `arguments`, and marked with what its result will say."""
    after = attrs.evolve(call, arguments=arguments)
    old, new = call.args, after.args
    changed = {
        k: v for k, v in new.items() if k not in old or _sorted_json(v) != _sorted_json(old[k])
    }
    parts = {"set": changed, "left out": [key for key in old if key not in new]}
    said = (
        f"{verb} {json.dumps(what, ensure_ascii=False)}" for verb, what in parts.items() if what
    )
    notice = f"[An approver edited this call, and {' and '.join(said)}. Do not undo that.]\n"
    return marked(after, "edited", notice)


def _sorted_json(value: object) -> str:
    """Unlike the values themselves, these tell `1` from `true`."""
    return json.dumps(value, sort_keys=True)


def is_assent(text: str) -> bool:
    """Whether `text` only says yes, in any letter case and with any punctuation or accents."""
    if len(text := text.strip().casefold()) > _LONGEST or "-1" in text:
        return False
    text = unicodedata.normalize("NFC", "".join(map(_bare, unicodedata.normalize("NFD", text))))
    return _ASSENT.fullmatch(" ".join(text.split())) is not None


def _bare(character: str) -> str:
    kind = unicodedata.category(character)
    return "" if kind == "Mn" else " " if kind[0] in "PC" or kind in ("Sk", "Sm") else character


def check_verdict(verdict: object) -> None:
    """A text denies a call, which whoever writes a bare yes does not mean."""
    if isinstance(verdict, str) and is_assent(verdict):
        raise ValueError(
            f"a text is the reason for a denial, and {verdict!r} reads as an approval; "
            "give true to allow the call, or false to deny it"
        )


def denial(reason: object) -> str | bool:
    """The verdict of someone who has said no beyond doubt, whatever their `reason` says."""
    return reason if isinstance(reason, str) and reason.strip() and not is_assent(reason) else False
