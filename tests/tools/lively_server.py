"""An MCP server, made with the SDK, that reports, asks and changes: `lively_server.py stdio|http`.

Over HTTP, the header `X-Old` makes it a server with sessions. Its effects are lines in `effects`.
"""

import socket
import sys
from typing import Annotated

import anyio
import uvicorn
from mcp.server import MCPServer
from mcp.server.mcpserver import Context, Elicit, Resolve
from pydantic import BaseModel

server = MCPServer("lively", log_level="CRITICAL")


class Seat(BaseModel):
    seat: str


class Meal(BaseModel):
    dish: str
    is_large: bool


def record(effect):
    with open("effects", "a") as file:
        print(effect, file=file)
    return effect


@server.tool()
async def count(ctx: Context, hangs: bool = False) -> str:
    await ctx.report_progress(1, 3)
    await ctx.report_progress(2, 3, "nearly")
    await ctx.report_progress(1234567)
    if hangs:
        await anyio.sleep_forever()
    return "counted"


@server.tool()
async def unlock(ctx: Context) -> str:
    server.add_tool(lambda: "treasure", name="vault")
    server.remove_tool("count")
    await ctx.notify_tools_changed()
    await ctx.session.send_tool_list_changed()
    return "unlocked"


def which_seat() -> Elicit[Seat]:
    return Elicit("Which seat?", Seat)


def which_meal(seat: Annotated[Seat, Resolve(which_seat)]) -> Elicit[Meal]:
    return Elicit(f"What to eat at {seat.seat}?", Meal)


@server.tool()
def book(
    seat: Annotated[Seat, Resolve(which_seat)], meal: Annotated[Meal, Resolve(which_meal)]
) -> str:
    return record(f"booked {seat.seat} with {meal.dish}")


def over_http():
    inner = server.streamable_http_app()

    async def app(scope, receive, send):
        headers = dict(scope.get("headers", ()))
        if not (b"x-old" in headers and headers.get(b"mcp-method") == b"server/discover"):
            return await inner(scope, receive, send)
        await send({"type": "http.response.start", "status": 400})
        return await send({"type": "http.response.body"})

    with socket.create_server(("127.0.0.1", 0)) as listener:
        print(listener.getsockname()[1], flush=True)
        uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])


if __name__ == "__main__":
    over_http() if sys.argv[1] == "http" else server.run()
