"""Tests of the documented Flask and Django applications on real WSGI servers."""

import http.client
import threading
from contextlib import ExitStack

import pytest

from sse_chat.testing import Reply, Stall, Wait

from ..support.browser import SSEClient, join_content
from ..support.programs import posix_only
from ..support.web_servers import deploy_app, list_workers, load_documented_app

pytestmark = posix_only
DETACHING_DEPLOYMENTS = [
    ("sync", "flask", None),
    ("sync", "django", None),
    ("sync", "flask", "plain"),
    ("gthread", "flask", None),
    ("gthread", "django", "keep-alive"),
    ("uwsgi", "flask", None),
    ("uwsgi", "django", "keep-alive"),
    ("uwsgi protocol", "flask", "uwsgi"),
    ("werkzeug", "flask", None),
]
"""Deployments in which RelayMiddleware takes over the socket and releases the server thread."""
BLOCKING_DEPLOYMENTS = [("gevent", "flask", None), ("gevent with preload", "django", None), ("waitress", "flask", None)]
"""Deployments in which each relay occupies a server thread or greenlet."""


@pytest.mark.parametrize(("server", "framework", "nginx_mode"), DETACHING_DEPLOYMENTS)
def test_middleware_with_more_relays_than_threads_serves_all_relays_concurrently(
    serve, tmp_path, server, framework, nginx_mode
):
    relay_count = 40
    resume_event = threading.Event()
    upstream = serve(lambda request: Reply("*", Wait(resume_event), request.json["messages"][0]["content"]))
    with (
        deploy_app(tmp_path, load_documented_app(framework), upstream, server, nginx=nginx_mode) as (port, _),
        ExitStack() as exit_stack,
    ):
        client = SSEClient(port)
        responses = []
        for index in range(relay_count):
            if index % 2 == 0:
                response_context = client.send_request("POST", "/ask", {"prompt": str(index)})
            else:
                response_context = client.send_request("GET", client.start_stream(str(index)))
            responses.append(exit_stack.enter_context(response_context))
        assert join_content(next(response.events) for response in responses) == "*" * relay_count
        resume_event.set()
        for index, response in enumerate(responses):
            remaining_events = list(response.events)
            assert join_content(remaining_events) == str(index)
            assert remaining_events[-1].event == "done"


@pytest.mark.parametrize(("server", "framework", "nginx_mode"), DETACHING_DEPLOYMENTS + BLOCKING_DEPLOYMENTS)
def test_documented_app_on_each_server_streams_resumes_and_cancels_responses(
    serve, tmp_path, server, framework, nginx_mode
):
    delta_events = [threading.Event() for _ in range(3)]
    resume_event = threading.Event()
    upstream = serve(
        Reply(Wait(delta_events[0]), "a", Wait(delta_events[1]), "b", Wait(delta_events[2]), "c"),
        Reply(Stall()),
        Reply("a", Wait(resume_event), "b", Stall()),
    )
    with deploy_app(tmp_path, load_documented_app(framework), upstream, server, nginx=nginx_mode) as (port, _):
        client = SSEClient(port)
        assert client.post_json("/ask", {"prompt": ""}) == (400, {"error": "ConfigError"})

        # The upstream sends a delta only after the client has received the previous one, so buffering would deadlock.
        with client.send_request("POST", "/ask", {"prompt": "hi"}) as response:
            assert response.getheader("Content-Type").startswith("text/event-stream")
            for delta_event, expected in zip(delta_events, "abc", strict=True):
                delta_event.set()
                assert join_content([next(response.events)]) == expected
            assert [event.event for event in response.events] == ["done"]

        with client.send_request("POST", "/ask", {"prompt": "hi"}):
            stalled_request = upstream.wait_for_request(2)
        assert stalled_request.client_left.wait(2), "client disconnect was not detected within 2 heartbeats (2 s)"

        path = client.start_stream()
        with client.send_request("GET", path) as response:
            first_event = next(response.events)
        resume_event.set()
        with client.send_request("GET", path, headers={"Last-Event-ID": first_event.id}) as response:
            assert join_content([first_event, next(response.events)]) == "ab"
            assert SSEClient(port).post_json(f"{path}/stop")[0] == 404
            assert client.post_json(f"{path}/stop") == (200, {"stopped": True})
            (terminal_event,) = response.events
        assert terminal_event.event == "cancelled"
        with client.send_request("GET", path, headers={"Last-Event-ID": terminal_event.id}) as response:
            assert response.status == 204


@pytest.mark.parametrize(
    ("server", "framework", "nginx_mode"),
    [deployment for deployment in DETACHING_DEPLOYMENTS if deployment[0] != "werkzeug"],
)
def test_response_after_worker_is_killed_raises_connection_reset_or_incomplete_read(
    serve, tmp_path, server, framework, nginx_mode
):
    upstream = serve(Reply("a", Stall()))
    with (
        deploy_app(tmp_path, load_documented_app(framework), upstream, server, nginx=nginx_mode) as (port, master),
        SSEClient(port).send_request("POST", "/ask", {"prompt": "hi"}) as response,
    ):
        assert join_content([next(response.events)]) == "a"
        list_workers(master)[0].kill()
        with pytest.raises((ConnectionResetError, http.client.IncompleteRead)):
            response.read()
