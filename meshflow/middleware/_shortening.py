"""How `Trim` makes messages smaller without leaving them out. Each gap is marked for the model."""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Sequence

import attrs

from meshflow import File, Message
from meshflow.models import Request

_CHARACTERS_PER_TOKEN = 4
_GAP = "\n[A part is left out here, as too long.]\n"
_NO_FILES = "\n[Files are left out, as too large: {count}]"


def size_of(messages: Sequence[Message]) -> int:
    """In tokens. Estimates are rounded down, so one is added to make a sum an upper bound."""
    return Request(tuple(messages)).estimate() + 1


def text_in(file: File) -> str | None:
    """What a text file says. A picture, a PDF or a file at a URL gives `None`."""
    kind = file.media_type
    if file.url or kind == "application/pdf" or (kind.startswith("image/") and "xml" not in kind):
        return None
    try:
        return file.data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return None


def clipped(text: str, length: int) -> str:
    """`length` characters of `text`. Some are from its end, where a question or a total may be."""
    if len(text) <= length + len(_GAP):
        return text
    tail = length // 4
    return text[: length - tail] + _GAP + text[len(text) - tail :]


def shortened(messages: list[Message], tokens: int, *, keep_text: bool = False) -> list[Message]:
    """As much of `messages` as fits into `tokens`, or failing that as little as there can be.

    The longest texts lose the most. A model's own replies stay as they are, since they may be
    signed. With `keep_text`, only files are shortened.
    """
    if size_of(messages) <= tokens:
        return messages
    texts = [[text_in(file) for file in message.files] for message in messages]

    def at(length: int) -> list[Message]:
        return list(_abridged(messages, texts, length, keep_text))

    lengths = range(1, _CHARACTERS_PER_TOKEN * tokens)
    return at(bisect.bisect(lengths, tokens, key=lambda length: size_of(at(length))))


def _abridged(
    messages: list[Message], texts: list[list[str | None]], length: int, keep_text: bool
) -> Iterator[Message]:
    """Each text gets `length` characters, and all the other files get that much between them."""
    room = length // _CHARACTERS_PER_TOKEN
    for message, its_texts in zip(messages, texts, strict=True):
        files = []
        for file, text in zip(message.files, its_texts, strict=True):
            if text is None:
                if (room := room - size_of([Message("user", files=(file,))])) >= 0:
                    files.append(file)
            elif (part := clipped(text, length)) is text:
                files.append(file)
            else:
                files.append(File(part.encode(), file.media_type, name=file.name))
        content = message.content
        if not (keep_text or message.role == "assistant"):
            content = clipped(content, length)
        if count := len(message.files) - len(files):
            content += _NO_FILES.format(count=count)
        yield attrs.evolve(message, content=content, files=files)
