"""The tables, and the version of all that is in them. docs/journal.md describes the format."""

from __future__ import annotations

from meshflow._journal.database import StorageError, Transaction

FORMAT = 1

_TABLES = (
    "CREATE TABLE meshflow_format (version INTEGER NOT NULL)",
    """CREATE TABLE meshflow_runs (
        id TEXT PRIMARY KEY,
        serial BIGINT NOT NULL UNIQUE,
        fingerprint {blob} NOT NULL,
        status TEXT NOT NULL,
        attempt INTEGER NOT NULL,
        owner TEXT NOT NULL,
        leased_until DOUBLE PRECISION NOT NULL,
        reported INTEGER NOT NULL,
        usage {blob} NOT NULL,
        updated DOUBLE PRECISION NOT NULL,
        expires DOUBLE PRECISION
    )""",
    "CREATE INDEX meshflow_runs_by_expiry ON meshflow_runs (expires) WHERE expires IS NOT NULL",
    """CREATE TABLE meshflow_entries (
        run BIGINT NOT NULL,
        node INTEGER NOT NULL,
        key TEXT NOT NULL,
        value {blob} NOT NULL,
        PRIMARY KEY (run, node, key)
    )""",
    """CREATE TABLE meshflow_questions (
        run BIGINT NOT NULL,
        node INTEGER NOT NULL,
        key TEXT NOT NULL,
        call_id {blob} NOT NULL,
        question {blob} NOT NULL,
        is_open INTEGER NOT NULL,
        verdict {blob},
        verdict_id TEXT,
        PRIMARY KEY (run, node, key)
    )""",
    """CREATE INDEX meshflow_unread_verdicts ON meshflow_questions (run)
        WHERE is_open = 1 AND verdict IS NOT NULL""",
)


def has_tables(tx: Transaction) -> bool:
    """Raises if they are not those of a journal that this release can read."""
    database = tx.database
    tables = {name for (name,) in tx.execute(database.list_tables).fetchall()}
    if "meshflow_format" not in tables:
        if tables and not database.is_shared:
            raise StorageError(f"{database.name} is a database, but not a meshflow journal")
        return False
    (version,) = tx.execute("SELECT max(version) FROM meshflow_format").fetchone()
    if version != FORMAT:
        raise StorageError(
            f"the journal {database.name} has format {version}, and this release of meshflow "
            f"reads format {FORMAT}; it needs a later one"
        )
    return True


def create_tables(tx: Transaction) -> None:
    if tx.database.lock_schema is not None:
        tx.execute(tx.database.lock_schema)
    if not has_tables(tx):
        for statement in _TABLES:
            tx.execute(statement)
        tx.execute("INSERT INTO meshflow_format VALUES (?)", FORMAT)
