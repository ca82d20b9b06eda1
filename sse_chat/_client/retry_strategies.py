"""The tenacity loop that repeats attempts. This is the only module that imports tenacity."""

from collections.abc import Callable
from typing import NamedTuple, override

import tenacity
from tenacity.stop import stop_base
from tenacity.wait import wait_base


class NextStep(NamedTuple):
    """The return value of one iteration, and the only input of the tenacity retry, stop and wait strategies."""

    is_finished: bool
    """Whether the last attempt ends the call."""
    delay: float | None = None
    """The seconds until the next attempt, or None if no provider remains."""


def _get_next_step(retry_state: tenacity.RetryCallState) -> NextStep:
    """Return the `NextStep` in `retry_state.outcome`, or re-raise the exception that the iteration raised."""
    assert retry_state.outcome is not None
    next_step: NextStep = retry_state.outcome.result()
    return next_step


class _RetryUnlessFinished(tenacity.retry_base):
    @override
    def __call__(self, retry_state: tenacity.RetryCallState) -> bool:
        return not _get_next_step(retry_state).is_finished


class _StopWhenExhausted(stop_base):
    @override
    def __call__(self, retry_state: tenacity.RetryCallState) -> bool:
        return _get_next_step(retry_state).delay is None


class _WaitForNextAttempt(wait_base):
    @override
    def __call__(self, retry_state: tenacity.RetryCallState) -> float:
        return _get_next_step(retry_state).delay or 0.0


def repeat_attempts(run_iteration: Callable[[], NextStep], sleep: Callable[[float], None]) -> NextStep:
    """Call `run_iteration` until the call is finished or no provider remains, and return its last return value.

    `sleep` receives the delay before each further iteration. An exception from either function propagates.
    """
    retrying = tenacity.Retrying(
        retry=_RetryUnlessFinished(),
        stop=_StopWhenExhausted(),
        wait=_WaitForNextAttempt(),
        sleep=sleep,
        retry_error_callback=_get_next_step,
    )
    try:
        return retrying(run_iteration)
    finally:
        del retrying.sleep  # `retrying` is in a reference cycle, which must not keep the caller's request in memory
