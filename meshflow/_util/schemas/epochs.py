"""Noticing afterwards that pydantic has read digits as seconds since 1970.

Most such digits are refused beforehand, by the schema. But a schema does not show a second alias or
what a validator passes on, and pydantic 2.14 has no setting that turns this reading off.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, date, datetime, time
from decimal import Decimal
from typing import Any

import msgspec
import pydantic
from pydantic_core import TzInfo

from meshflow._util.schemas.loose_json import is_numeric, not_a_date
from meshflow._util.schemas.schema_tree import Path
from meshflow._util.schemas.type_parts import has_fields

_DATETIME, _TIME = pydantic.TypeAdapter(datetime), pydantic.TypeAdapter(time)


def refuse_epochs_in(value: object, text: str | bytes) -> None:
    """Raises `ValueError` if digits in `text` are in `value` only as the moment that they count."""
    leaves = list(_leaves(value))
    if not (moments := [leaf for leaf in leaves if isinstance(leaf, date | time)]):
        return
    kept = {float(leaf) for leaf in leaves if isinstance(leaf, Decimal) and leaf.is_finite()}
    kept |= {_number(leaf) for leaf in leaves if is_numeric(leaf)}
    from_text = {reading for moment in moments for reading in _readings(moment)}
    # A validator may well take a JSON number for a timestamp on purpose. Its time zone shows that.
    from_numbers = {
        reading
        for moment in moments
        if not isinstance(moment, datetime) or isinstance(moment.tzinfo, TzInfo)
        for reading in _readings(moment)
    }
    for path, digits in _scalars(msgspec.json.decode(text), ()):
        if is_numeric(digits) and (number := _number(digits)) not in kept:
            found = from_text if isinstance(digits, str) else from_numbers
            if not found.isdisjoint(_as_epoch(number)):
                raise not_a_date(path)


def _number(digits: Any) -> float:
    return float(str(digits))  # an int that is too large gives infinity this way


def _readings(moment: date | time) -> Iterator[date | time]:
    """Without a time zone, since a validator may have replaced or converted it."""
    yield moment.replace(tzinfo=None) if isinstance(moment, datetime | time) else moment
    if isinstance(moment, datetime) and moment.tzinfo is not None:
        with suppress(OverflowError):
            yield moment.astimezone(UTC).replace(tzinfo=None)


def _as_epoch(number: float) -> Iterator[date | time]:
    with suppress(ValueError):
        moment = _DATETIME.validate_python(number)
        yield from (moment.replace(tzinfo=None), moment.date())
        yield _TIME.validate_python(number).replace(tzinfo=None)


def _scalars(document: object, path: Path) -> Iterator[tuple[Path, object]]:
    if isinstance(document, dict):
        for key, item in document.items():
            yield path, key
            yield from _scalars(item, (*path, key))
    elif isinstance(document, list):
        for index, item in enumerate(document):
            yield from _scalars(item, (*path, index))
    else:
        yield path, document


def _leaves(value: object) -> Iterator[object]:
    waiting, opened = [value], set()
    while waiting:
        if id(value := waiting.pop()) in opened:
            continue
        if isinstance(value, Mapping):
            waiting += [*value.keys(), *value.values()]
        elif isinstance(value, list | tuple | set | frozenset | deque):
            waiting += value
        elif isinstance(value, pydantic.BaseModel):
            waiting += [*vars(value).values(), value.model_extra]
        elif has_fields(type(value)):
            slots = (name for cls in type(value).__mro__ for name in getattr(cls, "__slots__", ()))
            waiting += [getattr(value, name, None) for name in ("__dict__", *slots)]
        else:
            yield value
            continue
        opened.add(id(value))
