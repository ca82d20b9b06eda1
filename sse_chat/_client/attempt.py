"""The interface between a call and a provider for one attempt."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from .._concurrency.cancellation import CANCEL, CancellationToken, Deadline
from .._executor.callback import StreamCallback
from .._limits.limiter import Limiter
from .._protocols.overlap_trimmer import Prefill
from .._types.attachments import Attachment
from .._types.call_record import Observer
from .._types.exceptions import ChatError, DeadlineError, StreamCancelled
from .._types.output import Json
from .._types.request import ChatRequest
from .._types.results import NO_RESULT, ChatResult
from .._types.settings import RetryPolicy, Timeouts
from .credential import ResolvedKey

_IDEMPOTENCY_KEY_BYTES = 16
_EMPTY_FINISH_REASONS = ("stop", "content_filter")

_AWAITED_EVENT_BY_PHASE = {
    "queue": "an executor worker or for the provider's max_concurrency or rate_limit",
    "connect": "a connection",
    "first_token": "the first output",
    "idle": "more output",
    "total": "the call to finish",
}


def _generate_idempotency_key() -> str:
    return os.urandom(_IDEMPOTENCY_KEY_BYTES).hex()


@dataclass(frozen=True, slots=True, repr=False)
class BuiltRequest:
    """A request that one provider has prepared and encoded. Retries at that provider reuse it."""

    request: ChatRequest
    is_streaming: bool
    body: bytes
    previous_text: str = ""
    """For a continuation, the text that the model must continue."""
    prefill: Prefill | None = None
    """The vendor's prefill mode for `previous_text`. None if an instruction requests the continuation instead."""
    original_request: ChatRequest | None = None
    """For a continuation, the prepared request of the first attempt."""
    tool_attachments: Sequence[tuple[Json, Attachment]] = ()
    """The parts of `request.messages` that are attachments of tool results, which a recovery may omit."""
    idempotency_key: str = field(init=False, default_factory=_generate_idempotency_key)
    """A random key that is generated for each instance, so that a changed `body` has a new key."""


@dataclass(frozen=True, slots=True, repr=False, kw_only=True)
class AttemptContext:
    """The argument of `Provider.run_attempt`: the request, callbacks and cancellation tokens of one attempt."""

    request: ChatRequest
    """The call's request, before the provider prepared it."""
    dropped_call_ids: tuple[str, ...]
    """The ids of the tool calls that `max_history_tokens` removed from `request`. The application still stores them."""
    built_request: BuiltRequest
    callback: StreamCallback | None
    """The callback that receives the deltas, or None for `chat`."""
    cancellation: CancellationToken
    """The token of this attempt, which is a child of `call_cancellation`."""
    call_cancellation: CancellationToken
    call_start_time: float
    """The time on the monotonic clock from which `Timeouts.total` is measured."""
    on_response: Callable[[int, Mapping[str, str]], object]
    """The function that the provider calls with the status code and the headers of the response."""
    resolved_key: ResolvedKey | None
    """The result of the credential lookup. Set if `Provider.needs_credential_lookup` returned True."""
    previous_result: ChatResult | None
    """The interrupted response that this attempt continues."""
    claim_win: Callable[[], bool] | None
    """In a hedged request, the function to call at the first output. Returns whether this attempt won."""

    def iter_used_call_ids(self) -> Iterator[str]:
        """Yield the ID of each tool call in the history, which a new call must not reuse."""
        yield from self.dropped_call_ids
        for message in self.built_request.request.messages:
            for call in message.get("tool_calls", ()):
                yield call["id"]


@dataclass(frozen=True, slots=True, repr=False, kw_only=True)
class AttemptOutcome:
    """The return value of `Provider.run_attempt`: the result of one attempt, and its exception if it failed."""

    result: ChatResult = NO_RESULT
    """The response. If `exception` is set, the output that was received before the failure."""
    exception: BaseException | None = None
    """The exception, or None on success. A type other than `ChatError` comes from a hook, a signal handler or a bug."""
    had_output: bool = False
    has_started_tool_call: bool = False
    has_lost_output: bool = False
    """Whether a malformed payload was dropped, so that text may be missing."""

    @property
    def is_empty_response(self) -> bool:
        """Whether the attempt succeeded without output, with a `finish_reason` in `_EMPTY_FINISH_REASONS`.

        Another provider may return output for the same request.
        """
        return self.exception is None and not self.had_output and self.result.finish_reason in _EMPTY_FINISH_REASONS


@dataclass(frozen=True, slots=True, repr=False)
class Recovery:
    """A changed request that may avoid the error of a failed attempt."""

    built_request: BuiltRequest
    is_attempt_counted: bool = True
    """Whether the failed attempt counts against `RetryPolicy.attempts`."""
    is_prefill_unsupported: bool = False
    """Whether the vendor reported that the model does not support prefill. This also applies to later calls."""


class Provider(Protocol):
    """The members of `ChatProvider` that a call uses."""

    name: str
    vendor: str
    model: str
    timeouts: Timeouts
    retry: RetryPolicy
    observers: tuple[Observer, ...]
    limiter: Limiter

    @property
    def server(self) -> tuple[str, int]: ...

    def needs_credential_lookup(self, built_request: BuiltRequest | None) -> bool: ...

    def prepare_and_build_request(self, request: ChatRequest, stream: bool) -> BuiltRequest: ...

    def resolve_api_key(
        self, cancellation: CancellationToken, timeouts: Timeouts, total_deadline: Deadline
    ) -> str | None: ...

    def build_continuation(self, built: BuiltRequest, previous_result: ChatResult | None) -> BuiltRequest: ...

    def run_attempt(self, context: AttemptContext) -> AttemptOutcome: ...

    def find_recovery(self, context: AttemptContext, outcome: AttemptOutcome) -> Recovery | None: ...


def build_cancellation_error(reason: str, timeouts: Timeouts) -> ChatError:
    """Return `StreamCancelled` if `reason` is `CANCEL`, and otherwise a `DeadlineError`.

    For a `DeadlineError`, `reason` is the name of the field of `timeouts` that expired, such as "connect".
    """
    if reason == CANCEL:
        return StreamCancelled("the call was cancelled")
    awaited_event = _AWAITED_EVENT_BY_PHASE[reason]
    timeout = getattr(timeouts, reason)
    return DeadlineError(f"Timed out after {timeout} s (Timeouts.{reason}) waiting for {awaited_event}", phase=reason)


def coerce_chat_error(cause: BaseException) -> ChatError:
    """Return `cause` if it is a `ChatError`, and otherwise wrap it in one.

    Any other exception comes from a hook in a provider subclass, or from a bug.
    """
    if isinstance(cause, ChatError):
        return cause
    error = ChatError(f"The call failed with an unexpected {type(cause).__name__}; see __cause__")
    error.__cause__ = cause
    return error
