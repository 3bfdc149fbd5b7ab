"""How a run ends. Events go in; the status, and the `error` chunks to send, come out. No I/O.

The status is that of the first row that fits:

| What happened                                              | Status    | Fatal error    |
|------------------------------------------------------------|-----------|----------------|
| The root node failed, and not while cleaning up for a stop | failed    | its failure    |
| The run was stopped by a failure, such as its timeout      | failed    | that failure   |
| `on_chunk` or `on_end` raised, or the last write failed    | failed    | that exception |
| The run was stopped by a pause                             | paused    |                |
| The root node had no answer before the run was stopped     | cancelled |                |
| Something failed on the way to the answer                  | partial   |                |
| Nothing failed                                             | completed |                |

`error` chunks are ordered so that the first is the root cause:

- The failure of an open node is sent at once, and closes that node.
- Any other failure is *held* until the run goes on or ends, and so follows the closing chunks of
  the nodes that it cancels.
- A failure in cleaning up after a cancellation is *deferred* until the run ends, and so follows
  the cause of that cancellation.
"""

from __future__ import annotations

import attrs

from meshflow._data.chunks import StreamChunk, error_chunk
from meshflow._data.errors import describe, leaves
from meshflow._data.results import Status
from meshflow._data.usage import Usage


class Ending:
    """The methods that return chunks expect the caller to send them, in order."""

    def __init__(self, name: str) -> None:
        self.cause: Exception | str | None = None
        """Why the run is stopping: a failure of the whole run, or the reason for a cancel."""
        self.first_error: Exception | None = None
        self.fatal_error: Exception | None = None
        self.is_paused = False
        self._name = name
        self._answered = False
        self._concluded = False
        self._cancelled = False
        self._root_failure: Exception | None = None
        self._hook_failures: tuple[Exception, ...] = ()
        # By identity, with each exception inside a group mapped to that group.
        self._reported: dict[int, Exception] = {}
        self._held: list[StreamChunk] = []
        self._deferred: dict[int, tuple[Exception, StreamChunk]] = {}

    # Events

    def stopped(self, cause: Exception | str) -> None:
        """Somebody asked the run to stop. The first cause stands."""
        if self.cause is None:
            self.cause = cause

    def paused(self) -> None:
        if self.cause is None:
            self.cause, self.is_paused = "paused", True

    def timed_out(self, error: Exception) -> None:
        """The deadline has passed. It is noticed late, so it replaces a cause given meanwhile."""
        self.cause = error

    def node_failed(
        self, error: Exception, chunk: StreamChunk, *, stopping: bool, scope_cancelled: bool
    ) -> list[StreamChunk]:
        """A node failed. `chunk` has its `node_id` if the node is open.

        `stopping` says that the whole run is being cancelled, and `scope_cancelled` that the
        node's own task is. If no chunks are returned, the node still needs a closing chunk.
        """
        self._reported.update({id(part): error for part in (error, *leaves(error))})
        # Once a failure is out, a cancelled scope is its effect, and there is no cause to wait for.
        if stopping or (scope_cancelled and self.first_error is None):
            self._deferred[id(error)] = error, attrs.evolve(chunk, node_id=0)
            return []
        self._hold(error, chunk)
        return self.went_on() if chunk.node_id else []

    def went_on(self) -> list[StreamChunk]:
        """The run is going on, so it has recovered from whatever is held."""
        held, self._held = self._held, []
        return held

    @property
    def is_holding(self) -> bool:
        return bool(self._held)

    def root_answered(self) -> None:
        self._answered = self.cause is None

    def root_failed(self, error: Exception) -> None:
        self._root_failure = error

    def hook_failed(self, error: Exception) -> None:
        self._hook_failures += (error,)

    def conclude(self, usage: Usage) -> list[StreamChunk]:
        """The work is over. Call this again after a hook fails, for the chunk that it adds."""
        if not self._concluded:
            self._concluded = True
            self._decide(usage)
            for error, chunk in self._deferred.values():
                self._hold(error, chunk)
        for error in self._hook_failures:
            self._fail_run(error, usage)
        return self.went_on()

    # The outcome, once concluded

    @property
    def status(self) -> Status:
        if self.fatal_error is not None:
            return "failed"
        if self.is_paused:
            return "paused"
        if self._cancelled:
            return "cancelled"
        return "completed" if self.first_error is None else "partial"

    @property
    def failures(self) -> list[Exception]:
        """Every failure that has an `error` chunk."""
        return list({id(error): error for error in self._reported.values()}.values())

    def _decide(self, usage: Usage) -> None:
        cause, failure = self.cause, self._root_failure
        in_cleanup = cause is not None and id(failure) in self._deferred
        if failure is not None and failure is not cause and not in_cleanup:
            self.fatal_error = failure  # a reader who left on seeing it changes nothing
        elif isinstance(cause, Exception):
            self._fail_run(cause, usage)
        elif not (self._answered or self.is_paused):
            self._cancelled = True
            message = f"cancelled: {cause}" if cause else "cancelled"
            self._held.append(error_chunk(message, "Cancelled", self._name, usage))

    def _fail_run(self, error: Exception, usage: Usage) -> None:
        if self.fatal_error is None:
            self.fatal_error = error
        if id(error) not in self._reported:
            self._reported[id(error)] = error
            self._hold(error, error_chunk(describe(error), type(error).__name__, self._name, usage))

    def _hold(self, error: Exception, chunk: StreamChunk) -> None:
        if self.first_error is None:
            self.first_error = error
        self._held.append(chunk)
