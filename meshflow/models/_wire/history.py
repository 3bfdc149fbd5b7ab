"""Making a conversation acceptable to a server that did not write all of it. No I/O.

Servers check the whole history, and refuse all of it for the sake of one message. So a request gets
a mended copy, and each protocol only has to translate that. The same history always gives the same
copy, or the provider's prompt cache would miss.
"""

from __future__ import annotations

import hashlib
import itertools
import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import msgspec

from meshflow._data.marks import mark_of
from meshflow._data.messages import Message, ToolCall
from meshflow._data.pairing import paired
from meshflow.models._wire.files import files_in
from meshflow.models._wire.parser import REASONING_RESTARTS, count_values

THINKING = ("thinking", "redacted_thinking")

# What stands in where a server demands a message.
NOTHING = "(empty)"
_NO_REPLY = Message("assistant", "(interrupted)")
_GO_ON = Message("user", "Continue.")
_AWAITING_FILES = Message("assistant", "(waiting for the files)")

_FILES_OF_RESULTS = "These are the files of the tool results above, in order."


def for_server(
    messages: Sequence[Message],
    provider: str,
    *,
    call_id: str = r".+",
    any_order: bool = False,
    drop_signed_reasoning: bool = False,
    files_in_results: bool = False,
) -> list[Message]:
    """`messages` as a server will take them. Each keeps only the opaque data of `provider`.

    Args:
        call_id: A pattern for the ids of tool calls that the server takes.
        any_order: The server needs neither alternating roles nor a single system message.
        drop_signed_reasoning: The server has refused the signed reasoning in this history.
        files_in_results: The server takes images and PDFs in a tool's result.
    """
    has_files = any(message.files for message in messages)
    mended = _with_own_opaque(paired(messages), provider, drop_signed_reasoning)
    mended = [m for m in mended if not _is_empty(m, provider, is_last=m is mended[-1])]
    mended = list(_with_valid_calls(mended, call_id))
    if not any_order:
        mended = list(_alternating(_with_one_system_message(mended)))
    elif any(message.opaque for message in mended):
        mended = list(_with_thinking_first(mended, provider))
    if has_files and not files_in_results:
        mended = list(_with_files_after_results(mended, any_order))
    return mended


def _with_files_after_results(messages: list[Message], any_order: bool) -> Iterator[Message]:
    """Move the files of tool results into a user message.

    That message follows the last result of a reply, since servers allow nothing between results.
    """
    for role, grouped in itertools.groupby(messages, lambda message: message.role):
        group = list(grouped)
        if role != "tool" or not (files := files_in(group)):
            yield from group
            continue
        yield from map(_with_note_for_files, group)
        if not any_order:
            yield _AWAITING_FILES
        yield Message("user", _FILES_OF_RESULTS, files=files)


def _with_note_for_files(result: Message) -> Message:
    if not (count := len(result.files)):
        return result
    note = "(1 file follows)" if count == 1 else f"({count} files follow)"
    content = f"{result.content}\n{note}" if result.content.strip() else note
    return attrs.evolve(result, content=content, files=())


def _with_own_opaque(messages: list[Message], provider: str, drop_signed: bool) -> list[Message]:
    """Keep only the opaque data of `provider`, without reasoning that an earlier request dropped.

    A signature is valid only after the messages that the model saw when it wrote it. So sending the
    old reasoning again would make the server refuse the newer reasoning too.
    """
    changed = []
    for message in reversed(messages):
        fields, asked = dict(kept(message.opaque, provider)), mark_of(message, "asked")
        restarts = bool(fields.pop(REASONING_RESTARTS, False))
        if drop_signed:
            blocks = parts_of(message, provider, "content")
            blocks = [block for block in blocks if block.get("type") not in THINKING]
            fields = {"content": blocks} if blocks else {}
            calls = [attrs.evolve(call, opaque={}) for call in message.tool_calls]
            message = attrs.evolve(message, tool_calls=calls)
        if message.opaque:
            message = attrs.evolve(message, opaque={provider: fields} if fields else {})
        changed.append(message)
        if fields and isinstance(asked, str):  # its signature holds only after that
            changed.append(Message("user", asked))
        drop_signed |= restarts
    return changed[::-1]


def _is_empty(message: Message, provider: str, *, is_last: bool) -> bool:
    if message.role in ("user", "tool") or message.tool_calls or message.content.strip():
        return False
    # With no text, a reply may still sum up the conversation, or be one that is to be resumed.
    parts = parts_of(message, provider, "content") + parts_of(message, provider, "output")
    return not any(is_last or part.get("type") == "compaction" for part in parts)


def _with_valid_calls(messages: list[Message], id_pattern: str) -> Iterator[Message]:
    """Mends broken arguments, invented names, and ids that repeat or have another's shape."""
    taken: set[str] = set()
    unanswered: deque[str] = deque()
    for message in messages:
        if message.role == "tool":
            id = unanswered.popleft()
            yield message if id == message.call_id else attrs.evolve(message, call_id=id)
            continue
        calls = []
        for call in message.tool_calls:
            id = call.id
            if id in taken or not re.fullmatch(id_pattern, id):
                # Nine letters and digits is the one shape that everybody accepts.
                id = hashlib.sha256(f"{len(taken)}{id!a}".encode()).hexdigest()[:9]
            taken.add(id)
            unanswered.append(id)
            name = re.sub(r"[^A-Za-z0-9_-]", "_", call.name)[:64] or "_"
            calls.append(attrs.evolve(call, id=id, name=name, arguments=_arguments(call)))
        yield attrs.evolve(message, tool_calls=calls) if calls else message


def _with_one_system_message(messages: list[Message]) -> list[Message]:
    system = [message for message in messages if message.role == "system"]
    rest = [message for message in messages if message.role != "system"]
    return [_merged(system), *rest] if system else rest


def _alternating(messages: list[Message]) -> Iterator[Message]:
    """The user speaks first, and each later turn of the user's follows a reply with no calls."""
    before = "system"
    for role, grouped in itertools.groupby(messages, lambda message: message.role):
        group = list(grouped)
        if (before, role) == ("system", "assistant"):
            yield Message("user", NOTHING)
        elif (before, role) == ("tool", "user"):
            yield _NO_REPLY
        if role == "tool":
            yield from group
        elif role == "assistant" and any(message.opaque for message in group):
            yield group[0]  # opaque data fits a reply only as it was, so these are not merged
            for message in group[1:]:
                yield from (_GO_ON, message)
        else:
            yield _merged(group)
        before = role


def _with_thinking_first(messages: list[Message], provider: str) -> Iterator[Message]:
    """Anthropic joins a note to the reply after it, and then refuses that its thinking is late."""
    before = _GO_ON
    for message in messages:
        thinks = any(p.get("type") in THINKING for p in parts_of(message, provider, "content"))
        if thinks and before.role == "assistant" and not before.opaque:
            yield _GO_ON
        yield (before := message)


def _merged(group: list[Message]) -> Message:
    """Join messages of one role. Only the last can have calls, since results follow each call."""
    if len(group) == 1:
        return group[0]
    texts = (message.content for message in group if message.content.strip())
    return attrs.evolve(group[-1], content="\n\n".join(texts), files=files_in(group))


def _arguments(call: ToolCall) -> str:
    try:
        # Unlike the standard library, msgspec refuses NaN, as servers do.
        count_values(msgspec.json.decode(call.arguments, type=dict))
    except (ValueError, msgspec.DecodeError, RecursionError):
        return "{}"
    return call.arguments


def result_text(message: Message) -> str:
    """A tool's result, for a protocol that has no way to mark a failure."""
    return f"Error: {message.content}" if message.failed else message.content


def kept(opaque: Mapping[str, Any], provider: str) -> dict[str, Any]:
    """What `provider` left with a message or a call."""
    fields = opaque.get(provider)
    return fields if isinstance(fields, dict) else {}


def parts_of(message: Message, provider: str, field: str) -> list[dict[str, Any]]:
    """The blocks or items that `provider` left with a reply."""
    parts = kept(message.opaque, provider).get(field)
    return [part for part in parts if isinstance(part, dict)] if isinstance(parts, list) else []


def replayed(
    parts: list[dict[str, Any]], call_type: str, calls: list[dict[str, Any]]
) -> list[dict[str, Any]] | None:
    """A reply's own `parts`, with `calls` in the places of its calls, if they still fit."""
    if sum(part.get("type") == call_type for part in parts) != len(calls):
        return None
    remaining = iter(calls)
    return [part | next(remaining) if part.get("type") == call_type else part for part in parts]
