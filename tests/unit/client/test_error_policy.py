"""Tests of the retry, failover and circuit-breaker policy for each error, as documented in docs/errors.md."""

import pytest

import sse_chat
from sse_chat import RetryPolicy, Router, StreamAsyncExecutor, Timeouts
from sse_chat.testing import Cut, Reply, Stall

from ...support.calls import DONE_EVENT, TEST_TIMEOUT, build_raw_reply, run_stream
from ...support.network import reserve_closed_url

SINGLE_RETRY = RetryPolicy(attempts=2, backoff=0.001)
# Each value is (reply, attempt count without a router, failure count of the circuit breaker).
ERROR_CASES = {
    "connection reset": (build_raw_reply(Cut(reset=True)), 2, 1),
    "408": (Reply.error(408), 2, 1),
    "5xx": (Reply.error(502), 2, 1),
    "truncated": (build_raw_reply(""), 2, 1),
    "429": (Reply.error(429), 2, 0),
    "first-token timeout": (Reply(Stall()), 1, 1),
    "html body": (build_raw_reply("<html>"), 1, 1),
    "end marker only": (build_raw_reply(DONE_EVENT), 1, 1),
    "401": (Reply.error(401), 1, 1),
    "403": (Reply.error(403), 1, 1),
    "404": (Reply.error(404), 1, 1),
    "insufficient quota": (Reply.error(429, code="insufficient_quota"), 1, 1),
    "context length exceeded": (Reply.error(400, code="context_length_exceeded"), 1, 0),
    "moderation": (Reply.error(400, code="content_filter"), 1, 0),
    "empty stop": (Reply(), 1, 0),
    "empty content_filter": (Reply(finish_reason="content_filter"), 1, 0),
    "409": (Reply.error(409), 2, 0),
    "other 4xx": (Reply.error(422), 1, 0),
}


@pytest.mark.parametrize(
    ("reply", "expected_attempt_count", "expected_failure_count"), ERROR_CASES.values(), ids=ERROR_CASES
)
def test_client_on_error_before_output_applies_retry_and_breaker_policy(
    serve, reply, expected_attempt_count, expected_failure_count
):
    server = serve(reply)

    def create_failing_provider():
        return server.provider(name="first", retry=SINGLE_RETRY, timeouts=Timeouts(first_token=0.3))

    result, _ = run_stream(create_failing_provider())
    assert len(result.stats.attempts) == expected_attempt_count

    router = Router([create_failing_provider(), serve("b").provider(name="second")])
    result, error = run_stream(router)
    assert error is None
    assert result.content == "b"
    assert result.provider == "second"
    assert len(result.stats.attempts) == 2
    assert router.health()["first"].failures == expected_failure_count


def test_router_with_all_providers_rejecting_request_raises_bad_request_error(serve):
    def create_router(*statuses):
        return Router(
            [serve(Reply.error(status)).provider(name=f"p{status}", retry=SINGLE_RETRY) for status in statuses]
        )

    _, error = run_stream(create_router(400, 422))
    assert type(error) is sse_chat.BadRequestError
    assert error.status == 400
    assert error.attempts == 2
    _, error = run_stream(create_router(400, 500))
    assert type(error) is sse_chat.AllProvidersFailedError


@pytest.mark.parametrize("phrase", ["insufficient balance", "Invalid API key", "your credit balance is too low"])
@pytest.mark.parametrize(
    "message_template", ["{}", "Bad input near '{}'", "The content of your last message is not valid: {}"]
)
def test_breaker_after_error_message_echoing_prompt_does_not_open(serve, phrase, message_template):
    router = Router([serve(Reply.error(400, message_template.format(phrase))).provider(name="only")])
    for _ in range(4):
        with pytest.raises(sse_chat.BadRequestError):
            router.chat(f"What does {phrase.upper()} mean?")
    health = router.health()["only"]
    assert health.state == "closed"
    assert health.failures == 0


def test_router_on_refused_connection_fails_over_and_records_breaker_failure(serve):
    with reserve_closed_url() as url:
        router = Router([serve().provider(name="first", base_url=url), serve("b").provider()])
        assert router.chat("hi").content == "b"
        assert router.health()["first"].failures == 1


def test_router_after_429_starts_cooldown_for_retry_after_duration(serve):
    rate_limited_server = serve(Reply.error(429, retry_after=40))
    router = Router([rate_limited_server.provider(name="first"), serve("b").provider()])
    assert [router.chat("hi").content for _ in range(3)] == ["b"] * 3
    assert len(rate_limited_server.requests) == 1
    health = router.health()["first"]
    assert health.state == "open"
    assert health.failures == 0
    assert 20 < health.retry_in <= 40


def test_router_without_remaining_candidate_returns_empty_response(serve):
    result = Router([serve(Reply()).provider(name="empty"), serve(Reply.error(401)).provider()]).chat("hi")
    assert result.content == ""
    assert result.finish_reason == "stop"
    assert result.provider == "empty"


def test_router_with_provider_at_concurrency_limit_uses_next_provider(serve):
    with Router([serve(Reply(Stall())).provider(name="first", max_concurrency=1), serve("b").provider()]) as router:
        router.stream_chat("hi")
        assert run_stream(router)[0].content == "b"
        assert router.chat("hi").content == "b"
        assert router.health()["first"].failures == 0


def test_router_on_local_error_does_not_fail_over(serve):
    primary_server = serve(Reply("a", Stall()))
    fallback_server = serve("b")
    router = Router(
        [primary_server.provider(name="first"), fallback_server.provider()], executor=StreamAsyncExecutor(1, 1)
    )
    _, error = run_stream(router, lambda text: 1 / 0)
    assert type(error) is sse_chat.CallbackError
    running_handle = router.stream_chat("hi")
    queued_handle = router.stream_chat("hi", timeouts=Timeouts(queue=0.2))
    with pytest.raises(sse_chat.BusyError):
        router.stream_chat("hi")
    with pytest.raises(sse_chat.DeadlineError):
        queued_handle.result(TEST_TIMEOUT)
    assert running_handle.cancel()
    assert running_handle.wait(TEST_TIMEOUT)
    assert fallback_server.requests == []
    assert router.health()["first"].failures == 0
