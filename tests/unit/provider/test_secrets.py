"""Tests of API key redaction in errors, logs and stack frames, and of protection against key leaks to other hosts."""

import json
import logging
import signal
import socket
import threading
import traceback

import pytest
from sentry_sdk.utils import current_stacktrace, event_from_exception

from sse_chat import ChatError, ChatRequest, NetworkError, Router, Timeouts, providers
from sse_chat.testing import Cut, Raw, Reply, Stall
from sse_chat.wsgi import SSEResponse

from ...support.calls import (
    DONE_EVENT,
    FAST_RETRY,
    NO_RETRY,
    build_raw_reply,
    capture_result,
    encode_chunk,
    encode_event,
    run_stream,
)
from ...support.network import Proxy, TcpServer, reserve_closed_url
from ...support.programs import posix_only

KEY_PREFIX = "sk-planted"  # assertions search for the prefix, so they also detect an escaped or truncated key
API_KEY = f"{KEY_PREFIX}/0123456789abcdef"
ERROR_WITH_KEY = {"error": {"message": f"Bad key {API_KEY}", "code": API_KEY}, "request_id": API_KEY}
KEY_ECHO_REPLIES = {
    "error body": build_raw_reply(json.dumps(ERROR_WITH_KEY), status=401),
    "escaped error body": build_raw_reply(json.dumps(ERROR_WITH_KEY).replace("/", "\\/"), status=500),
    "response headers": build_raw_reply("", status=503, headers={"X-Request-Id": API_KEY, "Content-Type": API_KEY}),
    "redirect URL": build_raw_reply("", status=302, headers={"Location": f"/login?key={API_KEY.replace('/', '%2F')}"}),
    "error event": build_raw_reply(encode_chunk("a") + encode_event(ERROR_WITH_KEY)),
    "HTML body": build_raw_reply(f"<html>{API_KEY}</html>", headers={"Content-Type": API_KEY}),
    "corrupt chunk": build_raw_reply(encode_chunk("a") + f'data: {{"key":"{API_KEY}\n\n' + DONE_EVENT),
    "chunk fields": build_raw_reply(encode_event({"choices": [], "debug": API_KEY, "model": API_KEY})),
    "content encoding": build_raw_reply("x", headers={"Content-Encoding": "0123456789" + API_KEY}),
    "finish reason": build_raw_reply(encode_chunk("a", API_KEY) + encode_event(ERROR_WITH_KEY)),
    **{
        f"spanning truncation offset {offset}": build_raw_reply("x" * (offset - 20) + API_KEY, status=400)
        for offset in (1000, 4000, 32768, 65536)
    },
    "timeout without echo": Reply(Raw(""), Stall()),
}


def collect_observable_output(client, caplog):
    """Make failing calls on `client`, and return all reprs, results, errors, SSE output and `caplog.text` as text."""
    caplog.set_level(logging.DEBUG)
    outputs = [repr(client), repr(vars(client)), b"".join(SSEResponse(client.stream("hi")))]
    for result, call_error in (run_stream(client), capture_result(lambda: client.chat("hi"))):
        assert call_error is not None
        for error in (call_error, *getattr(call_error, "errors", ())):
            outputs += [traceback.format_exception(error), repr(error), vars(error)]
        outputs += [result, result.headers, result.stats, result.stats.last_event, result.message]
    return str([outputs, caplog.text])


@pytest.mark.parametrize("reply", KEY_ECHO_REPLIES.values(), ids=KEY_ECHO_REPLIES)
@pytest.mark.parametrize(
    "credential_options",
    [{"api_key": API_KEY}, {"api_key": lambda: API_KEY}, {"headers": {"X-Gateway-Token": API_KEY}}],
    ids=["string key", "callable key", "header"],
)
def test_client_with_key_echoed_by_server_redacts_key_from_all_output(serve, caplog, reply, credential_options):
    call_records = []
    provider = serve(reply).provider(
        retry=FAST_RETRY, timeouts=Timeouts(first_token=0.1), observers=[call_records.append], **credential_options
    )
    assert KEY_PREFIX not in collect_observable_output(provider, caplog)
    assert KEY_PREFIX not in collect_observable_output(Router([provider]), caplog)
    assert KEY_PREFIX not in str(call_records)


@pytest.mark.parametrize(
    "response", [f"{API_KEY}\r\n", f"HTTP/1.1 401 No\r\nbad line {API_KEY}\r\n\r\n"], ids=["status line", "header line"]
)
def test_client_with_key_in_malformed_http_response_redacts_key_from_all_output(caplog, response):
    def handle_connection(sock):
        sock.recv(65536)
        sock.sendall(response.encode())

    with TcpServer(handle_connection) as server:
        base_url = f"http://127.0.0.1:{server.port}"
        provider = providers.OpenAICompatible("m", base_url=base_url, api_key=API_KEY, retry=NO_RETRY)
        assert KEY_PREFIX not in collect_observable_output(provider, caplog)


def test_client_after_proxy_connection_failure_redacts_proxy_password_from_all_output(caplog):
    with reserve_closed_url() as url:
        proxy_url = url.replace("//", f"//me:{KEY_PREFIX}@").removesuffix("/v1")
        provider = providers.OpenAICompatible("m", base_url=url, proxies={"http": proxy_url}, retry=NO_RETRY)
        output = collect_observable_output(provider, caplog)
    assert "through the proxy" in output
    assert KEY_PREFIX not in output


def test_error_message_with_placeholder_key_is_not_redacted(serve):
    provider = serve(Reply.error(400, "max_tokens exceeded")).provider(api_key="x")
    _, error = run_stream(provider)
    assert "max_tokens exceeded" in str(error)


def test_provider_on_redirect_response_ignores_location_cookies_and_netrc(serve, monkeypatch, tmp_path):
    netrc_path = tmp_path / "netrc"
    netrc_path.write_text("machine 127.0.0.1 login me password other")
    monkeypatch.setenv("NETRC", str(netrc_path))
    redirect_target = serve()
    server = serve(build_raw_reply("", status=307, headers={"Location": redirect_target.url, "Set-Cookie": "a=b"}), "a")
    provider = server.provider()
    _, error = run_stream(provider)
    assert redirect_target.url in str(error)
    assert provider.chat("hi").content == "a"
    assert redirect_target.requests == []
    assert "cookie" not in server.requests[1].headers
    assert server.requests[1].headers["authorization"] == "Bearer sk-fake-key"


def test_compatible_provider_without_api_key_ignores_openai_api_key_variable(serve, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", API_KEY)
    server = serve()
    server.provider(api_key=None).chat("hi")
    assert "authorization" not in server.requests[0].headers


@pytest.mark.parametrize("variable_name", ["REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"])
def test_tls_verification_with_ca_bundle_variable_trusts_that_bundle(serve, monkeypatch, variable_name):
    server = serve("a", tls=True)
    for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE", "SSL_CERT_DIR"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(NetworkError, match="verify="):
        server.provider(verify=True, retry=NO_RETRY).chat("hi")
    assert server.requests == []
    monkeypatch.setenv(variable_name, str(server.ca_file))
    assert server.provider(verify=True).chat("hi").content == "a"


def test_chat_on_certificate_hostname_mismatch_raises_network_error(serve):
    server = serve("a", tls=True)
    with Proxy(server.port) as proxy, pytest.raises(NetworkError, match="mismatch"):
        server.provider(base_url="https://127.0.0.2/v1", proxies=proxy.url, retry=NO_RETRY).chat("hi")


def test_provider_with_http_proxy_variable_uses_proxy_unless_host_is_in_no_proxy(serve, monkeypatch):
    server = serve("a")
    original_getaddrinfo = socket.getaddrinfo

    def resolve_to_loopback(host, *args, **kwargs):
        return original_getaddrinfo("127.0.0.1", *args, **kwargs)

    # The proxy variables do not apply to a loopback host, so the server needs another host name.
    monkeypatch.setattr(socket, "getaddrinfo", resolve_to_loopback)
    url = server.url.replace("127.0.0.1", "model.test")
    with Proxy(server.port) as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url.replace("//", "//me:pw@"))
        server.provider(base_url=url, proxies=None).chat("hi")
        monkeypatch.setenv("NO_PROXY", "model.test")
        server.provider(base_url=url, proxies=None).chat("hi")
    (request_head,) = proxy.request_heads
    assert request_head.startswith(b"POST http://model.test")
    assert b"Basic bWU6cHc=" in request_head
    assert len(server.requests) == 2


def test_connect_request_to_proxy_omits_api_key(serve):
    server = serve("a", tls=True)
    with Proxy(server.port) as proxy:
        server.provider(proxies=proxy.url.replace("//", "//me:pw@")).chat("hi")
    (request_head,) = proxy.request_heads
    assert request_head.startswith(b"CONNECT")
    assert b"Basic bWU6cHc=" in request_head
    assert b"sk-fake" not in request_head


@pytest.mark.parametrize(
    "host", ["127.0.0.1", "127.8.9.1", "127.1", "LocalHost", "localhost.", "m.localhost", "[::1]", "[::ffff:127.0.0.1]"]
)
@pytest.mark.parametrize("proxy_url", ["http://127.0.0.1:1", "socks5://127.0.0.1:1"])
def test_provider_with_loopback_host_bypasses_environment_proxy(monkeypatch, host, proxy_url):
    for variable_name in ("HTTP_PROXY", "ALL_PROXY"):
        monkeypatch.setenv(variable_name, proxy_url)
    assert "proxy" not in repr(providers.OpenAICompatible("m", base_url=f"http://{host}:2"))
    assert "proxy" in repr(providers.OpenAICompatible("m", base_url=f"http://{host}:2", proxies="127.0.0.1:1"))


@pytest.mark.parametrize(
    "provider_options", [{"headers": {"X-Token-Budget": "30"}}, {"headers": {"X-Max-Token": "30"}}, {"api_key": "30"}]
)
def test_provider_with_retry_after_header_equal_to_short_secret_parses_header(serve, provider_options):
    provider = serve(Reply.error(429, retry_after=30)).provider(retry=NO_RETRY, **provider_options)
    _, error = run_stream(provider)
    assert error.retry_after == 30


def test_result_with_non_secret_values_is_not_redacted(serve):
    server = serve(Reply("a", headers={"X-Left": "30"}))
    result = server.provider(api_key="stop", headers={"X-Token-Budget": "30"}).chat("hi")
    assert result.headers["x-left"] == "30"
    assert result.finish_reason == "stop"


class SigningProvider(providers.OpenAICompatible):
    def sign_request(self, http):
        http.headers["X-Signature"] = API_KEY


class FailingHookProvider(providers.OpenAICompatible):
    def build_headers(self, api_key):
        raise LookupError


@pytest.mark.parametrize(
    "call_options",
    [{"headers": {"X-Credential": API_KEY}}, {"headers": {"X-JWT": API_KEY}}, {"extra_body": {"api_key": API_KEY}}],
)
def test_error_message_with_echoed_per_call_credential_is_redacted(serve, call_options):
    with pytest.raises(ChatError, match=r"Bad key \[redacted\]"):
        serve(KEY_ECHO_REPLIES["error body"]).provider().chat("hi", **call_options)


def test_error_with_echoed_secret_header_is_redacted(serve):
    server = serve(KEY_ECHO_REPLIES["error body"])
    _, signature_error = run_stream(server.provider(SigningProvider))
    _, header_error = run_stream(server.provider(), headers={"X-Api-Key": API_KEY})
    for error in (signature_error, header_error):
        assert error.status == 401
        assert KEY_PREFIX not in repr(error)
        assert KEY_PREFIX not in str(vars(error))


def interrupt_main_thread(request):
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    return Reply(Stall())


# These functions are part of the inspected traceback, so they must not store the key in a local variable.
FAILING_CALLS = {
    "interrupted response": lambda serve: serve(Reply(Cut())).provider(api_key=API_KEY, retry=NO_RETRY).chat("hi"),
    "key in error body": lambda serve: (
        serve(KEY_ECHO_REPLIES["error body"]).provider(providers.Anthropic, api_key=API_KEY).chat("hi")
    ),
    "key in error event": lambda serve: list(
        serve(KEY_ECHO_REPLIES["error event"]).provider(api_key=API_KEY).stream("hi")
    ),
    "routed call": lambda serve: Router(
        [serve(KEY_ECHO_REPLIES["escaped error body"]).provider(api_key=API_KEY, retry=NO_RETRY)]
    ).chat("hi"),
    "per-call header": lambda serve: serve(Reply.error(400)).provider().chat("hi", headers={"X-Key": API_KEY}),
    "invalid call option": lambda serve: serve().provider().stream_chat("hi", headers={"X-Key": API_KEY}, top_p=9),
    "invalid request": lambda serve: ChatRequest("", headers={"X-Key": API_KEY}),
    "invalid provider option": lambda serve: serve().provider(providers.AzureOpenAI, api_key=API_KEY, retry=3),
    "unknown vendor": lambda serve: providers.create("nobody/m", api_key=API_KEY),
    "invalid key": lambda serve: serve().provider(api_key=lambda: f"{API_KEY} x").chat("hi"),
    "invalid URL": lambda serve: providers.OpenAICompatible("m", base_url=f"http://127.0.0.1:x/?key={API_KEY}"),
    "hook error on calling thread": lambda serve: serve().provider(FailingHookProvider, api_key=API_KEY).chat("hi"),
    "hook error on worker thread": lambda serve: list(
        serve().provider(FailingHookProvider, api_key=API_KEY).stream("hi")
    ),
    "SIGINT": pytest.param(
        lambda serve: serve(interrupt_main_thread).provider(api_key=API_KEY).chat("hi"), marks=posix_only
    ),
}


@pytest.mark.parametrize("run_failing_call", FAILING_CALLS.values(), ids=FAILING_CALLS)
def test_traceback_locals_after_failure_omit_api_key(serve, run_failing_call):
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises((ChatError, LookupError, KeyboardInterrupt)) as raised:
            run_failing_call(serve)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    frames = []
    for error in (raised.value, *getattr(raised.value, "errors", ())):
        sentry_event, _ = event_from_exception(error)
        for exception in sentry_event["exception"]["values"]:
            frames += exception["stacktrace"]["frames"]
    assert frames
    assert KEY_PREFIX not in str([frame["vars"] for frame in frames])


def test_stack_locals_during_observer_callback_omit_per_call_key(serve):
    stack_traces = []

    def record_stack_trace(call_record):
        stack_traces.append(current_stacktrace())

    provider = serve("a").provider(api_key=API_KEY, observers=[record_stack_trace])
    provider.chat("hi", headers={"X-Goog-Api-Key": API_KEY})
    assert "run_in_current_thread" in str(stack_traces)
    assert KEY_PREFIX not in str([frame["vars"] for frame in stack_traces[0]["frames"]])


def test_traceback_after_application_error_preserves_application_frame_locals(serve):
    def raise_key_error(text):
        local_value = "mine"
        raise KeyError(local_value)

    provider = serve("a", Reply.error(400)).provider()
    _, callback_error = run_stream(provider, raise_key_error)
    application_errors = [callback_error.__cause__]
    try:
        raise_key_error("")
    except KeyError as handled_error:
        application_errors.append(handled_error)
        capture_result(lambda: provider.chat("hi"))  # fails while `handled_error` is being handled
    for error in application_errors:
        innermost_frame, _ = list(traceback.walk_tb(error.__traceback__))[-1]
        assert innermost_frame.f_locals.get("local_value") == "mine"


def test_provider_with_key_in_query_string_sends_key_without_logging_it(serve, caplog):
    server = serve()
    caplog.set_level("DEBUG")
    server.provider(base_url=f"{server.url}?v=1&key=sk-in%2Bthe-query-0123").chat("hi")
    assert server.requests[0].path == "/v1/chat/completions?v=1&key=sk-in%2Bthe-query-0123"
    assert "/v1/chat/completions?v=1" in caplog.text
    assert "query-0123" not in caplog.text
