"""Leaving out of a history the part for which a provider refuses every later request. No I/O."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence, Set

import attrs

from meshflow._data.errors import ModelError
from meshflow._data.marks import is_users, mark_of, task_position, turns_in
from meshflow._data.messages import Message
from meshflow._data.notes import RESULT_CHARACTERS, is_note
from meshflow._data.prefixes import PrefixMemory
from meshflow._nodes.chat.parts import from_opening, joined
from meshflow.models._base import Reply, Request

LARGE_TOKENS = 500
"""A smaller message is never to blame for a request that is too long."""


FilterMemory = PrefixMemory[int]
"""The positions of a conversation's messages that a provider's filter has objected to."""


class Suspects:
    """`opening` is what an agent's requests begin with, less what the provider has refused.

    Only turns before the task are changed, and the model is told of each change.
    """

    def __init__(self, opening: Request, memory: FilterMemory) -> None:
        self.opening = opening
        self._given = opening.messages
        self._memory = memory
        self._filtered: set[int] = set()
        if known := memory.recall("left out", self._given):  # a filtered request may be billed
            self._change(known, _left_out)

    def leave_out(self, error: ModelError, since: Sequence[Message]) -> bool:
        """Change `opening`, and say so, if that may cure `error`. The agent has added `since`."""
        before = self.opening.messages
        start = task_position(before) or 0
        if error.code == "content_filter":
            suspects = {*_unanswered(before[:start]), *self._in_filtered_turns(start)}
            suspects |= {i for i, message in enumerate(before) if from_opening(message)}
            self._filtered |= suspects
            self._change(suspects, _left_out)
        elif error.code == "context_length" and not error.advice:
            self._change(set(_largest([*before, *since], start)), _shortened)
        return self.opening.messages != before

    def note(self, reply: Reply) -> None:
        """The request was taken, so later turns begin without what had to be left out."""
        if self._filtered:
            self._memory.remember("left out", self._given, self._filtered)
        if reply.finish_reason == "content_filter":  # a client's history will have no mark of that
            task = task_position(self._given) or 0
            self._memory.remember("cut", self._given, [task])

    def _change(self, positions: Set[int], how: Callable[[Message], Message]) -> None:
        changed = (how(m) if i in positions else m for i, m in enumerate(self.opening.messages))
        self.opening = attrs.evolve(self.opening, messages=tuple(changed))

    def _in_filtered_turns(self, end: int) -> Iterator[int]:
        """All of each turn whose reply the filter has cut."""
        history = self._given[:end]
        cut = self._memory.recall("cut", history)
        for turn in turns_in(history):
            if turn[0] in cut or any(mark_of(history[i], "filtered") for i in turn):
                yield from (i for i in turn if history[i].content or history[i].files)


def _unanswered(history: Sequence[Message]) -> Iterator[int]:
    """In each turn without an answer: its results and notes, or else its task."""
    for turn in turns_in(history):
        start, end, last = turn.start, turn.stop, history[turn[-1]]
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
    if rest := from_opening(message):  # a chat's member has not answered what comes before that
        return joined([Message("user", text), rest])
    if is_note(message):  # the model must still know of the call
        text = "\n".join([*message.content.splitlines()[:2], text])
    opaque = {} if message.role == "assistant" else message.opaque  # which has its text again
    return attrs.evolve(message, content=text, files=(), opaque=opaque)


def _shortened(message: Message) -> Message:
    lines = [message.content[:RESULT_CHARACTERS]]
    if len(message.content) > RESULT_CHARACTERS:
        lines.append("[The rest is left out, as too long.]")
    lines += (f"[The file {file.name[:100]!r} is left out, as too long.]" for file in message.files)
    return attrs.evolve(message, content="\n".join(filter(None, lines)), files=())
