"""What a run was asked, and the keywords on which the engine itself acts."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from meshflow._data.files import File, checked_files
from meshflow._data.messages import Message, ToolSpec
from meshflow._engine.hooks import NOT_PLAIN, OnChunk, OnEnd
from meshflow._util import checks

_WHEN_BUSY = ("queue", "interrupt", "reject")


def checked_history(history: Iterable[Message]) -> tuple[Message, ...]:
    return checks.each("history", history, Message)


def _key(key: str | None) -> str | None:
    return None if key is None else checks.identifier("key", key)


def _thread(thread: str | None) -> str | None:
    if thread is not None and (thread := checks.identifier("thread", thread)).endswith("/"):
        raise ValueError("thread must not end with a slash, which its URL would lose")
    return thread


def _when_busy(choice: str) -> str:
    return choice if choice == "queue" else checks.choice("when_busy", choice, _WHEN_BUSY)


def _replaces(run_id: str | None) -> str | None:
    return None if run_id is None else checks.identifier("replaces", run_id)


@attrs.frozen(kw_only=True)
class Job:
    """All that a run was asked. It is plain data, and a server with a journal saves it whole."""

    task: str | None = None
    inputs: Mapping[str, Any] | None = None
    """A Crew makes its task from these."""
    history: tuple[Message, ...] = attrs.field(default=(), converter=checked_history)
    files: tuple[File, ...] = attrs.field(default=(), converter=checked_files)
    timeout: float | None = None
    answer_is_text: bool = False
    """The reader gets the answer as bare text, so the run cannot take any of it back."""
    is_background: bool = False
    """A served run does not end with its client's connection."""
    key: str | None = attrs.field(default=None, converter=_key)
    """A repeat of its owner's key gives the same served run."""
    takes_messages: bool = False
    """Other processes may send it messages."""
    can_answer: bool = True
    """Its client can give a verdict. Otherwise a call that needs approval is denied."""
    is_chat: bool = False
    """Its client is shown a question only once the run has paused."""
    client_tools: tuple[ToolSpec, ...] = ()
    """Its client has declared that it can run these."""
    context: str | None = None
    """With this, `Runs.listed` finds the run. Its client gives one to all of a conversation."""
    thread: str | None = attrs.field(default=None, converter=_thread)
    when_busy: str = attrs.field(default="queue", converter=_when_busy)
    replaces: str | None = attrs.field(default=None, converter=_replaces)
    reused_files: tuple[Mapping[str, Any], ...] = ()
    """These summaries name files of the turn that it replaces. A server adds those to `files`."""
    message_key: str = ""
    """It names the message that the run answers, if the client may drop the reply for another."""
    drops_reply: bool = False
    """The client has dropped the earlier replies to that message."""
    resends_refused: bool = False
    """The client cannot be told to drop a refused task, and will send it again as history."""

    def __attrs_post_init__(self) -> None:
        checks.amount("timeout", self.timeout)
        if self.thread is None and (self.replaces is not None or self.when_busy != "queue"):
            raise ValueError("`replaces` and `when_busy` are for a turn, and so need a `thread`")

    @property
    def may_stop_turns(self) -> bool:
        return self.when_busy == "interrupt" or self.replaces is not None or self.drops_reply


@attrs.frozen(kw_only=True)
class Options:
    """See `RunOptions`, which is how callers meet these."""

    on_chunk: OnChunk | None = None
    on_end: OnEnd | None = None
    buffer_size: int = 64

    def __attrs_post_init__(self) -> None:
        checks.count("buffer_size", self.buffer_size, minimum=0)
        checks.function("on_chunk", self.on_chunk)
        checks.function("on_end", self.on_end)
        if inspect.iscoroutinefunction(self.on_chunk):
            raise TypeError(NOT_PLAIN)
