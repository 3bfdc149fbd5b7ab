"""One live connection to an MCP server, and its failures put into words."""

from __future__ import annotations

import itertools
import logging
import math
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import anyio
import httpx2
from mcp import Client, MCPError, types
from mcp.client import MCPMessage, NotificationFilter
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from meshflow._data.errors import MeshflowError, ToolError, describe, leaves
from meshflow._http.failures import network_failure
from meshflow._http.secrets import MAX_CAUSE_CHARACTERS
from meshflow._util.host import NativeTimeout, current_loop
from meshflow.tools.mcp._calling import DECLINED, Outcome, StateLost, ToolCalling, has_lost_state
from meshflow.tools.mcp._listing import list_tools, mend_listing
from meshflow.tools.mcp._transports import Transport, statuses

# For ending the session with an HTTP server. Ending a subprocess has limits of its own.
CLOSE_SECONDS = 2
# A question that comes this soon after a call was cancelled may be that call's.
LATE_QUESTION_SECONDS = 5
CLOSED = "is closed: use it inside its `async with server.connect()` block"

logger = logging.getLogger("meshflow.tools.mcp")


class NotTaken(Exception):
    """The connection was lost before a call reached its tool, so the call may be sent again."""


def server_error(name: str, what: str) -> MeshflowError:
    return MeshflowError(f"the MCP server {name!r} {what}")


class Connection:
    def __init__(self, name: str, transport: Transport) -> None:
        self.tools: dict[str, types.Tool] = {}
        self.names: set[str] = set()
        """Of every tool that it has listed."""
        self._has_changed = False
        self._name = name
        self._transport = transport
        self._client: Client | None = None
        self._ending: str | None = None
        self._is_retired = False
        self._calls: dict[object, ToolCalling] = {}
        """Those under way, by their progress tokens."""
        self._tokens = map("meshflow-{}".format, itertools.count(1))
        self._cancelled_at = -math.inf
        self._settled = anyio.Event()
        self._session_scope = anyio.CancelScope()
        self._transport_scope = anyio.CancelScope()
        self._last_resort: NativeTimeout | None = None

    @property
    def is_spent(self) -> bool:
        """Whether it will take no more calls. One that is still opening has yet to say why."""
        return self._ending is not None or (self._is_retired and self._settled.is_set())

    @property
    def is_open(self) -> bool:
        return self._client is not None and not self.is_spent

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
                    middleware=[partial(mend_listing, self._name), NotificationFilter(self._note)],
                    elicitation_callback=self._elicit,
                    elicitation_capabilities=types.ElicitationCapability(
                        form=types.FormElicitationCapability()
                    ),
                ) as client,
            ):
                await self._list(client)
                self._client = client
                self._settled.set()
                await anyio.sleep_forever()
        except Exception as error:
            self._fail(error, seen)  # now, or a slow close would be taken for a timeout
        finally:
            self._last_resort = None

    async def _list(self, client: Client) -> None:
        is_stale, self._has_changed = self._has_changed, False
        try:
            tools = await list_tools(client, is_stale=is_stale)
        except BaseException:
            self._has_changed |= is_stale
            raise
        if tools != self.tools:
            self.tools = tools
            self.names.update(tools)

    async def list_again(self, timeout: float | None) -> None:
        """Read `tools` again if they may have changed. If that fails, they stay as they are.

        A server without sessions sends no notice unasked, so its own cache hint decides.
        """
        if (client := self._client) is None or not self.is_open:
            return
        is_stateless = client.protocol_version in MODERN_PROTOCOL_VERSIONS
        if self._has_changed or (is_stateless and self._may_change):
            try:
                with anyio.fail_after(timeout):
                    await self._list(client)
            except Exception as error:
                cause = self._explain(error, [])
                logger.warning(
                    "the MCP server %r did not list its tools again: %s", self._name, cause
                )

    @property
    def _may_change(self) -> bool:
        offer = self._client and self._client.server_capabilities.tools
        return bool(offer and offer.list_changed)

    def _note(self, message: MCPMessage[Any]) -> MCPMessage[Any]:
        params = message.params or {}
        if message.method == "notifications/tools/list_changed":
            self._has_changed = True
        elif message.method == "notifications/progress":
            token = params.get("progressToken")
            if isinstance(token, str) and (calling := self._calls.get(token)) is not None:
                calling.report(params)
        return message

    async def _elicit(self, context: object, params: object) -> types.ElicitResult:
        """Such a request does not name its call. No user may get the question of another's."""
        is_late = anyio.current_time() < self._cancelled_at + LATE_QUESTION_SECONDS
        if len(self._calls) != 1 or is_late:
            return DECLINED
        return await next(iter(self._calls.values())).elicit(params)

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

    async def call(
        self,
        name: str,
        arguments: dict[str, Any],
        calling: ToolCalling,
        responses: Mapping[str, types.ElicitResult] | None,
        state: str | None,
    ) -> Outcome:
        """Make one round of a call."""
        if self.is_spent:
            raise NotTaken(self._transport.when_closed)
        assert self._client is not None
        seen: list[int] = []
        token = statuses.set(seen)
        self._calls[progress_token := next(self._tokens)] = calling
        try:
            return await self._client.session.call_tool(
                name,
                arguments,
                input_responses=None if responses is None else dict(responses),
                request_state=state,
                meta={"progress_token": progress_token},
                allow_input_required=True,
            )
        except anyio.get_cancelled_exc_class():
            self._cancelled_at = anyio.current_time()
            raise
        except Exception as error:
            self._has_changed |= isinstance(error, MCPError) and error.code == types.HEADER_MISMATCH
            is_lost = state is not None and has_lost_state(error)
            failure = StateLost() if is_lost else self._failure_of_call(name, error, seen)
        finally:
            statuses.reset(token)
            del self._calls[progress_token]
            self._has_changed |= self._may_change  # its notice may come after its result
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
