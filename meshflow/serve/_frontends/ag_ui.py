"""Reading an AG-UI request."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ag_ui import core
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from meshflow._data.chunks import StreamChunk
from meshflow._data.messages import Message, ToolCall
from meshflow._data.pairing import paired
from meshflow._engine.stream import Stream
from meshflow.serve._frontends.ag_ui_events import Translator
from meshflow.serve._frontends.ag_ui_parts import read_content, upgrade_binary_parts
from meshflow.serve._runs.runner import Render
from meshflow.serve._web.bodies import RunRequest
from meshflow.serve._web.files import with_notes


def begin(data: object) -> tuple[RunRequest, Callable[[Stream[StreamChunk]], Render]]:
    """What a `RunAgentInput` asks for, and what makes the renderer of that run's events."""
    request = _validated(data)
    messages, inputs = request.messages, _inputs(request.forwarded_props)
    said = {i: message.content for i, message in enumerate(messages) if message.role == "user"}
    last = max(said, default=None)
    task, files = (None, []) if last is None else read_content(last, said[last])
    if inputs is None and not (files or (task and task.strip())):
        raise HTTPException(422, "`messages` needs a user message, and the last must not be blank")
    wanted = RunRequest(task, _history(messages[:last]), inputs, files=files)
    return wanted, lambda stream: Translator(request, last, stream).render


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


def _history(messages: Sequence[core.Message]) -> list[Message]:
    """Each call is followed by its result, wherever the client put it. Other roles are left out."""
    history: list[Message] = []
    unanswered: set[str] = set()
    for index, message in enumerate(messages):
        if message.role == "user":
            text, files = read_content(index, message.content)
            if text.strip() or files:
                history.append(Message("user", text, files=files))
        elif message.role == "assistant" and (message.content or message.tool_calls):
            calls = {
                call.id: ToolCall(call.function.name, call.function.arguments, id=call.id)
                for call in message.tool_calls or ()
            }.values()
            history.append(Message("assistant", message.content or "", message.name or "", calls))
            unanswered.update(call.id for call in calls)
        elif message.role == "tool" and message.tool_call_id in unanswered:
            unanswered.remove(message.tool_call_id)  # a stray result is not even checked
            history.append(_result(index, message))
    return paired(history)


def _result(index: int, message: core.ToolMessage) -> Message:
    text, files = read_content(index, message.content)
    text, metadata = text or message.error or "", message.metadata or {}
    if not files and isinstance(summaries := metadata.get("files"), list):
        text = with_notes(text, summaries)
    failed = bool(message.error or metadata.get("failed"))
    return Message("tool", text, call_id=message.tool_call_id, failed=failed, files=files)
