"""What the steps of a run are configured with. The engine hands it down as `ctx.settings`."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable
from typing import Any, Protocol, TypeAlias

import attrs

from meshflow._data.messages import ToolCall
from meshflow._data.verdicts import Verdict
from meshflow._engine.context import Context
from meshflow._http.connections import Connections
from meshflow._steps.budget import Budget
from meshflow._util import checks
from meshflow.models._base import Emit, Model, Reply, Request, checked_level
from meshflow.models._names import check_model, resolve_model
from meshflow.tools._context import ToolContext

Approver = Callable[[ToolCall], Awaitable[Verdict]]
ProceedWithModel = Callable[[Request, Emit], Awaitable[Reply]]
ProceedWithTool = Callable[[], Awaitable[object]]


class ModelLayer(Protocol):
    async def model(
        self, ctx: Any, request: Request, emit: Emit, proceed: ProceedWithModel, /
    ) -> Reply: ...


class Layer(ModelLayer, Protocol):
    """A `Middleware`. That class lives with the nodes, because its context can run them."""

    async def tool(
        self, ctx: ToolContext[Any], call: ToolCall, proceed: ProceedWithTool, /
    ) -> object: ...


@attrs.frozen(kw_only=True)
class Settings:
    """See `RunOptions`, which is how callers meet these."""

    deps: Any = None
    model: Any = None
    reasoning: str | None = attrs.field(default=None, converter=checked_level)
    budget: Budget | None = None
    approve: Approver | None = None
    middleware: tuple[Layer, ...] = ()
    connections: Connections | None = None
    guards_above: tuple[Any, ...] = ()
    """It is quiet for the sake of this middleware, which has a say in any result that it sends."""
    middleware_above: tuple[Any, ...] = ()
    """That of the agents above it, to whose results its citations go too."""
    reads_messages: bool = True
    """It is false for the agents that middleware runs."""
    call_ids: set[str] = attrs.field(factory=set)
    """The ids of the tool calls in the run and its histories so far. It grows as the run goes."""

    def __attrs_post_init__(self) -> None:
        if not _is_chooser(self.model):
            check_model(self.model)
        elif inspect.iscoroutinefunction(self.model):
            raise TypeError("a function that is given as model= must be plain, not async")
        checks.function("approve", self.approve)
        if self.budget is not None:
            checks.instance("budget", self.budget, Budget)


NodeContext: TypeAlias = Context[Settings]


def _is_chooser(model: object) -> bool:
    return callable(model) and not isinstance(model, Model | type)


def model_of(agent: Any, settings: Settings) -> Model:
    """The model that `agent` uses in a run with `settings`."""
    override: Any = settings.model
    if _is_chooser(override):
        check_model(override := override(agent))
    return resolve_model(override or agent.model)
