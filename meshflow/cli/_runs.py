"""`meshflow runs`: list a journal's runs or waiting calls, answer one, or act on a run."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Awaitable, Callable
from typing import Any

import anyio

from meshflow._data.errors import MeshflowError, describe
from meshflow._data.verdicts import Approve, Deny
from meshflow._journal.journal import Journal, details_of, is_journals_file, start_of, waiting_in
from meshflow._journal.rows import Question, RunInfo
from meshflow._util import checks
from meshflow.cli import _exits
from meshflow.cli._journal import how_to_answer, open_journal, print_table, when
from meshflow.cli._steps import tree_lines, usage_in_words
from meshflow.cli._terminal import exact, one_line, say

Action = Callable[[Journal, argparse.Namespace], Awaitable[int]]


def runs(arguments: argparse.Namespace) -> int:
    action: Action = arguments.action
    with open_journal(arguments.journal, must_exist=True) as journal:
        try:
            status = anyio.run(action, journal, arguments)
            sys.stdout.flush()
        except (ValueError, TypeError) as error:
            raise _exits.UsageError(describe(error)) from error
        except (LookupError, MeshflowError) as error:
            say(describe(error))
            return _exits.FAILED
        except OSError as error:
            return _exits.after_failed_write(error)
    return status


async def list_runs(journal: Journal, arguments: argparse.Namespace) -> int:
    found = await details_of(journal, status=arguments.status)
    if arguments.json:
        for info, questions in found:
            print(json.dumps(_as_dict(info, questions)))
        return _exits.OK
    rows = [("RUN", "STATUS", "PENDING", "TOKENS", "UPDATED")]
    for info, questions in found:
        numbers = str(len(questions)), str(info.usage.tokens)
        rows.append((exact(info.id), info.status, *numbers, when(info.updated)))
    print_table(rows)
    return _exits.OK


async def waiting(journal: Journal, arguments: argparse.Namespace) -> int:
    for call, question in await waiting_in(journal, arguments.owner):
        if arguments.json:
            about = {"run_id": call.run_id, "owner": call.owner, "thread": call.thread}
            print(json.dumps(about | question.to_dict() | {"since": call.since}))
        else:
            print(f"run {exact(call.run_id)}, since {when(call.since)}")
            print(*how_to_answer(arguments.journal, call.run_id, question), "", sep="\n")
    return _exits.OK


async def show(journal: Journal, arguments: argparse.Namespace) -> int:
    if not (found := await details_of(journal, run_id=arguments.run_id)):
        raise _unknown(arguments.run_id)
    ((info, questions),) = found
    start = await start_of(journal, info.id)
    task = "" if start is None else start.task
    recording = await journal.export(info.id) if arguments.steps else None
    if arguments.json:
        about: dict[str, Any] = {"task": task}
        if recording is not None:
            about |= {"error": recording.error, "steps": [s.to_dict() for s in recording.steps]}
        print(json.dumps(_as_dict(info, questions) | about))
        return _exits.OK
    print(f"run      {exact(info.id)}")
    print(f"task     {one_line(task)}")
    print(f"status   {info.status}")
    print(f"updated  {when(info.updated)}")
    print(f"usage    {usage_in_words(info.usage)}")
    if recording is not None:
        if recording.error:
            print(f"error    {exact(recording.error)}")
        print("", *tree_lines(recording), sep="\n")
    for each in questions:
        print("", *how_to_answer(arguments.journal, info.id, each), sep="\n")
    return _exits.OK


async def export(journal: Journal, arguments: argparse.Namespace) -> int:
    from meshflow._recordings.recording import as_json

    recording = await journal.export(arguments.run_id)
    if arguments.output is None:
        sys.stdout.write(as_json(recording, ensure_ascii=True))
        return _exits.OK
    try:
        if is_journals_file(journal, arguments.output):
            raise ValueError("--output is the journal itself; give another file")
        recording.save(arguments.output)
    except OSError as error:
        raise ValueError(f"cannot write {arguments.output!r}: {error.strerror}") from None
    return _exits.OK


async def answer(journal: Journal, arguments: argparse.Namespace) -> int:
    call_id, verdict = arguments.call_id.strip(), _verdict(arguments)
    if (question := await _pending(journal, arguments.run_id, arguments.call_id)) is not None:
        call_id = question.call_id
        # A Flow would take a denial's reason for its answer, and a text value would deny a tool.
        if question.on_client and arguments.approve:
            raise ValueError("that call runs on the client; give its result with --value JSON")
        if question.is_ask and not question.on_client and arguments.value is None:
            raise ValueError("that is a Flow's question; answer it with --value JSON")
        if not question.is_ask and arguments.value is not None:
            raise ValueError("that is a tool's call; answer it with --approve or --deny")
    if await journal.answer(arguments.run_id, call_id, verdict):
        return _exits.OK
    say("nothing has changed: that call has a verdict already, or has been withdrawn")
    return _exits.FAILED


async def forget(journal: Journal, arguments: argparse.Namespace) -> int:
    if not await journal.forget(arguments.run_id):
        raise _unknown(arguments.run_id)
    return _exits.OK


async def _pending(journal: Journal, run_id: str, typed: str) -> Question | None:
    """The waiting call whose id is `typed`, either as the model wrote it or as it is printed."""
    found = await details_of(journal, run_id=run_id)
    questions = [question for _, questions in found for question in questions]
    matches = [each for each in questions if typed in (each.call_id, exact(each.call_id))]
    matches += [each for each in questions if typed.strip() == each.call_id]
    return next(iter(matches), None)


def _verdict(arguments: argparse.Namespace) -> object:
    if arguments.reason is not None and not arguments.deny:
        raise ValueError("--reason goes with --deny")
    if arguments.arguments is not None:
        if not arguments.approve:
            raise ValueError("--arguments goes with --approve")
        return Approve(
            checks.instance("--arguments", _json("--arguments", arguments.arguments), dict)
        )
    if arguments.value is not None:
        return _json("--value", arguments.value)
    return Approve() if arguments.approve else Deny(arguments.reason or "")


def _json(flag: str, text: str) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        example = "3, true or '\"a text\"'" if flag == "--value" else """'{"cents": 500}'"""
        raise ValueError(f"{flag} must be JSON, such as {example}; not {text[:100]!r}") from None


def _unknown(run_id: str) -> LookupError:
    return LookupError(f"the journal has no run {run_id!r}")


def _as_dict(info: RunInfo, questions: list[Question]) -> dict[str, Any]:
    return {
        "id": info.id,
        "status": info.status,
        "pending": [question.to_dict() for question in questions],
        "usage": info.usage.to_dict(),
        "updated": info.updated,
    }
