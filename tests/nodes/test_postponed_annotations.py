from __future__ import annotations

import dataclasses
import enum
import functools
import threading
import typing
from datetime import date
from typing import TYPE_CHECKING, Annotated, Literal, Optional, TypeVar

import pytest
from pydantic import Field

from meshflow import ToolContext, tool
from tests.support.typed import as_output, call

if TYPE_CHECKING:
    import database

    import meshflow  # noqa: F401


def logged(fn):
    @functools.wraps(fn)
    async def wrapper(*args, **kwargs):
        return await fn(*args, **kwargs)

    return wrapper


class Shop:
    class Size(enum.Enum):
        BIG = "big"

    def date(self):
        """Not what the annotation below means."""

    async def order(self, size: Size, on: date | None = None):
        return size

    @logged
    async def decorated(self, size: Size):
        return size

    @classmethod
    async def of_the_class(cls, size: Size):
        return size

    @staticmethod
    async def static(size: Size):
        return size

    async def __call__(self, size: Size):
        return size


class Branch(Shop):
    Size = int


@pytest.mark.parametrize(
    "fn",
    [
        *(Shop().order, Branch().order, Shop().decorated, Shop.of_the_class, Shop.static, Shop()),
        functools.partial(Shop().order, on=None),
    ],
)
def test_a_method_sees_the_names_of_its_class(fn):
    assert call(tool(fn), {"size": "big"}) is Shop.Size.BIG


def test_a_function_sees_its_closure():
    def make():
        Color = enum.Enum("Color", {"RED": "red"})

        async def paint(color: Color):
            return color is Color.RED

        return paint

    assert call(tool(make()), {"color": "red"}) is True


def test_local_classes_see_one_another_and_local_values():
    most = 2

    @dataclasses.dataclass
    class Line:
        count: Annotated[int, Field(le=most)]

    @dataclasses.dataclass
    class Order:
        lines: list[Line]
        before: Order | None = None

    @tool
    async def place(order: Order):
        return order

    data = {"lines": [{"count": 2}], "before": {"lines": []}}
    assert call(place, {"order": data}) == as_output(Order, data) == Order([Line(2)], Order([]))
    with pytest.raises(ValueError, match="less than or equal to 2"):
        call(place, {"order": {"lines": [{"count": 3}]}})


def test_an_unknown_name_is_refused_with_advice():
    def query(session: database.Session):
        pass

    with pytest.raises(TypeError, match=r"'database' is not defined; import or define it"):
        tool(query)


class OwnContext(ToolContext[str]):
    pass


class MyToolContext(enum.Enum):
    A = "a"


Alias = ToolContext[str]
GenericAlias = Optional[ToolContext[TypeVar("T")]]  # noqa: UP045


def annotated_with(annotation):
    async def f(x):
        return x

    f.__annotations__ = {"x": annotation}
    return tool(f)


@pytest.mark.parametrize(
    "annotation",
    [
        "Alias",
        "GenericAlias[database.Session]",
        "typing.Optional['ToolContext']",
        "None | ToolContext[database.Pool[int]]",
        "Annotated[ToolContext, 'a note']",
        "meshflow.ToolContext[str]",
        "ToolContext[threading.Lock | None]",
        ToolContext["Missing"],
        typing.Annotated[Alias | None, threading],
        "OwnContext",
    ],
)
def test_a_context_is_known_by_its_type(annotation):
    made = annotated_with(annotation)
    context = call(made, {})
    assert (made.spec.parameters["properties"], context.deps) == ({}, "deps")
    assert type(context) is (OwnContext if annotation == "OwnContext" else ToolContext)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (Annotated[str, "such as ToolContext"], "a"),
        ("Annotated[str, 'ToolContext']", "a"),
        (Literal["ToolContext"], "ToolContext"),
        ("Literal['ToolContext']", "ToolContext"),
        ("MyToolContext", MyToolContext.A),
    ],
)
def test_a_context_is_not_known_by_its_text(annotation, value):
    assert call(annotated_with(annotation), {"x": getattr(value, "value", value)}) == value
