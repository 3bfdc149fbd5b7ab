"""Noticing that llama.cpp has skipped a file or a search. No I/O.

Over Messages, build 9222 skips PDFs and the files in a tool's result, and answers as if they had
not been sent. This can go once it refuses them, as it does over its other protocols. It has no web
search either, and does not refuse a request for one.
"""

from __future__ import annotations

import json

import httpx2

from meshflow._data.errors import ModelError


def check_search(response: httpx2.Response) -> None:
    if response.headers.get("server") == "llama.cpp":
        raise ModelError("llama.cpp has no web search, and would answer without one")


def check_files(request: httpx2.Request, response: httpx2.Response) -> None:
    """Raise a `ModelError` whose words show the server's quirk, as a refusal's would."""
    if response.headers.get("server") != "llama.cpp" or not request.url.path.endswith("/messages"):
        return
    for message in json.loads(request.content)["messages"]:
        for block in message["content"] if isinstance(message["content"], list) else ():
            match block:
                case {"type": "document"}:
                    raise ModelError("llama.cpp skips PDFs")
                case {"type": "tool_result", "content": [*parts]}:
                    if any(part["type"] != "text" for part in parts):
                        raise ModelError("llama.cpp skips the files in a tool's result")
