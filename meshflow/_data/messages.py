"""A conversation, in a form that every provider's protocol can be made from."""

from __future__ import annotations

import copy
import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import attrs

from meshflow._data.citations import Citation, checked_citations
from meshflow._data.files import File, checked_files
from meshflow._data.message_forms import as_stored
from meshflow._util import checks
from meshflow._util.pickling import Picklable
from meshflow._util.surrogates import fix_surrogates

ROLES = ("system", "user", "assistant", "tool")


@attrs.frozen
class ToolSpec:
    """What a model is told about a tool.

    Args:
        name: What the model calls it.
        description: What it is for.
        parameters: A JSON Schema of type `object`.
    """

    name: str
    description: str
    parameters: dict[str, Any]


def _json_text(arguments: str | Mapping[str, Any]) -> str:
    if isinstance(arguments, str):
        return arguments if arguments.strip() else "{}"
    if not isinstance(arguments, Iterable):
        raise TypeError(f"arguments must be JSON text or a dict, not {type(arguments).__name__}")
    return json.dumps(dict(arguments), ensure_ascii=False)


@attrs.frozen
class ToolCall:
    """A model's request to run a tool.

    Args:
        name: The tool's.
        arguments: JSON text as the model wrote it, so possibly broken. A dict is accepted too.
        id: Pairs the call with its result. An agent replaces one that is missing, or that the run
            or its history already has.
        opaque: As `Message.opaque`.
    """

    name: str
    arguments: str = attrs.field(default="{}", converter=_json_text)
    id: str = attrs.field(default="", kw_only=True)
    opaque: dict[str, Any] = attrs.field(factory=dict, kw_only=True, repr=False, hash=False)

    def __attrs_post_init__(self) -> None:
        checks.instance("name", self.name, str)
        checks.instance("opaque", self.opaque, dict)

    @property
    def args(self) -> dict[str, Any]:
        """The arguments, parsed. Raises `ValueError` unless they are a JSON object or `null`."""
        try:
            parsed = json.loads(self.arguments)
        except RecursionError:
            raise ValueError("the arguments are nested too deeply") from None
        if not isinstance(parsed, dict | None):
            raise ValueError("the arguments must be a JSON object")
        return parsed or {}

    @property
    def edit_error(self) -> str:
        """For a call that still waits after an approver's edit, why that edit did not fit."""
        return str(self.opaque.get("meshflow", {}).get("edit_error", ""))


def new_call_id() -> str:
    return f"call_{os.urandom(12).hex()}"


def as_received(calls: Iterable[ToolCall], taken: set[str]) -> tuple[ToolCall, ...]:
    """A new reply's `calls`, with new ids for any that are missing or `taken`. Adds to `taken`.

    Arguments that the model put within a JSON string are taken out of it here, and not by
    `ToolCall`, since a stored call must stay as its digest in a journal knows it.
    """
    unique = []
    for call in calls:
        if not call.id or call.id in taken:
            call = attrs.evolve(call, id=new_call_id())
        if (arguments := _unquoted(call.arguments)) != call.arguments:
            call = attrs.evolve(call, arguments=arguments)
        taken.add(call.id)
        unique.append(call)
    return tuple(unique)


def _unquoted(arguments: str) -> str:
    """The JSON object within one or more layers of JSON strings, or else `arguments`."""
    text = arguments
    with suppress(ValueError, RecursionError):
        while text.lstrip().startswith('"'):
            text = _json_text(json.loads(text))
        if text != arguments and isinstance(json.loads(text), dict | None):
            return fix_surrogates(text)
    return arguments


def call_ids(messages: Iterable[Message]) -> set[str]:
    """The ids that `messages` use, even in a result whose call has been cut off the history."""
    ids = set()
    for message in messages:
        ids.add(message.call_id)
        for call in message.tool_calls:
            ids.add(call.id)
    return ids


def _role(role: str) -> str:
    return checks.choice("role", role, ROLES)


def checked_calls(calls: Iterable[ToolCall]) -> tuple[ToolCall, ...]:
    return checks.each("tool_calls", calls, ToolCall)


@attrs.frozen(getstate_setstate=False)
class Message(Picklable):
    """One entry in a conversation.

    Args:
        role: `system`, `user`, `assistant` or `tool`.
        content: Its text.
        sender: The node that wrote it, or the tool that returned it.
        tool_calls: On an `assistant` message, the calls that it makes.
        call_id: On a `tool` message, the call that it answers. On a `user` message, the
            background call whose result it holds.
        failed: On a `tool` message: the content says why there is no result.
        interrupted: On an `assistant` message: the reply was cut off, and this is how far it got.
        opaque: JSON-safe data that a provider wants back unchanged, under a key that names it.
        files: On a `user` or `tool` message, the files that go with its text.
        citations: On an `assistant` message, the web pages that its text rests on.
    """

    role: str = attrs.field(converter=_role)
    content: str = attrs.field(default="", validator=attrs.validators.instance_of(str))
    sender: str = ""
    tool_calls: tuple[ToolCall, ...] = attrs.field(default=(), converter=checked_calls)
    call_id: str = ""
    failed: bool = attrs.field(default=False, kw_only=True)
    interrupted: bool = attrs.field(default=False, kw_only=True)
    opaque: dict[str, Any] = attrs.field(factory=dict, kw_only=True, repr=False, hash=False)
    files: tuple[File, ...] = attrs.field(default=(), converter=checked_files, kw_only=True)
    citations: tuple[Citation, ...] = attrs.field(
        default=(), converter=checked_citations, kw_only=True
    )

    def __attrs_post_init__(self) -> None:
        checks.instance("opaque", self.opaque, dict)
        if self.files and self.role not in ("user", "tool"):
            raise ValueError(f"only user and tool messages can have files, not {self.role} ones")

    def to_dict(self) -> dict[str, Any]:
        """The stored form, which every later release reads."""
        data = attrs.asdict(self)
        if files := data.pop("files"):
            data["files"] = [file.to_dict() for file in files]
        if citations := data.pop("citations"):
            data["citations"] = list(citations)
        return {**data, "tool_calls": list(data["tool_calls"])}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Message:
        """Read what `to_dict` wrote, or a message in the form of OpenAI's Chat API.

        Only `role` is required, and unknown keys are ignored. Content that a `Message` cannot hold,
        such as audio, raises `ValueError`.
        """
        stored = as_stored(data) if isinstance(data, Mapping) else data
        fields = _stored_fields(cls, stored, required="role")
        fields["tool_calls"] = [
            ToolCall(**_stored_fields(ToolCall, call, required="name"))
            for call in fields.get("tool_calls", ())
        ]
        fields["files"] = [File.from_dict(file) for file in fields.get("files", ())]
        fields["citations"] = list(map(Citation.from_dict, fields.get("citations", ())))
        return cls(**fields)


_STORED_TYPES = {
    "tool_calls": list,
    "failed": bool,
    "interrupted": bool,
    "opaque": dict,
    "files": list,
    "citations": list,
}


def _stored_fields(cls: type[Any], data: object, *, required: str) -> dict[str, Any]:
    if not isinstance(data, Mapping) or data.get(required) is None:
        raise ValueError(f"a stored {cls.__name__} must be a dict with the key {required!r}")
    return {
        name: copy.deepcopy(checks.instance(name, data[name], _STORED_TYPES.get(name, str)))
        for name in attrs.fields_dict(cls)
        if data.get(name) is not None
    }
