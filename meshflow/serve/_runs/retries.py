"""Which runs have answered a client's message, for a client that drops a reply to get another.

The list is kept as a log of its own, under an id that no route takes for a run's.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable

import anyio
import attrs

from meshflow._data.messages import Message
from meshflow._data.notes import note_of
from meshflow.serve._runs.following import calls_in
from meshflow.serve._runs.found import FoundRun
from meshflow.serve._runs.store import RunLogs, StoreError, with_retries
from meshflow.serve._web.events import log_failure

MAX_RUNS = 100
POLL_SECONDS = 0.05


@attrs.frozen
class Replies:
    store: RunLogs
    log_id: str

    @classmethod
    def to(cls, store: RunLogs, owner: str, message_key: str) -> Replies:
        return cls(store, hashlib.sha256(ascii((owner, message_key)).encode()).hexdigest())

    async def run_ids(self) -> list[str]:
        record = await with_retries(self.store.record, self.log_id)
        return [] if record is None else list(json.loads(record.summary))

    async def add(self, run_id: str) -> None:
        try:
            ids = json.dumps([*await self.run_ids(), run_id][-MAX_RUNS:])
            await with_retries(self.store.delete, self.log_id)
            await with_retries(self.store.create, self.log_id, "", ids)
            await self.store.append_with_retries(self.log_id, 0, ["{}"], ids, True)
        except StoreError as error:
            log_failure(f"listing the run {run_id} under its message", error)


async def notes_of(runs: Iterable[FoundRun]) -> list[Message]:
    """Of the calls of `runs`, which are first stopped, since another is to take their place."""
    notes = []
    for run in runs:
        await run.stop()
        while (chunks := await run.final_chunks()) is None:  # noqa: ASYNC110  (any replica ends it)
            await anyio.sleep(POLL_SECONDS)
        notes += [note_of(call, call.caller) for call in calls_in(chunks)]
    return notes
