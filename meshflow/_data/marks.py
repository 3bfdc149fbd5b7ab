"""What meshflow itself keeps in the `opaque` data of a message or a tool call.

| Mark          | Says                                                                      |
|---------------|---------------------------------------------------------------------------|
| `note`        | The message is a note of the call with this id                            |
| `shown`       | What readers get in place of these fields                                 |
| `shown_files` | What readers get in place of its files' names                             |
| `relayed`     | The user did not write this user message: it tells what another agent did |

Marks are stored with messages, so they are a format.
"""

from __future__ import annotations

from typing import Any, TypeVar

import attrs

from meshflow._data.files import summary
from meshflow._data.messages import Message, ToolCall

T = TypeVar("T", Message, ToolCall)

WITHHELD = "[not shown]"

_OURS = "meshflow"


def mark_of(item: Message | ToolCall, name: str) -> Any:
    marks = item.opaque.get(_OURS)
    return marks.get(name) if isinstance(marks, dict) else None


def marked(item: T, name: str, value: object) -> T:
    """`item` with that mark, or without it if `value` is empty."""
    if not (value or mark_of(item, name)):
        return item
    marks = item.opaque.get(_OURS, {}) | {name: value}
    marks = {key: each for key, each in marks.items() if each}
    opaque = {key: each for key, each in item.opaque.items() if key != _OURS}
    return attrs.evolve(item, opaque=opaque | {_OURS: marks} if marks else opaque)


def with_shown(item: T, **fields: str) -> T:
    """`item`, of which readers get `fields` in place of its own."""
    changed = {name: text for name, text in fields.items() if text != getattr(item, name)}
    return marked(item, "shown", changed)


def shown_call(call: ToolCall) -> ToolCall:
    """`call` as readers get it."""
    return attrs.evolve(call, opaque={}, **mark_of(call, "shown") or {}) if call.opaque else call


def shown_message(message: Message) -> tuple[Message, list[dict[str, Any]]]:
    """`message` as readers get it, and the summaries that they get in place of its files."""
    if not (message.opaque or message.files or message.tool_calls):
        return message, []
    calls, fields = map(shown_call, message.tool_calls), mark_of(message, "shown") or {}
    names = mark_of(message, "shown_files") or [file.name for file in message.files]
    files = [summary(f) | {"name": name} for f, name in zip(message.files, names, strict=False)]
    return attrs.evolve(message, tool_calls=calls, files=(), opaque={}, **fields), files
