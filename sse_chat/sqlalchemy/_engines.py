"""The engine of each process: one that is created from a URL, or the application's own."""

import os
import time
import weakref
from collections.abc import Callable
from functools import cache, partial
lazy import sqlite3

import sqlalchemy as sa

from .._types.exceptions import ConfigError

_ISOLATION_LEVEL_BY_DIALECT = {"postgresql": "READ COMMITTED", "sqlite": "SERIALIZABLE"}
_POOL_SIZE = 5
_WAIT_TIMEOUT = 10
"""The seconds to wait for a connection from the pool, and for SQLite's write lock."""
_LIBPQ_DEFAULTS = {"connect_timeout": "3", "tcp_user_timeout": "10000"}  # in seconds, and in milliseconds
_WAL_RETRY_INTERVAL = 0.01

_sqlite_engines: weakref.WeakSet[sa.Engine] = weakref.WeakSet()


def build_engine_factory(url_or_engine: str | sa.URL | sa.Engine) -> Callable[[], sa.Engine]:
    """Validate `url_or_engine`, and return a function that each process calls to get its engine. Does not connect."""
    if isinstance(url_or_engine, sa.Engine):
        _validate_database(url_or_engine.url)
        return partial(_adopt_engine, url_or_engine, os.getpid())
    url = _parse_url(url_or_engine)
    _validate_database(url)
    try:
        is_async = _create_engine(url).dialect.is_async
    except ImportError as error:
        raise ConfigError(
            f"The driver of the database URL requires the module {error.name}; for postgresql://, install psycopg"
        ) from None
    except sa.exc.ArgumentError, ValueError:  # the message may quote the URL
        raise ConfigError("The database URL has an unknown driver, or a part that its driver does not accept") from None
    if is_async:
        raise ConfigError(f"The database URL must name a synchronous driver, not {url.drivername}")
    return partial(_create_engine, url)


def _parse_url(value: str | sa.URL) -> sa.URL:
    try:
        url = sa.make_url(value)
    except sa.exc.ArgumentError, ValueError:  # the message may quote the password
        url = None
    if url is None or "@" in (url.host or ""):  # such a host starts with the end of the password
        raise ConfigError(
            'The database must be an Engine, or a URL such as "sqlite:///chat.db" or '
            '"postgresql://user:password@host/database", with special characters percent-encoded'
        )
    return url.set(drivername="postgresql+psycopg") if url.drivername in ("postgres", "postgresql") else url


def _validate_database(url: sa.URL) -> None:
    dialect_name = url.get_backend_name()
    if dialect_name not in _ISOLATION_LEVEL_BY_DIALECT:
        raise ConfigError(f"The database must be SQLite or PostgreSQL, not {dialect_name}")
    path = (url.database or "").removeprefix("file:")
    if dialect_name == "sqlite" and (path in ("", ":memory:") or url.query.get("mode") == "memory"):
        raise ConfigError(
            "An in-memory SQLite database is not shared between connections; "
            'use a file, such as "sqlite:///chat.db", or MemoryConversationStore()'
        )


def _create_engine(url: sa.URL) -> sa.Engine:
    """Create an engine for `url`, with timeouts that the query string of `url` can override."""
    is_sqlite = url.get_backend_name() == "sqlite"
    defaults = {"timeout": str(_WAIT_TIMEOUT)} if is_sqlite else {}
    if url.get_driver_name() in ("psycopg", "psycopg2"):
        defaults = _LIBPQ_DEFAULTS
    engine = sa.create_engine(
        url.set(query={**defaults, **url.query}),
        isolation_level=_ISOLATION_LEVEL_BY_DIALECT[url.get_backend_name()],
        hide_parameters=True,
        pool_size=_POOL_SIZE,
        max_overflow=0,
        pool_timeout=_WAIT_TIMEOUT,
        pool_pre_ping=not is_sqlite,
    )
    if is_sqlite:
        sa.event.listen(engine, "connect", _enable_wal)
        _close_connections_before_fork(engine)
    return engine


def _adopt_engine(engine: sa.Engine, creator_pid: int) -> sa.Engine:
    """Return a view of `engine` that has the store's isolation level, and no connection of another process.

    `creator_pid` is the process that constructed the store.
    """
    if os.getpid() != creator_pid:
        engine.dispose(close=False)
    if engine.dialect.name == "sqlite":
        _close_connections_before_fork(engine)
    return engine.execution_options(isolation_level=_ISOLATION_LEVEL_BY_DIALECT[engine.dialect.name])


def _enable_wal(connection: sqlite3.Connection, pool_entry: object) -> None:
    """Set the journal mode of `connection`. SQLite ignores the busy timeout when connections race to change it."""
    deadline = time.monotonic() + _WAIT_TIMEOUT
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL").close()
            return
        except sqlite3.OperationalError as error:
            if not error.sqlite_errorname.startswith("SQLITE_BUSY") or time.monotonic() > deadline:
                raise
        time.sleep(_WAL_RETRY_INTERVAL)


def _close_connections_before_fork(engine: sa.Engine) -> None:
    """Register the SQLite `engine`, so that its idle connections are closed before each fork.

    A child inherits SQLite's record of an open connection's file locks, but not the locks. Even its new connections
    would then hold none, and another process could delete the write-ahead log while the child writes to it.
    """
    _install_fork_hook()
    _sqlite_engines.add(engine)


@cache
def _install_fork_hook() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_dispose_sqlite_engines)


def _dispose_sqlite_engines() -> None:
    for engine in list(_sqlite_engines):
        engine.dispose()
