"""What a model can call: functions here, and MCP servers in `meshflow.tools.mcp`."""
