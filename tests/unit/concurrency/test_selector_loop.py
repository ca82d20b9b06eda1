"""Tests of delegated reads, in which `SelectorLoop` runs callbacks with `blocks = False` on the selector thread.

The delivery guarantees must be the same as on a worker thread.
"""

import contextvars
import threading

import pytest

from sse_chat import CallbackError, ConfigError, StreamAsyncExecutor, Timeouts, Workflow
from sse_chat._concurrency.event_dispatcher import ReadyEventDispatcher
from sse_chat.testing import Cut, Pause, Raw, Reply, Stall, Tool, Wait

from ...support.calls import (
    FAST_RETRY,
    TEST_TIMEOUT,
    RecordingCallback,
    capture_result,
    encode_chunk,
    encode_event,
    run_stream,
    wait_until,
)

parametrize_tls = pytest.mark.parametrize("tls", [False, True])
SELECTOR_THREAD_NAME = "sse-chat-selector"


class NonBlockingCallback(RecordingCallback):
    """A RecordingCallback with `blocks = False`.

    The first time that `on_content` runs on the selector thread, it sets the `read_delegated` event and calls
    `on_delegated`.
    """

    blocks = False

    def __init__(self, on_delegated=lambda: None, **options):
        super().__init__(**options)
        self.read_delegated = threading.Event()
        self._on_delegated = on_delegated

    def on_content(self, text):
        super().on_content(text)
        if threading.current_thread().name == SELECTOR_THREAD_NAME and not self.read_delegated.is_set():
            self.read_delegated.set()
            self._on_delegated()


class ReplyAfterDelegation(Reply):
    """A reply that sends "." deltas until `recorder` receives one on the selector thread, and then sends `steps`."""

    def __init__(self, recorder, *steps):
        super().__init__()
        self._recorder = recorder
        self._remaining_steps = steps

    @property
    def steps(self):
        for _ in range(1000):
            if self._recorder.read_delegated.is_set():
                break
            yield "."
            yield Pause(0.01)
        yield from self._remaining_steps

    @steps.setter
    def steps(self, value):
        """Discard `value`, which `Reply.__init__` assigns."""


@parametrize_tls
def test_stream_with_non_blocking_callback_delivers_deltas_on_selector_and_tool_calls_on_worker(serve, tls):
    recorders = [NonBlockingCallback() for _ in range(30)]
    tool_call_thread_prefixes = set()

    def handle_request(request):
        recorder_index = int(request.json["messages"][0]["content"])
        return ReplyAfterDelegation(recorders[recorder_index], "x" * 200_000, "y", Tool("f"))

    def record_thread_prefix(tool_call):
        tool_call_thread_prefixes.add(threading.current_thread().name.rpartition("_")[0])

    server = serve(handle_request, tls=tls)
    provider = server.provider()
    for recorder in recorders:
        recorder.on_tool_call = record_thread_prefix
    handles = [provider.stream_chat(str(index), recorder) for index, recorder in enumerate(recorders)]
    results = [handle.result(TEST_TIMEOUT) for handle in handles]
    for recorder, result in zip(recorders, results, strict=True):
        assert "".join(recorder.get_values("content")) == result.content
        assert result.content.strip(".") == "x" * 200_000 + "y"
        assert recorder.read_delegated.is_set()
        assert recorder.terminal_event_type == "complete"
    assert tool_call_thread_prefixes == {"sse-chat-worker"}
    assert provider.chat("0")
    assert server.requests[-1].connection <= 30


def test_stream_with_blocking_callback_runs_callback_on_single_thread(serve):
    recorder = RecordingCallback()
    run_stream(serve(Reply(*"abcd", interval=0.02)).provider(), recorder)
    assert len(recorder.threads) == 1


@parametrize_tls
@pytest.mark.parametrize(
    ("steps", "expected_summaries"),
    [
        ([Cut()], ["TruncatedError"]),
        ([Cut(reset=True)], ["NetworkError", "TruncatedError"]),
        ([Stall(heartbeat=0.01)], ["DeadlineError (idle)"]),
        ([Raw(encode_event({"error": {"code": 429}})), Stall()], ["RateLimitError (429)"]),
    ],
    ids=["disconnect", "connection reset", "stall", "error event"],
)
def test_delegated_read_on_failure_raises_matching_error_class_with_partial_content(
    serve, tls, steps, expected_summaries
):
    recorder = NonBlockingCallback()
    provider = serve(ReplyAfterDelegation(recorder, *steps), tls=tls).provider()
    result, error = run_stream(provider, recorder, timeouts=Timeouts(idle=0.5))
    assert error.summary in expected_summaries
    assert result.content == "".join(recorder.get_values("content"))
    assert recorder.read_delegated.is_set()
    assert recorder.terminal_event_type == "error"


@parametrize_tls
def test_cancel_during_delegated_read_does_not_affect_other_streams(serve, tls):
    cancelled_recorder = NonBlockingCallback()
    other_recorder = NonBlockingCallback()
    resume_event = threading.Event()
    server = serve(
        ReplyAfterDelegation(cancelled_recorder, Stall()),
        ReplyAfterDelegation(other_recorder, Wait(resume_event), "b"),
        tls=tls,
    )
    cancelled_handle = server.provider().stream_chat("hi", cancelled_recorder)
    assert cancelled_recorder.read_delegated.wait(TEST_TIMEOUT)
    other_handle = server.provider().stream_chat("hi", other_recorder)
    assert other_recorder.read_delegated.wait(TEST_TIMEOUT)
    assert cancelled_handle.cancel()
    assert cancelled_handle.wait(TEST_TIMEOUT)
    assert cancelled_recorder.terminal_event_type == "cancel"
    assert server.requests[0].client_left.wait(TEST_TIMEOUT)
    resume_event.set()
    assert other_handle.result(TEST_TIMEOUT).content.endswith(".b")


def test_restart_after_truncated_delegated_read_returns_new_response(serve):
    recorder = NonBlockingCallback(restart=True)
    provider = serve(ReplyAfterDelegation(recorder, Cut()), "new").provider(retry=FAST_RETRY)
    result, _ = run_stream(provider, recorder)
    assert result.content == "new"


def test_delegated_read_on_callback_exception_raises_callback_error(serve):
    recorder = NonBlockingCallback(on_delegated=lambda: 1 / 0)
    _, error = run_stream(serve(ReplyAfterDelegation(recorder, Stall())).provider(), recorder)
    assert type(error) is CallbackError
    assert type(error.__cause__) is ZeroDivisionError


def test_callback_on_selector_thread_shares_call_context_and_cannot_wait_for_result(serve):
    current_user = contextvars.ContextVar("current_user")
    current_user.set("caller")
    observed_users = []
    result_errors = []
    handle_assigned = threading.Event()

    def update_context_and_wait_for_result():
        observed_users.append(current_user.get())
        current_user.set("changed")
        _, error = capture_result(handle.result)
        result_errors.append(error)

    def handle_request(request):
        assert handle_assigned.wait(TEST_TIMEOUT)
        return ReplyAfterDelegation(recorder)

    recorder = NonBlockingCallback(on_delegated=update_context_and_wait_for_result)
    recorder.on_complete = lambda result: observed_users.append(current_user.get())
    handle = serve(handle_request).provider().stream_chat("hi", recorder)
    handle_assigned.set()
    handle.result(TEST_TIMEOUT)
    assert observed_users == ["caller", "changed"]
    assert [type(error) for error in result_errors] == [ConfigError]


def test_selector_loop_with_blocked_callback_does_not_block_other_streams(serve):
    unblock_event = threading.Event()
    resume_event = threading.Event()
    blocked_recorder = NonBlockingCallback(on_delegated=lambda: unblock_event.wait(3 * TEST_TIMEOUT))
    other_recorder = NonBlockingCallback()
    other_server = serve(ReplyAfterDelegation(other_recorder, Wait(resume_event), "b"))
    other_handle = other_server.provider().stream_chat("hi", other_recorder)
    assert other_recorder.read_delegated.wait(TEST_TIMEOUT)
    blocked_server = serve(ReplyAfterDelegation(blocked_recorder, "a", Pause(0.05), "b"))
    blocked_handle = blocked_server.provider().stream_chat("hi", blocked_recorder)
    assert blocked_recorder.read_delegated.wait(TEST_TIMEOUT)
    resume_event.set()
    assert other_handle.result(TEST_TIMEOUT).content.endswith("b")
    assert not blocked_handle.done()
    unblock_event.set()
    assert blocked_handle.result(TEST_TIMEOUT).content == "".join(blocked_recorder.get_values("content"))
    assert blocked_recorder.get_values("content")[-1] == "b"


def test_selector_loop_on_starvation_returns_reads_to_workers(serve):
    class SlowCallback(NonBlockingCallback):
        has_returned_to_worker = False

        def on_content(self, text):
            threading.Event().wait(0.005)  # simulates the GIL wait after a system call, with a CPU-bound thread running
            super().on_content(text)
            is_selector_thread = threading.current_thread().name == SELECTOR_THREAD_NAME
            self.has_returned_to_worker = self.read_delegated.is_set() and not is_selector_thread

    recorders = [SlowCallback() for _ in range(20)]

    def count_returned_reads():
        return len([recorder for recorder in recorders if recorder.has_returned_to_worker])

    with serve(Reply(*"a" * 2000, interval=0.02)).provider() as provider:
        for recorder in recorders:
            provider.stream_chat("hi", recorder)
        wait_until(lambda: count_returned_reads() >= 6)

    later_recorder = NonBlockingCallback()
    _, error = run_stream(serve(ReplyAfterDelegation(later_recorder)).provider(), later_recorder)
    assert error is None
    assert later_recorder.read_delegated.is_set()


@pytest.mark.parametrize(("registrations_per_event", "is_starved"), [(0, True), (1, False)])
def test_dispatcher_with_slow_events_uses_helper_threads_only_without_registration_burst(
    registrations_per_event, is_starved
):
    dispatcher = ReadyEventDispatcher("test")
    threads_by_event = {}

    def handle_event_slowly(event):
        threads_by_event[event] = threading.current_thread()
        dispatcher.registration_change_count += registrations_per_event
        threading.Event().wait(0.005)

    dispatcher.dispatch_events(handle_event_slowly, range(30))
    dispatcher.close()
    assert sorted(threads_by_event) == list(range(30))
    assert (len(set(threads_by_event.values())) > 1) is is_starved


def test_stream_with_full_buffer_neither_blocks_other_streams_nor_times_out(serve):
    burst_steps = [Raw(encode_chunk("x" * 1000) * 20), Pause(0.001)] * 40
    provider = serve(Reply("a", Pause(0.05), *burst_steps)).provider()
    unread_stream = provider.stream("hi", timeouts=Timeouts(idle=0.3))
    other_stream = serve(Reply(*"abcdefgh", interval=0.1)).provider().stream("hi")
    assert list(other_stream) == list("abcdefgh")
    assert len(unread_stream.buffer.items) < 260
    assert sum(map(len, unread_stream)) == 800_001


@pytest.mark.parametrize("is_workflow", [False, True])
def test_executor_without_selector_runs_all_callbacks_on_worker(serve, is_workflow):
    reply = Reply(*[step for _ in range(10) for step in (".", Pause(0.01))])
    recorder = NonBlockingCallback()
    with StreamAsyncExecutor(use_selector=False) as executor:
        provider = serve(reply).provider(executor=executor)
        workflow = Workflow(lambda run, request: run.answer(provider, request), executor=executor)
        result, error = run_stream(workflow if is_workflow else provider, recorder)
    assert (result.content, error) == ("." * 10, None)
    assert [thread.name.partition("_")[0] for thread in recorder.threads] == ["sse-chat-worker"]
