"""One agent reads the messages that are sent to its run, each before its next request."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NoReturn

from meshflow._data.errors import Blocked
from meshflow._data.messages import Message
from meshflow._data.sent import about_message
from meshflow._engine.open_node import OpenNode
from meshflow._steps.settings import NodeContext, ProceedWithModel
from meshflow.models._base import Emit, Reply, Request


class Dropped(Blocked):
    """Middleware has refused a message, so the agent makes its request again without that."""


class Listener:
    """A message counts as read once a request with it has passed the agent's middleware.

    `given` is what the agent was handed to go on from, which may hold some of the messages already.
    """

    __slots__ = ("_count", "_ctx", "_given", "_inbox", "_key", "_new", "_node", "_resumed_at")

    def __init__(self, ctx: NodeContext, node: OpenNode, given: Sequence[Message]) -> None:
        self._ctx = ctx
        self._inbox = ctx.inbox
        self._node = node
        self._given = given
        self._count = 0
        """It has read or passed over this many."""
        self._new: dict[int, Message] = {}
        """These are in the request that is on its way through the middleware."""
        self._key = ""
        self._resumed_at: int | None = None
        """The agent had this many messages of its own at its first request in this attempt."""

    def _news(self) -> dict[int, Message]:
        inbox = self._inbox
        if self._count == len(inbox.messages) or not self._ctx.settings.reads_messages:
            return {}
        later = enumerate(inbox.messages[self._count :], self._count + 1)
        return {number: message for number, message in later if number not in inbox.refused}

    async def has_news(self) -> bool:
        if self._inbox.fetch is not None:
            await self._inbox.fetch()
        return self.has_unread

    @property
    def has_unread(self) -> bool:
        """Like `has_news`, but of the messages that this process knows of."""
        return bool(self._news())

    # For its tool calls

    async def is_behind(self) -> bool:
        """Returns whether the user has said something that the latest reply did not know of."""
        is_outdated = self._inbox.is_outdated and self._resumed_at is None
        return await self.has_news() or is_outdated

    def until_news(self) -> AbstractContextManager[None]:
        return self._inbox.until_message() if self._ctx.settings.reads_messages else nullcontext()

    # For its replies

    def replay(self, reply: int) -> None:
        """Read again what was read for a saved reply."""
        if saved := self._ctx.recorder.get(_key(reply)):
            self._read(saved["read"], replayed=True)

    def was_read_for(self, reply: int) -> bool:
        return bool((self._ctx.recorder.get(_key(reply)) or {}).get("read"))

    def take(self, reply: int) -> tuple[Message, ...]:
        """Returns the messages that the next request is the first to have."""
        self._new, self._key = self._news(), _key(reply)
        if self._resumed_at is None:
            self._resumed_at = len(self._ctx.messages)
        return tuple(self._new.values())

    def forget(self, reply: int) -> None:
        """There will be no such reply after all."""
        if self.was_read_for(reply):
            self._ctx.recorder.put(_key(reply), {"read": []})

    def conversation(self, opening: tuple[Message, ...]) -> tuple[Message, ...]:
        """Returns the messages of the next request."""
        inbox, own = self._inbox, self._ctx.messages[1:]
        if inbox.meanwhile and self._resumed_at and self._ctx.settings.reads_messages:
            own[self._resumed_at - 1 : self._resumed_at - 1] = inbox.meanwhile
        if not inbox.messages:
            return (*opening, *own)
        return tuple(inbox.without_refused([*opening, *own, *self._not_given(self._new.values())]))

    @property
    def sent(self) -> tuple[Message, ...]:
        """These are the messages in the next request, new or not."""
        inbox = self._inbox
        return tuple(inbox.without_refused(inbox.messages[: max(self._new, default=self._count)]))

    async def accept(self) -> None:
        """The request has passed, so its new messages are read."""
        numbers, self._new = [n for n in self._new if n not in self._inbox.refused], {}
        if numbers:
            recorder = self._ctx.recorder
            saved = (recorder.get(self._key) or {}).get("read", ())
            recorder.put(self._key, {"read": [*(n for n in saved if n <= self._count), *numbers]})
            self._read(numbers)
            await self.has_news()  # a store learns from this that they are no longer unread
            await self._ctx.pace()

    async def model(
        self, ctx: object, request: Request, emit: Emit, proceed: ProceedWithModel
    ) -> Reply:
        """The listener is the innermost middleware of a request that has new messages."""
        await self.accept()
        return await proceed(request, emit)

    def refuse(self, message: Message, reason: str) -> NoReturn:
        numbers = [number for number, each in self._new.items() if each == message]
        if not numbers:
            raise ValueError("only one of new_messages can be refused")
        for number in numbers:
            self._ctx.refuse_message(number, reason)
        raise Dropped(reason)

    def _read(self, numbers: Sequence[int], **metadata: object) -> None:
        ctx, messages = self._ctx, [self._inbox.messages[number - 1] for number in numbers]
        for number, message in zip(numbers, messages, strict=True):
            ctx.note_read(number)
            self._node.send("message", message.content, about_message(number, message) | metadata)
        ctx.messages.extend(self._not_given(messages))
        self._count = max(numbers, default=self._count)

    def _not_given(self, messages: Iterable[Message]) -> list[Message]:
        given = set(map(id, self._given))
        return [message for message in messages if id(message) not in given]


def _key(reply: int) -> str:
    return f"reply {reply} / inbox"
