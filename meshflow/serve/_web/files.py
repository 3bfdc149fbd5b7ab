"""Files between a client and a server: only bytes come in, and only summaries go out."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import attrs

from meshflow._data.files import File, is_data_url, likeliest_type
from meshflow._data.marks import shown_message
from meshflow._data.messages import Message

_NO_URLS = "a client cannot give a file by URL; send its bytes in base64"
_URL_FIELD = re.compile(r"(image|file|document|audio|video)_url")


def client_file(data: object) -> File:
    """Read the form of `File.to_dict()`. As browsers give `data:` URLs, `data` may be one too."""
    if not isinstance(data, dict):
        raise ValueError("a file must be an object with `media_type` and base64 `data`")
    if data.get("url") and not _is_inline(data["url"]):
        raise ValueError(_NO_URLS)
    if not data.get("url"):
        if data.get("data") is None:
            raise ValueError("a file needs its bytes, as base64 `data`")
        if _is_inline(data["data"]):
            data = {**data, "url": data["data"], "data": None}
    stated = data.get("media_type") or (data.get("url") or "").partition(",")[0].partition(":")[2]
    media_type = likeliest_type(stated, str(data.get("name") or ""))
    if not media_type:
        raise ValueError("a file needs a `media_type`, such as 'image/png'")
    return File.from_dict({**data, "media_type": media_type})


def history_message(data: dict[str, Any]) -> Message:
    """Read one message of a client's history, which `served_message` may have written."""
    entries: list[Any] = []
    if isinstance(data.get("files"), list):
        entries, data = data["files"], {**data, "files": []}
    message = Message.from_dict(data)
    opaque: list[dict[str, Any]] = []
    _collect_objects(message.opaque, opaque)
    if any(file.url for file in message.files) or any(map(_names_a_url, opaque)):
        raise ValueError(_NO_URLS)
    if any(map(_is_system_message_or_file_id, opaque)):
        raise ValueError("opaque data cannot hold a system message or a provider's file id")
    if not entries:
        return message
    files = [client_file(entry) for entry in entries if not _is_summary(entry)]
    content = with_notes(message.content, entries)
    return attrs.evolve(message, content=content, files=[*message.files, *files])


def served_message(message: Message) -> dict[str, Any]:
    """`opaque` may hold what middleware has masked or a guard has refused, so it stays here."""
    shown, files = shown_message(message)
    return shown.to_dict() | {"files": files} if files else shown.to_dict()


def without_opaque(stored: dict[str, Any]) -> dict[str, Any]:
    """A summary or a `done` that the first release stored, whose `messages` still had it."""
    for message in stored.get("messages", ()):
        for each in (message, *message.get("tool_calls", ())):
            each["opaque"] = {}
    return stored


def with_notes(text: str, entries: Iterable[Any]) -> str:
    """`text`, and a line that tells the model of each file that came back as only its summary."""
    notes = [
        f"[The file {entry['name']!r} ({entry['media_type']}) was here, but is no longer available]"
        for entry in entries
        if _is_summary(entry)
    ]
    return "\n".join(filter(None, [text, *notes]))


def _is_summary(entry: object) -> bool:
    # Any other key may hold what the client meant to send, and so calls for a refusal.
    return isinstance(entry, dict) and entry.keys() == {"name", "media_type", "size"}


def _is_inline(url: object) -> bool:
    return isinstance(url, str) and is_data_url(url)


def _collect_objects(value: object, found: list[dict[str, Any]]) -> None:
    if isinstance(value, dict):
        found.append(value)
        value = list(value.values())
    for item in value if isinstance(value, list) else ():
        _collect_objects(item, found)


def _names_a_url(part: dict[str, Any]) -> bool:
    """Whether `part` gives a file by URL, in a form that a provider would fetch.

    Opaque data goes to the provider as it is. Other URLs, such as those of citations, are not
    fetched, and belong to an honest history.
    """
    for key, value in part.items():
        url = value.get("url") if isinstance(value, dict) else value
        is_source = key == "source" and isinstance(value, dict)
        if (is_source or _URL_FIELD.fullmatch(key)) and url and not _is_inline(url):
            return True
    return False


def _is_system_message_or_file_id(part: dict[str, Any]) -> bool:
    """Whether `part` is a system message, or a file that would be read with the server's key.

    The file ids in citations and in results are allowed, since the provider does not read those.
    """
    match part:
        case {"role": "system" | "developer"}:
            return True
        case {"type": "file" | "input_file" | "input_image", "file_id": str()}:
            return True
    return False
