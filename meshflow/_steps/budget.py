"""A spending limit that any number of runs can share."""

from __future__ import annotations

import threading

import attrs

from meshflow._data.errors import BudgetExceeded
from meshflow._data.usage import NO_USAGE, Usage
from meshflow._util import checks


class Budget:
    """Fails a run with `BudgetExceeded` once it would pass any of the given limits.

    One budget may cap many runs at once, in any threads and event loops.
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
        self._lock = threading.Lock()
        self._spent = NO_USAGE
        # Estimates for the requests in flight. Their real usage replaces them as they end.
        self._held = Reservation()

    @property
    def spent(self) -> Usage:
        """The usage of every request that has ended."""
        return self._spent

    def __repr__(self) -> str:
        return f"Budget(tokens={self.tokens}, cost_usd={self.cost_usd}, requests={self.requests})"

    def _admit(self, hold: Reservation) -> BudgetExceeded | None:
        """Set `hold` aside for a new request, unless that would pass a limit."""
        with self._lock:
            self._held.add(hold)
            if refusal := self._excess():
                self._held.add(hold, -1)
            return refusal

    def _extend(self, hold: Reservation, tokens: int, cost_usd: float) -> BudgetExceeded | None:
        with self._lock:
            for account in (hold, self._held):
                account.tokens += tokens
                account.cost_usd += cost_usd
            return self._excess()

    def _settle(self, hold: Reservation, usage: Usage) -> BudgetExceeded | None:
        with self._lock:
            self._held.add(hold, -1)
            self._spent += usage
            return self._excess()

    def _excess(self) -> BudgetExceeded | None:
        spent, held = self._spent, self._held
        if self.requests is not None and spent.requests + held.requests > self.requests:
            return BudgetExceeded(f"the budget of {self.requests} requests is used up")
        if self.tokens is not None and spent.tokens + held.tokens > self.tokens:
            return BudgetExceeded(f"the budget of {self.tokens} tokens is used up")
        # The margin keeps the error in a sum of floats from tipping an exact fit over.
        dollars = (spent.cost_usd or 0) + held.cost_usd - 1e-12
        if self.cost_usd is not None and dollars > self.cost_usd:
            return BudgetExceeded(f"the budget of ${self.cost_usd:g} is used up")
        return None


@attrs.define
class Reservation:
    """What is set aside for requests whose real usage is not known yet."""

    requests: int = 0
    tokens: int = 0
    cost_usd: float = 0.0

    def add(self, other: Reservation, sign: int = 1) -> None:
        self.requests += sign * other.requests
        self.tokens += sign * other.tokens
        self.cost_usd += sign * other.cost_usd
