"""One process of a case: a server, and a customer who approves what waits until the run ends."""

import logging
import os
import signal
from contextlib import suppress
from functools import partial

import anyio

from benchmarks.endings.background import team
from benchmarks.endings.points import Points
from benchmarks.endings.threads.customer import LEASE, MESSAGE
from benchmarks.endings.threads.customer import SIGNALS as SIGNALS_OF_A_THREAD
from meshflow import Message, RunEnded, StreamChunk
from meshflow._runs.errors import Conflict
from meshflow._runs.ids import keyed_run_id
from meshflow._runs.inputs import Say, Stop
from meshflow._runs.journal_table import JournalTable
from meshflow._steps.background import Background
from meshflow._util.host import current_loop
from meshflow._util.timings import timings
from meshflow.durable import Journal
from tests.serve.desk import open_desk
from tests.support.grammar import check_grammar
from tests.support.steering import until

SIGNALS = SIGNALS_OF_A_THREAD | {"stop after a kill": signal.SIGKILL}
_AFTER_A_KILL = {"message after a kill": Say(Message("user", MESSAGE)), "stop after a kill": Stop()}


async def _nothing(*arguments):
    pass


BREAKS = {
    "reads": partial(setattr, Background, "replay", _nothing),
}


def run(job, backend):
    logging.disable()
    points = Points(job)
    if job.broken:
        BREAKS[job.broken]()
    timings.poll = timings.log_read = timings.line = 0.02
    timings.suspend = 0.3
    with Journal(job.location, lease=LEASE) as journal:
        anyio.run(Customer(job, points, journal).main, backend=backend)


class Customer:
    def __init__(self, job, points, journal):
        self._job, self._log, self._journal = job, points.log, journal
        # Cases may share a database, in which a server takes up every run of its node's name.
        self._chief = team.build(job.run_id, points)
        self._run_id = keyed_run_id(job.run_id, "ann", "only")
        self._path = f"/runs/{self._run_id}"

    async def main(self):
        job, loop, is_signalled = self._job, current_loop(), anyio.Event()
        if job.number == 2 and (sent := _AFTER_A_KILL.get(job.ending)):
            table = JournalTable(self._journal, None, self._chief.name, is_lasting=True)
            with suppress(Conflict, RunEnded):  # the run has its answer
                await table.post(self._run_id, sent)
                if isinstance(sent, Say):
                    self._log(accepted=True)
        async with open_desk(self._chief, journal=self._journal) as self._ann:
            signal.signal(signal.SIGUSR1, lambda *_: loop.call_soon(is_signalled.set))
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._end, is_signalled, tasks.cancel_scope)
                await self._ann.start("go", None, key="only")
                await until(self._has_ended)
                tasks.cancel_scope.cancel()
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)
            if not (job.ending == "shutdown" and is_signalled.is_set()):
                summary = (await self._ann.call("GET", self._path)).json
                self._log(turns=[summary], stream=await self._stream())

    async def _has_ended(self):
        summary = (await self._ann.call("GET", self._path)).json
        if summary["status"] == "paused" and summary["pending"]:
            self._log(approved=True)
            await self._ann.approve(summary)
        return summary["status"] not in ("queued", "running", "paused")

    async def _end(self, is_signalled, scope):
        await is_signalled.wait()
        if self._job.ending == "shutdown":
            return scope.cancel()
        with anyio.CancelScope(shield=True):
            if self._job.ending == "stop":
                await self._ann.call("DELETE", self._path)
            elif (await self._ann.tell(self._run_id, MESSAGE)).status == 202:
                self._log(accepted=True)
        if self._job.ending == "kill after a message":
            os.kill(os.getpid(), signal.SIGKILL)
        return None

    async def _stream(self):
        """Returns the calls that have a `tool_result`, or nothing if the stream is broken."""
        events = (await self._ann.call("GET", f"{self._path}/events")).events
        chunks = list(map(StreamChunk.from_dict, events))
        restarts = [position for position, chunk in enumerate(chunks) if chunk.kind == "restart"]
        with suppress(AssertionError, KeyError):
            check_grammar(chunks := chunks[max(restarts, default=-1) + 1 :])
            return [chunk.metadata["call_id"] for chunk in chunks if chunk.kind == "tool_result"]
        return None
