"""Reading a run's events from one attempt to the next."""

from __future__ import annotations

import json
import re
import weakref
from collections.abc import Mapping
from typing import Any

import anyio
import attrs
from starlette.exceptions import HTTPException

from meshflow._data.chunks import StreamChunk
from meshflow._journal.served_queries import RunRow
from meshflow._util.timings import timings
from meshflow.serve._durable.runner import OUTCOME, STREAM, log_id
from meshflow.serve._runs.journal_table import ServedRuns
from meshflow.serve._runs.log import chunk_line, log_failure, sse
from meshflow.serve._runs.seen import saved_chunks
from meshflow.serve._runs.store import RunLogs, StoreError, one_read, with_retries
from meshflow.serve._web.response import Write

_EVENT_ID = re.compile(r"(\d{1,9})(s?)-(\d{1,18})", re.ASCII)


@attrs.frozen
class Position:
    """What a reader has: the start of an attempt's log, or with `is_saved` of its saved stream."""

    attempt: int = 0
    is_saved: bool = False
    count: int = 0

    @classmethod
    def parse(cls, event_id: str, run: RunRow) -> Position:
        if event_id in ("", "0"):
            return cls()
        if not (match := _EVENT_ID.fullmatch(event_id)) or int(match[1]) > run.attempt:
            raise HTTPException(400, "Last-Event-ID must be the id of one of this run's events")
        return cls(int(match[1]), bool(match[2]), int(match[3]))

    def is_end_of(self, run: RunRow, outcome: Mapping[str, Any]) -> bool:
        """For a run that is settled."""
        length = outcome["saved" if self.is_saved else "logged"]
        return (self.attempt, self.count) == (run.attempt, length)


class _Lines(list[str]):
    """Unlike a list, it can be weakly referred to."""


class SavedEvents:
    """Streams from the journal, of which all the readers of one attempt hold a single copy."""

    def __init__(self, served: ServedRuns) -> None:
        self._served = served
        self._in_use = weakref.WeakValueDictionary[tuple[str, int], _Lines]()
        self._lock = anyio.Lock()

    async def read(self, run: RunRow) -> list[str] | None:
        """`None` if the journal has another attempt's."""
        async with self._lock:
            if (lines := self._in_use.get((run.id, run.attempt))) is None:
                _, saved = await self._served.read(run.id, STREAM)
                if saved["attempt"] == run.attempt:
                    lines = _Lines(map(chunk_line, saved_chunks(saved)))
                    self._in_use[run.id, run.attempt] = lines
            return lines


class Follower:
    """One reader. Its `run` is kept up to date from outside, by one query for all followers."""

    def __init__(
        self,
        served: ServedRuns,
        saved: SavedEvents,
        logs: RunLogs,
        name: str,
        run: RunRow,
        at: Position,
    ) -> None:
        self.run_id = run.id
        self._served = served
        self._saved = saved
        self._logs = logs
        self._name = name
        self._run: RunRow | None = run
        self._at = at
        self._changed = anyio.Event()

    def update(self, run: RunRow | None) -> None:
        """`None` if the run has been forgotten."""
        old, self._run = self._run, run
        if run is None or old is None or (run.attempt, run.state) != (old.attempt, old.state):
            self._changed.set()

    async def follow(self, write: Write) -> None:
        """Write events until one is `done`."""
        while (run := self._run) is not None:
            self._changed = anyio.Event()
            if run.state == "running":
                while not self._changed.is_set():
                    if await self._from_log(run, write):
                        return
                    # A store need not wait for a log that it lacks.
                    with anyio.move_on_after(timings.log_read / 4):
                        await self._changed.wait()
            elif run.is_settled and await self._to_the_end(run, write):
                return
            await self._changed.wait()

    async def until_settled(self) -> None:
        while self._run is not None and not self._run.is_settled:
            self._changed = anyio.Event()
            await self._changed.wait()

    async def _to_the_end(self, run: RunRow, write: Write) -> bool:
        """Returns whether it wrote the `done` of the attempt that `run` has settled with."""
        now, outcome = await self._served.read(run.id, OUTCOME)
        if now.attempt != run.attempt or self._at.is_end_of(run, outcome):
            return run.has_ended
        is_in_saved = (self._at.attempt, self._at.is_saved) == (run.attempt, True)
        if outcome["logged"] and not is_in_saved and await self._from_log(run, write):
            return True
        if (lines := await self._saved.read(run)) is None:
            return False
        at = self._at.count if is_in_saved and self._at.count < len(lines) else 0
        while events := one_read(lines, at):
            await self._write(write, Position(run.attempt, True, at), events)
            at += len(events)
        return True

    async def _from_log(self, run: RunRow, write: Write) -> bool:
        """Write events until there are no more for now. Returns whether the last was `done`."""
        log, wait = log_id(run.id, run.attempt), timings.log_read
        while True:
            at = self._at if self._at.attempt == run.attempt else Position(run.attempt)
            try:
                events = await with_retries(self._logs.read, log, at.count, wait)
            except StoreError as error:
                log_failure(f"following the run {run.id}", error)
                return False
            if not events:
                return False
            await self._write(write, at, events)
            if json.loads(events[-1])["kind"] == "done":
                return True

    async def _write(self, write: Write, after: Position, events: list[str]) -> None:
        restart = StreamChunk("restart", node_name=self._name)
        frames = [sse(chunk_line(restart))] if self._at.count and after != self._at else []
        prefix = f"{after.attempt}{'s' * after.is_saved}"
        frames += (sse(event, f"{prefix}-{n}") for n, event in enumerate(events, after.count + 1))
        await write("".join(frames))
        self._at = attrs.evolve(after, count=after.count + len(events))
