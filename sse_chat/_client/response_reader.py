"""The read loop for one HTTP response, which enforces the attempt's timeouts and size limits."""

import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from .._concurrency.app_scope import release_idle_connections
from .._concurrency.cancellation import CANCEL, CancellationToken, Deadline, build_deadline
from .._concurrency.read_batch import FlushCallback, ReadBatch, WaitForCapacity, current_read_batch
from .._concurrency.read_throttle import read_throttle
from .._concurrency.selector_loop import is_selector_enabled, selector_loop
from .._executor.callback import get_overridden_method
from .._framing.event_stream import ServerSentEvent
from .._framing.framings import Framing
from .._framing.json_framing import apply_event_hook
from .._framing.lines import build_size_error
from .._protocols.answer import Answer, ReadAborted, TextFilter
from .._protocols.decoder import Decoder
from .._protocols.overlap_trimmer import OverlapTrimmer
from .._protocols.response_parser import ResponseParser
from .._protocols.think_tags import ThinkTagSplitter
from .._protocols.tool_calls import ArgumentStreamer
from .._types.callback_errors import invoke_callback
from .._types.exceptions import APIError, CallbackError, ChatError, TruncatedError
from .._types.output import Json
from .._types.results import CallStats
from .._types.settings import Timeouts
from .._types.size_limits import DELTA_OVERHEAD_BYTES, MAX_ERROR_BODY_BYTES, MAX_RESPONSE_BYTES
from .attempt import AttemptContext, build_cancellation_error
lazy from .._http.response import StreamingResponse

EventHook = Callable[[Iterator[ServerSentEvent]], Iterable[ServerSentEvent]]

# Once the outcome of an attempt is known, the rest of the body is read only for a short grace period. The expiry of a
# deadline with this reason is not an error.
_GRACE_REASON = "grace"
_USAGE_GRACE_SECONDS = 1.0
_ERROR_BODY_GRACE_SECONDS = 1.0
_CONNECTION_REUSE_GRACE_SECONDS = 0.1

_MIN_STREAMING_SECONDS = 0.01
"""The maximum time between the first and the last output for which a response counts as a single read."""
_MIN_DURATION_SECONDS = 1e-6
"""The lower bound on the duration for `tokens_per_second`, which prevents division by zero."""


class ResponseReader:
    """The reader for the response of one attempt. Creating it starts the `connect` and `first_token` timeouts."""

    def __init__(
        self,
        context: AttemptContext,
        timeouts: Timeouts,
        framing_class: type[Framing],
        decoder_class: type[Decoder],
        *,
        think_tags: bool,
    ) -> None:
        release_idle_connections()  # an `api_key` function, a hook or `on_retry` may have run a database query
        self._context = context
        self._cancellation = context.cancellation
        self._timeouts = timeouts

        callback = context.callback
        on_content = get_overridden_method(callback, "on_content")
        on_thinking = get_overridden_method(callback, "on_thinking")
        on_chunk = get_overridden_method(callback, "on_chunk")
        text_filter = self._create_text_filter(think_tags=think_tags)
        argument_streamer = None
        if on_tool_arguments := get_overridden_method(callback, "on_tool_arguments"):
            argument_streamer = ArgumentStreamer(on_tool_arguments, context.iter_used_call_ids())
        self._answer = Answer(context.cancellation, on_content, on_thinking, text_filter, argument_streamer)
        response_format = context.request.response_format
        self._answer.expects_json = response_format is not None and response_format["type"] != "text"
        has_delta_callbacks = any(
            method is not None for method in (on_content, on_thinking, on_tool_arguments, on_chunk)
        )
        self._is_consumer_nonblocking = callback is not None and (callback.blocks is False or not has_delta_callbacks)
        self._callbacks_may_use_database = has_delta_callbacks and not self._is_consumer_nonblocking
        self._read_batch = ReadBatch(context.cancellation)
        self._wait_for_capacity: WaitForCapacity | None = None  # set while the consumer's buffer is full
        self._has_chunk_callback = on_chunk is not None
        deliver_chunk = None if on_chunk is None else partial(_deliver_chunk, context.cancellation, on_chunk)
        self.parser = ResponseParser(framing_class, decoder_class(self._answer), deliver_chunk)
        self.response: StreamingResponse | None = None

        self._started_at = time.monotonic()
        self._total_deadline = build_deadline(context.call_start_time, timeouts.total, "total")
        # First the `first_token` deadline, then the `idle` deadline, and finally the grace period for usage.
        self._output_deadline = build_deadline(self._started_at, timeouts.first_token, "first_token")
        self._connected_at: float | None = None
        self._first_output_at: float | None = None
        self._last_output_at = 0.0
        self._output_size = 0
        self._activity_count = 0  # the answer's count of events that reset the idle timeout without producing output
        self._line_count = 0
        self._received_bytes_at_last_output = 0
        connect_deadline = build_deadline(self._started_at, timeouts.connect, "connect")
        self._set_deadline(min(self._output_deadline, connect_deadline))

    @property
    def was_sent(self) -> bool:
        """Whether a connection was established, so that the vendor may have received the request."""
        return self._connected_at is not None

    def record_connection(self) -> None:
        """Record that the connection is established, which ends the `connect` timeout."""
        self._connected_at = time.monotonic()
        self._set_deadline(self._output_deadline)

    def read_error_body(self, response: StreamingResponse) -> str:
        """Read at most `MAX_ERROR_BODY_BYTES` of the body of `response`, and return them as text.

        Reading stops after `_ERROR_BODY_GRACE_SECONDS` (1 s).
        """
        self._set_deadline(build_deadline(time.monotonic(), _ERROR_BODY_GRACE_SECONDS, _GRACE_REASON))
        return response.read_limited_body(MAX_ERROR_BODY_BYTES).decode(errors="replace")

    def read_response(self, response: StreamingResponse, event_hook: EventHook | None) -> None:
        """Block until `response` has been read completely, and deliver its deltas to the consumer.

        If `event_hook` is set, the events of `response` are passed through it before they are decoded.

        Raises:
            ErrorFrame: The vendor sent an error inside the response.
            ReadAborted: The attempt's cancellation token was triggered while a delta was being delivered.
            ChatError: The response was interrupted or too large, or a callback raised.
        """
        answer = self._answer
        context_token = current_read_batch.set(self._read_batch)
        try:
            self._run_read_loop(response, event_hook)
        finally:
            current_read_batch.reset(context_token)
            read_throttle.get().active_streams.discard(self)
        if answer.ended and response.is_reusable and not response.is_eof:
            # Drain the body, so that the connection can be reused.
            self._set_deadline(build_deadline(time.monotonic(), _CONNECTION_REUSE_GRACE_SECONDS, _GRACE_REASON))
            response.read_limited_body(MAX_ERROR_BODY_BYTES)
        is_complete = answer.ended or answer.is_finish_reason_final or self.parser.is_complete_document
        if not is_complete:
            error = self._find_cancellation_error() or response.read_error
            if error:
                raise error

    def flush_text(self) -> None:
        """Deliver the text that the text filter has buffered, unless the attempt was cancelled."""
        if self._cancellation.reason != CANCEL:
            self._answer.flush_text(self._context.call_cancellation)

    def convert_exception(self, exception: ChatError | ReadAborted) -> ChatError:
        """Return the error to report for an `exception` that ended the attempt.

        Cancellation shuts down the socket, which is indistinguishable from a network error or EOF. The reason of
        the cancellation token therefore takes precedence, except over callback errors and API errors.
        """
        if isinstance(exception, CallbackError | APIError):
            return exception
        cancellation_error = self._find_cancellation_error()
        if cancellation_error:
            return cancellation_error
        if isinstance(exception, ChatError):
            return exception
        return TruncatedError("More output arrived after the finish reason, and the grace period to read it expired")

    def build_stats(self, completion_tokens: int, last_event: str | None) -> CallStats:
        return CallStats(
            connect=self._compute_elapsed_time(self._connected_at),
            first_token=self._compute_elapsed_time(self._first_output_at),
            chunks=self.parser.framing.payload_count,
            bytes=0 if self.response is None else self.response.bytes_read,
            tokens_per_second=self._compute_tokens_per_second(completion_tokens),
            last_event=last_event,
        )

    def _compute_elapsed_time(self, event_time: float | None) -> float | None:
        """Return the seconds from the start of the attempt to `event_time`, or None if that is None."""
        return None if event_time is None else event_time - self._started_at

    def _compute_tokens_per_second(self, completion_tokens: int) -> float | None:
        if self._first_output_at is None:
            return None
        duration = self._last_output_at - self._first_output_at
        if duration <= _MIN_STREAMING_SECONDS:
            # A response that arrived in one read has no streaming duration, so measure from the start of the attempt.
            duration = self._last_output_at - self._started_at
        return completion_tokens / max(duration, _MIN_DURATION_SECONDS)

    def _create_text_filter(self, *, think_tags: bool) -> TextFilter | None:
        tag_splitter = ThinkTagSplitter() if think_tags else None
        built_request = self._context.built_request
        if built_request.previous_text:
            return OverlapTrimmer(
                built_request.previous_text,
                built_request.prefill,
                tag_splitter,
                self._is_response_complete,
                self._record_activity,
            )
        return tag_splitter

    def _run_read_loop(self, response: StreamingResponse, event_hook: EventHook | None) -> None:
        """Read `response` with blocking `iter_lines()` calls until it ends, through `event_hook` if that is set.

        This is the blocking driver. If the consumer never blocks, it delegates to the selector driver after the first
        output, and sleeps. Both drivers call `_process_lines` once per read.
        """
        answer = self._answer
        throttle = read_throttle.get()
        can_delegate = self._is_consumer_nonblocking and response.sock is not None and is_selector_enabled.get()
        throttle.active_streams.add(self)
        lines = response.iter_lines(self.parser.framing)
        if event_hook:
            lines = apply_event_hook(self._iter_hook_input(response, lines), event_hook)
        for line in lines:
            should_wait_for_data = self._process_lines(
                response, [line] if event_hook else [line, *response.take_buffered_lines()]
            )
            # Delegation and throttling start after the first output, so that they never delay the first token.
            if should_wait_for_data and self._first_output_at and not event_hook:
                if can_delegate and selector_loop.get().accepts_delegated_reads():
                    can_delegate = selector_loop.get().delegate_reads(
                        response.sock, partial(self._read_available_data, response), self._cancellation
                    )
                elif throttle.pause_worker(self._cancellation):
                    response.has_more = True
            if self._wait_for_capacity:
                self._apply_backpressure(self._wait_for_capacity)
            if answer.ended:
                return
            if self._callbacks_may_use_database:
                release_idle_connections()
        self._process_lines(response, [], is_eof=True)

    def _read_available_data(self, response: StreamingResponse) -> bool:
        """Read and process the available data of `response`. This is the selector driver, and runs on its thread.

        Returns True if the selector thread should wait for more data, or False if the worker must resume reading.
        """
        return self._process_lines(response, self.parser.framing.split_lines(response.receive_data()))

    def _process_lines(self, response: StreamingResponse, lines: list[bytes], is_eof: bool = False) -> bool:
        """Decode the `lines` of one read of `response`, deliver their deltas, and update the deadline.

        If `is_eof` is True, also calls `parser.framing.handle_eof()`.

        This method runs about once per token, so its steps are inlined to avoid function calls.

        Returns:
            Whether the next step is to wait for more data from the vendor.
        """
        answer = self._answer
        received_at = time.monotonic()
        flush_callbacks: list[FlushCallback] = []
        if self._is_consumer_nonblocking:
            self._read_batch.flush_callbacks = flush_callbacks
        # Only the total timeout applies while the consumer's callbacks run.
        self._cancellation.set_deadline(self._total_deadline)
        try:
            if lines:
                self.parser.framing.parse_lines(lines)
            if is_eof and not answer.ended:
                self.parser.framing.handle_eof()
        finally:
            has_output = answer.output_size != self._output_size
            if has_output:
                self._output_size = answer.output_size
                self._last_output_at = received_at
                if not self._first_output_at:
                    self._first_output_at = received_at
                    if self._context.claim_win:
                        invoke_callback(self._context.claim_win)
            self._read_batch.flush_callbacks = None
            for flush_callback in flush_callbacks:
                self._wait_for_capacity = flush_callback() or self._wait_for_capacity
        self._line_count += len(lines)
        self._check_size_limits(response, has_output)
        if answer.finish_reason and answer.is_finish_reason_final and self._output_deadline[1] != _GRACE_REASON:
            self._output_deadline = build_deadline(time.monotonic(), _USAGE_GRACE_SECONDS, _GRACE_REASON)
        elif has_output or answer.activity_count != self._activity_count:
            self._activity_count = answer.activity_count
            self._output_deadline = build_deadline(time.monotonic(), self._timeouts.idle, "idle")
        elif self._has_chunk_callback:
            # Extend the deadline by the time spent in `on_chunk`.
            expires_at, reason = self._output_deadline
            self._output_deadline = (expires_at + time.monotonic() - received_at, reason)
        self._set_deadline(self._output_deadline)
        return not (response.has_more or response.is_eof or answer.ended or self._wait_for_capacity)

    def _apply_backpressure(self, wait_for_capacity: WaitForCapacity) -> None:
        """Block in `wait_for_capacity` until the consumer's buffer has capacity. Only `Timeouts.total` applies."""
        self._wait_for_capacity = None
        if self._answer.ended:  # no more output follows, so there is no reason to wait
            return
        wait_started_at = time.monotonic()
        self._cancellation.set_deadline(self._total_deadline)
        wait_for_capacity(self._cancellation)
        expires_at, reason = self._output_deadline
        self._output_deadline = (expires_at + time.monotonic() - wait_started_at, reason)
        self._set_deadline(self._output_deadline)

    def _check_size_limits(self, response: StreamingResponse, has_output: bool) -> None:
        """Raise `ProtocolError` if the output, or the data read since the last output, exceeds `MAX_RESPONSE_BYTES`.

        `has_output` is whether the latest read of `response` produced output. If it is True, the count of bytes read
        since the last output is reset to zero.
        """
        received_bytes = response.bytes_read + self._line_count * DELTA_OVERHEAD_BYTES
        if self._output_size + self._answer.state_size > MAX_RESPONSE_BYTES:
            raise build_size_error("the response", MAX_RESPONSE_BYTES)
        if has_output:
            self._received_bytes_at_last_output = received_bytes
        elif received_bytes - self._received_bytes_at_last_output > MAX_RESPONSE_BYTES:
            raise build_size_error("the data received without output", MAX_RESPONSE_BYTES)

    def _iter_hook_input(self, response: StreamingResponse, lines: Iterator[bytes]) -> Iterator[bytes]:
        """Yield `lines` for an event hook, which may drop them all, and check the size limits of `response`."""
        for line in lines:
            yield line
            self._line_count += 1
            self._check_size_limits(response, has_output=False)

    def _is_response_complete(self) -> bool:
        return self.parser.is_finished and self._answer.finish_reason != "length"

    def _record_activity(self) -> None:
        """Increment `_answer.activity_count` to reset the idle timeout for text that `OverlapTrimmer` buffered."""
        self._answer.activity_count += 1

    def _set_deadline(self, deadline: Deadline) -> None:
        """Set the attempt's deadline to `deadline` or to the total deadline, whichever is earlier."""
        self._cancellation.set_deadline(deadline if deadline[0] < self._total_deadline[0] else self._total_deadline)

    def _find_cancellation_error(self) -> ChatError | None:
        """Return the error for `_cancellation.reason`, or None if the reason is unset or is `_GRACE_REASON`."""
        reason = self._cancellation.reason
        if reason and reason != _GRACE_REASON:
            return build_cancellation_error(reason, self._timeouts)
        return None


def _deliver_chunk(cancellation: CancellationToken, on_chunk: Callable[[Json], object], payload: Json) -> None:
    if cancellation.reason == CANCEL:
        raise ReadAborted
    invoke_callback(on_chunk, payload)
