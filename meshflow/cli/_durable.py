"""What `--journal` adds to `meshflow run`."""

from __future__ import annotations

import argparse
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import anyio

from meshflow._engine.stream import Stream
from meshflow._journal.journal import Journal, details_of, start_of
from meshflow._journal.rows import Start
from meshflow.cli._journal import command_line, how_to_answer, open_journal
from meshflow.cli._terminal import say


@contextmanager
def journal_for(arguments: argparse.Namespace) -> Iterator[Journal | None]:
    """Open the journal, if the flags ask for one. A missing `arguments.run_id` is made up."""
    if arguments.journal is None and arguments.run_id is None:
        yield None
        return
    with open_journal(arguments.journal, must_exist=False) as journal:
        if arguments.run_id is None:
            arguments.run_id = f"run-{os.urandom(4).hex()}"
            say(f"this run's id is {arguments.run_id}")
        yield journal


def saved_start(journal: Journal | None, arguments: argparse.Namespace) -> Start | None:
    """How the run was started, if the command line says nothing of that."""
    if journal is None or arguments.task is not None or arguments.files or arguments.input:
        return None
    return anyio.run(start_of, journal, arguments.run_id)


@contextmanager
def sigterm_suspends(stream: Stream[Any]) -> Iterator[None]:
    """The first SIGTERM suspends the run. A second ends the process at once."""

    def suspend(*_: object) -> None:
        signal.signal(signal.SIGTERM, previous)
        stream.suspend()

    previous = signal.signal(signal.SIGTERM, suspend)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)


def explain_pause(journal: Journal, arguments: argparse.Namespace) -> None:
    lines = [f"the run {arguments.run_id} is paused"]
    for info, questions in anyio.run(partial(details_of, journal, run_id=arguments.run_id)):
        for each in questions:
            lines += how_to_answer(arguments.journal, info.id, each)
    say("\n".join([*lines, how_to_resume(arguments)]))


def how_to_resume(arguments: argparse.Namespace) -> str:
    """The command to paste. It repeats the target and the model, but the journal has the task."""
    flags = {name: getattr(arguments, name) for name in ("target", "pattern", "model", "run_id")}
    words = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items() if value]
    return "To resume it:\n  " + command_line(arguments.journal, ["run", *words])
