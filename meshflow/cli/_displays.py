"""The displays that need no terminal: JSON lines and plain text."""

from __future__ import annotations

import abc
import json
from collections import OrderedDict
from typing import TextIO

from meshflow._data.chunks import StreamChunk
from meshflow.cli._transcript import Section, Transcript


class Display(abc.ABC):
    @abc.abstractmethod
    def show(self, chunk: StreamChunk) -> None:
        """Take the run's next chunk."""

    def refresh(self) -> None:  # noqa: B027
        """Called several times a second, however many chunks arrive."""

    def pause(self) -> None:  # noqa: B027
        """Leave the terminal to somebody else until the next chunk or refresh."""

    def close(self) -> None:  # noqa: B027
        """Called last, however the run ends."""


class JsonLines(Display):
    def __init__(self, file: TextIO) -> None:
        self._file = file

    def show(self, chunk: StreamChunk) -> None:
        # All that is not printable ASCII is escaped, so these lines are safe on a terminal too.
        self._file.write(json.dumps(chunk.to_dict(), ensure_ascii=True) + "\n")
        self._file.flush()


class PlainText(Display):
    """Streams one node at a time. The text of the others is kept until that one closes."""

    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._transcript = Transcript()
        self._streaming: Section | None = None
        self._waiting: OrderedDict[Section, list[str]] = OrderedDict()
        self._gap = ""  # what it takes to leave a blank line after the text so far

    def show(self, chunk: StreamChunk) -> None:
        if (section := self._transcript.section_of(chunk)) is not None:
            self._add(section, "".join(text for _, text in section.read(chunk)))
        elif chunk.is_done:
            if output := self._transcript.unseen(chunk):
                self._write(f"{self._gap}[output]\n{output}")
            self._write(self._gap[1:])
        self._file.flush()

    def _add(self, section: Section, text: str) -> None:
        if section is self._streaming:
            self._write(text)
        elif text or not section.is_open:
            self._waiting.setdefault(section, []).append(text)
        # A node that is waiting for another of its own has nothing to say meanwhile.
        if self._streaming is not None and (
            not self._streaming.is_open or section.parent is self._streaming
        ):
            self._streaming = None
        while self._streaming is None and self._waiting:
            section, texts = self._waiting.popitem(last=False)
            self._write(f"{self._gap}[{section.name}]\n{''.join(texts)}")
            self._streaming = section if section.is_open else None

    def _write(self, text: str) -> None:
        if text:
            self._file.write(text)
            self._gap = "\n" if text.endswith("\n") else "\n\n"
