"""Tests of idle HTTP connections: reuse, expiry and the process-wide limit."""

import threading

import pytest

from sse_chat._http import idle_connections
from sse_chat.providers import OpenAICompatible
from sse_chat.testing import Reply

from ...support.calls import NO_RETRY, STOP_EVENTS, TEST_TIMEOUT, encode_chunk
from ...support.network import TcpServer
from ...support.programs import posix_only, run_python

BODY = (encode_chunk("a") + STOP_EVENTS).encode()
CONTENT_LENGTH_RESPONSE = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(BODY), BODY)
CHUNKED_RESPONSE = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" % (len(BODY), BODY)


def start_keep_alive_server(response, disconnect_event):
    """Start a server that sends `response` for each request, and sets `disconnect_event` when a client disconnects."""

    def handle_connection(sock):
        while sock.recv(65536):
            sock.sendall(response)
        disconnect_event.set()

    return TcpServer(handle_connection)


@pytest.mark.parametrize("response", [CONTENT_LENGTH_RESPONSE, CHUNKED_RESPONSE], ids=["content-length", "chunked"])
def test_connection_with_excess_data_after_response_is_closed(response):
    disconnect_event = threading.Event()
    with start_keep_alive_server(response + b"HTTP/1.1 200", disconnect_event) as server:
        provider = OpenAICompatible("m", base_url=f"http://127.0.0.1:{server.port}", retry=NO_RETRY)
        assert provider.chat("hi").content == "a"
        assert disconnect_event.wait(TEST_TIMEOUT)


def test_idle_connection_without_further_calls_is_closed_after_timeout(monkeypatch):
    monkeypatch.setattr(idle_connections, "IDLE_TIMEOUT_SECONDS", 0.05)
    disconnect_event = threading.Event()
    with start_keep_alive_server(CONTENT_LENGTH_RESPONSE, disconnect_event) as server:
        provider = OpenAICompatible("m", base_url=f"http://127.0.0.1:{server.port}", retry=NO_RETRY)
        assert provider.chat("hi").content == "a"
        assert disconnect_event.wait(TEST_TIMEOUT)
        assert provider.chat("hi").content == "a"


@posix_only
def test_idle_connection_count_with_multiple_providers_is_limited_per_process(serve):
    request_barrier = threading.Barrier(60)

    def wait_for_concurrent_requests(request):
        request_barrier.wait(TEST_TIMEOUT)
        return Reply("a")

    server = serve(wait_for_concurrent_requests)
    script = """
        import resource
        import sys

        import psutil

        from sse_chat.providers import OpenAICompatible

        resource.setrlimit(resource.RLIMIT_NOFILE, (160, 160))
        providers = [OpenAICompatible(f"m{index}", base_url=sys.argv[1]) for index in range(5)]
        for provider in providers:
            handles = [provider.stream_chat("hi") for _ in range(60)]
            assert {handle.result().content for handle in handles} == {"a"}
        print(len(psutil.Process().net_connections()))
    """
    assert run_python(script, server.url) == "20"
