"""Taking apart a message in which a chat has joined several turns, so that each can be cut."""

from __future__ import annotations

import attrs

from meshflow import Message

_BETWEEN = "\n\n"


def parts_of(message: Message) -> list[tuple[Message, bool]]:
    """Each part, and whether it is a chat's opening task. Any other message is its own one part."""
    match message.opaque:
        case {"meshflow": {"parts": [*marks]} as own} if marks and message.role == "user":
            pass
        case _:
            return [(message, False)]
    parts, start, first_file = [], 0, 0
    for mark in marks:
        match mark:
            case {"length": int(length), "files": int(count), "opening": bool(is_opening)}:
                text = message.content[start : start + length]
                files = message.files[first_file : first_file + count]
                opaque = {**message.opaque, "meshflow": {**own, "parts": [mark]}}
                part = attrs.evolve(message, content=text, files=files, opaque=opaque)
                parts.append((part, is_opening))
                start, first_file = start + length + len(_BETWEEN), first_file + count
    whole = _BETWEEN.join(part.content for part, _ in parts), first_file
    if len(marks) > 1 and parts and whole == (message.content, len(message.files)):
        return parts
    # It has one part, or other middleware has changed it since it was marked.
    return [(message, any(is_opening for _, is_opening in parts))]
