"""The run table, which has a row for each served run.

`LogTable` keeps a row in the header of the run's log. `JournalTable` keeps it in a journal, where
it outlives the process, so only that table's runs can have a second attempt.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Protocol

import attrs

from meshflow._data.messages import Message
from meshflow._engine.job import Job
from meshflow._engine.recorder import RunRecorder
from meshflow._engine.run import Run
from meshflow._journal.rows import Question
from meshflow._journal.served_queries import Listed, Poll, RunRow
from meshflow._nodes.options import RunOptions
from meshflow._runs.inputs import Input
from meshflow._runs.log import LogWriter
from meshflow._runs.seen import SavedStream
from meshflow._runs.view import EndState

# These are the keys of a served run's entries in a journal. docs/journal.md says what each holds.
JOB, OUTCOME, STREAM, SHOWN, CHANGE, NEXT = "job", "outcome", "stream", "shown", "change", "next"


@attrs.define(kw_only=True)
class ServedAttempt:
    """An attempt that a table has reserved for this process. A run without a journal has one."""

    table: RunTable
    run_id: str
    recorder: RunRecorder
    log: LogWriter
    is_attached: bool
    number: int = 0
    stream: SavedStream | None = None
    """It collects the chunks, if the table keeps a copy of them."""
    by_worker: bool = False
    is_last: bool = False
    """It only ends the run, or replays its finished result, so nothing interrupts it."""
    shown: Mapping[str, int] = attrs.field(factory=dict)
    """The `tally` of what its client has from earlier attempts."""


@attrs.frozen(kw_only=True)
class AttemptEnd:
    state: str
    """The result's status, or `due` if another attempt must follow."""
    summary: dict[str, Any]
    end_state: EndState
    lines: list[str]
    """The events that the log still lacks. The last is `done`."""
    pending: Sequence[str] = ()
    """The ids of the calls that a paused attempt waits for."""
    for_next_turn: Sequence[Message] = ()
    """These unread messages start the thread's next turn."""


@attrs.frozen(kw_only=True)
class StoredRun:
    """A run as its table has it."""

    table: RunTable
    row: RunRow
    summary: dict[str, Any]
    """What `GET /runs/{id}` answers, apart from the id."""
    logged: int | None
    saved: int | None = None
    """These count the events of its log and of its saved stream, once a journal has an outcome."""
    questions: Sequence[tuple[Question, bool]] = ()
    """Each question that it has asked comes with whether that is pending."""


class RunTable(Protocol):
    """`take` and `post` raise `UnknownRun`. Any method may raise `StoreError` or `StorageError`."""

    needs_log: bool
    """The row is a part of the log, so a run that loses its log cannot be followed or stopped."""
    outlives_process: bool

    def new_attempt(
        self, run_id: str, owner: str, options: RunOptions, *, is_attached: bool
    ) -> ServedAttempt:
        """Returns a new run's first attempt. This stores nothing."""

    async def create(
        self, attempt: ServedAttempt, owner: str, job: Job, *, if_first: Exception | None = None
    ) -> bool:
        """Add the row, and return whether it is reserved for `attempt`.

        It is not if the job's key has a run already, or if a background turn is queued.
        `if_first` is raised, and nothing is added, unless the run is a turn that must wait.
        """

    def fetcher(self, attempt: ServedAttempt, run: Run) -> Callable[[], Awaitable[None]] | None:
        """Returns what brings the run the messages that other replicas have accepted."""

    async def take(self, run_id: str) -> ServedAttempt | RunRow:
        """Reserve the next attempt of a run that nobody holds. Otherwise this returns its row."""

    async def post(self, run_id: str, *inputs: Input) -> RunRow:
        """Put `inputs` in the run's inbox. Raises `Conflict` if it cannot take one."""

    async def finish(self, attempt: ServedAttempt, end: AttemptEnd) -> RunRow | None:
        """Save how the attempt ended, and log its `done`. Returns `None` if it is not saved."""

    async def read(self, run_id: str) -> StoredRun | None: ...

    async def listed(self, owner: str, context: str | None, run_id: str | None) -> list[Listed]:
        """Returns the latest `MAX_LISTED` of the owner's runs that have a context, or that one."""

    async def read_saved_stream(self, row: RunRow) -> list[str] | None:
        """Returns the events for a reader who finds the log gone, unless `row` is out of date."""

    async def poll(self, held: Sequence[ServedAttempt], followed: Sequence[str]) -> Poll:
        """Returns what needs attention, such as the requests to stop any of `held`."""
