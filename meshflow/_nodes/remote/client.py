"""The requests of one remote agent: its card, and A2A's methods over JSON-RPC."""

from __future__ import annotations

import ipaddress
import json
from collections import deque
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AsyncExitStack, contextmanager, suppress
from typing import Any, TypeVar

import anyio
import httpx2
import msgspec

from meshflow._data.errors import MeshflowError, ModelError
from meshflow._http.failures import NETWORK_ERRORS, network_failure
from meshflow._http.pool import Pool
from meshflow._http.proxies import proxy_for
from meshflow._http.secrets import presentable, redacted_url
from meshflow._http.sse import MAX_EVENT_BYTES, EventSplitter
from meshflow._http.transport import Exchange
from meshflow._nodes.remote import wire
from meshflow._util.timings import timings

T = TypeVar("T")

TIMEOUT = httpx2.Timeout(None, connect=10).as_dict()
INTERNAL_ERROR = -32603

_read_event = msgspec.json.Decoder(wire.EventResponse).decode


class Failure(Exception):
    """A request has failed. `Client.error` words that for the user.

    Args:
        is_refusal: The server is known not to have acted on it.
        is_passing: The same request may work a moment later.
    """

    def __init__(self, cause: str, *, is_refusal: bool = False, is_passing: bool = False) -> None:
        super().__init__(cause)
        self.is_refusal = is_refusal
        self.is_passing = is_passing


class Client:
    """It has one response open at most, which any one task at a time may read."""

    def __init__(
        self,
        name: str,
        card_url: httpx2.URL,
        headers: Mapping[str, str],
        source: Pool | httpx2.AsyncClient,
    ) -> None:
        self.streams = False
        self._name = name
        self._card_url = card_url
        self._headers = headers
        self._source = source
        self._url: httpx2.URL | None = None
        self._tenant: dict[str, str] = {}
        self._with_secrets = httpx2.Request("GET", card_url, headers=headers)
        self._open = AsyncExitStack()
        self._body: AsyncIterator[bytes] | None = None
        self._splitter = EventSplitter()
        self._unread = deque[bytes]()

    def error(self, cause: object) -> MeshflowError:
        url = redacted_url((self._url or self._card_url).copy_with(raw_path=b"/")).rstrip("/")
        return MeshflowError(f"the remote agent {self._name} ({url}): {self.safe(cause)}")

    def safe(self, cause: object) -> str:
        """Returns one short line with no credential, since a server's words may quote one."""
        return presentable(str(cause), self._with_secrets)

    # Methods. Each raises `Failure`.

    async def read_card(self) -> None:
        if self._url is not None:
            return
        try:
            with _as_failure():
                await self._request(self._card_url, None)
                card = msgspec.json.decode(await self._whole_body(), type=wire.Card)
        except Failure as failure:
            cause = f"its card at {redacted_url(self._card_url)} cannot be read: {failure}"
            raise Failure(cause, is_refusal=True, is_passing=failure.is_passing) from None
        for each in card.supported_interfaces or ():
            if each.protocol_binding.upper() == "JSONRPC" and each.protocol_version[:1] == "1":
                self._url = _endpoint(self._card_url, each.url)
                self._tenant = {"tenant": each.tenant} if each.tenant else {}
                self.streams = bool(card.capabilities and card.capabilities.streaming)
                return
        offered = f", but version {card.protocol_version}" if card.protocol_version else ""
        raise Failure(f"its card offers no JSON-RPC interface of A2A 1{offered}", is_refusal=True)

    async def send(self, message: dict[str, Any]) -> None:
        """`next_event` then reads the response."""
        if self.streams:
            return await self._call("SendStreamingMessage", {"message": message})
        params = {"message": message, "configuration": {"returnImmediately": True}}
        return await self._call("SendMessage", params)

    async def subscribe(self, task_id: str) -> None:
        await self._call("SubscribeToTask", {"id": task_id})

    async def get(self, task_id: str) -> wire.Event:
        return wire.Event(task=await self._task("GetTask", {"id": task_id, "historyLength": 0}))

    async def cancel(self, task_id: str) -> None:
        await self._task("CancelTask", {"id": task_id})

    async def next_event(self) -> wire.Event | None:
        """Returns `None` if no response is open, or once it has ended."""
        with _as_failure():
            while not self._unread:
                if self._body is None:
                    return None
                if (data := await self._read()) is None:
                    await self.close()
                events = self._splitter.end() if data is None else self._splitter.feed(data)
                self._unread += (data for _, data in events)
            response = _read_event(self._unread.popleft())
        return _result(response.result, response.error)

    async def close(self) -> None:
        self._body = None
        self._unread.clear()
        await self._open.aclose()

    async def _task(self, method: str, params: dict[str, Any]) -> wire.Task:
        await self._call(method, params)
        with _as_failure():
            data = self._unread.popleft() if self._unread else await self._whole_body()
            response = msgspec.json.decode(data, type=wire.TaskResponse)
        return _result(response.result, response.error)

    async def _call(self, method: str, params: dict[str, Any]) -> None:
        await self.read_card()
        assert self._url is not None
        call = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params | self._tenant}
        with _as_failure():
            response = await self._request(self._url, json.dumps(call).encode())
            if "text/event-stream" not in response.headers.get("content-type", "").lower():
                self._unread.append(await self._whole_body())

    # HTTP

    async def _request(self, url: httpx2.URL, content: bytes | None) -> httpx2.Response:
        await self.close()
        source, is_own = self._source, _origin(url) == _origin(self._card_url)
        headers = httpx2.Headers({"a2a-version": "1.0"})
        headers["accept"] = "application/json" + ", text/event-stream" * bool(content)
        headers.update({"content-type": "application/json"} if content else {})
        headers.update(self._headers if is_own else {})
        build = httpx2.Request if isinstance(source, Pool) or not is_own else source.build_request
        request = build(
            "POST" if content else "GET",
            url,
            headers=headers,
            content=content,
            extensions={"timeout": TIMEOUT},
        )
        if is_own:
            self._with_secrets = request
        proxy = proxy_for(url) if isinstance(source, Pool) else None
        credentials: dict[str, Any] = {} if is_own else {"auth": None}
        exchange = Exchange(source, proxy, follow_redirects=False, **credentials)
        await self._open.enter_async_context(exchange)
        with anyio.fail_after(timings.remote_silence):
            response, self._body = await exchange.send(request)
        self._splitter = EventSplitter()
        if not response.is_success:
            raise await self._refusal(response.status_code, is_own=is_own)
        return response

    async def _refusal(self, status: int, *, is_own: bool) -> Failure:
        cause = f"it answered {status}"
        if not is_own:
            cause += " at the other origin that its card names, which gets no headers"
        with anyio.move_on_after(2), suppress(Failure), _as_failure():
            data = await self._whole_body()
            cause += f": {data[:2000].decode(errors='replace')}" * bool(data.strip())
        is_passing = status in (408, 429) or status >= 500
        return Failure(cause, is_refusal=status < 500 or status == 503, is_passing=is_passing)

    async def _read(self) -> bytes | None:
        assert self._body is not None
        with anyio.fail_after(timings.remote_silence):
            return await anext(self._body, None)

    async def _whole_body(self) -> bytes:
        body = bytearray()
        with anyio.fail_after(timings.remote_silence):
            while (data := await self._read()) is not None:
                body += data
                if len(body) > MAX_EVENT_BYTES:
                    raise Failure(f"its response is longer than {MAX_EVENT_BYTES >> 20} MiB")
        await self.close()
        return bytes(body).removeprefix(b"\xef\xbb\xbf")


@contextmanager
def _as_failure() -> Iterator[None]:
    try:
        yield
    except TimeoutError:
        raise Failure(f"its response has stalled for {timings.remote_silence:g} s") from None
    except NETWORK_ERRORS as error:
        failure = network_failure(error)
        is_unsent = isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout)
        raise Failure(str(failure), is_refusal=is_unsent, is_passing=failure.retryable) from None
    except ModelError as error:  # a limit of the stream, or a client that cannot be used
        raise Failure(str(error)) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Failure(f"its response is not A2A 1.0: {error}") from None


def _result(result: T | None, error: wire.Error | None) -> T:
    if error is not None:
        is_internal = error.code == INTERNAL_ERROR
        cause = f"it answered with the error {error.code}: {error.message}"
        raise Failure(cause, is_refusal=not is_internal, is_passing=is_internal)
    if result is None:
        raise Failure("its response is not A2A 1.0: it has neither `result` nor `error`")
    return result


def _endpoint(card_url: httpx2.URL, named: str) -> httpx2.URL:
    """Returns where requests go, given the address that the card names.

    A server behind a proxy or in a container often names an address that only it can reach, or
    plain HTTP. Such a request stays at the card's own origin, and so out of our own network.
    """
    try:
        url = card_url.join(named.strip())
        if url.scheme not in ("http", "https") or not url.host or (url.port or 0) >= 2**16:
            raise ValueError
    except (httpx2.InvalidURL, ValueError):
        raise Failure("its card names an address that is no http URL", is_refusal=True) from None
    is_inward = url.host != card_url.host and _is_local(url.host)
    if is_inward or _origin(url) == _origin(card_url) or url.scheme < card_url.scheme:
        own = card_url.copy_with(raw_path=url.raw_path)
        return own if url.query else own.copy_with(query=card_url.query or None)
    return url


def _origin(url: httpx2.URL) -> tuple[str, str, int | None]:
    return url.scheme, url.host, url.port


def _is_local(host: str) -> bool:
    try:
        return not ipaddress.ip_address(host).is_global
    except ValueError:  # a last label that begins with a digit is an address in another notation
        *others, last = host.rstrip(".").split(".")
        return not others or last in ("localhost", "local", "internal") or last[:1].isdigit()
