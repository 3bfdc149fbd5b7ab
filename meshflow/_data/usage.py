"""What model calls consume, and what that costs."""

from __future__ import annotations

from numbers import Real
from typing import Any

import attrs

from meshflow._util import checks
from meshflow._util.pickling import Picklable

_COUNTS = (
    "input_tokens",
    "output_tokens",
    "cached_tokens",
    "cache_write_tokens",
    "requests",
    "searches",
)


@attrs.frozen(kw_only=True, getstate_setstate=False)
class Usage(Picklable):
    """Tokens, requests and dollars. Add two with `+`.

    Args:
        input_tokens: Includes `cached_tokens` and `cache_write_tokens`.
        output_tokens: Includes reasoning.
        cached_tokens: The input that the provider read from its cache.
        cache_write_tokens: The input that the provider wrote to its cache.
        requests: Retries and refused requests included.
        searches: The uses of a provider's own web search, as that provider bills them.
        cost_usd: `None` if any of the tokens or searches have no known price.
        estimated: The provider gave no final count for some request, so a part is our estimate.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    requests: int = 0
    searches: int = 0
    cost_usd: float | None = None
    estimated: bool = False

    def __attrs_post_init__(self) -> None:
        for name in _COUNTS:
            if not isinstance(count := getattr(self, name), (int, Real)):
                raise TypeError(f"{name} must be a number, not {count!r}")
        if self.cost_usd is not None and not isinstance(self.cost_usd, (float, Real)):
            raise TypeError(f"cost_usd must be a float or None, not {self.cost_usd!r}")

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: Usage) -> Usage:
        # An unknown price matters only where there is something to apply it to.
        costs = [
            u.cost_usd for u in (self, other) if u.tokens or u.searches or u.cost_usd is not None
        ]
        known = [cost for cost in costs if cost is not None]
        return Usage(
            input_tokens=self.input_tokens + other.input_tokens,
            output_tokens=self.output_tokens + other.output_tokens,
            cached_tokens=self.cached_tokens + other.cached_tokens,
            cache_write_tokens=self.cache_write_tokens + other.cache_write_tokens,
            requests=self.requests + other.requests,
            searches=self.searches + other.searches,
            cost_usd=sum(known) if known and known == costs else None,
            estimated=self.estimated or other.estimated,
        )

    def to_dict(self) -> dict[str, Any]:
        """The fields as they appear in a chunk's metadata."""
        return {
            "tokens": self.tokens,
            "input_tokens": self.input_tokens,
            "output_tokens": self.output_tokens,
            "cached_tokens": self.cached_tokens,
            "cache_write_tokens": self.cache_write_tokens,
            "requests": self.requests,
            "searches": self.searches,
            "cost_usd": self.cost_usd,
            "estimated": self.estimated,
        }


NO_USAGE = Usage()


@attrs.frozen(kw_only=True, getstate_setstate=False)
class Price(Picklable):
    """US dollars for a million tokens.

    Args:
        input: For the prompt.
        output: For the reply, reasoning included.
        cached_input: For what the provider read from its cache. Defaults to `input`.
        cache_write: For what it wrote to its cache, in place of `input`, which is the default.
        search: Dollars for a thousand searches. Without it, a request that has searched has no
            known cost.
    """

    input: float
    output: float
    cached_input: float | None = None
    cache_write: float | None = None
    search: float | None = None

    def __attrs_post_init__(self) -> None:
        for name, rate in attrs.asdict(self).items():
            checks.amount(name, rate, optional=name not in ("input", "output"))

    def cost(self, usage: Usage) -> float:
        """What `usage` comes to, in dollars."""
        cached_rate = self.input if self.cached_input is None else self.cached_input
        write_rate = self.input if self.cache_write is None else self.cache_write
        return (
            max(usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens, 0) * self.input
            + usage.cached_tokens * cached_rate
            + usage.cache_write_tokens * write_rate
            + usage.output_tokens * self.output
            + usage.searches * (self.search or 0) * 1000
        ) / 1_000_000


def cost_at(price: Price | None, usage: Usage) -> float | None:
    """Returns `None` unless `price` covers all of `usage`."""
    if price is None or (usage.searches and price.search is None):
        return None
    return price.cost(usage)
