"""Calling a served run's `on_end` again, since no later attempt reports an ended run's usage."""

from __future__ import annotations

from typing import Any

import anyio
import attrs

from meshflow._data.results import Result
from meshflow._engine.hooks import ON_END_SECONDS, OnEnd, call_on_end
from meshflow._engine.recorder import RunRecorder
from meshflow._journal.database import StorageError
from meshflow._runs.errors import log_failure
from meshflow._util.timings import timings


@attrs.frozen
class Unreported:
    on_end: OnEnd
    result: Result[Any]
    recorder: RunRecorder

    async def keep_trying(self, closing: anyio.Event) -> None:
        """Once `closing` is set, it makes one last try."""
        for seconds in timings.on_end_retries:
            with anyio.move_on_after(seconds):
                await closing.wait()
            is_last = closing.is_set()
            if await self.report() or is_last:
                return

    async def report(self) -> bool:
        """Returns whether it is off this process's hands. A journal keeps two from doing it."""
        is_reported = False
        try:
            if not await self.recorder.begin_report(2 * ON_END_SECONDS):
                return True
            try:
                await call_on_end(self.on_end, self.result)
                is_reported = True
            except Exception as error:
                log_failure(f"on_end of the run {self.result.run_id}", error)
            await self.recorder.end_report(is_reported=is_reported)
        except StorageError as error:
            log_failure(f"recording on_end of the run {self.result.run_id}", error)
        return is_reported
