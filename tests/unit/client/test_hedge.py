"""Tests of hedged requests in `Router`.

A router starts a concurrent attempt on a second provider if the first produces no output within the hedge delay. The
winner is the attempt that produces output first. The router cancels the other attempt, the loser.
"""

import contextvars
import threading
import time

import pytest

import sse_chat
from sse_chat import BreakerPolicy, ConfigError, RateLimit, Router, StreamAsyncExecutor, Timeouts, Usage, Workflow
from sse_chat.testing import Cut, Raw, Reply, Stall, Thinking, Tool, Wait

from ...support.calls import (
    NO_RETRY,
    TEST_TIMEOUT,
    RecordingCallback,
    capture_result,
    encode_chunk,
    run_stream,
    wait_until,
)

HEDGE_DELAY = 0.02
PROVIDER_NAMES = ("a", "b", "c")
INTERFACES = {
    "chat": lambda router: router.chat("hi"),
    "stream": lambda router: router.stream("hi").result(TEST_TIMEOUT),
    "callback": lambda router: router.stream_chat("hi", RecordingCallback()).result(TEST_TIMEOUT),
    "workflow": lambda router: (
        Workflow(lambda run, request: run.answer(router, "hi")).stream("hi").result(TEST_TIMEOUT)
    ),
}


class ChunkRecordingCallback(RecordingCallback):
    def on_chunk(self, payload):
        self.events.append(("chunk", payload))


def create_hedged_router(*servers, hedge=HEDGE_DELAY, **router_options):
    """Return a router with a hedge delay of `hedge` seconds, `router_options`, and one provider for each of `servers`.

    The providers are named in the order of `PROVIDER_NAMES`.
    """
    providers = [
        server.provider(name=name, retry=NO_RETRY) for name, server in zip(PROVIDER_NAMES, servers, strict=False)
    ]
    return Router(providers, hedge=hedge, **router_options)


def create_deferred_handler(other_server, reply):
    """Return a request handler that responds with `reply` once `other_server` has received a request."""

    def handle_request(request):
        other_server.wait_for_request()
        return reply

    return handle_request


@pytest.mark.parametrize("call_router", INTERFACES.values(), ids=INTERFACES)
@pytest.mark.parametrize(
    "stalled_reply",
    [Reply(Stall()), Reply(Raw(encode_chunk("", role="assistant")), Stall(heartbeat=0.005))],
    ids=["no data", "heartbeats"],
)
def test_router_with_faster_hedge_cancels_primary_and_reports_estimated_usage(serve, call_router, stalled_reply):
    slow_server = serve(stalled_reply)
    fast_server = serve(create_deferred_handler(slow_server, Reply("x", "y", usage=Usage(100, 2, 102))))
    router = create_hedged_router(slow_server, fast_server)
    result = call_router(router)
    assert result.content == "xy"
    assert slow_server.requests[0].client_left.wait(TEST_TIMEOUT)
    assert result.total_usage.prompt_tokens > 100
    assert result.total_usage.estimated
    assert [(attempt.provider, attempt.is_hedge) for attempt in result.stats.attempts] == [("a", False), ("b", True)]
    assert router.health()["a"].failures == 0


@pytest.mark.parametrize("winner_index", [0, 1])
@pytest.mark.parametrize("output", ["x", Thinking("x"), Tool("x")], ids=["content", "thinking", "tool call"])
def test_hedged_call_on_first_output_cancels_other_attempt(serve, winner_index, output):
    start_event = threading.Event()
    finish_event = threading.Event()
    recorder = RecordingCallback()
    winning_reply = Reply(Wait(start_event), output, Wait(finish_event), "z")
    servers = [serve(winning_reply if index == winner_index else Reply(Stall())) for index in range(2)]
    handle = create_hedged_router(*servers).stream_chat("hi", recorder)
    requests = [server.wait_for_request() for server in servers]
    start_event.set()
    loser_index = 1 - winner_index
    assert requests[loser_index].client_left.wait(TEST_TIMEOUT)
    finish_event.set()
    assert handle.result(TEST_TIMEOUT).provider == PROVIDER_NAMES[winner_index]
    assert len(recorder.event_types) == 3
    assert recorder.terminal_event_type == "complete"


def test_hedged_call_with_simultaneous_output_delivers_deltas_from_single_attempt(serve):
    request_barrier = threading.Barrier(2, timeout=TEST_TIMEOUT)

    def start_server(provider_name):
        def handle_request(request):
            request_barrier.wait()
            return Reply(*[provider_name] * 30)

        return serve(handle_request)

    servers = [start_server("a"), start_server("b")]
    for _ in range(30):
        recorder = RecordingCallback()
        result, _ = run_stream(create_hedged_router(*servers, hedge=0.001), recorder)
        assert "".join(recorder.get_values("content")) == result.content
        assert result.content == result.provider * 30


def test_router_with_response_before_hedge_delay_starts_no_hedge(serve):
    hedge_server = serve()
    result, _ = run_stream(create_hedged_router(serve("a"), hedge_server, hedge=TEST_TIMEOUT))
    assert result.content == "a"
    assert not hedge_server.requests


@pytest.mark.parametrize("failing_index", [0, 1])
def test_hedged_call_after_one_attempt_fails_continues_concurrent_attempt(serve, failing_index):
    failure_event = threading.Event()
    success_event = threading.Event()
    failing_reply = Reply(Wait(failure_event), Cut())
    successful_reply = Reply(Wait(success_event), "x")
    servers = [serve(failing_reply if index == failing_index else successful_reply) for index in range(2)]
    router = create_hedged_router(*servers)
    handle = router.stream_chat("hi")
    assert all(server.wait_for_request() for server in servers)
    failure_event.set()
    wait_until(lambda: router.health()[PROVIDER_NAMES[failing_index]].failures > 0)
    success_event.set()
    assert handle.result(TEST_TIMEOUT).content == "x"


def test_router_after_primary_and_hedge_fail_uses_third_provider(serve):
    hedge_server = serve(Reply.error(500))
    primary_server = serve(create_deferred_handler(hedge_server, Reply.error(500)))
    result, _ = run_stream(create_hedged_router(primary_server, hedge_server, serve("c")))
    assert result.content == "c"


def test_hedged_call_with_truncated_selected_attempt_raises_truncated_error(serve):
    router = create_hedged_router(serve(Reply(Stall())), serve(Reply("x", Cut())))
    result, error = run_stream(router, RecordingCallback())
    assert type(error) is sse_chat.TruncatedError
    assert error.provider == "b"
    assert result.content == "x"


def test_cancel_during_hedge_closes_both_sockets_and_releases_both_workers(serve):
    servers = [serve(Reply(Stall())) for _ in range(2)]
    router = create_hedged_router(*servers, executor=StreamAsyncExecutor(2, 0))
    for request_number in (1, 2):
        handle = router.stream_chat("hi")
        requests = [server.wait_for_request(request_number) for server in servers]
        assert handle.cancel()
        assert handle.wait(TEST_TIMEOUT)
        assert all(request.client_left.wait(TEST_TIMEOUT) for request in requests)


def test_hedge_after_primary_wins_releases_worker_to_queued_call(serve):
    start_event = threading.Event()
    executor = StreamAsyncExecutor(2)
    primary_server = serve(Reply(Wait(start_event), "a", Stall()))
    hedge_server = serve(Reply(Stall()))
    with create_hedged_router(primary_server, hedge_server, executor=executor) as router:
        router.stream_chat("hi")
        hedge_server.wait_for_request()
        queued_handle = serve("c").provider(executor=executor).stream_chat("hi", timeouts=Timeouts(queue=1))
        assert executor.stats().queued == 1
        start_event.set()
        assert queued_handle.result(TEST_TIMEOUT).content == "c"


def test_workflow_with_hedged_call_reports_first_token_latency_of_selected_attempt(serve):
    start_event = threading.Event()
    finish_event = threading.Event()
    primary_server = serve(Reply(Wait(start_event), "a", Wait(finish_event)))
    hedge_server = serve(Reply(Stall()))
    recorder = RecordingCallback()
    router = create_hedged_router(primary_server, hedge_server, hedge=1)
    start_time = time.monotonic()
    handle = Workflow(lambda run, request: run.answer(router, "hi")).stream_chat("hi", recorder)
    hedge_server.wait_for_request()
    start_event.set()
    recorder.first_content_received.wait(TEST_TIMEOUT)
    observed_latency = time.monotonic() - start_time
    finish_event.set()
    assert 0.5 < handle.result(TEST_TIMEOUT).stats.first_token < observed_latency + 0.5


@pytest.mark.parametrize(
    ("worker_count", "request_limit"), [(1, 9), (9, 1)], ids=["no idle worker", "rate limit reached"]
)
def test_hedge_without_capacity_is_not_started(serve, worker_count, request_limit):
    hedge_server = serve("b")
    hedge_provider = hedge_server.provider(rate_limit=RateLimit(request_limit, per=600))
    hedge_provider.chat("hi")
    executor = StreamAsyncExecutor(worker_count)
    router = Router([serve(Reply(Stall())).provider(), hedge_provider], hedge=HEDGE_DELAY, executor=executor)
    _, error = run_stream(router, timeouts=Timeouts(total=0.3))
    assert type(error) is sse_chat.DeadlineError
    assert len(hedge_server.requests) == 1


def test_hedge_budget_during_outage_limits_additional_requests(serve):
    primary_server = serve(Reply(Stall()))
    hedge_server = serve(Reply(Stall()))
    router = create_hedged_router(primary_server, hedge_server)
    handles = [router.stream_chat("hi", timeouts=Timeouts(total=1)) for _ in range(100)]
    assert all(handle.wait(TEST_TIMEOUT) for handle in handles)
    assert 1 <= len(hedge_server.requests) <= 21


def test_router_with_repeatedly_slow_provider_deprioritizes_it_until_probe_succeeds(serve):
    recovery_event = threading.Event()
    primary_server = serve(lambda request: Reply("a" if recovery_event.is_set() else Stall()))
    router = create_hedged_router(primary_server, serve("b"), hedge=0.2, breaker=BreakerPolicy(failures=2, cooldown=2))
    first_attempt_providers = [run_stream(router)[0].stats.attempts[0].provider for _ in range(4)]
    assert first_attempt_providers == ["a", "a", "b", "b"]
    recovery_event.set()
    wait_until(lambda: router.chat("hi").content == "a")
    assert router.chat("hi").stats.attempts[0].provider == "a"


def test_router_with_callback_exception_on_hedge_thread_raises_callback_error(serve):
    router = create_hedged_router(serve(Reply(Stall())), serve("b"))
    _, error = run_stream(router, lambda text: 1 / 0)
    assert type(error) is sse_chat.CallbackError
    assert type(error.__cause__) is ZeroDivisionError


def test_router_with_single_provider_starts_no_hedge(serve):
    server = serve(Reply(Stall()))
    _, error = capture_result(lambda: create_hedged_router(server).chat("hi", timeouts=Timeouts(total=0.2)))
    assert error is not None
    assert len(server.requests) == 1


@pytest.mark.parametrize("hedge_delay", [0, -1, True, "1", float("nan")])
def test_router_with_invalid_hedge_delay_raises_config_error(serve, hedge_delay):
    with pytest.raises(ConfigError, match="hedge"):
        create_hedged_router(serve(), hedge=hedge_delay)


def test_hedged_call_with_truncated_selected_attempt_continues_on_other_provider(serve):
    hedge_server = serve(Reply(Stall()), " there")
    primary_server = serve(create_deferred_handler(hedge_server, Reply("Hello", Cut())))
    recorder = RecordingCallback()
    result, error = run_stream(create_hedged_router(primary_server, hedge_server), recorder, continue_on_cut=True)
    assert error is None
    assert result.content == "Hello there"
    assert recorder.get_values("retry")[0].provider == "a"
    attempts = [(attempt.number, attempt.provider, attempt.is_hedge) for attempt in result.stats.attempts]
    assert attempts == [(1, "a", False), (2, "b", True), (3, "b", False)]


def test_router_after_failed_hedge_starts_another_hedge(serve):
    router = create_hedged_router(serve(Reply(Stall())), serve(Reply.error(503)), serve("c"))
    assert router.stream("hi").result(TEST_TIMEOUT).content == "c"


def test_hedged_call_with_empty_response_delivers_chunks(serve):
    server = serve(Reply())
    unhedged_recorder = ChunkRecordingCallback()
    hedged_recorder = ChunkRecordingCallback()
    run_stream(create_hedged_router(server, hedge=None), unhedged_recorder)
    run_stream(create_hedged_router(server, hedge=TEST_TIMEOUT), hedged_recorder)
    assert hedged_recorder.event_types == unhedged_recorder.event_types
    assert "chunk" in hedged_recorder.event_types


def test_terminal_callback_after_hedge_reads_context_variable_set_on_hedge_thread(serve):
    last_delta = contextvars.ContextVar("last_delta", default="unset")
    observed_values = []

    class ContextVariableCallback(RecordingCallback):
        def on_content(self, text):
            last_delta.set(text)

        def on_complete(self, result):
            observed_values.append(last_delta.get())

    run_stream(create_hedged_router(serve(Reply(Stall())), serve("b")), ContextVariableCallback())
    assert observed_values == ["b"]


def test_hedged_call_with_chunk_callback_omits_chunks_of_cancelled_attempt(serve):
    slow_server = serve(Reply(Raw(encode_chunk("", role="loser")), Stall()))
    fast_server = serve(create_deferred_handler(slow_server, Reply("winner")))
    recorder = ChunkRecordingCallback()
    run_stream(create_hedged_router(slow_server, fast_server), recorder)
    chunk_text = str(recorder.get_values("chunk"))
    assert "winner" in chunk_text
    assert "loser" not in chunk_text


def test_hedge_with_request_above_token_limit_skips_limited_provider(serve):
    limited_provider = serve("b").provider(rate_limit=RateLimit(tokens=100))
    router = Router([serve(Reply(Stall())).provider(), limited_provider, serve("c").provider()], hedge=HEDGE_DELAY)
    result, _ = run_stream(router, max_tokens=101)
    assert result.content == "c"


def test_hedge_on_completion_releases_concurrency_permit(serve):
    hedge_provider = serve("b").provider(max_concurrency=1)
    result, _ = run_stream(Router([serve(Reply(Stall())).provider(), hedge_provider], hedge=HEDGE_DELAY))
    assert result.content == "b"
    assert hedge_provider.chat("hi", timeouts=Timeouts(queue=TEST_TIMEOUT)).content == "b"
