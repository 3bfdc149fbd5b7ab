"""The messages that have been sent to a run at work, and what has become of each."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import anyio
import attrs

from meshflow._data.messages import Message
from meshflow._data.results import FINISHED, Result


class Inbox:
    """A message's number is its position, from 1. In a list, it is known by its identity."""

    is_closed = False
    fetch: Callable[[], Awaitable[None]] | None = None
    """A server sets this, to get the messages that other processes have accepted."""
    meanwhile: tuple[Message, ...] = ()
    """These tell a resumed turn of the thread's turns that have passed it."""
    is_outdated = False
    """Those turns knew of no call that waited, so they may have made this turn's calls."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        """With a journal, its thread adds to this list."""
        self.read: dict[int, int | None] = {}
        """Each that an agent has read, with its place in the run's messages if that is known."""
        self.refused: dict[int, str] = {}
        """Each that a guard has dropped, with the reason."""
        self.waits: dict[anyio.CancelScope, int] = {}
        """Each has the number of messages that there were when it began."""
        self.guards: dict[int, Any] = {}
        """This has the middleware, by identity, that checks messages for all the run's agents."""

    def wake(self) -> None:
        """End the waits that a new message makes pointless."""
        for scope, count in self.waits.items():
            if count < len(self.messages):
                scope.cancel()

    @contextmanager
    def until_message(self) -> Iterator[None]:
        with anyio.CancelScope() as scope:
            self.waits[scope] = len(self.messages)
            try:
                yield
            finally:
                del self.waits[scope]

    def holds(self, message: Message) -> bool:
        return message.role == "user" and any(each is message for each in self.messages)

    def without_refused(self, messages: Iterable[Message]) -> list[Message]:
        refused = {id(self.messages[number - 1]) for number in self.refused}
        return [message for message in messages if id(message) not in refused]

    @property
    def unread(self) -> list[Message]:
        settled = self.read.keys() | self.refused.keys()
        return [each for number, each in enumerate(self.messages, 1) if number not in settled]

    def amend(self, result: Result[Any]) -> Result[Any]:
        """Returns the run's `result` with each message in its `messages` or its `unread`."""
        if not self.messages:
            return result
        has_answer = result.status in FINISHED
        return attrs.evolve(
            result,
            messages=self.merged(result.messages, has_answer=has_answer),
            transcript=self.merged(result.transcript, has_answer=has_answer),
            unread=self.unread,
        )

    def merged(self, messages: list[Message], *, has_answer: bool) -> list[Message]:
        """Returns `messages` with each one that has been read, once and before the answer."""
        merged, places = list(messages), {id(each): at for at, each in enumerate(messages)}
        held = {n: places[id(m)] for n, m in enumerate(self.messages, 1) if id(m) in places}
        end = len(merged) - (bool(merged) and (has_answer or merged[-1].interrupted))
        for number, place in sorted(self.read.items(), reverse=True):
            if number in held:
                end = min(end, held[number])
                continue
            # It stays between its neighbours, in the order in which they were sent.
            start = max((at + 1 for earlier, at in held.items() if earlier < number), default=0)
            at = end if place is None else min(max(place, start), end)
            while at < end and messages[at].role == "tool":  # a call keeps its results
                at += 1
            merged.insert(end := at, self.messages[number - 1])
        return self.without_refused(merged)
