"""Calling a served run's `on_end` again, since no later attempt reports an ended run's usage."""

from __future__ import annotations

from typing import Any

import anyio
import attrs

from meshflow._data.results import Result
from meshflow._engine.hooks import OnEnd, call_on_end
from meshflow._journal.lease import Lease
from meshflow.serve._web.events import log_failure

WAITS = (0.25, 1, 4, 16, 64, 256)
"""Seconds before each further call."""


@attrs.frozen
class Unreported:
    on_end: OnEnd
    result: Result[Any]
    lease: Lease | None

    async def report(self, run_id: str, closing: anyio.Event) -> None:
        """Once `closing` is set, it makes one last try."""
        for seconds in WAITS:
            with anyio.move_on_after(seconds):
                await closing.wait()
            is_last = closing.is_set()
            try:
                await call_on_end(self.on_end, self.result)
            except Exception as error:
                log_failure(f"on_end of the run {run_id}", error)
                if is_last:
                    return
            else:
                if self.lease is not None:
                    await self.lease.mark_reported()
                return
