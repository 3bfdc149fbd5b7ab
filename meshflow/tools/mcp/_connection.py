"""One live connection to an MCP server, and its failures put into words."""

from __future__ import annotations

import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from typing import Any

import anyio
import anyio.lowlevel
import httpx2
from mcp import Client, types
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from meshflow._data.errors import MeshflowError, ToolError, describe, leaves
from meshflow._data.files import File
from meshflow._http.failures import network_failure
from meshflow._http.secrets import MAX_CAUSE_CHARACTERS
from meshflow._util.host import NativeTimeout, current_loop
from meshflow._util.task_group import TaskGroup
from meshflow.tools.mcp._listing import list_tools, mend_listing
from meshflow.tools.mcp._results import as_text, as_value
from meshflow.tools.mcp._transports import Transport, statuses

# For ending the session with an HTTP server. Ending a subprocess has limits of its own.
CLOSE_SECONDS = 2


@asynccontextmanager
async def open_connection(
    name: str, transport: Transport, timeout: float | None
) -> AsyncIterator[Connection]:
    """Connect for the length of the block, with the SDK's client in a task of its own.

    Around the caller's block, the SDK's task groups would cancel that block when the server fails,
    and wrap whatever the block raises.
    """
    connection = Connection(name, transport)
    failure = None
    try:
        async with TaskGroup() as tasks:
            # An asyncio shutdown goes through the SDK's shield, and would strand the subprocess.
            tasks.start_soon(current_loop().undisturbed, connection.keep, name="meshflow MCP")
            try:
                await connection.wait_until_open(timeout)
                yield connection
            except anyio.get_cancelled_exc_class():
                raise
            except BaseException as error:
                failure = error
            finally:
                connection.close()
    finally:
        if failure is not None:
            raise failure


class Connection:
    def __init__(self, name: str, transport: Transport) -> None:
        self.tools: dict[str, types.Tool] = {}
        self._name = name
        self._transport = transport
        self._loop = anyio.lowlevel.current_token().native_token
        self._client: Client | None = None
        self._ending: str | None = None
        self._settled = anyio.Event()
        self._session_scope = anyio.CancelScope()
        self._transport_scope = anyio.CancelScope()
        self._last_resort: NativeTimeout | None = None

    async def keep(self) -> None:
        seen: list[int] = []
        statuses.set(seen)
        try:
            if self._ending is not None:
                return
            # Two scopes, so that a spawn is never cut short and there is time to end the session.
            with self._transport_scope:
                async with self._transport.open() as streams:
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
        with anyio.move_on_after(math.inf if timeout is None else timeout):
            await self._settled.wait()
        if not self._settled.is_set():
            self._end(f"did not answer within connect_timeout={timeout:g} s")
        self.check()

    def close(self) -> None:
        self._end("is closed: use it inside its `async with server.connect()` block")
        self._session_scope.cancel()
        self._transport_scope.deadline = anyio.current_time() + CLOSE_SECONDS
        if self._last_resort is not None:
            self._last_resort.reschedule(self._transport_scope.deadline)

    def check(self) -> None:
        if self._ending is not None:
            raise self._error(self._ending)
        if anyio.lowlevel.current_token().native_token is not self._loop:
            raise self._error("was connected in another event loop")

    async def call(self, name: str, arguments: dict[str, Any]) -> str | list[str | File]:
        self.check()
        assert self._client is not None
        seen: list[int] = []
        token = statuses.set(seen)
        try:
            result = await self._client.call_tool(name, arguments)
        except Exception as error:
            cause = self._explain(error, seen)
            # The model can correct its arguments, but not a connection or a key.
            lost = isinstance(error, ConnectionClosedError | SessionNotFoundError)
            fatal = lost or seen[-1:] in ([401], [403])
        else:
            if result.is_error:
                raise ToolError(self._transport.redact(as_text(result)) or "the tool failed")
            return as_value(result)
        finally:
            statuses.reset(token)
        # Chained to nothing: the SDK's error may quote a secret.
        self.check()
        raise self._error(f"failed in a call to {name!r}: {cause}") if fatal else ToolError(cause)

    def _fail(self, error: Exception, seen: list[int]) -> None:
        stage = "could not be connected" if self._client is None else "was disconnected"
        self._end(f"{stage}: {self._explain(next(leaves(error)), seen)}")

    def _end(self, ending: str) -> None:
        self._ending = self._ending or ending
        self._settled.set()

    def _error(self, what: str) -> MeshflowError:
        return MeshflowError(f"the MCP server {self._name!r} {what}")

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
