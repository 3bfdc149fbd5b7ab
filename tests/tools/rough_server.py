"""A stdio server that starts at once and misbehaves as its arguments say, as the SDK's cannot."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

if "stubborn" in sys.argv or "deaf" in sys.argv:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
if "helper" in sys.argv:  # it inherits stdout, and whether SIGTERM is ignored
    nap = [sys.executable, "-S", "-c", "import time; time.sleep(20)"]
    helper = subprocess.Popen(nap, stdin=subprocess.DEVNULL)
    Path(f"{helper.pid}.helper").touch()
Path(f"{os.getpid()}.pid").touch()
if Path("manner").exists():  # for a server that is started again
    sys.argv.append(Path("manner").read_text())
if "crash" in sys.argv:
    sys.exit(1)

for line in sys.stdin:
    request = json.loads(line)
    if request["method"] == "tools/call" and "die" in sys.argv:
        os._exit(1)
    if request["method"] == "tools/call" and "noisy" in sys.argv:
        result = b'{"content": [{"type": "text", "text": "caf\xe9"}]}'
        reply = b'{"jsonrpc": "2.0", "id": %d, "result": %b}' % (request["id"], result)
        os.write(1, b"Starting up...\n\n" + reply + b"\r\n")
        os._exit(0)
    if request["method"] == "tools/call" and "pid" in sys.argv:
        result = {"content": [{"type": "text", "text": str(os.getpid())}]}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
    if request["method"] == "tools/call" and "halves" in sys.argv:
        result = {
            "content": [{"type": "text", "text": "\ud83d"}],
            "structuredContent": {"\udce9": 1},
        }
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
    if "mute" in sys.argv or "id" not in request or request["method"] == "tools/call":
        continue
    answer = {"error": {"code": -32601, "message": "no such method"}}
    if request["method"] == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "rough", "version": "1"}}
        answer = {"result": {"protocolVersion": "2025-06-18", **about}}
    elif request["method"] == "tools/list":
        tools = [
            {
                "name": "renamed" if "renamed" in sys.argv else "hang",
                "inputSchema": {"type": "object"},
            }
        ]
        cursor = str(request["id"]) if "endless" in sys.argv else None
        answer = {"result": {"tools": tools, "nextCursor": cursor}}
        if pages := json.loads(os.environ.get("PAGES", "{}")):  # by cursor
            page = pages.get(request.get("params", {}).get("cursor", "first"))
            answer = {"result": page} if page else {"error": {"code": -32000, "message": "cursor?"}}
    print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **answer}), flush=True)

if "stubborn" in sys.argv:
    Path("stdin.closed").touch()
    signal.pause()
