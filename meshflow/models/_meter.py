"""Counting one request: by the provider's figures where there are any, and else by estimate."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Coroutine
from types import TracebackType
from typing import Any, Protocol, Self

import attrs

from meshflow._data.citations import Citation
from meshflow._data.searches import Search
from meshflow._data.usage import Usage
from meshflow.models._base import CHARACTERS_PER_TOKEN, Emit, Reply, Request, ascii_length
from meshflow.models._billing import Billing
from meshflow.models._drafts import CarriesDrafts, Draft, drafts_of

Sending = Coroutine[Any, Any, None]


class Account(Protocol):
    """Where one request's usage goes: its run, and that run's budget."""

    limit: Callable[[int], Exception | None] | None
    """If set, it is told of each piece's tokens, and returns an error once they are too many."""

    reply: Reply | None
    """Set once the request has given a whole reply."""

    async def open(self) -> None:
        """Raises if the request may not be made."""

    def add_searches(self, count: int) -> Exception | None:
        """Returns an error if these are more than the budget has room for."""

    def release(self) -> None:
        """The request was never made, so there is nothing to charge."""

    def charge(self, usage: Usage) -> None: ...

    def close(
        self,
        exc_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None: ...

    def raise_if_stopped(self) -> Awaitable[None]: ...


class OwnEmit(CarriesDrafts):
    """An `Emit` of meshflow's, which knows what it passes the text on to."""

    runs_user_code: bool


class Meter(CarriesDrafts):
    """The `Emit` of one request. It counts each piece, and passes it on to the caller's `Emit`.

    Its block ends with the request, and charges `account` however it is left. `enclosing` is the
    meter of the model that made this call, if a model did.
    """

    def __init__(
        self,
        billing: Billing,
        request: Request,
        emit: Emit,
        account: Account | None,
        enclosing: Meter | None,
    ) -> None:
        self.has_output = False
        """Whether any text or reasoning of this request has been passed on."""
        self.runs_user_code = not isinstance(emit, OwnEmit) or emit.runs_user_code
        self.drafts = drafts_of(emit)
        self._has_drafts = False
        self._billing = billing
        self._request = request
        self._emit = emit
        self._send_text = emit.__call__  # or each token would look it up
        self._account = account
        self._limit: Callable[[int], Exception | None] | None = None
        self._is_open = self._is_counting = True
        self._final: Usage | None = None
        # The provider's running totals, and our guess at what it has written since.
        self._input: int | None = None
        self._output: int | None = None
        self._cached = self._cache_written = self._guessed = self._searches = 0
        self._reserved_searches = 0
        self._text: list[str] = []
        self._was_reset = False
        self._enclosing = enclosing
        self._enclosing_output = 0 if enclosing is None else enclosing._guessed
        self._beneath: tuple[Usage, ...] = ()
        """What was charged for the models that this one called."""
        self._relayed = False
        """Output passed through here while one of those models was at work."""

    async def __aenter__(self) -> Self:
        if self._account is not None:
            await self._account.open()
            self._limit = self._account.limit
        return self

    async def __aexit__(
        self,
        exc_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._is_open = False
        if error is not None and self.drafts is not None and self._has_drafts:
            self.drafts.abandon()
        if self._enclosing is not None and self._enclosing._guessed != self._enclosing_output:
            self._enclosing._relayed = True
        try:
            if not isinstance(error, GeneratorExit) and (
                self._is_counting or self._has_own_usage()
            ):
                self._charge()
        finally:
            if self._account is not None:
                self._account.close(exc_type, error, traceback)

    # These return the next `Emit`'s coroutine. Awaiting it would cost one more for each token.

    def __call__(self, text: str, send: Callable[[str], Sending] | None = None) -> Sending:
        """Count a piece and check the budget, then send it as text, or else through `send`."""
        if not (self._is_open and isinstance(text, str)):
            raise misuse_of_emit(text, is_open=self._is_open)
        if send is None:
            send, self.has_output = self._send_text, True
            self._text.append(text)
        if text:
            # Providers stream about a token at a time, so only a long piece is measured.
            if (length := len(text)) < 8:
                tokens = 1
            else:
                tokens = (length if text.isascii() else ascii_length(text)) // CHARACTERS_PER_TOKEN
            self._guessed += tokens
            if self._limit is not None and (excess := self._limit(tokens)) is not None:
                return self._send_last(send, text, excess)
        return send(text)

    def reasoning(self, text: str) -> Sending:
        self.has_output = True
        return self(text, self._emit.reasoning)

    def open_call(self, draft: Draft | None) -> Callable[[str], Sending]:
        """Returns the `send` for a tool call's pieces. Without a `draft` they are only counted."""
        if draft is None or self.drafts is None:
            return _discard
        self._has_drafts = True
        return self.drafts.open(draft)

    async def report(self, found: Search | Citation) -> None:
        if self.drafts is not None:
            self._has_drafts = True
            await self.drafts.report(found)

    async def check_searches(self) -> None:
        """Set aside the price of those that have been counted since this was last called."""
        new, account = self._searches - self._reserved_searches, self._account
        self._reserved_searches += max(new, 0)  # what a failed one has set aside serves the next
        if new > 0 and account is not None and (excess := account.add_searches(new)) is not None:
            await self._send_last(_discard, "", excess)

    async def _send_last(
        self, send: Callable[[str], Sending], text: str, excess: Exception
    ) -> None:
        assert self._account is not None
        await send(text)
        await self._account.raise_if_stopped()
        raise excess  # the caller is shielded from the cancellation, but must stop spending too

    def count(
        self,
        *,
        input_tokens: int | None = None,
        output_tokens: int | None = None,
        cached_tokens: int | None = None,
        cache_write_tokens: int | None = None,
        searches: int | None = None,
    ) -> None:
        if searches is not None:
            self._searches = searches
        if input_tokens is not None:
            self._input = input_tokens
        if output_tokens is not None:
            self._output, self._guessed = output_tokens, 0
        if cached_tokens is not None:
            self._cached = cached_tokens
        if cache_write_tokens is not None:
            self._cache_written = cache_write_tokens

    @property
    def started(self) -> bool:
        return self._emit.started

    async def reset(self, error: Exception) -> None:
        if not self._is_open:
            raise misuse_of_emit("", is_open=False)
        self._was_reset = self.has_output
        self._text.clear()
        await self._emit.reset(error)

    def settle(self, usage: Usage | None, unstreamed: str = "") -> None:
        """Give the final counts: `Usage()` for a request that was refused, and so is free.

        With `None` the usage is estimated, and `unstreamed` adds to that estimate.
        """
        self._final = usage
        if unstreamed:
            self._guessed += ascii_length(unstreamed) // CHARACTERS_PER_TOKEN or 1

    def finish(self, reply: Reply) -> Reply:
        """Returns `reply` with the text that it cites, unless a model beneath has given that."""
        if reply.citations and reply.cited_text is None:
            reply = attrs.evolve(reply, cited_text="".join(self._text))
        if self._account is not None:
            self._account.reply = reply
        return reply

    def withdraw(self) -> None:
        """This model is calling another, so what it has emitted so far was only a prefix.

        But a model that has reported counts, or taken its text back, did make a request first.
        """
        if not self._is_counting:
            return
        if self._input is not None or self._output is not None or self._was_reset:
            self._charge()
        elif self._account is not None:
            self._account.release()
        self._is_counting, self._limit = False, None

    def _has_own_usage(self) -> bool:
        """Whether a withdrawn model, which only consulted others, then made a request itself.

        It did if none of its text was theirs, and it reports a prompt that is not theirs either.
        """
        if self._final is None or self._relayed:
            return False
        every = [usage.input_tokens for usage in self._beneath]
        exact = [usage.input_tokens for usage in self._beneath if not usage.estimated]
        return self._final.input_tokens not in (0, *every, sum(every), sum(exact))

    def _charge(self) -> None:
        self._is_counting = False
        if self._account is not None:
            self._account.charge(usage := self._usage())
            meter = self._enclosing
            while meter is not None:
                meter._beneath += (usage,)
                meter = meter._enclosing

    def _usage(self) -> Usage:
        usage = self._final or Usage(
            input_tokens=self._request.estimate() if self._input is None else self._input,
            output_tokens=(self._output or 0) + self._guessed,
            cached_tokens=self._cached,
            cache_write_tokens=self._cache_written,
            searches=self._searches,
            estimated=True,
        )
        cost = self._billing.cost(usage) if usage.cost_usd is None else usage.cost_usd
        return attrs.evolve(usage, requests=1, cost_usd=cost)


async def _discard(text: str) -> None:
    pass


def misuse_of_emit(text: object, *, is_open: bool) -> Exception:
    if not is_open:
        return RuntimeError("emit was called after generate had returned")
    return TypeError(f"a model must emit str, not {type(text).__name__}")
