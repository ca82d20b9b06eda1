"""Tests of the web load test in `benchmarks/`, with small loads."""

from types import SimpleNamespace

import pytest

from benchmarks.clients import parse_relay_text
from benchmarks.web_load import Load, measure_web_service, parse_load, print_web_table
from benchmarks.web_responses import MarkedWorkload, summarize_streams

from ..support.programs import linux_only

CHUNKED_RESPONSE_HEAD = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
LAST_CHUNK = b"0\r\n\r\n"


def encode_content_chunk(text):
    event = b'event: content\ndata: {"text":"%b"}\n\n' % text.encode()
    return b"%x\r\n%b\r\n" % (len(event), event)


def summarize_response(chunks, chunk_times):
    """Return the metrics of one request at time 0, for two tokens that are due at 1 s and at 2 s."""
    request = SimpleNamespace(start_time=0, chunks=chunks, chunk_times=chunk_times)
    return summarize_streams([request], 1, MarkedWorkload(2, interval=1), parse_relay_text)


@linux_only
@pytest.mark.parametrize("service_name", ["relay", "hub", "hub-two-workers"])
def test_web_load_with_small_load_completes_every_stream(service_name, capsys):
    metrics = measure_web_service(service_name, Load(request_count=4, arrival_period=0.2, token_count=9))
    assert metrics["completed_count"] == 4
    assert metrics["token_count"] == 36
    assert metrics["peak_memory_bytes"] > 0
    print_web_table({"small": {service_name: metrics}})
    assert f"| small | {service_name} | 4 | 0 | 0 |" in capsys.readouterr().out


def test_stream_summary_with_coalesced_tokens_measures_each_token_from_its_due_time():
    chunks = [CHUNKED_RESPONSE_HEAD, encode_content_chunk("Rain~ falls~"), LAST_CHUNK]
    metrics = summarize_response(chunks, [0.5, 2.5, 3])
    assert metrics["completed_count"] == 1
    assert metrics["token_count"] == 2
    assert metrics["first_token_p99"] == 1.5


INCOMPLETE_RESPONSES = {
    "empty": (b"", "failed_count"),
    "missing-token": (CHUNKED_RESPONSE_HEAD + encode_content_chunk("Rain~") + LAST_CHUNK, "failed_count"),
    "reordered-tokens": (CHUNKED_RESPONSE_HEAD + encode_content_chunk(" falls~Rain~") + LAST_CHUNK, "failed_count"),
    "unterminated-body": (CHUNKED_RESPONSE_HEAD + encode_content_chunk("Rain~ falls~"), "failed_count"),
    "status-503": (b"HTTP/1.1 503 Service Unavailable\r\n\r\nbusy", "rejected_count"),
}


@pytest.mark.parametrize("case_name", INCOMPLETE_RESPONSES)
def test_stream_summary_with_incomplete_response_does_not_count_completion(case_name):
    response, expected_counter = INCOMPLETE_RESPONSES[case_name]
    metrics = summarize_response([response], [3])
    assert metrics["completed_count"] == 0
    assert metrics[expected_counter] == 1


def test_parse_load_with_each_form_returns_request_count_period_and_token_count():
    assert parse_load("1000") == Load(1333, 20, 455)
    assert parse_load("burst:1000") == Load(1000, 3, 150)
    assert parse_load("short:100") == Load(1000, 10, 10)


@pytest.mark.parametrize("text", ["", "0", "-1", "burst:", "long:5"])
def test_parse_load_with_invalid_text_raises_value_error(text):
    with pytest.raises(ValueError, match="LOAD must be"):
        parse_load(text)
