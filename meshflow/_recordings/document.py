"""A recording's JSON, and how it maps to a journal's rows. docs/recordings.md has the format."""

from __future__ import annotations

import itertools
import math
from functools import cached_property, partial
from typing import Any

import attrs

from meshflow._data.files import File
from meshflow._data.messages import Message, ToolSpec
from meshflow._data.usage import NO_USAGE
from meshflow._journal import queries, turn_queries
from meshflow._journal.database import Transaction
from meshflow._journal.encoding import FILE, FileSaver, digest, load, load_message, save_message
from meshflow._journal.record_cache import RecordCache
from meshflow._journal.rows import RUN_NODE, Claim, Key, Question, message_key, outcome_key
from meshflow._replay.contents import SAVED_AT, Contents
from meshflow._replay.history import past_of

TYPE = "meshflow recording"
FORMAT = 1
FORKED = "forked"
"""A fork keeps under this key what a served run has in its job, so that it can be exported."""


@attrs.frozen(slots=False)
class Document:
    """`data` has been checked, or has come from a journal. Nothing changes it."""

    data: dict[str, Any]

    @cached_property
    def claim(self) -> Claim:
        """The run as a journal would have it."""
        data = self.data
        entries: dict[Key, Any] = {(RUN_NODE, key): file for key, file in data["stored"].items()}
        entries[RUN_NODE, "start"] = {key: data[key] for key in ("task", "inputs", "files")}
        for number, sent in enumerate(data["messages"], 1):
            entries[RUN_NODE, message_key(number)] = sent["message"]
            if sent["outcome"] is not None:
                entries[RUN_NODE, outcome_key(number)] = sent["outcome"]
        for node in data["nodes"]:
            entries.update(((node["number"], key), each) for key, each in node["entries"].items())
        asked = {(each["node"], each["key"]): each for each in data["questions"]}
        return Claim(
            serial=0,
            name=data["name"],
            attempt=0,
            status=data["status"],
            reported=0,
            usage=NO_USAGE,
            entries=entries,
            questions={key: (load(Question, each), each["is_open"]) for key, each in asked.items()},
            verdicts={key: each["verdict"] for key, each in asked.items() if "verdict" in each},
            messages=[self._message(sent["message"]) for sent in data["messages"]],
        )

    @cached_property
    def contents(self) -> Contents:
        return Contents(None, self.claim)

    @cached_property
    def inputs(self) -> dict[int, str]:
        return self.contents.inputs()

    @cached_property
    def addresses(self) -> dict[int, str]:
        return _addresses(self.data["nodes"])

    @property
    def files(self) -> list[File]:
        return list(map(self._file, self.data["files"]))

    @property
    def history(self) -> list[Message] | None:
        """It is `None` if the journal had only its digest."""
        return list(map(self._message, self.data["history"])) if self.has_history else None

    @property
    def has_history(self) -> bool:
        return isinstance(self.data["history"], list)

    @property
    def client_tools(self) -> tuple[ToolSpec, ...]:
        return tuple(load(ToolSpec, each) for each in self.data["client_tools"])

    def _file(self, key: str) -> File:
        return File.from_dict(self.data["stored"][key])

    def _message(self, saved: dict[str, Any]) -> Message:
        return load_message(saved, self._file)


def joined(*parts: str) -> str:
    """Returns the address of which these are the parts."""
    return " / ".join(filter(None, parts))


def _addresses(nodes: list[dict[str, Any]]) -> dict[int, str]:
    found = {RUN_NODE: ""}
    for node in nodes:
        entry = node["entries"]["node"]
        found[node["number"]] = joined(found[entry["parent"]], *entry["keys"])
    return found


# From a journal


def read_run(tx: Transaction, run_id: str, records: RecordCache) -> Document:
    """Raises `LookupError` if the journal has no such run."""
    if (claim := queries.look_up(tx, run_id, None)) is None:
        raise LookupError(f"the journal has no run {run_id!r}")
    own = {key: value for (node, key), value in claim.entries.items() if node == RUN_NODE}
    fingerprint, files = queries.fingerprint_of(tx, claim.serial), FileSaver()
    job = own.get("job") or own.get(FORKED, {})
    start = own.get("start") or _start_of(job)
    if "thread" in fingerprint or "thread" in job:
        turn = turn_queries.find(tx, run_id, claim.serial)
        said = past_of(tx, records, turn, turn.seen).history if turn and turn.seen else ()
        history: object = [save_message(message, files.save) for message in said]
    elif job or fingerprint.get("history", digest(())) == digest(()):
        history = job.get("history", [])
    else:
        history = {"digest": fingerprint["history"]}
    failure = own.get("failure", {}) if claim.status == "failed" else {}
    sent = itertools.takewhile(lambda number: message_key(number) in own, itertools.count(1))
    questions = sorted(claim.questions.items(), key=lambda item: item[1][0].number)
    data = {
        "type": TYPE,
        "format": FORMAT,
        "run_id": run_id,
        "status": claim.status,
        "error": failure.get("text", ""),
        "failed_step": failure.get("step"),
        "kind": fingerprint.get("kind", ""),
        "name": claim.name,
        **{key: start[key] for key in ("task", "inputs", "files")},
        "history": history,
        "client_tools": job.get("client_tools", []),
        "messages": [
            {"message": own[message_key(n)], "outcome": own.get(outcome_key(n))} for n in sent
        ],
        "nodes": _nodes_of(claim),
        "questions": list(itertools.starmap(partial(_question, claim), questions)),
        "stored": {key: own[key] for key in own if key.startswith(FILE)} | files.entries,
    }
    return Document(data)


def _start_of(job: dict[str, Any]) -> dict[str, Any]:
    """A served run has only its job until its first attempt."""
    task, files = job.get("task") or "", job.get("files", [])
    if isinstance(task, str):
        return {"task": task, "inputs": None, "files": files}
    return {"task": task.get("task", ""), "inputs": task, "files": files}


def _nodes_of(claim: Claim) -> list[dict[str, Any]]:
    """Each has its entries in the order in which they were saved, as far as that is known."""
    by_node: dict[int, dict[str, Any]] = {}
    for (node, key), value in sorted(claim.entries.items(), key=_place):
        if node != RUN_NODE and not key.startswith("misfit "):
            by_node.setdefault(node, {})[key] = value
    nodes = [{"number": number, "entries": entries} for number, entries in by_node.items()]
    addresses = _addresses(nodes)
    return [
        {"address": addresses[number], **node} for number, node in zip(by_node, nodes, strict=True)
    ]


def _place(item: tuple[Key, Any]) -> tuple[object, ...]:
    (node, key), value = item
    return node, key != "node", value.get(SAVED_AT, math.inf), key


def _question(claim: Claim, key: Key, asked: tuple[Question, bool]) -> dict[str, Any]:
    verdict = {"verdict": claim.verdicts[key]} if key in claim.verdicts else {}
    return {"node": key[0], "key": key[1], **attrs.asdict(asked[0]), "is_open": asked[1], **verdict}
