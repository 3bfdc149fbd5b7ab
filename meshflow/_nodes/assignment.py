"""What a parent adds to an agent's definition, for one task."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import attrs

from meshflow._data.messages import Message
from meshflow._steps.pending_call import PendingCall
from meshflow.models._base import Emit, Reply, Request
from meshflow.tools._base import Tool

Write = Callable[[Sequence[PendingCall], Request, Emit], Awaitable[Reply]]
"""Writes an agent's next reply. It is given the tool calls of the reply before."""


@attrs.frozen(kw_only=True)
class Assignment:
    tools: tuple[Tool, ...] = ()
    """Beside the agent's own."""
    output_type: Any = None
    """In place of the agent's own."""
    schema_hint: dict[str, Any] | None = None
    """For an agent with no `output_type`: a schema to use if its model can."""
    conversation: tuple[Message, ...] | None = None
    """What comes before its first reply, if that is not just the history and the task."""
    crew_task: str | None = None
    """A description. With one, it sends `task_start` and `task_end` in place of a node's chunks."""
    can_reset: bool = True
    """Whether the reader understands a `reset` of its text."""
    write: Write | None = None
    """It takes the place of any model, behind the middleware, and makes no request."""


AS_DEFINED = Assignment()


@attrs.frozen
class Handoff:
    """The `value` of an agent that has handed the conversation to another."""

    to: str
