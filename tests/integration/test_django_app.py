"""Tests of the installation of `sse_chat.django`, and of the store's behavior that is specific to Django."""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from django.db import OperationalError, connections, transaction

from sse_chat import ConfigError, Usage
from sse_chat.conversations import StoredConversation, StoredMessage
from sse_chat.django import DjangoConversationStore, create_urlpatterns, to_django_response

from ..support.calls import TEST_TIMEOUT, wait_until
from ..support.django_store import build_sqlite_settings, open_django_store
from ..support.docs import find_code_blocks
from ..support.postgres import postgres_server  # noqa: F401
from ..support.programs import ROOT, run_python

CONVERSATION = StoredConversation(
    key="k", owner="ada", id="c1", title="Hi", created_at=1, updated_at=1, version=1, head_id="m1"
)
MESSAGE = StoredMessage(id="m1", parent_id="", role="user", status="complete", data="{}")
SETTINGS_SOURCE = """
SECRET_KEY = "test"
ROOT_URLCONF = "urls"
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "db.sqlite3", "ATOMIC_REQUESTS": True}}
INSTALLED_APPS = ["django.contrib.auth", "django.contrib.contenttypes", "django.contrib.sessions", "sse_chat.django"]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
]
"""


@pytest.fixture
def postgres_store(postgres_server):  # noqa: F811
    with open_django_store(postgres_server.django_settings) as store:
        yield store


def get_store_alias():
    """Return the alias that `open_django_store` has added."""
    return list(connections)[-1]


def test_project_has_no_check_warning_and_no_migration_drift(tmp_path):
    script = """
        import tests.support.django_project
        from django.core.management import call_command

        call_command("check", databases=["default"], fail_level="DEBUG")
        call_command("makemigrations", "sse_chat", check_changes=True, dry_run=True)
    """
    database_json = json.dumps(build_sqlite_settings(tmp_path / "db.sqlite3"))
    environment = {**os.environ, "DJANGO_DATABASE": database_json, "BASE_URL": "http://127.0.0.1:1/v1"}
    assert run_python(script, env=environment).splitlines() == [
        "System check identified no issues (0 silenced).",
        "No changes detected in app 'sse_chat'",
    ]


def test_package_without_installed_app_converts_response_and_refuses_store():
    script = """
        import django, pytest
        from django.conf import settings
        from sse_chat import ConfigError
        from sse_chat.django import DjangoConversationStore, to_django_response
        from sse_chat.testing import FakeServer, Reply, Stall
        from sse_chat.wsgi import SSEResponse

        settings.configure()
        django.setup()
        with FakeServer(Reply("Hello"), Reply(Stall())) as server:
            response = to_django_response(SSEResponse(server.provider().stream("Hi")))
            assert response["Content-Type"] == "text/event-stream; charset=utf-8"
            assert b"Hello" in response.getvalue()
            response = to_django_response(SSEResponse(server.provider().stream("Hi")))
            request = server.wait_for_request(2)
            response.close()
            assert request.client_left.wait(30)
        with pytest.raises(ConfigError, match="INSTALLED_APPS"):
            DjangoConversationStore().get_conversation("ada", "c1")
    """
    run_python(script)


def test_store_with_router_reads_write_database():
    script = """
        import django
        from django.conf import settings
        from django.core.management import call_command
        from sse_chat.django import DjangoConversationStore

        class Router:
            def db_for_read(self, model, **hints):
                return "default"

            def db_for_write(self, model, **hints):
                return "primary"

        databases = {"default": {}, "primary": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}}
        settings.configure(INSTALLED_APPS=["sse_chat.django"], DATABASES=databases, DATABASE_ROUTERS=[Router()])
        django.setup()
        call_command("migrate", database="primary", verbosity=0)
        store = DjangoConversationStore()
        print(store.get_conversation("ada", "c1"), store.list_conversations("ada", None, 1), store.list_messages("k"))
        print(store.sum_usage("ada", 0).total_tokens)
    """
    assert run_python(script) == "None [] []\n0"


@pytest.mark.parametrize("function", [DjangoConversationStore, create_urlpatterns, to_django_response])
def test_public_function_with_wrong_type_raises_config_error(function):
    with pytest.raises(ConfigError):
        function(7)


def test_store_in_outer_transaction_reads_and_refuses_writes(tmp_path):
    with open_django_store(build_sqlite_settings(tmp_path / "db.sqlite3")) as store:
        store.save_conversation(CONVERSATION, [MESSAGE])
        with transaction.atomic(get_store_alias()):
            for write in (
                lambda: store.save_conversation(replace(CONVERSATION, version=2), []),
                lambda: store.delete_conversation("k"),
                lambda: store.add_usage("r", "ada", 1, Usage(1, 1, 2)),
            ):
                with pytest.raises(ConfigError, match="non_atomic_requests"):
                    write()
            assert store.get_conversation("ada", "c1") == CONVERSATION


def test_store_with_unknown_alias_raises_config_error(postgres_store):
    with pytest.raises(ConfigError, match="'missing'"):
        DjangoConversationStore("missing").list_messages("k")


def test_store_with_unsupported_database_raises_config_error():
    script = """
        import django, pytest
        from django.conf import settings
        from sse_chat import ConfigError
        from sse_chat.django import DjangoConversationStore

        settings.configure(INSTALLED_APPS=["sse_chat.django"])  # the default database has the dummy backend
        django.setup()
        with pytest.raises(ConfigError, match="requires PostgreSQL or SQLite"):
            DjangoConversationStore().list_messages("k")
    """
    run_python(script)


def test_store_after_terminated_connection_reconnects(postgres_store, postgres_server):  # noqa: F811
    postgres_store.save_conversation(CONVERSATION, [MESSAGE])
    backend_pid = connections[get_store_alias()].connection.info.backend_pid
    with postgres_server.open_connection() as connection:
        connection.execute("SELECT pg_terminate_backend(%s, 10000)", [backend_pid])
    with pytest.raises(OperationalError):
        postgres_store.list_messages("k")
    assert postgres_store.list_messages("k") == [MESSAGE]


def test_delete_during_uncommitted_save_removes_new_message(postgres_store, postgres_server):  # noqa: F811
    postgres_store.save_conversation(CONVERSATION, [MESSAGE])
    message_inserted = threading.Event()
    commit_allowed = threading.Event()

    def delay_commit(execute, sql, *arguments):
        execute(sql, *arguments)
        if "sse_chat_message" in sql:
            message_inserted.set()
            assert commit_allowed.wait(TEST_TIMEOUT)

    def save_message():
        with connections[get_store_alias()].execute_wrapper(delay_commit):
            is_saved = postgres_store.save_conversation(replace(CONVERSATION, version=2), [replace(MESSAGE, id="m2")])
        connections.close_all()
        return is_saved

    def delete_conversation():
        postgres_store.delete_conversation("k")
        connections.close_all()

    with ThreadPoolExecutor(2) as pool, postgres_server.open_connection() as connection:
        save_future = pool.submit(save_message)
        assert message_inserted.wait(TEST_TIMEOUT)
        delete_future = pool.submit(delete_conversation)
        wait_until(lambda: connection.execute("SELECT 1 FROM pg_locks WHERE NOT granted").fetchone())
        commit_allowed.set()
        assert save_future.result()
        delete_future.result()
    assert postgres_store.get_conversation("ada", "c1") is None
    assert postgres_store.list_messages("k") == []


def test_documented_view_test_under_pytest_django_passes(tmp_path, serve):
    for source in find_code_blocks("docs/django.md", "python"):
        (tmp_path / source.partition("\n")[0].removeprefix("# ")).write_text(source)
    (tmp_path / "settings.py").write_text(SETTINGS_SOURCE)
    environment = {
        **os.environ,
        "MODEL": "openai-compatible/m",
        "BASE_URL": serve().url,
        "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]),
    }
    command = [sys.executable, "-m", "pytest", "--ds", "settings", "-q", "test_chat.py"]
    process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=60)
    assert process.returncode == 0, process.stdout + process.stderr
    assert "1 passed in" in process.stdout
