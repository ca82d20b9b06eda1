"""Tests of the decoding of standard and nonstandard responses over a loopback socket, unsplit and in 5-byte chunks."""

import gzip
import json
from functools import partial

import pytest

from sse_chat import (
    BadRequestError,
    ContextLengthError,
    MalformedError,
    NetworkError,
    ProtocolError,
    QuotaError,
    ServerError,
    TruncatedError,
    Usage,
)
from sse_chat.providers import Anthropic, OpenAICompatible, OpenAIResponses
from sse_chat.testing import Cut

from ...support.calls import (
    DONE_EVENT,
    NO_RETRY,
    STOP_EVENTS,
    RecordingCallback,
    build_raw_reply,
    capture_result,
    encode_chunk,
    encode_event,
    run_stream,
)
from ...support.response_bodies import (
    BODIES_WITH_TEXT_AB,
    BODIES_WITH_TWO_CALLS,
    CHUNK_A,
    CHUNK_B,
    CORRUPT_CHUNK,
    ERROR_CASES,
    TOKEN_COUNTS,
    X_ARGUMENTS,
    Y_ARGUMENTS,
    encode_tool_call_chunk,
)

SMALL_CHUNK_BYTES = 5
ACCEPT_BARE_EOF = {"accept_bare_eof": True}


def assert_decoded_result(
    serve,
    body,
    error_class=None,
    *,
    provider_class=OpenAICompatible,
    provider_options=None,
    reply_options=None,
    final_steps=(),
    error_substring="",
    **expected_fields,
):
    """Stream `body` unsplit and in chunks of `SMALL_CHUNK_BYTES`, and assert the same outcome for both.

    Args:
        serve: The `serve` fixture.
        body: The response body, as text or bytes.
        error_class: The exact class of the expected error, or None if the call must succeed.
        provider_class: The provider that decodes `body`.
        provider_options: Keyword arguments for `provider_class`.
        reply_options: Keyword arguments for `Reply`.
        final_steps: `Reply` steps that run after `body` is sent.
        error_substring: Text that the error message must contain.
        **expected_fields: The expected attributes of the complete or partial result. `tool_calls` is a list of
            (name, parsed arguments) pairs.
    """
    if isinstance(body, str):
        body = body.encode()
    for chunk_size in (max(len(body), 1), SMALL_CHUNK_BYTES):
        chunks = [body[offset : offset + chunk_size] for offset in range(0, len(body), chunk_size)]
        server = serve(build_raw_reply("", *chunks, *final_steps, **(reply_options or {})))
        provider = server.provider(provider_class, retry=NO_RETRY, **(provider_options or {}))
        callback = RecordingCallback()
        result, error = run_stream(provider, callback)

        if error_class is None:
            assert error is None
            assert callback.get_values("tool_call") == list(result.tool_calls)
        else:
            assert type(error) is error_class
            assert error_substring in str(error)
            assert callback.get_values("tool_call") == []
        assert "".join(callback.get_values("content")) == result.content

        actual_fields = {name: getattr(result, name) for name in expected_fields}
        if "tool_calls" in actual_fields:
            actual_fields["tool_calls"] = [(call.name, json.loads(call.arguments)) for call in result.tool_calls]
            unique_call_ids = {call.id for call in result.tool_calls} - {""}
            assert len(unique_call_ids) == len(result.tool_calls)
        assert actual_fields == expected_fields


@pytest.mark.parametrize("body", BODIES_WITH_TEXT_AB.values(), ids=BODIES_WITH_TEXT_AB)
def test_decoder_with_any_supported_body_format_returns_same_content(serve, body):
    assert_decoded_result(serve, body, content="ab")


def test_provider_with_any_http_encoding_headers_decodes_content_as_utf8(serve):
    body = CHUNK_A + encode_chunk("中") + STOP_EVENTS
    assert_decoded_result(serve, body, reply_options={"chunked": False}, content="a中")

    body = gzip.compress((CHUNK_A + STOP_EVENTS).encode())
    assert_decoded_result(serve, body, reply_options={"headers": {"Content-Encoding": "gzip"}}, content="a")

    headers = {"Content-Type": "application/json; charset=latin-1"}
    assert_decoded_result(serve, encode_chunk("中") + STOP_EVENTS, reply_options={"headers": headers}, content="中")


def test_chat_with_large_body_in_same_read_as_headers_returns_complete_content(serve):
    provider = serve(build_raw_reply(encode_chunk("x" * 100) * 2000 + STOP_EVENTS)).provider(retry=NO_RETRY)
    assert {len(provider.chat("hi").content) for _ in range(10)} == {200_000}


def test_non_streaming_call_with_streaming_response_returns_content(serve):
    provider = serve(build_raw_reply(CHUNK_A + CHUNK_B + STOP_EVENTS)).provider()
    assert provider.chat("hi").content == "ab"


@pytest.mark.parametrize(
    ("escaped_deltas", "expected_text"),
    [
        ([" ", "\\n", "\\t"], " \n\t"),
        (["a\u2028\x85"], "a\u2028\x85"),
        (["\\ud83d", "\\ude00"], "😀"),
        (["a\\ud83d", "b", "\\ude00", "\\ud83d"], "a\ufffdb\ufffd\ufffd"),
    ],
    ids=["whitespace", "Unicode line separators", "split surrogate pair", "unpaired surrogates"],
)
def test_decoder_with_special_characters_in_deltas_returns_valid_unicode(serve, escaped_deltas, expected_text):
    for delta_field, result_field in (("content", "content"), ("reasoning_content", "thinking")):
        placeholder_chunk = encode_chunk(**{delta_field: "@"})
        body = "".join(placeholder_chunk.replace("@", delta) for delta in escaped_deltas)
        assert_decoded_result(serve, body + STOP_EVENTS, **{result_field: expected_text})


@pytest.mark.parametrize(
    "thinking_chunks",
    [
        encode_chunk(reasoning="r"),
        encode_chunk(reasoning="r") + encode_chunk(reasoning_details=[{"text": "r"}]),
        encode_chunk(reasoning="r", reasoning_content="r"),
        encode_chunk(reasoning="r", reasoning_details=[{"type": "reasoning.text", "text": "r"}]),
        encode_chunk(reasoning_details=[{"type": "reasoning.summary", "summary": "r"}]),
        encode_chunk(
            [{"type": "thinking", "thinking": [{"type": "text", "text": "r"}]}, {"type": "thinking", "thinking": []}]
        ),
    ],
)
def test_decoder_with_thinking_in_any_field_delivers_thinking_once(serve, thinking_chunks):
    assert_decoded_result(serve, thinking_chunks + CHUNK_A + STOP_EVENTS, thinking="r", content="a")


def test_decoder_with_think_tags_enabled_extracts_thinking(serve):
    disabled = {"think_tags": False}
    enabled = {"think_tags": True}
    body = encode_chunk("<th") + encode_chunk("ink>r</thi") + encode_chunk("nk>a <") + STOP_EVENTS
    assert_decoded_result(serve, body, provider_options=disabled, content="<think>r</think>a <", thinking="")
    assert_decoded_result(serve, body, provider_options=enabled, content="a <", thinking="r")
    assert_decoded_result(serve, encode_chunk("<th"), TruncatedError, provider_options=enabled, content="<th")


@pytest.mark.parametrize(
    ("final_chunk_fields", "expected_usage"),
    [
        ({}, None),
        ({"usage": TOKEN_COUNTS}, Usage(5, 2, 7)),
        ({"x_groq": {"usage": TOKEN_COUNTS}}, Usage(5, 2, 7)),
        ({"choices": [{"delta": {}, "usage": {**TOKEN_COUNTS, "cached_tokens": 3}}]}, Usage(5, 2, 7, 3)),
        ({"usage": {**TOKEN_COUNTS, "prompt_cache_hit_tokens": 3, "reasoning_tokens": 1}}, Usage(5, 2, 7, 3, 1)),
        ({"usage": {**TOKEN_COUNTS, "prompt_tokens_details": {"cached_tokens": 3}}}, Usage(5, 2, 7, 3)),
        (
            {"usage": {**TOKEN_COUNTS, "total_tokens": 11, "completion_tokens_details": {"reasoning_tokens": 4}}},
            Usage(5, 6, 11, None, 4),
        ),
    ],
)
def test_decoder_with_any_vendor_usage_format_normalizes_usage(serve, final_chunk_fields, expected_usage):
    final_chunk = encode_event({"choices": [], **final_chunk_fields})
    body = CHUNK_A + encode_chunk(finish_reason="stop") + final_chunk + DONE_EVENT
    assert_decoded_result(serve, body, usage=expected_usage)


def test_decoder_without_reported_usage_estimates_completion_tokens(serve):
    body = encode_chunk("four" * 10) + encode_chunk("中" * 3) + STOP_EVENTS
    assert_decoded_result(serve, body, usage=None, estimated_completion_tokens=12)


@pytest.mark.parametrize(
    ("vendor_reason", "expected_reason"),
    [
        ("eos", "stop"),
        ("STOP", "stop"),
        ("model_length", "length"),
        ("sensitive", "content_filter"),
        ("content_filter: OTHER", "content_filter"),
        ("odd", "odd"),
    ],
)
def test_decoder_with_vendor_specific_finish_reason_normalizes_reason(serve, vendor_reason, expected_reason):
    assert_decoded_result(serve, encode_chunk("a", vendor_reason) + DONE_EVENT, finish_reason=expected_reason)


def test_decoder_with_stop_after_length_finish_reason_reports_length(serve):
    assert_decoded_result(serve, encode_chunk("a", "length") + STOP_EVENTS, finish_reason="length")


def test_decoder_on_refusal_delta_sets_content_refusal_and_finish_reason(serve):
    body = encode_chunk(refusal="No.") + STOP_EVENTS
    assert_decoded_result(serve, body, content="No.", refusal="No.", finish_reason="content_filter")


@pytest.mark.parametrize(("body", "error_class", "error_substring"), ERROR_CASES.values(), ids=ERROR_CASES)
def test_stream_on_failure_after_output_raises_matching_error_class_with_partial_content(
    serve, body, error_class, error_substring
):
    assert_decoded_result(serve, body, error_class, error_substring=error_substring, content="a", tool_calls=[])


@pytest.mark.parametrize(
    ("body", "error_class", "error_substring"),
    [
        ("", TruncatedError, "before any output"),
        (encode_chunk(role="assistant"), TruncatedError, "before any output"),
        (DONE_EVENT, ProtocolError, "no output"),
        (encode_chunk(finish_reason="tool_calls") + DONE_EVENT, MalformedError, "no function call"),
        ("<html>Sign in</html>", ProtocolError, "Sign in"),
        ('{"status": "ok"}', ProtocolError, "not a chat reply"),
        ('[{"error": {"code": 400, "message": "listed"}}]', BadRequestError, "listed"),
        (encode_chunk(finish_reason="model_context_window_exceeded"), ContextLengthError, "context"),
    ],
)
def test_stream_without_output_raises_matching_error_class(serve, body, error_class, error_substring):
    assert_decoded_result(
        serve, body, error_class, error_substring=error_substring, provider_options=ACCEPT_BARE_EOF, content=""
    )


def test_stream_on_disconnect_raises_truncated_error_only_before_finish_reason(serve):
    assert_decoded_result(
        serve, CHUNK_A, TruncatedError, final_steps=[Cut()], provider_options=ACCEPT_BARE_EOF, content="a"
    )
    assert_decoded_result(serve, encode_chunk("a", "stop"), final_steps=[Cut()], content="a", finish_reason="stop")


def test_chat_on_connection_reset_raises_network_error(serve):
    provider = serve(build_raw_reply(Cut(reset=True))).provider(retry=NO_RETRY)
    result, error = capture_result(lambda: provider.chat("hi"))
    assert isinstance(error, NetworkError)
    assert result.content == ""


def test_decoder_with_lenient_options_accepts_malformed_stream_unless_last_chunk_is_partial(serve):
    body = CHUNK_A + CORRUPT_CHUNK + CHUNK_B + STOP_EVENTS
    assert_decoded_result(serve, body, provider_options={"skip_malformed": True}, content="ab")

    assert_decoded_result(serve, CHUNK_A + CHUNK_B, provider_options=ACCEPT_BARE_EOF, content="ab", finish_reason=None)

    body = CHUNK_A + CORRUPT_CHUNK.removesuffix("\n\n")
    assert_decoded_result(serve, body, TruncatedError, provider_options=ACCEPT_BARE_EOF, content="a")


@pytest.mark.parametrize("body", BODIES_WITH_TWO_CALLS.values(), ids=BODIES_WITH_TWO_CALLS)
def test_decoder_with_any_fragment_indexing_assembles_tool_calls(serve, body):
    expected_calls = [("f", {"x": 1}), ("g", {"y": 2})]
    assert_decoded_result(serve, body + STOP_EVENTS, tool_calls=expected_calls, finish_reason="tool_calls")


def test_decoder_with_nonstandard_tool_call_format_returns_tool_calls(serve):
    body = encode_tool_call_chunk(0, None, "f", X_ARGUMENTS) + encode_tool_call_chunk(0, None, "f", Y_ARGUMENTS)
    assert_decoded_result(serve, body + STOP_EVENTS, tool_calls=[("f", {"x": 1}), ("f", {"y": 2})])

    body = encode_tool_call_chunk(0, "a", "get_", None) + encode_tool_call_chunk(0, None, "time")
    assert_decoded_result(serve, body + STOP_EVENTS, tool_calls=[("get_time", {})])

    body = encode_tool_call_chunk(0, None, "f") + encode_tool_call_chunk(0, None, "g")
    assert_decoded_result(serve, body + STOP_EVENTS, tool_calls=[("f", {}), ("g", {})])

    body = encode_tool_call_chunk(0, None, "f", {}) * 2
    assert_decoded_result(serve, body + STOP_EVENTS, tool_calls=[("f", {}), ("f", {})])

    body = encode_chunk(function_call={"name": "f", "arguments": X_ARGUMENTS})
    assert_decoded_result(serve, body + STOP_EVENTS, tool_calls=[("f", {"x": 1})])


@pytest.mark.parametrize("truncated_arguments", ["", '{"y":'])
def test_decoder_at_token_limit_discards_truncated_tool_calls(serve, truncated_arguments):
    body = (
        encode_tool_call_chunk(0, "a", "f", X_ARGUMENTS)
        + encode_tool_call_chunk(1, "b", "g", truncated_arguments)
        + encode_chunk(finish_reason="length")
        + DONE_EVENT
    )
    assert_decoded_result(serve, body, tool_calls=[], finish_reason="length")


def encode_typed_events(*payloads):
    """Encode each item of `payloads` as an SSE event whose event type is the item's "type" value."""
    return "".join(f"event: {payload['type']}\n{encode_event(payload)}" for payload in payloads)


def encode_anthropic_block(index, content_block, *deltas):
    start_payload = {"type": "content_block_start", "index": index, "content_block": content_block}
    delta_payloads = [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
    return encode_typed_events(start_payload, *delta_payloads)


def encode_anthropic_stop(stop_reason, **delta_fields):
    delta = {"stop_reason": stop_reason, **delta_fields}
    delta_payload = {"type": "message_delta", "delta": delta, "usage": {"output_tokens": 9}}
    return encode_typed_events(delta_payload, {"type": "message_stop"})


def test_anthropic_decoder_on_each_terminal_event_reports_matching_final_status(serve):
    assert_result = partial(assert_decoded_result, serve, provider_class=Anthropic)
    usage = {"input_tokens": 1, "cache_creation_input_tokens": 2, "cache_read_input_tokens": 4, "output_tokens": 1}
    start_events = encode_typed_events(
        {"type": "message_start", "message": {"usage": usage, "content": []}}, {"type": "ping"}
    )
    text_block = encode_anthropic_block(
        0, {"type": "text", "text": ""}, {"type": "text_delta", "text": "a"}, {"type": "citations_delta"}
    )
    input_delta = {"type": "input_json_delta", "partial_json": '{"q":'}

    search_block = encode_anthropic_block(1, {"type": "server_tool_use", "id": "s", "name": "web_search"}, input_delta)
    body = start_events + text_block + search_block + encode_anthropic_stop("end_turn")
    assert_result(body, tool_calls=[], usage=Usage(7, 9, 16, 4, None, 2))

    tool_block = encode_anthropic_block(1, {"type": "tool_use", "id": "t", "name": "f", "input": {}}, input_delta)
    body = start_events + text_block + tool_block + encode_anthropic_stop("max_tokens")
    assert_result(body, tool_calls=[], finish_reason="length")

    error_event = encode_typed_events({"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}})
    assert_result(start_events + text_block + error_event, ServerError, content="a")
    assert_result(start_events + text_block, TruncatedError, content="a")

    truncated_message = {
        "content": [{"type": "tool_use", "id": "t", "name": "f", "input": {"a": 1}}],
        "stop_reason": "max_tokens",
    }
    assert_result(json.dumps(truncated_message), tool_calls=[], finish_reason="length")

    refusal_events = encode_anthropic_stop("refusal", stop_details={"explanation": "Unsafe."})
    assert_result(start_events + refusal_events, finish_reason="content_filter", refusal="Unsafe.")


def test_responses_decoder_on_each_terminal_event_reports_matching_final_status(serve):
    assert_result = partial(assert_decoded_result, serve, provider_class=OpenAIResponses)
    message_item = {"type": "message", "id": "m", "content": [{"type": "output_text", "text": "a"}]}
    delta_event = encode_typed_events({"type": "response.output_text.delta", "delta": "a"})
    item_done_event = encode_typed_events({"type": "response.output_item.done", "item": message_item})
    completed_event = encode_typed_events(
        {"type": "response.completed", "response": {"status": "completed", "output": [message_item]}}
    )
    for preceding_events in (delta_event + item_done_event, delta_event, item_done_event, ""):
        assert_result(preceding_events + completed_event, content="a", finish_reason="stop")

    incomplete_response = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    incomplete_event = encode_typed_events({"type": "response.incomplete", "response": incomplete_response})
    assert_result(delta_event + incomplete_event, finish_reason="length")

    failed_event = encode_typed_events(
        {"type": "response.failed", "response": {"error": {"code": "server_error", "message": "x"}}}
    )
    assert_result(delta_event + failed_event, ServerError, content="a")
    assert_result(delta_event + item_done_event, TruncatedError, content="a")

    reasoning_item = {"type": "reasoning", "id": ""}
    reasoning_event = encode_typed_events({"type": "response.output_item.done", "item": reasoning_item})
    item_done_event_with_empty_id = item_done_event.replace('"m"', '""')
    assert_result(reasoning_event + completed_event, content="a")
    assert_result(reasoning_event + item_done_event_with_empty_id + completed_event, content="a")

    incomplete_call = {"type": "function_call", "status": "incomplete", "call_id": "c", "name": "f", "arguments": "{}"}
    body = json.dumps({**incomplete_response, "output": [incomplete_call]})
    assert_result(body, tool_calls=[], finish_reason="length")

    for error_fields in ({"code": "insufficient_quota"}, {"error": {"code": "insufficient_quota"}}):
        assert_result(encode_typed_events({"type": "error", **error_fields}), QuotaError)

    refusal_event = encode_typed_events({"type": "response.refusal.delta", "delta": "No."})
    assert_result(refusal_event + completed_event, content="No.", finish_reason="content_filter")
