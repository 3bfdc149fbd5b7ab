"""What a run has used in all its attempts, and how much of that has been reported."""

from __future__ import annotations

import itertools
from collections import defaultdict
from typing import Any

from meshflow._data.usage import NO_USAGE, Usage
from meshflow._journal.encoding import compact, load
from meshflow._journal.lease import Lease
from meshflow._journal.rows import Key
from meshflow._replay.contents import SAVED_AT, Contents


def _add(totals: dict[str, Usage], model: str, usage: Usage) -> None:
    totals[model] = totals[model] + usage if model in totals else usage


class Spending:
    """Each request has one entry: first its estimate, and then what it was charged."""

    def __init__(self, lease: Lease, contents: Contents) -> None:
        self.unreported: dict[str, Usage] = {}
        """By model, this attempt's included."""
        # Of the earlier attempts only:
        self.by_attempt = defaultdict[int, Usage](Usage)
        self.beneath = defaultdict[int, dict[str, Usage]](dict)
        """By node, and then by model."""
        self.own = defaultdict[int, Usage](Usage)
        self._lease = lease
        self._contents = contents
        self._numbers = itertools.count(1)
        for (node, key), entry in lease.claimed.entries.items():
            if key.startswith("usage"):
                model, usage = entry["model"], load(Usage, entry["usage"])
                self.by_attempt[entry["attempt"]] += usage
                self.own[node] += NO_USAGE if entry.get("nested") else usage
                for each in contents.lineage(node):
                    _add(self.beneath[each], model, usage)
                if entry["attempt"] > lease.claimed.reported:
                    _add(self.unreported, model, usage)

    def new_key(self, node: int) -> Key:
        return node, f"usage {self._lease.claimed.attempt}.{next(self._numbers)}"

    def put(
        self, key: Key, model: str, usage: Usage, about: dict[str, Any], *, is_final: bool
    ) -> None:
        """`about` may have its `step`, and `nested` if a call that is not saved has used it."""
        entry = {"attempt": self._lease.claimed.attempt, "model": model, "usage": compact(usage)}
        self._lease.put(key, {**entry, **about, SAVED_AT: self._contents.now()})
        if is_final:
            _add(self.unreported, model, usage)
