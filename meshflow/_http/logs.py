"""Keeping the credentials in a URL out of other libraries' logs.

httpx2 2.18 logs each request's whole URL at INFO, and mcp 2.4 does at DEBUG. This can go once they
hide a URL's password and query themselves. Only the URLs of meshflow's own requests are touched.
"""

from __future__ import annotations

import logging
from contextvars import ContextVar

import httpx2

from meshflow._http.secrets import redacted_url

current_url: ContextVar[httpx2.URL | None] = ContextVar("meshflow request URL", default=None)
"""Set this in the task that sends a request."""


def hide_urls_in(logger: str) -> None:
    logging.getLogger(logger).addFilter(_hide_url)


def _hide_url(record: logging.LogRecord) -> bool:
    if (url := current_url.get()) is not None:
        message = record.getMessage()
        if (safe := message.replace(str(url), redacted_url(url))) != message:
            record.msg, record.args = safe, ()
    return True


hide_urls_in("httpx2")
