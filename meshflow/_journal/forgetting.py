"""Deleting a run so that nothing of it is left, even when the disk is full."""

from __future__ import annotations

from functools import partial

from meshflow._journal import queries
from meshflow._journal.database import Database, DiskFull, Transaction
from meshflow._journal.schema import table_names

PIECE_BYTES = 200_000
PIECE_ENTRIES = 50


async def forget(database: Database, run_id: str) -> bool:
    """Returns whether there was such a run."""
    try:
        was_there = await database.run(partial(_delete, run_id=run_id))
    except DiskFull:
        # A deletion overwrites what it deletes, so it needs as much room until it is purged.
        database.free_spare_room()
        await database.purge()
        await database.run(partial(_expire, run_id=run_id))
        while await database.run(partial(_delete_piece, run_id=run_id)):
            await database.purge()
        was_there = await database.run(partial(_delete, run_id=run_id))
    finally:
        await database.purge()
    await database.keep_spare_room()
    return was_there


def _delete(tx: Transaction, run_id: str) -> bool:
    _leave_word_for_servers(tx, run_id)
    return queries.delete(tx, "id = ?", run_id)


def _leave_word_for_servers(tx: Transaction, run_id: str) -> None:
    """Only an App can delete the run's logs, and take it out of its queue."""
    if "meshflow_forgotten" in table_names(tx):
        tx.execute(
            "INSERT INTO meshflow_forgotten SELECT run, id, node_name, last_attempt, is_queued"
            " FROM meshflow_runs JOIN meshflow_served ON run = serial WHERE id = ?"
            " ON CONFLICT (run) DO NOTHING",
            run_id,
        )


def _expire(tx: Transaction, run_id: str) -> None:
    """From now on nobody finds the run or writes to it, so no half-deleted run is resumed."""
    _leave_word_for_servers(tx, run_id)
    tx.execute(
        "UPDATE meshflow_runs SET expires = 0, leased_until = 0, attempt = attempt + 1, owner = ''"
        " WHERE id = ?",
        run_id,
    )


def _delete_piece(tx: Transaction, run_id: str) -> bool:
    """Returns whether any entries were left."""
    rows = tx.execute(
        "SELECT run, node, key, length(value) FROM meshflow_entries JOIN meshflow_runs"
        f" ON run = serial WHERE id = ? AND expires = 0 LIMIT {PIECE_ENTRIES}",
        run_id,
    ).fetchall()
    room = PIECE_BYTES
    for *key, size in rows:
        tx.execute("DELETE FROM meshflow_entries WHERE run = ? AND node = ? AND key = ?", *key)
        if (room := room - size) < 0:
            break
    return bool(rows)
