"""Joining turns into one message, with a mark by which `Trim` can take it apart again."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import attrs

from meshflow._data.marks import mark_of, with_mark
from meshflow._data.messages import Message


def as_opening(task: Message) -> Message:
    """`task`, marked as the one that opened a chat. `Trim` never cuts that."""
    return attrs.evolve(task, opaque=with_mark({}, "parts", [_part(task, is_opening=True)]))


def joined(messages: Sequence[Message]) -> Message:
    """One `user` message, with a blank line between the texts of `messages`."""
    if len(messages) == 1:
        return messages[0]
    return Message(
        "user",
        "\n\n".join(message.content for message in messages),
        files=[file for message in messages for file in message.files],
        opaque=with_mark(
            {}, "parts", [part for message in messages for part in _parts_of(message)]
        ),
    )


def from_opening(message: Message) -> Message | None:
    """`message` from the chat's opening task on, if it joins earlier turns to that."""
    parts = _parts_of(message)
    if not (first := next((i for i, part in enumerate(parts) if part["opening"]), 0)):
        return None
    return Message(
        "user",
        message.content[sum(part["length"] + 2 for part in parts[:first]) :],
        files=message.files[sum(part["files"] for part in parts[:first]) :],
        opaque=with_mark({}, "parts", parts[first:]),
    )


def _part(message: Message, *, is_opening: bool = False) -> dict[str, Any]:
    return {"length": len(message.content), "files": len(message.files), "opening": is_opening}


def _parts_of(message: Message) -> list[Any]:
    parts = mark_of(message, "parts")
    return parts if isinstance(parts, list) else [_part(message)]
