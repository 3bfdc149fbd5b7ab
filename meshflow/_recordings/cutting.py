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
    document, claim = reader.document, reader.document.claim
    kept = _entries_of_nodes(reader, moment)
    numbers = range(1, len(claim.messages) + 1)
    settled = {n for key in kept if key[1].endswith(" / inbox") for n in claim.entries[key]["read"]}
    settled |= {n for n in numbers if reader.timeline.saved[RUN_NODE, outcome_key(n)] < moment}
    count = max(settled, default=0)
    later = {message_key(number) for number in numbers[count:]}
    later |= {outcome_key(number) for number in numbers if number not in settled}
    kept |= {key for key in claim.entries if key[0] == RUN_NODE and key[1] not in later}
    entries = {key: value for key, value in claim.entries.items() if key in kept}
    if document.has_history:
        entries[RUN_NODE, FORKED] = {key: document.data[key] for key in ("history", "client_tools")}
    asked = [key for key in claim.questions if _answered_by(key) in kept]
    return attrs.evolve(
        claim,
        status="running",
        entries=_as_spent_before(entries),
        questions={key: (claim.questions[key][0], False) for key in asked},
        verdicts={key: claim.verdicts[key] for key in asked if key in claim.verdicts},
        messages=claim.messages[:count],
    )


def _answered_by(question: Key) -> Key:
    """Returns the entry that is saved once the run has acted on that question's verdict."""
    return (question[0], "returned") if question[1] == "question" else question


def _entries_of_nodes(reader: StepReader, moment: float) -> set[Key]:
    entries, contents = reader.document.claim.entries, reader.document.contents
    kept = {key for key in entries if key[1] != "node" and reader.timeline.saved[key] < moment}
    kept -= {(root, "answer") for root in contents.children(RUN_NODE)}
    in_functions: set[int] = set()
    for placed in reader.in_tree:
        (node, key), tool = placed.key, placed.tool
        if tool is not None and not (tool.result and placed.key in kept):
            kept.discard(placed.key)
            in_functions.update(each.number for each in tool.beneath if each.keys[-1] == "context")
        elif placed.step.kind == "model" and placed.key in kept:
            # Only this tells an agent that a message has kept that reply from being its answer.
            inbox = node, f"reply {int(key.split()[1]) + 1} / inbox"
            has_calls = entries[placed.key]["message"].get("tool_calls")
            kept |= {inbox} if inbox in entries and not has_calls else set()
    nodes = {node for node, _ in kept if in_functions.isdisjoint(contents.lineage(node))}
    above = {(each, "node") for node in nodes for each in contents.lineage(node)}
    return above | {key for key in kept if key[0] in nodes and key[0] != RUN_NODE}


def _as_spent_before(entries: dict[Key, Any]) -> dict[Key, Any]:
    """No budget counts the requests of attempt 0, and no result reports them."""
    numbers = itertools.count(1)
    return dict(
        ((node, f"usage 0.{next(numbers)}"), value | {"attempt": 0})
        if key.startswith("usage")
        else ((node, key), value)
        for (node, key), value in entries.items()
    )
