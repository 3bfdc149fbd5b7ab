"""A node as a tool of one parameter, its task."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from meshflow._data.messages import ToolCall, ToolSpec
from meshflow._data.results import Result
from meshflow._engine.context import Body
from meshflow._steps.settings import Settings
from meshflow.tools._base import Action, CallSite, Tool, wire_name, with_name

if TYPE_CHECKING:
    from meshflow._nodes.node import Node

CallNode = Callable[..., Awaitable[Result[Any]]]
"""Runs the node on its task. It takes the keywords of `Context.call`."""


async def _output_of(call: CallNode) -> str:
    return (await call()).output


def node_tool(
    node: Node[Any],
    kind: str,
    body: Body[Settings],
    delegate: Callable[[CallNode], Awaitable[str]] = _output_of,
    *,
    has_flow: bool,
) -> Tool:
    """`delegate` makes the call, and returns the tool's result."""

    def prepare(call: ToolCall) -> Action:
        if not isinstance(task := call.args.get("task"), str):
            raise ValueError("`task` must be given, as a string")

        async def act(site: CallSite) -> str:
            return await delegate(
                partial(site.call_child, node.name, body, task, files=site.files, kind=kind)
            )

        return act

    task = {"type": "string", "description": "Everything it needs to know to do the work."}
    parameters = {"type": "object", "properties": {"task": task}, "required": ["task"]}
    name, description = wire_name(node.name), node.description
    if not description:
        description = f"Give a task to {node.name}."
    elif name != node.name:
        description = with_name(node.name, description)
    return Tool(ToolSpec(name, description, parameters), prepare, source=node, may_act=has_flow)
