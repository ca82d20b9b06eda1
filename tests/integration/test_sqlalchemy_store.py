"""Tests of the engines of `SQLAlchemyConversationStore`. Its contract is in test_conversation_stores.py."""

import traceback
from functools import partial

import pytest
import sqlalchemy as sa

from sse_chat import ConfigError, Usage
from sse_chat.sqlalchemy import SQLAlchemyConversationStore

from ..support.conversation_stores import (
    DIALECT_NAMES,
    build_conversation,
    build_message,
    create_database,
    open_sqlalchemy_store,
    run_concurrently,
)
from ..support.network import UnresponsiveServer
from ..support.postgres import postgres_server  # noqa: F401
from ..support.programs import run_python

PASSWORD = "hunter2"
FORK_PROGRAM = """
    import os, sys
    import sqlalchemy as sa
    from sse_chat import Usage
    from sse_chat.sqlalchemy import SQLAlchemyConversationStore

    url, argument_type = sys.argv[1:]

    @sa.event.listens_for(sa.Pool, "checkout")
    def check_connection_pid(connection, entry, proxy):
        assert entry.info.setdefault("pid", os.getpid()) == os.getpid()

    store = SQLAlchemyConversationStore(sa.create_engine(url) if argument_type == "engine" else url)
    store.add_usage("parent", "alice", 1, Usage(1, 0, 1))
    for child_index in range(3):
        if os.fork() == 0:
            for index in range(20):
                store.add_usage(f"{child_index}-{index}", "alice", 1, Usage(1, 0, 1))
            sys.exit()
    print([os.wait()[1] for _ in range(3)], store.sum_usage("alice", 0).total_tokens)
"""
DAEMON_PROGRAM = """
    import os, sys
    from sse_chat import Usage
    from sse_chat.sqlalchemy import SQLAlchemyConversationStore

    store = SQLAlchemyConversationStore(sys.argv[1])
    store.add_usage("parent", "alice", 1, Usage(1, 0, 1))
    child_ready_reader, child_ready_writer = os.pipe()
    parent_exit_reader, parent_exit_writer = os.pipe()
    if os.fork():
        os.read(child_ready_reader, 1)
        store._engine.get().dispose()
        sys.exit()
    os.close(parent_exit_writer)
    store.add_usage("before-exit", "alice", 1, Usage(1, 0, 1))
    os.write(child_ready_writer, b"1")
    os.read(parent_exit_reader, 1)
    store.add_usage("after-exit", "alice", 1, Usage(1, 0, 1))
    os._exit(0)
"""


@pytest.fixture(params=DIALECT_NAMES)
def database(request):
    with create_database(request, request.param) as empty_database:
        yield empty_database


parametrize_sqlite = pytest.mark.parametrize("database", ["sqlite"], indirect=True)
parametrize_postgresql = pytest.mark.parametrize("database", ["postgresql"], indirect=True)


@pytest.mark.parametrize(
    ("url_or_engine", "expected_message"),
    [
        ("sqlite://", "MemoryConversationStore"),
        ("sqlite:///:memory:", "MemoryConversationStore"),
        ("sqlite:///file::memory:?uri=true", "MemoryConversationStore"),
        ("sqlite:///file:chat?mode=memory&uri=true", "MemoryConversationStore"),
        (sa.create_engine("sqlite://"), "MemoryConversationStore"),
        (None, "must be an Engine, or a URL"),
        (f"user:{PASSWORD}@127.0.0.1/chat", "must be an Engine, or a URL"),
        (f"postgresql://user:{PASSWORD}/chat", "must be an Engine, or a URL"),
        (f"postgresql://user:a@{PASSWORD}@127.0.0.1/chat", "percent-encoded"),
        (f"mysql://user:{PASSWORD}@127.0.0.1/chat", "SQLite or PostgreSQL, not mysql"),
        (f"postgresql+unknown://user:{PASSWORD}@127.0.0.1/chat", "unknown driver"),
        (f"postgresql+pg8000://user:{PASSWORD}@127.0.0.1/chat", "requires the module pg8000"),
        (f"postgresql+psycopg_async://user:{PASSWORD}@127.0.0.1/chat", "synchronous driver"),
    ],
)
def test_constructor_with_invalid_database_raises_config_error_without_password(url_or_engine, expected_message):
    with pytest.raises(ConfigError, match=expected_message) as error_info:
        SQLAlchemyConversationStore(url_or_engine)
    assert PASSWORD not in "".join(traceback.format_exception(error_info.value))


def test_unresponsive_database_is_contacted_on_first_use_and_times_out():
    with UnresponsiveServer() as server:
        store = SQLAlchemyConversationStore(f"postgresql://user:{PASSWORD}@127.0.0.1:{server.port}/chat")
        assert not server.data_received.is_set()
        with pytest.raises(sa.exc.OperationalError, match="timeout") as error_info:
            store.get_conversation("alice", "chat")
        server.may_drain.set()
    assert PASSWORD not in "".join(traceback.format_exception(error_info.value)) + repr(store) + repr(vars(store))


def test_table_creation_after_failure_is_repeated_with_wal_mode(tmp_path):
    directory = tmp_path / "missing"
    with open_sqlalchemy_store(f"sqlite:///{directory}/chat.db") as store:
        with pytest.raises(sa.exc.OperationalError):
            store.list_messages("key")
        directory.mkdir()
        assert store.save_conversation(build_conversation(), [build_message()])
        assert (directory / "chat.db-wal").exists()


def test_table_creation_by_concurrent_stores_succeeds(database):
    def add_usage(run_id):
        with open_sqlalchemy_store(database.url) as store:
            store.add_usage(run_id, "alice", 1, Usage(1, 0, 1))

    run_concurrently([partial(add_usage, str(index)) for index in range(8)])
    assert database.execute_sql("SELECT count(*) FROM sse_chat_usage") == [(8,)]


def test_store_without_create_tables_hides_parameters_and_uses_migrated_tables(database):
    with open_sqlalchemy_store(database.url, create_tables=False) as store:
        with pytest.raises(sa.exc.DBAPIError, match="sse_chat_conversation") as error_info:
            store.save_conversation(build_conversation(title="private"), [])
        assert "private" not in str(error_info.value)
        assert store.metadata is SQLAlchemyConversationStore.metadata
        store.metadata.create_all(database.engine)
        assert store.save_conversation(build_conversation(), [])


@parametrize_postgresql
@pytest.mark.parametrize("scheme", ["postgres", "postgresql"])
def test_store_with_plain_url_reconnects_and_leaves_connection_idle(request, database, scheme):
    server = request.getfixturevalue("postgres_server")
    conversation = build_conversation()
    with open_sqlalchemy_store(database.url.replace("postgresql+psycopg", scheme)) as store:
        assert store.save_conversation(conversation, [])
        server.terminate_connections()
        assert store.get_conversation("alice", "chat") == conversation
        assert server.list_connection_states() == ["idle"]


def test_store_with_autocommit_engine_saves_atomically_and_returns_connection(database):
    engine = sa.create_engine(database.url, isolation_level="AUTOCOMMIT")
    store = SQLAlchemyConversationStore(engine)
    with pytest.raises(sa.exc.IntegrityError):
        store.save_conversation(build_conversation(), [build_message(data=None)])
    assert store.get_conversation("alice", "chat") is None
    assert engine.pool.checkedout() == 0
    with engine.connect() as connection:
        assert engine.dialect.detect_autocommit_setting(connection.connection.dbapi_connection)
    engine.dispose()


@parametrize_sqlite
def test_store_with_engine_that_emits_begin_creates_tables(database):
    sa.event.listen(database.engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN"))
    assert SQLAlchemyConversationStore(database.engine).save_conversation(build_conversation(), [build_message()])


@pytest.mark.parametrize("argument_type", ["url", "engine"])
def test_store_after_fork_uses_no_connection_of_parent(database, argument_type):
    assert run_python(FORK_PROGRAM, database.url, argument_type) == "[0, 0, 0] 61"


@parametrize_sqlite
def test_sqlite_write_in_child_after_exit_of_parent_is_retained(database):
    run_python(DAEMON_PROGRAM, database.url)
    assert database.execute_sql("SELECT count(*) FROM sse_chat_usage") == [(3,)]
