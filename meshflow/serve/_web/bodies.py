"""Reading what a client sends. Every refusal names its cause."""

from __future__ import annotations

from contextlib import aclosing
from typing import Any

import attrs
import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

from meshflow._data.chunks import StreamChunk
from meshflow._data.messages import Message
from meshflow._engine.stream import Stream
from meshflow._nodes.crew.crew import Crew, missing_inputs
from meshflow._nodes.node import Node
from meshflow._nodes.options import RunOptions


async def read_json(request: Request, limit: int) -> Any:
    too_large = HTTPException(413, f"the body is larger than {limit:,} bytes")
    if (declared := whole_number(request.headers.get("content-length", ""))) and declared > limit:
        raise too_large
    body = bytearray()
    try:
        async with aclosing(request.stream()) as parts:
            async for part in parts:
                body += part
                if len(body) > limit:
                    raise too_large
        data = msgspec.json.decode(body.decode("utf-8-sig"))
    except (ValueError, msgspec.DecodeError, RecursionError, ClientDisconnect) as error:
        raise HTTPException(400, f"the body is not JSON: {error}") from None
    # A form on another site can send anything but this.
    media_type = request.headers.get("content-type", "").partition(";")[0]
    if media_type.strip().lower() != "application/json":
        raise HTTPException(415, "the Content-Type must be application/json")
    return data


def whole_number(text: str) -> int | None:
    text = text.strip()
    return int(text) if text.isascii() and text.isdigit() and len(text) < 19 else None


class _Body(msgspec.Struct, forbid_unknown_fields=True):
    task: str | None = None
    inputs: dict[str, Any] | None = None
    history: list[dict[str, Any]] | None = None
    background: bool = False


@attrs.frozen
class RunRequest:
    """What a client asks of a node."""

    task: str | None
    history: list[Message]
    inputs: dict[str, Any] | None = None
    background: bool = attrs.field(default=False, kw_only=True)

    @classmethod
    def from_json(cls, data: object) -> RunRequest:
        try:
            body = msgspec.convert(data, _Body)
        except msgspec.ValidationError as error:
            raise HTTPException(422, str(error)) from None
        history = [_message(index, item) for index, item in enumerate(body.history or ())]
        return cls(body.task, history, body.inputs, background=body.background)

    def open(self, node: Node[Any], options: RunOptions) -> Stream[StreamChunk]:
        options.setdefault("history", self.history)
        if isinstance(node, Crew):
            inputs = ({} if self.task is None else {"task": self.task}) | (self.inputs or {})
            if missing := missing_inputs(node, inputs):
                raise HTTPException(422, f"`inputs` lacks {missing}")
            return node.kickoff_stream(inputs, **options)
        if self.inputs is not None:
            raise HTTPException(422, "`inputs` is for a Crew; send `task`")
        if self.task is None or not self.task.strip():
            raise HTTPException(422, "`task` is required, and must not be blank")
        return node.stream_chunks(self.task, **options)


def _message(index: int, data: dict[str, Any]) -> Message:
    try:
        message = Message.from_dict(data)
    except (TypeError, ValueError, RecursionError) as error:
        raise HTTPException(422, f"`history[{index}]`: {error}") from None
    if message.role == "system":
        raise HTTPException(422, f"`history[{index}]`: a client cannot send a system message")
    return message
