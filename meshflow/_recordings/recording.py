"""The public `Recording`, and how a replay of one starts."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NoReturn, TypeVar, Unpack

from meshflow._data.chunks import StreamChunk
from meshflow._data.errors import RunChanged
from meshflow._data.messages import Message
from meshflow._data.results import FINISHED, Result
from meshflow._engine.job import Job, checked_history
from meshflow._engine.stream import Stream, chunks_of, drain
from meshflow._journal.encoding import digest
from meshflow._journal.journal import Journal, checked_run_id, lease_on, writer_of
from meshflow._journal.rows import RUN_NODE
from meshflow._nodes.crew.crew import Crew
from meshflow._nodes.node import Node, agents_of, start
from meshflow._nodes.options import RunOptions, lease_of
from meshflow._recordings import cutting
from meshflow._recordings.checking import read_file
from meshflow._recordings.document import Document, read_run
from meshflow._recordings.forking import Fork
from meshflow._recordings.replaying import Replay
from meshflow._recordings.steps import RecordedStep, StepReader
from meshflow._replay.saved_run import SavedNode
from meshflow._util import checks
from meshflow.models._base import Emit, Model, Request

T = TypeVar("T")

_FIXED = ("files", "thread", "when_busy", "replaces")


class Recording:
    """A run apart from its journal. It never changes, so any number of replays may share it.

    You do not make one yourself: `journal.export` and `Recording.load` return one.

    Args:
        document: Its JSON.

    Attributes:
        run_id: That of the run.
        status: How the run stood when it was exported.
        task: What it was asked.
        error: For a failed run, what ended it. Of an exception of your own, this has only the type.
    """

    def __init__(self, document: Document) -> None:
        self.run_id: str = document.data["run_id"]
        self.status: str = document.data["status"]
        self.task: str = document.data["task"]
        self.error: str = document.data["error"]
        self._document = document

    def __repr__(self) -> str:
        return f"<Recording of {self.run_id!r}, {self.status}>"

    @cached_property
    def steps(self) -> tuple[RecordedStep, ...]:
        """Its steps, in the order in which they began."""
        return tuple(placed.step for placed in StepReader(self._document).in_order)

    @property
    def output(self) -> str | None:
        """The run's answer. It is `None` if the run has none, or its journal did not save it."""
        contents = self._document.contents
        roots = contents.children(RUN_NODE) if self.status in FINISHED else []
        return next((SavedNode(contents, number, "").output() for number in roots), None)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it as JSON. A new file is readable by its owner only."""
        # A lone surrogate, which UTF-8 lacks, becomes JSON's own escape.
        data = as_json(self, ensure_ascii=False).encode(errors="backslashreplace")
        with open(Path(path).expanduser(), "wb", opener=partial(os.open, mode=0o600)) as file:
            file.write(data)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Recording:
        """Read what `save` wrote. Any other file raises `ValueError`, which names the cause."""
        return cls(read_file(Path(path).expanduser()))

    async def replay(
        self, node: Node[T], *, until: str | None = None, **options: Unpack[RunOptions]
    ) -> Result[T]:
        """Run `node` on the recorded task, and take its steps from the recording.

        No model is asked and no tool runs. Where the run departs from the recording, this raises
        `RunChanged`. Like `run`, it raises the failure that ended the run.

        Args:
            until: The address of a step, or `end`. The run is then a fork, in which that step and
                the later ones are live. A tool call gets the result of a recorded call with the
                same name and arguments, and any other needs approval.
            options: As for `run`. Only a fork takes `journal` and `run_id`.
        """
        with replay_stream(self, node, until, options) as stream:
            return await drain(stream)


class _NoModel(Model):
    """It stands in for every agent's, so that a replay needs no API key."""

    async def generate(self, request: Request, emit: Emit) -> NoReturn:
        raise RunChanged("a replay has no model")


@contextmanager
def replay_stream(
    recording: Recording, node: Node[Any], until: str | None, options: RunOptions
) -> Iterator[Stream[StreamChunk]]:
    """The stream must end within the block."""
    checks.instance("node", node, Node)  # type: ignore[type-abstract]
    for name in _FIXED if until is not None else (*_FIXED, "journal", "run_id", "owner"):
        if options.get(name) is not None:
            what = "a replay" if name in _FIXED else "a replay without until="
            raise TypeError(f"{what} takes no {name}=")
    document = recording._document
    job = Job(
        task=recording.task,
        inputs=document.data["inputs"] if isinstance(node, Crew) else None,
        history=_history(document, options),
        files=document.files,
        timeout=options.get("timeout"),
        client_tools=document.client_tools,
    )
    with ExitStack() as stack:
        own = lease_of(options)
        lease = own or lease_on(stack.enter_context(Journal(":memory:")), "replay", None)
        if until is None:
            attempt: Replay | Fork = Replay(lease, document, cutting.whole(document), is_kept=False)
            options = options | {"model": _NoModel(), "budget": None}
        else:
            until = checks.instance("until", until, str)
            attempt = Fork(lease, document, until, agents_of(node), is_kept=own is not None)
        yield chunks_of(start(node, job, options, attempt))


def _history(document: Document, options: RunOptions) -> tuple[Message, ...]:
    recorded, run = document.history, f"the run {document.data['run_id']!r}"
    if "history" not in options:
        if recorded is None:
            raise ValueError(
                f"{run} had a history, of which its journal kept only a digest; give it as history="
            )
        return tuple(recorded)
    given = checked_history(options["history"])
    known = document.data["history"]["digest"] if recorded is None else digest(recorded)
    if digest(given) != known:
        raise RunChanged(f"{run} had another history than the {len(given)} messages of history=")
    return given


async def export(journal: Journal, run_id: str) -> Recording:
    writer = writer_of(journal)
    read = partial(read_run, run_id=checked_run_id(run_id), records=writer.records)
    return Recording(await writer.database.run(read, writes=False))


# A public class hides these members from users, so other modules get at them through here.


def as_json(recording: Recording, *, ensure_ascii: bool) -> str:
    return json.dumps(recording._document.data, ensure_ascii=ensure_ascii, indent=1) + "\n"


def document_of(recording: Recording) -> Document:
    return recording._document
