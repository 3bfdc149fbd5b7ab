"""The keywords that every way of starting a run takes."""

from __future__ import annotations

import os
import typing
from collections.abc import Awaitable, Callable, Iterable
from typing import TYPE_CHECKING, Any, Generic, TypedDict

import attrs

from meshflow._data.chunks import StreamChunk
from meshflow._data.files import File
from meshflow._data.messages import Message, call_ids
from meshflow._data.results import Result
from meshflow._engine.job import Job, Options
from meshflow._engine.recorder import RunRecorder
from meshflow._http.connections import Connections, check_open
from meshflow._journal.journal import Journal, checked_run_id, lease_on
from meshflow._nodes.middleware import Middleware, checked_middleware
from meshflow._steps.budget import Budget
from meshflow._steps.settings import Approver, Settings
from meshflow._util import checks
from meshflow.models._base import Model

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    from meshflow._journal.lease import Lease

    Given = TypeVar("Given", default=Any)
else:
    Given = typing.TypeVar("Given")


class RunOptions(TypedDict, Generic[Given], total=False):
    """The keywords of every method that starts a run, such as `run`, `stream` and `kickoff`.

    Attributes:
        history: The conversation so far, which every agent sees.
        files: Images, PDFs and texts that go with the task.
        deps: Anything of yours, for tools, flows and middleware.
        model: Overrides every agent's model. A plain function of the Agent may choose one for
            each, or return `None` to leave it its own.
        reasoning: Overrides every agent's `reasoning`.
        timeout: Wall-clock seconds for the whole run.
        budget: Limits on what the run may spend.
        approve: Awaited for each call that needs approval. It returns `True` or an `Approve`,
            or else `False`, a reason or a `Deny`.
        middleware: Around every agent's model calls and tool calls, outside that agent's own.
        on_chunk: A plain function that sees every chunk in order, even once the reader has gone.
        on_end: Awaited once before `done`, however the run ends, and shielded from cancellation.
        buffer_size: How many chunks may be unread before the agents wait. 64 by default.
        journal: Saves the run as it goes. It needs a `run_id` or a `thread`.
        run_id: The run's name in the journal. If the journal has it, it is resumed.
        thread: The id of a conversation that the journal keeps. The run is its next turn, and gets
            the earlier ones as its history. `history` only seeds a new thread.
        owner: Whose run and thread it is. Two owners' threads never meet.
        when_busy: If another turn is at work: `queue` (the default), `interrupt` or `reject`.
        replaces: The `run_id` of a turn that leaves the thread, with those after it.
        connections: Open `Connections`, whose idle ones its models use and add to.
    """

    history: Iterable[Message]
    files: Iterable[File]
    deps: Given
    model: Model | str | Callable[[Any], Model | str | None] | None
    reasoning: str | None
    timeout: float | None
    budget: Budget | None
    approve: Approver | None
    middleware: Iterable[Middleware]
    on_chunk: Callable[[StreamChunk], object] | None
    on_end: Callable[[Result[Any]], Awaitable[object]] | None
    buffer_size: int
    journal: Journal | None
    run_id: str | None
    thread: str | None
    owner: str
    when_busy: str
    replaces: str | None
    connections: Connections | None


_KEYWORDS = RunOptions.__annotations__
_OF_THE_ENGINE, _USUAL_OPTIONS = attrs.fields_dict(Options), Options()
_OF_THE_JOB = ("history", "files", "timeout", "thread", "when_busy", "replaces")
_READ_ELSEWHERE = (*_OF_THE_JOB, "journal", "run_id", "owner")


def job_of(keywords: RunOptions, **fields: Any) -> Job:
    for key in keywords.keys() & _OF_THE_JOB:
        fields[key] = keywords.get(key)
    return Job(**fields)


def read_keywords(keywords: RunOptions, job: Job) -> tuple[Options, Settings]:
    """Check `keywords`, and divide them between the engine and the steps."""
    if unknown := keywords.keys() - _KEYWORDS.keys():
        known = ", ".join(_KEYWORDS)
        raise TypeError(f"a run has no keyword {min(unknown)!r}; it takes {known}")
    rest: dict[str, Any] = {k: v for k, v in keywords.items() if k not in _READ_ELSEWHERE}
    given = {key: rest.pop(key) for key in rest.keys() & _OF_THE_ENGINE.keys()}
    options = Options(**given) if given else _USUAL_OPTIONS
    if "middleware" in rest:
        rest["middleware"] = checked_middleware(rest["middleware"])
    if (connections := keywords.get("connections")) is not None:
        check_open(connections)
    return options, Settings(**rest, call_ids=call_ids(job.history))


def recorder_of(
    keywords: RunOptions, served_id: str | None = None, owner: str | None = None
) -> RunRecorder:
    """Returns the recorder that `journal=` and `run_id=` ask for. A server gives the rest."""
    if (lease := lease_of(keywords, served_id, owner)) is None:
        return RunRecorder(served_id)
    from meshflow._replay.attempt import Attempt

    return Attempt(lease)


def lease_of(
    keywords: RunOptions, served_id: str | None = None, owner: str | None = None
) -> Lease | None:
    journal, run_id = keywords.get("journal"), keywords.get("run_id")
    is_turn = keywords.get("thread") is not None
    if journal is None:
        for name in ("run_id", "thread", "owner") if keywords else ():
            if keywords.get(name) is not None:
                raise ValueError(f"{name}= needs a journal=, or nothing would be saved")
        return None
    checks.instance("journal", journal, Journal)
    if run_id is None and not is_turn:
        raise ValueError("journal= needs a run_id=, by which the run can be resumed")
    if run_id is None:
        run_id = served_id or os.urandom(12).hex()
    if owner is None and (is_turn or "owner" in keywords):
        owner = checks.instance("owner", keywords.get("owner", ""), str)
    return lease_on(journal, checked_run_id(run_id), owner)
