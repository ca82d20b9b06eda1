"""Empty databases, stores on them, and rows, for the tests of conversation stores."""

import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import django.conf
import django.db
import sqlalchemy as sa
from django.test.utils import CaptureQueriesContext

from sse_chat.conversations import StoredConversation, StoredMessage
from sse_chat.sqlalchemy import SQLAlchemyConversationStore

from .calls import TEST_TIMEOUT
from .django_store import build_sqlite_settings, open_django_store

DIALECT_NAMES = ["sqlite", "postgresql"]


def build_conversation(**fields):
    defaults = {"owner": "alice", "id": "chat", "title": "", "created_at": 1, "updated_at": 1, "head_id": ""}
    return StoredConversation(**{"key": uuid.uuid4().hex, "version": 1, **defaults, **fields})


def build_next_version(conversation, **fields):
    return replace(conversation, version=conversation.version + 1, **fields)


def build_message(**fields):
    defaults = {"id": uuid.uuid7().hex, "parent_id": "", "role": "user", "status": "complete", "data": "{}"}
    return StoredMessage(**defaults | fields)


def run_concurrently(functions):
    """Call each of `functions` on its own thread, starting at the same time, and return the results in order."""
    barrier = threading.Barrier(len(functions))

    def run_function(function):
        barrier.wait(TEST_TIMEOUT)
        try:
            return function()
        finally:
            if django.conf.settings.configured:
                django.db.connections.close_all()

    with ThreadPoolExecutor(len(functions)) as executor:
        return list(executor.map(run_function, functions))


class Database:
    """The database at the SQLAlchemy `url`, which `django_settings` also describes.

    Attributes:
        engine: An engine without a pool, for a test's own queries.
    """

    def __init__(self, url, django_settings):
        self.url = url
        self.django_settings = django_settings
        self.engine = sa.create_engine(url, poolclass=sa.NullPool)

    def execute_sql(self, statement, parameters=None):
        """Commit the driver-level `statement` with `parameters`, and return its rows."""
        with self.engine.begin() as connection:
            result = connection.exec_driver_sql(statement, parameters)
            return result.all() if result.returns_rows else []

    def insert_sample_rows(self, row_count):
        """Insert `row_count` rows into each table, whose ids and times are their indexes, and analyze the tables."""
        tables = SQLAlchemyConversationStore.metadata.sorted_tables
        with self.engine.begin() as connection:
            for table in tables:
                rows = [
                    {column.name: column.type.python_type(index) for column in table.c} for index in range(row_count)
                ]
                connection.execute(table.insert(), [{**row, "owner": "alice"} for row in rows])
        self.execute_sql("ANALYZE")

    def explain_query(self, statement, parameters):
        """Return the plan of the driver-level `statement` with `parameters`, as text."""
        prefix = "EXPLAIN QUERY PLAN" if self.engine.dialect.name == "sqlite" else "EXPLAIN"
        return "\n".join(row[-1] for row in self.execute_sql(f"{prefix} {statement}", parameters))

    def describe_schema(self):
        """Return the columns, keys and indexes of each of the store's tables."""
        inspector = sa.inspect(self.engine)
        has_key_options = self.engine.dialect.name != "sqlite"  # reflection misses those of an inline REFERENCES
        return {
            name: {
                "columns": {
                    column["name"]: (str(column["type"]), column["nullable"]) for column in inspector.get_columns(name)
                },
                "primary_key": inspector.get_pk_constraint(name)["constrained_columns"],
                "foreign_keys": [
                    (key["constrained_columns"], key["referred_table"], key["options"] if has_key_options else None)
                    for key in inspector.get_foreign_keys(name)
                ],
                "unique_constraints": [
                    constraint["column_names"] for constraint in inspector.get_unique_constraints(name)
                ],
                "indexes": {
                    index["name"]: index["column_names"]
                    for index in inspector.get_indexes(name)
                    if not index["name"].endswith("_like")  # Django adds one for each text primary key
                },
            }
            for name in SQLAlchemyConversationStore.metadata.tables
        }


@contextmanager
def create_database(request, dialect_name):
    """Yield an empty Database of `dialect_name`. For PostgreSQL, the pytest `request` must offer `postgres_server`."""
    if dialect_name == "sqlite":
        path = request.getfixturevalue("tmp_path") / f"{uuid.uuid4().hex}.db"
        yield Database(f"sqlite:///{path}", build_sqlite_settings(path))
        return
    server = request.getfixturevalue("postgres_server")
    try:
        yield Database(server.sqlalchemy_url, server.django_settings)
    finally:
        server.terminate_connections()
        with server.open_connection() as connection:
            connection.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")


@contextmanager
def open_sqlalchemy_store(url, **options):
    """Yield a SQLAlchemyConversationStore for `url` with `options`, and then close its connections."""
    store = SQLAlchemyConversationStore(url, **options)
    try:
        yield store
    finally:
        store._engine.get().dispose()


def open_sql_store(library_name, database):
    """Return a context manager for the store of `library_name`, "sqlalchemy" or "django", on `database`."""
    if library_name == "django":
        return open_django_store(database.django_settings)
    return open_sqlalchemy_store(database.url)


@contextmanager
def record_queries(store):
    """Yield a list that, after the block, has the driver-level statement and parameters of each query of `store`."""
    queries = []
    if isinstance(store, SQLAlchemyConversationStore):

        def record_query(connection, cursor, statement, parameters, context, executemany):
            queries.append((statement, parameters))

        sa.event.listen(store._engine.get(), "before_cursor_execute", record_query)
        yield queries
        sa.event.remove(store._engine.get(), "before_cursor_execute", record_query)
    else:
        with CaptureQueriesContext(django.db.connections[store._using]) as captured_queries:
            yield queries
        queries += [(query["sql"], None) for query in captured_queries]
