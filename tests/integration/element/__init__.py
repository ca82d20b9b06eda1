"""Tests of the `<sse-chat>` element in real browsers."""
