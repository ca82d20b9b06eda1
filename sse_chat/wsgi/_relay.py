"""Relays, which track the position of one reader in one stream and render the events that it has not yet received.

A request thread or the selector thread reads from a relay. No method blocks.
"""

from abc import ABC, abstractmethod
from bisect import bisect
from collections.abc import Callable
from itertools import accumulate

from .._concurrency.shutdown import DrainRegistration, shutdown_coordinator
from .._executor.handle import CancellationHandle
from .._executor.stream import ChatStream
from .._types.exceptions import ProtocolError, StreamCancelled, UnknownStreamError
from .._types.results import NO_RESULT
from ._event_log import Watcher
from ._events import (
    SYNTHETIC_EVENT_NUMBER,
    TERMINAL_EVENT_PREFIXES,
    EventRenderer,
    encode_output_event,
    encode_terminal_event,
)

_MAX_EVENTS_PER_READ = 4096
_MAX_BYTES_PER_READ = 128 * 1024
"""The size limit of one `_read_batch` call. The event that exceeds it is the last of the batch."""


class Relay(ABC):
    """A non-blocking source of response bytes. Between `start_relaying` and `close`, process exit waits for it."""

    def __init__(self, render_events: EventRenderer, drain_registration: DrainRegistration) -> None:
        self._render_events = render_events
        self._drain_registration = drain_registration
        self._shutdown_coordinator = shutdown_coordinator.get()
        self.is_finished = False
        """Whether `read_output` has returned the last bytes, or the relay is closed."""

    def start_relaying(self, on_change: Callable[[], object], *, outlives_main_thread: bool = True) -> None:
        """Register the relay for the drain at process exit, and subscribe `on_change` to the stream.

        Args:
            on_change: Called on any thread when `read_output` may have more output. Must not block.
            outlives_main_thread: Whether the response can still be written after the main thread has ended.
        """
        self._drain_registration.needs_main_thread = not outlives_main_thread
        self._shutdown_coordinator.add_registration(self._drain_registration)
        self._register_change_callback(on_change)

    def detach_from_view(self) -> None:  # noqa: B027
        """Prevent cancellation of the stream when the view function finishes. The default does nothing."""

    @abstractmethod
    def read_output(self) -> bytes:
        """Return some or all of the pending output, or b"" if there is none. Hidden events are skipped."""

    def close(self) -> None:
        """Set `is_finished`, and release the relay's resources. Idempotent."""
        self.is_finished = True
        self._shutdown_coordinator.remove_registration(self._drain_registration)

    @abstractmethod
    def _register_change_callback(self, on_change: Callable[[], object]) -> None: ...


class _DrainCanceller:
    """A handler that cancels `handle` when the drain ends. It is separate from the relay to avoid a reference cycle."""

    def __init__(self, handle: CancellationHandle) -> None:
        self._handle = handle
        self.has_cancelled_call = False

    def cancel_call(self) -> None:
        if not self._handle.cancelled():
            self.has_cancelled_call = True
            self._handle.cancel()


class StreamRelay(Relay):
    """A relay that exclusively reads `stream`. Slow reading applies backpressure, and `close` cancels the call."""

    def __init__(self, stream: ChatStream, render_events: EventRenderer, drain_timeout: float) -> None:
        self._drain_canceller = _DrainCanceller(stream.handle)
        registration = DrainRegistration(drain_timeout, self._drain_canceller.cancel_call, stream.handle)
        super().__init__(render_events, registration)
        self._stream = stream
        self._buffer = stream.buffer

    def detach_from_view(self) -> None:
        self._stream.outlives_view = True

    def read_output(self) -> bytes:
        buffer = self._buffer
        items = buffer.items  # a local, because the loop below runs for each token
        outcome = buffer.terminal_outcome  # read before the items, or the last items could be missed
        if items and not self.is_finished:
            events = [encode_output_event(items.popleft()) for _ in range(len(items))]
            buffer.resume_reader()
            # This stream is not resumable, so the renderer does not use the event number.
            if output := self._render_events(events, 1):
                return output
        if self.is_finished or not outcome:
            return b""
        result, error = outcome
        if isinstance(error, StreamCancelled):
            is_shutdown = result.is_shutdown or self._drain_canceller.has_cancelled_call
            error.reason = "shutdown" if is_shutdown else "stop"
        self.is_finished = True
        return self._render_events([encode_terminal_event(result, error)], 1)

    def close(self) -> None:
        super().close()
        self._buffer.on_change = self._buffer.change_event.set
        self._stream.cancel()

    def _register_change_callback(self, on_change: Callable[[], object]) -> None:
        self._buffer.on_change = on_change


class LogRelay(Relay):
    """A relay that reads `watcher.log`, starting after event `last_event_number`. Events are numbered from 1."""

    def __init__(
        self,
        watcher: Watcher,
        last_event_number: int,
        render_events: EventRenderer,
        drain_timeout: float,
        on_close: Callable[[], object] | None = None,
    ) -> None:
        log = watcher.log
        super().__init__(render_events, DrainRegistration(drain_timeout, is_remote=not log.is_original))
        self._watcher = watcher
        self._log = log
        self._on_close = on_close
        has_ended = log.ended  # read before the length, so that the length of an ended log is final
        event_count = len(log.events)
        terminal_event_number = event_count + 1 if log.failure else event_count
        self.is_finished = has_ended and last_event_number == terminal_event_number
        # A number past the end of the original log came from another stream, so the relay starts from the beginning.
        # A replica may only be lagging.
        is_from_other_stream = last_event_number > event_count and log.is_original
        self._next_index = 0 if is_from_other_stream else last_event_number

    def read_output(self) -> bytes:
        while True:  # a batch that contains only hidden events renders as b""
            output = self._read_batch()
            if output or self.is_finished or self._next_index >= len(self._log.events):
                return output

    def close(self) -> None:
        super().close()
        self._watcher.close()
        if self._on_close:
            self._on_close()

    def _register_change_callback(self, on_change: Callable[[], object]) -> None:
        self._watcher.on_change = on_change

    def _read_batch(self) -> bytes:
        """Render and return the next batch of events, which starts at `_next_index`, and advance `_next_index`.

        A batch has at most `_MAX_EVENTS_PER_READ` (4096) events, and ends with the event that takes its size above
        `_MAX_BYTES_PER_READ` (128 KiB).
        """
        log = self._log
        start_index = self._next_index
        if self.is_finished or (start_index >= len(log.events) and not log.ended):
            return b""
        events = log.events[start_index : start_index + _MAX_EVENTS_PER_READ]
        if not events:
            return self._render_synthetic_terminal_event()
        if len(events) > 1:
            last_index = bisect(list(accumulate(map(len, events))), _MAX_BYTES_PER_READ)
            del events[last_index + 1 :]
        self._next_index += len(events)
        if events[-1].startswith(TERMINAL_EVENT_PREFIXES):
            self.is_finished = True
            log.was_read_to_end = True
        try:
            return self._render_events(events, start_index + 1)
        except ValueError, LookupError, TypeError, AttributeError:  # events from another process may be malformed
            self.is_finished = True
            return self._render_events([encode_terminal_event(NO_RESULT, ProtocolError())], SYNTHETIC_EVENT_NUMBER)

    def _render_synthetic_terminal_event(self) -> bytes:
        """Set `is_finished`, and return a terminal event rendered with `SYNTHETIC_EVENT_NUMBER`.

        Called when the log has ended and has no event at `_next_index`: either the log has failed, or
        `last_event_number` was at or past its terminal event.
        """
        log = self._log
        self.is_finished = True
        if self._next_index == len(log.events) and not log.failure:
            terminal_event = log.events[-1]
        else:
            terminal_event = encode_terminal_event(NO_RESULT, log.failure or UnknownStreamError())
        return self._render_events([terminal_event], SYNTHETIC_EVENT_NUMBER)
