"""Showing again what a call sent, without running it.

A call that will be resumed is run again, and takes its steps from the journal. That cannot be done
with one that failed or was cancelled, or that a finished tool made. Such a call is saved as a
*branch*: its chunks, its outputs and its failures.
"""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from meshflow._data.chunks import StreamChunk
from meshflow._data.citations import Citation
from meshflow._replay.exceptions import load_exception, save_exception

if TYPE_CHECKING:
    from meshflow._engine.call import Call
    from meshflow._replay.record import Record

Branch = dict[str, Any]

STARTS = ("node_start", "task_start")


def failures_in(call: Call) -> list[Exception]:
    return list({id(error): error for error in call.errors.values()}.values())


def branch_of(record: Record, call: Call, *, is_for_parent: bool) -> Branch:
    """The parent of a quiet call gets nothing of it but the chunks of calls that need approval."""
    is_visible = call.reports_to_parent or not is_for_parent
    errors = failures_in(call) if is_visible else []
    positions = {id(error): position for position, error in enumerate(errors)}
    texts: dict[str, int] = {}  # a reply comes again in its closing chunk, and in the outputs

    def numbered(text: str) -> int:
        return texts.setdefault(text, len(texts))

    chunks = [
        {**chunk.to_dict(), "content": numbered(chunk.content), "error": positions.get(id(error))}
        for chunk, error in record.chunks
    ]
    outputs = {name: numbered(text) for name, text in call.outputs.items() if is_visible}
    cited = call.sources.of_replies if call.cites_to_parent or not is_for_parent else {}
    citations = [[keys, [each.to_dict() for each in cited[keys]]] for keys in cited]
    return {
        **({"citations": citations} if citations else {}),
        "chunks": chunks,
        "outputs": outputs,
        "texts": list(texts),
        "errors": list(map(save_exception, errors)),
        "is_blocked": is_visible and call.task_is_blocked,
    }


def branches_of(records: Iterable[Record]) -> list[Branch]:
    """For their parent to play back. Those that would show nothing are left out."""
    branches = []
    for record in records:
        if record.call is None:
            branches += branches_of(record.children)
        elif record.chunks or record.call.reports_to_parent or record.call.sources.of_replies:
            branches.append(branch_of(record, record.call, is_for_parent=True))
    return branches


def renumbered(
    saved: dict[str, Any], texts: list[str], ids: dict[int, int], parent: int, unused: Iterator[int]
) -> StreamChunk:
    """A branch's chunk for this stream. `ids` maps the saved `node_id`s so far to the new ones."""
    chunk = StreamChunk.from_dict({**saved, "content": texts[saved["content"]]})
    metadata = {**chunk.metadata, "replayed": True}
    if chunk.kind in STARTS:
        metadata |= {"parent_id": ids.get(metadata["parent_id"], parent), "time": time.time()}
        ids[chunk.node_id] = next(unused)
    return attrs.evolve(chunk, metadata=metadata, node_id=ids.get(chunk.node_id, 0))


async def play_all(record: Record, branches: Sequence[Branch]) -> None:
    for branch in branches:
        await play(record, branch)


async def play(record: Record, branch: Branch) -> list[Exception]:
    """Send the branch's chunks from `record`, and return its failures."""
    call = next(each.call for each in record.lineage() if each.call is not None)
    run, texts = call.run, branch["texts"]
    errors = list(map(load_exception, branch["errors"]))
    outputs = {name: texts[number] for name, number in branch["outputs"].items()}
    call.adopt(outputs, errors, is_blocked=branch["is_blocked"] and call is record.call)
    cited = branch.get("citations", ())
    call.record_citations({tuple(at): list(map(Citation.from_dict, each)) for at, each in cited})
    node_ids: dict[int, int] = {}

    def send(saved: dict[str, Any]) -> None:
        chunk = renumbered(saved, texts, node_ids, call.node_id, run.node_ids)
        if chunk.kind in STARTS:
            run.send_all(run.ending.went_on())
        error = None if saved["error"] is None else errors[saved["error"]]
        record.note(chunk, error)
        if error is None:
            run.send(chunk)
        else:
            run.send_all(
                run.ending.node_failed(error, chunk, stopping=False, scope_cancelled=False)
            )

    remaining = iter(branch["chunks"])
    try:
        for saved in remaining:
            send(saved)
            await call.pace()
    except GeneratorExit:
        raise
    except BaseException:
        for saved in remaining:  # so that every start is closed
            send(saved)
        raise
    return errors
