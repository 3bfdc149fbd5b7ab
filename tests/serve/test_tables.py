"""What both run tables promise, on every store and database."""

import json
from contextlib import asynccontextmanager

import anyio
import pytest

from meshflow import File, Message, StreamChunk, ToolCall, Usage
from meshflow._engine.job import Job
from meshflow._journal.journal import writer_of
from meshflow._journal.schema import create_served_tables
from meshflow._journal.served_queries import RunRow
from meshflow._runs.errors import Conflict, UnknownRun
from meshflow._runs.inputs import Answer, Stop
from meshflow._runs.journal_table import JournalTable
from meshflow._runs.log_table import LogTable
from meshflow._runs.saved_jobs import saved_job
from meshflow._runs.store import open_store
from meshflow._runs.table import AttemptEnd
from meshflow._runs.view import EndState, summary_of
from meshflow._util.timings import timings
from meshflow.durable import Journal
from meshflow.serve import MemoryStore

pytestmark = pytest.mark.anyio

DONE = json.dumps({"kind": "done"})


@asynccontextmanager
async def opened(setup):
    """Gives the set-up's table, and its logs."""
    async with open_store(setup.get("store") or MemoryStore()) as logs:
        if (journal := setup.get("journal")) is None:
            yield LogTable(logs, "a", ()), logs
        else:
            await writer_of(journal).database.run(create_served_tables)
            yield JournalTable(journal, logs, "a", is_lasting=True), logs


async def created(table, run_id="r", job=None):
    attempt = table.new_attempt(run_id, "ann", {}, is_attached=False)
    await table.create(attempt, "ann", job or Job(task="go"))
    if not attempt.log.is_created:
        await attempt.log.create("", "{}")
    if attempt.stream is not None:
        attempt.stream.add([StreamChunk("done")])
    return attempt


def end(status="completed", output="Hi"):
    summary = summary_of(status, Usage()) | {"output": output}
    return AttemptEnd(state=status, summary=summary, end_state=EndState(status), lines=[DONE])


async def test_a_new_run_is_running_and_nobody_else_can_take_it(setup):
    async with opened(setup) as (table, _):
        attempt = await created(table)
        run = await table.read("r")
        assert (run.row.owner, run.summary["status"], run.table) == ("ann", "running", table)
        assert not run.row.is_settled
        assert isinstance(await table.take("r"), RunRow)
        assert list((await table.poll([attempt], [])).stopped) == []


async def test_an_unknown_run_stays_unknown(setup):
    async with opened(setup) as (table, _):
        with pytest.raises(UnknownRun):
            await table.post("r", Stop())
        with pytest.raises(UnknownRun):
            await table.take("r")
        assert await table.read("r") is None


async def test_a_stop_is_kept_until_the_holder_polls_for_it(setup):
    async with opened(setup) as (table, _):
        held = [await created(table, run_id) for run_id in "rs"]
        assert (await table.post("s", Stop())).is_stopped
        for _ in range(2):
            assert [row.id for row in (await table.poll(held, [])).stopped] == ["s"]


async def test_an_ending_is_saved_with_its_done_and_is_final(setup):
    async with opened(setup) as (table, logs):
        attempt = await created(table)
        await attempt.log.append(["{}"], json.dumps(summary_of("running", Usage())))
        assert (await table.finish(attempt, end())).has_ended
        assert await logs.read(attempt.log.id, 0, 0) == ["{}", DONE]

        assert not (await table.post("r", Stop())).is_stopped
        with pytest.raises(Conflict):
            await table.post("r", Answer("call", True))
        assert (await table.take("r")).has_ended
        await table.finish(attempt, end("failed", "again"))
        run = await table.read("r")
        assert (run.summary["status"], run.summary["output"], run.logged) == ("completed", "Hi", 2)


async def test_a_run_whose_holder_has_died_is_taken_over_or_ended(setup, monkeypatch):
    monkeypatch.setattr(timings, "log_lease", 0.05)
    monkeypatch.setattr(timings, "log_read", 0.01)
    if "journal" in setup:
        writer_of(setup["journal"]).lease = 0.05
    async with opened(setup) as (table, _):
        dead = await created(table)
        with anyio.fail_after(20):
            while True:
                found = await table.take("r")
                if not isinstance(found, RunRow) or found.has_ended:
                    break
                await anyio.sleep(0.01)
        assert await table.finish(dead, end()) is None  # it was only frozen, and is too late
        status = (await table.read("r")).summary["status"]
        assert (status, isinstance(found, RunRow)) == (
            ("running", False) if table.outlives_process else ("failed", True)
        )


@pytest.mark.parametrize("asked", [{"task": "go"}, {"inputs": {"topic": "bees"}}])
async def test_a_journal_saves_a_job_whole(asked):
    file = File(b"1,2", "text/csv", name="sums.csv")
    call = ToolCall("add", {"a": 1}, id="c", opaque={"signature": "s"})
    history = [Message("user", "Hi", files=[file]), Message("assistant", "", "a", [call])]
    flags = {
        "answer_is_text": True,
        "message_key": "m",
        "drops_reply": True,
        "resends_refused": True,
    }
    flags |= {"is_background": True, "key": "k", "takes_messages": True, "can_answer": False}
    job = Job(**asked, history=history, files=[file], timeout=5, **flags)
    with Journal(":memory:") as journal:
        async with opened({"journal": journal}) as (table, _):
            await table.create_due("r", "ann", job)
            assert saved_job((await table.take("r")).taken.entries) == job
