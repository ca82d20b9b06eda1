"""`get_tool_context`, which gives a running tool access to its call."""

from contextvars import ContextVar

from .._concurrency.cancellation import CancellationToken
from .._types.exceptions import ConfigError


class ToolContext:
    """The call that a tool is executing, as `get_tool_context` returns it.

    Attributes:
        call_id: The ID of the tool call. It is the same each time that a stored history is continued, so a tool can use
            it as an idempotency key within one conversation.
        cancellation: The token that the library's own tools wait on. Applications read `cancelled` instead.
    """

    __slots__ = ("call_id", "cancellation")

    def __init__(self, call_id: str, cancellation: CancellationToken) -> None:
        self.call_id = call_id
        self.cancellation = cancellation

    @property
    def cancelled(self) -> bool:
        """Whether the tool loop was cancelled or has exceeded its deadline. Poll this during long-running work."""
        return self.cancellation.reason is not None


current_tool_context: ContextVar[ToolContext | None] = ContextVar("sse_chat.tool_context", default=None)


def get_tool_context() -> ToolContext:
    """Return the context of the tool call that is running on the current thread.

    Returns:
        An object with the `call_id` and the `cancelled` flag of the call.

    Raises:
        ConfigError: No `ToolLoop` is running a tool in the current context.
    """
    context = current_tool_context.get()
    if context is None:
        raise ConfigError("get_tool_context() is available only inside a tool that a ToolLoop is running")
    return context
