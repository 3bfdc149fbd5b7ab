"""Sending a request and reading its body so that, however that ends, nothing is left open."""

from __future__ import annotations

import contextlib
import functools
import re
import ssl
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Self

import anyio
import anyio.lowlevel
import httpx2
from anyio.abc import AsyncResource

from meshflow._data.errors import ModelError, describe, leaves
from meshflow._http.logs import current_url
from meshflow._http.proxies import Proxy
from meshflow._util.variables import Setting

CLOSE_SECONDS = 2
MAX_BUFFERED_CHUNKS = 100_000
SLICE_BYTES = 16 * 1024

# httpx2 lets a few errors of the layers below it through.
NETWORK_ERRORS = (httpx2.RequestError, OSError, anyio.BrokenResourceError)

# What asyncio and trio say of a socket or a lock that they did not make.
_OTHER_LOOP = re.compile(r"\bloop\b|async context", re.IGNORECASE)


@functools.cache
def _ssl_context() -> ssl.SSLContext:
    return httpx2.create_ssl_context()  # nearly the whole cost of making a client


class Clients(AsyncResource):
    """A run's idle clients, each of which serves one request at a time.

    One client for all would cost CPU faster than its streams grow in number, and would keep any
    connection whose request was cancelled just as it was established.
    """

    def __init__(self, proxy: Proxy | None) -> None:
        self.proxy = proxy
        self.idle: list[httpx2.AsyncClient] = []
        self.closed = False

    async def aclose(self) -> None:
        self.closed = True
        while self.idle:
            await self.idle.pop().aclose()


class Exchange:
    """One request, on one of a run's clients or on the user's own.

    With `reuse=False`, it takes none of the run's idle connections.
    """

    def __init__(self, source: Clients | httpx2.AsyncClient, *, reuse: bool = True) -> None:
        self.response: httpx2.Response | None = None
        self.was_stale = False
        """An idle connection failed with no answer: the server may just have been closing it."""
        self._reuse = reuse
        self._pool = source if isinstance(source, Clients) else None
        self._client = None if isinstance(source, Clients) else source
        self.proxy = None if self._pool is None else self._pool.proxy
        self._raw: AsyncIterator[bytes] | None = None
        self._decoded: AsyncGenerator[bytes] | None = None

    async def __aenter__(self) -> Self:
        return self

    async def send(self, request: httpx2.Request) -> tuple[httpx2.Response, AsyncIterator[bytes]]:
        """The response and its body. Just stop reading the body: leaving the block closes it."""
        reused = False
        if self._pool is not None:
            reused = self._reuse and bool(self._pool.idle)
            self._client = self._pool.idle.pop() if reused else new_client(self._pool.proxy)
        assert self._client is not None
        try:
            with Setting(current_url, request.url):
                self.response = await self._client.send(request, stream=True)
        except (httpx2.RemoteProtocolError, httpx2.ReadError):
            self.was_stale = reused
            raise
        except RuntimeError as error:
            if self._pool is None and (self._client.is_closed or _OTHER_LOOP.search(str(error))):
                raise ModelError(
                    f"its http_client is closed, or belongs to another event loop ({error}); make "
                    "the client and the model within the loop that uses them, or pass no client"
                ) from None
            raise

        assert isinstance(self.response.stream, httpx2.AsyncByteStream)
        self._raw = aiter(self.response.stream)
        if encoding := self.response.headers.get("content-encoding"):
            headers = {b"content-encoding": encoding.encode()}
            decoder = httpx2.Response(200, headers=headers, stream=_Borrowed(self._raw))
            self._decoded = decoder.aiter_bytes()
            return self.response, _Sliced(self._decoded)
        return self.response, self._raw

    async def __aexit__(self, exc_type: type[BaseException] | None, *exc_info: object) -> None:
        if self._client is None or exc_type is GeneratorExit:
            return
        with anyio.move_on_after(CLOSE_SECONDS, shield=True):
            reusable = False
            try:
                await self._close_response()
                reusable = exc_type is None
            finally:
                if self._pool is not None and reusable and not self._pool.closed:
                    self._pool.idle.append(self._client)
                elif self._pool is not None:
                    await self._client.aclose()

    async def _close_response(self) -> None:
        if self.response is None or self._raw is None:
            return
        with contextlib.suppress(*NETWORK_ERRORS):
            await self.response.aclose()
        # httpx2 2.18 reads a body through nested async generators, and `aclose` leaves the inner
        # ones suspended, which trio warns about. An exception from the innermost unwinds them all,
        # so read on in a cancelled scope. This can go once httpx2 closes them itself.
        with anyio.CancelScope() as scope, contextlib.suppress(*NETWORK_ERRORS):
            scope.cancel()
            for _ in range(MAX_BUFFERED_CHUNKS):
                if await anext(self._raw, None) is None:
                    break
        for body in (self._decoded, self._raw):
            if isinstance(body, AsyncGenerator):
                await body.aclose()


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


def new_client(proxy: Proxy | None) -> httpx2.AsyncClient:
    try:
        url = None if proxy is None else proxy.url
        return httpx2.AsyncClient(verify=_ssl_context(), proxy=url, trust_env=False)
    except (ImportError, OSError, ValueError, httpx2.InvalidURL) as error:
        # Its own words could quote a proxy's password.
        raise ModelError(
            "the proxy or certificate settings in the environment cannot be used "
            f"({type(error).__name__}); correct them, or pass http_client"
        ) from None


def network_failure(error: Exception, proxy: Proxy | None = None) -> ModelError:
    if isinstance(error, httpx2.DecodingError):
        return ModelError(f"the response cannot be decompressed: {describe(error)}")
    if not isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.ProxyError):
        return ModelError(f"the connection broke off: {describe(error)}", retryable=True)
    peer = "server" if proxy is None else "proxy"
    link: BaseException | None = error
    while link is not None:
        if any(isinstance(leaf, ConnectionRefusedError) for leaf in leaves(link)):
            return ModelError(f"connection refused; is the {peer} running?", retryable=True)
        if isinstance(link, ssl.SSLError):
            certificate = isinstance(link, ssl.SSLCertVerificationError)
            return ModelError(f"cannot connect: {describe(link)}", retryable=not certificate)
        link = link.__cause__ or link.__context__
    return ModelError(f"cannot connect: {describe(error)}", retryable=True)
