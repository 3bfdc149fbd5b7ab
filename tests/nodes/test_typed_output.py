import dataclasses
import json
import re
from typing import Annotated, Literal, TypedDict

import attrs
import msgspec
import pydantic
import pytest

from meshflow import Agent, Crew, OutputError, Task, Team, ToolCall, tool
from meshflow.models import Reply
from tests.support.fakes import prompt_of, scripted
from tests.support.grammar import collect
from tests.support.typed import as_argument, as_output

pytestmark = pytest.mark.anyio


@dataclasses.dataclass
class Data:
    n: int


@attrs.define
class Attrs:
    n: int


class Struct(msgspec.Struct):
    n: int


class Typed(TypedDict):
    n: int


class Leaf(pydantic.BaseModel):
    n: int = pydantic.Field(ge=0)


class Tree(pydantic.BaseModel):
    leaf: Leaf
    more: list["Tree"] = []


@pytest.mark.parametrize("kind", [Data, Attrs, Struct, Typed, Leaf])
async def test_every_kind_of_class_serves_as_output_and_as_parameter(kind):
    def double(item: kind):
        assert item == kind(n=1)
        return [item, item]

    call = ToolCall("double", {"item": {"n": 1}})
    agent = scripted("a", call, '{"n": 2}', tools=[double], output_type=kind)
    result = await agent.run("go")
    assert (result.value, result.messages[2].content) == (kind(n=2), '[{"n":1},{"n":1}]')
    assert agent.model.requests[0].output_schema["properties"]["n"]["type"] == "integer"


@pytest.mark.parametrize(
    ("kind", "reply", "value"),
    [
        (Data, '\ufeffHere:\r\n```JSON\r\n{"n": 1}\r\n```\r\nEnjoy!', Data(1)),
        (Data, '<think>{"n": 0}?</think>\n{"n": 1}', Data(1)),
        (dict[str, str], '{"value": "```py\\n```"}', {"value": "```py\n```"}),
        (list[int], '{"value": [1]}', [1]),
        (list[int], "[1]", [1]),
        (list[int], '{"note": "x", "value": [1]}', [1]),
        (Data, 'Sure: ```json\n{"n": 1}\n```\nUse it so:\n```py\nf()\n```', Data(1)),
        (Literal["yes", "no"], '{"value": "no"}', "no"),
        (Data | None, '{"value": null}', None),
        (Data, '```json\n{"n": 0}\n```\nHm.</think>\n{"n": 1}', Data(1)),
        (Data, 'Maybe {"n": "a\n</think>{"n": 1}', Data(1)),
        (Data, 'First {"n": 0}, or rather {"n": 1}. Not {"m": 2}.', Data(1)),
        (Data, 'Here it is: {"n": 1}', Data(1)),
        (Data, 'For x in [0, 1) :-{ it\'s 5" wide, so {"n": 1}', Data(1)),
        (Data, '```jsonc\n{\n  // a "note }\n  "n": 1, /* ] */\n}\n```', Data(1)),
        (Data, '```json\n{"n": \n```\nSorry:\n```json\n{"n": 1}\n```', Data(1)),
        (dict[str, str], 'So: {"a": "</think> // {,}"}', {"a": "</think> // {,}"}),
        (list[int], '{"value": [5, 6]}, as in [1].\n[2] Smith\n- [ ] check', [5, 6]),
        (list[int], "Here it is: [5].", [5]),
        (int, "<think>2?</think>\n```json\n3\n```", 3),
        (Literal["[1, 2]"], '"[1, 2]"', "[1, 2]"),
        (Annotated[int, ["unhashable"]], "3", 3),
        (str, "just text", "just text"),
        (Tree, '{"leaf": {"n": 1}}', Tree(leaf=Leaf(n=1))),
        (list[Tree], '{"value": [{"leaf": {"n": 1}}]}', [Tree(leaf=Leaf(n=1))]),
    ],
)
async def test_a_reply_is_read_as_models_really_write_it(kind, reply, value):
    agent = scripted("a", reply, output_type=kind)
    assert (await agent.run("go")).value == value
    if (schema := agent.model.requests[0].output_schema) is not None:
        assert schema["type"] == "object"
        references = re.findall(r'"#/\$defs/(.*?)"', json.dumps(schema))
        assert set(references) == set(schema.get("$defs", ()))


@pytest.mark.parametrize(
    "reply",
    [
        '{"wrong": {"n": 1}}',
        '[{"n": 1}, {"n": 2}]',
        'Here: {"items": [{"n": 1}, {"n": 2',
        '{"n": 0} or rather {"n": 1',
        '{"a": 1}, "b": {"n": 1}}',
        '{"a": [1}, "b": {"n": 1}}',
        '{wrong: {"n": 1}',
        '{"a": "one\n} {"n": 1} two"}',
        '<think>Maybe {"n": 1}',
        '{"n": 1}</think>I cannot say.',
    ],
)
async def test_no_fragment_or_draft_passes_for_the_answer(reply):
    with pytest.raises(OutputError):
        await scripted("a", reply, output_type=Data, output_retries=0).run("go")


@pytest.mark.parametrize("piece", ["[", '{"a":', '["', r"[\"</think>", "[/*", " ", "[1,", "`"])
async def test_a_long_reply_of_openings_is_refused(piece):
    # At this length, a search that began again at each opening would outlast the test's timeout.
    reply = piece * (200_000 // len(piece))
    with pytest.raises(OutputError):
        await scripted("a", reply, output_type=Data, output_retries=0).run("go")


@pytest.mark.parametrize(
    ("kind", "advice"),
    [
        ({"type": "object"}, "not a JSON Schema.*TypedDict"),
        ([Data], "list\\[int\\]"),
        ("int", "str"),
    ],
)
def test_an_output_type_that_is_no_type_is_refused_with_advice(kind, advice):
    with pytest.raises(TypeError, match=advice):
        Agent("a", output_type=kind)


async def test_a_misfit_is_taken_back_and_the_model_is_told_why():
    agent = scripted("a", '{"n": -1}', '{"n": 1}', output_type=Leaf)
    stream = Team([agent]).stream("go")
    (reset,) = [chunk for chunk in await collect(stream) if chunk.kind == "reset"]
    assert (reset.content, "does not fit" in reset.metadata["reason"]) == ("", True)
    assert "greater than or equal to 0" in prompt_of(agent)
    assert (stream.result.value, stream.result.outputs) == (Leaf(n=1), {"a": '{"n": 1}'})
    assert (stream.result.status, stream.result.usage.requests) == ("completed", 2)


async def test_retries_are_bounded_and_the_error_names_the_cause():
    cut = ['{"n": ', Reply(finish_reason="length")]
    agent = scripted("a", "no", "[" * 100_000, cut, "unused", output_type=Data, output_retries=2)
    with pytest.raises(OutputError, match="a, cut off at the token limit, does not fit"):
        await agent.run("go")
    assert len(agent.model.requests) == 3


async def test_a_stream_of_strings_raises_where_it_would_have_to_take_text_back():
    agent = scripted("a", "no", '{"n": 1}', output_type=Data)
    with pytest.raises(OutputError):
        _ = [token async for token in agent.stream("go")]
    assert len(agent.model.requests) == 1


async def test_a_task_has_an_output_type_whatever_node_does_it():
    agent, member = scripted("a", '{"n": 1}', "plain"), scripted("b", "oops", '{"n": 2}')
    tasks = [
        Task("typed", agent=agent, output_type=Data),
        Task("untyped", agent=agent),
        Task("by a team", agent=Team([member]), output_type=Struct),
    ]
    result = await Crew(tasks).kickoff()
    assert [output.value for output in result.task_outputs] == [Data(1), None, Struct(2)]
    assert result.value == Struct(2)
    with pytest.raises(OutputError):
        await Crew([Task("x", agent=Team([scripted("c", "a", "b")]), output_type=Data)]).kickoff()


async def test_only_the_last_thousand_values_are_tried():
    def replying(misfits):
        return scripted(
            "a", ['{"n": 1}' + ' not {"m": 0}' * misfits], output_type=Data, output_retries=0
        )

    assert (await replying(999).run("go")).value == Data(1)
    with pytest.raises(OutputError):
        await replying(1000).run("go")


class Custom(pydantic.BaseModel):
    model_config = {"json_schema_extra": {"description": "Mine."}}
    leaf: Leaf

    @pydantic.model_validator(mode="before")
    @classmethod
    def singular(cls, data):
        return {"leaf": data["leaves"]}


async def test_a_models_own_schema_and_parser_are_used():
    agent = scripted("a", '{"leaves": {"n": -1}}', '{"leaves": {"n": 2}}', output_type=Custom)
    assert (await agent.run("go")).value.leaf.n == 2
    assert agent.model.requests[0].output_schema["description"] == "Mine."


@dataclasses.dataclass
class Loose:
    n: int | None = None


@pytest.mark.parametrize(
    ("kind", "reply", "value"),
    [
        (list[str], '```json\n{"value": ["a"]}\n```\nUse `result["value"]`.', ["a"]),
        (list[str], '["a"]\nUse `result["value"]`.', ["a"]),
        (list[int], '{"value": [10]}\n\nSource: [1]', [10]),
        (list[int], '{"value": [10]} as shown in [3, 4].', [10]),
        (list[int], 'Draft: {"value": [1]}\n```json\n[2]\n```', [2]),
        (Loose, '{"n": 1}\nThe schema is {"type": "object"}.', Loose(1)),
        (dict[str, int], '{"a": 1}\nOr rather: {"b": 2}', {"b": 2}),
    ],
)
async def test_what_fits_by_chance_in_a_closing_remark_is_not_the_answer(kind, reply, value):
    assert (await scripted("a", reply, output_type=kind).run("go")).value == value


@pytest.mark.parametrize(
    "reply",
    ["Draft: {\"n\": 1}\nFinal: {'n': 2}", '{"n": 1} No: {"n": 2,, }', 'Ok. <think>{"n": 1}'],
)
async def test_a_draft_does_not_stand_in_for_an_answer_that_is_broken_or_missing(reply):
    assert (await scripted("a", reply, '{"n": 2}', output_type=Data).run("go")).value == Data(2)


@dataclasses.dataclass
class Invoice:
    title: str | None = None
    due_days: int | None = None
    part: Loose | None = None


class Bill(pydantic.BaseModel):
    title: str | None = None
    due_days: Annotated[int | None, pydantic.BeforeValidator(lambda days: days)] = None
    part: Loose | None = None


@pytest.mark.parametrize("kind", [Invoice, Bill])
@pytest.mark.parametrize(
    ("data", "stray"),
    [
        ({"invoice": {"due_days": 1}}, "invoice"),
        ({"deadline": 1}, "deadline"),
        ({"title": "Invoice", "type": "object", "properties": {"due_days": 1}}, "properties"),
        ({"title": "x", "terms": [{"due_days": 1}]}, "terms"),
        ({"title": "x", "Due Days": 1}, "Due Days"),
        ({"part": {"loose": {"n": 1}}}, "loose"),
    ],
)
async def test_data_under_a_wrong_key_is_asked_for_again(kind, data, stray):
    agent = scripted("a", json.dumps(data), '{"due_days": 1}', output_type=kind)
    assert (await agent.run("go")).value == kind(due_days=1)
    assert f"no field `{stray}`" in prompt_of(agent)
    with pytest.raises(ValueError, match=f"no field `{stray}`"):
        as_argument(list[kind], [data])


class Aliased(pydantic.BaseModel, populate_by_name=True):
    due_days: int | None = pydantic.Field(None, alias="dueDays")
    total: int | None = pydantic.Field(None, validation_alias=pydantic.AliasChoices("total", "sum"))


class Reshaping(pydantic.BaseModel):
    n: int | None = None

    @pydantic.model_validator(mode="before")
    @classmethod
    def unwrapped(cls, data):
        return data.get("data", data)


@pytest.mark.parametrize(
    ("kind", "data", "value"),
    [
        (Invoice, {}, Invoice()),
        (Invoice, {"title": "x", "remark": {"by": "me"}}, Invoice("x")),
        (Aliased, {"due_days": 1}, Aliased(dueDays=1)),
        (Aliased, {"sum": 1}, Aliased(total=1)),
        (Reshaping, {"data": {"n": 1}}, Reshaping(n=1)),
        (Loose | dict[str, str], {"n": "x"}, {"n": "x"}),
    ],
)
def test_keys_that_the_type_reads_or_that_only_add_to_it_are_accepted(kind, data, value):
    assert as_output(kind, data) == as_argument(kind, data) == value


@pytest.mark.parametrize(
    ("kind", "reply"),
    [
        (Data, 'Draft: {"n": 1} Final: {"n": "many"}'),
        (Data, 'Draft: {"n": 1} Final: {"result": {"n": 2}}'),
        (Data, 'Draft: {"n": 1} Final: [{"N": 2}]'),
        (Data, "Draft: {\"n\": 1} Final: {'why': 'so', 'n': 2}"),
        (Data, '{"n": 1}\nOr rather:\n```json\n{"count": 2}\n```'),
        (Loose, 'Draft: {"n": 1} Final: {"loose": {"n": 2}}'),
        (dict[str, int], 'Draft: {"a": 1} Final: {"b": "x"}'),
        (list[int], 'Draft: {"value": [1]} Final: {"value": ["x"]}'),
        (list[int], '{"value": [1]}\n["x"]'),
        (list[int], '[1, 2]\nFinal: [1, "x"]'),
        (list[int], 'Draft: {"value": [1]} Final: [1, "x"]'),
        (list[int], 'Draft: {"value": [1]} Final: [1, 2]'),
        (list[str], """Draft: ["a"]. **Final:** ['a', 'b']"""),
        (Invoice, 'Draft: {"due_days": 1}\nFinal: {"term": "three"}'),
        (Invoice, '{"title": null, "invoice": {"title": "a"}}'),
        (Invoice, '{"title": "a", "data": {"invoice": {"due_days": 3}}}'),
        (list[Data], 'Draft: {"value": [{"n": 1}]} Final: [{"n": "x"}]'),
    ],
)
async def test_a_draft_does_not_stand_in_for_an_answer_that_does_not_fit(kind, reply):
    with pytest.raises(OutputError):
        await scripted("a", reply, output_type=kind, output_retries=0).run("go")


class Camel(pydantic.BaseModel):
    due_days: int | None = pydantic.Field(None, alias="dueDays")


@pytest.mark.parametrize(
    ("kind", "value"), [(Camel, Camel(dueDays=3)), (list[Camel], [Camel(dueDays=3)])]
)
async def test_a_final_tools_result_keeps_an_optional_field_that_has_an_alias(kind, value):
    final = tool(lambda: value, name="f", final=True)
    agent = scripted("a", ToolCall("f"), tools=[final], output_type=kind)
    assert (await agent.run("go")).value == value


async def test_a_bare_list_that_is_followed_by_another_is_asked_for_again():
    agent = scripted("a", "[1, 2]\nOr rather: [1, 3]", '{"value": [1, 3]}', output_type=list[int])
    assert (await agent.run("go")).value == [1, 3]
    assert "more than one value" in prompt_of(agent)
