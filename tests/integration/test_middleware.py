"""Tests of `RelayMiddleware` with a plain WSGI application, and with clients that disconnect or read slowly."""

import gzip
import http.client
import ssl
import threading
import time
from contextlib import ExitStack, closing, suppress

import pytest
import trustme

from sse_chat import sse
from sse_chat.testing import Raw, Reply, Stall, Wait

from ..support.browser import SSEClient, join_content
from ..support.calls import TEST_TIMEOUT, encode_chunk, wait_until
from ..support.middleware_app import MIDDLEWARE_APP_SOURCE, is_healthy, read_response_head, send_raw_request
from ..support.programs import posix_only
from ..support.web_servers import deploy_app, list_workers

pytestmark = posix_only
MIB = 1024 * 1024
LARGE_REPLY = Reply(Raw(encode_chunk("x" * 1000), times=12_000))
parametrize_server = pytest.mark.parametrize("server", ["sync", "gthread", "uwsgi"])


@parametrize_server
def test_relay_on_client_disconnect_cancels_call_and_closes_descriptors(serve, tmp_path, server):
    upstream = serve(Reply(Stall()))
    with deploy_app(tmp_path, MIDDLEWARE_APP_SOURCE, upstream, server) as (port, master):
        assert is_healthy(port)
        (worker,) = list_workers(master)
        initial_descriptor_count = worker.num_fds()
        for request_count in range(1, 31):
            with send_raw_request(port) as sock:
                request = upstream.wait_for_request(request_count)
                if request_count % 2 == 0:  # every second client disconnects after the response has started
                    assert sock.recv(1)
            assert request.client_left.wait(TEST_TIMEOUT)
        wait_until(lambda: worker.num_fds() <= initial_descriptor_count)
        assert "Traceback" not in master.read_log()


@parametrize_server
@pytest.mark.parametrize("http_version", ["1.0", "1.1"])
def test_detached_relay_with_inner_middleware_sends_its_headers_and_complete_body(
    serve, tmp_path, server, http_version
):
    resume_event = threading.Event()
    upstream = serve(Reply("a", Wait(resume_event), "b"))
    stack = "add_relay(add_header_lazily(route_request))"
    with (
        deploy_app(tmp_path, MIDDLEWARE_APP_SOURCE, upstream, server, STACK=stack) as (port, _),
        send_raw_request(port, "/", http_version) as sock,
    ):
        response = read_response_head(sock)
        assert is_healthy(port)
        assert response.getheader("X-Inner") == "1"
        assert response.getheader("Connection") == "close"
        resume_event.set()
        events = list(sse.decode([response.read()]))
        assert join_content(events) == "ab"
        assert events[-1].event == "done"
        assert sock.recv(1) == b""


@pytest.mark.parametrize(
    "stack",
    [
        "buffer_body(add_relay(route_request))",
        "compress_body(add_relay(route_request))",
        "add_relay(compress_body(route_request))",
    ],
)
@parametrize_server
def test_relay_with_body_transforming_middleware_sends_complete_body(serve, tmp_path, server, stack):
    # The body must pass through the other middleware, so the relay has to stay on the server thread.
    upstream = serve(Reply("a", "b", interval=0.05))
    with deploy_app(tmp_path, MIDDLEWARE_APP_SOURCE, upstream, server, STACK=stack) as (port, _):
        for _ in range(2):
            with SSEClient(port).send_request("GET", "/") as response:
                body = response.read()
            if "compress_body" in stack:
                body = gzip.decompress(body)
            events = list(sse.decode([body]))
            assert join_content(events) == "ab"
            assert events[-1].event == "done"


def test_relay_on_tls_server_sends_content(serve, tmp_path):
    # The server encrypts the body, so the relay has to stay on the server thread.
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    tls_context = ssl.create_default_context()
    authority.configure_trust(tls_context)
    with deploy_app(tmp_path, MIDDLEWARE_APP_SOURCE, serve("a"), options="--certfile server.pem") as (port, _):
        connection = http.client.HTTPSConnection("127.0.0.1", port, context=tls_context, timeout=TEST_TIMEOUT)
        with closing(connection):
            connection.request("GET", "/")
            assert join_content(sse.decode([connection.getresponse().read()])) == "a"


def test_relay_with_unread_request_body_on_reused_connection_sends_content(serve, tmp_path):
    upstream = serve(Reply("a", "b", interval=0.05))
    requests = [("GET", "/health", None), ("HEAD", "/", None), ("POST", "/", b"x" * 500_000)]
    with deploy_app(tmp_path, MIDDLEWARE_APP_SOURCE, upstream, "gthread") as (port, _):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=TEST_TIMEOUT)
        with closing(connection):
            for method, path, request_body in requests:
                connection.request(method, path, request_body)
                response_body = connection.getresponse().read()
        assert join_content(sse.decode([response_body])) == "ab"


def test_middleware_with_generator_view_sends_stream_and_resumes_view(serve, tmp_path):
    with deploy_app(tmp_path, MIDDLEWARE_APP_SOURCE, serve(Reply("a", "b", interval=0.1))) as (port, master):
        with SSEClient(port).send_request("GET", "/save") as response:
            assert join_content(response.events) == "ab"
        wait_until(lambda: "saved ab" in master.read_log())


@parametrize_server
def test_middleware_with_view_output_after_relay_preserves_event_order(serve, tmp_path, server):
    upstream = serve(Reply("a", "b", interval=0.1), "c")
    with (
        deploy_app(tmp_path, MIDDLEWARE_APP_SOURCE, upstream, server) as (port, _),
        send_raw_request(port, "/two-responses") as sock,
    ):
        events = list(sse.decode([read_response_head(sock).read()]))
    assert [event.event for event in events] == ["content", "content", "done", "between", "content", "done"]


def test_middleware_with_view_exception_after_relay_truncates_body(serve, tmp_path):
    with (
        deploy_app(tmp_path, MIDDLEWARE_APP_SOURCE, serve("a")) as (port, _),
        send_raw_request(port, "/two-responses?raise") as sock,
    ):
        with pytest.raises(http.client.IncompleteRead) as raised:
            read_response_head(sock).read()
        assert join_content(sse.decode([raised.value.partial])) == "a"


def test_middleware_on_client_disconnect_closes_view_before_second_response(serve, tmp_path):
    upstream = serve(Reply(Stall()))
    with deploy_app(tmp_path, MIDDLEWARE_APP_SOURCE, upstream) as (port, master):
        with send_raw_request(port, "/two-responses") as sock:
            assert sock.recv(1)
            assert upstream.wait_for_request()
        wait_until(lambda: "view exited" in master.read_log())
        assert is_healthy(port)
        assert len(upstream.requests) == 1


def test_relay_with_head_request_does_not_block_server_thread(serve, tmp_path):
    with (
        deploy_app(tmp_path, MIDDLEWARE_APP_SOURCE, serve(Reply(Stall()))) as (port, _),
        SSEClient(port).send_request("HEAD", "/django-style"),
    ):
        assert is_healthy(port)


def test_detached_relay_with_idle_stream_sends_heartbeats(serve, tmp_path):
    with (
        deploy_app(tmp_path, MIDDLEWARE_APP_SOURCE, serve(Reply(Stall()))) as (port, _),
        send_raw_request(port, "/heartbeat") as sock,
    ):
        response = read_response_head(sock)
        assert b"".join(response.readline() for _ in range(8)).count(b": heartbeat") == 3


@pytest.mark.parametrize("path", ["/", "/hub"])
def test_relay_with_blocked_client_sends_complete_body_without_blocking_other_clients(serve, tmp_path, path):
    upstream = serve(LARGE_REPLY, "other")
    with deploy_app(tmp_path, MIDDLEWARE_APP_SOURCE, upstream) as (port, _), send_raw_request(port, path) as sock:
        upstream.wait_for_request()
        for _ in range(20):
            with SSEClient(port).send_request("GET", path) as response:
                assert join_content(response.events) == "other"
        events = list(sse.decode([read_response_head(sock).read()]))
        assert len(join_content(events)) == 12_000_000
        assert events[-1].event == "done"


def test_relay_with_slow_client_does_not_trigger_stall_timeout(serve, tmp_path):
    with (
        deploy_app(tmp_path, MIDDLEWARE_APP_SOURCE, serve(LARGE_REPLY), STALL="1") as (port, _),
        send_raw_request(port) as sock,
    ):
        response = read_response_head(sock)
        chunks = []
        # At this read rate, the kernel does not report the server's socket as writable within `stall` (1 s).
        for _ in range(40):
            chunks.append(response.read(30_000))
            time.sleep(0.1)
        chunks.append(response.read())
        assert len(join_content(sse.decode(chunks))) == 12_000_000


def test_relay_with_stalled_client_bounds_memory_and_closes_connection(serve, tmp_path):
    upstream = serve("warm-up", Reply(Raw(encode_chunk("x" * 1000), times=60_000)))
    with deploy_app(tmp_path, MIDDLEWARE_APP_SOURCE, upstream, STALL="0.5") as (port, master), ExitStack() as stack:
        with SSEClient(port).send_request("GET", "/") as response:
            response.read()
        (worker,) = list_workers(master)
        initial_rss = worker.memory_info().rss
        peak_rss = 0
        stalled_sockets = [stack.enter_context(send_raw_request(port)) for _ in range(4)]
        upstream.wait_for_request(5)
        while not all(request.client_left.wait(0.02) for request in upstream.requests[1:]):
            peak_rss = max(peak_rss, worker.memory_info().rss)
        assert peak_rss - initial_rss < 80 * MIB  # each of the 4 responses is 60 MB

        received_bytes = b""
        with suppress(ConnectionResetError):
            while chunk := stalled_sockets[0].recv(MIB):
                received_bytes += chunk
        assert b"event: done" not in received_bytes
