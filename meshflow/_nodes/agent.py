"""The definition of an agent, the only node that talks to a model."""

from __future__ import annotations

import typing
from collections.abc import Awaitable, Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, Unpack

import attrs

from meshflow._data.chunks import StreamChunk
from meshflow._data.results import Result
from meshflow._engine.failures import time_limit
from meshflow._engine.open_node import OpenNode
from meshflow._engine.stream import Stream, raising
from meshflow._nodes.agent_loop import AgentLoop, shape_of
from meshflow._nodes.members import agents_in, check_identity
from meshflow._nodes.middleware import Middleware, checked_middleware
from meshflow._nodes.node import AgentMap, Node
from meshflow._nodes.options import RunOptions
from meshflow._steps.settings import NodeContext
from meshflow._util import checks
from meshflow.models._base import Model
from meshflow.models._names import check_model
from meshflow.tools._base import Tool, Toolset, by_name
from meshflow.tools._function import tool

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    T_co = TypeVar("T_co", covariant=True, default=None)
else:
    T_co = typing.TypeVar("T_co", covariant=True)


def _as_given(tools: Iterable[object]) -> tuple[object, ...]:
    return checks.each("tools", tools, object)


@attrs.frozen
class Agent(Node[T_co]):
    """A model with a name, instructions and tools.

    Args:
        name: What chunks, outputs and other nodes call it.
        model: A `Model` or `"PROVIDER:NAME"`. With none, `$MESHFLOW_MODEL` when the run starts.
        instructions: Its system message.
        description: What it is good for, as told to a model that chooses between nodes.
        tools: Typed functions, what `tool()` makes, nodes and MCP servers.
        output_type: The type that its last reply must fit, which becomes `Result.value`.
        output_retries: How often it is asked again after a reply that does not fit.
        timeout: Wall-clock seconds for each task that it is given.
        max_steps: Replies for each task, output retries aside. If the last calls tools, it fails.
        middleware: Code around its model calls and tool calls. The first listed is outermost.
    """

    name: str
    model: Model | str | None = attrs.field(default=None, kw_only=True)
    instructions: str = attrs.field(default="", kw_only=True)
    description: str = attrs.field(default="", kw_only=True)
    tools: tuple[object, ...] = attrs.field(default=(), converter=_as_given, kw_only=True)
    output_type: type[T_co] | None = attrs.field(default=None, kw_only=True)
    output_retries: int = attrs.field(default=1, kw_only=True)
    timeout: float | None = attrs.field(default=None, kw_only=True)
    max_steps: int = attrs.field(default=20, kw_only=True)
    middleware: tuple[Middleware, ...] = attrs.field(
        default=(), converter=checked_middleware, kw_only=True, hash=False
    )
    _own_tools: dict[str, Tool] = attrs.field(init=False, repr=False, eq=False)
    _helpers: AgentMap = attrs.field(init=False, repr=False, eq=False)

    @_own_tools.default
    def _make_tools(self) -> dict[str, Tool]:
        given = (each for each in self.tools if not isinstance(each, Toolset))
        return by_name(each if isinstance(each, Tool) else tool(each) for each in given)

    @_helpers.default
    def _gather_agents(self) -> AgentMap:
        sources = (each.source for each in self._own_tools.values())
        return agents_in(source for source in sources if isinstance(source, Node))

    def __attrs_post_init__(self) -> None:
        check_identity(self)
        check_model(self.model)
        checks.instance("instructions", self.instructions, str)
        checks.amount("timeout", self.timeout)
        checks.count("output_retries", self.output_retries, minimum=0)
        checks.count("max_steps", self.max_steps, minimum=1)
        shape_of(self.output_type)
        if self.name in self._helpers:
            raise ValueError(f"two different agents are named {self.name!r}")

    def stream(self, task: str, **options: Unpack[RunOptions]) -> Stream[str]:
        """This agent's own tokens. If the run fails, the failure that ended it is raised."""
        body = partial(execute_agent, self, can_reset=False)
        return raising(self._open(task, options, body), _own_token)

    def _agents(self) -> AgentMap:
        return {self.name: self, **self._helpers}

    def _execute(self, ctx: NodeContext) -> Awaitable[Result[Any]]:
        return execute_agent(self, ctx)


async def execute_agent(
    agent: Agent[Any],
    ctx: NodeContext,
    *,
    node: OpenNode | None = None,
    schema_hint: dict[str, Any] | None = None,
    can_reset: bool = True,
) -> Result[Any]:
    """Have `agent` do `ctx.task`.

    Args:
        node: Not yet entered, and used in place of the usual `node_start` and `node_end`.
        schema_hint: For an agent with no `output_type`: a schema to use if its model can.
        can_reset: Whether the reader understands a `reset` of this agent's text.
    """
    async with node or ctx.open_node() as node:
        ctx.record_text("")
        try:
            with time_limit(f"the agent {agent.name}", agent.timeout):
                loop = AgentLoop(agent, ctx, node, can_reset=can_reset)
                return await loop.run(agent._own_tools, schema_hint)
        finally:
            ctx.record_text("".join(node.parts))


def _own_token(chunk: StreamChunk) -> str | None:
    return chunk.content if chunk.kind == "token" and chunk.node_id == 1 else None
