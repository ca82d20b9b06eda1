"""The measurements against the load server, and the entry point of the process that runs one measurement.

`python -m benchmarks.measurements` reads a function name and its arguments from stdin, and prints the metrics, both as
JSON. In each function, `origin` is the address of the load server, and `client` is the name of a client in clients.py.
Durations are in seconds.
"""

import os
import socket
import sys
import threading
import time
import urllib.request
from dataclasses import asdict
from importlib import import_module
from itertools import pairwise

import orjson
import psutil

import sse_chat
from sse_chat._bench.load import StreamRecorder, run_load
from sse_chat._bench.measurement import compute_percentile, summarize_samples
from sse_chat._bench.processes import get_peak_memory_bytes, raise_open_file_limit

from .clients import API_KEY, CLIENT_FACTORIES, ClientConfig, create_stream_starter, import_litellm
from .cpu_load import run_cpu_bound_loop
from .workload import BenchmarkWorkload

_BURST_WORKLOAD = BenchmarkWorkload(300, 0.01)
_WARM_UP_TOKEN_COUNT = 20
_IDLE_SAMPLING_SECONDS = 2
_HISTORY_CALL_COUNT = 20

_SHORT_CALL_COUNT = 500
_SHORT_CALL_WORKER_COUNT = 50
_SHORT_CALL_INTERVAL_SECONDS = 0.005

_CANCELLED_WORKLOAD = BenchmarkWorkload(3000, 0.01)
_CANCELLED_STREAM_COUNT = 100
_CANCEL_INTERVAL_SECONDS = 0.015
_FIRST_TOKEN_TIMEOUT_SECONDS = 10

_SOCKET_TASK_STREAM_COUNT = 500
_SOCKET_TASK_INTERVAL_SECONDS = 0.01

_CPU_CONTENTION_WORKLOAD = BenchmarkWorkload(200, 1 / 30)
_CPU_CONTENTION_DELAY_SECONDS = 1.5

_CLOCK_WORKLOAD = BenchmarkWorkload(120, 1 / 30, "clock")
_FAILOVER_WORKLOAD = BenchmarkWorkload(5, 0)


def _build_messages(prompt_type="short", prompt_size=0):
    """Return the messages for `prompt_type`, which is "short", "long" or "history".

    A "long" prompt has `prompt_size` characters, and a "history" has `prompt_size` messages.
    """
    if prompt_type == "short":
        return [{"role": "user", "content": "Tell a story."}]
    if prompt_type == "long":
        return [{"role": "user", "content": "word " * (prompt_size // len("word "))}]
    # The roles alternate, and the last message is from the user.
    return [
        {"role": "user" if (prompt_size - index) % 2 else "assistant", "content": f"Turn {index}. " * 20}
        for index in range(prompt_size)
    ]


def _discard_text(text):
    """Discard `text`. Warm-up requests use this function as their `on_text` callback."""


def _get_resident_memory_bytes():
    return psutil.Process().memory_info().rss


def measure_cpu(origin, client, workload_fields, call_count=1, prompt_type="short", prompt_size=0):
    """Make `call_count` calls with `client` to `origin`, and return the CPU time per call and the peak memory increase.

    `workload_fields` holds the `BenchmarkWorkload` arguments. `prompt_type` and `prompt_size` are passed to
    `_build_messages`. The CPU time covers all threads, and excludes the warm-up requests.
    """
    workload = BenchmarkWorkload(**workload_fields)
    messages = _build_messages(prompt_type, prompt_size)
    create_client = CLIENT_FACTORIES[client]
    warm_up_url = origin + BenchmarkWorkload(_WARM_UP_TOKEN_COUNT, 0, workload.token_type).build_path()
    create_client(ClientConfig(warm_up_url))(_discard_text)
    send_request = create_client(ClientConfig(origin + workload.build_path(), messages=messages))
    if call_count > 1:
        send_request(_discard_text)

    deltas_by_call = [[] for _ in range(call_count)]
    initial_memory_bytes = _get_resident_memory_bytes()
    start_cpu_time = time.process_time()
    for deltas in deltas_by_call:
        send_request(deltas.append)
    cpu_time = time.process_time() - start_cpu_time
    memory_increase_bytes = get_peak_memory_bytes() - initial_memory_bytes

    expected_text = "".join(workload.build_tokens())
    for deltas in deltas_by_call:
        # A relay client passes a function, which parses the events outside the timed section.
        text = "".join(delta() if callable(delta) else delta for delta in deltas)
        assert text == expected_text, f"{client}: unexpected response text"
    return {"cpu_per_call": cpu_time / call_count, "memory_increase_bytes": max(memory_increase_bytes, 0)}


def measure_history_cpu(origin, message_count, max_history_tokens):
    """Return the CPU time of a `chat` call to `origin` with a history of `message_count` messages.

    `max_history_tokens` is the option of the call, or None. The metrics include the number of dropped messages.
    """
    provider = ClientConfig(origin + BenchmarkWorkload(_WARM_UP_TOKEN_COUNT, 0).build_path()).create_provider()
    messages = _build_messages("history", message_count)
    result = provider.chat(messages, max_history_tokens=max_history_tokens)
    start_cpu_time = time.process_time()
    for _ in range(_HISTORY_CALL_COUNT):
        provider.chat(messages, max_history_tokens=max_history_tokens)
    cpu_time = time.process_time() - start_cpu_time
    return {"cpu_per_call": cpu_time / _HISTORY_CALL_COUNT, "dropped_message_count": result.stats.dropped_message_count}


def _run_verified_load(start_stream, stream_count, workload: BenchmarkWorkload, arrival_rate=None):
    """Start `stream_count` streams with `start_stream`, wait for them to finish, and return the `Measurement`.

    `arrival_rate` is in streams per second, or None for a burst. Assert that every stream completed with the text of
    `workload`.
    """
    expected_text = None if workload.token_type == "clock" else "".join(workload.build_tokens())
    measurement = summarize_samples(run_load(start_stream, stream_count, arrival_rate, expected_text))
    assert measurement.completed_count == stream_count, (
        f"only {measurement.completed_count} of {stream_count} streams completed: {measurement.most_common_error}"
    )
    return measurement


def _run_recorded_load(start_stream, stream_count, workload, arrival_rate=None):
    """Run `_run_verified_load`, and return its `Measurement` and the `StreamRecorder` of each stream.

    `start_stream`, `stream_count`, `workload` and `arrival_rate` have the same meaning as in that function.
    """
    recorders = []

    def start_recorded_stream(recorder):
        recorders.append(recorder)
        start_stream(recorder)

    measurement = _run_verified_load(start_recorded_stream, stream_count, workload, arrival_rate)
    return measurement, recorders


def _sample_during_load(origin, client, stream_count, take_sample):
    """Call `take_sample()` repeatedly while `client` runs `stream_count` streams from `origin`, and return the samples.

    If `stream_count` is 0, the sampling lasts `_IDLE_SAMPLING_SECONDS`.
    """
    config = ClientConfig(origin + _BURST_WORKLOAD.build_path(), worker_count=max(stream_count, 1))
    start_stream = create_stream_starter(client, config)
    if stream_count:
        load_thread = threading.Thread(target=_run_verified_load, args=(start_stream, stream_count, _BURST_WORKLOAD))
    else:
        load_thread = threading.Thread(target=time.sleep, args=(_IDLE_SAMPLING_SECONDS,))
    thread_errors = []
    threading.excepthook = thread_errors.append
    load_thread.start()
    samples = []
    while load_thread.is_alive():
        samples.append(take_sample())
    assert not thread_errors, thread_errors
    return samples


def measure_burst(origin, client, stream_count, worker_count=None, ca_file=None):
    """Start `stream_count` streams at once with `client`, and return the `Measurement` fields and memory per stream.

    The pool has `worker_count` workers (default: `stream_count`). `ca_file` is the CA certificate of a TLS `origin`.
    """
    config = ClientConfig(origin + _BURST_WORKLOAD.build_path(), ca_file, worker_count or stream_count)
    start_stream = create_stream_starter(client, config)
    initial_memory_bytes = _get_resident_memory_bytes()
    measurement = _run_verified_load(start_stream, stream_count, _BURST_WORKLOAD)
    memory_increase_bytes = measurement.peak_memory_bytes - initial_memory_bytes
    return {**asdict(measurement), "memory_bytes_per_stream": memory_increase_bytes / stream_count}


def measure_submit_latency(origin, stream_count):
    """Return the p99 time that `stream_chat` takes to return its handle.

    The samples are `stream_count` concurrent streams from `origin`, and `_SHORT_CALL_COUNT` (500) one-token calls that
    are submitted while those streams run.
    """
    burst_config = ClientConfig(
        origin + _BURST_WORKLOAD.build_path(), worker_count=stream_count + _SHORT_CALL_WORKER_COUNT
    )
    burst_provider = burst_config.create_provider()
    short_call_config = ClientConfig(origin + BenchmarkWorkload(1, 0).build_path())
    short_call_provider = short_call_config.create_provider(executor=burst_provider.executor)
    short_call_provider.stream_chat("Hi").result()
    latencies = []

    def submit_timed_call(provider):
        start_time = time.perf_counter()
        handle = provider.stream_chat("Hi")
        latencies.append(time.perf_counter() - start_time)
        return handle

    handles = [submit_timed_call(burst_provider) for _ in range(stream_count)]
    for _ in range(_SHORT_CALL_COUNT):
        handles.append(submit_timed_call(short_call_provider))
        time.sleep(_SHORT_CALL_INTERVAL_SECONDS)
    assert all(handle.result().content for handle in handles)
    return {"latency_p99": compute_percentile(latencies, 99)}


def measure_cancel_latency(origin, stream_count):
    """Return the p99 time from `cancel()` until the load server at `origin` detects the disconnect.

    `stream_count` other streams run as background load. The timestamps of the two processes are comparable, because the
    monotonic clock is system-wide.
    """
    config = ClientConfig(origin + _CANCELLED_WORKLOAD.build_path(), worker_count=_CANCELLED_STREAM_COUNT)
    provider = config.create_provider()
    first_token_events = []
    running_calls = []
    for index in range(_CANCELLED_STREAM_COUNT):
        label = f"c{os.getpid()}_{index}"
        first_token_event = threading.Event()
        handle = provider.stream_chat("Hi", lambda _, event=first_token_event: event.set(), extra_body={"label": label})
        first_token_events.append(first_token_event)
        running_calls.append((label, handle))
    assert all(event.wait(_FIRST_TOKEN_TIMEOUT_SECONDS) for event in first_token_events)
    cancel_times = {}

    def cancel_next_call():
        time.sleep(_CANCEL_INTERVAL_SECONDS)
        if running_calls:
            label, handle = running_calls.pop()
            cancel_times[label] = time.monotonic()
            handle.cancel()

    _sample_during_load(origin, "stream_chat", stream_count, cancel_next_call)
    direct_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    disconnect_times = orjson.loads(direct_opener.open(f"{origin}/departures").read())
    latencies = [disconnect_times[label] - cancel_time for label, cancel_time in cancel_times.items()]
    return {"latency_p99": compute_percentile(latencies, 99)}


def measure_other_thread_latency(origin, client):
    """Return the maximum time that ten consecutive socket calls take on a thread that is unrelated to any stream.

    During the measurement, `client` runs `_SOCKET_TASK_STREAM_COUNT` (500) streams from `origin`.
    """
    sender, receiver = socket.socketpair()

    def time_socket_calls():
        time.sleep(_SOCKET_TASK_INTERVAL_SECONDS)
        start_time = time.perf_counter()
        for _ in range(5):
            sender.send(b"x")
            receiver.recv(1)
        return time.perf_counter() - start_time

    return {"max_latency": max(_sample_during_load(origin, client, _SOCKET_TASK_STREAM_COUNT, time_socket_calls))}


def measure_cpu_contention(origin, client, stream_count):
    """Run `stream_count` streams from `origin` with `client`, while a CPU-bound thread contends for the GIL.

    Return the median, over all streams, of the longest interval between two consecutive tokens.
    """
    config = ClientConfig(origin + _CPU_CONTENTION_WORKLOAD.build_path(), worker_count=stream_count)
    start_stream = create_stream_starter(client, config)
    threading.Timer(_CPU_CONTENTION_DELAY_SECONDS, run_cpu_bound_loop).start()
    _, recorders = _run_recorded_load(start_stream, stream_count, _CPU_CONTENTION_WORKLOAD)
    max_token_gaps = [
        max(later - earlier for earlier, later in pairwise(recorder.token_times)) for recorder in recorders
    ]
    return {"median_max_token_gap": compute_percentile(max_token_gaps, 50)}


def measure_token_delay(origin, client, stream_count):
    """Run `stream_count` streams from `origin` with `client`, and return token delay percentiles and CPU per token.

    The delay of a token is the time from when the server writes it until the client delivers it. The streams arrive
    over about one second.
    """
    config = ClientConfig(origin + _CLOCK_WORKLOAD.build_path(), worker_count=stream_count)
    start_stream = create_stream_starter(client, config)
    measurement, recorders = _run_recorded_load(start_stream, stream_count, _CLOCK_WORKLOAD, arrival_rate=stream_count)
    token_delays = []
    first_token_delays = []
    for recorder in recorders:
        timed_tokens = zip(recorder.tokens, recorder.token_times, strict=True)
        stream_delays = [receive_time - float(token) for token, receive_time in timed_tokens]
        token_delays.extend(stream_delays)
        first_token_delays.append(stream_delays[0])
    return {
        "delay_p99": compute_percentile(token_delays, 99),
        "first_token_delay_p50": compute_percentile(first_token_delays, 50),
        "cpu_per_token": measurement.cpu_time / len(token_delays),
    }


def measure_failover(origin, client):
    """Return the first-token latency of `client` when its primary provider refuses connections.

    The fallback provider uses the load server at `origin`.
    """
    create_client = _FAILOVER_CLIENT_FACTORIES[client]
    # A port that is bound but not listening refuses connections.
    with socket.socket() as refusing_socket:
        refusing_socket.bind(("127.0.0.1", 0))
        refusing_url = f"http://127.0.0.1:{refusing_socket.getsockname()[1]}/v1"
        healthy_url = origin + _FAILOVER_WORKLOAD.build_path()
        create_client(healthy_url, healthy_url)(_discard_text)
        send_request = create_client(refusing_url, healthy_url)
        recorder = StreamRecorder(arrival_time=0)
        start_time = time.monotonic()
        send_request(recorder.record_token)
    assert "".join(recorder.tokens) == "".join(_FAILOVER_WORKLOAD.build_tokens())
    return {"first_token_latency": recorder.token_times[0] - start_time}


def _create_router_failover_client(primary_url, fallback_url):
    router = sse_chat.Router([ClientConfig(url).create_provider() for url in (primary_url, fallback_url)])
    return lambda on_text: router.stream_chat("Hi", on_text).result()


def _create_litellm_failover_client(primary_url, fallback_url, **router_options):
    models = [
        {"model_name": name, "litellm_params": {"model": "openai/m", "api_base": url, "api_key": API_KEY}}
        for name, url in (("first", primary_url), ("second", fallback_url))
    ]
    router = import_litellm().Router(model_list=models, fallbacks=[{"first": ["second"]}], **router_options)

    def send_request(on_text):
        for chunk in router.completion(model="first", messages=_build_messages(), stream=True):
            if chunk.choices and chunk.choices[0].delta.content:
                on_text(chunk.choices[0].delta.content)

    return send_request


def _create_litellm_client_without_retries(primary_url, fallback_url):
    return _create_litellm_failover_client(
        primary_url, fallback_url, num_retries=0, default_litellm_params={"max_retries": 0}
    )


_FAILOVER_CLIENT_FACTORIES = {
    "router": _create_router_failover_client,
    "litellm": _create_litellm_failover_client,
    "litellm tuned": _create_litellm_client_without_retries,
}


def run_measurement():
    """Read a JSON task from stdin, call its `function` with its `arguments`, and print the metrics as JSON.

    The `function` field is the name of a function in this module, or has the form `module.function` for another module
    of this package.
    """
    raise_open_file_limit()
    task = orjson.loads(sys.stdin.buffer.readline())
    # Otherwise `sse-chat ask` would read stdin as a piped prompt.
    sys.stdin = None
    module_name, _, function_name = task["function"].rpartition(".")
    module = import_module(f"benchmarks.{module_name}") if module_name else sys.modules[__name__]
    metrics = getattr(module, function_name)(**task["arguments"])
    print(orjson.dumps(metrics).decode(), flush=True)
    os._exit(0)


if __name__ == "__main__":
    run_measurement()
