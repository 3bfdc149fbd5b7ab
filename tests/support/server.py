"""A scriptable HTTP server on loopback. It runs in threads, so it outlives any event loop.

with Server(Response([token("Hi"), HANG])) as server:
    model = OpenAIChat("m", base_url=server.url)
    ...
    await server.wait_closed()      # or server.join() without a loop
"""

import contextlib
import json
import select
import socket
import threading
from collections.abc import Iterable

import anyio.to_thread
import attrs

PATIENCE = 10

HANG = object()
"""A step: send nothing more, until the client leaves."""
CUT = object()
"""A step: close the socket without ending the body."""

DONE = b"data: [DONE]\n\n"


def event(data):
    return b"data: " + json.dumps(data).encode() + b"\n\n"


def delta(finish_reason=None, **fields):
    return event({"choices": [{"index": 0, "delta": fields, "finish_reason": finish_reason}]})


def token(text):
    return delta(content=text)


def usage(input_tokens, output_tokens):
    counts = {"prompt_tokens": input_tokens, "completion_tokens": output_tokens}
    return event({"choices": [], "usage": counts})


@attrs.frozen
class Response:
    """Each step is bytes (sent as one HTTP chunk), an Event to wait for, `HANG` or `CUT`.

    With `status=None` no headers are sent, and bytes go out as they are.
    """

    steps: Iterable
    status: int | None = 200
    headers: dict = attrs.field(factory=dict)


def answer(*tokens):
    """A whole Chat Completions reply, to a prompt of 10 tokens."""
    return Response([*map(token, tokens), delta("stop"), usage(10, len(tokens)), DONE])


def refusal(status, error="no", headers=None):
    body = {"error": {"message": error} if isinstance(error, str) else error}
    headers = {"content-type": "application/json", **(headers or {})}
    return Response([json.dumps(body).encode()], status, headers)


@attrs.frozen
class Received:
    path: str
    headers: dict
    """Names are in lower case."""
    json: dict


class Server:
    """Plays its responses in order, and the last one ever after.

    A response may also be a function that makes one from the `Received`. `tls` is the server's
    `ssl.SSLContext`.
    """

    tls = None

    def __init__(self, *responses, tls=None):
        self.tls = tls or self.tls
        self.requests = []
        self.connections = 0
        """How many were ever accepted."""
        self._responses = responses
        self._open = set()
        self._threads = []
        self._changed = threading.Condition()
        self._stopping = False
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self._listener.setblocking(False)
        self.port = self._listener.getsockname()[1]
        self.url = f"{'https' if self.tls else 'http'}://127.0.0.1:{self.port}/v1"

    def __enter__(self):
        self._acceptor = threading.Thread(target=self._listen, name="server", daemon=True)
        self._acceptor.start()
        return self

    def __exit__(self, *exc_info):
        self._stopping = True
        socket.create_connection(("127.0.0.1", self.port)).close()  # wakes the acceptor
        self._acceptor.join()
        self._listener.close()
        self.hang_up()
        for thread in self._threads:
            thread.join()

    def hang_up(self):
        """End every connection, as a server does with those that have been idle for long."""
        with self._changed:
            for connection in self._open:
                with contextlib.suppress(OSError):
                    socket.socket.shutdown(connection, socket.SHUT_RDWR)  # beneath any TLS

    @property
    def open_connections(self):
        with self._changed:
            self._accept()
            return len(self._open)

    def block_until(self, condition):
        with self._changed:
            assert self._changed.wait_for(condition, PATIENCE), (
                f"gave up with {len(self._open)} connections open, {len(self.requests)} requests"
            )

    def join(self):
        """Block until every connection has closed. It keeps a running loop from helping."""
        self.block_until(lambda: not self.open_connections)

    async def wait_closed(self):
        await anyio.to_thread.run_sync(self.join)

    def _listen(self):
        while not self._stopping:
            select.select([self._listener], [], [])
            with self._changed:
                self._accept()

    def _accept(self):
        with contextlib.suppress(BlockingIOError):
            while True:
                connection, _ = self._listener.accept()
                connection.setblocking(True)
                if self.tls:
                    connection = self.tls.wrap_socket(
                        connection, server_side=True, do_handshake_on_connect=False
                    )
                self.connections += not self._stopping
                self._open.add(connection)
                thread = threading.Thread(
                    target=self._serve, args=[connection], name="server", daemon=True
                )
                self._threads.append(thread)
                thread.start()

    def _serve(self, connection):
        try:
            with contextlib.suppress(OSError), connection.makefile("rb") as reader:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                while (request := _read_request(reader)) and self._respond(connection, request):
                    pass
        finally:
            with self._changed:
                self._open.remove(connection)
                connection.close()
                self._changed.notify_all()

    def _respond(self, connection, request):
        """Returns whether the connection can take another request."""
        with self._changed:
            response = self._responses[min(len(self.requests), len(self._responses) - 1)]
            self.requests.append(request)
            self._changed.notify_all()
        if callable(response):
            response = response(request)
        framed = response.status is not None
        if framed:
            headers = {"content-type": "text/event-stream", "transfer-encoding": "chunked"}
            lines = "".join(f"{k}: {v}\r\n" for k, v in (headers | response.headers).items())
            connection.sendall(f"HTTP/1.1 {response.status} Status\r\n{lines}\r\n".encode())
        for step in response.steps:
            if step is HANG:
                while connection.recv(4096):
                    pass
            if step is HANG or step is CUT:
                return False
            if isinstance(step, threading.Event):
                while not step.wait(0.005):
                    if select.select([connection], [], [], 0)[0]:  # the client has left
                        return False
            elif step:
                connection.sendall(b"%x\r\n%b\r\n" % (len(step), step) if framed else step)
        if framed:
            connection.sendall(b"0\r\n\r\n")
        return framed


def _read_request(reader):
    """The next request, or `None` if the client left before it had sent a whole one."""
    lines = []
    while (line := reader.readline()) != b"\r\n":
        if not line:
            return None
        lines.append(line.decode("latin-1").strip())
    pairs = (line.split(":", 1) for line in lines[1:])
    headers = {name.lower(): value.strip() for name, value in pairs}
    size = int(headers.get("content-length", 0))
    body = reader.read(size)
    if len(body) < size:
        return None
    is_form = "urlencoded" in headers.get("content-type", "")
    return Received(lines[0].split()[1], headers, {} if is_form else json.loads(body or "{}"))
