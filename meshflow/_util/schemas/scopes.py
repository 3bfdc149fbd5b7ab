"""Evaluating annotations that were written as text, with the names that their author could see."""

from __future__ import annotations

import builtins
import inspect
import sys
import typing
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from types import ModuleType, SimpleNamespace
from typing import Annotated, Any, ForwardRef, Literal


def is_type(value: object) -> bool:
    """Whether `value` is a class, or a form such as `list[int]` or `int | None`."""
    home = type(value).__module__
    return (
        isinstance(value, type)
        or typing.get_origin(value) is not None
        or home in ("typing", "typing_extensions")
    )


class Scope:
    """The place where a function, a method, a class or a type alias was defined."""

    def __init__(self, owner: Any) -> None:
        is_named = inspect.isroutine(owner) or is_type(owner) or hasattr(owner, "__wrapped__")
        owner = owner if is_named else owner.__call__
        receiver = getattr(owner, "__self__", owner)
        self._classes = inspect.getmro(receiver if isinstance(receiver, type) else type(receiver))
        self._owner = inspect.unwrap(owner)
        module = sys.modules.get(getattr(self._owner, "__module__", ""))
        self._globals = getattr(self._owner, "__globals__", getattr(module, "__dict__", {}))

    def evaluate(self, annotation: Any) -> Any:
        """`annotation` with no text left in it. Raises `NameError` for a name that is unknown."""
        if not _has_text(annotation):
            return annotation
        holder = SimpleNamespace(__annotations__={"it": annotation})
        return typing.get_type_hints(holder, self._globals, self.names, include_extras=True)["it"]

    def look_up(self, name: str) -> Any:
        """What a name, which may have dots, refers to here."""
        return eval(name, self._globals, self.names)

    @cached_property
    def names(self) -> dict[str, Any]:
        """What the enclosing functions and class define."""
        path = getattr(self._owner, "__qualname__", "")
        names: dict[str, Any] = {}
        for enclosing in reversed(list(self._running_functions(path))):
            names |= enclosing
        names |= self._closure()
        if (cls := self._class_of(path, names)) is not None:
            names |= {cls.__name__: cls, **vars(cls)}
        # A method called `list`, or a variable called `date`, is not what an annotation means.
        outer = vars(builtins) | self._globals
        return {
            name: value
            for name, value in names.items()
            if _may_annotate(value) or not _may_annotate(outer.get(name))
        }

    def _running_functions(self, path: str) -> Iterator[dict[str, Any]]:
        """Their variables, innermost first. A closure lacks the names that only annotations use."""
        frame = inspect.currentframe()
        while frame is not None:
            prefix = f"{frame.f_code.co_qualname}.<locals>."
            if frame.f_globals is self._globals and path.startswith(prefix):
                yield dict(frame.f_locals)
            frame = frame.f_back

    def _closure(self) -> dict[str, Any]:
        names = {}
        for index, cell in enumerate(getattr(self._owner, "__closure__", None) or ()):
            with suppress(ValueError):  # the variable has not been assigned yet
                names[self._owner.__code__.co_freevars[index]] = cell.cell_contents
        return names

    def _class_of(self, path: str, names: dict[str, Any]) -> type | None:
        if isinstance(self._owner, type):
            return self._owner
        path = path.rpartition(".")[0]
        for cls in self._classes:
            if cls.__qualname__ == path:
                return cls
        # A static method does not know its class.
        first, *rest = path.rpartition("<locals>.")[2].split(".")
        found = names.get(first, self._globals.get(first))
        for name in rest:
            found = getattr(found, name, None)
        return found if isinstance(found, type) else None


def _may_annotate(value: object) -> bool:
    return is_type(value) or isinstance(value, ModuleType)


def _has_text(annotation: Any) -> bool:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Literal:
        return False
    inner = arguments[:1] if origin is Annotated else arguments
    return isinstance(annotation, str | ForwardRef) or any(map(_has_text, inner))
