"""The task group in which a node runs things side by side."""

from __future__ import annotations

from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, nullcontext
from typing import TypeVar

from meshflow._engine.activity import Slots, current_activity, within
from meshflow._engine.call import Call
from meshflow._engine.failures import find_interrupt, scope_is_cancelled, stray_cancellation
from meshflow._util.host import protected
from meshflow._util.task_group import TaskGroup

T = TypeVar("T")


class Group:
    def __init__(self, call: Call, tasks: TaskGroup) -> None:
        self._call = call
        self._tasks = tasks
        self.failure: Exception | None = None
        self._activity = current_activity()
        self._unfinished = 1  # the parent's own block, and then each task

    def start(self, fn: Callable[[T], Awaitable[object]], argument: T) -> None:
        self._unfinished += 1
        if self._activity is not None:
            self._activity.add(1)
        self._tasks.start_soon(self._guard, fn, argument, name=f"meshflow {self._call.name}")

    def start_each(
        self, fn: Callable[[T], Awaitable[object]], items: Iterable[T], limit: int | None = None
    ) -> None:
        """Call `fn` on every item, in order, with at most `limit` calls under way."""
        queue = deque(items)
        if limit is None or limit >= len(queue):
            for item in queue:
                self.start(fn, item)
            return

        async def take_next(slots: Slots) -> None:
            async with slots.hold():
                item = queue.popleft()
                if queue:
                    self.start(take_next, slots)
                await fn(item)

        self.start(take_next, Slots(limit))

    def finish_part(self) -> None:
        """The last part to finish stays counted as working, for the parent that it wakes."""
        self._unfinished -= 1
        if self._unfinished and self._activity is not None:
            self._activity.add(-1)

    def cancel(self) -> None:
        self._tasks.cancel_scope.cancel()

    def fail(self, failure: Exception) -> None:
        if self.failure is None:
            self.failure = failure
        self.cancel()

    @protected
    async def _guard(self, fn: Callable[[T], Awaitable[object]], argument: T) -> None:
        run = self._call.run
        try:
            with nullcontext() if self._activity is None else within(self._activity):
                await fn(argument)
        except Exception as error:
            self.fail(error)
        except GeneratorExit:
            raise
        except BaseException as error:
            if find_interrupt(error) is not None:
                run.crash(error)  # on asyncio, raising it here would tear down the loop at once
            elif run.is_stopping() or scope_is_cancelled():
                raise
            else:  # anyio would cancel the siblings and say nothing
                self.fail(stray_cancellation(f"a task of {self._call.name}", error))
        finally:
            self.finish_part()


@asynccontextmanager
async def open_group(call: Call) -> AsyncIterator[Group]:
    """A task group whose first failure cancels the rest, and is then raised as itself."""
    try:
        async with TaskGroup() as tasks:
            group = Group(call, tasks)
            try:
                yield group
            finally:
                group.finish_part()
    except BaseException as error:
        # A cancellation that came while the siblings were stopping does not undo the failure.
        if group.failure is None or find_interrupt(error) is not None:
            raise
    if group.failure is not None:
        raise group.failure
    await call.run.raise_if_stopped()
