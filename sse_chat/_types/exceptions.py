"""The exception hierarchy.

ChatError
├── ConfigError, BusyError, ClosedError
├── StreamCancelled, CallbackError, TooManyTurnsError, DeadlineError, NetworkError, UnknownStreamError
├── APIError
│   ├── AuthenticationError, RateLimitError, QuotaError, ServerError
│   └── BadRequestError ── ContextLengthError, ModerationError
├── ProtocolError ── TruncatedError, MalformedError
└── AllProvidersFailedError
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, Self

if TYPE_CHECKING:
    from .results import ChatResult


class ChatError(Exception):
    """The base class of all sse_chat exceptions.

    Attributes:
        partial: The output that was received before the call failed. An empty `ChatResult` if there was none.
        provider: The name of the provider that the error came from, or None if the error precedes any result.
        attempts: The number of requests that the call made. `partial.stats.attempts` describes each of them.
    """

    partial: ChatResult
    provider: str | None = None
    attempts: int = 0

    @property
    def summary(self) -> str:
        """A short description that is safe to log. Omits the vendor's message, which may quote the prompt."""
        return type(self).__name__

    def attach_result(self, partial: ChatResult, attempts: int | None = None) -> Self:
        """Store `partial`, `partial.provider` and `attempts` in the attributes of the same names.

        Args:
            partial: The output that was received before the failure.
            attempts: The number of requests made. Defaults to the length of `partial.stats.attempts`.

        Returns:
            This exception.
        """
        self.partial = partial
        self.provider = partial.provider
        self.attempts = len(partial.stats.attempts) if attempts is None else attempts
        return self


class ConfigError(ChatError, ValueError):
    """An argument or a setting is invalid. The message names the argument or setting, and states the fix."""


class BusyError(ChatError):
    """The call was rejected because no capacity is available, for example because the executor queue is full."""


class ClosedError(ChatError):
    """The call was rejected because the client or its executor is closed."""


class StreamCancelled(ChatError):
    """The call was cancelled. `partial` contains the output that was received before the cancellation.

    Attributes:
        reason: The cause, as reported to the `on_end` callback of a `StreamHub`: `stop` for an explicit request,
            `unwatched` if the stream had no subscribers, or `shutdown` if the process or the client is closing.
    """

    reason: Literal["stop", "unwatched", "shutdown"] = "stop"


class CallbackError(ChatError):
    """An application callback, workflow function or tool raised an exception, which is available as `__cause__`.

    Attributes:
        is_from_callback: False if a workflow function or a tool raised the exception. If True, a workflow fails
            even if its function catches this error.
    """

    is_from_callback = True


class TooManyTurnsError(ChatError):
    """A `ToolLoop` received `max_turns` responses from the model, and none of them was a final response."""


class DeadlineError(ChatError):
    """One of the `Timeouts` expired.

    Attributes:
        phase: The name of the `Timeouts` field: `queue`, `connect`, `first_token`, `idle` or `total`.
    """

    def __init__(self, message: str, *, phase: str = "total") -> None:
        super().__init__(message)
        self.phase = phase

    @property
    def summary(self) -> str:
        """The class name and `phase`. Safe to log."""
        return f"{super().summary} ({self.phase})"


class NetworkError(ChatError):
    """A connection could not be established, or failed during the request."""


class UnknownStreamError(ChatError):
    """The `StreamHub` has no stream with the given ID for the given owner."""


class APIError(ChatError):
    """The vendor reported an error, either with an HTTP error status or in the body of a 200 response.

    Each attribute can be passed to the constructor as a keyword argument.

    Attributes:
        status: The HTTP status code, or None if it is unknown.
        code: The vendor-specific error code, or None.
        retry_after: The delay that the vendor requested before a retry, in seconds, or None.
        request_id: The request ID that the vendor assigned, or None.
        body: The response body with secrets redacted, truncated to 32 KiB.
        should_retry: The value of the `x-should-retry` response header, or None if it is absent.
    """

    def __init__(
        self,
        message: str,
        *,
        status: int | None = None,
        code: str | int | None = None,
        retry_after: float | None = None,
        request_id: str | None = None,
        body: str = "",
        should_retry: bool | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.retry_after = retry_after
        self.request_id = request_id
        self.body = body
        self.should_retry = should_retry

    @property
    def summary(self) -> str:
        """The class name, and `status` if it is known. Safe to log."""
        return f"{super().summary} ({self.status})" if self.status else super().summary


class AuthenticationError(APIError):
    """The API key is invalid, or is not authorized to use the model."""


class RateLimitError(APIError):
    """A request or token rate limit was exceeded. A later retry can succeed."""


class QuotaError(APIError):
    """The account has no credit, or has exceeded a spending limit or a daily quota. The provider is not retried."""


class ServerError(APIError):
    """The vendor had an internal error, or is overloaded."""


class BadRequestError(APIError):
    """The vendor rejected the request as invalid, for example with status 400 or 404."""


class ContextLengthError(BadRequestError):
    """The prompt exceeds the context window of the model."""


class ModerationError(BadRequestError):
    """The vendor's content filter blocked the request, or the model refused it."""


class ProtocolError(ChatError):
    """The response is not a valid chat response, or exceeds a size limit.

    Attributes:
        is_format_violation: Whether the response was received successfully but does not satisfy `response_format`.
            Such an error does not count against the circuit breaker.
    """

    is_format_violation = False


class TruncatedError(ProtocolError):
    """The response ended before it was complete."""


class MalformedError(ProtocolError):
    """Part of the response could not be parsed, so output may be missing, or the output violates `response_format`.

    Attributes:
        has_invalid_tool_call: Whether the cause is an invalid tool call that the model generated.
        is_format_unenforced: Whether the response violates a `response_format` that the vendor could not enforce,
            because the request had tools.
    """

    has_invalid_tool_call = False
    is_format_unenforced = False


class AllProvidersFailedError(ChatError):
    """Every provider that a `Router` could use for the call failed or was skipped.

    Attributes:
        errors: One exception for each provider that was tried or skipped.
    """

    def __init__(self, message: str, *, errors: Sequence[ChatError] = ()) -> None:
        super().__init__(message)
        self.errors = tuple(errors)

    @property
    def summary(self) -> str:
        """The class name, and the provider and summary of each exception in `errors`. Safe to log."""
        summaries = ", ".join(f"{error.provider}: {error.summary}" for error in self.errors)
        return f"{super().summary} ({summaries})"
