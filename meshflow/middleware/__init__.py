"""Code around an agent's model calls and tool calls.

The middleware in this package uses only meshflow's public names, as a user's own would.
"""

from meshflow._nodes.middleware import Middleware
from meshflow._util.exports import export_all
from meshflow.middleware._input_guard import InputGuard
from meshflow.middleware._output_guard import OutputGuard
from meshflow.middleware._redact import Redact
from meshflow.middleware._trim import Trim

__all__ = ["InputGuard", "Middleware", "OutputGuard", "Redact", "Trim"]

export_all(__name__)
