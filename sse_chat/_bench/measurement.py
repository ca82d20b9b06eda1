"""The samples that each load-generating process collects, and their summary statistics."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Samples:
    """The raw measurements of one process. Durations are in seconds, and cover only the streams that completed."""

    rejected_count: int
    error_messages: list[str]
    token_count: int
    queue_waits: list[float]
    service_times: list[float]
    """The time for which each stream occupied a worker."""
    first_token_timings: list[tuple[float, float]]
    """For each stream, the queue wait, and the latency from the end of that wait to the first token."""
    token_gaps: list[float]
    """The intervals between consecutive tokens, sorted. A long list is downsampled evenly."""
    total_time: float
    cpu_time: float
    peak_memory_bytes: int | None
    peak_threads: int


@dataclass(frozen=True, slots=True)
class Measurement:
    """The summary statistics of one load test, aggregated over all its processes.

    Durations are in seconds, and cover only the streams that completed. A statistic is None if it has no samples. The
    `first_token_p*` latencies start at the arrival of a stream, so they include the queue wait. `cpu_time`,
    `peak_memory_bytes` and `peak_threads` are sums over the processes. `service_times` and `first_token_timings` are
    described in `Samples`.
    """

    completed_count: int
    rejected_count: int
    error_count: int
    most_common_error: str | None
    total_time: float
    tokens_per_second: float
    queue_wait_p50: float | None
    queue_wait_p95: float | None
    first_token_p50: float | None
    first_token_p95: float | None
    first_token_p99: float | None
    token_gap_p50: float | None
    token_gap_p99: float | None
    mean_service_time: float | None
    cpu_time: float
    peak_memory_bytes: int | None
    peak_threads: int
    service_times: Sequence[float] = ()
    first_token_timings: Sequence[tuple[float, float]] = ()

    @property
    def stream_count(self) -> int:
        return self.completed_count + self.rejected_count + self.error_count

    def count_streams_within(self, max_latency: float) -> int:
        """Return the number of streams that received a first token at most `max_latency` seconds after arrival."""
        return sum(1 for queue_wait, latency in self.first_token_timings if queue_wait + latency <= max_latency)

    def compute_fraction_within(self, max_latency: float) -> float:
        """Return the fraction of streams that received a first token at most `max_latency` seconds after arrival.

        The denominator is `stream_count`, which includes rejected and failed streams.
        """
        return self.count_streams_within(max_latency) / self.stream_count


def compute_percentile(values: Iterable[float], percentile: float) -> float | None:
    """Return the item of `values` at `percentile` (0 to 100), without interpolation, or None if there are no items."""
    sorted_values = sorted(values)
    if not sorted_values:
        return None
    index = int(len(sorted_values) * percentile / 100)
    return sorted_values[min(index, len(sorted_values) - 1)]


def summarize_samples(*process_samples: Samples) -> Measurement:
    """Merge `process_samples`, one item per process, and return their statistics as a `Measurement`."""
    error_counts = Counter(message for samples in process_samples for message in samples.error_messages)
    total_time = max(samples.total_time for samples in process_samples)
    queue_waits = [wait for samples in process_samples for wait in samples.queue_waits]
    service_times = [duration for samples in process_samples for duration in samples.service_times]
    token_gaps = [gap for samples in process_samples for gap in samples.token_gaps]
    first_token_timings = [timing for samples in process_samples for timing in samples.first_token_timings]
    first_token_latencies = [queue_wait + latency for queue_wait, latency in first_token_timings]
    return Measurement(
        completed_count=len(service_times),
        rejected_count=sum(samples.rejected_count for samples in process_samples),
        error_count=error_counts.total(),
        most_common_error=error_counts.most_common(1)[0][0] if error_counts else None,
        total_time=total_time,
        tokens_per_second=sum(samples.token_count for samples in process_samples) / total_time,
        queue_wait_p50=compute_percentile(queue_waits, 50),
        queue_wait_p95=compute_percentile(queue_waits, 95),
        first_token_p50=compute_percentile(first_token_latencies, 50),
        first_token_p95=compute_percentile(first_token_latencies, 95),
        first_token_p99=compute_percentile(first_token_latencies, 99),
        token_gap_p50=compute_percentile(token_gaps, 50),
        token_gap_p99=compute_percentile(token_gaps, 99),
        mean_service_time=sum(service_times) / len(service_times) if service_times else None,
        cpu_time=sum(samples.cpu_time for samples in process_samples),
        peak_memory_bytes=sum(samples.peak_memory_bytes or 0 for samples in process_samples) or None,
        peak_threads=sum(samples.peak_threads for samples in process_samples),
        service_times=service_times,
        first_token_timings=first_token_timings,
    )
