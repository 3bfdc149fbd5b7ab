"""A real MCP server, made with the SDK: `sdk_server.py stdio|http`.

It says what happens to it by making files in its working directory.
"""

import json
import os
import socket
import sys
from pathlib import Path

import anyio
import uvicorn
from mcp import MCPError, types
from mcp.server import Server
from mcp.server.stdio import stdio_server

ODD = ["a.b", "a_b", "a/b", "天気", "x" * 100]
NAMES = ["add", "pid", "wait", "die", "reply", "refuse", "leak", *ODD, "echo"]
SCHEMAS = {"echo": {"properties": {"$top": {"type": "integer"}}}}


async def list_tools(ctx, params):
    start = int(params.cursor) if params and params.cursor else 0
    tools = [
        types.Tool(
            name=name,
            description=f"Does {name}.",
            input_schema={"type": "object", **SCHEMAS.get(name, {})},
        )
        for name in NAMES[start : start + 5]
    ]
    more = start + 5 < len(NAMES)
    return types.ListToolsResult(tools=tools, next_cursor=str(start + 5) if more else None)


def touch(name):
    Path(name).touch()


def note(name):
    with open(name, "a") as file:
        file.write(".")


def is_told(name):
    if found := Path(name).exists():
        Path(name).unlink()
    return found


async def call_tool(ctx, params):
    args, text = params.arguments, params.name
    match params.name:
        case "add":
            text = str(args["a"] + args["b"])
            note("added")
        case "echo":
            text = json.dumps(args)
        case "pid":
            text = str(os.getpid())
        case "wait":
            touch(f"{args['mark']}.started")
            try:
                await anyio.sleep_forever()
            finally:
                touch(f"{args['mark']}.cancelled")
        case "die":
            note("died")
            os._exit(3)
        case "reply":
            return types.CallToolResult.model_validate(args)
        case "refuse":
            raise MCPError(types.INVALID_PARAMS, "no such city")
        case "leak":
            request = ctx.request
            known = f"{request.headers['authorization']} {request.url}" if request else ""
            raise MCPError(types.INVALID_PARAMS, f"bad key {known or os.environ['KEY']}")
    return types.CallToolResult(content=[types.TextContent(text=text)])


server = Server("test", on_list_tools=list_tools, on_call_tool=call_tool)


async def over_stdio():
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


def replaying(message, receive):
    waiting = [message]

    async def again():
        return waiting.pop() if waiting else await receive()

    return again


def over_http():
    inner = server.streamable_http_app()
    sessions, forgotten = set(), set()

    async def app(scope, receive, send):
        headers = dict(scope.get("headers", ()))
        status = int(headers.get(b"x-status", 0))
        if b"x-old" in headers and headers.get(b"mcp-method") == b"server/discover":
            status = 400  # as from a server that has sessions and a handshake
        if headers.get(b"mcp-method") == b"tools/call":
            status = int(headers.get(b"x-call-status", 0))
        if b"x-forget" in headers and (session := headers.get(b"mcp-session-id")):
            if session not in sessions:
                note("sessions")
            sessions.add(session)
            if is_told("forget"):
                forgotten.update(sessions)
            if headers[b"x-forget"] == b"calls":
                message = await receive()
                receive = replaying(message, receive)
                if b"tools/call" in message.get("body", b""):
                    forgotten.add(session)
            if headers[b"x-forget"] == b"never":
                message = await receive()
                receive = replaying(message, receive)
                if b"tools/call" in message.get("body", b""):
                    await send({"type": "http.response.start", "status": 400})
                    return await send({"type": "http.response.body", "body": b"No session_date"})
            if session in forgotten and headers[b"x-forget"] == b"400":
                await send({"type": "http.response.start", "status": 400})
                return await send({"type": "http.response.body", "body": b"No valid session ID"})
            if session in forgotten:
                headers[b"mcp-session-id"] = b"unknown"
                scope = {**scope, "headers": list(headers.items())}
        if not status:
            return await inner(scope, receive, send)
        await send({"type": "http.response.start", "status": status})
        return await send({"type": "http.response.body"})

    with socket.create_server(("127.0.0.1", 0)) as listener:
        print(listener.getsockname()[1], flush=True)
        uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])


if __name__ == "__main__":
    over_http() if sys.argv[1] == "http" else anyio.run(over_stdio)
