"""The databases of the `conversations` suite, and a conversation store on each, instrumented for measurement."""

import tempfile
import weakref
from contextlib import ExitStack, contextmanager, redirect_stdout
from urllib.parse import urlsplit


@contextmanager
def run_database(database):
    """Create an empty `database` ("sqlite" or "postgresql"), and yield its SQLAlchemy URL."""
    if database == "sqlite":
        with tempfile.TemporaryDirectory() as directory:
            yield f"sqlite:///{directory}/chat.db"
    else:
        from tests.support.postgres import run_postgres

        with ExitStack() as stack:
            yield stack.enter_context(run_postgres(uses_fsync=True)).sqlalchemy_url
            with redirect_stdout(None):  # the server's log would otherwise be printed between the tables
                stack.close()


class SQLAlchemyDatabase:
    """The database at `url`, through SQLAlchemy.

    Attributes:
        store: The conversation store, with its default engine.
    """

    def __init__(self, url):
        from sqlalchemy import event
        from sqlalchemy.pool import Pool

        from sse_chat.sqlalchemy import SQLAlchemyConversationStore

        self._checked_out_records = set()
        event.listen(Pool, "checkout", lambda _connection, record, _proxy: self._checked_out_records.add(record))
        event.listen(Pool, "checkin", lambda _connection, record: self._checked_out_records.discard(record))
        self.store = SQLAlchemyConversationStore(url)

    def count_held_connections(self):
        """Return the number of connections that are checked out of the pool."""
        return len(self._checked_out_records)

    @contextmanager
    def capture_queries(self):
        """Yield a list that receives an item for each query in the `with` block."""
        from sqlalchemy import Engine, event

        queries = []

        def record_query(_connection, _cursor, statement, *_):
            queries.append(statement)

        event.listen(Engine, "before_cursor_execute", record_query)
        try:
            yield queries
        finally:
            event.remove(Engine, "before_cursor_execute", record_query)


class DjangoDatabase:
    """The PostgreSQL database at `url`, through Django with its defaults: no pool and no persistent connections.

    The constructor configures Django with the additional `settings`, and applies the migrations.

    Attributes:
        store: The conversation store.
    """

    def __init__(self, url, **settings):
        import django
        from django.conf import settings as django_settings
        from django.core.management import call_command
        from django.db.backends.signals import connection_created

        parts = urlsplit(url)
        database_settings = {
            "ENGINE": "django.db.backends.postgresql",
            "NAME": parts.path.removeprefix("/"),
            "USER": parts.username,
            "HOST": parts.hostname,
            "PORT": parts.port,
        }
        django_settings.configure(
            INSTALLED_APPS=["sse_chat.django"], DATABASES={"default": database_settings}, **settings
        )
        django.setup()
        from sse_chat.django import DjangoConversationStore

        self._wrappers = weakref.WeakSet()
        connection_created.connect(lambda connection, **_: self._wrappers.add(connection), weak=False)
        call_command("migrate", verbosity=0)
        self.store = DjangoConversationStore()

    def count_held_connections(self):
        """Return the number of open connections in all threads."""
        return sum(wrapper.connection is not None for wrapper in self._wrappers.copy())

    @contextmanager
    def capture_queries(self):
        """Yield a list that receives an item for each query of this thread in the `with` block."""
        from django.db import connection

        queries = []

        def record_query(execute, statement, *arguments):
            queries.append(statement)
            return execute(statement, *arguments)

        with connection.execute_wrapper(record_query):
            yield queries
