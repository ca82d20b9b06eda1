"""The benchmark suites. Each takes a `Runner` and prints Markdown tables, which docs/performance.md quotes.

The docstring of a suite is its heading in the output and its description in `--help`, so it must be one line.
"""

from contextlib import nullcontext

from .databases import run_database
from .scripted_model import MARKDOWN_BY_SHAPE
from .tables import print_table, print_targets
from .web_load import Load, parse_load, print_web_table
from .web_services import SERVICES
from .workload import CHARACTERS_PER_JSON_DELTA

_MB = 1_000_000
_FAST_TOKEN_COUNT = 20_000
_FAST_WORKLOAD = {"token_count": _FAST_TOKEN_COUNT, "interval": 0}
_SHORT_WORKLOAD = {"token_count": 20, "interval": 0}
_BATCH_PROMPT_COUNT = 2000
_WEB_SERVICES = ("relay", "hub")
_CONVERSATION_SERVICES = ("flask-sqlite", "flask-postgresql", "django-postgresql")
_DATABASES_BY_INTERFACE = {
    "flask": ("memory", "sqlite", "postgresql"),
    "django": ("postgresql",),
    "serve": ("memory", "sqlite", "postgresql"),
}
_WEB_PEER = "fastapi-aiohttp"


def _select_metric(metrics_by_client, metric_name):
    """Return a dict that maps each client in `metrics_by_client` to its value of `metric_name`."""
    return {client: metrics[metric_name] for client, metrics in metrics_by_client.items()}


def _measure_cpu_per_call(runner, clients, workload_fields, **arguments):
    """Return a dict that maps each of `clients` to its CPU time per call, in seconds.

    `runner` runs the measurement `measure_cpu` with `workload_fields` and the keyword arguments `arguments`.
    """
    results = runner.measure_clients("measure_cpu", clients, workload_fields=workload_fields, **arguments)
    return _select_metric(results, "cpu_per_call")


def _compute_overhead_percent(value, baseline):
    return (value / baseline - 1) * 100


def _format_microseconds_per_token(seconds, token_count=_FAST_TOKEN_COUNT):
    return f"{seconds * 1e6 / token_count:.2f}"


def run_tokens_suite(runner):
    """Measure the CPU time of one fast stream and of a short call, through each interface."""
    library_clients = ["stream_chat", "stream", "events", "router", "workflow", "relay", "ai-sdk", "hub"]
    peer_clients = ["requests", "openai"]
    non_streaming_clients = ["chat", "requests chat", "openai chat"]
    fast_stream_clients = [*library_clients, "command", *peer_clients]
    short_call_clients = [*library_clients, *peer_clients, *non_streaming_clients]
    fast_cpu = _measure_cpu_per_call(runner, fast_stream_clients, _FAST_WORKLOAD, call_count=3)
    short_cpu = _measure_cpu_per_call(runner, short_call_clients, _SHORT_WORKLOAD, call_count=500)
    rows = []
    for client in fast_stream_clients + non_streaming_clients:
        fast_cell = _format_microseconds_per_token(fast_cpu[client]) if client in fast_cpu else ""
        short_cell = f"{short_cpu[client] * 1000:.2f}" if client in short_cpu else ""
        rows.append([client, fast_cell, short_cell])
    print_table(["Client", "µs per token, 20,000 tokens", "ms per call, 20 tokens"], rows)

    ratio_targets = (
        ("Fast stream", fast_cpu, "stream_chat", "openai", 15),
        ("Fast stream", fast_cpu, "stream_chat", "requests", 1.25),
        ("Fast stream", fast_cpu, "stream", "openai", 12),
        ("Short call", short_cpu, "stream_chat", "openai", 3),
        ("Short call", short_cpu, "stream_chat", "requests", 1),
        ("Short call", short_cpu, "chat", "openai chat", 3),
        ("Short call", short_cpu, "chat", "requests chat", 1),
    )
    target_rows = [
        runner.check_min_ratio(f"{label}: `{client}` uses less CPU than {peer}", cpu[peer] / cpu[client], minimum)
        for label, cpu, client, peer, minimum in ratio_targets
    ]
    router_overhead = _compute_overhead_percent(short_cpu["router"], short_cpu["stream_chat"])
    workflow_overhead = _compute_overhead_percent(fast_cpu["workflow"], fast_cpu["stream_chat"])
    target_rows.append(runner.check_upper_limit("Overhead of a router with an observer", router_overhead, 15, "%"))
    target_rows.append(runner.check_upper_limit("Overhead of a workflow, per token", workflow_overhead, 15, "%"))
    print_targets(target_rows)


def run_paced_suite(runner):
    """Measure the CPU time of 50 streams at 30 tokens per second, where each token needs a separate read."""
    clients = ["stream_chat", "blocks = False", "use_selector=False", "stream", "aiohttp", "requests", "openai"]
    results = runner.measure_clients("measure_token_delay", clients, stream_count=50)
    rows = [[client, f"{metrics['cpu_per_token'] * 1e6:.0f}"] for client, metrics in results.items()]
    print_table(["Client", "µs per token"], rows)


def run_protocols_suite(runner):
    """Compare each protocol with its SDK, on text, thinking and 1 MB of tool arguments."""
    peer_by_client = {"stream_chat": "openai", "Anthropic": "anthropic", "OpenAIResponses": "openai responses"}
    workload_by_delta_type = {
        "text": _FAST_WORKLOAD,
        "thinking": {**_FAST_WORKLOAD, "token_type": "thinking"},
        "tool": {**_FAST_WORKLOAD, "token_type": "tool", "token_count": _MB // CHARACTERS_PER_JSON_DELTA},
    }
    rows = []
    for client, peer in peer_by_client.items():
        for delta_type, workload in workload_by_delta_type.items():
            run_count = 1 if delta_type == "tool" else None
            cpu = _measure_cpu_per_call(runner, [client, peer], workload, run_count=run_count)
            target_row = runner.check_min_ratio(f"{client}, {delta_type}", cpu[peer] / cpu[client], 10)
            cpu_cells = [_format_microseconds_per_token(seconds, workload["token_count"]) for seconds in cpu.values()]
            rows.append([client, delta_type, *cpu_cells, target_row.comparison, target_row.status])
    print_table(["Provider", "Deltas", "sse_chat, µs per delta", "SDK, µs per delta", "Less CPU", "Met"], rows)


def run_native_suite(runner):
    """Compare the Ollama, Gemini and Bedrock protocols with the vendors' SDKs, on text and thinking."""
    peer_by_client = {"Ollama": "ollama", "GeminiNative": "google-genai", "Bedrock": "boto3"}
    long_token_count = 10 * _FAST_TOKEN_COUNT
    rows = []
    for client, peer in peer_by_client.items():
        for token_type in ("content", "thinking"):
            workload = {**_FAST_WORKLOAD, "token_type": token_type}
            cpu = _measure_cpu_per_call(runner, [client, peer], workload)
            long_stream_cpu = _measure_cpu_per_call(runner, [client], {**workload, "token_count": long_token_count})
            target_row = runner.check_min_ratio(f"{client}, {token_type}", cpu[peer] / cpu[client], 5)
            cpu_cells = [
                _format_microseconds_per_token(cpu[client]),
                _format_microseconds_per_token(long_stream_cpu[client], long_token_count),
                _format_microseconds_per_token(cpu[peer]),
            ]
            rows.append([client, token_type, *cpu_cells, target_row.comparison, target_row.status])
    headings = ["Provider", "Deltas", "sse_chat, µs per delta", "At ten times the length", "SDK", "Less CPU", "Met"]
    print_table(headings, rows)


def run_steps_suite(runner):
    """Measure a streamed loop of two tools and a 40-token response, and partial JSON values from 4-byte deltas."""
    json_clients = ["partials()", "openai"]
    loop_results = runner.measure_clients("steps.measure_tool_loop", ["ToolLoop", "pydantic-ai"])
    small_json_results = runner.measure_clients("steps.measure_partial_json", json_clients, document_bytes=10_000)
    large_json_results = runner.measure_clients("steps.measure_partial_json", json_clients, document_bytes=100_000)
    (concurrent_metrics,) = runner.measure_clients("steps.measure_concurrent_tools", [None]).values()
    results_by_task = {
        "A loop of two tools": loop_results,
        "10 KB of JSON": small_json_results,
        "100 KB of JSON": large_json_results,
    }
    rows = [
        [task, client, f"{metrics['cpu_per_call'] * 1000:.1f}"]
        for task, results in results_by_task.items()
        for client, metrics in results.items()
    ]
    print_table(["Task", "Client", "CPU, ms"], rows)
    loop_ratio = loop_results["pydantic-ai"]["cpu_per_call"] / loop_results["ToolLoop"]["cpu_per_call"]
    json_ratio = large_json_results["openai"]["cpu_per_call"] / large_json_results["partials()"]["cpu_per_call"]
    print_targets(
        [
            runner.check_min_ratio("Tool loop: less CPU than pydantic-ai", loop_ratio, 10),
            runner.check_upper_limit("Eight concurrent tools of 1 s", concurrent_metrics["total_time"], 1.1, " s"),
            runner.check_min_ratio("100 KB of JSON: less CPU than the SDK", json_ratio, 10),
        ]
    )


def _check_batch_targets(runner, case_label, limit_source, metrics):
    """Check the `metrics` of one batch against the targets for `limit_source`, and return one `TargetRow` per target.

    Each row description starts with `case_label`. `runner` records the missed targets.
    """
    max_rejected_percent = {"configured": 1, "headers": 5, "none": 10}[limit_source]
    max_duration_ratio = {"configured": 1.15, "headers": 1.25, "none": 1.5}[limit_source]
    failure_count = _BATCH_PROMPT_COUNT - metrics["success_count"]
    rejected_percent = metrics["rejected_fraction"] * 100
    return [
        runner.check_upper_limit(f"{case_label}: failed", failure_count, 1),
        runner.check_upper_limit(f"{case_label}: rejected", rejected_percent, max_rejected_percent, "%"),
        runner.check_upper_limit(f"{case_label}: time", metrics["duration_ratio"], max_duration_ratio, "×"),
    ]


def run_rates_suite(runner):
    """Send 2,000 prompts, 32 at a time, to a vendor whose request or token limit allows 200 in 2 s."""
    rows = []
    target_rows = []
    for limit_source, process_count in (("configured", 1), ("headers", 1), ("headers", 4), ("none", 1)):
        for algorithm, bottleneck in (("bucket", "requests"), ("window", "tokens")):
            includes_peers = algorithm == "bucket" and process_count == 1
            results = runner.measure_clients(
                "limits.measure_batch",
                ["map", "openai", "litellm"] if includes_peers else ["map"],
                run_count=1,
                limit_source=limit_source,
                algorithm=algorithm,
                bottleneck=bottleneck,
                process_count=process_count,
                prompt_count=_BATCH_PROMPT_COUNT,
            )
            case_cells = [limit_source, str(process_count), f"{algorithm}, {bottleneck}"]
            for client, metrics in results.items():
                rejected_cell = f"{metrics['rejected_fraction']:.1%}"
                duration_cell = f"{metrics['duration_ratio']:.2f}"
                rows.append([*case_cells, client, metrics["success_count"], rejected_cell, duration_cell])
            target_rows += _check_batch_targets(runner, ", ".join(case_cells), limit_source, results["map"])
    print_table(["Limit source", "Processes", "Vendor", "Client", "Succeeded", "Rejected", "Time over ideal"], rows)
    print_targets(target_rows)


def run_hedging_suite(runner):
    """Measure hedged requests when one first token in twenty takes 5 s."""
    results = runner.measure_clients("limits.measure_hedging", ["no hedge", "hedge"], run_count=1)
    latencies = _select_metric(results, "first_token_p99")
    request_counts = _select_metric(results, "request_count")
    rows = [[client, f"{latencies[client]:.2f}", request_counts[client]] for client in results]
    print_table(["Router", "First token p99, s", "Requests"], rows)
    request_overhead = _compute_overhead_percent(request_counts["hedge"], request_counts["no hedge"])
    print_targets(
        [
            runner.check_min_ratio("Lower p99 with hedging", latencies["no hedge"] / latencies["hedge"], 5),
            runner.check_upper_limit("Additional requests", request_overhead, 10, "%"),
        ]
    )


def _print_burst_table(results_by_load):
    rows = []
    for load_label, results in results_by_load.items():
        for client, metrics in results.items():
            time_cells = [f"{metrics[name]:.2f}" for name in ("total_time", "cpu_time", "first_token_p99")]
            rows.append([load_label, client, *time_cells, f"{metrics['memory_bytes_per_stream'] / 1000:.0f}"])
    print_table(["Load", "Client", "Total s", "CPU s", "First token p99, s", "KB per stream"], rows)


def run_pools_suite(runner):
    """Run 500 streams of 300 tokens, 3 s each, on pools of 100, 250 and 500 workers."""
    results_by_load = {}
    for worker_count in (100, 250, 500):
        results = runner.measure_clients("measure_burst", ["stream_chat"], stream_count=500, worker_count=worker_count)
        results_by_load[f"{worker_count} workers"] = results
    _print_burst_table(results_by_load)


def run_many_suite(runner):
    """Compare 500 and 2,000 concurrent streams with clients that use threads or an event loop."""
    clients = ["stream_chat", "blocks = False", "use_selector=False", "aiohttp", "requests"]
    results_by_load = {
        "500": runner.measure_clients("measure_burst", [*clients, "openai"], stream_count=500),
        "500, TLS": runner.measure_clients("measure_burst", clients, stream_count=500, **runner.tls_arguments),
        "2,000": runner.measure_clients("measure_burst", clients, stream_count=2000),
    }
    _print_burst_table(results_by_load)
    speedup_targets = (
        ("500", "stream_chat", {"openai": 4, "requests": 1.7, "aiohttp": 0.8}),
        ("500, TLS", "stream_chat", {"requests": 1.25, "aiohttp": 0.85}),
        ("2,000", "stream_chat", {"requests": 2.5, "aiohttp": 0.6}),
    )
    target_rows = []
    for load_label, client, min_speedup_by_peer in speedup_targets:
        total_times = _select_metric(results_by_load[load_label], "total_time")
        for peer, min_speedup in min_speedup_by_peer.items():
            speedup = total_times[peer] / total_times[client]
            target_rows.append(runner.check_min_ratio(f"{load_label}: speedup over {peer}", speedup, min_speedup))
    kilobytes_per_stream = results_by_load["2,000"]["stream_chat"]["memory_bytes_per_stream"] / 1000
    target_rows.append(runner.check_upper_limit("2,000: memory per stream", kilobytes_per_stream, 150, " KB"))
    print_targets(target_rows)


def _check_call_latency_targets(runner):
    """Measure the latency of `stream_chat` and `cancel` with `runner`, and return one `TargetRow` per measurement.

    Each latency is measured without load, and with 500 concurrent streams.
    """
    targets = (
        ("measure_submit_latency", "`stream_chat` returns", 1),
        ("measure_cancel_latency", "The server detects a cancellation", 10),
    )
    target_rows = []
    for function_name, label, limit_ms in targets:
        for stream_count in (0, 500):
            (metrics,) = runner.measure_clients(function_name, [None], stream_count=stream_count).values()
            description = f"{label}, p99, with a load of {stream_count} streams"
            target_rows.append(runner.check_upper_limit(description, metrics["latency_p99"] * 1000, limit_ms, " ms"))
    return target_rows


def run_latency_suite(runner):
    """Measure the latency of submitting, cancelling, token delivery, another thread, and startup."""
    target_rows = _check_call_latency_targets(runner)
    rows = []

    def add_comparison_row(label, results, metric_name, decimals):
        """Append a row labeled `label` to `rows`, which compares the metric `metric_name` of the clients in `results`.

        `results` holds the sse_chat client, followed by the peer. The cells have `decimals` decimal places. Return both
        values, in milliseconds.
        """
        _, peer = results
        library_ms, peer_ms = (metrics[metric_name] * 1000 for metrics in results.values())
        rows.append([label, f"{library_ms:.{decimals}f} ms", f"{peer_ms:.{decimals}f} ms ({peer})"])
        return library_ms, peer_ms

    for stream_count in (1, 50):
        results = runner.measure_clients("measure_token_delay", ["stream_chat", "requests"], stream_count=stream_count)
        library_ms, peer_ms = add_comparison_row(f"Token delay, p99, {stream_count} at once", results, "delay_p99", 2)
        description = f"Token delay above plain requests, {stream_count} at once"
        target_rows.append(runner.check_upper_limit(description, library_ms - peer_ms, 1, " ms"))
    add_comparison_row("First-token delay, p50, 50 at once", results, "first_token_delay_p50", 2)

    results = runner.measure_clients("measure_other_thread_latency", ["stream_chat", "openai"])
    library_ms, peer_ms = add_comparison_row("Maximum delay of another thread, 500 streams", results, "max_latency", 0)
    description = "Delay of another thread: lower than with the SDK"
    target_rows.append(runner.check_min_ratio(description, peer_ms / library_ms, 10))

    results = runner.measure_clients("measure_startup", ["sse_chat", "openai"])
    library_ms, peer_ms = add_comparison_row("Importing and creating a provider", results, "startup_time", 0)
    target_rows.append(runner.check_min_ratio("Startup: faster than the SDK", peer_ms / library_ms, 3))
    print_table(["Metric", "sse_chat", "Peer"], rows)
    print_targets(target_rows)


def run_failover_suite(runner):
    """Measure failover when the first provider refuses connections."""
    results = runner.measure_clients("measure_failover", ["router", "litellm", "litellm tuned"])
    latencies_ms = {client: metrics["first_token_latency"] * 1000 for client, metrics in results.items()}
    print_table(["Client", "First token, ms"], [[client, f"{value:.1f}"] for client, value in latencies_ms.items()])
    print_targets([runner.check_upper_limit("First token from the second provider", latencies_ms["router"], 20, " ms")])


def _check_streams_completed(runner, label, web_metrics):
    """Check that no item of `web_metrics` has a rejected or failed stream, and return a `TargetRow` for `label`."""
    incomplete_count = sum(metrics["rejected_count"] + metrics["failed_count"] for metrics in web_metrics)
    return runner.check_upper_limit(f"{label}: rejected or failed streams", incomplete_count, 1)


def _check_web_targets(runner, service, results_by_load):
    """Compare `service` with `_WEB_PEER` in `results_by_load`, and return one `TargetRow` per target."""

    def get_values(load_name, metric_name):
        results = results_by_load[load_name]
        return results[service][metric_name], results[_WEB_PEER][metric_name]

    def check_max_ratio(load_name, label, metric_name, maximum):
        value, peer_value = get_values(load_name, metric_name)
        description = f"{service}, {load_name}: {label} relative to the peer"
        return runner.check_upper_limit(description, value / peer_value, maximum, "×")

    def check_min_reduction(load_name, label, metric_name, minimum):
        value, peer_value = get_values(load_name, metric_name)
        description = f"{service}, {load_name}: lower {label} than the peer"
        return runner.check_min_ratio(description, peer_value / value, minimum)

    latency, peer_latency = get_values("50", "latency_p99")
    return [
        runner.check_upper_limit(f"{service}, 50: p99 above the peer", (latency - peer_latency) * 1000, 10, " ms"),
        check_max_ratio("50", "CPU", "cpu_per_token", 1.2),
        check_max_ratio("1000", "CPU", "cpu_per_token", 0.55),
        check_max_ratio("1000", "memory", "peak_memory_bytes", 1.15),
        check_min_reduction("1000", "p99", "latency_p99", 20),
        check_min_reduction("1400", "p99", "latency_p99", 40),
        check_max_ratio("short:100", "CPU per stream", "cpu_per_stream", 1.2),
        check_min_reduction("burst:1000", "first-token p99", "first_token_p99", 3),
    ]


def run_web_suite(runner):
    """Load-test one web worker that relays a TLS model server, and compare it with FastAPI on aiohttp."""

    def measure_services(load_name, *extra_services, **arguments):
        services = [*_WEB_SERVICES, _WEB_PEER, *extra_services]
        return runner.measure_clients("measure_web_service", services, load=parse_load(load_name), **arguments)

    results_by_load = {
        "50": measure_services("50", "fastapi-openai"),
        **{load_name: measure_services(load_name) for load_name in ("1000", "1400", "short:100", "burst:1000")},
    }
    contended_results = measure_services("1000", has_cpu_bound_process=True)
    print_web_table({**results_by_load, "1000, with a CPU-bound process": contended_results})
    target_rows = []
    for service in _WEB_SERVICES:
        target_rows += _check_web_targets(runner, service, results_by_load)
        service_metrics = [results[service] for results in results_by_load.values()]
        target_rows.append(_check_streams_completed(runner, service, service_metrics))
    print_targets(target_rows)


def run_busy_suite(runner):
    """Measure the median longest token gap of 200 streams at 30 tokens per second, while a CPU-bound thread runs."""
    clients = ["stream_chat", "blocks = False", "use_selector=False", "stream"]
    services = [*_WEB_SERVICES, "hub-two-workers", "hub-redis"]
    results = runner.measure_clients("measure_cpu_contention", clients, stream_count=200)
    load = Load(request_count=200, arrival_period=1, token_count=200)
    web_results = runner.measure_clients("measure_web_service", services, load=load, has_cpu_bound_thread=True)
    token_gaps = _select_metric(results | web_results, "median_max_token_gap")
    target_rows = [runner.check_upper_limit(client, gap * 1000, 200, " ms") for client, gap in token_gaps.items()]
    print_targets([*target_rows, _check_streams_completed(runner, "Web services", web_results.values())])


def _build_atypical_inputs(scale):
    """Return the `measure_cpu` arguments for each input that the read path is not optimized for, keyed by label.

    The size of each input is multiplied by `scale`.
    """
    stream_workload = {"token_count": int(_FAST_TOKEN_COUNT * scale), "interval": 0}
    payload_bytes = int(5 * _MB * scale)
    large_delta_workload = {"token_count": 1, "interval": 0, "repeat_count": payload_bytes // len(" the")}
    return {
        "Varying envelopes": {"workload_fields": {**stream_workload, "envelope": "varying"}},
        "Chinese": {"workload_fields": {**stream_workload, "language": "chinese"}},
        "CRLF": {"workload_fields": {**stream_workload, "framing": "crlf"}},
        "gzip": {"workload_fields": {**stream_workload, "framing": "gzip"}},
        "not chunked": {"workload_fields": {**stream_workload, "framing": "close"}},
        "5 MB delta": {"workload_fields": large_delta_workload},
        "5 MB prompt": {"workload_fields": _SHORT_WORKLOAD, "prompt_type": "long", "prompt_size": payload_bytes},
        "1,000 messages": {
            "workload_fields": _SHORT_WORKLOAD,
            "prompt_type": "history",
            "prompt_size": int(1000 * scale),
        },
    }


def run_wide_suite(runner):
    """Measure the CPU ms per call of atypical inputs through each interface, and the growth from 10% to full size."""
    library_clients = ["chat", "stream_chat", "stream", "events", "router", "relay", "hub", "command"]
    all_clients = [*library_clients, "requests", "openai"]
    small_inputs = _build_atypical_inputs(0.1)
    rows = []
    for label, full_input in _build_atypical_inputs(1).items():
        full_results = runner.measure_clients("measure_cpu", all_clients, run_count=1, call_count=3, **full_input)
        small_results = runner.measure_clients(
            "measure_cpu", library_clients, run_count=1, call_count=3, **small_inputs[label]
        )
        time_growth = max(
            full_results[client]["cpu_per_call"] / small_results[client]["cpu_per_call"] for client in library_clients
        )
        # Below 1 MB, a change in resident memory reflects the allocator more than the call.
        memory_growth = max(
            full_results[client]["memory_increase_bytes"] / max(small_results[client]["memory_increase_bytes"], _MB)
            for client in library_clients
        )
        cpu_cells = [f"{metrics['cpu_per_call'] * 1000:.1f}" for metrics in full_results.values()]
        rows.append([label, *cpu_cells, f"{time_growth:.1f}×", f"{memory_growth:.1f}×"])
    print_table(["Input", *all_clients, "Maximum growth: time", "memory"], rows)


def run_history_suite(runner):
    """Measure the CPU time of a call with 1,000 and 10,000 messages, with and without `max_history_tokens`."""
    rows = []
    target_rows = []
    for max_history_tokens in (None, 8000, 1_000_000):
        small_metrics, large_metrics = (
            runner.measure_clients(
                "measure_history_cpu", [None], message_count=message_count, max_history_tokens=max_history_tokens
            )[None]
            for message_count in (1000, 10_000)
        )
        cpu_cells = [f"{metrics['cpu_per_call'] * 1000:.1f}" for metrics in (small_metrics, large_metrics)]
        rows.append([max_history_tokens, *cpu_cells, f"{large_metrics['dropped_message_count']:.0f}"])
        time_growth = large_metrics["cpu_per_call"] / small_metrics["cpu_per_call"]
        description = f"Growth for 10× the messages, max_history_tokens={max_history_tokens}"
        target_rows.append(runner.check_upper_limit(description, time_growth, 15, "×"))
    print_table(["max_history_tokens", "ms, 1,000 messages", "ms, 10,000 messages", "Dropped of 10,000"], rows)
    print_targets(target_rows)


def _run_conversation_streams(runner):
    """Compare each conversation service with the hub at 300 streams, print the tables, and return the target rows."""
    results = runner.measure_clients("measure_web_service", ["hub", *_CONVERSATION_SERVICES], load=parse_load("300"))
    print_web_table({"300": results})
    rows = []
    target_rows = [_check_streams_completed(runner, "All services", results.values())]
    for service in _CONVERSATION_SERVICES:
        metrics = results[service]
        cpu_ratio = metrics["cpu_per_token"] / results["hub"]["cpu_per_token"]
        added_ms = (metrics["first_token_p50"] - results["hub"]["first_token_p50"]) * 1000
        held_count = metrics["median_held_connections"]
        rows.append([service, f"{held_count:.0f}", f"{metrics['peak_held_connections']:.0f}"])
        target_rows += [
            runner.check_upper_limit(f"{service}: CPU per token relative to the hub", cpu_ratio, 1.25, "×"),
            runner.check_upper_limit(f"{service}: first-token p50 above the hub", added_ms, 15, " ms"),
            runner.check_upper_limit(f"{service}: held connections, median", held_count, 1),
        ]
    print_table(["Service", "Held connections, median", "Held connections, peak"], rows)
    return target_rows


def _run_conversation_loading(runner):
    """Load 1,000 and 10,000 messages from the store of each service, print a table, and return the target rows."""
    rows = []
    target_rows = []
    for service in _CONVERSATION_SERVICES:
        with run_database(SERVICES[service].database) as database_url:
            arguments = {"database_url": database_url, "uses_django": service.startswith("django")}
            small_metrics, large_metrics = (
                runner.measure_clients(
                    "conversations.measure_message_loading", [None], message_count=message_count, **arguments
                )[None]
                for message_count in (1000, 10_000)
            )
        time_cells = [f"{metrics['load_time'] * 1000:.0f}" for metrics in (small_metrics, large_metrics)]
        rows.append([service, *time_cells, f"{large_metrics['query_count']:.0f}"])
        time_growth = large_metrics["load_time"] / small_metrics["load_time"]
        added_query_count = large_metrics["query_count"] - small_metrics["query_count"]
        target_rows += [
            runner.check_upper_limit(f"{service}: growth for 10× the messages", time_growth, 15, "×"),
            runner.check_upper_limit(f"{service}: additional queries for 10× the messages", added_query_count, 1),
        ]
    print_table(["Service", "ms, 1,000 messages", "ms, 10,000 messages", "Queries"], rows)
    return target_rows


def run_conversations_suite(runner):
    """Compare stored conversations with the hub at 300 streams, and load 1,000 and 10,000 stored messages."""
    print_targets([*_run_conversation_streams(runner), *_run_conversation_loading(runner)])


def _print_milliseconds(first_heading, durations_by_label):
    """Print a row for each label in `durations_by_label`, whose values map column headings to seconds."""
    headings = list(dict.fromkeys(name for durations in durations_by_label.values() for name in durations))
    rows = [
        [label, *(f"{durations[name] * 1000:.1f}" if name in durations else "" for name in headings)]
        for label, durations in durations_by_label.items()
    ]
    print_table([first_heading, *headings], rows)


def run_routes_suite(runner):
    """Measure the ms to the first token, and to list conversations, through each framework and store."""
    results = {}
    for interface, databases in _DATABASES_BY_INTERFACE.items():
        for database in databases:
            with nullcontext() if database == "memory" else run_database(database) as database_url:
                results[f"{interface}, {database}"] = runner.measure_clients(
                    "routes.measure_routes", [None], run_count=1, interface=interface, database_url=database_url
                )[None]
    _print_milliseconds("Service", results)


def run_tools_suite(runner):
    """Measure the CPU ms of approvals, tool results and generated files, and the ms of an MCP call, at two sizes."""
    feature_results = {}
    mcp_results = {}
    for label, byte_count in {"1 KB": 1000, "5 MB": 5 * _MB}.items():
        results = runner.measure_clients(
            "tool_calls.measure_tool_features", ["chat", "stream", "stream_chat", "hub"], byte_count=byte_count
        )
        feature_results |= {f"{label}, {interface}": metrics for interface, metrics in results.items()}
        mcp_results[label] = runner.measure_clients("tool_calls.measure_mcp_call", [None], byte_count=byte_count)[None]
    _print_milliseconds("Payload", feature_results)
    _print_milliseconds("MCP result", mcp_results)


def run_element_suite(runner):
    """Measure the chat element in Chromium: loading, opening a conversation, and rendering a response."""
    rows = []
    for round_trip_ms in (0, 50):
        metrics = runner.measure_clients("element.measure_page_load", [None], round_trip_ms=round_trip_ms)[None]
        time_cells = [f"{metrics[name] * 1000:.0f}" for name in ("load_time", "reload_time")]
        rows.append([round_trip_ms, *time_cells, metrics["request_count"], metrics["byte_count"]])
    print_table(["Round trip, ms", "Load, ms", "Reload, ms", "Requests", "Bytes"], rows)
    rows = []
    paced_inputs = [("write paced", message_count) for message_count in (0, 10, 100, 2000)]
    fast_inputs = [(f"write {shape} {size}", 0) for shape in MARKDOWN_BY_SHAPE for size in (20_000, 200_000)]
    for prompt, message_count in paced_inputs + fast_inputs:
        arguments = {"prompt": prompt, "message_count": message_count}
        metrics = runner.measure_clients("element.measure_response", [None], **arguments)[None]
        time_cells = [f"{metrics[name] * 1000:.0f}" for name in ("open_time", "lag", "longest_task")]
        rows.append([prompt, message_count, *time_cells, f"{metrics['cpu_share']:.1%}"])
    print_table(["Prompt", "Messages", "Opening, ms", "Lag, ms", "Longest task, ms", "Main thread CPU"], rows)


SUITES = {
    "tokens": run_tokens_suite,
    "paced": run_paced_suite,
    "protocols": run_protocols_suite,
    "native": run_native_suite,
    "steps": run_steps_suite,
    "wide": run_wide_suite,
    "history": run_history_suite,
    "pools": run_pools_suite,
    "many": run_many_suite,
    "latency": run_latency_suite,
    "failover": run_failover_suite,
    "rates": run_rates_suite,
    "hedging": run_hedging_suite,
    "web": run_web_suite,
    "busy": run_busy_suite,
    "conversations": run_conversations_suite,
    "routes": run_routes_suite,
    "tools": run_tools_suite,
    "element": run_element_suite,
}
