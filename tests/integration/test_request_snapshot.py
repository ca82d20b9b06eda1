"""Tests of the request snapshot, through which a stream reads its HTTP request after the view has returned."""

import hashlib
import io
import threading
import tracemalloc

import flask
import pytest
import requests

from sse_chat import CallbackError, Workflow
from sse_chat._integrations.request_body import DEFAULT_MAX_BODY_BYTES
from sse_chat._types.size_limits import MIB

from ..support.calls import TEST_TIMEOUT
from ..support.programs import posix_only
from ..support.web_servers import deploy_app

SHARED_SOURCE = """
import hashlib, json, os, queue, threading
from sse_chat import Workflow
from sse_chat.wsgi import MemoryStore, RelayMiddleware, SSEResponse, StreamHub

hub = StreamHub(MemoryStore(), drain=0)
read_permits = threading.Semaphore(0)
results = queue.SimpleQueue()

def compute_digest(data):
    return hashlib.sha256(data).hexdigest()

def start_reader(mode, read_request):
    def record_request(*arguments):
        read_permits.acquire()
        try:
            results.put(read_request())
        except Exception as error:
            results.put(repr(error))

    if mode == "workflow":
        Workflow(record_request).stream_chat("hi")
    elif mode == "on_end":
        hub.start(Workflow(lambda run, request: "text"), "hi", on_end=record_request)
    elif mode == "done_callback":
        callback_added = threading.Event()

        def wait_for_callback(run, request):
            callback_added.wait()
            return "text"

        Workflow(wait_for_callback).stream_chat("hi").add_done_callback(record_request)
        callback_added.set()

def collect_result(read_own_body):
    read_permits.release()
    return json.dumps({"stream": results.get(timeout=10), "own_body": read_own_body().decode()})

def wrap_app(app):
    def report_remote_user(environ, start_response):
        def add_header(status, headers, *arguments):
            return start_response(status, [*headers, ("X-User", environ.get("REMOTE_USER", ""))], *arguments)
        return app(environ, add_header)

    return RelayMiddleware(app) if os.environ["USE_MIDDLEWARE"] else report_remote_user
"""
FLASK_SOURCE = """
from flask import Flask, request, stream_with_context

app = Flask(__name__)
app.wsgi_app = wrap_app(app.wsgi_app)
Workflow(lambda run, request: None)  # creating any client starts request tracking, as a module-level provider would

def read_body():
    if request.files:
        return request.files["upload"].read()
    if "q" in request.form:
        return request.form["q"].encode()
    return request.get_data()

def read_request():
    body = read_body()
    return [request.headers["Authorization"], request.environ["HTTP_AUTHORIZATION"], request.args["user"],
            request.cookies["user"], compute_digest(body)]

@app.post("/start/<mode>")
def start_stream(mode):
    if "parse" in request.args:
        request.files  # reading this property parses the body
    def generate_response():
        start_reader("workflow", read_request)
        yield "started"
    if mode == "generator":
        return stream_with_context(generate_response())
    start_reader(mode, read_request)
    return "started"

@app.post("/collect")
def collect_stream():
    return collect_result(request.get_data)

@app.post("/lines")
def map_lines():
    client = Workflow(lambda run, request: request.messages[0]["content"])
    return "".join(result.content for result in client.map(line.decode() for line in request.stream))

@app.post("/alias")
def start_with_environ():
    environ = request.environ
    environ["REMOTE_USER"] = "assigned"
    start_reader("workflow", lambda: environ["HTTP_AUTHORIZATION"])
    return "started"
"""
DJANGO_SOURCE = """
from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse, StreamingHttpResponse
from django.urls import path
from flask import Flask

def read_body(request):
    if request.FILES:
        return request.FILES["upload"].read()
    if "q" in request.POST:
        return request.POST["q"].encode()
    return request.body

def start_stream(request, mode):
    def read_request():
        body = read_body(request)
        return [request.headers["Authorization"], request.META["HTTP_AUTHORIZATION"], request.GET["user"],
                request.COOKIES["user"], compute_digest(body)]
    if "parse" in request.META["QUERY_STRING"]:
        request.FILES  # reading this property parses the body
    def generate_response():
        start_reader("workflow", read_request)
        yield "started"
    if mode == "generator":
        return StreamingHttpResponse(generate_response())
    start_reader(mode, read_request)
    return HttpResponse("started")

def start_with_environ(request):
    environ = request.META
    environ["REMOTE_USER"] = "assigned"
    start_reader("workflow", lambda: environ["HTTP_AUTHORIZATION"])
    return HttpResponse("started")

urlpatterns = [
    path("alias", start_with_environ),
    path("start/<mode>", start_stream),
    path("collect", lambda request: HttpResponse(collect_result(lambda: request.body))),
]
settings.configure(ALLOWED_HOSTS=["*"], ROOT_URLCONF=__name__)
Workflow(lambda run, request: None)  # creating any client starts request tracking, as a module-level provider would
app = Flask(__name__)  # only because the `flask run` command requires one
app.wsgi_app = wrap_app(get_wsgi_application())
"""
SOURCES = {"flask": SHARED_SOURCE + FLASK_SOURCE, "django": SHARED_SOURCE + DJANGO_SOURCE}
SMALL_BODY = b"question"
LARGE_BODY = b"0123456789" * 40_000


def post_as_user(port, path, user, **options):
    headers = {"Authorization": user, "Cookie": f"user={user}"}
    return requests.post(f"http://127.0.0.1:{port}{path}", headers=headers, timeout=TEST_TIMEOUT, **options)


def fetch_request_data_as_other_user(port):
    """POST `/collect` to `port` as user `bob`, and return the request data that the blocked stream then reads."""
    response = post_as_user(port, "/collect?user=bob", "bob", data=b"password").json()
    assert response["own_body"] == "password"
    return response["stream"]


@posix_only
@pytest.mark.parametrize("framework", SOURCES)
@pytest.mark.parametrize(
    ("server", "use_middleware"),
    [("uwsgi", ""), ("uwsgi", "1"), ("sync", "1"), ("gthread", ""), ("waitress", ""), ("werkzeug", "1")],
)
def test_stream_after_view_returns_reads_own_request(tmp_path, serve, framework, server, use_middleware):
    with deploy_app(tmp_path, SOURCES[framework], serve("a"), server, USE_MIDDLEWARE=use_middleware) as (port, _):
        for mode in ("workflow", "on_end", "done_callback", "generator"):
            for body in (SMALL_BODY, LARGE_BODY):
                cases = [("", {"data": body}), ("", {"data": {"q": body}}), ("", {"files": {"upload": body}})]
                if (framework, mode) != ("flask", "generator"):  # Flask closes the files before the generator runs
                    cases.append(("&parse", {"files": {"upload": body}}))
                for query, options in cases:
                    assert post_as_user(port, f"/start/{mode}?user=alice{query}", "alice", **options).text == "started"
                    expected = [*["alice"] * 4, hashlib.sha256(body).hexdigest()]
                    assert fetch_request_data_as_other_user(port) == expected, (mode, len(body), query, list(options))


@posix_only
@pytest.mark.parametrize("server", ["uwsgi", "gthread", "waitress"])
def test_view_with_references_from_before_snapshot_reads_own_request(tmp_path, serve, server):
    with deploy_app(tmp_path, SOURCES["flask"], serve("a"), server, USE_MIDDLEWARE="1") as (port, _):
        lines = "".join(f"line {index}\n" for index in range(20))
        assert post_as_user(port, "/lines", "alice", data=lines).text == lines
        post_as_user(port, "/alias", "alice")
        assert fetch_request_data_as_other_user(port) == "alice"


@posix_only
@pytest.mark.parametrize("framework", SOURCES)
def test_environ_reference_under_uwsgi_without_middleware_reads_own_request(tmp_path, serve, framework):
    with deploy_app(tmp_path, SOURCES[framework], serve("a"), "uwsgi", USE_MIDDLEWARE="") as (port, _):
        for _ in range(2):
            assert post_as_user(port, "/alias", "alice").headers["X-User"] == "assigned"
            assert fetch_request_data_as_other_user(port) == "alice"


class ZeroStream(io.RawIOBase):
    def __init__(self, size):
        self.remaining_bytes = size

    def readinto(self, buffer):
        byte_count = min(len(buffer), self.remaining_bytes)
        self.remaining_bytes -= byte_count
        return byte_count


def create_upload_context(size, *, is_chunked=False):
    environ = {"wsgi.input": ZeroStream(size)}
    if is_chunked:
        environ["wsgi.input_terminated"] = True
    else:
        environ["CONTENT_LENGTH"] = str(size)
    return flask.Flask("app").test_request_context(method="POST", environ_overrides=environ)


def count_body_bytes(*arguments):
    """Read `flask.request.stream` to EOF, and return the byte count as a string, which a workflow can return.

    `arguments` is unused. It lets `Workflow` call this function with `(run, request)`.
    """
    byte_count = 0
    while chunk := flask.request.stream.read(65536):
        byte_count += len(chunk)
    return str(byte_count)


def test_snapshot_with_large_body_uses_bounded_memory():
    with create_upload_context(20 * MIB):
        tracemalloc.start()
        try:
            result = Workflow(count_body_bytes).stream_chat("hi").result(TEST_TIMEOUT)
            _, peak_bytes = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert result.content == str(20 * MIB)
    assert peak_bytes < 3 * MIB


@pytest.mark.parametrize("is_chunked", [False, True])
def test_snapshot_with_oversized_body_raises_callback_error_only_in_stream(is_chunked):
    size = DEFAULT_MAX_BODY_BYTES + MIB
    with create_upload_context(size, is_chunked=is_chunked):
        with pytest.raises(CallbackError, match="request body exceeds"):
            Workflow(count_body_bytes).stream_chat("hi").result(TEST_TIMEOUT)
        assert count_body_bytes() == str(size)


def test_snapshot_with_body_above_max_content_length_raises_callback_error():
    with create_upload_context(100):
        flask.current_app.config["MAX_CONTENT_LENGTH"] = 10
        with pytest.raises(CallbackError, match="413"):
            Workflow(count_body_bytes).stream_chat("hi").result(TEST_TIMEOUT)


def test_snapshot_with_body_consumed_by_view_raises_callback_error():
    with create_upload_context(100):
        count_body_bytes()
        with pytest.raises(CallbackError, match="consumed the request body"):
            Workflow(count_body_bytes).stream_chat("hi").result(TEST_TIMEOUT)


def test_snapshot_with_concurrent_calls_provides_complete_body_to_each_call():
    with create_upload_context(MIB):
        results = list(Workflow(count_body_bytes).map(["hi"] * 8))
        assert {result.content for result in results} == {str(MIB)}
        assert count_body_bytes() == str(MIB)


def test_snapshot_after_last_stream_ends_closes_uploaded_file():
    resume_event = threading.Event()
    closed_event = threading.Event()

    def close_upload():
        upload.stream.close()
        closed_event.set()

    def read_upload(run, request):
        assert resume_event.wait(TEST_TIMEOUT)
        return upload.read().decode()

    with flask.Flask("app").test_request_context(method="POST", data={"upload": (io.BytesIO(b"a"), "a.txt")}):
        upload = flask.request.files["upload"]
        upload.close = close_upload
        handle = Workflow(read_upload).stream_chat("hi")
    resume_event.set()
    assert handle.result(TEST_TIMEOUT).content == "a"
    assert closed_event.wait(TEST_TIMEOUT)


def test_snapshot_on_later_environ_change_propagates_change_to_wsgi_middleware():
    with flask.Flask("app").test_request_context():
        server_environ = flask.request.environ
        Workflow(lambda run, request: "a").stream_chat("hi").result(TEST_TIMEOUT)
        flask.request.environ["REMOTE_USER"] = "alice"
    assert server_environ["REMOTE_USER"] == "alice"
