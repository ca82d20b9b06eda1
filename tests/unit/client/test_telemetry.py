"""Tests of call statistics, observers, logging and `OpenTelemetryObserver`."""

import dataclasses
import logging

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode

from sse_chat import Router, Usage, providers
from sse_chat.otel import OpenTelemetryObserver
from sse_chat.testing import Cut, Pause, Reply, Stall

from ...support.calls import TEST_TIMEOUT, RecordingCallback, capture_result, run_stream


def test_stats_after_completed_call_include_timings_and_counts(serve):
    result, _ = run_stream(serve(Reply(Pause(0.05), *"abc", interval=0.02)).provider())
    stats = result.stats
    assert 0 <= stats.queued < stats.total
    assert 0 < stats.connect < stats.first_token < stats.total
    assert stats.first_token >= 0.05
    assert stats.chunks == 5
    assert stats.bytes > 1000
    assert stats.tokens_per_second > 0
    assert [(attempt.number, attempt.error) for attempt in stats.attempts] == [(1, None)]


def test_partial_result_after_interrupted_call_includes_stats(serve):
    provider = serve(Reply("a", "b", "last", Cut()), Reply("a", Stall())).provider()
    truncated_result, _ = run_stream(provider)
    assert truncated_result.stats.chunks == 4
    assert '"last"' in truncated_result.stats.last_event

    recorder = RecordingCallback()
    handle = provider.stream_chat("hi", recorder)
    assert recorder.first_content_received.wait(TEST_TIMEOUT)
    assert handle.cancel()
    cancelled_result, _ = capture_result(handle.result)
    assert cancelled_result.stats.chunks == 2
    assert cancelled_result.stats.first_token is not None


def test_observer_after_failing_observer_receives_one_frozen_record_per_call(serve):
    records = []
    unused_provider_records = []
    failing_provider = serve(Reply.error(500)).provider(observers=[records.append])
    healthy_provider = serve(Reply("a", usage=Usage(1, 2, 3))).provider(name="second")
    unused_provider = serve().provider(observers=[unused_provider_records.append])
    router = Router(
        [failing_provider, healthy_provider, unused_provider], observers=[lambda record: 1 / 0, records.append]
    )
    assert run_stream(router, tenant="t")[0].content == "a"
    assert router.chat("hi").content == "a"
    record_fields = [
        (record.ending, record.provider, record.streamed, record.tenant, len(record.stats.attempts))
        for record in records
    ]
    assert record_fields == [("completed", "second", True, "t", 2), ("completed", "second", False, None, 2)]
    assert records[0].usage == Usage(1, 2, 3)
    assert unused_provider_records == []
    with pytest.raises(dataclasses.FrozenInstanceError):
        records[0].ending = "failed"


def test_logs_at_all_levels_exclude_prompt_and_response_text(serve, caplog):
    caplog.set_level(logging.DEBUG, "sse_chat")
    router = Router([serve(Reply.error(500, "about private")).provider(), serve(Reply("private", Cut())).provider()])
    for _ in range(3):
        assert router.stream_chat("private").wait(TEST_TIMEOUT)
    assert {record.levelname for record in caplog.records} == {"DEBUG", "INFO", "WARNING", "ERROR"}
    assert "private" not in caplog.text


def test_opentelemetry_observer_after_calls_exports_spans_and_metrics_without_secrets(serve):
    span_exporter = InMemorySpanExporter()
    metric_reader = InMemoryMetricReader()
    tracer_provider = TracerProvider()
    tracer_provider.add_span_processor(SimpleSpanProcessor(span_exporter))
    observer = OpenTelemetryObserver(tracer_provider, MeterProvider([metric_reader]))
    server = serve(Reply("private", usage=Usage(3, 2, 5)), Reply.error(401, "Bad key sk-fake-key"))
    provider = server.provider(providers.Mistral, "small", observers=[observer])
    with tracer_provider.get_tracer("app").start_as_current_span("request"):
        run_stream(provider, max_tokens=9)
        capture_result(lambda: provider.chat("private"))

    success_span, error_span, parent_span = span_exporter.get_finished_spans()
    assert success_span.parent.span_id == parent_span.context.span_id
    assert error_span.parent.span_id == parent_span.context.span_id
    assert success_span.name == "chat small"
    assert parent_span.start_time <= success_span.start_time < success_span.end_time <= parent_span.end_time
    expected_attributes = {
        "server.address": "127.0.0.1",
        "server.port": server.port,
        "gen_ai.provider.name": "mistral_ai",
        "gen_ai.usage.input_tokens": 3,
        "gen_ai.response.finish_reasons": ("stop",),
        "gen_ai.request.max_tokens": 9,
        "gen_ai.response.id": "chatcmpl-0123456789abcdefghijklmnopqrs",
    }
    assert {name: success_span.attributes[name] for name in expected_attributes} == expected_attributes
    assert error_span.status.status_code == StatusCode.ERROR
    assert error_span.attributes["error.type"] == "AuthenticationError"
    serialized_spans = success_span.to_json() + error_span.to_json()
    assert "private" not in serialized_spans
    assert "sk-fake-key" not in serialized_spans

    metrics = metric_reader.get_metrics_data().resource_metrics[0].scope_metrics[-1].metrics
    points_by_metric = {metric.name: metric.data.data_points for metric in metrics}
    token_counts = {
        point.attributes["gen_ai.token.type"]: point.sum for point in points_by_metric["gen_ai.client.token.usage"]
    }
    assert token_counts == {"input": 3, "output": 2}
    assert sum(point.count for point in points_by_metric["gen_ai.client.operation.duration"]) == 2
