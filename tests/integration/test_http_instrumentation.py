"""Tests of providers with mocking and tracing libraries that patch `requests`."""

import json

import pytest
import requests_mock
import responses
import vcr
from opentelemetry.instrumentation.requests import RequestsInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from sse_chat import NetworkError, RateLimitError, TruncatedError
from sse_chat.testing import Reply, Stall

from ..support.calls import NO_RETRY, STOP_EVENTS, TEST_TIMEOUT, encode_chunk, run_stream
from ..support.programs import run_python

NON_STREAMING_BODY = json.dumps({"choices": [{"message": {"content": "mocked"}, "finish_reason": "stop"}]})


@pytest.fixture(params=["responses", "requests-mock"])
def mocked_provider_factory(request, serve):
    """Yield a function that mocks one endpoint with the library `request.param` and returns a provider.

    At teardown, assert that the FakeServer started by `serve` received no request.
    """
    server = serve("real")
    uses_responses = request.param == "responses"
    mocker = responses.RequestsMock(assert_all_requests_are_fired=False) if uses_responses else requests_mock.Mocker()

    def create_mocked_provider(body, status=200, path="/chat/completions", **headers):
        if uses_responses:
            mocker.post(server.url + path, headers=headers, body=body, status=status)
        else:
            mocker.post(server.url + path, headers=headers, text=body, status_code=status)
        return server.provider(retry=NO_RETRY)

    with mocker:
        yield create_mocked_provider
    assert server.requests == []


def test_chat_with_mocked_endpoint_returns_mock_content(mocked_provider_factory):
    provider = mocked_provider_factory(NON_STREAMING_BODY)
    assert provider.chat("hi").content == "mocked"


def test_stream_with_mocked_endpoint_yields_mock_deltas(mocked_provider_factory):
    provider = mocked_provider_factory(encode_chunk("a") + encode_chunk("b") + STOP_EVENTS)
    assert list(provider.stream("hi")) == ["a", "b"]


def test_stream_with_truncated_mock_response_raises_truncated_error(mocked_provider_factory):
    _, error = run_stream(mocked_provider_factory(encode_chunk("a")))
    assert type(error) is TruncatedError


def test_stream_with_mock_429_response_raises_rate_limit_error(mocked_provider_factory):
    _, error = run_stream(mocked_provider_factory("slow down", 429, **{"Retry-After": "7"}))
    assert type(error) is RateLimitError
    assert error.retry_after == 7


def test_provider_with_unmocked_path_fails_without_reaching_server(mocked_provider_factory):
    _, error = run_stream(mocked_provider_factory(NON_STREAMING_BODY, path="/other"))
    assert type(error) is NetworkError or type(error.__cause__) is requests_mock.NoMockAddress


@pytest.mark.parametrize("tls", [False, True])
def test_provider_with_vcrpy_cassette_applies_record_mode(serve, tmp_path, tls):
    server = serve(Reply("a", "b"), tls=tls)
    cassette_path = str(tmp_path / "cassette.yaml")
    provider = server.provider(retry=NO_RETRY)
    provider.chat("hi")  # leaves an open connection in the pool
    with vcr.use_cassette(cassette_path, record_mode="none"):
        _, error = run_stream(provider)
        assert error is not None
        assert len(server.requests) == 1
    for record_mode in ("once", "none"):
        with vcr.use_cassette(cassette_path, record_mode=record_mode):
            assert list(provider.stream("hi")) == ["a", "b"]
            assert len(server.requests) == 2
    assert provider.chat("hi").content == "ab"


def test_stream_with_requests_instrumentor_emits_span_and_supports_cancellation(serve):
    tracer_provider = TracerProvider()
    span_exporter = InMemorySpanExporter()
    tracer_provider.add_span_processor(SimpleSpanProcessor(span_exporter))
    tracer = tracer_provider.get_tracer("app")
    server = serve(Reply("a", Stall()))
    provider = server.provider(base_url=f"{server.url}?key=sk-planted")
    instrumentor = RequestsInstrumentor()
    instrumentor.instrument(tracer_provider=tracer_provider)
    try:
        with tracer.start_as_current_span("view") as view_span, provider.stream("hi") as stream:
            assert next(stream) == "a"
    finally:
        instrumentor.uninstrument()
    request_span = span_exporter.get_finished_spans()[0]
    assert request_span.name == "POST"
    assert request_span.parent.span_id == view_span.get_span_context().span_id
    request = server.requests[0]
    assert "traceparent" in request.headers
    assert request.client_left.wait(TEST_TIMEOUT)
    assert request.path.endswith("?key=sk-planted")
    assert "sk-planted" not in request_span.to_json()


def test_import_inside_vcrpy_cassette_does_not_affect_later_requests(serve, tmp_path):
    script = """
        import sys, vcr
        with vcr.use_cassette(sys.argv[2]):
            from sse_chat import providers
        print(providers.OpenAICompatible("m", base_url=sys.argv[1]).chat("hi").content)
    """
    assert run_python(script, serve("a").url, tmp_path / "cassette.yaml") == "a"
