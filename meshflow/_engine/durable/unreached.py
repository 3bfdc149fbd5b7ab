"""The saved calls that a Flow has not made again yet, and whose effects a new call could repeat."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import anyio

from meshflow._data.messages import ToolCall
from meshflow._engine.durable.saved_run import SavedNode

if TYPE_CHECKING:
    from meshflow._engine.durable.record import Record

LATE_SECONDS = 1.0
"""Another task's call is given up this long after the time at which it first began."""


class Unreached:
    """A call with a key may be left out, as when a loop's list has lost an item.

    So it holds up a new effect only if the Flow's code has changed, or if the new one is its twin.
    """

    def __init__(self, record: Record) -> None:
        assert record.number is not None
        attempt = record.attempt
        self._record = record
        self._start = anyio.current_time()
        self._reached = anyio.Event()
        self._nodes = {
            node.number: node
            for node in SavedNode(attempt.contents, record.number, "").children()
            if attempt.is_finished or attempt.contents.had_effect(node.number)
            if not node.entry.get("replaceable")
        }
        saved_code = (record.get("node") or {}).get("code")
        is_changed = saved_code not in (None, record.details.get("code"))
        self._required = {
            number: None
            for number, node in self._nodes.items()
            if is_changed or not _is_keyed(node.keys)
            if (node.get("ending") or {}).get("status") != "cancelled"
        }
        self._is_changed = is_changed
        self._twins = defaultdict[Hashable, dict[int, None]](dict)
        for number, node in self._nodes.items():
            for mark in _marks(node.entry, (call.request for call in node.made_calls())):
                self._twins[mark][number] = None

    def reach(self, number: int | None) -> None:
        if number in self._nodes:
            del self._nodes[number]
            self._required.pop(number, None)
            self._reached.set()
            self._reached = anyio.Event()

    async def check(self, child: Record, call: ToolCall | None) -> None:
        """Before a new effect at or beneath `child`: a step, or the tool call `call`."""
        is_own = child.details.get("own", False)
        while self._nodes and (node := self._in_the_way(child, call, is_own)) is not None:
            if is_own and node.entry.get("own", not _is_keyed(node.keys)):
                raise self._changed(node)
            began = (node.get("returned") or {}).get("began", 0)
            with anyio.CancelScope(deadline=self._start + began + LATE_SECONDS) as scope:
                await self._reached.wait()
            if scope.cancelled_caught and node.number in self._nodes:
                raise self._changed(node)

    def _in_the_way(self, child: Record, call: ToolCall | None, is_own: bool) -> SavedNode | None:
        if self._required and (is_own or self._is_changed):
            return self._nodes[next(iter(self._required))]
        entry = {"fingerprint": child.fingerprint, **child.details}
        for mark in _marks(entry, [call] if call else []):
            twins = self._twins.get(mark, {})
            while twins and (number := next(iter(twins))) not in self._nodes:
                del twins[number]
            if twins:
                return self._nodes[number]
        return None

    def finish(self) -> None:
        """The code has returned."""
        for number in self._required:
            raise self._changed(self._nodes[number])

    def _changed(self, node: SavedNode) -> Exception:
        address = self._record.quoted_address(node.keys)
        return self._record.attempt.changed(
            f"its call {address} of {node.name} is saved, but the code no longer reaches it"
        )


def _is_keyed(keys: tuple[str, ...]) -> bool:
    return keys[0].startswith("key ")


def _marks(entry: Mapping[str, Any], calls: Iterable[ToolCall]) -> list[Hashable]:
    """Two calls that share a mark would do the same thing."""
    marks: list[Hashable] = [(call.name, call.arguments) for call in calls]
    if not entry.get("is_vague"):
        marks.append((frozenset(entry["fingerprint"].items()), entry.get("arguments")))
    return marks
