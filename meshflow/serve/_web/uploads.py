"""Receiving a request's body, within limits on its size, its time and the memory of them all."""

from __future__ import annotations

import re
from contextlib import aclosing
from typing import Any

import anyio
import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from meshflow._util.timings import timings
from meshflow.serve._web.files import SHED

BODIES_AT_ONCE = 16
"""Unfinished bodies may hold as many bytes as this many of the largest, or of 4 MiB."""
SMALL_BYTES = 64 * 1024
"""A body of this size is read however full the server is, so that uploads lock nobody out."""
CHAT_FACTOR = 16
"""A chat client may send this many times the limit, if all the excess is files."""
MAX_MESSAGES = 10_000
MAX_PARTS = 50_000

_USUAL_BYTES = 4 * 2**20

_BASE64 = rb"[A-Za-z0-9+/=]*+(?:\\/[A-Za-z0-9+/=]*+)*+"
_REST = re.compile(_BASE64)
_FILE = re.compile(
    rb'(?:;base64,|"(?:value|data|file_data)": ?")(?=[A-Za-z0-9+/\\]{1024})(%b)' % _BASE64
)


class Uploads:
    def __init__(self) -> None:
        self._held = 0

    async def read_json(self, request: Request, limit: int, *, is_chat: bool) -> Any:
        """With `is_chat`, files are dropped from a body that is over the limit."""
        try:
            body = await self._receive(request, limit, CHAT_FACTOR * limit if is_chat else limit)
            data = msgspec.json.decode(body.decode("utf-8-sig"))
        except (ValueError, msgspec.DecodeError, RecursionError, ClientDisconnect) as error:
            raise HTTPException(400, f"the body is not JSON: {error}") from None
        # This stops cross-site forms, which can send any body but not this Content-Type.
        media_type = request.headers.get("content-type", "").partition(";")[0]
        if media_type.strip().lower() != "application/json":
            raise HTTPException(415, "the Content-Type must be application/json")
        if isinstance(data, dict):
            _check_lengths(data)
        return data

    async def _receive(self, request: Request, limit: int, most: int) -> bytearray:
        length = request.headers.get("content-length", "").strip()
        if length.isdecimal() and float(length) > most:
            raise _too_large(limit)
        body, largest = bytearray(), max(limit, _USUAL_BYTES)
        shedder, received, held = Shedder(body, limit), 0, 0
        end = anyio.current_time() + (seconds := timings.body * largest / _USUAL_BYTES)
        try:
            with anyio.move_on_after(timings.body_silence) as scope:
                async with aclosing(request.stream()) as parts:
                    async for part in parts:
                        if (received := received + len(part)) > most or not shedder.add(part):
                            raise _too_large(limit)
                        self._held += len(body) - held
                        held = len(body)
                        if len(body) > SMALL_BYTES and self._held > BODIES_AT_ONCE * largest:
                            busy = "the server is receiving too many large bodies; try again"
                            raise HTTPException(429, busy, {"Retry-After": "1"})
                        scope.deadline = min(anyio.current_time() + timings.body_silence, end)
                if not shedder.end():
                    raise _too_large(limit)
                return body
            limits = f"within {seconds:g} s, with no pause of {timings.body_silence:g} s"
            raise HTTPException(408, f"the body must arrive {limits}", {"Connection": "close"})
        except BaseException:
            body.clear()  # the traceback would keep it
            raise
        finally:
            self._held -= held


def _too_large(limit: int) -> HTTPException:
    advice = "send less or start a new chat, or raise the App's max_body_bytes"
    return HTTPException(413, f"the body is larger than {limit:,} bytes; {advice}")


def _check_lengths(data: dict[str, Any]) -> None:
    """Every front end has its messages in a list, and their parts and calls in lists of theirs."""
    for name, items in data.items():
        if not isinstance(items, list):
            continue
        if len(items) > MAX_MESSAGES:
            raise HTTPException(413, f"`{name[:50]}` has more than {MAX_MESSAGES:,} items")
        fields = (field for item in items if isinstance(item, dict) for field in item.values())
        if sum(len(field) for field in fields if isinstance(field, list)) > MAX_PARTS:
            raise HTTPException(413, f"`{name[:50]}` has more than {MAX_PARTS:,} parts in all")


class Shedder:
    """Fits a chat client's body into the limit, by dropping files from it as it arrives.

    Such a client sends its whole conversation each time. If a body with one large file were
    refused, every later message would be too. `body` holds at most twice the limit, and one part.
    """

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
