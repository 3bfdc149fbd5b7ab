"""What each call was given, as text for whoever reads the run. No resume depends on it.

A task often repeats an earlier one, as each member's does in a sequential team. So it is saved as a
list. A text in that is one *part*, and `[node, first, end]` stands for those parts of that node's
input. Node 0 has one part, the run's task. Parts are counted, and not characters, so that a name
can be replaced in a recording by hand.
"""

from __future__ import annotations

import graphlib
import inspect
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from meshflow._data.results import Result
from meshflow._journal.rows import RUN_NODE
from meshflow._replay.values import as_json, as_saved, members_of

Packed: TypeAlias = str | list[Any]

SHORTEST = 64
"""A part is found by this many of its first characters. A shorter text is simply repeated."""
LONGEST_ARGUMENT = 200
LARGEST_NUMBER = 10**9
MAX_UNPACKED = 2**30

_PART = re.compile(r"(?s).{200,1000}?(?:\n|[.,;!?] )|.{1,1000}(?: |\Z)|.{1,1000}")
_START = re.compile(r"(?s)(?<![a-zA-Z]).")


class InputPacker:
    """It points only at what its own attempt has saved, since a release may reword its prompts."""

    def __init__(self, task: str) -> None:
        self._parts: dict[int, list[str]] = {}
        self._places: dict[str, tuple[int, int]] = {}
        self._learn(RUN_NODE, [task])

    def pack(self, node: int, text: str) -> Packed:
        pieces, parts, done = list[Any](), list[str](), 0
        while (match := self._next_match(text, done)) is not None:
            start, source, first = match
            new, known, end = _PART.findall(text[done:start]), self._parts[source], first
            done = start
            while end < len(known) and text.startswith(known[end], done):
                done, end = done + len(known[end]), end + 1
            pieces += [*new, [source, first, end]]
            parts += [*new, *known[first:end]]
        new = _PART.findall(text[done:])
        self._learn(node, parts + new)
        return pieces + new if pieces or len(new) > 1 else text

    def _next_match(self, text: str, start: int) -> tuple[int, int, int] | None:
        """Returns where `text` next has a known part, and that part's node and position."""
        for at in map(re.Match.start, _START.finditer(text, start) if self._places else ()):
            place = self._places.get(text[at : at + SHORTEST])
            if place is not None and text.startswith(self._parts[place[0]][place[1]], at):
                return at, *place
        return None

    def _learn(self, node: int, parts: list[str]) -> None:
        self._parts[node] = parts
        long = (at for at in reversed(range(len(parts))) if len(parts[at]) >= SHORTEST)
        self._places.update((parts[at][:SHORTEST], (node, at)) for at in long)


def unpacked(task: str, inputs: Mapping[int, Packed]) -> dict[int, str]:
    """Returns each node's input. Raises `ValueError` if one points at parts that are not there."""
    parts: dict[int, list[str]] = {RUN_NODE: [task]}
    texts: dict[int, str] = {}
    joined: dict[tuple[str, ...], str] = {}
    """Nodes that were given the same text share it."""
    room = MAX_UNPACKED

    def read(node: int, piece: str | Sequence[int]) -> list[str]:
        nonlocal room
        if isinstance(piece, str):
            return [piece]
        source, first, end = piece
        if source not in parts or not 0 <= first < end <= len(parts[source]):
            raise ValueError(f"the input of node {node} repeats parts that node {source} lacks")
        room -= 16 * (end - first)
        return parts[source][first:end] if room >= 0 else []

    for node in _sources_first(inputs):
        pieces = [packed] if isinstance(packed := inputs[node], str) else packed
        parts[node] = [part for piece in pieces for part in read(node, piece)]
        if (key := tuple(parts[node])) not in joined and len(key) > 1:
            room -= sum(map(len, key))
        if room < 0:
            raise ValueError(f"its nodes' inputs come to more than {MAX_UNPACKED >> 30} GiB")
        texts[node] = joined.get(key) or joined.setdefault(key, "".join(key))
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

    An argument may be a key, or come from `deps`. So a text or a large number is spelled out only
    if the journal has it anyway. All else is shown by its type and the start of its digest.
    """

    def __init__(self, task: str, deps: object) -> None:
        self._task = task
        self._known: set[object] = set()
        self._in_deps = set(itertools.islice(_numbers_in(deps, depth=3), 10_000))

    def learn(self, value: object) -> None:
        """The journal has `value`, which a call has returned."""
        match value:
            case Result():
                self.learn([value.output, as_json(as_saved(value.value))])
            case str() if len(value) <= LONGEST_ARGUMENT:
                self._known.add(value)
            case int() | float():
                self._known.add(value)
            case list() | dict():
                for each in value.values() if isinstance(value, dict) else value:
                    self.learn(each)

    def describe(self, name: str, parts: Iterable[tuple[str, object, str | None]]) -> str:
        """Each part has a captured variable's name or none, a value, and its digest."""
        shown = (f"{key}=" * bool(key) + self._show(value, digest) for key, value, digest in parts)
        return f"{name}({', '.join(shown)})"

    def _show(self, value: Any, digest: str | None) -> str:
        if value is None or type(value) is bool or self._is_open(value):
            return repr(value)
        if inspect.isroutine(value) and (name := getattr(value, "__name__", "")).isidentifier():
            return name
        return f"<{type(value).__name__}{f' {digest[:6]}' if digest else ''}>"

    def _is_open(self, value: Any) -> bool:
        if type(value) is str:
            return len(value) <= LONGEST_ARGUMENT and (value in self._known or value in self._task)
        if type(value) not in (int, float) or not abs(value) < 2**64:
            return False
        return value in self._known or (abs(value) < LARGEST_NUMBER and value not in self._in_deps)


def _numbers_in(value: object, depth: int) -> Iterator[object]:
    if type(value) in (int, float):
        yield value
    elif depth and not isinstance(value, str | bytes):
        members = value if isinstance(value, list | tuple) else members_of(value)
        for member in itertools.islice(members, 50):
            yield from _numbers_in(member, depth - 1)
