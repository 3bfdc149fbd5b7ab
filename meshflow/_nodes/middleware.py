"""The base class of middleware."""

from __future__ import annotations

import itertools
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from meshflow._data.citations import Citation
from meshflow._data.marks import WITHHELD
from meshflow._data.messages import Message, ToolCall
from meshflow._data.searches import SEARCH_TOOL
from meshflow._steps.settings import ProceedWithModel
from meshflow._steps.showing import Showing
from meshflow._util import checks, tracing
from meshflow._util.variables import Setting
from meshflow.models._base import Emit, Reply, Request
from meshflow.tools._context import ToolContext

if TYPE_CHECKING:
    from meshflow._nodes.contexts import AgentContext


class Middleware:
    """Code around an agent's model calls and tool calls. Override any of its methods.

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

    async def check_message(self, ctx: AgentContext[Any], message: Message) -> None:
        """Before an agent reads a message that was sent to the run. `ctx.refuse` drops it.

        Once an agent with this middleware has begun, every agent of the run has this called,
        with its own `ctx`. But that of an agent beneath a tool call checks only for that agent.
        """

    def show(self, call: ToolCall, text: str) -> str:
        """What readers get of `text`, which is the call's arguments, its progress or its result.

        That is what chunks, logs and served messages hold. The model and the tool get the
        real text, and so does whoever must approve the arguments.
        """
        return text

    async def may_show(self, ctx: AgentContext[Any], text: str) -> bool:
        """Whether readers may get a text at all, before it is given to `show`. It may take time."""
        return True

    async def check_citation(self, ctx: AgentContext[Any], citation: Citation) -> Citation | None:
        """Returns a source as readers and results get it, or `None` to drop it. It has no offsets.

        It is also called for the agents beneath this one's tools, with their own `ctx`. By default,
        its address, title and quote each pass `may_show` and `show`.
        """
        call, texts = ToolCall(SEARCH_TOOL), []
        for text in (citation.url, citation.title, citation.quote):
            if text and await self.may_show(ctx, text) is not True:
                return None
            texts.append(text and self.show(call, text))
        return Citation(texts[0], texts[1], None, None, texts[2])


def citation_guards(middleware: Iterable[Middleware]) -> tuple[Middleware, ...]:
    methods = ("check_citation", "may_show", "show")
    unique = {id(each): each for each in middleware}.values()
    return tuple(each for each in unique if any(_overrides(each, name) for name in methods))


async def checked_source(
    guards: Sequence[Middleware], call_function: Callable[..., Awaitable[object]], source: Citation
) -> Citation | None:
    for guard in reversed(guards):
        with Setting(tracing.in_middleware, True):
            if (passed := await call_function(guard.check_citation, source)) is None:
                return None
        label = f"what {type(guard).__name__}.check_citation returns"
        source = checks.instance(label, passed, Citation)
    return source


class MessageChecks:
    """This is the outermost layer of a request that has new messages."""

    def __init__(self, middleware: Iterable[Middleware]) -> None:
        self._guards = message_guards(middleware).values()

    async def model(
        self, ctx: AgentContext[Any], request: Request, emit: Emit, proceed: ProceedWithModel
    ) -> Reply:
        for message, guard in itertools.product(ctx.new_messages, self._guards):
            await guard.check_message(ctx, message)
        return await proceed(request, emit)


def message_guards(middleware: Iterable[Middleware]) -> dict[int, Middleware]:
    return {id(each): each for each in middleware if _overrides(each, "check_message")}


def showing_of(
    of_run: Sequence[Any],
    of_agent: Sequence[Middleware],
    call_function: Callable[..., Awaitable[object]],
) -> Showing | None:
    """`call_function(fn, text)` calls `fn` with a new `AgentContext` and `text`."""
    given = (*of_run, *of_agent)
    checkers = [each for each in given if _overrides(each, "may_show")]
    if not (middleware := [each for each in given if each in checkers or _overrides(each, "show")]):
        return None

    async def shown(call: ToolCall, text: str) -> str:
        for layer in reversed(middleware):
            if layer in checkers:
                with Setting(tracing.in_middleware, True):
                    if await call_function(layer.may_show, text) is not True:
                        return WITHHELD
            text = checks.instance(
                f"what {type(layer).__name__}.show returns", layer.show(call, text), str
            )
        return text

    own = tuple(each for each in middleware if each not in of_run)
    return Showing(shown, takes_time=bool(checkers), agents_own=own)


def _overrides(layer: Middleware, method: str) -> bool:
    return getattr(getattr(layer, method), "__func__", None) is not getattr(Middleware, method)


def checked_middleware(middleware: Iterable[Middleware]) -> tuple[Middleware, ...]:
    return checks.each("middleware", middleware, Middleware)
