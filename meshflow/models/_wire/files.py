"""Checking and encoding the files of a request, for any protocol. No I/O."""

from __future__ import annotations

import base64
import json
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any
from urllib.parse import urlsplit

import attrs

from meshflow._data.errors import ModelError
from meshflow._data.files import (
    PDF,
    File,
    as_base64,
    has_text,
    identified,
    is_text,
    mention,
    text_of,
)
from meshflow._data.marks import files_owner
from meshflow._data.messages import Message
from meshflow._util.redaction import redact
from meshflow.models._profiles import Quirk
from meshflow.models._whole import WouldOmit, needs_all_files

Part = dict[str, Any]

ONLY_TEXT = "it reads only text, so send what the file says as text"

_BASE64 = re.compile(r"[A-Za-z0-9+/\\]+=*")  # JSON may have escaped some of it
_MARK_LENGTH = 8
_LONGER_THAN_A_WORD = 48


@attrs.frozen(kw_only=True)
class Carrier:
    """Which files a protocol can send. Text files need no support, since they are sent as text.

    Args:
        name: What errors call it.
        as_data: The types whose bytes it takes.
        at_url: The types whose URLs it takes, such as `image/*`.
        in_results: Whether a tool's result can hold them.
    """

    name: str
    as_data: tuple[str, ...]
    at_url: tuple[str, ...]
    in_results: bool

    def given(self, quirks: Collection[str]) -> Carrier:
        """What is left of this at a server with `quirks`."""
        lacking = PDF if Quirk.NO_PDFS in quirks else None
        return Carrier(
            name="its server" if lacking else self.name,
            as_data=tuple(kind for kind in self.as_data if kind != lacking),
            at_url=tuple(kind for kind in self.at_url if kind != lacking),
            in_results=self.in_results and Quirk.NO_FILES_IN_RESULTS not in quirks,
        )

    def carried(self, messages: Sequence[Message], model: str, *, can_see: bool) -> list[Message]:
        """`messages` with their texts inline, and notes for the files that cannot be sent.

        The task is about its own files, so one of those is an error instead.
        """
        owner, carried = files_owner(messages), list(messages)
        for position, message in enumerate(messages):
            if not message.files:
                continue
            message = attrs.evolve(message, files=list(map(identified, message.files)))
            unsent = [file for file in message.files if self._objection(file)]
            if position == owner:
                self._require(messages[position].files, model)
            elif not can_see:
                unsent = [file for file in message.files if not has_text(file)]
            carried[position] = _with_texts_inline(with_notes(message, unsent))
        return carried

    def _require(self, files: Iterable[File], model: str) -> None:
        for file in files:
            if objection := self._objection(identified(file)):
                cause, remedy = objection
                error = ModelError(f"model {model!r} cannot be sent {mention(file)}: {cause}")
                raise refuse_files(error, [file], remedy)

    def _objection(self, file: File) -> tuple[str, str] | None:
        """Why it cannot be sent, and what its sender can do."""
        if has_text(file) or _is_among(file, self.at_url if file.url else self.as_data):
            return None
        if file.url and (is_text(file) or _is_among(file, self.as_data)):
            cause = f"{self.name} takes that type only as bytes, and meshflow fetches no URL"
            return cause, "send its bytes, and not a URL"
        kinds = ["text in UTF-8", *(kind.partition("/")[2].upper() for kind in self.as_data)]
        return (
            f"{self.name} takes only these types: {', '.join(('text', *self.as_data))}",
            f"it is {file.media_type}, so save it as one of these: {', '.join(kinds)}",
        )


def refuse_files(error: ModelError, files: Iterable[File], remedy: str) -> ModelError:
    error.code = "file"
    error.advice = f"the model cannot take {' or '.join(map(mention, files))}: {remedy}"
    return error


def _is_among(file: File, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(file.media_type, pattern) for pattern in patterns)


def files_in(messages: Iterable[Message]) -> list[File]:
    return [file for message in messages for file in message.files]


def _with_texts_inline(message: Message) -> Message:
    """`message`, with its text files as part of its content, which any model can read."""
    texts = [_tagged(file) for file in message.files if has_text(file)]
    if not texts:
        return message
    said = [message.content] if message.content.strip() else []
    content = "\n\n".join(said + texts if message.role == "tool" else texts + said)
    others = [file for file in message.files if not has_text(file)]
    return attrs.evolve(message, content=content, files=others)


def with_notes(message: Message, unsent: Sequence[File]) -> Message:
    """`message`, which tells the model of each of the `unsent` files in its place."""
    if not unsent:
        return message
    if message.role == "user" and needs_all_files.get():
        raise WouldOmit(f"a model cannot take {mention(unsent[0])}")
    named = (f"{file.media_type} {_quoted(file.name) if file.name else ''}" for file in unsent)
    lines = [message.content, *(f"[{name.strip()}, not shown]" for name in named)]
    files = [file for file in message.files if file not in unsent]
    return attrs.evolve(message, content="\n".join(filter(None, lines)), files=files)


def _tagged(file: File) -> str:
    name = f" name={_quoted(file.name)}" if file.name else ""
    text = text_of(file).removesuffix("\n")
    return f'<file{name} type="{file.media_type}">\n{text}\n</file>'


def _quoted(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)


def as_parts(
    text: str, message: Message, text_type: str, part_for: Callable[[File], Part]
) -> str | list[Part]:
    """`text` with the files of `message`, each after its name. No part is blank.

    Models answer best when a question follows what it is about, so a user's text comes last.
    """
    if not message.files:
        return text
    parts = []
    for file in message.files:
        if file.name:
            parts.append({"type": text_type, "text": f"File {_quoted(file.name)}:"})
        parts.append(part_for(file))
    said = [{"type": text_type, "text": text}] if text.strip() else []
    return said + parts if message.role == "tool" else parts + said


def as_url(file: File) -> str:
    return file.url or f"data:{file.media_type};base64,{as_base64(file)}"


def hidden(cause: str, files: Sequence[File]) -> str:
    """A server's words, without the base64 and the URLs of `files`.

    Servers shorten what they quote, so base64 and a URL's signature are known by their length, or
    by how they start or end.
    """
    if not files:
        return cause
    urls = [file.url for file in files if file.url]
    parts = [part for url in urls for part in re.split(r"[?&=]", url) if len(part) >= _MARK_LENGTH]
    queries = [f"?{query}" for url in urls if (query := urlsplit(url).query)]
    values = (value for query in queries for value in re.findall(r"=([^&]{16,})", query))
    encoded = (_base64_of_ends(file.data) for file in files if file.data and not is_text(file))
    marks = {
        mark for each in (*encoded, *values) for mark in (each[:_MARK_LENGTH], each[-_MARK_LENGTH:])
    }

    def hide(run: re.Match[str]) -> str:
        plain = run[0].replace("\\", "")
        is_data = len(plain) >= _LONGER_THAN_A_WORD or any(mark in plain for mark in marks)
        return "***" if is_data else run[0]

    return _BASE64.sub(hide, redact(cause, urls + queries + parts))


def _base64_of_ends(data: bytes) -> str:
    """A short base64 text that begins and ends as that of all of `data` would.

    Base64 encodes three bytes at a time, so the middle is cut out in whole groups of three.
    """
    return base64.b64encode(
        data if len(data) < 15 else data[:6] + data[-6 - len(data) % 3 :]
    ).decode()
