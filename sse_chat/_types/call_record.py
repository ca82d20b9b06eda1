"""The telemetry record that observers receive for each call."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from .results import CallStats
from .usage import NO_USAGE, Usage

type CallStatus = Literal["completed", "failed", "cancelled"]


@dataclass(frozen=True, slots=True)
class AttemptUsage:
    """The tokens that one provider billed for one attempt.

    Attributes:
        provider: The name of the provider.
        vendor: The name of the vendor that the provider calls.
        requested_model: The model that the provider was configured with.
        model: The model that the response reported, or `requested_model` if it reported none.
        server_address: The host name of the endpoint.
        server_port: The port of the endpoint.
        usage: The token counts, estimated where the vendor reported none.
        ended_at: The end time of the attempt, in seconds since the epoch.
        duration: The duration of the attempt, in seconds.
    """

    provider: str
    vendor: str
    requested_model: str
    model: str
    server_address: str
    server_port: int
    usage: Usage
    ended_at: float
    duration: float


@dataclass(frozen=True, slots=True)
class CallRecord:
    """The summary of a finished call, passed to each observer after the terminal callback.

    A record contains no prompt or response text, except in the exceptions in `stats.attempts`.

    Attributes:
        ending: The final status: `completed`, `failed` or `cancelled`.
        provider: The name of the provider that produced the result or the error, or the name of the workflow.
        vendor: The name of the vendor that the provider calls, or `workflow`. Exclude workflow records when summing
            usage, because each call inside a workflow has its own record.
        requested_model: The model that the provider was configured with. Empty for a workflow.
        model: The model that the response reported, or `requested_model` if it reported none.
        streamed: Whether the call was streaming. False for `chat`.
        tenant: The `tenant` option of the call, or None.
        started_at: The start time of the call, in seconds since the epoch.
        finish_reason: The finish reason of the result, or None.
        usage: The token counts that the vendor reported for the attempt that produced the result. None if it reported
            none, and for a workflow.
        request_id: The request ID that the vendor assigned, or None.
        error_type: The class name of the exception if the call failed, and otherwise None.
        stats: The timings and counters of the call, with `last_event` set to None.
        total_usage: The token counts of all attempts, estimated where the vendor reported none.
        response_id: The `id` field of the response body, or None.
        server_address: The host name of the endpoint. Empty for a workflow.
        server_port: The port of the endpoint. 0 for a workflow.
        parameters: The sampling options that the request set, among `temperature`, `top_p`, `top_k` and `max_tokens`.
        attempt_usages: `total_usage` broken down by attempt, excluding attempts that used no tokens. Empty for a
            workflow. Each item has the attempt's `provider`, `vendor`, `requested_model`, `model`, `server_address`,
            `server_port` and `usage`, its end time `ended_at` in seconds since the epoch, and its `duration`.
        metadata: A copy of the `metadata` option of the call, merged over that of each enclosing workflow. Empty if
            neither is set.
    """

    ending: CallStatus
    provider: str
    vendor: str
    requested_model: str
    model: str
    streamed: bool
    tenant: str | int | None
    started_at: float
    finish_reason: str | None
    usage: Usage | None
    request_id: str | None
    error_type: str | None
    stats: CallStats
    total_usage: Usage = NO_USAGE
    response_id: str | None = None
    server_address: str = ""
    server_port: int = 0
    parameters: Mapping[str, object] = field(default_factory=dict, hash=False)
    attempt_usages: tuple[AttemptUsage, ...] = ()
    metadata: Mapping[str, Any] = field(default_factory=dict, hash=False)


type Observer = Callable[[CallRecord], object]

WORKFLOW_VENDOR = "workflow"


def is_tracer(observer: Observer) -> bool:
    """Return whether `observer` has the `trace_workflow` and `trace_tool` methods of `OpenTelemetryObserver`.

    Each returns a context manager, which stays open while the workflow function or the tool runs.
    """
    return hasattr(observer, "trace_workflow") and hasattr(observer, "trace_tool")
