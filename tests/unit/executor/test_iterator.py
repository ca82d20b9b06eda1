"""Tests of `ChatStream`: iteration, cancellation and buffering."""

import threading

import pytest

from sse_chat import (
    ContentEvent,
    DeadlineError,
    StreamAsyncExecutor,
    StreamCancelled,
    ThinkingEvent,
    Timeouts,
    ToolCall,
    ToolCallEvent,
    TruncatedError,
)
from sse_chat.testing import Cut, Raw, Reply, Stall, Thinking, Tool, Wait

from ...support.calls import TEST_TIMEOUT, capture_result, encode_chunk

LARGE_REPLY = Reply(Raw(encode_chunk("x" * 1000), times=30_000))


def test_stream_on_iteration_yields_content_while_events_yields_typed_events(serve):
    provider = serve(Reply(Thinking("t"), "a", "b", Tool("f", id="1"))).provider()
    assert list(provider.stream("hi")) == ["a", "b"]
    assert list(provider.stream("hi").events()) == [
        ThinkingEvent("t"),
        ContentEvent("a"),
        ContentEvent("b"),
        ToolCallEvent(ToolCall("1", "f", "{}")),
    ]


def test_stream_after_partial_iteration_resumes_at_next_delta(serve):
    resume_event = threading.Event()
    stream = serve(Reply("a", Wait(resume_event), "b", "c")).provider().stream("hi")
    assert next(iter(stream)) == "a"
    resume_event.set()
    assert list(stream) == ["b", "c"]
    assert stream.result().content == "abc"


def test_stream_on_error_yields_preceding_deltas_before_raising(serve):
    stream = serve(Reply("a", "b", Cut())).provider().stream("hi")
    deltas = []
    with pytest.raises(TruncatedError) as exception_info:
        deltas.extend(stream)
    assert deltas == ["a", "b"]
    assert exception_info.value.partial.content == "ab"


def test_stream_on_completion_releases_worker_slot_before_iteration_ends(serve):
    provider = serve("a").provider(executor=StreamAsyncExecutor(1, 0))
    assert [list(provider.stream("hi")) for _ in range(50)] == [["a"]] * 50


def test_stream_iteration_after_cancellation_raises_stream_cancelled_only_for_executor_shutdown(serve):
    provider = serve(Reply("a", Stall())).provider(executor=StreamAsyncExecutor())
    cancelled_stream = provider.stream("hi")
    other_stream = provider.stream("hi")
    assert next(cancelled_stream) == "a"
    assert next(other_stream) == "a"
    threading.Thread(target=cancelled_stream.cancel).start()
    assert list(cancelled_stream) == []
    _, error = capture_result(cancelled_stream.result)
    assert type(error) is StreamCancelled
    provider.executor.shutdown(cancel=True)
    with pytest.raises(StreamCancelled):
        list(other_stream)


def test_stream_without_consumer_bounds_buffer_and_enforces_total_timeout(serve):
    server = serve(LARGE_REPLY)
    stream = server.provider().stream("hi", timeouts=Timeouts(idle=0.3, total=0.8))
    assert server.wait_for_request().client_left.wait(TEST_TIMEOUT)
    deltas = []
    with pytest.raises(DeadlineError, match="total") as exception_info:
        deltas.extend(stream)
    assert "".join(deltas) == exception_info.value.partial.content
    assert 0 < len(deltas) < 300


def test_stream_larger_than_buffer_delivers_all_content(serve):
    provider = serve(LARGE_REPLY).provider()
    assert sum(map(len, provider.stream("hi"))) == 30_000_000
    unread_stream = provider.stream("hi")
    assert len(unread_stream.result(60).content) == 30_000_000
    assert sum(map(len, unread_stream)) == 30_000_000


def test_executor_shutdown_on_consumer_thread_does_not_deadlock(serve):
    provider = serve(Reply(Raw(encode_chunk("x" * 1000), times=2000))).provider(executor=StreamAsyncExecutor())
    stream = provider.stream("hi", timeouts=Timeouts(total=TEST_TIMEOUT))
    first_delta = next(stream)
    provider.executor.shutdown()
    assert len(first_delta + "".join(stream)) == 2_000_000
