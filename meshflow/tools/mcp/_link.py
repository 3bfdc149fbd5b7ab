"""An MCP server for the length of a block, with a new connection whenever the last one is lost."""

from __future__ import annotations

import logging
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from contextvars import copy_context
from functools import partial
from typing import Any

import anyio
import anyio.lowlevel
from mcp import types

from meshflow._data.errors import ToolError
from meshflow._data.files import File
from meshflow._util.host import current_loop
from meshflow._util.task_group import TaskGroup
from meshflow.tools._base import CallSite, Tool
from meshflow.tools.mcp._calling import Outcome, ToolCalling
from meshflow.tools.mcp._connection import CLOSED, Connection, NotTaken, server_error
from meshflow.tools.mcp._results import as_text, as_value
from meshflow.tools.mcp._transports import Transport

logger = logging.getLogger("meshflow.tools.mcp")

Vet = Callable[[Connection], None]
"""Raises if a connection's tools must not be used."""


@asynccontextmanager
async def open_link(
    name: str, transport: Transport, timeout: float | None, vet: Vet
) -> AsyncIterator[Link]:
    """Connect for the length of the block, with each of the SDK's clients in a task of its own.

    Around the caller's block, the SDK's task groups would cancel that block when the server fails,
    and wrap whatever the block raises.
    """
    failure = None
    try:
        async with TaskGroup() as tasks:
            link = Link(name, transport, timeout, vet, tasks)
            try:
                await link.connection()
                yield link
            except anyio.get_cancelled_exc_class():
                raise
            except BaseException as error:
                failure = error
            finally:
                link.close()
    finally:
        if failure is not None:
            raise failure


class Link:
    def __init__(
        self, name: str, transport: Transport, timeout: float | None, vet: Vet, tasks: TaskGroup
    ) -> None:
        self._name = name
        self._transport = transport
        self._timeout = timeout
        self._vet = vet
        self._tasks = tasks
        self._context = copy_context()
        self._loop = anyio.lowlevel.current_token().native_token
        self._is_closed = False
        self._made: tuple[object, list[Tool]] | None = None
        self._kept: set[Connection] = set()
        """The current connection, and earlier ones that still have calls or are closing."""
        self._current = self._connect()

    async def connection(self) -> Connection:
        """An open connection. All who ask while one is being made share that attempt."""
        if self._is_closed:
            raise server_error(self._name, CLOSED)
        if anyio.lowlevel.current_token().native_token is not self._loop:
            raise server_error(self._name, "was connected in another event loop")
        if self._current.is_spent:
            logger.warning("the MCP server %r is being connected again", self._name)
            self._current.retire()
            self._current = self._connect()
        connection = self._current
        await connection.wait_until_open(self._timeout)
        try:
            self._vet(connection)
        except Exception:
            connection.retire()  # so that a server that has been put right is listed afresh
            raise
        return connection

    async def tools(
        self, make: Callable[[Mapping[str, types.Tool]], list[Tool]], *, may_connect: bool
    ) -> list[Tool]:
        """Returns what `make` makes of the server's list. It is called once for each new list."""
        is_new = self._made is None or self._current.is_spent
        connection = await self.connection() if may_connect else self._current
        if not is_new:
            await connection.list_again(self._timeout)
        if self._made is None or (connection.is_open and self._made[0] is not connection.tools):
            self._made = connection.tools, make(connection.tools)
        return self._made[1]

    async def call(
        self, name: str, arguments: dict[str, Any], site: CallSite
    ) -> str | list[str | File]:
        calling = ToolCalling(site, self._transport.redact)
        result = await calling.in_rounds(partial(self._send, name, arguments, calling))
        if result.is_error:
            raise ToolError(self._transport.redact(as_text(result)) or "the tool failed")
        return as_value(result)

    async def _send(
        self,
        name: str,
        arguments: dict[str, Any],
        calling: ToolCalling,
        responses: Mapping[str, types.ElicitResult] | None,
        state: str | None,
    ) -> Outcome:
        async def send() -> Outcome:
            return await (await self.connection()).call(name, arguments, calling, responses, state)

        try:
            return await calling.during(send)
        except NotTaken:
            pass
        try:
            return await calling.during(send)
        except NotTaken as refusal:
            raise server_error(self._name, f"failed in a call to {name!r}: {refusal}") from None

    def close(self) -> None:
        self._is_closed = True
        for connection in self._kept:
            connection.close()

    def _connect(self) -> Connection:
        connection = Connection(self._name, self._transport)
        self._kept.add(connection)
        # The task outlives the run that happens to ask, so it must not have that run's variables.
        self._context.run(
            lambda: self._tasks.start_soon(self._keep, connection, name="meshflow MCP")
        )
        return connection

    async def _keep(self, connection: Connection) -> None:
        # An asyncio shutdown goes through the SDK's shield, and would strand the subprocess.
        await current_loop().undisturbed(connection.keep)
        self._kept.remove(connection)
