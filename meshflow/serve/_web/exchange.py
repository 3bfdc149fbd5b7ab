"""A request's `receive` and `send`, with which it ends even if nobody reads its body."""

from __future__ import annotations

from collections.abc import Awaitable
from contextlib import suppress
from functools import partial

import anyio
from starlette.types import Message, Receive, Send

from meshflow._util.task_group import with_background_task
from meshflow.serve._web.response import disconnect


class Exchange:
    """Works around a fault in Hypercorn 0.18, and can go once that is fixed.

    Hypercorn queues the body's parts for the app, and a `send` that ends the response, or finds
    the client gone, queues a disconnect behind them. If the queue is full, that `send` waits for
    good. So each `send` discards what arrives meanwhile, until the body has been read.
    """

    def __init__(self, receive: Receive, send: Send) -> None:
        self._receive = receive
        self._send = send
        self._is_read = self._has_left = False
        # A live response also waits for the disconnect, which the server reports only once.
        self._receiving = anyio.Lock()

    async def receive(self) -> Message:
        try:
            # Starlette's `is_disconnected` reads in a cancelled scope, so it must not wait here.
            self._receiving.acquire_nowait()
        except anyio.WouldBlock:
            await self._receiving.acquire()
        try:
            if self._has_left:
                return {"type": "http.disconnect"}
            message = await self._receive()
            self._is_read = not message.get("more_body")
            self._has_left = message["type"] == "http.disconnect"
            return message
        finally:
            self._receiving.release()

    def send(self, message: Message) -> Awaitable[None]:
        if self._is_read:
            return self._send(message)
        return with_background_task(self._discard, partial(self._send, message))

    async def _discard(self) -> None:
        with suppress(Exception):  # a middleware may raise to refuse the body
            await disconnect(self.receive)
