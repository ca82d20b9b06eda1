"""Measurements of batches under rate limits, and of hedged requests, against an in-process `FakeServer`."""

import multiprocessing
import random
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import sse_chat
from sse_chat._bench.measurement import compute_percentile
from sse_chat.testing import FakeServer, Pause, Reply

from .clients import API_KEY, ClientConfig, create_openai_sdk, import_litellm
from .limited_vendor import RateLimitedVendor

_BATCH_CONCURRENCY = 32
# Real vendors use a minute. A shorter period shortens the benchmark.
_RATE_LIMIT_PERIOD_SECONDS = 2
# A request costs about 160 tokens on average, so the token limit is reached first only with the lower value.
_AMPLE_TOKENS_PER_REQUEST = 400
_MEAN_TOKENS_PER_REQUEST = 160

_HEDGING_CALL_COUNT = 1000
_HEDGING_THREAD_COUNT = 50
_HEDGE_DELAY_SECONDS = 0.3
_SLOW_RESPONSE_PROBABILITY = 0.05
_SLOW_FIRST_TOKEN_SECONDS = 5
_NORMAL_FIRST_TOKEN_SECONDS = 0.05


class _Limits(NamedTuple):
    """The `request_limit` and the `token_limit` that the vendor enforces per `period` seconds."""

    request_limit: int
    token_limit: int
    period: float


def _prepare_map_batch(config, prompts, limits):
    provider = config.create_provider(rate_limit=sse_chat.RateLimit(*limits) if limits else None)
    return lambda: [getattr(result, "content", None) for result in provider.map(prompts, _BATCH_CONCURRENCY)]


def _prepare_thread_pool_batch(create_completion, prompts):
    def send_prompt(prompt):
        try:
            completion = create_completion(model="m", messages=[{"role": "user", "content": prompt}])
            return completion.choices[0].message.content
        except Exception:
            return None

    return lambda: list(ThreadPoolExecutor(_BATCH_CONCURRENCY).map(send_prompt, prompts))


def _prepare_openai_batch(config, prompts, limits):
    return _prepare_thread_pool_batch(create_openai_sdk(config).chat.completions.create, prompts)


def _prepare_litellm_batch(config, prompts, limits):
    litellm_params = {"model": "openai/m", "api_base": config.base_url, "api_key": API_KEY}
    if limits:
        litellm_params["rpm"] = int(limits.request_limit * 60 / limits.period)
        litellm_params["tpm"] = int(limits.token_limit * 60 / limits.period)
    router = import_litellm().Router([{"model_name": "m", "litellm_params": litellm_params}])
    return _prepare_thread_pool_batch(router.completion, prompts)


# Each factory returns `run_batch()`, which returns the response text for each prompt, or None for a failed request.
_BATCH_FACTORIES = {"map": _prepare_map_batch, "openai": _prepare_openai_batch, "litellm": _prepare_litellm_batch}


def _run_batch_process(client, base_url, prompts, limits, start_barrier, success_count_queue):
    """Wait on `start_barrier`, send `prompts` to `base_url`, and put the success count in `success_count_queue`.

    `client` is a key of `_BATCH_FACTORIES`, and is configured with `limits`. A response succeeds if it equals its
    prompt.
    """
    run_batch = _BATCH_FACTORIES[client](ClientConfig(base_url, worker_count=_BATCH_CONCURRENCY), prompts, limits)
    start_barrier.wait()
    responses = run_batch()
    success_count_queue.put(sum(1 for response, prompt in zip(responses, prompts, strict=True) if response == prompt))


def measure_batch(
    origin,
    client,
    limit_source,
    algorithm,
    bottleneck="requests",
    process_count=1,
    prompt_count=2000,
    requests_per_period=200,
    period=_RATE_LIMIT_PERIOD_SECONDS,
):
    """Send `prompt_count` prompts to a `RateLimitedVendor`, and return the metrics of the batch.

    The metrics are `success_count`, `rejected_fraction`, and `duration_ratio` (measured over ideal duration).

    Args:
        origin: Unused. The runner passes it to every measurement.
        client: A key of `_BATCH_FACTORIES`.
        limit_source: The client's source for the limits: "configured", "headers", or "none" (only from 429 responses).
        algorithm: The vendor's algorithm: "bucket" or "window".
        bottleneck: The limit that is reached first: "requests" or "tokens".
        process_count: The number of client processes that share the prompts.
        prompt_count: The total number of prompts.
        requests_per_period: The approximate number of requests per `period` that the `bottleneck` limit allows.
        period: The period of the limits, in seconds.
    """
    rng = random.Random(1)
    prompts = [f"{index} " + "word " * rng.randrange(20, 200) for index in range(prompt_count)]
    if bottleneck == "requests":
        limits = _Limits(requests_per_period, requests_per_period * _AMPLE_TOKENS_PER_REQUEST, period)
    else:
        limits = _Limits(requests_per_period * 2, requests_per_period * _MEAN_TOKENS_PER_REQUEST, period)
    vendor = RateLimitedVendor(*limits, algorithm, sends_headers=limit_source == "headers")
    configured_limits = limits if limit_source == "configured" else None
    spawn_context = multiprocessing.get_context("spawn")
    start_barrier = spawn_context.Barrier(process_count + 1)
    success_count_queue = spawn_context.Queue()
    with FakeServer(vendor, record=False) as server:
        for process_index in range(process_count):
            process_prompts = prompts[process_index::process_count]
            arguments = (client, server.url, process_prompts, configured_limits, start_barrier, success_count_queue)
            spawn_context.Process(target=_run_batch_process, args=arguments).start()
        start_barrier.wait()
        start_time = time.monotonic()
        success_count = sum(success_count_queue.get() for _ in range(process_count))
        duration = time.monotonic() - start_time
    return {
        "success_count": success_count,
        "rejected_fraction": vendor.rejected_count / (vendor.accepted_count + vendor.rejected_count),
        "duration_ratio": duration / vendor.compute_ideal_duration(),
    }


def measure_hedging(origin, client):
    """Return the p99 first-token latency and the request count of a router with two `FakeServer` providers.

    The first token of 5% of the responses is delayed by `_SLOW_FIRST_TOKEN_SECONDS` (5 s). The router sends hedged
    requests if `client` is "hedge". `origin` is unused.
    """
    rng = random.Random(1)
    request_times = []

    def handle_request(request):
        request_times.append(time.monotonic())
        is_slow = rng.random() < _SLOW_RESPONSE_PROBABILITY
        return Reply(Pause(_SLOW_FIRST_TOKEN_SECONDS if is_slow else _NORMAL_FIRST_TOKEN_SECONDS), "a", "b")

    def measure_first_token_latency(call_index):
        start_time = time.monotonic()
        with router.stream("hi") as stream:
            next(stream)
            latency = time.monotonic() - start_time
            assert stream.result().content == "ab"
            return latency

    with (
        FakeServer(handle_request, record=False) as primary_server,
        FakeServer(handle_request, record=False) as secondary_server,
    ):
        hedge_delay = _HEDGE_DELAY_SECONDS if client == "hedge" else None
        router = sse_chat.Router([primary_server.provider(), secondary_server.provider()], hedge=hedge_delay)
        thread_pool = ThreadPoolExecutor(_HEDGING_THREAD_COUNT)
        latencies = list(thread_pool.map(measure_first_token_latency, range(_HEDGING_CALL_COUNT)))
    return {"first_token_p99": compute_percentile(latencies, 99), "request_count": len(request_times)}
