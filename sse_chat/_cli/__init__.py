"""The `sse-chat` command-line interface."""
