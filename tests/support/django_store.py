"""A `DjangoConversationStore` on a real database, in the test process."""

import secrets
from contextlib import contextmanager

import django
from django.conf import settings
from django.core.management import call_command
from django.db import connections

from sse_chat.django import DjangoConversationStore


def build_sqlite_settings(database_path):
    """Return the entry of `DATABASES` for the SQLite file `database_path`, with Django's default options."""
    return {"ENGINE": "django.db.backends.sqlite3", "NAME": str(database_path)}


@contextmanager
def open_django_store(database_settings):
    """Migrate the database with the `DATABASES` entry `database_settings`, and yield a store. Drop its tables on exit.

    Pass `build_sqlite_settings(path)` or `PostgresServer.django_settings`. The first call configures Django. A thread
    that uses the store must close its own connection, with `django.db.connections.close_all()`.
    """
    if not settings.configured:
        settings.configure(INSTALLED_APPS=["sse_chat.django"])
        django.setup()
    alias = secrets.token_hex(4)
    connections.settings[alias] = connections.configure_settings({"default": dict(database_settings)})["default"]
    try:
        call_command("migrate", database=alias, fake_initial=True, verbosity=0)
        yield DjangoConversationStore(alias)
    finally:
        call_command("migrate", "sse_chat", "zero", database=alias, verbosity=0)
        connections[alias].close()
        del connections.settings[alias]
