"""Every later release must go on with the threads in `tests/formats`, which are never edited."""

import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from meshflow import File, Message
from meshflow.durable import Journal, RunChanged
from meshflow.middleware import Middleware
from tests.durable.test_formats import FORMATS, START, check, copy_into, program
from tests.serve.desk import open_desk
from tests.support.durable import Runs
from tests.support.steering import said_by_user
from tests.threads.reading import text_of

pytestmark = pytest.mark.anyio

FILE = File(b"two tickets", "text/plain", name="order.txt")
LONG = "Served, " + "and so on " * 12


class Remembers(Middleware):
    def __init__(self):
        self.recalled = []

    async def model(self, ctx, request, emit, proceed):
        self.recalled.append(ctx.recall("task"))
        ctx.remember("task", ctx.task)
        return await proceed(request, emit)


async def write_fixture(store, path):
    """This wrote `threads-1.db`."""
    agent = store.agent(middleware=[Remembers()])
    with Journal(path, ttl=None) as journal:
        chat = {"journal": journal, "thread": "order-42", "owner": "ann"}
        await agent.run(
            "Hello", history=[Message("user", "Seed")], files=[FILE], run_id="1", **chat
        )
        await agent.run("ship 1", run_id="2", **chat)
        await agent.run("Edited", replaces="2", run_id="3", **chat)
        paused = agent.stream_chunks("Hm", run_id="4", **chat)
        await paused.send("refund 7", files=[FILE])
        await paused.wait()
        async with open_desk(agent, journal=journal) as ann:
            await ann.say(LONG, "order-42")
            await ann.call("PATCH", "/threads/order-42", {"title": "Tickets"})


async def test_a_thread_of_format_1_opens_whole_and_goes_on(store, tmp_path):
    agent = store.agent(middleware=[memory := Remembers()])
    with Journal(shutil.copy(FORMATS / "threads-1.db", tmp_path)) as journal:
        chat = {"journal": journal, "thread": "order-42", "owner": "ann"}
        (info,) = await journal.threads("ann")
        assert (info.id, info.title, info.status) == ("order-42", "Tickets", "paused")
        first, _, paused, served = await journal.turns("order-42", owner="ann")
        assert first.messages[0].files == paused.messages[1].files == (FILE,)
        async with open_desk(agent, journal=journal) as ann:
            events = (await ann.call("GET", f"/runs/{served.run_id}/events")).events
        assert events[-1]["content"] == served.output and served.output.endswith(LONG)

        await journal.answer("4", paused.pending[0].id, True)
        await agent.run("Hm", run_id="4", **chat)
        await agent.run("Thanks", **chat)
    last = store.model.requests[-1]
    assert said_by_user(last) == ["Seed", "Hello", "Edited", "Hm", "refund 7", LONG, "Thanks"]
    assert "shipped 1" in text_of(last) and store.effects == ["refund 7"]
    assert memory.recalled[0] == LONG


async def test_a_release_without_threads_cannot_take_a_turn(store, tmp_path):
    """It looks for its node's bare name, and gives a fingerprint that has no thread."""
    path = shutil.copy(FORMATS / "threads-1.db", tmp_path)
    with closing(sqlite3.connect(path)) as database:
        assert database.execute("SELECT node_name FROM meshflow_served").fetchall() == [
            (b'["clerk"]',)
        ]
    with Journal(path) as journal, pytest.raises(RunChanged, match="thread"):
        await store.agent().run("Hm", journal=journal, run_id="4")


TURN = """
import sys
from meshflow import Agent
from meshflow.durable import Journal
from meshflow.testing import ScriptedModel
agent = Agent("a", model=ScriptedModel("Hi"))
print(flush=True), input()
with Journal(sys.argv[1]) as journal:
    agent.run_sync("Hello", journal=journal, thread="t")
"""


@pytest.mark.slow
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_several_processes_at_once_upgrade_a_journal_whose_runs_then_resume(
    location, tmp_path
):
    path = shutil.copy(FORMATS / "journal-1-paused.db", tmp_path / "runs.db")
    with Journal(location) as journal:
        if location != str(path):
            copy_into(journal, path)
        assert upgraded_by(4, location) == [0] * 4
        assert len(await journal.turns("t")) == 4
        runs = Runs(journal, "order-42")
        paused = await runs.attempt(program([]), **START)
        check(await runs.approve_and_resume(program([]), paused, **START))


def upgraded_by(count, location):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    processes = [
        subprocess.Popen([sys.executable, "-c", TURN, location], **pipes) for _ in range(count)
    ]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.write(b"\n")
    for process in processes:
        process.communicate()
    return [process.returncode for process in processes]
