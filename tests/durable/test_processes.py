"""Runs that real processes share, counted by what each process prints."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import anyio
import pytest

from meshflow import Team, ToolCall
from meshflow.durable import Journal
from tests.durable.worker import clerk
from tests.support.durable import Runs, asked
from tests.support.fakes import FOREVER, scripted

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

ROOT = Path(__file__).parents[2]
TABLES = ("runs", "entries", "questions")


class Worker(subprocess.Popen):
    def __init__(self, location, backend, hold, lease):
        command = [sys.executable, "-Werror", "-m", "tests.durable.worker"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        super().__init__([*command, location, backend, str(lease), hold], cwd=ROOT, **pipes)

    def hear(self):
        return json.loads(self.stdout.readline())

    def go_on(self):
        self.stdin.write(b"\n")

    def wait_until_frozen(self):
        assert os.WIFSTOPPED(os.waitpid(self.pid, os.WUNTRACED)[1])

    def rest(self):
        said = [json.loads(line) for line in self.stdout]
        assert self.wait() == 0
        return said


@pytest.fixture
def start(anyio_backend):
    """Starts workers, and lets them all begin at the same moment."""
    started = []

    def start(location, hold, *, count=1, lease=0.3):
        started.extend(Worker(location, anyio_backend, hold, lease) for _ in range(count))
        assert [worker.hear() for worker in started] == ["ready"] * count
        for worker in started:
            worker.go_on()
        return started

    yield start
    for worker in started:
        with worker:
            worker.kill()


def rows(journal):
    def read(tx):
        return [tx.execute(f"SELECT * FROM meshflow_{name}").fetchall() for name in TABLES]

    return journal._database.transact(read, writes=False)


async def answer_elsewhere(location, call):
    command = ["runs", "answer", "r", call.id, "--approve", "--journal", location]
    await anyio.run_process([sys.executable, "-m", "meshflow", *command])


def boss_of(outbox):
    calls = [ToolCall("send", {"to": "boss"}), ToolCall("clerk", {"task": "Write"})]
    tools = [outbox.tool(needs_approval=True), helper := outbox.clerk()]
    return scripted("boss", calls, "All done.", tools=tools), helper


@pytest.mark.parametrize("order", [("boss", "clerk"), ("clerk", "boss")], ids="-".join)
async def test_two_approvals_are_answered_one_at_a_time_from_another_process(
    stored, location, outbox, order
):
    boss, helper = boss_of(outbox)
    results = [await stored.attempt(boss)]
    calls = {call.args["to"]: call for call in results[0].pending}
    for done, name in enumerate(order):
        assert set(results[-1].pending) == {calls[each] for each in order[done:]}
        assert outbox.sent == list(order[:done])
        await answer_elsewhere(location, calls[name])
        results.append(await stored.attempt(boss))
    assert [result.status for result in results] == ["paused", "paused", "completed"]
    assert outbox.sent == list(order) and asked(boss, helper) == [2, 2]


async def test_answers_from_another_process_reach_a_run_that_is_at_work(stored, location, outbox):
    boss, _ = boss_of(outbox)
    race = Team([boss, scripted("busy", [FOREVER])], "race")
    async with race.stream_chunks("go", **stored.keywords) as stream:
        async for chunk in stream:
            if chunk.metadata.get("needs_approval"):
                await answer_elsewhere(location, ToolCall("send", id=chunk.metadata["call_id"]))
    assert stream.result.output == "All done." and sorted(outbox.sent) == ["boss", "clerk"]


async def test_of_six_processes_that_resume_at_once_one_works(stored, location, start):
    await stored.attempt(clerk(str), stop_at=lambda chunk: chunk.is_token)
    workers = start(location, "wait", count=6, lease=3)
    first_words = [worker.hear() for worker in workers]
    owner = workers[first_words.index("request")]
    first_words.remove("request")
    assert first_words == [["failed", """RunTaken("the run 'r' is at work elsewhere")""", 0]] * 5
    owner.go_on()
    assert owner.rest() == ["effect", "request", ["completed", "None", 2]]
    assert [worker.rest() for worker in workers if worker is not owner] == [[]] * 5


@pytest.mark.parametrize("hold", ["freeze", "freeze in a write"])
async def test_an_owner_that_was_frozen_and_replaced_writes_nothing_more(location, start, hold):
    (worker,), log = start(location, hold), []
    worker.wait_until_frozen()
    assert worker.hear() == "request"
    with Journal(location, lease=0.3) as journal:
        result = await Runs(journal).attempt(clerk(log.append))
        if hold == "freeze in a write" and not location.startswith("postgresql"):
            # Only its waking or its death frees SQLite's lock.
            assert "kept it locked" in str(result.fatal_error) and log == []
            worker.kill()
            assert (await Runs(journal).attempt(clerk(log.append))).output == "Sent."
            return
        assert result.output == "Sent." and result.usage.requests == 3
        before = rows(journal)
        worker.send_signal(signal.SIGCONT)
        ((status, error, requests),) = worker.rest()
        assert rows(journal) == before
    assert (status, requests) == ("failed", 0) and "RunTaken" in error and "taken over" in error
    assert log == ["request", "effect", "request"]


async def test_a_file_that_cannot_grow_stops_the_run_and_loses_nothing_saved(tmp_path, start):
    (worker,), log = start(location := str(tmp_path / "runs.db"), "fill"), []
    request, (status, error, requests) = worker.rest()
    assert (request, status, requests) == ("request", "failed", 0) and "disk may be full" in error
    with Journal(location) as journal:
        result = await Runs(journal).attempt(clerk(log.append))
    assert result.output == "Sent." and result.usage.requests == 3
    assert log == ["request", "effect", "request"]
