"""Getting one reply from a server, in as many requests as that takes."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import nullcontext

import anyio
import attrs
import httpx2

from meshflow._data.errors import ModelError, reworded
from meshflow._data.marks import with_mark
from meshflow._http import retry
from meshflow._http.pool import Pool
from meshflow._http.proxies import Proxy, may_be_to_blame
from meshflow._http.secrets import presentable
from meshflow._http.transport import Exchange
from meshflow.models._base import Emit, Reply, Request
from meshflow.models._billing import Billing
from meshflow.models._calling import open_meter
from meshflow.models._profiles import Profile
from meshflow.models._wire import reasoning
from meshflow.models._wire.concurrency import Limit, Place
from meshflow.models._wire.files import files_in
from meshflow.models._wire.omissions import Omissions
from meshflow.models._wire.parser import Parser
from meshflow.models._wire.quirks import Quirks, remember, shown_by
from meshflow.models._wire.tool_choice import choice_in_words
from meshflow.models._wire.transfer import Transfer


@attrs.frozen(kw_only=True)
class Sender:
    source: Pool | httpx2.AsyncClient
    proxy: Proxy | None
    origin: str
    billing: Billing
    build: Callable[[Request, Quirks], httpx2.Request]
    authorize: Callable[[httpx2.Request], Awaitable[None]] | None
    """Adds a key that is fetched for each request."""
    new_parser: Callable[[Request, Quirks], Parser]
    profile: Profile
    known: set[str]
    """The quirks that the provider and the model are known to have, given this request."""
    learnt: set[str]
    """The quirks that this server has shown. It is the model's own set, and is added to."""
    advice: Callable[[str], str]
    advice_on_key: str
    limit: Limit | None
    max_retries: int
    stall_timeout: float | None
    require_end_marker: bool

    async def reply(self, request: Request, emit: Emit) -> Reply:
        quirks, retries, reuse = frozenset((*self.learnt, *self.known)), 0, True
        omissions = Omissions(request, (self.origin, self.billing.name))
        while True:
            request = omissions.request
            outgoing = self.build(request, quirks)
            exchange = Exchange(self.source, self.proxy, reuse=reuse)
            transfer = Transfer(
                exchange,
                outgoing,
                self.new_parser(request, quirks),
                files=files_in(request.messages),
                searches=request.web_search is not None,
                stall_timeout=self.stall_timeout,
                require_end_marker=self.require_end_marker,
            )
            try:
                async with nullcontext() if self.limit is None else Place(self.limit) as place:
                    if self.authorize is not None:
                        await self.authorize(outgoing)
                    async with open_meter(self.billing, request, emit) as meter:
                        reply = meter.finish(await transfer.run(meter, place))
            except ModelError as error:
                if transfer.cause is None:
                    raise  # it came from `emit` or `authorize`, and says nothing about this request
                cause, failure = transfer.cause, reworded(error, "")
            else:
                remember(self.learnt, quirks - self.known)  # only now are they known to help
                omissions.remember()
                if reply.opaque and (words := choice_in_words(request, quirks)):
                    return attrs.evolve(reply, opaque=with_mark(reply.opaque, "asked", words))
                return reply

            if meter.has_output:
                break
            if exchange.was_stale:  # no retry is used up, but the server may have read the request
                reuse = False
                continue
            changed = quirks | shown_by(cause, failure.status_code, request, self.profile)
            if changed == quirks and failure.status_code in (400, 422):
                changed |= reasoning.shown_by(cause, request.reasoning, quirks)
            if changed != quirks and self.build(request, changed).content != outgoing.content:
                quirks = changed
                continue
            if not failure.retryable or retries == self.max_retries:
                if omissions.leave_out_others(cause, failure):
                    continue
                break
            hint = exchange.response and retry.hinted_delay(exchange.response.headers)
            hint = hint or transfer.wait
            time_left = anyio.current_effective_deadline() - anyio.current_time()
            if hint and hint > min(retry.LONGEST_HINT, time_left):
                cause += f" (the server asks for a wait of {hint:g} s)"
                break
            await anyio.sleep(hint or retry.backoff(retries))
            retries += 1

        # A new error, chained to nothing: what it came from may quote the key.
        cause = presentable(cause, outgoing) + self.advice(cause)
        cause += self.advice_on_key if failure.code == "auth" else ""
        route = self.origin
        if self.proxy is not None:
            route += f", through {self.proxy}"
            if not meter.has_output and may_be_to_blame(outgoing.url, failure.status_code):
                route += f" (add {outgoing.url.host} to NO_PROXY to connect directly)"
        failure = reworded(failure, f"model {self.billing.name!r} at {route}: {cause}")
        raise omissions.explained(cause, failure)
