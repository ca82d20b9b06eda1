"""Tests of cancellation in each phase of a call, which must produce exactly one terminal event."""

import gc
import ssl
import threading
from contextlib import ExitStack

import psutil
import pytest

from sse_chat import RetryPolicy, StreamAsyncExecutor, StreamCancelled, Timeouts
from sse_chat.providers import OpenAICompatible
from sse_chat.testing import Raw, Reply, Stall, Tool, Wait
from sse_chat.testing._certificates import create_server_ssl_context

from ...support.calls import NO_RETRY, TEST_TIMEOUT, RecordingCallback, encode_chunk, wait_until
from ...support.network import Proxy, UnresponsiveServer, reserve_unresponsive_port
from ...support.programs import linux_only

NO_TIMEOUTS = Timeouts(queue=None, connect=None, first_token=None, idle=None, total=None)
STALLED_RESPONSES = [
    pytest.param([Stall()], "", id="before headers"),
    pytest.param([Raw(""), Stall(heartbeat=0.01)], "", id="before first token"),
    pytest.param(["a", Stall()], "a", id="after first token"),
    pytest.param(["a", Raw('data: {"cho'), Stall()], "a", id="incomplete line"),
    pytest.param([Raw(encode_chunk("a", "stop")), Stall(heartbeat=0.01)], "a", id="after finish reason"),
]


def assert_cancel_succeeds(handle, recorder, expected_content=""):
    """Cancel `handle`, and assert that `recorder` receives a cancel event with `expected_content` on another thread."""
    assert handle.cancel()
    assert handle.cancel()  # cancel() is idempotent
    assert handle.cancelled()
    with pytest.raises(StreamCancelled) as raised:
        handle.result(TEST_TIMEOUT)
    assert recorder.terminal_event_type == "cancel"
    assert threading.current_thread() not in recorder.threads
    assert raised.value.partial.content == expected_content
    assert recorder.get_values("cancel")[0].content == expected_content


@pytest.fixture(params=["http", "tls", "proxy", "tunnel", "tunnel inside tls"])
def endpoint_factory(request, serve, tmp_path):
    """Yield a function that starts a server with `serve`, and returns the server and a provider that connects to it.

    `request.param` selects whether the connection uses TLS and a proxy. The certificate of a TLS proxy is written to
    `tmp_path`.
    """
    route = request.param
    with ExitStack() as stack:

        def create_endpoint(*replies):
            server = serve(*replies, tls=route not in ("http", "proxy"))
            if route in ("http", "tls"):
                return server, server.provider(timeouts=NO_TIMEOUTS)
            client_ssl_context = ssl.create_default_context(cafile=server.ca_file)
            proxy_ssl_context = None
            if route == "tunnel inside tls":
                proxy_ssl_context = create_server_ssl_context(tmp_path / "proxy.pem")
                client_ssl_context.load_verify_locations(tmp_path / "proxy.pem")
            proxy = stack.enter_context(Proxy(server.port, proxy_ssl_context))
            return server, server.provider(timeouts=NO_TIMEOUTS, proxies={"all": proxy.url}, verify=client_ssl_context)

        yield create_endpoint


@pytest.mark.parametrize(("steps", "expected_content"), STALLED_RESPONSES)
def test_cancel_during_response_closes_socket_and_next_call_succeeds(endpoint_factory, steps, expected_content):
    server, provider = endpoint_factory(Reply(*steps), "next")
    recorder = RecordingCallback()
    handle = provider.stream_chat("hi", recorder)
    request = server.wait_for_request()
    if expected_content:
        assert recorder.first_content_received.wait(TEST_TIMEOUT)
    assert_cancel_succeeds(handle, recorder, expected_content)
    assert request.client_left.wait(TEST_TIMEOUT)
    assert provider.stream_chat("hi").result(TEST_TIMEOUT).content == "next"


def test_cancel_after_completion_does_not_close_reused_connection(endpoint_factory):
    resume_event = threading.Event()
    server, provider = endpoint_factory("first", Reply("a", Wait(resume_event), "b"))
    first_handle = provider.stream_chat("hi")
    first_handle.result(TEST_TIMEOUT)
    recorder = RecordingCallback()
    second_handle = provider.stream_chat("hi", recorder)
    assert recorder.first_content_received.wait(TEST_TIMEOUT)
    assert not first_handle.cancel()
    assert not first_handle.cancelled()
    resume_event.set()
    assert second_handle.result(TEST_TIMEOUT).content == "ab"
    assert [request.connection for request in server.requests] == [1, 1]


@pytest.mark.parametrize("initial_content", ["", "a"])
def test_cancel_over_tls_does_not_affect_next_stream_on_same_worker(serve, initial_content):
    executor = StreamAsyncExecutor(1)
    recorder = RecordingCallback()
    stalled_server = serve(Reply(*initial_content, Stall()), tls=True)
    healthy_provider = serve(Reply("a", "b", interval=0.02), tls=True).provider(executor=executor, retry=NO_RETRY)
    healthy_provider.stream_chat("hi").result(TEST_TIMEOUT)
    handle = stalled_server.provider(executor=executor).stream_chat("hi", recorder)
    if initial_content:
        assert recorder.first_content_received.wait(TEST_TIMEOUT)
    else:
        assert stalled_server.wait_for_request()
    assert_cancel_succeeds(handle, recorder, initial_content)
    assert healthy_provider.stream_chat("hi").result(TEST_TIMEOUT).content == "ab"


@pytest.mark.parametrize("phase", ["handshake", "tunnel", "sending"])
def test_cancel_before_request_is_sent_closes_socket(phase):
    with UnresponsiveServer() as server:
        scheme = "http" if phase == "sending" else "https"
        base_url = f"{scheme}://127.0.0.1:{server.port}/v1"
        proxies = {"https": f"http://127.0.0.1:{server.port}"} if phase == "tunnel" else {}
        provider = OpenAICompatible("m", base_url=base_url, proxies=proxies, timeouts=NO_TIMEOUTS)
        recorder = RecordingCallback()
        prompt = "x" * 30_000_000 if phase == "sending" else "hi"
        handle = provider.stream_chat(prompt, recorder)
        assert server.data_received.wait(TEST_TIMEOUT)
        assert_cancel_succeeds(handle, recorder)
        server.may_drain.set()
        assert server.client_disconnected.wait(TEST_TIMEOUT)


@linux_only
def test_cancel_during_connect_ends_call():
    def is_connecting():
        return any(connection.status == psutil.CONN_SYN_SENT for connection in psutil.Process().net_connections())

    with reserve_unresponsive_port() as port:
        provider = OpenAICompatible("m", base_url=f"http://127.0.0.1:{port}", timeouts=NO_TIMEOUTS)
        recorder = RecordingCallback()
        handle = provider.stream_chat("hi", recorder)
        wait_until(is_connecting)
        assert_cancel_succeeds(handle, recorder)


def test_cancel_during_backoff_prevents_retry(serve):
    server = serve(Reply.error(503))
    recorder = RecordingCallback()
    handle = server.provider(retry=RetryPolicy(backoff=60, max_backoff=60)).stream_chat("hi", recorder)
    wait_until(lambda: "retry" in recorder.event_types)
    assert_cancel_succeeds(handle, recorder)
    assert len(server.requests) == 1


def test_cancel_without_idle_worker_ends_queued_call(serve):
    server = serve(Reply(Stall()))
    recorder = RecordingCallback()
    with server.provider(executor=StreamAsyncExecutor(1, 1)) as provider:
        provider.stream_chat("hi")
        server.wait_for_request()
        queued_handle = provider.stream_chat("hi", recorder)
        assert_cancel_succeeds(queued_handle, recorder)
        assert provider.executor.stats().queued == 0
        assert len(server.requests) == 1


def test_cancel_from_callback_stops_content_deltas(serve):
    resume_event = threading.Event()
    deltas = []

    def record_event_and_cancel_call(text):
        deltas.append(text)
        handle.cancel()

    provider = serve(Reply(Wait(resume_event), Raw(encode_chunk("a") * 100))).provider()
    handle = provider.stream_chat("hi", record_event_and_cancel_call)
    resume_event.set()
    with pytest.raises(StreamCancelled) as raised:
        handle.result(TEST_TIMEOUT)
    assert deltas == ["a"]
    assert raised.value.partial.content == "a"


@pytest.mark.parametrize(
    ("method_name", "steps"),
    [
        ("on_thinking", [Raw(encode_chunk(reasoning_content="t") * 50)]),
        ("on_tool_call", [Tool("f"), Tool("g"), Tool("h")]),
    ],
)
def test_cancel_from_callback_stops_thinking_and_tool_call_events(serve, method_name, steps):
    resume_event = threading.Event()
    received_values = []

    def record_event_and_cancel_call(value):
        received_values.append(value)
        handle.cancel()

    recorder = RecordingCallback()
    setattr(recorder, method_name, record_event_and_cancel_call)
    handle = serve(Reply(Wait(resume_event), *steps)).provider().stream_chat("hi", recorder)
    resume_event.set()
    assert handle.wait(TEST_TIMEOUT)
    assert len(received_values) == 1
    assert recorder.terminal_event_type == "cancel"


@pytest.mark.parametrize("trigger", ["context exit", "reference deletion", "provider close"])
def test_unfinished_stream_on_cleanup_closes_socket(serve, trigger):
    server = serve(Reply("a", Stall()))
    provider = server.provider()
    stream = provider.stream("hi")
    assert next(stream) == "a"
    if trigger == "context exit":
        with stream:
            pass
    elif trigger == "reference deletion":
        gc.disable()  # reference counting alone must cancel the stream
        del stream
        gc.enable()
    else:
        provider.close()
    assert server.requests[0].client_left.wait(TEST_TIMEOUT)


def test_provider_close_during_blocked_chat_cancels_call(serve):
    server = serve(Reply(Stall()))
    provider = server.provider()

    def close_provider_after_request():
        server.wait_for_request()
        provider.close()

    threading.Thread(target=close_provider_after_request).start()
    with pytest.raises(StreamCancelled):
        provider.chat("hi")
