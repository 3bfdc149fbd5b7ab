"""The ids of served runs. None begins with a dash, which a command would take for a flag."""

from __future__ import annotations

import base64
import hashlib
import re
import secrets

RUN_ID = re.compile(r"[\w-]{24}", re.ASCII)


def new_run_id() -> str:
    return _as_id(secrets.token_bytes(18))


def keyed_run_id(node_name: str, owner: str, key: str) -> str:
    """Every replica gives the repeats of an owner's `key` this id."""
    return _derived("key", node_name, owner, key)


def next_run_id(run_id: str) -> str:
    """Returns the id of the turn that the unread messages of `run_id` start."""
    return _derived("next", run_id)


def _derived(*parts: str) -> str:
    return _as_id(hashlib.sha256(ascii(parts).encode()).digest()[:18])


def _as_id(data: bytes) -> str:
    text = base64.urlsafe_b64encode(data).decode()
    return f"_{text[1:]}" if text.startswith("-") else text
