"""Finds the recorded call that one of a fork's calls repeats."""

from __future__ import annotations

import json
from collections import defaultdict, deque
from collections.abc import Callable, Hashable
from contextlib import suppress

import attrs

from meshflow._data.messages import ToolCall
from meshflow._journal.rows import Key
from meshflow._recordings.steps import Placed, StepReader
from meshflow._replay.contents import BEGAN_AT, SAVED_AT
from meshflow._replay.saved_run import SavedTool

REUSES, AS_ASKED = "reuses", "as_asked"
"""A fork's entry names the recorded step that it took, and has an edited call's first arguments."""


@attrs.frozen(eq=False)
class RecordedCall:
    label: str
    """It tells this step from the recording's others."""
    key: Key
    node_name: str
    tool: SavedTool | None
    as_asked: str

    @property
    def reply(self) -> int:
        return int(self.key[1].split()[1]) if self.tool else 0


class RecordedCalls:
    """Equal calls get the recorded ones in order: the same node's, the same agent's, then any.

    Once a fork has had them all, it gets the last one again. That does not hold for a question, or
    for a call that was interrupted, since either could then go on for ever. `used` has the labels
    of those that an earlier attempt took.
    """

    def __init__(self, reader: StepReader, moment: float, used: set[str]) -> None:
        self._used = used
        self._reached = defaultdict[int, int](int)
        """For each recorded agent, this has its latest reply of which the fork has taken a call."""
        self._due = defaultdict[Hashable, deque[RecordedCall]](deque)
        self._latest: dict[Hashable, RecordedCall] = {}
        self._withdrawn: dict[Hashable, RecordedCall] = {}
        for placed in reader.in_order:
            if placed.tool is not None:
                self._add_tool(reader, placed, placed.tool, moment)
            elif (asked := (placed.key[0], "question")) in reader.document.claim.verdicts:
                call = reader.document.claim.questions[asked][0].call
                if reader.timeline.saved[placed.key[0], "returned"] >= moment:
                    self._add(placed, [call], is_due=True, may_repeat=False)

    def _add_tool(self, reader: StepReader, placed: Placed, tool: SavedTool, moment: float) -> None:
        if not (was_refused(tool) or _has_begun(tool)):
            return
        calls = [tool.request]
        if AS_ASKED in tool.entry:
            calls.insert(0, ToolCall(tool.request.name, tool.entry[AS_ASKED]))
        elif (question := reader.document.claim.questions.get(placed.key)) is not None:
            calls.insert(0, question[0].call)
        if tool.cause == "withdrawn":  # which says nothing of that call after the message
            found = _recorded(placed, calls[0])
            self._withdrawn.update(((_mark(call), placed.step.address), found) for call in calls)
        else:
            is_due = tool.result is None or reader.timeline.saved[placed.key] >= moment
            self._add(placed, calls, is_due=is_due, may_repeat=tool.cause != "interrupted")

    def _add(
        self, placed: Placed, calls: list[ToolCall], *, is_due: bool, may_repeat: bool
    ) -> None:
        """`calls` has the call as it was made, and then as it ran."""
        found = _recorded(placed, calls[0])
        if found.label in self._used:
            self._use(found)
        for mark in set(map(_mark, calls)):
            for scope in _scopes(mark, placed.above[-1].address, found.node_name):
                if is_due:
                    self._due[scope].append(found)
                if may_repeat:
                    self._latest[scope] = found

    def withdrawn(self, call: ToolCall, address: str) -> RecordedCall | None:
        return self._withdrawn.get((_mark(call), address))

    def take(
        self,
        call: ToolCall,
        node: str,
        name: str,
        *,
        is_same_tool: Callable[[RecordedCall], bool] = lambda found: False,
        may_repeat: bool = False,
    ) -> RecordedCall | None:
        """`node` is the caller's address. Another node's call counts only if `is_same_tool`."""

        def fits(found: RecordedCall) -> bool:
            return found.node_name == name or is_same_tool(found)

        scopes = _scopes(_mark(call), node, name)
        for due in (self._due[scope] for scope in scopes):
            while due and (due[0].label in self._used or (len(due) > 1 and self._is_past(due[0]))):
                due.popleft()
            if due and fits(due[0]):
                self._use(due[0])
                return due.popleft()
        latest = (self._latest.get(scope) for scope in scopes if may_repeat)
        return next(filter(fits, filter(None, latest)), None)

    def _use(self, found: RecordedCall) -> None:
        self._used.add(found.label)
        self._reached[found.key[0]] = max(self._reached[found.key[0]], found.reply)

    def _is_past(self, found: RecordedCall) -> bool:
        """A balance that was read before a debit is out of date once the fork has had the debit."""
        return found.reply < self._reached[found.key[0]]


def _recorded(placed: Placed, as_asked: ToolCall) -> RecordedCall:
    node, key = placed.key
    label = f"{node} {key}".strip()
    return RecordedCall(label, placed.key, placed.step.node_name, placed.tool, as_asked.arguments)


def _scopes(mark: Hashable, node: str, name: str) -> list[Hashable]:
    return [(mark, node, name), (mark, name), mark]


def is_same(one: ToolCall, other: ToolCall) -> bool:
    return _mark(one) == _mark(other)


def _mark(call: ToolCall) -> tuple[str, str]:
    """The spacing and the order of the arguments do not count."""
    with suppress(ValueError):
        return call.name, json.dumps(call.args, sort_keys=True)
    return call.name, call.arguments


def was_refused(tool: SavedTool) -> bool:
    return tool.cause in ("denied", "withdrawn")


def _has_begun(tool: SavedTool) -> bool:
    """A call of an unknown tool has a result, but no start. The first release saved no times."""
    return tool.has_begun and (BEGAN_AT in tool.entry or SAVED_AT not in tool.entry)
