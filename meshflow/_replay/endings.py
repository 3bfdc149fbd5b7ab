"""Saves failed and cancelled calls, so that a resume replays them instead of running them again.

What followed such a call may depend on how it ended.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import attrs

from meshflow._data.citations import Citation
from meshflow._data.errors import leaves
from meshflow._data.results import Result
from meshflow._data.usage import Usage
from meshflow._engine.recorder import RaceRecorder
from meshflow._journal.encoding import compact, load
from meshflow._replay import playback
from meshflow._replay.contents import SAVED_AT, Contents
from meshflow._replay.exceptions import load_exception, save_exception
from meshflow._replay.values import as_saved

if TYPE_CHECKING:
    from meshflow._replay.record import Record


# Failures


def save_failed(record: Record) -> None:
    assert record.failure is not None
    if record.number is None or record.get("ending") is not None:
        return
    ending: dict[str, Any] = {"status": "failed", "error": save_exception(record.failure)}
    if (call := record.call) is not None:
        failures = [id(error) for error in playback.failures_in(call)]
        if id(record.failure) in failures:
            ending["error"] = failures.index(id(record.failure))
        ending["branch"] = playback.branch_of(record, call, is_for_parent=False)
        ending["result"] = _save_result(record.attempt.contents, result := call.outcome())
        if result.task_outputs:
            ending["values"] = [each and as_saved(each.value) for each in result.task_outputs]
    _save(record, ending)


async def fail_again(record: Record) -> None:
    """Raise the failure that the run went on from, if this call had one."""
    if (ending := record.get("ending")) is None or ending["status"] != "failed":
        return
    errors = []
    if record.call is not None:
        saved = _load_result(record.attempt.contents, ending["result"])
        parts = {name: getattr(saved, name) for name in ("messages", "transcript", "task_outputs")}
        record.call.amend = lambda result: attrs.evolve(result, **parts)
        errors = await playback.play(record, ending["branch"])
    error = ending["error"]
    raise errors[error] if isinstance(error, int) else load_exception(error)


def retract(record: Record, error: Exception) -> None:
    """Delete the saved endings of the children that may have caused `record` to fail with `error`.

    `record` did not go on without them after all, so a resume should try them again. An ending
    stays if a later call has made progress, since that may have had effects. A call that only
    cleaned up, in an `except` or a `finally` clause, does not count as such a later call.
    """
    children, contents = record.children, record.attempt.contents
    causes = {id(each) for each in (error, *leaves(error))}
    if not any(id(child.failure) in causes for child in children):
        causes.update(map(id, _chain(error)))

    def cleans_up(child: Record) -> bool:
        if isinstance(child.handling, Exception):
            return any(id(leaf) in causes for leaf in leaves(child.handling))
        return child.handling is not None  # a cancellation

    ended = [child for child in children if child.get("ending") or child.get("time left")]
    binding = [child for child in children if child.number and not cleans_up(child)]
    if any(id(child.failure) in causes for child in ended) or any(map(cleans_up, children)):
        binding = [c for c in binding if c.number and contents.has_progress(c.number)]
    else:  # `error` leads to no child, so suspect only the endings that no other call followed
        ended = [child for child in ended if child.is_from_user_code]
    since = max((child.began_at for child in binding), default=0)
    if retracted := [child for child in ended if child.ended_at > since]:
        first = min(child.ended_at for child in retracted)
        for child in children:
            if child.number and child.began_at > first:
                is_step = child.fingerprint.get("kind") == "step"
                contents.allow_replacing(child.number, only_on_failure=is_step)
        for child in retracted:
            if child.get("ending"):
                child.delete("returned")
            child.delete("ending")
            child.delete("time left")


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield from (error, *leaves(error))
        error = error.__cause__ or error.__context__


# Cancellations


def save_cancelled(record: Record, seconds: float) -> None:
    """`seconds` is how long the code that made the call had been running."""
    if record.get("ending") is None:
        record.delete("returned")
        branches = playback.branches_of([record])
        _save(record, {"status": "cancelled", "seconds": seconds, "branches": branches})


def _save(record: Record, ending: dict[str, Any]) -> None:
    record.put("ending", {**ending, SAVED_AT: record.ended_at})
    record.withdraw_questions()


class SavedRace(RaceRecorder):
    """Saves the winner, and what the other members had sent by the time they stopped."""

    def __init__(self, record: Record) -> None:
        self._record = record

    async def replay_losers(self) -> tuple[int, str] | None:
        if (winner := self._record.get("winner")) is None:
            return None
        if (losers := self._record.get("losers")) is not None:
            await playback.play_all(self._record, losers["branches"])
        return winner["index"], winner["name"]

    def finished(self, index: int, name: str) -> None:
        """The first to finish is saved at once, since the others may be slow to stop."""
        record = self._record
        if record.get("winner") is None:
            record.put("winner", {"index": index, "name": name})
            failed = [loser for loser in self._losers() if loser.failure is not None]
            record.put("losers", {"branches": playback.branches_of(failed)})
            for loser in self._losers():
                loser.withdraw_questions()

    async def save_losers(self) -> None:
        self._record.put("losers", {"branches": playback.branches_of(self._losers())})
        await self._record.attempt.commit()

    def _losers(self) -> list[Record]:
        keys = (f"member {self._record.get('winner')['index']}",)
        return [child for child in self._record.children if child.keys != keys]


# Results


def _save_result(contents: Contents, result: Result[Any]) -> dict[str, Any]:
    """All but `value`, which is an object of the user's."""
    saved = compact(attrs.evolve(result, value=None))
    saved.pop("total_usage")
    if result.transcript == result.messages:
        saved.pop("transcript", None)
    for name, value in saved.items():
        if name in ("messages", "transcript"):
            saved[name] = list(map(contents.save_message, value))
        elif name == "task_outputs":
            saved[name] = [each and _save_result(contents, each) for each in value]
        elif name == "usage_by_model":
            saved[name] = {model: compact(usage) for model, usage in value.items()}
        elif name == "usage":
            saved[name] = compact(value)
        elif name == "citations":
            saved[name] = [citation.to_dict() for citation in value]
        elif isinstance(value, Exception):
            saved[name] = save_exception(value)
    return saved


def _load_result(contents: Contents, saved: dict[str, Any]) -> Result[Any]:
    fields = dict(saved)
    for name, value in saved.items():
        if name in ("messages", "transcript"):
            fields[name] = list(map(contents.load_message, value))
        elif name == "task_outputs":
            fields[name] = [each and _load_result(contents, each) for each in value]
        elif name == "usage_by_model":
            fields[name] = {model: load(Usage, usage) for model, usage in value.items()}
        elif name == "usage":
            fields[name] = load(Usage, value)
        elif name == "citations":
            fields[name] = list(map(Citation.from_dict, value))
        elif name in ("error", "fatal_error"):
            fields[name] = load_exception(value)
    return load(Result, fields)
