"""An attempt whose run begins with what a recording has, and how it tells of a change."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import attrs

from meshflow._data.errors import MeshflowError, RunChanged
from meshflow._data.results import Result
from meshflow._journal import queries
from meshflow._journal.lease import Lease
from meshflow._journal.rows import Claim
from meshflow._recordings.document import Document
from meshflow._replay.attempt import Attempt
from meshflow._replay.fingerprints import Identity, Side

if TYPE_CHECKING:
    from meshflow._engine.call import Call

EXCERPT = 600
LEAD = 100
"""An excerpt begins this many characters before the first difference."""


class SeededAttempt(Attempt):
    """It puts `seed` in its journal, and then resumes that like any other run.

    Without `is_kept`, the journal ends with the attempt, so its result has no `run_id`.
    """

    is_seeded = True

    def __init__(self, lease: Lease, document: Document, seed: Claim, *, is_kept: bool) -> None:
        super().__init__(lease)
        self.document = document
        self._seed = seed
        self._is_kept = is_kept

    async def execute(self, root: Call, work: Callable[[], Awaitable[object]]) -> None:
        data = self.document.data
        was = {"kind": data["kind"], "name": data["name"]}
        now = {"kind": root.kind, "name": root.name}
        if data["name"] and (changed := queries.differences(was, now)):
            self.changed(f"it was started with {changed}", _title(was), _title(now))
            return
        restore = partial(
            queries.restore, run_id=self.lease.run_id, fingerprint=self.identity, run=self._seed
        )
        try:
            await self.lease.writer.database.run(restore)
        except MeshflowError as error:
            self.run.stop(error)
            return
        await super().execute(root, work)

    def amend(self, result: Result[Any]) -> Result[Any]:
        result = super().amend(result)
        return result if self._is_kept else attrs.evolve(result, run_id=None)

    def was_edited_to(self, node: int, identity: Identity) -> bool:
        """Whoever replaces a name throughout the file changes its texts, but not their digests."""
        entry = self.contents.get(node, "node")
        if identity.input is None or identity.input != self._recorded_input(node):
            return False
        was, now = (
            ({**marks, "task": "", "question": ""}, about.get("arguments", [])[:1])
            for marks, about in [
                (entry["fingerprint"], entry),
                (identity.fingerprint, identity.details),
            ]
        )
        return was == now

    def _recorded_input(self, node: int) -> str | None:
        """A fork gives the numbers of the nodes that it has dropped to its own."""
        is_recorded = (node, "node") in self._seed.entries
        return (self.document.inputs if is_recorded else self.contents.inputs()).get(node)

    def changed(self, how: str, was: Side = None, now: Side = None) -> RunChanged:
        error = self.difference(how, was, now)
        self.run.stop(error)
        return error

    def difference(self, how: str, was: Side, now: Side) -> RunChanged:
        message = f"the run differs from the recording of {self.document.data['run_id']!r}: {how}"
        if was is None or now is None:
            return RunChanged(message)
        (old_title, old), (new_title, new) = self._described(was), self._described(now)
        same = sum(itertools.takewhile(bool, map(operator.eq, old or "", new or "")))
        start = max(same - LEAD, 0) if max(len(old or ""), len(new or "")) > EXCERPT else 0
        return RunChanged(
            f"{message}\n"
            f"  recorded: {_side(old_title, old, start)}\n"
            f"  now:      {_side(new_title, new, start)}"
        )

    def _described(self, side: Side) -> tuple[str, str | None]:
        """Returns meshflow's words about one side, and the run's own text if there is any."""
        if isinstance(side, int):
            entry = self.contents.get(side, "node")
            side = Identity(entry["fingerprint"], entry, self._recorded_input(side))
        if isinstance(side, Identity):
            title = _title(side.fingerprint)
            if extras := side.details.get("with"):
                title += f" with {', '.join(extras)}"
            return title + ", given" * (side.input is not None), side.input
        return (side, None) if isinstance(side, str) else side or ("", None)


def _title(fingerprint: Mapping[str, str]) -> str:
    kind, name = fingerprint.get("kind") or "node", fingerprint.get("name", "")
    return "a question" if kind == "ask" else f"the {kind} {name!r}"


def _side(title: str, text: str | None, start: int) -> str:
    if text is None:
        return title
    end = start + EXCERPT
    return f"{title} {'...' * (start > 0)}{text[start:end]!r}{'...' * (end < len(text))}"
