"""Finding an Ollama server the way that Ollama's own clients do."""

from __future__ import annotations

import ipaddress
import re

from meshflow._http.urls import endpoint

OLLAMA_PORT = 11434


def ollama_url(host: str) -> str:
    """The base URL for a value of `OLLAMA_HOST`, in which every part is optional.

    The default port is Ollama's if there is no scheme, and otherwise that of the scheme.
    """
    if "://" not in host:
        address, slash, path = host.partition("/")
        if _is_ipv6(address):
            address = f"[{address}]"
        if not re.search(r":\d+$", address):
            address += f":{OLLAMA_PORT}"
        host = f"http://{'127.0.0.1' if re.fullmatch(':[0-9]+', address) else ''}{address}"
        host += slash + path
    url = endpoint("OLLAMA_HOST", host, "/v1")
    # The variable also tells the server where to listen, and "everywhere" is not an address.
    return str(url.copy_with(host={"0.0.0.0": "127.0.0.1", "::": "::1"}.get(url.host, url.host)))


def _is_ipv6(address: str) -> bool:
    try:
        ipaddress.IPv6Address(address)
    except ValueError:
        return False
    return True
