"""Tests of relays on gunicorn with HTTP/2, where all requests share one connection."""

import ssl
import threading
from contextlib import closing, contextmanager

import pytest
import trustme

from sse_chat.testing import Raw, Reply, Stall, Wait

from ..support.browser import join_content
from ..support.calls import TEST_TIMEOUT, encode_chunk, wait_until
from ..support.http2_client import Http2Client
from ..support.programs import posix_only
from ..support.web_servers import deploy_app, list_workers, load_documented_app

pytestmark = posix_only


@pytest.fixture(
    params=[
        ("gthread", "flask", "tls", "middleware"),
        ("gthread", "django", "cleartext", "no_middleware"),
        ("gevent", "flask", "tls", "middleware"),
    ],
    ids="-".join,
)
def connection_factory(request, tmp_path):
    """Return a context manager factory that deploys the documented app in `tmp_path`.

    `request.param` selects the server, framework, transport and middleware. The context manager yields an Http2Client
    and the master process.
    """
    server, framework, transport, middleware = request.param
    source = load_documented_app(framework)
    if middleware == "no_middleware":
        source += "\napp = app.app\n"
    options = "--http-protocols h2,h1 --http2-cleartext prior-knowledge"
    tls_context = None
    if transport == "tls":
        authority = trustme.CA()
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
        tls_context = ssl.create_default_context()
        authority.configure_trust(tls_context)
        options = "--http-protocols h2,h1 --certfile server.pem"

    @contextmanager
    def open_connection(upstream):
        with deploy_app(tmp_path, source, upstream, server, f"{options} --keep-alive 30") as (port, master):
            with closing(Http2Client(port, tls_context)) as client:
                yield client, master
            # The gevent worker logs a failed TLS handshake for the probe that waits for its port.
            assert master.read_log().count("Traceback") == master.read_log().count("failed with SSLEOFError")

    return open_connection


def start_relay(client):
    """Send `POST /ask` with `client`, and return the response after its first content event has arrived."""
    response = client.queue_request("POST", "/ask", {"prompt": "hi"})
    client.receive_until(lambda: b"event: content" in response.body)
    return response


def test_http2_relay_on_client_abort_cancels_only_own_call(serve, connection_factory):
    upstream = serve(Reply("a", Stall()))
    with connection_factory(upstream) as (client, _):
        responses = [start_relay(client) for _ in range(4)]
        for index in (1, 0):  # only the relay at index 0 runs on a gunicorn thread
            client.reset_stream(responses[index])
            assert upstream.requests[index].client_left.wait(TEST_TIMEOUT)
        assert not any(request.client_left.is_set() for request in upstream.requests[2:])
        client.close()
        assert all(request.client_left.wait(TEST_TIMEOUT) for request in upstream.requests[2:])


def test_http2_stop_request_on_same_connection_cancels_call(serve, connection_factory):
    upstream = serve(Reply("a", Stall()))
    with connection_factory(upstream) as (client, _):
        for index in range(3):
            path = "/streams/" + client.post_json("/streams", {"prompt": "hi"})["id"]
            upstream_request = upstream.wait_for_request(index + 1)
            response = client.queue_request("GET", path)
            if index > 0:  # with index 0, both requests arrive in one read
                client.receive_until(lambda response=response: b"event: content" in response.body)
            assert client.post_json(f"{path}/stop") == {"stopped": True}
            client.receive_until(lambda response=response: response.is_complete)
            assert response.parse_events()[-1].event == "cancelled"
            assert upstream_request.client_left.wait(TEST_TIMEOUT)


def test_concurrent_http2_relays_with_large_bodies_deliver_complete_content(serve, connection_factory):
    resume_event = threading.Event()

    def build_reply(request):
        prompt = request.json["messages"][0]["content"]
        return Reply("*", Wait(resume_event), Raw(encode_chunk(prompt[0] * 1000), times=200), str(len(prompt)))

    with connection_factory(serve(build_reply)) as (client, _):
        responses = [client.queue_request("POST", "/ask", {"prompt": letter * 150_000}) for letter in "abcde"]
        client.receive_until(lambda: all(b"event: content" in response.body for response in responses))
        resume_event.set()
        client.receive_until(lambda: all(response.is_complete for response in responses))
    for letter, response in zip("abcde", responses, strict=True):
        assert join_content(response.parse_events()) == f"*{letter * 200_000}150000"
        assert response.parse_events()[-1].event == "done"


def test_http2_relays_during_worker_shutdown_deliver_complete_content(serve, connection_factory):
    resume_events = [threading.Event(), threading.Event()]
    upstream = serve(*(Reply("a", Wait(resume_event), "b") for resume_event in resume_events))
    with connection_factory(upstream) as (client, master):
        responses = [start_relay(client) for _ in resume_events]
        (worker,) = list_workers(master)
        worker.terminate()
        for resume_event, response in zip(resume_events, responses, strict=True):
            resume_event.set()
            client.receive_until(lambda response=response: response.is_complete)
            assert join_content(response.parse_events()) == "ab"
        client.close()
        wait_until(lambda: worker not in list_workers(master))
