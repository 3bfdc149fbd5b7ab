"""The definition of an agent, the only node that talks to a model."""

from __future__ import annotations

import typing
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, Self, Unpack, overload

import attrs

from meshflow._data.chunks import StreamChunk
from meshflow._data.results import Result
from meshflow._engine.failures import time_limit
from meshflow._engine.stream import Stream, raising
from meshflow._nodes.agent_loop import AgentLoop, shape_of
from meshflow._nodes.assignment import AS_DEFINED, Assignment
from meshflow._nodes.contexts import AgentContext
from meshflow._nodes.members import agents_in, check_identity
from meshflow._nodes.middleware import Middleware, checked_middleware
from meshflow._nodes.node import AgentMap, Node, start
from meshflow._nodes.options import RunOptions, job_of
from meshflow._nodes.suspects import FilterMemory
from meshflow._nodes.toolsets import known_tools, search_among
from meshflow._steps.settings import NodeContext
from meshflow._util import checks
from meshflow.models._base import Model, checked_level
from meshflow.models._names import check_model
from meshflow.tools._base import Tool, by_name
from meshflow.tools._context import Needs

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    from meshflow._nodes.agent_types import Keywords, ToolFor

    T_co = TypeVar("T_co", covariant=True, default=None)
else:
    T_co = typing.TypeVar("T_co", covariant=True)


def _as_given(tools: Iterable[object]) -> tuple[object, ...]:
    return checks.each("tools", tools, object)


def _tool_choice(choice: str | None) -> str | None:
    """It is checked against the tools at the start of a task, since a team may add some."""
    return None if choice is None else checks.instance("tool_choice", choice, str).strip() or None


@attrs.frozen
class _Definition(Node[T_co, Needs]):
    """The fields of an `Agent`. mypy heeds a `__new__` only in a class that has no `__init__`."""

    name: str
    model: Model | str | None = attrs.field(default=None, kw_only=True)
    reasoning: str | None = attrs.field(default=None, converter=checked_level, kw_only=True)
    instructions: str | Callable[[AgentContext[Any]], str | Awaitable[str]] = attrs.field(
        default="", kw_only=True
    )
    description: str = attrs.field(default="", kw_only=True)
    tools: tuple[object, ...] = attrs.field(default=(), converter=_as_given, kw_only=True)
    output_type: type[T_co] | None = attrs.field(default=None, kw_only=True)
    validate: Callable[[AgentContext[Any], Any], object] | None = attrs.field(
        default=None, kw_only=True
    )
    output_retries: int = attrs.field(default=1, kw_only=True)
    tool_choice: str | None = attrs.field(default=None, converter=_tool_choice, kw_only=True)
    parallel_tools: bool = attrs.field(default=True, kw_only=True)
    timeout: float | None = attrs.field(default=None, kw_only=True)
    max_steps: int = attrs.field(default=20, kw_only=True)
    middleware: tuple[Middleware, ...] = attrs.field(
        default=(), converter=checked_middleware, kw_only=True, hash=False
    )
    deps_type: object = attrs.field(default=None, kw_only=True, repr=False)
    _own_tools: dict[str, Tool] = attrs.field(init=False, repr=False, eq=False)
    _helpers: AgentMap = attrs.field(init=False, repr=False, eq=False)
    _filter_memory: FilterMemory = attrs.field(
        factory=FilterMemory, init=False, repr=False, eq=False
    )

    @_own_tools.default
    def _make_tools(self) -> dict[str, Tool]:
        return by_name(known_tools(self.tools))

    @_helpers.default
    def _gather_agents(self) -> AgentMap:
        sources = (each.source for each in self._own_tools.values())
        return agents_in(source for source in sources if isinstance(source, Node))

    def __attrs_post_init__(self) -> None:
        check_identity(self)
        check_model(self.model)
        if not callable(self.instructions):
            checks.instance("instructions", self.instructions, str)
        checks.function("validate", self.validate)
        checks.instance("parallel_tools", self.parallel_tools, bool)
        checks.amount("timeout", self.timeout)
        checks.count("output_retries", self.output_retries, minimum=0)
        checks.count("max_steps", self.max_steps, minimum=1)
        shape_of(self.output_type)
        search_among(self.tools, self._own_tools)
        if self.name in self._helpers:
            raise ValueError(f"two different agents are named {self.name!r}")


_Definition.__init__.__qualname__ = "Agent.__init__"  # which errors name


class Agent(_Definition[T_co, Needs]):
    """A model with a name, instructions and tools.

    Args:
        name: What chunks, outputs and other nodes call it.
        model: A `Model` or `"PROVIDER:NAME"`. With none, `$MESHFLOW_MODEL` when the run starts.
        reasoning: How hard it thinks: `none`, `low`, `medium`, `high` or `max`. A model that lacks
            the level uses its nearest. With `None`, that is left to the model.
        instructions: Its system message, or a function of an `AgentContext` that returns it. That
            may be plain or async, and is called once for each task.
        description: What it is good for, as told to a model that chooses between nodes.
        tools: Typed functions, what `tool()` makes, nodes, MCP servers, `Toolset`s,
            `ClientTools` and `WebSearch`.
        deps_type: For type checkers: the type of its runs' `deps`, and so of its tools' contexts.
        output_type: The type that its last reply must fit, which becomes `Result.value`.
        validate: A function of an `AgentContext` and the value, or the text if there is no
            `output_type`. It may be plain or async, and raises `OutputError` to refuse the reply.
        output_retries: How often it is asked again after a reply that does not fit or is refused.
        tool_choice: `required`, or a tool's name: what its first reply to each task must call.
        parallel_tools: If false, the calls of one reply run one after another, in order.
        timeout: Wall-clock seconds for each task that it is given.
        max_steps: Replies for each task, output retries aside. If the last leaves it with no
            answer, it fails.
        middleware: Code around its model calls and tool calls. The first listed is outermost.
    """

    __slots__ = ()

    if TYPE_CHECKING:  # without `deps_type`, the tools must not decide the type of `deps`

        @overload
        def __new__(
            cls,
            name: str,
            *,
            deps_type: None = None,
            instructions: str | Callable[[AgentContext[Any]], str | Awaitable[str]] = "",
            tools: Iterable[object] = (),
            output_type: type[T_co] | None = None,
            validate: Callable[[AgentContext[Any], Any], object] | None = None,
            **keywords: Unpack[Keywords],
        ) -> Self: ...
        @overload
        def __new__(
            cls,
            name: str,
            *,
            deps_type: type[Needs],
            instructions: str | Callable[[AgentContext[Needs]], str | Awaitable[str]] = "",
            tools: Iterable[ToolFor[Needs]] = (),
            output_type: type[T_co] | None = None,
            validate: Callable[[AgentContext[Needs], Any], object] | None = None,
            **keywords: Unpack[Keywords],
        ) -> Self: ...
        def __new__(cls, name: str, **keywords: Any) -> Self: ...

    def stream(self, task: str, **options: Unpack[RunOptions[Needs]]) -> Stream[str]:
        """This agent's own tokens. If the run fails, the failure that ended it is raised."""
        body = partial(execute_agent, self, Assignment(can_reset=False))
        return raising(start(self, job_of(options, task=task), options, body=body), own_token)

    def stream_values(self, task: str, **options: Unpack[RunOptions[Needs]]) -> Stream[Any]:
        """Growing snapshots of the typed reply as JSON data, and last the validated value.

        They start again after a reply is taken back. If the run fails, what ended it is raised.
        """
        from meshflow._nodes.snapshots import Snapshots

        if (shape := shape_of(self.output_type)) is None:
            raise TypeError(
                f"stream_values needs {self.name} to have an output_type; for text, use stream"
            )
        run = start(self, job_of(options, task=task), options)
        return raising(run, Snapshots(shape.is_wrapped, lambda: run.result).pick)

    def _kind(self) -> str:
        return "agent"

    def _agents(self) -> AgentMap:
        return {self.name: self, **self._helpers}

    def _execute(self, ctx: NodeContext) -> Awaitable[Result[Any]]:
        return execute_agent(self, AS_DEFINED, ctx)


async def execute_agent(agent: Agent[Any], assignment: Assignment, ctx: NodeContext) -> Result[Any]:
    """Have `agent` do `ctx.task`."""
    if assignment.output_type is None and agent.output_type is not None:
        assignment = attrs.evolve(assignment, output_type=agent.output_type)
    metadata: dict[str, Any] = {}
    if ctx.answers and agent.validate is None and shape_of(assignment.output_type) is None:
        metadata["answers"] = True
        if ctx.job.answer_is_text:
            assignment = attrs.evolve(assignment, can_reset=False)
    if assignment.crew_task is None:
        node = ctx.open_node("node", metadata)
    else:
        node = ctx.open_node("task", {"description": assignment.crew_task, **metadata}, totals=True)
    async with node:
        ctx.record_text("")
        try:
            with time_limit(f"the agent {agent.name}", agent.timeout):
                return await AgentLoop(
                    agent, agent._own_tools, agent._filter_memory, assignment, ctx, node
                ).run()
        finally:
            ctx.record_text("".join(node.parts))


def own_tools_of(agent: Agent[Any]) -> Mapping[str, Tool]:
    """Returns those that are known before a run."""
    return agent._own_tools


def check_room_for(agent: Agent[Any], tools: Iterable[Tool]) -> None:
    """Raise `ValueError` if a team cannot give `agent` these beside its own tools."""
    by_name((*agent._own_tools.values(), *tools))


def own_token(chunk: StreamChunk) -> str | None:
    return chunk.content if chunk.kind == "token" and chunk.node_id == 1 else None
