"""The tools of an MCP server, for `Agent(tools=[server])`. Needs the `mcp` extra."""

from meshflow._util.exports import export_all
from meshflow._util.extras import needing_extra

# Here and not on first use, because the import would hold up a running loop for a second.
with needing_extra("mcp"):
    from meshflow.tools.mcp._server import MCPServer

__all__ = ["MCPServer"]

export_all(__name__)
