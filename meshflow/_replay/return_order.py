"""Makes a Flow's saved calls return in the order, and by the deadlines, in which they first did."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from typing import TYPE_CHECKING, Any, NoReturn

import anyio
import anyio.lowlevel

from meshflow._util.timings import timings

if TYPE_CHECKING:
    from meshflow._replay.record import Record

TURNS_BETWEEN_RETURNS = 8
"""Turns of the event loop. In `asyncio.wait` and its like, a return takes some to be noticed."""


SLACK_SECONDS = 1.0
SHIELDED_SECONDS = 0.25


class ReturnOrder:
    """A line of calls: first those that have returned before, in that order, and then new ones.

    The saved order may be out of reach, as when the Flow's own semaphore admits other tasks first.
    So a call that has not even begun, long after it began last time, loses its place in the line,
    and with it the others ahead of the waiting call that have not begun.

    Code may also look at which calls have returned so far. So calls return one at a time, and none
    before the code has made the calls that it had made when that one first returned.
    """

    def __init__(self, record: Record) -> None:
        assert record.number is not None
        contents = record.attempt.contents
        entries = {n: contents.get(n, "returned") for n in contents.children(record.number)}
        saved = sorted((e["position"], n, e["began"]) for n, e in entries.items() if e is not None)
        self._began_before: dict[int, float] = {number: began for _, number, began in saved}
        self._line: OrderedDict[int | None, None] = OrderedDict((n, None) for _, n, _ in saved)
        self._positions = itertools.count(saved[-1][0] + 1 if saved else 1)
        self._start = anyio.current_time()
        self._open: dict[int | None, tuple[Record, float]] = {}
        self._turns: dict[int | None, anyio.Event] = {}
        self._calls = 0
        self._called = anyio.Event()
        self._returns = 0
        self._returns_before: dict[int | None, int] = {}
        """For each open call, how many had returned when it began."""
        self._last_call = self._last_return = 0.0
        self._is_astray = False
        """The code has not made its calls as it first did, so waiting for more is of no use."""

    @property
    def elapsed(self) -> float:
        return round(anyio.current_time() - self._start, 3)

    def count_call(self) -> None:
        self._calls, self._last_call = self._calls + 1, self.elapsed
        if self._turns:
            self._called.set()
            self._called = anyio.Event()

    def begin(self, record: Record) -> None:
        self._open[record.number] = record, self.elapsed
        self._returns_before[record.number] = self._returns

    def join(self, record: Record) -> dict[str, Any] | None:
        """The call has its outcome. If it is new to the line, this returns the entry to save."""
        self._turns[record.number] = anyio.Event()
        if record.number in self._began_before:
            return None
        self._line[record.number] = None
        entry = {"position": next(self._positions), "began": self._open[record.number][1]}
        gap = round(max(self._last_call - self._last_return, 0), 3)  # the code's own delay
        return entry | {"after": self._calls, "gap": gap}

    async def wait_for_turn(self, record: Record) -> None:
        number = record.number
        while number in self._line and next(iter(self._line)) != number:
            with anyio.move_on_after(timings.replay_stall) as scope:
                await self._turns[number].wait()
            while scope.cancelled_caught and self._is_lost(first := next(iter(self._line))):
                if first in self._open:
                    self._remove(first)
                elif record.details["own"]:
                    # A deploy has put it before calls that are still to come.
                    self._remove(number)
                    break
                else:
                    self._remove_unbegun(before=number)
        if number in self._began_before and number in self._line:
            await self._wait_for_calls(record.get("returned") or {})
        if self._returns != self._returns_before[number]:
            for _ in range(TURNS_BETWEEN_RETURNS):
                await anyio.lowlevel.checkpoint()
        self._returns, self._last_return = self._returns + 1, self.elapsed

    async def _wait_for_calls(self, entry: dict[str, Any]) -> None:
        if self._calls < (count := entry.get("after", 0)) and not self._is_astray:
            with anyio.move_on_after(entry["gap"] + timings.replay_stall) as scope:
                while self._calls < count:
                    await self._called.wait()
            self._is_astray = scope.cancelled_caught

    def _remove_unbegun(self, before: int | None) -> None:
        ahead = itertools.takewhile(lambda number: number != before, self._line)
        for number in [number for number in ahead if number not in self._open]:
            self._remove(number)

    def _is_lost(self, number: int | None) -> bool:
        """Whether to stop waiting for a call: it is doing new work, or is late in beginning."""
        if number is None or number in self._turns:
            return False
        if number in self._open:
            return not self._open[number][0].is_replaying
        return self.elapsed > self._began_before[number] + timings.replay_stall / 2

    def leave(self, record: Record) -> None:
        self._open.pop(record.number, None)
        self._returns_before.pop(record.number, None)
        self._turns.pop(record.number, None)
        self._remove(record.number)

    def _remove(self, number: int | None) -> None:
        self._line.pop(number, None)
        if (turn := self._turns.get(next(iter(self._line), None))) is not None:
            turn.set()


class Timeouts:
    """The deadlines that the user's code sets. Make this before that code opens any scope."""

    def __init__(self) -> None:
        self._outer_deadline = anyio.current_effective_deadline()
        self._last: tuple[Record, float, float] | None = None
        """The call that has just returned under a deadline, that deadline, and the time left."""

    def _own_deadline(self) -> float | None:
        deadline = anyio.current_effective_deadline()
        return deadline if anyio.current_time() < deadline < self._outer_deadline else None

    # Within a call

    async def wait_to_be_cancelled(self, record: Record, seconds: float, caller: str) -> NoReturn:
        """Wait for the user's code to cancel this call, as it first did after `seconds`.

        Raises `RunChanged` if it does not.
        """
        deadline = self._own_deadline()
        left = 0 if deadline is None else deadline - anyio.current_time()
        await record.sleep(max(left, 2 * seconds) + SLACK_SECONDS)
        raise record.attempt.changed(
            f"{caller} cancelled its call {record.quoted_address(())} and went on, "
            "but has not cancelled it this time"
        )

    # Between two calls

    async def before_return(self, record: Record) -> None:
        """If a deadline passed before the next call, leave the code as little time as it had."""
        if (deadline := self._own_deadline()) is None:
            return
        left = deadline - anyio.current_time()
        if (saved := record.get("time left")) is None:
            self._last = record, deadline, left
        elif left > saved["seconds"]:
            await record.sleep(max(0, left - max(saved["seconds"], SHIELDED_SECONDS)))
            with anyio.CancelScope(shield=True):  # or a late wake-up would cancel the call itself
                await anyio.sleep_until(deadline - saved["seconds"])

    def went_on(self) -> None:
        """The code has made its next call, or has returned."""
        if self._last is not None:
            (record, deadline, left), self._last = self._last, None
            if anyio.current_time() >= deadline:
                record.put("time left", {"seconds": left})
