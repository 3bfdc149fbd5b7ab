"""Starting an attempt of a served run, once it is reserved in the journal."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import anyio
import attrs

from meshflow._data.chunks import StreamChunk
from meshflow._data.errors import ReplicaLost, RunChanged
from meshflow._data.results import FINISHED
from meshflow._engine.failures import timed_out
from meshflow._engine.job import Job
from meshflow._engine.run import Run
from meshflow._journal.lease import Lease
from meshflow._journal.served_queries import Taken
from meshflow._nodes.node import start
from meshflow._nodes.options import RunOptions, read_keywords
from meshflow._replay.attempt import Attempt
from meshflow._replay.background import with_background_task
from meshflow._steps.settings import NodeContext
from meshflow.serve._config import Config
from meshflow.serve._durable.job import saved_job
from meshflow.serve._durable.runner import CHANGE, SHOWN, STREAM, DurableRunner, Terms, log_id
from meshflow.serve._runs.journal_table import ServedRuns
from meshflow.serve._runs.log import log_failure
from meshflow.serve._runs.log_table import GONE
from meshflow.serve._runs.replica import Replica
from meshflow.serve._runs.runner import STOPPED
from meshflow.serve._runs.seen import Seen
from meshflow.serve._runs.store import StoreError
from meshflow.serve._runs.view import ClientView

T = TypeVar("T")

MAX_TRIES = 5
"""How often running a run is taken up without progress."""
PREPARE_SECONDS = 30


@attrs.frozen
class Launcher:
    """The caller holds the run's place on the replica."""

    config: Config
    replica: Replica
    served: ServedRuns
    on_end: Callable[[DurableRunner], None]

    def terms(self, lease: Lease, taken: Taken, **more: Any) -> Terms:
        lasts = self.config.journal is not None
        wait = periods_to_wait(taken)
        return Terms(lease=lease, number=taken.attempt, outlives_process=lasts, wait=wait, **more)

    def open(self, job: Job, options: RunOptions, lease: Lease) -> Run:
        return start(self.config.node, job, options, Attempt(lease))

    def launch(self, stream: Run, terms: Terms) -> DurableRunner:
        seen = Seen(terms.shown)
        view = ClientView(stream, terms.lease.run_id, debug=self.config.debug, has_seen=seen)
        runner = DurableRunner(self.replica.store, view, self.served, terms, self.on_end)
        self.replica.launch(runner)
        return runner

    async def settings(self, owner: str, run_id: str) -> RunOptions:
        with anyio.fail_after(PREPARE_SECONDS):
            return await self.config.settings_to_resume(owner, run_id)

    def resume_attached(
        self, lease: Lease, taken: Taken, options: RunOptions, *, answer_is_text: bool
    ) -> DurableRunner:
        job = saved_job(taken.entries)
        if (limit := _limit(options, job)) is not None:
            job = attrs.evolve(job, timeout=max(limit - taken.seconds_spent, 0))
        stream = self.open(attrs.evolve(job, answer_is_text=answer_is_text), options, lease)
        shown = taken.entries.get(SHOWN, {}).get("counts", {})
        return self.launch(stream, self.terms(lease, taken, is_attached=True, shown=shown))

    async def resume(self, lease: Lease, taken: Taken, *, by_worker: bool) -> DurableRunner:
        """In the background. If the run must not go on, the attempt only ends it."""
        job = saved_job(taken.entries)
        options = await _while_renewing(
            self.served, lease, partial(self._background_settings, taken)
        )
        is_stopped = taken.run.is_stopped or (await self.served.find(lease.run_id)).is_stopped
        cause, is_finished = _cause_to_end(taken, is_stopped), taken.status in FINISHED
        if (limit := _limit(options, job)) is None:
            limit = self.config.background_timeout
        job = attrs.evolve(job, timeout=None, answer_is_text=False)
        if cause is None and limit is not None and not is_finished:
            job = attrs.evolve(job, timeout=max(limit - taken.seconds_spent, 0))
            if limit <= taken.seconds_spent:
                cause = timed_out(f"the run of {self.config.node.name}", limit)
        if cause is None:
            terms = self.terms(lease, taken, by_worker=by_worker, is_last=is_finished)
            return self.launch(self.open(job, options, lease), terms)
        earlier = await _while_renewing(self.served, lease, partial(self._last_stream, taken))
        terms = self.terms(lease, taken, by_worker=by_worker, is_last=True, earlier=earlier)
        return self.launch(self._open_ending(job, options, lease, cause), terms)

    async def _background_settings(self, taken: Taken) -> RunOptions:
        """A run that is to end does so without them if need be, since they may be what fails."""
        if taken.tries > MAX_TRIES + 1:
            return {}
        is_needed = _cause_to_end(taken, taken.run.is_stopped) is None
        try:
            options = await self.settings(taken.run.owner, taken.run.id)
            if not is_needed:
                read_keywords(options, Job())
        except Exception as error:
            if is_needed:
                raise
            log_failure(f"prepare_resume for the run {taken.run.id}", error)
            return {}
        return options

    def _open_ending(
        self, job: Job, options: RunOptions, lease: Lease, cause: Exception | str
    ) -> Run:
        """None of the node's code runs. The journal gives its stream, messages and outputs."""

        async def end(ctx: NodeContext) -> str:
            if isinstance(cause, Exception):
                raise cause
            stream.cancel(cause)
            await ctx.checkpoint()
            return ""

        lease.is_for_ending = True
        job = attrs.evolve(
            job, task=job.task or (job.inputs or {}).get("task", ""), inputs=None, timeout=None
        )
        stream = start(self.config.node, job, options, Attempt(lease), body=end)
        return stream

    async def _last_stream(self, taken: Taken) -> list[StreamChunk]:
        """What readers got of the attempt before, so that they lose no text that was in flight."""
        run, chunks = taken.run, []
        if (saved := taken.entries.get(STREAM, {})).get("attempt") != run.attempt:
            with suppress(StoreError):
                chunks = await self.replica.reader.chunks(log_id(run.id, run.attempt))
        return chunks or list(map(StreamChunk.from_dict, saved.get("chunks", ())))


async def _while_renewing(served: ServedRuns, lease: Lease, work: Callable[[], Awaitable[T]]) -> T:
    return await with_background_task(partial(served.keep_renewing, lease), work)


def periods_to_wait(taken: Taken) -> float:
    """The lease periods before the next try. They grow, so as to outlast an outage or a deploy."""
    return float(2 ** min(max(taken.tries - 1, 0), MAX_TRIES))


def _limit(options: RunOptions, job: Job) -> float | None:
    given = options.get("timeout")
    return job.timeout if given is None else given


def _cause_to_end(taken: Taken, is_stopped: bool) -> Exception | str | None:
    """A failure, or the reason for a cancel, if the run must not go on."""
    if taken.tries > MAX_TRIES and not is_stopped:
        if (change := taken.entries.get(CHANGE, {})).get("attempt") == taken.run.attempt:
            return RunChanged(change["reason"])
        return ReplicaLost(
            f"the run was taken up {MAX_TRIES} times without progress: its server died each time, "
            "or the attempt could not begin, as when prepare_resume raises"
        )
    if taken.status in FINISHED and taken.tries <= MAX_TRIES:
        return None  # its server died before recording that, and it need only be replayed
    if is_stopped:
        return STOPPED
    if taken.status == "cancelled" and taken.run.is_attached:
        return GONE  # its `on_end` may have been told so already
    if taken.status == "failed" or (taken.run.is_attached and taken.status != "paused"):
        return ReplicaLost(GONE)
    return None
