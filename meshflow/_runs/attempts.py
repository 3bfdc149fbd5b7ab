"""Resumes a run that a journal has reserved, or ends it if it must not go on."""

from __future__ import annotations

from contextlib import suppress
from functools import partial

import anyio
import attrs

from meshflow._data.chunks import StreamChunk
from meshflow._data.errors import ReplicaLost, RunChanged
from meshflow._data.results import FINISHED
from meshflow._engine.failures import timed_out
from meshflow._engine.job import Job
from meshflow._journal.served_queries import RunRow, Taken
from meshflow._nodes.node import start
from meshflow._nodes.options import RunOptions, read_keywords
from meshflow._replay.retelling import LastStream
from meshflow._runs.errors import log_failure
from meshflow._runs.inputs import with_approver
from meshflow._runs.journal_table import (
    MAX_TRIES,
    JournalAttempt,
    JournalTable,
)
from meshflow._runs.log import log_id, read_log
from meshflow._runs.log_table import GONE
from meshflow._runs.replica import Replica
from meshflow._runs.runner import STOPPED, Runner
from meshflow._runs.saved_jobs import saved_job
from meshflow._runs.seen import saved_chunks
from meshflow._runs.store import StoreError
from meshflow._runs.table import CHANGE, SHOWN, STREAM
from meshflow._steps.settings import NodeContext
from meshflow._util.task_group import with_background_task

PREPARE_SECONDS = 30


@attrs.frozen
class Resumer:
    """Its caller holds the run's slot on the replica."""

    replica: Replica
    table: JournalTable

    async def settings(self, row: RunRow) -> RunOptions:
        with anyio.fail_after(PREPARE_SECONDS):
            return await self.replica.config.resume_settings(row.owner, row.id)

    def resume_attached(
        self, attempt: JournalAttempt, options: RunOptions, answer_is_text: bool
    ) -> Runner:
        taken = attempt.taken
        assert taken is not None
        job = saved_job(taken.entries)
        attempt.shown = taken.entries.get(SHOWN, {}).get("counts", {})
        left = _time_left(_limit(options, job), taken)
        job = attrs.evolve(job, timeout=left, answer_is_text=answer_is_text)
        return self._launch(attempt, job, options)

    async def resume(self, attempt: JournalAttempt) -> Runner:
        """Resume the run in the background. If it must not go on, the attempt only ends it."""
        taken = attempt.taken
        assert taken is not None
        config, job = self.replica.config, saved_job(taken.entries)
        renew = partial(self.table.keep_renewing, attempt)
        options = await with_background_task(renew, partial(self._background_settings, taken))
        is_stopped = taken.run.is_stopped or (await self.table.row(attempt.run_id)).is_stopped
        cause, is_finished = _cause_to_end(taken, is_stopped), taken.status in FINISHED
        if (limit := _limit(options, job)) is None:
            limit = config.background_timeout
        left = None if is_finished else _time_left(limit, taken)
        if cause is None and limit is not None and left == 0:
            cause = timed_out(f"the run of {config.node.name}", limit)
        attempt.is_last = is_finished or cause is not None
        if cause is None:
            is_followed = job.is_background or job.thread is not None  # perhaps by a chat client
            job = attrs.evolve(job, timeout=left, answer_is_text=job.answer_is_text and is_followed)
            return self._launch(attempt, job, options)
        earlier = await with_background_task(renew, partial(self._last_stream, taken))
        attempt.recorder.outcome.last_stream = LastStream(earlier)
        return self._launch_ending(attempt, job, options, cause)

    def _launch(self, attempt: JournalAttempt, job: Job, options: RunOptions) -> Runner:
        run = start(self.replica.config.node, job, with_approver(job, options), attempt.recorder)
        return self.replica.launch(attempt, run)

    def _launch_ending(
        self, attempt: JournalAttempt, job: Job, options: RunOptions, cause: Exception | str
    ) -> Runner:
        """None of the node's code runs. The journal gives its stream, messages and outputs."""

        async def end(ctx: NodeContext) -> str:
            if isinstance(cause, Exception):
                raise cause
            run.cancel(cause)
            await ctx.checkpoint()
            return ""

        attempt.recorder.lease.is_for_ending = True
        attempt.recorder.outcome.is_resumed_after_change = False
        task = job.task or (job.inputs or {}).get("task", "")  # the node may be no Crew now
        job = attrs.evolve(job, task=task, inputs=None, timeout=None)
        run = start(self.replica.config.node, job, options, attempt.recorder, body=end)
        return self.replica.launch(attempt, run)

    async def _background_settings(self, taken: Taken) -> RunOptions:
        """If `prepare_resume` fails for a run that must end anyway, that ends with no settings."""
        if taken.tries > MAX_TRIES + 1:
            return {}
        is_needed = _cause_to_end(taken, taken.run.is_stopped) is None
        try:
            options = await self.settings(taken.run)
            if not is_needed:
                read_keywords(options, Job(timeout=options.get("timeout")))
        except Exception as error:
            if is_needed:
                raise
            log_failure(f"prepare_resume for the run {taken.run.id}", error)
            return {}
        return options

    async def _last_stream(self, taken: Taken) -> list[StreamChunk]:
        """Returns what readers got of the attempt before, so that they lose no text in flight."""
        row, chunks = taken.run, []
        if (saved := taken.entries.get(STREAM, {})).get("attempt") != row.attempt:
            with suppress(StoreError):
                chunks = await read_log(self.replica.logs, log_id(row.id, row.attempt))
        return chunks or (saved_chunks(saved) if saved else [])


def _limit(options: RunOptions, job: Job) -> float | None:
    given = options.get("timeout")
    return job.timeout if given is None else given


def _time_left(limit: float | None, taken: Taken) -> float | None:
    return None if limit is None else max(limit - taken.seconds_spent, 0)


def _cause_to_end(taken: Taken, is_stopped: bool) -> Exception | str | None:
    """Returns a failure, or the reason for a cancel, if the run must not go on."""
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
