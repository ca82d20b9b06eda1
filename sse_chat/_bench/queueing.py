"""The queueing model of a worker pool with Poisson arrivals."""

import math
from statistics import fmean, pvariance

from .measurement import Measurement

# A lower bound that prevents division by zero.
_MIN_SERVICE_TIME_SECONDS = 1e-9


def compute_wait_probability(worker_count: int, offered_load: float) -> float:
    """Return the Erlang C probability that an arriving stream finds all `worker_count` workers busy.

    `offered_load` is the mean number of busy workers: the arrival rate times the mean service time.
    """
    if worker_count <= offered_load:
        return 1.0
    # The Erlang B recurrence.
    blocking_probability = 1.0
    for pool_size in range(1, worker_count + 1):
        blocking_probability = offered_load * blocking_probability / (pool_size + offered_load * blocking_probability)
    return blocking_probability / (1 - offered_load / worker_count * (1 - blocking_probability))


def predict_fraction_within(
    worker_count: int, arrival_rate: float, max_latency: float, measurement: Measurement
) -> float:
    """Return the steady-state fraction of streams whose first token arrives within `max_latency` seconds.

    The pool has `worker_count` workers, and receives `arrival_rate` streams per second.

    The service times and the first-token latencies are taken from `measurement`. The Erlang C formula assumes that
    the standard deviation of the service time equals its mean. That is conservative for a lower variance. For a higher
    variance, the queue wait is scaled up.
    """
    mean_service_time = max(measurement.mean_service_time or 0, _MIN_SERVICE_TIME_SECONDS)
    offered_load = arrival_rate * mean_service_time
    if worker_count <= offered_load or not measurement.first_token_timings:
        return 0.0
    variance_factor = max(1, (1 + pvariance(measurement.service_times) / mean_service_time**2) / 2)
    # The mean is over the streams that have to wait.
    mean_queue_wait = mean_service_time / (worker_count - offered_load) * variance_factor
    wait_probability = compute_wait_probability(worker_count, offered_load)
    return fmean(
        1 - wait_probability * math.exp((latency - max_latency) / mean_queue_wait) if latency <= max_latency else 0
        for _, latency in measurement.first_token_timings
    )
