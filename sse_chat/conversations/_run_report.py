"""The facts about a run that a browser receives: who responded, how fast, and why an attempt failed."""

import math
from collections.abc import Callable

from .._concurrency.log import log
from .._framing.lenient_json import replace_unpaired_surrogates
from .._types.exceptions import AllProvidersFailedError, APIError, ChatError, StreamCancelled
from .._types.output import Json
from .._types.results import Attempt, ChatResult

type ErrorDescriber = Callable[[ChatError], str | None]


def get_responding_model(result: ChatResult) -> Json | None:
    """Return the `provider` and the `model` of `result`, or None if no model produced output."""
    has_output = bool(result.messages or result.thinking)
    return {"provider": result.provider, "model": result.model} if has_output and result.model else None


def build_run_report(result: ChatResult, error: ChatError | None, describe_error: ErrorDescriber | None) -> Json:
    """Return `Response.last_run` for a run that ended with `result` and `error`.

    Every key is always present, because `useChat` merges the metadata of a continuation into the earlier metadata.
    """
    failure = None if isinstance(error, StreamCancelled) else error
    return {
        "finish_reason": result.finish_reason,
        "first_token_seconds": result.stats.first_token,
        "tokens_per_second": result.stats.tokens_per_second,
        "duration_seconds": result.stats.total,
        "error_type": type(failure).__name__ if failure else None,
        "error_text": _get_error_text(failure, describe_error) if failure and describe_error else None,
        "retry_after_seconds": _find_retry_after(failure) if failure else None,
    }


def build_retry_report(attempt: Attempt) -> Json:
    """Return the data of the transient chunk which announces that another attempt follows `attempt`."""
    return {"errorType": type(attempt.error).__name__ if attempt.error else None, "delaySeconds": attempt.wait or 0}


def list_provider_errors(error: ChatError) -> list[ChatError]:
    """Return the error of each provider if `error` comes from a router, and otherwise only `error`."""
    return list(error.errors) if isinstance(error, AllProvidersFailedError) else [error]


def _get_error_text(error: ChatError, describe_error: ErrorDescriber) -> str | None:
    try:
        text = describe_error(error)
    except Exception:  # the run's final state must still be stored
        log.exception("describe_error raised an exception")
        return None
    return replace_unpaired_surrogates(str(text)) if text else None


def _find_retry_after(error: ChatError) -> int | None:
    """Return the shortest delay in seconds that a vendor requested in `error`, or None."""
    delays = [cause.retry_after for cause in list_provider_errors(error) if isinstance(cause, APIError)]
    return min((math.ceil(delay) for delay in delays if delay), default=None)
