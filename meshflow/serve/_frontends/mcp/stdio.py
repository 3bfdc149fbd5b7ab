"""MCP on the standard streams, for a host that starts the server itself."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TextIO

import anyio
from mcp.server.stdio import stdio_server
from starlette.requests import Request

from meshflow.serve._config import Config
from meshflow.serve._frontends.mcp import Mcp
from meshflow.serve._frontends.mcp.server import Call, Context, new_server
from meshflow.serve._handler import Handler


async def serve(
    config: Config, new_handler: Callable[[Request], Awaitable[Handler]], stdout: TextIO
) -> None:
    async def new_call(ctx: Context) -> Call:
        return Call(await new_handler(_request(config)), ctx)

    server = new_server(config, new_call)
    async with stdio_server(stdout=anyio.wrap_file(stdout)) as (read, write):
        await server.run(read, write, server.create_initialization_options())


def _request(config: Config) -> Request:
    """`prepare` and `may_answer` get this. Whoever has started the process needs no token."""
    headers = {"host": "localhost", "authorization": f"Bearer {config.token or ''}"}
    return Request(
        {
            "type": "http",
            "method": "POST",
            "path": Mcp.path,
            "query_string": b"",
            "headers": [(name.encode(), value.encode()) for name, value in headers.items()],
        }
    )
