"""Reads a recording's file, and refuses one that a replay could not follow. It runs nothing."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from meshflow._data.citations import Citation
from meshflow._data.files import File
from meshflow._journal.encoding import FILE
from meshflow._journal.rows import RUN_NODE
from meshflow._recordings.document import FORMAT, TYPE, Document
from meshflow._recordings.shapes import RECORDING, Misfit, entry_misfit, misfit
from meshflow._replay.playback import STARTS, Branch
from meshflow._replay.saved_run import branches_in

MAX_BYTES = 2**30
MAX_DEPTH = 200


def read_file(path: Path) -> Document:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES >> 30} GiB")
        return _checked(_parsed(path.read_bytes()))
    except RecursionError:
        cause = "it is nested too deeply"
    except ValueError as error:
        cause = str(error)
    raise ValueError(f"cannot load the recording {path}: {cause}")


def _parsed(data: bytes) -> Any:
    try:
        return json.loads(data, object_pairs_hook=_without_repeats)
    except UnicodeDecodeError as error:
        is_cut = error.reason == "unexpected end of data"
        raise ValueError("it is cut short" if is_cut else "it is not a text in UTF-8") from None
    except json.JSONDecodeError as error:
        where = f"line {error.lineno}, column {error.colno}"
        if not (text := error.doc.strip()):
            raise ValueError("it is empty") from None
        # The parser stops at the start of the string, word or escape that has no end.
        is_at_end = error.msg.startswith("Unterminated") or len(error.doc[error.pos :].strip()) < 6
        if is_at_end and text[0] == "{" and error.msg != "Extra data" and text[-2:] != "\n}":
            raise ValueError(f"it is cut short at {where}") from None
        raise ValueError(f"it is not JSON: {error.msg.removesuffix(' at')} at {where}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"one of its objects has the key {key[:100]!r} twice")
    return found


def _checked(data: Any) -> Document:
    if not isinstance(data, dict) or data.get("type") != TYPE:
        raise ValueError("it is JSON, but not a recording; `meshflow runs export` writes one")
    if type(version := data.get("format")) is int and version > FORMAT:
        raise ValueError(
            f"it has format {version}, and this release of meshflow reads format {FORMAT}; "
            "it needs a later one"
        )
    _require(type(version) is int and version == FORMAT, f"its format must be {FORMAT}")
    _require_fit(misfit(data, RECORDING), "it")
    for key, file in data["stored"].items():
        with _about(f"the stored {key[:100]!r}"):
            _require(key.startswith(FILE), f"its key must begin with {FILE!r}")
            File.from_dict(file)
    _require_files(data["files"], data)
    history = data["history"] if isinstance(data["history"], list) else []
    for message in (*history, *(sent["message"] for sent in data["messages"])):
        _check_message(message, data)
    nodes = _check_tree(data)
    for question in data["questions"]:
        with _about(f"the question {question['call_id'][:100]!r}"):
            _check_question(question, nodes)
    document = Document(data)
    for number, entries in nodes.items():
        with _about(f"node {number} ({document.addresses[number][:200] or 'the root'!r})"):
            _check_steps(entries, data)
    _ = document.inputs
    return document


@contextmanager
def _about(subject: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"in {subject}, {error}") from None


def _require(holds: object, problem: str) -> None:
    if not holds:
        raise ValueError(problem)


def _require_fit(found: Misfit | None, whole: str) -> None:
    if found is not None:
        path = "".join(f"[{key!r}]" for key in found.path)
        raise ValueError(
            f"{path[:300] if whole == 'it' and path else whole + path[:300]} {found.problem}"
        )


# What refers to what


def _check_tree(data: dict[str, Any]) -> dict[int, dict[str, Any]]:
    nodes: dict[int, dict[str, Any]] = {}
    depths, last = {RUN_NODE: 0}, RUN_NODE
    for node in data["nodes"]:
        number, entries = node["number"], node["entries"]
        with _about(f"node {number}"):
            _require(last < number < 2**31, "its number must be above that of the node before it")
            _require("node" in entries, "the entry 'node' is missing")
            for key, entry in entries.items():
                _require_fit(entry_misfit(key, entry), repr(key[:100]))
            parent, keys = entries["node"]["parent"], entries["node"]["keys"]
            _require(parent in depths, f"its parent, node {parent}, is missing")
            _require(
                (parent == RUN_NODE) == (not nodes) == (not keys),
                "only the first node is the root, and has no keys",
            )
            _require(depths[parent] < MAX_DEPTH, f"it is more than {MAX_DEPTH} levels deep")
            if keys and keys[0].startswith("reply "):
                is_of_call = len(keys) == 3 and _call_at(" / ".join(keys[:2]), nodes[parent])
                _require(is_of_call, f"its keys name no call of node {parent}")
        nodes[number], depths[number], last = entries, depths[parent] + 1, number
    return nodes


def _call_at(key: str, entries: dict[str, Any]) -> dict[str, Any] | None:
    """Returns the call of a saved reply to which the entry `key` belongs."""
    reply, call, *_ = [*key.split(" / "), ""]
    calls = entries.get(reply, {}).get("message", {}).get("tool_calls", [])
    position = call.removeprefix("call ")
    return calls[int(position)] if position.isdecimal() and int(position) < len(calls) else None


def _check_question(question: dict[str, Any], nodes: dict[int, dict[str, Any]]) -> None:
    entries, key = nodes.get(question["node"]), question["key"]
    _require(entries is not None, f"its node {question['node']} is missing")
    assert entries is not None
    _require(key == "question" or _call_at(key, entries), f"its node has no call {key[:100]!r}")
    if key == "question":
        asked = json.loads(question["arguments"])
        _require(isinstance(asked, dict) and "question" in asked, "its arguments lack 'question'")
    elif "verdict" in question and question["on_client"]:
        _require_fit(misfit(question["verdict"], ({"result": object}, {"error": str})), "'verdict'")
    elif "verdict" in question and not question["is_ask"]:
        shape = bool, str, {"arguments": str}, {"withdrawn": bool}
        _require_fit(misfit(question["verdict"], shape), "'verdict'")


def _check_steps(entries: dict[str, Any], data: dict[str, Any]) -> None:
    calls = ((key, _call_at(key, entries)) for key in entries if key.endswith(" / background"))
    started = {call.get("id", ""): int(key.split()[1]) for key, call in calls if call}
    for key, entry in entries.items():
        with _about(repr(key)):
            if key.startswith("reply "):
                _check_place(key, entry, entries, data, started)
            if "message" in entry and key.startswith("reply "):
                _check_message(entry["message"], data)
            if key in ("ending", "losers") or key.startswith("reply "):
                for branch in branches_in(entry):
                    _check_branch(branch)
            for value in [entry] if key.endswith(" / value") else _values_in(key, entry):
                _check_state(value and value["state"])
            if key == "ending" and entry["status"] == "failed":
                _check_failure(entry, entries["node"], data)
            _require(key != "losers" or "winner" in entries, "the race has no 'winner'")


def _check_place(
    key: str, entry: Any, entries: dict[str, Any], data: dict[str, Any], started: dict[str, int]
) -> None:
    reply, *rest = key.split(" / ")
    before = f"reply {(number := int(reply.split()[1])) - 1}"
    _require(before == "reply 0" or before in entries, f"{before!r} is missing before it")
    if rest == ["inbox"]:
        count = len(data["messages"])
        _require(all(0 < n <= count for n in entry["read"]), f"the run has only {count} messages")
    elif rest == ["results"]:
        for call_id in entry["read"]:
            is_unread = started.pop(call_id, number) < number
            _require(is_unread, f"no unread background call has the id {call_id[:100]!r}")
    elif rest and rest[0].startswith("call "):
        call = _call_at(key, entries)
        _require(call, f"{reply!r} makes no such call")
        if call is not None and len(rest) == 1 and "message" in entry:
            is_its = entry["message"].get("call_id", "") == call.get("id", "")
            _require(
                is_its and entry["message"]["role"] == "tool",
                "its message is no result of that call",
            )
    else:
        _require(reply in entries, f"{reply!r} is missing")


def _values_in(key: str, entry: dict[str, Any]) -> list[Any]:
    return entry.get("values", []) if key == "ending" and entry["status"] == "failed" else []


def _check_state(state: object) -> None:
    """`state` is a typed value as `_replay.values` saves it."""
    if isinstance(state, dict):
        _require_fit(misfit(state, {"fields?": dict, "items?": dict}), "a typed value")
        state = [*state.get("fields", {}).values(), *state.get("items", {}).values()]
    for each in state if isinstance(state, list) else ():
        _check_state(each)


def _check_message(message: dict[str, Any], data: dict[str, Any]) -> None:
    _require_files(message.get("files", []), data)
    _require(not message.get("files") or message["role"] in ("user", "tool"), "a reply has files")
    for citation in message.get("citations", ()):
        _check_citation(citation)


def _check_citation(citation: dict[str, Any]) -> None:
    try:
        Citation.from_dict(citation)
    except TypeError as error:
        raise ValueError(str(error)) from None


def _require_files(keys: list[str], data: dict[str, Any]) -> None:
    for key in keys:
        _require(key in data["stored"], f"{key[:100]!r} is not among the stored files")


def _check_branch(branch: Branch) -> None:
    texts, errors, chunks = len(branch["texts"]), len(branch["errors"]), branch["chunks"]
    used = [*branch["outputs"].values(), *(chunk["content"] for chunk in chunks)]
    _require(max(used, default=-1) < texts, f"a branch refers to more than its {texts} texts")
    for chunk in chunks:
        is_known = chunk["error"] is None or chunk["error"] < errors
        _require(is_known, f"a branch refers to more than its {errors} errors")
        if chunk["kind"] in STARTS:
            _require_fit(misfit(chunk["metadata"], {"parent_id": int}), "a start's 'metadata'")
    for citation in (each for _, cited in branch.get("citations", ()) for each in cited):
        _check_citation(citation)


def _check_failure(ending: dict[str, Any], node: dict[str, Any], data: dict[str, Any]) -> None:
    if node["fingerprint"].get("kind") not in ("step", "ask"):
        _require("branch" in ending and "result" in ending, "it lacks its 'branch' or its 'result'")
    if isinstance(error := ending["error"], int):
        _require(error < len(ending.get("branch", {}).get("errors", ())), "its error is missing")
    results = [ending.get("result")]
    for result in filter(None, results):
        results += result.get("task_outputs", ())
        for message in (*result.get("messages", ()), *result.get("transcript", ())):
            _check_message(message, data)
