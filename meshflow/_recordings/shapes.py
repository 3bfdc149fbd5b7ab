"""What a recording's JSON must be like, and the check of a value against such a shape.

A shape is a type; a list of one shape, for any number of items; a `Row`, for so many items; a
`Mapped`; a set of texts or a tuple of shapes, for any one of them; or a dict, in which a key that
ends with `?` may be left out.
"""

from __future__ import annotations

import difflib
import math
import re
from typing import Any, NamedTuple

import attrs

from meshflow._journal.rows import STATUSES


@attrs.frozen
class Row:
    items: list[Any]


@attrs.frozen
class Mapped:
    """An object with any keys."""

    value: Any


NULL = type(None)

_COUNTS = ("input_tokens", "output_tokens", "cached_tokens", "cache_write_tokens", "requests")
_USAGE = {
    **dict.fromkeys((f"{name}?" for name in (*_COUNTS, "searches")), float),
    "cost_usd?": (float, NULL),
    "estimated?": bool,
}
_CITATION = {"url": str, "title?": str, "start?": (int, NULL), "end?": (int, NULL), "quote?": str}
_SHOWN = dict.fromkeys(("name?", "arguments?", "content?", "sender?"), str)
_OPAQUE = {"meshflow?": {"shown?": _SHOWN, "shown_files?": [str], "edited?": str}}
_MESSAGE = {
    "role": {"system", "user", "assistant", "tool"},
    **dict.fromkeys(("content?", "sender?", "call_id?"), str),
    **dict.fromkeys(("failed?", "interrupted?"), bool),
    "tool_calls?": [{"name": str, "arguments": str, "id?": str, "opaque?": _OPAQUE}],
    "opaque?": _OPAQUE,
    "files?": [str],
    "citations?": [_CITATION],
}
_SAVED_ERROR: dict[str, Any] = {
    "message": str,
    "classes": [Row([str, str])],
    "args": list,
    "attributes": dict,
    "pydantic?": {"title": str, "problems": [Row([str, str, list])]},
}
_ERROR_GROUP: dict[str, Any] = {"message": str}
_ERROR = (_SAVED_ERROR, _ERROR_GROUP)
_ERROR_GROUP["group"] = [_ERROR]
_CHUNK = {
    **dict.fromkeys(("kind", "node_name"), str),
    **dict.fromkeys(("content", "task_index", "node_id"), int),
    "metadata": dict,
    "error": (int, NULL),
}
_BRANCH = {
    "chunks": [_CHUNK],
    "outputs": Mapped(int),
    "texts": [str],
    "errors": [_ERROR],
    "is_blocked": bool,
    "citations?": [Row([[str], [_CITATION]])],
}
_RESULT: dict[str, Any] = {
    "status": set(STATUSES),
    **dict.fromkeys(("output?", "finish_reason?"), str),
    **dict.fromkeys(("messages?", "transcript?"), [_MESSAGE]),  # noqa: RUF024
    **dict.fromkeys(("error?", "fatal_error?"), _ERROR),
    "outputs?": Mapped(str),
    "citations?": [_CITATION],
    "usage?": _USAGE,
    "usage_by_model?": Mapped(_USAGE),
}
_RESULT["task_outputs?"] = [(_RESULT, NULL)]
_VALUE = {"type": str, "state": object}
_NODE = {
    "parent": int,
    "keys": [str],
    "fingerprint": Mapped(str),
    **{f"{name}?": bool for name in ("quiet", "cites", "own", "in_step", "is_doubtful")},
    **{f"{name}?": bool for name in ("replaceable", "only_on_failure", "shows")},
    **dict.fromkeys(("share?", "code?", "reuses?"), str),
    "start?": {"kind": str, "task_index": int, "metadata": dict},
    "began?": float,
    "arguments?": [(str, NULL)],
    "input?": (str, [(str, Row([int, int, int]))]),
    "with?": [str],
}
_SEARCH = {"call_id": str, "arguments": str, "outcome": str, "cause?": (str, NULL)}
_TOOL_RESULT = {
    "message": _MESSAGE,
    **dict.fromkeys(("cause?", "transfers_to?", "final?"), str),
    **dict.fromkeys(("function?", "raw?", "reuses?", "as_asked?"), str),
    "branches?": [_BRANCH],
}
_FAILED = {
    "status": {"failed"},
    "error": (int, *_ERROR),
    "branch?": _BRANCH,
    "result?": _RESULT,
    "values?": [(_VALUE, NULL)],
}
_REPLY, _CALL = r"reply [1-9]\d{0,8}", r"reply [1-9]\d{0,8} / call \d{1,9}"
_ENTRIES: dict[str, Any] = {
    "node": _NODE,
    r"usage \d{1,9}\.\d{1,9}": {
        "attempt": int,
        "model": str,
        "usage": _USAGE,
        "step?": str,
        "function?": str,
        "nested?": bool,
    },
    _REPLY: {
        "message": _MESSAGE,
        "finish_reason": str,
        "searches?": [_SEARCH],
        "branches?": [_BRANCH],
    },
    f"{_REPLY} / verdict": {"value": (NULL, Row([str, str]))},
    f"{_REPLY} / value": _VALUE,
    f"{_REPLY} / inbox": {"read": [int]},
    f"{_REPLY} / results": {"read": [str]},
    _CALL: (_TOOL_RESULT, {"began": bool, "question?": str}),
    rf"{_CALL} / (background|ask \d+ / shown)": {},
    rf"{_CALL} / run \d+|losers": {"branches": [_BRANCH]},
    "sent": {"calls": [Row([str, dict])]},
    "sent / ended": {},
    "route": {"value": Row([int, str])},
    "winner": {"index": int, "name": str},
    r"speaker \d+": {"value": Row([int, str, str])},
    r"over \d+": {"value": bool},
    "value": {"value?": object},
    "returned": {"position": int, "began": float, "after?": int, "gap?": float},
    "outputs": {"names": [str]},
    "answer": {"value": str},
    "output": {"text": str},
    "time left": {"seconds": float},
    "ending": (_FAILED, {"status": {"cancelled"}, "seconds": float, "branches": [_BRANCH]}),
}
_TIME_KEYS = {"began_at", "saved_at"}
_TIMES = {"began_at?": float, "saved_at?": float}
_QUESTION = {
    **dict.fromkeys(("key", "call_id", "tool", "arguments", "node_name", "edit_error"), str),
    **dict.fromkeys(("is_ask", "editable", "on_client", "is_open"), bool),
    **dict.fromkeys(("node", "number"), int),
    "since": float,
    "verdict?": object,
}
RECORDING = {
    **dict.fromkeys(("run_id", "error", "kind", "name", "task"), str),
    "status": set(STATUSES),
    "failed_step": (
        NULL,
        {"address": str, "name?": str, "node_name?": str, "input?": str, **_TIMES},
    ),
    "inputs": (NULL, Mapped(str)),
    "files": [str],
    "history": ([_MESSAGE], {"digest": str}),
    "client_tools": [{"name": str, "description": str, "parameters": dict}],
    "messages": [{"message": _MESSAGE, "outcome": (NULL, {"refused?": str, **_TIMES})}],
    "nodes": [{"address?": str, "number": int, "entries": Mapped(dict)}],
    "questions": [_QUESTION],
    "stored": Mapped({"media_type": str, "name?": str, "data?": str, "url?": str}),
}

_NAMES = {
    str: "a text",
    int: "a whole number from 0",
    float: "a number from 0",
    bool: "true or false",
    NULL: "null",
    list: "a list",
    dict: "an object",
}


class Misfit(NamedTuple):
    path: tuple[str | int, ...]
    problem: str

    def within(self, key: str | int) -> Misfit:
        return Misfit((key, *self.path), self.problem)


def entry_misfit(key: str, entry: dict[str, Any]) -> Misfit | None:
    for pattern, shape in _ENTRIES.items():
        if re.fullmatch(pattern, key):
            times = {name: entry[name] for name in _TIME_KEYS if name in entry}
            return misfit(entry, shape) or misfit(times, _TIMES)
    return Misfit((), "is no entry that a node can have")


def misfit(value: Any, shape: Any) -> Misfit | None:
    """Returns where and how `value` departs from `shape`, if it does."""
    if shape is object:
        return None
    options = shape if isinstance(shape, tuple) else (shape,)
    if not (alike := [each for each in options if _is_of_kind(value, each)]):
        wanted = " or ".join(dict.fromkeys(map(_name_of, options)))
        return Misfit((), f"must be {wanted}, not {repr(value)[:50]}")
    found = []
    for each in alike:
        if (inner := _misfit_within(value, each)) is None:
            return None
        found.append(inner)
    return max(found, key=lambda each: len(each.path))  # the value comes closest to this one


def _kind_of(shape: Any) -> type:
    kinds = {Row: list, Mapped: dict, set: str, type: shape}
    return kinds.get(type(shape), type(shape))  # type: ignore[no-any-return]


def _name_of(shape: Any) -> str:
    return (
        " or ".join(map(repr, sorted(shape))) if isinstance(shape, set) else _NAMES[_kind_of(shape)]
    )


def _is_of_kind(value: Any, shape: Any) -> bool:
    if shape in (int, float):
        return type(value) in (int, shape) and 0 <= value < 2**53 and math.isfinite(value)
    return type(value) is _kind_of(shape) and (not isinstance(shape, set) or value in shape)


def _misfit_within(value: Any, shape: Any) -> Misfit | None:
    parts: list[tuple[Any, Any]] = []
    if isinstance(shape, Row):
        if len(value) != len(shape.items):
            return Misfit((), f"must have {len(shape.items)} items, not {len(value)}")
        parts += enumerate(shape.items)
    elif isinstance(shape, list):
        parts += ((position, shape[0]) for position in range(len(value)))
    elif isinstance(shape, Mapped):
        parts += ((key, shape.value) for key in value)
    elif isinstance(shape, dict):
        known = {key.removesuffix("?"): each for key, each in shape.items()}
        if lacking := [key for key in shape if key[-1] != "?" and key not in value]:
            return Misfit((), f"lacks the key {lacking[0]!r}")
        for key in value.keys() - known.keys() - _TIME_KEYS:
            if meant := difflib.get_close_matches(key[:50], known.keys() - value.keys(), 1, 0.8):
                return Misfit((), f"has the key {key!r}, which should be {meant[0]!r}")
        parts += (part for part in known.items() if part[0] in value)
    for key, each in parts:
        if (found := misfit(value[key], each)) is not None:
            return found.within(key)
    return None
