"""What goes into the tables and comes out of them."""

from __future__ import annotations

from typing import Any, TypeAlias

import attrs

from meshflow._data.files import File
from meshflow._data.messages import Message, ToolCall
from meshflow._data.results import FINISHED
from meshflow._data.usage import Usage

Key: TypeAlias = tuple[int, str]
"""The number of a node within its run, and the name of one of its entries."""

RUN_NODE = 0
"""Has the entries that are about the whole run."""

ENDED = (*FINISHED, "failed", "cancelled")
STATUSES = ("running", "paused", *ENDED)


def message_key(number: int) -> str:
    return f"message {number}"


def outcome_key(number: int | str) -> str:
    """Its entry says that the message has been read, or why it has been refused."""
    return f"message {number} / outcome"


@attrs.frozen(kw_only=True)
class Question:
    """A call that needs a verdict: a tool's, or with `is_ask` that of `FlowContext.ask`."""

    call_id: str
    tool: str
    arguments: str
    node_name: str
    is_ask: bool
    number: int
    """Counts the run's questions, in the order in which they were first asked."""

    @property
    def call(self) -> ToolCall:
        return ToolCall(self.tool, self.arguments, id=self.call_id)

    def to_dict(self) -> dict[str, str]:
        """As it is in a `done` chunk."""
        fields = ("call_id", "tool", "arguments", "node_name")
        return {name: getattr(self, name) for name in fields}


@attrs.frozen(kw_only=True)
class RunState:
    """What each write sets in the run's own row."""

    status: str
    usage: Usage
    reported: int
    """The last attempt whose usage some result has reported, with that of all before it."""
    is_leased: bool = True


@attrs.define
class Changes:
    """They are written together or not at all, so only the latest for each key matters."""

    entries: dict[Key, bytes | None] = attrs.field(factory=dict)
    """`None` deletes one."""
    questions: dict[Key, tuple[Question, bool]] = attrs.field(factory=dict)
    """Each with whether it is open: not withdrawn, and with no verdict that the holder has read."""
    verdicts: dict[Key, bytes] = attrs.field(factory=dict)

    def __bool__(self) -> bool:
        return bool(self.entries or self.questions or self.verdicts)

    def followed_by(self, later: Changes) -> Changes:
        return Changes(
            self.entries | later.entries,
            self.questions | later.questions,
            later.verdicts | self.verdicts,
        )


@attrs.frozen(kw_only=True)
class Write:
    serial: int
    attempt: int
    state: RunState
    changes: Changes
    reads_verdicts: bool
    known_messages: int


@attrs.frozen
class News:
    """What a write has found."""

    verdicts: dict[Key, Any]
    messages: dict[int, Message]
    """Those that its attempt did not know, by number."""


@attrs.frozen(kw_only=True)
class Claim:
    """A run as its new holder finds it."""

    serial: int
    """Random, and so different for a run that reuses the id of a forgotten one."""
    attempt: int
    status: str
    reported: int
    usage: Usage
    entries: dict[Key, Any]
    questions: dict[Key, tuple[Question, bool]]
    verdicts: dict[Key, Any]
    messages: list[Message]


@attrs.frozen(kw_only=True)
class Holder:
    """The attempt that has a run's lease."""

    attempt: int
    status: str
    leased_until: float


@attrs.frozen
class Start:
    """What a run was started with. `inputs` are those of a Crew's `kickoff`."""

    task: str
    inputs: dict[str, str] | None
    files: list[File]


@attrs.frozen(kw_only=True)
class RunInfo:
    """A run, as its journal knows it.

    Args:
        id: Its `run_id`.
        status: That of its last result, or `running`, which a run whose process died still is.
            A paused run stays so if a resume is stopped before it has begun any new step.
        pending: The calls that have no verdict yet.
        usage: The total of all its attempts.
        updated: When it was last at work, in seconds as `time.time()` gives them.
    """

    id: str
    status: str
    pending: list[ToolCall]
    usage: Usage
    updated: float
