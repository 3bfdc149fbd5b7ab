"""`meshflow run`: choose the node, the model and the display, then read the stream to its end."""

from __future__ import annotations

import argparse
import importlib.util
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from functools import partial
from types import FrameType
from typing import Any

import anyio

from meshflow._data.chunks import StreamChunk
from meshflow._data.errors import MeshflowError, RunPaused, describe
from meshflow._data.results import FINISHED
from meshflow._engine.stream import Stream
from meshflow._journal.journal import Journal, details_of, start_of
from meshflow._nodes.crew.crew import Crew, missing_inputs
from meshflow._nodes.node import Node, agents_of
from meshflow._nodes.options import RunOptions
from meshflow.cli import _demo, _exits
from meshflow.cli._approvals import Approvals, can_ask, needs_approval
from meshflow.cli._displays import Display, JsonLines, PlainText
from meshflow.cli._journal import command_line, how_to_answer, open_journal
from meshflow.cli._target import load_target
from meshflow.cli._terminal import one_line, say
from meshflow.models._base import Model
from meshflow.models._names import check_default_model, default_model_name, resolve_model

REFRESH_SECONDS = 0.1
CTRL_C = "interrupted"
NO_TERMINAL = (
    "a call needed approval, and there is no terminal to ask on: "
    "run this with neither stdin nor stderr redirected, or with --journal"
)


def run(arguments: argparse.Namespace) -> int:
    _check_replay_flags(arguments)
    with journal_for(arguments) as journal, ExitStack() as stack:
        try:
            return _run(arguments, journal, stack)
        except MeshflowError as error:  # the journal's, since a run's failures come as chunks
            say(describe(error))
            return _exits.FAILED


def _run(arguments: argparse.Namespace, journal: Journal | None, stack: ExitStack) -> int:
    try:
        if arguments.target is None:
            node: Node[Any] = _demo.team(arguments.pattern or "sequential")
        else:
            node = load_target(arguments.target)
        display, options = Approvals(_choose_display(arguments)), RunOptions(files=arguments.files)
        if journal is not None:
            options.update({"journal": journal, "run_id": arguments.run_id})
            if arguments.thread is not None:
                options["thread"] = arguments.thread
            if arguments.owner is not None:
                options["owner"] = arguments.owner
        elif can_ask() and not _is_plain_replay(arguments):
            options["approve"] = display.approve
        if arguments.replay is None:
            stream = _open_stream(arguments, node, options)
        else:
            stream = stack.enter_context(_open_replay(arguments, node, options))
    except (ValueError, MeshflowError) as error:
        raise _exits.UsageError(describe(error)) from error
    try:
        on_sigterm = nullcontext() if journal is None else sigterm_suspends(stream)
        with _ctrl_c_cancels(stream) as presses, on_sigterm:
            noted = anyio.run(_show, stream, display, presses, backend=arguments.backend)
    except OSError as error:
        status = _exits.INTERRUPTED if presses else _exits.PIPE_CLOSED
        return _exits.after_failed_write(error, if_pipe_closed=status)
    for chunk in (chunk for chunk in noted if chunk.is_error):
        if chunk.metadata["type"] != "Cancelled":
            say(f"{one_line(chunk.node_name)} failed: {chunk.metadata['type']}: {chunk.content}")
        else:
            say(chunk.content)
    assert stream.result is not None
    is_paused, is_live = stream.result.status == "paused", not _is_plain_replay(arguments)
    asked = (chunk for chunk in noted if not chunk.metadata.get("replayed"))
    if is_live and not options.keys() & {"approve", "journal"} and any(map(needs_approval, asked)):
        say(NO_TERMINAL)
    if presses:
        if journal is not None:
            say(how_to_resume(arguments))
        return _exits.INTERRUPTED
    if is_paused:
        if journal is not None:
            explain_pause(journal, arguments)
        else:
            say(str(RunPaused(stream.result)) + "; to answer later, add --journal" * is_live)
        return _exits.PAUSED
    return _exits.OK if stream.result.status in FINISHED else _exits.FAILED


def _is_plain_replay(arguments: argparse.Namespace) -> bool:
    return arguments.replay is not None and arguments.until is None


def _check_replay_flags(arguments: argparse.Namespace) -> None:
    if arguments.replay is None:
        if arguments.until is not None:
            raise _exits.UsageError("--until goes with --replay")
    elif arguments.task is not None or arguments.files or arguments.input or arguments.thread:
        raise _exits.UsageError(
            "the recording has the task, so --replay takes no TASK, --file, --input or --thread"
        )
    elif arguments.until is None and (arguments.journal or arguments.run_id or arguments.owner):
        raise _exits.UsageError("only a fork can be saved in a journal; give it an --until")


def _open_replay(
    arguments: argparse.Namespace, node: Node[Any], options: RunOptions
) -> AbstractContextManager[Stream[StreamChunk]]:
    from meshflow._recordings.recording import Recording, replay_stream

    try:
        recording = Recording.load(arguments.replay)
    except OSError as error:
        raise ValueError(f"cannot read {arguments.replay!r}: {error.strerror}") from None
    del options["files"]
    if arguments.until is not None:
        options["model"] = _choose_model(arguments, node)
    return replay_stream(recording, node, arguments.until, options)


def _open_stream(
    arguments: argparse.Namespace, node: Node[Any], options: RunOptions
) -> Stream[StreamChunk]:
    journal = options.get("journal")
    start = None if journal is None else anyio.run(start_of, journal, arguments.run_id)
    if start is not None and start.thread is not None and arguments.thread is None:
        options.update({"thread": start.thread, "owner": options.get("owner", start.owner)})
    if start is not None and arguments.task is None and not (arguments.files or arguments.input):
        options.update({"files": start.files, "model": _choose_model(arguments, node)})
        if isinstance(node, Crew) and start.inputs is not None:
            return node.kickoff_stream(start.inputs, **options)
        return node.stream_chunks(start.task, **options)
    if isinstance(node, Crew):
        inputs = {} if arguments.task is None else {"task": arguments.task}
        inputs |= dict(arguments.input)
        if "journal" in options and (missing := missing_inputs(node, inputs)):
            # Before the run's id is bound to these inputs.
            raise ValueError(
                f"to start the run {arguments.run_id!r}, give an --input for {missing}"
            )
        options["model"] = _choose_model(arguments, node)
        return node.kickoff_stream(inputs, **options)
    if arguments.input:
        raise ValueError(f"--input is for a Crew, and {node.name} is not one")
    if arguments.task is None and not arguments.files:
        if "journal" in options and "thread" not in options:
            raise ValueError(
                f"the journal has no run {arguments.run_id!r}; give a TASK to start it"
            )
        raise ValueError("a TASK is required, such as: meshflow run 'Plan a weekend in Lisbon'")
    options["model"] = _choose_model(arguments, node)
    return node.stream_chunks(arguments.task or "", **options)


def _choose_model(arguments: argparse.Namespace, node: Node[Any]) -> Model | None:
    """The model that overrides every agent's, if there is to be one."""
    if arguments.model is not None:
        return resolve_model(arguments.model)
    agents = agents_of(node).values()
    without = [agent.name for agent in agents if agent.model is None]
    if default_model_name():
        if without:
            check_default_model(without[0])
        return None
    if without:
        say(_demo.NOTICE)
    if arguments.target is None:
        return resolve_model(_demo.MODEL, max_tokens=_demo.MAX_TOKENS)
    os.environ["MESHFLOW_MODEL"] = _demo.MODEL  # reaches just the agents that have no model
    return None


def _choose_display(arguments: argparse.Namespace) -> Display:
    if arguments.json:
        return JsonLines(sys.stdout)
    if sys.stdout.isatty() and importlib.util.find_spec("rich") is not None:
        from rich.console import Console

        from meshflow.cli._panes import Panes

        if (console := Console()).is_interactive:
            return Panes(console)
    return PlainText(sys.stdout)


@contextmanager
def _ctrl_c_cancels(stream: Stream[Any]) -> Iterator[list[int]]:
    """The first Ctrl-C cancels the run, whose closing chunks are still shown. A second exits."""
    presses: list[int] = []

    def interrupt(number: int, frame: FrameType | None) -> None:
        if presses:
            os._exit(_exits.INTERRUPTED)
        presses.append(number)
        stream.cancel(CTRL_C)

    previous = signal.signal(signal.SIGINT, interrupt)
    try:
        yield presses
    finally:
        signal.signal(signal.SIGINT, previous)


async def _show(
    stream: Stream[StreamChunk], display: Approvals, presses: list[int]
) -> list[StreamChunk]:
    """Returns the errors, and the calls that needed approval."""
    noted = []
    with closing(display):
        async with stream:
            while True:
                # In the scoped form, a read that is cancelled loses nothing and stops nothing.
                with anyio.move_on_after(REFRESH_SECONDS):
                    async for chunk in stream:
                        display.show(chunk)
                        if chunk.is_error or needs_approval(chunk):
                            noted.append(chunk)
                    return noted
                if presses:
                    display.deny_waiting()
                display.refresh()


@contextmanager
def journal_for(arguments: argparse.Namespace) -> Iterator[Journal | None]:
    """Open the journal, if the flags ask for one. A missing `arguments.run_id` is made up."""
    if all(vars(arguments)[flag] is None for flag in ("journal", "run_id", "thread", "owner")):
        yield None
        return
    with open_journal(arguments.journal, must_exist=False) as journal:
        if arguments.run_id is None:
            arguments.run_id = f"run-{os.urandom(4).hex()}"
            say(f"this run's id is {arguments.run_id}")
        yield journal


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
    names = ("target", "pattern", "model", "replay", "until", "run_id")
    flags = {name: getattr(arguments, name) for name in names}
    words = [f"--{name.replace('_', '-')}={value}" for name, value in flags.items() if value]
    return "To resume it:\n  " + command_line(arguments.journal, ["run", *words])
