"""When each of a recording's entries was saved, and when each of its steps began.

A *moment* only says what came before what. It is the saved time, unless the first release wrote a
part of the run. Then the moments count through the tree, as if one thing had happened at a time.
"""

from __future__ import annotations

import itertools
import math
import re
from collections import defaultdict
from typing import Any

from meshflow._journal.rows import RUN_NODE, Key
from meshflow._recordings.document import Document
from meshflow._replay.contents import BEGAN_AT, SAVED_AT
from meshflow._replay.saved_run import STARTED


class Timeline:
    def __init__(self, document: Document) -> None:
        self.saved = defaultdict[Key, float](lambda: math.inf)
        self.began: dict[Key, float] = {}
        self._contents = document.contents
        self._entries = defaultdict[int, dict[str, Any]](dict)
        self._clock = itertools.count(1)
        timed = {k: v for k, v in document.claim.entries.items() if _must_have_time(k, v)}
        if all(SAVED_AT in value for value in timed.values()):
            for key, value in document.claim.entries.items():
                if SAVED_AT in value:
                    self.saved[key] = value[SAVED_AT]
                    self.began[key] = value.get(BEGAN_AT, value[SAVED_AT])
            return
        for (node, name), value in document.claim.entries.items():
            self._entries[node][name] = value
        for root in self._contents.children(RUN_NODE):
            self._count_through(root)

    def _count_through(self, node: int) -> None:
        self._save(node, "node")
        for child in self._contents.children(node):
            keys = self._entries[child]["node"]["keys"]
            if turn := re.fullmatch(r"turn (\d{1,9})", keys[0]):
                self._save(node, f"over {turn[1]}", f"speaker {turn[1]}")
            if not keys[0].startswith("reply "):
                self._count_through(child)
        for reply in map("reply {}".format, itertools.count(1)):
            if reply not in self._entries[node]:
                break
            self._count_reply(node, reply)
        self._save(node, *self._entries[node])

    def _count_reply(self, node: int, reply: str) -> None:
        self.began[node, reply] = next(self._clock)
        self._save(node, f"{reply} / results", f"{reply} / inbox", reply)
        self._save(node, f"{reply} / value", f"{reply} / verdict")
        for position in range(len(self._entries[node][reply]["message"].get("tool_calls", ()))):
            keys = reply, f"call {position}"
            self._save(node, f"{(call := ' / '.join(keys))} / {STARTED}")
            if call in self._entries[node]:
                self.began[node, call] = next(self._clock)
            for child in self._contents.beneath_step(node, keys):
                self._count_through(child)
            self._save(node, call)

    def _save(self, node: int, *keys: str) -> None:
        for key in keys:
            if key in self._entries[node] and (node, key) not in self.saved:
                self.saved[node, key] = moment = next(self._clock)
                self.began.setdefault((node, key), moment)


def _must_have_time(key: Key, entry: dict[str, Any]) -> bool:
    """The other empty entries only say what readers have had, so a fork can do without them."""
    return key[0] != RUN_NODE and (bool(entry) or key[1].endswith(STARTED))
