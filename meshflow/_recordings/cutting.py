"""The part of a recording with which a replay or a fork begins."""

from __future__ import annotations

import difflib
import itertools
import math
from typing import Any

import attrs

from meshflow._journal.rows import RUN_NODE, Claim, Key, message_key, outcome_key
from meshflow._recordings.document import FORKED, Document
from meshflow._recordings.steps import StepReader

END = "end"
"""As `until`, this keeps every step."""


def whole(document: Document) -> Claim:
    return attrs.evolve(document.claim, entries=_as_spent_before(document.claim.entries))


def find(reader: StepReader, until: str) -> tuple[str, float]:
    """Returns the address of the step that `until` names, and the moment at which that began.

    A node's address names its first step. Of two steps at one address, this takes the later.
    """
    exact = {placed.step.address: placed.began for placed in reader.in_order}
    address = until if until in exact else {_plain(a): a for a in exact}.get(_plain(until))
    within = (each for each in exact if _plain(each).startswith(f"{_plain(until)}/"))
    if (address := address or next(within, None)) is not None:
        return address, exact[address]
    if _plain(until) == END:
        return END, math.inf
    near = difflib.get_close_matches(until[:1000], exact, cutoff=0) if len(exact) < 1000 else []
    hint = f"; the nearest are {', '.join(map(repr, near))}" if near else ""
    raise ValueError(f"until: the recording has no step at the address {until[:200]!r}{hint}")


def _plain(address: str) -> str:
    return "".join(address.casefold().split()).strip("/")


def before(reader: StepReader, moment: float) -> Claim:
    """Returns the run as its journal had it at `moment`, less the calls that were then at work."""
    document = reader.document
    claim, contents, saved = document.claim, document.contents, reader.timeline.saved
    kept = {key for key in claim.entries if key[1] != "node" and saved[key] < moment}
    kept -= {key for key in kept if "began" in claim.entries[key] and " / call " in key[1]}
    kept -= {(root, "answer") for root in contents.children(RUN_NODE)}
    skipped: set[int] = set()
    for placed in reader.in_tree:
        node, key = placed.key
        if placed.tool is not None and placed.key not in kept:
            skipped.update(
                each.number for each in placed.tool.beneath if each.keys[-1] == "context"
            )
        elif placed.step.kind == "model" and placed.key in kept:
            # Only this tells an agent that a message has kept that reply from being its answer.
            inbox = node, f"reply {int(key.split()[1]) + 1} / inbox"
            if inbox in claim.entries and not claim.entries[placed.key]["message"].get(
                "tool_calls"
            ):
                kept.add(inbox)
    kept = {k for k in kept if k[0] != RUN_NODE and skipped.isdisjoint(contents.lineage(k[0]))}
    kept |= {
        (each, "node") for node in {node for node, _ in kept} for each in contents.lineage(node)
    }
    read = {n for key in kept if key[1].endswith(" / inbox") for n in claim.entries[key]["read"]}
    numbers = range(1, len(claim.messages) + 1)
    settled = read | {number for number in numbers if saved[RUN_NODE, outcome_key(number)] < moment}
    count = max(settled, default=0)
    later = {message_key(number) for number in numbers[count:]}
    later |= {outcome_key(number) for number in numbers if number not in settled}
    kept |= {key for key in claim.entries if key[0] == RUN_NODE and key[1] not in later}
    asked = [k for k in claim.questions if k in kept or (k[0], "returned") in kept]
    entries = {key: value for key, value in claim.entries.items() if key in kept}
    if document.history is not None:
        entries[RUN_NODE, FORKED] = {key: document.data[key] for key in ("history", "client_tools")}
    return attrs.evolve(
        claim,
        status="running",
        entries=_as_spent_before(entries),
        questions={key: (claim.questions[key][0], False) for key in asked},
        verdicts={key: claim.verdicts[key] for key in asked if key in claim.verdicts},
        messages=claim.messages[:count],
    )


def _as_spent_before(entries: dict[Key, Any]) -> dict[Key, Any]:
    """No budget counts the requests of attempt 0, and no result reports them."""
    numbers = itertools.count(1)
    return dict(
        ((node, f"usage 0.{next(numbers)}"), value | {"attempt": 0})
        if key.startswith("usage")
        else ((node, key), value)
        for (node, key), value in entries.items()
    )
