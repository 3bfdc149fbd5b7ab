"""Reading what a client sends. Every refusal names its cause."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

import attrs
import msgspec
from starlette.exceptions import HTTPException

from meshflow._data.chunks import StreamChunk
from meshflow._data.files import File, UnusableFile, checked_files
from meshflow._data.messages import Message
from meshflow._engine.job import Job
from meshflow._nodes.crew.crew import Crew, missing_inputs
from meshflow._nodes.node import Node
from meshflow._nodes.options import RunOptions
from meshflow.serve._web.files import TooLarge, client_file, history_message

T = TypeVar("T")

Tally = Callable[[str, list[StreamChunk]], Mapping[str, int] | None]
"""How much of a run's saved stream the client's own messages have, if they tell."""


def whole_number(text: str) -> int | None:
    text = text.strip()
    return int(text) if text.isascii() and text.isdigit() and len(text) < 19 else None


@contextmanager
def reading(field: str) -> Iterator[None]:
    """Refuse the request if the block finds fault with `field`."""
    try:
        yield
    except (TypeError, ValueError, RecursionError) as error:
        raise HTTPException(
            413 if isinstance(error, TooLarge) else 422, f"`{field}`: {error}"
        ) from None


def converted(data: object, shape: type[T]) -> T:
    try:
        return msgspec.convert(data, shape)
    except msgspec.ValidationError as error:
        raise HTTPException(422, str(error)) from None


class _Body(msgspec.Struct, forbid_unknown_fields=True):
    task: str | None = None
    inputs: dict[str, Any] | None = None
    history: list[dict[str, Any]] | None = None
    files: list[Any] | None = None
    background: bool = False


class _AnswerBody(msgspec.Struct, forbid_unknown_fields=True):
    call_id: str
    answer: Any


def read_job(data: object) -> tuple[Job, bool]:
    """Returns the job, and whether it is for the background."""
    body = converted(data, _Body)
    history = [_message(index, item) for index, item in enumerate(body.history or ())]
    files = [_file(index, item) for index, item in enumerate(body.files or ())]
    return Job(task=body.task, inputs=body.inputs, history=history, files=files), body.background


def completed(job: Job, node: Node[Any], options: RunOptions) -> Job:
    """The server's own history replaces the client's, and its files come first."""
    task, inputs = job.task, job.inputs
    if isinstance(node, Crew):
        inputs = {**({} if task is None else {"task": task}), **(inputs or {})}
        if missing := missing_inputs(node, inputs):
            raise HTTPException(422, f"`inputs` lacks {missing}")
        inputs = {key: str(value) for key, value in inputs.items()}
    elif inputs is not None:
        raise HTTPException(422, "`inputs` is for a Crew; send `task`")
    elif not ((task := task or "").strip() or job.files):
        raise HTTPException(422, "without `files`, `task` is required, and must not be blank")
    files = (*checked_files(options.get("files", ())), *job.files)
    history, timeout = options.get("history", job.history), options.get("timeout")
    return attrs.evolve(
        job, task=task, inputs=inputs, history=history, files=files, timeout=timeout
    )


@attrs.frozen
class Answer:
    """A client's verdict. What it means may depend on the kind of call, which the journal knows."""

    call_id: str
    for_tool: object
    for_question: object


@attrs.frozen
class Answers:
    """What a client sends to a run that waits."""

    run_id: str
    answers: list[Answer]
    answer_is_text: bool = attrs.field(default=False, kw_only=True)
    tally: Tally = attrs.field(default=lambda run_id, chunks: None, kw_only=True)
    must_end_well: bool = attrs.field(default=False, kw_only=True)
    """After an error or a refusal, the client would wait for its calls for ever."""
    then: Callable[[], Job] | None = attrs.field(default=None, kw_only=True)
    """Given if a new message came too. Call it once the rest of the run has been rendered."""
    message_id: str = attrs.field(default="", kw_only=True)
    gives_up: bool = attrs.field(default=False, kw_only=True)
    """The client has dismissed the calls, and has answered none."""

    @classmethod
    def from_json(cls, run_id: str, data: object) -> Answers:
        body = converted(data, _AnswerBody)
        return cls(run_id, [Answer(body.call_id.strip(), body.answer, body.answer)])


def _file(index: int, data: object) -> File:
    with reading(f"files[{index}]"):
        return client_file(data)


def _message(index: int, data: dict[str, Any]) -> Message:
    with reading(f"history[{index}]"):
        message = history_message(data, UnusableFile)
        if message.role == "system":
            raise ValueError("a client cannot send a system message")
    return message
