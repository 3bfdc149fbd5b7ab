"""Mending a conversation whose tool calls and results do not pair up."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable

import attrs

from meshflow._data.marks import mark_of, shown_call, with_shown
from meshflow._data.messages import Message, ToolCall
from meshflow._util.surrogates import fix_surrogates

NOT_STARTED = "cancelled before it started"
NO_RESULT = "The call was interrupted, and has no result. It may have had some effect."


def edit_notice(call: ToolCall) -> str:
    return mark_of(call, "edited") or ""


def tool_message(call: ToolCall, content: str, *, failed: bool) -> Message:
    content = fix_surrogates(edit_notice(call) + content)
    message = Message("tool", content, call.name, call_id=call.id, failed=failed)
    return with_shown(message, sender=shown_call(call).name) if call.opaque else message


def paired(messages: Iterable[Message]) -> list[Message]:
    """Each call is followed by its result, or by a failed one. A result with no call is dropped."""
    mended: list[Message] = []
    places: dict[str, deque[int]] = {}  # where the results with each id belong
    for message in messages:
        if message.role == "tool":
            if waiting := places.get(message.call_id):
                place = waiting.popleft()
                if not message.sender:
                    message = attrs.evolve(message, sender=mended[place].sender)
                mended[place] = message
            continue
        mended.append(message)
        places |= {call.id: deque() for call in message.tool_calls}
        for call in message.tool_calls:
            places[call.id].append(len(mended))
            mended.append(Message("tool", NO_RESULT, call.name, call_id=call.id, failed=True))
    return mended
