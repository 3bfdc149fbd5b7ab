"""Bringing a front end up to date with a run that has gone on without it.

Someone else may have answered, or the run may have been stopped. Without this the owner's chat
would wait for ever, and its next turn would tell the model that a call which ran had no result.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import attrs

from meshflow._data.chunks import StreamChunk
from meshflow._data.results import FINISHED
from meshflow._journal.served import Conflict, ServedRuns
from meshflow._journal.served_queries import ServedRun
from meshflow.serve._durable.following import Follower
from meshflow.serve._durable.runner import SHOWN, STREAM
from meshflow.serve._durable.saved_stream import Seen, tally
from meshflow.serve._runs.responses import Renderer
from meshflow.serve._web.response import Write
from meshflow.serve._web.view import Ending, Failure


@attrs.frozen
class _SavedView:
    run_id: str
    has_seen: Callable[[StreamChunk], bool]
    ending: Ending

    @property
    def answer_to(self) -> str:
        return self.run_id

    @property
    def is_pausing(self) -> bool:
        return self.ending.status == "paused"


async def refuse_if_up_to_date(served: ServedRuns, run_id: str) -> None:
    run, shown = await served.read(run_id, SHOWN)
    if run.state in ("paused", *FINISHED) and _is_up_to_date(run, shown):
        raise Conflict("the call has its verdict already, and what followed has been sent")


async def catch_up(
    served: ServedRuns, renderer: Renderer, follower: Follower, write: Write
) -> None:
    """Once the run has paused or ended, write what its front end lacks."""
    await follower.until_settled()
    run, saved = await served.read(follower.run_id, STREAM)
    _, shown = await served.read(run.id, SHOWN)
    failure = saved["ending"]["failure"]
    ending = Ending(**saved["ending"] | {"failure": failure and Failure(**failure)})
    if failure and _is_up_to_date(run, shown):
        # It has had the error, after which an AG-UI client still holds on to its interrupts.
        ending = Ending("cancelled")
    seen = Seen(shown["counts"] if shown else {}, is_saved=True)
    render = renderer(_SavedView(run.id, seen, ending))
    chunks = list(map(StreamChunk.from_dict, saved["chunks"]))
    await write("".join(render((None, chunk, "")) for chunk in chunks))
    await served.put(run.id, {SHOWN: {"attempt": saved["attempt"], "counts": tally(chunks)}})


def _is_up_to_date(run: ServedRun, shown: Any) -> bool:
    return shown is not None and shown["attempt"] == run.attempt
