"""Tests of the UI message stream with the real `ai` package, of `from_ui_messages`, and of the `show` option."""

import json
import threading
from contextlib import contextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sse_chat import ChatRequest, ConfigError, ToolError, ToolLoop, Workflow
from sse_chat.testing import Cut, Raw, Reply, Stall, Thinking, Tool
from sse_chat.wsgi import SSEResponse, StreamHub, from_ui_messages

from ..support.browser import parse_events
from ..support.calls import TEST_TIMEOUT, encode_chunk
from ..support.use_chat import MAJOR_VERSIONS, open_use_chat, summarize_parts
from ..support.web_servers import run_threaded_server

parametrize_major_version = pytest.mark.parametrize("major_version", MAJOR_VERSIONS)
ALL_OPTIONAL_EVENTS = ["thinking", "tool_call", "tool_result"]
CITATION_CHUNK = Raw(encode_chunk(annotations=[{"url_citation": {"url": "https://example.com/"}}]))
TEXT_WITH_DELIMITERS = 'a"\n\ndata: [DONE]\u2028'
TOOL_LOOP_REPLIES = (
    Reply(Thinking("Hm."), "Wait.", Tool("find", {"n": 1}, id="same")),
    Reply(Tool("find", {"n": 0}, id="same")),
    Reply(TEXT_WITH_DELIMITERS, CITATION_CHUNK, "b"),
)
TEXT_PART = {"type": "text", "text": "a"}
TOOL_PART = {"type": "tool-f", "toolCallId": "c", "input": {"n": 1}}


def find(n: int):
    if n == 0:
        raise ToolError("private error")
    return {"private": n}


def build_tool_workflow(provider):
    def run_tool_loop(run, request):
        run.send("status", [1])
        run.answer(ToolLoop(provider, [find]), request)

    return Workflow(run_tool_loop)


@contextmanager
def run_chat_server(client, **response_options):
    """Serve `ai-sdk` streams from `client` with `response_options` on a loopback port, and yield the URL."""

    def handle_request(environ, start_response):
        body = json.loads(environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"])))
        stream = client.stream(from_ui_messages(body["messages"]))
        response = SSEResponse(stream, format="ai-sdk", **response_options)
        return response(environ, start_response)

    with run_threaded_server(handle_request) as origin:
        yield f"{origin}/"


def build_ui_message(role, *parts):
    return {"id": "1", "role": role, "parts": list(parts)}


@parametrize_major_version
def test_ui_stream_with_all_events_round_trips_to_same_history(serve, major_version):
    server = serve(*TOOL_LOOP_REPLIES)
    workflow = build_tool_workflow(server.provider())
    with run_chat_server(workflow, show=ALL_OPTIONAL_EVENTS) as api_url, open_use_chat(major_version, api_url) as chat:
        state = chat.send_message("hi").wait_until_finished()
        assert state["status"] == "ready"
        assert state["clientToolNames"] == []
        assert summarize_parts(state) == [
            ("data-status", [1]),
            ("reasoning", "Hm."),
            ("text", "Wait."),
            ("tool-find", {"private": 1}),
            ("tool-find", "private error"),
            ("text", TEXT_WITH_DELIMITERS + "b"),
            ("source-url", "https://example.com/"),
        ]
        chat.send_message("again").wait_until_finished()
    server_history, client_history = (
        [(message["role"], message["content"]) for message in request.json["messages"]]
        for request in server.requests[2:]
    )
    assert client_history == [*server_history, ("assistant", TEXT_WITH_DELIMITERS + "b"), ("user", "again")]


@parametrize_major_version
@pytest.mark.parametrize(
    ("response_options", "expected_part_types"),
    [
        ({}, ["reasoning", "text", "tool-find", "tool-find", "text"]),
        ({"show": []}, ["text", "text"]),
        ({"show": "tool_result"}, ["text", "tool-find", "tool-find", "text"]),
    ],
    ids=["default", "empty_list", "tool_result_only"],
)
def test_ui_stream_with_show_option_filters_message_parts(serve, major_version, response_options, expected_part_types):
    workflow = build_tool_workflow(serve(*TOOL_LOOP_REPLIES).provider())
    with run_chat_server(workflow, **response_options) as api_url, open_use_chat(major_version, api_url) as chat:
        state = chat.send_message("hi").wait_until_finished()
    assert state["status"] == "ready"
    part_types = [part_type for part_type, _ in summarize_parts(state)]
    assert part_types[1:-1] == expected_part_types
    shows_tool_results = response_options == {"show": "tool_result"}
    assert ("private" in str(state)) == shows_tool_results
    assert "input-available" not in str(state)


@parametrize_major_version
def test_ui_stream_from_provider_reports_errors_and_delegates_only_complete_tool_calls(serve, major_version):
    incomplete_reply = Reply("c", Tool("ask"), finish_reason="odd")
    provider = serve(Reply("a", Cut()), incomplete_reply, Reply(Tool("ask")), Reply("b", Stall())).provider()
    with run_chat_server(provider) as api_url, open_use_chat(major_version, api_url) as chat:
        state = chat.send_message("hi").wait_until_finished()
        assert state["status"] == "error"
        assert state["error"] == "TruncatedError"
        assert summarize_parts(state) == [("text", "a")]

        state = chat.send_message("hi").wait_until_finished()
        assert state["status"] == "ready"
        assert state["clientToolNames"] == []

        state = chat.send_message("hi").wait_until_finished()
        assert state["status"] == "ready"
        assert state["clientToolNames"] == ["ask"]

        chat.send_message("hi").wait_for_text('"b"')
        provider.close()
        assert chat.wait_until_finished()["error"] == "StreamCancelled (shutdown)"


def test_native_format_without_tool_result_in_show_omits_tool_results(serve):
    hub = StreamHub()
    stream_id = hub.start(build_tool_workflow(serve(*TOOL_LOOP_REPLIES).provider()), "hi")
    all_events = parse_events(hub.relay(stream_id, show=ALL_OPTIONAL_EVENTS))
    assert all_events[4] == ("tool_result", {"id": "same", "name": "find", "output": {"private": 1}, "is_error": False})
    assert all_events[-1][1]["citations"] == [{"url": "https://example.com/", "title": None, "text": None}]
    assert parse_events(hub.relay(stream_id)) == [event for event in all_events if event[0] != "tool_result"]
    resumed_events = parse_events(hub.relay(stream_id, show=[], last_event_id=3))
    assert [event_type for event_type, _ in resumed_events] == ["content", "content", "done"]
    for invalid_options in ({"show": ["tools"]}, {"show": 1}, {"format": "vercel"}):
        with pytest.raises(ConfigError, match=r"tool_result|ai-sdk"):
            hub.relay(stream_id, **invalid_options)


def test_relay_with_large_hidden_thinking_does_not_block(serve):
    provider = serve(Reply(*[Thinking("t" * 100_000)] * 20, "a")).provider()
    hub = StreamHub()
    finished_event = threading.Event()
    stream_id = hub.start(provider, "hi", on_end=lambda *_: finished_event.set())
    assert finished_event.wait(TEST_TIMEOUT)
    for response in (SSEResponse(provider.stream("hi"), 600, show=[]), hub.relay(stream_id, show=[])):
        assert [event_type for event_type, _ in parse_events(response)] == ["content", "done"]


def test_from_ui_messages_with_file_and_tool_parts_converts_to_chat_messages():
    file_parts = [
        {"type": "file", "mediaType": media_type, "url": f"data:{media_type};base64,AAAA"}
        for media_type in ("image/png", "application/pdf")
    ]
    tool_parts = [{**TOOL_PART, "state": state} for state in ("output-denied", "input-available", "input-streaming")]
    user_message, assistant_message, denied_tool_message = from_ui_messages(
        [build_ui_message("user", TEXT_PART, *file_parts), build_ui_message("assistant", {"type": "new"}, *tool_parts)]
    )
    assert [part["type"] for part in user_message["content"]] == ["text", "image_url", "file"]
    assert len(assistant_message["tool_calls"]) == 2
    assert denied_tool_message["is_error"] is True
    system_history = from_ui_messages([build_ui_message("system", TEXT_PART)], allow_system=True)
    assert system_history == [{"role": "system", "content": "a"}]


INVALID_MESSAGE_CASES = {
    "not_list": ({"messages": []}, "must be a list"),
    "system_role": (
        [build_ui_message("user", TEXT_PART), build_ui_message("system", TEXT_PART)],
        r"messages\[1\]: a browser may not send a system",
    ),
    "developer_role": ([build_ui_message("developer", TEXT_PART)], "user or assistant"),
    "missing_parts": ([{"role": "user", "content": "a"}], "needs `parts`"),
    "string_part": ([build_ui_message("user", "a")], "each part"),
    "missing_text": ([build_ui_message("user", {"type": "text"})], "needs `text`"),
    "tool_part_in_user_message": ([build_ui_message("user", TOOL_PART)], "only the assistant"),
    "missing_tool_call_id": ([build_ui_message("assistant", {"type": "tool-f"})], "toolCallId"),
    "s3_file_url": (
        [build_ui_message("user", {"type": "file", "mediaType": "a/b", "url": "s3://ours/a"})],
        "public https URL",
    ),
    "oversized_text": ([build_ui_message("user", {"type": "text", "text": "a" * 9_000_000})], "exceeds the limit"),
}


@pytest.mark.parametrize("case_name", INVALID_MESSAGE_CASES)
def test_from_ui_messages_with_invalid_input_raises_config_error(case_name):
    ui_messages, error_pattern = INVALID_MESSAGE_CASES[case_name]
    with pytest.raises(ConfigError, match=error_pattern):
        from_ui_messages(ui_messages)


def is_file_url_accepted(url, **options):
    """Return whether `from_ui_messages` with `options` accepts the file URL `url` unchanged. No request is sent."""
    ui_message = build_ui_message("user", {"type": "file", "mediaType": "image/png", "url": url})
    try:
        (message,) = from_ui_messages([ui_message], **options)
    except ConfigError as error:
        assert "file_hosts" in str(error)
        return False
    return message["content"][0]["image_url"]["url"] == url


def test_from_ui_messages_with_internal_file_url_raises_config_error():
    rejected_urls = [
        "http://example.com/a",
        "https://localhost/a",
        "https://LOCALHOST./a",
        "https://a.localhost",
        "https://storage/a",
        "https://10.0.0.1/a",
        "https://0x7f.0x1/",
        "https://2130706433",
        "https://[::1]/a",
        "https://db.internal/a",
        "https://a.b.svc",
        "https://example.com:8443/a",
        "https://example.com@10.0.0.1/",
        "https://10.0.0.1\\.example.com",
        "https://%6cocalhost",
        "https://\u24dbocalhost",
        "https://10.0.0.1#.example.com",
        "https://kubernetes.default",
        "file:///a",
    ]
    for url in rejected_urls:
        assert not is_file_url_accepted(url), url
    for url in ("https://example.com:443", "HTTPS://Cdn-1.example.co.uk/a b.png?to=me@x", "data:,"):
        assert is_file_url_accepted(url), url
    assert is_file_url_accepted("http://storage:9000/a", file_hosts=["Storage:9000"])
    assert not is_file_url_accepted("https://example.com/a", file_hosts=["Storage:9000"])
    assert not is_file_url_accepted("http://storage:9000/a", file_hosts="storage:9000")


field_value_strategy = st.sampled_from(
    [None, 1, "", "a", [], [1], {}, {"a": 1}, "data:a/b;base64,", "output-available", "output-error"]
)
part_type_strategy = st.sampled_from(["text", "file", "tool-f", "tool-", "dynamic-tool", "step-start", 1])
optional_field_strategies = dict.fromkeys(
    ("text", "url", "mediaType", "filename", "toolCallId", "toolName", "state", "input", "output"), field_value_strategy
)
part_strategy = st.fixed_dictionaries({"type": part_type_strategy}, optional=optional_field_strategies)
ui_message_strategy = st.fixed_dictionaries(
    {"role": st.sampled_from(["user", "assistant"]), "parts": st.lists(part_strategy, max_size=3)}
)


@given(st.lists(ui_message_strategy, max_size=2))
def test_from_ui_messages_with_arbitrary_input_raises_only_config_error(ui_messages):
    try:
        history = from_ui_messages(ui_messages)
    except ConfigError as error:
        assert str(error).startswith("messages")
    else:
        if history:
            assert len(ChatRequest(history).messages) == len(history)


@parametrize_major_version
def test_ui_stream_at_max_turns_ends_pending_tool_call_with_error_text(serve, major_version):
    tool_loop = ToolLoop(serve(Reply(Tool("find", {"n": 1}))).provider(), [find], max_turns=1)
    with run_chat_server(tool_loop) as api_url, open_use_chat(major_version, api_url) as chat:
        state = chat.send_message("hi").wait_until_finished()
    assert state["error"] == "TooManyTurnsError"
    assert summarize_parts(state) == [("tool-find", "The answer ended before this tool had a result.")]


def test_from_ui_messages_with_hidden_tool_output_replaces_placeholder():
    tool_part = {**TOOL_PART, "state": "output-available", "output": "(Not shown.)"}
    _, tool_message = from_ui_messages([build_ui_message("assistant", tool_part)])
    assert tool_message == {
        "role": "tool",
        "tool_call_id": "c",
        "content": "The tool ran, but its result was not kept.",
    }
