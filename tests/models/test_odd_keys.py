"""A tool with keys that Claude refuses, through a whole run."""

import json
import re

import pytest

from meshflow import Agent, tool
from tests.models.wire import COMPATIBLE, ENDING, OPENING, TOKEN, block, item
from tests.support.server import Response, Server, delta

CALL = {
    "chat": lambda a: delta(tool_calls=[{"id": "c", "function": {"name": "f", "arguments": a}}]),
    "responses": lambda a: item(type="function_call", call_id="c", name="f", arguments=a),
    "messages": lambda a: block(
        0, {"type": "tool_use", "id": "c", "name": "f", "input": json.loads(a)}
    ),
}


async def given(**arguments):
    return arguments


async def typed(城市: str, größe: str):
    return {"城市": 城市, "größe": größe}


def keys_in(request):
    [spec] = request.json["tools"]
    spec = spec.get("function", spec)
    return list((spec.get("input_schema") or spec["parameters"])["properties"])


@pytest.mark.anyio
@pytest.mark.parametrize("protocol", COMPATIBLE)
@pytest.mark.parametrize(
    ("fn", "keys"), [(given, ["$top", "top", "filter[id]"]), (typed, ["城市", "größe"])]
)
async def test_only_the_provider_sees_aliases(protocol, fn, keys):
    def call(request):
        arguments = json.dumps({key: str(n) for n, key in enumerate(keys_in(request))})
        return Response([CALL[protocol](arguments), ENDING[protocol]])

    meant = {key: str(n) for n, key in enumerate(keys)}
    parameters = {"properties": {key: {} for key in keys}} if fn is given else None
    made = tool(fn, name="f", parameters=parameters, needs_approval=True)
    answer = Response([OPENING[protocol], TOKEN[protocol]("done"), ENDING[protocol]])
    with Server(call, answer) as server:
        agent = Agent("a", model=COMPATIBLE[protocol]("m", base_url=server.url), tools=[made])
        result = await agent.run("go", approve=lambda call: call.args == meant)
    assert result.messages[1].tool_calls[0].args == json.loads(result.messages[2].content) == meant
    first, second = server.requests
    history = str(second.json.get("messages") or second.json["input"])
    for key in keys_in(first):
        assert re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", key)
        assert key in history
