"""A run as an A2A task, and its chunks as that task's updates.

A task has one artifact, which is the run's answer. It is written as the answering agent writes,
and replaced if that reply turns out not to be the answer.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Any

from meshflow._data.chunks import StreamChunk, is_between_replies
from meshflow._data.results import FINISHED
from meshflow._journal.rows import Question
from meshflow._runs.log import to_line
from meshflow._runs.table import StoredRun
from meshflow._runs.view import RunEvent
from meshflow.serve._frontends.progress import (
    answer_so_far,
    links_of,
    progress_of,
    why_unanswered,
    wording_of,
)
from meshflow.serve._web.response import sse

Json = dict[str, Any]

WORKING, INPUT_REQUIRED = "TASK_STATE_WORKING", "TASK_STATE_INPUT_REQUIRED"
_STATES = {
    "completed": "TASK_STATE_COMPLETED",
    "partial": "TASK_STATE_COMPLETED",
    "failed": "TASK_STATE_FAILED",
    "cancelled": "TASK_STATE_CANCELED",
    "paused": INPUT_REQUIRED,
}


def waiting_in(run: StoredRun) -> list[Question]:
    is_paused = run.row.state == "paused"
    return [question for question, is_pending in run.questions if is_pending and is_paused]


def state_of(run: StoredRun) -> str:
    if run.summary.get("failure", {}).get("metadata", {}).get("is_task"):
        return "TASK_STATE_REJECTED"
    state = _STATES.get(run.summary["status"], WORKING)
    return WORKING if state == INPUT_REQUIRED and not waiting_in(run) else state


class Updates:
    """Renders one task for one response."""

    def __init__(self, call_id: object, task_id: str, context: str) -> None:
        self._call_id = call_id
        self._ids = {"taskId": task_id, "contextId": context}
        self._numbers = itertools.count(1)
        self._speaker: int | None = None
        self._reply: list[str] = []
        """What the answering agent has written of its latest reply."""
        self._sent: list[str] | None = None
        """The client's artifact, if it has one. While that is up to date, this is `_reply`."""
        marker = _artifact([{"text": "\0"}])
        event = self._event("artifactUpdate", artifact=marker, append=True)
        self._before_token, _, self._after_token = event.rpartition(to_line("\0"))

    # Snapshots

    def task(self, run: StoredRun | None, updated: float, history: int | None = 0) -> Json:
        """Without `run`, the task is at work. `history` is how many messages it may have."""
        task: Json = {"id": self._ids["taskId"], "contextId": self._ids["contextId"]}
        task["status"] = self._status(run, updated)
        artifact = None if run is None else _answer_in(run.summary)
        if artifact is None and self._reply:
            artifact, self._sent = _artifact([{"text": "".join(self._reply)}]), self._reply
        if artifact is not None:
            task["artifacts"] = [artifact]
        if run is not None and history != 0 and (said := self._history(run.summary)):
            task["history"] = said[-(history or 0) :]
        return task if run is None else task | _left_over(run.summary)

    def skip(self, chunks: Iterable[StreamChunk]) -> None:
        """The next snapshot stands for these."""
        for chunk in chunks:
            self.render((None, chunk, ""))
        self._sent = None

    def first(self, task: Json) -> str:
        return sse(to_line(self.response({"task": task})))

    def response(self, result: object) -> Json:
        return {"jsonrpc": "2.0", "id": self._call_id, "result": result}

    # Updates

    def render(self, event: RunEvent) -> str:
        chunk = event[1]
        if chunk.kind == "token":
            if chunk.node_id != self._speaker:
                return ""
            if self._sent is self._reply and not chunk.metadata:
                self._reply.append(chunk.content)
                return f"{self._before_token}{to_line(chunk.content)}{self._after_token}"
            self._reply.append(chunk.content)
            # A replayed reply is sent only if it stands, since the client may have had it.
            return "" if chunk.metadata.get("replayed") else self._replace()
        text = self._begin_reply() if self._ends_reply(chunk) else ""
        if chunk.kind in ("node_start", "task_start") and chunk.metadata.get("answers"):
            self._speaker = chunk.node_id
        elif words := progress_of(chunk):
            said = self._message(f"{next(self._numbers)}-{time.time_ns()}", [{"text": words}])
            text += self._event("statusUpdate", status={"state": WORKING, "message": said})
        return text

    def last(self, run: StoredRun) -> str:
        """Returns the events with which the settled `run` ends the stream."""
        text, sent = "", self._sent and "".join(self._sent)
        if (artifact := _answer_in(run.summary)) is not None:
            is_sent = artifact["parts"] == [{"text": sent}]
            artifact |= {"parts": [{"text": ""}]} if is_sent else {}
            text = self._event("artifactUpdate", artifact=artifact, append=is_sent, lastChunk=True)
        status = self._status(run, time.time())
        return text + self._event("statusUpdate", status=status, **_left_over(run.summary))

    def _ends_reply(self, chunk: StreamChunk) -> bool:
        if chunk.kind in ("node_start", "task_start"):
            return bool(chunk.metadata.get("answers"))
        is_dropped = chunk.kind == "reset" and "keeps_text" not in chunk.metadata
        return chunk.node_id == self._speaker and (is_dropped or is_between_replies(chunk))

    def _begin_reply(self) -> str:
        self._reply = []
        if self._sent:
            return self._replace()
        self._sent = None
        return ""

    def _replace(self) -> str:
        artifact = _artifact([{"text": "".join(self._reply)}])
        self._sent = self._reply if self._reply else None
        return self._event("artifactUpdate", artifact=artifact, append=False)

    def _event(self, kind: str, **fields: object) -> str:
        return sse(to_line(self.response({kind: self._ids | fields})))

    def _status(self, run: StoredRun | None, updated: float) -> Json:
        moment = datetime.fromtimestamp(updated, UTC).isoformat(timespec="microseconds")
        state = WORKING if run is None else state_of(run)
        status: Json = {"state": state, "timestamp": moment.replace("+00:00", "Z")}
        if run is not None and (waiting := waiting_in(run)):
            pending = {"pending": [question.to_dict() for question in waiting]}
            parts: list[Json] = [{"text": wording_of(waiting[0])}, {"data": pending}]
            status["message"] = self._message(waiting[0].call_id, parts)
        elif run is not None and run.summary["status"] == "failed":
            status["message"] = self._message("end", [{"text": why_unanswered(run.summary)}])
        return status

    def _history(self, summary: Mapping[str, Any]) -> list[Json]:
        roles = {"user": "ROLE_USER", "assistant": "ROLE_AGENT"}
        return [
            self._message(str(number), [{"text": each["content"]}]) | {"role": roles[each["role"]]}
            for number, each in enumerate(summary["messages"], 1)
            if each["role"] in roles and each["content"]
        ]

    def _message(self, name: str, parts: list[Json]) -> Json:
        message_id = f"{self._ids['taskId']}:{name}"
        return {"messageId": message_id, "role": "ROLE_AGENT", "parts": parts, **self._ids}


def _left_over(summary: Mapping[str, Any]) -> Json:
    """Returns the `metadata` of a task that has not read all its messages."""
    about: Json = {"unread": [message["content"] for message in summary.get("unread", ())]}
    about |= {"nextTaskId": summary["next_run"]} if "next_run" in summary else {}
    return {"metadata": about} if about["unread"] else {}


def _artifact(parts: list[Json]) -> Json:
    return {"artifactId": "answer", "parts": parts}


def _answer_in(summary: Mapping[str, Any]) -> Json | None:
    """Returns the artifact of a run that has ended. One with no answer keeps its text so far."""
    if summary["status"] not in FINISHED:
        return _artifact([{"text": text}]) if (text := answer_so_far(summary)) else None
    part = {"text": summary["output"]}
    if "value" in summary:
        part = {"data": summary["value"], "mediaType": "application/json"}
    about = {"finish_reason": summary["finish_reason"]} if "finish_reason" in summary else {}
    about |= {"partial": True} if summary["status"] == "partial" else {}
    if links := links_of(summary):
        about["citations"] = links
    return _artifact([part]) | ({"metadata": about} if about else {})
