"""The recommendation of a pool size for one process, based on the measurements and the queueing model."""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .measurement import Measurement, compute_percentile
from .queueing import predict_fraction_within

MAX_POOL_SIZE = 10_000

_MAX_RATIO_TO_BEST_TOTAL_TIME = 1.1
# A measured total time above this multiple of the predicted time indicates a bottleneck other than the pool.
_BOTTLENECK_TIME_RATIO = 1.25
_SATURATION_UTILIZATION = 0.9
_DEFAULT_QUEUE_WAIT_BUDGET_SECONDS = 0.1
_COMPLETED_STREAMS_PER_TOLERATED_ERROR = 50
_ROUNDING_TOLERANCE = 1e-9

type MeasurementsByPoolSize = Mapping[int, Measurement]


@dataclass(frozen=True, slots=True)
class LatencyTarget:
    """The requirement that `percentile` percent of first tokens arrive within `max_latency` seconds."""

    max_latency: float
    percentile: float

    def is_met(self, on_target_fraction: float) -> bool:
        return on_target_fraction * 100 >= self.percentile - _ROUNDING_TOLERANCE

    def __str__(self) -> str:
        return f"{self.percentile:g}% of first tokens within {self.max_latency:.3g} s"


@dataclass(frozen=True, slots=True)
class Recommendation:
    """A recommended pool size, with its explanation and the supporting data."""

    pool_size: int | None
    """The recommended number of workers per process, or None if no size can be recommended."""
    reason: str
    target: LatencyTarget | None
    measured_fractions: Mapping[int, float]
    """For each pool size, the fraction of streams that met `target`."""
    predicted_fractions: Mapping[int, float]
    """For each pool size, the steady-state fraction of streams that the queueing model predicts to meet `target`."""
    notes: Sequence[str]
    """One message for each pool size that had rejections or errors."""


def recommend_pool_size(
    measurements: MeasurementsByPoolSize,
    stream_count: float,
    arrival_rate: float | None,
    max_latency: float | None,
    percentile: float,
) -> Recommendation:
    """Return a `Recommendation` for the pool size of one process, based on `measurements`.

    Args:
        measurements: The `Measurement` of each pool size.
        stream_count: The number of streams per process.
        arrival_rate: The arrivals per second per process, or None for a burst.
        max_latency: The target for the first-token latency, in seconds. If None and `arrival_rate` is set, the target
            is 0.1 s above the latency without queueing. If both are None, the sizes are ranked by total time.
        percentile: The percentage of streams that must meet the target.
    """
    usable_measurements = {size: measurement for size, measurement in measurements.items() if _is_usable(measurement)}
    notes = [
        _describe_failures(size, measurement)
        for size, measurement in measurements.items()
        if measurement.rejected_count or measurement.error_count
    ]
    if not usable_measurements:
        reason = "Every size had rejections or too many errors. Fix the errors, or increase --sizes or --queue."
        return Recommendation(None, reason, None, {}, {}, notes)
    pool_size: int | None
    if max_latency is None and not arrival_rate:
        pool_size, reason = _select_size_by_total_time(usable_measurements, stream_count)
        return Recommendation(pool_size, reason, None, {}, {}, notes)

    # The largest pool had the least queueing, so it put the highest load on the model.
    reference_measurement = usable_measurements[max(usable_measurements)]
    target = LatencyTarget(max_latency or _compute_default_max_latency(reference_measurement, percentile), percentile)
    measured_fractions = {
        size: measurement.compute_fraction_within(target.max_latency) for size, measurement in measurements.items()
    }
    is_target_met_by_size = {
        size: target.is_met(measurement.count_streams_within(target.max_latency) / measurement.completed_count)
        for size, measurement in usable_measurements.items()
    }
    if not arrival_rate:
        pool_size, reason = _select_size_for_burst(is_target_met_by_size, stream_count, target)
        return Recommendation(pool_size, reason, target, measured_fractions, {}, notes)

    predicted_fractions = {
        size: predict_fraction_within(size, arrival_rate, target.max_latency, measurement)
        for size, measurement in usable_measurements.items()
    }
    pool_size, reason = _select_size_for_arrivals(reference_measurement, is_target_met_by_size, arrival_rate, target)
    return Recommendation(pool_size, reason, target, measured_fractions, predicted_fractions, notes)


def _is_usable(measurement: Measurement) -> bool:
    """Return whether `measurement` has completed streams, no rejections, and an `error_count` within the tolerance.

    The tolerance is one error, or 2% of `completed_count` if that is greater. Occasional errors are tolerated, because
    they are unrelated to the pool size.
    """
    if not measurement.completed_count or measurement.rejected_count:
        return False
    return measurement.error_count <= max(1, measurement.completed_count / _COMPLETED_STREAMS_PER_TOLERATED_ERROR)


def _describe_failures(pool_size: int, measurement: Measurement) -> str:
    """Return a message that gives the failure counts of `measurement`, and whether `pool_size` was excluded."""
    failures = []
    if measurement.rejected_count:
        failures.append(f"{measurement.rejected_count} were rejected because the queue was full")
    if measurement.error_count:
        failures.append(f"{measurement.error_count} failed, mostly with {measurement.most_common_error}")
    if _is_usable(measurement):
        status = "is still counted, using the streams that completed"
    else:
        status = "is excluded from the recommendation"
    return f"Size {pool_size} {status}. Of its {measurement.stream_count} streams, {'; '.join(failures)}"


def _compute_default_max_latency(measurement: Measurement, percentile: float) -> float:
    """Return the default target for the first-token latency, in seconds.

    The target is the latency at `percentile` in `measurement`, excluding the queue wait, plus
    `_DEFAULT_QUEUE_WAIT_BUDGET_SECONDS` (0.1 s).
    """
    latencies = [latency for _, latency in measurement.first_token_timings]
    return (compute_percentile(latencies, percentile) or 0) + _DEFAULT_QUEUE_WAIT_BUDGET_SECONDS


def _select_size_by_total_time(measurements: MeasurementsByPoolSize, stream_count: float) -> tuple[int, str]:
    """Return the smallest pool size whose `total_time` is within 10% of the minimum in `measurements`, and a reason.

    The reason is a message that compares the measured time with the predicted time for `stream_count` streams.
    """
    best_total_time = min(measurement.total_time for measurement in measurements.values())
    max_total_time = best_total_time * _MAX_RATIO_TO_BEST_TOTAL_TIME
    pool_size = min(size for size, measurement in measurements.items() if measurement.total_time <= max_total_time)
    service_time = min(measurement.mean_service_time or 0 for measurement in measurements.values())
    batch_count = math.ceil(stream_count / pool_size)
    batch_noun = "batches" if batch_count > 1 else "batch"
    predicted_time = batch_count * service_time
    measured_time = measurements[pool_size].total_time
    reason = (
        f"This is the smallest size within 10% of the best total time. A stream occupies a worker for "
        f"{service_time:.2f} s, so by Little's law {pool_size} workers finish {pool_size / service_time:.0f} streams "
        f"per second, and {stream_count:.0f} streams take {batch_count} {batch_noun}: {predicted_time:.2f} s. "
        f"Measured: {measured_time:.2f} s."
    )
    if measured_time > predicted_time * _BOTTLENECK_TIME_RATIO:
        reason += " The CPU or the server causes the difference, so more workers will not reduce it."
    elif pool_size == max(measurements) and pool_size < stream_count:
        reason += f" Streams were still queued, so try sizes up to {math.ceil(stream_count)}."
    return pool_size, reason


def _select_size_for_burst(
    is_target_met_by_size: Mapping[int, bool], stream_count: float, target: LatencyTarget
) -> tuple[int | None, str]:
    """Return the smallest pool size that met `target` according to `is_target_met_by_size`, and an explanation.

    If no size met `target`, the size is None, and the explanation states whether a burst of `stream_count` streams
    exceeded the largest pool size.
    """
    passing_sizes = [size for size, is_target_met in is_target_met_by_size.items() if is_target_met]
    if passing_sizes:
        return min(passing_sizes), f"This is the smallest size that had {target}."
    if max(is_target_met_by_size) < stream_count:
        return None, f"No size had {target}. Streams were still queued, so try sizes up to {math.ceil(stream_count)}."
    return None, f"No size had {target}, although no stream was queued. The model or the CPU causes the latency."


def _select_size_for_arrivals(
    reference_measurement: Measurement,
    is_target_met_by_size: Mapping[int, bool],
    arrival_rate: float,
    target: LatencyTarget,
) -> tuple[int | None, str]:
    """Return the pool size that meets `target` at `arrival_rate`, or None if there is none, and an explanation.

    The queueing model predicts the size from `reference_measurement`. `_reconcile_predicted_size` then checks the
    prediction against the measured results in `is_target_met_by_size`.
    """

    def predict_fraction_within_target(pool_size: int) -> float:
        return predict_fraction_within(pool_size, arrival_rate, target.max_latency, reference_measurement)

    service_time = reference_measurement.mean_service_time or 0
    offered_load = arrival_rate * service_time
    load_summary = (
        f"The target is {target}. By Little's law, {arrival_rate:g} streams per second per process, of "
        f"{service_time:.2f} s each, keep {offered_load:.0f} workers busy on average."
    )
    predicted_size = bisect_left(
        range(MAX_POOL_SIZE + 1), True, key=lambda size: target.is_met(predict_fraction_within_target(size))
    )
    if predicted_size > MAX_POOL_SIZE:
        if offered_load > MAX_POOL_SIZE * _SATURATION_UTILIZATION:
            detail = "add processes"
        else:
            detail = "too many first tokens exceeded it even without the queue wait"
        return None, f"{load_summary} No pool size can meet the target: {detail}."
    prediction_summary = (
        f"To absorb peaks, the Erlang C formula requires {predicted_size} workers, and predicts that "
        f"{predict_fraction_within_target(predicted_size):.1%} of streams meet the target."
    )
    pool_size, comparison = _reconcile_predicted_size(predicted_size, is_target_met_by_size)
    return pool_size, f"{load_summary} {prediction_summary} {comparison}"


def _reconcile_predicted_size(predicted_size: int, is_target_met_by_size: Mapping[int, bool]) -> tuple[int | None, str]:
    """Check `predicted_size` against the results in `is_target_met_by_size`, and return a size and an explanation.

    The size is `predicted_size`, unless a pool at least that large missed the target. In that case, it is the smallest
    measured size above all the sizes that missed, or None if there is none. A single run can meet the target by chance,
    so the measurements can increase the size but never decrease it.
    """
    passing_sizes = [size for size, is_target_met in is_target_met_by_size.items() if is_target_met]
    failing_sizes = [size for size, is_target_met in is_target_met_by_size.items() if not is_target_met]
    if failing_sizes and max(failing_sizes) >= predicted_size:
        largest_failing_size = max(failing_sizes)
        discrepancy = f"However, size {largest_failing_size} missed the target when measured"
        larger_sizes = [size for size in passing_sizes if size > largest_failing_size]
        if larger_sizes:
            return min(larger_sizes), f"{discrepancy}, and size {min(larger_sizes)} met it."
        return None, f"{discrepancy}. Increase --sizes or --streams."
    if predicted_size > max(is_target_met_by_size):
        return predicted_size, "No measured size was that large, so measure this size before you rely on it."
    comparison = "The measurements agree."
    if min(passing_sizes) < predicted_size:
        comparison += f" Size {min(passing_sizes)} also met the target, possibly by chance."
    return predicted_size, comparison
