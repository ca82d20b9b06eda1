"""Load-test one web worker that relays a TLS model server at 30 tokens per second. Requires Linux.

LOAD is one of:
  N        about N concurrent streams: requests arrive for 20 s, and each stream lasts 15 s
  burst:N  N requests within 3 s, and each stream lasts 5 s
  short:N  N requests per second for 10 s, with 10 tokens each, which measures the cost of starting a stream

The latency of token n is the time from the request until the token arrives, minus n token intervals. The generator's
send delay is part of that latency, so a high send delay means that the generator or the machine was saturated.
"""

import argparse
import gc
import re
import tempfile
import time
import uuid
from contextlib import ExitStack, closing
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple

import orjson

from sse_chat._bench.measurement import compute_percentile
from sse_chat._bench.processes import raise_open_file_limit
from sse_chat._types.size_limits import MIB
from sse_chat.testing._certificates import create_server_ssl_context

from .load_generator import EventLoop, ModelServer, RecordedRequest
from .tables import print_table
from .web_responses import (
    TOKEN_INTERVAL_SECONDS,
    MarkedWorkload,
    parse_response,
    render_model_response,
    summarize_streams,
)
from .web_services import SERVICES, run_module, run_service

_HEALTH_CHECK_INTERVAL_SECONDS = 0.1
_CPU_BOUND_THREAD_DELAY_SECONDS = 1.5
# A stream fails if it is still open this long after the last stream was due to end.
_COMPLETION_TIMEOUT_SECONDS = 30


class Load(NamedTuple):
    """`request_count` requests that arrive evenly over `arrival_period` seconds, for `token_count` tokens each."""

    request_count: int
    arrival_period: float
    token_count: int

    @property
    def timeout(self):
        return self.arrival_period + self.token_count * TOKEN_INTERVAL_SECONDS + _COMPLETION_TIMEOUT_SECONDS


_WARM_UP_LOAD = Load(1, 0, 5)


def parse_load(text):
    """Return the `Load` that `text` names. Raises ValueError unless `text` is `N`, `burst:N` or `short:N`."""
    match = re.fullmatch(r"(?:(burst|short):)?([1-9][0-9]*)", text)
    if not match:
        raise ValueError(f"LOAD must be N, burst:N or short:N, where N is a positive integer, not {text!r}")
    size = int(match[2])
    match match[1]:
        case "burst":
            return Load(size, arrival_period=3, token_count=150)
        case "short":
            return Load(size * 10, arrival_period=10, token_count=10)
        case _:
            # A stream lasts 15 s of the 20 s arrival period, so three quarters of the streams overlap.
            return Load(size * 4 // 3, arrival_period=20, token_count=455)


def _build_question_body():
    """Return the body that `useChat` posts for the first question of a new conversation."""
    message = {"id": "question", "role": "user", "parts": [{"type": "text", "text": "Tell a story."}]}
    return orjson.dumps({"id": uuid.uuid4().hex, "messages": [message], "trigger": "submit-message"})


class _StreamClients:
    """The clients that request the streams of `load` from `servers`, starting when `loop` next runs.

    Attributes:
        requests: The `RecordedRequest` of each stream that has started.
    """

    def __init__(self, loop, servers, load):
        self.requests = []
        self._loop = loop
        self._servers = servers
        self._unfinished_count = load.request_count
        start_time = time.monotonic()
        for index in range(load.request_count):
            loop.call_at(start_time + load.arrival_period * index / load.request_count, self._start_stream)

    def is_finished(self):
        return not self._unfinished_count

    def _start_stream(self):
        if len(self._servers) == 1:
            (server,) = self._servers
            body = _build_question_body() if server.service.database else b""
            self.requests.append(RecordedRequest(self._loop, server.port, "/ask", self._finish_stream, body))
        else:
            RecordedRequest(self._loop, self._servers[0].port, "/start", self._watch_stream)

    def _watch_stream(self, start_request):
        """Read the stream whose id is the response to `start_request` from the last server."""
        status, stream_id = parse_response(start_request.chunks)
        if status != HTTPStatus.OK:
            self.requests.append(start_request)
            self._finish_stream(start_request)
            return
        path = f"/watch/{stream_id.decode()}"
        request = RecordedRequest(self._loop, self._servers[-1].port, path, self._finish_stream)
        request.start_time = start_request.start_time
        self.requests.append(request)

    def _finish_stream(self, request):
        self._unfinished_count -= 1


class _WorkerMonitor:
    """A monitor of the workers of `servers`, which requests /health from the last server while `loop` runs.

    Each health check starts 0.1 s after the previous one has ended. Memory and threads are sampled after each check.
    A service with a database responds with the number of connections that it holds.
    """

    def __init__(self, loop, servers):
        self._loop = loop
        self._port = servers[-1].port
        self._workers = [server.find_worker_process() for server in servers]
        self._start_cpu_time = self._get_cpu_time()
        self._max_latency = 0
        self._peak_memory_bytes = 0
        self._peak_threads = 0
        self._held_connection_counts = []
        self._start_health_check()

    def collect_metrics(self):
        """Return the CPU time and the peaks since the monitor was created, summed over the workers."""
        self._record_sample()
        return {
            "cpu_time": self._get_cpu_time() - self._start_cpu_time,
            "max_health_check_latency": self._max_latency,
            "peak_memory_bytes": self._peak_memory_bytes,
            "peak_threads": self._peak_threads,
            "median_held_connections": compute_percentile(self._held_connection_counts, 50),
            "peak_held_connections": max(self._held_connection_counts, default=None),
        }

    def _get_cpu_time(self):
        cpu_times = [worker.cpu_times() for worker in self._workers]
        return sum(times.user + times.system for times in cpu_times)

    def _start_health_check(self):
        self._pending_request = RecordedRequest(self._loop, self._port, "/health", self._finish_health_check)

    def _finish_health_check(self, request):
        self._record_sample()
        _, body = parse_response(request.chunks)
        if body.isdigit():
            self._held_connection_counts.append(int(body))
        self._pending_request = None
        self._loop.call_at(time.monotonic() + _HEALTH_CHECK_INTERVAL_SECONDS, self._start_health_check)

    def _record_sample(self):
        if self._pending_request:
            self._max_latency = max(self._max_latency, time.monotonic() - self._pending_request.start_time)
        memory_bytes = sum(worker.memory_info().rss for worker in self._workers)
        self._peak_memory_bytes = max(self._peak_memory_bytes, memory_bytes)
        self._peak_threads = max(self._peak_threads, sum(worker.num_threads() for worker in self._workers))


def _run_streams(loop, model_server, servers, load):
    """Run `load` against `servers` on `loop`, and return the `RecordedRequest` list and the loop's CPU share."""
    model_server.segments = render_model_response(MarkedWorkload(load.token_count))
    del model_server.send_delays[:]
    start_time = time.monotonic()
    start_cpu_time = time.thread_time()
    clients = _StreamClients(loop, servers, load)
    # A garbage collection pause in this process would be counted as latency of the service.
    gc.disable()
    try:
        loop.run_until(clients.is_finished, load.timeout)
    finally:
        gc.enable()
    return clients.requests, (time.thread_time() - start_cpu_time) / (time.monotonic() - start_time)


def measure_web_service(client, load, has_cpu_bound_process=False, has_cpu_bound_thread=False):
    """Run the `Load` `load` against the service named `client` in `SERVICES`, and return its metrics.

    If `has_cpu_bound_process` is true, a CPU-bound process runs throughout the load. If `has_cpu_bound_thread` is true,
    a CPU-bound thread runs in the worker for 4 s, which only the sse_chat services support. Durations are in seconds.
    Raises RuntimeError if the warm-up stream does not complete, or if no token of `load` arrives.
    """
    service = SERVICES[client]

    def summarize_load(requests, load):
        return summarize_streams(requests, load.request_count, MarkedWorkload(load.token_count), service.parse_text)

    with ExitStack() as stack:
        ca_file = Path(stack.enter_context(tempfile.TemporaryDirectory()), "ca.pem")
        loop = stack.enter_context(closing(EventLoop()))
        model_server = ModelServer(loop, create_server_ssl_context(ca_file), TOKEN_INTERVAL_SECONDS)
        servers = stack.enter_context(run_service(service, model_server.url, ca_file))
        # The sockets also close before the servers stop, because a server waits for its open streams.
        stack.callback(loop.close)
        warm_up_requests, _ = _run_streams(loop, model_server, servers, _WARM_UP_LOAD)
        if not summarize_load(warm_up_requests, _WARM_UP_LOAD)["completed_count"]:
            raise RuntimeError(f"the warm-up stream of the service {client!r} did not complete")

        if has_cpu_bound_process:
            stack.enter_context(run_module("benchmarks.cpu_load", str(load.timeout)))
        if has_cpu_bound_thread:

            def start_cpu_bound_thread():
                RecordedRequest(loop, servers[-1].port, "/busy", on_close=lambda _: None)

            loop.call_at(time.monotonic() + _CPU_BOUND_THREAD_DELAY_SECONDS, start_cpu_bound_thread)
        monitor = _WorkerMonitor(loop, servers)
        requests, generator_cpu_share = _run_streams(loop, model_server, servers, load)
        metrics = monitor.collect_metrics()

    metrics |= summarize_load(requests, load)
    if not metrics["token_count"]:
        raise RuntimeError(f"the service {client!r} sent no tokens")
    cpu_per_token = metrics["cpu_time"] / metrics["token_count"]
    return metrics | {
        "cpu_per_token": cpu_per_token,
        "cpu_per_stream": cpu_per_token * load.token_count,
        "generator_cpu_share": generator_cpu_share,
        "send_delay_p99": compute_percentile(model_server.send_delays, 99),
    }


# Each value holds the name of a metric, its multiplier, and its format.
_COLUMN_BY_HEADING = {
    "Completed": ("completed_count", 1, ",.0f"),
    "Rejected": ("rejected_count", 1, ",.0f"),
    "Failed": ("failed_count", 1, ",.0f"),
    "CPU, µs per token": ("cpu_per_token", 1e6, ".0f"),
    "CPU, ms per stream": ("cpu_per_stream", 1000, ".2f"),
    "Latency p50, ms": ("latency_p50", 1000, ",.0f"),
    "Latency p99, ms": ("latency_p99", 1000, ",.0f"),
    "First token p99, ms": ("first_token_p99", 1000, ",.0f"),
    "Slowest health check, ms": ("max_health_check_latency", 1000, ",.0f"),
    "Memory, MiB": ("peak_memory_bytes", 1 / MIB, ".0f"),
    "Threads": ("peak_threads", 1, ",.0f"),
    "Generator CPU": ("generator_cpu_share", 1, ".0%"),
    "Send delay p99, ms": ("send_delay_p99", 1000, ",.1f"),
}


def print_web_table(results_by_load):
    """Print a row for each service of each load. `results_by_load` maps a label to the metrics by service name."""
    rows = []
    for load_label, results in results_by_load.items():
        for service_name, metrics in results.items():
            cells = [format(metrics[name] * multiplier, spec) for name, multiplier, spec in _COLUMN_BY_HEADING.values()]
            rows.append([load_label, service_name, *cells])
    print_table(["Load", "Service", *_COLUMN_BY_HEADING], rows)


def main():
    """Run one load against each service on the command line, and print a Markdown table."""
    parser = argparse.ArgumentParser(
        "python -m benchmarks.web_load", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("load", metavar="LOAD")
    parser.add_argument("services", nargs="+", choices=SERVICES, metavar="SERVICE", help="one of: %(choices)s")
    parser.add_argument("--cpu-bound-process", action="store_true", help="run a CPU-bound process during the load")
    arguments = parser.parse_args()
    try:
        load = parse_load(arguments.load)
    except ValueError as error:
        parser.error(str(error))
    raise_open_file_limit()
    results = {name: measure_web_service(name, load, arguments.cpu_bound_process) for name in arguments.services}
    print_web_table({arguments.load: results})


if __name__ == "__main__":
    main()
