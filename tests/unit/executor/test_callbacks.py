"""Tests of stream callbacks, cancellation handles, and the operations that are allowed inside a callback."""

import contextvars
import logging
import queue
import threading

import pytest

import sse_chat
from sse_chat import CallbackError, ConfigError, StreamAsyncExecutor, StreamCallback, Usage
from sse_chat.testing import Cut, Reply, Stall, Thinking, Tool, Wait

from ...support.calls import FAST_RETRY, NO_RETRY, TEST_TIMEOUT, RecordingCallback, capture_result, run_stream


def raise_zero_division_error(_):
    raise ZeroDivisionError


def test_callbacks_during_stream_run_in_order_on_one_worker_thread(serve):
    server = serve(Reply(Thinking("t"), "a", "b", Tool("f"), usage=Usage(1, 2, 3)))
    recorder = RecordingCallback()
    handle = server.provider().stream_chat("hi", recorder)
    result = handle.result(TEST_TIMEOUT)
    assert recorder.event_types == ["thinking", "content", "content", "tool_call", "complete"]
    assert recorder.get_values("complete") == [result]
    assert handle.done()
    assert handle.wait(0)
    (callback_thread,) = recorder.threads
    assert callback_thread.name.startswith("sse-chat-worker")


def test_on_chunk_during_stream_receives_every_payload(serve):
    payloads = []
    callback = StreamCallback()
    callback.on_chunk = payloads.append
    result = serve(Reply(*"abcdef")).provider().stream_chat("hi", callback).result(TEST_TIMEOUT)
    assert "".join(payload["choices"][0]["delta"].get("content", "") for payload in payloads) == "abcdef"
    assert len(payloads) == result.stats.chunks == 8


def test_stream_chat_with_falsy_callback_object_invokes_callback(serve):
    class ListCallback(StreamCallback, list):
        def on_complete(self, result):
            self.append(result.content)

    callback = ListCallback()
    run_stream(serve("a").provider(), callback)
    assert callback == ["a"]


def test_callbacks_on_reused_worker_run_in_copy_of_caller_context(serve):
    current_user = contextvars.ContextVar("user")
    observed_users = []

    def record_and_change_user(text):
        observed_users.append(current_user.get())
        current_user.set("changed")

    provider = serve("a").provider(executor=StreamAsyncExecutor(1))
    for user_name in ("first", "second"):
        current_user.set(user_name)
        run_stream(provider, record_and_change_user)
    assert observed_users == ["first", "second"]
    assert current_user.get() == "second"


@pytest.mark.parametrize(
    "exception",
    [KeyError("x"), SystemExit(), sse_chat.NetworkError("raised by the callback")],
    ids=["KeyError", "SystemExit", "NetworkError"],
)
@pytest.mark.parametrize(
    "method_name", ["on_content", "on_thinking", "on_chunk", "on_tool_call", "on_retry", "on_restart"]
)
def test_stream_chat_on_callback_exception_fails_with_callback_error(serve, method_name, exception):
    def raise_exception(value):
        raise exception

    replies_by_method_name = {"on_retry": Reply.error(500), "on_restart": Reply("a", Cut())}
    server = serve(replies_by_method_name.get(method_name, Reply(Thinking("t"), "a", Tool("f"))))
    recorder = RecordingCallback()
    setattr(recorder, method_name, raise_exception)
    _, error = run_stream(server.provider(retry=FAST_RETRY), recorder)
    assert type(error) is CallbackError
    assert error.__cause__ is exception
    assert recorder.terminal_event_type == "error"
    assert len(server.requests) == 1


def test_stream_chat_on_terminal_callback_exception_logs_without_second_terminal_event(serve, caplog):
    recorder = RecordingCallback()
    recorder.on_complete = raise_zero_division_error
    result, _ = run_stream(serve("a").provider(), recorder)
    assert result.content == "a"
    assert recorder.event_types == ["content"]
    assert "ZeroDivisionError" in caplog.text


def test_stream_chat_with_unhandled_error_logs_error_without_vendor_message(serve, caplog):
    provider = serve(Reply.error(400, "invalid prompt: my secret")).provider()
    run_stream(provider, RecordingCallback())
    assert caplog.text == ""
    assert provider.stream_chat("my secret", print).wait(TEST_TIMEOUT)
    assert "BadRequestError (400)" in caplog.text
    assert "secret" not in caplog.text


def test_executor_with_blocked_callback_does_not_delay_other_streams(serve):
    provider = serve("a").provider()
    callback_started_event = threading.Event()
    resume_event = threading.Event()

    def block_until_resumed(text):
        callback_started_event.set()
        resume_event.wait(TEST_TIMEOUT)

    blocked_handle = provider.stream_chat("hi", block_until_resumed)
    assert callback_started_event.wait(TEST_TIMEOUT)
    assert provider.stream_chat("hi").result(TEST_TIMEOUT).content == "a"
    assert not blocked_handle.done()
    resume_event.set()
    assert blocked_handle.result(TEST_TIMEOUT).content == "a"


def test_handle_result_on_timeout_does_not_cancel_call(serve):
    resume_event = threading.Event()
    handle = serve(Reply(Wait(resume_event), "a")).provider().stream_chat("hi")
    assert not handle.wait(0.01)
    with pytest.raises(TimeoutError):
        handle.result(0.01)
    resume_event.set()
    assert handle.result(TEST_TIMEOUT).content == "a"


def run_inside_callback(serve, method_name, action, *extra_steps):
    """Start a stream, and call `action(provider, handle)` from the callback method `method_name`.

    The FakeServer that `serve` starts sends the delta "a" and then `extra_steps`.

    Returns:
        The return value of `action`, the ChatError that `action` raised or None, and the stream's error or None.
    """
    resume_event = threading.Event()
    action_outcomes = []

    def run_action(value):
        action_outcomes.append(capture_result(lambda: action(provider, handle)))

    server = serve(Reply(Wait(resume_event), "a", *extra_steps), "inner")
    provider = server.provider(executor=StreamAsyncExecutor(2), retry=NO_RETRY)
    recorder = RecordingCallback()
    setattr(recorder, method_name, run_action)
    handle = provider.stream_chat("hi", recorder)
    resume_event.set()
    _, stream_error = capture_result(lambda: handle.result(TEST_TIMEOUT))
    action_result, action_error = action_outcomes[0]
    return action_result, action_error, stream_error


def test_handle_methods_inside_callback_of_same_call_do_not_deadlock(serve):
    _, action_error, _ = run_inside_callback(serve, "on_content", lambda _, handle: handle.result())
    assert type(action_error) is ConfigError
    assert run_inside_callback(serve, "on_content", lambda _, handle: handle.wait()) == (False, None, None)
    assert run_inside_callback(serve, "on_complete", lambda _, handle: handle.result().content) == ("a", None, None)
    assert run_inside_callback(serve, "on_complete", lambda _, handle: handle.cancel()) == (False, None, None)


@pytest.mark.parametrize("method_name", ["on_content", "on_complete"])
def test_blocking_operations_inside_callback_do_not_deadlock(serve, method_name):
    def call_chat(provider, handle):
        return provider.chat("hi").content

    def read_stream(provider, handle):
        return "".join(provider.stream("hi"))

    def shut_down_executor(provider, handle):
        return provider.executor.shutdown()

    assert run_inside_callback(serve, method_name, call_chat) == ("inner", None, None)
    assert run_inside_callback(serve, method_name, read_stream) == ("inner", None, None)
    assert run_inside_callback(serve, method_name, shut_down_executor) == (None, None, None)


def test_provider_close_inside_callback_cancels_call(serve):
    _, _, stream_error = run_inside_callback(serve, "on_content", lambda provider, _: provider.close(), Stall())
    assert type(stream_error) is sse_chat.StreamCancelled
    assert stream_error.partial.content == "a"


@pytest.mark.parametrize("exception_class", [AttributeError, SystemExit])
def test_executor_on_logging_filter_exception_releases_worker_slot(serve, monkeypatch, caplog, exception_class):
    def raise_exception(record):
        raise exception_class

    caplog.set_level(logging.DEBUG, "sse_chat")
    monkeypatch.setattr(logging.getLogger("sse_chat"), "filters", [raise_exception])
    server = serve(Reply.error(400), Reply.error(500), "a")
    provider = server.provider(executor=StreamAsyncExecutor(1, 0), max_concurrency=1, retry=FAST_RETRY)
    assert provider.stream_chat("hi", print).wait(TEST_TIMEOUT)
    recorder = RecordingCallback()
    result, _ = run_stream(provider, recorder)
    assert provider.executor.stats().running == 0
    assert provider.executor.stats().queued == 0
    assert result.content == "a"
    assert recorder.terminal_event_type == "complete"


def test_done_callbacks_after_worker_slot_release_run_in_order(serve, caplog):
    resume_event = threading.Event()
    callbacks_finished_event = threading.Event()
    recorded_values = []
    provider = serve(Reply(Wait(resume_event), "a")).provider(executor=StreamAsyncExecutor(1, 0))

    def record_result(finished_handle):
        recorded_values.append((finished_handle.done(), finished_handle.result().content))

    def start_second_call(finished_handle):
        recorded_values.append(provider.stream_chat("hi"))
        callbacks_finished_event.set()

    def record_current_thread(finished_handle):
        recorded_values.append(threading.current_thread())

    handle = provider.stream_chat("hi")
    handle.add_done_callback(record_result)
    handle.add_done_callback(raise_zero_division_error)
    handle.add_done_callback(start_second_call)
    resume_event.set()
    assert callbacks_finished_event.wait(TEST_TIMEOUT)
    assert recorded_values[0] == (True, "a")
    assert recorded_values[1].result(TEST_TIMEOUT).content == "a"
    handle.add_done_callback(record_current_thread)
    assert recorded_values[2] is threading.current_thread()
    assert "ZeroDivisionError" in caplog.text


def test_done_callback_after_queued_call_cancellation_is_invoked(serve):
    cancellation_reported_event = threading.Event()

    def report_cancellation(finished_handle):
        if finished_handle.cancelled():
            cancellation_reported_event.set()

    with serve(Reply(Stall())).provider(executor=StreamAsyncExecutor(1, 1)) as provider:
        provider.stream_chat("hi")
        queued_handle = provider.stream_chat("hi")
        queued_handle.add_done_callback(report_cancellation)
        assert queued_handle.cancel()
        assert cancellation_reported_event.wait(TEST_TIMEOUT)


def test_done_callback_waiting_for_second_call_with_one_worker_does_not_deadlock(serve):
    resume_event = threading.Event()
    content_queue = queue.SimpleQueue()
    provider = serve(Reply(Wait(resume_event), "a"), "b").provider(executor=StreamAsyncExecutor(1))

    def run_second_call(finished_handle):
        result = provider.stream_chat("hi").result(TEST_TIMEOUT)
        content_queue.put(result.content)

    provider.stream_chat("hi").add_done_callback(run_second_call)
    resume_event.set()
    assert content_queue.get(timeout=TEST_TIMEOUT) == "b"


def test_callback_with_unrelated_blocks_attribute_runs_on_one_thread(serve):
    recorder = RecordingCallback()
    recorder.blocks = []  # Only `blocks = False` lets the selector thread run the callback.
    run_stream(serve(Reply(*"abcd", interval=0.02)).provider(), recorder)
    assert len(recorder.threads) == 1
