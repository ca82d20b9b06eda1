"""The model response of the web load test, and the analysis of the responses that its clients recorded."""

import http.client
import io
from dataclasses import dataclass
from http import HTTPStatus
from itertools import pairwise
from types import SimpleNamespace
from typing import override

from sse_chat._bench.measurement import compute_percentile
from sse_chat._bench.renderer import ResponseRenderer
from sse_chat._bench.workload import Workload

TOKEN_INTERVAL_SECONDS = 0.033

# Each token ends with this marker, so that its arrival can be timed in any event format, even if tokens are coalesced.
_TOKEN_MARKER = b"~"
# The vocabulary includes JSON escapes, and UTF-8 sequences of three and four bytes.
_VOCABULARY = ("Rain", " falls", " 春天", "。", "\n", ' "yes"', " 🌧")


@dataclass(frozen=True, slots=True)
class MarkedWorkload(Workload):
    """A workload in which each token ends with `_TOKEN_MARKER`."""

    interval: float = TOKEN_INTERVAL_SECONDS

    @override
    def build_tokens(self):
        return [token + _TOKEN_MARKER.decode() for token in self._cycle_vocabulary(_VOCABULARY)]


class _RoleFirstRenderer(ResponseRenderer):
    """A renderer that sends the event with the assistant role together with the response head, as OpenAI does."""

    @override
    def _frame_deltas(self, deltas):
        role_event, separator, first_delta = deltas[0].partition(b"\n\n")
        head, role_chunk, *token_chunks = super()._frame_deltas([role_event + separator, first_delta, *deltas[1:]])
        return [head + role_chunk, *token_chunks]


def render_model_response(workload):
    """Return the segments of a Chat Completions stream of `workload`: the head, and then one segment per token."""
    return _RoleFirstRenderer("/v1/chat/completions", workload).render_stream()


def parse_response(chunks):
    """Return the status and the body of the HTTP response in `chunks`, or `(None, b"")` if it is incomplete."""
    response = http.client.HTTPResponse(SimpleNamespace(makefile=lambda _: io.BytesIO(b"".join(chunks))))
    try:
        response.begin()
        return response.status, response.read()
    except http.client.HTTPException:
        return None, b""


def _get_token_times(request):
    """Return the arrival time of each token in the `RecordedRequest` `request`."""
    token_times = []
    for chunk, chunk_time in zip(request.chunks, request.chunk_times, strict=True):
        token_times += [chunk_time] * chunk.count(_TOKEN_MARKER)
    return token_times


def summarize_streams(requests, request_count, workload, parse_text):
    """Return the stream counts and the latency percentiles, in seconds, of the `RecordedRequest` list `requests`.

    A stream is completed if `parse_text(body)` is the text of `workload`, and rejected if its status is 503. The rest
    of the `request_count` streams have failed. The latency of token n is the time from the start of its request until
    its arrival, minus n token intervals. The percentiles cover every token that arrived, and are None if none did.
    """
    expected_text = "".join(workload.build_tokens())
    completed_count = 0
    rejected_count = 0
    latencies = []
    first_token_latencies = []
    max_token_gaps = []
    for request in requests:
        status, body = parse_response(request.chunks)
        completed_count += status == HTTPStatus.OK and parse_text(body) == expected_text
        rejected_count += status == HTTPStatus.SERVICE_UNAVAILABLE
        token_times = _get_token_times(request)
        stream_latencies = [
            token_time - request.start_time - token_number * workload.interval
            for token_number, token_time in enumerate(token_times, 1)
        ]
        latencies += stream_latencies
        first_token_latencies += stream_latencies[:1]
        if len(token_times) > 1:
            max_token_gaps.append(max(later - earlier for earlier, later in pairwise(token_times)))
    latencies.sort()
    return {
        "completed_count": completed_count,
        "rejected_count": rejected_count,
        "failed_count": request_count - completed_count - rejected_count,
        "token_count": len(latencies),
        "latency_p50": compute_percentile(latencies, 50),
        "latency_p99": compute_percentile(latencies, 99),
        "first_token_p50": compute_percentile(first_token_latencies, 50),
        "first_token_p99": compute_percentile(first_token_latencies, 99),
        "median_max_token_gap": compute_percentile(max_token_gaps, 50),
    }
