"""Argument checks, so that a mistake fails where it was made and names the argument."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import TypeVar

T = TypeVar("T")

MAX_ID = 200


def instance(name: str, value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be of type {kind.__name__}, not {type(value).__name__}")
    return value


def each(name: str, values: Iterable[object], kind: type[T]) -> tuple[T, ...]:
    if type(values) is tuple and not values:  # the default of every message's calls and files
        return ()
    if isinstance(values, str) or not isinstance(values, Iterable):
        of = "" if kind is object else f" of {kind.__name__}"
        raise TypeError(f"{name} must be a list{of}, not {type(values).__name__}")
    return tuple(instance(f"each item of {name}", value, kind) for value in values)


def function(name: str, value: object) -> None:
    if value is not None and not callable(value):
        raise TypeError(f"{name} must be a function, not {type(value).__name__}")


def flags(**values: object) -> None:
    """Only `True` and `False`, since `"no"` and any function would pass for true."""
    for name, value in values.items():
        instance(name, value, bool)


def count(name: str, value: int | None, *, minimum: int, optional: bool = False) -> None:
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}")


def amount(name: str, value: float | None, *, optional: bool = True) -> None:
    """Seconds or dollars: a number that is neither negative nor NaN."""
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not value >= 0:
        raise ValueError(f"{name} must be zero or more, not {value}")


def choice(name: str, value: object, choices: Collection[str]) -> str:
    """One of `choices`, whatever its letter case and the spaces around it."""
    chosen = instance(name, value, str).strip().lower()
    if chosen not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}; not {value!r}")
    return chosen


def identifier(name: str, value: object) -> str:
    """An id or a title that a person may have typed. The spaces around it are dropped."""
    text = instance(name, value, str).strip()
    if not (0 < len(text) <= MAX_ID and text.isprintable()):
        raise ValueError(
            f"{name} must be 1 to {MAX_ID} printable characters, not {text[:MAX_ID]!r}"
        )
    return text
