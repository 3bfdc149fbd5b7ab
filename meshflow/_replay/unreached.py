"""The saved calls that a Flow has not made again yet, and whose effects a new call could repeat.

Whether it will make them cannot be known, so a saved call stands in a new effect's way only so:

| Who made the saved call        | If the code is the same               | If it has changed |
|--------------------------------|---------------------------------------|-------------------|
| The Flow's task, without a key | Always                                | Always            |
| The Flow's task, with a key    | As its twin, since a list may change  | Always            |
| Another task                   | As its twin, if the Flow had gone on  | As its twin       |

A semaphore may admit other tasks in any order, which is why those count least.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import anyio

from meshflow._data.messages import ToolCall
from meshflow._replay.saved_run import SavedNode

if TYPE_CHECKING:
    from meshflow._replay.record import Record

LATE_SECONDS = 1.0
"""Another task's call is given up this long after the time at which it first began."""


class Unreached:
    """With `is_tool`, middleware may have run the code more often than it will now."""

    def __init__(self, record: Record, *, is_tool: bool) -> None:
        assert record.number is not None
        attempt = record.attempt
        children = SavedNode(attempt.contents, record.number, "").children()
        self._record = record
        self._start = anyio.current_time()
        self._reached = anyio.Event()
        self._nodes = {node.number: node for node in children if not node.entry.get("replaceable")}
        saved_code = (record.get("node") or {}).get("code")
        is_changed = saved_code not in (None, record.details.get("code"))
        last_own = max((node.number for node in children if _is_own(node)), default=0)
        items = [node for node in children if _is_keyed(node) and not node.entry.get("is_doubtful")]
        names = Counter(node.name for node in items)
        alike = Counter(_marks(node.entry, ())[0] for node in items)
        self._required: dict[int, None] = {}
        self._always: dict[int, None] = {}
        self._twins = defaultdict[Hashable, dict[int, None]](dict)
        for number, node in self._nodes.items():
            if not (attempt.is_finished or attempt.contents.had_effect(number)):
                # Only a call that takes its very place would pay for its replies again.
                if _is_own(node) and (is_changed or not _is_keyed(node)):
                    self._twins[_marks(node.entry, ())[0]][number] = None
                continue
            was_cancelled = (node.get("ending") or {}).get("status") == "cancelled"
            if (is_changed or not (_is_keyed(node) or is_tool)) and not was_cancelled:
                self._required[number] = None
                self._always.update({number: None} if _is_own(node) else {})
            if is_changed or _is_own(node) or number < last_own:
                marks = _marks(node.entry, (call.request for call in node.made_calls()))
                # Steps that are given other objects may differ, although their digests do not.
                if None in node.entry.get("arguments", ()) and number not in self._required:
                    del marks[0]
                # The items of a list may well do the same thing, such as read a clock.
                if _is_keyed(node) and not is_changed and names[node.name] > 1:
                    marks = [mark for mark in marks if alike[mark] == 1]
                for mark in marks:
                    self._twins[mark][number] = None

    def reach(self, child: Record) -> None:
        """The code has made this call."""
        if child.number in self._nodes:
            del self._nodes[child.number]
            self._reached.set()
            self._reached = anyio.Event()
        elif self._nodes:
            child.details["is_doubtful"] = True
            # Its replies need not be paid for again, if its first effect is sure to be refused.
            twin = self._twin(child, None)
            if twin is not None and child.details["own"] and _is_own(twin):
                raise self._changed(twin, child)

    async def check(self, child: Record, call: ToolCall | None) -> None:
        """Before a new effect at or beneath `child`: a step, or the tool call `call`."""
        while self._nodes and (node := self._in_the_way(child, call)) is not None:
            if child.details.get("own") and _is_own(node):
                raise self._changed(node, child)
            began = node.entry.get("began") or (node.get("returned") or {}).get("began", 0)
            with anyio.CancelScope(deadline=self._start + began + LATE_SECONDS) as scope:
                await self._reached.wait()
            if scope.cancelled_caught and node.number in self._nodes:
                raise self._changed(node, child)

    def _in_the_way(self, child: Record, call: ToolCall | None) -> SavedNode | None:
        if child.details.get("own") and (node := self._first(self._always)) is not None:
            return node
        return self._twin(child, call)

    def _twin(self, child: Record, call: ToolCall | None) -> SavedNode | None:
        if (saved := child.get("node")) is not None and not saved.get("is_doubtful"):
            return None  # it was first made beside the others, and so in place of none
        entry = {"fingerprint": child.fingerprint, **child.details}
        marks = _marks(entry, [call] if call else [])
        return next(filter(None, (self._first(self._twins[mark]) for mark in marks)), None)

    def _first(self, numbers: dict[int, None]) -> SavedNode | None:
        while numbers and (number := next(iter(numbers))) not in self._nodes:
            del numbers[number]
        return self._nodes[number] if numbers else None

    def finish(self) -> None:
        """The code has returned."""
        if (node := self._first(self._required)) is not None:
            raise self._changed(node, None)

    def _changed(self, node: SavedNode, instead: Record | None) -> Exception:
        address = self._record.quoted_address(node.keys)
        return self._record.attempt.changed(
            f"its call {address} of {node.name} is saved, but the code no longer reaches it",
            node.number,
            "the code has returned" if instead is None else instead.identity,
        )


def _is_keyed(node: SavedNode) -> bool:
    return node.keys[0].startswith("key ")


def _is_own(node: SavedNode) -> bool:
    """The first release did not save that, so there only a call without a key is known to be."""
    return bool(node.entry.get("own", not _is_keyed(node)))


def _marks(entry: Mapping[str, Any], calls: Iterable[ToolCall]) -> list[Hashable]:
    """Two calls that share a mark are twins. The first is of the call itself."""
    own = frozenset(entry["fingerprint"].items()), tuple(entry.get("arguments", ()))
    return [own, *((call.name, call.arguments) for call in calls)]
