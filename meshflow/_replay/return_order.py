"""The order in which a Flow's calls return, which its code may depend on."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from typing import TYPE_CHECKING, Any

import anyio
import anyio.lowlevel

from meshflow._util.timings import timings

if TYPE_CHECKING:
    from meshflow._replay.record import Record

TURNS_BETWEEN_RETURNS = 8
"""Turns of the event loop. In `asyncio.wait` and its like, a return takes some to be noticed."""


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
