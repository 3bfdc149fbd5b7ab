"""A model behind an HTTP API: its settings, and how they become a request."""

from __future__ import annotations

import abc
import json
import re
import weakref
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

import anyio
import httpx2

from meshflow._data.errors import ModelError
from meshflow._data.usage import Price, Usage
from meshflow._http.headers import checked_headers
from meshflow._http.transport import Clients, has_proxies
from meshflow._util import checks
from meshflow._util.environment import tidy
from meshflow.models._base import Emit, Reply, Request
from meshflow.models._billing import Billing, RemoteModel
from meshflow.models._calling import current_payer, withdraw_wrapper
from meshflow.models._wire.concurrency import Limit
from meshflow.models._wire.parser import Parser
from meshflow.models._wire.prices import ListPrice
from meshflow.models._wire.sender import Sender

# All other waiting is the stall timeout's business.
TIMEOUT = httpx2.Timeout(None, connect=10)

_HEADERS = {
    "accept": "text/event-stream",
    "accept-encoding": "identity",  # a compressing proxy tends to hold tokens back
    "content-type": "application/json",
    "user-agent": "meshflow",
}
_SCHEMA_FIELD = re.compile(r"response_format|json_schema|output_config|output format|text\.format")


class HTTPModel(RemoteModel):
    """A protocol supplies an endpoint, credentials, a request body and a `Parser`."""

    _system: ClassVar[str]
    """The provider, in OpenTelemetry's words."""
    _protocol: ClassVar[str]
    _home: ClassVar[str]
    """The host of the provider that defines the protocol."""
    _variables: ClassVar[str]
    """How the names of its environment variables begin."""

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        max_tokens: int | None = None,
        temperature: float | None = None,
        extra_body: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        max_retries: int = 2,
        stall_timeout: float | None = 300,
        max_concurrency: int | None = None,
        price: Price | None = None,
        http_client: httpx2.AsyncClient | None = None,
        require_end_marker: bool = True,
    ) -> None:
        self.name = checks.instance("name", name, str).strip()
        if not self.name:
            raise ValueError("a model's name must not be empty")
        checks.count("max_tokens", max_tokens, minimum=1, optional=True)
        checks.count("max_retries", max_retries, minimum=0)
        checks.count("max_concurrency", max_concurrency, minimum=1, optional=True)
        checks.amount("temperature", temperature)
        checks.amount("stall_timeout", stall_timeout)
        if stall_timeout == 0:
            raise ValueError("stall_timeout must be more than zero, or None for no limit")
        for label, value, kind in (
            ("base_url", base_url, str),
            ("api_key", api_key, str),
            ("extra_body", extra_body, Mapping),
            ("headers", headers, Mapping),
            ("price", price, Price),
            ("http_client", http_client, httpx2.AsyncClient),
        ):
            if value is not None:
                checks.instance(label, value, kind)

        self.price = price
        self._url = self._endpoint(base_url and tidy(base_url))
        self._list_price = ListPrice(self.name, self._url)
        credentials = self._credentials(api_key and tidy(api_key))
        self._headers = checked_headers(_HEADERS, credentials, headers or {})
        self._max_tokens = max_tokens
        self._temperature = temperature
        self._extra_body = _json_copy(extra_body or {})
        self._max_retries = max_retries
        self._stall_timeout = stall_timeout
        self._max_concurrency = max_concurrency
        self._http_client = http_client
        self._proxied = has_proxies()
        self._require_end_marker = require_end_marker
        self._quirks: set[str] = set()
        # An entry lasts only while a request refers to it, so no finished loop is kept alive.
        self._limits = weakref.WeakValueDictionary[object, Limit]()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r} at {self._origin}>"

    @abc.abstractmethod
    def _endpoint(self, base_url: str | None) -> httpx2.URL:
        """Where requests go."""

    @abc.abstractmethod
    def _credentials(self, api_key: str | None) -> dict[str, str]:
        """The headers that say who is asking."""

    @abc.abstractmethod
    def _body(self, request: Request, quirks: frozenset[str]) -> dict[str, Any]:
        """The request in the protocol's terms. Fields that are `None` are not sent."""

    @abc.abstractmethod
    def _parser(self) -> Parser:
        """A parser for one reply."""

    def _quirks_shown(self, refusal: str) -> set[str]:
        """What `_body` must do differently, to judge by the words of a 400 or 422."""
        return {"no_schema"} if _SCHEMA_FIELD.search(refusal) else set()

    def _output_schema(self, request: Request, quirks: frozenset[str]) -> dict[str, Any] | None:
        """The schema for the server to enforce. The agent states it and checks it in any case."""
        # Other servers enforce it with a grammar, which leaves the model no way to call a tool.
        if "no_schema" in quirks or (request.tools and not self._first_party):
            return None
        return request.output_schema

    def _billing(self) -> Billing:
        return Billing(self.name, self._cost, self._system)

    def _cost(self, usage: Usage) -> float | None:
        return self._list_price.cost(usage) if self.price is None else self.price.cost(usage)

    @property
    def _first_party(self) -> bool:
        return self._url.host == self._home

    @property
    def _provider(self) -> str:
        """The key of this server's opaque data. It is stored with messages, so it is a format."""
        return f"{self._protocol}:{self._url.netloc.decode()}"

    @property
    def _origin(self) -> str:
        """The part of the URL that cannot hold a secret."""
        return f"{self._url.scheme}://{self._url.netloc.decode()}"

    async def generate(self, request: Request, emit: Emit) -> Reply:
        withdraw_wrapper()
        keyless = not any(name in self._headers for name in ("authorization", "x-api-key"))
        if keyless and self._url.host == self._home and self._http_client is None:
            raise ModelError(
                f"model {self.name!r} needs an API key: set {self._variables}_API_KEY, "
                f"or set {self._variables}_BASE_URL to use another server",
                code="auth",
            )
        if self.price is None:
            await self._list_price.load()
        if self._http_client is not None:
            return await self._sender(self._http_client).reply(request, emit)
        if (payer := current_payer()) is not None:
            clients = payer.pool((Clients, self._proxied), partial(Clients, self._proxied))
            return await self._sender(clients).reply(request, emit)
        async with Clients(self._proxied) as clients:
            return await self._sender(clients).reply(request, emit)

    def _sender(self, source: Clients | httpx2.AsyncClient) -> Sender:
        return Sender(
            source=source,
            origin=self._origin,
            billing=self._billing(),
            build=self._outgoing,
            new_parser=self._parser,
            quirks=self._quirks,
            quirks_shown=self._quirks_shown,
            limit=self._limit(),
            max_retries=self._max_retries,
            stall_timeout=self._stall_timeout,
            require_end_marker=self._require_end_marker,
        )

    def _outgoing(self, request: Request, quirks: frozenset[str]) -> httpx2.Request:
        fields = self._body(request, quirks)
        for name, value in self._extra_body.items():
            # Setting `output_config.effort` or `text.verbosity` must not cost the schema.
            joins = isinstance(value, dict) and name in ("output_config", "text")
            fields[name] = (fields.get(name) or {}) | value if joins else value
        body = {name: value for name, value in fields.items() if value is not None}
        build = httpx2.Request if self._http_client is None else self._http_client.build_request
        return build(
            "POST",
            self._url,
            headers=self._headers,
            content=json.dumps(body, separators=(",", ":")).encode(),
            extensions={"timeout": TIMEOUT.as_dict()},
        )

    def _limit(self) -> Limit | None:
        if self._max_concurrency is None:
            return None
        loop = anyio.lowlevel.current_token().native_token
        return self._limits.setdefault(loop, Limit(self._max_concurrency))


def _json_copy(extra_body: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return dict(json.loads(json.dumps(dict(extra_body), allow_nan=False)))
    except (TypeError, ValueError) as error:
        raise type(error)(f"extra_body must hold only JSON values: {error}") from None
