"""Finds the recorded call that one of a fork's calls repeats."""

from __future__ import annotations

import json
from collections import OrderedDict, defaultdict
from contextlib import suppress
from typing import Generic, TypeVar

from meshflow._data.messages import ToolCall
from meshflow._journal.encoding import load_cause
from meshflow._journal.rows import Key
from meshflow._recordings.document import Document
from meshflow._recordings.steps import StepReader
from meshflow._replay.contents import BEGAN_AT, SAVED_AT
from meshflow._replay.saved_run import SavedTool

T = TypeVar("T")


class RecordedCalls:
    """Of several equal calls, a fork gets the one at its own address, or else the next in order.

    Once it has had them all, it gets the last one's result again. That does not hold for an answer
    to a question, or for a call that was interrupted, since either could then go on for ever.
    """

    def __init__(self, document: Document, reader: StepReader, moment: float) -> None:
        self._tools, self._questions = _Index[SavedTool](), _Index[Key]()
        self._latest: dict[tuple[str, str], SavedTool] = {}
        claim, saved = document.claim, reader.timeline.saved
        for placed in reader.in_order:
            address, (node, _), tool = placed.step.address, placed.key, placed.tool
            if placed.step.kind == "ask" and (asked := (node, "question")) in claim.verdicts:
                is_due = saved[node, "returned"] >= moment
                self._questions.add(claim.questions[asked][0].call, address, asked, is_due=is_due)
            if tool is None or not (was_refused(tool) or _has_begun(tool)):
                continue
            # A call that a message withdrew says nothing about the same call after that message.
            is_void = _cause_of(tool) == "withdrawn"
            question = claim.questions.get(placed.key)  # which has the call before any edit
            for call in [tool.request, *([question[0].call] if question else [])]:
                is_due = saved[placed.key] >= moment or tool.result is None
                self._tools.add(call, address, tool, is_due=is_due and not is_void)
                if not is_void and _cause_of(tool) != "interrupted":
                    self._latest[_mark(call)] = tool

    def tool(self, call: ToolCall, address: str) -> SavedTool | None:
        return self._tools.take(call, address) or self._latest.get(_mark(call))

    def question(self, call: ToolCall, address: str) -> Key | None:
        return self._questions.take(call, address)


class _Index(Generic[T]):
    def __init__(self) -> None:
        self._at: dict[tuple[str, str, str], T] = {}
        self._due = defaultdict[tuple[str, str], OrderedDict[str, T]](OrderedDict)

    def add(self, call: ToolCall, address: str, item: T, *, is_due: bool) -> None:
        self._at[*_mark(call), address] = item
        if is_due:
            self._due[_mark(call)][address] = item

    def take(self, call: ToolCall, address: str) -> T | None:
        due = self._due[mark := _mark(call)]
        if (*mark, address) in self._at:
            due.pop(address, None)
            return self._at[*mark, address]
        return due.popitem(last=False)[1] if due else None


def is_same(one: ToolCall, other: ToolCall) -> bool:
    return _mark(one) == _mark(other)


def _mark(call: ToolCall) -> tuple[str, str]:
    """The spacing and the order of the arguments do not count."""
    with suppress(ValueError):
        return call.name, json.dumps(call.args, sort_keys=True)
    return call.name, call.arguments


def was_refused(tool: SavedTool) -> bool:
    return _cause_of(tool) in ("denied", "withdrawn")


def _cause_of(tool: SavedTool) -> str:
    if tool.result is None:
        return "interrupted"
    return load_cause(tool.entry, tool.result.content) if tool.result.failed else ""


def _has_begun(tool: SavedTool) -> bool:
    """A call of an unknown tool has a result, but no start. The first release saved no times."""
    return tool.has_begun and (BEGAN_AT in tool.entry or SAVED_AT not in tool.entry)
