"""An MCP server with one effect: `mcp_server.py LOG ATTEMPT ARMED SIGNAL PID`."""

import json
import os
import signal
import sys

from witness import log

path, attempt, armed, number, client = sys.argv[1:]
signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # to end quietly when the client has been killed


def point(name):
    log(
        path,
        point=name,
        attempt=int(attempt),
        ends=name == armed,
        fails=name == armed and number == "0",
    )
    if name == armed:
        os.kill(int(client), int(number))
        if int(number) == signal.SIGKILL:
            sys.exit()


for request in map(json.loads, sys.stdin):
    answer = {"error": {"code": -32601, "message": "no such method"}}
    if request["method"] == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "post", "version": "1"}}
        answer = {"result": {"protocolVersion": "2025-06-18", **about}}
    elif request["method"] == "tools/list":
        answer = {"result": {"tools": [{"name": "post", "inputSchema": {"type": "object"}}]}}
    elif request["method"] == "tools/call":
        arguments = request["params"]["arguments"]
        point("before the effect of post")
        log(
            path,
            effect="post",
            attempt=int(attempt),
            stage=arguments["stage"],
            uses=[arguments["mark"]],
        )
        point("after the effect of post")
        answer = {"result": {"content": [{"type": "text", "text": "posted"}]}}
    if "id" in request:
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)
