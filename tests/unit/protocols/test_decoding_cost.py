"""Tests of the CPU time of decoding, which must be linear in the size of the response."""

import time
from functools import partial

import pytest

from sse_chat._protocols.overlap_trimmer import OverlapTrimmer

from ...support.calls import STOP_EVENTS, encode_chunk, encode_event
from ...support.offline import decode_response

SMALL_SIZE = 1000
SIZE_RATIO = 16
MAX_TIME_RATIO = 4 * SIZE_RATIO
"""The maximum ratio of CPU time between the large and small workloads. Quadratic cost would give 256."""


def prepare_decoding(body, path="/chat/completions"):
    """Return a callable that decodes `body` with the protocol for `path`, so that building `body` is not timed."""
    return partial(decode_response, path, [body.encode()], think_tags=True)


def prepare_citations(size):
    urls = [f"https://example.com/{index}" for index in range(size)]
    payload = {"search_results": [{"url": url} for url in urls], "citations": urls}
    return prepare_decoding(encode_event(payload) + STOP_EVENTS)


def encode_call_fragment(**function):
    return encode_chunk(tool_calls=[{"index": 0, "id": "c1", "function": function}])


def prepare_partial_args(size):
    arguments = [{"jsonPath": f"$.a[{index // 2}]", "stringValue": "x" * 50} for index in range(size)]
    fragments = [{"partialArgs": [argument], "willContinue": True} for argument in arguments]
    calls = [{"name": "f", "willContinue": True}, *fragments, {}]
    body = "".join(encode_event({"candidates": [{"content": {"parts": [{"functionCall": call}]}}]}) for call in calls)
    return prepare_decoding(body, "/models/m:streamGenerateContent")


def trim_overlap(previous_text, deltas):
    trimmer = OverlapTrimmer(
        previous_text, None, None, is_response_complete=lambda: True, on_text_buffered=lambda: None
    )
    for delta in deltas:
        trimmer.feed_text(delta)
    trimmer.flush_text()


WORKLOADS = {
    "citations": prepare_citations,
    "partial arguments": prepare_partial_args,
    "unclosed think tags": lambda size: prepare_decoding(
        encode_chunk("<think>") + encode_chunk("</thin") * size + STOP_EVENTS
    ),
    "leading whitespace": lambda size: prepare_decoding(encode_chunk(" " * 50) * size + STOP_EVENTS),
    "corrupt line": lambda size: prepare_decoding("data: " + ("x:" + " " * size) * 50 + "\n\n" + STOP_EVENTS),
    "unclosed JSON": lambda size: prepare_decoding('data: {"choices":\n' * size + "\n" + STOP_EVENTS),
    "closing braces": lambda size: prepare_decoding(encode_call_fragment(name="f", arguments="x" * 50 + "}") * size),
    "padded arguments": lambda size: prepare_decoding(
        encode_call_fragment(name="f", arguments="{" + " " * 50 * size) + encode_call_fragment() * size
    ),
    "repeated text": lambda size: partial(trim_overlap, "word " * 20 * size, ["word " * 20] * size),
    "repetitive overlap": lambda size: partial(trim_overlap, "a" * 20 * size + "b", ["a" * 20 * size + "c"]),
    "whitespace after overlap": lambda size: partial(trim_overlap, "word", ["word", *[" " * 20] * size]),
}


def measure_cpu_time(workload):
    """Return the minimum CPU time of three runs of `workload`, in seconds."""
    durations = []
    for _ in range(3):
        started_at = time.thread_time()
        workload()
        durations.append(time.thread_time() - started_at)
    return min(durations)


@pytest.mark.parametrize("prepare_workload", WORKLOADS.values(), ids=WORKLOADS)
def test_decoder_with_large_response_takes_linear_time(prepare_workload):
    small_time = measure_cpu_time(prepare_workload(SMALL_SIZE))
    large_time = measure_cpu_time(prepare_workload(SMALL_SIZE * SIZE_RATIO))
    assert large_time < MAX_TIME_RATIO * small_time + 0.01
