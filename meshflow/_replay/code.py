"""The user's code that makes a run's calls, as far as it can be seen from its function."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType

from meshflow._replay.fingerprints import digest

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
