"""Calling a model so that each real request is counted once, however models wrap one another.

A built-in model knows when it makes a request, and opens a `Meter` for it. Nobody can tell what a
user's own `generate` will do, so it is metered as one request until it calls another model. That
shows it to be a wrapper: its meter is withdrawn, and the requests beneath it count instead.

Both the step that pays and the enclosing model are found through a context variable. So a wrapper
may pass on any `Request` and any `Emit`, from any of its tasks.
"""

from __future__ import annotations

import functools
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

import attrs

from meshflow._http.pool import Pool
from meshflow._util import checks
from meshflow._util.variables import Setting
from meshflow.models._base import Emit, Model, Reply, Request
from meshflow.models._billing import Billing, RemoteModel, billing_of, wrapped_by
from meshflow.models._drafts import CarriesDrafts, drafts_of
from meshflow.models._meter import Account, Meter
from meshflow.models._names import check_model, resolve_model

M = TypeVar("M", bound=Model)

Generate = Callable[[Request, Emit], Awaitable[Reply]]


class Payer(Protocol):
    """The step of a run that pays for the requests made within it."""

    @property
    def is_current(self) -> bool:
        """False in a task that has outlived the step, and in another thread's event loop."""

    def account(self, billing: Billing, request: Request, *, is_wrapper: bool) -> Account: ...

    @property
    def pool(self) -> Pool:
        """Where its requests find idle connections."""


@attrs.frozen(weakref_slot=False)
class _Scope:
    payer: Payer
    model: Model | None = None
    """The user's own model whose `generate` is running, if any."""
    meter: Meter | None = None


_scope: ContextVar[_Scope | None] = ContextVar("meshflow step", default=None)


def paid_by(payer: Payer) -> Setting[_Scope | None]:
    return Setting(_scope, _Scope(payer))


def _current_scope() -> _Scope | None:
    scope = _scope.get()
    return scope if scope is not None and scope.payer.is_current else None


def current_payer() -> Payer | None:
    scope = _current_scope()
    return None if scope is None else scope.payer


async def ask(model: Model | str, request: Request, emit: Emit) -> Reply:
    """Call `model`. Within a run, its requests count towards that run's usage and budget.

    Args:
        model: A `Model`, or a string such as `"ollama:llama3.2"`. It is counted under its own name.
        request: What to ask it.
        emit: Where its text goes: the `Emit` that you were given, or one of your own.
    """
    withdraw_wrapper()
    if model is None:
        raise TypeError("model must be a Model or a string, not None")
    check_model(model)
    checks.instance("request", request, Request)
    found = resolve_model(model)
    return await call(found, request, emit if isinstance(found, RemoteModel) else _Outer(emit))


def call(model: Model, request: Request, emit: Emit) -> Awaitable[Reply]:
    """`ask` without its precautions, for checked arguments and an `Emit` that runs no user code."""
    if isinstance(model, RemoteModel):
        return model.generate(request, emit)
    return _as_one_request(model, billing_of(model), model.generate, request, emit)


async def _as_one_request(
    model: Model, billing: Billing, generate: Generate, request: Request, emit: Emit
) -> Reply:
    payer, is_wrapper = current_payer(), bool(wrapped_by(model))
    async with open_meter(billing, request, emit, is_wrapper=is_wrapper) as meter:
        with Setting(_scope, None if payer is None else _Scope(payer, model, meter)):
            reply = await generate(request, meter)
        checks.instance(f"what {type(model).__name__}.generate returns", reply, Reply)
        meter.settle(reply.usage, "".join(call.name + call.arguments for call in reply.tool_calls))
        return meter.finish(reply)


def withdraw_wrapper() -> None:
    """A model is being called, so whichever model calls it is only a wrapper."""
    if (scope := _current_scope()) is not None and scope.meter is not None:
        scope.meter.withdraw()


def open_meter(
    billing: Billing, request: Request, emit: Emit, *, is_wrapper: bool = False
) -> Meter:
    """The meter of one request, which the current step pays for if there is one."""
    if (scope := _current_scope()) is None:
        return Meter(billing, request, emit, None, None)
    account = scope.payer.account(billing, request, is_wrapper=is_wrapper)
    return Meter(billing, request, emit, account, scope.meter)


def one_request(
    generate: Callable[[M, Request, Emit], Awaitable[Reply]],
) -> Callable[[M, Request, Emit], Coroutine[Any, Any, Reply]]:
    """For the `generate` of a built-in model that runs in this process: each call is one request.

    A wrapper that calls it without `ask` gives the request its own name, and its price if any.
    """

    @functools.wraps(generate)
    async def metered(self: M, request: Request, emit: Emit) -> Reply:
        scope = _current_scope()
        if scope is None or scope.model is self:  # outside a run, or metered already
            return await generate(self, request, emit)
        withdraw_wrapper()
        wrapper = scope.model or self
        priced = self if wrapper.price is None else wrapper
        billing = attrs.evolve(billing_of(priced), name=wrapper.name)
        bound = functools.partial(generate, self)
        return await _as_one_request(self, billing, bound, request, _Outer(emit))

    return metered


def without_drafts(emit: Emit) -> Emit:
    outer = _Outer(emit)
    outer.drafts = None
    return outer


class _Outer(CarriesDrafts):
    """Runs the caller's `Emit` in the caller's scope.

    That `Emit` may ask a model of its own, which does not make a wrapper of the one that feeds it.
    """

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._scope = _scope.get()
        self.drafts = drafts_of(emit)

    async def __call__(self, text: str) -> None:
        with Setting(_scope, self._scope):
            await self._emit(text)

    async def reasoning(self, text: str) -> None:
        with Setting(_scope, self._scope):
            await self._emit.reasoning(text)

    async def reset(self, error: Exception) -> None:
        with Setting(_scope, self._scope):
            await self._emit.reset(error)

    def count(self, **totals: int | None) -> None:
        """Counts stop at the meter of the request that they are about."""

    @property
    def started(self) -> bool:
        return self._emit.started
