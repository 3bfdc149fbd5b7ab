"""The calls that the user's own code makes through its context."""

from __future__ import annotations

import sys
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import anyio

from meshflow._data.errors import MeshflowError
from meshflow._data.results import Result
from meshflow._engine.activity import Activity, current_activity, within
from meshflow._replay import endings, playback
from meshflow._replay.contents import Keys
from meshflow._replay.fingerprints import Identity
from meshflow._replay.return_order import ReturnOrder, Timeouts
from meshflow._replay.unreached import Unreached
from meshflow._replay.user_steps import SavedUserCalls, UserCode, running_step_of
from meshflow._steps.pending_call import PendingCall
from meshflow._steps.step import current_step
from meshflow._util.task_group import with_background_task
from meshflow._util.timings import timings

if TYPE_CHECKING:
    from meshflow._replay.record import Record

T = TypeVar("T")
Work = Callable[["Record"], Awaitable[T]]


def saved_user_calls(
    record: Record, user: UserCode, keys: Keys, call: PendingCall | None
) -> SavedUserCalls:
    """`keys` are those of the step in which the code runs, and `call` is its tool call, if any."""
    if call is not None:
        if call.tool is None or not (call.tool.idempotent and call.recorder.is_saved):
            return CallsInStep(record.new_child(keys, None), user, ())
        own = record.new_child(keys, Identity({}, {"code": user.code.digest}))
        return RepeatedCalls(own, user, is_step=True, in_thread=call.tool.needs_thread)
    if keys or record.number is None:
        return CallsInStep(record, user, keys)
    record.details["code"] = user.code.digest
    return RepeatedCalls(record, user)


class CallsInStep(SavedUserCalls):
    """For code that is a part of a step, and so is skipped once that is saved.

    Only a call with a key is saved, under `record`, where a later step may find it too.
    """

    def __init__(self, record: Record, user: UserCode, keys: Keys) -> None:
        super().__init__(record, user)
        self._keys = keys

    async def call(self, key: str | None, identity: Callable[[], Identity], work: Work[T]) -> T:
        parent, keys = self._record, (f"key {key}",)
        if key is None or parent.number is None:
            return await work(parent.unsaved_child((*self._keys, "run")))
        if keys in parent.keys_in_use:
            raise MeshflowError(f"{self.caller} has two calls at once with the key {key!r}")
        record = parent.new_child(keys, identity(), can_pause=False)
        record.is_from_user_code = record.details["in_step"] = True
        parent.keys_in_use.add(keys)
        try:
            return await work(record)
        finally:
            parent.keys_in_use.remove(keys)


class RepeatedCalls(SavedUserCalls):
    """For code that runs again in each attempt: a Flow, or an idempotent tool.

    Args:
        is_step: The code is a tool's, which is at work whenever it has no call open.
        in_thread: It makes each call from a new task, but one at a time.
    """

    # These exist once the code is running.
    _activity: Activity
    _order: ReturnOrder
    _timeouts: Timeouts

    def __init__(
        self, record: Record, user: UserCode, *, is_step: bool = False, in_thread: bool = False
    ) -> None:
        super().__init__(record, user)
        self._is_step = is_step
        self._in_thread = in_thread
        self._own_task = self._ordinal = self._open_calls = 0
        self._other_tasks: set[anyio.TaskInfo] = set()
        """The tasks beside its own that have made calls, and may make more."""
        self._unsaved: list[tuple[Record, Callable[[], None]]] = []
        """The calls that have failed or were cancelled, until the code is seen to go on."""
        self._ended: set[Keys] = set()
        self._is_counted = True
        """Whether the code itself counts as working."""
        self._idle_at = 0.0
        self._was_active = anyio.Event()
        self._watcher: anyio.TaskInfo | None = None
        self._watcher_ended = self._was_interrupted = False

    async def during(self, code: Callable[[], Awaitable[T]]) -> T:
        activity = current_activity()
        assert activity is not None
        self._activity, self._order = activity, ReturnOrder(self._record)
        self._own_task = anyio.get_current_task().id
        self._timeouts = Timeouts()
        if self._record.is_replaying:
            self._record.unreached = Unreached(self._record, is_tool=self._is_step)
        self._mark_active()
        try:
            value = await with_background_task(
                self._watch, partial(with_background_task, self._mark_idle_after_a_while, code)
            )
        except Exception as error:
            if self._is_step and not self._record.attempt.run.is_stopping():
                endings.retract(self._record, error)
            raise
        except anyio.get_cancelled_exc_class():
            self._save_endings(only_failures=True)
            raise
        finally:
            self._mark_active()
        self._save_endings()
        self._timeouts.went_on()
        unreached = None if self._is_step else self._record.unreached
        if unreached is not None and not self._record.attempt.run.is_stopping():
            unreached.finish()
        return value

    # Whether the code is at work, and whether it is being stopped

    async def _watch(self) -> None:
        """Sleep, so that `_is_cancelled` can ask whether this task has been cancelled.

        It cannot share a task with a timed sleep, because trio ends those by a cancellation.
        """
        self._watcher = anyio.get_current_task()
        try:
            await anyio.sleep_forever()
        finally:
            self._watcher_ended = True

    async def _mark_idle_after_a_while(self) -> None:
        while True:
            await self._was_active.wait()
            await anyio.sleep_until(idle_at := self._idle_at)
            if self._idle_at == idle_at:
                self._was_active = anyio.Event()
                self._save_endings()
                self._mark_idle()

    def _mark_active(self) -> None:
        self._idle_at = anyio.current_time() + timings.flow_idle
        self._was_active.set()
        if not self._is_counted:
            self._is_counted = True
            self._activity.add(1)

    def _mark_idle(self) -> None:
        if self._is_counted and self._record.can_pause and (self._open_calls or not self._is_step):
            self._is_counted = False
            self._activity.add(-1)

    def _is_cancelled(self) -> bool:
        """Whether a scope around the user's code is cancelled, even if that code is shielded."""
        if self._watcher is None:
            return self._record.attempt.run.is_stopping()
        return self._watcher_ended or self._watcher.has_pending_cancellation()

    def _is_cleaning_up(self) -> bool:
        """Whether the code is unwinding from a cancellation, and not going on under a shield."""
        is_unwinding = not isinstance(sys.exception(), Exception | None)
        return self._was_interrupted or (is_unwinding and self._is_cancelled())

    def _is_beneath(self) -> bool:
        """Whether the current task is in another node's step, and so counts as working.

        A tool is, if it is defined inside a flow and uses that flow's context.
        """
        step, ctx = current_step(), self._user.ctx
        return step is not None and step.ctx is not ctx and step.address != step.ctx.address

    # A call

    async def call(self, key: str | None, identity: Callable[[], Identity], work: Work[T]) -> T:
        if running_step_of(self._record) is not None or self._is_cleaning_up():
            return await work(self._record.unsaved_child(("run",)))
        is_own = self._in_thread or anyio.get_current_task().id == self._own_task
        keys = self._keys_for(key, is_own)
        self._save_endings()
        self._timeouts.went_on()
        record = self._record.new_child(keys, identity(), can_pause=not self._is_beneath())
        record.is_from_user_code, record.handling = True, sys.exception()
        record.details.update(own=is_own, began=self._order.elapsed)
        self._order.count_call()
        if self._record.unreached is not None:
            self._record.unreached.reach(record)
        if is_own:
            self._other_tasks = {task for task in self._other_tasks if _is_alive(task)}
        else:
            self._other_tasks.add(anyio.get_current_task())
        self._open_calls += 1
        self._activity.add(1)
        self._mark_active()
        if not self._other_tasks:
            self._mark_idle()
        try:
            with within(self._activity):
                return await self._perform(record, work)
        except BaseException as error:
            if self._is_cancelled() or self._record.attempt.run.is_stopping():
                self._was_interrupted |= error is not record.failure
            elif isinstance(error, anyio.get_cancelled_exc_class()):
                record.end(None)
                save = partial(endings.save_cancelled, record, self._order.elapsed)
                self._unsaved.append((record, save))
            raise
        finally:
            self._ended.add(keys)
            self._order.leave(record)
            self._open_calls -= 1
            self._mark_active()
            self._activity.add(-1)

    def _keys_for(self, key: str | None, is_own: bool) -> Keys:
        if key is None and is_own:
            self._ordinal += 1
            return (f"run {self._ordinal}",)
        if key is None:
            raise MeshflowError(
                f"{self.caller} has made a call from a task of its own, so in a run with a journal "
                "that call needs a key=, such as the index or the id of what it works on"
            )
        keys: Keys = (f"key {key}",)
        while self._is_step and keys in self._ended:  # middleware may run a tool again
            keys = (*keys, "again")
        if keys in self._record.keys_in_use:
            raise MeshflowError(f"{self.caller} has made two calls with the key {key!r}")
        self._record.keys_in_use.add(keys)
        return keys

    async def _perform(self, record: Record, work: Work[T]) -> T:
        if (ending := record.get("ending")) is not None and ending["status"] == "cancelled":
            await playback.play_all(self._record, ending["branches"])
            await self._timeouts.wait_to_be_cancelled(record, ending["seconds"], self.caller)
        self._order.begin(record)
        try:
            value = await work(record)
        except Exception as error:
            if not (self._is_cancelled() or record.attempt.run.is_stopping()):
                await self._take_turn(record, error)
            raise
        self._user.describer.learn(value)
        if isinstance(value, Result):
            _keep_order_of_outputs(record, value.outputs)
        await self._take_turn(record, value.fatal_error if isinstance(value, Result) else None)
        return value

    async def _take_turn(self, record: Record, failure: Exception | None) -> None:
        record.end(failure)
        entry = self._order.join(record)

        def save() -> None:
            if failure is not None:
                endings.save_failed(record)
            if entry is not None:
                record.put("returned", entry)

        if failure is None:
            save()
            if entry is not None and self._other_tasks:
                await record.attempt.commit()
        await self._order.wait_for_turn(record)
        await self._timeouts.before_return(record)
        if failure is not None and record.attempt.run.is_stopping():
            self._was_interrupted = True  # the stop may be what made it fail
        elif failure is not None:
            self._unsaved.append((record, save))

    def _save_endings(self, *, only_failures: bool = False) -> None:
        unsaved, self._unsaved = self._unsaved, []
        for record, save in unsaved:
            if record.failure is not None or not only_failures:
                save()


def _keep_order_of_outputs(record: Record, outputs: dict[str, str]) -> None:
    """Save or restore the order of `outputs`.

    That order depends on timing, and the user's code may join the outputs into its next task.
    """
    if (saved := record.get("outputs")) is not None:
        outputs.update({name: outputs.pop(name) for name in saved["names"] if name in outputs})
    elif len(outputs) > 1:
        record.put("outputs", {"names": list(outputs)})


def _is_alive(task: anyio.TaskInfo) -> bool:
    return getattr(task.coro, "cr_frame", None) is not None
