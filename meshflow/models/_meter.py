"""Counting one request: by the provider's figures where there are any, and else by estimate."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Coroutine
from types import TracebackType
from typing import Any, Protocol, Self

import attrs

from meshflow._data.usage import Usage
from meshflow.models._base import CHARACTERS_PER_TOKEN, Emit, Request
from meshflow.models._billing import Billing

Sending = Coroutine[Any, Any, None]


class Account(Protocol):
    """Where one request's usage goes: its run, and that run's budget."""

    limit: Callable[[int], Exception | None] | None
    """If set, it is told of each piece's tokens, and returns an error once they are too many."""

    async def open(self) -> None:
        """Raises if the request may not be made."""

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


class Meter:
    """The `Emit` of one request. It counts each piece, and passes it on to the caller's `Emit`.

    Its block ends with the request, and charges `account` however it is left.
    """

    def __init__(
        self, billing: Billing, request: Request, emit: Emit, account: Account | None
    ) -> None:
        self.has_output = False
        """Whether any text or reasoning of this request has been passed on."""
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
        self._cached = self._guessed = 0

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
        try:
            if not isinstance(error, GeneratorExit):
                self._stop_counting(charge=True)
        finally:
            if self._account is not None:
                self._account.close(exc_type, error, traceback)

    # These return the next `Emit`'s coroutine instead of awaiting it, which saves one a token.

    def __call__(self, text: str, send: Callable[[str], Sending] | None = None) -> Sending:
        """Every kind of output is counted and checked here. Text is the kind with no `send`."""
        if not (self._is_open and isinstance(text, str)):
            raise misuse_of_emit(text, is_open=self._is_open)
        if send is None:
            send, self.has_output = self._send_text, True
        if text:
            # Providers stream about a token at a time, so only a long piece is measured.
            tokens = len(text) // CHARACTERS_PER_TOKEN or 1
            self._guessed += tokens
            if self._limit is not None and (excess := self._limit(tokens)) is not None:
                return self._send_last(send, text, excess)
        return send(text)

    def reasoning(self, text: str) -> Sending:
        self.has_output = True
        return self(text, self._emit.reasoning)

    def arguments(self, text: str) -> Sending:
        """Count a piece of a tool call, which is billed but not shown."""
        return self(text, _discard)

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
    ) -> None:
        if input_tokens is not None:
            self._input = input_tokens
        if output_tokens is not None:
            self._output, self._guessed = output_tokens, 0
        if cached_tokens is not None:
            self._cached = cached_tokens

    @property
    def started(self) -> bool:
        return self._emit.started

    async def reset(self, error: Exception) -> None:
        if not self._is_open:
            raise misuse_of_emit("", is_open=False)
        await self._emit.reset(error)

    def settle(self, usage: Usage | None, unstreamed: str = "") -> None:
        """Give the final counts: `Usage()` for a request that was refused, and so is free.

        With `None` the usage is estimated, and `unstreamed` adds to that estimate.
        """
        self._final = usage
        if unstreamed:
            self._guessed += len(unstreamed) // CHARACTERS_PER_TOKEN or 1

    def withdraw(self) -> None:
        """This was no request after all, unless a provider has reported counts for it."""
        self._stop_counting(charge=self._input is not None or self._output is not None)

    def _stop_counting(self, *, charge: bool) -> None:
        account = self._account if self._is_counting else None
        self._is_counting, self._limit = False, None
        if account is not None and charge:
            account.charge(self._usage())
        elif account is not None:
            account.release()

    def _usage(self) -> Usage:
        usage = self._final or Usage(
            input_tokens=self._request.estimate() if self._input is None else self._input,
            output_tokens=(self._output or 0) + self._guessed,
            cached_tokens=self._cached,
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
