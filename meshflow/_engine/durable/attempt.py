"""One attempt of a durable run: claiming the run, waiting, pausing, and handing the run back."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import anyio
import attrs

from meshflow._data.errors import MeshflowError, RunChanged
from meshflow._data.results import FINISHED, Result
from meshflow._data.usage import NO_USAGE, Usage
from meshflow._engine.activity import Activity, current_activity, within
from meshflow._engine.durable.background import beside
from meshflow._engine.durable.contents import Contents
from meshflow._engine.durable.fingerprints import fingerprint
from meshflow._engine.durable.questions import Questions
from meshflow._engine.durable.record import Record
from meshflow._engine.durable.spending import Spending
from meshflow._engine.failures import Unwinding
from meshflow._journal.lease import Lease
from meshflow._journal.rows import RUN_NODE, Question

if TYPE_CHECKING:
    from meshflow._engine.call import Call
    from meshflow._engine.run import Run


@attrs.frozen(eq=False)
class _Waiter:
    is_over: Callable[[], bool]
    task: anyio.TaskInfo = attrs.field(factory=anyio.get_current_task)
    woken: anyio.Event = attrs.field(factory=anyio.Event)


class Attempt:
    """Runs the root call under the run's lease, and saves how it ended.

    Args:
        kind: The root node's, for the run's fingerprint.
        inputs: Those of a Crew's `kickoff`, which are saved with the task.
    """

    # These exist once the run is claimed.
    run: Run
    contents: Contents
    spending: Spending
    questions: Questions
    _activity: Activity
    _idle: anyio.Event

    def __init__(self, lease: Lease, kind: str, inputs: Mapping[str, str] | None) -> None:
        self.lease = lease
        self.is_suspended = False
        self.pending: list[Question] = []
        """What the run waits for, once it has paused."""
        self._kind = kind
        self._inputs = inputs
        self._root: Record | None = None
        self._is_at_work = False
        self._failure: Exception | None = None
        """Why nothing can be written."""
        self._outcome_is_unsaved = False
        self._waiters: set[_Waiter] = set()
        self._until_suspended: set[anyio.CancelScope] = set()

    @property
    def is_finished(self) -> bool:
        """Whether an earlier attempt had the answer, so that this one may only replay."""
        return self.lease.claimed.status in FINISHED

    # Running

    async def execute(self, root: Call, work: Callable[[], Awaitable[object]]) -> None:
        self.run = run = root.run
        inputs = {"task": root.task, "history": root.history, "files": root.files}
        identity = fingerprint(self._kind, root.name, **inputs)
        try:
            await self.lease.claim(identity)
        except MeshflowError as error:
            run.stop(error)
            return
        self.contents = contents = Contents(self.lease)
        self.spending, self.questions = Spending(self.lease, contents), Questions(self.lease)
        if contents.get(RUN_NODE, "start") is None:
            files = contents.save_files(root.files)
            contents.put(
                RUN_NODE, "start", {"task": root.task, "inputs": self._inputs, "files": files}
            )
        self._root = Record.root(self)
        self._root.attach(root)
        self.set_state(usage=root.usage)
        self._idle, self._activity = anyio.Event(), Activity(lambda: self._idle.set())
        self.lease.on_news = partial(run.loop.call_soon, self.wake_waiters)
        self._is_at_work = True
        if self.is_suspended:
            self._suspend()

        async def until_done() -> None:
            try:
                await work()
            finally:
                self._is_at_work = False

        with within(self._activity):
            await beside(self._pause_when_idle, until_done)

    def set_state(self, **fields: Any) -> None:
        self.lease.state = attrs.evolve(self.lease.state, **fields)

    async def commit(self) -> None:
        """Wait until all that has been put is safe. If that fails, the run is stopped."""
        if not await self.try_commit():
            await self.run.raise_if_stopped()
            raise Unwinding

    async def try_commit(self) -> bool:
        if self._failure is None:
            try:
                await self.lease.commit()
                return True
            except Exception as error:
                self._failure = self._failure or error
        self.run.stop(self._failure)
        return False

    def changed(self, how: str) -> RunChanged:
        """Stop the run, whatever its nodes would tolerate. The caller raises what this returns."""
        error = RunChanged(f"the run {self.lease.run_id!r} cannot be resumed: {how}")
        self.run.stop(error)
        return error

    # Waiting and pausing

    async def wait_until(self, is_over: Callable[[], bool]) -> None:
        """Wait for something from outside the run, and let the run pause meanwhile."""
        if not (is_over() or self.run.is_stopping()):
            activity = current_activity() or self._activity
            self._waiters.add(waiter := _Waiter(is_over))
            activity.add(-1, 1)
            try:
                await waiter.woken.wait()
            finally:
                activity.add(1, -1)
                self._waiters.remove(waiter)
        await self.run.raise_if_stopped()
        if not is_over():
            raise Unwinding

    def wake_waiters(self) -> None:
        """After news from the journal, or a stop."""
        if not self._is_at_work:
            return
        if self.lease.lost is not None and self._failure is None:
            self._failure = self.lease.lost
            self.run.stop(self._failure)
        self.questions.review()
        for waiter in self._waiters:
            if waiter.is_over() or self.run.is_stopping():
                waiter.woken.set()

    def suspend(self, run: Run) -> None:
        """Safe from any thread."""
        self.is_suspended = True
        if run.started:
            run.loop.call_soon(self._suspend)

    def _suspend(self) -> None:
        if self._is_at_work:
            self._activity.suspend()
            for scope in self._until_suspended:
                scope.cancel()

    @contextmanager
    def until_suspended(self) -> Iterator[None]:
        with anyio.CancelScope() as scope:
            self._until_suspended.add(scope)
            try:
                yield
            finally:
                self._until_suspended.remove(scope)

    def _may_pause(self) -> bool:
        return (
            self._activity.working == 0
            and self._activity.waiting > 0
            and not any(w.is_over() or w.task.has_pending_cancellation() for w in self._waiters)
        )

    async def _pause_when_idle(self) -> None:
        try:
            while True:
                await self._idle.wait()
                self._idle = anyio.Event()
                if not self._may_pause():
                    continue
                # A verdict is either read by this write, or given to a run that shows as paused.
                status = self.lease.state.status
                self.set_state(status=status if self.is_finished else "paused")
                if await self.try_commit() and self._may_pause():
                    self.pending = self.questions.pending
                    self.run.pause()
                else:
                    self.set_state(status=status)
        finally:
            # If the work is not over, a scope around the run was cancelled. Tasks that wait under
            # a shield do not see that, so stop the run, which wakes them.
            if self._is_at_work:
                self.run.stop("")

    # Ending

    @property
    def usage_by_model(self) -> dict[str, Usage]:
        """What this attempt's result reports. If it cannot record that, the next one does."""
        is_reporting = hasattr(self, "spending") and not self._outcome_is_unsaved
        return dict(self.spending.unreported) if is_reporting else {}

    def amend(self, result: Result[Any]) -> Result[Any]:
        by_model = self.usage_by_model
        result = attrs.evolve(
            result, usage=sum(by_model.values(), NO_USAGE), usage_by_model=by_model
        )
        if result.status != "paused":
            return result
        pending = [question.call for question in self.pending]
        return attrs.evolve(result, messages=[], transcript=[], pending=pending)

    @property
    def _only_replayed(self) -> bool:
        return self._root is None or self._root.is_replaying

    async def save_outcome(self, result: Result[Any], *, is_reported: bool) -> Exception | None:
        """Write the run's status. With `is_reported`, give the lease back too.

        If the write fails, this returns the error, unless the journal's failure is already what
        stopped the run.
        """
        lease = self.lease
        if not lease.is_claimed or self._outcome_is_unsaved:
            return None
        status: str = result.status
        if self.is_finished or isinstance(result.fatal_error, RunChanged):
            status = lease.claimed.status
        elif lease.claimed.status == "paused" and status not in FINISHED and self._only_replayed:
            # Otherwise a reader who left during the replay would end the run, and it would expire.
            status = "paused"
        if isinstance(result.fatal_error, RunChanged):
            while self.contents.added:  # the old code may make other calls at these addresses
                self.contents.allow_replacing(self.contents.added.pop())
        elif result.status in FINISHED:
            self.questions.withdraw(lambda key: True)
        self.set_state(status=status, is_leased=lease.is_reserved or not is_reported)
        if is_reported and hasattr(self, "spending"):
            self.set_state(reported=lease.claimed.attempt)
        try:
            await lease.commit(retry=self._failure is None)
        except Exception as error:
            self._outcome_is_unsaved = True
            lease.abandon()
            is_known = self._failure is not None and self._failure is self.run.ending.cause
            return None if is_known else error
        if is_reported:
            lease.abandon()
        return None
