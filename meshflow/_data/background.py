"""The two messages of a background call: one that says it has started, and one with its result."""

from __future__ import annotations

from meshflow._data.marks import mark_of, marked, shown_call, shown_message, with_shown
from meshflow._data.messages import Message, ToolCall
from meshflow._data.notes import as_lines, outcome_of
from meshflow._data.pairing import tool_message


def started_message(call: ToolCall) -> Message:
    text = (
        f"The call has started in the background, with the id {call.id}. Its result will come in a "
        "later message. Go on with other work, or reply without a call to wait for it."
    )
    return tool_message(call, text, failed=False)


def result_message(call: ToolCall, result: Message) -> Message:
    """No provider takes a call's second result, so this is a user message with the call's id."""

    def text(name: str, result: Message) -> str:
        heading = f"[From the background call {call.id}, and not from the user]"
        return as_lines([heading, outcome_of(name, result)])

    message = Message(
        "user", text(call.name, result), call_id=call.id, failed=result.failed, files=result.files
    )
    message = marked(message, "shown_files", mark_of(result, "shown_files"))
    return with_shown(message, content=text(shown_call(call).name, shown_message(result)[0]))
