"""Tests of `decide_retry` and `RetryDecision.compute_delay` against tables of expected results."""

import pytest

from sse_chat import (
    AuthenticationError,
    BadRequestError,
    CallbackError,
    DeadlineError,
    RateLimitError,
    RetryPolicy,
    ServerError,
    StreamCancelled,
)
from sse_chat._client.retry_decision import AttemptFacts, RetryAction, RetryDecision, decide_retry

POLICY = RetryPolicy(attempts=3, backoff=1, max_backoff=8, max_retry_after=60)
FINISH = RetryDecision(RetryAction.FINISH)
FAIL_OVER = RetryDecision(RetryAction.FAIL_OVER)


def build_retry(min_delay=0, backoff_step=None):
    return RetryDecision(RetryAction.RETRY, min_delay, backoff_step)


DECISIONS = {
    "success": (None, {}, FINISH),
    "empty response": (None, {"is_empty_response": True}, FAIL_OVER),
    "exception from a hook": (KeyError("name"), {}, FINISH),
    "keyboard interrupt": (KeyboardInterrupt(), {}, FINISH),
    "cancellation": (StreamCancelled(), {}, FINISH),
    "callback error": (CallbackError(), {}, FINISH),
    "total timeout": (DeadlineError("", phase="total"), {}, FINISH),
    "first-token timeout": (DeadlineError("", phase="first_token"), {}, FAIL_OVER),
    "invalid key": (AuthenticationError(""), {}, FAIL_OVER),
    "first server error": (ServerError(""), {}, build_retry(backoff_step=1)),
    "second server error": (ServerError(""), {"counted_attempt_count": 2}, build_retry(backoff_step=2)),
    "last server error": (ServerError(""), {"counted_attempt_count": 3}, FAIL_OVER),
    "x-should-retry false": (ServerError("", should_retry=False), {}, FAIL_OVER),
    "x-should-retry true": (BadRequestError("", should_retry=True), {}, build_retry(backoff_step=1)),
    "bad request": (BadRequestError(""), {}, FAIL_OVER),
    "recovered request": (BadRequestError(""), {"has_recovery": True}, build_retry()),
    "recovery after last attempt": (BadRequestError(""), {"has_recovery": True, "counted_attempt_count": 3}, FAIL_OVER),
    "first Retry-After": (RateLimitError("", retry_after=0.1), {}, build_retry(0.1)),
    "second Retry-After": (RateLimitError("", retry_after=0.1), {"counted_attempt_count": 2}, build_retry(0.1, 2)),
    "Retry-After at limit": (RateLimitError("", retry_after=60), {}, build_retry(60)),
    "Retry-After above limit": (RateLimitError("", retry_after=61), {"is_uncounted_429": True}, FAIL_OVER),
    "429 in batch": (
        RateLimitError(""),
        {"is_uncounted_429": True, "uncounted_429_count": 5, "counted_attempt_count": 3},
        build_retry(backoff_step=5),
    ),
}


@pytest.mark.parametrize(("exception", "fields", "expected"), DECISIONS.values(), ids=DECISIONS)
def test_decide_retry_with_attempt_facts_matches_decision_table(exception, fields, expected):
    assert decide_retry(AttemptFacts(exception=exception, **fields), POLICY) == expected


@pytest.mark.parametrize(
    ("decision", "minimum", "maximum"),
    [(build_retry(), 0, 0), (build_retry(0.1), 0.1, 0.1), (build_retry(0.1, 2), 1.5, 2), (build_retry(5, 2), 5, 5)],
)
def test_compute_delay_with_retry_after_and_backoff_returns_maximum(decision, minimum, maximum):
    assert minimum <= decision.compute_delay(POLICY) <= maximum
