"""Tests of `AdaptiveRateLimiter` and `parse_rate_limit_headers`, with a simulated clock."""

import heapq
import itertools
import math
import random
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest

from benchmarks.limited_vendor import Meter
from sse_chat import RetryPolicy
from sse_chat._limits.adaptive_rate_limiter import ONE_REQUEST, AdaptiveRateLimiter
from sse_chat._limits.rate_limit_headers import RequestCost, parse_rate_limit_headers

RETRY_POLICY = RetryPolicy()
REJECTION_LATENCY = 0.005
"""The latency of a 429 response, in seconds."""
CALLER_COUNT = 32
SKEWED_SERVER_TIME = datetime.now(UTC).replace(microsecond=0) - timedelta(hours=3)


def record_request(limiter, now, call_id=None):
    """Record one request in `limiter` at time `now` for `call_id` (a new call if None), and return its record."""
    if call_id is None:
        call_id = object()
    return limiter.record_request(ONE_REQUEST, now, call_id)


def build_headers(name_template, limit, remaining, reset=None, **extra_headers):
    """Return a dict of rate-limit headers for `limit`, `remaining` and `reset`, merged with `extra_headers`.

    Each header name is `name_template` formatted with the parameter name. None values are omitted.
    """
    fields = {"limit": limit, "remaining": remaining, "reset": reset}
    headers = {name_template.format(field): str(value) for field, value in fields.items() if value is not None}
    return headers | extra_headers


def build_anthropic_headers(unit, limit, remaining):
    """Return Anthropic headers with `limit` and `remaining` for `unit`, and a reset 31 s after the `date` header."""
    reset = (SKEWED_SERVER_TIME + timedelta(seconds=31)).strftime("%Y-%m-%dT%H:%M:%SZ")
    date = format_datetime(SKEWED_SERVER_TIME, usegmt=True)
    return build_headers(f"anthropic-ratelimit-{unit}-{{}}", limit, remaining, reset, date=date)


def simulate_batch(meter, request_count, latency, cost_range=(1, 1), spurious_429_probability=0):
    """Simulate `CALLER_COUNT` callers that send requests until `meter` has accepted `request_count` of them.

    An accepted request takes `latency` seconds. Each request has a random cost in `cost_range`, and is rejected
    regardless of capacity with probability `spurious_429_probability`.

    Returns:
        The fraction of requests that were rejected, and the ratio of the elapsed time to the minimum possible time.
    """
    limiter = AdaptiveRateLimiter()
    rng = random.Random(1)
    start_time = 1.0
    now = start_time
    completed_count = 0
    rejected_count = 0
    accepted_cost = 0
    pending_responses = []  # a heap of (response time, random tiebreaker, request record, is_accepted)
    while completed_count < request_count:
        has_idle_caller = len(pending_responses) < CALLER_COUNT
        has_unsent_request = completed_count + len(pending_responses) < request_count
        delay = limiter.compute_delay(ONE_REQUEST, now) if has_idle_caller and has_unsent_request else math.inf
        if delay <= 1e-9:
            record = record_request(limiter, now)
            cost = rng.randint(*cost_range)
            meter.refill_capacity(now)
            is_accepted = meter.remaining_capacity >= cost and rng.random() >= spurious_429_probability
            if is_accepted:
                meter.remaining_capacity -= cost
                accepted_cost += cost
            response_time = now + (latency if is_accepted else REJECTION_LATENCY)
            heapq.heappush(pending_responses, (response_time, rng.random(), record, is_accepted))
            now += 0.0005
        elif pending_responses and pending_responses[0][0] <= now + delay:
            response_time, _, record, is_accepted = heapq.heappop(pending_responses)
            now = max(now, response_time)
            if is_accepted:
                completed_count += 1
                limiter.record_response(record, 200, {}, now)
            else:
                rejected_count += 1
                limiter.record_response(record, 429, {}, now)
                limiter.record_rate_limit_response(record, 0, RETRY_POLICY, now)
        else:
            now += delay + 1e-6
    min_duration = max(meter.compute_ideal_duration(accepted_cost), request_count * latency / CALLER_COUNT)
    return rejected_count / (request_count + rejected_count), (now - start_time) / min_duration


@pytest.mark.parametrize("algorithm", ["bucket", "window"])
@pytest.mark.parametrize(("limit", "period"), [(20, 1), (200, 2), (300, 3), (100, 10), (60, 60), (500, 60)])
@pytest.mark.parametrize("latency", [0.02, 1])
@pytest.mark.parametrize("cost_range", [(1, 1), (40, 280)])
def test_limiter_without_headers_converges_to_vendor_rate(algorithm, limit, period, latency, cost_range):
    meter = Meter(limit * sum(cost_range) // 2, period, algorithm)
    rejected_fraction, duration_ratio = simulate_batch(meter, 2000, latency, cost_range)
    assert rejected_fraction < 0.1
    assert duration_ratio < 1.5


def test_limiter_with_constant_short_retry_after_increases_delay_up_to_max_backoff():
    limiter = AdaptiveRateLimiter()
    now = 1.0
    pauses = []
    for _ in range(14):
        record = record_request(limiter, now)
        limiter.record_rate_limit_response(record, 0.001, RETRY_POLICY, now + REJECTION_LATENCY)
        pause = round(limiter.compute_delay(ONE_REQUEST, now + REJECTION_LATENCY), 6)
        pauses.append(pause)
        now += REJECTION_LATENCY + pause
    assert pauses == sorted(pauses)
    assert pauses[0] < 0.2
    assert 2 < pauses[-1] <= RETRY_POLICY.max_backoff


@pytest.mark.parametrize("call_ids", [["one"], ["one", "two"]], ids=["one call", "two calls"])
def test_limiter_with_repeated_429_for_same_calls_does_not_escalate_delay(call_ids):
    limiter = AdaptiveRateLimiter()
    for now, call_id in zip(range(1, 60, 4), itertools.cycle(call_ids)):
        record = record_request(limiter, now, call_id)
        limiter.record_rate_limit_response(record, 0, RETRY_POLICY, now + REJECTION_LATENCY)
        assert limiter.compute_delay(ONE_REQUEST, now + REJECTION_LATENCY) < 0.2
    limiter.record_response(record_request(limiter, 90), 200, {}, 90)
    assert limiter.compute_delay(ONE_REQUEST, 90) < 0.2
    assert limiter.is_active == (len(call_ids) > 1)


def test_limiter_with_stale_rate_limit_headers_adds_no_delay():
    limiter = AdaptiveRateLimiter()
    cost = RequestCost(1, 10, 4000)
    headers = build_headers("x-ratelimit-{}-tokens-minute", 100_000, 98_000)
    limiter.record_response(record_request(limiter, 1.0), 200, headers, 1.0)
    for call_id in range(10, 100):
        now = call_id / 2
        assert limiter.compute_delay(cost, now) <= 0
        limiter.record_response(limiter.record_request(cost, now, call_id), 200, {}, now)


def test_limiter_with_spurious_429_responses_maintains_throughput():
    _, duration_ratio = simulate_batch(Meter(10**6, 60, "bucket"), 2000, latency=2, spurious_429_probability=0.05)
    assert duration_ratio < 1.5


def test_limiter_after_one_hour_of_random_429_responses_recovers_within_time_limit():
    limiter = AdaptiveRateLimiter()
    rng = random.Random(1)
    overload_end_time = 3600
    now = 1.0
    response_times = []
    while now < overload_end_time + 400:
        while (delay := limiter.compute_delay(ONE_REQUEST, now)) > 0:
            now += delay + 1e-6
        record = record_request(limiter, now)
        status = 429 if now < overload_end_time and rng.random() < 0.5 else 200
        now += 0.05
        response_times.append(now)
        limiter.record_response(record, status, {}, now)
        if status == 429:
            limiter.record_rate_limit_response(record, 0, RETRY_POLICY, now)
    assert not limiter.is_active
    assert max(later - earlier for earlier, later in itertools.pairwise(response_times)) < 9


def test_limiter_after_concurrent_429_responses_applies_single_short_backoff():
    limiter = AdaptiveRateLimiter()
    records = [record_request(limiter, 1.0) for _ in range(50)]
    for record in records:
        limiter.record_rate_limit_response(record, 0, RETRY_POLICY, 1.01)
    assert 0 < limiter.compute_delay(ONE_REQUEST, 1.01) < 0.2


@pytest.mark.parametrize(("success_count", "idle_seconds"), [(3, 200), (2000, 0)])
def test_limiter_after_period_without_429_deactivates(success_count, idle_seconds):
    limiter = AdaptiveRateLimiter()
    records = [record_request(limiter, 1.0) for _ in range(5)]
    for record in records:
        limiter.record_rate_limit_response(record, 0, RETRY_POLICY, 1.01)
    now = 2.0
    for _ in range(success_count):
        now += max(0.0, limiter.compute_delay(ONE_REQUEST, now))
        limiter.record_response(record_request(limiter, now), 200, {}, now)
    assert 2.1 < now < 20
    assert limiter.compute_delay(ONE_REQUEST, now + idle_seconds) <= 0
    assert not limiter.is_active


@pytest.mark.parametrize(
    ("headers", "expected_statuses"),
    [
        (build_headers("x-ratelimit-{}-requests", 5000, 4999, "12ms"), [("requests", 0.012)]),
        (build_headers("x-ratelimit-{}-tokens", 9000, 10, "1m2.5s"), [("tokens", 62.5)]),
        (build_headers("x-ratelimit-{}-requests", 250, 0, "7"), [("requests", 7)]),
        (build_headers("x-ratelimit-{}-req-minute", 100, 50), [("requests", 30)]),
        (build_headers("x-ratelimit-{}-tokens-minute", 1000, 5, "11.5"), [("tokens", 11.5)]),
        (build_headers("x-ratelimit-{}-requests-day", 1000, 5, "33011.38"), [("requests", 0)]),
        (build_headers("x-ratelimit-{}-requests", 14400, 3, "23h59m1s"), [("requests", 0)]),
        (build_headers("x-tokenlimit-{}", 10, 5, 1), [("tokens", 1)]),
        (build_anthropic_headers("requests", 50, 1), [("requests", 30)]),
        (build_anthropic_headers("input-tokens", 9000, 1000), [("input_tokens", 30)]),
        (build_anthropic_headers("output-tokens", 9000, 0), []),
        (build_headers("x-ratelimit-{}-requests", 0, 0), []),
        (build_headers("x-ratelimit-{}-requests", -1, -1), []),
        (build_headers("x-ratelimit-{}-requests", "nan", 1), []),
        (build_headers("x-ratelimit-{}-requests", 5, 9), []),
        (build_headers("x-ratelimit-{}-requests", None, 1), []),
    ],
)
def test_parse_rate_limit_headers_with_valid_limits_returns_unit_and_reset_time(headers, expected_statuses):
    statuses = parse_rate_limit_headers(headers, 0).values()
    assert [(status.unit, pytest.approx(status.reset_seconds)) for status in statuses] == expected_statuses


@pytest.mark.parametrize("reset", ["nan", "inf", "-5", "1e400", "soon", "9999-99-99T00", "1" * 400])
def test_limiter_with_invalid_reset_header_adds_no_delay(reset):
    limiter = AdaptiveRateLimiter()
    headers = build_headers("x-ratelimit-{}-requests", 9, 0, reset)
    limiter.record_response(record_request(limiter, 1.0), 200, headers, 1.0)
    assert limiter.compute_delay(ONE_REQUEST, 1.0) <= 0


@pytest.mark.parametrize(("remaining", "is_delayed"), [(90_000, False), (50_000, False), (900, True), (0, True)])
def test_limiter_with_low_remaining_quota_delays_request(remaining, is_delayed):
    limiter = AdaptiveRateLimiter()
    headers = build_headers("x-ratelimit-{}-tokens", 100_000, remaining, "40s")
    limiter.record_response(record_request(limiter, 1.0), 200, headers, 1.0)
    delay = limiter.compute_delay(RequestCost(1, 400, 800), 1.0)
    assert (delay > 0) is is_delayed


def test_limiter_with_request_above_total_token_limit_adds_no_delay():
    limiter = AdaptiveRateLimiter()
    headers = build_headers("x-ratelimit-{}-tokens", 1000, 900, "40s")
    limiter.record_response(record_request(limiter, 1.0), 200, headers, 1.0)
    assert limiter.compute_delay(RequestCost(1, 400, 1001), 1.0) <= 0
    assert limiter.compute_delay(RequestCost(1, 400, 1000), 1.0) > 0
