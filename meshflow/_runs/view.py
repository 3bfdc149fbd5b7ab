"""What a client may see of a run."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import attrs

from meshflow._data.chunks import StreamChunk
from meshflow._data.errors import (
    Blocked,
    BudgetExceeded,
    ModelError,
    NobodyToAsk,
    ReplicaLost,
    RunChanged,
    RunTimeout,
    describe,
    refuses_task,
)
from meshflow._data.files import File, mention
from meshflow._data.marks import shown_message
from meshflow._data.messages import Message, call_ids
from meshflow._data.notes import MadeCall, note_of, noted_id
from meshflow._data.results import FINISHED
from meshflow._data.usage import Usage
from meshflow._engine.run import Run
from meshflow._runs.errors import NOBODY_MAY_ANSWER, log_failure, logger
from meshflow._runs.ids import next_run_id
from meshflow._util.json_values import snapshot

SAID = ("messages", "transcript")
"""A served `done` shares these keys with the run's summary."""

# These say only that a limit was reached. Any other error may quote hosts, paths or data.
_PLAIN_ERRORS = (RunTimeout, BudgetExceeded, ReplicaLost)


@attrs.frozen
class Failure:
    """An exception, as a client may be told of it."""

    type: str
    message: str
    metadata: dict[str, Any]


TAKEN_BACK = Failure("TextTakenBack", "the reply is being written again; reload the chat", {})
"""This ends a response whose protocol cannot take back text that it has sent."""


@attrs.frozen
class EndState:
    status: str
    finish_reason: str = ""
    failure: Failure | None = None


class RunView(Protocol):
    """What a front end needs beside the chunks, whether those are live or saved."""

    @property
    def run_id(self) -> str:
        """The App gives the run this id. It is empty in a `StreamResponse`."""

    @property
    def answer_to(self) -> str:
        """The id under which the run takes verdicts. It is empty if the run takes none."""

    def has_seen(self, chunk: StreamChunk) -> bool:
        """Whether the client has this chunk from before a pause. Ask once for each, in order."""

    @property
    def has_approver(self) -> bool:
        """Whether the run has `approve=`, so that no tool call waits for the client."""

    @property
    def is_pausing(self) -> bool:
        """Whether the nodes that are now being cancelled will go on."""

    @property
    def waits(self) -> bool:
        """Whether the response goes on after a pause, with the run's next attempt."""

    @property
    def ending(self) -> EndState:
        """Ask for this only once the run has ended."""


RunEvent = tuple[int | str | None, StreamChunk, str]
"""An id, unless the log lacks the event; the chunk; and its JSON."""

Render = Callable[[RunEvent], str]
"""Turns one run's events into what its client is sent."""

Renderer = Callable[[RunView], Render]


@attrs.frozen
class ClientView:
    """The `RunView` of a live stream, which also makes its chunks fit to send."""

    run: Run
    run_id: str = ""
    debug: bool = attrs.field(default=False, kw_only=True)
    could_pause: bool = attrs.field(default=False, kw_only=True)
    """Whether it would wait for a person, if only its App took answers."""
    can_go_on: bool = attrs.field(default=False, kw_only=True)
    """Whether the App has the run's thread, and its node can take a message as a task."""
    seen: Callable[[StreamChunk], bool] | None = attrs.field(default=None, kw_only=True)
    _calls: dict[str, bool] = attrs.field(factory=dict, init=False)
    """For each tool call that the chunks have shown, it says whether they show its agent too."""

    waits = False

    def has_seen(self, chunk: StreamChunk) -> bool:
        return self.seen is not None and self.seen(chunk)

    @property
    def answer_to(self) -> str:
        # An App cannot answer in a journal that only its `prepare` knows of.
        recorder = self.run.recorder
        is_answerable = recorder.is_durable and self.run_id in ("", recorder.run_id)
        return recorder.run_id or "" if is_answerable else ""

    @property
    def has_approver(self) -> bool:
        return self.run.recorder.has_approver

    @property
    def is_pausing(self) -> bool:
        return self.run.ending.is_paused

    @property
    def ending(self) -> EndState:
        result, cause = self.run.result, self.run.ending.cause
        assert result is not None
        if result.status == "paused" and isinstance(cause, RunChanged):
            # After an error a front end keeps its verdicts, and catches up by sending them again.
            return EndState("failed", failure=self.failure(cause))
        failure = None if result.fatal_error is None else self.failure(result.fatal_error)
        return EndState(result.status, result.finish_reason, failure)

    @property
    def refusal_of_task(self) -> str:
        """What the client is told, if the run has ended because its task was refused."""
        error = None if self.run.result is None else self.run.result.fatal_error
        return self.failure(error).message if error and refuses_task(error) else ""

    def chunk(self, chunk: StreamChunk) -> StreamChunk:
        if chunk.kind in ("token", "reasoning", "tool_call_delta"):
            return chunk
        chunk = self._made_safe(chunk)
        if chunk.kind == "tool_call":
            self._calls[chunk.metadata["call_id"]] = bool(chunk.node_id)
        if not self.run_id:
            return chunk
        # A start's own time is replaced too, so that the times in one log never go backwards.
        head = chunk.kind, chunk.content, chunk.node_name, chunk.task_index
        added = {"time": time.time(), **(self._of_result() if chunk.is_done else {})}
        return StreamChunk(*head, chunk.metadata | added, node_id=chunk.node_id)

    def _of_result(self) -> dict[str, Any]:
        """Returns what a served `done` has beside the engine's own."""
        result = self.run.result
        assert result is not None
        # An agent's own calls are in its `messages`, even those that it never came to announce.
        shown = self._calls | dict.fromkeys(call_ids(result.messages), True)
        added = served_said(result.messages, result.transcript, shown)
        if result.unread or self.run.job.takes_messages:
            added["unread"] = list(map(served_message, result.unread))
        if result.unread and result.status in FINISHED and self.run.job.thread and self.can_go_on:
            added["next_run"] = next_run_id(self.run_id)
        if result.fatal_error is not None:
            added["failure"] = attrs.asdict(self.failure(result.fatal_error))
        return added

    def _made_safe(self, chunk: StreamChunk) -> StreamChunk:
        match chunk.kind:
            case "request_failed" if not self.debug:
                logger.info("a request of %r failed: %r", chunk.node_name, chunk.content)
                return attrs.evolve(chunk, content="")
            case "error":
                failure = self._failure_in(chunk)
                metadata = chunk.metadata | failure.metadata
                return attrs.evolve(chunk, content=failure.message, metadata=metadata)
            case "reset" if not self.debug:
                logger.info("%r starts again: %r", chunk.node_name, chunk.metadata.get("reason"))
                reason = {"reason": "the reply is being written again"}
                return attrs.evolve(chunk, metadata=chunk.metadata | reason)
            case "done" if value := self._value():
                return attrs.evolve(chunk, metadata=chunk.metadata | value)
        return chunk

    def failure(self, error: Exception) -> Failure:
        kind = type(error).__name__
        if isinstance(error, Blocked):
            reason = str(error.reason).strip() or "blocked"  # a subclass's `str` may say more
            return Failure(kind, reason, {"blocked": True, "is_task": bool(error.is_task)})
        if isinstance(error, NobodyToAsk) and self.could_pause:
            return Failure(kind, f"{error.need}, but {NOBODY_MAY_ANSWER}", {})
        if isinstance(error, ModelError) and (advice := _advice(error, self.run.job.files)):
            message = f"{advice} ({describe(error)})" if self.debug else advice
            return Failure(kind, message, {"code": error.code, "is_task": error.is_task})
        return Failure(kind, self._hidden(kind, describe(error), type(error) in _PLAIN_ERRORS), {})

    def _failure_in(self, chunk: StreamChunk) -> Failure:
        """A chunk has only the name of a type, which any library's exception may have."""
        kind = chunk.metadata.get("type", "")
        for error in self.run.ending.failures:
            if type(error).__name__ == kind and describe(error) == chunk.content:
                return self.failure(error)
        is_cancel = kind == "Cancelled" and not chunk.metadata.get("replayed")
        return Failure(kind, self._hidden(kind, chunk.content, is_cancel), {})

    def _hidden(self, kind: str, message: str, is_plain: bool) -> str:
        if self.debug or is_plain:
            return message
        hidden = f"failed with {kind}; the server's log has the cause"
        if self.run_id:
            hidden += f" under the run {self.run_id}, and --debug or App(debug=True) shows it here"
        return hidden

    def _value(self) -> dict[str, Any]:
        if (result := self.run.result) is None or result.value is None:
            return {}
        try:
            return {"value": snapshot("the run's value", result.value)}
        except Exception as error:  # its text is the output, which the client still gets
            log_failure("sending a value", error)
            return {}


def summary_of(status: str, usage: Usage) -> dict[str, Any]:
    """Returns what `GET /runs/{id}` says of a run that has no result."""
    return {"status": status, "usage": usage.to_dict(), "output": "", "messages": []}


def served_said(
    messages: list[Message], transcript: list[Message], shown: dict[str, bool]
) -> dict[str, Any]:
    """Returns the `messages`, and the `transcript` if that has more."""
    said = {"messages": list(map(served_message, _without_quiet_calls(messages, shown)))}
    if transcript == messages:
        return said
    more = list(map(served_message, _without_quiet_calls(transcript, shown)))
    return said if more == said["messages"] else said | {"transcript": more}


def served_message(message: Message) -> dict[str, Any]:
    """`opaque` may hold what middleware has masked or a guard has refused, so it stays here."""
    shown, files = shown_message(message)
    return shown.to_dict() | {"files": files} if files else shown.to_dict()


def without_opaque(stored: dict[str, Any]) -> dict[str, Any]:
    """A summary that the first release stored, whose `messages` still had it."""
    for message in stored.get("messages", ()):
        for each in (message, *message.get("tool_calls", ())):
            each["opaque"] = {}
    return stored


def _advice(error: ModelError, files: tuple[File, ...]) -> str:
    """What a client can do about a refusal that its own message or `files` may have caused."""
    named = " or ".join(map(mention, files))
    match error.code:
        case "file" if any(mention(file) in error.advice for file in files):  # not a server's own
            return error.advice
        case "content_filter" if error.is_task:
            remedy = f"reword it, or leave out {named}" if files else "reword it"
            return f"the model's provider refused this message for its content: {remedy}"
        case "content_filter":
            return "the model's provider refused a part of this turn for its content: ask otherwise"
        case "context_length":
            less = f"a smaller part of {named}" if files else "a shorter message"
            return f"this is too long for the model: send {less}, ask for less, or start a new chat"
    return ""


def _without_quiet_calls(messages: list[Message], shown: dict[str, bool]) -> Iterator[Message]:
    """A quiet agent's call that needed approval stays, as a note."""
    results = {message.call_id: message for message in messages}
    for message in messages:
        ids = [call.id for call in message.tool_calls] or [message.call_id] * bool(message.call_id)
        if (noted := noted_id(message)) is not None:
            yield from [message] * (noted in shown)
        elif all(map(shown.get, ids)):
            yield message
        else:
            for call in (call for call in message.tool_calls if call.id in shown):
                yield note_of(MadeCall(message.sender, call, results.get(call.id)), message.sender)
