"""Bringing a front end up to date with a run that has gone on without it.

Someone else may have answered, or the run may have been stopped. Without this the owner's chat
would wait for ever, and its next turn would tell the model that a call which ran had no result.
"""

from __future__ import annotations

from collections.abc import Callable

import attrs

from meshflow._data.chunks import StreamChunk, done_chunk
from meshflow._data.results import Result
from meshflow._journal.encoding import load
from meshflow.serve._durable.runner import SHOWN, STREAM
from meshflow.serve._runs.follower import Follower
from meshflow.serve._runs.journal_table import ServedRuns, UnknownRun
from meshflow.serve._runs.responses import Renderer
from meshflow.serve._runs.seen import Seen, saved_chunks, tally
from meshflow.serve._runs.view import EndState, Failure
from meshflow.serve._web.bodies import Answers
from meshflow.serve._web.response import Write

NO_SUCH_RUN = "there is no such run"


@attrs.frozen
class _SavedView:
    run_id: str
    has_seen: Callable[[StreamChunk], bool]
    ending: EndState
    has_approver = False

    @property
    def answer_to(self) -> str:
        return self.run_id

    @property
    def is_pausing(self) -> bool:
        return self.ending.status == "paused"


async def catch_up(
    served: ServedRuns, renderer: Renderer, sent: Answers, follower: Follower, write: Write
) -> None:
    """Once the run has paused or ended, write what its front end lacks."""
    await follower.until_settled()
    try:
        await what_is_lacking(served, renderer, sent, write)
    except UnknownRun:
        if sent.must_end_well:
            await write(gone(renderer, sent.run_id))


async def what_is_lacking(
    served: ServedRuns, renderer: Renderer, sent: Answers, write: Write
) -> None:
    """If another run is to follow in the same response, the ending is left out."""
    run, saved = await served.read(sent.run_id, STREAM)
    _, shown = await served.read(run.id, SHOWN)
    chunks = saved_chunks(saved)
    failure = saved["ending"]["failure"]
    ending = load(EndState, saved["ending"], failure=failure and load(Failure, failure))
    if failure and sent.must_end_well:
        ending = attrs.evolve(ending, status="cancelled")
    # What was sent may have been lost on the way, so the client's own word counts for more.
    if (counts := sent.tally(run.id, chunks)) is None:
        counts = shown["counts"] if shown else {}
    render = renderer(_SavedView(run.id, Seen(counts, is_saved=True), ending))
    told = chunks if sent.then is None else chunks[:-1]
    await write("".join(render((None, chunk, "")) for chunk in told))
    await served.put(run.id, {SHOWN: {"attempt": saved["attempt"], "counts": tally(chunks)}})


def gone(renderer: Renderer, run_id: str) -> str:
    """The ending for a client that waits for a run which has expired or been forgotten."""
    ending = EndState("cancelled", failure=Failure("UnknownRun", NO_SUCH_RUN, {}))
    render = renderer(_SavedView(run_id, lambda chunk: False, ending))
    return render((None, done_chunk("", Result(status="cancelled")), ""))
