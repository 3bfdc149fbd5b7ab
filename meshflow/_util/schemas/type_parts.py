"""Looking inside a type: the fields of a class, and all that an annotation holds at any depth."""

from __future__ import annotations

import dataclasses
import inspect
import typing
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Final, Literal, NotRequired, Required, TypeVar

import attrs
import msgspec

from meshflow._util.schemas.scopes import Scope


@attrs.frozen
class Field:
    name: str
    hint: Any
    required: bool
    default: Any = msgspec.NODEFAULT
    """Not given if a factory makes it."""
    key: str = attrs.Factory(lambda self: self.name, takes_self=True)
    """What JSON calls it."""
    keyword: str = attrs.Factory(lambda self: self.name, takes_self=True)
    """What the class's `__init__` calls it."""


def class_of(kind: Any) -> Any:
    """`Box` for `Box[int]`, and anything that has no arguments as it is."""
    return typing.get_origin(kind) or kind


def comes_from(part: object, *packages: str) -> bool:
    """Whether `part` is a class of one of `packages`, a subclass of one, or an instance."""
    bases = inspect.getmro(part if isinstance(part, type) else type(part))
    return any(f"{base.__module__}.".startswith(f"{name}.") for base in bases for name in packages)


def is_struct(cls: Any) -> bool:
    return isinstance(cls, type) and issubclass(cls, msgspec.Struct)


def is_typed_dict(cls: Any) -> bool:
    """Unlike `typing.is_typeddict`, this knows those of `typing_extensions` too."""
    return isinstance(cls, type) and issubclass(cls, dict) and hasattr(cls, "__required_keys__")


def is_named_tuple(cls: Any) -> bool:
    return isinstance(cls, type) and issubclass(cls, tuple) and hasattr(cls, "_fields")


def has_fields(cls: Any) -> bool:
    tests = (dataclasses.is_dataclass, attrs.has, is_struct, is_typed_dict, is_named_tuple)
    return isinstance(cls, type) and any(test(cls) for test in tests)


def fields_of(kind: Any) -> list[Field]:
    """The fields that an instance is made from, in the order of their declaration."""
    hints = hints_of(kind)
    position = {name: index for index, name in enumerate(hints)}
    return sorted(_fields(class_of(kind), hints), key=lambda field: position.get(field.name, 0))


def _fields(cls: Any, hints: Mapping[str, Any]) -> Iterator[Field]:
    nothing = msgspec.NODEFAULT
    if is_struct(cls):
        defaults = cls.__struct_defaults__
        padded = (nothing,) * (len(cls.__struct_fields__) - len(defaults)) + defaults
        keys = cls.__struct_encode_fields__
        for name, key, default in zip(cls.__struct_fields__, keys, padded, strict=True):
            shown = nothing if comes_from(default, "msgspec") else default  # a factory, or UNSET
            yield Field(name, _bare(hints[name]), default is nothing, shown, key)
    elif is_typed_dict(cls):
        for name, hint in hints.items():
            # `__required_keys__` cannot see into an annotation that was postponed.
            stated = {Required: True, NotRequired: False}.get(typing.get_origin(hint))
            required = name in cls.__required_keys__ if stated is None else stated
            yield Field(name, _bare(hint), required)
    elif attrs.has(cls):
        for each in (each for each in attrs.fields(cls) if each.init):
            required = each.default is attrs.NOTHING
            default = nothing if required or hasattr(each.default, "factory") else each.default
            hint = _bare(hints.get(each.name, each.type or Any))
            yield Field(each.name, hint, required, default, keyword=each.alias)
    elif is_named_tuple(cls):
        for name, parameter in inspect.signature(cls).parameters.items():
            required = parameter.default is parameter.empty
            default = nothing if required else parameter.default
            yield Field(name, hints.get(name, Any), required, default)
    else:
        for name, each in cls.__dataclass_fields__.items():
            if each.init and class_of(hints[name]) is not ClassVar:
                default = nothing if each.default is dataclasses.MISSING else each.default
                required = default is nothing and each.default_factory is dataclasses.MISSING
                yield Field(name, _bare(hints[name]), required, default)


def _bare(hint: Any) -> Any:
    """`hint` without what it says of the field rather than of the value."""
    if isinstance(hint, dataclasses.InitVar):
        return hint.type
    is_qualified = typing.get_origin(hint) in (Required, NotRequired, Final)
    return typing.get_args(hint)[0] if is_qualified else hint


def hints_of(kind: Any) -> dict[str, Any]:
    """A class's annotations, with the arguments of `kind` in the places of its type variables."""
    cls = class_of(kind)
    names = Scope(cls).names if needs_local_names(cls) else None
    hints = typing.get_type_hints(cls, localns=names, include_extras=True)
    own = inspect.get_annotations(cls)
    for base in reversed(vars(cls).get("__orig_bases__", cls.__bases__)):
        if has_fields(class_of(base)):
            hints |= {name: hint for name, hint in hints_of(base).items() if name not in own}
    return {name: _filled(hint, kind) for name, hint in hints.items()}


def needs_local_names(cls: type) -> bool:
    """Whether the annotations of `cls` name something that its module does not have."""
    try:
        typing.get_type_hints(cls)
    except NameError:
        return True
    return False


def _filled(hint: Any, kind: Any) -> Any:
    variables = getattr(class_of(kind), "__parameters__", ())
    given = dict(zip(variables, typing.get_args(kind), strict=False))
    if isinstance(hint, TypeVar):
        return given.get(hint, hint)
    if given and typing.get_origin(hint) and getattr(hint, "__parameters__", ()):
        return hint[tuple(given.get(each, each) for each in hint.__parameters__)]
    return hint


def meaning_of(kind: Any) -> Any:
    """What a NewType, a type alias or a bounded type variable stands for. Otherwise `None`."""
    if isinstance(kind, TypeVar):
        return kind.__bound__
    if isinstance(kind, typing.NewType):
        return kind.__supertype__
    alias = class_of(kind)
    if type(alias).__name__ == "TypeAliasType":  # that of `typing`, or of `typing_extensions`
        return _filled(Scope(alias).evaluate(alias.__value__), kind)
    return None


def parts_of(kind: Any) -> Iterator[Any]:
    """Every class, alias and `Annotated` extra within `kind`, and the default of every field."""
    waiting, opened = [kind], []
    while waiting:
        part = waiting.pop()
        cls, arguments = class_of(part), typing.get_args(part)
        yield cls
        if cls is Annotated:
            yield from arguments[1:]
            waiting.append(arguments[0])
        elif cls is not Literal and part not in opened:  # a list: a type may be unhashable
            opened.append(part)
            waiting += arguments
            with suppress(NameError):  # whoever makes the schema reports it
                if (meaning := meaning_of(part)) is not None:
                    waiting.append(meaning)
                elif isinstance(cls, type) and hasattr(cls, "__pydantic_validator__"):
                    infos = getattr(cls, "__pydantic_fields__", None)  # models have it since 2.10
                    for info in (infos or getattr(cls, "model_fields", {})).values():
                        yield from info.metadata
                        waiting.append(info.annotation)
                elif has_fields(cls):
                    for field in fields_of(part):
                        yield field.default
                        waiting.append(field.hint)
