"""A chat as one of its members sees it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from meshflow._data.messages import Message
from meshflow._nodes import prompts
from meshflow._nodes.views import with_calls_as_text

_GO_ON = Message("user", prompts.GO_ON)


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
            said = list(group)
            files = [file for message in said for file in message.files]
            seen.append(Message("user", "\n\n".join(map(attributed, said)), files=files))
            continue
        for message in group:
            if seen and seen[-1].role == message.role == "assistant":
                seen.append(_GO_ON)
            seen.append(message)
    return seen if seen[-1].role == "user" else [*seen, _GO_ON]


def attributed(message: Message) -> str:
    return message.content if message.role == "user" else f"{message.sender}: {message.content}"
