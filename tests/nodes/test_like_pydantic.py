"""For a type that holds anything of pydantic's, meshflow accepts what pydantic accepts.

The values leave out what meshflow treats otherwise on purpose: digits for a date, JSON within a
string, and `null` for a field that defaults to `None` but does not allow it.
"""

import dataclasses
import enum
import json
import random
import typing
from datetime import date, datetime
from typing import Annotated, Literal, NamedTuple, NewType

import annotated_types
import attrs
import msgspec
import pydantic
import pytest
import typing_extensions
from pydantic import AfterValidator, Field

from tests.support.typed import as_output, call, taking

WORDS = ["", "ab", "abcdef", "red", "yes"]
NUMBERS = [0, 7, 101, -1, "7", "101", 2.0, 2.5, True]
DATES = ["2027-03-04", "2027-03-04T15:00", "2027-03-04T00:00:00+01:00", "2027-13-01", "soon"]
PYDANTICS = [
    (Annotated[int, Field(le=100)], NUMBERS),
    (Annotated[float, annotated_types.Gt(0)], NUMBERS),
    (pydantic.StrictInt, NUMBERS),
    (NewType("Count", pydantic.PositiveInt), NUMBERS),
    (Annotated[str, Field(pattern="^a", max_length=3)], WORDS),
    (Annotated[str, AfterValidator(str.upper)], WORDS),
    (pydantic.HttpUrl, ["https://example.test", "ftp://example.test", *WORDS[:2]]),
]
PLAIN = [
    (int, NUMBERS),
    (bool, [True, 0, "yes", 7]),
    (str, WORDS),
    (Literal["ab", "red"], WORDS),
    (enum.Enum("Color", {"RED": "red", "AB": "ab"}), WORDS),
    (datetime, DATES),
    (date, DATES),
]
JUNK = [None, [], {}, "junk", [None], {"a": "junk"}]


@dataclasses.dataclass
class Case:
    kind: object
    twin: object
    """The same type, made only of classes that pydantic takes."""
    draw: typing.Callable[[], object]


def generate(rng, depth, leaves):
    case = (
        rng.choice([collection, union, record, record])(rng, depth - 1, leaves) if depth else None
    )
    if case is None:
        kind, values = rng.choice(leaves)
        case = Case(kind, kind, lambda: rng.choice(values))
    return Case(
        case.kind, case.twin, lambda: rng.choice(JUNK) if rng.random() < 0.05 else case.draw()
    )


def collection(rng, depth, leaves):
    item = generate(rng, depth, leaves)
    form, shape = rng.choice(
        [
            (lambda kind: list[kind], list),
            (lambda kind: tuple[kind, ...], list),
            (lambda kind: Annotated[list[kind], Field(min_length=1)], list),
            (lambda kind: dict[str, kind], lambda items: dict(zip("ab", items, strict=False))),
        ]
    )
    return Case(
        form(item.kind),
        form(item.twin),
        lambda: shape([item.draw() for _ in range(rng.choice([0, 1, 1, 2]))]),
    )


def union(rng, depth, leaves):
    first = generate(rng, depth, leaves)
    kind, values = rng.choice([(None, [None]), (Literal["ab", "red"], WORDS)])
    return Case(
        typing.Union[first.kind, kind],  # noqa: UP007
        typing.Union[first.twin, kind],  # noqa: UP007
        lambda: rng.choice([first.draw(), rng.choice(values)]),
    )


def dataclass(fields):
    return dataclasses.make_dataclass("Record", fields.items())


def typed_dict(fields):
    return typing_extensions.TypedDict("Record", fields)


def named_tuple(fields):
    return NamedTuple("Record", fields.items())


def model(fields):
    return pydantic.create_model("Record", **{name: (kind, ...) for name, kind in fields.items()})


def pydantic_dataclass(fields):
    return pydantic.dataclasses.dataclass(dataclass(fields))


def record(rng, depth, leaves):
    make, make_twin = rng.choice(
        [
            *((each, each) for each in (dataclass, typed_dict, model, pydantic_dataclass)),
            (named_tuple, named_tuple),
            (lambda fields: typing.TypedDict("Record", fields), typed_dict),
            (lambda fields: msgspec.defstruct("Record", fields.items()), dataclass),
            (
                lambda fields: attrs.define(type("Record", (), {"__annotations__": fields})),
                dataclass,
            ),
        ]
    )
    cases = {"b": generate(rng, depth, leaves), "a": generate(rng, 0, PLAIN)}
    twins = {name: case.twin for name, case in cases.items()}
    kinds = {name: case.kind for name, case in cases.items()}

    def draw():
        values = {name: case.draw() for name, case in cases.items() if rng.random() < 0.97}
        if make is named_tuple:
            return list(values.values()) if len(values) == 2 else []
        return values | ({"more": 1} if rng.random() < 0.2 else {})

    return Case(
        make(twins if make in (model, pydantic_dataclass) else kinds), make_twin(twins), draw
    )


def plain(value):
    """Something to compare, in which a class and its twin are alike but 1, 1.0 and True are not."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if type(value).__name__ == "Record":
        return "Record", plain(value.a), plain(value.b)
    if isinstance(value, list | tuple):
        return type(value), [plain(item) for item in value]
    return repr(value)


def outcome(read, *arguments):
    try:
        return plain(read(*arguments))
    except ValueError:
        return "refused"


@pytest.mark.parametrize("seed", range(4))
def test_the_verdict_and_the_value_are_pydantics(seed):
    rng, verdicts = random.Random(seed), []
    for _ in range(40):
        case = generate(rng, rng.randint(1, 3), PYDANTICS)
        adapter, made = pydantic.TypeAdapter(case.twin), taking(case.kind)
        for value in (case.draw() for _ in range(15)):
            expected = outcome(adapter.validate_json, json.dumps(value))
            assert outcome(call, made, {"x": value}) == expected, (case.kind, value)
            assert outcome(as_output, case.kind, value) == expected, (case.kind, value)
            verdicts.append(expected == "refused")
    assert 0.2 < sum(verdicts) / len(verdicts) < 0.8
