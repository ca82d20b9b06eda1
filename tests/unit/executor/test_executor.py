"""Tests of `StreamAsyncExecutor`: admission, queue order, concurrency limits and shutdown."""

import gc
import threading

import pytest

from sse_chat import (
    BusyError,
    ClosedError,
    ConfigError,
    ExecutorStats,
    RetryPolicy,
    Router,
    StreamAsyncExecutor,
    Timeouts,
)
from sse_chat.testing import Reply, Stall, Tool, Wait

from ...support.calls import NO_RETRY, TEST_TIMEOUT, RecordingCallback, capture_result, run_stream, wait_until


class SinglePermitLimit:
    """A `ConcurrencyLimit` with one permit."""

    def __init__(self):
        self.lock = threading.Lock()

    def try_acquire(self):
        if self.lock.acquire(blocking=False):
            return True
        return None

    def release(self, permit):
        self.lock.release()


@pytest.fixture
def resume_event():
    """Yield an event that is set at teardown, so that no thread remains blocked on it."""
    event = threading.Event()
    yield event
    event.set()


@pytest.fixture
def blocked_server(serve, resume_event):
    """Return a FakeServer, started by `serve`, that responds with "a" after `resume_event` is set."""
    return serve(Reply(Wait(resume_event), "a"))


def assert_calls_complete(handles):
    """Wait for each of `handles`, and assert that its content is "a"."""
    assert [handle.result(TEST_TIMEOUT).content for handle in handles] == ["a"] * len(handles)


def get_prompts(server):
    """Return the content of the first message in each request that `server` received."""
    return [request.json["messages"][0]["content"] for request in server.requests]


def has_live_callback_threads(recorders):
    return any(thread.is_alive() for recorder in recorders for thread in recorder.threads)


def raise_zero_division_error(*_):
    raise ZeroDivisionError


def test_executor_with_full_queue_rejects_call_without_invoking_callback(blocked_server, resume_event):
    executor = StreamAsyncExecutor(2, 3)
    rejected_recorder = RecordingCallback()
    provider = blocked_server.provider(executor=executor)
    handles = [provider.stream_chat("hi") for _ in range(5)]
    with pytest.raises(BusyError, match="max_queue=3"):
        provider.stream_chat("hi", rejected_recorder)
    assert executor.stats() == ExecutorStats(running=2, queued=3, peak=2, rejected=1)
    handles.pop().cancel()
    resume_event.set()
    executor.shutdown()
    assert executor.stats() == ExecutorStats(peak=2, completed=4, cancelled=1, rejected=1)
    assert rejected_recorder.events == []
    assert all(handle.done() for handle in handles)
    with pytest.raises(ClosedError):
        provider.stream_chat("hi")


def test_executor_with_multiple_providers_starts_queued_calls_in_fifo_order(blocked_server, resume_event):
    executor = StreamAsyncExecutor(1)
    providers = [blocked_server.provider(executor=executor) for _ in range(2)]
    handles = [
        providers[provider_index].stream_chat(str(call_index))
        for call_index, provider_index in enumerate([0, 0, 0, 1, 0, 1, 1])
    ]
    resume_event.set()
    assert_calls_complete(handles)
    assert get_prompts(blocked_server) == list("0123456")


def test_executor_with_blocked_terminal_callback_does_not_delay_other_queued_calls(blocked_server, resume_event):
    provider = blocked_server.provider(executor=StreamAsyncExecutor(1))
    blocking_callback = RecordingCallback()
    blocking_callback.on_cancel = lambda partial: resume_event.wait(TEST_TIMEOUT)
    provider.stream_chat("hi")  # occupies the only worker
    blocked_handle = provider.stream_chat("hi", blocking_callback)
    other_handle = provider.stream_chat("hi")
    blocked_handle.cancel()
    other_handle.cancel()
    assert other_handle.wait(TEST_TIMEOUT)
    assert not blocked_handle.done()


def test_executor_context_exit_with_exception_cancels_all_calls(serve):
    server = serve(Reply(Stall()))
    recorders = [RecordingCallback() for _ in range(3)]
    with pytest.raises(KeyError), StreamAsyncExecutor(1) as executor:
        for recorder in recorders:
            server.provider(executor=executor).stream_chat("hi", recorder)
        server.wait_for_request()
        raise KeyError
    assert [recorder.terminal_event_type for recorder in recorders] == ["cancel"] * 3
    assert len(server.requests) == 1


@pytest.mark.parametrize("should_shut_down", [True, False], ids=["shutdown", "garbage_collection"])
def test_executor_after_disposal_stops_worker_threads(serve, should_shut_down):
    provider = serve("a").provider(executor=StreamAsyncExecutor())
    recorder = RecordingCallback()

    def collect_garbage_and_check_threads_exited():
        gc.collect()
        return not has_live_callback_threads([recorder])

    run_stream(provider, recorder)
    if should_shut_down:
        provider.executor.shutdown()
    del provider
    wait_until(collect_garbage_and_check_threads_exited)


@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param((0,), id="zero_max_workers"),
        pytest.param((1.5,), id="fractional_max_workers"),
        pytest.param((1, -1), id="negative_max_queue"),
        pytest.param((1, 1, 0), id="zero_max_per_tenant"),
    ],
)
def test_executor_with_invalid_limit_raises_config_error(arguments):
    with pytest.raises(ConfigError):
        StreamAsyncExecutor(*arguments)


def test_call_waiting_for_permit_holds_no_worker_and_blocks_no_other_provider(serve, blocked_server, resume_event):
    executor = StreamAsyncExecutor(2, 2)
    limited_provider = blocked_server.provider(executor=executor, max_concurrency=1)
    handles = [limited_provider.stream_chat("hi") for _ in range(4)]
    assert executor.stats().running == 1
    assert executor.stats().queued == 3
    other_result, _ = run_stream(serve("other").provider(executor=executor))
    assert other_result.content == "other"
    assert len(blocked_server.requests) <= 1
    resume_event.set()
    assert_calls_complete(handles)


def test_provider_with_max_concurrency_limits_non_streaming_calls(blocked_server, resume_event):
    provider = blocked_server.provider(max_concurrency=1)
    chat_thread = threading.Thread(target=provider.chat, args=["hi"])
    chat_thread.start()
    blocked_server.wait_for_request()
    short_timeouts = Timeouts(queue=0.05)
    _, stream_error = run_stream(provider, timeouts=short_timeouts)
    assert stream_error.phase == "queue"
    _, chat_error = capture_result(lambda: provider.chat("hi", timeouts=short_timeouts))
    assert chat_error.phase == "queue"
    queued_handle = provider.stream_chat("hi")
    resume_event.set()
    assert provider.chat("hi").content == "a"
    assert_calls_complete([queued_handle])
    chat_thread.join()


def test_limiter_with_repeated_chat_calls_does_not_starve_queued_stream(blocked_server, resume_event):
    provider = blocked_server.provider(max_concurrency=1)

    def call_chat_repeatedly():
        for _ in range(20):
            provider.chat("loop")

    chat_thread = threading.Thread(target=call_chat_repeatedly)
    chat_thread.start()
    blocked_server.wait_for_request()
    queued_handle = provider.stream_chat("waiting")
    resume_event.set()
    assert_calls_complete([queued_handle])
    chat_thread.join()
    assert get_prompts(blocked_server)[1] == "waiting"


def test_executor_with_custom_limit_polls_until_permit_is_available(serve):
    limit = SinglePermitLimit()
    server = serve("a")
    provider = server.provider(max_concurrency=limit, executor=StreamAsyncExecutor(2))
    with limit.lock:
        handles = [provider.stream_chat("hi") for _ in range(10)]
        wait_until(lambda: provider.executor.stats().queued == 10)
        assert server.requests == []
    assert_calls_complete(handles)
    assert provider.chat("hi").content == "a"
    assert not limit.lock.locked()


def test_provider_on_custom_limit_exception_fails_with_error_eligible_for_failover(serve):
    limit = SinglePermitLimit()
    limit.try_acquire = raise_zero_division_error
    failing_provider = serve("a").provider(max_concurrency=limit)
    _, error = run_stream(failing_provider)
    assert "ZeroDivisionError" in str(error)
    assert Router([failing_provider, serve("b").provider()]).chat("hi").content == "b"


def test_provider_after_unsuccessful_call_releases_permit(serve):
    server = serve(Reply.error(500), "a", Reply(Stall()), Reply(Stall()), "a")
    provider = server.provider(max_concurrency=1, retry=NO_RETRY, timeouts=Timeouts(queue=2))
    _, server_error = run_stream(provider)
    assert server_error.status == 500
    _, callback_error = run_stream(provider, raise_zero_division_error)
    assert callback_error.summary == "CallbackError"
    _, timeout_error = run_stream(provider, timeouts=Timeouts(first_token=0.3))
    assert timeout_error.phase == "first_token"
    running_handle = provider.stream_chat("hi")
    queued_handle = provider.stream_chat("hi")
    server.wait_for_request(4)
    queued_handle.cancel()
    running_handle.cancel()
    assert provider.chat("hi").content == "a"


@pytest.mark.parametrize("method_name", ["on_tool_call", "on_retry"])
def test_provider_during_post_attempt_callback_holds_no_permit(serve, method_name):
    first_reply = Reply(Tool("f")) if method_name == "on_tool_call" else Reply.error(500)
    server = serve(first_reply, "a")
    provider = server.provider(max_concurrency=1, timeouts=Timeouts(queue=1), retry=RetryPolicy(backoff=0.1))
    recorder = RecordingCallback()
    nested_contents = []
    setattr(recorder, method_name, lambda value: nested_contents.append(provider.chat("hi").content))
    _, error = run_stream(provider, recorder)
    assert error is None
    assert nested_contents == ["a"]


def test_retry_after_backoff_acquires_permit_before_newer_queued_calls(serve, resume_event):
    server = serve(Reply.error(500), Reply(Wait(resume_event), "a"))
    provider = server.provider(max_concurrency=1, retry=RetryPolicy(backoff=0.05))
    newer_handles = []

    def start_newer_calls(attempt):
        for prompt in ("second", "third"):
            newer_handles.append(provider.stream_chat(prompt))

    recorder = RecordingCallback()
    recorder.on_retry = start_newer_calls
    retried_handle = provider.stream_chat("first", recorder)
    server.wait_for_request(2)
    assert not retried_handle.wait(0.3)
    assert len(server.requests) == 2
    resume_event.set()
    assert_calls_complete([retried_handle, *newer_handles])
    assert get_prompts(server) == ["first", "second", "first", "third"]


def test_executor_during_long_stream_stops_idle_workers(serve, blocked_server, resume_event):
    executor = StreamAsyncExecutor()
    recorders = [RecordingCallback() for _ in range(20)]
    with serve(Reply("a", Stall())).provider(executor=executor).stream("hi") as long_stream:
        next(long_stream)
        handles = [blocked_server.provider(executor=executor).stream_chat("hi", recorder) for recorder in recorders]
        blocked_server.wait_for_request(20)
        resume_event.set()
        assert_calls_complete(handles)
        wait_until(lambda: not has_live_callback_threads(recorders))
        assert_calls_complete([blocked_server.provider(executor=executor).stream_chat("hi")])
        assert executor.stats().running == 1


def test_limiter_after_call_rejection_removes_waiter(blocked_server, resume_event):
    executor = StreamAsyncExecutor(3, 0)
    provider = blocked_server.provider(executor=executor, max_concurrency=1)
    other_provider = blocked_server.provider(executor=executor, max_concurrency=1)
    handles = [provider.stream_chat("hi"), other_provider.stream_chat("hi"), other_provider.stream_chat("hi")]
    _, error = capture_result(lambda: provider.stream_chat("hi"))
    assert type(error) is BusyError
    resume_event.set()
    assert_calls_complete(handles)
    assert not provider.limiter._state.get().waiters


def test_executor_at_tenant_limit_rejects_excess_calls_and_leaks_no_state(blocked_server, resume_event):
    executor = StreamAsyncExecutor(4, 4, max_per_tenant=2)
    provider = blocked_server.provider(executor=executor)
    handles = [provider.stream_chat("hi", tenant="acme") for _ in range(4)]
    with pytest.raises(BusyError, match="tenant"):
        provider.stream_chat("hi", tenant="acme")
    handles += [provider.stream_chat("hi", tenant="other"), provider.stream_chat("hi")]
    assert executor.stats().running == 4
    assert executor.stats().queued == 2
    resume_event.set()
    assert_calls_complete(handles)
    assert "acme" not in repr(vars(executor._schedulers.get()._admission))


def test_provider_with_custom_limit_returning_false_times_out_in_queue(serve):
    limit = SinglePermitLimit()
    limit.try_acquire = lambda: False
    server = serve()
    _, error = run_stream(server.provider(max_concurrency=limit), timeouts=Timeouts(queue=0.1))
    assert server.requests == []
    assert error.phase == "queue"
