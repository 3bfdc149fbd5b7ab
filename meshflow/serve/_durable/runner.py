"""One attempt of a served run: it writes a log of its own, and records how it ended."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import anyio
import attrs

from meshflow._data.chunks import StreamChunk
from meshflow._data.results import Result
from meshflow._journal.database import StorageError
from meshflow._journal.lease import Lease
from meshflow._journal.served_queries import RunRow
from meshflow._replay.attempt import Attempt
from meshflow._replay.retelling import LastStream
from meshflow._util.task_group import TaskGroup
from meshflow._util.timings import timings
from meshflow.serve._runs.journal_table import Conflict, ServedRuns, UnknownRun
from meshflow.serve._runs.log import log_failure
from meshflow.serve._runs.runner import Batch, Event, Runner, final_summary
from meshflow.serve._runs.seen import SavedStream, tally
from meshflow.serve._runs.store import RunLogs, StoreError, with_retries
from meshflow.serve._runs.view import ClientView

# The keys of entries. docs/journal.md says what they hold.
OUTCOME, STREAM, SHOWN, CHANGE = "outcome", "stream", "shown", "change"


def log_id(run_id: str, attempt: int) -> str:
    return f"{run_id}.{attempt}"


@attrs.frozen(kw_only=True)
class Terms:
    """What sets one attempt apart from another."""

    lease: Lease
    number: int
    is_attached: bool = False
    by_worker: bool = False
    outlives_process: bool = True
    is_last: bool = False
    """It only ends the run, or replays its finished result, so nothing interrupts it."""
    shown: Mapping[str, int] = attrs.field(factory=dict)
    """The `tally` of what its client has from earlier attempts."""
    earlier: Sequence[StreamChunk] = ()
    """The stream of the attempt before."""
    wait: float = 1
    """The lease periods until the next try, if the code cannot resume the run."""


class DurableRunner(Runner):
    def __init__(
        self,
        store: RunLogs,
        view: ClientView,
        served: ServedRuns,
        terms: Terms,
        on_end: Callable[[DurableRunner], None],
    ) -> None:
        super().__init__(store, view, attached=terms.is_attached)
        self.outcome: RunRow | None = None
        """The run as this attempt has left it, if that could be recorded."""
        self.is_forgotten = False
        self.log_id = log_id(self.id, terms.number)
        self._served = served
        self._terms = terms
        self._on_end = on_end
        self._saved = SavedStream()
        self._suspended = anyio.Event()
        attempt = view.run.recorder
        assert isinstance(attempt, Attempt)
        self._ending = outcome = attempt.outcome
        outcome.last_stream = LastStream(terms.earlier)
        outcome.is_resumed_after_outage = not terms.is_attached
        outcome.is_resumed_after_change = terms.outlives_process and not terms.lease.is_for_ending
        self._sent_before_leaving: list[StreamChunk] | None = None

    def stop(self, reason: str) -> None:
        if not self._terms.is_last:
            super().stop(reason)

    def shut_down(self) -> None:
        if self._terms.is_attached or not self._terms.outlives_process:
            super().shut_down()
        elif not self._terms.is_last:
            self._stream.suspend()
            self._suspended.set()

    async def leave(self) -> None:
        if self._sent_before_leaving is None:
            self._sent_before_leaving = self._saved.chunks()
        await super().leave()

    async def main(self) -> None:
        try:
            await super().main()
        finally:
            self._on_end(self)

    async def _run(self) -> None:
        async with TaskGroup() as tasks:
            tasks.start_soon(self._cut_if_slow_to_suspend, name="meshflow suspending")
            try:
                await self.create_log("")
            except StoreError as error:
                self.lose_log(error)
            await super()._run()
            if self.is_forgotten:  # its log may have been created after the others were deleted
                with suppress(StoreError):
                    await with_retries(self._store.delete, self.log_id)
            tasks.cancel_scope.cancel()

    async def _cut_if_slow_to_suspend(self) -> None:
        await self._suspended.wait()
        await anyio.sleep(timings.suspend)
        self.view.run.pause()

    def _keep_for_later(self, batch: Batch) -> None:
        """The journal has the stream."""

    def _without_log(self) -> None:
        """The journal can still stop the run, and gives readers its stream once it has ended."""

    async def _log(self, chunks: list[StreamChunk]) -> list[Event]:
        terms, result = self._terms, self._stream.result if chunks[-1].is_done else None
        for chunk in chunks:
            self._saved.add(chunk)
        if self._ending.is_postponed:
            self._is_logged = False  # the errors that follow are this attempt's, not the run's
        if result is not None:
            await self._settle(result, chunks[-1], self._length + len(chunks))
            if not (terms.is_attached or (self.outcome and self.outcome.is_settled)):
                self._is_logged = False  # another attempt follows, so readers get no `done`
        events = await self._append(chunks, "{}")
        return [(at and f"{terms.number}-{at}", chunk, line) for at, chunk, line in events]

    async def _settle(self, result: Result[Any], done: StreamChunk, length: int) -> None:
        terms, entries = self._terms, dict[str, object]()
        state, wait = "due" if self._was_interrupted(result) else result.status, 0.0
        if state == "due" and (change := self._ending.change) is not None:
            entries[CHANGE], wait = {"attempt": terms.number, "reason": str(change)}, terms.wait
        elif state != "due":
            chunks = self._saved.chunks()
            lengths = {"logged": length if self._is_logged else None, "saved": len(chunks)}
            entries[OUTCOME] = {"summary": final_summary(self.view, done), **lengths}
            entries[STREAM] = {
                "attempt": terms.number,
                "chunks": [chunk.to_dict() for chunk in chunks],
                "ending": attrs.asdict(self.view.ending),
            }
            if terms.is_attached:
                sent = chunks if self._sent_before_leaving is None else self._sent_before_leaving
                counts = tally(sent) | Counter(terms.shown)
                entries[SHOWN] = {"attempt": terms.number, "counts": counts}
        try:
            self.outcome = await self._served.settle(
                terms.lease,
                state,
                pending=[call.id for call in result.pending],
                entries=entries,
                by_worker=terms.by_worker,
                wait=wait,
            )
        except UnknownRun:
            self.is_forgotten = True
        except (StorageError, Conflict) as error:
            log_failure(f"recording the end of the run {self.id}", error)

    def _was_interrupted(self, result: Result[Any]) -> bool:
        """Whether the attempt has ended through no fault of the run, which must go on."""
        return result.status == "paused" and (self._suspended.is_set() or self._ending.is_postponed)
