"""Request bodies fit the parameter types of the vendors' own SDKs, which only CI installs."""

import collections.abc
import functools
import importlib
import json
import types
import typing

import pytest
import typing_extensions

from meshflow import Agent, File, Message, WebSearch, tool
from tests.models import strict
from tests.models.test_files import IMAGE, PARTS, PDF, TABLE
from tests.models.wire import MODELS, body
from tests.support.server import Server

pytestmark = pytest.mark.anyio

TYPES = {
    "chat": "openai.types.chat.completion_create_params.CompletionCreateParamsStreaming",
    "responses": "openai.types.responses.response_create_params.ResponseCreateParamsStreaming",
    "messages": "anthropic.types.message_create_params.MessageCreateParamsStreaming",
}


def parameters(protocol):
    module, _, name = TYPES[protocol].rpartition(".")
    pytest.importorskip(module.partition(".")[0], reason="the vendors' SDKs are in no extra")
    return getattr(importlib.import_module(module), name)


@functools.cache
def fields_of(kind):
    return typing_extensions.get_type_hints(kind, include_extras=True)


def fits(value, kind):
    """Unlike pydantic, this refuses unknown keys, converts nothing and checks an `Iterable` now."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Required, typing.NotRequired, typing.Annotated):
        return fits(value, arguments[0])
    if origin in (typing.Union, types.UnionType):
        return any(fits(value, each) for each in arguments)
    if origin in (typing.Literal, typing_extensions.Literal):
        return any(type(value) is type(each) and value == each for each in arguments)
    if typing_extensions.is_typeddict(kind):
        fields = fields_of(kind)
        required = {name for name in fields if typing.get_origin(fields[name]) is typing.Required}
        return (
            isinstance(value, dict)
            and required <= value.keys() <= fields.keys()
            and all(fits(each, fields[name]) for name, each in value.items())
        )
    if origin is dict:
        return isinstance(value, dict) and all(fits(each, arguments[1]) for each in value.values())
    if origin in (list, collections.abc.Iterable, collections.abc.Sequence):
        return isinstance(value, list) and all(fits(each, arguments[0]) for each in value)
    return kind is object or type(value) is kind


async def bodies(protocol, choice, provider=None):
    """Those of a task with every kind of file, whose tool then returns files twice."""
    values = [IMAGE, ["Two", File(PDF.data, PDF.media_type, name="a.pdf"), TABLE, *PARTS[protocol]]]
    look = tool(lambda: values.pop(), name="look")
    replies = [
        lambda sent: strict.reply(sent, "", ["a", "b"]),
        lambda sent: strict.reply(sent, "1", []),
    ]
    with Server(*replies) as server:
        model = MODELS[protocol]("m", provider=provider, base_url=server.url, max_tokens=9)
        settings = {"tool_choice": choice, "parallel_tools": False, "instructions": "Look."}
        agent = Agent("a", model=model, tools=[look], **settings)
        await agent.run("Go", files=[*PARTS[protocol], TABLE])
    assert values == []
    return [request.json for request in server.requests]


@pytest.mark.parametrize("choice", [None, "required", "look"])
@pytest.mark.parametrize(
    ("protocol", "provider"),
    [("chat", None), ("chat", "openai"), ("responses", "openai"), ("messages", "anthropic")],
)
async def test_files_and_choices_fit(protocol, provider, choice):
    kind = parameters(protocol)
    task, results = await bodies(protocol, choice, provider)
    assert fits(task, kind) and fits(results, kind)


@pytest.mark.parametrize(
    ("protocol", "right", "wrong"),
    [
        ("chat", '"type": "image_url"', '"type": "input_image"'),
        ("chat", '"file_data"', '"data"'),
        ("chat", '"(1 file follows)"', json.dumps([PARTS["chat"][IMAGE]])),
        ("chat", '"function": {"name": "look"}', '"name": "look"'),
        ("chat", '"parallel_tool_calls": false', '"parallel_tool_calls": 0'),
        ("responses", '"detail": "auto"', '"detail": "best"'),
        ("responses", '"tool_choice": {"type": "function", ', '"tool_choice": {'),
        ("responses", '"file_url"', '"url"'),
        ("responses", '"output": [{"type": "input_image"', '"output": [{"type": "image"'),
        ("responses", '"name": "look"}', '"function": {"name": "look"}}'),
        ("messages", '"image/png"', '"image/tiff"'),
        ("messages", '"type": "document"', '"type": "image"'),
        ("messages", '"type": "tool", ', '"type": "any", '),
        ("messages", '"disable_parallel_tool_use"', '"parallel_tool_calls"'),
    ],
)
async def test_a_body_with_one_mistake_does_not_fit(protocol, right, wrong):
    kind = parameters(protocol)
    text = next(t for t in map(json.dumps, await bodies(protocol, "look")) if right in t)
    assert fits(json.loads(text), kind)
    assert not fits(json.loads(text.replace(right, wrong, 1)), kind)


@pytest.mark.parametrize("level", ["none", "max"])
@pytest.mark.parametrize(
    ("protocol", "name"),
    [
        ("chat", "gpt-5.4"),
        ("responses", "gpt-5.6"),
        ("messages", "claude-haiku-4-5"),
        ("messages", "claude-sonnet-5-5"),
    ],
)
def test_reasoning_and_searches_fit(protocol, name, level):
    search = None if protocol == "chat" else WebSearch(2, ["a.test"])
    sent = body(MODELS[protocol](name), Message("user", "Hi"), reasoning=level, web_search=search)
    assert fits(sent, parameters(protocol))
