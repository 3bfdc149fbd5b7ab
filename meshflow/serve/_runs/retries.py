"""What a server must remember of a client's messages, since the client's history does not say.

Each list is kept as a log of its own, under an id that no route takes for a run's.
"""

from __future__ import annotations

import hashlib
import itertools
import json
from collections.abc import Iterable

import anyio
import attrs

from meshflow._data.messages import Message
from meshflow._data.notes import note_of
from meshflow.serve._runs.following import calls_in
from meshflow.serve._runs.found import FoundRun
from meshflow.serve._runs.store import RunLogs, StoreError, with_retries
from meshflow.serve._web.bodies import RunRequest
from meshflow.serve._web.events import log_failure

MAX_ITEMS = 100
POLL_SECONDS = 0.05


@attrs.frozen
class Listing:
    """Such as the runs that have answered one message, whose replies the client may drop."""

    store: RunLogs
    log_id: str

    @classmethod
    def under(cls, store: RunLogs, owner: str, key: str) -> Listing:
        return cls(store, _digest(owner, key))

    async def items(self) -> list[str]:
        record = await with_retries(self.store.record, self.log_id)
        return [] if record is None else list(json.loads(record.summary))

    async def add(self, item: str) -> None:
        await self.change(item, is_listed=True)

    async def change(self, item: str, *, is_listed: bool) -> None:
        try:
            others = [each for each in await self.items() if each != item]
            items = json.dumps([*others, *[item] * is_listed][-MAX_ITEMS:])
            await with_retries(self.store.delete, self.log_id)
            await with_retries(self.store.create, self.log_id, "", items)
            await self.store.append_with_retries(self.log_id, 0, ["{}"], items, True)
        except StoreError as error:
            log_failure("remembering a client's message", error)


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


@attrs.frozen
class RefusedTasks:
    """Those of one conversation, for a protocol that cannot tell its client to drop one."""

    _listing: Listing
    _task: str

    @classmethod
    async def sift(
        cls, store: RunLogs, owner: str, wanted: RunRequest
    ) -> tuple[RefusedTasks, RunRequest]:
        """Also returns `wanted` without them in its history, and without what follows each."""
        said = [*(m.content for m in wanted.history if m.role == "user"), wanted.task or ""]
        *earlier, task = itertools.accumulate(said, _digest, initial="")
        listing = Listing.under(store, owner, f"refused after {_digest(said[0])}")
        refused, keys = await listing.items(), iter(earlier[1:])
        if task in refused:  # it is being tried again
            await listing.change(task, is_listed=False)
        history, is_refused = list[Message](), False
        for message in wanted.history:
            is_refused = next(keys) in refused if message.role == "user" else is_refused
            history += [] if is_refused else [message]
        return cls(listing, task), attrs.evolve(wanted, history=history)

    async def add(self) -> None:
        await self._listing.add(self._task)


async def notes_of(runs: Iterable[FoundRun]) -> list[Message]:
    """Of the calls of `runs`, which are first stopped, since another is to take their place."""
    notes = []
    for run in runs:
        await run.stop()
        while (chunks := await run.final_chunks()) is None:  # noqa: ASYNC110  (any replica ends it)
            await anyio.sleep(POLL_SECONDS)
        notes += [note_of(call, call.caller) for call in calls_in(chunks)]
    return notes
