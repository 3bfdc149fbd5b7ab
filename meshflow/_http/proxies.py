"""Choosing the proxy for one address.

httpx2 2.18 sets up every proxy in the environment, and so fails on one that it would never use. Nor
does it tell which one a request went through. This can go once it has changed in both respects.
"""

from __future__ import annotations

import contextlib
import ipaddress
import urllib.request

import attrs
import httpx2

# What a proxy answers by itself, when it will not or cannot pass a request on.
_PROXY_STATUSES = (403, 407, 502, 503, 504)


@attrs.frozen
class Proxy:
    url: str = attrs.field(repr=False)
    variable: str

    def __str__(self) -> str:
        """Without its password."""
        with contextlib.suppress(httpx2.InvalidURL):
            return f"the proxy {httpx2.URL(self.url).netloc.decode()} of {self.variable}"
        return f"the proxy of {self.variable}"


def proxy_for(url: httpx2.URL) -> Proxy | None:
    settings = urllib.request.getproxies()
    scheme = url.scheme if settings.get(url.scheme) else "all"
    if not (proxy := settings.get(scheme)):
        return None
    if any(_exempts(entry.strip(), url) for entry in settings.get("no", "").split(",")):
        return None
    return Proxy(proxy if "://" in proxy else f"http://{proxy}", f"{scheme.upper()}_PROXY")


def may_be_to_blame(url: httpx2.URL, status: int | None) -> bool:
    """Whether a failure may be the proxy's. For plain HTTP, any answer may be its own."""
    return url.scheme == "http" or status is None or status in _PROXY_STATUSES


def _exempts(entry: str, url: httpx2.URL) -> bool:
    """Beside the standard library's forms of NO_PROXY, httpx2 has networks, schemes and `*.`."""
    scheme, _, entry = entry.rpartition("://")
    if scheme not in ("", "all", url.scheme):
        return False
    with contextlib.suppress(ValueError):
        network = ipaddress.ip_network(entry.strip("[]"), strict=False)
        return ipaddress.ip_address(url.host) in network
    setting = {"no": entry.rstrip("/").removeprefix("*") or entry}
    return bool(urllib.request.proxy_bypass_environment(url.netloc.decode(), setting))  # type: ignore[attr-defined]
