"""Synchronous, cancellable execution of one coroutine with the SDK's client.

Each operation has its own thread, event loop, connection and MCP session, and closes them when it ends. Nothing is left
to expire, to leak, or to be inherited by a forked child, and no request is sent on an idle connection of unknown state.
"""

import asyncio
import socket
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

import anyio
import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from mcp.types import Implementation

from .._concurrency.blocking_task import BlockingTask
from .._concurrency.cancellation import CANCEL, CancellationToken, build_deadline
from .._concurrency.import_guard import guard_import
from .._concurrency.native_thread import run_on_native_thread
from .._types.exceptions import BusyError, ChatError, DeadlineError, NetworkError, StreamCancelled
from .._types.version import __version__
from ._endpoint import McpEndpoint
from ._errors import convert_sdk_error
from ._transport import EndpointTransport, create_connection_pool

_CLOSE_TIMEOUT = 2.0
"""Seconds for notifying the server of a cancellation and of the end of the session."""
_TIMEOUT_REASON = "mcp_timeout"
_CLIENT_INFO = Implementation(name="sse-chat", version=__version__)

type RequestSender[T] = Callable[[Client, httpx2.AsyncClient], Awaitable[T]]
"""A coroutine function that sends requests with a connected client. It also receives the client's HTTP client."""


class _EventLoop(asyncio.SelectorEventLoop):
    """An event loop that resolves names on its own thread. The default executor's threads would delay process exit."""

    async def getaddrinfo(self, host: Any, port: Any, **options: Any) -> Any:
        return socket.getaddrinfo(host, port, **options)


class McpOperation[T]:
    """One execution of `send_requests` in a new session with `endpoint`, limited to `timeout` seconds.

    Attributes:
        may_have_sent_request: Whether `send_requests` may have started. If this is False after `wait_for_result` has
            raised, it never starts.
    """

    def __init__(self, endpoint: McpEndpoint, timeout: float, send_requests: RequestSender[T]) -> None:
        self.may_have_sent_request = False
        self._endpoint = endpoint
        self._timeout = timeout
        self._send_requests = send_requests
        self._outcome: T | ChatError | None = None
        # No lock is needed: each thread writes its own attribute (`_is_aborted`, or else `_schedule_abort` and
        # `may_have_sent_request`) before it reads those of the other thread.
        self._is_aborted = False
        self._schedule_abort: Callable[[], object] | None = None

    def wait_for_result(self, cancellation: CancellationToken) -> T:
        """Start the operation, and return the result of `send_requests`. Abort it if `cancellation` is triggered.

        Raises:
            ChatError: The operation failed, timed out or was cancelled.
        """
        task = BlockingTask[None]()
        token = cancellation.create_child()
        try:
            token.set_deadline(build_deadline(time.monotonic(), self._timeout, _TIMEOUT_REASON))
            token.enforce_deadline()
            pool = create_connection_pool(self._endpoint)
            if not token.reason:
                task.start_thread("sse-chat-mcp", partial(self._run_thread, pool))
                task.wait_until_done(token)
        finally:
            token.mark_finished()
            self._abort_session()
        outcome = self._outcome
        if outcome is None:
            outcome = self._build_missing_outcome_error(token.reason, task.error)
        if isinstance(outcome, ChatError):
            raise outcome
        return outcome

    def _abort_session(self) -> None:
        self._is_aborted = True
        if schedule_abort := self._schedule_abort:
            with suppress(RuntimeError):  # the event loop has just been closed
                schedule_abort()

    def _build_missing_outcome_error(self, reason: str | None, thread_error: BaseException | None) -> ChatError:
        """Return the error for the cancellation `reason`, or else for `thread_error`, which ended the thread."""
        server = f"MCP server at {self._endpoint.origin}"
        if reason == CANCEL:
            return StreamCancelled(f"The request to the {server} was cancelled")
        if reason == _TIMEOUT_REASON:
            return NetworkError(f"Timed out after {self._timeout:g} s (McpToolset timeout) waiting for the {server}")
        if reason:
            return DeadlineError(f"Timeouts.{reason} expired while waiting for the {server}", phase=reason)
        if isinstance(thread_error, BusyError):
            return thread_error
        return convert_sdk_error(thread_error or ConnectionAbortedError(), None, self._endpoint)

    def _run_thread(self, pool: httpx2.AsyncHTTPTransport) -> None:
        _load_async_backend()
        run_on_native_thread(partial(self._run_event_loop, pool))

    def _run_event_loop(self, pool: httpx2.AsyncHTTPTransport) -> None:
        with asyncio.Runner(loop_factory=_EventLoop) as runner:
            runner.run(self._run_until_aborted(pool))

    async def _run_until_aborted(self, pool: httpx2.AsyncHTTPTransport) -> None:
        """Run the session through `pool`, and store its result or its first error in `_outcome`."""
        loop = asyncio.get_running_loop()
        transport = EndpointTransport(self._endpoint, pool)
        session_scope = anyio.CancelScope()
        request_scope = anyio.CancelScope()

        def cancel_scopes() -> None:
            request_scope.cancel()
            close_timeout = _CLOSE_TIMEOUT if self.may_have_sent_request else 0
            session_scope.deadline = min(session_scope.deadline, loop.time() + close_timeout)

        self._schedule_abort = partial(loop.call_soon_threadsafe, cancel_scopes)
        try:
            if self._is_aborted:
                return
            async with httpx2.AsyncClient(transport=transport, trust_env=False) as http_client:
                with session_scope:
                    async with _create_client(self._endpoint, http_client) as client:
                        with request_scope:
                            await self._store_outcome(client, http_client, transport)
                        cancel_scopes()
                        if request_scope.cancelled_caught and client.session.initialize_result:
                            # Before protocol revision 2026-07-28, a disconnect does not cancel a request.
                            await transport.cancellation_sent.wait()
        except Exception as error:
            if self._outcome is None:
                self._outcome = convert_sdk_error(error, transport.error_status, self._endpoint)
        finally:
            self._schedule_abort = None

    async def _store_outcome(
        self, client: Client, http_client: httpx2.AsyncClient, transport: EndpointTransport
    ) -> None:
        self.may_have_sent_request = True
        if self._is_aborted:
            return
        try:
            self._outcome = await self._send_requests(client, http_client)
        except ChatError as error:
            self._outcome = error
        except Exception as error:
            self._outcome = convert_sdk_error(error, transport.error_status, self._endpoint)


@cache
def _load_async_backend() -> None:
    """Make anyio import its asyncio backend, which it does on first use, while no other thread can fork."""
    with guard_import():
        run_on_native_thread(partial(anyio.run, anyio.sleep, 0))


def _create_client(endpoint: McpEndpoint, http_client: httpx2.AsyncClient) -> Client:
    """Return an unconnected client that sends its requests for `endpoint` through `http_client`."""
    streams = streamable_http_client(
        endpoint.origin,
        http_client=http_client,
        max_sse_event_size=None,  # EndpointTransport limits the size
        keep_open_on_network_error=True,  # so that the request raises the error, instead of the session
    )
    # Validation of a result would list the tools again, and could discard the result of a call that has succeeded.
    return Client(streams, client_info=_CLIENT_INFO, cache=None, validate_tool_results=False)
