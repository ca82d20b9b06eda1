"""The result of a call, with its attempts and statistics."""

import re
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, cast

import orjson

from .exceptions import ChatError, ConfigError, MalformedError, ModerationError, TruncatedError
from .output import STATE_KEY, STATE_VERSION, Citation, GeneratedFile, Json, ToolCall
from .usage import NO_USAGE, Usage, estimate_output_tokens
lazy from .json_schema.loading import InvalidSchemaError
lazy from .json_schema.validation import find_schema_violation

INCOMPLETE_FINISH_REASONS = ("length", "content_filter", "pause_turn")
"""The known finish reasons of a call that succeeds with an incomplete response."""
COMPLETE_FINISH_REASONS = ("stop", "tool_calls")
"""The only finish reasons that indicate a complete response."""

OPENING_FENCE = re.compile(r"\s*```+[ \t]*(json[5c]?(?=\s)|json)?", re.IGNORECASE)
_NUMERIC_STATS_FIELDS = (
    "queued",
    "connect",
    "first_token",
    "total",
    "chunks",
    "bytes",
    "tokens_per_second",
    "dropped_message_count",
)


@dataclass(frozen=True, slots=True)
class Attempt:
    """The record of one request to one provider.

    Attributes:
        number: The sequence number of the attempt, starting at 1 and counted across all providers of the call.
        provider: The name of the provider.
        model: The model that was requested.
        duration: The duration of the attempt, in seconds.
        error: The exception that ended the attempt, or None if it succeeded.
        wait: The delay before the next attempt, in seconds, or None if no attempt follows.
        continues_at: If the attempt continued an interrupted response, the index in `ChatResult.content` at which
            its text starts. Otherwise None.
        is_hedge: Whether the attempt was a hedged request, started while another attempt was running.
    """

    number: int
    provider: str
    model: str
    duration: float
    error: ChatError | None = field(default=None, repr=False)
    wait: float | None = None
    continues_at: int | None = None
    is_hedge: bool = False


@dataclass(frozen=True, slots=True)
class CallStats:
    """The timings and counters of a call.

    `queued`, `total`, `attempts` and `dropped_message_count` cover the entire call. The other fields describe the
    attempt that produced the result, and are None if it did not reach that phase. Durations are in seconds.

    Attributes:
        queued: The time before the first attempt started.
        connect: The time from the start of the attempt until it was connected. Near zero for a reused connection.
        first_token: The time from the start of the attempt to its first output. Excludes `queued`.
        total: The duration of the call.
        chunks: The number of payloads received.
        bytes: The number of bytes received.
        tokens_per_second: The output rate between the first and the last output. Based on an estimated token count
            if the vendor reported no usage.
        attempts: One record for each request that the call made.
        last_event: The first 500 characters of the last payload received. May contain model output.
        dropped_message_count: The number of messages that `max_history_tokens` removed from the request. For a
            workflow, the maximum among its calls.
    """

    queued: float = 0.0
    connect: float | None = None
    first_token: float | None = None
    total: float = 0.0
    chunks: int = 0
    bytes: int = 0
    tokens_per_second: float | None = None
    attempts: tuple[Attempt, ...] = ()
    last_event: str | None = field(default=None, repr=False)
    dropped_message_count: int = 0

    def figures(self) -> dict[str, float | None]:
        """Return the numeric fields as a JSON-serializable dict, in which `attempts` is the number of attempts."""
        metrics = {name: getattr(self, name) for name in _NUMERIC_STATS_FIELDS}
        metrics["attempts"] = len(self.attempts)
        return metrics


@dataclass(frozen=True, slots=True)
class ChatResult[T = Any]:
    """A model response, or the part of it that was received before a failure or a cancellation.

    A call can succeed with an incomplete response, for example at the token limit. Check `is_whole`.

    `T` is the type of `parsed`: the class that is passed as `response_format`, or else `Any`.

    Attributes:
        content: The response text.
        thinking: The reasoning text.
        tool_calls: The tool calls that the model requested. Empty if the response is incomplete.
        finish_reason: `stop`, `length`, `tool_calls`, `content_filter`, or a vendor-specific value such as
            `pause_turn`. None if the vendor sent none.
        usage: The token counts that the vendor reported for the attempt that produced this result, or None.
        provider: The name of the provider that produced the response.
        model: The model that the response reported, or the requested model if it reported none.
        request_id: The request ID that the vendor assigned, or None.
        headers: The response headers, with secrets redacted. Lookups are case-insensitive.
        stats: The timings and counters of the call.
        refusal: The reason that the model gave for refusing the request, if any. `finish_reason` is then
            `content_filter`.
        provider_state: Reasoning and signatures that the vendor requires in later requests, or None. Included in
            `message`.
        citations: The sources that the response cites.
        extra: The response fields that have no attribute here, such as `id`, `logprobs`, `images` and
            gateway-specific fields.
        total_usage: The token counts of all attempts, estimated where the vendor reported none. Use this for billing.
        parsed: The validated response if `response_format` is a class. None without a class, and if the response has
            tool calls or was paused.
        turns: The messages that a workflow produced, or None for a single model call. Read them through `messages`.
        schema: The JSON schema that `json()` validates against, if `response_format` is a dict with a schema.
        is_partial: Whether the call failed or was cancelled.
        is_shutdown: Whether the call was cancelled because the process, the client or the executor was closing.
        files: The images and other files that the model generated.
        pending_approvals: The tool calls that a workflow will not run until the `approvals` option approves them.
    """

    content: str = ""
    thinking: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    finish_reason: str | None = None
    usage: Usage | None = None
    provider: str = ""
    model: str = ""
    request_id: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict, repr=False, hash=False)
    stats: CallStats = field(default=CallStats(), repr=False)
    refusal: str = ""
    provider_state: Json | None = field(default=None, repr=False, hash=False)
    citations: tuple[Citation, ...] = ()
    extra: Json = field(default_factory=dict, repr=False, hash=False)
    total_usage: Usage = field(default=NO_USAGE, repr=False)
    parsed: T = field(default=cast(Any, None), repr=False, hash=False)
    turns: tuple[Json, ...] | None = field(default=None, repr=False, hash=False)
    schema: Json | None = field(default=None, repr=False, compare=False)
    is_partial: bool = field(default=False, repr=False, compare=False)
    is_shutdown: bool = field(default=False, repr=False, compare=False)
    files: tuple[GeneratedFile, ...] = field(default=(), repr=False)
    pending_approvals: tuple[ToolCall, ...] = field(default=(), repr=False)

    @property
    def is_whole(self) -> bool:
        """Whether the response is complete.

        True only if `is_partial` is False, and `finish_reason` is `"stop"`, or is `"tool_calls"` with a non-empty
        `tool_calls` attribute.
        """
        if self.is_partial or self.finish_reason not in COMPLETE_FINISH_REASONS:
            return False
        return self.finish_reason != "tool_calls" or bool(self.tool_calls)

    @property
    def messages(self) -> list[Json]:
        """A copy of the new messages to append to the history: `turns`, or `[message]` if `turns` is None.

        For a workflow, the list includes tool calls and tool results.
        """
        return [self.message] if self.turns is None else deepcopy(list(self.turns))

    @property
    def last_text(self) -> str:
        """The text of the final assistant message, from which `json()` and `parsed` are derived.

        Equals `content`, except for a workflow, whose `content` also includes the text of earlier messages.
        """
        if self.turns and self.turns[-1]["role"] == "assistant":
            return self.turns[-1]["content"] or ""
        return self.content

    @property
    def message(self) -> Json:
        """The assistant message for the history, as JSON data built from `content`, `tool_calls` and `provider_state`.

        Each access returns a new copy.
        """
        message: Json = {"role": "assistant", "content": self.content}
        if self.tool_calls:
            message["content"] = self.content or None
            message["tool_calls"] = [call.build_message_part() for call in self.tool_calls]
        if self.provider_state:
            message[STATE_KEY] = {"version": STATE_VERSION, **deepcopy(self.provider_state)}
        return message

    @property
    def estimated_completion_tokens(self) -> int:
        """The completion token count of all attempts, from `total_usage` or else from `usage`.

        If neither has a nonzero count, it is estimated from `content`, `thinking` and `tool_calls`.
        """
        if self.total_usage.completion_tokens:
            return self.total_usage.completion_tokens
        if self.usage and self.usage.completion_tokens:
            return self.usage.completion_tokens
        return estimate_output_tokens(self.content, self.thinking, self.tool_calls)

    def json(self) -> Any:
        """Parse `last_text` as JSON, and validate the value against `schema` if `schema` is set.

        A Markdown code fence around the text is ignored. Validation runs on the calling thread, and is limited to
        5 seconds of CPU time.

        Returns:
            The parsed value.

        Raises:
            TruncatedError: The response reached the token limit, or the vendor paused it.
            ModerationError: The model or the vendor refused the request.
            MalformedError: The text is not JSON, violates the schema, or exceeds a validation limit.
            ConfigError: The schema is invalid, or has a remote `$ref`.
        """
        error = self._find_finish_reason_error()
        if error is None:
            text = strip_code_fence(self.last_text)
            # The MalformedError messages are also sent to the model, in a request for a corrected response.
            try:
                value = orjson.loads(text)
                violation = find_schema_violation(value, self.schema) if self.schema else None
                if not violation:
                    return value
                error = MalformedError(f"the reply doesn't fit its schema: {violation}")
            except orjson.JSONDecodeError as decode_error:
                cause = "the model called a tool instead" if self.tool_calls and not text else decode_error
                error = MalformedError(f"the reply is not JSON: {cause}")
            except InvalidSchemaError as schema_error:
                error = ConfigError(f"the schema in response_format is invalid: {schema_error}")
        raise error.attach_result(self)

    def _find_finish_reason_error(self) -> ChatError | None:
        """Return the exception for a `finish_reason` that indicates an incomplete response, or None."""
        if self.finish_reason == "length":
            return TruncatedError("the response was truncated at the token limit (length); increase max_tokens")
        if self.finish_reason == "pause_turn":
            return TruncatedError("the vendor paused the response (pause_turn); send result.message back to continue")
        if self.finish_reason == "content_filter":
            reason = self.refusal or "the vendor gave no reason"
            return ModerationError(f"the request was refused (content_filter): {reason:.300}")
        return None


NO_RESULT = ChatResult()
ChatError.partial = NO_RESULT  # assigned here, so that `exceptions` does not import this module at run time


def strip_code_fence(content: str) -> str:
    """Return `content` without an enclosing Markdown code fence. Models sometimes omit the closing fence."""
    text = content.strip()
    opening_fence = OPENING_FENCE.match(text)
    return text[opening_fence.end() :].rstrip("`") if opening_fence else text
