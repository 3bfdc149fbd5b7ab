"""Cutting a stream of bytes into server-sent events. No I/O."""

from __future__ import annotations

import re
from codecs import BOM_UTF8

from meshflow._data.errors import ModelError

MAX_EVENT_BYTES = 8 * 2**20
MAX_STREAM_BYTES = 256 * 2**20
MAX_EVENTS = 500_000

CR, LF = b"\r\n"

# Neither is part of the format: llama.cpp has a field `error`, and some proxies write bare JSON.
_ERROR_LINE = re.compile(rb'error:|(?=\{\s*"(?:error"\s*:\s*[{"]|object"\s*:\s*"error"))')

Event = tuple[bytes, bytes]
"""A name, empty if there is none, and the data."""


class EventSplitter:
    """Gives the same events wherever the reads happen to end.

    It works on bytes because only CR and LF end a line: as text, U+2028 would too.
    """

    def __init__(self) -> None:
        self.count = 0
        """How many events there have been. Keep-alives are not events."""
        self._received = 0
        self._unfinished = bytearray()
        self._after_cr = False
        self._at_start = True
        self._between_events = False
        self._name = b""
        self._data: bytes | bytearray | None = None

    def feed(self, chunk: bytes) -> list[Event]:
        """The events that `chunk` completes."""
        self._received += len(chunk)
        if self._received > MAX_STREAM_BYTES:
            raise ModelError(f"the stream is longer than {MAX_STREAM_BYTES >> 20} MiB")
        # Nearly every read is exactly one unnamed line of JSON and its blank line.
        if (
            self._between_events
            and chunk[:7] == b"data: {"
            and chunk.find(LF) == len(chunk) - 2 <= MAX_EVENT_BYTES
            and chunk[-1] == LF
            and CR not in chunk
        ):
            events = [(b"", chunk[6:-2])]
        elif (  # and so it is at a server that ends its lines in CRLF
            self._between_events
            and chunk[:7] == b"data: {"
            and chunk[-4:] == b"\r\n\r\n"
            and chunk.find(CR) + 1 == chunk.find(LF) == len(chunk) - 3 <= MAX_EVENT_BYTES
        ):
            events = [(b"", chunk[6:-4])]
        else:
            events = self._read_lines(chunk)
        self.count += len(events)
        if self.count > MAX_EVENTS:
            raise ModelError(f"the reply is longer than {MAX_EVENTS:,} events")
        return events

    def end(self) -> list[Event]:
        """The last event, if it lacks only the blank line after it."""
        return [] if self._unfinished else self.feed(b"\n\n")

    def _read_lines(self, chunk: bytes) -> list[Event]:
        lines = chunk.splitlines()
        if chunk[-1:] != b"\n" or not self._between_events:
            self._join_edges(chunk, lines)
        events = []
        data = self._data
        for line in lines:
            if not line:
                # Some servers wrap their keep-alive comment in a data field.
                if self._name == b"error" or (data and data.lstrip()[:1] not in b":"):
                    events.append((self._name, bytes(data or b"")))
                self._name, data = b"", None
            elif line[:5] == b"data:":
                value = line[6:] if line[5:6] == b" " else line[5:]
                if data is None:
                    data = value
                else:
                    data = bytearray(data) if isinstance(data, bytes) else data
                    data += b"\n" + value
                if len(data) > MAX_EVENT_BYTES:
                    raise _too_long()
            elif line[:6] == b"event:":
                self._name = line[6:].strip()
            elif match := _ERROR_LINE.match(line):
                events.append((b"error", line[match.end() :].strip()))
        self._data = data
        self._between_events = data is None and not (
            self._name or self._unfinished or self._after_cr or self._at_start
        )
        return events

    def _join_edges(self, chunk: bytes, lines: list[bytes]) -> None:
        """Complete the first of `lines` from earlier reads, and hold back an unfinished last."""
        if not chunk:
            return
        if self._after_cr and chunk.startswith(b"\n"):
            del lines[0]
        self._after_cr = chunk.endswith(b"\r")
        tail = b"" if chunk.endswith((b"\r", b"\n")) else lines.pop()
        if lines:
            lines[0] = bytes(self._unfinished) + lines[0]
            self._unfinished.clear()
            if self._at_start:
                lines[0], self._at_start = lines[0].removeprefix(BOM_UTF8), False
        self._unfinished += tail
        if len(self._unfinished) > MAX_EVENT_BYTES + len("data: "):
            raise _too_long()


def _too_long() -> ModelError:
    return ModelError(f"a line or event of the stream is longer than {MAX_EVENT_BYTES >> 20} MiB")
