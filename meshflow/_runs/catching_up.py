"""Brings a chat client up to date with a run that has gone on without it.

Someone else may have answered, or the run may have been stopped. Without this the owner's chat
would wait for ever, and its next turn would tell the model that a call which ran had no result.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import suppress

import attrs

from meshflow._data.chunks import StreamChunk, done_chunk
from meshflow._data.results import Result
from meshflow._journal.database import StorageError
from meshflow._journal.encoding import load
from meshflow._runs.errors import NO_SUCH_RUN, UnknownRun
from meshflow._runs.inputs import Inputs
from meshflow._runs.seen import Seen, saved_chunks, tally
from meshflow._runs.service import Runs
from meshflow._runs.table import NEXT, SHOWN, STREAM, StoredRun
from meshflow._runs.view import EndState, Failure, Renderer


@attrs.frozen
class _SavedView:
    run_id: str
    seen: Seen
    ending: EndState
    has_approver = waits = False

    def has_seen(self, chunk: StreamChunk) -> bool:
        return self.seen(chunk)

    @property
    def answer_to(self) -> str:
        return self.run_id

    @property
    def is_pausing(self) -> bool:
        return self.ending.status == "paused"


async def catch_up(
    runs: Runs, sent: Inputs, renderer: Renderer, write: Callable[[str], Awaitable[None]]
) -> None:
    """Write what the client lacks of a settled run. If `sent.then` follows, this omits `done`."""
    table, run_id = runs.dispatcher.table, sent.run_id
    if (saved := await table.entry(run_id, STREAM)) is None:
        if sent.must_end_well and sent.then is None:
            await write(gone(renderer, run_id))
        return
    chunks, failure = saved_chunks(saved), saved["ending"]["failure"]
    ending = load(EndState, saved["ending"], failure=failure and load(Failure, failure))
    if failure and sent.must_end_well:
        ending = attrs.evolve(ending, status="cancelled")
    # What was sent may have been lost on the way, so the client's own word counts for more.
    if (counts := sent.tally(run_id, chunks)) is None:
        counts = (await table.entry(run_id, SHOWN) or {}).get("counts", {})
    render = renderer(_SavedView(run_id, Seen(counts, is_saved=True), ending))
    told = chunks if sent.then is None else chunks[:-1]
    await write("".join(render((None, chunk, "")) for chunk in told))
    with suppress(UnknownRun):
        await table.put(run_id, SHOWN, {"attempt": saved["attempt"], "counts": tally(chunks)})


def gone(renderer: Renderer, run_id: str) -> str:
    """Returns the ending for a client that waits for a run which has expired or been forgotten."""
    ending = EndState("cancelled", failure=Failure("UnknownRun", NO_SUCH_RUN, {}))
    render = renderer(_SavedView(run_id, Seen({}), ending))
    return render((None, done_chunk("", Result(status="cancelled")), ""))


async def next_run(runs: Runs, sent: Inputs) -> StoredRun | None:
    """If this request is a repeat, return the run that the message beside its verdicts started."""
    saved = await runs.dispatcher.table.entry(sent.run_id, NEXT)
    is_repeat = saved is not None and saved["message_id"] == sent.message_id
    return await runs.get(saved["run_id"]) if is_repeat else None


async def note_next_run(runs: Runs, sent: Inputs, run_id: str) -> None:
    with suppress(UnknownRun, StorageError):  # the run has begun, and needs its response
        entry = {"message_id": sent.message_id, "run_id": run_id}
        await runs.dispatcher.table.put(sent.run_id, NEXT, entry)
