"""A run that a request has named, as the journal has it."""

from __future__ import annotations

from typing import Any

import attrs

from meshflow._data.chunks import StreamChunk
from meshflow._journal.served_queries import RunRow
from meshflow.serve._durable.runner import OUTCOME, STREAM
from meshflow.serve._runs.follower import Position
from meshflow.serve._runs.journal_table import UnknownRun
from meshflow.serve._runs.responses import Following
from meshflow.serve._runs.runner import RUN_ID, summary
from meshflow.serve._runs.service import DurableRuns
from meshflow.serve._web.files import without_opaque


@attrs.frozen
class JournaledRun:
    """A `FoundRun`. `outcome` is that of its last attempt to pause or end, if any has."""

    run: RunRow
    outcome: Any
    runs: DurableRuns

    @classmethod
    async def find(cls, runs: DurableRuns, run_id: str) -> JournaledRun | None:
        if not RUN_ID.fullmatch(run_id):
            return None
        try:
            run, outcome = await runs.served.read(run_id, OUTCOME)
        except UnknownRun:
            return None
        return cls(run, outcome, runs)

    @property
    def owner(self) -> str:
        return self.run.owner

    async def describe(self) -> dict[str, Any]:
        run, state = self.run, summary("running", self.run.usage)
        if run.is_settled:
            state = without_opaque(self.outcome["summary"]) | {"usage": state["usage"]}
        asked = [] if run.has_ended or run.is_stopped else await self.runs.served.questions(run)
        pending = [question.to_dict() for question, is_pending in asked if is_pending]
        return {"id": run.id, **state, "pending": pending}

    async def stop(self) -> None:
        await self.runs.dispatcher.stop(self.run.id)

    async def final_chunks(self) -> list[StreamChunk] | None:
        if not (await self.runs.served.find(self.run.id)).has_ended:
            return None
        _, saved = await self.runs.served.read(self.run.id, STREAM)
        return list(map(StreamChunk.from_dict, saved["chunks"]))

    def events(self, last_event_id: str) -> Following | None:
        at = Position.parse(last_event_id, self.run)
        if self.run.has_ended and at.is_end_of(self.run, self.outcome):
            return None
        return self.runs.events(self.run, at)
