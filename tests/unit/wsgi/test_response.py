"""Tests of `SSEResponse`: WSGI conformance, event encoding, batching and cancellation."""

import threading
from unittest.mock import ANY
from wsgiref.util import setup_testing_defaults
from wsgiref.validate import validator

import pytest

from sse_chat import ConfigError, StreamAsyncExecutor, Usage
from sse_chat.testing import Raw, Reply, Stall, Thinking, Tool, Wait
from sse_chat.wsgi import SSEResponse

from ...support.browser import parse_events
from ...support.calls import TEST_TIMEOUT, build_raw_reply, encode_chunk, encode_event


def test_response_under_wsgi_validator_sends_valid_headers_and_events(serve):
    provider = serve(Reply(Thinking("t"), "a", Tool("f", id="1"), usage=Usage(1, 2, 3))).provider()
    environ = {"QUERY_STRING": ""}
    setup_testing_defaults(environ)
    start_response_arguments = []
    application = validator(SSEResponse(provider.stream("hi")))
    body = application(environ, lambda *arguments: start_response_arguments.extend(arguments))
    *output_events, (terminal_event_name, terminal_payload) = parse_events(body)
    body.close()
    assert output_events == [
        ("thinking", {"text": "t"}),
        ("content", {"text": "a"}),
        ("tool_call", {"id": "1", "name": "f", "arguments": "{}"}),
    ]
    assert terminal_event_name == "done"
    assert terminal_payload["finish_reason"] == "tool_calls"
    assert terminal_payload["usage"]["total_tokens"] == 3
    status, headers = start_response_arguments
    assert status == "200 OK"
    assert {("X-Accel-Buffering", "no"), ("Cache-Control", "no-cache, no-transform")} <= set(headers)


def test_response_with_sse_syntax_in_content_does_not_inject_event(serve):
    content = '"}\r\n\r\nevent: done\ndata: {}\n\n\u2028'
    events = parse_events(SSEResponse(serve(content).provider().stream("hi")))
    assert [name for name, _ in events] == ["content", "done"]
    assert events[0][1] == {"text": content}


def test_response_on_provider_error_omits_message_from_error_event(serve):
    error_event = encode_event({"error": {"code": 429, "message": "org-42 is over"}})
    provider = serve(build_raw_reply(encode_chunk("a") + error_event)).provider()
    assert parse_events(SSEResponse(provider.stream("hi"))) == [
        ("content", {"text": "a"}),
        ("error", {"kind": "RateLimitError", "usage": ANY}),
    ]


def test_response_with_buffered_deltas_sends_one_batch_without_delay(serve):
    resume_event = threading.Event()
    stream = serve(Reply("a", Wait(resume_event), *"bcd")).provider().stream("hi")
    chunks = iter(SSEResponse(stream, heartbeat=600))
    assert next(chunks).startswith(b":")
    assert parse_events([next(chunks)]) == [("content", {"text": "a"})]
    resume_event.set()
    stream.result(TEST_TIMEOUT)
    assert len(parse_events([next(chunks)])) == 3


def test_response_with_idle_stream_sends_heartbeats_until_cancelled(serve):
    stream = serve(Reply(Stall())).provider().stream("hi")
    chunks = iter(SSEResponse(stream, heartbeat=0.01))
    assert all(next(chunks).startswith(b":") for _ in range(5))
    stream.cancel()
    assert [name for name, _ in parse_events(chunks)] == ["cancelled"]


def test_stream_cancel_after_completion_preserves_content(serve):
    stream = serve(Reply("a", "b")).provider().stream("hi")
    stream.result(TEST_TIMEOUT)
    assert not stream.cancel()
    assert [name for name, _ in parse_events(SSEResponse(stream))] == ["content", "content", "done"]


def test_response_close_before_iteration_cancels_stream(serve):
    server = serve(Reply(Stall()))
    response = SSEResponse(server.provider().stream("hi"))
    request = server.wait_for_request()
    response.close()
    assert request.client_left.wait(TEST_TIMEOUT)
    assert not hasattr(response, "__next__")


def test_response_with_slow_consumer_yields_bounded_chunks_without_blocking_other_streams(serve):
    server = serve(Reply(Raw(encode_chunk("x" * 1000), times=5000)), "other")
    provider = server.provider(executor=StreamAsyncExecutor(2))
    unread_response = SSEResponse(provider.stream("hi"))
    server.wait_for_request()
    assert list(provider.stream("hi")) == ["other"]
    chunks = list(unread_response)
    assert max(map(len, chunks)) < 600_000
    assert len(parse_events(chunks)) == 5001


def test_response_with_stream_chat_handle_raises_config_error(serve):
    with pytest.raises(ConfigError, match=r"client\.stream"):
        SSEResponse(serve().provider().stream_chat("hi"))


def test_stream_cancelled_by_application_sends_cancelled_event_with_stop_reason(serve):
    stream = serve(Reply(Stall())).provider().stream("hi")
    response = SSEResponse(stream)
    stream.cancel()
    assert [(name, payload["reason"]) for name, payload in parse_events(response)] == [("cancelled", "stop")]
