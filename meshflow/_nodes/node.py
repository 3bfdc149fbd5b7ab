"""What all nodes have in common, and how a run of one starts."""

from __future__ import annotations

import abc
from collections.abc import Awaitable, Mapping
from functools import partial
from typing import Any, Generic, TypeAlias, Unpack

import anyio
import anyio.lowlevel

from meshflow._data.chunks import StreamChunk
from meshflow._data.results import Result, T_co
from meshflow._engine.context import Body
from meshflow._engine.job import Job
from meshflow._engine.recorder import RunRecorder
from meshflow._engine.run import Run
from meshflow._engine.stream import Stream, chunks_of, drain, raising
from meshflow._nodes.answer import AnswerText
from meshflow._nodes.as_tool import node_tool
from meshflow._nodes.options import RunOptions, job_of, read_keywords, recorder_of
from meshflow._steps.account import require_prices
from meshflow._steps.settings import NodeContext, Settings, model_of
from meshflow._util import checks
from meshflow.tools._base import Tool, ToolSource
from meshflow.tools._context import Needs

AgentMap: TypeAlias = Mapping[str | int, Any]
"""The agents known to be in a tree, by name; or by identity, for one that is always quiet."""


class Node(ToolSource[Needs], Generic[T_co, Needs]):
    """Anything that takes a task and streams an answer. It holds no state of any run.

    Attributes:
        name: What chunks, outputs and other nodes call it.
        description: What it is good for, as told to a model that chooses between nodes.
    """

    __slots__ = ()

    name: str
    description: str

    async def run(self, task: str, **options: Unpack[RunOptions[Needs]]) -> Result[T_co]:
        """Run to the end. If the run fails, the failure that ended it is raised."""
        return await drain(self.stream_chunks(task, **options))

    def run_sync(self, task: str, **options: Unpack[RunOptions[Needs]]) -> Result[T_co]:
        """`run` for code that is not async, in an event loop of its own."""
        try:
            anyio.lowlevel.current_token()
        except anyio.NoEventLoopError:
            pass
        else:
            raise RuntimeError(
                "run_sync would block the event loop that is running; use `await node.run(...)`"
            )
        return anyio.run(partial(self.run, task, **options))

    def stream_answer(self, task: str, **options: Unpack[RunOptions[Needs]]) -> Stream[str]:
        """What a chat user should see. If the run fails, the failure that ended it is raised.

        The answer's tokens come live if it is known who gives it, and that it will stand.
        Otherwise it comes whole, at the end.
        """
        job = job_of(options, task=task, answer_is_text=True)
        return raising(start(self, job, options), AnswerText().pick)

    def stream_chunks(self, task: str, **options: Unpack[RunOptions[Needs]]) -> Stream[StreamChunk]:
        """Every event of a run. Failures arrive as `error` chunks, and are not raised."""
        return chunks_of(start(self, job_of(options, task=task), options))

    @abc.abstractmethod
    def _execute(self, ctx: NodeContext) -> Awaitable[str | Result[Any]]:
        """Do `ctx.task`, calling other nodes through `ctx`."""

    def _kind(self) -> str:
        """For its fingerprint. Journals hold this, so it must not change between releases."""
        return ""

    def _agents(self) -> AgentMap:
        return {}

    def _has_flow(self) -> bool:
        """Whether it or a member is a Flow, and so may have effects that are no tool calls."""
        return False

    def _check_nestable(self) -> None:
        """Raise `ValueError` if a task is not all that this node needs."""

    def _with_inputs(self, inputs: Mapping[str, object]) -> tuple[str, Body[Settings]]:
        """The task that `inputs` amount to, and what does it."""
        raise TypeError(f"the task of {self.name} must be a str; only a Crew takes a dict")

    def _with_values(self, failed: Result[Any], saved: list[Any]) -> Result[Any]:
        """A failed result from a journal, with the `saved` values of its `task_outputs`."""
        return failed

    def _as_tool(self) -> Tool:
        return node_tool(self, self._kind(), self._execute, has_flow=self._has_flow())


def start(
    node: Node[Any],
    job: Job,
    keywords: RunOptions,
    recorder: RunRecorder | None = None,
    *,
    body: Body[Settings] | None = None,
) -> Run:
    """Every run begins here. It does nothing until somebody reads its stream.

    Args:
        keywords: Those that `job` has too, such as `history`, are ignored.
        recorder: By default, that of the journal in `keywords`, if they have one.
        body: It replaces the node's usual work.
    """
    if job.inputs is None:
        task, usual = work_of(node, checks.instance("task", job.task, str))
    else:
        task, usual = work_of(node, job.inputs)
    work, (options, settings) = body or usual, read_keywords(keywords, job)

    async def check_prices_first(ctx: NodeContext) -> str | Result[Any]:
        for agent in agents_of(node).values():
            require_prices(model_of(agent, settings))
        return await work(ctx)

    in_dollars = settings.budget is not None and settings.budget.cost_usd is not None
    root: Body[Settings] = check_prices_first if in_dollars else work
    recorder = recorder or recorder_of(keywords)
    if recorder.is_durable:
        recorder.cancel_remote = partial(_cancel_remote, node)
    return Run(node.name, root, task, job, options, settings, recorder, node._kind())


async def _cancel_remote(root: Node[Any], name: str, sent: Any) -> None:
    from meshflow._nodes.remote.agent import cancel_saved

    await cancel_saved(name, root._agents().get(name), sent)


# A public class hides these members from users, so other modules get at them through here.


def body_of(node: Node[Any]) -> Body[Settings]:
    return node._execute


def kind_of(node: Node[Any]) -> str:
    return node._kind()


def work_of(node: Node[Any], task: str | Mapping[str, object]) -> tuple[str, Body[Settings]]:
    if isinstance(task, Mapping):
        return node._with_inputs(task)
    return checks.instance("task", task, str), node._execute


def with_values(node: Node[Any], failed: Result[Any], saved: list[Any]) -> Result[Any]:
    return node._with_values(failed, saved)


def agents_of(node: Node[Any]) -> AgentMap:
    """Returns those that have a model and tools, and so no remote one."""
    return {name: agent for name, agent in node._agents().items() if agent._kind() == "agent"}


def all_agents_of(node: Node[Any]) -> AgentMap:
    return node._agents()


def has_flow(node: Node[Any]) -> bool:
    return node._has_flow()


def check_nestable(node: Node[Any]) -> None:
    node._check_nestable()
