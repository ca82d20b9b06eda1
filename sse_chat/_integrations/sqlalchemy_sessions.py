"""Release of a SQLAlchemy session's connections to the pool, if its transaction is implicit and read-only.

A session begins a transaction at its first query, so `in_transaction()` does not show whether the application needs
one. Event listeners record what each connection executes. A connection that predates them is never released.
"""

import re
import sys
import threading
import weakref
from functools import cache, partial
from typing import Any

_SELECT = re.compile(r"(?:[\s(]|--[^\n]*+|/\*(?>.*?\*/))*+(?:SELECT|WITH)\b", re.IGNORECASE | re.DOTALL)
_WRITE_OR_LOCK = re.compile(
    r"\b(?:INSERT|UPDATE|DELETE|MERGE|INTO|UPDLOCK|HOLDLOCK|XLOCK|(?:FOR|KEY|IN)\s++SHARE)\b", re.IGNORECASE
)
_FUNCTION_CALL = re.compile(r"\b(\w++)[\"`]?\s*+\(")
_READ_ONLY_NAMES = frozenset(
    """abs all and any as avg by cast char coalesce concat count date decimal else exists extract from greatest having
    ifnull in join least length like lower match max min not now nullif on or over rand random round row_number select
    substring sum then trim union upper using values when where""".split()  # noqa: SIM905
)
"""Keywords and functions that may precede a parenthesis and have no side effects."""
_POSTGRESQL_STATE_QUERY = """
    SELECT txid_current_if_assigned() IS NOT NULL
        OR current_setting('transaction_isolation') IN ('repeatable read', 'serializable')
        OR EXISTS (SELECT FROM pg_catalog.pg_proc WHERE provolatile = 'v' AND proname = ANY(CAST(:names AS name[])))
"""


class _ConnectionUsage:
    """A record of what one connection has executed in its current transaction."""

    def __init__(self) -> None:
        self.thread_id = threading.get_ident()
        self.has_transaction_state = False
        self.function_names: set[str] = set()
        self.open_results: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        """The execution context of each partly read result that is still referenced, by the id of its cursor."""


_usage_by_connection: weakref.WeakKeyDictionary[Any, _ConnectionUsage] = weakref.WeakKeyDictionary()


@cache
def install_listeners() -> None:
    """Register `begin` and `before_cursor_execute` listeners on `Engine` that track connection usage. Idempotent."""
    sqlalchemy = sys.modules["sqlalchemy"]
    sqlalchemy.event.listen(sqlalchemy.Engine, "begin", _record_begin)
    sqlalchemy.event.listen(sqlalchemy.Engine, "before_cursor_execute", _record_statement)


def release_idle_connections(scoped_session: Any) -> None:
    """Release the connections of `scoped_session` if its transaction is implicit and read-only, and has no state.

    The transaction is closed. ORM objects remain attached and are not expired.
    """
    if not scoped_session.registry.has():
        return
    session = scoped_session()
    transaction = session.get_transaction()
    if transaction is None or transaction.origin.name != "AUTOBEGIN" or not transaction.is_active:
        return
    if session.in_nested_transaction() or session.twophase or transaction._current_fn:  # set during commit()
        return
    # Each entry is (connection, transaction, should_commit, is_owned).
    entries = set(transaction._connections.values())
    if not entries or not all(is_owned and _may_be_idle(connection) for connection, _, _, is_owned in entries):
        return
    connections = [entry[0] for entry in entries]
    if session.new or session.deleted or session.dirty or any(map(_has_hidden_state, connections)):
        return
    for connection in connections:
        connection.commit()  # not a rollback, in case the application has written through a DB-API cursor
    transaction.close()  # unlike session.commit(), this runs no commit hooks and expires nothing


def _may_be_idle(connection: Any) -> bool:
    """Return whether the current thread last used `connection`, and no write, lock or open result is recorded."""
    usage = _usage_by_connection.get(connection)
    if usage is None or usage.has_transaction_state or connection.invalidated or connection.in_nested_transaction():
        return False
    if usage.thread_id != threading.get_ident():  # threads in copies of one context share a session
        return False
    return not usage.open_results


def _has_hidden_state(connection: Any) -> bool:
    """Return whether the transaction of `connection` has state that is not evident from its SQL statements.

    Examples are the writes or locks of a SQL function.
    """
    usage = _usage_by_connection[connection]
    usage.has_transaction_state = True  # stays set if the check raises, so that it is not repeated
    if connection.dialect.name == "postgresql":
        query = sys.modules["sqlalchemy"].text(_POSTGRESQL_STATE_QUERY)
        has_state = connection.scalar(query, {"names": sorted(usage.function_names)})
    elif connection.dialect.name == "sqlite":
        has_state = connection.connection.driver_connection.in_transaction
    else:
        isolation_level = connection.get_execution_options().get("isolation_level", connection.default_isolation_level)
        has_state = usage.function_names or isolation_level in ("SERIALIZABLE", "SNAPSHOT")
    usage.has_transaction_state = bool(has_state)
    return usage.has_transaction_state


def _record_begin(connection: Any) -> None:
    _usage_by_connection[connection] = _ConnectionUsage()
    connection._safe_close_cursor = partial(_close_cursor, weakref.ref(connection))


def _close_cursor(connection_reference: weakref.ref[Any], cursor: object) -> None:
    """Close `cursor`, and remove it from the `open_results` of its connection.

    `connection_reference` is a weak reference to that connection. This replaces `_safe_close_cursor`, because
    SQLAlchemy has no event for closing a result, and DB-API has no `closed` attribute.
    """
    connection: Any = connection_reference()
    _usage_by_connection[connection].open_results.pop(id(cursor), None)
    type(connection)._safe_close_cursor(connection, cursor)


def _record_statement(
    connection: Any, cursor: object, statement: str, parameters: object, context: Any, executemany: bool
) -> None:
    usage = _usage_by_connection.get(connection)
    if usage is None or usage.has_transaction_state:
        return
    usage.thread_id = threading.get_ident()
    if context is None or not _SELECT.match(statement) or _WRITE_OR_LOCK.search(statement):
        usage.has_transaction_state = True
    else:
        usage.function_names |= set(_FUNCTION_CALL.findall(statement.lower())) - _READ_ONLY_NAMES
        usage.open_results[id(cursor)] = context
