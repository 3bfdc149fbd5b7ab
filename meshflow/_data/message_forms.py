"""Reading a message's dict that meshflow did not write."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from meshflow._data.files import PDF, UNKNOWN_TYPE, is_data_url, type_by_suffix
from meshflow._util import checks

# Where other libraries keep what a message says or does. To ignore one would be to lose that.
_ELSEWHERE = (
    *("text", "parts", "message", "images", "audio", "attachments", "image_url"),
    *("function_call", "toolCalls", "toolCallId", "toolInvocations", "tool_use_id"),
)
_ARGUMENTS_ELSEWHERE = ("args", "input", "parameters", "custom")
_NOT_CONTENT = re.compile(
    r"role|files|sender|name|opaque|type|status|metadata|timestamp|(.*_)?(id|at)|.*(Id|At)"
)


def as_stored(data: Mapping[str, Any]) -> dict[str, Any]:
    """`data`, with what it has of OpenAI's Chat form put in the stored form."""
    stored = dict(data)
    if isinstance(role := data.get("role"), str) and role.strip().lower() == "developer":
        stored["role"] = "system"
    for ours, theirs in (("call_id", "tool_call_id"), ("sender", "name"), ("content", "refusal")):
        if not data.get(ours) and data.get(theirs) is not None:
            stored[ours] = data[theirs]
    if isinstance(parts := stored.get("content"), list):
        read = [(part, _file(part)) for part in parts]
        stored["content"] = _text_of([part for part, file in read if file is None])
        if files := [file for _, file in read if file]:
            stored["files"] = files + checks.instance("files", data.get("files") or [], list)
    if isinstance(calls := data.get("tool_calls"), list):
        stored["tool_calls"] = [_call(c) if isinstance(c, Mapping) else c for c in calls]
    if isinstance(cited := data.get("citations"), list):  # other libraries use that key too
        stored["citations"] = [
            each for each in cited if isinstance(each, Mapping) and "url" in each
        ]
    elif cited is not None:
        del stored["citations"]
    for key in (*_ELSEWHERE, "refusal"):
        if _says_something(data.get(key)) and not _repeats(data[key], stored.get("content")):
            raise _lost("message", key)
    if "content" not in stored and not calls:  # then what it says must be under another key
        for key, value in data.items():
            if _says_something(value) and not _NOT_CONTENT.fullmatch(str(key)):
                raise _lost("message", key)
    return stored


def _call(call: Mapping[str, Any]) -> Mapping[str, Any]:
    if isinstance(function := call.get("function"), Mapping):
        call = {**function, **call}
    if isinstance(call.get("arguments"), Mapping):  # as Ollama writes them
        call = {**call, "arguments": json.dumps(dict(call["arguments"]), ensure_ascii=False)}
    for key in _ARGUMENTS_ELSEWHERE:
        if call.get(key) and call.get("arguments") is None:
            raise _lost("tool call", key)
    return call


def _file(part: object) -> dict[str, Any] | None:
    """The stored form of a part's file, if it has one in the form of Chat or of Responses."""
    match part:
        case {"type": "file", "file": {**fields}}:
            return _file({**fields, "type": "input_file"})
        case {"type": "image_url" | "input_image", "image_url": {"url": str(url)} | str(url)}:
            return {"media_type": "" if is_data_url(url) else _image_type(url), "url": url}
        case {"type": "input_file", "file_url": str(url), **fields} if url:
            return _document("url", url, fields.get("filename"))
        case {"type": "input_file", "file_data": str(data), **fields}:
            return _document("data", data, fields.get("filename"))
        case {"type": "input_file" | "input_image", "file_id": str()}:
            raise ValueError("a 'file_id' means something only to its provider: give the data")
    return None


def _image_type(url: str) -> str:
    """No protocol sends the type of an image at a URL, so any will do where the URL has none."""
    guess = type_by_suffix(urlsplit(url).path) or ""
    return guess if guess.startswith("image/") else "image/jpeg"


def _document(key: str, source: str, filename: Any) -> dict[str, Any]:
    name = checks.instance("filename", filename or "", str)
    if is_data_url(source):
        return {"media_type": "", "name": name, "url": source}  # the URL has the type
    path = name or (urlsplit(source).path if key == "url" else "")
    otherwise = UNKNOWN_TYPE if name and key == "data" else PDF  # its bytes will tell
    return {"media_type": type_by_suffix(path) or otherwise, "name": name, key: source}


def _text_of(parts: list[Any]) -> str:
    texts = []
    for part in parts:
        match part:
            case {"type": "text" | "input_text" | "output_text", "text": str(text)} | {
                "type": "refusal",
                "refusal": str(text),
            }:
                texts.append(text)
            case {"type": str(kind)} if kind != "text":
                raise ValueError(f"content has a part of type {kind!r} that cannot be read")
            case _:
                raise ValueError("content must be a string, or a list of parts with type and text")
    return "\n".join(texts)


def _says_something(value: object) -> bool:
    return isinstance(value, str | list | dict) and bool(value)


def _repeats(value: object, content: object) -> bool:
    if isinstance(value, list):  # a part with only a type, such as `step-start`, says nothing
        value = [part for part in value if not isinstance(part, dict) or list(part) != ["type"]]
    with suppress(ValueError):
        return (_text_of(value) if isinstance(value, list) else value) == content
    return False


def _lost(what: str, key: str) -> ValueError:
    return ValueError(
        f"this {what}'s {key!r} would be lost: give it in the form of to_dict() or of OpenAI's "
        "Chat API, with only text, images, files and function calls"
    )
