"""Fitting a chat client's body into the limit by dropping files from it as it arrives. No I/O.

Such a client sends its whole conversation each time. If a body with one large file were refused,
every later message would be too.
"""

from __future__ import annotations

import re

SHED = "[left out, as too large for the server]"
"""What stands in for the bytes of a file."""

_BASE64 = rb"[A-Za-z0-9+/=]*+(?:\\/[A-Za-z0-9+/=]*+)*+"
_REST = re.compile(_BASE64)
_FILE = re.compile(
    rb'(?:;base64,|"(?:value|data|file_data)": ?")(?=[A-Za-z0-9+/\\]{1024})(%b)' % _BASE64
)


class Shedder:
    """Call `add` with each part. `body` then holds at most twice the limit, and one part."""

    def __init__(self, body: bytearray, limit: int) -> None:
        self._body = body
        self._limit = limit
        self._is_amid_a_shed_file = False
        self._backslash = b""
        """One that ended a part, and so may begin the escape of a slash."""

    def add(self, part: bytes) -> bool:
        """Returns whether the body may yet fit."""
        part, self._backslash = self._backslash + part, b""
        if part.endswith(b"\\"):
            part, self._backslash = part[:-1], b"\\"
        if self._is_amid_a_shed_file:
            part = _REST.sub(b"", part, count=1)
            self._is_amid_a_shed_file = not part
        self._body += part
        return len(self._body) <= 2 * self._limit or self._shed()

    def end(self) -> bool:
        """Returns whether the body fits."""
        if len(self._body) > self._limit:
            self._shed()
        return len(self._body) <= self._limit

    def _shed(self) -> bool:
        """Drop each file that could never fit, and then the oldest."""
        body, limit = self._body, self._limit
        files = [found.span(1) for found in _FILE.finditer(body)]
        size, shed = len(body), []
        if files and files[-1][1] == size and size - files[-1][0] <= limit:
            size = files.pop()[0]  # it is still arriving
        for start, end in sorted(files, key=lambda span: span[1] - span[0] <= limit):
            if size > limit:
                shed.append((start, end))
                size -= end - start - len(SHED)
        kept, position = [], 0
        for start, end in sorted(shed):
            kept.append(body[position:start])
            position = end
        self._is_amid_a_shed_file = position == len(body)
        body[:] = SHED.encode().join([*kept, body[position:]])
        return size <= limit
