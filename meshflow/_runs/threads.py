"""One owner's threads, as an App has them: only those that its node's name began."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import anyio
import attrs

from meshflow._journal import thread_listing, turn_queries
from meshflow._journal.database import Transaction
from meshflow._journal.forgetting import Target, forget
from meshflow._journal.queue import QueueError
from meshflow._journal.rows import ThreadInfo, TurnDetails
from meshflow._replay import line
from meshflow._runs.errors import InvalidInput, UnknownThread
from meshflow._runs.service import Runs
from meshflow._runs.store import StoreError
from meshflow._runs.table import StoredRun
from meshflow._runs.view import served_message, served_said
from meshflow._util.timings import timings

T = TypeVar("T")

STOP_SECONDS = 30
"""A deletion waits this long for the thread's runs to stop, and to report their usage."""


@attrs.frozen
class Threads:
    """Each method that is given a thread's id raises `UnknownThread`."""

    _runs: Runs
    _owner: str

    async def list(self, limit: int, before: float | None) -> dict[str, Any]:
        work = partial(self._listed, limit=limit + 1, before=before)
        found = await self._runs.dispatcher.table.writer.database.run(work, writes=False)
        following = found[limit - 1].updated if len(found) > limit else None
        return {"threads": list(map(_served_info, found[:limit])), "next": following}

    async def get(self, thread: str, limit: int, before: str | None) -> dict[str, Any]:
        def read(tx: Transaction, serial: int) -> dict[str, Any]:
            page = {"limit": limit + 1}
            if before is not None:
                if (end := turn_queries.find(tx, before)) is None or end.thread != serial:
                    raise InvalidInput("`before` must be the run_id of one of this thread's turns")
                page["before"] = end.position
            turns, (info,) = (
                thread_listing.turns(tx, serial, **page),
                self._listed(tx, thread=thread),
            )
            following = turns[1].turn.run_id if len(turns) > limit else None
            return _served_info(info) | {
                "turns": [*map(_served, turns[-limit:])],
                "next": following,
            }

        return await self._within(thread, read, writes=False)

    async def rename(self, thread: str, title: str) -> dict[str, Any]:
        def work(tx: Transaction, serial: int) -> ThreadInfo:
            thread_listing.rename(tx, serial, title)
            return self._listed(tx, thread=thread)[0]

        return _served_info(await self._within(thread, work, writes=True))

    async def open_run(self, thread: str) -> StoredRun | None:
        """Returns the latest turn that is at work or queued, or else the latest that is paused."""
        with suppress(UnknownThread):
            turns = await self._within(thread, turn_queries.open_turns, writes=False)
            if live := [turn for turn in turns if turn.is_served and not turn.is_replaced]:
                latest = max(live, key=lambda turn: (turn.ticket or 0, turn.position))
                return await self._runs.get(latest.id)
        return None

    async def has_message(self, thread: str, message_id: str) -> bool:
        """Returns whether a chat client's message has begun one of its turns."""
        with suppress(UnknownThread):
            work = partial(turn_queries.answering, message_id=message_id)
            return await self._within(thread, work, writes=False) is not None
        return False

    async def delete(self, thread: str) -> None:
        def stop_all(tx: Transaction, serial: int) -> bool:
            """Returns whether a served turn has yet to end. One may arrive while this waits."""
            for turn in (turns := turn_queries.open_turns(tx, serial)):
                if not turn.is_stopped:
                    line.stop(tx, turn)
            return any(turn.is_served for turn in turns)

        dispatcher, writer = self._runs.dispatcher, self._runs.dispatcher.table.writer
        seconds, give_up = timings.line / 8, anyio.current_time() + STOP_SECONDS
        while await self._within(thread, stop_all, writes=True) and anyio.current_time() < give_up:
            dispatcher.look()
            await anyio.sleep(seconds := min(2 * seconds, timings.line))
        await forget(writer, Target(thread=thread, owner=self._owner))
        with suppress(StoreError, QueueError):  # a later poll does it
            await dispatcher.clear_forgotten()

    def _listed(self, tx: Transaction, **page: Any) -> tuple[ThreadInfo, ...]:
        name = self._runs.replica.config.node.name
        return tuple(thread_listing.threads(tx, owner=self._owner, node_name=name, **page))

    async def _within(
        self, thread: str, work: Callable[[Transaction, int], T], *, writes: bool
    ) -> T:
        def found(tx: Transaction) -> T:
            row = turn_queries.find_thread(tx, self._owner, thread, lock=writes)
            if row is None or row.node_name != self._runs.replica.config.node.name:
                raise UnknownThread
            return work(tx, row.serial)

        return await self._runs.dispatcher.table.writer.database.run(found, writes=writes)


def _served_info(info: ThreadInfo) -> dict[str, Any]:
    return attrs.asdict(info)


def _served(details: TurnDetails) -> dict[str, Any]:
    turn = details.turn
    return {
        "run_id": turn.run_id,
        "message_id": details.message_id,
        "status": turn.status,
        **served_said(turn.messages, turn.transcript, details.shown),
        "output": turn.output,
        "usage": turn.usage.to_dict(),
        "pending": [question.to_dict() for question in details.questions],
        "unread": list(map(served_message, turn.unread)),
        "started": turn.started,
    }
