"""The load generator, which works with any client that can start a stream and report its events to a recorder."""

import random
import threading
import time
from array import array
from collections.abc import Callable, Sequence
from itertools import pairwise

from .._executor.callback import StreamCallback
from .._types.exceptions import BusyError, ChatError
from .._types.results import ChatResult
from .measurement import Samples
from .processes import get_peak_memory_bytes

_MAX_TOKEN_GAP_SAMPLES = 100_000
_POLL_INTERVAL_SECONDS = 0.25


class StreamRecorder:
    """The tokens and the final status of one stream. Timestamps are from `time.monotonic()`."""

    def __init__(self, arrival_time: float) -> None:
        self.arrival_time = arrival_time
        self.tokens: list[str] = []
        self.token_times = array("d")
        self.queue_wait = 0.0
        self.end_time = 0.0
        self.error_message: str | None = None
        self.finished_event = threading.Event()

    def record_token(self, text: str) -> None:
        self.tokens.append(text)
        self.token_times.append(time.monotonic())

    def record_end(self, error_message: str | None = None) -> None:
        self.error_message = error_message
        self.end_time = time.monotonic()
        self.finished_event.set()


class RecorderCallback(StreamCallback):
    """A callback that forwards the events of one `stream_chat` call to `recorder`."""

    def __init__(self, recorder: StreamRecorder) -> None:
        self._recorder = recorder
        # Bound directly, because a forwarding method would add a function call per token.
        self.on_content = recorder.record_token  # type: ignore[method-assign]
        self.on_thinking = recorder.record_token  # type: ignore[method-assign]

    def on_complete(self, result: ChatResult) -> None:
        self._recorder.queue_wait = result.stats.queued
        self._recorder.record_end()

    def on_error(self, error: ChatError) -> None:
        self._recorder.record_end(f"{type(error).__name__}: {error!s:.200}")


class NonBlockingRecorderCallback(RecorderCallback):
    """A `RecorderCallback` that may run on the selector thread."""

    blocks = False


def run_load(
    start_stream: Callable[[StreamRecorder], object],
    stream_count: int,
    arrival_rate: float | None = None,
    expected_text: str | None = None,
    on_progress: Callable[[int], object] | None = None,
    seed: int = 0,
) -> Samples:
    """Start `stream_count` streams, and block until all of them have finished.

    Args:
        start_stream: Starts one stream without waiting for it. A `BusyError` from it counts as a rejection.
        stream_count: The number of streams to start, including any that are rejected.
        arrival_rate: The mean number of Poisson arrivals per second, or None to start all streams at once. An arrival
            never waits for earlier streams.
        expected_text: If given, a stream whose text differs from this value counts as an error.
        on_progress: Called periodically with the number of streams that have finished or were rejected.
        seed: The seed for the arrival times, so that every pool size is measured with the same arrivals.
    """
    recorders: list[StreamRecorder] = []
    rejected_count = 0
    peak_threads = 0
    rng = random.Random(seed)
    start_cpu_time = time.process_time()
    start_time = time.monotonic()
    arrival_time = start_time
    next_poll_time = start_time

    def poll_progress() -> None:
        """Update `peak_threads` and call `on_progress`, at most once per `_POLL_INTERVAL_SECONDS` (0.25 s)."""
        nonlocal peak_threads, next_poll_time
        if time.monotonic() < next_poll_time:
            return
        peak_threads = max(peak_threads, threading.active_count())
        next_poll_time = time.monotonic() + _POLL_INTERVAL_SECONDS
        if on_progress is not None:
            on_progress(rejected_count + sum(1 for recorder in recorders if recorder.end_time))

    for _ in range(stream_count):
        if arrival_rate:
            time.sleep(max(0, arrival_time - time.monotonic()))
            poll_progress()
        recorder = StreamRecorder(arrival_time)
        try:
            start_stream(recorder)
        except BusyError:
            rejected_count += 1
        else:
            recorders.append(recorder)
        if arrival_rate:
            arrival_time += rng.expovariate(arrival_rate)
    for recorder in recorders:
        while not recorder.finished_event.wait(_POLL_INTERVAL_SECONDS):
            poll_progress()
        poll_progress()
    cpu_time = time.process_time() - start_cpu_time
    peak_threads = max(peak_threads, threading.active_count())
    return _collect_samples(recorders, expected_text, rejected_count, start_time, cpu_time, peak_threads)


def _collect_samples(
    recorders: Sequence[StreamRecorder],
    expected_text: str | None,
    rejected_count: int,
    start_time: float,
    cpu_time: float,
    peak_threads: int,
) -> Samples:
    # Read the peak first, because the lists below would increase it.
    peak_memory_bytes = get_peak_memory_bytes()
    error_messages = []
    completed_streams = []
    for recorder in recorders:
        if recorder.error_message:
            error_messages.append(recorder.error_message)
        elif expected_text is not None and "".join(recorder.tokens) != expected_text:
            error_messages.append("unexpected response text")
        else:
            completed_streams.append(recorder)
    token_gaps = sorted(
        later - earlier for stream in completed_streams for earlier, later in pairwise(stream.token_times)
    )
    downsampling_step = 1 + len(token_gaps) // _MAX_TOKEN_GAP_SAMPLES
    end_time = max((recorder.end_time for recorder in recorders), default=time.monotonic())
    return Samples(
        rejected_count=rejected_count,
        error_messages=error_messages,
        token_count=sum(len(stream.tokens) for stream in completed_streams),
        queue_waits=[stream.queue_wait for stream in completed_streams],
        service_times=[stream.end_time - stream.arrival_time - stream.queue_wait for stream in completed_streams],
        first_token_timings=[
            (stream.queue_wait, stream.token_times[0] - stream.arrival_time - stream.queue_wait)
            for stream in completed_streams
            if stream.token_times
        ],
        token_gaps=token_gaps[::downsampling_step],
        total_time=end_time - start_time,
        cpu_time=cpu_time,
        peak_memory_bytes=peak_memory_bytes,
        peak_threads=peak_threads,
    )
