"""How a `Fallback` asks its models to take a user's files as they are, or else to fail."""

from __future__ import annotations

from contextvars import ContextVar

from meshflow._data.errors import ModelError

needs_all_files = ContextVar("needs_all_files", default=False)


class WouldOmit(ModelError):
    """The model could answer only without a file of the user's, and `needs_all_files` is set."""
