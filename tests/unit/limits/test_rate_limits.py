"""Tests of `RateLimit`, and of the limits inferred from 429 responses and rate-limit headers."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import sse_chat
from benchmarks.limited_vendor import RateLimitedVendor
from sse_chat import BreakerPolicy, ConfigError, RateLimit, RetryPolicy, Router, StreamAsyncExecutor, Timeouts, Usage
from sse_chat.redis import RedisRateLimit
from sse_chat.testing import Reply, Stall, Wait

from ...support.calls import (
    FAST_RETRY,
    NO_RETRY,
    TEST_TIMEOUT,
    RecordingCallback,
    capture_result,
    run_stream,
    wait_until,
)

SHORT_QUEUE_TIMEOUT = Timeouts(queue=0.1)


@pytest.fixture(params=["memory", "redis"])
def rate_limit_factory(request):
    """Return a factory with the signature of `RateLimit` for the backend `request.param` ("memory" or "redis")."""
    if request.param == "memory":
        return RateLimit
    redis_url = request.getfixturevalue("redis_server").url
    return partial(RedisRateLimit, redis_url, "model")


def is_call_throttled(client, prompt="hi", **options):
    """Call `client.chat` with `prompt` and `options`, and return whether the call exceeded `SHORT_QUEUE_TIMEOUT`.

    Any other error fails the test.
    """
    _, error = capture_result(lambda: client.chat(prompt, timeouts=SHORT_QUEUE_TIMEOUT, **options))
    if error is None:
        return False
    assert type(error) is sse_chat.DeadlineError
    assert error.phase == "queue"
    return True


def test_rate_limit_shared_across_providers_counts_each_attempt(serve, rate_limit_factory):
    server = serve(Reply.error(503), "a")
    rate_limit = rate_limit_factory(3, per=600)
    first_provider = server.provider(rate_limit=rate_limit, retry=FAST_RETRY)
    second_provider = server.provider(rate_limit=rate_limit, retry=FAST_RETRY)
    assert first_provider.chat("hi").content == "a"
    assert run_stream(second_provider)[0].content == "a"
    assert is_call_throttled(first_provider)
    assert is_call_throttled(second_provider)
    assert len(server.requests) == 3


def test_token_limit_after_response_reconciles_reservation_with_reported_usage(serve, rate_limit_factory):
    resume_event = threading.Event()
    server = serve(Reply(Wait(resume_event), "a", usage=Usage(5, 5, 10)), Reply("b", usage=Usage(5, 985, 990)))
    provider = server.provider(rate_limit=rate_limit_factory(tokens=1000, per=600))
    handle = provider.stream_chat("hi", max_tokens=900)
    server.wait_for_request()
    assert is_call_throttled(provider, max_tokens=200)
    resume_event.set()
    handle.result(TEST_TIMEOUT)
    assert not is_call_throttled(provider, max_tokens=200)
    assert is_call_throttled(provider, max_tokens=1)


def test_provider_with_request_above_token_limit_sends_no_request(serve, rate_limit_factory):
    server = serve()
    limited_provider = server.provider(rate_limit=rate_limit_factory(tokens=100))
    for start_call in (limited_provider.chat, limited_provider.stream_chat, Router([limited_provider]).stream):
        with pytest.raises(ConfigError, match="exceeds the rate_limit of 100"):
            start_call("word " * 200)
    assert Router([limited_provider, serve("b").provider()]).chat("hi", max_tokens=101).content == "b"
    assert not server.requests


@pytest.mark.parametrize("algorithm", ["bucket", "window"])
def test_provider_with_configured_rate_limit_receives_no_429_response(serve, rate_limit_factory, algorithm):
    vendor = RateLimitedVendor(10, 10**6, 0.5, algorithm, latency=0)
    provider = serve(vendor).provider(rate_limit=rate_limit_factory(10, per=0.6), retry=NO_RETRY)
    prompts = [str(number) for number in range(25)]
    assert [result.content for result in provider.map(prompts, 4)] == prompts
    assert vendor.rejected_count == 0


@pytest.mark.parametrize(
    "arguments",
    [{}, {"requests": 0}, {"requests": 1.5}, {"tokens": "9"}, {"requests": 1, "per": 0}, {"requests": True}],
)
def test_rate_limit_with_invalid_arguments_raises_config_error(arguments):
    with pytest.raises(ConfigError):
        RateLimit(**arguments)


def test_provider_with_integer_rate_limit_raises_config_error(serve):
    with pytest.raises(ConfigError, match=r"RateLimit\(requests=500\)"):
        serve().provider(rate_limit=500)


@pytest.mark.parametrize("delay_cause", ["rate limit", "backoff", "Retry-After"])
def test_call_during_delay_holds_no_worker_and_is_cancellable(serve, rate_limit_factory, delay_cause):
    replies = {"rate limit": "a", "backoff": Reply.error(503), "Retry-After": Reply.error(429, retry_after=50)}
    server = serve(replies[delay_cause])
    executor = StreamAsyncExecutor(1)
    recorder = RecordingCallback()
    retry_policy = RetryPolicy(backoff=50, max_backoff=50)
    provider = server.provider(executor=executor, retry=retry_policy, rate_limit=rate_limit_factory(1, per=600))
    if delay_cause == "rate limit":
        provider.chat("hi")
    delayed_handle = provider.stream_chat("hi", recorder)
    if delay_cause != "rate limit":
        wait_until(lambda: recorder.event_types == ["retry"])
    assert serve("b").provider(executor=executor).stream_chat("hi").result(TEST_TIMEOUT).content == "b"
    assert delayed_handle.cancel()
    assert delayed_handle.wait(TEST_TIMEOUT)
    assert recorder.terminal_event_type == "cancel"
    assert len(server.requests) == 1
    assert executor.stats().running == 0
    assert executor.stats().queued == 0


def test_executor_shutdown_during_backoff_waits_for_call(serve):
    with StreamAsyncExecutor(1) as executor:
        provider = serve(Reply.error(503), "a").provider(executor=executor, retry=RetryPolicy(backoff=0.2))
        handle = provider.stream_chat("hi")
    assert handle.done()
    assert handle.result().content == "a"


def test_router_with_exhausted_rate_limit_uses_next_provider(serve, rate_limit_factory):
    router = Router([serve("a").provider(rate_limit=rate_limit_factory(2, per=600)), serve("b").provider()])
    for expected_content in ("a", "b"):
        assert router.chat("hi").content == expected_content
        assert run_stream(router)[0].content == expected_content


def test_router_during_long_retry_after_uses_first_provider_with_capacity(serve):
    fallback_provider = serve("b").provider(rate_limit=RateLimit(1, per=0.3))
    router = Router([serve(Reply.error(429, retry_after=50)).provider(), fallback_provider])
    fallback_provider.chat("hi")
    assert router.stream("hi").result(TEST_TIMEOUT).content == "b"


def test_token_limit_after_high_output_ratio_does_not_throttle_long_prompt(serve):
    provider = serve(Reply("a", usage=Usage(8, 400, 408))).provider(rate_limit=RateLimit(tokens=200_000, per=600))
    for _ in range(9):
        assert not is_call_throttled(provider, "hi")
    assert not is_call_throttled(provider, "word " * 10_000)


def test_shared_rate_limit_with_many_small_requests_does_not_starve_large_request(serve, rate_limit_factory):
    server = serve(Reply("a", usage=Usage(5, 45, 50)))
    rate_limit = rate_limit_factory(tokens=1000, per=0.4)
    small_request_provider = server.provider(rate_limit=rate_limit)
    large_request_provider = server.provider(rate_limit=rate_limit)
    stop_event = threading.Event()

    def generate_prompts():
        while not stop_event.is_set():
            yield "hi"

    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: list(small_request_provider.map(generate_prompts(), 4, max_tokens=45)))
        server.wait_for_request(30)
        _, error = capture_result(lambda: large_request_provider.chat("hi", max_tokens=700, timeouts=Timeouts(queue=5)))
        stop_event.set()
    assert error is None


def test_provider_after_429_throttles_only_its_own_calls(serve):
    server = serve(Reply.error(429, retry_after=30), "a")
    provider = server.provider(retry=NO_RETRY)
    _, error = run_stream(provider)
    assert type(error) is sse_chat.RateLimitError
    assert is_call_throttled(provider)
    assert len(server.requests) == 1
    assert not is_call_throttled(server.provider())


@pytest.mark.parametrize(
    "error_reply",
    [
        Reply.error(429, code="insufficient_quota"),
        Reply.error(429, "Request too large for gpt-4o on tokens per min (TPM): Limit 30000, Requested 90000."),
        Reply.error(429, retry_after=5000),
    ],
    ids=["insufficient quota", "request too large", "excessive Retry-After"],
)
def test_provider_after_non_retryable_429_does_not_throttle_other_calls(serve, error_reply):
    server = serve(error_reply, "a")
    provider = server.provider(retry=RetryPolicy(backoff=50, max_backoff=50))
    _, error = run_stream(provider)
    assert isinstance(error, sse_chat.APIError)
    assert not is_call_throttled(provider)
    assert len(server.requests) == 2


@pytest.mark.parametrize(("remaining", "is_throttled"), [(0, True), (90, False)])
def test_provider_with_rate_limit_headers_throttles_next_call_only_if_quota_is_exhausted(
    serve, remaining, is_throttled
):
    headers = {
        "X-RateLimit-Limit-Requests": "100",
        "X-RateLimit-Remaining-Requests": str(remaining),
        "X-RateLimit-Reset-Requests": "100s",
    }
    provider = serve(Reply("a", headers=headers)).provider()
    assert provider.chat("hi").content == "a"
    assert is_call_throttled(provider) is is_throttled


def test_router_after_429_without_retry_after_skips_provider(serve):
    rate_limited_server = serve(Reply.error(429))
    router = Router([rate_limited_server.provider(retry=RetryPolicy(backoff=8)), serve("b").provider()])
    assert [router.chat("hi").content for _ in range(5)] == ["b"] * 5
    assert len(rate_limited_server.requests) == 1


def test_router_with_all_breakers_open_sends_one_request_per_call(serve):
    servers = [serve(Reply.error(503)) for _ in range(2)]
    router = Router(
        [server.provider(retry=FAST_RETRY) for server in servers], breaker=BreakerPolicy(failures=1, cooldown=600)
    )
    _, error = run_stream(router)
    assert error.attempts == 6
    for _ in range(2):
        for call_router in (lambda: router.chat("hi"), lambda: router.stream("hi").result()):
            _, error = capture_result(call_router)
            assert type(error) is sse_chat.AllProvidersFailedError
            assert error.attempts == 1
    assert [len(server.requests) for server in servers] == [5, 5]


def test_router_with_rate_limited_fallback_does_not_retry_provider_with_open_breaker(serve):
    failing_server = serve(Reply.error(503))
    rate_limited_server = serve(Reply.error(429, retry_after=0.3))
    router = Router(
        [failing_server.provider(retry=FAST_RETRY), rate_limited_server.provider(retry=NO_RETRY)],
        breaker=BreakerPolicy(failures=1),
    )
    run_stream(router)
    initial_request_count = len(failing_server.requests)
    _, error = run_stream(router)
    assert error is not None
    assert len(failing_server.requests) <= initial_request_count + 1


def test_redis_rate_limit_during_concurrent_batch_does_not_starve_sequential_caller(serve, redis_server):
    server = serve()
    batch_provider = server.provider(rate_limit=RedisRateLimit(redis_server.url, "m", 8, per=0.4))
    sequential_provider = server.provider(rate_limit=RedisRateLimit(redis_server.url, "m", 8, per=0.4))
    with ThreadPoolExecutor(1) as pool:
        batch_future = pool.submit(lambda: list(batch_provider.map(["batch"] * 56, 16)))
        server.wait_for_request(8)
        for _ in range(10):
            sequential_provider.chat("sequential")
        assert len(server.requests) < 8 + 10 * 4
        assert all(result.content for result in batch_future.result(60))


def test_redis_rate_limit_during_outage_fails_attempt_with_network_error(serve, redis_server):
    server = serve(Reply(Stall()))
    provider = server.provider(rate_limit=RedisRateLimit(redis_server.url, "m", 8))
    redis_server.process.kill()
    redis_server.process.wait()
    _, error = run_stream(provider)
    assert type(error) is sse_chat.NetworkError
    assert Router([provider, serve("b").provider()]).chat("hi").content == "b"
    assert not server.requests


def test_rate_limit_after_reservation_expiry_counts_reported_usage(serve, rate_limit_factory):
    resume_event = threading.Event()
    rate_limit = rate_limit_factory(tokens=1000, per=0.05)
    server = serve(Reply(Wait(resume_event), "a", usage=Usage(5, 1995, 2000)), "b")
    provider = server.provider(rate_limit=rate_limit)
    handle = provider.stream_chat("hi", max_tokens=900)
    server.wait_for_request()
    provider.chat("hi", max_tokens=200)  # blocks until the reservation for max_tokens=900 has expired
    rate_limit.per = 600
    resume_event.set()
    assert handle.result(TEST_TIMEOUT).content == "a"
    assert is_call_throttled(provider)


def test_retry_delayed_by_rate_limit_ends_at_total_timeout(serve):
    server = serve(Reply.error(503), "a")
    provider = server.provider(retry=FAST_RETRY, rate_limit=RateLimit(1, per=600))
    handle = provider.stream_chat("hi", timeouts=Timeouts(total=0.5))
    assert handle.wait(TEST_TIMEOUT)
    _, error = capture_result(handle.result)
    assert error.phase == "total"


@pytest.mark.parametrize("interface_name", ["stream", "chat", "router"])
def test_concurrent_retries_with_persistent_429_responses_end_at_queue_timeout(serve, interface_name):
    call_count = 40
    first_attempt_barrier = threading.Barrier(call_count)
    request_counter = itertools.count()

    def reject_request(request):
        if next(request_counter) < call_count:
            first_attempt_barrier.wait(TEST_TIMEOUT)
        return Reply.error(429, retry_after=0.5)

    server = serve(reject_request)
    provider = server.provider(retry=RetryPolicy(max_retry_after=1, max_backoff=1), timeouts=Timeouts(queue=1))
    client = Router([provider]) if interface_name == "router" else provider

    def call_client():
        if interface_name == "chat":
            return client.chat("hi")
        return client.stream("hi").result()

    with ThreadPoolExecutor(call_count) as pool:
        errors = list(pool.map(lambda _: capture_result(call_client)[1], range(call_count)))
    error_phases = [getattr(error, "phase", None) for error in errors]
    assert error_phases.count("queue") > 30
    assert len(server.requests) < 55


def test_rate_limit_with_unsent_request_refunds_reservation(serve, rate_limit_factory):
    rate_limit = rate_limit_factory(1, per=600)
    provider = serve().provider(rate_limit=rate_limit)
    reservation, _ = rate_limit.reserve_tokens(0)
    assert is_call_throttled(provider)
    rate_limit.reconcile_reservation(reservation, None)
    assert provider.chat("hi", timeouts=Timeouts(queue=TEST_TIMEOUT)).is_whole
