"""A model behind an HTTP API: its settings, and how they become a request."""

from __future__ import annotations

import abc
import json
import weakref
from collections.abc import Awaitable, Collection, Mapping
from typing import Any, ClassVar

import anyio
import attrs
import httpx2

from meshflow._data.errors import ModelError
from meshflow._data.marks import marked
from meshflow._data.messages import Message
from meshflow._data.searches import WebSearch
from meshflow._data.usage import Price, Usage, cost_at
from meshflow._http.headers import checked_headers
from meshflow._http.pool import Pool
from meshflow._http.proxies import proxy_for
from meshflow._http.transport import Exchange
from meshflow._util import checks
from meshflow._util.environment import tidy
from meshflow.models._base import Emit, Reply, Request, checked_level
from meshflow.models._billing import Billing, RemoteModel
from meshflow.models._calling import current_payer, withdraw_wrapper, without_drafts
from meshflow.models._profiles import Protocol, Quirk, profile_at, quirks_of
from meshflow.models._wire import history, ollama
from meshflow.models._wire.access import Access
from meshflow.models._wire.concurrency import Limit
from meshflow.models._wire.extra_body import json_copy, merged
from meshflow.models._wire.files import Carrier
from meshflow.models._wire.keys import renamed, with_accepted_keys
from meshflow.models._wire.parser import Parser
from meshflow.models._wire.prices import ListPrice
from meshflow.models._wire.quirks import Quirks, learnt_by_string, no_schema_like
from meshflow.models._wire.reasoning import nearest_level
from meshflow.models._wire.sender import Sender
from meshflow.models._wire.tokens import KeyFunction, authorizer
from meshflow.models._wire.tool_choice import check_choice, choice_in_words

# All other waiting is the stall timeout's business.
TIMEOUT = httpx2.Timeout(None, connect=10)

_HEADERS = {
    "accept": "text/event-stream",
    "accept-encoding": "identity",  # a compressing proxy tends to hold tokens back
    "content-type": "application/json",
    "user-agent": "meshflow",
}
_STORED_NAMES = {
    "chat": "openai-chat",
    "responses": "openai-responses",
    "messages": "anthropic-messages",
    "gemini": "gemini",
}


MAX_PAUSES = 20


class HTTPModel(RemoteModel):
    """A protocol supplies a request body and a `Parser`."""

    _protocol: ClassVar[Protocol]
    _query: ClassVar[tuple[tuple[str, str], ...]] = ()
    _default_provider: ClassVar[str]
    """The one that defines the protocol."""

    def __init__(
        self,
        name: str,
        *,
        provider: str | None = None,
        base_url: str | None = None,
        api_key: str | KeyFunction | None = None,
        max_tokens: int | None = None,
        temperature: float | None = None,
        reasoning: str | None = None,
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
            ("api_key", None if callable(api_key) else api_key, str),
            ("extra_body", extra_body, Mapping),
            ("headers", headers, Mapping),
            ("price", price, Price),
            ("http_client", http_client, httpx2.AsyncClient),
        ):
            if value is not None:
                checks.instance(label, value, kind)

        self.price = price
        self._max_tokens = max_tokens
        self._temperature = temperature
        self._extra_body = json_copy(extra_body or {})
        self._reasoning = checked_level(reasoning)
        base_url = base_url and tidy(base_url)
        access = Access.find(provider, self._default_provider, base_url, self._protocol, self.name)
        self._profile, self._url, self._path = access.profile, access.url, access.path
        if self._query:
            self._url = self._url.copy_merge_params(self._query)
        price_list = self._profile.price_list and profile_at(self._url.host).price_list
        self._list_price = ListPrice(self.name, self._url, price_list)
        headers = headers or {}
        key = "" if callable(api_key) else api_key and tidy(api_key)
        credentials = access.credentials(key, headers)
        self._headers = checked_headers(_HEADERS, self._protocol_headers(), credentials, headers)
        self._authorize = authorizer(access, api_key, headers, self.name)
        self._missing_key = None if self._authorize else access.missing_key(self._headers)
        self._advice_on_key = "" if self._authorize else access.advice_on_key(self._headers)
        self._max_retries = max_retries
        self._stall_timeout = stall_timeout
        self._max_concurrency = max_concurrency
        self._http_client = http_client
        self._proxy = proxy_for(self._url) if http_client is None else None
        self._require_end_marker = checks.instance("require_end_marker", require_end_marker, bool)
        self._learnt: set[str] = set()
        # An entry lasts only while a request refers to it, so no finished loop is kept alive.
        self._limits = weakref.WeakValueDictionary[object, Limit]()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r} at {self._origin}>"

    @abc.abstractmethod
    def _body(self, request: Request, quirks: Quirks) -> dict[str, Any]:
        """The request in the protocol's terms. Fields that are `None` are not sent."""

    @abc.abstractmethod
    def _parser(self, request: Request, quirks: Quirks) -> Parser:
        """A parser for one reply."""

    @property
    @abc.abstractmethod
    def _carrier(self) -> Carrier:
        """Which files the protocol can send to this server."""

    @property
    @abc.abstractmethod
    def _has_own_level(self) -> bool:
        """Whether `extra_body` says how hard the model is to think."""

    def _rest_of(self, request: Request, reply: Reply) -> Request | None:
        """If the server has only paused `reply`, this returns the request that goes on with it."""
        return None

    def _objection_to(self, search: WebSearch) -> str:
        """Why this model cannot make that search, if it cannot."""
        if self._protocol in self._profile.searches_over:
            return ""
        return f"its provider has no web search on the protocol of {type(self).__name__}"

    def _asked_level(self, request: Request) -> str | None:
        asked = request.reasoning or self._reasoning
        return None if asked is None or self._has_own_level else asked

    def _level(self, request: Request, quirks: Quirks, lacking: Collection[str] = ()) -> str | None:
        """The provider's word for how hard to think, unless that is among `lacking`."""
        asked = self._asked_level(request)
        return nearest_level(asked, self.name, self._profile, quirks, lacking=lacking)

    def _known_quirks(self, request: Request) -> set[str]:
        thinks = [Quirk.THINKS_UNASKED] * (self._asked_level(request) not in (None, "none"))
        return {*self._profile.quirks, *quirks_of(self.name), *thinks}

    @property
    def _takes_any_order(self) -> bool:
        return self._profile.any_order

    @property
    def _takes_schemas_with_tools(self) -> bool:
        return self._profile.schemas_with_tools

    @property
    def _reads_cost(self) -> bool:
        return False

    def _protocol_headers(self) -> dict[str, str]:
        return {}

    def _advice(self, cause: str) -> str:
        """What to add to an error that the user can cure with another setting."""
        return ""

    def _history(self, request: Request, quirks: Quirks, call_id: str) -> list[Message]:
        carrier, can_see = self._carrier.given(quirks), Quirk.CANNOT_SEE not in quirks
        messages = carrier.carried(request.messages, self.name, can_see=can_see)
        return history.for_server(
            messages,
            self._provider,
            call_id=call_id,
            any_order=self._takes_any_order,
            drop_signed_reasoning=Quirk.DROP_SIGNED_REASONING in quirks,
            files_in_results=carrier.in_results,
        )

    def _output_schema(self, request: Request, quirks: Quirks) -> dict[str, Any] | None:
        """The schema for the server to enforce. The agent states it and checks it in any case."""
        if (schema := request.output_schema) is None:
            return None
        # Most servers enforce it with a grammar, which leaves the model no way to call a tool.
        if (request.tools or request.web_search) and not self._takes_schemas_with_tools:
            return None
        is_refused = Quirk.NO_SCHEMA in quirks or (quirks and no_schema_like(schema) in quirks)
        return None if is_refused else schema

    def _billing(self) -> Billing:
        name = self._profile.telemetry_name or self._default_provider
        port = self._url.port or (443 if self._url.scheme == "https" else 80)
        return Billing(self.name, self._cost, name, (self._url.host, port), self._reads_cost)

    def _cost(self, usage: Usage) -> float | None:
        return self._list_price.cost(usage) if self.price is None else cost_at(self.price, usage)

    @property
    def _provider(self) -> str:
        """The key of this server's opaque data. It is stored with messages, so it is a format."""
        return f"{_STORED_NAMES[self._protocol]}:{self._url.netloc.decode()}"

    @property
    def _origin(self) -> str:
        """The part of the URL that cannot hold a secret."""
        return f"{self._url.scheme}://{self._url.netloc.decode()}"

    def body(self, request: Request) -> dict[str, Any]:
        """Returns the JSON that would be sent for `request`. Nothing is sent, and it has no key."""
        request, _ = self._checked(checks.instance("request", request, Request))
        quirks = frozenset(self._learnt | self._known_quirks(request))
        return dict(json.loads(self._outgoing(request, quirks).content))

    def _checked(self, request: Request) -> tuple[Request, dict[str, dict[str, str]]]:
        check_choice(request, self.name)
        if request.web_search and (objection := self._objection_to(request.web_search)):
            raise ModelError(f"model {self.name!r} cannot be given this WebSearch: {objection}")
        if request.reasoning is None and self._reasoning is not None:
            request = attrs.evolve(request, reasoning=self._reasoning)
        return with_accepted_keys(request)

    async def generate(self, request: Request, emit: Emit) -> Reply:
        """Write one reply through `emit`, in more than one request if the server pauses it."""
        withdraw_wrapper()
        request, own_keys = self._checked(request)
        if own_keys:  # the pieces of a call's arguments would show the aliases
            emit = without_drafts(emit)
        reply, pauses = await self._generate(request, emit), 0
        while (rest := self._rest_of(request, reply)) is not None:
            if (pauses := pauses + 1) > MAX_PAUSES:
                paused = f"paused its turn more than {MAX_PAUSES} times"
                raise ModelError(f"model {self.name!r} {paused}")
            reply = _joined(reply, await self._generate(rest, emit))
        return renamed(reply, own_keys) if own_keys else reply

    async def _generate(self, request: Request, emit: Emit) -> Reply:
        if self._missing_key is not None and self._http_client is None:
            message = f"model {self.name!r} needs an API key: {self._missing_key}"
            raise ModelError(message, code="auth")
        if self.price is None:
            await self._list_price.load()
        if self._http_client is not None:
            return await self._reply(self._http_client, request, emit)
        if (payer := current_payer()) is not None:
            return await self._reply(payer.pool, request, emit)
        async with Pool() as pool:
            return await self._reply(pool, request, emit)

    def _reply(
        self, source: Pool | httpx2.AsyncClient, request: Request, emit: Emit
    ) -> Awaitable[Reply]:
        if self._profile.skips_unseen:
            return self._reply_of_ollama(source, request, emit)
        return self._sender(source, request).reply(request, emit)

    async def _reply_of_ollama(
        self, source: Pool | httpx2.AsyncClient, request: Request, emit: Emit
    ) -> Reply:
        async def ask(route: str, body: dict[str, Any]) -> ollama.Answer:
            post = self._post(ollama.url_of(route, self._url, self._path), body)
            if self._authorize is not None:
                await self._authorize(post)
            exchange = Exchange(source, self._proxy, reuse=False)
            return await ollama.answer_to(post, exchange, self._stall_timeout)

        request = await ollama.without_unseen_images(ask, self.name, request)
        if not ollama.may_shorten(self.name, request):
            return await self._sender(source, request).reply(request, emit)
        messages = self._history(
            request, frozenset(self._learnt | self._known_quirks(request)), ".+"
        )
        fits = await ollama.check_length(ask, self.name, messages, request.tools)
        reply = await self._sender(source, request).reply(request, emit)
        if not fits and reply.usage and ollama.was_shortened(messages, reply.usage):
            raise ollama.too_long(self.name)
        return reply

    def _sender(self, source: Pool | httpx2.AsyncClient, request: Request) -> Sender:
        return Sender(
            source=source,
            proxy=self._proxy,
            origin=self._origin,
            billing=self._billing(),
            build=self._outgoing,
            authorize=self._authorize,
            new_parser=self._parser,
            profile=self._profile,
            known=self._known_quirks(request),
            learnt=self._learnt,
            advice=self._advice,
            advice_on_key=self._advice_on_key,
            limit=self._limit(),
            max_retries=self._max_retries,
            stall_timeout=self._stall_timeout,
            require_end_marker=self._require_end_marker,
        )

    def _outgoing(self, request: Request, quirks: Quirks) -> httpx2.Request:
        if words := choice_in_words(request, quirks):
            messages = (*request.messages, marked(Message("user", words), "asked", words))
            request = attrs.evolve(request, messages=messages, tool_choice=None)
        fields = self._body(request, quirks)
        for name, value in self._extra_body.items():
            fields[name] = merged(name, fields.get(name), value)
        return self._post(self._url, {k: v for k, v in fields.items() if v is not None})

    def _post(self, url: httpx2.URL, body: dict[str, Any]) -> httpx2.Request:
        build = httpx2.Request if self._http_client is None else self._http_client.build_request
        return build(
            "POST",
            url,
            headers=self._headers,
            content=json.dumps(body, separators=(",", ":")).encode(),
            extensions={"timeout": TIMEOUT.as_dict()},
        )

    def _limit(self) -> Limit | None:
        if self._max_concurrency is None:
            return None
        loop = anyio.lowlevel.current_token().native_token
        return self._limits.setdefault(loop, Limit(self._max_concurrency))


def share_quirks(model: HTTPModel) -> None:
    """For a model that was made from a string: it knows what the earlier ones have learnt."""
    model._learnt = learnt_by_string(str(model._url), model.name)


def _joined(first: Reply, rest: Reply) -> Reply:
    """The parser of the rest has put the first part into its opaque data and its offsets."""
    calls = (*first.tool_calls, *rest.tool_calls)
    return attrs.evolve(
        rest,
        tool_calls=calls,
        finish_reason="tool_calls"
        if calls and rest.finish_reason == "stop"
        else rest.finish_reason,
        usage=first.usage and rest.usage and first.usage + rest.usage,
        citations=(*first.citations, *rest.citations),
        searches={search.id: search for search in (*first.searches, *rest.searches)}.values(),
    )
