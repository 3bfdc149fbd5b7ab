"""The ids under which an AG-UI client knows a run's tool calls."""

from __future__ import annotations

import hashlib

from meshflow.serve._frontends.conversation import approval_id, split_approval_id

_FOR_CLIENT = "client:"


def client_call_id(run_id: str, call_id: str) -> str:
    """The same in each attempt of the run, and short enough for any provider."""
    return hashlib.sha256(ascii((run_id, call_id)).encode()).hexdigest()[:24]


def handed_call_id(run_id: str, call_id: str) -> str:
    """A client sends only this back with its tool's result, so it names the run too."""
    return _FOR_CLIENT + approval_id(run_id, call_id)


def answer_id(known_as: str) -> str:
    """Returns the `approval_id` in a `handed_call_id`, and nothing for any other."""
    return known_as.removeprefix(_FOR_CLIENT) if known_as.startswith(_FOR_CLIENT) else ""


def short_id(known_as: str) -> str:
    """Returns a call's `client_call_id`, given either of its ids."""
    run_id, call_id = split_approval_id(answer_id(known_as))
    return client_call_id(run_id, call_id) if run_id else known_as
