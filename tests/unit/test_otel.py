"""Tests of the token usage and the tool spans that `OpenTelemetryObserver` exports."""

from collections import Counter
from dataclasses import dataclass

import pytest
from opentelemetry import trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from sse_chat import RetryPolicy, Router, ToolError, ToolLoop, Usage, providers
from sse_chat.otel import OpenTelemetryObserver
from sse_chat.testing import Reply, Stall, Tool

from ..support.calls import TEST_TIMEOUT, RecordingCallback, capture_result


@dataclass
class Order:
    quantity: int


class TelemetryCollector:
    """An `OpenTelemetryObserver` and in-memory storage for its spans and metrics."""

    def __init__(self):
        self._span_exporter = InMemorySpanExporter()
        self._metric_reader = InMemoryMetricReader()
        tracer_provider = TracerProvider()
        tracer_provider.add_span_processor(SimpleSpanProcessor(self._span_exporter))
        self.observer = OpenTelemetryObserver(tracer_provider, MeterProvider([self._metric_reader]))

    def sum_metric_tokens(self, attribute_name):
        metrics = self._metric_reader.get_metrics_data().resource_metrics[0].scope_metrics[-1].metrics
        (metric,) = (metric for metric in metrics if metric.name == "gen_ai.client.token.usage")
        totals = Counter()
        for point in metric.data.data_points:
            totals[point.attributes.get(attribute_name)] += point.sum
        return totals

    def list_spans(self):
        return self._span_exporter.get_finished_spans()

    def sum_span_tokens(self, attribute_name):
        totals = Counter()
        for span in self._span_exporter.get_finished_spans():
            for direction in ("input", "output"):
                totals[span.attributes.get(attribute_name)] += span.attributes[f"gen_ai.usage.{direction}_tokens"]
        return totals


def test_observer_after_cancellation_exports_estimated_tokens(serve):
    collector = TelemetryCollector()
    recorder = RecordingCallback()
    handle = serve(Reply("some text", Stall())).provider(observers=[collector.observer]).stream_chat("hi", recorder)
    assert recorder.first_content_received.wait(TEST_TIMEOUT)
    handle.cancel()
    result, _ = capture_result(handle.result)
    expected = {True: result.total_usage.total_tokens}
    assert collector.sum_metric_tokens("sse_chat.usage.estimated") == expected
    assert collector.sum_span_tokens("sse_chat.usage.estimated") == expected


def test_observer_after_retry_exports_usage_of_both_attempts(serve):
    collector = TelemetryCollector()
    server = serve(Reply("not JSON", usage=Usage(10, 5, 15)), Reply('{"quantity": 1}', usage=Usage(20, 2, 22)))
    server.provider(observers=[collector.observer], retry=RetryPolicy(backoff=0)).chat("hi", response_format=Order)
    assert collector.sum_metric_tokens("gen_ai.token.type") == {"input": 30, "output": 7}
    assert collector.sum_span_tokens("sse_chat.attempts") == {2: 37}


def test_observer_after_failover_attributes_tokens_to_each_provider(serve):
    collector = TelemetryCollector()
    primary_server = serve(Reply("not JSON", usage=Usage(10, 5, 15)))
    primary = primary_server.provider(providers.Mistral)
    fallback = serve(Reply('{"quantity": 1}', usage=Usage(20, 2, 22))).provider(providers.XAI)
    Router([primary, fallback], observers=[collector.observer]).chat("hi", response_format=Order)
    expected = {"mistral_ai": 15 * len(primary_server.requests), "x_ai": 22}
    assert collector.sum_metric_tokens("gen_ai.provider.name") == expected
    assert collector.sum_span_tokens("gen_ai.provider.name") == expected


@pytest.mark.parametrize("max_concurrent_tools", [1, 2])
@pytest.mark.parametrize("is_observer_on_loop", [True, False])
def test_tool_loop_exports_span_for_each_tool_with_tenant(serve, max_concurrent_tools, is_observer_on_loop):
    collector = TelemetryCollector()
    current_span_names = []

    def get_order(code: str):
        current_span_names.append(trace.get_current_span().name)
        if code == "private 2":
            raise ToolError("private error")

    server = serve(Reply(*(Tool("get_order", {"code": f"private {n}"}, id=f"call_{n}") for n in (1, 2))), "Done.")
    provider = server.provider(observers=[] if is_observer_on_loop else [collector.observer])
    observers = [collector.observer] if is_observer_on_loop else []
    ToolLoop(provider, [get_order], max_concurrent_tools=max_concurrent_tools, observers=observers).chat("hi", tenant=7)
    spans = collector.list_spans()
    tool_spans = [span for span in spans if span.name == "execute_tool get_order"]
    errors_by_call_id = {
        span.attributes["gen_ai.tool.call.id"]: span.attributes.get("error.type") for span in tool_spans
    }
    assert errors_by_call_id == {"call_1": None, "call_2": "ToolError"}
    assert current_span_names == ["execute_tool get_order"] * 2
    assert {span.attributes["sse_chat.tenant"] for span in spans} == {"7"}
    assert not any("private" in span.to_json() for span in spans)
    if is_observer_on_loop:
        assert {span.parent.span_id for span in tool_spans} == {spans[-1].context.span_id}
