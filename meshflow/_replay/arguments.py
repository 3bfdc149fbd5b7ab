"""Digests of the user's code, and of what it gives its steps. They are a part of the format."""

from __future__ import annotations

import functools
import hashlib
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType
from typing import Any

import msgspec

from meshflow._data.results import Result
from meshflow._journal.encoding import digest
from meshflow._replay.values import fields_of, members_of

Digests = list[str | None]
"""One for each value. It is `None` for a value that does not count."""
Part = tuple[str, object, str | None]
"""A captured variable's name or none, one of a step's values, and its digest."""

_SCALARS = (str, bytes, int, float, type(None))

MAX_FUNCTIONS = 100


class Code:
    """A function, and at any depth the helpers that it has captured or names in its own module."""

    def __init__(self, fn: object) -> None:
        self.blocks: set[CodeType] = set()
        self.ambient: dict[int, object] = {}
        """By identity, what it names outside itself."""
        while isinstance(fn, functools.partial):
            fn = fn.func
        fn = getattr(fn, "__func__", fn)
        functions = [fn] if isinstance(fn, FunctionType) else []
        for function in functions:
            blocks = _with_nested(function.__code__)
            self.blocks.update(blocks)
            names = (name for block in blocks for name in block.co_names)
            named = [function.__globals__.get(name) for name in names]
            captured = [value for _, value in captured_by(function)]
            own = (
                f
                for f in named
                if type(f) is FunctionType and f.__globals__ is function.__globals__
            )
            for helper in (each for each in (*own, *captured) if isinstance(each, FunctionType)):
                if helper not in functions and len(functions) < MAX_FUNCTIONS:
                    functions.append(helper)
            self.ambient.update((id(value), value) for value in (*named, *captured))
        self.locals = {name for block in self.blocks for name in block.co_cellvars}
        """Its own variables that a function inside it has captured."""
        self.digest = digest(sorted(map(_digest_of, self.blocks)))
        """Comments do not count, and the version of Python does."""


def captured_by(fn: FunctionType) -> Iterator[tuple[str, object]]:
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has no value yet
            yield name, cell.cell_contents


@functools.lru_cache(maxsize=1024)
def _with_nested(code: CodeType) -> tuple[CodeType, ...]:
    nested = (each for each in code.co_consts if isinstance(each, CodeType))
    return (code, *(block for each in nested for block in _with_nested(each)))


@functools.lru_cache(maxsize=1024)
def _digest_of(code: CodeType) -> str:
    constants = [
        repr(each) for each in code.co_consts if isinstance(each, str | float | int | tuple)
    ]
    return digest([code.co_code.hex(), code.co_names, constants])


def differ(saved: Sequence[str | None], new: Sequence[str | None]) -> bool:
    pairs = zip(saved, new, strict=False)
    return len(saved) != len(new) or any(one != other for one, other in pairs if one and other)


class Arguments:
    """Digests the arguments of one Flow's steps: plain data by value, and functions by name.

    A resume may be given other `deps`, and skips what a saved step did to its own arguments. So
    neither counts.
    """

    def __init__(self, code: Code, deps: object) -> None:
        self._code = code
        self._ignored: dict[object, object] = {
            id(each): each for each in (deps, *members_of(deps)) if not isinstance(each, _SCALARS)
        }
        """Objects by identity, and captured variables by name."""

    def of(self, fn: object, args: tuple[Any, ...]) -> tuple[list[Part], Callable[[], Digests]]:
        """The parts now, and a function that gives the digests to save once the step has run."""

        def digests() -> list[Part]:
            parts = (part for value in (fn, *args) for part in self._parts(value))
            return [(name, value, self._digest(name, value)) for name, value in parts]

        def unchanged() -> Digests:
            after = {name or id(value): digest for name, value, digest in digests()}
            for name, value, was in before:
                key, can_change = name or id(value), name or not isinstance(value, _SCALARS)
                if can_change and after.get(key) != was:
                    self._ignored[key] = value
            return [None if self._is_ignored(name, value) else each for name, value, each in before]

        before = digests()
        return before, unchanged

    def _parts(self, value: Any) -> Iterator[tuple[str, object]]:
        """A function has what it is bound to as well. A captured variable comes with its name."""
        if isinstance(value, partial):
            for each in (value.func, *value.args, *value.keywords.values()):
                yield from self._parts(each)
            return
        yield "", value
        if inspect.ismethod(value):
            is_ambient = id(value.__self__) in self._code.ambient
            yield "", _AMBIENT if is_ambient else value.__self__
        elif isinstance(value, FunctionType) and value.__code__ in self._code.blocks:
            yield from (("", default) for default in value.__defaults__ or ())
            yield from (pair for pair in captured_by(value) if pair[0] in self._code.locals)
        elif isinstance(value, FunctionType) and value.__closure__:
            yield "", _UNKNOWN

    def _is_ignored(self, name: str, value: object) -> bool:
        return name in self._ignored or id(value) in self._ignored

    def _digest(self, name: str, value: Any) -> str | None:
        if self._is_ignored(name, value):
            return None
        unknown = []

        def simpler(part: Any) -> object:
            if isinstance(part, FunctionType) and part.__name__ == "<lambda>":
                return part.__code__.co_names
            if inspect.isroutine(part) or isinstance(part, type):
                return getattr(part, "__name__", "")
            if isinstance(part, _SCALARS) or hasattr(part, "__fspath__"):  # a subclass, or a path
                return str(part)
            if not (fields := fields_of(part)):
                unknown.append(part)
            return fields

        items = value if type(value) in (list, tuple) else [value]
        items = [each.output if isinstance(each, Result) else each for each in items]
        try:
            plain = msgspec.to_builtins(items, enc_hook=simpler, str_keys=True, order="sorted")
            data = ascii(plain).encode()
        except (TypeError, ValueError, RecursionError):  # it has a cycle, or keys that JSON lacks
            return None
        # A record that holds any other object, as a client does, is no plain data.
        if unknown and not isinstance(value, list | tuple | dict):
            return None
        return hashlib.sha256(data).hexdigest()[:32]


def without_ambient(parts: Iterable[Part]) -> list[Part]:
    return [part for part in parts if part[1] is not _AMBIENT and part[1] is not _UNKNOWN]


_AMBIENT, _UNKNOWN = "an object from outside the flow", object()
