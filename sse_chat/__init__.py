"""A synchronous client for streaming LLM chat, designed for threaded WSGI services.

Create a provider from `sse_chat.providers`, or a `Router` over several providers. Then call `chat` for a complete
response, `stream` for an iterator of text deltas, or `stream_chat` to receive the deltas in a callback.
"""

from . import providers, sse
from ._client.client import ChatClient
from ._executor.callback import StreamCallback
from ._executor.stream import ChatStream
from ._integrations import register_integrations
from ._limits.limiter import ConcurrencyLimit
from ._limits.rate_limit import RateLimit
from ._types.exceptions import (
    AllProvidersFailedError,
    APIError,
    AuthenticationError,
    BadRequestError,
    BusyError,
    CallbackError,
    ChatError,
    ClosedError,
    ConfigError,
    ContextLengthError,
    DeadlineError,
    MalformedError,
    ModerationError,
    NetworkError,
    ProtocolError,
    QuotaError,
    RateLimitError,
    ServerError,
    StreamCancelled,
    TooManyTurnsError,
    TruncatedError,
    UnknownStreamError,
)
from ._types.output import (
    ApprovalRequestEvent,
    Citation,
    ContentEvent,
    DataEvent,
    FileEvent,
    GeneratedFile,
    StreamEvent,
    ThinkingEvent,
    ToolArgumentsDelta,
    ToolCall,
    ToolCallEvent,
    ToolOutput,
    ToolResultEvent,
)
from ._types.request import ChatOptions, ChatRequest, estimate_tokens
from ._types.results import Attempt, CallStats, ChatResult
from ._types.settings import BreakerPolicy, RetryPolicy, Timeouts
from ._types.usage import Usage
from ._types.version import __version__
from .providers import ChatProvider, OpenAIStyleProvider
lazy from . import protocol
lazy from ._client.breaker import ProviderHealth
lazy from ._executor.admission import ExecutorStats
lazy from ._executor.executor import StreamAsyncExecutor
lazy from ._executor.handle import CancellationHandle
lazy from ._routing.router import Router
lazy from ._types.call_record import CallRecord
lazy from ._workflows.run import Run
lazy from ._workflows.tool_base import ToolError
lazy from ._workflows.tool_context import ToolContext, get_tool_context
lazy from ._workflows.tool_loop import ToolLoop
lazy from ._workflows.tools import FunctionTool
lazy from ._workflows.workflow import Workflow

__all__ = [
    "APIError",
    "AllProvidersFailedError",
    "ApprovalRequestEvent",
    "Attempt",
    "AuthenticationError",
    "BadRequestError",
    "BreakerPolicy",
    "BusyError",
    "CallRecord",
    "CallStats",
    "CallbackError",
    "CancellationHandle",
    "ChatClient",
    "ChatError",
    "ChatOptions",
    "ChatProvider",
    "ChatRequest",
    "ChatResult",
    "ChatStream",
    "Citation",
    "ClosedError",
    "ConcurrencyLimit",
    "ConfigError",
    "ContentEvent",
    "ContextLengthError",
    "DataEvent",
    "DeadlineError",
    "ExecutorStats",
    "FileEvent",
    "FunctionTool",
    "GeneratedFile",
    "MalformedError",
    "ModerationError",
    "NetworkError",
    "OpenAIStyleProvider",
    "ProtocolError",
    "ProviderHealth",
    "QuotaError",
    "RateLimit",
    "RateLimitError",
    "RetryPolicy",
    "Router",
    "Run",
    "ServerError",
    "StreamAsyncExecutor",
    "StreamCallback",
    "StreamCancelled",
    "StreamEvent",
    "ThinkingEvent",
    "Timeouts",
    "TooManyTurnsError",
    "ToolArgumentsDelta",
    "ToolCall",
    "ToolCallEvent",
    "ToolContext",
    "ToolError",
    "ToolLoop",
    "ToolOutput",
    "ToolResultEvent",
    "TruncatedError",
    "UnknownStreamError",
    "Usage",
    "Workflow",
    "__version__",
    "estimate_tokens",
    "get_tool_context",
    "protocol",
    "providers",
    "sse",
]

register_integrations()
