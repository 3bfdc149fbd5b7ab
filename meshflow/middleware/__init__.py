"""Code around an agent's model calls and tool calls."""

from meshflow._nodes.middleware import Middleware
from meshflow._util.exports import export_all

__all__ = ["Middleware"]

export_all(__name__)
