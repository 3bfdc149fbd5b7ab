"""Who may use an App at all."""

from __future__ import annotations

import ipaddress
import secrets
from collections.abc import Iterable

from starlette.exceptions import HTTPException
from starlette.requests import Request

from meshflow._util import checks


class AccessPolicy:
    def __init__(self, token: str | None, hosts: Iterable[str], origins: Iterable[str]) -> None:
        if token is not None and not checks.instance("token", token, str).strip():
            raise ValueError("token must not be blank")
        self._token = None if token is None else token.strip().encode()
        self._hosts = {_name_in(host) for host in checks.each("allowed_hosts", hosts, str)}
        self._origins = {_tidy(origin) for origin in checks.each("allowed_origins", origins, str)}

    def check(self, request: Request) -> None:
        host = _tidy(request.headers.get("host", ""))
        # Without this, any site could reach a local server by pointing its own name at 127.0.0.1.
        is_expected = is_loopback(_name_in(host)) or self._hosts & {"*", _name_in(host)}
        if not is_expected and (self._hosts or self._token is None):
            raise HTTPException(403, "this Host is not one of the app's allowed_hosts")
        if (origin := request.headers.get("origin")) is not None:
            is_own = _tidy(origin).partition("://")[2] == host
            if not is_own and _tidy(origin) not in self._origins:
                raise HTTPException(403, "this Origin is not one of the app's allowed_origins")
        if self._token is not None:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            is_right = secrets.compare_digest(given.strip().encode("latin-1"), self._token)
            has_token = scheme.lower() == "bearer" and given.strip()
            if not (has_token and is_right):
                detail = "the bearer token is wrong" if has_token else "a bearer token is needed"
                raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})


def is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost"


def _tidy(text: str) -> str:
    return text.strip().rstrip("/").lower()


def _name_in(host: str) -> str:
    """`host` without its port or brackets."""
    host = _tidy(host)
    if host.startswith("["):
        return host[1:].partition("]")[0]
    return host.partition(":")[0] if host.count(":") == 1 else host
