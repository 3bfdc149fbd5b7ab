"""A function's parameters as a schema and a validator.

Import this only inside functions, so that `import meshflow` does not load msgspec.
"""

from __future__ import annotations

import ast
import inspect
import math
import re
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from inspect import Parameter
from types import UnionType
from typing import Annotated, Any, ForwardRef, Optional, Union

import msgspec

from meshflow._data.messages import ToolCall
from meshflow._util.json_values import snapshot
from meshflow._util.schemas.json_type import JsonType
from meshflow._util.schemas.scopes import Scope
from meshflow._util.schemas.type_parts import class_of, comes_from, meaning_of
from meshflow.tools._context import ToolContext, as_class

_USUAL_NAMES = {
    "Annotated": Annotated,
    "Optional": Optional,
    "ToolContext": ToolContext,
    "Union": Union,
}

_PARAMETERS = re.compile(
    r"^(?:(?:Args|Arguments|Parameters):[ \t]*\n|Parameters\n-+\n|(?=:param ))", re.MULTILINE
)


class _Parameters:
    """A function, and which of its parameters are the model's to give."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        # What a partial has bound is not the model's to see or to change.
        inner, self._bound = (fn.func, fn.keywords) if isinstance(fn, partial) else (fn, {})
        self.name: str = getattr(inner, "__name__", type(inner).__name__)
        self._scope = Scope(inner)
        self._docstring = inspect.getdoc(inner) or ""
        with self._naming_unknown_annotations():
            self._signature = inspect.signature(fn)
            free = [p for p in self._signature.parameters.values() if p.name not in self._bound]
            types = {p.name: context_type(p.annotation, self._scope) for p in free}
        self._contexts = {name: cls for name, cls in types.items() if cls}
        self._visible = [p for p in free if p.name not in self._contexts]
        for cls in self._contexts.values():
            if list(inspect.signature(cls).parameters) != ["deps", "call_id"]:
                raise TypeError(f"{cls.__name__} may not add fields to ToolContext; use deps")

    @contextmanager
    def _naming_unknown_annotations(self) -> Iterator[None]:
        try:
            yield
        except NameError as error:
            raise TypeError(
                f"the tool {self.name} has an unknown annotation: {error}; "
                "import or define it at the top level of the module"
            ) from None

    def _with_contexts(self, values: dict[str, Any], context: ToolContext[Any]) -> dict[str, Any]:
        return values | {name: as_class(context, cls) for name, cls in self._contexts.items()}


class GivenParameters(_Parameters):
    """The model is shown a schema of the user's own, and its arguments are passed as keywords."""

    def __init__(self, fn: Callable[..., Any], schema: Mapping[str, Any]) -> None:
        super().__init__(fn)
        if not isinstance(schema, Mapping) or schema.get("type", "object") != "object":
            raise TypeError("parameters must be a JSON Schema of type 'object', as a dict")
        self.schema = snapshot("parameters", {"type": "object", "properties": {}, **schema})
        self.summary, _ = describe_function(self._docstring, [])

    def read(self, arguments: str, *, strict: bool) -> dict[str, Any]:
        values = ToolCall(self.name, arguments).args
        if hidden := values.keys() & {*self._contexts, *self._bound}:
            raise ValueError(f"got an unexpected keyword argument {min(hidden)!r}")
        try:
            self._signature.bind(**values, **dict.fromkeys(self._contexts))
        except TypeError as error:
            raise ValueError(str(error)) from None
        return values

    def bind(self, values: dict[str, Any], context: ToolContext[Any]) -> inspect.BoundArguments:
        return self._signature.bind(**self._with_contexts(values, context))


class TypedParameters(_Parameters):
    """The signature gives the schema, and the arguments are validated against it."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        super().__init__(fn)
        with self._naming_unknown_annotations():
            visible = [self._resolved(p) for p in self._visible]
        self._names = [p.name for p in visible]
        self._type = JsonType(f"a parameter of the tool {self.name}", _as_struct(visible))

        self.schema = self._type.schema
        del self.schema["title"]
        self.summary, described = describe_function(self._docstring, self._names)
        for p in visible:
            field = self.schema["properties"].get(p.name, {})
            notes = [extra for extra in _extras(p.annotation) if isinstance(extra, str)]
            if note := notes[0] if notes else described.get(p.name):
                field.setdefault("description", note)
            if p.default is None:
                field.pop("default", None)
            # A string is shown as a default only if it is a choice: others may be secrets.
            elif (
                isinstance(p.default, int)
                or _is_finite(p.default)
                or p.default in field.get("enum", ())
            ):
                field["default"] = p.default

    def read(self, arguments: str, *, strict: bool) -> dict[str, Any]:
        parsed = self._type.parse(arguments, strict=strict, forgiving=not strict)
        values = {name: getattr(parsed, name) for name in self._names}
        return {name: value for name, value in values.items() if value is not msgspec.UNSET}

    def bind(self, values: dict[str, Any], context: ToolContext[Any]) -> inspect.BoundArguments:
        bound = inspect.BoundArguments(self._signature, self._with_contexts(values, context))
        bound.apply_defaults()
        return bound

    def _resolved(self, p: Parameter) -> Parameter:
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            raise TypeError(f"the tool {self.name} must name each parameter, so it cannot take {p}")
        if p.name == "self":
            raise TypeError(f"{self.name} is a method; make a tool of it once it is bound")
        return p.replace(
            annotation=Any if p.annotation is p.empty else self._scope.evaluate(p.annotation)
        )


def _is_finite(value: object) -> bool:
    return isinstance(value, float) and math.isfinite(value)


def _as_struct(parameters: list[Parameter]) -> Any:
    fields = [(p.name, p.annotation, _default(p)) for p in parameters]
    return msgspec.defstruct("Arguments", fields, kw_only=True, forbid_unknown_fields=True)


def _default(p: Parameter) -> object:
    """The default to give the validator: `None`, a pydantic `Field`, or else `UNSET`.

    An `UNSET` argument is left out of the call, so the function applies its own default.
    """
    if p.default is p.empty:
        return msgspec.NODEFAULT
    is_field = comes_from(p.default, "pydantic.fields", "pydantic.v1.fields")
    return p.default if p.default is None or is_field else msgspec.UNSET


def _extras(annotation: Any) -> Iterator[object]:
    """Everything that an `Annotated` within `annotation` adds to its type."""
    inner = typing.get_args(annotation)
    if typing.get_origin(annotation) is Annotated:
        yield from inner[1:]
        inner = inner[:1]
    for each in inner:
        yield from _extras(each)


def context_type(annotation: Any, scope: Scope) -> type[ToolContext[Any]] | None:
    """`ToolContext` or the subclass of it that `annotation` stands for, if any.

    The type of `deps` is never evaluated, since it is often imported only for type checkers.
    """
    head, arguments = _split(annotation, scope)
    if head is Annotated:
        arguments = arguments[:1]
    elif head not in (Union, UnionType, Optional):
        return head if isinstance(head, type) and issubclass(head, ToolContext) else None
    return next(filter(None, (context_type(each, scope) for each in arguments)), None)


def _split(annotation: Any, scope: Scope) -> tuple[Any, tuple[Any, ...]]:
    """What stands before the square brackets, evaluated, and what stands within them, as it is."""
    match annotation:
        case ForwardRef(__forward_arg__=text) | ast.Constant(value=str(text)) | str(text):
            return _split(ast.parse(text.strip(), mode="eval").body, scope)
        case ast.BinOp():
            return Union, (annotation.left, annotation.right)
        case ast.Subscript(slice=inner):
            head, arguments = _split(annotation.value, scope)
            given = inner.elts if isinstance(inner, ast.Tuple) else [inner]
            return head, arguments or tuple(given)
        case ast.Name(id=name) | ast.Attribute(attr=name):
            try:
                return _split(scope.look_up(ast.unparse(annotation)), scope)
            except NameError:
                return _USUAL_NAMES.get(name), ()
    with suppress(NameError):
        if (meaning := meaning_of(annotation)) is not None:
            return _split(meaning, scope)
    return class_of(annotation), typing.get_args(annotation)


def describe_function(docstring: str, names: Iterable[str]) -> tuple[str, dict[str, str]]:
    """The text before the list of parameters, and what that list says of each of `names`."""
    summary, *rest = _PARAMETERS.split(docstring, maxsplit=1)
    described = {}
    for name in names if rest else ():
        heading = (
            rf":param (?:[^:\n]+ )?{name}:"  # Sphinx
            rf"|{name}(?: : .*)?$"  # NumPy
            rf"|{name}(?: ?\(.*?\))?:"  # Google
        )
        # An entry goes on for as long as its lines are indented further than its heading.
        entry = rf"^(?P<indent>[ \t]*)(?:{heading})(?P<text>.*(?:\n(?P=indent)[ \t]+.*)*)"
        if match := re.search(entry, rest[0], re.MULTILINE):
            described[name] = " ".join(match["text"].split())
    return summary.strip(), described
