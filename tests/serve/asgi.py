"""A client that calls an ASGI app directly, so that requests can start in the same instant."""

import json

import anyio


class Call:
    def __init__(self, app, method, path, body=None, headers=()):
        self.status, self.body, self.responded = None, b"", anyio.Event()
        self.headers = {}
        self._app, self._unsent, self._gone = app, json.dumps(body).encode(), anyio.Event()
        headers = [(b"host", b"localhost"), (b"content-type", b"application/json"), *headers]
        path, _, query = path.partition("?")
        self._scope = {"type": "http", "method": method, "path": path, "headers": headers}
        self._scope["query_string"] = query.encode()

    async def run(self):
        await self._app(dict(self._scope), self._receive, self._send)
        return self

    def hang_up(self):
        self._gone.set()

    async def _receive(self):
        if body := self._unsent:
            self._unsent = None
            return {"type": "http.request", "body": body}
        await self._gone.wait()
        return {"type": "http.disconnect"}

    async def _send(self, message):
        await anyio.lowlevel.checkpoint()
        self.status = message.get("status", self.status)
        self.headers |= dict(message.get("headers", ()))
        self.body += message.get("body", b"")
        self.responded.set()
