"""Digests of a step's arguments and of a Flow's code. They are a part of the format."""

from __future__ import annotations

import dataclasses
import datetime
import decimal
import enum
import inspect
import pathlib
import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import CodeType
from typing import Any

import attrs

from meshflow._data.files import File
from meshflow._data.results import Result
from meshflow._engine.durable.fingerprints import digest

MAX_DEPTH = 100
"""What lies deeper counts as an object that is not plain data."""

_SCALARS = (str, int, float, type(None))
_AS_TEXT = (decimal.Decimal, uuid.UUID, pathlib.PurePath, datetime.date, datetime.time)


def code_of(fn: object) -> CodeType | None:
    while isinstance(fn, partial):
        fn = fn.func
    return getattr(fn, "__code__", None)


def code_digest(code: CodeType) -> str:
    """Of the names and constants in `code`. Comments and the version of Python do not count."""
    parts = {
        repr(part)
        for each in _with_nested(code)
        for part in (*each.co_names, *each.co_freevars, *each.co_consts)
        if isinstance(part, str | int | float) and part != each.co_qualname
    }
    return digest(sorted(parts))


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


class Arguments:
    """What `fn(*args)` is given: plain data by value, functions by name, and nothing else.

    Args:
        deps: The run's. A resume may be given others, so they do not count.
        caller: The code that makes the step.
    """

    def __init__(
        self, fn: object, args: tuple[Any, ...], deps: object, caller: CodeType | None
    ) -> None:
        self._deps = deps
        self._path: set[int] = set()
        self.is_vague = caller is not None and code_of(fn) in caller.co_consts
        """Whether two steps that do different things may have this digest."""
        self.digest = digest([self._function(fn), self._plain(args)])

    def _plain(self, value: Any) -> object:
        if isinstance(value, enum.Enum):
            return value.name
        if isinstance(value, _SCALARS):
            return value
        if value is self._deps or id(value) in self._path or len(self._path) > MAX_DEPTH:
            return self._unknown()
        self._path.add(id(value))
        try:
            return self._compound(value)
        finally:
            self._path.remove(id(value))

    def _compound(self, value: Any) -> object:
        match value:
            case bytes() | bytearray():
                return value.hex()
            case list() | tuple():
                return [self._plain(item) for item in value]
            case set() | frozenset():
                return sorted(digest(self._plain(item)) for item in value)
            case dict():
                return sorted(digest([self._plain(k), self._plain(v)]) for k, v in value.items())
            case File():
                return value
            case Result():
                return value.output  # its usage and errors may differ in a resume
            case _ if isinstance(value, (*_AS_TEXT, datetime.timedelta)):
                return str(value)
            case _ if inspect.isroutine(value) or isinstance(value, partial | type):
                return self._function(value)
        return self._unknown() if (fields := _fields_of(value)) is None else self._record(fields)

    def _record(self, fields: Mapping[str, object]) -> object:
        """One that holds any other object, as a client does, is no plain data."""
        was_vague, self.is_vague = self.is_vague, False
        plain = self._plain(dict(fields))
        is_plain, self.is_vague = not self.is_vague, self.is_vague or was_vague
        return plain if is_plain else None

    def _function(self, fn: Any) -> object:
        if isinstance(fn, partial):
            return [self._function(fn.func), self._plain(fn.args), self._plain(fn.keywords)]
        name = getattr(fn, "__name__", type(fn).__name__)
        if name != "<lambda>":
            self.is_vague |= inspect.ismethod(fn) or not inspect.isroutine(fn)
            return name
        # A lambda has no name, so what it calls and the values that it has captured stand in.
        captured = [*(fn.__defaults__ or ())]
        for cell in fn.__closure__ or ():
            with suppress(ValueError):  # it has no value yet
                captured.append(cell.cell_contents)
        values = [each if isinstance(each, _SCALARS) else self._unknown() for each in captured]
        return [fn.__code__.co_names, fn.__code__.co_freevars, values]

    def _unknown(self) -> object:
        self.is_vague = True
        return None


def _fields_of(value: Any) -> Mapping[str, object] | None:
    """Those of a dataclass, an attrs class, a msgspec struct or a pydantic model."""
    cls: Any = type(value)
    if dataclasses.is_dataclass(cls):
        names = [field.name for field in dataclasses.fields(cls)]
    elif attrs.has(cls):
        names = [field.name for field in attrs.fields(cls)]
    else:
        names = getattr(cls, "__struct_fields__", None) or getattr(cls, "model_fields", None) or []
    return {name: getattr(value, name, None) for name in names} or None
