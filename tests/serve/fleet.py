"""Processes that serve or work on `worker_team`, its model, and a reader who never gives up."""

import json
import shutil
import subprocess
import threading
from collections import Counter
from contextlib import suppress
from pathlib import Path

import httpx2
import pytest

from tests.serve.servers import STARTUP, Client, Events, Process, model_of, until
from tests.support.ports import free_port
from tests.support.server import DONE, HANG, Response, delta, token, usage

ROOT = Path(__file__).parent.parent.parent


def obey(request):
    """The task is a script with a word for each reply: a tool, `hang`, or a name for `work`."""
    messages = request.json["messages"]
    script = next(message["content"] for message in messages if message["role"] == "user").split()
    turn = sum(message["role"] == "assistant" for message in messages)
    if turn >= len(script):
        return Response([token("The "), token("end."), delta("stop"), usage(10, 2), DONE])
    steps = [token(f"{script[turn]}"), token(", ")]
    if script[turn] == "hang":
        return Response([*steps, HANG])
    function = {"name": "work", "arguments": json.dumps({"name": script[turn]})}
    if script[turn] in ("refund", "crash"):
        function = {"name": script[turn], "arguments": "{}"}
    call = delta(tool_calls=[{"index": 0, "id": f"call{turn}", "function": function}])
    return Response([*steps, call, delta("tool_calls"), usage(10, 2), DONE])


def text_of(script):
    return "".join(f"{word}, " for word in script.split()) + "The end."


class Fleet:
    def __init__(self, stack, folder, upstream, *flags, lease=None):
        self.folder, self.upstream = folder, upstream
        self._stack, self._flags = stack, flags
        self._setup = ""
        if lease is not None:
            self._setup = f"meshflow.durable.Journal.__init__.__kwdefaults__['lease'] = {lease}"

    def start(self, command, *flags, setup="", **environment):
        imports = "import os, sys, meshflow.cli, meshflow.durable"
        program = "\n".join([imports, self._setup, setup, "sys.exit(meshflow.cli.main())"])
        arguments = (command, "tests.serve.worker_team:agent", *self._flags, *flags)
        environment |= {"PYTHONPATH": str(ROOT), "MESHFLOW_TOKEN": "", **model_of(self.upstream)}
        process = Process(self.folder, "-c", program, *arguments, **environment)
        return self._stack.enter_context(process)

    def replica(self, *flags, port=0, **options):
        return self.start("serve", "--approvals", "--port", str(port), *flags, **options)

    def workers(self, count=1, *flags, **options):
        workers = [self.start("worker", *flags, **options) for _ in range(count)]
        for worker in workers:
            until(lambda w=worker: "working on" in w.stderr or w.popen.poll() is not None, STARTUP)
            assert worker.popen.poll() is None, worker.stderr
        return workers

    @property
    def effects(self):
        """Each is the tool's name, and for `work` its process and its event loop."""
        path = self.folder / "effects"
        return [line.split() for line in path.read_text().splitlines()] if path.exists() else []

    def count(self):
        return Counter(name for name, *_ in self.effects)

    def inside(self, name):
        """Wait until the tool is at work on `name`, and return the id of its process."""
        return int(until(lambda: [e for e in self.effects if e[0] == name])[0][1])

    def finish(self, name):
        (self.folder / name).touch()


class Reader(threading.Thread):
    """Follows a run as an EventSource does, at whichever of `urls` answers."""

    def __init__(self, run_id, *urls):
        super().__init__(daemon=True)
        self.chunks, self.statuses, self.restarts = [], [], 0
        self._run_id, self._urls, self._last_id = run_id, list(urls), 0
        self._is_over = threading.Event()
        self.start()

    def run(self):
        while not self._is_over.wait(0.02):
            self._urls.append(url := self._urls.pop(0))
            with suppress(httpx2.TransportError), Client(url) as http:
                self._read(http)

    def _read(self, http):
        with http.follow(self._run_id, self._last_id) as response:
            if response.status_code == 204:
                self._is_over.set()
            elif response.status_code == 200:
                events = Events(response)
                for chunk in events:
                    self._last_id = events.positions[-1] or self._last_id
                    self.chunks.append(chunk)
                    if chunk.kind == "restart":
                        self.chunks, self.restarts = [], self.restarts + 1
                    elif chunk.is_done:
                        self.statuses.append(chunk.metadata["status"])

    def text(self):
        """Once the server has said that no more will come."""
        assert self._is_over.wait(60), "the reader is still waiting"
        return "".join(chunk.content for chunk in self.chunks if chunk.is_token)


class Temporal:
    def __init__(self, folder, *, is_in_memory=False):
        pytest.importorskip("temporalio")
        if (program := shutil.which("temporal")) is None:
            pytest.skip("temporal is not on PATH; conda-forge has it as temporalio-cli")
        self.address = f"127.0.0.1:{free_port()}"
        self._log, self._program = folder / "temporal.log", program
        self._flags = ["--headless", "--ip", "127.0.0.1", "--port", self.address[10:]]
        self._flags += [] if is_in_memory else ["--db-filename", folder / "temporal.db"]

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exc_info):
        self.kill()

    def start(self):
        with self._log.open("w") as log:
            self.popen = subprocess.Popen(
                [self._program, "server", "start-dev", *self._flags],
                env={"TEMPORAL_VERSION_CHECK_DISABLED": "1", "HOME": str(self._log.parent)},
                stdout=log,
                stderr=log,
            )
        until(lambda: "Metrics:" in self._log.read_text() or self.popen.poll() is not None, STARTUP)
        assert self.popen.poll() is None, self._log.read_text()

    def kill(self):
        self.popen.kill()
        self.popen.wait()

    def lose_data(self):
        self.kill()
        for path in self._log.parent.glob("temporal.db*"):
            path.unlink()
        self.start()

    def _command(self, action, run_id):
        words = ["workflow", action, "-w", f"meshflow-{run_id}", "--address", self.address]
        return subprocess.run([self._program, *words, "-o", "json"], capture_output=True)

    def has(self, run_id):
        return self._command("describe", run_id).returncode == 0

    def workflow(self, action, run_id):
        """Run Temporal's own command on the run's workflow, and return its JSON."""
        done = self._command(action, run_id)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout) if action in ("describe", "show") else None

    def status(self, run_id):
        info = self.workflow("describe", run_id)["workflowExecutionInfo"]
        return info["status"].rpartition("STATUS_")[2].lower()
