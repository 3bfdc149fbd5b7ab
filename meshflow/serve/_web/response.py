"""Responses: JSON, and those that last and notice when their client has gone."""

from __future__ import annotations

import abc
from collections.abc import Awaitable, Callable, Mapping

import anyio
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from meshflow._runs.log import to_line
from meshflow._util.host import fast_clock
from meshflow._util.task_group import TaskGroup
from meshflow._util.timings import timings

HEARTBEAT_SECONDS = 15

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


async def disconnect(receive: Receive) -> None:
    """Wait until the client has gone."""
    while (await receive())["type"] != "http.disconnect":
        await anyio.lowlevel.checkpoint()


async def has_left(receive: Receive) -> bool:
    """Once the body has been read.

    Starlette's `is_disconnected` reads in a cancelled scope, and so never finds a disconnect on
    trio. Use that once it does.
    """
    with anyio.move_on_after(0.005) as scope:
        await disconnect(receive)
    return not scope.cancelled_caught


def sse(data: str, event_id: int | str | None = None) -> str:
    return f"data: {data}\n\n" if event_id is None else f"id: {event_id}\ndata: {data}\n\n"


def json_response(
    data: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    safe = {"cache-control": "no-store", "x-content-type-options": "nosniff"}
    return Response(to_line(data), status, {**safe, **(headers or {})}, "application/json")


class _Client:
    """The other end of a response. Once it is gone, `scope` is cancelled.

    One task writes the body, and another the heartbeats. They keep out of each other's way with
    two attributes, which cost each token much less than a lock would.
    """

    def __init__(self, send: Send, scope: anyio.CancelScope) -> None:
        self._send = send
        self._scope = scope
        self._now = fast_clock()
        self._last_write = self._now()
        self._is_writing = self._is_finishing = False
        self._beat_sent: anyio.Event | None = None
        """While a heartbeat is being written."""

    async def send(self, message: Message, *, is_beat: bool = False) -> None:
        while self._beat_sent is not None and not is_beat:
            await self._beat_sent.wait()
        self._is_writing, self._last_write = True, self._now()
        try:
            await self._send(message)
        except OSError:  # how some servers report a disconnect
            self._scope.cancel()
            await anyio.lowlevel.checkpoint()
        finally:
            self._is_writing = False

    def write(self, text: str) -> Awaitable[None]:
        return self.send(_body(text))

    async def finish(self) -> None:
        self._is_finishing = True
        await self.send({"type": "http.response.body", "body": b"", "more_body": False})

    async def watch(self, receive: Receive) -> None:
        await disconnect(receive)
        # Hypercorn reports a disconnect from inside the last `send`. Cancelling that would leave
        # the connection neither closed nor ready for another request.
        if not self._is_finishing:
            self._scope.cancel()

    async def beat(self, text: str, seconds: float) -> None:
        while True:
            since = self._now() if self._is_writing or self._is_finishing else self._last_write
            await anyio.sleep_until(since + seconds)
            is_due = self._now() >= self._last_write + seconds
            if is_due and not (self._is_writing or self._is_finishing):
                sent = self._beat_sent = anyio.Event()
                await self.send(_body(text), is_beat=True)
                self._beat_sent = None
                sent.set()

    async def give_up_if_stalled(self) -> None:
        while True:
            await anyio.sleep(timings.write / 4)
            if self._is_writing and self._now() > self._last_write + timings.write:
                self._scope.cancel()


def _body(text: str) -> Message:
    return {"type": "http.response.body", "body": text.encode(), "more_body": True}
