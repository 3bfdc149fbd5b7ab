"""A remote task, as its events have told of it. No I/O."""

from __future__ import annotations

import json
from collections.abc import Iterable
from contextlib import suppress

import attrs

from meshflow._data.files import UNKNOWN_TYPE, File, is_text, text_of
from meshflow._nodes.remote.wire import Artifact, Event, Part, Said, Status

MAX_CHARACTERS = 8_000_000
MAX_ARTIFACTS = 1000
MAX_ID = 1000
STALE_SNAPSHOTS = 10
MAX_COMPARED = 2**28
"""Once rewrites have made it compare this many characters, the text waits for the task's end."""

AT_WORK = ("unspecified", "submitted", "working")
WAITING = ("input_required", "auth_required")
ENDED = ("completed", "failed", "canceled", "rejected")


@attrs.define
class _Text:
    """That of an artifact. Whatever is not a text part stands on lines of its own."""

    pieces: list[str] = attrs.Factory(list)
    size: int = 0
    is_whole: bool = False
    needs_break: bool = False
    is_held: bool = False
    """It waits for an earlier artifact to be whole."""

    def add(self, parts: Iterable[Part]) -> str:
        """Returns what `parts` have added."""
        before = len(self.pieces)
        for part in parts:
            if text := _as_text(part):
                stands_apart = part.text is None
                if self.pieces and (stands_apart or self.needs_break):
                    text = "\n" + text
                self.pieces.append(text)
                self.size, self.needs_break = self.size + len(text), stands_apart
        return "".join(self.pieces[before:])


class RemoteTask:
    """Its answer is the text of all its artifacts, or else that of its last status.

    `update` raises `ValueError` for an event that makes no sense, or that passes a limit.
    """

    def __init__(self, task_id: str = "", context_id: str = "") -> None:
        self.id, self.context_id = task_id, context_id
        self.state = "submitted"
        self.status = Said()
        """The message of its present status."""
        self.finish_reason = "stop"
        self.changes = 0
        """This grows with each event that brings something new."""
        self._last_words = ""
        self._reports: list[str] = []
        self._artifacts: dict[str, _Text] = {}
        self._size = self._compared = 0
        self._shown: list[str] = []
        self._fresh: list[str] = []
        self._open: _Text | None = None
        """What is added to this artifact extends the text that has been shown."""
        self._is_stale = False
        self._answered: tuple[str | None, int] = None, 0

    @property
    def is_at_work(self) -> bool:
        return self.state in AT_WORK

    def expect_progress(self, question_id: str | None, snapshots: int = STALE_SNAPSHOTS) -> None:
        """Its question has been answered. A server may still show that one for a while."""
        self.state, self._answered = "working", (question_id, snapshots)

    def update(self, event: Event) -> None:
        if (piece := event.artifact_update) is not None:
            self._identify(piece.task_id, piece.context_id)
            self._put(piece.artifact, appends=bool(piece.append), is_whole=bool(piece.last_chunk))
        elif (change := event.status_update) is not None:
            self._identify(change.task_id, change.context_id)
            self._set_status(change.status)
            self._answered = None, 0
        elif (task := event.task) is not None:
            self._identify(task.id, task.context_id)
            self._set_status(task.status)
            self._put_all(task.artifacts or [])
            question_id, left = self._answered
            if (
                left
                and self.state == "input_required"
                and self.status.message_id in (None, question_id)
            ):
                self.expect_progress(question_id, left - 1)
            else:
                self._answered = None, 0
        elif event.message is not None:
            state = "working" if self.id else "completed"  # a lone message is the whole answer
            self._set_status(Status(state, event.message))
        else:
            raise ValueError("an event has no task, message, statusUpdate or artifactUpdate")

    def _identify(self, task_id: str, context_id: str | None) -> None:
        if task_id != self.id:
            if self.id:
                raise ValueError("an event is about another task")
            if not 0 < len(task_id) <= MAX_ID or len(context_id or "") > MAX_ID:
                raise ValueError(f"a task's id must have 1 to {MAX_ID:,} characters")
            self.id, self.context_id = task_id, context_id or ""

    def _set_status(self, status: Status) -> None:
        state = status.state.lower().removeprefix("task_state_").replace("cancelled", "canceled")
        if state not in (*AT_WORK, *WAITING, *ENDED):
            raise ValueError(f"there is no state {status.state[:100]!r}")
        said = status.message or Said()
        self.changes += said != self.status or (state != self.state and state in AT_WORK)
        if (words := words_of(said)) and state not in WAITING:
            if state in AT_WORK and said != self.status:
                self._reports.append(words)
            self._last_words = words
        self.state, self.status = state, said
        self._is_stale |= not self.is_at_work

    def _put_all(self, artifacts: list[Artifact]) -> None:
        """Some servers leave the artifacts out of a task that they have streamed."""
        if artifacts:
            before = self._size, self.changes
            self._artifacts, self._size = {}, 0
            for number, each in enumerate(artifacts):
                each.artifact_id = each.artifact_id or str(number)
                self._put(each, appends=True, is_whole=each is not artifacts[-1])
            self.changes = before[1] + (self._size != before[0])

    def _put(self, artifact: Artifact, *, appends: bool, is_whole: bool) -> None:
        key = artifact.artifact_id or ""
        if (text := self._artifacts.get(key)) is None or not appends:
            self._size -= 0 if text is None else text.size
            text = self._artifacts[key] = _Text()
            self._is_stale = True
        added = text.add(artifact.parts or ())
        self._size, self.changes = self._size + len(added), self.changes + bool(added)
        if self._size > MAX_CHARACTERS or len(self._artifacts) > MAX_ARTIFACTS:
            limits = f"{MAX_CHARACTERS:,} characters or {MAX_ARTIFACTS:,} artifacts"
            raise ValueError(f"the answer has more than {limits}")
        if text is self._open:
            self._fresh.append(added)
            self._is_stale |= is_whole and key != next(reversed(self._artifacts))
        else:
            self._is_stale |= not text.is_held
        text.is_whole = is_whole
        if isinstance(reason := (artifact.metadata or {}).get("finish_reason"), str):
            self.finish_reason = reason[:100]

    # What readers get

    def reports(self) -> list[str]:
        """Returns what it has said of its work since this was last called."""
        reports, self._reports = self._reports, []
        return reports

    def show_from_start(self) -> None:
        self._shown, self._fresh, self._is_stale = [], [], True

    def news(self) -> str | None:
        """Returns the text that follows what has been shown, or `None` if that no longer stands."""
        if not self._is_stale:
            text, self._fresh = "".join(self._fresh), []
        elif self.is_at_work and self._compared > MAX_COMPARED:
            text, self._fresh = "", []
        else:
            whole, shown = self._so_far(), "".join(self._shown)
            self._shown, self._fresh = [shown], []
            self._compared += len(whole) + len(shown) + 100 * len(self._artifacts)
            if whole.startswith(shown):
                text, self._is_stale = whole[len(shown) :], False
            elif shown.startswith(whole) and self.state != "completed":
                text = ""  # only what follows tells whether the rest comes back
            else:
                return None
        if text:
            self._shown.append(text)
        return text

    def _so_far(self) -> str:
        """While the task is at work, an artifact waits until those before it are whole."""
        texts, is_held = [], False
        for text in self._artifacts.values():
            text.is_held = is_held
            if not is_held:
                texts.append("".join(text.pieces))
                self._open = text if text.pieces else None
                is_held = self.is_at_work and not text.is_whole
        whole = "\n\n".join(filter(None, texts))
        return whole or (self._last_words if self.state == "completed" else "")


def words_of(said: Said) -> str:
    return "\n".join(filter(None, map(_as_text, said.parts or ())))


def _as_text(part: Part) -> str:
    if part.text is not None:
        return part.text
    if part.data is not None:
        return json.dumps(part.data, ensure_ascii=False)
    media_type = (part.media_type or UNKNOWN_TYPE)[:100]
    about = " ".join(filter(None, ["The file", part.filename and repr(part.filename[:200])]))
    if part.url:
        return f"[{about} ({media_type}) is at {part.url}]"
    if not part.raw:
        return ""
    with suppress(ValueError):
        if is_text(file := File.from_dict({"media_type": media_type, "data": part.raw})):
            return text_of(file)
    return f"[{about} ({media_type}) is not shown]"
