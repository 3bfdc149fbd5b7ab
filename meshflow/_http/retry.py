"""Which failures are worth another try, and how long to wait first. No I/O."""

from __future__ import annotations

import contextlib
import email.utils
import random
import time
from collections.abc import Mapping

FIRST_DELAY = 0.5
LONGEST_DELAY = 8.0
LONGEST_HINT = 120.0


def is_transient(status: int) -> bool:
    return status in (408, 409, 429) or status >= 500


def backoff(retries: int) -> float:
    """Seconds to wait, after this many earlier retries, when the server gave no hint."""
    return min(FIRST_DELAY * 2.0 ** min(retries, 16), LONGEST_DELAY) * random.uniform(0.75, 1)


def hinted_delay(headers: Mapping[str, str]) -> float | None:
    """The seconds that a response asks us to wait, if it names a moment in the future."""
    for name, read in (
        ("retry-after-ms", _milliseconds),
        ("retry-after", float),
        ("retry-after", _seconds_until),
    ):
        with contextlib.suppress(KeyError, ValueError, OverflowError):
            if (seconds := read(headers[name])) > 0:
                return seconds
    return None


def _milliseconds(text: str) -> float:
    return float(text) / 1000


def _seconds_until(date: str) -> float:
    parts = email.utils.parsedate_tz(date)
    return 0 if parts is None else email.utils.mktime_tz(parts) - time.time()
