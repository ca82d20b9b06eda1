"""The pieces of a model's output."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

Json = dict[str, Any]

STATE_KEY = "provider_state"
"""Where `result.message` keeps what only its own vendor may be sent. Users store it: see docs/tools.md."""
STATE_VERSION = 1


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A whole call of a tool. `arguments` is JSON text."""

    id: str
    name: str
    arguments: str = "{}"
    runs_on_server: bool = field(default=False, repr=False, compare=False, kw_only=True)
    """A workflow is about to run it, so its consumer must not."""

    def to_message_part(self) -> Json:
        return {
            "id": self.id,
            "type": "function",
            "function": {"name": self.name, "arguments": self.arguments},
        }


class ToolOutput(str):
    """The text that a model is given as a tool's result."""

    value: Any
    """What the tool returned, as JSON data."""
    is_error: bool

    def __new__(cls, text: str, value: Any = None, *, is_error: bool = False) -> Self:
        output = super().__new__(cls, text)
        output.value, output.is_error = value, is_error
        return output


@dataclass(frozen=True, slots=True)
class Citation:
    """A source of the answer. Each field is None where the vendor didn't give it."""

    url: str | None = None
    title: str | None = None
    text: str | None = None
    """The passage that was cited."""


@dataclass(frozen=True, slots=True)
class ContentEvent:
    type: ClassVar[str] = "content"
    text: str


@dataclass(frozen=True, slots=True)
class ThinkingEvent:
    type: ClassVar[str] = "thinking"
    text: str


@dataclass(frozen=True, slots=True)
class ToolCallEvent:
    type: ClassVar[str] = "tool_call"
    call: ToolCall


@dataclass(frozen=True, slots=True)
class ToolResultEvent:
    type: ClassVar[str] = "tool_result"
    call: ToolCall
    output: ToolOutput


@dataclass(frozen=True, slots=True)
class DataEvent:
    """An event of the app's own, from a workflow."""

    type: ClassVar[str] = "data"
    name: str
    data: Any


# Not a `type` statement, so that `isinstance(event, StreamEvent)` works.
StreamEvent = ContentEvent | ThinkingEvent | ToolCallEvent | ToolResultEvent | DataEvent
