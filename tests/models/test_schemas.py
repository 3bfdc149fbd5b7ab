"""How tools' and outputs' schemas reach each provider."""

import copy
import dataclasses
from typing import Any

import pydantic
import pytest

from meshflow import Agent
from meshflow.models import AnthropicMessages, OpenAIChat, OpenAIResponses, ToolSpec
from meshflow.models._wire import schemas
from tests.models.wire import COMPATIBLE, ENDING, OPENING, TOKEN, body
from tests.support.server import Response, Server, refusal

FIELDS = {"chat": "response_format", "responses": "text", "messages": "output_config"}


class Part(pydantic.BaseModel):
    minimum: int = pydantic.Field(ge=1, description="How many.")


class Whole(pydantic.BaseModel):
    part: Part = pydantic.Field(description="The part.")
    others: list[Part] | None


class Tree(pydantic.BaseModel):
    children: list["Tree"]


def holding(kind, default=...):
    return pydantic.create_model("Holder", field=(kind, default)).model_json_schema()


def test_hosted_providers_get_closed_objects_with_constraints_as_prose():
    schema = Whole.model_json_schema()
    original = copy.deepcopy(schema)
    chat = body(OpenAIChat("m"), output_schema=schema)["response_format"]["json_schema"]
    responses = body(OpenAIResponses("m"), output_schema=schema)["text"]["format"]
    messages = body(AnthropicMessages("m"), output_schema=schema)["output_config"]["format"]
    assert chat["strict"] is responses["strict"] is True
    for sent in (chat["schema"], responses["schema"], messages["schema"]):
        assert (
            sent["additionalProperties"] is sent["$defs"]["Part"]["additionalProperties"] is False
        )
        assert sent["properties"]["part"] == {"$ref": "#/$defs/Part"}
        field = sent["$defs"]["Part"]["properties"]["minimum"]
        assert field.keys() == {"title", "type", "description"}
        assert field["description"] == 'How many. {"minimum": 1}'
    assert schema == original


@pytest.mark.parametrize("kind", [dict[str, int], dict, Any, list, tuple[int, str], Tree])
def test_a_schema_is_never_narrowed_so_as_to_forbid_a_valid_answer(kind):
    schema = holding(kind)
    assert "output_config" not in body(AnthropicMessages("m"), output_schema=schema)
    assert "strict" not in body(OpenAIResponses("m"), output_schema=schema)["text"]["format"]


def test_an_optional_field_stays_optional():
    schema = holding(int, 3)
    sent = body(AnthropicMessages("m"), output_schema=schema)["output_config"]["format"]["schema"]
    assert sent["required"] == []
    sent = body(OpenAIResponses("m"), output_schema=schema)["text"]["format"]
    assert sent == {"type": "json_schema", "name": "output", "schema": schema}


def test_every_array_says_what_its_items_are():
    pair = schemas.explicit(holding(tuple[int, str]))["properties"]["field"]
    assert pair["items"] == {"anyOf": [{"type": "integer"}, {"type": "string"}]}
    bare = {"type": "object", "properties": {"items": {"type": "array"}}}
    assert schemas.explicit(bare)["properties"] == {"items": {"type": "array", "items": {}}}


@pytest.mark.parametrize("protocol", COMPATIBLE)
def test_beside_tools_a_schema_goes_only_where_it_leaves_them_usable(protocol):
    schema, field = Part.model_json_schema(), FIELDS[protocol]
    both = {"output_schema": schema, "tools": (ToolSpec("f", "", schema),)}
    local = COMPATIBLE[protocol]("m", base_url="http://127.0.0.1")
    assert field in body(COMPATIBLE[protocol]("m"), **both)
    assert field in body(local, output_schema=schema)
    assert field not in body(local, **both)


def test_setting_the_effort_does_not_cost_the_schema():
    model = AnthropicMessages("m", extra_body={"output_config": {"effort": "low"}})
    sent = body(model, output_schema=Part.model_json_schema())
    assert sent["output_config"].keys() == {"effort", "format"}


@pytest.mark.anyio
@pytest.mark.parametrize("protocol", COMPATIBLE)
async def test_a_server_that_refuses_schemas_is_asked_without_from_then_on(protocol):
    point, field = dataclasses.make_dataclass("Point", [("x", int)]), FIELDS[protocol]
    refused = refusal(400, f"{'text.format' if field == 'text' else field} is not supported")
    reply = Response([OPENING[protocol], TOKEN[protocol]('{"x": 1}'), ENDING[protocol]])
    with Server(refused, reply) as server:
        agent = Agent("a", model=COMPATIBLE[protocol]("m", base_url=server.url), output_type=point)
        assert [(await agent.run("Hi")).value for _ in range(2)] == [point(1)] * 2
    assert [field in request.json for request in server.requests] == [True, False, False]


@pytest.mark.anyio
@pytest.mark.parametrize(
    "cause",
    [
        "Schemas contains too many optional parameters (25).",
        "Schema is too complex for compilation.",
        "The compiled grammar is too large.",
    ],
)
async def test_a_schema_that_is_too_much_is_left_out_but_others_are_still_sent(cause):
    wide = dataclasses.make_dataclass("Wide", [(f"f{n}", int, 0) for n in range(25)])
    narrow = dataclasses.make_dataclass("Narrow", [("x", int, 0)])
    reply = Response([OPENING["messages"], TOKEN["messages"]("{}"), ENDING["messages"]])
    with Server(refusal(400, cause), reply) as server:
        model = AnthropicMessages("m", base_url=server.url)
        for kind in (wide, wide, narrow):
            assert (await Agent("a", model=model, output_type=kind).run("Hi")).value == kind()
    assert ["output_config" in each.json for each in server.requests] == [True, False, False, True]
