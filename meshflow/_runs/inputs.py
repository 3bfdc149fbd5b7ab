"""What a client sends to a run that exists."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

import attrs

from meshflow._data.chunks import StreamChunk
from meshflow._data.messages import Message, ToolCall
from meshflow._data.verdicts import Approve, Deny
from meshflow._engine.job import Job
from meshflow._journal.rows import Question
from meshflow._nodes.options import RunOptions
from meshflow._runs.errors import InvalidInput
from meshflow._util.json_values import require_shallow


@attrs.frozen
class Answer:
    """Answers one call that waits. A chat client may not say which kind of call that is."""

    call_id: str
    value: object
    """A Flow's question gets this. So does a tool's call, if there is no `verdict`."""
    verdict: Approve | Deny | None = None
    is_result: bool = False
    """The client says that it has run the tool."""

    def to(self, question: Question) -> object:
        """Returns what `question` gets. Raises `InvalidInput` if it cannot take that."""
        if self.is_result and not question.on_client:
            raise InvalidInput(f"{question.tool} does not run on the client, so takes no result")
        is_failure = question.on_client and isinstance(self.verdict, Deny)
        takes_value = self.verdict is None or (question.is_ask and not is_failure)
        given = self.value if takes_value else self.verdict
        try:
            require_shallow("it", question.saved_answer(given))
        except (TypeError, ValueError) as error:
            raise InvalidInput(f"`answer`: {error}") from None
        return given


@attrs.frozen
class Say:
    """Amends the run's task."""

    message: Message
    key: str = ""
    """The run takes only the first of those that have this key."""


@attrs.frozen
class Stop:
    """Ends the run for good."""


Input: TypeAlias = Answer | Say | Stop

Tally = Callable[[str, list[StreamChunk]], Mapping[str, int] | None]
"""Given a run's id and its saved stream, it counts what the client's own messages have of that."""


@attrs.frozen
class Inputs:
    """A client's verdicts for one run, and what the response to them depends on."""

    run_id: str
    verdicts: Sequence[Answer]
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
    shows_rest: bool = attrs.field(default=True, kw_only=True)
    """The response has room for the rest of the run, before the turn that `then` gives."""


def values_of(inputs: Iterable[Input], questions: Mapping[str, Question]) -> dict[str, object]:
    """Returns what each call gets, by its id."""
    values: dict[str, object] = {}
    for each in (each for each in inputs if isinstance(each, Answer)):
        value = each.to(questions[each.call_id])
        if values.setdefault(each.call_id, value) != value:
            raise InvalidInput("one call has been given two different answers")
    return values


def with_approver(job: Job, options: RunOptions) -> RunOptions:
    """If the job's client cannot give verdicts, and the server gives none, each is a denial."""
    return options if job.can_answer or options.get("approve") else options | {"approve": _deny}


async def _deny(call: ToolCall) -> str:
    return "it needs a person's approval, which cannot be asked for in this chat"
