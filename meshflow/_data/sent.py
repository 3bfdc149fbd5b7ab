"""What may be sent to a run at work."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from meshflow._data.errors import InboxFull
from meshflow._data.files import File
from meshflow._data.marks import shown_message
from meshflow._data.messages import Message
from meshflow._util import checks

MAX_UNREAD = 100
INBOX_FULL = f"the run has {MAX_UNREAD} unread messages; send this one when it has fewer"


def sent_message(text: str, files: Iterable[File]) -> Message:
    message = Message("user", checks.instance("text", text, str), files=files)
    if not (text.strip() or message.files):
        raise ValueError("without files, a message's text must not be blank")
    return message


def require_room(unread: int) -> None:
    if unread >= MAX_UNREAD:
        raise InboxFull(INBOX_FULL)


def about_message(number: int, message: Message) -> dict[str, Any]:
    """Returns the metadata of its `message` chunk."""
    return {"number": number} | ({"files": shown_message(message)[1]} if message.files else {})
