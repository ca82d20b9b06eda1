"""Tests of Flask and Django contexts and database connections inside stream callbacks."""

import io
import sqlite3
import threading

import flask
import pytest
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy import text

from sse_chat import StreamCallback
from sse_chat.testing import Reply, Wait
from sse_chat.wsgi import StreamHub

from ..support.browser import parse_events
from ..support.calls import TEST_TIMEOUT, wait_until
from ..support.programs import run_python


@pytest.fixture
def flask_app(tmp_path):
    """Return a Flask app with a SQLite database in `tmp_path`, and the attributes `db` and `connection_pool`."""
    app = flask.Flask("shop")
    app.config.update(
        SQLALCHEMY_DATABASE_URI=f"sqlite:///{tmp_path}/db", SQLALCHEMY_ENGINE_OPTIONS={"pool_timeout": TEST_TIMEOUT}
    )
    app.db = SQLAlchemy(app)
    with app.app_context():
        app.connection_pool = app.db.engine.pool
    return app


def test_on_end_with_concurrent_flask_requests_uses_own_context_and_releases_connection(serve, flask_app):
    stream_count = 40  # SQLAlchemy's default pool allows 15 connections
    resume_event = threading.Event()
    hub = StreamHub()
    records = []
    provider = serve(Reply(Wait(resume_event), "a")).provider()

    def record_context(result, error):
        query_result = flask_app.db.session.execute(text("select 1")).scalar()
        records.append((query_result, flask.request.path, flask.g.user, flask.g.get("user"), flask.current_app.name))

    @flask_app.post("/<user_name>")
    def start_stream(user_name):
        flask.g.user = user_name
        return hub.start(provider, "hi", on_end=record_context)

    stream_ids = [flask_app.test_client().post(f"/{index}").text for index in range(stream_count)]
    resume_event.set()
    assert {parse_events(hub.relay(stream_id))[-1][0] for stream_id in stream_ids} == {"done"}
    assert set(records) == {(1, f"/{index}", str(index), str(index), "shop") for index in range(stream_count)}
    wait_until(lambda: flask_app.connection_pool.checkedout() == 0)


def test_callback_during_view_shares_g_and_closes_only_own_resources(serve, flask_app):
    callback_sessions = []
    view_resource = io.StringIO()
    callback_resource = io.StringIO()

    @flask_app.teardown_appcontext
    def close_resources(error):
        for name in ("view_resource", "callback_resource"):
            if name in flask.g:
                flask.g.pop(name).close()

    class QueryingCallback(StreamCallback):
        def on_content(self, delta):
            callback_sessions.append(flask_app.db.session())
            flask_app.db.session.execute(text("select 1"))
            flask.g.text += delta
            flask.g.callback_resource = callback_resource

    with flask_app.test_request_context():
        flask.g.view_resource = view_resource
        flask.g.text = ""
        serve("a").provider().stream_chat("hi", QueryingCallback()).result(TEST_TIMEOUT)
        assert callback_sessions != [flask_app.db.session()]
        assert flask_app.connection_pool.checkedout() == 0
        assert flask.g.text == "a"
        assert "callback_resource" not in flask.g
        assert callback_resource.closed
        assert not view_resource.closed
    assert view_resource.closed


@pytest.mark.parametrize("view_waits", [False, True])
def test_callback_with_view_connection_in_g_opens_separate_connection(serve, flask_app, tmp_path, view_waits):
    resume_event = threading.Event()
    opened_connections = []
    rows = []

    def get_connection():
        if getattr(flask.g, "database", None) is None:
            flask.g.database = sqlite3.connect(tmp_path / "plain")
            opened_connections.append(flask.g.database)
        return flask.g.database

    flask_app.teardown_appcontext(lambda error: flask.g.database.close())
    with flask_app.app_context():
        get_connection()
        provider = serve(Reply(Wait(resume_event), "a")).provider()
        handle = provider.stream_chat("hi", lambda delta: rows.extend(get_connection().execute("select 1")))
        if view_waits:
            resume_event.set()
            handle.wait(TEST_TIMEOUT)
            assert get_connection().execute("select 1")
    resume_event.set()
    assert handle.result(TEST_TIMEOUT).content == "a"
    assert rows == [(1,)]
    assert len(opened_connections) == 2


def test_flask_teardown_after_other_teardown_raises_receives_g_and_callback_error(serve, flask_app, caplog):
    teardown_records = []

    @flask_app.teardown_appcontext
    def record_teardown(error):
        teardown_records.append((flask.g.start_time, type(error)))

    @flask_app.teardown_appcontext
    def raise_on_worker_thread(error):
        if threading.current_thread() is not threading.main_thread():
            raise ZeroDivisionError

    class FailingCallback(StreamCallback):
        def on_complete(self, result):
            flask_app.db.session.execute(text("select 1"))
            raise KeyError

    with flask_app.app_context():
        flask.g.start_time = 7
        assert serve("a").provider().stream_chat("hi", FailingCallback()).result(TEST_TIMEOUT).content == "a"
        assert teardown_records == [(7, KeyError)]
        assert flask_app.connection_pool.checkedout() == 0
        assert "ZeroDivisionError" in caplog.text


DJANGO_SETUP_SOURCE = """
import sys, zlib, django
from django.conf import settings
from django.db import connection
from django.db.backends.signals import connection_created
from django.http import StreamingHttpResponse
from django.test import Client
from django.urls import path
from sse_chat import providers, wsgi

database_settings = {"ENGINE": "django.db.backends.sqlite3", "NAME": sys.argv[2], "CONN_MAX_AGE": None}
settings.configure(ALLOWED_HOSTS=["*"], ROOT_URLCONF="__main__", DATABASES={"default": database_settings},
                   MIDDLEWARE=["django.middleware.gzip.GZipMiddleware"])
django.setup()
client = providers.OpenAICompatible("m", base_url=sys.argv[1])
"""


def test_django_connections_on_worker_threads_close_after_call(serve, tmp_path):
    script = """
opened_connections = []
connection_created.connect(lambda connection, **_: opened_connections.append(connection), weak=False)
handles = [client.stream_chat("hi", lambda delta: connection.cursor().execute("select 1")) for _ in range(10)]
for handle in handles:
    handle.result()
unclosed_connections = [wrapper for wrapper in opened_connections if wrapper.connection is not None]
print(len(opened_connections), len(unclosed_connections))
"""
    assert run_python(DJANGO_SETUP_SOURCE + script, serve("a").url, tmp_path / "db") == "10 0"


def test_sse_response_with_django_gzip_middleware_is_not_buffered(serve, tmp_path):
    script = """
import itertools

def stream_response(request):
    response = wsgi.SSEResponse(client.stream("hi"))
    return StreamingHttpResponse(response, headers=response.headers)

urlpatterns = [path("", stream_response)]
chunks = Client().get("/", headers={"Accept-Encoding": "gzip"}).streaming_content
print(any(b"first" in chunk for chunk in itertools.islice(chunks, 3)))
"""
    assert run_python(DJANGO_SETUP_SOURCE + script, serve(Reply("first")).url, tmp_path / "db", timeout=15) == "True"
