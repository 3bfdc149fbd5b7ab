"""A model encodes all of a call's arguments as one JSON string."""

import json

import pytest

from meshflow import Message, ToolCall, tool
from tests.models.wire import COMPATIBLE, ENDING, PARSERS, block, body, item, parse
from tests.support.fakes import prompt_of, scripted
from tests.support.server import delta

OBJECT = '{"task": "é", "cents": 1.10}'
QUOTED = json.dumps(OBJECT)
CALL = {
    "chat": delta(tool_calls=[{"id": "c", "function": {"name": "f", "arguments": QUOTED}}]),
    "responses": item(type="function_call", call_id="c", name="f", arguments=QUOTED),
    "messages": block(0, {"type": "tool_use", "id": "c", "name": "f", "input": OBJECT}),
}


async def typed(task: str = "", cents: float = 0):
    return f"{task} {cents}"


@pytest.mark.anyio
@pytest.mark.parametrize("arguments", [QUOTED, f" {json.dumps(QUOTED)}\n"])
@pytest.mark.parametrize("parameters", [None, {}])
async def test_the_approver_the_tool_and_the_history_get_the_object(arguments, parameters):
    def approve(call):
        return call.arguments == OBJECT

    made = tool(typed, parameters=parameters, needs_approval=True)
    agent = scripted("a", ToolCall("typed", arguments), "done", tools=[made])
    result = await agent.run("go", approve=approve)
    assert result.messages[1].tool_calls[0].arguments == OBJECT
    assert result.messages[2].content == "é 1.1"


@pytest.mark.anyio
async def test_a_node_gets_its_task():
    member = scripted("b", "did it")
    await scripted("a", ToolCall("b", QUOTED), "done", tools=[member]).run("go")
    assert prompt_of(member) == "é"


@pytest.mark.anyio
@pytest.mark.parametrize("inner", ["Lisbon", "[1]", '{"task": ', "{} {}", '"'])
async def test_a_string_that_holds_no_object_is_refused_as_it_was_written(inner):
    agent = scripted("a", ToolCall("typed", json.dumps(inner)), "done", tools=[typed])
    _, asked, answered, _ = (await agent.run("go")).messages
    assert (asked.tool_calls[0].arguments, answered.failed) == (json.dumps(inner), True)


@pytest.mark.parametrize("protocol", COMPATIBLE)
def test_a_provider_is_sent_the_object_back(protocol):
    _, reply = parse(PARSERS[protocol]("p", frozenset()), CALL[protocol], ENDING[protocol])
    assert reply.tool_calls[0].arguments == OBJECT
    asked = Message("assistant", tool_calls=reply.tool_calls)
    sent = body(COMPATIBLE[protocol]("m"), asked, Message("tool", "ok", call_id="c"))
    assert "cents" in str(sent)


def test_a_stored_call_opens_as_it_was_saved():
    stored = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": QUOTED, "id": "c"}]}
    assert Message.from_dict(stored).tool_calls[0].arguments == QUOTED
