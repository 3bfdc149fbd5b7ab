"""The AG-UI protocol. This module reads a request, and `events` renders the response."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import attrs
import msgspec
from ag_ui import core
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from meshflow._data.chunks import StreamChunk
from meshflow._data.files import File
from meshflow._data.messages import Message, ToolCall, ToolSpec
from meshflow._data.verdicts import Approve, Deny
from meshflow._engine.job import Job
from meshflow._journal.encoding import digest
from meshflow._runs.inputs import Answer, Inputs
from meshflow._runs.seen import tally
from meshflow._runs.view import Render, RunView
from meshflow._util.json_values import require_shallow
from meshflow.serve._frontends.ag_ui.call_ids import answer_id, client_call_id, short_id
from meshflow.serve._frontends.ag_ui.events import Translator
from meshflow.serve._frontends.conversation import (
    ClientMessage,
    inputs_from,
    job_from,
    split_approval_id,
    task_position,
    turn_from,
)
from meshflow.serve._frontends.front_end import FrontEnd, Results, converted, reading
from meshflow.serve._web.files import Forgiven, client_file, read_or_note, user_content, with_notes
from meshflow.tools._function import declared_tool

MAX_CLIENT_TOOLS = 128


class _Options(msgspec.Struct):
    background: bool = False
    when_busy: str = "queue"


class AgUi(FrontEnd):
    path = "/ag-ui"

    def read(self, body: object) -> Job | Inputs | Results:
        request = _validated(body)
        if self.can_pause and (results := _results(request.messages)):
            return Results(list(results.values()), partial(self._read, body, request, results))
        return self._read(body, request, {}, [])

    def _read(
        self,
        body: object,
        request: core.RunAgentInput,
        results: dict[int, Answer],
        awaited: list[Answer],
    ) -> Job | Inputs:
        messages, inputs = _as_sent(request.messages), partial(_inputs, request.forwarded_props)
        position = task_position(messages)
        self._translator = Translator(request, position)
        options = _options(body, request.forwarded_props, self.has_threads)
        tools = _declared(request.tools or (), self.takes_tools) if self.can_pause else ()

        def job_of(known: list[ClientMessage]) -> Job:
            if not self.has_threads:
                job = job_from(known, inputs(), answer_is_text=False)
                return attrs.evolve(job, is_background=options.background, client_tools=tools)
            return turn_from(
                known,
                inputs(),
                answer_is_text=False,
                is_background=options.background,
                client_tools=tools,
                thread=request.thread_id,
                when_busy=options.when_busy,
                message_key="" if position is None else request.messages[position].id,
                drops_reply=True,  # the protocol says nothing else of a message that is run again
            )

        resume = request.resume or []
        verdicts = list(map(_verdict, resume)) if self.can_pause else []
        given = awaited or _repeated(request.messages, results, self.has_threads)
        runs = {split_approval_id(each.call_id)[0] for each in verdicts or given[-1:]}
        given = [*verdicts, *(r for r in given if split_approval_id(r.call_id)[0] in runs)]
        if not given:
            return job_of(messages)
        sent = inputs_from(given)
        is_late = not verdicts and request.messages[-1].role != "user"
        asked = {client_call_id(sent.run_id, verdict.call_id) for verdict in sent.verdicts}
        asked_at = next((i for i, m in enumerate(request.messages) if asked & _call_ids(m)), None)
        start = task_position(messages[:asked_at])

        def has(run_id: str, chunks: list[StreamChunk]) -> Counter[str] | None:
            if run_id != sent.run_id:
                return _tally(run_id, request.messages[position:], chunks)
            own = request.messages[start:]
            if is_late and position != start:  # the text of the turns since is not this run's
                own = list(itertools.takewhile(lambda each: each.role != "user", own[1:]))
            return None if asked_at is None else _tally(run_id, own, chunks)

        sent = attrs.evolve(sent, tally=has, must_end_well=True, is_background=options.background)
        # A client that has read a thread has its calls under other ids than those of the events.
        after = asked_at if asked_at is not None or not self.has_threads else len(messages) - 1
        if is_late or after is None or position is None or position < after:
            return sent

        def next_turn() -> Job:
            known = _as_sent(self._translator.messages())
            known.append(known.pop(position))
            return job_of(known)

        next_turn()  # so that a bad message is refused before the run is touched
        gives_up = sum(entry.status == "cancelled" for entry in resume) == len(given)
        message_id = request.messages[position].id
        if not (verdicts or self.has_threads):  # an edit of the message is no repeat
            message_id = digest(request.messages[position].model_dump(mode="json"))
        return attrs.evolve(sent, then=next_turn, message_id=message_id, gives_up=gives_up)

    def renderer(self, run: RunView) -> Render:
        return self._translator.begin(run)


def _as_sent(messages: Iterable[core.Message]) -> list[ClientMessage]:
    return [
        ClientMessage(each.role, partial(_read, index, each), _answered_id(each))
        for index, each in enumerate(messages)
    ]


def _call_ids(message: core.Message) -> set[str]:
    return {short_id(call.id) for call in getattr(message, "tool_calls", None) or ()}


def _answered_id(message: core.Message) -> str:
    return short_id(getattr(message, "tool_call_id", ""))


def _declared(tools: Sequence[core.Tool], is_strict: bool) -> tuple[ToolSpec, ...]:
    """Unless the node is known to take them, a tool that it could not take is only left out."""
    if len(tools) > MAX_CLIENT_TOOLS and is_strict:
        raise HTTPException(422, f"`tools`: a client may declare at most {MAX_CLIENT_TOOLS}")
    specs = []
    for index, each in enumerate(tools[:MAX_CLIENT_TOOLS]):
        with suppress(*() if is_strict else [HTTPException]), reading(f"tools[{index}]"):
            schema = each.parameters or {"type": "object", "properties": {}}
            require_shallow("its parameters", schema)
            specs.append(declared_tool(ToolSpec(each.name.strip(), each.description, schema)).spec)
    return tuple(specs)


def _results(messages: list[core.Message]) -> dict[int, Answer]:
    """Returns what the client's own tools gave, by the position of the message."""
    results = {}
    for index, message in enumerate(messages):
        is_servers = "failed" in (message.metadata or {})
        if message.role == "tool" and not is_servers and (to := answer_id(message.tool_call_id)):
            text, files = read_content(index, message.content, ())
            if files:
                raise HTTPException(422, f"`messages[{index}]`: a tool's result must be text")
            failure = Deny(message.error) if message.error else None
            results[index] = Answer(to, text, failure, is_result=True)
    return results


def _repeated(
    messages: list[core.Message], results: dict[int, Answer], has_threads: bool
) -> list[Answer]:
    """If no reply follows the latest results, the client has lost the response to them.

    A thread has that reply, so there a new user message needs nothing of it.
    """
    end = len(messages) - (bool(results) and messages[-1].role == "user" and not has_threads)
    last = itertools.takewhile(lambda index: messages[index].role == "tool", reversed(range(end)))
    return [results[index] for index in last if index in results][::-1]


def _tally(run_id: str, messages: list[core.Message], chunks: list[StreamChunk]) -> Counter[str]:
    has = {
        "tool_call": {call_id for message in messages for call_id in _call_ids(message)},
        "tool_result": set(map(_answered_id, messages)),
    }
    counts = tally(
        chunk
        for chunk in chunks
        if chunk.kind in has
        and client_call_id(run_id, chunk.metadata["call_id"]) in has[chunk.kind]
    )
    said = (message for message in messages if message.role == "assistant")
    texts = tally(StreamChunk("token", each.content or "", each.name or "") for each in said)
    return counts + texts


def _verdict(entry: core.ResumeEntry) -> Answer:
    if entry.status == "cancelled":
        return Answer(entry.interrupt_id, None, Deny())
    verdict: Approve | Deny | None = None
    match entry.payload:
        case {"approved": True, "editedArgs": arguments}:
            with reading("editedArgs"):
                verdict = Approve(arguments)
        case {"approved": True}:
            verdict = Approve()
        case {"approved": False, "reason": str(reason)}:
            verdict = Deny(reason)
        case {"approved": False}:
            verdict = Deny()
    return Answer(entry.interrupt_id, entry.payload, verdict)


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


def _options(body: object, props: object, has_threads: bool) -> _Options:
    """They may be in the body itself, or in its `forwardedProps`, which every client can set."""
    given = dict(body) if isinstance(body, dict) else {}
    if isinstance(props, dict):  # these are the application's own, so other values mean nothing
        if props.get("background") is True:
            given["background"] = True
        if "when_busy" in props and has_threads:
            given["when_busy"] = props["when_busy"]
    return converted(given, _Options)


def _inputs(props: object) -> dict[str, Any] | None:
    inputs = props.get("inputs") if isinstance(props, dict) else None
    if inputs is not None and not isinstance(inputs, dict):
        raise HTTPException(422, "`forwardedProps.inputs` must be an object")
    return inputs


def _read(index: int, message: core.Message, forgiven: Forgiven) -> list[Message]:
    if message.role == "user":
        text, files = read_content(index, message.content, forgiven)
        return [Message("user", text, files=files)]
    if message.role == "tool":
        return [_result(index, message)]
    assert message.role == "assistant"
    calls = [
        ToolCall(call.function.name, call.function.arguments, id=short_id(call.id))
        for call in message.tool_calls or ()
        if not (call.metadata or {}).get("by_provider")  # a search is no part of a history
    ]
    return [Message("assistant", message.content or "", message.name or "", calls)]


def _result(index: int, message: core.ToolMessage) -> Message:
    text, files = read_content(index, message.content, ValueError)
    text, metadata = text or message.error or "", message.metadata or {}
    if not files and isinstance(summaries := metadata.get("files"), list):
        text = with_notes(text, summaries)
    failed = bool(message.error or metadata.get("failed"))
    return Message("tool", text, call_id=_answered_id(message), failed=failed, files=files)


def read_content(
    index: int, content: str | Sequence[core.ContentPart], forgiven: Forgiven
) -> tuple[str, list[File]]:
    """`index` is the message's position in the request."""
    if isinstance(content, str):
        return content, []
    parts: list[str | File] = []
    for position, part in enumerate(content):
        if isinstance(part, core.TextPart):
            parts.append(part.text)
            continue
        metadata = part.metadata if isinstance(part.metadata, dict) else {}
        name = metadata.get("filename") or metadata.get("name")
        with reading(f"messages[{index}].content[{position}]"):
            parts.append(read_or_note(partial(_file, part, name), name, forgiven))
    return user_content(parts)


def _file(part: core.ContentPart, name: object) -> File:
    if not isinstance(part, core.ImagePart | core.DocumentPart):
        named = f" ({str(name)[:100]!r})" if name else ""
        raise ValueError(f"a part must be text, an image or a document, not {part.type}{named}")
    source = part.source
    if isinstance(source, core.FileSource):  # it would be read with the server's own key
        raise ValueError("a client cannot give a file by its id; send its bytes in base64")
    return client_file({source.type: source.value, "media_type": source.mime_type, "name": name})


def upgrade_binary_parts(request: dict[str, Any]) -> None:
    """Rewrite the `binary` parts of versions before 1.0, which its schema rejects, in place."""
    messages = request.get("messages")
    for message in messages if isinstance(messages, list) else ():
        match message:
            case {"content": list(parts)}:
                parts[:] = map(_upgraded, parts)


def _upgraded(part: object) -> object:
    if not isinstance(part, dict) or part.get("type") != "binary":
        return part
    media_type = part.get("mimeType")
    key = next((key for key in ("url", "data", "id") if part.get(key)), "data")
    source = {
        "type": "file" if key == "id" else key,
        "value": part.get(key),
        "mimeType": media_type,
    }
    kind = str(media_type).partition("/")[0].strip().lower()
    return {
        "type": kind if kind in ("image", "audio", "video") else "document",
        "source": source,
        "metadata": {"filename": part.get("filename") or ""},
    }
