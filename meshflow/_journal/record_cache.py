"""The records of the latest threads, so that a long one is not parsed again for each turn."""

from __future__ import annotations

import threading
from collections import OrderedDict

from meshflow._journal import transcripts
from meshflow._journal.database import Transaction
from meshflow._journal.transcripts import TurnRecord

MAX_BYTES = 32 * 2**20
BYTES_PER_RECORD = 1500
"""Python needs about this much for a record, beside its text."""


class RecordCache:
    """It only holds what has been committed, and a version never changes, so none is ever stale."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._threads = OrderedDict[int, tuple[dict[int, tuple[TurnRecord, int]], int]]()
        self._size = 0

    def read(self, tx: Transaction, thread: int) -> list[tuple[int, int, TurnRecord]]:
        """Returns each of the thread's records in order, after its position and its version."""
        with self._lock:
            known, size = self._threads.pop(thread, ({}, 0))
            self._size -= size
        versions = transcripts.versions(tx, thread)
        missing = sorted({position for position, version in versions if version not in known})
        known |= transcripts.records(tx, thread, missing)
        versions = [
            pair for pair in versions if pair[1] in known
        ]  # one may just have been replaced
        kept = {version: known[version] for _, version in versions}
        tx.after_commit.append(lambda: self._keep(thread, kept))
        return [(position, version, kept[version][0]) for position, version in versions]

    def _keep(self, thread: int, records: dict[int, tuple[TurnRecord, int]]) -> None:
        size = sum(size for _, size in records.values()) + BYTES_PER_RECORD * len(records)
        with self._lock:
            if thread not in self._threads and size <= MAX_BYTES:
                self._threads[thread], self._size = (records, size), self._size + size
            while self._size > MAX_BYTES:
                self._size -= self._threads.popitem(last=False)[1][1]

    def clear(self) -> None:
        with self._lock:
            self._threads.clear()
            self._size = 0
