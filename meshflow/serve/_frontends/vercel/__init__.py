"""The protocol of the AI SDK's `useChat`. This module reads it, and `parts` writes it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import attrs
import msgspec
from starlette.exceptions import HTTPException

from meshflow._data.chunks import StreamChunk
from meshflow._data.files import File
from meshflow._data.messages import Message, ToolCall
from meshflow._data.verdicts import Approve, Deny
from meshflow._engine.job import Job
from meshflow._journal.encoding import digest
from meshflow._runs.inputs import Answer, Inputs
from meshflow._runs.seen import tally
from meshflow._runs.view import Render, RunView
from meshflow._steps.approval import DENIED
from meshflow.serve._frontends.conversation import (
    ClientMessage,
    inputs_from,
    job_from,
    split_approval_id,
    turn_from,
)
from meshflow.serve._frontends.front_end import FrontEnd, Results, converted, reading
from meshflow.serve._frontends.vercel.parts import DROPPED, HEADERS, Translator
from meshflow.serve._web.files import Forgiven, client_file, read_or_note, user_content, with_notes


class _Approval(msgspec.Struct):
    id: str
    approved: bool | None = None
    reason: str | None = None


class _Ours(msgspec.Struct):
    sender: str = ""
    files: list[Any] = msgspec.field(default_factory=list)
    arguments: str = ""
    """The call ran with these, which an approver gave it."""
    answer_to: str = ""
    """The call runs on the client, and this is the id under which it takes its result."""
    by_provider: bool = False
    """The call is a provider's own search, which is no part of a history."""


class _ProviderMetadata(msgspec.Struct):
    meshflow: _Ours = msgspec.field(default_factory=_Ours)


class _Part(msgspec.Struct, rename="camel"):
    type: str
    text: str = ""
    url: str | None = None
    media_type: str | None = None
    filename: str | None = None
    tool_name: str = ""
    tool_call_id: str = ""
    state: str = ""
    provider_executed: bool | None = None
    input: Any = None
    output: Any = None
    error_text: str | None = None
    approval: _Approval | None = None
    provider_metadata: _ProviderMetadata | None = None
    call_provider_metadata: _ProviderMetadata | None = None
    result_provider_metadata: _ProviderMetadata | None = None

    @property
    def about_result(self) -> _Ours:
        return (self.result_provider_metadata or _ProviderMetadata()).meshflow

    @property
    def is_call(self) -> bool:
        is_whole = self.state != "input-streaming" and self.error_text != DROPPED
        return is_whole and (self.type.startswith("tool-") or self.type == "dynamic-tool")

    @property
    def is_search(self) -> bool:
        return (self.call_provider_metadata or _ProviderMetadata()).meshflow.by_provider

    @property
    def answer_to(self) -> str:
        return (self.call_provider_metadata or _ProviderMetadata()).meshflow.answer_to

    @property
    def result(self) -> Answer | None:
        """The client has given this for a call, and no response has confirmed it yet."""
        is_given = self.state in ("output-available", "output-error")
        if self.provider_executed or not (self.answer_to and is_given):
            return None
        failure = Deny(self.error_text or "") if self.state == "output-error" else None
        return Answer(self.answer_to, self.output, failure, is_result=True)


class _Message(msgspec.Struct):
    role: str
    parts: list[_Part]
    id: str = ""
    metadata: Any = None


class _Body(msgspec.Struct, rename="camel"):
    messages: list[_Message]
    id: str | int | None = None
    message_id: str | None = None
    trigger: str = ""
    inputs: dict[str, Any] | None = None
    background: bool = False
    when_busy: str = msgspec.field(default="queue", name="when_busy")


class Vercel(FrontEnd):
    path, headers = "/vercel", HEADERS
    _denied: Container[str] = ()
    _results: Sequence[Answer] = ()
    _dropped: Iterable[str] = ()
    _sources: Iterable[str] = ()

    def read(self, body: object) -> Job | Inputs | Results:
        chat = converted(body, _Body)
        parts = _answered_parts(chat)
        responded = (part for part in parts if part.state == "approval-responded")
        approvals = [part.approval for part in responded if part.approval is not None]
        self._denied = {approval.id for approval in approvals if not approval.approved}
        if (results := _results_in(parts)) or approvals:
            sent = inputs_from([*map(_verdict, approvals), *results])
            self._results = [each for each in sent.verdicts if each.is_result]
            self._dropped = [part.tool_call_id for part in parts if part.error_text == DROPPED]
            self._sources = [part.url or "" for part in parts if part.type == "source-url"]
            return attrs.evolve(
                sent,
                answer_is_text=True,
                is_background=chat.background,
                tally=lambda *_: _tally(parts),
            )
        job = self._job(chat)
        if not self.has_threads:
            return job

        def after(awaited: list[Answer]) -> Job | Inputs:
            """The thread must learn of what the client has done, though it says so only now."""
            if not awaited or job.drops_reply:
                return job
            sent, key = inputs_from(awaited), job.message_key
            return attrs.evolve(sent, then=lambda: job, message_id=key, shows_rest=False)

        return Results([r for message in chat.messages for r in _results_in(message.parts)], after)

    def _job(self, chat: _Body) -> Job:
        messages = list(_messages(chat.messages))
        task_id = next((each.id for each in reversed(chat.messages) if each.role == "user"), "")
        replaces = chat.trigger == "regenerate-message" or chat.message_id == task_id  # an edit
        if self.has_threads:
            if chat.id is None:
                raise HTTPException(422, "`id` is required, since it names the thread")
            is_new = task_id and not replaces and chat.messages[-1].role == "user"
            return turn_from(
                messages,
                chat.inputs,
                answer_is_text=True,
                is_background=chat.background,
                thread=str(chat.id),
                when_busy=chat.when_busy,
                message_key=task_id,
                drops_reply=replaces,
                key=_key_of(chat) if is_new else None,
            )
        job = attrs.evolve(
            job_from(messages, chat.inputs, answer_is_text=True), is_background=chat.background
        )
        if not (chat.id and task_id):
            return job
        return attrs.evolve(job, message_key=ascii((chat.id, task_id)), drops_reply=replaces)

    def renderer(self, run: RunView) -> Render:
        translator = Translator(
            run,
            self._denied,
            self._results,
            self._dropped,
            self._sources,
            names_message=self.has_threads,
        )
        return lambda event: translator.render_served(event[1])


def _key_of(chat: _Body) -> str:
    """A repeat of the request that sent a new message gets the turn that this began."""
    return "vercel " + digest(msgspec.to_builtins([chat.id, chat.messages[-1], chat.inputs]))


def _answered_parts(body: _Body) -> list[_Part]:
    """Of the message in which the user may just have given verdicts. Others are only history."""
    named = [each for each in body.messages if each.id == body.message_id] or body.messages
    if not named or named[-1].role != "assistant" or body.trigger == "regenerate-message":
        return []
    return named[-1].parts


def _results_in(parts: list[_Part]) -> list[Answer]:
    return [result for part in parts if (result := part.result) is not None]


def _tally(parts: list[_Part]) -> Counter[str]:
    chunks = []
    for part in parts:
        if part.type == "text":
            chunks.append(StreamChunk("token", part.text, _sender(part)))
        elif part.is_call:
            has_result = part.state.startswith("output-") and part.result is None
            about = {"call_id": split_approval_id(part.answer_to)[1] or part.tool_call_id}
            kinds = ["tool_call", *["tool_result"] * has_result]
            chunks += (StreamChunk(kind, metadata=about) for kind in kinds)
    return tally(chunks)


def _verdict(approval: _Approval) -> Answer:
    """A Flow's question gets the reason for an approval as its answer."""
    if approval.approved is None:
        return Answer(approval.id, None)
    if approval.approved:
        return Answer(approval.id, approval.reason or True, Approve())
    return Answer(approval.id, False, Deny(approval.reason or ""))


def _messages(messages: list[_Message]) -> Iterator[ClientMessage]:
    last_user = max((i for i, each in enumerate(messages) if each.role == "user"), default=0)
    for index, message in enumerate(messages):
        parts = [part for part in message.parts if not part.is_search]
        # A task that was refused must not come back as history, which no guard checks.
        if index < last_user and any(map(_tells_of_a_refused_task, messages[index : index + 2])):
            parts = [part for part in parts if part.is_call]
        read = partial(_user_message, index) if message.role == "user" else _replies
        yield ClientMessage(message.role, partial(read, parts))


def _tells_of_a_refused_task(message: _Message) -> bool:
    return isinstance(message.metadata, dict) and message.metadata.get("is_task") is True


def _user_message(index: int, parts: list[_Part], forgiven: Forgiven) -> list[Message]:
    content: list[str | File] = []
    for position, part in enumerate(parts):
        if part.type == "text":
            content.append(part.text)
        elif part.type == "file":
            with reading(f"messages[{index}].parts[{position}]"):
                stored = {"url": part.url, "media_type": part.media_type, "name": part.filename}
                content.append(read_or_note(partial(client_file, stored), part.filename, forgiven))
    text, files = user_content(content)
    return [Message("user", text, files=files)]


def _replies(parts: list[_Part], forgiven: Forgiven) -> list[Message]:
    """One message of the client's holds a whole run: replies, with their calls and results."""
    groups: list[list[_Part]] = [[]]
    for part in parts:
        before = groups[-1][-1] if groups[-1] else None
        if part.type == "step-start" and before and before.is_call:
            groups.append([])  # but text stays with its calls, whose approval has its own step
        elif part.type == "text" or part.is_call:
            if before and (_sender(before) != _sender(part) or before.is_call > part.is_call):
                groups.append([])
            groups[-1].append(part)
    return [message for group in groups if group for message in _reply(group)]


def _reply(parts: list[_Part]) -> Iterator[Message]:
    calls = [part for part in parts if part.is_call]
    text = "".join(part.text for part in parts if not part.is_call)
    yield Message("assistant", text, _sender(parts[0]), list(map(_call, calls)))
    for part in calls:
        if part.state == "output-available":
            content = with_notes(_as_text(part.output), part.about_result.files)
            yield Message("tool", content, call_id=part.tool_call_id)
        elif part.state in ("output-error", "output-denied"):
            reason = None if part.approval is None else part.approval.reason
            content = part.error_text or ": ".join(filter(None, [DENIED, reason]))
            yield Message("tool", content, call_id=part.tool_call_id, failed=True)


def _call(part: _Part) -> ToolCall:
    name = part.tool_name if part.type == "dynamic-tool" else part.type.removeprefix("tool-")
    arguments = part.about_result.arguments or _as_text({} if part.input is None else part.input)
    return ToolCall(name, arguments, id=part.tool_call_id)


def _sender(part: _Part) -> str:
    metadata = part.provider_metadata or part.call_provider_metadata
    return "" if metadata is None else metadata.meshflow.sender


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()
