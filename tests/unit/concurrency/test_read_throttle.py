"""Tests of read throttling with many active streams, and of the `AutoResetEvent` on which throttled workers wait."""

import threading

from sse_chat import StreamAsyncExecutor
from sse_chat._concurrency.auto_reset_event import AutoResetEvent
from sse_chat._concurrency.read_throttle import read_throttle
from sse_chat.testing import Reply, Stall

from ...support.calls import TEST_TIMEOUT, RecordingCallback, wait_until


def test_auto_reset_event_wait_with_near_zero_timeout_returns():
    def wait_repeatedly():
        for iteration in range(5000):
            AutoResetEvent().wait(1e-7 * (1 + iteration % 30))

    thread = threading.Thread(target=wait_repeatedly, daemon=True)
    thread.start()
    thread.join(TEST_TIMEOUT)
    assert not thread.is_alive()


def test_streams_during_read_throttling_deliver_all_content_and_are_cancellable(serve):
    deltas = [f"{number} " for number in range(200)]
    expected_content = "".join(deltas)
    server = serve(Reply(*deltas, Stall(), interval=0.005))
    recorders = [RecordingCallback() for _ in range(100)]

    def try_activate_throttle():
        """Simulate a burst of 100 new connections, and return whether the throttle thread is running."""
        for _ in range(100):
            read_throttle.get().record_connection_cost(uses_tls=False)
        return any(thread.name == "sse-chat-read-throttle" for thread in threading.enumerate())

    def has_complete_content(recorder):
        return "".join(recorder.get_values("content")) == expected_content

    with StreamAsyncExecutor(100) as executor:
        provider = server.provider(executor=executor)
        handles = [provider.stream_chat("hi", recorder) for recorder in recorders]
        wait_until(try_activate_throttle)
        assert all(handle.cancel() for handle in handles[:10])
        wait_until(lambda: all(has_complete_content(recorder) for recorder in recorders[10:]), timeout=60)
        assert all(handle.cancel() for handle in handles[10:])
    assert {recorder.terminal_event_type for recorder in recorders} == {"cancel"}
