"""What one request means to its run: a check of the budget, a span, and a charge."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from types import TracebackType

import attrs

from meshflow._data.errors import MeshflowError, ModelError, describe
from meshflow._data.usage import NO_USAGE, Usage
from meshflow._steps.budget import Reservation
from meshflow._steps.settings import NodeContext
from meshflow._util import tracing
from meshflow.models._base import Model, Reply, Request
from meshflow.models._billing import Billing, billed_models, billing_of

_SAMPLE = Usage(input_tokens=1, output_tokens=1)
_ONE_SEARCH = Usage(searches=1)


def require_prices(model: Model) -> None:
    for each in billed_models(model):
        if (billing := billing_of(each)).cost(_SAMPLE) is None:
            raise _unpriced(billing)


def _unpriced(billing: Billing) -> MeshflowError:
    return MeshflowError(
        f"a budget in dollars needs a price for the model {billing.name!r}: "
        "give it price=Price(...), or install the `prices` extra"
    )


def _unpriced_search(billing: Billing) -> MeshflowError:
    return MeshflowError(
        f"a budget in dollars needs the price of a search by the model {billing.name!r}: "
        "give it price=Price(..., search=), in dollars for a thousand"
    )


class RequestAccount:
    """Implements `Account`.

    With `is_wrapper`, the model is expected to call others instead of making a request. So it
    needs no price, its prompt is not reserved, and it has a span only if it is charged after all.
    """

    def __init__(
        self,
        ctx: NodeContext,
        billing: Billing,
        request: Request,
        text: list[str],
        *,
        is_wrapper: bool,
    ) -> None:
        self.billing = billing
        self.request = request
        self.usage = NO_USAGE
        """What was charged."""
        self.reply: Reply | None = None
        self.limit: Callable[[int], Exception | None] | None = None
        self._ctx = ctx
        self._text = text
        self._text_start = len(text)
        self._is_wrapper = is_wrapper
        budgets = [s.budget for s in (ctx.settings, *ctx.outer_settings) if s.budget is not None]
        self._reservation = Reservation(budgets) if budgets else None
        self._in_dollars = any(budget.cost_usd is not None for budget in budgets)
        self._output_rate = 0.0
        self._excess: Exception | None = None
        self._estimate: object = None
        """The key under which the recorder has its estimate."""
        self._span: AbstractContextManager[object] | None = None

    @property
    def shown_text(self) -> str:
        """What the node has shown since the request began, so after any middleware."""
        return "".join(self._text[self._text_start :])

    async def open(self) -> None:
        await self._ctx.raise_if_stopped()
        if self._reservation is not None:
            if refusal := self._reserve(self._reservation):
                self._ctx.fail_run(refusal)
                await self._ctx.raise_if_stopped()
                raise refusal  # the caller is shielded from the cancellation
            self.limit = self._extend
        if not self._is_wrapper:
            self._estimate = self._ctx.recorder.estimate(self.billing.name, self._estimated_usage)
            try:
                await self._ctx.recorder.before_request()
            except BaseException:
                self.release()
                raise
            self._span = tracing.tracer.request(self)
            self._span.__enter__()

    def _estimated_usage(self) -> Usage:
        usage = Usage(input_tokens=self.request.estimate(), requests=1, estimated=True)
        return attrs.evolve(usage, cost_usd=self.billing.cost(usage))

    def _reserve(self, reservation: Reservation) -> Exception | None:
        prompt = Usage(input_tokens=0 if self._is_wrapper else self.request.estimate())
        if not self._in_dollars:
            return reservation.begin(prompt.tokens, 0)
        if not self._is_wrapper and self.billing.cost(_SAMPLE) is None:
            raise _unpriced(self.billing)
        is_paid = self.request.web_search and not (self._is_wrapper or self.billing.reports_cost)
        if is_paid and self.billing.cost(_ONE_SEARCH) is None:
            raise _unpriced_search(self.billing)
        self._output_rate = self.billing.cost(Usage(output_tokens=1)) or 0
        return reservation.begin(prompt.tokens, self.billing.cost(prompt) or 0)

    def add_searches(self, count: int) -> Exception | None:
        if not self._in_dollars:
            return None
        return self._extend(0, self.billing.cost(Usage(searches=count)) or 0)

    def _extend(self, tokens: int, dollars: float = 0) -> Exception | None:
        assert self._reservation is not None
        excess = self._reservation.extend(tokens, tokens * self._output_rate + dollars)
        if excess is not None and self._excess is None:
            self._excess = excess
            self._ctx.fail_run(excess)
        return self._excess

    def release(self) -> None:
        if self._reservation is not None:
            self._reservation.cancel()
        self._ctx.recorder.drop_estimate(self._estimate)

    def charge(self, usage: Usage) -> None:
        self.usage = usage
        self._ctx.charge(self.billing.name, usage)
        self._ctx.recorder.charge(self._estimate, self.billing.name, usage)
        if self._reservation is not None and (excess := self._reservation.settle(usage)):
            self._ctx.fail_run(excess)
        if self._in_dollars and usage.searches and usage.cost_usd is None:
            if not (usage.estimated and self.billing.reports_cost):
                self._ctx.fail_run(_unpriced_search(self.billing))  # `extra_body` asked for those
        elif self._in_dollars and usage.tokens and usage.cost_usd is None:
            self._ctx.fail_run(_unpriced(self.billing))  # a wrapper that made a request itself

    def close(
        self,
        exc_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        span, self._span, self.limit = self._span, None, None  # both refer back to this
        if span is None and self.usage.requests:
            span = tracing.tracer.request(self)
            span.__enter__()
        if span is not None:
            span.__exit__(exc_type, error, traceback)
        if isinstance(error, ModelError) and self.usage.requests:
            self._ctx.send_if_served("request_failed", describe(error))

    def raise_if_stopped(self) -> Awaitable[None]:
        return self._ctx.raise_if_stopped()
