"""The decision that follows an attempt: retry the provider, fail over to another one, or finish the call."""

from dataclasses import dataclass
from enum import Enum, auto

from .._types.exceptions import APIError, ChatError
from .._types.settings import RetryPolicy
from .error_policy import get_error_policy


class RetryAction(Enum):
    RETRY = auto()
    """The provider may be tried again after a delay. A router first tries any provider that needs no delay."""
    FAIL_OVER = auto()
    """The provider is exhausted, but another one may be tried."""
    FINISH = auto()
    """The attempt's result or exception ends the call."""


@dataclass(frozen=True, slots=True, kw_only=True)
class AttemptFacts:
    """The properties of a finished attempt that `decide_retry` reads."""

    exception: BaseException | None
    """The exception that ended the attempt, or None if it succeeded."""
    counted_attempt_count: int = 1
    """The number of attempts at this provider, including this one, that count against `RetryPolicy.attempts`."""
    is_empty_response: bool = False
    has_recovery: bool = False
    """Whether a recovery strategy produced a different request, which may avoid the exception."""
    is_uncounted_429: bool = False
    """Whether `exception` is a 429 in a batch that does not count against `RetryPolicy.attempts`."""
    uncounted_429_count: int = 0
    """The number of uncounted 429s before this attempt."""


@dataclass(frozen=True, slots=True)
class RetryDecision:
    action: RetryAction
    min_delay: float = 0
    """For `RETRY`, the delay in seconds that the vendor requested."""
    backoff_step: int | None = None
    """For `RETRY`, the argument for `RetryPolicy.compute_backoff`, or None if no backoff applies."""

    def compute_delay(self, policy: RetryPolicy) -> float:
        """Return the seconds before the retry: the larger of `min_delay` and any jittered backoff from `policy`."""
        if self.backoff_step is None:
            return self.min_delay
        return max(self.min_delay, policy.compute_backoff(self.backoff_step))


_FINISH = RetryDecision(RetryAction.FINISH)
_FAIL_OVER = RetryDecision(RetryAction.FAIL_OVER)


def decide_retry(facts: AttemptFacts, policy: RetryPolicy) -> RetryDecision:
    """Return the `RetryDecision` (retry, fail over or finish) for the attempt in `facts` under `policy`.

    This is a pure function, which reads no clock and no shared state.
    """
    error = facts.exception
    if error is None:
        return _FAIL_OVER if facts.is_empty_response else _FINISH
    if not isinstance(error, ChatError):
        return _FINISH
    if not facts.has_recovery:
        error_policy = get_error_policy(error)
        if not error_policy.should_fail_over:
            return _FINISH
        if not error_policy.should_retry:
            return _FAIL_OVER

    retry_after = error.retry_after if isinstance(error, APIError) and error.retry_after else 0
    if retry_after > policy.max_retry_after:
        return _FAIL_OVER
    if facts.is_uncounted_429:
        return RetryDecision(RetryAction.RETRY, retry_after, backoff_step=facts.uncounted_429_count)
    if facts.counted_attempt_count >= policy.attempts:
        return _FAIL_OVER
    if facts.has_recovery:
        return RetryDecision(RetryAction.RETRY)
    if retry_after and facts.counted_attempt_count == 1:
        return RetryDecision(RetryAction.RETRY, retry_after)
    return RetryDecision(RetryAction.RETRY, retry_after, backoff_step=facts.counted_attempt_count)
