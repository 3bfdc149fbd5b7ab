"""Which failures are worth another try, and how long to wait first. No I/O."""

from __future__ import annotations

import contextlib
import email.utils
import random
import re
import time
from collections.abc import Mapping

FIRST_DELAY = 0.5
LONGEST_DELAY = 8.0
LONGEST_HINT = 120.0

_NAMED_DELAY = re.compile(
    r"(?:retryDelay\W{1,8}|(?:retry|try again) (?:in|after) )"
    r"(?:(?P<h>\d{1,3})h)?(?:(?P<m>\d{1,3})m(?!s))?"
    r"(?P<count>\d{1,9}(?:\.\d{1,9})?) ?(?P<unit>ms|s|seconds?)\b",
    re.IGNORECASE,
)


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


def delay_named_in(text: str) -> float | None:
    """The same for the text of an error, such as "retryDelay: 17s" or "try again in 1m2s"."""
    return max(map(_named_seconds, _NAMED_DELAY.finditer(text)), default=None)


def _named_seconds(match: re.Match[str]) -> float:
    seconds = float(match["count"]) / (1000 if match["unit"].lower() == "ms" else 1)
    return int(match["h"] or 0) * 3600 + int(match["m"] or 0) * 60 + seconds


def _milliseconds(text: str) -> float:
    return float(text) / 1000


def _seconds_until(date: str) -> float:
    parts = email.utils.parsedate_tz(date)
    return 0 if parts is None else email.utils.mktime_tz(parts) - time.time()
