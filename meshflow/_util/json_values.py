"""Users' own values as JSON. Import this where it is used: msgspec is slow to load."""

from __future__ import annotations

import json
from collections import UserString
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass
from datetime import date, time
from itertools import chain, count, islice
from numbers import Integral, Real
from pathlib import PurePath
from typing import Any

import msgspec

from meshflow._util.schemas.type_parts import comes_from
from meshflow._util.surrogates import fix_surrogates

MAX_ITEMS = 100_000
"""In all, from the iterables in a value that are not built-in collections. One may be endless."""
MAX_NESTING = 100


def to_json(what: str, value: object) -> bytes:
    try:
        plain = msgspec.to_builtins(_dump_dataclasses(value), enc_hook=_Simplifier())
        try:
            return msgspec.json.encode(plain)
        except (TypeError, UnicodeEncodeError):
            # The standard library also takes None and booleans as keys, and any string.
            text = fix_surrogates(json.dumps(plain, ensure_ascii=False))
            return msgspec.json.encode(json.loads(text))
    except (TypeError, ValueError, RecursionError) as error:
        raise TypeError(f"{what} cannot be written as JSON: {error}") from None


def snapshot(what: str, value: object) -> Any:
    """A copy made only of JSON's types, which later changes to `value` do not reach."""
    return msgspec.json.decode(to_json(what, value))


def require_shallow(what: str, data: object) -> None:
    """Raise `ValueError` if JSON `data` is nested so deeply that copying it could fail."""
    level = [data]
    for _ in range(MAX_NESTING + 1):
        nested = (each for each in level if isinstance(each, dict | list))
        if not (
            containers := [each.values() if isinstance(each, dict) else each for each in nested]
        ):
            return
        level = list(chain.from_iterable(containers))
    raise ValueError(f"{what} is nested more than {MAX_NESTING} levels deep")


def with_integers(data: Any) -> Any:
    """Returns JSON `data` with 7 for 7.0. Protobuf, and so A2A, has only one kind of number."""
    if isinstance(data, dict):
        return {key: with_integers(value) for key, value in data.items()}
    if isinstance(data, list):
        return list(map(with_integers, data))
    return (
        int(data) if isinstance(data, float) and data.is_integer() and abs(data) < 2**53 else data
    )


def read_ahead(value: object) -> object:
    """If `value` is an iterator, do its work now, as far as `to_json` would."""
    if isinstance(value, Iterator):
        return chain(list(islice(value, MAX_ITEMS + 1)), value)
    return value


def _dump_dataclasses(value: Any) -> Any:
    """msgspec would take pydantic's for plain ones, and pass over their serializers and exclusions.

    Of a plain one that it has decoded itself, msgspec 0.23 leaves out each field that has its
    default. Once that is fixed, this need run only if `pydantic.dataclasses` has been imported.
    """
    if isinstance(value, str | int | float):
        return value
    if type(value) in (list, tuple):
        return [_dump_dataclasses(item) for item in value]
    if isinstance(value, dict):
        return {key: _dump_dataclasses(item) for key, item in value.items()}
    if is_dataclass(value) and "__pydantic_serializer__" in vars(type(value)):
        return _dumped_by_pydantic(value)
    if is_dataclass(value) and not isinstance(value, type):
        items = ((field.name, getattr(value, field.name, msgspec.UNSET)) for field in fields(value))
        return _dump_dataclasses({k: v for k, v in items if v is not msgspec.UNSET})
    return value


def _dumped_by_pydantic(value: object) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(type(value)).dump_python(value, mode="json")


def _columns(names: Iterable[str], row: Iterable[object]) -> dict[str, object]:
    """A join may give two columns one name. The second is then `id:1`, as in SQLite's own views."""
    columns: dict[str, object] = {}
    for name, value in zip(names, row, strict=True):
        choices = chain([name], (f"{name}:{number}" for number in count(1)))
        columns[next(each for each in choices if each not in columns)] = value
    return columns


class _Simplifier:
    """Takes a value that msgspec does not know one step closer to those that it does."""

    def __init__(self) -> None:
        self._room = MAX_ITEMS

    def __call__(self, value: Any) -> Any:
        if isinstance(value, PurePath | UserString) or comes_from(value, "ipaddress"):
            return str(value)
        if isinstance(value, date | time):  # a subclass
            return value.isoformat()
        if isinstance(value, msgspec.Raw):
            return msgspec.json.decode(value)
        if isinstance(value, str | int | float):  # a subclass, whose `str` may say anything
            return json.loads(json.dumps(value))
        if hasattr(value, "model_dump"):
            with suppress(ValueError):  # a field of type `Any` may hold what only we can write
                return value.model_dump(mode="json")
            return value.model_dump()
        if comes_from(value, "pydantic", "pydantic_core"):
            return _dumped_by_pydantic(value)
        if comes_from(value, "email", "xml", "lxml"):  # their keys leave out their content
            raise TypeError(f"it holds a value of type {type(value).__name__}")
        if isinstance(value, Sequence) and hasattr(value, "keys"):
            return _columns(value.keys(), value)
        if hasattr(value, "keys") and hasattr(value, "__getitem__"):  # as `dict` decides
            return _dump_dataclasses({key: value[key] for key in self._take(value.keys())})
        if isinstance(value, Real) and not isinstance(value, Integral):
            return float(value)
        if hasattr(value, "tolist"):
            # For numpy's finer times, `tolist` gives bare nanoseconds.
            is_time = getattr(getattr(value, "dtype", None), "kind", "") in ("m", "M")
            return (value.astype(str) if is_time else value).tolist()
        if isinstance(value, Iterable):
            return _dump_dataclasses(self._take(value))
        raise TypeError(f"it holds a value of type {type(value).__name__}")

    def _take(self, items: Iterable[object]) -> list[object]:
        taken = list(islice(items, self._room + 1))
        self._room -= len(taken)
        if self._room < 0:
            raise ValueError(f"its iterables give more than {MAX_ITEMS:,} items")
        return taken
