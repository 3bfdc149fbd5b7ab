"""What meshflow itself keeps in the `opaque` data of a message or a tool call.

| Mark          | Says                                                                      |
|---------------|---------------------------------------------------------------------------|
| `note`        | The message is a note of the call with this id                            |
| `shown`       | What readers get in place of these fields                                 |
| `shown_files` | What readers get in place of its files' names                             |
| `asked`       | The user message with which a model was asked to call a tool, for a reply |
| `parts`       | The turns of a chat that it joins, and which of them opened the chat      |
| `relayed`     | The user did not write this user message: it tells what another agent did |
| `task`        | In a request: this is the task, whatever middleware has added after it    |
| `unanswered`  | In a thread's history: this is the task of a turn that has no answer      |
| `filtered`    | The provider's filter cut this reply                                      |
| `faulty`      | The provider found fault with the reply that made this call               |
| `edited`      | An approver edited this call, and its result begins with these words      |
| `edit_error`  | On a call that waits: why the last edit of it did not fit                 |

Marks are stored with messages, so they are a format.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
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
    return attrs.evolve(item, opaque=with_mark(item.opaque, name, value))


def with_mark(opaque: dict[str, Any], name: str, value: object) -> dict[str, Any]:
    marks = {key: each for key, each in (opaque.get(_OURS, {}) | {name: value}).items() if each}
    others = {key: each for key, each in opaque.items() if key != _OURS}
    return others | {_OURS: marks} if marks else others


def only_marks(opaque: dict[str, Any]) -> dict[str, Any]:
    """Returns `opaque` without any provider's data."""
    return {key: each for key, each in opaque.items() if key == _OURS}


def changes_what_is_shown(opaque: dict[str, Any]) -> bool:
    return not {"shown", "shown_files"}.isdisjoint(opaque.get(_OURS, ()))


def is_users(message: Message) -> bool:
    return message.role == "user" and not (message.call_id or mark_of(message, "relayed"))


def task_position(messages: Sequence[Message]) -> int | None:
    """Where the turn that a request is for begins."""
    return next((i for i in reversed(range(len(messages))) if is_users(messages[i])), None)


def turns_in(messages: Sequence[Message]) -> Iterator[range]:
    """The positions of each task and of what follows it."""
    starts = [i for i, message in enumerate(messages) if is_users(message)]
    return itertools.starmap(range, itertools.pairwise([*starts, len(messages)]))


def files_owner(messages: Sequence[Message]) -> int | None:
    """The position of the one message whose files a model must get, or else fail.

    That is the task, unless another agent has had it and has handed the conversation over.
    """
    said = [i for i, m in enumerate(messages) if m.role == "user" and not mark_of(m, "asked")]
    last = max([i for i in said if mark_of(messages[i], "task")] or said, default=None)
    return last if last is not None and is_users(messages[last]) else None


def with_shown(item: T, **fields: str) -> T:
    """`item`, of which readers get `fields` in place of its own."""
    changed = {name: text for name, text in fields.items() if text != getattr(item, name)}
    return marked(item, "shown", changed)


def shown_call(call: ToolCall) -> ToolCall:
    """`call` as readers get it."""
    return attrs.evolve(call, opaque={}, **_shown_fields(call)) if call.opaque else call


def _shown_fields(item: Message | ToolCall) -> dict[str, Any]:
    """A later release may have stored a field that this one lacks."""
    return {k: v for k, v in (mark_of(item, "shown") or {}).items() if hasattr(item, k)}


def shown_message(message: Message) -> tuple[Message, list[dict[str, Any]]]:
    """`message` as readers get it, and the summaries that they get in place of its files."""
    if not (message.opaque or message.files or message.tool_calls):
        return message, []
    calls, fields = map(shown_call, message.tool_calls), _shown_fields(message)
    names = mark_of(message, "shown_files") or [file.name for file in message.files]
    files = [summary(f) | {"name": name} for f, name in zip(message.files, names, strict=False)]
    return attrs.evolve(message, tool_calls=calls, files=(), opaque={}, **fields), files
