"""Responses that last, and that notice when their client has gone."""

from __future__ import annotations

import abc
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import anyio
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from meshflow._data.chunks import StreamChunk
from meshflow._data.errors import describe
from meshflow._engine.stream import Stream, failures_of
from meshflow._util import checks
from meshflow._util.json_values import snapshot
from meshflow._util.task_group import TaskGroup
from meshflow.serve._web.events import (
    log_failure,
    log_failures,
    redacted,
    redacted_error,
    sse,
    to_line,
)

HEARTBEAT_SECONDS = 15
WRITE_SECONDS = 60

Write = Callable[[str], Awaitable[None]]


class LiveResponse(Response, abc.ABC):
    """Runs `_produce` until it returns, or until the client leaves or stops reading."""

    media_type = "text/event-stream"
    _beat = ": keep-alive\n\n"

    def __init__(
        self, headers: Mapping[str, str] | None = None, heartbeat: float = HEARTBEAT_SECONDS
    ) -> None:
        self.status_code = 200
        self.background = None
        self.init_headers(headers)
        self.headers.setdefault("cache-control", "no-store")
        self.headers.setdefault("x-accel-buffering", "no")  # or nginx holds tokens back
        self._heartbeat = heartbeat

    @abc.abstractmethod
    async def _produce(self, write: Write) -> None:
        """Write the body."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with TaskGroup() as tasks:
            client = _Client(send, tasks.cancel_scope)
            tasks.start_soon(client.watch, receive, name="meshflow disconnect watch")
            await client.send(
                {"type": "http.response.start", "status": 200, "headers": self.raw_headers}
            )
            tasks.start_soon(client.beat, self._beat, self._heartbeat, name="meshflow heartbeat")
            tasks.start_soon(client.give_up_if_stalled, name="meshflow stall watch")
            await self._produce(client.write)
            await client.finish()
            tasks.cancel_scope.cancel()
        if self.background is not None:
            await self.background()


class _Client:
    """The other end of a response. Once it is gone, `scope` is cancelled."""

    def __init__(self, send: Send, scope: anyio.CancelScope) -> None:
        self._send = send
        self._scope = scope
        self._writing = anyio.Lock(fast_acquire=True)
        self._last_write = anyio.current_time()
        self._is_finishing = False

    async def send(self, message: Message) -> None:
        async with self._writing:
            self._last_write = anyio.current_time()
            try:
                await self._send(message)
            except OSError:  # how some servers report a disconnect
                self._scope.cancel()
                await anyio.lowlevel.checkpoint()

    async def write(self, text: str) -> None:
        await self.send({"type": "http.response.body", "body": text.encode(), "more_body": True})

    async def finish(self) -> None:
        self._is_finishing = True
        await self.send({"type": "http.response.body", "body": b"", "more_body": False})

    async def watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            await anyio.lowlevel.checkpoint()
        # Hypercorn reports a disconnect from inside the last `send`. Cancelling that would leave
        # the connection neither closed nor ready for another request.
        if not self._is_finishing:
            self._scope.cancel()

    async def beat(self, text: str, seconds: float) -> None:
        while True:
            await anyio.sleep_until(self._last_write + seconds)
            if anyio.current_time() >= self._last_write + seconds:
                await self.write(text)

    async def give_up_if_stalled(self) -> None:
        while True:
            await anyio.sleep(WRITE_SECONDS / 4)
            if self._writing.locked() and anyio.current_time() > self._last_write + WRITE_SECONDS:
                self._scope.cancel()


class StreamResponse(LiveResponse):
    """Sends each item of `stream` as JSON. If the client leaves, the run is stopped and joined.

    Args:
        stream: One that has not been started.
        format: `sse`, or `ndjson` for one item a line.
        heartbeat: Seconds of silence after which a comment, or a blank line, is sent.
        headers: Added to the response's.
    """

    def __init__(
        self,
        stream: Stream[Any],
        *,
        format: str = "sse",
        heartbeat: float = HEARTBEAT_SECONDS,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self._stream = checks.instance("stream", stream, Stream)
        self._is_sse = checks.choice("format", format, ("sse", "ndjson")) == "sse"
        checks.amount("heartbeat", heartbeat)
        if not heartbeat:
            raise ValueError("heartbeat must be more than zero; pass math.inf for none")
        if not self._is_sse:
            self.media_type, self._beat = "application/x-ndjson", "\n"
        super().__init__(headers, heartbeat)

    async def _produce(self, write: Write) -> None:
        stream, failure = self._stream, None
        try:
            async with stream:
                async for item in stream:
                    await write(self._frame(item))
        except Exception as error:  # from a stream that has no `error` chunks, or from its `map`
            failure = error
            if not any(error is known for known in failures_of(stream)):
                log_failure("a response", error)
        finally:
            log_failures("a run", stream)
        if failure is not None:
            chunk = StreamChunk(
                "error", describe(failure), metadata={"type": type(failure).__name__}
            )
            frame = self._frame(redacted_error(chunk, [failure]).to_dict())
            await write(("event: error\n" if self._is_sse else "") + frame)

    def _frame(self, item: object) -> str:
        if isinstance(item, StreamChunk):
            item = redacted(item, self._stream).to_dict()
        elif not isinstance(item, str):
            item = snapshot("an item of the stream", item)
        return sse(to_line(item)) if self._is_sse else f"{to_line(item)}\n"
