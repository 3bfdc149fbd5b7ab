"""Files between a client and a server: only bytes come in, and only summaries go out."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

import attrs

from meshflow._data.files import (
    UNKNOWN_TYPE,
    File,
    UnusableFile,
    identified,
    is_data_url,
    likeliest_type,
    type_by_suffix,
)
from meshflow._data.messages import Message

T = TypeVar("T")

Forgiven = type[Exception] | tuple[()]
"""The error for which a file becomes a note. In a task, none is."""

SHED = "[left out, as too large for the server]"
"""It stands in for the bytes of a file that `Shedder` has dropped from a body."""

_NO_URLS = "a client cannot give a file by URL; send its bytes in base64"
_URL_FIELD = re.compile(r"(image|file|document|audio|video)_url")


class TooLarge(UnusableFile):
    pass


def require_whole(source: object, name: object) -> None:
    """Refuse a part from which the server has dropped the bytes, to fit the body into its limit."""
    if SHED in str(source):
        raise TooLarge(
            f"the file{_named(name)} is larger than the server takes; send a smaller one"
        )


def _named(name: object) -> str:
    return f" {name[:100]!r}" if name and isinstance(name, str) else ""


def client_file(data: object) -> File:
    """Read the form of `File.to_dict()`. As browsers give `data:` URLs, `data` may be one too."""
    if not isinstance(data, dict):
        raise ValueError("a file must be an object with `media_type` and base64 `data`")
    require_whole(data.get("url") or data.get("data"), data.get("name"))
    if data.get("url") and not _is_inline(data["url"]):
        raise ValueError(_NO_URLS)
    if not data.get("url"):
        if data.get("data") is None:
            raise ValueError("a file needs its bytes, as base64 `data`")
        if _is_inline(data["data"]):
            data = {**data, "url": data["data"], "data": None}
    stated = data.get("media_type") or (data.get("url") or "").partition(",")[0].partition(":")[2]
    media_type = likeliest_type(stated, str(data.get("name") or ""))
    return _typed(File.from_dict({**data, "media_type": media_type}))


def _typed(file: File) -> File:
    """As `File.from_path` does, this takes a file of no known type for a text."""
    if file.media_type != UNKNOWN_TYPE:
        return file
    kind = type_by_suffix(file.name) or identified(file).media_type
    is_binary = kind != UNKNOWN_TYPE or b"\0" in file.data
    return File(file.data, kind if is_binary else "text/plain", name=file.name)


def read_or_note(read: Callable[[], T], name: object, forgiven: Forgiven) -> T | str:
    """What `read` gives, or a note for the model if it raises the `forgiven` error.

    A client sends its whole history each time, so one bad part in that would fail every turn.
    """
    try:
        return read()
    except forgiven:
        return f"[The file{_named(name)} was here, but could not be read]"


def user_content(parts: Iterable[str | File]) -> tuple[str, list[File]]:
    """The text and the files among a message's parts."""
    parts = list(parts)
    text = "\n".join(part for part in parts if isinstance(part, str))
    return text, [part for part in parts if isinstance(part, File)]


def history_message(data: dict[str, Any], forgiven: Forgiven) -> Message:
    """Read one message of a client's history, which `served_message` may have written."""
    if isinstance(parts := data.get("content"), list):
        data = {**data, "content": [_part_or_note(part, forgiven) for part in parts]}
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
    if not (entries or message.files):
        return message
    content, files = user_content(
        [
            *filter(None, [with_notes(message.content, entries)]),
            *(read_or_note(partial(_typed, file), file.name, forgiven) for file in message.files),
            *(
                read_or_note(partial(client_file, entry), _name_in(entry), forgiven)
                for entry in entries
                if not is_summary(entry)
            ),
        ]
    )
    return attrs.evolve(message, content=content, files=files)


def _part_or_note(part: object, forgiven: Forgiven) -> object:
    """For a part in the form of OpenAI's Chat API."""

    def check() -> None:
        require_whole(part, _name_in(part))
        if any(file.url for file in Message.from_dict({"role": "user", "content": [part]}).files):
            raise ValueError(_NO_URLS)

    match part:
        case {"type": "text"}:
            return part
    note = read_or_note(check, _name_in(part), forgiven)
    return part if note is None else {"type": "text", "text": note}


def _name_in(entry: object) -> object:
    match entry:
        case {"name": name} | {"filename": name} | {"file": {"filename": name}}:
            return name
    return None


def with_notes(text: str, entries: Iterable[Any]) -> str:
    """`text`, and a line that tells the model of each file that came back as only its summary."""
    notes = [
        f"[The file {entry['name']!r} ({entry['media_type']}) was here, but is no longer available]"
        for entry in entries
        if is_summary(entry)
    ]
    return "\n".join(filter(None, [text, *notes]))


def is_summary(entry: object) -> bool:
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
        if key in ("fileData", "file_data") and isinstance(value, dict):  # Gemini's
            return True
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
