"""A spending limit that any number of runs can share."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping

import attrs

from meshflow._data.errors import BudgetExceeded
from meshflow._data.usage import NO_USAGE, Usage
from meshflow._util import checks

_lock = threading.Lock()
"""One for all budgets, since a request may count against several."""


class Budget:
    """Fails a run with `BudgetExceeded` once it would pass any of the given limits.

    One budget may cap many runs at once, in any threads and event loops. It counts the earlier
    attempts of a run that is resumed too, once, and the runs that a run's tools or flows start.

    Args:
        tokens: Input and output tokens together.
        cost_usd: US dollars. Every model then needs a price.
        requests: Requests to models, retries included.
    """

    def __init__(
        self,
        *,
        tokens: int | None = None,
        cost_usd: float | None = None,
        requests: int | None = None,
    ) -> None:
        checks.count("tokens", tokens, minimum=0, optional=True)
        checks.amount("cost_usd", cost_usd)
        checks.count("requests", requests, minimum=0, optional=True)
        self.tokens = tokens
        self.cost_usd = cost_usd
        self.requests = requests
        self._spent = NO_USAGE
        # Estimates for the requests in flight. Their real usage replaces them as they end.
        self._reserved = _Amount()
        self._last_attempts: dict[int, int] = {}
        """For each durable run, the last attempt that has been counted."""

    @property
    def spent(self) -> Usage:
        """The usage of every request that has ended."""
        return self._spent

    def __repr__(self) -> str:
        return f"Budget(tokens={self.tokens}, cost_usd={self.cost_usd}, requests={self.requests})"

    def _excess(self) -> BudgetExceeded | None:
        spent, held = self._spent, self._reserved
        if self.requests is not None and spent.requests + held.requests > self.requests:
            return BudgetExceeded(f"the budget of {self.requests} requests is used up")
        if self.tokens is not None and spent.tokens + held.tokens > self.tokens:
            return BudgetExceeded(f"the budget of {self.tokens} tokens is used up")
        # The margin keeps the error in a sum of floats from tipping an exact fit over.
        dollars = (spent.cost_usd or 0) + held.cost_usd - 1e-12
        if self.cost_usd is not None and dollars > self.cost_usd:
            return BudgetExceeded(f"the budget of ${self.cost_usd:g} is used up")
        return None


def count_earlier(
    budget: Budget, run: int, attempt: int, spent: Mapping[int, Usage]
) -> BudgetExceeded | None:
    """Before `attempt` of a durable run: add what its earlier ones spent, unless that is known.

    Returns an error if the budget is then exceeded.
    """
    with _lock:
        last, budget._last_attempts[run] = budget._last_attempts.get(run, 0), attempt
        budget._spent = sum((usage for n, usage in spent.items() if n > last), budget._spent)
        return budget._excess()


@attrs.define
class _Amount:
    requests: int = 0
    tokens: int = 0
    cost_usd: float = 0.0

    def add(self, requests: int, tokens: int, cost_usd: float) -> None:
        self.requests += requests
        self.tokens += tokens
        self.cost_usd += cost_usd


class Reservation:
    """What `budgets` set aside for one request, until its real usage is known.

    Each method returns an error if one of them is then exceeded.
    """

    def __init__(self, budgets: Iterable[Budget]) -> None:
        self._budgets = list(dict.fromkeys(budgets))
        self._amount = _Amount()

    def begin(self, tokens: int, cost_usd: float) -> BudgetExceeded | None:
        """If this returns an error, nothing has been set aside."""
        with _lock:
            if refusal := self._add(1, tokens, cost_usd):
                self._clear()
            return refusal

    def extend(self, tokens: int, cost_usd: float) -> BudgetExceeded | None:
        with _lock:
            return self._add(0, tokens, cost_usd)

    def settle(self, usage: Usage) -> BudgetExceeded | None:
        with _lock:
            for budget in self._budgets:
                budget._spent += usage
            return self._clear()

    def cancel(self) -> None:
        with _lock:
            self._clear()

    def _add(self, requests: int, tokens: int, cost_usd: float) -> BudgetExceeded | None:
        self._amount.add(requests, tokens, cost_usd)
        excess = None
        for budget in self._budgets:
            budget._reserved.add(requests, tokens, cost_usd)
            excess = excess or budget._excess()
        return excess

    def _clear(self) -> BudgetExceeded | None:
        return self._add(-self._amount.requests, -self._amount.tokens, -self._amount.cost_usd)
