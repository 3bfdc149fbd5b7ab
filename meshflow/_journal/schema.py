"""The tables, and the version of all that is in them. docs/journal.md describes the format."""

from __future__ import annotations

from meshflow._journal.database import StorageError, Transaction

FORMAT = 1

# The first release's journals lack this until an App starts, and only list their calls more slowly.
_PENDING_INDEX = """CREATE INDEX meshflow_pending_questions ON meshflow_questions (run)
    WHERE is_open = 1 AND verdict IS NULL"""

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
    _PENDING_INDEX,
)

# Only an App creates these, so a journal that is never served needs no further right or upgrade.
_SERVED_TABLES = (
    """CREATE TABLE meshflow_served (
        run BIGINT PRIMARY KEY REFERENCES meshflow_runs (serial) ON DELETE CASCADE,
        node_name {blob} NOT NULL,
        run_owner {blob} NOT NULL,
        state TEXT NOT NULL,
        last_attempt INTEGER NOT NULL DEFAULT 0,
        is_attached INTEGER NOT NULL DEFAULT 0,
        is_stopped INTEGER NOT NULL DEFAULT 0,
        is_queued INTEGER NOT NULL DEFAULT 0,
        untold_since DOUBLE PRECISION,
        progress INTEGER NOT NULL DEFAULT 0,
        tries INTEGER NOT NULL DEFAULT 0,
        seconds_spent DOUBLE PRECISION NOT NULL DEFAULT 0,
        clock_since DOUBLE PRECISION
    )""",
    "CREATE INDEX meshflow_served_by_state ON meshflow_served (node_name, state, is_stopped)",
    """CREATE INDEX meshflow_served_attached ON meshflow_served (node_name, state)
        WHERE is_attached = 1""",
    """CREATE INDEX meshflow_served_untold ON meshflow_served (untold_since)
        WHERE untold_since IS NOT NULL""",
)


_FORGOTTEN_TABLE = """CREATE TABLE meshflow_forgotten (
    run BIGINT PRIMARY KEY,
    id TEXT NOT NULL,
    node_name {blob} NOT NULL,
    last_attempt INTEGER NOT NULL,
    is_queued INTEGER NOT NULL
)"""

_LISTED_TABLES = (
    """CREATE TABLE meshflow_listed (
        run BIGINT PRIMARY KEY REFERENCES meshflow_runs (serial) ON DELETE CASCADE,
        run_owner {blob} NOT NULL,
        context {blob} NOT NULL
    )""",
    "CREATE INDEX meshflow_listed_by_owner ON meshflow_listed (run_owner, context)",
)

# The first turn creates these, or else an App.
_THREAD_TABLES = (
    """CREATE TABLE meshflow_threads (
        serial BIGINT PRIMARY KEY,
        owner {blob} NOT NULL,
        id {blob} NOT NULL,
        node_name {blob} NOT NULL,
        title {blob},
        updated DOUBLE PRECISION NOT NULL,
        clock INTEGER NOT NULL,
        UNIQUE (owner, id)
    )""",
    "CREATE INDEX meshflow_threads_by_owner ON meshflow_threads (owner, updated)",
    "CREATE INDEX meshflow_threads_by_time ON meshflow_threads (updated)",
    """CREATE TABLE meshflow_turns (
        id TEXT PRIMARY KEY,
        thread BIGINT NOT NULL,
        position INTEGER NOT NULL,
        run BIGINT NOT NULL,
        status TEXT NOT NULL,
        ticket INTEGER,
        seen INTEGER,
        is_served INTEGER NOT NULL,
        is_stopped INTEGER NOT NULL,
        is_replaced INTEGER NOT NULL,
        title {blob} NOT NULL,
        message_id {blob} NOT NULL,
        started DOUBLE PRECISION NOT NULL,
        UNIQUE (thread, position)
    )""",
    """CREATE INDEX meshflow_turns_in_line ON meshflow_turns (thread, ticket)
        WHERE ticket IS NOT NULL""",
    "CREATE INDEX meshflow_turns_paused ON meshflow_turns (thread) WHERE status = 'paused'",
    "CREATE INDEX meshflow_turns_replaced ON meshflow_turns (thread) WHERE is_replaced = 1",
    """CREATE TABLE meshflow_thread_entries (
        thread BIGINT NOT NULL,
        key TEXT NOT NULL,
        turn INTEGER NOT NULL,
        version INTEGER NOT NULL,
        value {blob} NOT NULL,
        PRIMARY KEY (thread, key, turn, version)
    )""",
)


def has_tables(tx: Transaction) -> bool:
    """Raises if they are not those of a journal that this release can read."""
    database = tx.database
    tables = table_names(tx)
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
    _lock(tx)
    if not has_tables(tx):
        for statement in _TABLES:
            tx.execute(statement)
        tx.execute("INSERT INTO meshflow_format VALUES (?)", FORMAT)


def create_served_tables(tx: Transaction) -> None:
    _lock(tx)
    tables = table_names(tx)
    if "meshflow_served" not in tables:
        for statement in _SERVED_TABLES:
            tx.execute(statement)
    if "meshflow_forgotten" not in tables:
        tx.execute(_FORGOTTEN_TABLE)
    if "meshflow_pending_questions" not in tables:
        tx.execute(_PENDING_INDEX)
    create_thread_tables(tx)


def create_listed_tables(tx: Transaction) -> None:
    _lock(tx)
    if "meshflow_listed" not in table_names(tx):
        for statement in _LISTED_TABLES:
            tx.execute(statement)


def create_thread_tables(tx: Transaction) -> None:
    _lock(tx)
    if not has_thread_tables(tx):
        for statement in _THREAD_TABLES:
            tx.execute(statement)


def has_thread_tables(tx: Transaction) -> bool:
    return "meshflow_threads" in table_names(tx)


def _lock(tx: Transaction) -> None:
    if tx.database.lock_schema is not None:
        tx.execute(tx.database.lock_schema)


def table_names(tx: Transaction) -> set[str]:
    """Those of the indexes are among them."""
    return {name for (name,) in tx.execute(tx.database.list_tables).fetchall()}
