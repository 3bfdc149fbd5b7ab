"""Which parts of a run are at work, and the limits on how many may be.

A durable run pauses when none of its tasks is at work, and a member gives up its slot under
`max_concurrency` when none of its own is. So such a run counts its tasks: each is `working`, or
`waiting` for a verdict or a resume, or neither, as a parent is while it waits for its children.
Without a journal there is no `Activity`, and nothing is counted.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from contextvars import ContextVar

import anyio

from meshflow._util.variables import Setting

_current: ContextVar[Activity | None] = ContextVar("meshflow activity", default=None)


def current_activity() -> Activity | None:
    return _current.get()


def within(activity: Activity | None) -> Setting[Activity | None]:
    return Setting(_current, activity)


async def outside_activity(work: Callable[[], Awaitable[object]]) -> None:
    """A durable run must not count the tasks of a run that it has started."""
    with within(None):
        await work()


class Activity:
    """The counts for a whole run. The task that makes one is its first worker."""

    def __init__(self, on_idle: Callable[[], None], parent: Activity | None = None) -> None:
        self.working, self.waiting = 1, 0
        self.parent = parent
        self.slots: set[Slot] = set() if parent is None else parent.slots
        """The slots of all the run's members. Every `Activity` of the run shares this set."""
        self._on_idle = on_idle

    def add(self, working: int, waiting: int = 0) -> None:
        """Change the counts here and above. Each that is left with no worker calls `on_idle`."""
        activity: Activity | None = self
        while activity is not None:
            activity.working += working
            activity.waiting += waiting
            if not activity.working:
                activity._on_idle()
            activity = activity.parent

    def suspend(self) -> None:
        """From now on, whatever is not at work is waiting for a resume."""
        self.add(0, 1)
        for slot in self.slots:
            slot.add(0, 1)

    async def take_slots(self) -> None:
        """Before a step: wait for any slot that was given up while this part was waiting."""
        while (slot := self._outermost_given_up()) is not None:
            await slot.take_again()

    def _outermost_given_up(self) -> Slot | None:
        found = None
        activity: Activity | None = self
        while isinstance(activity, Slot):
            found = found if activity.is_held else activity
            activity = activity.parent
        return found


class Slot(Activity):
    """The counts for one member under a limit."""

    def __init__(self, semaphore: anyio.Semaphore, parent: Activity) -> None:
        super().__init__(self._give_up_if_waiting, parent)
        self.is_held = True
        self._semaphore = semaphore
        self._taking = anyio.Lock(fast_acquire=True)

    def _give_up_if_waiting(self) -> None:
        if self.waiting:
            self.give_up()

    def give_up(self) -> None:
        if self.is_held:
            self.is_held = False
            self._semaphore.release()

    async def take_again(self) -> None:
        async with self._taking:
            if not self.is_held:
                await self._semaphore.acquire()
                self.is_held = True


class Slots:
    """A `max_concurrency`: first come, first served. `None` sets no limit.

    A task that waits for a slot counts as working, since whoever has the slot is.
    """

    def __init__(self, count: int | None) -> None:
        self._semaphore = None if count is None else anyio.Semaphore(count, fast_acquire=True)

    def hold(self) -> AbstractAsyncContextManager[object]:
        if self._semaphore is None:
            return nullcontext()
        if (activity := current_activity()) is None:
            return self._semaphore
        return _hold(self._semaphore, activity)


@asynccontextmanager
async def _hold(semaphore: anyio.Semaphore, parent: Activity) -> AsyncIterator[None]:
    await semaphore.acquire()
    slot = Slot(semaphore, parent)
    parent.slots.add(slot)
    try:
        with within(slot):
            yield
    finally:
        parent.slots.discard(slot)
        slot.give_up()
