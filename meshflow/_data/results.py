"""What a run leaves behind."""

from __future__ import annotations

import typing
from typing import TYPE_CHECKING, Any, Generic, Literal

import attrs

from meshflow._data.messages import Message
from meshflow._data.usage import NO_USAGE, Usage

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    T_co = TypeVar("T_co", covariant=True, default=Any)
else:
    T_co = typing.TypeVar("T_co", covariant=True)

Status = Literal["completed", "partial", "failed", "cancelled"]


@attrs.frozen(kw_only=True)
class Result(Generic[T_co]):
    """The outcome of a run, or of one node within it, whatever its status."""

    status: Status
    """`partial` means that there is an answer although something failed on the way."""
    output: str = ""
    """The deciding agent's last reply. Empty if the run failed or was cancelled."""
    value: T_co = attrs.field(default=None)
    """`output` as the agent's `output_type`. `None` without one, or without an answer."""
    outputs: dict[str, str] = attrs.field(factory=dict)
    """Each agent's latest text by name, partial text included."""
    usage: Usage = NO_USAGE
    usage_by_model: dict[str, Usage] = attrs.field(factory=dict)
    error: Exception | None = None
    """The first failure. Being cancelled is not one."""
    messages: list[Message] = attrs.field(factory=list)
    """What the run adds to a conversation: pass `history=[*history, *result.messages]`."""
    task_outputs: list[Result[Any] | None] = attrs.field(factory=list)
    """For a Crew, each task's result, or `None` if it never started."""
