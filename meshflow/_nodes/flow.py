"""Orchestration in ordinary Python."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Unpack

import attrs

from meshflow._data.chunks import StreamChunk
from meshflow._data.errors import MeshflowError
from meshflow._data.results import FINISHED, Result
from meshflow._engine.stream import Stream
from meshflow._nodes.child_runs import ChildRuns, name_of_function
from meshflow._nodes.contexts import FlowContext
from meshflow._nodes.members import check_identity
from meshflow._nodes.node import Node
from meshflow._nodes.options import RunOptions
from meshflow._steps.settings import NodeContext
from meshflow._steps.step import Step

if TYPE_CHECKING:
    from typing_extensions import TypeVar

    Value_co = TypeVar("Value_co", covariant=True, default=Any)
else:
    Value_co = typing.TypeVar("Value_co", covariant=True)


def _name_of(flow: Flow) -> str:
    return name_of_function(flow.fn)


def _summary_of(flow: Flow) -> str:
    return (inspect.getdoc(flow.fn) or "") if inspect.isroutine(flow.fn) else ""


@attrs.frozen
class Flow(Node[Value_co]):
    """A node made of an async function.

    Args:
        fn: `async def fn(ctx, task)`, which gets a `FlowContext` and returns a text or a `Result`.
        name: By default, the function's.
        description: What it is good for, as told to a model. By default, the function's docstring.
    """

    fn: Callable[[FlowContext[Any], str], Awaitable[str | Result[Value_co]]]
    name: str = attrs.field(default=attrs.Factory(_name_of, takes_self=True), kw_only=True)
    description: str = attrs.field(
        default=attrs.Factory(_summary_of, takes_self=True), kw_only=True
    )

    def __attrs_post_init__(self) -> None:
        if not callable(self.fn) or inspect.isasyncgenfunction(self.fn):
            raise TypeError("a flow needs an `async def fn(ctx, task)` that returns, not yields")
        check_identity(self)

    def stream(self, task: str, **options: Unpack[RunOptions]) -> Stream[StreamChunk]:
        """The same as `stream_chunks`."""
        return self.stream_chunks(task, **options)

    def _kind(self) -> str:
        return "flow"

    def _has_flow(self) -> bool:
        return True

    async def _execute(self, ctx: NodeContext) -> str | Result[Any]:
        children = ChildRuns(ctx, f"the flow {self.name}", fn=self.fn)
        answer = await children.during(partial(self._call, ctx, FlowContext(ctx, children)))
        return answer if isinstance(answer, Result) else await ctx.recorder.answer(answer)

    async def _call(self, ctx: NodeContext, context: FlowContext[Any]) -> str | Result[Any]:
        with Step(ctx):
            if not inspect.isawaitable(work := self.fn(context, ctx.task)):
                raise TypeError(f"the flow {self.name} must be an `async def`")
            answer: object = await work
        if isinstance(answer, Result):
            failure = answer.error if answer.fatal_error is None else answer.fatal_error
            if answer.status == "failed" and failure is not None:
                raise failure
            if answer.status not in FINISHED:
                raise MeshflowError(f"the flow {self.name} returned a {answer.status} result")
        elif not isinstance(answer, str):
            raise TypeError(
                f"the flow {self.name} must return a str or a Result, not {type(answer).__name__}"
            )
        return answer
