"""The interface between an agent and whatever writes its replies."""

from __future__ import annotations

import abc
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractAsyncContextManager
from typing import Any, ClassVar, Protocol, TypeVar

import attrs

from meshflow._data.messages import Message, ToolCall, checked_calls
from meshflow._data.messages import ToolSpec as ToolSpec
from meshflow._data.usage import Price, Usage
from meshflow._util import checks

T = TypeVar("T")


@attrs.frozen
class Request:
    """Everything a model needs to write one reply."""

    messages: tuple[Message, ...]
    """The whole conversation, the system message included."""
    tools: tuple[ToolSpec, ...] = attrs.field(default=(), kw_only=True)
    output_schema: dict[str, Any] | None = attrs.field(default=None, kw_only=True)
    """A JSON Schema of type `object` that the reply's text should match."""


@attrs.frozen(kw_only=True)
class Reply:
    """How a reply ended. Its text is whatever was passed to `emit`."""

    tool_calls: tuple[ToolCall, ...] = attrs.field(default=(), converter=checked_calls)
    finish_reason: str = "stop"
    """`stop`, `length`, `tool_calls`, `content_filter`, or a provider's own word."""
    usage: Usage | None = None
    """The final token counts. Without them the usage is estimated."""
    opaque: dict[str, Any] = attrs.field(factory=dict, repr=False)
    """Becomes `Message.opaque`, and so comes back in later requests."""


class Attempt(Protocol):
    """The account of one request to one provider. Unless settled, its usage is estimated."""

    def add(self, text: str) -> None:
        """Count output that is not emitted, such as a piece of a tool call's arguments."""

    def settle(self, usage: Usage | None) -> None:
        """Give the final counts: `Usage()` for a request that was refused, and so is free."""


class Emit(Protocol):
    """Where a model puts its reply, piece by piece. It is valid until `generate` returns."""

    async def __call__(self, text: str) -> None:
        """Send a piece of the reply.

        The text is recorded first. Then this waits while the reader is behind, and raises the
        backend's cancellation if the run has been stopped.
        """

    async def reasoning(self, text: str) -> None:
        """Send a piece of reasoning, which never becomes part of the output."""

    def count(
        self,
        *,
        input_tokens: int | None = None,
        output_tokens: int | None = None,
        cached_tokens: int | None = None,
    ) -> None:
        """Report running totals, so that an interrupted reply needs less guessing."""

    @property
    def started(self) -> bool:
        """Whether any text or reasoning of this reply has been sent."""

    async def reset(self, error: Exception) -> None:
        """Take back this reply's text, because of `error`, in order to start it again.

        Raises `error` if the reader cannot take text back, as with `Agent.stream()`.
        """

    # The rest serves the built-in models, and is not public.

    def _attempt(self, model: Model, request: Request) -> AbstractAsyncContextManager[Attempt]:
        """Check the budget, then account for one request however the block is left."""

    async def _resource(
        self, key: Hashable, open: Callable[[], AbstractAsyncContextManager[T]]
    ) -> T:
        """The run's one resource under `key`: entered on first use, left when the run ends."""


class Model(abc.ABC):
    """Subclass this and write `generate`. One instance serves many runs at once."""

    name: str = "model"
    """The key in `Result.usage_by_model`."""
    price: Price | None = None

    # The provider, in OpenTelemetry's words.
    _system: ClassVar[str] = "custom"

    _takes_schemas: ClassVar[bool] = False

    # True for a model that opens its own `Emit._attempt`s, because it makes several or none.
    _opens_attempts: ClassVar[bool] = False

    @abc.abstractmethod
    async def generate(self, request: Request, emit: Emit) -> Reply:
        """Write one reply through `emit`. Raise `ModelError` if that fails."""

    def _cost(self, usage: Usage) -> float | None:
        """What `usage` comes to in dollars, or `None` if the price is unknown."""
        return None if self.price is None else self.price.cost(usage)

    def _providers(self) -> Iterable[Model]:
        """The models that a request to this one may be billed by."""
        return (self,)


async def ask(model: Model, request: Request, emit: Emit) -> Reply:
    """Call `model`, and see to it that the call is accounted for."""
    if model._opens_attempts:
        return await model.generate(request, emit)
    async with emit._attempt(model, request) as attempt:
        reply = await model.generate(request, emit)
        checks.instance(f"what {type(model).__name__}.generate returns", reply, Reply)
        for call in reply.tool_calls:
            attempt.add(call.name + call.arguments)
        attempt.settle(reply.usage)
    return reply
