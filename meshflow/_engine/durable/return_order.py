"""The order in which a Flow's calls return, which its code may depend on."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from typing import Any

import anyio

from meshflow._engine.durable.record import Record

STALL_SECONDS = 1.0


class ReturnOrder:
    """A line of calls: first those that have returned before, in that order, and then new ones.

    The saved order may be out of reach, as when the Flow's own semaphore admits other tasks first.
    So a call that has not even begun, long after it began last time, loses its place in the line,
    and with it all the others that have not begun.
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

    @property
    def elapsed(self) -> float:
        return round(anyio.current_time() - self._start, 3)

    def begin(self, record: Record) -> None:
        self._open[record.number] = record, self.elapsed

    def join(self, record: Record) -> dict[str, Any] | None:
        """The call has its outcome. If it is new to the line, this returns the entry to save."""
        self._turns[record.number] = anyio.Event()
        if record.number in self._began_before:
            return None
        self._line[record.number] = None
        return {"position": next(self._positions), "began": self._open[record.number][1]}

    async def wait_for_turn(self, record: Record) -> None:
        number = record.number
        while number in self._line and next(iter(self._line)) != number:
            with anyio.move_on_after(STALL_SECONDS) as scope:
                await self._turns[number].wait()
            while scope.cancelled_caught and self._is_lost(first := next(iter(self._line))):
                self._remove(first)
                if first not in self._open:
                    self._remove_unbegun()

    def _remove_unbegun(self) -> None:
        for number in [number for number in self._line if number not in self._open]:
            self._remove(number)

    def _is_lost(self, number: int | None) -> bool:
        """Whether to stop waiting for a call: it is doing new work, or is late in beginning."""
        if number is None or number in self._turns:
            return False
        if number in self._open:
            return not self._open[number][0].is_replaying
        return self.elapsed > self._began_before[number] + STALL_SECONDS / 2

    def leave(self, record: Record) -> None:
        self._open.pop(record.number, None)
        self._turns.pop(record.number, None)
        self._remove(record.number)

    def _remove(self, number: int | None) -> None:
        self._line.pop(number, None)
        if (turn := self._turns.get(next(iter(self._line), None))) is not None:
            turn.set()
