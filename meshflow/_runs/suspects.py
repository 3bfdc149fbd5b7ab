"""Finding the run that crashes its process, without using up the tries of those beside it."""

from __future__ import annotations

from contextlib import suppress

import anyio

from meshflow._journal import served_queries
from meshflow._journal.database import StorageError
from meshflow._journal.served_queries import RunRow
from meshflow._runs.errors import UnknownRun
from meshflow._runs.journal_table import JournalTable
from meshflow._runs.replica import Replica
from meshflow._runs.runner import Runner

SUSPECT_TRIES = 2
"""A run whose process has died after this many tries without progress is a suspect."""
SHORTEST_SECONDS, LONGEST_SECONDS = 1, 60


def is_suspect(run: RunRow) -> bool:
    return run.has_crashed and run.tries >= SUSPECT_TRIES and not run.is_stopped


class Trials:
    """While a suspect is on trial, this process takes up no other run that has crashed."""

    def __init__(self, table: JournalTable, replica: Replica) -> None:
        self._table = table
        self._replica = replica
        self._on_trial: str | None = None
        self._others_wait = False

    def in_turn(self, runs: list[RunRow]) -> list[RunRow]:
        """Those of `runs` that need not wait. They come with the most tried first."""
        suspects = [run for run in runs if is_suspect(run)]
        if not (suspects or self._on_trial):
            return runs
        self._others_wait |= self._on_trial is not None and any(run.has_crashed for run in runs)
        first = suspects[:1] if self._on_trial is None else []
        return first + [run for run in runs if not run.has_crashed]

    def admit(self, run: RunRow) -> bool:
        """Whether `run` may be taken up now. For a suspect, `watch` or `dismiss` must follow."""
        if not run.has_crashed or run.is_stopped:
            return True
        if self._on_trial is not None:
            self._others_wait = True
            return False
        if is_suspect(run):
            self._on_trial, self._others_wait = run.id, False
        return True

    def dismiss(self, run: RunRow) -> None:
        if self._on_trial == run.id:
            self._on_trial = None

    async def watch(self, run: RunRow, runner: Runner) -> None:
        """A suspect that lasts gets its try back, if another run could cause the next crash.

        Each trial is longer than the last, so that a run which is slow to crash is found too.
        """
        seconds = max(self._table.lease_seconds / 2, SHORTEST_SECONDS)
        try:
            with anyio.move_on_after(min(seconds * max(run.attempt - 2, 1), LONGEST_SECONDS)):
                await runner.ended.wait()
            if not runner.ended.is_set() and (self._others_wait or len(self._replica.runners) > 1):
                with suppress(StorageError, UnknownRun):
                    await self._table.change(run.id, served_queries.give_try_back)
        finally:
            self.dismiss(run)
