"""Tests of the release of idle database connections while a call waits for a model.

Connections that are in use must be retained.
"""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import flask
import pytest
import requests
import sqlalchemy
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy import select, text

from sse_chat import RetryPolicy, StreamCallback, Workflow
from sse_chat.testing import Reply, Tool, Wait

from ..support.calls import TEST_TIMEOUT, wait_until
from ..support.postgres import postgres_server  # noqa: F401
from ..support.programs import posix_only, run_python
from ..support.web_servers import deploy_app

pytestmark = posix_only
STREAM_COUNT = 24
SHARED_SOURCE = '''
import os
from sse_chat import ToolLoop, Workflow, providers
from sse_chat.wsgi import SSEResponse

client = providers.OpenAICompatible("m", base_url=os.environ["BASE_URL"])

def query_database() -> int:
    """Run one query."""
    return run_query()

def run_query_workflow(run, request):
    run_query()
    run.answer(client, "hi")

def handle_request(mode):
    run_query()
    match mode:
        case "chat":
            client.chat("hi")
        case "iterator":
            for delta in client.stream("hi"):
                run_query()
        case "callback":
            client.stream_chat("hi", lambda delta: run_query()).result()
        case "tool":
            ToolLoop(client, [query_database]).stream("hi").result()
        case "map":
            list(Workflow(run_query_workflow).map(["hi"]))
        case "response":
            return SSEResponse(Workflow(run_query_workflow).stream("hi"))
    return [str(run_query()).encode()]
'''
FLASK_SOURCE = """
import os, flask, flask_sqlalchemy, sqlalchemy

app = flask.Flask(__name__)
app.config["SQLALCHEMY_DATABASE_URI"] = os.environ["SQLALCHEMY_URL"]
app.config["SQLALCHEMY_ENGINE_OPTIONS"] = {"poolclass": sqlalchemy.NullPool}
db = flask_sqlalchemy.SQLAlchemy(app)

def run_query():
    return db.session.scalar(sqlalchemy.text("SELECT 1"))

@app.get("/<mode>")
def serve_page(mode):
    return flask.Response(handle_request(mode))
"""
DJANGO_SOURCE = """
import json, os
from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.db import connection
from django.http import StreamingHttpResponse
from django.urls import path

def run_query():
    with connection.cursor() as cursor:
        return cursor.execute("SELECT 1").fetchone()[0]

urlpatterns = [path("<mode>", lambda request, mode: StreamingHttpResponse(handle_request(mode)))]
database_settings = json.loads(os.environ["DJANGO_DATABASE"])
settings.configure(ALLOWED_HOSTS=["*"], ROOT_URLCONF=__name__, DATABASES={"default": database_settings})
app = get_wsgi_application()
"""
SOURCES = {"flask": FLASK_SOURCE + SHARED_SOURCE, "django": DJANGO_SOURCE + SHARED_SOURCE}


@pytest.fixture
def postgres(postgres_server):  # noqa: F811
    return postgres_server


def count_other_connections(connection):
    """Return the number of client connections to the PostgreSQL server, excluding `connection`."""
    query = "SELECT count(*) - 1 FROM pg_stat_activity WHERE backend_type = 'client backend'"
    return connection.execute(query).fetchone()[0]


@pytest.mark.parametrize("framework", SOURCES)
@pytest.mark.parametrize("mode", ["chat", "iterator", "callback", "tool", "map", "response"])
def test_app_with_more_streams_than_max_connections_serves_other_requests(tmp_path, serve, postgres, framework, mode):
    started_streams = threading.Semaphore(0)
    finish_events = []

    def build_reply(request):
        if "tools" in request.json and request.json["messages"][-1]["role"] != "tool":
            return Reply(Tool("query_database", {}))
        finish_event = threading.Event()
        finish_events.append(finish_event)
        started_streams.release()
        return Reply("first", Wait(finish_event))

    environment = {"SQLALCHEMY_URL": postgres.sqlalchemy_url, "DJANGO_DATABASE": json.dumps(postgres.django_settings)}
    upstream = serve(build_reply)
    with (
        deploy_app(tmp_path, SOURCES[framework], upstream, options="--threads 32", **environment) as (port, _),
        postgres.open_connection() as monitor_connection,
        ThreadPoolExecutor(STREAM_COUNT) as pool,
    ):
        response_futures = []
        try:
            for _ in range(STREAM_COUNT):
                response_futures.append(pool.submit(requests.get, f"http://127.0.0.1:{port}/{mode}", timeout=60))
                assert started_streams.acquire(timeout=TEST_TIMEOUT)
            wait_until(lambda: count_other_connections(monitor_connection) == 0)
            assert requests.get(f"http://127.0.0.1:{port}/page", timeout=TEST_TIMEOUT).text == "1"
            for finish_event, response_future in zip(finish_events, response_futures, strict=True):
                finish_event.set()
                body = response_future.result().text
                assert body == "1" or "event: done" in body
        finally:
            for finish_event in finish_events:
                finish_event.set()


@pytest.fixture(params=["postgresql", "sqlite"])
def database(request, tmp_path, serve, postgres):
    """Yield a Flask-SQLAlchemy extension for the backend `request.param`, with one `Note` row in the database.

    The backend is the `postgres` server or a SQLite file in `tmp_path`. The `client` attribute of the extension is a
    provider for a FakeServer that `serve` starts.
    """
    app = flask.Flask("app")
    urls = {"postgresql": postgres.sqlalchemy_url, "sqlite": f"sqlite:///{tmp_path}/db"}
    app.config["SQLALCHEMY_DATABASE_URI"] = urls[request.param]
    db = SQLAlchemy(app)

    class Note(db.Model):
        id = db.Column(db.Integer, primary_key=True)
        title = db.Column(db.String)

    db.Note = Note
    db.client = serve("a").provider()
    with app.app_context():
        db.create_all()
        db.session.add(Note(title="first"))
        db.session.commit()
        yield db
        db.session.remove()
        db.drop_all()
        db.engine.dispose()


def test_sqlalchemy_session_after_connection_release_retains_loaded_objects(database):
    commits = []
    sqlalchemy.event.listen(database.session(), "after_commit", commits.append)
    note = database.session.scalars(select(database.Note).order_by(sqlalchemy.func.ltrim(database.Note.title))).one()
    database.session.execute(text("SELECT 1"))
    finished_result = database.session.execute(text("SELECT 1"))
    assert finished_result.scalar() == 1
    database.client.chat("hi")
    assert note.title == "first"
    assert database.engine.pool.checkedout() == 0
    assert commits == []
    note.title = "second"
    database.session.commit()
    assert database.session.scalar(text("SELECT title FROM note")) == "second"


def add_pending_row(database):
    database.session.get(database.Note, 1)  # checks out a connection
    database.session.add(database.Note())


def add_flushed_row(database):
    database.session.add(database.Note())
    database.session.flush()


def insert_row_with_raw_sql(database):
    database.session.execute(text("INSERT INTO note (title) VALUES ('a')"))


def insert_row_with_driver_cursor(database):
    driver_connection = database.session.connection().connection
    driver_connection.cursor().execute("INSERT INTO note (title) VALUES ('a')")


@pytest.mark.parametrize(
    "write_row", [add_pending_row, add_flushed_row, insert_row_with_raw_sql, insert_row_with_driver_cursor]
)
def test_chat_with_uncommitted_sqlalchemy_write_preserves_transaction(database, write_row):
    for end_transaction, expected_row_count in ((database.session.rollback, 1), (database.session.commit, 2)):
        write_row(database)
        database.client.chat("hi")
        end_transaction()
        assert database.session.query(database.Note).count() == expected_row_count


def test_chat_with_sqlalchemy_connection_in_use_does_not_release_connection(database):
    with database.session.begin():
        database.session.get(database.Note, 1)
        database.client.chat("hi")
        assert database.engine.pool.checkedout() == 1
    notes = database.session.scalars(select(database.Note).execution_options(yield_per=1))
    database.client.chat("hi")
    assert database.engine.pool.checkedout() == 1
    assert [note.title for note in notes] == ["first"]


@pytest.mark.parametrize("database", ["postgresql"], indirect=True)
def test_chat_with_transaction_scoped_state_retains_sqlalchemy_connection(database):
    for statement in (
        "SELECT * FROM note FOR UPDATE",
        "SELECT pg_advisory_xact_lock(1)",
        "SELECT set_config('app.tenant', 'a', true)",
        "SET LOCAL app.tenant = 'a'",
    ):
        database.session.execute(text(statement)).close()
        database.client.chat("hi")
        assert database.engine.pool.checkedout() == 1, statement
        database.session.rollback()


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
def test_workflow_with_query_in_on_retry_releases_connection_during_backoff(database, serve):
    queried_event = threading.Event()
    provider = serve(Reply(status=503)).provider(retry=RetryPolicy(backoff=60))

    class QueryingCallback(StreamCallback):
        def on_retry(self, attempt):
            database.session.scalar(text("SELECT 1"))
            queried_event.set()

    handle = Workflow(lambda run, request: run.answer(provider, "hi")).stream_chat("hi", QueryingCallback())
    assert queried_event.wait(TEST_TIMEOUT)
    wait_until(lambda: database.engine.pool.checkedout() == 0)
    handle.cancel()
    handle.wait(TEST_TIMEOUT)


DJANGO_USAGE_SCRIPT = """
import json, sys, django
from django.conf import settings
from django.db import connection, models, transaction
from django.db.backends.signals import connection_created
from sse_chat import providers

settings.configure(DATABASES={"default": json.loads(sys.argv[2])})
django.setup()

class Item(models.Model):
    class Meta:
        app_label = "shop"

def execute_sql(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)

def is_connected_after_chat():
    client.chat("hi")
    return connection.connection is not None

with connection.schema_editor() as editor:
    editor.create_model(Item)
Item.objects.bulk_create(Item() for _ in range(3))
items = Item.objects.iterator(chunk_size=1)
next(items)
client = providers.OpenAICompatible("m", base_url=sys.argv[1])
assert [is_connected_after_chat() for _ in items] == [True] * 2, "cursor opened before the first client"
assert not is_connected_after_chat()
assert [is_connected_after_chat() for _ in Item.objects.iterator(chunk_size=1)] == [True] * 3
with connection.cursor() as cursor:
    assert is_connected_after_chat()
    cursor.execute("SELECT 1")
assert not is_connected_after_chat()
with transaction.atomic():
    Item.objects.create()
    assert is_connected_after_chat()
assert Item.objects.count() == 4
assert not is_connected_after_chat()
for sql in ("BEGIN", "SET search_path = public", "SELECT pg_advisory_lock(1)", "CREATE TEMP TABLE scratch (id int)"):
    execute_sql(sql)
    assert is_connected_after_chat(), sql
    connection.close()
connection_created.connect(lambda **_: execute_sql("SET search_path = public"), weak=False)
execute_sql("DROP TABLE shop_item")
assert not is_connected_after_chat()
"""


def test_chat_with_django_closes_only_idle_connection(serve, postgres):
    run_python(DJANGO_USAGE_SCRIPT, serve("a").url, json.dumps(postgres.django_settings))
