"""What to tell the user when a connection fails."""

from __future__ import annotations

import ssl

import anyio
import httpx2

from meshflow._data.errors import ModelError, describe, leaves
from meshflow._http.proxies import Proxy

# httpx2 lets a few errors of the layers below it through.
NETWORK_ERRORS = (httpx2.RequestError, OSError, anyio.BrokenResourceError)


def network_failure(error: Exception, proxy: Proxy | None = None) -> ModelError:
    if isinstance(error, httpx2.DecodingError):
        return ModelError(f"the response cannot be decompressed: {describe(error)}")
    if not isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.ProxyError):
        return ModelError(f"the connection broke off: {describe(error)}", retryable=True)
    peer = "server" if proxy is None else "proxy"
    if isinstance(error, httpx2.ConnectTimeout):
        return ModelError(f"cannot connect: the {peer} did not answer in time", retryable=True)
    link: BaseException | None = error
    while link is not None:
        if any(isinstance(leaf, ConnectionRefusedError) for leaf in leaves(link)):
            return ModelError(f"connection refused; is the {peer} running?", retryable=True)
        if isinstance(link, ssl.SSLError):
            certificate = isinstance(link, ssl.SSLCertVerificationError)
            return ModelError(f"cannot connect: {describe(link)}", retryable=not certificate)
        link = link.__cause__ or link.__context__
    return ModelError(f"cannot connect: {describe(error)}", retryable=True)
