"""A typed answer's value as it was accepted, which reading the reply again need not give.

`validate` may have changed it, and a field's default may be a new id or the time. A type's own
serializer may mask or leave out fields, so the saved form is made from the attributes themselves.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import attrs
import msgspec

from meshflow._util.json_values import snapshot

if TYPE_CHECKING:
    from meshflow._util.schemas.output_shape import OutputShape


def as_saved(value: object) -> dict[str, Any]:
    try:
        return {"type": type(value).__name__, "state": _state(value)}
    except RecursionError:
        return {"type": type(value).__name__, "state": {"unsaved": "a cycle"}}


def as_json(saved: dict[str, Any]) -> Any:
    return _json(saved["state"])


def restored(value: object, saved: dict[str, Any], shape: OutputShape) -> object:
    """`value`, which has just been read from the reply, changed to be as `saved`.

    Raises `ValueError` if that cannot be done, and may then have changed a part of it.
    """
    with suppress(RecursionError):
        if _state(value) == saved["state"]:
            return value
        spare = None
        with suppress(ValueError):
            spare = shape.read_result(json.dumps(as_json(saved)), None)
        return _patched(value, saved["state"], spare)
    if as_saved(value)["state"] != saved["state"]:
        raise ValueError("the value has a cycle")
    return value


def _state(value: Any) -> Any:
    """JSON's scalars and lists stand for themselves, and all else is an object that says what."""
    if (
        value is None
        or type(value) in (str, int, bool)
        or (type(value) is float and value - value == 0)
    ):
        return value
    if isinstance(value, list | tuple):
        return list(map(_state, value))
    if (fields := fields_of(value)) is not None:
        return {"fields": {name: _state(field) for name, field in fields.items()}}
    if isinstance(value, dict) and all(type(key) is str for key in value):
        return {"items": {key: _state(item) for key, item in value.items()}}
    kind = type(value).__name__
    # To read an iterator would use it up, and a secret must not enter the journal.
    if not (isinstance(value, Iterator) or hasattr(value, "get_secret_value")):
        with suppress(TypeError):
            data = snapshot("it", value)
            is_set = isinstance(value, set | frozenset)
            return {"type": kind, "json": sorted(data, key=repr) if is_set else data}
    return {"unsaved": kind}


def _json(state: Any) -> Any:
    match state:
        case list():
            return list(map(_json, state))
        case {"fields": parts} | {"items": parts}:
            return {name: _json(part) for name, part in parts.items()}
        case {"json": data}:
            return data
    return state


def _patched(value: Any, state: Any, spare: Any) -> Any:
    """`spare` is what its type has read at this place of the saved form, if anything."""
    if _state(value) == state:
        return value
    match state, value:
        case {"fields": saved}, _ if (fields := fields_of(value)) is not None:
            for name in saved.keys() & fields.keys():  # a deploy may have added or dropped some
                field = _patched(fields[name], saved[name], getattr(spare, name, None))
                if field is not fields[name]:
                    _set(value, name, field)
            return value
        case {"items": saved}, dict() if saved.keys() == value.keys():
            spares = spare if isinstance(spare, dict) else {}
            value.update({key: _patched(value[key], saved[key], spares.get(key)) for key in saved})
            return value
    for candidate in _candidates(value, state, spare):
        if _state(candidate) == state:
            return candidate
    if isinstance(state, list) and type(value) in (list, tuple) and len(state) == len(value):
        spares = dict(enumerate(spare if isinstance(spare, list | tuple) else ()))
        return type(value)(_patched(value[n], item, spares.get(n)) for n, item in enumerate(state))
    raise ValueError("the saved value cannot be made again")


def _candidates(value: object, state: Any, spare: object) -> Iterator[object]:
    yield spare
    yield (data := _json(state))
    with suppress(TypeError, msgspec.ValidationError):
        yield msgspec.convert(data, type(value))


def _set(record: object, name: str, value: object) -> None:
    """Even if the record is frozen, and without its validators."""
    if isinstance(record, msgspec.Struct):
        msgspec.structs.force_setattr(record, name, value)
    else:
        object.__setattr__(record, name, value)


def members_of(value: Any) -> Iterable[object]:
    """Returns the values of a mapping, or else the fields or the attributes of an object."""
    if isinstance(value, Mapping):
        return value.values()
    return (fields_of(value) or getattr(value, "__dict__", {})).values()


def fields_of(value: object) -> dict[str, Any] | None:
    """Those of a dataclass, an attrs class, a msgspec struct or a pydantic model, as they are."""
    cls: Any = type(value)
    if dataclasses.is_dataclass(cls):
        names = [field.name for field in dataclasses.fields(cls)]
    elif attrs.has(cls):
        names = [field.name for field in attrs.fields(cls)]
    else:
        names = getattr(cls, "__struct_fields__", None) or getattr(cls, "model_fields", None) or []
    return {name: getattr(value, name, None) for name in names} or None
