"""Selection of the error to raise when every provider of a routed call has failed or was skipped."""

from http import HTTPStatus

from .._types.exceptions import (
    AllProvidersFailedError,
    BadRequestError,
    BusyError,
    ChatError,
    ConfigError,
    MalformedError,
    ProtocolError,
)
from .._types.results import ChatResult
from .candidate import Candidate
from .route import Route


def find_common_error(route: Route) -> tuple[Candidate, ChatError] | None:
    """Return a `(candidate, error)` pair from `route` whose error replaces `AllProvidersFailedError`, or None.

    If every error is a `BadRequestError` or a `ConfigError`, select the first error whose exact type is
    `BadRequestError` and whose `status` is not 404. If every error reports an invalid tool call or a format violation,
    select the last error.
    """
    failures = [(candidate, candidate.error) for candidate in route.candidates if candidate.error]
    if all(isinstance(error, BadRequestError | ConfigError) for _, error in failures):
        for candidate, error in failures:
            if type(error) is BadRequestError and error.status != HTTPStatus.NOT_FOUND:
                return candidate, error
        return None
    if all(_is_invalid_output(error) for _, error in failures):
        return failures[-1]
    return None


def _is_invalid_output(error: ChatError) -> bool:
    if isinstance(error, MalformedError) and error.has_invalid_tool_call:
        return True
    return isinstance(error, ProtocolError) and error.is_format_violation


def build_all_failed_error(route: Route) -> AllProvidersFailedError:
    errors = [_get_candidate_error(candidate, route) for candidate in route.candidates]
    details = "; ".join(f"{error.provider}: {type(error).__name__}: {error!s:.300}" for error in errors)
    return AllProvidersFailedError(f"All providers failed. {details}", errors=errors)


def _get_candidate_error(candidate: Candidate, route: Route) -> ChatError:
    """Return `candidate.error`, or if that is None, a `BusyError` with the reason that `route` skipped `candidate`."""
    error = candidate.error or BusyError(f"Skipped because {_describe_skip_reason(candidate, route)}")
    if error.provider:
        return error
    return error.attach_result(ChatResult(provider=candidate.provider.name))


def _describe_skip_reason(candidate: Candidate, route: Route) -> str:
    if candidate.is_exhausted and not route.are_all_breakers_open:
        return "the provider's Timeouts.total had expired"
    if candidate.breaker and not candidate.is_breaker_ready:
        return f"the provider's circuit breaker is open, after {candidate.breaker.last_error_summary}"
    return "the provider is at its concurrency or rate limit"
