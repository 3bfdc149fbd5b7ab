"""Real servers for the tests: ASGI servers in threads or processes, Redis, and a client."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress

import anyio
import httpx2
import pytest

from meshflow import StreamChunk
from tests.support.grammar import check_grammar
from tests.support.ports import free_port

PATIENCE = 20
STARTUP = 60
"""A new process takes seconds of CPU, for which it may compete with many others."""

# The product's times, shortened but in the same order.
HASTE = {"store_outage": 1.5, "log_lease": 2, "poll": 0.05, "log_read": 0.1}


def until(condition, patience=PATIENCE):
    """Poll for a state of another thread or process, and return it."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < patience, "gave up waiting"
        time.sleep(0.01 + min(waited / 10, 0.2))  # a long wait leaves the CPU to other tests
    return value


class Client(httpx2.Client):
    def __init__(self, url):
        # A server closes an idle connection after 5 s, and a request sent just then would be lost.
        limits = httpx2.Limits(keepalive_expiry=2)
        super().__init__(
            base_url=url, timeout=PATIENCE, limits=limits, verify=False, trust_env=False
        )

    def start(self, task="go", **options):
        """The id of a new background run."""
        response = self.post("/runs", json={"task": task, "background": True}, **options)
        assert response.status_code == 202, response.text
        return response.json()["id"]

    def attend(self, task="go"):
        return self.stream("POST", "/runs", json={"task": task})

    def follow(self, run_id, after=0):
        return self.stream("GET", f"/runs/{run_id}/events", headers={"Last-Event-ID": str(after)})

    def log(self, run_id, after=0):
        with self.follow(run_id, after) as response:
            return Events(response).to_end()

    def status(self, run_id):
        return self.get(f"/runs/{run_id}").json()["status"]

    def once(self, run_id, status):
        """What `GET /runs/{id}` says, once the run has `status`."""
        until(lambda: self.status(run_id) == status)
        return self.get(f"/runs/{run_id}").json()

    def answer(self, run_id, call_id, answer=True, **options):
        body = {"call_id": call_id, "answer": answer}
        return self.post(f"/runs/{run_id}/answers", json=body, **options)


class Events:
    """The chunks of an SSE response, and their positions, as far as they have been read."""

    def __init__(self, response):
        assert response.status_code == 200, response.read()
        self.chunks, self.positions = [], []
        self._unread = self._read(response)

    def _read(self, response):
        position = None
        for line in response.iter_lines():
            field, _, value = line.partition(": ")
            if field == "id":
                position = int(value) if value.isdigit() else value
            elif field == "data":
                self.chunks.append(StreamChunk.from_dict(json.loads(value)))
                self.positions.append(position)
                position = None
                yield self.chunks[-1]

    def __iter__(self):
        return self._unread

    def to_token(self):
        next(chunk for chunk in self._unread if chunk.is_token)
        return self

    def to_end(self):
        list(self._unread)
        return self

    @property
    def status(self):
        return check_grammar(self.chunks)

    @property
    def text(self):
        return "".join(chunk.content for chunk in self.chunks if chunk.is_token)

    @property
    def ending(self):
        """The last error's type, and the status. It does not ask that the chunks be a whole run."""
        *_, error, done = self.chunks
        assert error.is_error and done.is_done
        return error.metadata["type"], done.metadata["status"]


@contextmanager
def not_reading(client, path):
    """Send a request, and never read the answer."""
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", client.base_url.port))
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        connection.sendall(head.encode() + b'Content-Length: 13\r\n\r\n{"task":"go"}')
        yield connection


@contextmanager
def in_thread(app, server):
    """Serve `app` with `uvicorn`, or with `hypercorn` under trio, and give a client of it."""
    listener, stop = socket.create_server(("127.0.0.1", 0)), threading.Event()
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    run = {"uvicorn": _uvicorn, "hypercorn": _hypercorn}[server]
    thread = threading.Thread(target=run, args=[app, listener, stop], daemon=True)
    thread.start()
    try:
        with Client(url) as client:
            yield client
    finally:
        stop.set()
        thread.join(PATIENCE)
        assert not thread.is_alive()


def _uvicorn(app, listener, stop):
    import uvicorn

    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", lifespan="on"))

    async def main():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(server.serve, [listener])
            await anyio.to_thread.run_sync(stop.wait)
            server.should_exit = True

    anyio.run(main)


def _hypercorn(app, listener, stop):
    from hypercorn.config import Config
    from hypercorn.trio import serve

    config = Config()
    config.bind, config.errorlog = [f"fd://{listener.detach()}"], None

    async def main():
        await serve(app, config, shutdown_trigger=lambda: anyio.to_thread.run_sync(stop.wait))

    anyio.run(main, backend="trio")


class Process:
    """A Python program that says on stderr where it serves."""

    def __init__(self, folder, *arguments, **environment):
        self._log = folder / f"{id(self)}.log"
        with self._log.open("w") as log:
            self.popen = subprocess.Popen(
                [sys.executable, *arguments], cwd=folder, env=os.environ | environment, stderr=log
            )
        self._stack = ExitStack()

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        self.kill()
        self._stack.close()

    @property
    def stderr(self):
        return self._log.read_text()

    def client(self):
        def address():
            assert self.popen.poll() is None, self.stderr
            return re.search(r"http://127\.0\.0\.1:\d+(?=\s)", self.stderr)

        return self._stack.enter_context(Client(until(address, STARTUP)[0]))

    def kill(self):
        self.popen.kill()
        self.popen.wait()

    def wait(self):
        return self.popen.wait(PATIENCE)


def command(folder, *arguments, setup="", **environment):
    """`meshflow serve team:agent`, after the Python in `setup`. Its model is `MESHFLOW_MODEL`."""
    (folder / "team.py").write_text("from meshflow import Agent\nagent = Agent('writer')\n")
    program = f"import sys\n{setup}\nfrom meshflow.cli import main\nsys.exit(main())"
    defaults = {"MESHFLOW_TOKEN": "", "MESHFLOW_MODEL": "openai:unused"}
    arguments = ("serve", "team:agent", "--port", "0", *arguments)
    return Process(folder, "-c", program, *arguments, **defaults | environment)


def with_timings(**times):
    """Python that sets them in another process."""
    return f"from meshflow._util.timings import timings; vars(timings).update({times})"


IN_HASTE = with_timings(**HASTE)


def model_of(upstream):
    """The environment in which an agent without a model talks to `upstream`."""
    return {"MESHFLOW_MODEL": "openai:m", "OPENAI_BASE_URL": upstream.url, "OPENAI_API_KEY": "k"}


class Redis:
    def __init__(self, folder, *options):
        self._program = shutil.which("redis-server")
        if self._program is None:
            pytest.skip("redis-server is not on PATH")
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self._log = folder / "redis.log"
        self._options = ["--bind", "127.0.0.1", "--dir", folder, "--save", "", *options]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exc_info):
        self.kill()

    def start(self):
        with self._log.open("w") as log:
            arguments = [self._program, "--port", str(self.port), *self._options]
            self.popen = subprocess.Popen(arguments, stdout=log)
        until(lambda: "Ready to accept" in self._log.read_text())

    def kill(self):
        self.popen.kill()
        self.popen.wait()

    @contextmanager
    def frozen(self):
        self.popen.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            with suppress(ProcessLookupError):
                self.popen.send_signal(signal.SIGCONT)

    def call(self, *words):
        """Send one command, and return the first line of its answer."""
        parts = [str(word).encode() for word in words]
        request = b"".join(b"$%d\r\n%b\r\n" % (len(part), part) for part in parts)
        with socket.create_connection(("127.0.0.1", self.port)) as link, link.makefile() as reader:
            link.sendall(b"*%d\r\n%b" % (len(parts), request))
            answer = reader.readline().strip()
        assert not answer.startswith("-"), answer
        return answer
