"""Leaving out of a history the part for which a provider refuses every later request. No I/O."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import attrs

from meshflow._data.marks import is_users, task_position
from meshflow._data.messages import Message
from meshflow._data.notes import RESULT_CHARACTERS, is_note
from meshflow.models._base import Request

LARGE_TOKENS = 500
"""A smaller message is never to blame for a request that is too long."""


def without_suspects(
    messages: Sequence[Message], since: Sequence[Message], code: str
) -> tuple[Message, ...] | None:
    """`messages`, changed so that they may not get the error `code` again, if that can be done.

    Only turns before the task are changed, and the model is told of each change. `since` is
    what the agent has added to `messages`.
    """
    start = task_position(messages) or 0
    changes = {}
    if code == "content_filter":
        changes = {i: _left_out(messages[i]) for i in _unanswered(messages[:start])}
    elif code == "context_length":
        changes = {i: _shortened(messages[i]) for i in _largest([*messages, *since], start)}
    mended = tuple(changes.get(i, message) for i, message in enumerate(messages))
    return None if mended == tuple(messages) else mended


def _unanswered(history: Sequence[Message]) -> Iterator[int]:
    """In each turn without an answer: its results and notes, or else its task."""
    starts = [i for i, message in enumerate(history) if is_users(message)]
    for start, end in itertools.pairwise([*starts, len(history)]):
        last = history[end - 1]
        if (
            last.role != "assistant"
            or is_note(last)
            or last.interrupted
            or not last.content.strip()
        ):
            results = [i for i in range(start + 1, end) if _tells_of_a_result(history[i])]
            has_reply = any(m.content.strip() for m in history[start + 1 : end])
            yield from results or ([] if has_reply else [start])


def _tells_of_a_result(message: Message) -> bool:
    return message.role in ("tool", "user") or is_note(message)


def _largest(messages: Sequence[Message], start: int) -> Iterator[int]:
    """Half of the earlier turns' large results, files and unanswered tasks, by size."""
    unanswered = set(_unanswered(messages[:start]))
    sizes = {
        i: size
        for i, message in enumerate(messages[:start])
        if i in unanswered
        or message.files
        or not (message.role in ("system", "assistant") or is_users(message))
        if (size := Request((message,)).estimate()) > LARGE_TOKENS
    }
    left = sum(sizes.values()) // 2
    if 2 * left < Request(tuple(messages[start:])).estimate():
        return  # the task's own turn is the larger cause
    for position in sorted(sizes, key=lambda i: -sizes[i]):
        yield position
        if (left := left - sizes[position]) < 0:
            return


def _left_out(message: Message) -> Message:
    text = "[This is left out, since the model's provider refused it.]"
    if is_note(message):  # the model must still know of the call
        text = "\n".join([*message.content.splitlines()[:2], text])
    return attrs.evolve(message, content=text, files=())


def _shortened(message: Message) -> Message:
    lines = [message.content[:RESULT_CHARACTERS]]
    if len(message.content) > RESULT_CHARACTERS:
        lines.append("[The rest is left out, as too long.]")
    lines += (f"[The file {file.name[:100]!r} is left out, as too long.]" for file in message.files)
    return attrs.evolve(message, content="\n".join(filter(None, lines)), files=())
