"""Connections that outlast a run."""

from __future__ import annotations

import importlib
from typing import Self

import anyio.lowlevel

from meshflow._http.pool import Pool
from meshflow._util import checks
from meshflow._util.extras import needing_extra


class Connections:
    """Lets runs reuse one another's idle HTTP connections, and so saves each a TLS handshake.

    Enter it with `async with`, and give it to runs as `connections=`. Leaving the block closes the
    idle connections. A run that outlives the block goes on, with a new connection for each request.

    Args:
        fast: Read replies with httptools, which costs much less CPU than httpx2. It needs the
            `fast` extra. Mocks of httpx2, such as respx and VCR, cannot see its requests.
    """

    def __init__(self, *, fast: bool = False) -> None:
        self._fast = checks.instance("fast", fast, bool)
        if fast:
            with needing_extra("fast"):
                importlib.import_module("httptools")
        self._pool: Pool | None = None
        self._loop: object = None
        """The event loop of the block, while it is open."""

    def __repr__(self) -> str:
        return f"Connections(fast={self._fast})"

    async def __aenter__(self) -> Self:
        if self._loop is not None:
            raise RuntimeError("these Connections are open already")
        self._pool = Pool(fast=self._fast)
        self._loop = anyio.lowlevel.current_token().native_token
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        assert self._pool is not None
        self._loop = None
        await self._pool.aclose()


def check_open(connections: Connections) -> None:
    if checks.instance("connections", connections, Connections)._loop is None:
        raise RuntimeError("connections is not open; start the run inside its `async with` block")


def pool_of(connections: Connections) -> Pool:
    """For a run that began while `connections` was open."""
    if connections._loop not in (None, anyio.lowlevel.current_token().native_token):
        raise RuntimeError(
            "connections was opened in another event loop; give each loop Connections of its own"
        )
    assert connections._pool is not None
    return connections._pool
