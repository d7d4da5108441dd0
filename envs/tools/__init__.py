"""Tools for a model to call: functions, the Python sandbox, search and MCP servers."""
