"""Notes: how a conversation is told of tool calls that its messages do not hold."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence

import attrs

from meshflow._data.citations import Citation, shifted
from meshflow._data.marks import mark_of, marked, shown_call, shown_message, with_shown
from meshflow._data.messages import Message, ToolCall

RESULT_CHARACTERS = 400
"""How much of a result a note keeps."""

_BETWEEN = "\n\n"
_HEADING = "[A note of a tool call that was made earlier in this turn]"
_REPLACED = "[A note of a tool call that was made for a turn which the user has since replaced]"


@attrs.frozen
class MadeCall:
    """A tool call that began. Without a `result`, nobody knows whether it acted."""

    caller: str
    request: ToolCall
    result: Message | None


def with_notes(
    messages: list[Message], calls: Iterable[MadeCall], name: str, *, has_answer: bool
) -> list[Message]:
    """`messages`, with a note before the answer for each of `calls` that they do not hold.

    The notes are the last speaker's, or with no speaker those of the node `name`.
    """
    held = {call.id for message in messages for call in message.tool_calls}
    if not (missing := [call for call in calls if call.request.id not in held]):
        return messages
    speaker = next((m.sender for m in reversed(messages) if m.role == "assistant"), name)
    end = len(messages) - (bool(messages) and (has_answer or messages[-1].interrupted))
    return [*messages[:end], *(note_of(call, speaker) for call in missing), *messages[end:]]


def note_of(call: MadeCall, sender: str) -> Message:
    result = call.result and shown_message(call.result)[0]
    text, shown = (
        as_lines([_HEADING, *told(each, RESULT_CHARACTERS)])
        for each in (call, MadeCall(call.caller, shown_call(call.request), result))
    )
    note = marked(Message("assistant", text, sender), "note", call.request.id)
    return with_shown(note, content=shown)


def as_replaced(note: Message, sender: str) -> Message:
    """Returns `note` as it stays in a thread after its turn has left the history."""
    text = "\n".join([_REPLACED, *note.content.splitlines()[1:]])
    return marked(Message("assistant", text, sender), "note", noted_id(note))


def noted_id(message: Message) -> str | None:
    """The id of the call that `message` is a note of, if it is one."""
    call_id: str | None = mark_of(message, "note")
    return call_id


def is_note(message: Message) -> bool:
    """Also for one that a client has sent back, which has lost its mark."""
    return message.role == "assistant" and message.content.startswith("[A note of a tool call")


def without_notes(messages: Iterable[Message]) -> list[Message]:
    return [message for message in messages if noted_id(message) is None]


def told(call: MadeCall, limit: int | None = None) -> Iterator[str]:
    """A line for the call and one for its result, which is cut to `limit` characters."""
    name, result = call.request.name, call.result
    yield f"{call.caller} called {name} with {call.request.arguments}"
    if result is None:
        yield f"{name} was interrupted before it had a result; it may have had some effect"
        return
    yield outcome_of(name, result, limit)


def outcome_of(name: str, result: Message, limit: int | None = None) -> str:
    text, outcome = result.content[:limit], "failed" if result.failed else "returned"
    rest = (
        f" and {left_out:,} more characters"
        if (left_out := len(result.content) - len(text))
        else ""
    )
    return f"{name} {outcome}: {quoted(text)}{rest}"


def as_lines(parts: Sequence[str]) -> str:
    """Each part is one line, so that no tool's result can pass for a label or for the user."""
    return "\n".join(" ".join(part.splitlines()) for part in parts)


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def labelled(outputs: Iterable[tuple[str, str]]) -> str:
    """Several nodes' texts as one, each under its node's name."""
    return _BETWEEN.join(f"[{name}]\n{output}" for name, output in outputs)


def labelled_answers(
    answers: Iterable[tuple[str, str, Sequence[Citation]]],
) -> tuple[str, list[Citation]]:
    """Returns the `labelled` text, and each answer's citations with offsets into that."""
    parts, citations, length = [], list[Citation](), 0
    for name, output, cited in answers:
        parts.append(part := labelled([(name, output)]))
        citations += shifted(cited, length + len(part) - len(output))
        length += len(part) + len(_BETWEEN)
    return _BETWEEN.join(parts), citations
