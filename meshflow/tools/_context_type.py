"""Telling whether a parameter asks for the `ToolContext`."""

from __future__ import annotations

import ast
import typing
from contextlib import suppress
from types import UnionType
from typing import Annotated, Any, ForwardRef, Optional, Union

from meshflow._util.schemas.scopes import Scope
from meshflow._util.schemas.type_parts import class_of, meaning_of
from meshflow.tools._context import ToolContext

_USUAL_NAMES = {
    "Annotated": Annotated,
    "Optional": Optional,
    "ToolContext": ToolContext,
    "Union": Union,
}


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
