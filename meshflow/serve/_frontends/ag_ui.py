"""Reading an AG-UI request."""

from __future__ import annotations

from functools import partial
from typing import Any

from ag_ui import core
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from meshflow._data.messages import Message, ToolCall
from meshflow.serve._frontends.ag_ui_events import Translator
from meshflow.serve._frontends.ag_ui_parts import read_content, upgrade_binary_parts
from meshflow.serve._frontends.conversation import (
    ClientMessage,
    answers_to,
    run_request,
    task_position,
    verdict_of,
)
from meshflow.serve._runs.responses import Renderer
from meshflow.serve._web.bodies import Answers, RunRequest
from meshflow.serve._web.files import with_notes


def begin(
    data: object, *, can_resume: bool = False, is_flow: bool = False
) -> tuple[RunRequest | Answers, Renderer]:
    """What a `RunAgentInput` asks for, and what makes the renderer of that run's events."""
    request = _validated(data)
    messages = [
        ClientMessage(each.role, partial(_read, index, each), getattr(each, "tool_call_id", ""))
        for index, each in enumerate(request.messages)
    ]
    wanted: RunRequest | Answers
    if can_resume and request.resume:
        wanted = answers_to(list(map(_answer, request.resume)), answer_is_text=False)
    else:
        wanted = run_request(messages, _inputs(request.forwarded_props), answer_is_text=False)
    return wanted, lambda view: Translator(request, task_position(messages), view, is_flow).render


def _answer(entry: core.ResumeEntry) -> tuple[str, object, object]:
    if entry.status == "cancelled":
        return entry.interrupt_id, False, None
    match verdict := entry.payload:
        case {"editedArgs": edited} if edited is not None:
            verdict = None  # which is refused: to run the call unchanged would be a surprise
        case {"approved": bool(approved), **rest}:
            verdict = verdict_of(approved, rest.get("reason"))
    return entry.interrupt_id, verdict, entry.payload


def _validated(data: object) -> core.RunAgentInput:
    if not isinstance(data, dict):
        raise HTTPException(422, "the body must be a JSON object")
    upgrade_binary_parts(data)
    try:
        return core.RunAgentInput.model_validate(data)
    except ValidationError as error:
        # Of a list with a bad part, the first complaint is only that it is not a string.
        faults = error.errors(include_url=False, include_input=False)
        fault = max(faults, key=lambda fault: len(fault["loc"]))
    steps = (step for step in fault["loc"] if "[" not in str(step))  # not the names of types
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)
    raise HTTPException(422, f"`{path.removeprefix('.')}`: {fault['msg']}")


def _inputs(props: object) -> dict[str, Any] | None:
    inputs = props.get("inputs") if isinstance(props, dict) else None
    if inputs is not None and not isinstance(inputs, dict):
        raise HTTPException(422, "`forwardedProps.inputs` must be an object")
    return inputs


def _read(index: int, message: core.Message) -> list[Message]:
    if message.role == "user":
        text, files = read_content(index, message.content)
        return [Message("user", text, files=files)]
    if message.role == "tool":
        return [_result(index, message)]
    assert message.role == "assistant"
    calls = [
        ToolCall(call.function.name, call.function.arguments, id=call.id)
        for call in message.tool_calls or ()
    ]
    return [Message("assistant", message.content or "", message.name or "", calls)]


def _result(index: int, message: core.ToolMessage) -> Message:
    text, files = read_content(index, message.content)
    text, metadata = text or message.error or "", message.metadata or {}
    if not files and isinstance(summaries := metadata.get("files"), list):
        text = with_notes(text, summaries)
    failed = bool(message.error or metadata.get("failed"))
    return Message("tool", text, call_id=message.tool_call_id, failed=failed, files=files)
