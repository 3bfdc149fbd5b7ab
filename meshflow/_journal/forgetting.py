"""Deleting runs and threads so that nothing of them is left, even when the disk is full."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import attrs

from meshflow._journal import queries, transcripts, turn_queries
from meshflow._journal.database import Database, DiskFull, Transaction
from meshflow._journal.encoding import dumps
from meshflow._journal.lease import Writer
from meshflow._journal.rows import RUN_NODE
from meshflow._journal.schema import table_names

PIECE_BYTES = 200_000
PIECE_ENTRIES = 50
RUNS_AT_ONCE = 200


@attrs.frozen(kw_only=True)
class Target:
    """It is one run, or else one of an owner's threads, or else all that the owner has."""

    run_id: str | None = None
    thread: str | None = None
    owner: str | None = None


async def forget(writer: Writer, target: Target) -> bool:
    """Returns whether there was anything to delete."""
    database = writer.database
    try:
        try:
            was_there = await _delete_all(database, target)
        except DiskFull:
            # A deletion overwrites what it deletes, so it needs as much room until it is purged.
            database.free_spare_room()
            await database.purge()
            for run_id in await database.run(partial(_runs_of, target), writes=False):
                await database.run(partial(_expire, run_id=run_id))
                while await database.run(partial(_delete_piece, run_id=run_id)):
                    await database.purge()
            while await database.run(partial(_delete_piece_of_threads, target)):
                await database.purge()
            was_there = await _delete_all(database, target)
    finally:
        writer.records.clear()
        writer.poll(target.run_id)
        await database.purge()
    await database.keep_spare_room()
    return was_there


async def _delete_all(database: Database, target: Target) -> bool:
    """Many runs go a batch at a time, so that other writers are not kept waiting."""
    run_ids = [] if target.run_id else await database.run(partial(_runs_of, target), writes=False)
    for first in range(RUNS_AT_ONCE, len(run_ids), RUNS_AT_ONCE):
        await database.run(partial(_delete_runs, run_ids[first : first + RUNS_AT_ONCE]))
    return await database.run(partial(_delete, target))


def _threads_of(target: Target, tx: Transaction, *, lock: bool = False) -> list[int]:
    if target.run_id is not None or "meshflow_threads" not in table_names(tx):
        return []
    given = [dumps(each) for each in (target.owner, target.thread) if each is not None]
    sql = "SELECT serial FROM meshflow_threads WHERE owner = ?" + " AND id = ?" * (len(given) - 1)
    return [serial for (serial,) in tx.execute(sql + " {for_update}" * lock, *given).fetchall()]


def _runs_of(target: Target, tx: Transaction) -> list[str]:
    if target.run_id is not None:
        return [target.run_id]
    sql = "SELECT r.id FROM meshflow_turns JOIN meshflow_runs r ON run = serial WHERE thread = ?"
    rows = [row for thread in _threads_of(target, tx) for row in tx.execute(sql, thread).fetchall()]
    if target.thread is None:
        rows += tx.execute(
            "SELECT id FROM meshflow_runs WHERE EXISTS (SELECT 1 FROM meshflow_entries"
            " WHERE run = serial AND node = ? AND key = 'owner' AND value = ?)",
            *(RUN_NODE, dumps({"name": target.owner})),
        ).fetchall()
        if "meshflow_served" in table_names(tx):  # the first release saved the owner only here
            sql = "SELECT id FROM meshflow_runs JOIN meshflow_served ON run = serial"
            rows += tx.execute(sql + " WHERE run_owner = ?", dumps(target.owner)).fetchall()
    return sorted({run_id for (run_id,) in rows})


def _delete(target: Target, tx: Transaction) -> bool:
    sql = "SELECT serial FROM meshflow_runs WHERE id = ?"
    (serial,) = tx.execute(sql, target.run_id or "").fetchone() or [None]
    was_there = _delete_runs(_runs_of(target, tx), tx)
    if threads := _threads_of(target, tx, lock=True):
        _delete_runs(_runs_of(target, tx), tx)  # a turn may have joined before the lock
        transcripts.delete_threads(tx, threads)
    elif target.run_id is not None and "meshflow_turns" in table_names(tx):
        turn = turn_queries.find(tx, target.run_id, serial)
        if turn is not None:
            transcripts.delete_turn(tx, turn)
            was_there = True
    return was_there or bool(threads)


def _delete_runs(run_ids: Sequence[str], tx: Transaction) -> bool:
    _leave_word_for_servers(tx, run_ids)
    return sum(queries.delete(tx, "id = ?", run_id) for run_id in run_ids) > 0


def _leave_word_for_servers(tx: Transaction, run_ids: Sequence[str]) -> None:
    """Only an App can delete a run's logs, and take it out of its queue."""
    if "meshflow_forgotten" in table_names(tx):
        tx.execute_many(
            "INSERT INTO meshflow_forgotten SELECT run, id, node_name, last_attempt, is_queued"
            " FROM meshflow_runs JOIN meshflow_served ON run = serial WHERE id = ?"
            " ON CONFLICT (run) DO NOTHING",
            [(run_id,) for run_id in run_ids],
        )


def _expire(tx: Transaction, run_id: str) -> None:
    """From now on nobody finds the run or writes to it, so no half-deleted run is resumed."""
    _leave_word_for_servers(tx, [run_id])
    tx.execute(
        "UPDATE meshflow_runs SET expires = 0, leased_until = 0, attempt = attempt + 1, owner = ''"
        " WHERE id = ?",
        run_id,
    )


def _delete_piece(tx: Transaction, run_id: str) -> bool:
    """Returns whether any entries were left. The owner's goes last, since it finds the run."""
    rows = tx.execute(
        "SELECT run, node, key, length(value) FROM meshflow_entries JOIN meshflow_runs"
        f" ON run = serial WHERE id = ? AND expires = 0 AND key != 'owner' LIMIT {PIECE_ENTRIES}",
        run_id,
    ).fetchall()
    return _delete_rows(tx, "meshflow_entries WHERE run = ? AND node = ? AND key = ?", rows)


def _delete_piece_of_threads(target: Target, tx: Transaction) -> bool:
    """The files go last, so that no record that is left lacks one."""
    for thread in _threads_of(target, tx):
        rows = tx.execute(
            "SELECT thread, key, turn, version, length(value) FROM meshflow_thread_entries"
            f" WHERE thread = ? ORDER BY key DESC LIMIT {PIECE_ENTRIES}",
            thread,
        ).fetchall()
        where = "meshflow_thread_entries WHERE thread = ? AND key = ? AND turn = ? AND version = ?"
        if _delete_rows(tx, where, rows):
            return True
    return False


def _delete_rows(tx: Transaction, where: str, rows: Sequence[Sequence[int]]) -> bool:
    room = PIECE_BYTES
    for *key, size in rows:
        tx.execute(f"DELETE FROM {where}", *key)
        if (room := room - size) < 0:
            break
    return bool(rows)
