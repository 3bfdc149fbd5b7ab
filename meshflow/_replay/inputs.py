"""What each call was given, as text for whoever reads the run. No resume depends on it.

A task often repeats an earlier one, as each member's does in a sequential team. So it is saved as
pieces, of which each is a text or `[node, first, end]`: those lines of that node's input. Node 0
stands for the run's task.
"""

from __future__ import annotations

import graphlib
import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from meshflow._data.results import Result
from meshflow._journal.rows import RUN_NODE
from meshflow._replay.values import as_json, as_saved

Packed: TypeAlias = str | list[Any]

SHORTEST = 80
"""Fewer characters than this are repeated, which is easier to read."""
LONGEST_ARGUMENT = 200
MAX_UNPACKED = 2**30


class InputPacker:
    """It points only at what its own attempt has saved, since a release may reword its prompts."""

    def __init__(self, task: str) -> None:
        self._lines: dict[int, list[str]] = {}
        self._places: dict[str, tuple[int, int]] = {}
        self._wholes: dict[str, int] = {}
        self._learn(RUN_NODE, task, task.split("\n"))

    def pack(self, node: int, text: str) -> Packed:
        if len(text) < SHORTEST:
            return text
        if (same := self._wholes.get(text)) is not None:
            return [[same, 0, len(self._lines[same])]]
        lines, pieces, start, at = text.split("\n"), list[Any](), 0, 0
        while at < len(lines):
            source, first, count = self._match(lines, at)
            if sum(map(len, lines[at : at + count])) + count > SHORTEST:
                pieces += ["\n".join(lines[start:at])] * (start < at)
                pieces.append([source, first, first + count])
                start = at + count
            at += count or 1
        self._learn(node, text, lines)
        return [*pieces, *["\n".join(lines[start:])] * (start < at)] if pieces else text

    def _match(self, lines: list[str], at: int) -> tuple[int, int, int]:
        """Returns a node and a line of its input, and how many lines agree from there on."""
        if (place := self._places.get(lines[at])) is None:
            return RUN_NODE, 0, 0
        (source, first), count = place, 1
        known = self._lines[source]
        most = min(len(lines) - at, len(known) - first)
        while count < most and lines[at + count] == known[first + count]:
            count += 1
        return source, first, count

    def _learn(self, node: int, text: str, lines: list[str]) -> None:
        self._lines[node], self._wholes[text] = lines, node
        self._places.update((lines[at], (node, at)) for at in reversed(range(len(lines))))


def unpacked(task: str, inputs: Mapping[int, Packed]) -> dict[int, str]:
    """Returns each node's input. Raises `ValueError` if one points at lines that are not there."""
    lines: dict[int, list[str]] = {RUN_NODE: task.split("\n")}
    texts, room = {RUN_NODE: task}, MAX_UNPACKED

    def read(node: int, piece: str | Sequence[int]) -> list[str]:
        nonlocal room
        if isinstance(piece, str):
            return piece.split("\n")
        source, first, end = piece
        if source not in lines or not 0 <= first < end <= len(lines[source]):
            raise ValueError(f"the input of node {node} repeats lines that node {source} lacks")
        found = lines[source][first:end]
        if (room := room - sum(map(len, found)) - 16 * len(found)) < 0:
            raise ValueError(f"its nodes' inputs come to more than {MAX_UNPACKED >> 30} GiB")
        return found

    for node in _sources_first(inputs):
        match inputs[node]:
            case [[int(same), 0, end]] if end == len(lines.get(same, ())) and same in lines:
                lines[node], texts[node] = lines[same], texts[same]
            case packed:
                pieces = [packed] if isinstance(packed, str) else packed
                lines[node] = [line for piece in pieces for line in read(node, piece)]
                texts[node] = "\n".join(lines[node])
    return texts


def _sources_first(inputs: Mapping[int, Packed]) -> Iterable[int]:
    """A node has its number from its start, but is saved only once it has something to save."""
    sources = {node: [p[0] for p in each if isinstance(p, list)] for node, each in inputs.items()}
    try:
        return [n for n in graphlib.TopologicalSorter(sources).static_order() if n in inputs]
    except graphlib.CycleError as error:
        raise ValueError(f"the input of node {error.args[1][0]} repeats itself") from None


class StepDescriber:
    """Writes a `ctx.step` as a call, such as `pay('ann', 900)`.

    An argument may be a key. So a text is spelled out only if the journal has it anyway, and
    anything else but a number or a function is shown by its type and the start of its digest.
    """

    def __init__(self, task: str) -> None:
        self._task = task
        self._known: set[str] = set()

    def learn(self, value: object) -> None:
        """The journal has `value`, which a call has returned."""
        match value:
            case Result():
                self.learn([value.output, as_json(as_saved(value.value))])
            case str() if len(value) <= LONGEST_ARGUMENT:
                self._known.add(value)
            case list() | dict():
                for each in value.values() if isinstance(value, dict) else value:
                    self.learn(each)

    def describe(self, name: str, parts: Iterable[tuple[str, object, str | None]]) -> str:
        """Each part has a captured variable's name or none, a value, and its digest."""
        shown = (f"{key}=" * bool(key) + self._show(value, digest) for key, value, digest in parts)
        return f"{name}({', '.join(shown)})"

    def _show(self, value: Any, digest: str | None) -> str:
        is_number = type(value) in (bool, float) or (type(value) is int and abs(value) < 2**64)
        is_short = type(value) is str and len(value) <= LONGEST_ARGUMENT
        if value is None or is_number or (is_short and self._has(value)):
            return repr(value)
        if inspect.isroutine(value) and (name := getattr(value, "__name__", "")).isidentifier():
            return name
        return f"<{type(value).__name__}{f' {digest[:6]}' if digest else ''}>"

    def _has(self, text: str) -> bool:
        return text in self._known or text in self._task
