"""One attempt of a durable run: claiming the run, waiting, pausing, and handing the run back."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import anyio
import attrs

from meshflow._data.chunks import StreamChunk
from meshflow._data.errors import MeshflowError, RunChanged
from meshflow._data.messages import Message
from meshflow._data.results import FINISHED, Result
from meshflow._data.usage import NO_USAGE, Usage
from meshflow._engine.activity import Activity, current_activity, within
from meshflow._engine.durable.background import beside
from meshflow._engine.durable.contents import Contents
from meshflow._engine.durable.fingerprints import Fingerprint, fingerprint
from meshflow._engine.durable.questions import Questions
from meshflow._engine.durable.record import Record
from meshflow._engine.durable.retelling import LastStream, Retelling
from meshflow._engine.durable.saved_run import SavedNode
from meshflow._engine.durable.spending import Spending
from meshflow._engine.failures import Unwinding
from meshflow._journal.lease import Lease
from meshflow._journal.rows import RUN_NODE, Claim, Question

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
        self.refusal: Exception | None = None
        """What stops the run at its first new step."""
        self.has_approver = False
        self.last_stream = LastStream()
        self.is_resumed_after_outage = self.is_resumed_after_change = False
        """Its server goes on with the run if the journal fails, or if the code has changed."""
        self._kind = kind
        self._task: Message | None = None
        self._identity: Fingerprint = {}
        self._found: Claim | None = None
        """The run as another attempt has it, if this one does not."""
        self._inputs = inputs
        self._root: Record | None = None
        self._is_at_work = False
        self._failure: Exception | None = None
        """Why nothing can be written."""
        self._outcome_is_unsaved = self._is_unreported = False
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
        self._identity, self._task = fingerprint(self._kind, root.name, **inputs), root.messages[0]
        try:
            # A server has reserved the run, so the claim is quick, and even a stop needs it.
            with anyio.CancelScope(shield=self.lease.is_reserved):
                await self.lease.claim(self._identity)
        except MeshflowError as error:
            run.stop(error)
            return
        self.contents = contents = Contents(self.lease, self.lease.claimed)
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
            except BaseException as error:
                if not isinstance(error, GeneratorExit):
                    self._retell_if_behind()
                raise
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

    def _retell_if_behind(self) -> None:
        """A served run's last stream is kept, so it must not end in the middle of a replay."""
        run, ending = self.run, self.run.ending
        if not (self.lease.is_reserved and self._only_replayed) or ending.is_paused:
            return
        if (run.is_stopping() or ending.is_holding) and not self.is_put_off:
            if not self.lease.is_for_ending:
                run.send(StreamChunk("restart", node_name=run.name))
            run.send_all([*self._retold().chunks, *self.last_stream.state])

    def _retold(self) -> Retelling:
        retelling = Retelling(self.questions, self.spending, self.last_stream)
        if (root := self._saved_root(self.contents)) is not None:
            retelling.tell(root, StreamChunk(""))
        return retelling

    def _saved_root(self, contents: Contents) -> SavedNode | None:
        for number in contents.at(RUN_NODE, ()):
            return SavedNode(contents, number, self.run.name, self.last_stream.text_of)
        return None

    @property
    def change(self) -> RunChanged | None:
        """What has stopped it, if that is a change of the code."""
        cause = self.run.ending.cause if hasattr(self, "run") else None
        return cause if isinstance(cause, RunChanged) else None

    @property
    def is_put_off(self) -> bool:
        """Whether it ends through no fault of the run, which its server will resume."""
        if self.is_resumed_after_change and self.change is not None:
            return True
        return self.is_resumed_after_outage and self.lease.has_failed

    def _from_journal(self, result: Result[Any], contents: Contents) -> Result[Any]:
        if (root := self._saved_root(contents)) is None or self._task is None:
            return result
        task = attrs.evolve(self._task, content=contents.get(RUN_NODE, "start")["task"])
        messages = root.messages(task)
        return attrs.evolve(result, messages=messages, transcript=list(messages))

    @property
    def usage_by_model(self) -> dict[str, Usage]:
        """What this attempt's result reports. If it cannot record that, the next one does."""
        is_reporting = hasattr(self, "spending") and not (
            self._outcome_is_unsaved or self._is_unreported
        )
        return dict(self.spending.unreported) if is_reporting else {}

    def amend(self, result: Result[Any]) -> Result[Any]:
        by_model = self.usage_by_model
        usage, lease, found = sum(by_model.values(), NO_USAGE), self.lease, self._found
        run_id = lease.run_id if lease.is_claimed or found else None
        total = result.total_usage if found is None else found.usage
        result = attrs.evolve(
            result, usage=usage, usage_by_model=by_model, total_usage=total, run_id=run_id
        )
        if self.is_put_off:
            no_answer: dict[str, Any] = {"output": "", "value": None, "finish_reason": ""}
            result = attrs.evolve(result, status="paused", fatal_error=None, **no_answer)
        if result.status == "paused":
            pending = [question.call for question in self.pending]
            return attrs.evolve(result, messages=[], transcript=[], pending=pending)
        if found is not None:
            return self._from_journal(result, Contents(lease, found))
        if result.status not in FINISHED and self._root is not None and self._root.is_replaying:
            outputs = result.outputs | self._retold().outputs
            return self._from_journal(attrs.evolve(result, outputs=outputs), self.contents)
        return result

    @property
    def _only_replayed(self) -> bool:
        return self._root is None or self._root.is_replaying

    async def look_up_if_not_owner(self) -> None:
        """A result replaces the run's earlier ones, so it must not know less than the journal."""
        lease = self.lease
        if self._identity and self._found is None and (lease.lost or not lease.is_claimed):
            self._found = await lease.look_up(self._identity)

    async def save_outcome(
        self, result: Result[Any], *, is_last: bool, is_reported: bool
    ) -> Exception | None:
        """Write the run's status, and whether its usage is reported. The last gives the lease back.

        If the write fails, this returns the error, unless the journal's failure is already what
        stopped the run.
        """
        lease = self.lease
        if not lease.is_claimed or self._outcome_is_unsaved:
            return None
        status: str = result.status
        has_changed = isinstance(self.run.ending.fatal_error, RunChanged)
        if self.is_finished or has_changed:
            status = lease.claimed.status
        elif lease.claimed.status == "paused" and status not in FINISHED and self._only_replayed:
            # Otherwise a reader who left during the replay would end the run, and it would expire.
            status = "paused"
        if has_changed:
            while self.contents.added:  # the old code may make other calls at these addresses
                self.contents.allow_replacing(self.contents.added.pop())
        elif result.status in FINISHED:
            self.questions.withdraw(lambda key: True)
        self.set_state(status=status, is_leased=lease.is_reserved or not is_last)
        if is_reported and hasattr(self, "spending"):
            self.set_state(reported=lease.claimed.attempt)
        self._is_unreported = is_last and not is_reported
        try:
            await lease.commit(retry=self._failure is None)
        except Exception as error:
            self._outcome_is_unsaved = True
            lease.abandon()
            is_known = self._failure is not None and self._failure is self.run.ending.cause
            return None if is_known else error
        if is_last:
            lease.abandon()
        return None
