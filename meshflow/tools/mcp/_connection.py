"""One live connection to an MCP server, and its failures put into words."""

from __future__ import annotations

import math
from contextlib import nullcontext
from functools import partial
from typing import Any

import anyio
import httpx2
from mcp import Client, types
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from meshflow._data.errors import MeshflowError, ToolError, describe, leaves
from meshflow._data.files import File
from meshflow._http.failures import network_failure
from meshflow._http.secrets import MAX_CAUSE_CHARACTERS
from meshflow._util.host import NativeTimeout, current_loop
from meshflow.tools.mcp._listing import list_tools, mend_listing
from meshflow.tools.mcp._results import as_text, as_value
from meshflow.tools.mcp._transports import Transport, statuses

# For ending the session with an HTTP server. Ending a subprocess has limits of its own.
CLOSE_SECONDS = 2
CLOSED = "is closed: use it inside its `async with server.connect()` block"


class NotTaken(Exception):
    """The connection was lost before a call reached its tool, so the call may be sent again."""


def server_error(name: str, what: str) -> MeshflowError:
    return MeshflowError(f"the MCP server {name!r} {what}")


class Connection:
    def __init__(self, name: str, transport: Transport) -> None:
        self.tools: dict[str, types.Tool] = {}
        self._name = name
        self._transport = transport
        self._client: Client | None = None
        self._ending: str | None = None
        self._is_retired = False
        self._calls = 0
        self._settled = anyio.Event()
        self._session_scope = anyio.CancelScope()
        self._transport_scope = anyio.CancelScope()
        self._last_resort: NativeTimeout | None = None

    @property
    def is_spent(self) -> bool:
        """Whether it will take no more calls. One that is still opening has yet to say why."""
        return self._ending is not None or (self._is_retired and self._settled.is_set())

    async def keep(self) -> None:
        seen: list[int] = []
        statuses.set(seen)
        try:
            if self._ending is not None:
                return
            # Two scopes, so that a spawn is never cut short and there is time to end the session.
            with self._transport_scope:
                async with self._transport.open(self.retire) as streams:
                    with self._session_scope:
                        await self._serve(streams, seen)
        except Exception as error:
            self._fail(error, seen)
        finally:
            self._end("was disconnected")

    async def _serve(self, streams: Any, seen: list[int]) -> None:
        # If a shutdown cancels the SDK's reader before its first step, `TaskGroup.start` in anyio
        # 4.16 waits for it for ever, behind a shield that only asyncio's own cancellation passes.
        # The native timeout can go once anyio notices such a task's end.
        try:
            async with (
                current_loop().native_timeout() as self._last_resort,
                # By the time a result could fail its schema, the call has had its effect.
                Client(
                    nullcontext(streams),
                    validate_tool_results=False,
                    middleware=[partial(mend_listing, self._name)],
                ) as client,
            ):
                self.tools = await list_tools(client)
                self._client = client
                self._settled.set()
                await anyio.sleep_forever()
        except Exception as error:
            self._fail(error, seen)  # now, or a slow close would be taken for a timeout
        finally:
            self._last_resort = None

    async def wait_until_open(self, timeout: float | None) -> None:
        if not self._settled.is_set():
            with anyio.move_on_after(math.inf if timeout is None else timeout):
                await self._settled.wait()
        if not self._settled.is_set():
            self.close(f"did not answer within connect_timeout={timeout:g} s")
        if self._client is None:
            raise server_error(self._name, str(self._ending))

    def retire(self) -> None:
        """Take no more calls, and close once those under way have their own outcomes."""
        self._is_retired = True
        if self._client is not None and not self._calls:
            self.close("was disconnected")

    def close(self, ending: str = CLOSED) -> None:
        self._end(ending)
        if not self._session_scope.cancel_called:
            self._session_scope.cancel()
            self._transport_scope.deadline = anyio.current_time() + CLOSE_SECONDS
            if self._last_resort is not None:
                self._last_resort.reschedule(self._transport_scope.deadline)

    async def call(self, name: str, arguments: dict[str, Any]) -> str | list[str | File]:
        if self.is_spent:
            raise NotTaken(self._transport.when_closed)
        assert self._client is not None
        seen: list[int] = []
        token = statuses.set(seen)
        self._calls += 1
        try:
            result = await self._client.call_tool(name, arguments)
        except Exception as error:
            failure = self._failure_of_call(name, error, seen)
        else:
            if result.is_error:
                raise ToolError(self._transport.redact(as_text(result)) or "the tool failed")
            return as_value(result)
        finally:
            statuses.reset(token)
            self._calls -= 1
            if self._is_retired:
                self.retire()
        raise failure  # chained to nothing, since the SDK's error may quote a secret

    def _failure_of_call(self, name: str, error: Exception, seen: list[int]) -> Exception:
        if self._ending is not None:
            return server_error(self._name, self._ending)
        cause = self._explain(error, seen)
        is_forgotten = isinstance(error, SessionNotFoundError)
        is_broken = isinstance(error, ConnectionClosedError)
        if is_forgotten or (is_broken and not self._transport.survives_breaks):
            self.retire()
        if is_forgotten and all(status >= 300 for status in seen):
            return NotTaken(cause)
        # The model can correct its arguments, but not a connection or a key.
        if is_forgotten or is_broken or seen[-1:] in ([401], [403]):
            return server_error(self._name, f"failed in a call to {name!r}: {cause}")
        return ToolError(cause)

    def _fail(self, error: Exception, seen: list[int]) -> None:
        stage = "could not be connected" if self._client is None else "was disconnected"
        self._end(f"{stage}: {self._explain(next(leaves(error)), seen)}")

    def _end(self, ending: str) -> None:
        self._ending = self._ending or ending
        self._settled.set()

    def _explain(self, error: BaseException, seen: list[int]) -> str:
        cause = describe(error)
        if isinstance(error.__cause__, httpx2.RequestError):
            cause = str(network_failure(error.__cause__))
        elif isinstance(error, ConnectionClosedError):
            cause = self._transport.when_closed
        elif isinstance(error, OSError) and error.strerror and error.filename:
            # It names the command or `cwd`, and a command line mistaken for one may hold a key.
            path, *rest = str(error.filename).split()
            advice = " ... (give each argument separately)" if rest else ""
            cause = f"{error.strerror}: {path}{advice}"
        elif seen and seen[-1] >= 400:
            cause = f"HTTP {seen[-1]} {httpx2.codes.get_reason_phrase(seen[-1])}: {cause}"
        words = self._transport.redact(cause)[:MAX_CAUSE_CHARACTERS]
        return "".join(c if c.isprintable() else " " for c in words)
