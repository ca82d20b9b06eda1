"""An observer that records OpenTelemetry spans and metrics. Requires the extra `sse-chat[otel]`."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from operator import attrgetter
from typing import Any

from ._types.call_record import WORKFLOW_VENDOR, AttemptUsage, CallRecord
from ._types.exceptions import StreamCancelled
from ._types.output import ToolCall
from ._types.usage import NO_USAGE, Usage
from ._types.version import __version__

try:
    from opentelemetry import metrics, trace
except ImportError as error:
    raise ModuleNotFoundError("sse_chat.otel requires OpenTelemetry: install the extra sse-chat[otel]") from error

__all__ = ["OpenTelemetryObserver"]

# The values of `gen_ai.provider.name` for the vendors that the GenAI semantic conventions name differently.
_PROVIDER_NAMES_BY_VENDOR = {
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
    "gemini-native": "gcp.gemini",
    "mistral": "mistral_ai",
    "moonshot": "moonshot_ai",
    "openai-responses": "openai",
    "vertex": "gcp.vertex_ai",
    "xai": "x_ai",
}
_BUCKET_BOUNDARY_COUNT = 14
_DURATION_BUCKETS_SECONDS = [0.01 * 2**exponent for exponent in range(_BUCKET_BOUNDARY_COUNT)]
_TOKEN_COUNT_BUCKETS = [4**exponent for exponent in range(_BUCKET_BOUNDARY_COUNT)]
_ESTIMATED_USAGE_ATTRIBUTE = "sse_chat.usage.estimated"
_FINAL_STATUS_ATTRIBUTE = "sse_chat.ending"
_TENANT_ATTRIBUTE = "sse_chat.tenant"
_NANOSECONDS_PER_SECOND = 1e9
_get_provider_identity = attrgetter("provider", "vendor", "requested_model", "server_address", "server_port")


class OpenTelemetryObserver:
    """An observer that records a span and metrics for each call, following the GenAI semantic conventions.

    Pass an instance in the `observers` argument of a provider, a router or a workflow. The span of a call is a child
    of the span that was current when the call was started. Prompts and response text are not recorded.

    Args:
        tracer_provider: The provider of the tracer. Default: the global tracer provider.
        meter_provider: The provider of the meter. Default: the global meter provider.
    """

    def __init__(
        self, tracer_provider: trace.TracerProvider | None = None, meter_provider: metrics.MeterProvider | None = None
    ) -> None:
        self._tracer = trace.get_tracer("sse_chat", __version__, tracer_provider)
        meter = metrics.get_meter("sse_chat", __version__, meter_provider)
        self._duration_histogram = meter.create_histogram(
            "gen_ai.client.operation.duration",
            unit="s",
            description="The whole call",
            explicit_bucket_boundaries_advisory=_DURATION_BUCKETS_SECONDS,
        )
        self._first_chunk_histogram = meter.create_histogram(
            "gen_ai.client.operation.time_to_first_chunk",
            unit="s",
            description="From the request to its first output",
            explicit_bucket_boundaries_advisory=_DURATION_BUCKETS_SECONDS,
        )
        self._token_usage_histogram = meter.create_histogram(
            "gen_ai.client.token.usage",
            unit="{token}",
            description="Tokens billed for one request",
            explicit_bucket_boundaries_advisory=_TOKEN_COUNT_BUCKETS,
        )

    def trace_workflow(self, name: str, tenant: str | int | None) -> AbstractContextManager[None]:
        """Return a context manager that makes the span `invoke_workflow <name>` current. A workflow calls this.

        Args:
            name: The name of the workflow.
            tenant: The `tenant` option of the call, or None.

        Returns:
            The context manager, which the workflow enters on the thread that runs its function.
        """
        return self._trace_operation("invoke_workflow", name, tenant, {"gen_ai.workflow.name": name})

    def trace_tool(self, call: ToolCall, tenant: str | int | None) -> AbstractContextManager[None]:
        """Return a context manager that makes the span `execute_tool <name>` current. A `ToolLoop` calls this.

        Args:
            call: The tool call. Its arguments are not recorded.
            tenant: The `tenant` option of the call, or None.

        Returns:
            The context manager, which the loop enters on the thread that runs the tool.
        """
        attributes = {"gen_ai.tool.name": call.name, "gen_ai.tool.call.id": call.id, "gen_ai.tool.type": "function"}
        return self._trace_operation("execute_tool", call.name, tenant, attributes)

    @contextmanager
    def _trace_operation(
        self, operation: str, name: str, tenant: str | int | None, attributes: dict[str, Any]
    ) -> Iterator[None]:
        """Make the span `<operation> <name>`, with `tenant` and `attributes`, current during the `with` block.

        If the block raises, only the exception's class name is recorded, because its message may contain private data.
        """
        attributes = {**attributes, "gen_ai.operation.name": operation, _FINAL_STATUS_ATTRIBUTE: "completed"}
        attributes |= _build_tenant_attributes(tenant)
        with self._tracer.start_as_current_span(
            f"{operation} {name}", attributes=attributes, record_exception=False, set_status_on_exception=False
        ) as span:
            try:
                yield
            except StreamCancelled:
                span.set_attribute(_FINAL_STATUS_ATTRIBUTE, "cancelled")
                raise
            except BaseException as error:
                span.set_attributes({_FINAL_STATUS_ATTRIBUTE: "failed", "error.type": type(error).__name__})
                span.set_status(trace.StatusCode.ERROR, type(error).__name__)
                raise

    def __call__(self, record: CallRecord) -> None:
        """Record the span and the metrics of the finished call that `record` describes.

        The client calls this after the terminal callback, on the thread that ran the call.

        Args:
            record: The record of the call. The record of a workflow is ignored, because `trace_workflow` creates its
                span, and each call inside the workflow has its own metrics.
        """
        if record.vendor == WORKFLOW_VENDOR:
            return
        attributes = _build_provider_attributes(record)
        if record.error_type:
            attributes["error.type"] = record.error_type
        self._record_call_span(record, attributes)
        self._duration_histogram.record(record.stats.total, attributes)
        if record.streamed and record.stats.first_token is not None:
            self._first_chunk_histogram.record(record.stats.first_token, attributes)
        for attempt in record.attempt_usages:
            self._record_token_usage(attempt.usage, attributes | _build_provider_attributes(attempt))

    def _record_token_usage(self, usage: Usage, attributes: dict[str, str | int]) -> None:
        if usage.estimated:
            attributes = attributes | {_ESTIMATED_USAGE_ATTRIBUTE: True}
        self._token_usage_histogram.record(usage.prompt_tokens, {**attributes, "gen_ai.token.type": "input"})
        self._token_usage_histogram.record(usage.completion_tokens, {**attributes, "gen_ai.token.type": "output"})

    def _record_call_span(self, record: CallRecord, metric_attributes: dict[str, str | int]) -> None:
        """Record a span for `record`, with `metric_attributes` and the token usage of its last provider.

        Each item of `record.attempt_usages` from another provider is recorded as a child span.
        """
        start_time_ns = _convert_to_nanoseconds(record.started_at)
        span = self._tracer.start_span(
            f"chat {record.requested_model}",
            kind=trace.SpanKind.CLIENT,
            attributes={**metric_attributes, **_build_call_attributes(record)},
            start_time=start_time_ns,
        )
        if record.error_type:
            span.set_status(trace.StatusCode.ERROR, record.error_type)
        for attempt in record.attempt_usages:
            if not _is_same_provider(attempt, record):
                self._record_attempt_span(attempt, span, record.tenant)
        span.end(start_time_ns + _convert_to_nanoseconds(record.stats.total))

    def _record_attempt_span(self, attempt: AttemptUsage, parent_span: trace.Span, tenant: str | int | None) -> None:
        span = self._tracer.start_span(
            f"chat {attempt.requested_model}",
            context=trace.set_span_in_context(parent_span),
            kind=trace.SpanKind.CLIENT,
            attributes={
                **_build_provider_attributes(attempt),
                **_build_usage_attributes(attempt.usage),
                **_build_tenant_attributes(tenant),
                "sse_chat.provider": attempt.provider,
            },
            start_time=_convert_to_nanoseconds(attempt.ended_at - attempt.duration),
        )
        span.end(_convert_to_nanoseconds(attempt.ended_at))


def _convert_to_nanoseconds(seconds: float) -> int:
    return int(seconds * _NANOSECONDS_PER_SECOND)


def _is_same_provider(attempt: AttemptUsage, record: CallRecord) -> bool:
    return _get_provider_identity(attempt) == _get_provider_identity(record)


def _build_call_attributes(record: CallRecord) -> dict[str, Any]:
    """Return the span attributes for `record` that are not also metric attributes, omitting None values."""
    stats = record.stats
    last_provider_usages = [attempt.usage for attempt in record.attempt_usages if _is_same_provider(attempt, record)]
    usage_attributes = _build_usage_attributes(sum(last_provider_usages, NO_USAGE)) if last_provider_usages else {}
    attributes = {
        "gen_ai.request.stream": record.streamed,
        **{f"gen_ai.request.{name}": value for name, value in record.parameters.items()},
        "gen_ai.response.id": record.response_id,
        "gen_ai.response.finish_reasons": [record.finish_reason] if record.finish_reason else None,
        "gen_ai.response.time_to_first_chunk": stats.first_token if record.streamed else None,
        **usage_attributes,
        **_build_tenant_attributes(record.tenant),
        "sse_chat.provider": record.provider,
        _FINAL_STATUS_ATTRIBUTE: record.ending,
        "sse_chat.attempts": len(stats.attempts),
        "sse_chat.queued": stats.queued,
        "sse_chat.request_id": record.request_id,
    }
    return {name: value for name, value in attributes.items() if value is not None}


def _build_tenant_attributes(tenant: str | int | None) -> dict[str, str]:
    """Return the span attribute for `tenant`. Metrics omit it, because it would create a time series per tenant."""
    return {} if tenant is None else {_TENANT_ATTRIBUTE: str(tenant)}


def _build_provider_attributes(source: CallRecord | AttemptUsage) -> dict[str, str | int]:
    return {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": _PROVIDER_NAMES_BY_VENDOR.get(source.vendor, source.vendor),
        "gen_ai.request.model": source.requested_model,
        "gen_ai.response.model": source.model,
        "server.address": source.server_address,
        "server.port": source.server_port,
    }


def _build_usage_attributes(usage: Usage) -> dict[str, int]:
    attributes = {
        "gen_ai.usage.input_tokens": usage.prompt_tokens,
        "gen_ai.usage.output_tokens": usage.completion_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
        _ESTIMATED_USAGE_ATTRIBUTE: usage.estimated or None,
    }
    return {name: value for name, value in attributes.items() if value is not None}
