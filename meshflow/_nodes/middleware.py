"""The base class of middleware."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable
from typing import TYPE_CHECKING, Any

from meshflow._data.messages import ToolCall
from meshflow._util import checks
from meshflow.models._base import Emit, Reply, Request
from meshflow.tools._context import ToolContext

if TYPE_CHECKING:
    from meshflow._nodes.contexts import AgentContext


class Middleware:
    """Code around an agent's model calls and tool calls. Override `model`, `tool` or both.

    Give instances to an Agent or to a run as `middleware=`; the first listed is outermost. One
    instance serves many runs at once, so keep what is about one task in `ctx.state`.
    """

    async def model(
        self,
        ctx: AgentContext[Any],
        request: Request,
        emit: Emit,
        proceed: Callable[[Request, Emit], Awaitable[Reply]],
    ) -> Reply:
        """Around one reply.

        Args:
            ctx: The agent and its task.
            request: What the model is about to be asked.
            emit: Where the reply's text goes.
            proceed: Calls the rest of the chain, with any `Request` and any `Emit`. Await it as
                often as you like: only what reaches a model costs a request.
        """
        return await proceed(request, emit)

    async def tool(
        self, ctx: ToolContext[Any], call: ToolCall, proceed: Callable[[], Awaitable[object]]
    ) -> object:
        """Around one tool call that is valid and, if it needs to be, approved.

        What this returns goes to the model. Raise `ToolError` to give it a failed result.

        Args:
            ctx: What the tool itself would get.
            call: The call, whose arguments cannot be changed.
            proceed: Calls the rest of the chain, and returns what the tool returned. Await it as
                often as you like, but a call that needed approval runs once, and then repeats
                that outcome.
        """
        return await proceed()


def checked_middleware(middleware: Iterable[Middleware]) -> tuple[Middleware, ...]:
    return checks.each("middleware", middleware, Middleware)
