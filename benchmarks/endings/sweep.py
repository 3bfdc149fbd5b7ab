"""Playing one case: the run up to a point, an ending there, and all that follows."""

import dataclasses
import multiprocessing
import os
import signal
import sqlite3
import tempfile
import time
from contextlib import closing
from pathlib import Path

from benchmarks.endings import attempt, model, witness
from benchmarks.endings.witness import having

MOST_PROCESSES = 6
PATIENCE = 90

# What the process sends itself at its point. For `fail`, the model server reads of it in the log.
SIGNALS = {
    "kill": signal.SIGKILL,
    "stop": signal.SIGUSR1,
    "suspend": signal.SIGUSR1,
    "fail": 0,
    "freeze": signal.SIGSTOP,
    "stop after a kill": signal.SIGKILL,
    "deploy": signal.SIGKILL,
}
ENDINGS = tuple(SIGNALS)

# Each process is forked from one that has done the slow imports.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(
    """
    benchmarks.endings.sweep anyio._backends._asyncio anyio._backends._trio httpcore2 psycopg
    genai_prices mcp.client.stdio meshflow.tools.mcp._connection meshflow.tools._parameters
    meshflow._replay.attempt meshflow._replay.user_calls
    """.split()  # noqa: SIM905
)


@dataclasses.dataclass(frozen=True)
class Case:
    point: str = ""
    ending: str = "kill"
    backends: tuple[str, str] = ("asyncio", "asyncio")
    """Up to the ending, and after it."""
    code: str = ""
    """The version of the tree with which the run starts."""
    deploy: str = ""
    """The version that follows the ending."""


@dataclasses.dataclass(frozen=True)
class Job:
    """What one process is told."""

    location: str
    run_id: str
    path: Path
    port: int
    number: int
    code: str
    armed: str
    ending: str
    signal: int
    broken: str | None


def play(case, *, location=None, broken=None):
    """Returns the record."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "record")
        path.touch()
        with model.serving(path) as server:
            place = (
                location or str(Path(folder, "runs.db")),
                os.urandom(12).hex(),
                path,
                server.port,
            )
            job = Job(*place, 0, case.code, case.point, case.ending, SIGNALS[case.ending], broken)
            _Play(case, job).play()
        return witness.read(path)


class _Play:
    def __init__(self, case, job):
        self._case, self._job, self._backend = case, job, case.backends[0]
        self._frozen = None

    def play(self):
        if self._case.deploy:
            self._deploy()
        else:
            self._serve()
            self._job = dataclasses.replace(self._job, armed="")
            self._retry(self._case.code)

    def _serve(self):
        role = "serve"
        try:
            for _ in range(MOST_PROCESSES):
                if having(events := self._process(role), "summary"):
                    break
                stops = _has_ended(events) and self._case.ending == "stop after a kill"
                role = "stop" if stops else "serve"
        finally:
            if self._frozen is not None:
                witness.log(self._job.path, thawed=True, attempt=0)
                os.kill(self._frozen.pid, signal.SIGCONT)
                _join(self._frozen)

    def _deploy(self):
        """With no server. If the new code cannot resume the run, the old code must."""
        if not self._retry("") and self._retry(self._case.deploy).get("error") == "RunChanged":
            self._retry("")

    def _retry(self, code):
        """Until it is not paused. Returns how it ended."""
        self._job = dataclasses.replace(self._job, code=code)
        for _ in range(MOST_PROCESSES):
            *_, last = {}, *having(self._process("retry"), "status")
            if last.get("status") != "paused":
                break
        return last

    def _process(self, role):
        job = self._job = dataclasses.replace(self._job, number=self._job.number + 1)

        def events():
            return [event for event in witness.read(job.path) if event["attempt"] == job.number]

        process = _processes.Process(target=attempt.run, args=(job, role, self._backend))
        process.start()
        if job.armed and job.ending == "freeze":
            while process.is_alive() and not _has_ended(events()):
                process.join(0.05)
            if process.is_alive():
                self._frozen = process
                _freeze_outside_a_write(process.pid, job.location)
        if process is not self._frozen:
            _join(process)
        if _has_ended(found := events()):
            self._job, self._backend = dataclasses.replace(job, armed=""), self._case.backends[1]
        return found


def _has_ended(events):
    return any(event["ends"] for event in having(events, "point"))


def _join(process):
    process.join(PATIENCE)
    if process.is_alive():
        process.kill()
        process.join()


def _freeze_outside_a_write(pid, location):
    """A process that is frozen with SQLite's lock keeps any other from replacing it."""
    while True:
        while Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "T":
            time.sleep(0.001)
        if "://" in location:
            return
        try:
            with closing(sqlite3.connect(location, timeout=0)) as database:
                database.execute("BEGIN IMMEDIATE")
                return
        except sqlite3.OperationalError:
            os.kill(pid, signal.SIGCONT)
            time.sleep(0.002)
            os.kill(pid, signal.SIGSTOP)
