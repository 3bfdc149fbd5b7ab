"""The tool's definition, its results, and a waiting call as a form."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import jsonschema  # type: ignore[import-untyped]  # the mcp package needs it too
import pydantic
from mcp import types

from meshflow._data.messages import Message
from meshflow._data.notes import as_lines, is_note
from meshflow._data.results import FINISHED
from meshflow._data.verdicts import Approve, Deny
from meshflow._journal.rows import Question
from meshflow._nodes.agent import Agent
from meshflow._nodes.agent_loop import shape_of
from meshflow._nodes.crew.crew import Crew, inputs_of
from meshflow._nodes.node import Node
from meshflow._nodes.team import Team
from meshflow._runs.inputs import Answer
from meshflow._util.schemas.type_parts import parts_of
from meshflow._util.surrogates import fix_surrogates
from meshflow.serve._frontends.progress import answer_so_far, links_of, why_unanswered, wording_of
from meshflow.tools._base import tool_from

Json = dict[str, Any]

_APPROVAL = {
    "approve": {"type": "boolean", "title": "Approve", "default": True},
    "reason": {"type": "string", "title": "A reason to deny it"},
}


def tool_of(node: Node[Any]) -> types.Tool:
    spec = tool_from(node).spec
    parameters = spec.parameters
    if isinstance(node, Crew) and (names := inputs_of(node)):
        properties = {name: {"type": "string"} for name in names}
        parameters = {"type": "object", "properties": properties, "required": names}
    return types.Tool(
        name=spec.name,
        description=spec.description,
        input_schema=parameters,
        output_schema=_schema_of(_output_type(node)),
    )


def _schema_of(kind: Any) -> Json | None:
    """pydantic may write a value otherwise than it reads one, as with aliases and serializers."""
    if (shape := shape_of(kind)) is None:
        return None
    if not any(hasattr(part, "__pydantic_serializer__") for part in parts_of(kind)):
        return shape.schema
    with suppress(pydantic.PydanticUserError):
        written = pydantic.create_model("Output", value=(kind, ...)) if shape.is_wrapped else kind
        schema = pydantic.TypeAdapter(written).json_schema(by_alias=False, mode="serialization")
        return {"type": "object", **schema}
    return None


def _output_type(node: Node[Any]) -> object:
    """Returns the type of the node's `value`, if every answer is sure to have that."""
    if isinstance(node, Agent):
        return node.output_type
    if isinstance(node, Team) and node.on_error == "cancel":
        position = {"sequential": -1, "hierarchical": 0}.get(node.pattern)
        return None if position is None else _output_type(node.agents[position])
    return None


def result_of(summary: Mapping[str, Any], schema: Json | None) -> types.CallToolResult:
    """`summary` is that of a run which has ended. `schema` is the tool's `output_schema`."""
    if summary["status"] not in FINISHED:
        return failure(why_unanswered(summary), *_what_was_done(summary))
    texts = [summary["output"]]
    if reason := summary.get("finish_reason"):
        texts.append(f"[This answer is cut short, since its reply ended with {reason!r}]")
    if summary["status"] == "partial":
        texts.append("[A part of the work has failed, so this answer may be incomplete]")
    if links := dict.fromkeys(each["url"] for each in links_of(summary)):
        texts.append(as_lines(["[Sources]", *links]))
    structured = _structured(summary, schema)
    if schema is not None and structured is None:
        return failure("the run has an answer, but its JSON does not fit the schema", *texts)
    return types.CallToolResult(content=_content(texts), structured_content=structured)


def _structured(summary: Mapping[str, Any], schema: Json | None) -> Json | None:
    """Structured content is an object, so any other value goes under `value`, as for a model."""
    value = summary.get("value")
    forms = [value, {"value": value}]
    if schema is None:
        return next(each for each in forms if isinstance(each, dict)) if value is not None else None
    return next(filter(jsonschema.Draft202012Validator(schema).is_valid, forms), None)


def _what_was_done(summary: Mapping[str, Any]) -> list[str]:
    """The caller may try again, so it must know of the calls that the run has made."""
    said = summary["messages"]
    names = [call["name"] for message in said for call in message.get("tool_calls", ())]
    texts = [each["content"] for each in said if is_note(Message(each["role"], each["content"]))]
    if names:
        texts.append(f"[It had called {', '.join(dict.fromkeys(names))}, which may have acted]")
    return texts + [f"[Its answer so far]\n{text}" for text in [answer_so_far(summary)] if text]


def failure(*texts: str) -> types.CallToolResult:
    return types.CallToolResult(content=_content(list(texts)), is_error=True)


def _content(texts: list[str]) -> list[types.ContentBlock]:
    return [types.TextContent(text=fix_surrogates(text)) for text in texts]


def form_of(question: Question) -> types.ElicitRequest:
    schema: Json = {"type": "object", "properties": _APPROVAL}
    if question.is_ask:
        text = {"answer": {"type": "string", "title": "Answer"}}
        schema = _own_schema(question) or {**schema, "properties": text, "required": ["answer"]}
    words = fix_surrogates(wording_of(question))
    return types.ElicitRequest(
        params=types.ElicitRequestFormParams(message=words, requested_schema=schema)
    )


def _own_schema(question: Question) -> Json | None:
    """A question that another MCP server has asked comes with its form."""
    schema = None if question.on_client else question.call.args.get("schema")
    return schema if isinstance(schema, dict) else None


def answer_from(question: Question, result: types.ElicitResult) -> Answer:
    content, is_accepted = result.content or {}, result.action == "accept"
    if question.is_ask and is_accepted:
        value = content if _own_schema(question) else content.get("answer", True)
        return Answer(question.call_id, value)
    reason = str(content.get("reason") or "").strip()
    if is_accepted and content.get("approve", True) is True and not reason:
        return Answer(question.call_id, True, Approve())
    return Answer(question.call_id, False, Deny(reason))
