"""What a first request needs, and what would block the event loop for a tenth of a second."""

from __future__ import annotations

import importlib
import ssl
from collections.abc import Callable
from typing import Generic, TypeVar

import anyio
import anyio.lowlevel
import anyio.to_thread
import httpx2

from meshflow._data.errors import ModelError

T = TypeVar("T")

_lock = anyio.lowlevel.RunVar[anyio.Lock]("meshflow loading")


class _LoadedOnce(Generic[T]):
    def __init__(self, load: Callable[[], T]) -> None:
        self._load = load
        self._value: T | None = None

    async def get(self) -> T:
        if self._value is None:
            _lock.set(lock := _lock.get(anyio.Lock()))
            async with lock:
                if self._value is None:
                    # With a limiter of its own, since the application may have filled anyio's.
                    limiter = anyio.CapacityLimiter(1)
                    self._value = await anyio.to_thread.run_sync(self._load, limiter=limiter)
        return self._value


def unusable_settings(error: Exception) -> ModelError:
    """Without the error's own words, which could quote a proxy's password."""
    return ModelError(
        "the proxy or certificate settings in the environment cannot be used "
        f"({type(error).__name__}); correct them, or pass http_client"
    )


def _load_authorities() -> ssl.SSLContext:
    try:
        context = httpx2.create_ssl_context()
    except (OSError, ValueError) as error:
        raise unusable_settings(error) from None
    context.set_alpn_protocols(["http/1.1"])
    return context


def _load_httpcore() -> ssl.SSLContext:
    importlib.import_module("httpcore2")  # which httpx2 leaves until its first client is made
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


tls_context = _LoadedOnce(_load_authorities)
"""Trusts what httpx2 does: `SSL_CERT_FILE` or `SSL_CERT_DIR`, and else the system's authorities."""

context_without_tls = _LoadedOnce(_load_httpcore)
"""An httpx2 client needs a context even for `http://`. This one trusts nobody."""
