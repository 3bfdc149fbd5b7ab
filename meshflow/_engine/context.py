"""Everything that a node may do with its run."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Hashable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, Generic, TypeAlias, TypeVar, cast

from meshflow._data.chunks import StreamChunk
from meshflow._data.citations import Citation
from meshflow._data.files import File
from meshflow._data.messages import Message
from meshflow._data.notes import MadeCall
from meshflow._data.results import Result
from meshflow._data.usage import Usage
from meshflow._engine import nesting
from meshflow._engine.call import Call, Share
from meshflow._engine.group import Group, open_group
from meshflow._engine.inbox import Inbox
from meshflow._engine.job import Job
from meshflow._engine.open_node import OpenNode
from meshflow._engine.recorder import Address, Recorder, RunRecorder
from meshflow._http.pool import Pool

T = TypeVar("T")
SettingsT = TypeVar("SettingsT")

Body: TypeAlias = Callable[["Context[SettingsT]"], Awaitable[str | Result[Any]]]
"""The work of a node. It returns its output, or a result whose answer becomes its own."""


class Context(Generic[SettingsT]):
    """One call of one node."""

    __slots__ = ("_call", "settings")

    def __init__(self, call: Call, settings: SettingsT) -> None:
        self._call = call
        self.settings = settings
        """Whatever the layers above the engine need. The engine only hands it down."""

    @property
    def name(self) -> str:
        return self._call.name

    @property
    def task(self) -> str:
        return self._call.task

    @property
    def history(self) -> tuple[Message, ...]:
        return self._call.history

    @property
    def files(self) -> tuple[File, ...]:
        return self._call.files

    @property
    def address(self) -> Address:
        return self._call.address

    @property
    def is_root(self) -> bool:
        return self._call.parent is None

    @property
    def is_quiet(self) -> bool:
        return self._call.quiet

    @property
    def answers(self) -> bool:
        """Whether this node's answer is known to be the run's."""
        return self._call.answers

    @property
    def job(self) -> Job:
        return self._call.run.job

    @property
    def has_on_chunk(self) -> bool:
        """Whether sending a chunk runs the user's code."""
        return self._call.run.options.on_chunk is not None

    @property
    def outer_settings(self) -> list[SettingsT]:
        """Those of the runs whose tools, flows or models have started this one, and wait for it."""
        return [cast(SettingsT, run.settings) for run in self._call.run.runs_around()]

    # Calling other nodes

    def call(
        self,
        keys: Address,
        name: str,
        body: Body[SettingsT],
        task: str,
        *,
        history: Iterable[Message] | None = None,
        files: tuple[File, ...] | None = None,
        kind: str = "",
        inputs: Callable[[], object] = lambda: None,
        recorder: Recorder | None = None,
        quiet: bool = False,
        guarded: bool = False,
        check: bool = True,
        share: Share | None = None,
        is_in_step: bool = False,
        settings: SettingsT | None = None,
        task_index: int | None = None,
        on_result: Callable[[Result[Any]], object] | None = None,
    ) -> Awaitable[Result[Any]]:
        """Run `body` as a child of this node.

        Args:
            keys: Added to this node's address to make the child's. Take them from structure, such
                as a member's index, and never from the order in which tasks happen to run.
            history, files, settings, task_index: By default, this node's own.
            kind, inputs: With `name`, its fingerprint in a journal. `inputs` gives what `task` is
                made of beside this node's own task, without any of meshflow's wording.
            recorder: The child's, if the caller has made that itself.
            quiet: Its usage counts, but its chunks, outputs and failures stay in its own result.
            guarded: It is quiet for the sake of this node's guards. Its citations have passed
                those, and so count as this node's.
            check: Raise its failure. Otherwise that is returned, as a `failed` result.
            share: How much of this node's answer will be the child's, unless the child fails.
            is_in_step: An ordinary tool, a step or middleware makes the call.
            on_result: Gets the result of a child that began, even if this call then raises.
        """
        parent = self._call
        child = Call(
            parent.run,
            name,
            task,
            parent.history if history is None else tuple(history),
            parent.files if files is None else files,
            parent=parent,
            address=parent.address + keys,
            kind=kind,
            depth=parent.depth + 1,
            quiet=parent.quiet or quiet or guarded,
            reports_to_parent=not (quiet or guarded),
            cites_to_parent=not quiet,
            share=share,
            is_in_step=is_in_step,
            answers=parent.answers and share == "whole" and check,
            task_index=parent.task_index if task_index is None else task_index,
            node_id=parent.node_id,
        )
        (recorder or parent.recorder.child(keys, kind, name, task, inputs)).attach(child)
        ctx = Context(child, self.settings if settings is None else settings)
        return child.execute(body, ctx, check=check, on_result=on_result)

    def open_group(self) -> AbstractAsyncContextManager[Group]:
        """A task group whose first failure cancels the rest, and is then raised as itself."""
        return open_group(self._call)

    def earliest(self, failures: list[Exception]) -> Exception:
        """Whichever of its children's `failures` happened first."""
        return self._call.earliest(failures)

    # Sending chunks

    def open_node(
        self, kind: str = "node", metadata: dict[str, Any] | None = None, *, totals: bool = False
    ) -> OpenNode:
        """A block that sends `KIND_start` with `metadata`, and a closing chunk however it is left.

        With `totals`, the closing chunk's usage includes that of the node's children.
        """
        return OpenNode(self._call, kind, metadata, totals)

    def send(self, kind: str, content: str, metadata: dict[str, Any]) -> None:
        """Send a chunk that belongs to no open node, even from a quiet call."""
        call, run = self._call, self._call.run
        run.send_all(run.ending.went_on())
        chunk = StreamChunk(kind, content, call.name, call.task_index, metadata)
        call.recorder.note(chunk)
        run.send(chunk)

    def send_if_served(self, kind: str, content: str) -> None:
        """If an App serves the run, send a chunk for the nearest open node. No journal keeps it."""
        call = self._call
        if call.run.server is not None and not call.quiet:
            chunk = StreamChunk(kind, content, call.name, call.task_index, node_id=call.node_id)
            call.run.send(chunk)

    def send_to_reader(self, chunk: StreamChunk) -> None:
        """Queue a chunk that `on_chunk` does not see, for a stream that turns it into an item."""
        self._call.run.buffer.send(chunk)

    async def wait_for_room(self) -> None:
        """Wait until the buffer has room. Call this before sending a state or a tool's result.

        A reply's text is sent first and waits afterwards, which overfills the buffer by one chunk
        for each open node. But one node can have any number of these senders, so they wait first.
        """
        run, buffer, at_front = self._call.run, self._call.run.buffer, False
        await run.raise_if_stopped()
        while not (buffer.has_room or buffer.closed or run.is_stopping()):
            await buffer.wait_in_line(at_front=at_front)
            await run.raise_if_stopped()
            at_front = True

    def pace(self) -> Awaitable[None]:
        """After sending: wait if the reader is behind, and now and then let other tasks run."""
        return self._call.pace()

    # The messages that are sent to the run

    @property
    def inbox(self) -> Inbox:
        return self._call.run.inbox

    def note_read(self, number: int) -> None:
        self._call.run.note_read(number)

    def refuse_message(self, number: int, reason: str) -> None:
        """Drop it for every agent, and send an `error` chunk."""
        self._call.run.refuse_message(number, reason)

    # Its result

    @property
    def messages(self) -> list[Message]:
        """Starts with the task. If the node adds nothing to it, its answer is added."""
        return self._call.messages

    def note_calls(self, calls: Sequence[MadeCall]) -> None:
        """Have the nodes above this agent know of tool calls that no journal has."""
        self._call.note_calls(calls)

    def record_text(self, text: str) -> None:
        """Set this agent's entry in `Result.outputs`."""
        self._call.record_text(text)

    def record_citations(self, keys: Address, citations: Sequence[Citation]) -> None:
        """Set what the reply at `keys` adds to `Result.citations`."""
        self._call.record_citations({self.address + keys: citations})

    def citations_of(self, output: str) -> Sequence[Citation]:
        """Returns those of the latest child that has answered with `output`."""
        return self._call.sources.of_answers.get(output, ())

    def charge(self, model: str, usage: Usage) -> None:
        self._call.charge(model, usage)

    def amend_result(self, amend: Callable[[Result[Any]], Result[Any]]) -> None:
        """Have `amend` add to this node's result, however the node ends."""
        self._call.amend = amend

    @property
    def recorder(self) -> Recorder:
        return self._call.recorder

    @property
    def run_recorder(self) -> RunRecorder:
        return self._call.run.recorder

    # Stopping

    @property
    def is_paused(self) -> bool:
        return self._call.run.ending.is_paused

    @property
    def is_handed_on(self) -> bool:
        """Whether this attempt ends only so that another can go on with the run."""
        return self.is_paused or self._call.run.recorder.leaves_run_open

    def checkpoint(self) -> Awaitable[None]:
        """Let other tasks run, the reader among them, then raise if the run has been stopped."""
        return self._call.run.checkpoint(for_room=False)

    def raise_if_stopped(self) -> Awaitable[None]:
        return self._call.run.raise_if_stopped()

    def fail_run(self, error: Exception) -> None:
        """Stop the whole run with `error`, whatever the nodes above would tolerate."""
        self._call.run.stop(error)

    # Things that outlive a call

    def resource(
        self, key: Hashable, open: Callable[[], AbstractAsyncContextManager[T]]
    ) -> Awaitable[T]:
        """The run's one resource under `key`: entered on first use, left when the run ends."""
        return self._call.run.resources.get(key, open)

    @property
    def pool(self) -> Pool:
        """The run's own idle connections, which close when it ends."""
        return self._call.run.resources.pool

    def tool_call(self) -> AbstractContextManager[None]:
        """Around a tool call, in its own task. Runs that it starts are nested until it ends."""
        return nesting.tool_call(self._call.run)
