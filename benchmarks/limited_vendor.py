"""A simulated vendor that enforces a request limit and a token limit."""

import math
import threading
import time

from sse_chat import Usage
from sse_chat.testing import Pause, Reply

_CHARACTERS_PER_TOKEN = 4
_COMPLETION_TOKEN_COUNT = 20


class Meter:
    """The remaining capacity under a rate limit of `limit` units per `period` seconds.

    `algorithm` is "bucket", which refills continuously, or "window", which resets at the start of each period.
    """

    def __init__(self, limit, period, algorithm):
        self.limit = limit
        self.remaining_capacity = limit
        self._period = period
        self._is_token_bucket = algorithm == "bucket"
        self._start_time = None
        self._elapsed_time = 0.0

    def refill_capacity(self, now):
        """Add the capacity accrued up to time `now` to `remaining_capacity`. The first call starts the first period."""
        if not self._start_time:
            self._start_time = now
        previous_elapsed_time = self._elapsed_time
        self._elapsed_time = now - self._start_time
        if self._is_token_bucket:
            accrued_capacity = (self._elapsed_time - previous_elapsed_time) * self.limit / self._period
            self.remaining_capacity = min(self.limit, self.remaining_capacity + accrued_capacity)
        elif self._elapsed_time // self._period > previous_elapsed_time // self._period:
            self.remaining_capacity = self.limit

    def compute_wait_time(self, required_capacity):
        """Return the number of seconds until `required_capacity` is available."""
        if required_capacity <= self.remaining_capacity:
            return 0
        if self._is_token_bucket:
            return (required_capacity - self.remaining_capacity) * self._period / self.limit
        return self._period - self._elapsed_time % self._period

    def compute_ideal_duration(self, total_cost):
        """Return the minimum number of seconds that a client needs to consume `total_cost`, from full capacity."""
        period_count = max(0, total_cost / self.limit - 1)
        if not self._is_token_bucket:
            period_count = math.ceil(period_count)
        return period_count * self._period


class RateLimitedVendor:
    """A `FakeServer` request handler that echoes the last message, or responds with 429 if a limit is exceeded.

    A request costs one token per four characters of its last message, plus 20 tokens for the response. `request_limit`
    and `token_limit` apply per `period` seconds, and `algorithm` selects how capacity is refilled (see `Meter`).
    `sends_headers` enables rate-limit headers. `latency` is the delay of a successful response, in seconds.
    """

    def __init__(self, request_limit, token_limit, period, algorithm="bucket", sends_headers=False, latency=0.02):
        self.accepted_count = 0
        self.rejected_count = 0
        self._consumed_token_count = 0
        self._meters = {
            "requests": Meter(request_limit, period, algorithm),
            "tokens": Meter(token_limit, period, algorithm),
        }
        self._sends_headers = sends_headers
        self._latency = latency
        self._lock = threading.Lock()

    def __call__(self, request):
        prompt = request.json["messages"][-1]["content"]
        prompt_token_count = len(prompt) // _CHARACTERS_PER_TOKEN
        total_token_count = prompt_token_count + _COMPLETION_TOKEN_COUNT
        costs = {"requests": 1, "tokens": total_token_count}
        with self._lock:
            for meter in self._meters.values():
                meter.refill_capacity(time.monotonic())
            wait_time = max(meter.compute_wait_time(costs[name]) for name, meter in self._meters.items())
            if wait_time:
                self.rejected_count += 1
                reply = Reply.error(429, "Slow down.")
            else:
                self._record_accepted_request(costs)
                usage = Usage(prompt_token_count, _COMPLETION_TOKEN_COUNT, total_token_count)
                reply = Reply(Pause(self._latency), prompt, usage=usage)
            if self._sends_headers:
                reply.headers.update(self._build_rate_limit_headers(wait_time))
            return reply

    def compute_ideal_duration(self):
        """Return the minimum number of seconds in which a client could have completed the accepted requests."""
        total_costs = {"requests": self.accepted_count, "tokens": self._consumed_token_count}
        return (
            max(meter.compute_ideal_duration(total_costs[name]) for name, meter in self._meters.items()) + self._latency
        )

    def _record_accepted_request(self, costs):
        self.accepted_count += 1
        self._consumed_token_count += costs["tokens"]
        for name, meter in self._meters.items():
            meter.remaining_capacity -= costs[name]

    def _build_rate_limit_headers(self, wait_time):
        """Return OpenAI's rate-limit headers, with `retry-after-ms` if `wait_time` is not 0."""
        response_headers = {}
        for name, meter in self._meters.items():
            reset_milliseconds = math.ceil(meter.compute_wait_time(meter.limit) * 1000)
            response_headers[f"x-ratelimit-limit-{name}"] = str(meter.limit)
            response_headers[f"x-ratelimit-remaining-{name}"] = str(int(meter.remaining_capacity))
            response_headers[f"x-ratelimit-reset-{name}"] = f"{reset_milliseconds}ms"
        if wait_time:
            response_headers["retry-after-ms"] = str(math.ceil(wait_time * 1000))
        return response_headers
