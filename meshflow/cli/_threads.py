"""`meshflow threads`: list the threads in a journal, show one's turns, or forget some."""

from __future__ import annotations

import argparse
import json
from typing import Any

import attrs

from meshflow._data.messages import Message
from meshflow._journal.journal import Journal, turns_of
from meshflow._journal.rows import TurnDetails
from meshflow.cli import _exits
from meshflow.cli._journal import how_to_answer, print_table, when
from meshflow.cli._terminal import exact, one_line, say


async def list_threads(journal: Journal, arguments: argparse.Namespace) -> int:
    found = await journal.threads(arguments.owner, limit=arguments.limit + 1)
    found, more = found[: arguments.limit], len(found) > arguments.limit
    if arguments.json:
        for info in found:
            print(json.dumps(attrs.asdict(info)))
    else:
        rows = [
            (
                exact(info.id),
                exact(info.owner),
                info.status,
                when(info.updated),
                one_line(info.title),
            )
            for info in found
        ]
        print_table([("THREAD", "OWNER", "STATUS", "UPDATED", "TITLE"), *rows])
    if more:
        say(f"these are the latest {arguments.limit}; give a larger --limit for more")
    return _exits.OK


async def show(journal: Journal, arguments: argparse.Namespace) -> int:
    if not (turns := await turns_of(journal, arguments.thread, arguments.owner or "")):
        raise _unknown(arguments)
    for details in turns:
        turn = details.turn
        if arguments.json:
            print(json.dumps(_as_dict(details)))
            continue
        print(
            f"{exact(turn.run_id)}  {turn.status}  {when(turn.started)}  {turn.usage.tokens} tokens"
        )
        for message in turn.messages:
            print(*(f"  {line}" for line in _lines(message)), sep="\n")
        for message in turn.unread:
            print(f"  unread: {one_line(message.content)}")
        for question in details.questions:
            print(*how_to_answer(arguments.journal, turn.run_id, question), sep="\n")
        print()
    return _exits.OK


async def forget(journal: Journal, arguments: argparse.Namespace) -> int:
    if arguments.all and arguments.owner is None:
        raise ValueError("--all needs the --owner whose threads and runs are to be deleted")
    if not await journal.forget(thread=arguments.thread, owner=arguments.owner or ""):
        raise _unknown(arguments)
    return _exits.OK


def _lines(message: Message) -> list[str]:
    who = one_line(message.sender) or message.role
    lines = [f"{who}: {one_line(message.content)}"] * bool(
        message.content or message.role == "tool"
    )
    lines += (f"{who} sent {exact(file.name)}" for file in message.files)
    return lines + [
        f"{who} called {exact(c.name)} with {exact(c.arguments)}" for c in message.tool_calls
    ]


def _unknown(arguments: argparse.Namespace) -> LookupError:
    what = "nothing" if arguments.thread is None else f"no thread {arguments.thread!r}"
    whose = (
        "without an owner; give --owner" if arguments.owner is None else f"of {arguments.owner!r}"
    )
    return LookupError(f"the journal has {what} {whose}")


def _as_dict(details: TurnDetails) -> dict[str, Any]:
    turn = details.turn
    return {
        "run_id": turn.run_id,
        "status": turn.status,
        "messages": [message.to_dict() for message in turn.messages],
        "output": turn.output,
        "usage": turn.usage.to_dict(),
        "pending": [question.to_dict() for question in details.questions],
        "unread": [message.to_dict() for message in turn.unread],
        "started": turn.started,
    }
