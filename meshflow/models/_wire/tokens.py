"""Getting a key that expires, from the user's function or from Google, off the event loop."""

from __future__ import annotations

import functools
import inspect
import re
import threading
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeAlias

import anyio
import anyio.lowlevel
import anyio.to_thread
import httpx2

from meshflow._data.errors import ModelError
from meshflow._http.headers import checked_headers
from meshflow._util.awaitables import settled
from meshflow._util.environment import environment, tidy
from meshflow._util.extras import missing_extra
from meshflow.models._wire.access import Access, has_credential

KeyFunction: TypeAlias = Callable[[], str | Awaitable[str]]

GOOGLE_SECONDS = 10
_SCOPE = "https://www.googleapis.com/auth/cloud-platform"

_turn = anyio.lowlevel.RunVar[anyio.Lock]("meshflow Google token")


def authorizer(
    access: Access, api_key: str | KeyFunction | None, own: Mapping[str, str], model: str
) -> Callable[[httpx2.Request], Awaitable[None]] | None:
    """Returns what adds a fresh key to a request, if any is needed. `own` headers win."""
    logs_in = api_key is None and access.may_log_in and not has_credential(own)
    if not (callable(api_key) or (logs_in and not access.credentials(None, own))):
        return None
    login = _login_with(environment("GOOGLE_APPLICATION_CREDENTIALS"))

    async def authorize(request: httpx2.Request) -> None:
        if callable(api_key):
            fresh = access.credentials(await _key_from(api_key, model), own)
        else:
            fresh = await login.headers()
        request.headers.update(checked_headers(fresh, own))

    return authorize


async def _key_from(fn: KeyFunction, model: str) -> str:
    """An error has none of the function's own words, which could quote a secret."""
    about = f"the api_key function of model {model!r}"
    try:
        key = await (fn() if inspect.iscoroutinefunction(fn) else _call_in_thread(fn))
    except Exception as error:
        kind = type(error).__name__
    else:
        if isinstance(key, str) and (key := tidy(key)) and key.isascii() and key.isprintable():
            return key
        raise ModelError(f"{about} must return a key, as a string of printable ASCII", code="auth")
    raise ModelError(f"{about} raised {kind}; call it yourself to see the cause", code="auth")


async def _call_in_thread(fn: KeyFunction) -> str:
    made: list[str | Awaitable[str]] = []  # not returned, since trio refuses a thread's coroutine
    try:
        # With a limiter of its own, since the application may have filled anyio's.
        await anyio.to_thread.run_sync(lambda: made.append(fn()), limiter=anyio.CapacityLimiter(1))
        return await settled(made[0])
    finally:
        if made and inspect.iscoroutine(made[0]):
            made[0].close()  # or after a cancel it would warn that it was never awaited


class GoogleLogin:
    """Google's application default credentials. All the runs of a process share one token."""

    def __init__(self) -> None:
        self._credentials: Any = None
        self._lock = threading.Lock()

    async def headers(self) -> dict[str, str]:
        if not self._is_valid:
            _turn.set(turn := _turn.get(anyio.Lock()))
            async with turn:
                if not self._is_valid:
                    # The fetch belongs to the process, so a run that is stopped does not wait.
                    await anyio.to_thread.run_sync(
                        self._refresh, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1)
                    )
        headers = {"Authorization": f"Bearer {self._credentials.token}"}
        if project := self._credentials.quota_project_id:
            headers["x-goog-user-project"] = project
        return headers

    @property
    def _is_valid(self) -> bool:
        """google-auth counts a token as expired some minutes before it is."""
        return self._credentials is not None and self._credentials.valid

    def _refresh(self) -> None:
        with self._lock:
            try:
                if not self._is_valid:
                    self._credentials = _refreshed(self._credentials)
                return
            except ImportError:
                cause = f"{missing_extra('google-auth[requests]', 'vertex')}, or pass api_key="
                is_transient = False
            except Exception as error:  # its words may repeat what was sent to Google
                cause, is_transient = _explained(error), _is_transient(error)
        raise ModelError(f"no token for Vertex AI: {cause}", code="auth", retryable=is_transient)


def _refreshed(credentials: Any) -> Any:
    import google.auth
    import google.auth.transport.requests
    import requests

    with requests.Session() as session:
        transport = google.auth.transport.requests.Request(session)
        send: Any = functools.partial(transport, timeout=GOOGLE_SECONDS)
        credentials = credentials or google.auth.default(scopes=[_SCOPE])[0]
        credentials.refresh(send)
    return credentials


def _explained(error: Exception) -> str:
    code = re.search(r"\b(invalid_[a-z]{4,7}|access_denied|unauthorized_client)\b", str(error))
    return (
        f"google-auth raised {type(error).__name__}{f' ({code[0]})' if code else ''}; run `gcloud "
        "auth application-default login`, set GOOGLE_APPLICATION_CREDENTIALS, or pass api_key="
    )


def _is_transient(error: Exception) -> bool:
    from google.auth.exceptions import TransportError

    return isinstance(error, TransportError) or getattr(error, "retryable", False) is True


@functools.lru_cache(maxsize=8)
def _login_with(path: str) -> GoogleLogin:
    """The cache is what stores it, since a model string makes a new model at each use."""
    return GoogleLogin()
