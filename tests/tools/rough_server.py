"""A stdio server that starts at once and misbehaves as its arguments say, as the SDK's cannot."""

import json
import os
import signal
import sys
from pathlib import Path

if "stubborn" in sys.argv:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
Path(f"{os.getpid()}.pid").touch()
if "crash" in sys.argv:
    sys.exit(1)

for line in sys.stdin:
    request = json.loads(line)
    if "mute" in sys.argv or "id" not in request or request["method"] == "tools/call":
        continue
    answer = {"error": {"code": -32601, "message": "no such method"}}
    if request["method"] == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "rough", "version": "1"}}
        answer = {"result": {"protocolVersion": "2025-06-18", **about}}
    elif request["method"] == "tools/list":
        tools = [{"name": "hang", "inputSchema": {"type": "object"}}]
        answer = {"result": {"tools": tools, "nextCursor": "1" if "endless" in sys.argv else None}}
    print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)

if "stubborn" in sys.argv:
    Path("stdin.closed").touch()
    signal.pause()
