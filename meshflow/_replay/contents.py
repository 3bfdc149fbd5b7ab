"""A run's entries: what its earlier attempts saved, and what this one adds.

Each call of a node has a number, and entries under that number. docs/journal.md lists them.
"""

from __future__ import annotations

import itertools
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

from meshflow._data.files import File
from meshflow._data.messages import Message
from meshflow._engine.inbox import Inbox
from meshflow._journal.encoding import FILE, file_key, load_message, save_message
from meshflow._journal.lease import Lease
from meshflow._journal.rows import RUN_NODE, Claim, outcome_key
from meshflow._replay.inputs import InputPacker, unpacked

Keys = tuple[str, ...]

BEGAN_AT, SAVED_AT = "began_at", "saved_at"
"""These have the times at which an entry's step began, and at which the entry was first put."""

_BOOKKEEPING = ("node", "usage", "ending", "returned", "output", "time left")


class Contents:
    def __init__(self, lease: Lease | None, claim: Claim) -> None:
        """Without `lease`, they can only be read."""
        self.added: list[int] = []
        """The nodes that this attempt was the first to save."""
        self.sent = claim.messages
        """The messages that have been sent to the run."""
        self._lease = lease
        self._entries = claim.entries
        self._children = defaultdict[int, dict[Keys, list[int]]](dict)
        self._by_step = defaultdict[tuple[int, Keys], list[int]](list)
        self._with_progress: set[int] = set()
        self._with_effects: set[int] = set()
        self._time = max((each.get(SAVED_AT, 0) for each in self._entries.values()), default=0)
        nodes = sorted(node for node, key in self._entries if key == "node")
        self._numbers = itertools.count(max(nodes, default=RUN_NODE) + 1)
        for node in nodes:
            self._link(node)
        for (node, key), value in self._entries.items():
            self._note_progress(node, key)
            if " / call " in key or (key == "value" and value):  # a question's is empty
                self._with_effects.update(self.lineage(node))

    def get(self, node: int, key: str) -> Any:
        return self._entries.get((node, key))

    def put(self, node: int, key: str, value: dict[str, Any]) -> None:
        assert self._lease is not None
        if node != RUN_NODE and value and SAVED_AT not in value:
            value = {**value, SAVED_AT: self.now()}
        if key.startswith(FILE):
            self._lease.put_file(key, value)
        else:
            self._lease.put((node, key), value)
        self._entries[node, key] = value
        self._note_progress(node, key)

    def delete(self, node: int, key: str) -> None:
        assert self._lease is not None
        if self._entries.pop((node, key), None) is not None:
            self._lease.delete((node, key))

    def now(self) -> float:
        """Each time is later than the run's others, whatever the clock does, and so orders them."""
        self._time = round(max(time.time(), self._time + 1e-6), 6)
        return float(self._time)

    def nodes_with(self, key: str) -> list[int]:
        return [node for node, name in self._entries if name == key]

    def call_ids(self) -> Iterator[str]:
        for value in self._entries.values():
            yield from (call["id"] for call in value.get("message", {}).get("tool_calls", ()))

    def restore(self, inbox: Inbox) -> Inbox:
        """Give `inbox` the run's messages, and what has become of each."""
        inbox.messages = self.sent
        for number in range(1, len(self.sent) + 1):
            match self.get(RUN_NODE, outcome_key(number)):
                case {"refused": reason}:
                    inbox.refused[number] = reason
                case {}:
                    inbox.read[number] = None
        return inbox

    # The tree of nodes

    def new_number(self) -> int:
        return next(self._numbers)

    def add(
        self, node: int, parent: int, keys: Keys, about: dict[str, Any], input: str | None
    ) -> None:
        if input is not None:
            about = {**about, "input": self._packer.pack(node, input)}
        self.put(node, "node", {"parent": parent, "keys": keys, **about})
        self._link(node)
        self.added.append(node)

    @cached_property
    def _packer(self) -> InputPacker:
        return InputPacker(self._task)

    @property
    def _task(self) -> str:
        return str((self.get(RUN_NODE, "start") or {"task": ""})["task"])

    def inputs(self) -> dict[int, str]:
        """Returns what each node was given. The first release saved that only for the root."""
        nodes = ((node, value) for (node, key), value in self._entries.items() if key == "node")
        texts = unpacked(self._task, {node: e["input"] for node, e in nodes if "input" in e})
        return texts | dict.fromkeys(self.at(RUN_NODE, ()), self._task)

    def _link(self, node: int) -> None:
        entry = self._entries[node, "node"]
        self._children[entry["parent"]].setdefault(tuple(entry["keys"]), []).append(node)
        if len(entry["keys"]) > 2:
            self._by_step[entry["parent"], tuple(entry["keys"][:2])].append(node)

    def beneath_step(self, parent: int, keys: Keys) -> list[int]:
        """The nodes that were saved for one tool call."""
        return self._by_step.get((parent, keys), [])

    def at(self, parent: int, keys: Keys) -> list[int]:
        """The nodes that were saved at one address. There are several if one was replaced."""
        return self._children[parent].get(keys, [])

    def children(self, parent: int) -> list[int]:
        return sorted(itertools.chain(*self._children[parent].values()))

    def lineage(self, node: int) -> Iterator[int]:
        """`node` and those above it."""
        while node != RUN_NODE:
            yield node
            node = self._entries[node, "node"]["parent"]

    def allow_replacing(self, node: int, *, only_on_failure: bool = False) -> None:
        """If a later attempt makes another call at this address, that is no `RunChanged`.

        Args:
            only_on_failure: The call cleaned up after a failure, so it matches only a later call
                that is also made while an exception is being handled. A step's fingerprint is
                only its name, which cannot tell "mark as failed" from "mark as done".
        """
        if (entry := self.get(node, "node")) is not None:
            flags = {"replaceable": True, "only_on_failure": only_on_failure}
            self.put(node, "node", {**entry, **flags})
            self.delete(node, "returned")

    def has_progress(self, node: int) -> bool:
        """Whether a step or a choice has been saved at or beneath `node`."""
        return node in self._with_progress

    def had_effect(self, node: int) -> bool:
        """Whether an earlier attempt began a tool or finished a `ctx.step` at or beneath `node`."""
        return node in self._with_effects

    def _note_progress(self, node: int, key: str) -> None:
        if not key.startswith(_BOOKKEEPING) and node not in self._with_progress:
            self._with_progress.update(self.lineage(node))

    # Values that hold files, each of which is stored once

    def save_files(self, files: Iterable[File]) -> list[str]:
        keys = []
        for file in files:
            keys.append(key := file_key(file))
            if self.get(RUN_NODE, key) is None:
                self.put(RUN_NODE, key, file.to_dict())
        return keys

    def save_message(self, message: Message) -> dict[str, Any]:
        return save_message(message, self.save_files)

    def load_message(self, saved: dict[str, Any]) -> Message:
        return load_message(saved, self.load_file)

    def load_file(self, key: str) -> File:
        return File.from_dict(self.get(RUN_NODE, key))
