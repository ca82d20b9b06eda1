"""A rate limiter that learns a vendor's limit from 429 responses and rate-limit headers.

    unlimited ──(429)──> paused ──(probe accepted)──> paced ──(rate has grown 20x, or 120 s without delay)──> unlimited
                          ^ └─(probe rejected: longer pause)  │
                          └───────────────(429)───────────────┘

After a pause, a single request (the probe) is sent. Pacing starts slightly below the rate that the vendor recently
accepted, and the rate then grows, slowly at first. One or two isolated 429s cause only the pause: an overloaded vendor
sends them at any request rate, so reducing the rate for each would drive it to zero.
"""

import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from http import HTTPStatus

from .._types.settings import RetryPolicy
from .rate_limit_headers import ZERO_COST, RateLimitStatus, RequestCost, parse_rate_limit_headers

ONE_REQUEST = RequestCost(1, 0, 0)

# When pacing starts: more than _TOLERATED_429_COUNT of the last _SAMPLE_SIZE requests were rejected.
_TOLERATED_429_COUNT = 2
_SAMPLE_SIZE = 10

# The rate at which pacing starts, as a fraction of the accepted rate. That is measured over the longest of three
# windows: a multiple of the pause (a long pause indicates a long limit period), a multiple of the request interval,
# and a minimum.
_INITIAL_RATE_FRACTION = 0.85
_WINDOW_PAUSE_MULTIPLIER = 20
_WINDOW_INTERVAL_MULTIPLIER = 60
_MIN_WINDOW_SECONDS = 2

# A slowdown sets the request interval to at most twice its previous value, with that bound clamped to this range.
_MIN_INTERVAL_BOUND_SECONDS = 0.1
_MAX_INTERVAL_BOUND_SECONDS = 6.0

_RATE_DOUBLING_POINT = 100
"""The number of requests or seconds, whichever is reached first, after which the paced rate has doubled."""
_MAX_RATE_MULTIPLIER = 20
"""The growth factor of the paced rate above which pacing ends."""
_PACING_IDLE_TIMEOUT = 120.0
"""The seconds without a delayed or rejected request after which pacing ends."""
_MAX_CATCH_UP_SECONDS = 0.05
"""The maximum seconds by which the pacing schedule may lag behind the current time.

Requests are sent without an interval until that lag is eliminated.
"""

# The length of a pause. It grows by one factor for each further call that is rejected. At a high rate the factor is
# smaller, because an overlong pause then costs more than another 429.
_BACKOFF_TO_PAUSE_RATIO = 5
_MIN_PAUSE_SECONDS = 0.01
_MIN_PAUSE_CAP_SECONDS = 1
_LOW_RATE_PAUSE_GROWTH = 2
_HIGH_RATE_PAUSE_GROWTH = 1.5
_HIGH_RATE_INTERVAL_SECONDS = 0.05
_MAX_REJECTED_CALL_IDS = 30

# The probe timeout, which is derived from the latency of the last 429.
_PROBE_LATENCY_MULTIPLIER = 3
_PROBE_MARGIN_SECONDS = 0.1
_MAX_PROBE_TIMEOUT = 1.0


@dataclass(slots=True)
class RequestRecord:
    """One request in the history of an `AdaptiveRateLimiter`."""

    sent_at: float
    call_id: object
    cumulative_cost: RequestCost | None = None
    """The cost of all counted requests up to and including this one. None if the limiter was inactive."""
    is_rejected: bool = False
    is_unsent: bool = False


class AdaptiveRateLimiter:
    """The learned rate limit of one provider and credential. All times are on the monotonic clock.

    The caller must hold a lock, except to call `record_request` while `is_active` is False.
    """

    def __init__(self, history_size: int = 4096) -> None:
        self.is_active = False
        """Whether a request can be delayed. While False, callers may skip `compute_delay`."""
        self.blocked_until = -math.inf
        """The time at which the latest delay from `compute_delay` ends. `Limiter` sets this attribute."""
        self.recovery_count = 0
        """The number of pauses that have ended with an accepted probe."""
        self._history: deque[RequestRecord] = deque(maxlen=history_size)
        self._last_sent_at = 0.0
        self._cumulative_cost = ZERO_COST

        # Limits reported by response headers.
        self.header_statuses: dict[str, RateLimitStatus] = {}
        self._header_request_sent_at = 0.0  # when the request that returned `header_statuses` was sent
        self._quota_refills_gradually = True  # assumed until the assumption has caused a 429
        self._headers_explain_429 = False  # if True, following the headers will prevent the next 429

        # The pause.
        self._is_paused = False
        self._paused_at = -math.inf
        self._paused_until = -math.inf
        self._last_rejected_at = -math.inf
        self._rejected_call_ids: set[object] = set()  # the calls that were rejected in the current pause
        self._probe: RequestRecord | None = None
        # A 429 arrives quickly, but a non-streaming response may take much longer. So a probe counts as accepted if
        # it has not been rejected within this many seconds.
        self._probe_timeout = 0.0

        # Pacing.
        self._base_rate = 0.0  # requests per second at the last slowdown, or 0 if requests are not paced
        self._next_send_time = 0.0
        self._pacing_started_at = -math.inf
        self._last_delayed_at = -math.inf
        self._last_slowdown_at = 0.0
        self._requests_since_slowdown = 0

    @property
    def rejection_duration(self) -> float:
        """The seconds for which the vendor has rejected every request, or 0 if the limiter is not paused."""
        return self._last_rejected_at - self._paused_at if self._is_paused else 0

    def compute_delay(self, cost: RequestCost, now: float) -> float:
        """Return the seconds to wait from `now` before sending a request whose estimated quota usage is `cost`.

        Zero or less means no wait. This method first ends the pause or the pacing if either has expired at `now`.
        """
        if self._probe and now >= self._probe.sent_at + self._probe_timeout:
            self._end_pause(self._probe)
        if self._is_paused:
            # The pause overrides `header_statuses`, which the response to the probe will refresh.
            if self._probe:
                return self._probe.sent_at + self._probe_timeout - now
            return self._paused_until - now
        if not self._base_rate or self._should_end_pacing(now):
            self._base_rate = 0.0
            self._next_send_time = 0.0
            self.is_active = bool(self.header_statuses)
        elif self._next_send_time > now:
            self._last_delayed_at = now
        delay = self._next_send_time - now
        for status in self.header_statuses.values():
            header_delay = status.compute_delay(
                cost, self._cumulative_cost, self._last_sent_at, now, refills_gradually=self._quota_refills_gradually
            )
            delay = max(delay, header_delay)
        return delay

    def record_request(self, cost: RequestCost, now: float, call_id: object) -> RequestRecord:
        """Append a `RequestRecord` to `_history` for a request that the call `call_id` sends at `now`, and return it.

        If `is_active` is True, also add `cost` to `_cumulative_cost`. Call this method before sending the request.
        During a pause, the request becomes the probe.
        """
        record = RequestRecord(now, call_id)
        self._history.append(record)
        self._last_sent_at = now
        if self.is_active:
            self._cumulative_cost += cost
            record.cumulative_cost = self._cumulative_cost
            self._requests_since_slowdown += 1
            if self._is_paused:
                self._probe = record
            elif self._base_rate:
                scheduled_time = max(self._next_send_time, now - _MAX_CATCH_UP_SECONDS)
                self._next_send_time = scheduled_time + self._compute_request_interval()
        return record

    def record_unsent_request(self, record: RequestRecord) -> None:
        """Set `record.is_unsent`, and clear `_probe` if it is `record`."""
        record.is_unsent = True
        if record is self._probe:
            self._probe = None

    def record_response(self, record: RequestRecord, status_code: int, headers: Mapping[str, str], now: float) -> None:
        """Update `header_statuses` from `headers`, which arrived at `now` in the response to the request of `record`.

        If `record` is the probe and `status_code` is not 429, also end the pause.
        """
        if record is self._probe and status_code != HTTPStatus.TOO_MANY_REQUESTS:
            self._end_pause(record)
        if record.sent_at < self._header_request_sent_at:  # responses can arrive out of order
            return
        statuses = parse_rate_limit_headers(headers, now)
        if not statuses:
            # Some vendors send the headers only with some responses, so keep each status until its reset.
            self.header_statuses = {
                header_name: status
                for header_name, status in self.header_statuses.items()
                if status.received_at + status.reset_seconds > now
            }
            return
        self.header_statuses = statuses
        self._header_request_sent_at = record.sent_at
        self.is_active = True
        baseline_cost = record.cumulative_cost or self._estimate_baseline_cost(record)
        for status in statuses.values():
            status.baseline_cost = baseline_cost

    def record_rate_limit_response(
        self, record: RequestRecord, retry_after: float, policy: RetryPolicy, now: float
    ) -> None:
        """Mark `record` as rejected with a 429 at `now`, and start or extend the pause according to `policy`.

        The pause lasts at least `retry_after` seconds, which is 0 if the vendor sent no value.
        """
        record.is_rejected = True
        self.is_active = True
        self._last_delayed_at = now
        # A request that was already in flight at the previous 429 provides no new information.
        if record.sent_at > self._last_rejected_at:
            self._start_or_extend_pause(record, policy, now)
        if self._is_paused:
            self._paused_until = max(self._paused_until, now + retry_after)

    def _estimate_baseline_cost(self, record: RequestRecord) -> RequestCost:
        """Return the `baseline_cost` for `record`, whose request was sent while the limiter was inactive.

        Later requests that were also sent while it was inactive are missing from `_cumulative_cost`. A negative
        baseline counts them against the remaining quota.
        """
        uncounted_records = [
            other for other in self._history.copy() if other.sent_at > record.sent_at and not other.cumulative_cost
        ]
        return RequestCost(-len(uncounted_records), 0, 0)

    def _start_or_extend_pause(self, record: RequestRecord, policy: RetryPolicy, now: float) -> None:
        if not self._is_paused:
            self._paused_at = now
            self._rejected_call_ids = set()
        if len(self._rejected_call_ids) < _MAX_REJECTED_CALL_IDS:
            self._rejected_call_ids.add(record.call_id)
        self._paused_until = now + self._compute_pause_seconds(policy)
        latency = now - record.sent_at
        self._probe_timeout = min(_PROBE_LATENCY_MULTIPLIER * latency + _PROBE_MARGIN_SECONDS, _MAX_PROBE_TIMEOUT)
        self._is_paused = True
        self._last_rejected_at = now
        self._probe = None
        self._headers_explain_429 = any(status.is_exhausted for status in self.header_statuses.values())
        if self._headers_explain_429:
            self._quota_refills_gradually = False

    def _compute_pause_seconds(self, policy: RetryPolicy) -> float:
        interval = self._compute_request_interval()
        base_pause = max(policy.backoff / _BACKOFF_TO_PAUSE_RATIO, _MIN_PAUSE_SECONDS, interval)
        growth_factor = _LOW_RATE_PAUSE_GROWTH if interval > _HIGH_RATE_INTERVAL_SECONDS else _HIGH_RATE_PAUSE_GROWTH
        # Count distinct calls, not 429s: if one call is rejected repeatedly, its own request may be the cause.
        exponent = len(self._rejected_call_ids) - 1
        return min(base_pause * growth_factor**exponent, max(policy.max_backoff, _MIN_PAUSE_CAP_SECONDS))

    def _end_pause(self, probe: RequestRecord) -> None:
        """End the pause because `probe` was accepted, and reduce the rate if recent 429s indicate a limit.

        The rate is reduced if more than `_TOLERATED_429_COUNT` (2) of the last `_SAMPLE_SIZE` (10) requests were
        rejected, and those belong to at least two calls. If `_headers_explain_429` is True, pacing ends instead.
        """
        self._is_paused = False
        self.recovery_count += 1
        self._probe = None
        recent_records = [
            record
            for record in self._history.copy()
            if self._pacing_started_at <= record.sent_at < probe.sent_at and not record.is_unsent
        ]
        sample_size = min(_SAMPLE_SIZE, self._requests_since_slowdown) if self._base_rate else _SAMPLE_SIZE
        rejected_call_ids = [record.call_id for record in recent_records[-sample_size:] if record.is_rejected]
        if self._headers_explain_429:
            self._base_rate = 0
        elif len(rejected_call_ids) > _TOLERATED_429_COUNT and len(set(rejected_call_ids)) > 1:
            self._reduce_rate(recent_records, probe.sent_at)
        self._next_send_time = probe.sent_at + self._compute_request_interval()

    def _reduce_rate(self, recent_records: list[RequestRecord], now: float) -> None:
        """Set `_base_rate` to `_INITIAL_RATE_FRACTION` (0.85) of the rate at which the vendor accepted requests.

        That rate is measured from `recent_records`, over a window that ends at `now`. The paced rate falls by at most
        half, because other clients may have consumed part of the quota.
        """
        interval = self._compute_request_interval()
        window_seconds = max(
            _WINDOW_PAUSE_MULTIPLIER * (now - self._paused_at),
            _WINDOW_INTERVAL_MULTIPLIER * interval,
            _MIN_WINDOW_SECONDS,
        )
        window_start = now - window_seconds
        accepted_times = [
            record.sent_at for record in recent_records if record.sent_at >= window_start and not record.is_rejected
        ]
        accepted_rate = len(accepted_times) / (now - accepted_times[0]) if accepted_times else 0
        if not self._base_rate:
            # Exclude earlier requests from later measurements: they may have been a burst that emptied a token bucket.
            self._pacing_started_at = now
        max_interval = min(max(2 * interval, _MIN_INTERVAL_BOUND_SECONDS), _MAX_INTERVAL_BOUND_SECONDS)
        self._base_rate = max(_INITIAL_RATE_FRACTION * accepted_rate, 1 / max_interval)
        self._requests_since_slowdown = 0
        self._last_slowdown_at = now

    def _should_end_pacing(self, now: float) -> bool:
        is_idle = now - self._last_delayed_at > _PACING_IDLE_TIMEOUT
        return is_idle or self._compute_rate_multiplier() > _MAX_RATE_MULTIPLIER

    def _compute_request_interval(self) -> float:
        """Return the seconds between two paced requests, or 0 if requests are not paced."""
        return 1 / (self._base_rate * self._compute_rate_multiplier()) if self._base_rate else 0

    def _compute_rate_multiplier(self) -> float:
        """Return the factor by which the rate has grown since the last slowdown. The growth is cubic."""
        progress = max(self._requests_since_slowdown, self._last_sent_at - self._last_slowdown_at)
        return 1 + (progress / _RATE_DOUBLING_POINT) ** 3
