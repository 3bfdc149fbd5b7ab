"""Reading settings and environment variables, without stray quotes or spaces."""

from __future__ import annotations

import os


def tidy(setting: str) -> str:
    """A setting without what an editor or an env file leaves around it."""
    return setting.strip("\ufeff\"' \t\r\n")


def environment(name: str) -> str:
    return tidy(os.environ.get(name, ""))
