"""Tracking of the calls that are started inside a workflow."""

import time
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import replace

from .._concurrency.auto_reset_event import AutoResetEvent
from .._concurrency.cancellation import CancellationGroup, CancellationToken
from .._types.request import ChatRequest, replace_fields_without_validation
from .._types.request_options import copy_metadata
from .._types.results import Attempt, CallStats, ChatResult
from .._types.usage import NO_USAGE, Usage
lazy from .._types.call_record import Observer

_CANCELLATION_TIMEOUT = 1.0
"""Seconds to wait for cancelled calls on other threads to report their usage.

The usage of a call that is blocked in a callback for longer is not counted.
"""


class CallGroup:
    """The calls started inside one workflow. They are cancelled with it, and their usage is added to its result."""

    def __init__(
        self,
        cancellation: CancellationToken,
        handles: tuple[object, ...],
        tracers: Sequence[Observer],
        request: ChatRequest,
    ) -> None:
        self._tenant = request.tenant
        self._metadata = request.metadata
        self._max_history_tokens = request.max_history_tokens
        self.handles = handles
        """The handles of the workflow and of its enclosing workflows."""
        self.tracers = tracers
        enclosing_group = current_call_group.get()
        self.answered_call_ids: set[str] = set()
        """The IDs of the resumed tool calls that have received a result. Nested workflows share the set."""
        if enclosing_group and enclosing_group.is_open:
            self.answered_call_ids = enclosing_group.answered_call_ids
        self.is_open: bool = True
        """Whether new calls join the group."""
        self._workflow_cancellation = cancellation
        self.calls = CancellationGroup()
        self._finished_calls: list[tuple[Usage, CallStats]] = []
        self._call_finished_event = AutoResetEvent()

    @property
    def is_cancelled(self) -> bool:
        """Whether the workflow was cancelled or has timed out."""
        return self._workflow_cancellation.reason is not None

    def apply_inherited_options(self, request: ChatRequest, *, is_step: bool) -> ChatRequest:
        """Return `request` with the options that a call inherits from the workflow, unless it sets them itself.

        `metadata` is merged by key.

        `max_history_tokens` is inherited only if `is_step` is True, which means that `run.answer` makes the call. Other
        calls, such as one in which a tool summarizes a document, do not send the conversation.
        """
        inherited_options: dict[str, object] = {}
        if self._tenant is not None and request.tenant is None:
            inherited_options["tenant"] = self._tenant
        if self._metadata:
            inherited_options["metadata"] = copy_metadata("metadata", {**self._metadata, **(request.metadata or {})})
        if is_step and self._max_history_tokens and not request.max_history_tokens:
            inherited_options["max_history_tokens"] = self._max_history_tokens
        return replace_fields_without_validation(request, **inherited_options) if inherited_options else request

    def record_finished_call(self, call_cancellation: CancellationToken, result: ChatResult) -> None:
        self._finished_calls.append((result.total_usage, result.stats))
        self.calls.discard(call_cancellation)
        self._call_finished_event.set()

    def close_group(self, *, cancel: bool) -> None:
        """Set `is_open` to False, so that no new call joins the group.

        If `cancel` is True, also cancel the running calls, and wait up to `_CANCELLATION_TIMEOUT` (1 s) for them to
        finish.
        """
        self.is_open = False
        if not cancel:
            return
        self.calls.cancel_all_tokens()
        deadline = time.monotonic() + _CANCELLATION_TIMEOUT
        while self.calls:
            remaining_seconds = deadline - time.monotonic()
            if remaining_seconds <= 0:
                break
            self._call_finished_event.wait(remaining_seconds)

    def compute_total_usage(self) -> Usage:
        """Return the total usage of the finished calls."""
        return sum((usage for usage, _ in self._finished_calls), NO_USAGE)

    def compute_max_dropped_message_count(self) -> int:
        """Return the maximum `dropped_message_count` of the finished calls."""
        return max((stats.dropped_message_count for _, stats in self._finished_calls), default=0)

    def list_attempts(self) -> tuple[Attempt, ...]:
        """Return the attempts of the finished calls, renumbered consecutively from 1."""
        all_attempts = (attempt for _, stats in self._finished_calls for attempt in stats.attempts)
        return tuple(replace(attempt, number=number) for number, attempt in enumerate(all_attempts, 1))


current_call_group: ContextVar[CallGroup | None] = ContextVar("sse_chat.call_group", default=None)
