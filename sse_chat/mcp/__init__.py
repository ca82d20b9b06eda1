"""The tools of a Model Context Protocol server, for `ToolLoop`. Requires `sse-chat[mcp]`."""

from importlib.util import find_spec

if find_spec("mcp") is None:
    raise ModuleNotFoundError("sse_chat.mcp requires the MCP SDK: install the extra sse-chat[mcp]", name="mcp")

from ._toolset import McpToolset

__all__ = ["McpToolset"]
