"""An agent at work on one task: a reply, then its tool calls, until a reply is the answer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import attrs

from meshflow._data.errors import MeshflowError, OutputError
from meshflow._data.messages import Message
from meshflow._data.results import Result
from meshflow._engine.context import Address
from meshflow._engine.open_node import OpenNode
from meshflow._nodes.child_runs import ChildRuns, ToolCallHost
from meshflow._nodes.contexts import AgentContext
from meshflow._steps.model_call import call_model
from meshflow._steps.reply_writer import ReplyWriter
from meshflow._steps.settings import NodeContext
from meshflow._steps.step import Step
from meshflow._steps.tool_round import ToolRound, refuse_calls
from meshflow.models._base import Reply, Request
from meshflow.models._billing import takes_schemas
from meshflow.models._names import resolve_model
from meshflow.tools._base import Tool, Toolset, by_name, tools_of

if TYPE_CHECKING:
    from meshflow._nodes.agent import Agent
    from meshflow._util.schemas.output_shape import OutputShape


def shape_of(output_type: object) -> OutputShape | None:
    if output_type is None or output_type is str:
        return None
    from meshflow._util.schemas.output_shape import output_shape

    return output_shape(output_type)


class AgentLoop:
    def __init__(
        self, agent: Agent[Any], ctx: NodeContext, node: OpenNode, *, can_reset: bool
    ) -> None:
        self._agent = agent
        self._ctx = ctx
        self._node = node
        self._can_reset = can_reset
        self._model = resolve_model(ctx.settings.model or agent.model)
        self._shape = shape_of(agent.output_type)
        self._middleware = (*ctx.settings.middleware, *agent.middleware)
        self._state: dict[Any, Any] = {}
        self._reply_number = 0

    async def run(
        self, own_tools: Mapping[str, Tool], schema_hint: dict[str, Any] | None
    ) -> Result[Any]:
        agent, ctx, shape = self._agent, self._ctx, self._shape
        tools = await self._with_toolsets(own_tools)
        opening = self._opening(tools, schema_hint)
        steps, retries = 1, 0
        while True:
            writer = ReplyWriter(ctx, self._node, can_reset=self._can_reset)
            reply = await self._next_reply(opening, writer)
            text = ctx.messages[-1].content
            if reply.tool_calls:
                if steps == agent.max_steps:
                    refuse_calls(ctx, reply.tool_calls, "not run: the agent is out of steps")
                    raise MeshflowError(
                        f"{agent.name} has no answer after max_steps={steps} replies"
                    )
                calls = ToolRound(ctx, self._node, self._middleware, ToolCallHost)
                await calls.answer(self._reply_keys, reply, tools)
                steps += 1
            elif shape is None:
                return _answer(reply, text, agent.output_type and text)
            else:
                try:
                    return _answer(reply, text, shape.read(text))
                except ValueError as problem:
                    cut = ", cut off at the token limit," * (reply.finish_reason == "length")
                    misfit = OutputError(
                        f"the reply of {agent.name}{cut} does not fit its output_type: {problem}"
                    )
                    correction = shape.correction(problem)
                if retries == agent.output_retries:
                    raise misfit
                await writer.take_back(misfit)
                ctx.messages.append(Message("user", correction))
                retries += 1

    @property
    def _reply_keys(self) -> Address:
        return (f"reply {self._reply_number}",)

    async def _with_toolsets(self, own_tools: Mapping[str, Tool]) -> dict[str, Tool]:
        tools = list(own_tools.values())
        for each in self._agent.tools:
            if isinstance(each, Toolset):
                tools += await tools_of(each, self._ctx.resource)
        return by_name(tools)

    def _opening(self, tools: Mapping[str, Tool], schema: dict[str, Any] | None) -> Request:
        """What every request begins with."""
        history, system = self._ctx.history, [self._agent.instructions]
        if self._shape is not None:
            schema = self._shape.schema
            system.append(self._shape.instruction)
        elif schema is not None and not takes_schemas(self._model):
            schema = None
        if text := "\n\n".join(filter(None, system)):
            history = (Message("system", text), *history)
        specs = tuple(tool.spec for tool in tools.values())
        return Request(history, tools=specs, output_schema=schema)

    async def _next_reply(self, opening: Request, writer: ReplyWriter) -> Reply:
        """Add the model's reply to the messages, or as much of it as there is."""
        ctx, name = self._ctx, self._agent.name
        self._reply_number += 1
        request = attrs.evolve(opening, messages=(*opening.messages, *ctx.messages))
        step = Step(ctx, self._reply_keys, self._node.parts)
        try:
            if self._middleware:
                reply = await self._call_with_middleware(step, request, writer)
            else:
                reply = await call_model(step, self._model, request, writer)
        except BaseException:
            if text := writer.text:
                ctx.messages.append(Message("assistant", text, name, interrupted=True))
            raise
        self._node.finish_reason, calls = reply.finish_reason, reply.tool_calls
        ctx.messages.append(Message("assistant", writer.text, name, calls, opaque=reply.opaque))
        try:
            await ctx.raise_if_stopped()  # as when the provider's count has used up the budget
        except BaseException:
            refuse_calls(ctx, calls, "cancelled before it started")
            raise
        return reply

    async def _call_with_middleware(
        self, step: Step, request: Request, writer: ReplyWriter
    ) -> Reply:
        ctx = self._ctx
        owner = f"reply {self._reply_number} of {ctx.name}"
        children = ChildRuns(
            ctx, owner, self._reply_keys, attrs.evolve(ctx.settings, middleware=())
        )
        context = AgentContext[Any](ctx, children, self._reply_number, self._state)
        try:
            return await call_model(step, self._model, request, writer, self._middleware, context)
        finally:
            await children.close()


def _answer(reply: Reply, text: str, value: object) -> Result[Any]:
    return Result(status="completed", output=text, value=value, finish_reason=reply.finish_reason)
