"""Steering an agent's tools: final, description, parameters, tool_choice and parallel_tools."""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import anyio
import pydantic
import pytest

from meshflow import MeshflowError, OutputError, Team, ToolCall, ToolContext, ToolError, tool
from meshflow.middleware import Middleware, Redact
from tests.support.fakes import echo, scripted
from tests.support.grammar import collect

pytestmark = pytest.mark.anyio


@tool(final=True)
async def say(text: str):
    if text == "fail":
        raise ToolError("no")
    return text


def saying(text):
    return ToolCall("say", {"text": text})


async def test_a_final_result_is_the_answer_and_costs_no_request():
    agent = scripted("a", ["Hm. ", saying("Booked.")], tools=[say], max_steps=1)
    stream = agent.stream_chunks("go")
    chunks, result = await collect(stream), stream.result
    assert [chunk.content for chunk in chunks if chunk.is_token] == ["Hm. ", "Booked."]
    assert (result.output, result.finish_reason, result.usage.requests) == ("Booked.", "stop", 1)
    assert [message.role for message in result.messages] == [
        "user",
        "assistant",
        "tool",
        "assistant",
    ]


async def test_the_first_final_call_that_succeeds_stands_once_all_have_finished():
    finished = anyio.Event()

    @tool(final=True)
    async def slow():
        await finished.wait()
        return "slow"

    async def other():
        await anyio.wait_all_tasks_blocked()
        finished.set()

    calls = [saying("fail"), ToolCall("slow"), saying("quick"), ToolCall("other")]
    result = await scripted("a", calls, tools=[say, slow, other]).run("go")
    assert result.output == "slow"
    assert [m.failed for m in result.messages if m.role == "tool"] == [True, False, False, False]


async def test_a_failed_final_call_goes_back_to_the_model_while_it_has_steps():
    assert (await scripted("a", saying("fail"), "Sorry", tools=[say]).run("go")).output == "Sorry"
    with pytest.raises(MeshflowError, match="max_steps=1"):
        await scripted("a", saying("fail"), "Sorry", tools=[say], max_steps=1).run("go")


@dataclass
class Seat:
    row: int


@dataclass
class Reading:
    value: int


class Guest(pydantic.BaseModel):
    first_name: str = pydantic.Field(alias="firstName")


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (Seat, Seat(3)),
        (list[int], [1]),
        (int, 3),
        (Literal["yes", "no"], "no"),
        (int | str, "42"),
        (str | None, 'use {"value": "x"} here'),
        (Reading | None, Reading(1)),
        (Guest, Guest(firstName="Ann")),
    ],
)
async def test_a_final_result_is_read_as_the_output_type(kind, value):
    pick = tool(lambda: value, name="pick", final=True)
    agent = scripted("a", ToolCall("pick"), tools=[pick], output_type=kind)
    assert (await agent.run("go")).value == value


async def test_a_final_result_is_not_searched_for_a_value_unless_a_model_wrote_it():
    text = "Error: none of [1, 2] found"
    for source, value in [(lambda task: text, [3]), (scripted("b", text), [1, 2])]:
        tools, call = [tool(source, name="pick", final=True)], ToolCall("pick", {"task": "x"})
        agent = scripted("a", call, "[3]", tools=tools, output_type=list[int])
        assert (await agent.run("go")).value == value


async def test_a_final_value_cannot_pass_by_middleware_that_changed_its_text():
    pick = tool(lambda: Guest(firstName="Ann"), name="pick", final=True)
    agent = scripted("a", ToolCall("pick"), tools=[pick], output_type=Guest, output_retries=0)
    result = await agent.run("go", middleware=[Redact("Ann")])
    assert result.value == Guest(firstName="[redacted]")


async def test_a_final_result_that_is_refused_goes_back_to_the_model():
    def short(ctx, number):
        if number > 9:
            raise OutputError("too large")

    replies = [saying("many"), saying("10"), saying("9")]
    agent = scripted("a", *replies, tools=[say], output_type=int, validate=short, output_retries=2)
    result = await agent.run("go")
    assert (result.value, result.outputs["a"], result.usage.requests) == (9, "9", 3)


async def test_middleware_sees_a_final_result_as_a_reply():
    seen = []

    class Note(Middleware):
        async def model(self, ctx, request, emit, proceed):
            seen.append((ctx.reply_number, ctx.is_final_result, request.messages[-1].content))
            return await proceed(request, emit)

    await scripted("a", saying("Hi"), tools=[say], middleware=[Note()]).run("go")
    assert seen == [(1, False, "go"), (2, True, "Hi")]


async def test_a_node_may_be_a_final_tool_with_a_description_of_its_own():
    expert = tool(echo("expert"), final=True, description="Knows best.")
    agent = scripted("a", ToolCall("expert", {"task": "Why?"}), tools=[expert])
    assert (await agent.run("go")).output == "Why?"
    assert agent.model.requests[0].tools[0].description == "Knows best."


SCHEMA = {"type": "object", "properties": {"row-id": {"type": "integer"}}, "required": ["row-id"]}


def query(ctx: ToolContext, table, user, **filters: "Unknown"):  # noqa: F821
    """Look something up."""
    return [ctx.deps, table, user, filters]


@pytest.mark.parametrize(
    ("arguments", "result"),
    [
        ({"table": "t", "row-id": "7"}, '[1,"t","ada",{"row-id":"7"}]'),
        ({}, "missing a required argument: 'table'"),
        ({"table": "t", "ctx": 2}, "unexpected keyword argument 'ctx'"),
        ({"table": "t", "user": "root"}, "unexpected keyword argument 'user'"),
        ("[1]", "must be a JSON object"),
    ],
)
async def test_arguments_for_a_given_schema_arrive_as_keywords(arguments, result):
    made = tool(partial(query, user="ada"), parameters=SCHEMA)
    agent = scripted("a", ToolCall("query", arguments), "Done", tools=[made])
    assert result in (await agent.run("go", deps=1)).messages[2].content
    (spec,) = agent.model.requests[0].tools
    assert (spec.description, spec.parameters) == ("Look something up.", SCHEMA)


@pytest.mark.parametrize(
    ("fn", "schema"), [(query, {"type": "string"}), (query, Seat), (echo("b"), SCHEMA)]
)
async def test_parameters_must_be_an_objects_schema_for_a_function(fn, schema):
    with pytest.raises(TypeError, match="parameters"):
        tool(fn, parameters=schema)


@pytest.mark.parametrize(
    ("given", "sent"), [(" Required ", "required"), ("SAY", "say"), ("the helper", "the_helper")]
)
async def test_tool_choice_holds_for_the_first_request_only(given, sent):
    agent = scripted("a", saying("fail"), "Hi", tools=[say], tool_choice=given)
    await Team([agent, echo("the helper")], "hierarchical").run("go")
    assert [request.tool_choice for request in agent.model.requests] == [sent, None]


@pytest.mark.parametrize(("tools", "cause"), [([], "no tools"), ([say], "one of say; not 'auto'")])
async def test_a_tool_choice_that_names_no_tool_fails_before_the_request(tools, cause):
    agent = scripted("a", "Hi", tools=tools, tool_choice="auto")
    with pytest.raises(ValueError, match=cause):
        await agent.run("go")
    assert not agent.model.requests


async def test_without_parallel_tools_calls_run_in_order_and_a_failure_stops_the_rest():
    log = []

    async def step(n: int):
        log.append(n)
        await anyio.wait_all_tasks_blocked()
        log.append(-n)
        return 1 / (3 - n)

    calls = [ToolCall("step", {"n": n}) for n in range(1, 5)]
    agent = scripted("a", calls, tools=[step], parallel_tools=False)
    stream = agent.stream_chunks("go")
    await collect(stream)
    assert log == [1, -1, 2, -2, 3, -3]
    assert stream.result.messages[-1].content == "cancelled before it started"
    assert agent.model.requests[0].parallel_tools is False
