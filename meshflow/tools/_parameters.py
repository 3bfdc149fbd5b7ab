"""A function's parameters as a schema and a validator. Import this where it is used."""

from __future__ import annotations

import inspect
import re
import sys
import typing
from collections.abc import Callable, Iterator
from functools import partial
from inspect import Parameter
from types import SimpleNamespace
from typing import Annotated, Any

import msgspec

from meshflow._util.schemas import parse, schema_of
from meshflow.tools._base import ToolContext
from meshflow.tools._docstrings import describe_function

_CONTEXT = re.compile(r"\bToolContext\b")


class Parameters:
    def __init__(self, fn: Callable[..., Any]) -> None:
        # What a partial has bound is not the model's to see or to change.
        inner, bound = (fn.func, fn.keywords) if isinstance(fn, partial) else (fn, {})
        self.name: str = getattr(inner, "__name__", type(inner).__name__)
        try:
            self._signature = inspect.signature(fn)
            free = [p for p in self._signature.parameters.values() if p.name not in bound]
            # By its text, since the type of `deps` is often imported only for type checkers.
            self._hidden = [p.name for p in free if _CONTEXT.search(str(p.annotation))]
            visible = [self._resolved(p, inner) for p in free if p.name not in self._hidden]
        except NameError as error:
            raise TypeError(f"the tool {self.name} has an unknown annotation: {error}") from None
        self._hidden += [p.name for p in visible if _CONTEXT.search(str(p.annotation))]  # an alias
        visible = [p for p in visible if p.name not in self._hidden]
        self._names = [p.name for p in visible]
        self._type = (
            _as_model(visible) if any(map(_needs_pydantic, visible)) else _as_struct(visible)
        )

        self.schema = schema_of(f"a parameter of the tool {self.name}", self._type)
        del self.schema["title"]
        self.summary, described = describe_function(inspect.getdoc(inner) or "", self._names)
        for p in visible:
            field = self.schema["properties"].get(p.name, {})
            notes = [extra for extra in _extras(p.annotation) if isinstance(extra, str)]
            if note := notes[0] if notes else described.get(p.name):
                field.setdefault("description", note)
            # Not any string: it may be a key or an address.
            if isinstance(p.default, int) or p.default in field.get("enum", ()):
                field["default"] = p.default

    def read(self, arguments: str, *, strict: bool) -> dict[str, Any]:
        parsed = parse(arguments, self._type, strict=strict)
        values = {name: getattr(parsed, name) for name in self._names}
        return {name: value for name, value in values.items() if value is not msgspec.UNSET}

    def bind(self, values: dict[str, Any], context: ToolContext[Any]) -> inspect.BoundArguments:
        bound = inspect.BoundArguments(
            self._signature, values | dict.fromkeys(self._hidden, context)
        )
        bound.apply_defaults()
        return bound

    def _resolved(self, p: Parameter, owner: Any) -> Parameter:
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            raise TypeError(f"the tool {self.name} must name each parameter, so it cannot take {p}")
        if p.name == "self":
            raise TypeError(f"{self.name} is a method; make a tool of it once it is bound")
        module = sys.modules.get(getattr(owner, "__module__", ""))
        names = getattr(inspect.unwrap(owner), "__globals__", None) or getattr(
            module, "__dict__", {}
        )
        holder = SimpleNamespace(
            __annotations__={"p": Any if p.annotation is p.empty else p.annotation}
        )
        return p.replace(annotation=typing.get_type_hints(holder, names, include_extras=True)["p"])


def _as_struct(parameters: list[Parameter]) -> Any:
    fields = [
        (p.name, p.annotation, msgspec.NODEFAULT if p.default is p.empty else msgspec.UNSET)
        for p in parameters
    ]
    return msgspec.defstruct("Arguments", fields, kw_only=True, forbid_unknown_fields=True)


def _needs_pydantic(p: Parameter) -> bool:
    """Whether `p` has a `Field` or a constraint that msgspec would silently pass over."""
    makers = (type(each).__module__ for each in (p.default, *_extras(p.annotation)))
    return any(maker.startswith(("pydantic.", "annotated_types")) for maker in makers)


def _as_model(parameters: list[Parameter]) -> Any:
    import pydantic

    fields: Any = {
        p.name: (p.annotation, ... if p.default is p.empty else p.default) for p in parameters
    }
    return pydantic.create_model("Arguments", __config__={"extra": "forbid"}, **fields)


def _extras(annotation: Any) -> Iterator[object]:
    """Everything that an `Annotated` within `annotation` adds to its type."""
    inner = typing.get_args(annotation)
    if typing.get_origin(annotation) is Annotated:
        yield from inner[1:]
        inner = inner[:1]
    for each in inner:
        yield from _extras(each)
