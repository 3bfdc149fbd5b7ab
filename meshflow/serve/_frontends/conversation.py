"""What every front end shares: a client's messages as a task and a history, and approvals' ids."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs
from starlette.exceptions import HTTPException

from meshflow._data.chunks import StreamChunk
from meshflow._data.citations import Citation, is_web_address
from meshflow._data.messages import Message
from meshflow._data.notes import MadeCall, note_of
from meshflow._data.pairing import NO_RESULT, paired
from meshflow._engine.job import Job
from meshflow._runs.inputs import Answer, Inputs
from meshflow._runs.view import SAID
from meshflow._util import checks
from meshflow.serve._frontends.front_end import job_with, reading
from meshflow.serve._web.files import Forgiven, require_whole


@attrs.frozen
class ClientMessage:
    """One of a client's messages. It is read, and may be refused, only if it will be used."""

    role: str
    read: Callable[[Forgiven], Sequence[Message]]
    call_id: str = ""
    """For the role `tool`."""


def task_position(messages: Sequence[ClientMessage]) -> int | None:
    return max((i for i, message in enumerate(messages) if message.role == "user"), default=None)


def job_from(
    messages: Sequence[ClientMessage], inputs: dict[str, Any] | None, *, answer_is_text: bool
) -> Job:
    """The last user message is the task. Those after it are a reply that is to be written again.

    The calls of that reply have been made, so the history gets notes of them.
    """
    last = task_position(messages)
    (task,) = [None] if last is None else messages[last].read(())
    if inputs is None and (task is None or _is_blank(task)):
        raise HTTPException(422, "`messages` needs a user message, and the last must not be blank")
    text, files = (None, []) if task is None else (task.content, list(task.files))
    with reading("messages"):
        require_whole((text, inputs), "")  # a text may hold a file too
    history = _history(messages[:last])
    if task is not None and last is not None and (notes := _notes(messages[last + 1 :])):
        history += [attrs.evolve(task, files=()), *notes]
    return Job(
        task=text, inputs=inputs, history=history, files=files, answer_is_text=answer_is_text
    )


def turn_from(
    messages: Sequence[ClientMessage],
    inputs: dict[str, Any] | None,
    *,
    answer_is_text: bool,
    **fields: Any,
) -> Job:
    """Only the last user message is read, since the thread has the rest. `fields` are the job's."""
    last = task_position(messages)
    new = [] if last is None else [messages[last]]
    with reading("messages"):
        if len(fields["message_key"]) > checks.MAX_ID:
            raise ValueError(f"a message's id must have at most {checks.MAX_ID} characters")
    fields["drops_reply"] &= bool(fields["message_key"])
    return job_with(job_from(new, inputs, answer_is_text=answer_is_text), **fields)


def _history(messages: Iterable[ClientMessage]) -> list[Message]:
    """Each call is followed by its result, wherever the client put it. Other roles are left out."""
    history: list[Message] = []
    unanswered: set[str] = set()
    for sent in messages:
        if sent.role in ("user", "assistant") or (
            sent.role == "tool" and sent.call_id in unanswered
        ):
            for message in sent.read(ValueError):
                calls = {call.id: call for call in message.tool_calls}
                unanswered.discard(message.call_id)
                unanswered.update(calls)
                if message.role == "tool" or not _is_blank(message):
                    history.append(attrs.evolve(message, tool_calls=calls.values()))
    return paired(history)


def _notes(messages: Iterable[ClientMessage]) -> list[Message]:
    said = _history(messages)
    results = {message.call_id: message for message in said if message.content != NO_RESULT}
    return [
        note_of(
            MadeCall(message.sender or "the assistant", call, results.get(call.id)), message.sender
        )
        for message in said
        for call in message.tool_calls
    ]


def _is_blank(message: Message) -> bool:
    return not (message.content.strip() or message.files or message.tool_calls)


def approval_id(run_id: str, call_id: str) -> str:
    return f"{run_id}:{call_id}"


def split_approval_id(text: str) -> tuple[str, str]:
    """Returns the ids of the run and of the call."""
    run_id, _, call_id = text.strip().partition(":")
    return run_id, call_id


def inputs_from(verdicts: Iterable[Answer]) -> Inputs:
    """Each of `verdicts` has an `approval_id` where its call's id belongs."""
    run_ids, inputs = set(), []
    for verdict in verdicts:
        run_id, call_id = split_approval_id(verdict.call_id)
        run_ids.add(run_id)
        inputs.append(attrs.evolve(verdict, call_id=call_id))
    if len(run_ids) != 1:
        raise HTTPException(422, "the answers in one request must all be to one run")
    return Inputs(run_ids.pop(), inputs)


def links_in(chunk: StreamChunk) -> list[Citation]:
    """Returns those citations of a `citation` or a `done` that a client may make links of."""
    stored = chunk.metadata.get("citations", ()) if chunk.is_done else [chunk.metadata]
    return [each for each in map(Citation.from_dict, stored) if is_web_address(each.url)]


def client_metadata(chunk: StreamChunk) -> dict[str, Any]:
    """Returns the metadata of a closing chunk or a `done`, as a chat client keeps it."""
    left_out = (
        "time",
        "outputs",
        "answered_by",
        "failure",
        *SAID,
        *["finish_reason"] * chunk.is_done,
    )
    kept = {key: value for key, value in chunk.metadata.items() if key not in left_out}
    if "citations" in kept:
        kept["citations"] = [each.to_dict() for each in links_in(chunk)]
    return kept
