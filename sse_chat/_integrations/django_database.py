"""Release of the current thread's Django database connections. Django reconnects at the next query."""

import gc
import importlib
import re
import sys
import traceback
import weakref
from collections.abc import Callable
from functools import cache, partial
from typing import Any

_SESSION_STATE_SQL = re.compile(
    r"\A\s*+(?:SET\s++(?!LOCAL|CONSTRAINTS|TRANSACTION)|(?:LISTEN|PREPARE|DECLARE|ATTACH|USE|LOCK\s++TABLES)\b"
    r"|CREATE\s++TEMP|SELECT\s.{0,200}?(?:advisory_lock|get_lock|set_config))",
    re.IGNORECASE | re.DOTALL,
)
"""Matches a SQL statement that creates session state, which persists until the connection closes."""


class _ConnectionUsage:
    """The open cursors and session state that closing the connection of one `DatabaseWrapper` would destroy."""

    def __init__(self, database: Any) -> None:
        self.open_cursors: weakref.WeakSet[Any] = weakref.WeakSet()
        self.has_session_state = False
        database.execute_wrappers.insert(0, self._record_statement)  # `execute_wrapper()` pops the last item
        database.make_cursor = partial(self._create_cursor, database.make_cursor)
        database.make_debug_cursor = partial(self._create_cursor, database.make_debug_cursor)

    def track_cursor(self, cursor: Any) -> None:
        self.open_cursors.add(cursor)
        cursor.close = partial(self._close_cursor, weakref.ref(cursor), cursor.close)

    def _create_cursor(self, make_cursor: Callable[[Any], Any], driver_cursor: Any) -> Any:
        cursor = make_cursor(driver_cursor)
        self.track_cursor(cursor)
        return cursor

    def _close_cursor(self, cursor_reference: weakref.ref[Any], close: Callable[[], object]) -> None:
        cursor = cursor_reference()
        if cursor is not None:
            self.open_cursors.discard(cursor)
        close()

    def _record_statement(self, execute: Callable[..., object], sql: object, *arguments: object) -> object:
        if isinstance(sql, str) and _SESSION_STATE_SQL.match(sql) and not _is_connecting():
            self.has_session_state = True
        return execute(sql, *arguments)


@cache
def install_listeners() -> None:
    """Connect a `connection_created` listener that tracks each connection's cursors and statements. Idempotent."""
    importlib.import_module("django.db.backends.signals").connection_created.connect(_record_connection)


def close_all_connections() -> None:
    """Close the current thread's Django database connections, regardless of `CONN_MAX_AGE`.

    A worker pool's thread count can far exceed the database's connection limit.
    """
    for database in _get_connected_databases():
        database.close()


def release_idle_connections() -> None:
    """Close the current thread's unshared connections that have no transaction, open cursor or session state."""
    for database in _get_connected_databases():
        if _is_in_transaction(database) or database.allow_thread_sharing:
            continue
        usage = vars(database).get("_sse_chat_usage") or _track_existing_connection(database)
        if not (usage.open_cursors or usage.has_session_state):
            database.close()


def _get_connected_databases() -> list[Any]:
    if not sys.modules["django.conf"].settings.configured:
        return []
    databases = sys.modules["django.db"].connections.all(initialized_only=True)
    return [database for database in databases if database.connection is not None]


def _is_in_transaction(database: Any) -> bool:
    if database.in_atomic_block or not database.autocommit:
        return True
    # Django does not track a BEGIN in raw SQL, so query the driver.
    if database.vendor == "postgresql":
        return bool(database.connection.info.transaction_status)
    return bool(getattr(database.connection, "in_transaction", False))


def _is_connecting() -> bool:
    """Return whether the caller is a `connection_created` receiver, whose statements run again on reconnection."""
    return any(frame.f_code.co_qualname == "BaseDatabaseWrapper.connect" for frame, _ in traceback.walk_stack(None))


def _record_connection(connection: Any, **signal_arguments: object) -> None:
    if usage := vars(connection).get("_sse_chat_usage"):
        usage.open_cursors.clear()
        usage.has_session_state = False
    else:
        vars(connection)["_sse_chat_usage"] = _ConnectionUsage(connection)


def _track_existing_connection(database: Any) -> _ConnectionUsage:
    """Create a `_ConnectionUsage` that tracks the open cursors of `database`, store it on `database`, and return it.

    This is for a connection that was opened before `install_listeners` ran. The cursors are found by scanning the heap,
    once per `database`.
    """
    usage = _ConnectionUsage(database)
    vars(database)["_sse_chat_usage"] = usage
    cursor_class = importlib.import_module("django.db.backends.utils").CursorWrapper
    for referrer in gc.get_referrers(database):
        if issubclass(type(referrer), cursor_class) and not getattr(referrer.cursor, "closed", False):
            usage.track_cursor(referrer)
    return usage
