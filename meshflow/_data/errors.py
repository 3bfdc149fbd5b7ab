"""The ways a run can fail, and how a failure is put into words."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from meshflow._data.results import Result

SHOWN = "_meshflow_shown"
"""An attribute of a tool's exception: what readers get in place of its message."""


class MeshflowError(Exception):
    """Base class of every failure that meshflow itself raises during a run."""


class ModelError(MeshflowError):
    """A model could not be reached, refused the request or broke off its reply.

    Args:
        message: Names the cause.
        status_code: The HTTP status, if the provider gave one.
        retryable: Whether the same request might succeed later.
        code: `context_length`, `rate_limit`, `quota`, `auth`, `content_filter` or `file`, whatever
            the provider calls it. Empty for any other cause.

    Attributes:
        advice: What the task's sender can do, where nothing else helps. For the code `file` it
            names the file.
        is_task: The provider's filter refused the task, so it is left out of `Result.messages`.
    """

    code: str = ""
    advice: str = ""
    is_task: bool = False

    def __init__(
        self,
        message: str,
        *,
        status_code: int | None = None,
        retryable: bool = False,
        code: str = "",
    ) -> None:
        super().__init__(message)
        self.status_code = status_code
        self.retryable = retryable
        if code:  # a subclass may have a `code` of its own
            self.code = code


class BudgetExceeded(MeshflowError):
    """The run's `Budget` is used up."""


class RunTimeout(MeshflowError, TimeoutError):
    """A run, an agent or an `on_end` callback outlasted its time limit."""


class OutputError(MeshflowError):
    """A reply did not fit its `output_type`, even after the retries."""


class Blocked(MeshflowError):
    """A guard has refused a task or a reply. Nothing retries, and no other model is tried.

    Args:
        reason: For the user. Served clients see it, so it should not quote what was refused.
        is_task: The task is what was refused, so it is left out of `Result.messages`.
    """

    reason: str = ""
    is_task: bool = False

    def __init__(self, reason: str, *, is_task: bool = False) -> None:
        super().__init__(reason)
        self.reason = reason
        self.is_task = is_task


class ToolError(MeshflowError):
    """Raise this in a tool to tell the model what went wrong instead of failing the agent."""


class NobodyToAsk(MeshflowError):
    """The run needs a person's answer, and has no way to get one.

    `need` says what the answer is for, and a server may show it to its client.
    """

    def __init__(self, message: str, need: str = "") -> None:
        super().__init__(message)
        self.need = need


class ReplicaLost(MeshflowError):
    """A served run cannot go on after its server has died."""


class RunChanged(MeshflowError):
    """A run is being resumed with other inputs or other nodes than those in its journal."""


class RunTaken(MeshflowError):
    """Another attempt owns the run."""


class RunEnded(MeshflowError):
    """A run has ended, and so has not accepted what was sent to it. `message` says so."""

    def __init__(self, message: str = "the run has ended; start another with this message") -> None:
        super().__init__(message)


class InboxFull(MeshflowError):
    """A run has as many unread messages as it may."""


class ThreadBusy(MeshflowError):
    """A thread has a turn at work, and the new one will not or may not wait."""


class LineFull(ThreadBusy):
    """As many turns wait in a thread as may."""


class TurnRefused(MeshflowError, ValueError):
    """A turn does not fit its thread."""


class UnknownTurn(TurnRefused, LookupError):
    """A thread has no turn with the id that was given as `replaces`."""


class RunPaused(MeshflowError):
    """Raised by a stream that is not of chunks, and so has no other way to say that it has paused.

    Args:
        result: The paused run's, with what it waits for in `pending`.
    """

    def __init__(self, result: Result[Any]) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        tools = ", ".join(call.name for call in self.result.pending)
        return "the run is paused" + (f", and waits for a verdict on {tools}" if tools else "")


def reworded(error: ModelError, message: str) -> ModelError:
    """A new error of the same kind, with no trace of the old one's words."""
    new = ModelError(
        message, status_code=error.status_code, retryable=error.retryable, code=error.code
    )
    if error.advice:
        new.advice = error.advice
    return new


def refuses_task(error: Exception | None) -> bool:
    return isinstance(error, Blocked | ModelError) and error.is_task


def leaves(error: BaseException) -> Iterator[BaseException]:
    """The exceptions inside any nest of exception groups."""
    if isinstance(error, BaseExceptionGroup):
        for inner in error.exceptions:
            yield from leaves(inner)
    else:
        yield error


def describe(error: BaseException) -> str:
    """A message that is never empty and never hides behind a group's summary."""
    said = ((vars(leaf).get(SHOWN, str(leaf)), type(leaf).__name__) for leaf in leaves(error))
    return "; ".join(text.strip() or name for text, name in said)
