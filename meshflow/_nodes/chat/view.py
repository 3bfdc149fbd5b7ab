"""A chat as its members and its moderator see it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from meshflow._data.marks import is_users
from meshflow._data.messages import Message
from meshflow._nodes import prompts
from meshflow._nodes.chat.parts import as_opening, joined
from meshflow._nodes.views import with_calls_as_text

_GO_ON = Message("user", prompts.GO_ON)


class Views:
    """Each reader's view of one chat. It is kept, so only what was said since is added to it."""

    def __init__(
        self, names: Iterable[str], history: Sequence[Message], messages: Sequence[Message]
    ) -> None:
        self._names = set(names)
        self._history = history
        self._messages = messages
        """The chat's own list, which grows."""
        self._seen: dict[str, list[Message]] = {}
        self._read: dict[str, int] = {}
        """How many of the messages are in each member's view."""
        self._lines: list[str] = []
        self._listed = [as_opening(Message("user", messages[0].content))]

    def for_turn_of(self, name: str) -> list[Message]:
        """The turn must be added to the messages before this is called again."""
        if name in self._seen:
            # These begin with its own last turn, so none merges with what it has seen.
            unread = self._messages[self._read[name] :]
        else:
            unread = [*self._history, as_opening(self._messages[0]), *self._messages[1:]]
        self._read[name] = len(self._messages)
        seen = self._seen.setdefault(name, [])
        seen += as_seen_among(self._names - {name}, unread)
        return seen

    def has_seen(self, name: str) -> bool:
        return name in self._seen

    def from_history(self, name: str, task: Message) -> str:
        """Returns the start of a member's first `task`, if the history's end was joined to that."""
        if not self._history:
            return ""
        own = [as_opening(self._messages[0]), *self._messages[1:]]
        return task.content.removesuffix(as_seen_among(self._names - {name}, own)[-1].content)

    def as_text(self) -> str:
        self._lines += map(_attributed, self._messages[len(self._lines) :])
        return "\n\n".join(self._lines)

    def as_messages(self) -> list[Message]:
        """The same text, with a `user` message for the task and for each turn."""
        self._listed += map(_as_heard, self._messages[len(self._listed) :])
        return self._listed


def as_seen_among(others: set[str], messages: Sequence[Message]) -> list[Message]:
    """The turns of `others` become what the user says, under their names.

    Roles are made to alternate, since many chat templates insist on it.
    """

    def is_heard(message: Message) -> bool:
        is_turn = message.role == "assistant" and not message.tool_calls
        return message.role == "user" or (is_turn and message.sender in others)

    if any(message.tool_calls and message.sender in others for message in messages):
        messages = list(with_calls_as_text(messages, lambda message: message.sender in others))
    seen: list[Message] = []
    for heard, group in itertools.groupby(messages, is_heard):
        if heard:
            seen += (joined([*map(_as_heard, part)]) for part in _apart_from_refusable(group))
            continue
        for message in group:
            if seen and seen[-1].role == message.role == "assistant":
                seen.append(_GO_ON)
            seen.append(message)
    return seen if seen[-1].role == "user" else [*seen, _GO_ON]


def _apart_from_refusable(heard: Iterable[Message]) -> list[list[Message]]:
    """A task is not joined to an earlier one that has files or got no reply.

    A provider may refuse that one, which can then be left out only if it stands alone.
    """
    parts: list[list[Message]] = [[]]
    has_files = False
    for message in heard:
        if is_users(message) and (has_files or (parts[-1] and is_users(parts[-1][-1]))):
            parts.append([])
            has_files = False
        parts[-1].append(message)
        has_files |= bool(message.files)
    return parts


def _as_heard(message: Message) -> Message:
    return message if message.role == "user" else Message("user", _attributed(message))


def _attributed(message: Message) -> str:
    return message.content if message.role == "user" else f"{message.sender}: {message.content}"
