"""The response accumulator `Answer`, which stores the deltas from a decoder and delivers them to the consumer."""

from collections.abc import Callable
from typing import Any, NoReturn, Protocol

from .._framing.lenient_json import coerce_str, replace_unpaired_surrogates, serialize_json
from .._types.callback_errors import invoke_callback, wrap_callback_error
from .._types.output import Citation, Json
from .._types.results import COMPLETE_FINISH_REASONS
from .._types.size_limits import DELTA_OVERHEAD_BYTES
from .._types.usage import USAGE_COUNT_FIELDS, Usage
from .generated_files import ANY_IMAGE_TYPE, FileCollector
from .tool_calls import ArgumentStreamer, PendingCall

_NORMALIZED_FINISH_REASONS = {
    **dict.fromkeys(("eos", "eos_token", "end_turn", "stop_sequence", "stop"), "stop"),
    **dict.fromkeys(("max_tokens", "max_output_tokens", "model_length", "length"), "length"),
    **dict.fromkeys(("tool_use", "function_call", "tool_calls"), "tool_calls"),
    **dict.fromkeys(("refusal", "sensitive", "safety", "recitation", "prohibited_content"), "content_filter"),
    **dict.fromkeys(("blocklist", "spii", "model_armor", "image_safety", "image_prohibited_content"), "content_filter"),
    **dict.fromkeys(("guardrail_intervened", "content_filtered", "content_filter"), "content_filter"),
}
_FAILURE_FINISH_REASONS = {
    *("error", "abort", "aborted", "failed", "cancelled", "schema_enforcement_failed"),
    *("network_error", "insufficient_system_resource", "malformed_function_call", "error_finish", "timeout"),
    *("malformed_response", "malformed_tool_use", "malformed_model_output", "unexpected_tool_call"),
    *("too_many_tool_calls", "missing_thought_signature"),
}
_TOOL_CALL_OVERHEAD_BYTES = 16 * DELTA_OVERHEAD_BYTES
_STATE_VALUE_OVERHEAD_BYTES = 4 * DELTA_OVERHEAD_BYTES
_MAX_MERGE_DEPTH = 4
_FIRST_HIGH_SURROGATE = "\ud800"
_LAST_HIGH_SURROGATE = "\udbff"
_REPLACEMENT_CHARACTER = "\ufffd"


class SupportsCancellation(Protocol):
    """The part of a cancellation token that `Answer` reads. `reason` is None until the token is cancelled."""

    reason: str | None


class TextFilter(Protocol):
    """An incremental filter for content deltas, which may buffer text between calls.

    Attributes:
        is_passthrough: True if all text so far was returned unchanged as content, and all later text would be too.
    """

    is_passthrough: bool

    def feed_text(self, text: str) -> tuple[str, str]:
        """Filter the content delta `text`, and return the (thinking, content) text that is ready for delivery."""

    def flush_text(self) -> tuple[str, str]:
        """Return the (thinking, content) text that is still buffered at the end of the response."""


class ReadAborted(Exception):
    """The exception that exits the read loop of an attempt whose cancellation token has been cancelled."""


class ErrorFrame(Exception):
    """An error that the vendor reported in the body of an HTTP 200 response.

    A decoder raises this exception, and the provider converts it to an `APIError` with `classify_error`.

    Args:
        payload: The parsed error payload, such as `{"code": ..., "message": ...}`. Stored as the attribute `payload`.
    """

    def __init__(self, payload: object) -> None:
        super().__init__()
        self.payload = payload


def required_text(value: object) -> str:
    """Validate that `value`, a payload field that contains output text, is a string or None, and return its text.

    Args:
        value: The parsed value of the field.

    Returns:
        `value` if it is a string, or "" if it is None.

    Raises:
        TypeError: `value` has another type, so output may have been lost. In `Decoder.decode`, this exception marks
            the payload as malformed.
    """
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    raise TypeError(f"an output field must be a string or null, not {type(value).__name__}")


def _merge_fields(target: Json, fields: Json, remaining_depth: int = _MAX_MERGE_DEPTH) -> bool:
    """Merge `fields` into `target`, and return whether a value in `target` was added or changed.

    Objects are merged recursively for `remaining_depth` levels, lists are extended, and other values except None
    replace the existing value.
    """
    has_changed = False
    for name, value in fields.items():
        if isinstance(value, dict) and remaining_depth > 0 and isinstance(target.setdefault(name, {}), dict):
            if _merge_fields(target[name], value, remaining_depth - 1):
                has_changed = True
        elif isinstance(value, list) and isinstance(target.setdefault(name, []), list):
            target[name] += value
            if value:
                has_changed = True
        elif value is not None and target.get(name) != value:
            target[name] = value
            has_changed = True
    return has_changed


class Answer:
    """The accumulator for the output of one attempt. A decoder accesses it as `self.answer`.

    Each text delta is stored and delivered in the same step, so the result equals the text that the consumer received.

    The library creates one instance for each attempt. An instance is not thread-safe: its methods run on the thread
    that reads the response, which is the calling thread, a worker or the selector thread. The methods that deliver
    text call the consumer on that thread, and block until the consumer returns.

    Args:
        cancellation: The cancellation token that is checked before each delta is delivered.
        on_content: Called with each content delta. Default: no callback.
        on_thinking: Called with each thinking delta. Default: no callback.
        text_filter: Extracts reasoning tags and removes a continuation's overlap from the content. Default: none.

    Attributes:
        content: The content deltas that have been delivered.
        unfiltered_content: The content deltas before `text_filter`. A vendor's final event may repeat this text.
        thinking: The thinking deltas that have been delivered.
        refusal: The refusal deltas, which are also in `content`.
        calls: The tool calls, in the order in which they started.
        output_size: The approximate size of the model output (text, tool calls, images and audio), in bytes.
        state_size: The approximate size of the other stored data, such as signatures, in bytes.
        finish_reason: The normalized finish reason, or None if none has arrived.
        ended: True once the decoder has received the protocol's end marker. A decoder sets this to stop the read.
        activity_count: The number of non-output progress events, such as server-side searches. A decoder increments it.
        citations: The distinct citations, in order, as the keys of a dict.
        files: The collector of the generated files, for `ChatResult.files`.
        extra: The vendor-specific fields for `ChatResult.extra`.
        usage: The token counts reported so far, or None.
        model: The model name in the response, which a decoder sets. Initially "".
        expects_json: True if the request has a JSON `response_format`. The content must then be only the JSON value.
        first_malformed_payload: The (reason, text) of the first payload that could not be decoded, or None.
    """

    def __init__(
        self,
        cancellation: SupportsCancellation,
        on_content: Callable[[str], object] | None = None,
        on_thinking: Callable[[str], object] | None = None,
        text_filter: TextFilter | None = None,
        argument_streamer: ArgumentStreamer | None = None,
    ) -> None:
        self._argument_streamer = argument_streamer
        self._cancellation = cancellation
        self._on_content = on_content
        self._on_thinking = on_thinking
        self._text_filter = text_filter
        self._needs_filtering = text_filter is not None
        # Maps "content" or "thinking" to the high surrogate that ended its last delta. None until `expect_surrogates`.
        self._pending_surrogates: dict[str, str] | None = None
        self.content: list[str] = []
        self.unfiltered_content = [] if text_filter else self.content
        self.thinking: list[str] = []
        self.refusal: list[str] = []
        self.calls: list[PendingCall] = []
        self.output_size = 0
        self.state_size = 0
        self.finish_reason: str | None = None
        self._output_size_at_finish = -1  # differs from every size until a finish reason arrives
        self.ended = False
        self.activity_count = 0
        self.citations: dict[Citation, None] = {}
        self.files = FileCollector()
        self.extra: Json = {}
        self._extra_field_sizes: dict[str, int] = {}
        self.usage: Usage | None = None
        self.model = ""
        self.expects_json = False
        self.first_malformed_payload: tuple[str, str] | None = None

    def add_content(self, text: str, is_filtered: bool = False) -> None:
        """Append the delta `text` to `content`, and deliver it to the `on_content` callback.

        Args:
            text: The next fragment of the response text. An empty string or None is ignored.
            is_filtered: For internal use. A decoder must omit it.

        Raises:
            TypeError: `text` is neither a string nor None.
            Exception: The attempt was cancelled or timed out. The exception ends the read, so do not catch it.
            CallbackError: The consumer raised an exception.
        """
        # This method runs once per token. The type test avoids the call to `required_text` for a string.
        if not (text if type(text) is str else required_text(text)):
            return
        if self._needs_filtering and not is_filtered:
            self._filter_content(text)
            return
        if self._cancellation.reason:
            raise ReadAborted
        self.content.append(text)
        self.output_size += len(text) + DELTA_OVERHEAD_BYTES
        on_content = self._on_content
        if on_content is not None:
            try:  # `invoke_callback` is inlined here to save a function call per token
                on_content(text)
            except BaseException as cause:
                raise wrap_callback_error(cause) from cause

    def add_thinking(self, text: str) -> None:
        """Append the delta `text` to `thinking`, and deliver it to the `on_thinking` callback.

        Args:
            text: The next fragment of the model's reasoning. An empty string or None is ignored.

        Raises:
            TypeError: `text` is neither a string nor None.
            Exception: The attempt was cancelled or timed out. The exception ends the read, so do not catch it.
            CallbackError: The consumer raised an exception.
        """
        # This method runs once per token. The type test avoids the call to `required_text` for a string.
        if not (text if type(text) is str else required_text(text)):
            return
        if self._pending_surrogates is not None:
            text = self._join_surrogates("thinking", text)
            if not text:
                return
        if self._cancellation.reason:
            raise ReadAborted
        self.thinking.append(text)
        self.output_size += len(text) + DELTA_OVERHEAD_BYTES
        on_thinking = self._on_thinking
        if on_thinking is not None:
            invoke_callback(on_thinking, text)

    def add_refusal(self, text: str) -> None:
        """Append the delta `text` to `refusal`, and deliver it as content, because a refusal is addressed to the user.

        Args:
            text: The next fragment of the model's refusal message.

        Raises:
            Exception: The attempt was cancelled or timed out. The exception ends the read, so do not catch it.
            CallbackError: The consumer raised an exception.
        """
        self.add_content(text)
        self.refusal.append(text)

    def add_call(self, id: str, name: str) -> PendingCall:
        """Create a `PendingCall` with `id` and `name`, and append it to `calls`.

        Args:
            id: The id that the vendor assigned. An empty or duplicate id is replaced when the response is complete.
            name: The name of the tool.

        Returns:
            The new tool call, to pass to `add_arguments`.
        """
        call = PendingCall(id, name)
        self.calls.append(call)
        self.output_size += len(id) + len(name) + _TOOL_CALL_OVERHEAD_BYTES
        return call

    def add_arguments(self, call: PendingCall, arguments: object) -> None:
        """Append `arguments` to `call.fragments`.

        If `call.has_placeholder_arguments` is True and `arguments` is not blank, the earlier fragments are discarded.

        Args:
            call: A tool call that `add_call` returned.
            arguments: A fragment of JSON text, or a parsed value, which is serialized to JSON.
        """
        fragment = arguments if isinstance(arguments, str) else serialize_json(arguments)
        if call.has_placeholder_arguments and fragment.strip():
            call.fragments = []
            call.has_placeholder_arguments = False
        call.fragments.append(fragment)
        self.output_size += len(fragment) + DELTA_OVERHEAD_BYTES
        if self._argument_streamer is not None and fragment is arguments:
            if self._cancellation.reason:
                raise ReadAborted
            invoke_callback(self._argument_streamer.stream_last_fragment, call)

    def add_citation(self, url: object = None, title: object = None, text: object = None) -> None:
        """Add a `Citation` with `url`, `title` and `text` to `citations`, unless it is empty or a duplicate.

        An argument that is not a string is treated as None.

        Args:
            url: The URL of the source.
            title: The title of the source.
            text: The cited passage.
        """
        citation = Citation(coerce_str(url) or None, coerce_str(title) or None, coerce_str(text) or None)
        if citation != Citation() and citation not in self.citations:
            self.track_state_size(citation)
            self.citations[citation] = None

    def add_image(self, url: str) -> None:
        """Append the generated image at `url` to `files` and `extra["images"]`, and add its size to `output_size`.

        Args:
            url: An HTTP URL or a `data:` URL.

        Raises:
            TypeError: `url` is neither a string nor None.
        """
        image_part = {"type": "image_url", "image_url": {"url": required_text(url)}}
        self.add_extra({"images": [image_part]}, is_output=True)
        self.files.add_url(required_text(url), ANY_IMAGE_TYPE)

    def set_extra(self, fields: Json, *known: str) -> None:
        """Copy the vendor-specific `fields`, except those named in `known`, to `extra`, overwriting existing values.

        Args:
            fields: A payload, or an object in a payload. Fields whose value is None are skipped.
            *known: The names of the fields to skip because the decoder handles them.
        """
        for name, value in fields.items():
            if value is not None and name not in known:
                serialized_value = value if type(value) is str else serialize_json(value)
                field_size = len(name) + len(serialized_value) + DELTA_OVERHEAD_BYTES
                self.state_size += field_size - self._extra_field_sizes.get(name, 0)
                self.extra[name] = value
                self._extra_field_sizes[name] = field_size

    def add_extra(self, fields: Json, *, is_output: bool = False) -> bool:
        """Merge `fields` into `extra`, for vendor-specific values that arrive in several payloads.

        Args:
            fields: The fields to merge. Lists are extended, objects are merged, and other values are replaced.
            is_output: True to add the size of `fields` to `output_size` instead of `state_size`. Default: False.

        Returns:
            True if a value in `extra` was added or changed.
        """
        has_changed = _merge_fields(self.extra, fields)
        if is_output:
            self.output_size += len(serialize_json(fields)) + DELTA_OVERHEAD_BYTES
        elif has_changed:
            self.state_size += len(serialize_json(fields))
        return has_changed

    def report_usage(self, usage: Usage | None) -> None:
        """Merge `usage`, the token counts of one payload, into `self.usage`.

        Vendors only increase or correct a count, so a count of 0 or None does not replace an earlier count.

        Args:
            usage: The cumulative counts in the payload. None is ignored.
        """
        if not usage:
            return
        previous_usage = self.usage
        if not previous_usage:
            self.usage = usage
            return
        counts = {}
        for name in USAGE_COUNT_FIELDS:
            previous_count = getattr(previous_usage, name)
            new_count = getattr(usage, name)
            counts[name] = new_count if new_count or previous_count is None else previous_count
        if not (usage.prompt_tokens and usage.completion_tokens):
            # The total of a partial report may omit the count that an earlier report supplied.
            computed_total = counts["prompt_tokens"] + counts["completion_tokens"]
            counts["total_tokens"] = max(counts["total_tokens"], computed_total)
        self.usage = Usage(**counts)

    def track_state_size(self, value: Any) -> Any:
        """Add the approximate size of `value`, in bytes, to `state_size`.

        A decoder calls this method for each value that it stores, so that the response size limit includes that value.

        Args:
            value: A string, or a value that can be serialized to JSON.

        Returns:
            `value`, unchanged.
        """
        serialized_value = value if isinstance(value, str) else serialize_json(value)
        self.state_size += len(serialized_value) + _STATE_VALUE_OVERHEAD_BYTES
        return value

    def fail(self, reason: str) -> NoReturn:
        """Fail the attempt by raising ErrorFrame for `reason`, a finish reason that indicates an error.

        Args:
            reason: The finish reason that the vendor sent. In lower case, it becomes the error code.

        Raises:
            ErrorFrame: Always.
        """
        raise ErrorFrame({"code": reason.lower(), "message": f"the model stopped with finish reason {reason!r}"})

    def finish(self, reason: str) -> None:
        """Normalize `reason`, and store it in `finish_reason`.

        The reasons are "stop", "length", "tool_calls" and "content_filter". These synonyms are converted:

        - To "stop": `end_turn`, `eos`, `eos_token` and `stop_sequence`.
        - To "length": `max_tokens`, `max_output_tokens`, `model_length` and `model_context_window_exceeded`.
        - To "tool_calls": `tool_use` and `function_call`.
        - To "content_filter": `refusal`, `safety`, `sensitive`, `recitation`, `blocklist`, `spii`, `model_armor`,
          `prohibited_content`, `image_safety`, `image_prohibited_content`, `guardrail_intervened` and
          `content_filtered`.

        Any other reason, such as `done`, is stored unchanged. It marks the response as incomplete, which discards its
        tool calls. A later reason does not replace one that marks the response as incomplete.

        Args:
            reason: The finish reason that the vendor sent, in any letter case. "" and "null" are ignored.

        Raises:
            ErrorFrame: `reason` indicates an error, or that the prompt fills the context window.
        """
        code, _, detail = reason.lower().partition(": ")  # Gemini may append ": <detail>"
        if code == "model_context_window_exceeded":
            if not self.output_size:
                raise ErrorFrame({"code": code, "message": f"the prompt fills the context window ({code})"})
            code = "length"
        if code in _FAILURE_FINISH_REASONS or detail in _FAILURE_FINISH_REASONS:
            self.fail(reason)
        normalized_reason = _NORMALIZED_FINISH_REASONS.get(code, reason)
        if code not in ("", "null") and self._can_replace_finish_reason(normalized_reason):
            if self.finish_reason is None:
                self._output_size_at_finish = self.output_size
            self.finish_reason = normalized_reason

    def _can_replace_finish_reason(self, reason: str) -> bool:
        """Return whether `reason` may overwrite `self.finish_reason`.

        Returns False if `reason`, such as a final "stop" from a gateway, would mask an incomplete response.
        """
        if self.finish_reason in ("length", "content_filter"):
            return False
        if self.finish_reason in (None, "stop") or reason not in COMPLETE_FINISH_REASONS:
            return True
        return not self.is_finish_reason_final

    @property
    def is_finish_reason_final(self) -> bool:
        """Whether `finish_reason` is set and `output_size` has not changed since the first finish reason arrived.

        Output after a finish reason indicates that the finish reason was premature.
        """
        return self.output_size == self._output_size_at_finish

    def record_malformed_payload(self, reason: str, text: str) -> None:
        """Store `reason` and the undecodable payload `text` in `first_malformed_payload`, unless it is already set.

        The attempt later fails with `MalformedError`, unless the provider has `skip_malformed=True`.

        Args:
            reason: The description of the problem, which starts the error message.
            text: The payload as text. The error message includes a redacted excerpt.
        """
        if not self.first_malformed_payload:
            self.first_malformed_payload = (reason, text)

    def expect_surrogates(self) -> None:
        """Enable surrogate repair for all later deltas: join split pairs, and replace lone surrogates with U+FFFD.

        orjson rejects lone surrogates, so the framing calls this method only when a payload may be parsed without it.
        """
        if self._pending_surrogates is None:
            self._pending_surrogates = {}
            self._needs_filtering = True

    def flush_text(self, cancellation: SupportsCancellation) -> None:
        """Replace the cancellation token with `cancellation`, and deliver the text that is still buffered.

        The library calls this method when it stops reading the response.

        Args:
            cancellation: The new token. The previous token may have been cancelled to stop the read.

        Raises:
            ReadAborted: Text is buffered, and `cancellation` has been cancelled.
            CallbackError: The consumer raised an exception.
        """
        self._cancellation = cancellation
        unpaired_surrogates = self._pending_surrogates or {}
        if unpaired_surrogates:
            self._pending_surrogates = {}  # None would mean that the unfiltered content has no lone surrogate
        if "thinking" in unpaired_surrogates:
            self.add_thinking(_REPLACEMENT_CHARACTER)
        if "content" in unpaired_surrogates:
            self._filter_content(_REPLACEMENT_CHARACTER)
        if self._text_filter:
            thinking, content = self._text_filter.flush_text()
            self._add_filtered_text(thinking, content)

    def _filter_content(self, text: str) -> None:
        """Apply surrogate repair and `_text_filter` to the content delta `text`, and deliver the result."""
        if self._text_filter:
            self.unfiltered_content.append(text)
        if self._pending_surrogates is not None:
            text = self._join_surrogates("content", text)
        thinking, content = self._text_filter.feed_text(text) if self._text_filter else ("", text)
        self._add_filtered_text(thinking, content)
        if self._text_filter and self._text_filter.is_passthrough and self._pending_surrogates is None:
            # Both lists contain the same text, so later deltas can skip the cost of the filter.
            self.content = self.unfiltered_content
            self._text_filter = None
            self._needs_filtering = False

    def _add_filtered_text(self, thinking: str, content: str) -> None:
        if thinking:
            self.add_thinking(thinking)
        if content:
            self.add_content(content, is_filtered=True)

    def _join_surrogates(self, channel: str, text: str) -> str:
        """Return the delta `text` with split surrogate pairs joined, and lone surrogates replaced by U+FFFD.

        A trailing high surrogate is buffered until the next delta of `channel`, which is "content" or "thinking".
        """
        assert self._pending_surrogates is not None
        text = self._pending_surrogates.pop(channel, "") + text
        if _FIRST_HIGH_SURROGATE <= text[-1:] <= _LAST_HIGH_SURROGATE:
            self._pending_surrogates[channel] = text[-1]
            text = text[:-1]
        return replace_unpaired_surrogates(text)
