"""A scripted chat server on the loopback interface, for testing code that calls a model. See docs/testing.md."""

from ._script import Cut, Pause, Raw, Reply, Stall, Thinking, Tool, Wait
from ._server import FakeServer, RecordedRequest

__all__ = ["Cut", "FakeServer", "Pause", "Raw", "RecordedRequest", "Reply", "Stall", "Thinking", "Tool", "Wait"]
