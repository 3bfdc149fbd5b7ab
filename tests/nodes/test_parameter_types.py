"""Types as people write them, as a tool's parameters and as outputs."""

import dataclasses
import enum
import json
import re
import subprocess
import sys
from datetime import UTC, date, datetime, time
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Generic, Literal, NamedTuple, NewType, NotRequired, TypedDict, TypeVar
from uuid import UUID

import annotated_types
import attrs
import msgspec
import pydantic
import pytest
from pydantic import BaseModel, BeforeValidator, Field, HttpUrl
from pydantic_core import core_schema
from typing_extensions import TypeAliasType

from meshflow import Agent, tool
from tests.support.typed import as_argument, as_output, call, taking

T = TypeVar("T")
Small = Annotated[int, Field(le=100)]
MetaSmall = Annotated[int, msgspec.Meta(le=100)]
both_ways = pytest.mark.parametrize("read", [as_argument, as_output])


def holders(kind):
    """A class of each sort, whose one field `n` is of `kind`."""
    return [
        dataclasses.make_dataclass("Data", [("n", kind)]),
        attrs.make_class("Attrs", {"n": attrs.field(type=kind)}),
        msgspec.defstruct("Struct", [("n", kind)]),
        TypedDict("Typed", {"n": kind}),
    ]


def schema_for(kind):
    return taking(kind).spec.parameters


class Model(BaseModel):
    n: Small


@pydantic.dataclasses.dataclass
class Checked:
    n: int

    @pydantic.field_validator("n")
    @classmethod
    def small(cls, n):
        if n > 100:
            raise ValueError("less than 100, please")
        return n


@dataclasses.dataclass
class FieldAsDefault:
    n: int = Field(1, le=100)


class StructWithField(msgspec.Struct):
    n: int = Field(1, le=100)


@dataclasses.dataclass
class Box(Generic[T]):
    n: T


@attrs.define
class AttrsBox(Generic[T]):
    n: T


@attrs.define
class SmallBox(AttrsBox[Small]):
    pass


class Percent(int):
    @classmethod
    def __get_pydantic_core_schema__(cls, source, handler):
        return core_schema.int_schema(le=100)


@both_ways
@pytest.mark.parametrize(
    "kind",
    [
        *holders(Small),
        *holders(Annotated[int, annotated_types.Le(100)]),
        holders(NewType("New", Small))[0],
        holders(TypeAliasType("Alias", Small | None))[0],
        holders(Percent)[0],
        *(Model, Checked, FieldAsDefault, StructWithField, Box[Small], AttrsBox[Small], SmallBox),
    ],
)
def test_pydantics_constraints_hold_in_every_sort_of_class(kind, read):
    assert read(kind, {"n": "7"}) == kind(n=7)
    assert read(dict[str, list[kind]], {"a": [{"n": 7}]}) == {"a": [kind(n=7)]}
    with pytest.raises(ValueError, match=r"less than.*100.*n`"):
        read(kind, {"n": 9999})


class Cat(msgspec.Struct, tag=True, rename="camel", forbid_unknown_fields=True):
    full_name: Annotated[str, msgspec.Meta(pattern="^(?!x)")]
    kittens: "list[Cat]" = []
    nickname: str | msgspec.UnsetType = msgspec.UNSET


class Dog(msgspec.Struct, tag=True):
    owner: Model


class Pair(NamedTuple):
    left: MetaSmall
    right: Small = 1


@attrs.define
class Counted:
    _count: int = attrs.field(validator=attrs.validators.le(100))
    tags: list[str] = attrs.Factory(list)


@dataclasses.dataclass
class Mixture:
    pets: list[Cat | Dog] = dataclasses.field(default_factory=list)
    pair: Pair | None = None
    counted: Counted | None = None
    at: Annotated[datetime, msgspec.Meta(tz=True)] | None = None


@both_ways
def test_msgspecs_and_attrss_classes_mix_with_pydantics(read):
    kitten = {"type": "Cat", "fullName": "b"}
    pets = [{**kitten, "kittens": [kitten]}, {"type": "Dog", "owner": {"n": 1}, "more": 1}]
    made = read(Mixture, {"pets": pets, "pair": [2], "counted": {"_count": 3}, "more": 1})
    assert made == Mixture([Cat("b", [Cat("b")]), Dog(Model(n=1))], Pair(2, 1), Counted(3))
    for wrong, cause in [
        ({"pets": [{**kitten, "fullName": "x"}]}, r"pattern.*`\$.*pets\[0\].fullName`"),
        ({"pets": [{**kitten, "kittens": [{**kitten, "more": 1}]}]}, "Extra inputs"),
        ({"pair": [101]}, "100"),
        ({"pair": [1, 101]}, "100"),
        ({"counted": {"_count": 101}}, "100"),
        ({"at": "2027-03-04T15:00"}, "time zone"),
    ]:
        with pytest.raises(ValueError, match=cause):
            read(Mixture, wrong)


def test_parameters_of_both_libraries_stand_side_by_side_under_any_names():
    @tool
    async def f(schema: Model, json: MetaSmall, model_config: Cat, _x: Small = 1, key: str = "sk"):
        return schema, json, model_config, _x, key

    good = {"schema": {"n": 1}, "json": 2, "model_config": {"type": "Cat", "fullName": "a"}}
    assert call(f, good | {"_x": 3}) == (Model(n=1), 2, Cat("a"), 3, "sk")
    assert list(f.spec.parameters["properties"]) == [*good, "_x", "key"]
    assert f.spec.parameters["properties"]["json"]["maximum"] == 100
    assert "default" not in f.spec.parameters["properties"]["key"]
    for name in ("json", "_x", "unknown"):
        with pytest.raises(ValueError, match=f"at `\\$.{name}`"):
            call(f, good | {name: 101})


@dataclasses.dataclass
class Card:
    number: str


@dataclasses.dataclass
class Bank:
    iban: str


@both_ways
def test_what_msgspec_refuses_goes_to_pydantic(read):
    assert read(Card | Bank, {"iban": "x"}) == Bank("x")
    assert read(str | Path, "a") == "a"
    assert read(HttpUrl, "https://example.test") == HttpUrl("https://example.test/")
    with pytest.raises(ValueError, match="URL"):
        read(HttpUrl, "nowhere")


def test_pydantics_complaints_are_short_and_say_where():
    with pytest.raises(ValueError) as caught:
        as_argument(list[Card | Bank], [{}] * 50)
    assert str(caught.value).startswith("Field required - at `$.x[0].number`; ")
    assert str(caught.value).endswith("; and 95 more") and "http" not in str(caught.value)


class IgnoresMeta(BaseModel):
    n: MetaSmall


@attrs.define
class IgnoresValidator:
    n: int
    check = pydantic.field_validator("n")(classmethod(lambda cls, n: n))


@pytest.mark.parametrize(
    ("kind", "advice"),
    [
        (list[IgnoresMeta], "use pydantic.Field"),
        (IgnoresValidator, "put the validator in Annotated"),
        (Annotated[datetime, annotated_types.Timezone(None)], "NaiveDatetime"),
    ],
)
def test_a_constraint_that_would_be_ignored_is_refused_at_once(kind, advice):
    with pytest.raises(TypeError, match=advice):
        taking(kind)
    with pytest.raises(TypeError, match=advice):
        Agent("a", output_type=kind)


def test_pydantic_is_loaded_only_if_needed_and_missed_by_name():
    program = """
import dataclasses, datetime, sys, typing, annotated_types, meshflow
def f(ctx: meshflow.ToolContext, at: datetime.datetime): pass
meshflow.Agent("a", tools=[f], output_type=list[int])
assert "pydantic" not in sys.modules
sys.modules["pydantic"] = None
for kind in (typing.Annotated[int, annotated_types.Le(1)], list[int] | set[int]):
    try:
        meshflow.Agent("a", output_type=dataclasses.make_dataclass("D", [("n", kind)]))
    except TypeError as error:
        print(error)
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "or use msgspec.Meta" in printed and "if pydantic is installed" in printed


def by_pydantic(kind):
    return Annotated[kind, Field(description="Read by pydantic.")]


either_library = pytest.mark.parametrize("by", [lambda kind: kind, by_pydantic])


@both_ways
@either_library
@pytest.mark.parametrize("digits", ["20270304", 20270304, 1.5e9, "86400", "-1.5"])
def test_digits_are_never_read_as_seconds(read, by, digits):
    for kind, value in [
        (datetime, digits),
        (date, digits),
        (time | None, digits),
        (list[datetime | None], [None, digits]),
        (tuple[int, datetime], [1, digits]),
        (dict[datetime, int], {str(digits): 1}),
        *((holder, {"n": digits}) for holder in holders(datetime)[2:]),
    ]:
        with pytest.raises(ValueError, match="Expected ISO 8601"):
            read(by(kind), value)


@both_ways
@either_library
def test_a_time_may_leave_out_its_seconds(read, by):
    assert read(by(datetime), "2027-03-04T15:00") == datetime(2027, 3, 4, 15)
    assert read(by(list[datetime]), ["2027-03-04 15:00Z"]) == [datetime(2027, 3, 4, 15, tzinfo=UTC)]
    kinds = tuple[time, str, int]
    assert read(by(kinds), ["15:00", "15:00", "3"]) == (time(15), "15:00", 3)


def test_digits_go_to_whatever_else_takes_them():
    class Dated(BaseModel):
        kind: Literal["dated"]
        at: datetime

    class Numbered(BaseModel):
        kind: Literal["numbered"]
        at: int

    compact = BeforeValidator(lambda text: datetime.strptime(text, "%Y%m%d"))
    assert as_argument(Annotated[datetime, compact], "20270304") == datetime(2027, 3, 4)
    assert (
        as_argument(datetime | int, "20270304") == as_argument(datetime | int, 20270304) == 20270304
    )
    assert as_argument(str | date, "20270304") == "20270304"
    assert as_argument(Dated | Numbered, {"kind": "numbered", "at": 5}).at == 5
    for kind, value in [
        (datetime | str, "20270304"),
        (datetime | int, 1.5e9),
        (Dated | Numbered, {"kind": "dated", "at": 5}),
        (Annotated[datetime, BeforeValidator(str.strip)], "20270304"),
    ]:
        with pytest.raises(ValueError, match="Expected ISO 8601"):
            as_argument(kind, value)


class Booking(BaseModel, populate_by_name=True):
    start: datetime = Field(alias="startAt")
    nights: int = 0


class Checked(BaseModel):
    at: Annotated[datetime, pydantic.WrapValidator(lambda v, read: read(v).replace(tzinfo=UTC))]


@dataclasses.dataclass(slots=True)
class Hidden:
    at: Annotated[time, pydantic.WithJsonSchema({"type": "string"})]


@both_ways
@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Booking, {"start": "20270304"}),
        (Booking, {"start": 20270304}),
        (list[Checked], [{"at": "20270304"}]),
        (Hidden, {"at": 930}),
    ],
)
def test_digits_are_not_read_as_seconds_where_the_schema_does_not_lead(read, kind, value):
    with pytest.raises(ValueError, match=r"Expected ISO 8601.*\.(start|at)`"):
        read(kind, value)


@both_ways
def test_digits_are_left_to_code_that_reads_them_itself_and_it_runs_once(read):
    def compact(texts):
        calls.append(texts)
        return [datetime.strptime(text, "%Y%m%d") for text in texts]

    calls = []
    days = Annotated[list[datetime], BeforeValidator(compact)]
    assert (read(days, ["20270304"]), len(calls)) == ([datetime(2027, 3, 4)], 1)
    stamp = Annotated[datetime, BeforeValidator(lambda n: datetime.fromtimestamp(n, UTC))]
    assert read(stamp, 86400) == datetime(1970, 1, 2, tzinfo=UTC)
    assert read(Booking, {"start": "1970-01-01T00:00:00", "nights": "0"}).nights == 0
    for note in (
        Field(json_schema_extra={"format": "time"}),
        msgspec.Meta(extra_json_schema={"format": "time"}),
    ):
        assert read(list[Annotated[str, note]], ["0930", "09:30"]) == ["0930", "09:30"]


def test_forgiving_one_slip_leaves_an_explicit_null_elsewhere():
    class Patch(BaseModel):
        note: str | None = None

    patch, ids, stars = as_argument(
        tuple[Patch, list[int], Literal[1, 2]], [{"note": None}, "[1]", "2"]
    )
    assert (patch.model_fields_set, ids, stars) == ({"note"}, [1], 2)


def test_a_decimal_keeps_its_digits_beside_a_date_that_is_mended():
    arguments = '{"x": ["15:00", 0.12345678901234567890123]}'
    assert call(taking(tuple[time, Decimal]), arguments)[1] == Decimal("0.12345678901234567890123")


@either_library
def test_a_schema_states_formats(by):
    schema = schema_for(by(tuple[datetime, list[date], time | int | None, UUID]))
    formats = re.findall(r'"format": "(.*?)"', json.dumps(schema))
    assert formats == ["date-time", "date", "time", "uuid"]


class Thought(TypedDict):
    reasoning: str
    note: NotRequired[str]
    answer: int


@dataclasses.dataclass(kw_only=True)
class Essay:
    title: str = ""
    thoughts: list[Thought] | None
    body: str


@either_library
def test_fields_keep_their_declared_order(by):
    definitions = schema_for(by(Essay))["$defs"]
    assert {
        name: (list(each["properties"]), each["required"]) for name, each in definitions.items()
    } == {
        "Essay": (["title", "thoughts", "body"], ["thoughts", "body"]),
        "Thought": (["reasoning", "note", "answer"], ["reasoning", "answer"]),
    }


@either_library
def test_every_choice_has_a_type(by):
    level = enum.IntEnum("Level", ["LOW", "HIGH"])
    schema = schema_for(by(tuple[Literal["a"], Literal[1, 2], Literal["a", None], list[level]]))
    one, two, optional, _ = schema["properties"]["x"]["prefixItems"]
    assert (one["type"], two["type"], schema["$defs"]["Level"]["type"]) == (
        "string",
        "integer",
        "integer",
    )
    assert set(optional["type"]) == {"string", "null"}


@dataclasses.dataclass
class Filter:
    ids: list[int]
    limit: int = None


@either_library
@pytest.mark.parametrize(
    ("arguments", "got"),
    [
        ({"ids": "[1, 2]"}, {"ids": [1, 2]}),
        ({"where": '{"ids": "[1]", "limit": null}'}, {"where": Filter([1])}),
        ({"ids": "[1]", "text": "[1]"}, {"ids": [1], "text": "[1]"}),
        ({"text": None, "ids": None}, {}),
        ("null", {}),
    ],
)
def test_the_usual_slips_are_forgiven_unless_the_call_needs_approval(by, arguments, got):
    async def f(ids: by(list[int]) = None, where: Filter | None = None, text: str = None):  # noqa: RUF013
        return {name: value for name, value in locals().items() if value is not None}

    assert call(tool(f), arguments) == got
    with pytest.raises(ValueError):
        call(tool(f, needs_approval=True), arguments)


@either_library
def test_no_other_slip_is_forgiven(by):
    async def f(ids: by(list[int]), limit: int = 5):
        pass

    for arguments in ["null", {"ids": "1, 2"}, {"ids": '["a"]'}, {"ids": [], "limit": None}]:
        with pytest.raises(ValueError, match=r"ids|limit"):
            call(tool(f), arguments)


@either_library
def test_approval_needs_exact_types_but_still_takes_dates(by):
    guarded = taking(by(tuple[int, Box[datetime]]), needs_approval=True)
    at = {"n": "2027-03-04T15:00"}
    assert call(guarded, {"x": [3, at]}) == (3, Box(datetime(2027, 3, 4, 15)))
    with pytest.raises(ValueError, match=r"x\[0\]"):
        call(guarded, {"x": ["3", at]})
