"""The public `Journal`. Modules that are slow to import are imported only once one is made."""

from __future__ import annotations

import math
import os
import re
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

import attrs

from meshflow._data.verdicts import Approve, Deny
from meshflow._util import checks
from meshflow._util.timings import timings

if TYPE_CHECKING:
    from meshflow._journal.database import Database, Transaction
    from meshflow._journal.lease import Lease, Writer
    from meshflow._journal.rows import (
        Question,
        RunInfo,
        Start,
        ThreadInfo,
        Turn,
        TurnDetails,
        WaitingCall,
    )
    from meshflow._recordings.recording import Recording

_URL = re.compile(r"([A-Za-z][\w+.-]+)://")
# What may hold a password: a URL even in quotes or through `Path`, or libpq's `host=... user=...`.
_SERVER = re.compile(r"://|postgres(ql)?:/|(^|[\s'\"])(host|dbname|password) *=", re.IGNORECASE)


class Journal:
    """Where runs are saved step by step, so that they can be resumed. Give it as `journal=`.

    One journal serves any number of runs, threads and event loops. It is also a context manager.

    Args:
        location: A SQLite file's path, `":memory:"`, or `"postgresql://..."`. The file or the
            tables are created if need be.
        lease: Seconds after an owner's death until another may resume its run.
        ttl: Seconds for which a run is kept once it has ended, or `None` for ever. A paused run
            has not ended.
    """

    def __init__(
        self,
        location: str | os.PathLike[str],
        *,
        lease: float = 10,
        ttl: float | None = 30 * 86400,
    ) -> None:
        from meshflow._journal.lease import Writer

        checks.amount("lease", lease)
        checks.amount("ttl", ttl)
        if lease is None or not 0 < lease <= 86400:
            raise ValueError(f"lease must be more than 0 seconds and at most a day, not {lease}")
        self._database = _open(location, lease)
        self._writer = Writer(self._database, lease, None if ttl == math.inf else ttl)

    def __repr__(self) -> str:
        return f"Journal({self._database.name!r})"

    async def answer(self, run_id: str, call_id: str, verdict: object) -> bool:
        """Give a pending call its verdict, from any process. A paused run must then be resumed.

        Returns `False`, and changes nothing, if the call has a verdict or has been withdrawn.
        Raises `LookupError` if there is no such run or call.

        Args:
            verdict: For a tool, `True` or an `Approve` to run it, or else `False`, a reason or a
                `Deny`. For `FlowContext.ask`, any JSON that is nested at most 100 levels deep.
        """
        from meshflow._journal import question_queries
        from meshflow._util.json_values import require_shallow, snapshot

        run_id = checked_run_id(run_id)
        if not isinstance(verdict, Approve | Deny):
            require_shallow("the verdict", verdict := snapshot("the verdict", verdict))
        work = partial(
            question_queries.answer,
            run_id=run_id,
            call_id=checks.instance("call_id", call_id, str),
            verdict=verdict,
            verdict_id=os.urandom(8).hex(),
        )
        return await self._database.run(work, then=lambda _: self._writer.poll(run_id))

    async def runs(self, status: str | None = None) -> list[RunInfo]:
        """All the runs, or those with `status`. The most recently updated is last."""
        return [info for info, _ in await details_of(self, status=status)]

    async def waiting(
        self, owner: str | None = None, *, limit: int = 100, after: WaitingCall | None = None
    ) -> list[WaitingCall]:
        """The calls that wait in one owner's runs, or in everybody's. The oldest is first.

        For the next page, give the last of this one as `after`.
        """
        checks.count("limit", limit, minimum=1)
        return [call for call, _ in (await waiting_in(self, owner, after))[:limit]]

    async def threads(
        self,
        owner: str | None = None,
        *,
        limit: int = 50,
        before: ThreadInfo | float | None = None,
    ) -> list[ThreadInfo]:
        """One owner's threads, or everybody's. The most recently updated is first.

        For the next page, give the last of this one, or its `updated`, as `before`.
        """
        from meshflow._journal import thread_listing
        from meshflow._journal.rows import ThreadInfo
        from meshflow._journal.schema import has_thread_tables

        owner = None if owner is None else checks.instance("owner", owner, str)
        checks.count("limit", limit, minimum=1)
        at = before.updated if isinstance(before, ThreadInfo) else before
        checks.amount("before", at)
        at = None if at is None or at > sys.maxsize else at
        listed = partial(thread_listing.threads, owner=owner, limit=min(limit, 2**31), before=at)
        return await self._database.run(
            lambda tx: listed(tx) if has_thread_tables(tx) else [], writes=False
        )

    async def turns(self, thread: str, *, owner: str = "") -> list[Turn]:
        """A thread's turns in the order in which they began, or none if there is no such one."""
        return [details.turn for details in await turns_of(self, thread, owner)]

    async def export(self, run_id: str) -> Recording:
        """A copy of the run as it stands, whatever its status. Raises `LookupError` without one."""
        from meshflow._recordings.recording import export

        return await export(self, run_id)

    async def forget(
        self, run_id: str | None = None, *, thread: str | None = None, owner: str | None = None
    ) -> bool:
        """Delete a run, or an owner's thread, or all the runs and threads that an owner has.

        Returns whether there was anything to delete. An attempt that is at work fails.
        """
        from meshflow._journal.forgetting import Target, forget

        if (run_id is None) == (thread is None and owner is None):
            raise TypeError("forget takes a run_id alone, or else thread= or owner= or both")
        if run_id is not None:
            target = Target(run_id=checked_run_id(run_id))
        else:
            owner = checks.instance("owner", "" if owner is None else owner, str)
            target = Target(
                thread=None if thread is None else checks.identifier("thread", thread), owner=owner
            )
        return await forget(self._writer, target)

    def close(self) -> None:
        """End its threads and connections. Runs that are at work fail, and can be resumed."""
        self._writer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def _open(location: str | os.PathLike[str], lease: float) -> Database:
    if not isinstance(location, str | os.PathLike):
        raise TypeError(
            f"a journal's location must be a path or a URL, not {type(location).__name__}"
        )
    text, timeout = trimmed(os.fspath(location)), max(lease, timings.database_outage)
    url = _URL.match(text)
    if url and url[1].lower() in ("postgresql", "postgres"):
        from meshflow._journal.postgres import Postgres

        return Postgres(f"postgresql://{text[url.end() :].rstrip('/')}", timeout, lease)
    if names_a_server(text) or not text:
        shown = re.sub(r"(?s)(://|[:=]).*", r"\1...", text)
        raise ValueError(
            "a journal's location must be a path, ':memory:' or a str that starts with "
            f"'postgresql://', not {shown!r}"
        )
    from meshflow._journal.sqlite import MEMORY, SQLite

    return SQLite(
        None if text.lower() == MEMORY else Path(os.path.expanduser(text)).absolute(), timeout
    )


def trimmed(location: str) -> str:
    return location.lstrip("\ufeff").strip()


def names_a_server(location: str) -> bool:
    return _SERVER.search(location) is not None


def checked_run_id(run_id: object) -> str:
    return checks.identifier("run_id", run_id)


# A public class hides these members from users, so other modules get at them through here.


def lease_on(journal: Journal, run_id: str, owner: str | None) -> Lease:
    """A lease that touches the database only once it is claimed."""
    from meshflow._journal.lease import Lease

    return Lease(journal._writer, run_id, owner)


def writer_of(journal: Journal) -> Writer:
    return journal._writer


def is_in_memory(journal: Journal) -> bool:
    from meshflow._journal.sqlite import MEMORY

    return journal._database.name == MEMORY


def is_journals_file(journal: Journal, path: str) -> bool:
    given = Path(path).expanduser()
    return given.exists() and Path(own := journal._database.name).exists() and given.samefile(own)


async def details_of(
    journal: Journal, *, status: str | None = None, run_id: str | None = None
) -> list[tuple[RunInfo, list[Question]]]:
    from meshflow._journal import queries
    from meshflow._journal.rows import STATUSES

    status = None if status is None else checks.choice("status", status, STATUSES)
    work = partial(queries.list_runs, status=status, run_id=run_id)
    return await journal._database.run(work, writes=False)


async def waiting_in(
    journal: Journal, owner: str | None, after: WaitingCall | None = None
) -> list[tuple[WaitingCall, Question]]:
    from meshflow._journal.question_queries import order_of, waiting
    from meshflow._journal.rows import WaitingCall

    owner = None if owner is None else checks.instance("owner", owner, str)
    start = None if after is None else order_of(checks.instance("after", after, WaitingCall))
    return await journal._database.run(partial(waiting, owner=owner, after=start), writes=False)


async def turns_of(journal: Journal, thread: str, owner: str) -> list[TurnDetails]:
    from meshflow._journal import thread_listing, turn_queries
    from meshflow._journal.schema import has_thread_tables

    thread, owner = checks.identifier("thread", thread), checks.instance("owner", owner, str)

    def read(tx: Transaction) -> list[TurnDetails]:
        found = turn_queries.find_thread(tx, owner, thread) if has_thread_tables(tx) else None
        return [] if found is None else thread_listing.turns(tx, found.serial)

    return await journal._database.run(read, writes=False)


async def start_of(journal: Journal, run_id: str) -> Start | None:
    from meshflow._journal import queries, turn_queries
    from meshflow._journal.schema import has_thread_tables

    def read(tx: Transaction) -> Start | None:
        if (start := queries.start_of(tx, run_id)) is None or not has_thread_tables(tx):
            return start
        return attrs.evolve(start, **turn_queries.thread_of(tx, run_id))

    return await journal._database.run(read, writes=False)
