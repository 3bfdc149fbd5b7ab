"""Accounting for one request to a model: counted if the provider says, else estimated."""

from __future__ import annotations

import json
from types import TracebackType
from typing import Self

import attrs

from meshflow._data.errors import MeshflowError
from meshflow._data.usage import NO_USAGE, Usage
from meshflow._engine.open_node import OpenNode
from meshflow._steps.budget import Reservation
from meshflow._util import tracing
from meshflow.models._base import Model, Request

CHARACTERS_PER_TOKEN = 4
TOKENS_PER_MESSAGE = 4


def estimate_input(request: Request) -> int:
    characters = sum(
        len(message.content) + sum(len(c.name) + len(c.arguments) for c in message.tool_calls)
        for message in request.messages
    )
    for tool in request.tools:
        characters += len(tool.name) + len(tool.description) + len(json.dumps(tool.parameters))
    return characters // CHARACTERS_PER_TOKEN + TOKENS_PER_MESSAGE * len(request.messages)


def require_prices(model: Model) -> None:
    for provider in model._providers():
        if provider._cost(Usage(input_tokens=1, output_tokens=1)) is None:
            raise MeshflowError(
                f"a budget in dollars needs a price for the model {provider.name!r}: "
                "give it price=Price(...), or install the `prices` extra"
            )


class Meter:
    """Implements `Attempt`. On exit the usage is charged to the node, the run and the budget."""

    def __init__(self, open_node: OpenNode, model: Model, request: Request) -> None:
        self.open_node = open_node
        self.model = model
        self.request = request
        self.usage = NO_USAGE
        """What was charged, once the request has ended."""
        self._span = tracing.tracer.request(self)
        self._run = open_node.ctx.run
        self.budget = self._run.options.budget
        self._hold = Reservation()
        self.excess: Exception | None = None
        self._output_rate = 0.0
        self._final: Usage | None = None
        self._closed = False
        # The provider's running totals, and our guess at what it has written since.
        self._input: int | None = None
        self._output = self._cached = 0
        self.guessed = 0

    def add(self, text: str) -> None:
        # Providers stream about a token at a time, so only a long piece is measured.
        tokens = len(text) // CHARACTERS_PER_TOKEN or 1
        self.guessed += tokens
        if self.budget is not None:
            excess = self.budget._extend(self._hold, tokens, tokens * self._output_rate)
            if excess is not None and self.excess is None:
                self.excess = excess
                self._run.stop(excess)

    def count(self, input: int | None, output: int | None, cached: int | None) -> None:
        if input is not None:
            self._input = input
        if output is not None:
            self._output, self.guessed = output, 0
        if cached is not None:
            self._cached = cached

    def settle(self, usage: Usage | None) -> None:
        self._final = usage

    def hand_over(self) -> None:
        """This model turns out to wrap another, which accounts for the request instead."""
        if not (self._closed or self._output or self.guessed):
            self._closed = True
            if self.budget is not None:
                self.budget._settle(self._hold, Usage())

    async def __aenter__(self) -> Self:
        await self._run.raise_if_stopped()
        if self.budget is not None:
            prompt = Usage(input_tokens=estimate_input(self.request))
            self._hold = Reservation(requests=1, tokens=prompt.tokens)
            if self.budget.cost_usd is not None:
                require_prices(self.model)
                self._hold.cost_usd = self.model._cost(prompt) or 0
                self._output_rate = self.model._cost(Usage(output_tokens=1)) or 0
            if refusal := self.budget._admit(self._hold):
                self._run.stop(refusal)
                await self._run.raise_if_stopped()
                raise refusal  # the caller is shielded, but still may not spend
        self._span.__enter__()
        return self

    async def __aexit__(
        self,
        exc_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            if not (self._closed or isinstance(error, GeneratorExit)):
                self._charge()
        finally:
            self._span.__exit__(exc_type, error, traceback)
            del self._span  # which refers back to this

    def _charge(self) -> None:
        self._closed = True
        usage = self._final or Usage(
            input_tokens=estimate_input(self.request) if self._input is None else self._input,
            output_tokens=self._output + self.guessed,
            cached_tokens=self._cached,
            estimated=True,
        )
        cost = self.model._cost(usage) if usage.cost_usd is None else usage.cost_usd
        usage = self.usage = attrs.evolve(usage, requests=1, cost_usd=cost)
        self.open_node.own_usage += usage
        self.open_node.ctx.charge(self.model.name, usage)
        if self.budget is not None and (excess := self.budget._settle(self._hold, usage)):
            self._run.stop(excess)
