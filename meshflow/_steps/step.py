"""A step: one model call or one tool call, with its address."""

from __future__ import annotations

import threading
from types import TracebackType
from typing import Self

from meshflow._engine.recorder import Address
from meshflow._http.connections import pool_of
from meshflow._http.pool import Pool
from meshflow._steps.account import RequestAccount
from meshflow._steps.settings import NodeContext
from meshflow.models._base import Request
from meshflow.models._billing import Billing
from meshflow.models._calling import current_payer, paid_by


class Step:
    """Within its block it is the current step, and pays for every request that is made.

    A node that runs the user's own code outside any step, as a Flow does, opens one with no keys
    around that code. So a model that is asked from there is paid for too.

    Args:
        keys: Added to the node's address to make the step's.
        text: The node's text so far, for the spans of its requests.
    """

    def __init__(self, ctx: NodeContext, keys: Address = (), text: list[str] | None = None) -> None:
        self.ctx = ctx
        self.address = ctx.address + keys
        self.is_open = False
        self._thread = threading.get_ident()
        self._text = [] if text is None else text

    def __enter__(self) -> Self:
        self.is_open = True
        self._current = paid_by(self)
        self._current.__enter__()
        return self

    def __exit__(
        self,
        exc_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.is_open = False
        self._current.__exit__(exc_type, error, traceback)
        del self._current  # which refers back to this

    @property
    def is_current(self) -> bool:
        return self.is_open and self._thread == threading.get_ident()

    def account(self, billing: Billing, request: Request, *, is_wrapper: bool) -> RequestAccount:
        return RequestAccount(self.ctx, billing, request, self._text, is_wrapper=is_wrapper)

    @property
    def pool(self) -> Pool:
        shared = self.ctx.settings.connections
        return self.ctx.pool if shared is None else pool_of(shared)


def current_step() -> Step | None:
    payer = current_payer()
    return payer if isinstance(payer, Step) else None
