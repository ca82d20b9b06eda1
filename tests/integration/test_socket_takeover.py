"""Tests of socket takeover by `RelayMiddleware`, with nested instances and with pipelined requests."""

import threading

import pytest

from sse_chat import sse
from sse_chat.testing import Reply, Wait

from ..support.browser import join_content
from ..support.middleware_app import MIDDLEWARE_APP_SOURCE, is_healthy, read_response_head, send_raw_request
from ..support.programs import posix_only
from ..support.web_servers import deploy_app

pytestmark = posix_only
EXTENDED_APP_SOURCE = (
    MIDDLEWARE_APP_SOURCE.rpartition("app = eval")[0]
    + """
def append_event(app):
    def generate_body(environ, start_response):
        yield from app(environ, start_response)
        yield b"event: appended\\ndata: {}\\n\\n"
    return generate_body

def log_requests(app):
    def handle_request(environ, start_response):
        print("executed", environ["PATH_INFO"], flush=True)
        return app(environ, lambda *arguments: start_response(*arguments))
    return handle_request

from flask import Flask

app = Flask(__name__)  # `flask run` accepts no other application type
app.wsgi_app = eval(os.environ["STACK"])
"""
)


@pytest.mark.parametrize("server", ["sync", "gthread", "uwsgi", "werkzeug"])
def test_middleware_with_nested_instances_sends_complete_body_and_releases_thread(serve, tmp_path, server):
    resume_event = threading.Event()
    upstream = serve(Reply("a", Wait(resume_event), "b"))
    stack = "add_relay(add_relay(add_header_lazily(add_relay(route_request))))"
    with (
        deploy_app(tmp_path, EXTENDED_APP_SOURCE, upstream, server, STACK=stack) as (port, master),
        send_raw_request(port, "/") as direct_socket,
        send_raw_request(port, "/hub") as hub_socket,
    ):
        responses = [read_response_head(direct_socket), read_response_head(hub_socket)]
        assert is_healthy(port)
        resume_event.set()
        for response in responses:
            events = list(sse.decode([response.read()]))
            assert join_content(events) == "ab"
            assert events[-1].event == "done"
        assert "Traceback" not in master.read_log()


def test_middleware_with_nested_instances_preserves_intermediate_middleware_output(serve, tmp_path):
    stack = "add_relay(append_event(add_relay(route_request)))"
    with (
        deploy_app(tmp_path, EXTENDED_APP_SOURCE, serve("a"), STACK=stack) as (port, _),
        send_raw_request(port) as sock,
    ):
        events = list(sse.decode([read_response_head(sock).read()]))
    assert [event.event for event in events] == ["content", "done", "appended"]


@pytest.mark.parametrize(
    ("server", "options"),
    [
        ("gthread", "--threads 1 --worker-class gthread"),
        ("sync", ""),
        ("uwsgi", ""),
        ("werkzeug", ""),
    ],
)
def test_middleware_after_socket_takeover_discards_pipelined_request(serve, tmp_path, server, options):
    stack = "log_requests(add_relay(route_request))"
    with deploy_app(tmp_path, EXTENDED_APP_SOURCE, serve("a"), server, options, STACK=stack) as (port, master):
        with send_raw_request(port, extra_headers="\r\nGET /pipelined HTTP/1.1\r\nHost: localhost\r\n") as sock:
            response = read_response_head(sock)
            assert response.getheader("Connection") == "close"
            assert join_content(sse.decode([response.read()])) == "a"
        for _ in range(2):  # the server has one thread, so a queued pipelined request would run before these
            assert is_healthy(port)
        assert "executed /health" in master.read_log()
        assert "executed /pipelined" not in master.read_log()
        assert "Broken pipe" not in master.read_log()
        assert "Traceback" not in master.read_log()
