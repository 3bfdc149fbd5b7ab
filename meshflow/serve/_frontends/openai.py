"""OpenAI's Chat Completions, for a node that stands in for one model."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import attrs
import msgspec
from starlette.exceptions import HTTPException
from starlette.responses import Response

from meshflow._data.chunks import StreamChunk
from meshflow._data.citations import shifted
from meshflow._data.messages import Message
from meshflow._data.notes import is_note
from meshflow._engine.job import Job
from meshflow._nodes.answer import AnswerText
from meshflow._runs.log import to_line
from meshflow._runs.view import TAKEN_BACK, ClientView, Render, RunEvent, RunView
from meshflow.serve._frontends.conversation import ClientMessage, job_from, links_in
from meshflow.serve._frontends.front_end import FrontEnd, converted, reading
from meshflow.serve._web.files import Forgiven, history_message
from meshflow.serve._web.response import json_response, sse
from meshflow.serve._web.run_responses import run_header

_ROLES = ("system", "developer", "user", "assistant", "tool")
_READ = ("content", "name", "refusal", "tool_calls", "tool_call_id")
_CODES = {"context_length": "context_length_exceeded"}
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class _Body(msgspec.Struct):
    messages: list[dict[str, Any]]
    model: str | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    n: int | None = None
    inputs: dict[str, Any] | None = None
    background: bool | None = None


class ChatCompletions(FrontEnd):
    path, can_answer = "/v1/chat/completions", False

    def read(self, body: object) -> Job:
        self._body = asked = converted(body, _Body)
        if asked.n not in (None, 1):
            raise HTTPException(422, "`n` must be 1")
        messages = [_message(index, message) for index, message in enumerate(asked.messages)]
        job = job_from(messages, asked.inputs, answer_is_text=True)
        self.streams_in_background = bool(asked.stream)
        history = _only_words(job.history) if self.has_threads else job.history
        return attrs.evolve(
            job, history=history, resends_refused=True, is_background=bool(asked.background)
        )

    def renderer(self, run: RunView) -> Render:
        return self._completion(run).render

    def collector(self, run: ClientView) -> Callable[[StreamChunk], Response | None] | None:
        return None if self._body.stream else self._completion(run).collect

    def _completion(self, run: RunView) -> _Completion:
        has_usage = bool(self._body.stream_options and self._body.stream_options.include_usage)
        return _Completion(run, self._body.model or self.node_name, has_usage)

    @classmethod
    def refusal(cls, error: HTTPException) -> Response:
        status = 400 if error.status_code == 422 else error.status_code
        return json_response(_error(status, str(error.detail)), status, error.headers)


def _only_words(history: Iterable[Message]) -> list[Message]:
    """This protocol names no thread. Its client may tell of no tool's result, and of no sender."""
    said = (each for each in history if each.role != "tool" and not is_note(each))
    words = (Message(each.role, each.content, files=each.files) for each in said)
    return [each for each in words if each.content.strip() or each.files]


def models(name: str, created: int) -> dict[str, Any]:
    model = {"id": name, "object": "model", "created": created, "owned_by": "meshflow"}
    return {"object": "list", "data": [model]}


def _error(status: int, message: str, code: str | None = None) -> dict[str, Any]:
    kind = "server_error" if status >= 500 else _ERROR_TYPES.get(status, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def _message(index: int, data: dict[str, Any]) -> ClientMessage:
    if (role := str(data.get("role")).strip().lower()) not in _ROLES:
        raise HTTPException(422, f"`messages[{index}].role` must be one of {', '.join(_ROLES)}")
    return ClientMessage(role, partial(_read, index, role, data), str(data.get("tool_call_id")))


def _read(index: int, role: str, data: dict[str, Any], forgiven: Forgiven) -> list[Message]:
    with reading(f"messages[{index}]"):
        if role == "user" and data.get("content") is None:
            raise ValueError("a user message needs `content`")
        return [history_message({"role": role, **{key: data.get(key) for key in _READ}}, forgiven)]


class _Completion:
    def __init__(self, view: RunView, model: str, has_usage: bool) -> None:
        self._view = view
        self._head = {"id": f"chatcmpl-{view.run_id}", "created": int(time.time()), "model": model}
        self._has_usage = has_usage
        self._answer = AnswerText()
        self._parts: list[str] = []
        self._length = 0
        """Of the text that has been streamed."""
        self._why_cancelled = "cancelled"
        self._is_started = self._has_given_up = False

    def render(self, event: RunEvent) -> str:
        chunk, items = event[1], []
        if self._has_given_up:
            return ""
        if chunk.kind == "reset" and self._answer.is_taken_back_by(chunk):
            self._has_given_up = True
            return sse(to_line(_error(500, TAKEN_BACK.message, TAKEN_BACK.type))) + sse("[DONE]")
        if not self._is_started:
            self._is_started = True
            items.append(self._delta({"role": "assistant", "content": ""}))
        if (text := self._pick(chunk)) and not self._view.has_seen(chunk):
            self._length += len(text)
            items.append(self._delta({"content": text}))
        if chunk.is_done and (failure := self._failure(chunk)):
            items.append(_error(*failure))
        elif chunk.is_done:
            if annotations := _annotations(chunk, self._length):
                items.append(self._delta(annotations))
            items.append(self._delta(self._sender(chunk), self._finish_reason))
            if self._has_usage:
                items.append(self._delta({}) | {"choices": [], "usage": _usage(chunk)})
        return "".join(sse(to_line(item)) for item in items) + sse("[DONE]") * chunk.is_done

    def collect(self, chunk: StreamChunk) -> Response | None:
        if text := self._pick(chunk):
            self._parts.append(text)
        if not chunk.is_done:
            return None
        headers = run_header(self._view.run_id)
        if failure := self._failure(chunk):
            # OpenAI's clients would repeat the request, and with it whatever its tools have done.
            return json_response(
                _error(*failure), failure[0], headers | {"x-should-retry": "false"}
            )
        content = "".join(self._parts)
        message: dict[str, Any] = {"role": "assistant", "content": content, **self._sender(chunk)}
        message |= _annotations(chunk, len(content))
        choice = {"index": 0, "message": message, "finish_reason": self._finish_reason}
        whole = {"object": "chat.completion", "choices": [choice], "usage": _usage(chunk)}
        return json_response(self._head | whole, 200, headers)

    def _pick(self, chunk: StreamChunk) -> str | None:
        if chunk.is_error and chunk.metadata["type"] == "Cancelled":
            self._why_cancelled = chunk.content
        return self._answer.pick(chunk)

    def _delta(self, delta: dict[str, Any], finish_reason: str | None = None) -> dict[str, Any]:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return self._head | {"object": "chat.completion.chunk", "choices": [choice]}

    @property
    def _finish_reason(self) -> str:
        reason = self._view.ending.finish_reason
        return reason if reason in ("length", "content_filter") else "stop"

    def _sender(self, done: StreamChunk) -> dict[str, str]:
        """The last reply's `name`. If it is sent back, a handoff team goes on with that member."""
        replies = [each for each in done.metadata["messages"] if each["role"] == "assistant"]
        return {"name": replies[-1]["sender"]} if replies else {}

    def _failure(self, done: StreamChunk) -> tuple[int, str, str] | None:
        """The status, message and code of a run that has no answer."""
        if (failure := self._view.ending.failure) is not None:
            if failure.metadata.get("blocked"):
                return 400, failure.message, "content_filter"
            if code := failure.metadata.get("code"):
                return 400, failure.message, _CODES.get(code, code)
            return 500, failure.message, failure.type
        if done.metadata["status"] == "paused":  # only keywords from `prepare` can bring that about
            return 500, "the run has paused, and cannot be answered in this chat", "RunPaused"
        if done.metadata["status"] == "cancelled":
            return 503, self._why_cancelled, "Cancelled"
        return None


def _annotations(done: StreamChunk, length: int) -> dict[str, Any]:
    """The answer ends a text of `length`. The protocol demands offsets, so none are two zeros."""
    annotations = [
        {
            "type": "url_citation",
            "url_citation": {
                "url": each.url,
                "title": each.title,
                "start_index": each.start or 0,
                "end_index": each.end or 0,
            },
        }
        for each in shifted(links_in(done), length - len(done.content))
    ]
    return {"annotations": annotations} if annotations else {}


def _usage(done: StreamChunk) -> dict[str, Any]:
    return {
        "prompt_tokens": done.metadata["input_tokens"],
        "completion_tokens": done.metadata["output_tokens"],
        "total_tokens": done.metadata["tokens"],
        "prompt_tokens_details": {"cached_tokens": done.metadata["cached_tokens"]},
    }
