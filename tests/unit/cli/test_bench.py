"""Tests of `sse-chat bench` and its pool size recommendation."""

import csv
import heapq
import json
import random
import signal
import threading

import pytest

from sse_chat._bench.measurement import Samples, summarize_samples
from sse_chat._bench.queueing import compute_wait_probability
from sse_chat._bench.recommendation import recommend_pool_size
from sse_chat.testing import Reply, Stall

from ...support.calls import TEST_TIMEOUT
from ...support.command import build_server_arguments, run_command, spawn_command
from ...support.programs import linux_only, posix_only, run_python


def collapse_whitespace(text):
    """Replace each run of whitespace in `text` with one space, which undoes line wrapping."""
    return " ".join(text.split())


def read_result_rows(json_path):
    return json.loads(json_path.read_text())["results"]


def test_bench_with_output_options_prints_table_and_writes_json_csv_and_chart(tmp_path):
    output_arguments = ["--json", "a.json", "--csv", "a.csv", "--plot", "a.png"]
    process = run_command("bench", "--streams", 8, "--tokens", 10, "--sizes", "8,1", *output_arguments, cwd=tmp_path)
    assert process.returncode == 0
    assert "first token" in process.stdout
    assert "Little's law" in collapse_whitespace(process.stdout)
    report = json.loads((tmp_path / "a.json").read_text())
    assert [(row["workers"], row["completed"]) for row in report["results"]] == [(1, 8), (8, 8)]
    assert report["results"][0]["total_time"] >= 0.8
    assert report["recommendation"]["workers"] == 8
    csv_rows = csv.DictReader((tmp_path / "a.csv").read_text().splitlines())
    assert [row["errors"] for row in csv_rows] == ["0", "0"]
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_bench_with_arrival_rate_submits_streams_without_waiting_for_completion(tmp_path):
    json_path = tmp_path / "report.json"
    load_arguments = ["--rate", 1000, "--streams", 10, "--tokens", 50, "--sizes", 2, "--queue", 1]
    run_command("bench", *load_arguments, "--json", json_path)
    (row,) = read_result_rows(json_path)
    assert row["completed"] == 3
    assert row["refused"] == 7


def test_bench_with_model_sends_requests_only_after_confirmation(serve):
    server = serve(Reply.error(500), "a")
    arguments = ["bench", *build_server_arguments(server), "--streams", 3, "--sizes", 1, 2]
    for user_input in ("", "n\n"):
        process = run_command(*arguments, input=user_input)
        assert process.returncode == 2
        assert "6 requests" in process.stderr
        assert server.requests == []

    process = run_command(*arguments, input="y\n")
    assert "1 failed, mostly with ServerError" in process.stderr
    assert "Size 1 is still counted" in process.stdout
    prompts = [request.json["messages"][0]["content"] for request in server.requests]
    distinct_prefixes = {prompt[:18] for prompt in prompts}
    assert len(prompts) == 6
    assert len(distinct_prefixes) == 6
    assert prompts[0].endswith("Tell a long story.")


def test_bench_with_multiple_processes_splits_load_across_separate_pools(serve, tmp_path):
    request_barrier = threading.Barrier(3, timeout=60)

    def respond_after_three_requests(request):
        request_barrier.wait()
        return Reply("a")

    server = serve(respond_after_three_requests)
    json_path = tmp_path / "report.json"
    load_arguments = ["--streams", 6, "--processes", 3, "--sizes", 1, "--rate", 300, "--first-token", 50]
    process = run_command("bench", *build_server_arguments(server), "--yes", *load_arguments, "--json", json_path)
    (row,) = read_result_rows(json_path)
    assert row["completed"] == 6
    assert row["on_target"] == 1
    assert len(server.requests) == 6
    assert "in each of 3 processes" in process.stdout
    assert "100 streams per second" in collapse_whitespace(process.stdout)


def test_bench_with_imported_module_writing_to_stdout_completes_measurement(tmp_path):
    (tmp_path / "noisy.py").write_text("print('hello')")
    process = run_command("bench", "--import", "noisy", "--streams", 2, "--tokens", 2, "--sizes", 2, cwd=tmp_path)
    assert process.returncode == 0
    assert "max_workers=2" in process.stdout


# A module for --import, which prints the name of the thread that delivers each token.
THREAD_LOGGER_SOURCE = """
import os
import threading

def log_thread_name(frame, event, argument):
    if event == "call" and frame.f_code.co_name == "record_token":
        os.write(2, f"{threading.current_thread().name}\\n".encode())

threading.setprofile(log_thread_name)
"""


@pytest.mark.parametrize(
    ("reader_arguments", "expected_reader"),
    [([], "worker"), (["--reader", "worker"], "worker"), (["--reader", "selector"], "selector")],
)
def test_bench_with_reader_option_delivers_tokens_on_selected_thread(tmp_path, reader_arguments, expected_reader):
    (tmp_path / "thread_logger.py").write_text(THREAD_LOGGER_SOURCE)
    arguments = ["--import", "thread_logger", "--streams", 2, "--sizes", 2, "--json", "a.json", *reader_arguments]
    process = run_command("bench", *arguments, cwd=tmp_path)
    assert f"sse-chat-{expected_reader}" in process.stderr
    assert ("sse-chat-selector" in process.stderr) == (expected_reader == "selector")
    report = json.loads((tmp_path / "a.json").read_text())
    assert report["load"]["reader"] == expected_reader
    assert report["results"][0]["completed"] == 2


@linux_only
def test_peak_memory_in_child_process_excludes_parent_peak():
    parent_code = """
import subprocess, sys
allocation = b"x" * 200_000_000
child_code = "from sse_chat._bench.processes import get_peak_memory_bytes; print(get_peak_memory_bytes())"
subprocess.run([sys.executable, "-c", child_code], check=True)
"""
    assert 1_000_000 < int(run_python(parent_code)) < 200_000_000


@posix_only
def test_bench_on_sigint_reports_completed_measurements(serve, tmp_path):
    server = serve("a", Reply(Stall()))
    json_path = tmp_path / "report.json"
    arguments = [*build_server_arguments(server), "--yes", "--streams", 1, "--sizes", "1,2", "--json", json_path]
    with spawn_command("bench", *arguments) as process:
        stalled_request = server.wait_for_request(2, 60)
        process.send_signal(signal.SIGINT)
        assert process.wait(TEST_TIMEOUT) == 130
        assert "workers" in process.stdout.read()
        assert stalled_request.client_left.wait(TEST_TIMEOUT)
    assert [row["workers"] for row in read_result_rows(json_path)] == [1]


INVALID_ARGUMENTS = {
    "sizes-not-numeric": ["--sizes", "a"],
    "sizes-too-long": ["--sizes", "9" * 5000],
    "streams-zero": ["--streams", 0],
    "streams-too-large": ["--streams", 10**30],
    "interval-too-large": ["--interval", "1e200"],
    "interval-too-small": ["--interval", "1e-320"],
    "rate-zero": ["--rate", 0],
    "rate-too-small": ["--rate", "1e-300"],
    "rate-too-large": ["--rate", "1e299"],
    "rate-nan": ["--rate", "nan"],
    "queue-too-large": ["--queue", 10**30],
    "processes-zero": ["--processes", 0],
    "processes-too-large": ["--processes", 999],
    "first-token-infinite": ["--first-token", "inf"],
    "percentile-nan": ["--percentile", "nan"],
    "csv-missing-directory": ["--csv", "no/such/a"],
    "plot-unknown-format": ["--plot", "a.x"],
    "import-unknown-module": ["--import", "no_such_module"],
}


@pytest.mark.parametrize("case_name", INVALID_ARGUMENTS)
def test_bench_with_invalid_argument_exits_with_usage_error(case_name):
    process = run_command("bench", *INVALID_ARGUMENTS[case_name])
    assert process.returncode == 2
    assert len(process.stderr.splitlines()) == 1


# Each function takes a `random.Random`, and returns a service time with a mean of about 2 s.
SERVICE_TIME_SAMPLERS = {
    "constant": lambda rng: 2,
    "exponential": lambda rng: rng.expovariate(0.5),
    "lognormal": lambda rng: rng.lognormvariate(0.2, 1),
}


def simulate_pool(
    pool_size,
    arrival_rate,
    stream_count,
    distribution="constant",
    first_token_latency=0.05,
    seed=0,
    error_count=0,
    rejected_count=0,
):
    """Simulate `stream_count` streams on a FIFO pool of `pool_size` workers, and return the `Measurement`.

    Streams arrive at `arrival_rate` per second, or all at once if it is None. `distribution` is a key of
    `SERVICE_TIME_SAMPLERS`, and `seed` seeds the random generator. `first_token_latency` (seconds) excludes the queue
    wait. `error_count` failed streams and `rejected_count` rejected streams are added to the samples.
    """
    rng = random.Random(seed)
    sample_service_time = SERVICE_TIME_SAMPLERS[distribution]
    worker_release_times = [0.0] * pool_size
    arrival_time = 0.0
    queue_waits = []
    service_times = []
    for _ in range(stream_count):
        if arrival_rate:
            arrival_time += rng.expovariate(arrival_rate)
        queue_wait = max(0.0, worker_release_times[0] - arrival_time)
        service_time = sample_service_time(rng)
        heapq.heapreplace(worker_release_times, arrival_time + queue_wait + service_time)
        queue_waits.append(queue_wait)
        service_times.append(service_time)
    samples = Samples(
        rejected_count=rejected_count,
        error_messages=["ServerError: x"] * error_count,
        token_count=1,
        queue_waits=queue_waits,
        service_times=service_times,
        first_token_timings=[(queue_wait, first_token_latency) for queue_wait in queue_waits],
        token_gaps=[],
        total_time=max(worker_release_times),
        cpu_time=0,
        peak_memory_bytes=0,
        peak_threads=0,
    )
    return summarize_samples(samples)


def test_wait_probability_with_reference_inputs_matches_erlang_c_values():
    assert compute_wait_probability(1, offered_load=0.5) == pytest.approx(1 / 2)
    assert compute_wait_probability(2, offered_load=1) == pytest.approx(1 / 3)
    assert compute_wait_probability(3, offered_load=2) == pytest.approx(4 / 9)
    assert compute_wait_probability(3, offered_load=3) == pytest.approx(1)


@pytest.mark.parametrize("arrival_rate", [0.5, 5, 20, 100])
@pytest.mark.parametrize("distribution", SERVICE_TIME_SAMPLERS)
def test_recommended_size_in_simulation_meets_target_without_overprovisioning(arrival_rate, distribution):
    measurements = {999: simulate_pool(999, arrival_rate, 5000, distribution)}
    pool_size = recommend_pool_size(measurements, 5000, arrival_rate, 0.15, 95).pool_size
    recommended_pool_measurement = simulate_pool(pool_size, arrival_rate, 60_000, distribution, seed=1)
    smaller_pool_measurement = simulate_pool(int(pool_size * 0.8), arrival_rate, 60_000, distribution, seed=1)
    assert recommended_pool_measurement.compute_fraction_within(0.15) > 0.94
    assert smaller_pool_measurement.compute_fraction_within(0.15) < 0.95


def test_recommendation_with_measurements_is_never_below_predicted_size():
    passing_measurement = simulate_pool(999, 20, 200)
    failing_measurement = simulate_pool(30, 20, 200)

    def build_recommendation(measurements):
        return recommend_pool_size(measurements, stream_count=200, arrival_rate=20, max_latency=None, percentile=95)

    recommendation = build_recommendation({44: passing_measurement, 96: passing_measurement})
    assert 48 < recommendation.pool_size < 56
    assert "44 also met the target, possibly by chance" in recommendation.reason
    assert recommendation.measured_fractions[44] == 1
    assert recommendation.predicted_fractions[44] < 0.8
    assert build_recommendation({60: failing_measurement, 96: passing_measurement}).pool_size == 96
    assert build_recommendation({60: failing_measurement}).pool_size is None
    assert "No measured size" in build_recommendation({30: failing_measurement}).reason


def test_recommendation_with_model_latency_above_target_sets_pool_size_to_none():
    for arrival_rate in (20, None):
        measurements = {200: simulate_pool(200, arrival_rate, 200, first_token_latency=1)}
        recommendation = recommend_pool_size(measurements, 200, arrival_rate, 0.5, 95)
        assert recommendation.pool_size is None
        assert recommendation.measured_fractions == {200: 0}


def test_recommendation_with_failed_sizes_selects_smallest_sufficient_remaining_size():
    measurements = {size: simulate_pool(size, None, 40) for size in (10, 20, 40, 80)}
    measurements[40] = simulate_pool(40, None, 40, error_count=1)
    assert recommend_pool_size(measurements, 40, None, None, 95).pool_size == 40
    assert recommend_pool_size(measurements, 40, None, 2.5, 95).pool_size == 20

    measurements[40] = simulate_pool(40, None, 40, error_count=9)
    recommendation = recommend_pool_size(measurements, 40, None, None, 95)
    assert recommendation.pool_size == 80
    assert recommendation.notes == [
        "Size 40 is excluded from the recommendation. Of its 49 streams, 9 failed, mostly with ServerError: x"
    ]

    measurements_with_rejection = {10: simulate_pool(10, 50, 9, rejected_count=1)}
    assert recommend_pool_size(measurements_with_rejection, 500, 50, None, 95).pool_size is None


@pytest.mark.parametrize("arrival_rate", [None, 1])
def test_recommendation_with_single_error_does_not_exclude_size(arrival_rate):
    measurements = {10: simulate_pool(10, arrival_rate, 9, error_count=1), 20: simulate_pool(20, arrival_rate, 10)}
    recommendation = recommend_pool_size(measurements, 10, arrival_rate, 0.5, 95)
    assert recommendation.pool_size <= 10
    assert recommendation.measured_fractions[10] == 0.9
    assert "is still counted" in recommendation.notes[0]
