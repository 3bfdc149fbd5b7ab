"""The definition of an MCP server, and its tools as an agent sees them."""

from __future__ import annotations

import os
import re
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Self, TypedDict, Unpack

import attrs
from mcp import types
from pydantic_core import from_json

from meshflow._data.errors import MeshflowError
from meshflow._data.messages import ToolCall, ToolSpec
from meshflow._util import checks
from meshflow.tools._base import (
    Action,
    ApprovalRule,
    GetResource,
    Tool,
    ToolProvider,
    wire_name,
    with_checksum,
    with_name,
)
from meshflow.tools.mcp._connection import Connection
from meshflow.tools.mcp._link import Link, open_link
from meshflow.tools.mcp._transports import Transport, over_http, over_stdio


class _Settings(TypedDict, total=False):
    name: str
    only: Iterable[str] | None
    prefix: str
    needs_approval: bool | Iterable[str] | ApprovalRule
    editable: bool
    timeout: float | None
    connect_timeout: float | None


def _only(names: Iterable[str] | None) -> tuple[str, ...] | None:
    return None if names is None else checks.each("only", names, str)


def _approval(given: bool | Iterable[str] | ApprovalRule) -> bool | tuple[str, ...] | ApprovalRule:
    if isinstance(given, bool) or callable(given):
        return given
    return checks.each("needs_approval", given, str)


@attrs.frozen(eq=False, repr=False, kw_only=True)
class MCPServer(ToolProvider):
    """How to reach an MCP server, and which of its tools to offer. Made by `stdio` or `http`.

    Each run opens a connection of its own and closes it, unless this came from `connect`.

    Both ways of making one take these keywords.

    Args:
        name: What errors call the server.
        only: The tools to offer, by the server's own names. By default, all.
        prefix: Put before each tool's name, to keep two servers apart.
        needs_approval: `True`, the tools whose calls need it, or a function as for `tool`.
        editable: An approver may give those calls other arguments.
        timeout: Seconds for each call, or `None`.
        connect_timeout: Seconds to start and list the tools, or `None`.
    """

    _transport: Transport
    name: str
    _only: tuple[str, ...] | None = attrs.field(default=None, converter=_only)
    _prefix: str = ""
    _needs_approval: bool | tuple[str, ...] | ApprovalRule = attrs.field(
        default=False, converter=_approval
    )
    _editable: bool = False
    _timeout: float | None = 300
    _connect_timeout: float | None = 60
    _shared: Link | None = None

    def __attrs_post_init__(self) -> None:
        checks.instance("name", self.name, str)
        checks.flags(editable=self._editable)
        checks.amount("timeout", self._timeout)
        checks.amount("connect_timeout", self._connect_timeout)
        if not re.fullmatch(r"[A-Za-z0-9_-]{0,32}", checks.instance("prefix", self._prefix, str)):
            raise ValueError(
                f"prefix must be at most 32 letters, digits, _ or -; not {self._prefix!r}"
            )

    @classmethod
    def stdio(
        cls,
        command: str | os.PathLike[str],
        *args: str | os.PathLike[str],
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        **settings: Unpack[_Settings],
    ) -> Self:
        """A server that is started as a subprocess, without a shell.

        Args:
            command: The program to run.
            args: Its arguments, each given separately.
            env: Its environment variables. It inherits only a few, such as `PATH` and `HOME`.
            cwd: The folder to run it in.
            settings: The keywords that `MCPServer` lists.
        """
        transport = over_stdio(command, args, env or {}, cwd)
        settings.setdefault("name", transport.name)
        return cls(transport=transport, **settings)

    @classmethod
    def http(
        cls, url: str, *, headers: Mapping[str, str] | None = None, **settings: Unpack[_Settings]
    ) -> Self:
        """A server that speaks streamable HTTP.

        Args:
            url: Its endpoint, such as `http://localhost:8000/mcp`.
            headers: Sent with every request, such as `Authorization`.
            settings: The keywords that `MCPServer` lists.
        """
        transport = over_http(url, headers or {})
        settings.setdefault("name", transport.name)
        return cls(transport=transport, **settings)

    def __repr__(self) -> str:
        return f"<MCPServer {self.name!r}>"

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[Self]:
        """This server with one open connection, which runs share until the block ends.

        If the connection is lost, the next run or call that needs it connects again.
        """
        async with open_link(
            self.name, self._transport, self._connect_timeout, self._check_names
        ) as link:
            yield attrs.evolve(self, shared=link)

    async def _tools(self, resource: GetResource, *, is_first: bool) -> list[Tool]:
        if (link := self._shared) is None:
            return await (await resource(self, self.connect))._tools(resource, is_first=is_first)
        return await link.tools(partial(self._offered, link), may_connect=is_first)

    def _offered(self, link: Link, listed: Mapping[str, types.Tool]) -> list[Tool]:
        names = [name for name in listed if self._only is None or name in self._only]
        aliases = _aliases(names, self._prefix)
        return [self._tool(link, listed[name], alias) for name, alias in aliases.items()]

    def _check_names(self, connection: Connection) -> None:
        """Refuse unknown names, or a typo in `needs_approval` would let a tool run unasked."""
        for setting, names in (("only", self._only), ("needs_approval", self._needs_approval)):
            for name in names if isinstance(names, tuple) else ():
                if name not in connection.names:
                    known = ", ".join(map(repr, connection.tools)) or "none"
                    raise MeshflowError(
                        f"the MCP server {self.name!r} has no tool {name!r}, "
                        f"which {setting}= names; its tools are: {known}"
                    )

    def _tool(self, link: Link, listed: types.Tool, alias: str) -> Tool:
        def prepare(call: ToolCall) -> Action:
            # Half a surrogate pair, say, would bring down the SDK's writer and the connection.
            if from_json(call.arguments.encode(), allow_inf_nan=False) is None and guard:
                raise ValueError("the arguments must be a JSON object")
            arguments = call.args
            return lambda site: link.call(listed.name, arguments, site)

        given = self._needs_approval
        guard = listed.name in given if isinstance(given, tuple) else given
        description = listed.description or listed.title or ""
        if not listed.name.isascii():
            description = with_name(listed.name, description)
        return Tool(
            ToolSpec(alias, description, listed.input_schema),
            prepare,
            timeout=self._timeout,
            needs_approval=guard,
            editable=self._editable,
        )


def _aliases(names: list[str], prefix: str) -> dict[str, str]:
    """What the model calls each tool. `a.b` becomes `a_b`, unless another tool has that name."""
    taken = {"", *(prefix + name for name in names)}
    aliases = {}
    for name in names:
        alias = wire_name(prefix + name)
        if alias in taken and not (name and alias == prefix + name):
            alias = with_checksum(alias, name)
        taken.add(alias)
        aliases[name] = alias
    return aliases
