"""What a remote agent is sent, as the parts of a message, and what a person is asked for it."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any

from meshflow._data.files import File, mention
from meshflow._data.marks import is_users, shown_message
from meshflow._data.messages import Message
from meshflow._data.notes import RESULT_CHARACTERS, MadeCall, as_lines, quoted, told
from meshflow._nodes.remote.task import words_of
from meshflow._nodes.remote.wire import Said

Parts = list[dict[str, Any]]


def as_shown(message: Message) -> Message:
    """Another server gets a history's tool calls as readers do, and not as a model does."""
    return message if is_users(message) else shown_message(message)[0]


def task_parts(conversation: Sequence[Message], new: int) -> tuple[str, Parts]:
    """Returns the text of the user's last `new` messages, and the parts of a task that has them.

    The rest goes with them as text, since a server need not remember a conversation.
    """
    users = [position for position, message in enumerate(conversation) if message.role == "user"]
    latest = users[-new:]
    text = "\n\n".join(filter(None, (conversation[position].content for position in latest)))
    files = [file for position in latest for file in conversation[position].files]
    whole = text
    if earlier := [each for position, each in enumerate(conversation) if position not in latest]:
        so_far = as_lines(["[The conversation so far]", *_lines(earlier)])
        whole = f"{so_far}\n\n[The user's new message]\n{text}"
    return text, [*[{"text": whole}] * bool(whole or not files), *map(_file_part, files)]


def _lines(messages: Sequence[Message]) -> Iterator[str]:
    results = {message.call_id: message for message in messages if message.role == "tool"}
    for message in (message for message in messages if message.role != "tool"):
        sender = message.sender or message.role
        if message.content:
            verb = "began to say" if message.interrupted else "said"
            yield f"{sender} {verb}: {quoted(message.content)}"
        yield from (f"{sender} sent {mention(file)}" for file in message.files)
        for call in message.tool_calls:
            yield from told(MadeCall(sender, call, results.get(call.id)), RESULT_CHARACTERS)


def _file_part(file: File) -> dict[str, Any]:
    content = {"url": file.url} if file.url else {"raw": file.to_dict()["data"]}
    return content | {"mediaType": file.media_type, "filename": file.name}


def question_of(status: Said) -> dict[str, Any]:
    """The `question` is the status's text. Beside any text, its data is passed on as it is."""
    parts = status.parts or []
    data = [part.data for part in parts if part.text is None and part.data is not None]
    words = words_of(Said(parts=[part for part in parts if part.data is None]))
    question: dict[str, Any] = {"question": words or words_of(status) or "More input is needed."}
    question |= {"data": data[0] if len(data) == 1 else data} if data else {}
    return question | ({"message_id": status.message_id[:200]} if status.message_id else {})


def answer_parts(answer: object) -> Parts:
    """Many servers read only text, so any other answer goes as both."""
    if isinstance(answer, str):
        return [{"text": answer}]
    text = ("no", "yes")[answer] if isinstance(answer, bool) else json.dumps(answer)
    return [{"text": text}, *[{"data": answer}] * (answer is not None)]
