"""Tests of terminal events (usage, finish reason, cancellation reason), and of payload size and depth limits."""

import json
import queue
from functools import reduce

import pytest

from sse_chat import (
    ChatClient,
    ChatResult,
    Citation,
    ProtocolError,
    StreamAsyncExecutor,
    StreamCancelled,
    ToolCall,
    ToolLoop,
    Usage,
    Workflow,
    sse,
)
from sse_chat.testing import Cut, Raw, Reply, Stall, Tool
from sse_chat.wsgi import MemoryStore, SSEResponse, StreamHub

from ...support.browser import parse_events
from ...support.calls import TEST_TIMEOUT

OPTIONAL_EVENT_NAMES = ("thinking", "tool_call", "tool_result")
TOOL_REPLY = Reply(Tool("count_rows", {}), usage=Usage(100, 10, 110))


def count_rows() -> int:
    """Count the rows."""
    return 3


def parse_chunks(response):
    """Return the JSON payload of each event in `response`, except the `[DONE]` sentinel."""
    return [json.loads(event.data) for event in sse.decode(response) if event.data != "[DONE]"]


def start_stream(hub, client):
    """Start a stream from `client` on `hub`. Return its id and a queue that receives `on_end`'s `(result, error)`."""
    outcomes = queue.SimpleQueue()
    return hub.start(client, "hi", on_end=lambda *outcome: outcomes.put(outcome)), outcomes


class CachedClient(ChatClient):
    """A client that replays a stored result before `stream_chat` returns, like an application-level cache."""

    def __init__(self, result):
        super().__init__(None, ())
        self._result = result

    def do_chat(self, request):
        return self._result

    def do_stream_chat(self, request, callback):
        callback.on_content(self._result.content)
        for call in self._result.tool_calls:
            callback.on_tool_call(call)
        callback.on_complete(self._result)
        return Workflow(lambda run, request: None).stream_chat("hi")


@pytest.mark.parametrize(
    ("last_reply", "event_name"),
    [(Reply("a", usage=Usage(20, 5, 25)), "done"), (Reply("a", Cut()), "error"), (Reply("a", Stall()), "cancelled")],
)
def test_terminal_event_after_tool_turn_reports_total_usage(serve, last_reply, event_name):
    hub = StreamHub(MemoryStore())
    stream_id, outcomes = start_stream(hub, ToolLoop(serve(TOOL_REPLY, last_reply).provider(), [count_rows]))
    for event in sse.decode(hub.relay(stream_id)):
        if event_name == "cancelled" and event.event == "content":
            hub.cancel(stream_id)
    total_usage = outcomes.get(timeout=TEST_TIMEOUT)[0].total_usage
    usage = json.loads(event.data)["usage"]
    assert event.event == event_name
    assert usage["total_tokens"] == total_usage.total_tokens > 110
    assert usage.get("estimated", False) == (event_name != "done")
    chunks = parse_chunks(hub.relay(stream_id, format="ai-sdk"))
    metadata = chunks[-1 if event_name == "done" else -2]["messageMetadata"]
    assert metadata["usage"]["total_tokens"] == total_usage.total_tokens


@pytest.mark.parametrize("finish_reason", [None, "stop", "tool_calls", "overloaded"])
def test_done_event_for_partial_result_is_marked_incomplete(finish_reason):
    hub = StreamHub(MemoryStore())
    stream_id = hub.start(CachedClient(ChatResult("a", finish_reason=finish_reason, is_partial=True)), "hi")
    payload = parse_events(hub.relay(stream_id))[-1][1]
    assert payload["is_whole"] is False
    assert payload["finish_reason"] == ("overloaded" if finish_reason == "overloaded" else "incomplete")
    finish_chunk = parse_chunks(hub.relay(stream_id, format="ai-sdk"))[-1]
    assert finish_chunk == {"type": "finish", "finishReason": "other", "messageMetadata": {"incomplete": True}}


def test_ai_sdk_format_without_finish_reason_does_not_report_stop(serve):
    provider = serve(Reply("a", Raw("data: [DONE]\n\n"), finish_reason=None)).provider()
    assert parse_chunks(SSEResponse(provider.stream("hi"), format="ai-sdk"))[-1]["finishReason"] == "other"


@pytest.mark.parametrize("uses_workflow", [False, True])
@pytest.mark.parametrize(("source", "expected"), [("handle", "stop"), ("client", "shutdown"), ("executor", "shutdown")])
def test_cancelled_event_for_each_source_reports_reason(serve, uses_workflow, source, expected):
    executor = StreamAsyncExecutor()
    provider = serve(Reply("a", Stall())).provider(executor=executor)
    client = ToolLoop(provider, [count_rows], executor=executor) if uses_workflow else provider
    stream = client.stream("hi")
    events = sse.decode(SSEResponse(stream))
    assert next(events).event == "content"
    if source == "handle":
        stream.handle.cancel()
    elif source == "client":
        provider.close()
    else:
        executor.shutdown(cancel=True)
    assert json.loads(next(events).data)["reason"] == expected


def test_hub_stream_cancelled_by_workflow_reports_stop_reason():
    def cancel_workflow(run, request):
        raise StreamCancelled("the client disconnected")

    hub = StreamHub(MemoryStore())
    stream_id, outcomes = start_stream(hub, Workflow(cancel_workflow))
    _, payload = parse_events(hub.relay(stream_id))[-1]
    assert payload["reason"] == "stop"
    _, error = outcomes.get(timeout=TEST_TIMEOUT)
    assert error.reason == "stop"


@pytest.mark.parametrize("format_name", ["sse", "ai-sdk"])
@pytest.mark.parametrize("uses_hub", [False, True])
def test_relay_with_event_payload_at_depth_limit_delivers_event(format_name, uses_hub):
    payload = reduce(lambda value, _: [value], range(254), "leaf")

    def send_payloads(run, request):
        run.send("tree", payload)
        run.add_tool_result(ToolCall("1", "get_tree"), payload)

    if uses_hub:
        hub = StreamHub(MemoryStore())
        response = hub.relay(hub.start(Workflow(send_payloads), "hi"), format=format_name, show=["tool_result"])
    else:
        response = SSEResponse(Workflow(send_payloads).stream("hi"), format=format_name, show=["tool_result"])
    chunks = parse_chunks(response)
    assert len([chunk for chunk in chunks if payload in chunk.values()]) == 2
    assert chunks[-1].get("finishReason", chunks[-1].get("finish_reason")) == "stop"


def test_ai_sdk_format_with_unparsable_tool_arguments_sends_raw_string():
    arguments = "[" * 500_000 + "]" * 500_000
    result = ChatResult("a", tool_calls=(ToolCall("1", "f", arguments),), finish_reason="tool_calls")
    hub = StreamHub(MemoryStore())
    chunks = parse_chunks(hub.relay(hub.start(CachedClient(result), "hi"), format="ai-sdk"))
    assert [chunk["input"] for chunk in chunks if "input" in chunk] == [arguments]


@pytest.mark.parametrize(
    "send_output",
    [
        lambda run: run.write("x" * 2000),
        lambda run: run.send("rows", "x" * 2000),
        lambda run: run.add_tool_result(ToolCall("1", "export_rows"), "x" * 2000),
    ],
    ids=["content", "custom_event", "tool_result"],
)
def test_hub_with_event_above_max_stream_bytes_does_not_store_event(send_output):
    def write_response(run, request):
        run.write("a")
        send_output(run)
        run.write("b")

    hub = StreamHub(MemoryStore(), max_stream_bytes=1000)
    stream_id, outcomes = start_stream(hub, Workflow(write_response))
    assert parse_events(hub.relay(stream_id, show=OPTIONAL_EVENT_NAMES)) == [
        ("content", {"text": "a"}),
        ("error", {"kind": "ProtocolError"}),
    ]
    result, error = outcomes.get(timeout=TEST_TIMEOUT)
    assert result.content == "a"
    assert type(error) is ProtocolError


@pytest.mark.parametrize("fields", [{"content": "x" * 2000}, {"content": "a", "citations": (Citation("x" * 2000),)}])
def test_hub_with_result_above_max_stream_bytes_fails_with_protocol_error(fields):
    hub = StreamHub(MemoryStore(), max_stream_bytes=1000)
    stream_id, outcomes = start_stream(hub, CachedClient(ChatResult(finish_reason="stop", **fields)))
    assert parse_events(hub.relay(stream_id))[-1] == ("error", {"kind": "ProtocolError"})
    assert type(outcomes.get(timeout=TEST_TIMEOUT)[1]) is ProtocolError
