"""Tests of `Router`: provider selection, failover, circuit breakers and restarts."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import sse_chat
from sse_chat import BreakerPolicy, ConfigError, RetryPolicy, Router, StreamAsyncExecutor, Timeouts, Usage
from sse_chat._bench.processes import run_child_process
from sse_chat._bench.workload import Workload
from sse_chat.providers import LlamaCpp, OpenAICompatible
from sse_chat.testing import Cut, Reply, Stall, Wait

from ...support import model_servers
from ...support.calls import (
    FAST_RETRY,
    NO_RETRY,
    TEST_TIMEOUT,
    RecordingCallback,
    capture_result,
    run_stream,
    wait_until,
)

SINGLE_FAILURE_POLICY = BreakerPolicy(failures=1, cooldown=600)
CALLER_COUNT = 20
MAX_CALLS_PER_CALLER = 200


def test_router_with_routing_options_selects_matching_provider(serve):
    provider_a, provider_b, provider_c = (serve(name).provider(name=name) for name in "abc")
    router = Router({"deep": [provider_c], "fast": [provider_a, provider_b]}, default="fast")
    for options, expected_content in (
        ({}, "a"),
        ({"thinking": True}, "c"),
        ({"thinking": False}, "a"),
        ({"thinking": "low", "tier": "fast"}, "a"),
        ({"prefer": "b"}, "b"),
        ({"prefer": provider_c}, "c"),
    ):
        assert router.chat("hi", **options).content == expected_content
    assert Router({"x": [provider_a], "y": [provider_b]}, thinking="y").chat("hi", thinking=True).content == "b"
    for invalid_options in ({"tier": "slow"}, {"prefer": "d"}):
        with pytest.raises(ConfigError, match="choose from"):
            router.stream_chat("hi", **invalid_options)


@pytest.mark.parametrize(
    "providers",
    [
        pytest.param([], id="empty_list"),
        pytest.param({}, id="empty_dict"),
        pytest.param({"a": []}, id="empty_tier"),
        pytest.param(["ollama/qwen3"], id="model_string"),
    ],
)
def test_router_without_providers_raises_config_error(providers):
    with pytest.raises(ConfigError):
        Router(providers)


def test_router_with_duplicate_provider_names_reports_separate_health_entries(serve):
    server = serve()
    router = Router([server.provider(name="p", model=model) for model in "aab"])
    assert list(router.health()) == ["p/a", "p/a#2", "p/b"]


def test_router_on_cancellation_during_failover_skips_remaining_providers(serve):
    failing_server = serve(Reply.error(500))
    stalled_server = serve(Reply(Stall()))
    unused_server = serve("c")
    router = Router([failing_server.provider(), stalled_server.provider(), unused_server.provider()])
    recorder = RecordingCallback()
    handle = router.stream_chat("hi", recorder)  # returns without waiting for a response
    request = stalled_server.wait_for_request()
    assert handle.cancel()
    assert handle.wait(TEST_TIMEOUT)
    assert request.client_left.wait(TEST_TIMEOUT)
    assert recorder.event_types == ["retry", "cancel"]
    assert unused_server.requests == []


def test_router_on_failure_tries_every_provider_before_backoff_and_reports_each_error(serve):
    primary = serve(Reply.error(503, "down")).provider(name="first", retry=FAST_RETRY)
    fallback = serve(Reply.error(401, "unknown key")).provider(name="second")
    router = Router([primary, fallback])
    result, error = run_stream(router)
    assert [attempt.provider for attempt in result.stats.attempts] == ["first", "second", "first", "first"]
    assert [(cause.provider, cause.status) for cause in error.errors] == [("first", 503), ("second", 401)]
    assert "down" in str(error)
    assert "unknown key" in str(error)
    assert error.attempts == 4
    assert router.health()["first"].failures == 1


def test_router_with_expired_fallback_timeout_skips_fallback(serve):
    stalled_provider = serve(Reply(Stall())).provider(timeouts=Timeouts(first_token=0.1))
    expired_provider = serve().provider(timeouts=Timeouts(total=0.05))
    router = Router([stalled_provider, expired_provider, serve("c").provider()])
    assert router.chat("hi").content == "c"


def test_breaker_after_successful_retry_remains_closed(serve):
    provider = serve(Reply.error(500), "a").provider(name="p", retry=FAST_RETRY)
    router = Router([provider], breaker=SINGLE_FAILURE_POLICY)
    assert router.chat("hi").content == "a"
    assert router.health()["p"].state == "closed"


def test_router_after_repeated_truncated_streams_opens_breaker(serve):
    primary_server = serve(Reply("a", Cut()))
    router = Router([primary_server.provider(name="first"), serve("b").provider()])
    for _ in range(3):
        result, error = run_stream(router)
        assert result.content == "a"
        assert error.summary == "TruncatedError"
    for _ in range(2):
        result, error = run_stream(router)
        assert result.content == "b"
        assert error is None
    assert len(primary_server.requests) == 3


def test_router_with_open_breaker_lists_skipped_provider_in_errors(serve):
    primary = serve(Reply.error(401)).provider(name="first")
    fallback = serve("b", Reply.error(401)).provider()
    router = Router([primary, fallback], breaker=SINGLE_FAILURE_POLICY)
    router.chat("hi")
    _, error = run_stream(router)
    assert "breaker is open, after AuthenticationError (401)" in str(error.errors[0])


def test_breaker_in_half_open_state_allows_one_probe_and_releases_cancelled_probe(serve):
    primary_server = serve(Reply.error(500), Reply(Stall()), "a")
    router = Router(
        [primary_server.provider(name="first"), serve("b").provider()], breaker=BreakerPolicy(failures=1, cooldown=0)
    )
    assert router.chat("hi").content == "b"
    assert router.health()["first"].state == "half_open"
    probe_handle = router.stream_chat("hi")
    primary_server.wait_for_request(2)
    assert {router.chat("hi").content for _ in range(5)} == {"b"}
    assert probe_handle.cancel()
    assert probe_handle.wait(TEST_TIMEOUT)
    assert router.chat("hi").content == "a"
    assert router.health()["first"].state == "closed"


def test_breaker_after_stale_success_remains_open(serve):
    resume_event = threading.Event()
    primary_server = serve(Reply(Wait(resume_event), "a"), Reply.error(500))
    router = Router([primary_server.provider(name="first"), serve("b").provider()], breaker=SINGLE_FAILURE_POLICY)
    delayed_handle = router.stream_chat("hi")
    primary_server.wait_for_request()
    router.chat("hi")
    resume_event.set()
    assert delayed_handle.result(TEST_TIMEOUT).content == "a"
    assert router.health()["first"].state == "open"


def test_router_with_all_breakers_open_tries_provider_with_oldest_cooldown(serve):
    providers = [serve(Reply.error(500), name).provider(name=name, retry=NO_RETRY) for name in "ab"]
    router = Router(providers, breaker=SINGLE_FAILURE_POLICY)
    _, error = run_stream(router, prefer="b")
    assert type(error) is sse_chat.AllProvidersFailedError
    assert router.chat("hi").content == "b"
    assert [health.state for health in router.health().values()] == ["open", "closed"]


def test_call_with_all_candidates_at_capacity_waits_without_worker(serve):
    resume_event = threading.Event()
    executor = StreamAsyncExecutor(4)
    primary = serve(Reply(Stall())).provider(max_concurrency=1)
    fallback = serve(Reply(Wait(resume_event), "b")).provider(max_concurrency=1)
    with Router([primary, fallback], executor=executor) as router:
        router.stream_chat("hi")
        router.stream_chat("hi")
        queued_handle = router.stream_chat("hi")
        assert executor.stats().running == 2
        assert executor.stats().queued == 1
        resume_event.set()
        assert queued_handle.result(TEST_TIMEOUT).content == "b"


@pytest.mark.parametrize("uses_router", [False, True], ids=["provider", "router"])
def test_client_with_consumer_accepting_restart_delivers_new_attempt(serve, uses_router):
    server = serve(Reply("old", Cut()), "new")
    recorder = RecordingCallback(restart=True)
    client = Router([server.provider(), server.provider()]) if uses_router else server.provider(retry=FAST_RETRY)
    result, _ = run_stream(client, recorder)
    assert result.content == "new"
    assert recorder.event_types == ["content", "restart", "retry", "content", "complete"]
    assert recorder.get_values("restart")[0].content == "old"


def test_router_without_remaining_attempts_does_not_call_on_restart(serve):
    recorder = RecordingCallback(restart=True)
    result, error = run_stream(Router([serve(Reply("a", Cut())).provider(retry=NO_RETRY)]), recorder)
    assert result.content == "a"
    assert type(error) is sse_chat.TruncatedError
    assert recorder.event_types == ["content", "error"]


def test_partial_result_after_restart_and_cancellation_omits_discarded_text(serve):
    recorder = RecordingCallback(restart=True)
    slow_retry = RetryPolicy(backoff=60, max_backoff=60)
    handle = serve(Reply("old", Cut())).provider(retry=slow_retry).stream_chat("hi", recorder)
    wait_until(lambda: "retry" in recorder.event_types)
    handle.cancel()
    result, _ = capture_result(handle.result)
    assert result.content == ""


def test_router_with_two_empty_responses_returns_first_with_metadata(serve):
    primary = serve(Reply(usage=Usage(1, 0, 1))).provider(name="p1", model="m1")
    fallback = serve(Reply(usage=Usage(2, 0, 2))).provider(name="p2", model="m2")
    result = Router([primary, fallback]).chat("hi", prefer=primary)
    assert result.provider == "p1"
    assert result.model == "m1"
    assert result.usage.prompt_tokens == 1


def test_router_after_empty_primary_retry_returns_metadata_of_empty_fallback_response(serve):
    primary = serve(Reply.error(500), Reply(usage=Usage(1, 0, 1))).provider(name="p1", model="m1", retry=FAST_RETRY)
    fallback = serve(Reply(usage=Usage(2, 0, 2))).provider(name="p2", model="m2")
    result = Router([primary, fallback]).chat("hi")
    assert result.provider == "p2"
    assert result.model == "m2"
    assert result.usage.prompt_tokens == 2


def test_router_on_close_does_not_close_providers(serve):
    provider = serve("a").provider()
    with Router([provider]) as router:
        router.chat("hi")
    _, error = capture_result(lambda: router.chat("hi"))
    assert type(error) is sse_chat.ClosedError
    assert provider.chat("hi").content == "a"


def kill_primary_under_load(primary, fallback, primary_process, **options):
    """Kill `primary_process` while `CALLER_COUNT` threads stream, and assert that every thread fails over.

    Each thread calls a Router of `primary` (named "first") and `fallback` (named "second") with `options`.

    Returns:
        A `(result, error, received_text)` tuple for each call.
    """
    router = Router([primary, fallback])
    content_received_event = threading.Event()
    process_killed_event = threading.Event()

    def run_call():
        deltas = []

        def record_delta(text):
            deltas.append(text)
            content_received_event.set()

        result, error = run_stream(router, record_delta, **options)
        return result, error, "".join(deltas)

    def run_calls_until_failover():
        caller_outcomes = []
        for _ in range(MAX_CALLS_PER_CALLER):
            is_last_call = process_killed_event.is_set()
            caller_outcomes.append(run_call())
            if is_last_call:
                break
        return caller_outcomes

    with ThreadPoolExecutor(CALLER_COUNT) as pool:
        futures = [pool.submit(run_calls_until_failover) for _ in range(CALLER_COUNT)]
        assert content_received_event.wait(60)
        primary_process.kill()
        primary_process.wait()
        process_killed_event.set()

    outcomes = [outcome for future in futures for outcome in future.result()]
    for result, error, received_text in outcomes:
        assert received_text == result.content
        assert result.content != ""
        if error is not None:
            assert error.summary in ("TruncatedError", "NetworkError")
            assert error.provider == "first"
    assert any(error for _, error, _ in outcomes)
    for future in futures:
        last_result, _, _ = future.result()[-1]
        assert last_result.provider == "second"
    return outcomes


def test_router_after_load_server_is_killed_fails_over():
    workload = Workload(50, 0.01)
    expected_content = "".join(workload.build_tokens())

    def build_provider(name, process):
        port = int(process.stdout.readline())
        return OpenAICompatible("m", name=name, base_url=f"http://127.0.0.1:{port}{workload.build_path()}")

    with (
        run_child_process("sse_chat._bench.server") as primary_process,
        run_child_process("sse_chat._bench.server") as fallback_process,
    ):
        primary = build_provider("first", primary_process)
        fallback = build_provider("second", fallback_process)
        for result, error, _ in kill_primary_under_load(primary, fallback, primary_process):
            if error is None:
                assert result.content == expected_content
            else:
                assert expected_content.startswith(result.content)


def test_router_after_llama_cpp_server_is_killed_fails_over():
    with (
        model_servers.run_llama_cpp(4) as (primary_url, primary_process),
        model_servers.run_llama_cpp(4) as (fallback_url, _),
    ):
        primary = LlamaCpp("smol", name="first", base_url=primary_url)
        fallback = LlamaCpp("smol", name="second", base_url=fallback_url)
        outcomes = kill_primary_under_load(
            primary, fallback, primary_process, max_tokens=8, temperature=0, system="Be kind."
        )
    assert all(result.usage.completion_tokens <= 8 for result, error, _ in outcomes if error is None)
