"""A race's winner, and what the other members had sent by the time they stopped."""

from __future__ import annotations

from meshflow._engine.durable import playback
from meshflow._engine.durable.record import Record


class Race:
    def __init__(self, record: Record) -> None:
        self._record = record

    async def replay_losers(self) -> tuple[int, str] | None:
        """If an earlier attempt had a winner, this returns its position and name."""
        if (winner := self._record.get("winner")) is None:
            return None
        if (losers := self._record.get("losers")) is not None:
            await playback.play_all(self._record, losers["branches"])
        return winner["index"], winner["name"]

    def finished(self, index: int, name: str) -> None:
        """The first to finish is saved at once, since the others may be slow to stop."""
        record = self._record
        if record.get("winner") is None:
            record.put("winner", {"index": index, "name": name})
            failed = [loser for loser in self._losers() if loser.failure is not None]
            record.put("losers", {"branches": playback.branches_of(failed)})
            for loser in self._losers():
                loser.withdraw_questions()

    async def save_losers(self) -> None:
        self._record.put("losers", {"branches": playback.branches_of(self._losers())})
        await self._record.attempt.commit()

    def _losers(self) -> list[Record]:
        keys = (f"member {self._record.get('winner')['index']}",)
        return [child for child in self._record.children if child.keys != keys]
