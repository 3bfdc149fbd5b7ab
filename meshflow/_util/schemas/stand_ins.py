"""Rewriting a type so that pydantic can take all of it.

pydantic refuses msgspec's structs, attrs classes and, before Python 3.12, `typing.TypedDict`, and
it passes over `msgspec.Meta`. A class that is or holds one of these gets a stand-in: a TypedDict of
the same fields, whose last validator makes the real instance. Everything else is left as it is.
"""

from __future__ import annotations

import re
import sys
import typing
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import UnionType
from typing import Annotated, Any, Literal, NotRequired, Union, cast

import annotated_types
import attrs
import msgspec
import pydantic
import typing_extensions
from pydantic.fields import FieldInfo

from meshflow._util.schemas import type_parts
from meshflow._util.schemas.type_parts import Field, class_of, comes_from, is_struct, parts_of

_LIMITS = ("gt", "ge", "lt", "le", "multiple_of", "min_length", "max_length")
_NOTES = ("title", "description", "examples")


def for_pydantic(kind: Any) -> Any:
    """Raises `TypeError` if `kind` has a constraint that would be ignored all the same."""
    for part in parts_of(kind):
        if isinstance(part, annotated_types.Timezone):
            raise TypeError("pydantic ignores Timezone; use its AwareDatetime or NaiveDatetime")
        if comes_from(part, "pydantic.v1"):
            raise TypeError("pydantic.v1 is not supported; use the classes of pydantic 2")
    return _Rewriter().rewrite(kind)


class _Rewriter:
    def __init__(self) -> None:
        self._made: list[tuple[Any, Any]] = []  # not a dict: a type may be unhashable

    def rewrite(self, kind: Any) -> Any:
        cls, arguments = class_of(kind), typing.get_args(kind)
        if not any(map(_is_foreign, parts_of(kind))):
            return kind
        if cls is Annotated:
            extras = [each for extra in arguments[1:] for each in _translated(extra)]
            return Annotated[self.rewrite(arguments[0]), *extras]
        if (meaning := type_parts.meaning_of(kind)) is not None:
            return self.rewrite(meaning)
        if hasattr(cls, "__pydantic_validator__") and any(map(_is_constraint, parts_of(kind))):
            raise TypeError(f"pydantic ignores msgspec.Meta in {cls.__name__}; use pydantic.Field")
        if hasattr(cls, "__pydantic_validator__") or hasattr(cls, "__get_pydantic_core_schema__"):
            return kind
        if type_parts.has_fields(cls):
            return self._stand_in(kind)
        inner = tuple(self.rewrite(each) for each in arguments if each is not msgspec.UnsetType)
        return (Union if cls is UnionType else cls)[inner]

    def _stand_in(self, kind: Any) -> Any:
        for original, made in self._made:
            if original == kind:
                return made
        cls, fields = class_of(kind), type_parts.fields_of(kind)
        _refuse_validators(cls)
        config = getattr(cls, "__struct_config__", None)
        hints = {config.tag_field: Literal[config.tag]} if config and config.tag_field else {}
        keys = [*hints, *(field.key for field in fields)]
        holder = cast(Any, typing_extensions.TypedDict)(cls.__name__, dict.fromkeys(keys, Any))
        holder.__module__ = cls.__module__
        if not (cls.__doc__ or "").startswith(f"{cls.__name__}("):  # as a dataclass makes up
            holder.__doc__ = cls.__doc__
        if hasattr(cls, "__pydantic_config__"):
            holder.__pydantic_config__ = cls.__pydantic_config__
        made = holder
        if config and config.forbid_unknown_fields:
            made = Annotated[made, pydantic.GetPydanticSchema(_closed)]
        if type_parts.is_named_tuple(cls) or (config and config.array_like):
            made = Annotated[made, pydantic.BeforeValidator(partial(_named, keys))]
        if not type_parts.is_typed_dict(cls):
            made = Annotated[made, pydantic.AfterValidator(partial(_instance, cls, fields))]
        # The fields come last, since they may lead back to this class.
        self._made.append((kind, made))
        holder.__annotations__ = hints | {field.key: self._hint(field) for field in fields}
        return made

    def _hint(self, field: Field) -> Any:
        hint = self.rewrite(field.hint)
        if isinstance(field.default, FieldInfo):
            return Annotated[hint, field.default]
        if field.default is not msgspec.NODEFAULT:
            return Annotated[hint, pydantic.Field(default=field.default)]
        return hint if field.required else NotRequired[hint]


def _is_foreign(part: Any) -> bool:
    if not isinstance(part, type):
        return isinstance(part, msgspec.Meta)
    return (
        part is msgspec.UnsetType
        or is_struct(part)
        or attrs.has(part)
        or (typing.is_typeddict(part) and sys.version_info < (3, 12))
        or (type_parts.has_fields(part) and type_parts.needs_local_names(part))
    )


def _is_constraint(part: object) -> bool:
    names = (*_LIMITS, "pattern", "tz")
    return isinstance(part, msgspec.Meta) and any(getattr(part, n) is not None for n in names)


def _translated(extra: object) -> Iterator[object]:
    if not isinstance(extra, msgspec.Meta):
        yield extra
        return
    given = {name: getattr(extra, name) for name in (*_LIMITS, *_NOTES)}
    # Compiled, or pydantic would use a dialect of its own.
    given["pattern"] = extra.pattern and re.compile(extra.pattern)
    given["json_schema_extra"] = extra.extra_json_schema
    yield pydantic.Field(**{name: value for name, value in given.items() if value is not None})
    if extra.tz is not None:
        yield pydantic.AfterValidator(partial(_check_zone, extra.tz))


def _check_zone(wanted: bool, value: Any) -> Any:
    if value is not None and (value.tzinfo is not None) != wanted:
        raise ValueError(f"it must {'' if wanted else 'not '}have a time zone")
    return value


def _refuse_validators(cls: type) -> None:
    for base in cls.__mro__:
        for name, value in vars(base).items():
            if comes_from(value, "pydantic") and hasattr(value, "decorator_info"):
                raise TypeError(
                    f"pydantic would not run {cls.__name__}.{name}; put the validator in "
                    f"Annotated[...], or make {cls.__name__} a pydantic model"
                )


def _closed(source: Any, handler: pydantic.GetCoreSchemaHandler) -> Any:
    """Forbid unknown keys here only. A config would be inherited by the classes within."""
    schema = handler(source)
    with suppress(LookupError):  # a recursive use, which the outermost one will close
        resolved: Any = handler.resolve_ref_schema(schema)
        resolved["extra_behavior"] = "forbid"
    return schema


def _named(keys: list[str], value: object) -> object:
    if isinstance(value, list) and len(value) <= len(keys):
        return dict(zip(keys, value, strict=False))
    return value


def _instance(cls: type, fields: list[Field], values: dict[str, Any]) -> object:
    return cls(**{field.keyword: values[field.key] for field in fields if field.key in values})
