"""`ConversationRun`, which writes the output of one run to the store while it holds the conversation's lease."""

import threading
from dataclasses import asdict, replace

from .._concurrency.app_scope import release_idle_connections
from .._concurrency.log import log
from .._types.exceptions import ChatError, ClosedError, StreamCancelled
from .._types.output import Json
from .._types.results import Attempt, ChatResult
from .._types.usage import Usage
from ..wsgi._producer import Producer
from ._branch import get_unix_microseconds
from ._errors import access_store
from ._history import find_rejection_cause
from ._leases import LEASE_MICROSECONDS
from ._messages import Response, encode_message, has_assistant_message
from ._responder import Responder
from ._responses import append_events, append_history, finish_response
from ._run_report import ErrorDescriber, build_retry_report, build_run_report, get_responding_model
from ._store import ConversationStore, MessageStatus, StoredConversation
from ._ui_messages import build_metadata


class ConversationRun:
    """The writer of `response`, whose `conversation` has just been saved in `store` with this run's lease.

    The call's worker writes each history message and the final state. `Checkpointer` writes the partial text.

    Attributes:
        is_finished: Whether the final state is stored, or was refused because the lease is lost.
    """

    def __init__(
        self,
        store: ConversationStore,
        conversation: StoredConversation,
        response: Response,
        responder: Responder,
        describe_error: ErrorDescriber | None,
    ) -> None:
        self._store = store
        self._responder = responder
        self._describe_error = describe_error
        self._run_id = conversation.run_id
        self._producer: Producer | None = None
        # Guards the attributes below. It is held during a write, and only the worker and the checkpointer wait for it.
        self._lock = threading.Lock()
        self._conversation = conversation
        self._response = response
        self._events = response.events
        self._read_event_count = 0
        self._new_messages: list[Json] = []
        self._partial_text = ""
        """The text since the last history message."""
        self._final_response: Response | None = None
        self._unstored_usage: Usage | None = None
        self._is_conversation_deleted = False
        self.is_finished = False

    def attach_producer(self, producer: Producer) -> None:
        """Set `producer` as the source of the run's events. The hub calls this before the call starts."""
        self._producer = producer

    def report_retry(self, attempt: Attempt) -> None:
        """Tell the browser that the failed `attempt` is followed by another."""
        assert self._producer is not None
        self._producer.append_retry(build_retry_report(attempt))

    def store_message(self, message: Json) -> None:
        """Write the history message `message`. Raises ChatError if that fails, so that no further tool runs.

        A message that has only text waits for the next write, which is usually the final one and follows immediately.
        """
        with self._lock:
            self._read_new_events()
            self._new_messages.append(message)
            self._partial_text = ""
            if message["role"] == "tool" or "tool_calls" in message:
                self._write_state()
        release_idle_connections()

    def store_result(self, result: ChatResult, error: ChatError | None) -> None:
        """Write the final state for `result` and `error`, release the lease, and then report it to the browser.

        Raises ChatError if the write fails, unless the conversation is deleted. `write_checkpoint` then repeats it.
        """
        status = _get_status(result, error)
        if error and status == "failed":
            log.error("%s: a conversation's response failed: %s", result.provider, error.summary)
        run_report = build_run_report(result, error, self._describe_error)
        models = self._response.models
        if (model := get_responding_model(result)) and model not in models:
            models = [*models, model]
        with self._lock:
            self._read_new_events()
            response = replace(
                self._response,
                events=self._events,
                history=append_history(self._response.history, result.messages),
                usage=self._response.usage + result.total_usage,
                dropped_message_count=result.stats.dropped_message_count,
                rejection_cause=find_rejection_cause(error),
                models=models,
                last_run=run_report,
            )
            self._unstored_usage = result.total_usage
            self._final_response = finish_response(response, status, map(asdict, result.citations))
            try:
                self._write_state()
            except ClosedError:
                if not self._is_conversation_deleted:
                    raise
        assert self._producer is not None
        self._producer.append_metadata(build_metadata(self._final_response))

    def abandon_run(self, previous_response: Response | None) -> None:
        """Release the lease of a run whose call could not start, and restore `previous_response` if there is one."""
        with self._lock:
            self._final_response = previous_response or finish_response(self._response, "failed")
            self._write_state()

    def write_checkpoint(self) -> None:
        """Write the partial text and renew the lease. If that fails, end the call with the error."""
        if not self._lock.acquire(blocking=False):  # the worker is writing, which also renews the lease
            return
        try:
            if not self.is_finished:
                self._read_new_events()
                self._write_state()
        except ChatError as error:
            if self._producer:
                self._producer.stop_call(error.with_traceback(None))
        finally:
            self._lock.release()

    def _read_new_events(self) -> None:
        if self._producer is None or self._final_response:
            return
        new_events = self._producer.list_events(self._read_event_count)
        self._read_event_count += len(new_events)
        self._events = append_events(self._events, new_events)
        self._partial_text += "".join([data["text"] for name, data in new_events if name == "content"])

    def _write_state(self) -> None:
        """Write the current state. Raises NetworkError if the store fails, and ClosedError if the lease is lost."""
        if self._unstored_usage and self._unstored_usage.total_tokens:
            with access_store():  # even if the conversation has been deleted
                self._store.add_usage(
                    self._run_id, self._conversation.owner, get_unix_microseconds(), self._unstored_usage
                )
            self._unstored_usage = None
        if not self._save_response(self._final_response or self._build_running_response()):
            self.is_finished = self._final_response is not None
            raise ClosedError("The conversation has been deleted, or another run has taken over its expired lease")
        self.is_finished = self._final_response is not None

    def _build_running_response(self) -> Response:
        partial_messages = [{"role": "assistant", "content": self._partial_text}] if self._partial_text else []
        history = append_history(self._response.history, [*self._new_messages, *partial_messages])
        return replace(self._response, events=self._events, history=history)

    def _save_response(self, response: Response) -> bool:
        """Save `response`, renew or release the lease, and return whether this run still held the lease."""
        if self._responder.omits_rejected_turns and has_assistant_message(response.history):
            response = replace(response, omits_rejected_turns=True)
        rows = [encode_message(response)]
        with access_store():
            while True:
                conversation = replace(
                    self._conversation,
                    version=self._conversation.version + 1,
                    run_id="" if self._final_response else self._run_id,
                    lease_expires_at=get_unix_microseconds() + LEASE_MICROSECONDS,
                    max_history_tokens=self._responder.max_history_tokens,
                )
                if self._store.save_conversation(conversation, rows):
                    self._conversation = conversation
                    return True
                # An earlier write may have been committed although it raised an exception.
                current = self._store.get_conversation(conversation.owner, conversation.id)
                self._is_conversation_deleted = current is None or current.key != conversation.key
                if current is None or current.run_id != self._run_id or current == self._conversation:
                    return False
                self._conversation = current


def _get_status(result: ChatResult, error: ChatError | None) -> MessageStatus:
    if isinstance(error, StreamCancelled):
        return "interrupted" if error.reason == "shutdown" else "stopped"
    if error:
        return "failed"
    if result.pending_approvals:
        return "awaiting_approval"
    return "complete" if result.is_whole else "truncated"
