"""The ordered record of a workflow's output, from which the workflow's `ChatResult` is built."""

import time
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from itertools import accumulate, groupby
from typing import NamedTuple

from .._types.output import NOT_RUN_RESULT_TEXT, STATE_KEY, Json, ToolCall
from .._types.results import INCOMPLETE_FINISH_REASONS, NO_RESULT, CallStats, ChatResult


class _Response(NamedTuple):
    """A transcript entry for the result of one call. `first_output_time` is a `time.monotonic()` value."""

    result: ChatResult
    messages: list[Json]
    first_output_time: float | None


class _PendingToolCall(NamedTuple):
    """A tool call that has no result, and the assistant message that contains it."""

    message: Json
    call: Json


type _Entry = str | _Response | Json
"""Text from `Run.write`, a response, or a message with the role "tool"."""


class Transcript:
    """The output of one workflow call, in order.

    A nested workflow also appends each entry to `parent`, the transcript of the enclosing workflow. The outermost
    transcript passes each history message to `on_message`, which must not raise, as soon as the message is final.

    Attributes:
        delivers_messages: Whether the outermost transcript has an `on_message` function.
    """

    def __init__(self, parent: Transcript | None, on_message: Callable[[Json], object] | None = None) -> None:
        self._parent = parent
        self._on_message = on_message
        self.delivers_messages: bool = parent.delivers_messages if parent else on_message is not None
        self._delivered_entry_count = 0
        self._pending_approvals: dict[str, ToolCall] = {}
        self._entries: list[_Entry] = []
        self._first_output_time: float | None = None
        # The key is `id(result.stats)`, which `dataclasses.replace` preserves.
        self._step_results: dict[int, ChatResult] = {}
        self._fallback_results_by_call_id: dict[str, Json] = {}
        self.has_output = False

    def add_step(self, result: ChatResult) -> None:
        """Record `result` as the result of a `run.answer` step, whose output was streamed."""
        self._step_results[id(result.stats)] = result

    def find_step(self, result: ChatResult) -> ChatResult | None:
        """Return the recorded step result that shares its `stats` object with `result`, or None if there is none.

        This matches both a result of `run.answer` and a copy of one.
        """
        return self._step_results.get(id(result.stats))

    def list_steps(self) -> list[ChatResult]:
        return list(self._step_results.values())

    def has_text(self, text: str) -> bool:
        """Return whether the transcript already contains `text`.

        `text` must equal the text of one entry, the `content` of one step result, or the concatenated text of the last
        entries.

        Leading and trailing whitespace is ignored.
        """
        text = text.strip()
        entry_texts = self._list_texts()
        step_texts = [step.content for step in self.list_steps()]
        if any(text == emitted_text.strip() for emitted_text in entry_texts + step_texts):
            return True
        content = "".join(entry_texts).rstrip()
        if not (text and content.endswith(text)):
            return False
        # An entry must start where `text` starts, or in the whitespace before it.
        prefix = content.removesuffix(text)
        matching_offsets = range(len(prefix.rstrip()), len(prefix) + 1)
        entry_offsets = accumulate(map(len, entry_texts), initial=0)
        return any(offset in matching_offsets for offset in entry_offsets)

    def set_fallback_result(self, call: ToolCall, error_message: str) -> None:
        """Store `error_message` as the error result to use if `call` has no result when the workflow ends."""
        self._fallback_results_by_call_id[call.id] = _build_error_result(call.id, error_message)

    def add_fallback_results(self) -> None:
        """Append the result stored by `set_fallback_result` for each tool call that is still pending."""
        if not self._fallback_results_by_call_id:
            return
        for _, call in _find_pending_tool_calls(_build_messages(self._entries)):
            message = self._fallback_results_by_call_id.pop(call["id"], None)
            if message:
                self.add_entry(message)

    def add_response(self, result: ChatResult) -> None:
        """Append `result` as a response entry.

        Call this when the response ends, because `first_output_time` is computed relative to the current time.
        """
        stats = result.stats
        # The last attempt of a call may be a hedged attempt that lost, so select by provider.
        provider_attempts = [attempt for attempt in stats.attempts if attempt.provider == result.provider]
        first_output_time = None
        if provider_attempts and stats.first_token is not None:
            attempt_start_time = time.monotonic() - provider_attempts[-1].duration
            first_output_time = attempt_start_time + stats.first_token
        self.add_entry(_Response(result, result.messages, first_output_time))

    def preserve_tool_messages(self, result: ChatResult) -> None:
        """Append the messages of `result` if it contains tool results and was not streamed as a step.

        After a failure or a cancellation, the result of an inner tool loop is never emitted. Its tools have run,
        so the history must still record them.
        """
        if self.find_step(result):
            return
        if any(message["role"] == "tool" for message in result.turns or ()):
            self.add_response(replace(result, content="", thinking=""))

    def add_entry(self, entry: _Entry) -> None:
        self._entries.append(entry)
        if not self.has_output:
            self._record_first_output(entry)
        if isinstance(entry, dict):
            self._pending_approvals.pop(entry["tool_call_id"], None)
        if self._parent:
            self._parent.add_entry(entry)
        if not isinstance(entry, str):  # more text may follow, as part of the same message
            self._deliver_new_messages()

    def add_approval_request(self, call: ToolCall) -> None:
        self._pending_approvals[call.id] = call
        if self._parent:
            self._parent.add_approval_request(call)

    def finish_delivery(self) -> None:
        """Pass any trailing text to `on_message`, and release that function."""
        self._deliver_new_messages()
        self._on_message = None

    def _deliver_new_messages(self) -> None:
        if on_message := self._on_message:
            new_entries = self._entries[self._delivered_entry_count :]
            self._delivered_entry_count = len(self._entries)
            for message in _build_messages(new_entries):
                on_message(deepcopy(message))

    def discard_unstarted_tool_calls(self) -> None:
        """Remove the tool calls that have no result and await no approval, because they will never be executed.

        A history must not claim that such a tool ran. A call that `on_message` has already received cannot be removed,
        so it gets a result which says that it did not run.
        """
        pending_calls = [
            pending_call
            for pending_call in _find_pending_tool_calls(_build_messages(self._entries))
            if pending_call.call["id"] not in self._pending_approvals
        ]
        if self.delivers_messages:
            for _, call in pending_calls:
                self.add_entry(_build_error_result(call["id"], NOT_RUN_RESULT_TEXT))
            return
        pending_object_ids = {id(call) for _, call in pending_calls}
        messages_by_object_id = {id(message): message for message, _ in pending_calls}
        for message in messages_by_object_id.values():
            message["tool_calls"] = [call for call in message["tool_calls"] if id(call) not in pending_object_ids]
            if not message["tool_calls"]:
                del message["tool_calls"]

    def build_result(self, start_time: float, *, has_failed: bool) -> ChatResult:
        """Return one ChatResult that combines the entries.

        `stats.first_token` is measured from the monotonic `start_time`. If `has_failed` is true, `finish_reason` and
        `parsed` are None.
        """
        results = [entry.result for entry in self._entries if isinstance(entry, _Response)]
        last_result = results[-1] if results else NO_RESULT
        messages = _build_messages(self._entries)
        ends_with_response = bool(self._entries) and isinstance(self._entries[-1], _Response)
        tool_calls = tuple(ToolCall(call["id"], **call["function"]) for _, call in _find_pending_tool_calls(messages))
        # A call that was requested in an earlier run is only in the history.
        tool_calls += tuple(call for call in self._pending_approvals.values() if call not in tool_calls)
        finish_reason = _get_finish_reason(
            last_result, has_pending_tool_calls=bool(tool_calls), ends_with_response=ends_with_response
        )
        unique_citations = dict.fromkeys(citation for result in results for citation in result.citations)
        return replace(
            last_result,
            content="".join(self._list_texts()),
            thinking="".join(result.thinking for result in results),
            tool_calls=tool_calls,
            pending_approvals=tuple(self._pending_approvals.values()),
            files=tuple(file for result in results for file in result.files),
            finish_reason=None if has_failed else finish_reason,
            provider_state=last_result.provider_state if len(messages) == 1 else None,
            citations=tuple(unique_citations),
            parsed=None if has_failed else last_result.parsed,
            schema=last_result.schema if ends_with_response else None,
            is_partial=last_result.is_partial and ends_with_response,
            turns=tuple(messages),
            stats=CallStats(
                first_token=None if self._first_output_time is None else self._first_output_time - start_time,
                chunks=sum(result.stats.chunks for result in results),
                bytes=sum(result.stats.bytes for result in results),
                tokens_per_second=last_result.stats.tokens_per_second,
            ),
        )

    def _record_first_output(self, entry: _Entry) -> None:
        """Set `has_output` and `_first_output_time`, unless `entry` is an empty response."""
        first_output_time = None
        if isinstance(entry, _Response):
            if not any(map(_has_content, entry.messages)):
                return
            first_output_time = entry.first_output_time
        self.has_output = True
        self._first_output_time = first_output_time or time.monotonic()

    def _list_texts(self) -> list[str]:
        """Return the text of each entry except the tool results."""
        texts = []
        for entry in self._entries:
            if isinstance(entry, str):
                texts.append(entry)
            elif isinstance(entry, _Response):
                texts.append(entry.result.content)
        return texts


def _build_messages(entries: list[_Entry]) -> list[Json]:
    """Return `entries` as history messages. Consecutive text entries become one assistant message."""
    messages: list[Json] = []
    for is_text, group in groupby(entries, lambda entry: isinstance(entry, str)):
        if is_text:
            messages.append({"role": "assistant", "content": "".join(map(str, group))})
            continue
        for entry in group:
            if isinstance(entry, _Response):
                messages.extend(filter(_has_content, entry.messages))
            elif isinstance(entry, dict):
                messages.append(entry)
    return messages


def _build_error_result(call_id: str, text: str) -> Json:
    return {"role": "tool", "tool_call_id": call_id, "content": text, "is_error": True}


def _get_finish_reason(
    last_result: ChatResult, *, has_pending_tool_calls: bool, ends_with_response: bool
) -> str | None:
    """Return the finish reason of a workflow whose last response is `last_result`.

    The output is complete if `last_result` is complete, if there is no response, or if the workflow function caught the
    error of `last_result` and then wrote its own text (`ends_with_response` is False). For complete output, the finish
    reason is "tool_calls" if `has_pending_tool_calls` is True, and otherwise "stop". For incomplete output, it is
    `last_result.finish_reason` or None.
    """
    if last_result.finish_reason in INCOMPLETE_FINISH_REASONS:
        return last_result.finish_reason
    has_recovered = last_result.is_partial and not ends_with_response
    if last_result is NO_RESULT or last_result.is_whole or has_recovered:
        return "tool_calls" if has_pending_tool_calls else "stop"
    if last_result.is_partial or (has_pending_tool_calls and last_result.finish_reason == "tool_calls"):
        return None
    return last_result.finish_reason


def _has_content(message: Json) -> bool:
    """Return whether `message` has a non-empty `content` or `tool_calls` field, or has provider state.

    Provider state is ignored if the `content` field is None.
    """
    if message["content"] or message.get("tool_calls"):
        return True
    return STATE_KEY in message and message["content"] is not None


def _find_pending_tool_calls(messages: list[Json]) -> list[_PendingToolCall]:
    """Return the tool calls in `messages` that have no result, in order.

    Some vendors reuse a call id in a later response, so a result matches the most recent pending call with its id.
    """
    calls: list[_PendingToolCall | None] = []
    pending_indexes_by_call_id: dict[str, list[int]] = {}
    for message in messages:
        for call in message.get("tool_calls", ()):
            pending_indexes_by_call_id.setdefault(call["id"], []).append(len(calls))
            calls.append(_PendingToolCall(message, call))
        if message["role"] == "tool":
            pending_indexes = pending_indexes_by_call_id.get(message["tool_call_id"])
            if pending_indexes:
                calls[pending_indexes.pop()] = None
    return [pending_call for pending_call in calls if pending_call is not None]
