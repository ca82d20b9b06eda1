"""The mapping from an error to the decisions about retry, failover and the circuit breaker."""

import math
from http import HTTPStatus
from typing import NamedTuple

from .._protocols.request_errors import is_request_specific
from .._types import exceptions as errors
from .._types.exceptions import ChatError
from .._types.settings import Timeouts


class ErrorPolicy(NamedTuple):
    """The retry, failover and circuit-breaker decisions for one class of error."""

    should_retry: bool
    """Whether the same provider may be tried again."""
    should_fail_over: bool
    """Whether a router may try its next provider."""
    is_provider_failure: bool
    """Whether the error counts against the provider's circuit breaker."""


_TRANSIENT_FAILURE = ErrorPolicy(should_retry=True, should_fail_over=True, is_provider_failure=True)
_THROTTLED = ErrorPolicy(should_retry=True, should_fail_over=True, is_provider_failure=False)
_INVALID_OUTPUT = ErrorPolicy(should_retry=True, should_fail_over=True, is_provider_failure=False)
_PERSISTENT_FAILURE = ErrorPolicy(should_retry=False, should_fail_over=True, is_provider_failure=True)
_FAILOVER_ONLY = ErrorPolicy(should_retry=False, should_fail_over=True, is_provider_failure=False)
_FATAL = ErrorPolicy(should_retry=False, should_fail_over=False, is_provider_failure=False)


def get_error_policy(error: ChatError) -> ErrorPolicy:
    """Return the policy for `error`. A vendor's `x-should-retry` header overrides `should_retry`."""
    policy = _get_default_policy(error)
    if isinstance(error, errors.APIError) and error.should_retry is not None:
        return policy._replace(should_retry=error.should_retry)
    return policy


def is_caused_by_credential(error: ChatError) -> bool:
    """Return whether `error` is credential-specific: `AuthenticationError`, `QuotaError` or HTTP 404.

    Vendors send a 404 for a model that an API key cannot use.
    """
    if isinstance(error, errors.AuthenticationError | errors.QuotaError):
        return True
    return isinstance(error, errors.BadRequestError) and error.status == HTTPStatus.NOT_FOUND


def is_caused_by_call_timeout(error: ChatError, call_timeouts: Timeouts | None, provider_timeouts: Timeouts) -> bool:
    """Return whether `error` is a `DeadlineError` caused by a per-call timeout that is shorter than the provider's.

    The field named by `error.phase` is compared between `call_timeouts` and `provider_timeouts`.
    """
    if call_timeouts is None or not isinstance(error, errors.DeadlineError):
        return False
    call_timeout: float = getattr(call_timeouts, error.phase, None) or math.inf
    provider_timeout: float = getattr(provider_timeouts, error.phase, None) or math.inf
    return call_timeout < provider_timeout


def _get_default_policy(error: ChatError) -> ErrorPolicy:
    match error:
        case errors.ProtocolError(is_format_violation=True):
            return _FAILOVER_ONLY
        case errors.MalformedError(has_invalid_tool_call=True):
            return _INVALID_OUTPUT
        case errors.ServerError() if is_request_specific(error):
            return _INVALID_OUTPUT
        case errors.NetworkError() | errors.ServerError() | errors.TruncatedError() | errors.MalformedError():
            return _TRANSIENT_FAILURE
        case errors.DeadlineError(phase="connect" | "idle"):
            return _TRANSIENT_FAILURE
        case errors.RateLimitError() | errors.BadRequestError(status=HTTPStatus.CONFLICT):
            return _THROTTLED
        case errors.ContextLengthError() | errors.ModerationError():
            return _FAILOVER_ONLY
        case errors.BusyError() | errors.ClosedError() | errors.ConfigError():
            return _FAILOVER_ONLY
        case errors.BadRequestError() if error.status != HTTPStatus.NOT_FOUND or is_request_specific(error):
            # Vendors accept different requests, and some report an unsupported region as a bad request.
            return _FAILOVER_ONLY
        case errors.APIError() | errors.ProtocolError() | errors.DeadlineError(phase="first_token"):
            return _PERSISTENT_FAILURE
    return _FATAL
