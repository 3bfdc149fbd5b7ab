"""What a client sends to a run that exists."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import TypeAlias

import attrs

from meshflow._data.chunks import StreamChunk
from meshflow._data.messages import Message, ToolCall
from meshflow._data.verdicts import check_verdict, denial
from meshflow._engine.job import Job
from meshflow._nodes.options import RunOptions
from meshflow._runs.errors import InvalidInput
from meshflow._util.json_values import require_shallow


@attrs.frozen
class Approve:
    """Lets a tool's call run. If the call is a Flow's question, that gets `value`."""

    call_id: str
    value: object = True


@attrs.frozen
class Deny:
    """Refuses a tool's call. If the call is a Flow's question, that gets `value`."""

    call_id: str
    reason: object = ""
    value: object = False


@attrs.frozen
class Answer:
    """Gives a Flow's question any JSON. For a tool's call, `value` must be a verdict."""

    call_id: str
    value: object


@attrs.frozen
class Say:
    """Amends the run's task."""

    message: Message


@attrs.frozen
class Stop:
    """Ends the run for good."""


Verdict: TypeAlias = Approve | Deny | Answer
Input: TypeAlias = Verdict | Say | Stop

Tally = Callable[[str, list[StreamChunk]], Mapping[str, int] | None]
"""Given a run's id and its saved stream, it counts what the client's own messages have of that."""


@attrs.frozen
class Inputs:
    """A client's verdicts for one run, and what the response to them depends on."""

    run_id: str
    verdicts: Sequence[Verdict]
    answer_is_text: bool = attrs.field(default=False, kw_only=True)
    tally: Tally = attrs.field(default=lambda run_id, chunks: None, kw_only=True)
    is_background: bool = attrs.field(default=False, kw_only=True)
    """The rest of the run does not end with this client's connection."""
    must_end_well: bool = attrs.field(default=False, kw_only=True)
    """After an error or a refusal, the client would wait for its calls for ever."""
    then: Callable[[], Job] | None = attrs.field(default=None, kw_only=True)
    """It is set if a new message came too. Call it once the rest of the run has been rendered."""
    message_id: str = attrs.field(default="", kw_only=True)
    gives_up: bool = attrs.field(default=False, kw_only=True)
    """The client has dismissed the calls, and has answered none."""


def values_of(inputs: Iterable[Input], questions: Container[str]) -> dict[str, object]:
    """Returns what the journal saves for each call. `questions` has the ids of a Flow's."""
    values: dict[str, object] = {}
    for each in inputs:
        if not isinstance(each, Say | Stop):
            try:
                value = each.value if each.call_id in questions else _for_tool(each)
                require_shallow("it", value)
            except (TypeError, ValueError) as error:
                raise InvalidInput(f"`answer`: {error}") from None
            if values.setdefault(each.call_id, value) != value:
                raise InvalidInput("one call has been given two different answers")
    return values


def _for_tool(verdict: Verdict) -> object:
    if not isinstance(verdict, Answer):
        return isinstance(verdict, Approve) or denial(verdict.reason)
    if not isinstance(verdict.value, bool | str):
        raise InvalidInput(
            "the answer to a tool's call must be true, false or the reason for a denial, "
            "and cannot change its arguments"
        )
    check_verdict(verdict.value)
    return verdict.value


def with_approver(job: Job, options: RunOptions) -> RunOptions:
    """If the job's client cannot give verdicts, and the server gives none, each is a denial."""
    return options if job.can_answer or options.get("approve") else options | {"approve": _deny}


async def _deny(call: ToolCall) -> str:
    return "it needs a person's approval, which cannot be asked for in this chat"
