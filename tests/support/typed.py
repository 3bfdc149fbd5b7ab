"""Putting a value through a type, as a tool's argument and as an agent's output."""

import json

from meshflow import ToolCall, tool
from meshflow._util.schemas.output_shape import output_shape
from meshflow.tools._base import CallSite, ToolContext


def taking(kind, **settings):
    async def f(x):
        return x

    f.__annotations__ = {"x": kind}
    return tool(f, **settings)


def call(made, arguments):
    """What an async tool that never waits returns. Raises `ValueError` for bad arguments."""
    action = made.prepare(ToolCall("f", arguments))
    try:
        action(CallSite(ToolContext("deps"), None, None)).send(None)
    except StopIteration as ended:
        return ended.value
    raise AssertionError("the tool waited")


def as_argument(kind, value):
    return call(taking(kind), {"x": value})


def as_output(kind, value):
    shape = output_shape(kind)
    is_wrapped = shape.schema.get("title") == "Output"
    return shape.read(json.dumps({"value": value} if is_wrapped else value))
