"""The only node that talks to a model."""

from __future__ import annotations

import typing
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Unpack

import attrs

from meshflow._data.chunks import StreamChunk
from meshflow._data.errors import MeshflowError, OutputError
from meshflow._data.messages import Message, with_ids
from meshflow._data.results import Result
from meshflow._engine.context import Context
from meshflow._engine.failures import time_limit
from meshflow._engine.open_node import OpenNode
from meshflow._engine.stream import Stream
from meshflow._nodes.node import (
    AgentMap,
    Node,
    RunOptions,
    agents_in,
    check_identity,
    raising_stream,
)
from meshflow._steps.reply_writer import ReplyWriter
from meshflow._steps.tool_call import answer_calls, refuse_calls
from meshflow._util import checks
from meshflow.models._base import Model, Request, ask
from meshflow.models._names import check_model, resolve_model
from meshflow.tools._base import Tool, Toolset, by_name
from meshflow.tools._function import tool

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    from meshflow._util.schemas import OutputShape

    T_co = TypeVar("T_co", covariant=True, default=None)
else:
    T_co = typing.TypeVar("T_co", covariant=True)


def _as_given(tools: Iterable[object]) -> tuple[object, ...]:
    return checks.each("tools", tools, object)


def shape_of(output_type: object) -> OutputShape | None:
    if output_type is None or output_type is str:
        return None
    from meshflow._util.schemas import output_shape

    return output_shape(output_type)


@attrs.frozen
class Agent(Node[T_co]):
    """A model with a name, instructions and tools."""

    name: str
    model: Model | str | None = attrs.field(default=None, kw_only=True)
    """A `Model` or `"PROVIDER:NAME"`. With none, `$MESHFLOW_MODEL` when the run starts."""
    instructions: str = attrs.field(default="", kw_only=True)
    description: str = attrs.field(default="", kw_only=True)
    """What it is good for, as told to a model that chooses between nodes."""
    tools: tuple[object, ...] = attrs.field(default=(), converter=_as_given, kw_only=True)
    """Typed functions, what `tool()` makes, nodes and MCP servers."""
    output_type: type[T_co] | None = attrs.field(default=None, kw_only=True)
    output_retries: int = attrs.field(default=1, kw_only=True)
    timeout: float | None = attrs.field(default=None, kw_only=True)
    """Wall-clock seconds for each task that it is given."""
    max_steps: int = attrs.field(default=20, kw_only=True)
    """Replies for each task, output retries aside. If the last still calls tools, it fails."""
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
        """This agent's own tokens. If the run fails, its root cause is raised."""
        return raising_stream(self._open(task, options, can_reset=False), _own_token)

    def _agents(self) -> AgentMap:
        return {self.name: self, **self._helpers}

    async def _execute(self, ctx: Context, task: str) -> Result[Any]:
        async with OpenNode(ctx) as open_node:
            ctx.record_text("")
            try:
                with time_limit(f"the agent {self.name}", self.timeout):
                    return await self._converse(open_node)
            finally:
                ctx.record_text("".join(open_node.parts))

    async def _converse(self, open_node: OpenNode) -> Result[Any]:
        ctx, shape = open_node.ctx, shape_of(self.output_type)
        model = resolve_model(ctx.run.options.model or self.model)
        tools = await self._all_tools(ctx)
        system = "\n\n".join(filter(None, [self.instructions, shape.instruction if shape else ""]))
        hint = ctx.schema_hint
        if hint is not None and not all(each._takes_schemas for each in model._providers()):
            hint = None
        opening = Request(
            (Message("system", system), *ctx.history) if system else ctx.history,
            tools=tuple(each.spec for each in tools.values()),
            output_schema=hint if shape is None else shape.schema,
        )
        steps, retries = 1, 0
        while True:
            reply = await self._next_reply(ctx, model, opening, writer := ReplyWriter(open_node))
            if reply.tool_calls:
                if steps == self.max_steps:
                    refuse_calls(ctx, reply.tool_calls, "not run: the agent is out of steps")
                    raise MeshflowError(
                        f"{self.name} has no answer after max_steps={steps} replies"
                    )
                await answer_calls(open_node, reply.tool_calls, tools)
                steps += 1
            elif shape is None:
                return _answer(reply.content, self.output_type and reply.content)
            else:
                try:
                    return _answer(reply.content, shape.read(reply.content))
                except ValueError as problem:
                    cut = ", cut off at the token limit," * (ctx.finish_reason == "length")
                    misfit = OutputError(
                        f"the reply of {self.name}{cut} does not fit its output_type: {problem}"
                    )
                    correction = shape.correction(problem)
                if retries == self.output_retries:
                    raise misfit
                await writer.take_back(misfit)
                ctx.messages.append(Message("user", correction))
                retries += 1

    async def _all_tools(self, ctx: Context) -> dict[str, Tool]:
        tools = list(self._own_tools.values())
        for each in self.tools:
            if isinstance(each, Toolset):
                tools += await each._tools(ctx.run.resources)
        return by_name(tools)

    async def _next_reply(
        self, ctx: Context, model: Model, opening: Request, writer: ReplyWriter
    ) -> Message:
        """Add the model's reply to the messages, or as much of it as there is."""
        request = attrs.evolve(opening, messages=(*opening.messages, *ctx.messages))
        try:
            reply = await ask(model, request, writer)
        except BaseException:
            if writer.text:
                ctx.messages.append(Message("assistant", writer.text, self.name, interrupted=True))
            raise
        finally:
            writer.close()
        ctx.record_ending(reply.finish_reason)
        calls = with_ids(reply.tool_calls)
        ctx.messages.append(
            Message("assistant", writer.text, self.name, calls, opaque=reply.opaque)
        )
        try:
            await ctx.run.raise_if_stopped()  # as when the provider's count has used up the budget
        except BaseException:
            refuse_calls(ctx, calls, "cancelled before it started")
            raise
        return ctx.messages[-1]


def _answer(text: str, value: object) -> Result[Any]:
    return Result(status="completed", output=text, value=value)


def _own_token(chunk: StreamChunk) -> str | None:
    return chunk.content if chunk.kind == "token" and chunk.node_id == 1 else None
