"""What a run leaves behind."""

from __future__ import annotations

import typing
from typing import TYPE_CHECKING, Any, Generic, Literal

import attrs

from meshflow._data.citations import Citation
from meshflow._data.messages import Message, ToolCall
from meshflow._data.usage import NO_USAGE, Usage
from meshflow._util.pickling import Picklable

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    T_co = TypeVar("T_co", covariant=True, default=Any)
else:
    T_co = typing.TypeVar("T_co", covariant=True)

Status = Literal["completed", "partial", "failed", "cancelled", "paused"]
FINISHED = ("completed", "partial")
"""The statuses of a result that has an answer."""


@attrs.frozen(kw_only=True, getstate_setstate=False)
class Result(Picklable, Generic[T_co]):
    """The outcome of a run, or of one node within it, whatever its status.

    Args:
        status: `completed`, `partial`, `failed`, `cancelled` or, with a journal, `paused`. A
            `partial` run has an answer, although something failed on the way.
        output: The deciding agent's last reply. Empty unless it is `completed` or `partial`.
        value: `output` as the agent's `output_type`. `None` without one, or without an answer.
        finish_reason: Why that reply ended: `stop`, `length`, `content_filter` or a provider's own
            word. For a parallel team, the first that is not `stop`. Empty without an answer.
        outputs: Each agent's latest text by name, partial text included.
        citations: Those of the answer, with offsets into `output`. Then come the sources of other
            agents and of earlier replies, without offsets.
        usage: What was used, failed and interrupted requests included. With a journal, it is
            what no earlier result of this run has reported.
        usage_by_model: Each model's share of it.
        total_usage: What all of the run's attempts have used. Without a journal, it is `usage`.
        error: The first failure, even one that the run recovered from. A cancel is not a failure.
        fatal_error: The failure that ended the run. `None` unless the status is `failed`.
        messages: What the run adds to a conversation: pass `history=[*history, *result.messages]`.
            Without an answer, it has a note of each tool call that it does not hold.
        transcript: `messages`, with the deciding agent's tool calls and results, and a note of
            every other tool call. It is valid history too.
        task_outputs: For a Crew, each task's result, or `None` if it never started.
        pending: For a paused run, the calls that wait for a verdict.
        unread: The messages that were sent to the run, and that no agent has read. A paused run
            keeps them for its next attempt.
        run_id: The journal's or the server's id for the run. It is `None` without either, and for
            an attempt that could not read its run, whose result must not replace a stored one.
    """

    status: Status
    output: str = ""
    value: T_co = attrs.field(default=None)
    finish_reason: str = ""
    outputs: dict[str, str] = attrs.field(factory=dict)
    citations: list[Citation] = attrs.field(factory=list)
    usage: Usage = NO_USAGE
    usage_by_model: dict[str, Usage] = attrs.field(factory=dict)
    total_usage: Usage = attrs.field(
        default=attrs.Factory(lambda self: self.usage, takes_self=True), repr=False, eq=False
    )
    error: Exception | None = None
    fatal_error: Exception | None = None
    messages: list[Message] = attrs.field(factory=list)
    transcript: list[Message] = attrs.field(
        default=attrs.Factory(lambda self: list(self.messages), takes_self=True), repr=False
    )
    task_outputs: list[Result[Any] | None] = attrs.field(factory=list)
    pending: list[ToolCall] = attrs.field(factory=list)
    unread: list[Message] = attrs.field(factory=list)
    run_id: str | None = attrs.field(default=None, eq=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["status"] == "failed":  # the first release had no `fatal_error`
            state = {"fatal_error": state["error"], **state}
        super().__setstate__(state)
