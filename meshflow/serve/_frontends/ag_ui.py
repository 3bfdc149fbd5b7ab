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
from meshflow.serve._runs.runner import Render
from meshflow.serve._web.bodies import RunRequest


def begin(data: object) -> tuple[RunRequest, Callable[[Stream[StreamChunk]], Render]]:
    """What a `RunAgentInput` asks for, and what makes the renderer of that run's events."""
    request = _validated(data)
    messages, inputs = request.messages, _inputs(request.forwarded_props)
    last = max((i for i, message in enumerate(messages) if message.role == "user"), default=None)
    task = None if last is None else _text(last, messages[last].content)
    if inputs is None and not (task and task.strip()):
        raise HTTPException(422, "`messages` needs a user message, and the last must not be blank")
    wanted = RunRequest(task, _history(messages[:last]), inputs)
    return wanted, lambda stream: Translator(request, stream).render


def _validated(data: object) -> core.RunAgentInput:
    if not isinstance(data, dict):
        raise HTTPException(422, "the body must be a JSON object")
    try:
        return core.RunAgentInput.model_validate(data)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in first["loc"])
    raise HTTPException(422, f"`{path.removeprefix('.')}`: {first['msg']}")


def _inputs(props: object) -> dict[str, Any] | None:
    inputs = props.get("inputs") if isinstance(props, dict) else None
    if inputs is not None and not isinstance(inputs, dict):
        raise HTTPException(422, "`forwardedProps.inputs` must be an object")
    return inputs


def _text(index: int, content: Any) -> str:
    if isinstance(content, str):
        return content
    for part in content:
        if part.type != "text":
            raise HTTPException(422, f"`messages[{index}].content` must be text, not {part.type}")
    return "\n".join(part.text for part in content)


def _history(messages: Sequence[core.Message]) -> list[Message]:
    """Each call is followed by its result, wherever the client put it. Other roles are left out."""
    history: list[Message] = []
    unanswered: set[str] = set()
    for index, message in enumerate(messages):
        if message.role == "user":
            if (text := _text(index, message.content)).strip():
                history.append(Message("user", text))
        elif message.role == "assistant" and (message.content or message.tool_calls):
            calls = {
                call.id: ToolCall(call.function.name, call.function.arguments, id=call.id)
                for call in message.tool_calls or ()
            }.values()
            history.append(Message("assistant", message.content or "", message.name or "", calls))
            unanswered.update(call.id for call in calls)
        elif message.role == "tool" and message.tool_call_id in unanswered:
            unanswered.remove(message.tool_call_id)  # a stray result is not even checked
            text = _text(index, message.content) or message.error or ""
            failed = bool(message.error or (message.metadata or {}).get("failed"))
            history.append(Message("tool", text, call_id=message.tool_call_id, failed=failed))
    return paired(history)
