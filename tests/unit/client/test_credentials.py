"""Tests of credentials: origin restriction, per-credential rate limits, and cancellable lookup."""

import threading
from contextvars import ContextVar
from dataclasses import replace

import flask
import pytest

import sse_chat
from sse_chat import Router, Timeouts
from sse_chat._limits.credential_cache import MAX_CREDENTIAL_COUNT, CredentialCache
from sse_chat.providers import Bedrock, OpenAICompatible
from sse_chat.testing import Cut, Reply, Wait

from ...support.calls import FAST_RETRY, NO_RETRY, TEST_TIMEOUT, run_stream, wait_until

SECRET = "sk-tenant-0123456789"
current_key = ContextVar("current_key")


@pytest.mark.parametrize(
    "options",
    [
        {"headers": {"Authorization": f"Bearer {SECRET}"}},
        {"extra_body": {"api_key": SECRET}},
        {"extra_body": {"fallbacks": [{"params": {"aws_secret_access_key": SECRET}}]}},
        {"extra_body": {"extra_headers": {"X-Gateway-Key": SECRET}}},
        {"extra_body": {"data_sources": [{"authentication": {"type": "api_key", "key": SECRET}}]}},
    ],
)
def test_router_with_call_credential_and_multiple_origins_raises_config_error(serve, options):
    server = serve("a")
    https_provider = server.provider(base_url=server.url.replace("http:", "https:"))
    for other_provider in (serve("b").provider(), https_provider):
        with pytest.raises(sse_chat.ConfigError, match="another host, port or scheme") as raised:
            Router([server.provider(), other_provider]).stream_chat("hi", **options)
        assert SECRET not in str(raised.value)
    assert Router([server.provider(), server.provider()]).chat("hi", **options).content == "a"


def test_router_with_non_credential_fields_accepts_multiple_origins(serve):
    schema = {"properties": {"password": {"type": "string", "description": "The new password"}}}
    extra_body = {"prompt_cache_key": "conversation-1", "eos_token": "</s>", "guided_json": schema}
    assert Router([serve("a").provider(), serve("b").provider()]).chat("hi", extra_body=extra_body).content == "a"


def test_stream_url_with_different_origin_raises_config_error(serve):
    class OtherSchemeProvider(OpenAICompatible):
        def stream_url(self, endpoint):
            return endpoint._replace(scheme="https")

    with pytest.raises(sse_chat.ConfigError, match="stream_url"):
        serve().provider(OtherSchemeProvider)


def test_prefill_url_with_different_origin_sends_no_continuation_request(serve):
    server = serve(Reply("Once", Cut()), " upon")
    other_server = serve()

    class OtherPortProvider(OpenAICompatible):
        def as_prefill(self, body):
            return body

        def prefill_url(self, url):
            return other_server.url

    error = run_stream(server.provider(OtherPortProvider, retry=FAST_RETRY), continue_on_cut=True)[1]
    assert error is not None
    assert len(server.requests) == 1
    assert other_server.requests == []


class ContextKeyProvider(OpenAICompatible):
    def prepare_request(self, request):
        return replace(request, headers={"Authorization": f"Bearer {current_key.get()}"})


PROVIDER_ARGUMENTS = {"function": {"api_key": current_key.get}, "header": {}, "hook": {"kind": ContextKeyProvider}}


def select_key(source, key):
    """Set `current_key` to `key`, and return the options for a call that uses `key`.

    The options contain an Authorization header if `source` is "header", and are otherwise empty.
    """
    current_key.set(key)
    return {"headers": {"Authorization": f"Bearer {key}"}} if source == "header" else {}


def create_key_rejecting_handler(error_reply):
    """Return a request handler that responds to "key-1" with `error_reply`, and to other keys with "primary"."""
    return lambda request: error_reply if request.headers["Authorization"] == "Bearer key-1" else Reply("primary")


@pytest.mark.parametrize("max_concurrency", [None, 1])
@pytest.mark.parametrize("source", PROVIDER_ARGUMENTS)
def test_provider_after_429_throttles_only_affected_credential(serve, source, max_concurrency):
    server = serve(create_key_rejecting_handler(Reply.error(429, retry_after=40)))
    with server.provider(retry=NO_RETRY, max_concurrency=max_concurrency, **PROVIDER_ARGUMENTS[source]) as provider:
        assert type(run_stream(provider, **select_key(source, "key-1"))[1]) is sse_chat.RateLimitError
        paused_handles = [provider.stream_chat("hi", **select_key(source, "key-1")) for _ in range(3)]
        wait_until(lambda: provider.executor.stats().queued == 3)
        assert provider.stream_chat("hi", **select_key(source, "key-2")).result(TEST_TIMEOUT).content == "primary"
        result = provider.chat("hi", timeouts=Timeouts(queue=TEST_TIMEOUT), **select_key(source, "key-2"))
        assert result.content == "primary"
        assert not any(handle.done() for handle in paused_handles)
        assert len(server.requests) == 3


def test_key_function_after_backoff_runs_once_per_attempt(serve):
    lookups = []

    def get_key():
        lookups.append(None)
        return "key-1"

    provider = serve(Reply.error(429, retry_after=0.2), "a").provider(api_key=get_key, retry=NO_RETRY)
    assert type(run_stream(provider)[1]) is sse_chat.RateLimitError
    assert [result.content for result in provider.map(["hi"] * 3)] == ["a"] * 3
    assert len(lookups) == 4


@pytest.mark.parametrize(
    ("error_reply", "expected_request_count"),
    [
        (Reply.error(429, retry_after=40), 1),
        (Reply.error(429, retry_after=600), 1),
        (Reply.error(401), 4),
        (Reply.error(404), 4),
        (Reply.error(429, code="insufficient_quota"), 4),
    ],
)
@pytest.mark.parametrize("source", PROVIDER_ARGUMENTS)
def test_router_after_credential_error_serves_other_credentials(serve, source, error_reply, expected_request_count):
    handle_primary_request = create_key_rejecting_handler(error_reply)

    def select_reply_by_model(request):
        if request.json["model"] == "fallback":
            return Reply("fallback")
        return handle_primary_request(request)

    server = serve(select_reply_by_model)
    router = Router([server.provider(**PROVIDER_ARGUMENTS[source]), server.provider(model="fallback")])
    for _ in range(4):
        assert run_stream(router, **select_key(source, "key-1"))[0].content == "fallback"
    assert len(server.requests) == 4 + expected_request_count
    assert router.chat("hi", **select_key(source, "key-2")).content == "primary"


def test_router_with_key_function_opens_breaker_during_outage(serve):
    router = Router([serve(Reply.error(503)).provider(name="first", api_key=lambda: "key-1"), serve().provider()])
    for _ in range(3):
        router.chat("hi")
    assert router.health()["first"].state == "open"


def test_credential_cache_at_capacity_evicts_least_recently_used():
    cache = CredentialCache(object)
    active_value = cache.get_or_create_value(b"active")
    for index in range(MAX_CREDENTIAL_COUNT):
        cache.get_or_create_value(b"%d" % index)
        assert cache.get_or_create_value(b"active") is active_value
    assert cache.find_value(b"0") is None


class BlockedLookup:
    """A credential lookup that sets `started` and then blocks until `released` is set."""

    def __init__(self):
        self.started = threading.Event()
        self.released = threading.Event()

    def get_key(self):
        self.started.set()
        self.released.wait(3 * TEST_TIMEOUT)
        return "key-1"

    def create_provider(self, server, source):
        if source == "api_key":
            return server.provider(api_key=self.get_key)
        get_key = self.get_key

        class SigningProvider(OpenAICompatible):
            def sign_request(self, http):
                http.headers["X-Signature"] = get_key()

        return server.provider(SigningProvider)


@pytest.fixture
def blocked_lookup():
    lookup = BlockedLookup()
    yield lookup
    lookup.released.set()


@pytest.mark.parametrize("source", ["api_key", "sign_request"])
def test_cancel_during_blocked_credential_lookup_ends_call(serve, blocked_lookup, source):
    handle = blocked_lookup.create_provider(serve(), source).stream_chat("hi")
    assert blocked_lookup.started.wait(TEST_TIMEOUT)
    assert handle.cancel()
    assert handle.wait(TEST_TIMEOUT)


@pytest.mark.parametrize("phase", ["total", "first_token"])
@pytest.mark.parametrize("source", ["api_key", "sign_request"])
def test_chat_with_credential_lookup_blocked_past_deadline_raises_deadline_error(serve, blocked_lookup, source, phase):
    server = serve()
    with pytest.raises(sse_chat.DeadlineError) as raised:
        blocked_lookup.create_provider(server, source).chat("hi", timeouts=Timeouts(**{phase: 0.1}))
    assert raised.value.phase == phase
    assert server.requests == []


def test_router_with_blocked_credential_lookup_in_hedge_returns_primary_result(serve, blocked_lookup):
    primary = serve(Reply(Wait(blocked_lookup.started), "a")).provider()
    router = Router([primary, blocked_lookup.create_provider(serve(), "api_key")], hedge=0.01)
    assert router.stream_chat("hi").result(TEST_TIMEOUT).content == "a"


def test_key_function_in_flask_view_has_access_to_request_context(serve):
    server = serve()
    provider = server.provider(api_key=lambda: flask.request.headers["X-Tenant"] + flask.g.suffix)
    with flask.Flask(__name__).test_request_context(headers={"X-Tenant": "key"}):
        flask.g.suffix = "-1"
        provider.chat("hi")
    assert server.requests[0].headers["Authorization"] == "Bearer key-1"


@pytest.mark.parametrize("provider_class", [OpenAICompatible, Bedrock])
def test_provider_with_static_key_starts_no_lookup_thread(serve, provider_class):
    thread_names = set()
    provider = serve().provider(provider_class)
    threading.setprofile(lambda *arguments: thread_names.add(threading.current_thread().name))
    try:
        provider.chat("hi")
    finally:
        threading.setprofile(None)
    assert "sse-chat-credentials" not in thread_names
