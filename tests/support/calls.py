"""Helpers that build mock responses, run calls and record their results."""

import json
import threading
import time

from sse_chat import ChatError, RetryPolicy, StreamCallback
from sse_chat.testing import Raw, Reply

NO_RETRY = RetryPolicy(attempts=1)
FAST_RETRY = RetryPolicy(backoff=0.001)
TEST_TIMEOUT = 10
"""The timeout of a wait, in seconds. No test depends on its expiry, or on an operation being faster than this."""
DONE_EVENT = "data: [DONE]\n\n"
TERMINAL_EVENT_TYPES = ("complete", "error", "cancel")
_POLL_INTERVAL_SECONDS = 0.005


class RecordingCallback(StreamCallback):
    """A StreamCallback that records its invocations. `on_restart` returns `restart`.

    Attributes:
        events: An (event type, argument) pair for each invocation. The type is the method name without "on_".
        threads: The threads that invoked a method.
        first_content_received: An event that the first `on_content` sets.
    """

    def __init__(self, restart=False):
        self.events = []
        self.threads = set()
        self.first_content_received = threading.Event()
        self._allows_restart = restart

    def _record_event(self, event_type, value):
        """Append (`event_type`, `value`) to `events`, and add the current thread to `threads`."""
        self.threads.add(threading.current_thread())
        self.events.append((event_type, value))

    def on_content(self, text):
        """Record a "content" event with `text`, and set `first_content_received`."""
        self._record_event("content", text)
        self.first_content_received.set()

    def on_thinking(self, text):
        """Record a "thinking" event with `text`."""
        self._record_event("thinking", text)

    def on_tool_call(self, call):
        """Record a "tool_call" event with `call`."""
        self._record_event("tool_call", call)

    def on_retry(self, attempt):
        """Record a "retry" event with `attempt`."""
        self._record_event("retry", attempt)

    def on_restart(self, partial):
        """Record a "restart" event with `partial`, and return the constructor's `restart` argument."""
        self._record_event("restart", partial)
        return self._allows_restart

    def on_complete(self, result):
        """Record a "complete" event with `result`."""
        self._record_event("complete", result)

    def on_error(self, error):
        """Record an "error" event with `error`."""
        self._record_event("error", error)

    def on_cancel(self, partial):
        """Record a "cancel" event with `partial`."""
        self._record_event("cancel", partial)

    @property
    def event_types(self):
        """Return the types of the recorded events, in order."""
        return [event_type for event_type, _ in self.events]

    def get_values(self, event_type):
        """Return the values of the recorded events of type `event_type`, in order."""
        return [value for recorded_type, value in self.events if recorded_type == event_type]

    @property
    def terminal_event_type(self):
        """Return the type of the last event, after asserting that it is the only terminal event."""
        terminal_types = [event_type for event_type in self.event_types if event_type in TERMINAL_EVENT_TYPES]
        assert terminal_types == self.event_types[-1:]
        return self.event_types[-1]


def encode_event(payload):
    """Return an SSE event whose data is `payload` as compact JSON."""
    return f"data: {json.dumps(payload, ensure_ascii=False, separators=(',', ':'))}\n\n"


def encode_chunk(content=None, finish_reason=None, **delta):
    """Return the SSE event for a Chat Completions chunk with `content`, `finish_reason` and other `delta` fields."""
    if content is not None:
        delta = {"content": content, **delta}
    return encode_event({"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]})


STOP_EVENTS = encode_chunk(finish_reason="stop") + DONE_EVENT


def build_raw_reply(*steps, **reply_options):
    """Return a Reply that sends each str or bytes item of `steps` verbatim, and adds no finish reason.

    Steps of other types, such as `Stall()`, and the keyword arguments `reply_options` are passed to Reply unchanged.
    """
    reply_steps = [Raw(step) if isinstance(step, str | bytes) else step for step in steps]
    return Reply(*reply_steps, finish_reason=None, **reply_options)


def capture_result(function):
    """Call `function`, and return (result, None), or (error.partial, error) if it raises a ChatError."""
    try:
        return function(), None
    except ChatError as error:
        return error.partial, error


def run_stream(client, callback=None, **options):
    """Send the prompt "hi" with `options` to `client`, and stream the response to `callback`.

    Wait up to 60 s, and return (result, error) as `capture_result` does.
    """
    return capture_result(lambda: client.stream_chat("hi", callback, **options).result(60))


def wait_until(condition, timeout=TEST_TIMEOUT):
    """Poll `condition()` until it returns a truthy value, and return that value. Fail after `timeout` seconds.

    Use this for state that has no event to wait on, such as the state of another process.
    """
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"condition() was still falsy after timeout={timeout} s"
        time.sleep(_POLL_INTERVAL_SECONDS)
    return value
