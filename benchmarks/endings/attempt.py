"""One process of a case: a server that takes the run to its next pause or end, or a retry."""

import json
import logging
import signal
from collections import Counter
from contextlib import suppress
from functools import partial

import anyio
import attrs

from benchmarks.endings import tree
from benchmarks.endings.points import BREAKS, Points
from meshflow import StreamChunk
from meshflow._runs import service
from meshflow._runs.inputs import Stop
from meshflow._runs.journal_table import JournalTable
from meshflow._util.host import current_loop
from meshflow._util.timings import timings
from meshflow.durable import Journal
from meshflow.serve import App
from tests.serve.asgi import Call
from tests.support.grammar import check_grammar

LEASE = 0.1
ENDED = ("completed", "partial", "failed", "cancelled")


def run(job, role, backend):
    """`role` is `serve`, `stop` (the run, and then serve) or `retry`."""
    logging.disable()  # the tree has models that fail
    points = Points(job)
    if job.broken:
        BREAKS[job.broken]()
    timings.poll = timings.log_read = 0.02
    timings.suspend = 0.3
    with Journal(job.location, lease=LEASE) as journal:
        attempt = Attempt(job, points, journal)
        main = attempt.retry if role == "retry" else partial(attempt.serve, role == "stop")
        anyio.run(main, backend=backend)


class Attempt:
    def __init__(self, job, points, journal):
        self._job, self._points, self._journal = job, points, journal
        self._url = f"http://127.0.0.1:{job.port}/{job.number}"
        # Cases may share a database, in which a server takes up every run of its node's name.
        self._node = attrs.evolve(tree.build(self._url, points, job.code), name=job.run_id)
        self._tokens, self._has_paused = Counter(), False
        self._settings = {
            "on_chunk": self._on_chunk,
            "on_end": self._on_end,
            "files": tree.FILES,
            "timeout": 60,
        }

    def _on_chunk(self, chunk):
        if chunk.is_token and not chunk.metadata.get("replayed"):
            self._tokens[chunk.node_name] += 1
            self._points.point(f"at token {self._tokens[chunk.node_name]} of {chunk.node_name}")

    async def _on_end(self, result):
        self._has_paused |= bool(result.pending)
        self._points.log(
            bill=result.usage.requests,
            told=[result.status, result.output, [each.content for each in result.messages]],
            outputs=result.outputs,
            total=result.total_usage.requests,
        )

    async def retry(self):
        """The same call again, outside any server."""
        journal, run_id = self._journal, self._job.run_id
        stream = self._node.stream("go", journal=journal, run_id=run_id, **self._settings)
        result = await stream.wait()
        for call in result.pending:
            await journal.answer(run_id, call.id, _verdict(call.name))
        said = {name: text for name, text in result.outputs.items() if "hung" not in name}
        self._points.log(
            status=result.status,
            error=type(result.fatal_error).__name__,
            result=[result.output, said, repr(result.fatal_error), len(result.messages)],
            total=result.total_usage.requests,
        )

    async def serve(self, stops_first):
        job, loop, is_signalled = self._job, current_loop(), anyio.Event()
        service.new_run_id = lambda: job.run_id
        path = f"/runs/{job.run_id}"
        app = App(
            self._node,
            journal=self._journal,
            prepare=lambda request: dict(self._settings),
            prepare_resume=lambda owner, run_id: dict(self._settings),
            may_answer=lambda *_: True,
        )

        def on_signal(*_):
            for each in list(app._runs.replica.runners.values()):  # a request would come too late
                each.stop("") if job.ending == "stop" else each.run.recorder.suspend(each.run)
            loop.call_soon(is_signalled.set)

        async def end_on_signal():
            await is_signalled.wait()
            if job.ending == "stop":
                await Call(app, "DELETE", path).run()
            else:
                tasks.cancel_scope.cancel()

        if stops_first:  # as a replica does that is not the one to take it up
            table = JournalTable(self._journal, None, self._node.name, is_lasting=True)
            await table.post(job.run_id, Stop())
        async with app.lifespan():
            signal.signal(signal.SIGUSR1, on_signal)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(end_on_signal)
                if job.number == 1:
                    with anyio.CancelScope(shield=True):
                        await Call(app, "POST", "/runs", {"task": "go", "background": True}).run()
                await self._attend(app, path)
                tasks.cancel_scope.cancel()
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)

    async def _attend(self, app, path):
        """Answer what waits, until the run ends or has paused again."""
        while (summary := json.loads((await Call(app, "GET", path).run()).body))[
            "status"
        ] not in ENDED:
            if summary["status"] == "paused" and self._has_paused:
                return
            for call in summary["pending"] if summary["status"] == "paused" else ():
                answer = {"call_id": call["call_id"], "answer": _verdict(call["tool"])}
                await Call(app, "POST", f"{path}/answers", answer).run()
            await anyio.sleep(0.02)
        self._points.log(summary=summary, stream=await _stream_of(app, path))
        # The conversation goes on, with an agent that tells the model server what it was given.
        async with (other := App(tree.next_turn(self._url))).lifespan():
            history = summary.get("transcript", summary["messages"])
            await Call(other, "POST", "/runs", {"task": "Try again", "history": history}).run()


def _verdict(tool):
    return " yes" if tool == "ask" else True


async def _stream_of(app, path):
    lines = (await Call(app, "GET", f"{path}/events").run()).body.decode().splitlines()
    chunks = [StreamChunk.from_dict(json.loads(x[6:])) for x in lines if x.startswith("data: ")]
    restarts = [position for position, chunk in enumerate(chunks) if chunk.kind == "restart"]
    chunks, is_valid = chunks[max(restarts, default=-1) + 1 :], False
    with suppress(AssertionError):
        is_valid = bool(check_grammar(chunks))
    return {
        "is_valid": is_valid,
        "done": chunks[-1].to_dict(),
        "calls": [[c.metadata["tool"], c.content] for c in chunks if c.kind == "tool_call"],
        "returned": [
            chunk.metadata["tool"]
            for chunk in chunks
            if chunk.kind == "tool_result" and not chunk.metadata["failed"]
        ],
    }
