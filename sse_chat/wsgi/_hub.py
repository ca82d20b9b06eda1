"""`StreamHub`, which manages streams that outlive the request that started them."""

import hashlib
import math
import re
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Unpack
from uuid import UUID

from .._client.client import ChatClient
from .._concurrency.descriptors import descriptor_budget
from .._concurrency.locks import create_lock
from .._concurrency.per_process import PerProcess, get_default_max_streams
from .._concurrency.shutdown import DEFAULT_DRAIN_TIMEOUT, DrainRegistration, shutdown_coordinator
from .._concurrency.sigterm import install_sigterm_handler
from .._types.exceptions import BusyError
from .._types.messages import copy_json
from .._types.request import ChatOptions, Prompt
from .._types.secrets import clear_traceback_locals
from .._types.size_limits import MIB
from .._types.validation import check_count, check_number, check_type
from .._workflows.function_errors import check_plain_function
from ._event_log import EventLog
from ._events import SYNTHETIC_EVENT_ID
from ._formats import DEFAULT_VISIBLE_EVENTS, FormatName, VisibleEvents, create_renderer
from ._machine_store import MachineStore
from ._producer import EndCallback, MessageCallback, Producer, ProducerHooks, build_cancelled_error
from ._relay import LogRelay
from ._response import SSEResponse
from ._start_event import build_start_event
from ._store import LocalStream, Store, build_unknown_stream_error

_STREAM_ID_PATTERN = re.compile(r"[\w-]{1,128}", re.ASCII)
_EVENT_NUMBER_PATTERN = re.compile("[0-9]{1,15}")
_MESSAGE_ID_LENGTH = 24

_last_started_id: ContextVar[str | None] = ContextVar("sse_chat.last_started_id", default=None)
"""The stream that the current request has started, and has not relayed yet."""


class _RelayPermits:
    """The open relays of one hub in one process."""

    def __init__(self) -> None:
        self._lock = create_lock()  # guards additions to _relay_permits
        self._relay_permits: set[object] = set()

    def acquire_relay_permit(self, max_relays: int) -> Callable[[], None]:
        """Acquire a permit for one relay, and return an idempotent function that releases it.

        Raises BusyError if `max_relays` permits are already held.
        """
        with self._lock:
            if len(self._relay_permits) >= max_relays:
                raise BusyError(f"Too many open relays in this process (max_relays={max_relays}); try again later")
            permit = object()
            self._relay_permits.add(permit)
        return partial(self._relay_permits.discard, permit)


class StreamHub:
    """A service that starts, relays and cancels streams by id, so that separate requests can share a stream.

    A hub is thread-safe, and may be created before a fork. Creating one installs a SIGTERM handler that drains running
    streams, unless the server or the application has its own handler.

    Args:
        store: The store in which streams are registered. The default, `MachineStore()`, makes them available to
            all workers of this application on this machine.
        grace: Seconds without a watcher after which a stream is cancelled (default 30). None disables this.
        retention: Seconds for which a finished stream can still be relayed (default 300).
        drain: The timeout in seconds for running streams to finish when the process exits (default 20).
        max_relays: The maximum number of open relays per process. The default is a quarter of `ulimit -n`, clamped
            to the range 256 to 4096.
        max_stream_bytes: The maximum total size of the events of one stream (default 16 MiB). A stream that exceeds
            it ends with ProtocolError.
        heartbeat: Seconds without output after which a relay sends an SSE comment (default 1).

    Raises:
        ConfigError: An argument has the wrong type or is out of range.
    """

    def __init__(
        self,
        store: Store | None = None,
        *,
        grace: float | None = 30,
        retention: float = 300,
        drain: float = DEFAULT_DRAIN_TIMEOUT,
        max_relays: int | None = None,
        max_stream_bytes: int = 16 * MIB,
        heartbeat: float = 1.0,
    ) -> None:
        if store is not None:
            check_type("store", store, Store, "a Store, as in StreamHub(RedisStore(url))")
        if grace is not None:
            check_number("grace", grace, allow_zero=False)
        if max_relays is not None:
            check_count("max_relays", max_relays)
        check_number("retention", retention, allow_zero=False)
        check_number("drain", drain)
        check_number("heartbeat", heartbeat, allow_zero=False)
        check_count("max_stream_bytes", max_stream_bytes)
        self._store = MachineStore() if store is None else store
        self._retention = retention
        self._drain_timeout = drain
        self._heartbeat_interval = heartbeat
        self._max_relays = max_relays
        self._max_stream_bytes = max_stream_bytes
        self._grace = grace or math.inf
        self._relay_permits = PerProcess(_RelayPermits)
        install_sigterm_handler()

    @clear_traceback_locals
    def start(
        self,
        client: ChatClient,
        prompt: Prompt,
        *,
        owner: object = None,
        key: object = None,
        message_id: str | None = None,
        on_message: MessageCallback | None = None,
        on_end: EndCallback | None = None,
        **options: Unpack[ChatOptions],
    ) -> str:
        """Start streaming the response of `client` to `prompt` in the background, without waiting for the model.

        Args:
            client: The provider, router or workflow to call.
            prompt: A string or a list of messages, as for `stream_chat`.
            owner: The user's id: a `str`, `int`, `bytes` or `UUID`. `relay`, `cancel` and `find` require the same
                value. With the default, None, the stream id alone authorizes access.
            key: An id, such as that of the chat, by which `find` returns the stream while it runs.
            message_id: The id of the UI message in the "ai-sdk" format. If `prompt` ends with an assistant or tool
                message, the stream continues the browser's last message, so pass that message's id. By default, a new
                message gets a generated id, and a continuation sends none.
            on_message: Called as `on_message(message)`, on a pool thread, for each new history message as soon as it is
                final. A message with tool calls is passed before they run. If it raises, no further tool runs.
            on_end: Called exactly once as `on_end(result, error)`, on a pool thread, before the browser receives the
                terminal event and even if it has disconnected. `error` is None if the call succeeded. Otherwise
                `result` is partial, and after a cancellation `error` is a StreamCancelled.
            **options: The request options of `stream_chat`.

        Returns:
            The stream id, for `relay` and `cancel`.

        Raises:
            ConfigError: An argument is invalid.
            BusyError: The executor's pool and queue are full, or too few file descriptors are free.
            ClosedError: The client or its executor is closed, or the process is exiting.
            NetworkError: The store is unreachable.
        """
        check_type("client", client, ChatClient, "a provider, a Router or a Workflow")
        if on_end is not None:
            check_type("on_end", on_end, Callable, "a function of (result, error)")  # type: ignore[arg-type]
        if on_message is not None:
            check_plain_function("on_message", on_message)
        if message_id is not None:
            check_type("message_id", message_id, str, "a string")
        start_event = build_start_event(prompt, options, copy_json("message_id", message_id))
        hooks = ProducerHooks(start_event, on_message=on_message, on_end=on_end)
        return self.start_with_hooks(client, prompt, options, hooks, owner, key)

    @clear_traceback_locals
    def start_with_hooks(
        self, client: ChatClient, prompt: Prompt, options: ChatOptions, hooks: ProducerHooks, owner: object, key: object
    ) -> str:
        """Start a stream with `hooks`, and return its id. `ConversationService` calls this; applications call `start`.

        `client`, `prompt`, `options`, `owner` and `key`, and the exceptions, are those of `start`.
        """
        descriptor_budget.get().check_stream_capacity()  # before `store.add`, which may need a descriptor
        coordinator = shutdown_coordinator.get()

        def finish_stream() -> None:
            producer.cancel_grace_timer()
            try:
                self._store.finish(stream_id)
            finally:
                coordinator.remove_registration(registration)

        producer = Producer(hooks, self._max_stream_bytes, finish_stream)
        if hooks.on_create:
            hooks.on_create(producer)
        registration = DrainRegistration(
            self._drain_timeout, partial(producer.stop_call, build_cancelled_error("shutdown"))
        )
        key_hash = "" if key is None else _hash_chat_key(key, owner)
        stream = LocalStream(producer.log, _hash_owner(owner), self._retention, producer.stop_call, key_hash)
        stream_id = self._store.add(stream)
        try:
            producer.start_grace_timer(self._grace)
            coordinator.add_registration(registration)
            handle = client.stream_chat(prompt, producer, **options)
            registration.handle = handle
        except BaseException:
            finish_stream()
            raise
        producer.attach_handle(handle)
        _last_started_id.set(stream_id)
        return stream_id

    def find(self, key: object, *, owner: object = None) -> str | None:
        """Find the most recently started running stream with `key` and `owner`. Blocks while the store is queried.

        Args:
            key: The `key` that was passed to `start`.
            owner: The `owner` that was passed to `start`.

        Returns:
            The stream id, or None if `owner` has no running stream with `key`.

        Raises:
            ConfigError: `key` or `owner` has an unsupported type, or the store does not implement `newest_running`.
            NetworkError: The store is unreachable.
        """
        _last_started_id.set(None)
        return self._store.newest_running(_hash_chat_key(key, owner))

    def relay(
        self,
        stream_id: str,
        *,
        owner: object = None,
        last_event_id: str | int | None = None,
        format: FormatName = "sse",
        show: VisibleEvents = DEFAULT_VISIBLE_EVENTS,
        replay: bool | None = None,
    ) -> SSEResponse:
        """Create a response that sends the stored and future events of the stream `stream_id`.

        If another process produces the stream, this blocks until its existing events have been fetched.

        Args:
            stream_id: An id that `start` returned, in any process that shares the store.
            owner: The `owner` that was passed to `start`.
            last_event_id: The request's `Last-Event-ID` header. The response resumes after that event. By default,
                and always with `format="ai-sdk"`, it starts at the first event.
            format: "sse" (default) for `EventSource`, or "ai-sdk" for React's `useChat`.
            show: The optional events to send: any of "thinking", "tool_call" and "tool_result". The default is the
                first two.
            replay: For an "ai-sdk" stream that continues a message, whether to send the message's earlier parts first.
                `useChat` needs them in a resume, and must not get them in the response to its POST. The default is
                False for the first relay after `start` on the same thread, and True for any other.

        Returns:
            The response. Its status is 204 if the browser has already received the terminal event. Closing it does
            not cancel the stream.

        Raises:
            UnknownStreamError: The id is unknown or has expired, or the stream has another owner.
            BusyError: `max_relays` relays are open, or too few file descriptors are free.
            NetworkError: The store is unreachable.
            ConfigError: `owner`, `format` or `show` is invalid.
        """
        if replay is None:
            replay = _last_started_id.get() != stream_id
        _last_started_id.set(None)
        default_message_id = _hash_value(stream_id)[:_MESSAGE_ID_LENGTH]
        render_events, _ = create_renderer(format, show, default_message_id, replay=replay)
        descriptor_budget.get().check_relay_capacity()
        release_permit = self._relay_permits.get().acquire_relay_permit(self._max_relays or get_default_max_streams())
        resume_id = str(last_event_id).strip() if format == "sse" else ""
        has_received_terminal_event = resume_id == SYNTHETIC_EVENT_ID
        try:
            if has_received_terminal_event:
                watcher = EventLog().watch()  # the response is a 204, so the store is not queried
            else:
                watcher = self._store.watch(_validate_stream_id(stream_id), _hash_owner(owner))
        except BaseException:
            release_permit()
            raise
        last_event_number = int(resume_id) if _EVENT_NUMBER_PATTERN.fullmatch(resume_id) else 0
        relay = LogRelay(watcher, last_event_number, render_events, self._drain_timeout, release_permit)
        if has_received_terminal_event:
            relay.is_finished = True
        return SSEResponse(relay, self._heartbeat_interval, format=format)

    def cancel(self, stream_id: str, *, owner: object = None) -> bool:
        """Cancel the stream `stream_id` with the reason "stop".

        Blocks while the store is queried, but not until the stream ends.

        Args:
            stream_id: An id that `start` returned, in any process that shares the store.
            owner: The `owner` that was passed to `start`.

        Returns:
            Whether the stream was still running.

        Raises:
            UnknownStreamError: The id is unknown or has expired, or the stream has another owner.
            NetworkError: The store is unreachable.
            ConfigError: `owner` has an unsupported type.
        """
        return self._store.cancel(_validate_stream_id(stream_id), _hash_owner(owner))


def _validate_stream_id(stream_id: object) -> str:
    """Return `stream_id`, or raise UnknownStreamError if it is not a string that matches `_STREAM_ID_PATTERN`."""
    if not isinstance(stream_id, str) or not _STREAM_ID_PATTERN.fullmatch(stream_id):
        raise build_unknown_stream_error()
    return stream_id


def _hash_owner(owner: object) -> str:
    """Return the hash of `str(owner)`, so that 7 and "7" are the same owner, or "" if `owner` is None.

    The store receives only a hash because `owner` may be a secret, such as a session key.
    """
    if owner is None:
        return ""
    check_type("owner", owner, (str, int, bytes, UUID), "the user's id: a string, a number or a UUID")
    return _hash_value(owner)


def _hash_chat_key(key: object, owner: object) -> str:
    """Return the hash of `key` scoped to `owner`. Browsers generate chat ids, so two users may send the same one."""
    check_type("key", key, (str, int, bytes, UUID), "the chat's id: a string, a number or a UUID")
    return _hash_value(f"{_hash_owner(owner)} {key}")


def _hash_value(value: object) -> str:
    return hashlib.sha256(str(value).encode(errors="surrogatepass")).hexdigest()
