"""Sending a request and reading its body so that, however that ends, nothing is left open."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterator, Hashable
from typing import Any, Self

import anyio
import anyio.lowlevel
import httpx2

from meshflow._http.by_httpx2 import Httpx2Connection
from meshflow._http.pool import Connection, Pool
from meshflow._http.proxies import Proxy

CLOSE_SECONDS = 2
SLICE_BYTES = 16 * 1024


class Exchange:
    """One request, on a connection from a pool or on the user's own client.

    With `reuse=False`, it takes none of the pool's idle connections. `sending` has keywords for the
    `send` of the user's client.
    """

    def __init__(
        self,
        source: Pool | httpx2.AsyncClient,
        proxy: Proxy | None,
        *,
        reuse: bool = True,
        **sending: Any,
    ) -> None:
        self.response: httpx2.Response | None = None
        self.was_stale = False
        """An idle connection failed with no answer: the server may just have been closing it."""
        self.proxy = proxy
        self._source = source
        self._reuse = reuse
        self._sending = sending
        self._route: Hashable = None
        self._connection: Connection | None = None
        self._decoded: AsyncGenerator[bytes] | None = None

    @property
    def runs_user_code(self) -> bool:
        return not isinstance(self._source, Pool)

    async def __aenter__(self) -> Self:
        return self

    async def send(self, request: httpx2.Request) -> tuple[httpx2.Response, AsyncIterator[bytes]]:
        """The response and its body. Just stop reading the body: leaving the block closes it."""
        self._route = request.url.scheme, request.url.netloc, self.proxy
        if self._reuse and isinstance(self._source, Pool):
            self._connection = await self._source.take(self._route)
        is_reused = self._connection is not None
        self._connection = self._connection or self._new_connection()
        try:
            self.response, body = await self._connection.send(request)
        except (httpx2.RemoteProtocolError, httpx2.ReadError):
            self.was_stale = is_reused
            raise

        if encoding := self.response.headers.get("content-encoding"):
            headers = {b"content-encoding": encoding.encode()}
            decoder = httpx2.Response(200, headers=headers, stream=_Borrowed(body))
            self._decoded = decoder.aiter_bytes()
            return self.response, _Sliced(self._decoded)
        return self.response, body

    def _new_connection(self) -> Connection:
        if not isinstance(self._source, Pool):
            return Httpx2Connection(None, self._source, **self._sending)
        if self._source.fast and self.proxy is None:
            from meshflow._http.by_httptools import HttptoolsConnection

            return HttptoolsConnection()
        return Httpx2Connection(self.proxy)

    async def __aexit__(self, exc_type: type[BaseException] | None, *exc_info: object) -> None:
        if self._connection is None or exc_type is GeneratorExit:
            return
        with anyio.move_on_after(CLOSE_SECONDS, shield=True):
            is_reusable = False
            try:
                could_go_on = await self._connection.finish()
                if self._decoded is not None:
                    await self._decoded.aclose()
                is_reusable = could_go_on and exc_type is None
            finally:
                if is_reusable and isinstance(self._source, Pool):
                    await self._source.put(self._route, self._connection)
                else:
                    await self._connection.aclose()


class _Borrowed(httpx2.AsyncByteStream):
    """Lets httpx2 decompress a body, but not close it."""

    def __init__(self, chunks: AsyncIterator[bytes]) -> None:
        self._chunks = chunks

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        return await anext(self._chunks)


class _Sliced:
    """A decompressed body in small pieces, with a checkpoint before each.

    One read can expand to megabytes that hold no text, so nothing else would let other tasks run.
    """

    def __init__(self, chunks: AsyncIterator[bytes]) -> None:
        self._chunks = chunks
        self._rest = memoryview(b"")

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        await anyio.lowlevel.checkpoint()
        rest = self._rest or memoryview(await anext(self._chunks))
        self._rest = rest[SLICE_BYTES:]
        return bytes(rest[:SLICE_BYTES])
