"""The hooks through which the core uses a web framework's request, application context and database connections.

`_integrations` populates the hook tables below. Each hook is paired with the name of a module, and is called only if
that module is in `sys.modules`. So no framework is imported, and an unused one costs one dictionary lookup. The
module may be partially initialized, and the hook must handle that case.
"""

import sys
from collections.abc import Callable
from contextvars import Context, ContextVar, Token
from typing import Any

from .log import call_and_log_errors

type HookTable[Hook] = list[tuple[str, Hook]]
"""Pairs of a module name and a hook. A list is faster to iterate than a dict."""
type Teardown = Callable[[BaseException | None], object]
"""A function that closes an application context. It receives the exception that the application raised, or None."""

install_listener_hooks: HookTable[Callable[[], object]] = []
"""Idempotent hooks that start tracking a framework's requests or database usage."""
snapshot_request_hooks: HookTable[Callable[[], object | None]] = []
"""Hooks that return a snapshot of the current request, or None. The request is readable while the snapshot exists."""
open_context_hooks: HookTable[Callable[[], Teardown | None]] = []
"""Hooks that open an application context on the current thread and return its `Teardown`, or return None."""
release_connection_hooks: HookTable[Callable[[], object]] = []
"""Hooks that release the current thread's idle database connections."""
close_connection_hooks: HookTable[Callable[[], object]] = []
"""Hooks that close all of the current thread's database connections."""

stream_offsets: ContextVar[dict[object, int] | None] = ContextVar("sse_chat.stream_offsets", default=None)
"""The current stream's read offset in each buffered request body. None outside an `AppScope`, as in a view."""
_retained_snapshots: ContextVar[frozenset[object]] = ContextVar("sse_chat.snapshots", default=frozenset())


class AppScope:
    """A context manager that opens an application context on a worker thread, and closes it on exit.

    The thread's database connections are also closed on exit. The worker thus has a separate application context and
    database session, as a view does.

    An exception from a hook is logged, so neither entering nor exiting raises.

    Attributes:
        error: The exception that the application's code raised in the scope, or None. The framework's teardown
            functions receive it, so that they do not commit a partial transaction.
    """

    __slots__ = ("_offsets_token", "_teardowns", "error")
    _offsets_token: Token[Any]

    def __init__(self) -> None:
        self.error: BaseException | None = None
        self._teardowns: tuple[Teardown, ...] = ()

    def __enter__(self) -> AppScope:
        self._offsets_token = stream_offsets.set({})
        for module_name, hook in open_context_hooks:
            if module_name in sys.modules:
                call_and_log_errors("Opening the application context", self._open_context, hook)
        return self

    def __exit__(self, *exc_info: object) -> None:
        for teardown in self._teardowns:
            call_and_log_errors("Closing the application context", teardown, self.error)
        close_thread_connections()
        stream_offsets.reset(self._offsets_token)

    def _open_context(self, hook: Callable[[], Teardown | None]) -> None:
        if teardown := hook():
            self._teardowns = (teardown, *self._teardowns)  # contexts are closed in reverse order


def install_framework_listeners() -> None:
    """Call the `install_listener_hooks` of the loaded frameworks, to track requests and database usage. Idempotent."""
    for module_name, hook in install_listener_hooks:
        if module_name in sys.modules:
            hook()


def snapshot_requests() -> list[object]:
    """Detach the current web request from its server, and return the snapshots that keep it readable.

    Blocks while the unread part of the request body arrives.
    """
    install_framework_listeners()
    snapshots = []
    for module_name, hook in snapshot_request_hooks:
        if module_name in sys.modules:
            snapshot = hook()
            if snapshot is not None:
                snapshots.append(snapshot)
    return snapshots


def retain_request(context: Context) -> None:
    """Store snapshots of the current web request in `context`.

    The request then remains readable for as long as `context`, or a copy of it, exists.
    """
    if snapshots := snapshot_requests():
        context.run(_retained_snapshots.set, _retained_snapshots.get().union(snapshots))


def release_idle_connections() -> None:
    """Release the current thread's idle database connections. Call this before a blocking wait."""
    # This can run after every read, so it makes no function call unless a framework is loaded.
    for module_name, hook in release_connection_hooks:
        if module_name in sys.modules:
            call_and_log_errors("Releasing idle database connections", hook)


def close_thread_connections() -> None:
    """Close the current thread's database connections, whether or not they are in use."""
    for module_name, hook in close_connection_hooks:
        if module_name in sys.modules:
            call_and_log_errors("Closing database connections", hook)
