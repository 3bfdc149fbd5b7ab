"""One node's served runs in a journal. Each method is one transaction."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn

import anyio

from meshflow._journal import queries, served_queries
from meshflow._journal.database import StorageError, Transaction
from meshflow._journal.journal import Journal, writer_of
from meshflow._journal.lease import RENEWALS_PER_LEASE, Lease
from meshflow._journal.rows import Question
from meshflow._journal.schema import create_served_tables
from meshflow._journal.served_queries import NOBODY, Forgotten, Poll, RunRow, Taken


class Conflict(Exception):
    """The run is not in a state for this. The message is fit for a client."""


class UnknownRun(Exception):
    """The journal has no such run of this node, or no longer."""


class ServedRuns:
    """A method that is given a run's id may raise `UnknownRun`."""

    def __init__(self, journal: Journal, node: str) -> None:
        self._writer = writer_of(journal)
        self._database = self._writer.database
        self._node = node
        self.lease_seconds = self._writer.lease

    async def create_tables(self) -> None:
        await self._database.run(create_served_tables)

    def new_lease(self, run_id: str) -> Lease:
        return Lease(self._writer, run_id, is_reserved=True)

    # Reading

    async def find(self, run_id: str) -> RunRow:
        return await self._database.run(lambda tx: self._find(tx, run_id, lock=False), writes=False)

    async def read(self, run_id: str, key: str) -> tuple[RunRow, Any]:
        """The run, and the entry about it under `key` if there is one."""

        def work(tx: Transaction) -> tuple[RunRow, Any]:
            return self._find(tx, run_id, lock=False), queries.run_entry(tx, run_id, key)

        return await self._database.run(work, writes=False)

    async def questions(self, run: RunRow) -> list[tuple[Question, bool]]:
        return await self._database.run(lambda tx: served_queries.questions(tx, run), writes=False)

    async def poll(self, followed: Sequence[str], *, has_queue: bool) -> Poll:
        def work(tx: Transaction) -> Poll:
            return served_queries.poll(tx, self._node, followed, has_queue, self.lease_seconds)

        return await self._database.run(work, writes=False)

    async def waiting_for_worker(self, after: int) -> list[RunRow]:
        return await self._database.run(
            lambda tx: served_queries.waiting_for_worker(tx, self._node, after), writes=False
        )

    async def unreported(self, after: int) -> list[RunRow]:
        return await self._database.run(
            lambda tx: served_queries.unreported(tx, self._node, after), writes=False
        )

    # Starting an attempt

    async def create(self, run_id: str, owner: str, entries: Mapping[str, object]) -> RunRow:
        def work(tx: Transaction) -> RunRow:
            served_queries.create(tx, self._node, run_id, owner, entries)
            return self._find(tx, run_id)

        return await self._database.run(work)

    async def create_and_take(
        self, lease: Lease, owner: str, entries: Mapping[str, object], *, is_attached: bool
    ) -> Taken:
        def work(tx: Transaction) -> Taken:
            served_queries.create(tx, self._node, lease.run_id, owner, entries)
            return self._take_or_refuse(tx, lease, is_attached)

        return await self._database.run(work)

    async def take(self, lease: Lease) -> Taken | RunRow:
        """Returns the run as it is, if it cannot be taken."""

        def work(tx: Transaction) -> Taken | RunRow:
            run, seconds = self._find(tx, lease.run_id), self._writer.lease
            return served_queries.take(tx, run, lease.holder, seconds, is_attached=False) or run

        return await self._database.run(work)

    async def answer_and_take(self, lease: Lease, verdicts: Mapping[str, object]) -> Taken:
        """For an attempt that is attached to whoever gave `verdicts`."""

        def work(tx: Transaction) -> Taken:
            self._answer(tx, lease.run_id, verdicts, lease.holder)
            return self._take_or_refuse(tx, lease, True)

        return await self._database.run(work)

    async def keep_renewing(self, lease: Lease) -> NoReturn:
        """Renew a reserved `lease`. Once it is claimed, the journal's own thread does that."""
        while True:
            await anyio.sleep(self._writer.lease / RENEWALS_PER_LEASE)
            with suppress(StorageError):
                await self._extend(lease, self._writer.lease, lease.holder)

    async def postpone(self, lease: Lease, leases: float) -> float:
        """Give up an attempt that has not begun, and delay the next by `leases` lease periods.

        Returns that delay in seconds.
        """
        await self._extend(lease, seconds := self._writer.lease * leases, NOBODY)
        return seconds

    async def _extend(self, lease: Lease, seconds: float, next_holder: str) -> None:
        await self._database.run(
            lambda tx: served_queries.extend(
                tx, lease.run_id, lease.holder, seconds, next_holder=next_holder
            )
        )

    # Other changes. Each returns the run as it then is.

    async def answer(self, run_id: str, verdicts: Mapping[str, object]) -> RunRow:
        """Raises `Conflict` if none of `verdicts` is the first for its call."""
        verdict_id = os.urandom(8).hex()
        run = await self._change(
            run_id, lambda tx, _: self._answer(tx, run_id, verdicts, verdict_id)
        )
        self._writer.poll(run_id)
        return run

    async def wake(self, run_id: str) -> RunRow:
        return await self._change(run_id, served_queries.wake)

    async def cap_lease(self, run_id: str) -> RunRow:
        return await self._change(
            run_id,
            lambda tx, run: queries.cap_lease(tx, run.serial, run.lease_left, self.lease_seconds),
        )

    async def give_try_back(self, run_id: str) -> RunRow:
        return await self._change(run_id, served_queries.give_try_back)

    async def acquit_others(self, run_id: str) -> None:
        await self._database.run(lambda tx: served_queries.acquit_others(tx, self._node, run_id))

    async def stop(self, run_id: str) -> RunRow:
        return await self._change(run_id, served_queries.stop)

    async def settle(
        self,
        lease: Lease,
        state: str,
        *,
        pending: Collection[str],
        entries: Mapping[str, object],
        by_worker: bool,
        wait: float = 0,
    ) -> RunRow:
        """Raises `Conflict` if `lease` has been lost.

        With `wait`, the next attempt of a run that is due is put off by that many lease periods.
        """

        def change(tx: Transaction, run: RunRow) -> None:
            if served_queries.last_holder(tx, run) != lease.holder:
                raise Conflict("another attempt has taken the run over")
            if run.state == "running":
                ttl, seconds = self._writer.ttl, 0 if run.is_stopped else wait * self.lease_seconds
                new = "running" if seconds else state
                served_queries.settle(
                    tx, run, new, pending=pending, entries=entries, ttl=ttl, by_worker=by_worker
                )
                if seconds:
                    served_queries.extend(tx, run.id, lease.holder, seconds, next_holder=NOBODY)

        return await self._change(lease.run_id, change)

    async def put(self, run_id: str, entries: Mapping[str, object]) -> RunRow:
        return await self._change(
            run_id, lambda tx, run: served_queries.put(tx, run.serial, entries)
        )

    async def notified(self, run: RunRow) -> None:
        await self._database.run(lambda tx: served_queries.notified(tx, run))

    async def cleared(self, run: Forgotten) -> None:
        await self._database.run(lambda tx: served_queries.cleared(tx, run))

    # Within a transaction

    async def _change(self, run_id: str, change: Callable[[Transaction, RunRow], object]) -> RunRow:
        def work(tx: Transaction) -> RunRow:
            run = self._find(tx, run_id)
            change(tx, run)
            return served_queries.find(tx, self._node, run_id) or run  # expired, if `ttl` is 0

        return await self._database.run(work)

    def _find(self, tx: Transaction, run_id: str, *, lock: bool = True) -> RunRow:
        if (run := served_queries.find(tx, self._node, run_id, lock=lock)) is None:
            raise UnknownRun(f"the journal has no served run {run_id!r} of {self._node}")
        return run

    def _take_or_refuse(self, tx: Transaction, lease: Lease, is_attached: bool) -> Taken:
        run, seconds = self._find(tx, lease.run_id), self._writer.lease
        taken = served_queries.take(tx, run, lease.holder, seconds, is_attached=is_attached)
        if taken is None:
            raise Conflict("the run is at work")
        return taken

    def _answer(
        self, tx: Transaction, run_id: str, verdicts: Mapping[str, object], verdict_id: str
    ) -> None:
        run = self._find(tx, run_id)
        if run.has_ended or run.is_stopped:
            raise Conflict("the run has ended, or has been stopped")
        firsts = [queries.answer(tx, run_id, *each, verdict_id) for each in verdicts.items()]
        if not any(firsts):
            raise Conflict("the call has its verdict already, or has been withdrawn")
        served_queries.wake(tx, run)
