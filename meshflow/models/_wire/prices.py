"""List prices, from the data that ships in the `prices` extra. Nothing is fetched."""

from __future__ import annotations

import functools
import importlib.util
import re
from decimal import Decimal

import anyio.to_thread
import httpx2

from meshflow._data.usage import Usage


class ListPrice:
    """What the provider at `url` charges for the model `name`, as far as that is known.

    `price_list` names that provider, if the data does not know it by its address.
    """

    _loaded = False

    def __init__(self, name: str, url: httpx2.URL, price_list: str = "") -> None:
        self._price_list = price_list
        self._name = name
        self._origin = f"{url.scheme}://{url.host}"
        self._path = url.path
        # No provider is reached without TLS, so a local server never pays for loading the data.
        self._possible = url.scheme == "https" and _installed()

    async def load(self) -> None:
        """Read the data in a thread, so that the first `cost` does not hold up the loop."""
        if self._possible and not ListPrice._loaded:
            await anyio.to_thread.run_sync(self.cost, Usage(), abandon_on_cancel=True)

    def cost(self, usage: Usage) -> float | None:
        if not self._possible:
            return None
        import genai_prices

        cached = min(usage.cached_tokens, usage.input_tokens)
        counts = genai_prices.Usage(
            input_tokens=usage.input_tokens,
            cache_read_tokens=cached,
            cache_write_tokens=min(usage.cache_write_tokens, usage.input_tokens - cached),
            output_tokens=usage.output_tokens,
        )
        url = self._origin + self._path
        try:
            if self._price_list:
                price = genai_prices.calc_price(counts, self._name, provider_id=self._price_list)
            else:
                price = genai_prices.calc_price(counts, self._name, provider_api_url=url)
        except LookupError:
            return None
        finally:
            ListPrice._loaded = True
        # The patterns match a prefix, so HOST.example.org would pass for HOST.
        match = re.match(price.provider.api_pattern, url)
        if not (self._price_list or (match and re.fullmatch(r"\w*", self._origin[match.end() :]))):
            return None
        search = getattr(price.model_price, "web_searches_kcount", None)
        if usage.searches and not isinstance(search, Decimal):
            return None
        # A fee for each request is not due on a refusal, nor part of the rate for output.
        tokens = price.total_price if usage.input_tokens else price.output_price
        return float(tokens + (search * usage.searches / 1000 if search and usage.searches else 0))


@functools.cache
def _installed() -> bool:
    return importlib.util.find_spec("genai_prices") is not None
