"""One owner's threads, as an App has them: only those that its node's name began."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import anyio
import attrs

from meshflow._data.files import File, checked_files, summary
from meshflow._data.marks import is_users
from meshflow._engine.job import Job
from meshflow._journal import queries, thread_listing, turn_queries
from meshflow._journal.database import Transaction
from meshflow._journal.forgetting import Target, forget
from meshflow._journal.queue import QueueError
from meshflow._journal.rows import ThreadInfo, Turn, TurnDetails
from meshflow._nodes.crew.crew import Crew
from meshflow._nodes.options import RunOptions
from meshflow._replay import line
from meshflow._runs.errors import InvalidInput, UnknownThread
from meshflow._runs.saved_jobs import saved_job
from meshflow._runs.service import Runs
from meshflow._runs.store import StoreError
from meshflow._runs.table import JOB, StoredRun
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
            served = [_served(each, self._asked(tx, each.turn)) for each in turns[-limit:]]
            return _served_info(info) | {"turns": served, "next": following}

        return await self._within(thread, read, writes=False)

    async def with_reused_files(self, job: Job, settings: RunOptions) -> Job:
        """Returns `job` with the files that its `reused_files` name, less those of `settings`."""

        def read(tx: Transaction, serial: int) -> list[File]:
            row = turn_queries.find(tx, job.replaces or "")
            if row is None or row.thread != serial:
                return []
            turns = thread_listing.turns(tx, serial, limit=1, before=row.position + 1)
            if not turns or (turn := turns[0].turn).run_id != row.id:
                return []
            later = (each for each in (*turn.transcript[1:], *turn.unread) if is_users(each))
            return [*self._asked(tx, turn).files, *(file for each in later for file in each.files)]

        thread = (settings.get("thread") or job.thread or "").strip()
        left, found = await self._within(thread, read, writes=False), []
        for wanted in job.reused_files:
            if (file := next((each for each in left if summary(each) == wanted), None)) is None:
                name = str(wanted["name"])[:100]
                raise InvalidInput(
                    f"`files`: the replaced turn has no file {name!r}; send its `data`"
                )
            found.append(left.pop(left.index(file)))
        own = checked_files(settings.get("files", ()))  # which go with every turn anyway
        files = (*(file for file in found if file not in own), *job.files)
        return attrs.evolve(job, files=files, reused_files=())

    def _asked(self, tx: Transaction, turn: Turn) -> Job:
        """A turn's messages lack a Crew's inputs, and a task that was refused. Its run has both."""
        is_crew = isinstance(self._runs.replica.config.node, Crew)
        if (is_crew or turn.status in ("failed", "partial")) and (
            job := _saved_job(tx, turn.run_id)
        ):
            return job
        tasks = [message for message in turn.transcript[:1] if message.role == "user"]
        return Job(task=tasks[0].content, files=tasks[0].files) if tasks else Job()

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


def _saved_job(tx: Transaction, run_id: str) -> Job | None:
    """Returns `None` if the run has expired, or no server began it."""
    if (saved := queries.run_entry(tx, run_id, JOB)) is None:
        return None
    files = {key: queries.run_entry(tx, run_id, key) for key in saved["files"]}
    return saved_job(files | {JOB: saved})


def _served(details: TurnDetails, asked: Job) -> dict[str, Any]:
    turn = details.turn
    return {
        "run_id": turn.run_id,
        "message_id": details.message_id,
        "status": turn.status,
        "task": asked.task,
        "inputs": asked.inputs,
        "files": list(map(summary, asked.files)),
        **served_said(turn.messages, turn.transcript, details.shown),
        "output": turn.output,
        "usage": turn.usage.to_dict(),
        "pending": [question.to_dict() for question in details.questions],
        "unread": list(map(served_message, turn.unread)),
        "started": turn.started,
    }
