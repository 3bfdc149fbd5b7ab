"""What `run`, `runs` and `threads` share: opening the journal, and telling of what it has."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from pathlib import Path

from meshflow._data.errors import MeshflowError, describe
from meshflow._journal.journal import Journal, names_a_server, trimmed
from meshflow._journal.rows import Question
from meshflow.cli._exits import UsageError
from meshflow.cli._terminal import exact

VARIABLE = "MESHFLOW_JOURNAL"


def open_journal(given: str | None, *, must_exist: bool) -> Journal:
    location = trimmed(os.environ.get(VARIABLE, "") if given is None else given)
    if not location:
        raise UsageError(f"give the journal as --journal FILE, or in ${VARIABLE}")
    if location.lower() == ":memory:":
        raise UsageError("a journal in memory would end with this command; give a file")
    if must_exist and not (names_a_server(location) or _has_content(location)):
        raise UsageError(f"there is no journal {location}")
    try:
        return Journal(location)
    except (ValueError, ModuleNotFoundError, MeshflowError) as error:
        raise UsageError(describe(error)) from error


def _has_content(path: str) -> bool:
    try:
        return Path(os.path.expanduser(path)).stat().st_size > 0
    except OSError:
        return False


def command_line(journal: str | None, words: Iterable[str], last: Iterable[str] = ()) -> str:
    """A command to paste. `journal` is the flag as it was given; a URL may hold a password."""
    flag = [] if journal is None else ["--journal", "URL" if names_a_server(journal) else journal]
    operands = list(last)
    fence = ["--"] if any(operand.startswith("-") for operand in operands) else []
    return exact(shlex.join(["meshflow", *words, *flag, *fence, *operands]))


def how_to_answer(journal: str | None, run_id: str, question: Question) -> Iterator[str]:
    caller, arguments = exact(question.node_name), exact(question.arguments)
    if question.on_client:
        yield f"{caller} waits for the result of {exact(question.tool)} with {arguments}"
    elif question.is_ask:
        yield f"{caller} asks {arguments}"
    else:
        yield f"{caller} wants to call {exact(question.tool)} with {arguments}"
    if question.edit_error:
        yield f"  the last edit failed: {exact(question.edit_error)}"
    verdicts = [
        ["--approve"],
        *[["--approve", "--arguments", "JSON"]] * question.editable,
        ["--deny"],
    ]
    for verdict in [["--value", "JSON"]] if question.is_ask else verdicts:
        yield "  " + command_line(journal, ["runs", "answer", *verdict], [run_id, question.call_id])


def print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def when(time: float) -> str:
    return datetime.fromtimestamp(time).astimezone().isoformat(" ", "seconds")
