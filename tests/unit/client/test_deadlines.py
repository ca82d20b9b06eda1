"""Tests of the five deadlines of `Timeouts`, for which only model output counts as progress."""

import socket
import threading
import time

import pytest

from sse_chat import DeadlineError, Router, StreamAsyncExecutor, Timeouts
from sse_chat.providers import OpenAICompatible
from sse_chat.testing import Pause, Raw, Reply, Stall, Thinking, Tool, Wait

from ...support.calls import (
    FAST_RETRY,
    NO_RETRY,
    STOP_EVENTS,
    TEST_TIMEOUT,
    RecordingCallback,
    build_raw_reply,
    capture_result,
    encode_chunk,
    run_stream,
)
from ...support.network import TcpServer, UnresponsiveServer, reserve_unresponsive_port
from ...support.programs import linux_only

EMPTY_CHUNKS = [Raw(encode_chunk("", role="assistant")), Pause(0.01)] * 2000


def create_slow_callback(resume_event):
    """Return a callback whose first invocation blocks for 0.6 s and then sets `resume_event`."""

    def block_first_invocation(value):
        if not resume_event.is_set():
            time.sleep(0.6)
            resume_event.set()

    return block_first_invocation


@pytest.mark.parametrize(
    "stall_steps", [[Stall()], [Stall(heartbeat=0.01)], EMPTY_CHUNKS], ids=["no data", "heartbeats", "empty chunks"]
)
@pytest.mark.parametrize(("phase", "initial_content"), [("first_token", ""), ("idle", "a"), ("total", "a")])
def test_stream_on_expired_deadline_reports_phase_and_closes_socket(serve, stall_steps, phase, initial_content):
    server = serve(Reply(*initial_content, *stall_steps))
    recorder = RecordingCallback()
    result, error = run_stream(server.provider(), recorder, timeouts=Timeouts(**{phase: 0.3}))
    assert type(error) is DeadlineError
    assert error.phase == phase
    assert result.content == initial_content
    assert recorder.terminal_event_type == "error"
    assert server.wait_for_request().client_left.wait(TEST_TIMEOUT)
    assert len(server.requests) == 1


def test_chat_with_stalled_response_triggers_first_token_timeout(serve):
    provider = serve(Reply(Stall(heartbeat=0.01))).provider(timeouts=Timeouts(first_token=0.1))
    _, error = capture_result(lambda: provider.chat("hi"))
    assert error.phase == "first_token"


def test_stream_with_stalled_tls_handshake_triggers_connect_timeout():
    with UnresponsiveServer() as server:
        provider = OpenAICompatible("m", base_url=f"https://127.0.0.1:{server.port}", retry=NO_RETRY)
        _, error = run_stream(provider, timeouts=Timeouts(connect=0.1))
        assert error.phase == "connect"
        server.may_drain.set()


@linux_only
def test_connect_with_unresponsive_first_address_tries_next_address_before_timeout(serve, monkeypatch):
    server = serve("a")
    with reserve_unresponsive_port() as unresponsive_port:
        addresses = [
            (socket.AF_INET, socket.SOCK_STREAM, 0, "", ("127.0.0.1", port))
            for port in (unresponsive_port, server.port)
        ]
        with monkeypatch.context() as patch:
            patch.setattr(socket, "getaddrinfo", lambda *arguments, **options: addresses)
            assert server.provider(retry=NO_RETRY, timeouts=Timeouts(connect=1)).chat("hi").content == "a"


def test_stream_with_output_after_finish_reason_enforces_idle_timeout(serve):
    server = serve(build_raw_reply(encode_chunk("a", "stop") + encode_chunk("b", "stop"), Stall()))
    result, error = run_stream(server.provider(timeouts=Timeouts(idle=0.2)))
    assert result.content == "ab"
    assert error.phase == "idle"


def test_stream_with_slow_headers_triggers_first_token_timeout():
    def send_headers_slowly(sock):
        sock.sendall(b"HTTP/1.1 200 OK\r\nX-Slow: ")
        for _ in range(6000):
            sock.sendall(b"x")
            time.sleep(0.01)

    with TcpServer(send_headers_slowly) as server:
        provider = OpenAICompatible("m", base_url=f"http://127.0.0.1:{server.port}", timeouts=Timeouts(first_token=0.2))
        _, error = run_stream(provider)
        assert error.phase == "first_token"


def test_queue_timeout_without_idle_worker_ends_call(serve):
    with serve(Reply(Stall())).provider(executor=StreamAsyncExecutor(1, 1)) as provider:
        provider.stream_chat("hi")
        result, error = run_stream(provider, timeouts=Timeouts(queue=0.05))
        assert error.phase == "queue"
        assert error.attempts == 0
        assert result.stats.queued >= 0.05


@pytest.mark.parametrize(
    "steps", [[Thinking("t")] * 15, [Tool("f", {"a": "123456789"}, fragment=1)]], ids=["thinking", "tool"]
)
def test_stream_with_only_non_content_deltas_does_not_time_out(serve, steps):
    provider = serve(Reply(*steps, interval=0.05)).provider(timeouts=Timeouts(first_token=0.5, idle=0.5))
    _, error = run_stream(provider)
    assert error is None


def test_stream_with_slow_content_callback_does_not_trigger_idle_timeout(serve):
    resume_event = threading.Event()
    provider = serve(Reply("a", Wait(resume_event), "b")).provider(timeouts=Timeouts(first_token=0.4, idle=0.4))
    result, error = run_stream(provider, create_slow_callback(resume_event))
    assert error is None
    assert result.content == "ab"


def test_stream_with_slow_chunk_callback_does_not_trigger_first_token_timeout(serve):
    resume_event = threading.Event()
    recorder = RecordingCallback()
    recorder.on_chunk = create_slow_callback(resume_event)
    server = serve(Reply(Raw(encode_chunk("")), Wait(resume_event), Pause(0.05), "a"))
    _, error = run_stream(server.provider(timeouts=Timeouts(first_token=0.4)), recorder)
    assert error is None


@pytest.mark.parametrize(("is_routed", "expected_phases"), [(False, ["connect"] * 3), (True, ["connect", None])])
def test_client_after_connect_timeout_starts_another_attempt(serve, is_routed, expected_phases):
    with UnresponsiveServer() as server:
        provider = OpenAICompatible("m", base_url=f"https://127.0.0.1:{server.port}", retry=FAST_RETRY)
        client = Router([provider, serve("b").provider()]) if is_routed else provider
        result, _ = run_stream(client, timeouts=Timeouts(connect=0.2))
        server.may_drain.set()
    phases = [attempt.error.phase if attempt.error else None for attempt in result.stats.attempts]
    assert phases == expected_phases


@pytest.mark.parametrize("is_routed", [False, True])
def test_client_with_restartable_consumer_starts_another_attempt_after_idle_timeout(serve, is_routed):
    server = serve(Reply("old", Stall()), "new")
    if is_routed:
        client = Router([server.provider(retry=NO_RETRY), server.provider()])
    else:
        client = server.provider(retry=FAST_RETRY)
    result, _ = run_stream(client, RecordingCallback(restart=True), timeouts=Timeouts(idle=0.1))
    assert result.content == "new"


@pytest.fixture
def blocked_dns_lookups(monkeypatch):
    """Use `monkeypatch` to block each `getaddrinfo` call until teardown. Yield the list of requested host names."""
    original_getaddrinfo = socket.getaddrinfo
    teardown_event = threading.Event()
    requested_hosts = []

    def resolve_after_teardown(host, *arguments, **options):
        requested_hosts.append(host)
        teardown_event.wait(TEST_TIMEOUT * 3)
        return original_getaddrinfo("127.0.0.1", *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_after_teardown)
    yield requested_hosts
    teardown_event.set()


def test_call_during_blocked_dns_lookup_is_interruptible(serve, blocked_dns_lookups):
    server = serve()
    provider = server.provider(base_url=server.url.replace("127.0.0.1", "localhost"), retry=NO_RETRY)
    handles = [provider.stream_chat("hi", timeouts=Timeouts(connect=None)) for _ in range(40)]
    _, error = capture_result(lambda: provider.chat("hi", timeouts=Timeouts(connect=0.1)))
    assert error.phase == "connect"
    for handle in handles:
        assert handle.cancel()
        assert handle.wait(TEST_TIMEOUT)
    assert 0 < len(blocked_dns_lookups) < 20


def test_stream_on_dns_lookup_failure_raises_network_error(monkeypatch):
    def raise_lookup_error(*arguments, **options):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", raise_lookup_error)
    _, error = run_stream(OpenAICompatible("m", base_url="http://localhost:1", retry=NO_RETRY))
    assert error.summary == "NetworkError"
    assert "not known" in str(error)


def test_first_token_timeout_for_queued_call_excludes_queue_time(serve):
    provider = serve(Reply(Pause(0.6), "a"), "b").provider(executor=StreamAsyncExecutor(1, 1))
    provider.stream_chat("hi")
    result, error = run_stream(provider, timeouts=Timeouts(first_token=0.5))
    assert error is None
    assert result.stats.queued > 0.5
    assert result.stats.first_token < 0.5


@pytest.mark.parametrize(
    "terminal_events", [encode_chunk(finish_reason="stop"), STOP_EVENTS], ids=["finish reason", "end marker"]
)
def test_stream_with_stall_after_terminal_event_completes_and_closes_socket(serve, terminal_events):
    server = serve(build_raw_reply(encode_chunk("a") + terminal_events, Stall(heartbeat=0.01)))
    assert server.provider().stream_chat("hi").result(TEST_TIMEOUT).content == "a"
    assert server.requests[0].client_left.wait(TEST_TIMEOUT)


def test_stream_with_stalled_error_body_raises_api_error_with_status_and_partial_body(serve):
    _, error = run_stream(serve(build_raw_reply("denied", Stall(), status=401)).provider())
    assert error.status == 401
    assert "denied" in str(error)
