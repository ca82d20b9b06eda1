"""A minimal tool declaration, and the messages of a history that ends in one call to that tool."""

from .protocols import build_message

TOOLS = [{"type": "function", "function": {"name": "f"}}]
TOOL_CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "f", "arguments": "{}"}}
USER_MESSAGE = build_message("user", "one")
CALL_MESSAGE = build_message("assistant", None, tool_calls=[TOOL_CALL])
