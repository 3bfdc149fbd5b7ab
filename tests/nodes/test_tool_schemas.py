import inspect
from typing import Annotated, Literal

import msgspec
import pydantic
import pytest

from meshflow import Agent, ToolCall, ToolContext, tool

GOOGLE = """Look it up.

Args:
    city (str): Where,
        by name.
    days: How many.

Returns:
    Words.
"""
SPHINX = """Look it up.

:param str city: Where,
    by name.
:param days: How many.
:returns: Words.
"""
NUMPY = """Look it up.

Parameters
----------
city : str
    Where,
    by name.
days
    How many.
"""


@pytest.mark.parametrize("docstring", [GOOGLE, SPHINX, NUMPY], ids=["google", "sphinx", "numpy"])
def test_a_schema_comes_from_the_signature_and_the_docstring(docstring):
    def weather(
        ctx: ToolContext,
        city: "str",
        days: Annotated[int, msgspec.Meta(ge=1)] = 1,
        unit: Annotated[Literal["C", "F"], "The scale."] = "C",
    ):
        return city

    weather.__doc__ = inspect.cleandoc(docstring)
    made = tool(weather)
    assert (made.spec.name, made.spec.description) == ("weather", "Look it up.")
    assert made.spec.parameters == {
        "type": "object",
        "properties": {
            "city": {"type": "string", "description": "Where, by name."},
            "days": {"type": "integer", "minimum": 1, "description": "How many.", "default": 1},
            "unit": {
                "type": "string",
                "enum": ["C", "F"],
                "description": "The scale.",
                "default": "C",
            },
        },
        "required": ["city"],
        "additionalProperties": False,
    }
    assert made(None, "Oslo") == "Oslo"


def test_names_that_providers_would_refuse_stay_distinct():
    names = {tool(Agent(name)).spec.name for name in ("研究", "写作", "x" * 70, "x" * 71)}
    assert len(names) == 4


def test_a_context_is_hidden_however_it_is_written():
    def optional(ctx: ToolContext | None = None):
        pass

    def unresolvable(ctx: "ToolContext[Missing]") -> "Missing":  # noqa: F821
        pass

    for fn in (optional, unresolvable):
        assert tool(fn).spec.parameters["properties"] == {}


def test_pydantics_fields_are_honoured():
    def page(size: pydantic.PositiveInt, start: int = pydantic.Field(5, description="From.")):
        pass

    made = tool(page)
    assert made.spec.parameters["properties"]["start"]["description"] == "From."
    with pytest.raises(ValueError, match="greater than 0"):
        made.prepare(ToolCall("page", {"size": -1}))


def test_what_needs_approval_is_read_strictly():
    def pay(cents: int):
        pass

    with pytest.raises(ValueError, match="Expected `int`, got `str`"):
        tool(pay, needs_approval=True).prepare(ToolCall("pay", {"cents": "1"}))
