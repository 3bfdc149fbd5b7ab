"""Making a conversation acceptable to a provider that did not write all of it. No I/O."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import attrs
import msgspec

from meshflow._data.messages import Message, ToolCall
from meshflow.models._wire.parser import count_values


def portable(messages: Iterable[Message], id_pattern: str) -> Iterator[Message]:
    """`messages` without empty replies, and with calls that a server will take back.

    Servers check the whole history, and refuse all of it for the sake of one call with broken
    arguments, an invented name, or an id that is repeated or of another provider's shape.
    """
    taken: set[str] = set()
    renamed: dict[str, str] = {}
    for message in messages:
        if message.role == "tool":
            yield attrs.evolve(message, call_id=renamed.get(message.call_id, message.call_id))
        elif message.tool_calls:
            calls = []
            for call in message.tool_calls:
                id = call.id
                if id in taken or not re.fullmatch(id_pattern, id):
                    # The same in every request, or the provider's prompt cache would miss.
                    # Nine letters and digits is the one shape that everybody accepts.
                    id = hashlib.sha256(f"{len(taken)}{id!a}".encode()).hexdigest()[:9]
                taken.add(id)
                renamed[call.id] = id
                name = re.sub(r"[^A-Za-z0-9_-]", "_", call.name)[:64] or "_"
                calls.append(attrs.evolve(call, id=id, name=name, arguments=_arguments(call)))
            yield attrs.evolve(message, tool_calls=calls)
        elif message.role != "assistant" or message.content.strip():
            yield message


def _arguments(call: ToolCall) -> str:
    try:
        # Unlike the standard library, msgspec refuses NaN, as servers do.
        count_values(msgspec.json.decode(call.arguments, type=dict))
    except (ValueError, msgspec.DecodeError, RecursionError):
        return "{}"
    return call.arguments


def result_text(message: Message) -> str:
    """A tool's result, for a protocol that has no way to mark a failure."""
    return f"Error: {message.content}" if message.failed else message.content


def kept(opaque: Mapping[str, Any], provider: str) -> dict[str, Any]:
    """What `provider` left with a message or a call."""
    fields = opaque.get(provider)
    return fields if isinstance(fields, dict) else {}


def replayed(
    parts: list[dict[str, Any]], call_type: str, calls: list[dict[str, Any]]
) -> list[dict[str, Any]] | None:
    """A reply's own `parts`, with `calls` in the places of its calls, if they still fit."""
    if sum(part.get("type") == call_type for part in parts) != len(calls):
        return None
    remaining = iter(calls)
    return [part | next(remaining) if part.get("type") == call_type else part for part in parts]
