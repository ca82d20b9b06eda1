"""Tests of the decoding of tool calls, usage, citations and unrecognized fields across protocols."""

import json

import pytest

from sse_chat import Citation, MalformedError, Router, ServerError, ToolCall, Usage, providers
from sse_chat.testing import Cut, Reply, Stall, Tool
from sse_chat.testing._encoders.bedrock import encode_frame

from ...support.calls import (
    FAST_RETRY,
    STOP_EVENTS,
    TEST_TIMEOUT,
    RecordingCallback,
    build_raw_reply,
    capture_result,
    encode_chunk,
    encode_event,
    run_stream,
)
from ...support.protocols import HISTORY_PROVIDERS, encode_gemini_chunk

ARGUMENTS = {"text": "one\ntwo"}
ARGUMENTS_JSON = json.dumps(ARGUMENTS)
TOOL_CALL = {"id": "c", "function": {"name": "f", "arguments": ARGUMENTS_JSON}}
CALL_ITEM = {"type": "function_call", "call_id": "c", "name": "f", "arguments": ARGUMENTS_JSON}


def stream_response_body(serve, provider_class, body):
    """Stream the response `body` to a `provider_class` instance, assert that no error occurs, and return the result.

    `serve` starts the FakeServer that sends `body`.
    """
    result, error = run_stream(serve(build_raw_reply(body)).provider(provider_class))
    assert error is None
    return result


def encode_completed_event(*output_items):
    return encode_event({"type": "response.completed", "response": {"output": list(output_items)}})


def encode_anthropic_message(*content_blocks):
    return encode_event({"type": "message", "content": list(content_blocks), "stop_reason": "end_turn"})


def encode_call_item_event(stage, **item_overrides):
    """Return the SSE event for `CALL_ITEM` with the id "i" and the fields in `item_overrides`.

    The event type is "response.output_item." followed by `stage`.
    """
    item = {**CALL_ITEM, "id": "i", **item_overrides}
    return encode_event({"type": f"response.output_item.{stage}", "output_index": 0, "item": item})


def encode_usage_chunk(prompt_tokens, completion_tokens, total_tokens, **extra_fields):
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens, "total_tokens": total_tokens}
    return encode_event({"choices": [], "usage": usage | extra_fields})


def get_provider_name(parameter):
    """Return `parameter.name` as the test id of a provider class, or an empty string for any other value."""
    return getattr(parameter, "name", "")


@pytest.mark.parametrize("provider_class", HISTORY_PROVIDERS)
@pytest.mark.parametrize(
    "arguments",
    [ARGUMENTS_JSON, json.dumps(ARGUMENTS_JSON), ARGUMENTS_JSON.replace("\\n", "\n")],
    ids=["valid JSON", "double-encoded", "unescaped newline"],
)
def test_decoder_with_any_tool_argument_encoding_returns_same_object(serve, provider_class, arguments):
    provider = serve(Reply(Tool("f", arguments))).provider(provider_class)
    for result in (run_stream(provider)[0], provider.chat("hi")):
        assert [json.loads(call.arguments) for call in result.tool_calls] == [ARGUMENTS]


@pytest.mark.parametrize("provider_class", HISTORY_PROVIDERS)
@pytest.mark.parametrize("arguments", ["[1]", '"text"', '{"a": '])
def test_stream_with_non_object_tool_arguments_raises_malformed_error(serve, provider_class, arguments):
    result, error = run_stream(serve(Reply(Tool("f", arguments))).provider(provider_class))
    assert type(error) is MalformedError
    assert result.tool_calls == ()


@pytest.mark.parametrize(
    ("provider_class", "body"),
    [
        pytest.param(
            providers.OpenAI,
            encode_event({"choices": [{"delta": {"content": "a"}}, {"delta": {"tool_calls": [TOOL_CALL]}}]})
            + STOP_EVENTS,
            id="second choice in same chunk",
        ),
        pytest.param(
            providers.OpenAI,
            encode_chunk("a")
            + encode_event({"choices": [{"index": 1, "delta": {"tool_calls": [TOOL_CALL]}}]})
            + STOP_EVENTS,
            id="second choice in later chunk",
        ),
        pytest.param(
            providers.OpenAI,
            encode_chunk("a")
            + encode_event({"choices": [{"message": {"content": "a", "tool_calls": [TOOL_CALL]}}]})
            + STOP_EVENTS,
            id="final message",
        ),
        pytest.param(
            providers.OpenAIResponses,
            encode_event({"type": "response.output_text.delta", "delta": "a"}) + encode_completed_event(CALL_ITEM),
            id="completed event",
        ),
    ],
)
def test_decoder_with_tool_call_in_nonstandard_field_returns_tool_call(serve, provider_class, body):
    result = stream_response_body(serve, provider_class, body)
    assert result.content == "a"
    assert result.tool_calls == (ToolCall("c", "f", ARGUMENTS_JSON),)


@pytest.mark.parametrize(
    ("provider_class", "body", "expected_call_count"),
    [
        pytest.param(
            providers.OpenAIResponses,
            encode_call_item_event("done", arguments="") + encode_completed_event({**CALL_ITEM, "id": "i"}),
            1,
            id="arguments only in completed event",
        ),
        pytest.param(
            providers.OpenAIResponses,
            encode_call_item_event("added") + encode_call_item_event("done", arguments="") + encode_completed_event(),
            1,
            id="arguments only in added event",
        ),
        pytest.param(
            providers.OpenAIResponses,
            encode_call_item_event("done") + encode_completed_event({**CALL_ITEM, "id": "new", "call_id": "new"}),
            1,
            id="repeated with new ids",
        ),
        pytest.param(
            providers.OpenAIResponses,
            encode_completed_event(
                {**CALL_ITEM, "id": "1"}, {**CALL_ITEM, "id": "2", "arguments": f" {ARGUMENTS_JSON}"}
            ),
            2,
            id="distinct items with same call_id",
        ),
        pytest.param(
            providers.OpenAI,
            encode_chunk(tool_calls=[{"index": 0, "id": "c", "function": {"name": "f", "arguments": "{}"}}])
            + encode_event({"choices": [{"message": {"tool_calls": [TOOL_CALL, {**TOOL_CALL, "id": "d"}]}}]})
            + STOP_EVENTS,
            2,
            id="additional call in final message",
        ),
    ],
)
def test_decoder_with_tool_call_repeated_across_events_delivers_one_complete_call(
    serve, provider_class, body, expected_call_count
):
    result = stream_response_body(serve, provider_class, body)
    assert [json.loads(call.arguments) for call in result.tool_calls] == [ARGUMENTS] * expected_call_count


def test_provider_with_tool_call_id_already_in_history_assigns_new_id(serve):
    provider = serve(Reply(Tool("f", id="call_0"))).provider()
    history = [{"role": "user", "content": "hi"}]
    first_result = provider.chat(history)
    second_result = provider.chat(history + first_result.messages)
    assert first_result.tool_calls[0].id == "call_0"
    assert second_result.tool_calls[0].id != "call_0"


def test_bedrock_with_truncation_before_arguments_discards_tool_call(serve):
    provider = serve(Reply(Tool("f", ""), finish_reason="length")).provider(providers.Bedrock)
    result, _ = run_stream(provider)
    assert result.tool_calls == ()
    assert result.finish_reason == "length"


@pytest.mark.parametrize("finish_reason", ["error_finish", "MALFORMED_RESPONSE", "malformed_tool_use", "timeout"])
def test_stream_with_error_finish_reason_raises_server_error(serve, finish_reason):
    _, error = run_stream(serve(build_raw_reply(encode_chunk("a", finish_reason))).provider())
    assert type(error) is ServerError


def test_decoder_with_multipart_reasoning_summary_joins_parts_with_blank_line(serve):
    delta_events = [
        encode_event({"type": "response.reasoning_summary_text.delta", "summary_index": index, "delta": text})
        for index, text in [(0, "a"), (0, "a"), (1, "b")]
    ]
    body_with_deltas = "".join(delta_events) + encode_completed_event()
    body_without_deltas = encode_completed_event({"type": "reasoning", "summary": [{"text": "aa"}, {"text": "b"}]})
    for body in (body_with_deltas, body_without_deltas):
        assert stream_response_body(serve, providers.OpenAIResponses, body).thinking == "aa\n\nb"


def test_stream_with_citation_in_later_chunk_returns_citation_with_api_key_redacted(serve):
    url_lists = [[], [], ["https://example.com/?sk-fake-key"]]
    body = "".join(encode_event({"citations": urls, "choices": [{"delta": {"content": "a"}}]}) for urls in url_lists)
    (citation,) = stream_response_body(serve, providers.OpenAI, body + STOP_EVENTS).citations
    assert citation.url.startswith("https://example.com/")
    assert "sk-fake-key" not in citation.url


def test_stream_with_oversized_unrecognized_fields_raises_size_limit_error(serve):
    chunks = [
        encode_event({"choices": [{"delta": {"content": "a"}, str(index): "x" * 10_000_000}]}) for index in range(7)
    ]
    _, error = run_stream(serve(build_raw_reply(*chunks, STOP_EVENTS)).provider())
    assert "64 MiB" in str(error)


ANTHROPIC_USAGE = {
    "input_tokens": 1,
    "cache_read_input_tokens": 2,
    "cache_creation_input_tokens": 4,
    "output_tokens": 8,
}
BEDROCK_USAGE = {"inputTokens": 1, "cacheReadInputTokens": 2, "cacheWriteInputTokens": 4, "outputTokens": 8}
GEMINI_USAGE = {"promptTokenCount": 3, "candidatesTokenCount": 4, "thoughtsTokenCount": 10}
OPENROUTER_USAGE_FIELDS = {"cost": 0.5, "prompt_tokens_details": {"cache_write_tokens": 2}}


@pytest.mark.parametrize(
    ("provider_class", "body", "expected_usage"),
    [
        (
            providers.Gemini,
            encode_chunk("a", "stop") + encode_usage_chunk(3, 4, 17),
            Usage(3, 14, 17, reasoning_tokens=10),
        ),
        (
            providers.OpenAI,
            encode_chunk("a", "stop") + encode_usage_chunk(3, 4, 7) + encode_usage_chunk(0, 0, 0),
            Usage(3, 4, 7),
        ),
        (
            providers.OpenAI,
            encode_chunk("a", "stop") + encode_usage_chunk(3, 4, 17, cache_read_input_tokens=10),
            Usage(13, 4, 17, 10),
        ),
        (
            providers.OpenRouter,
            encode_chunk("a", "stop") + encode_usage_chunk(3, 4, 7, **OPENROUTER_USAGE_FIELDS),
            Usage(3, 4, 7, None, None, 2, 0.5),
        ),
        (
            providers.GeminiNative,
            encode_gemini_chunk({"text": "a"}, finishReason="STOP") + encode_event({"usageMetadata": GEMINI_USAGE}),
            Usage(3, 14, 17, reasoning_tokens=10),
        ),
        (
            providers.Anthropic,
            encode_event(
                {"content": [{"type": "text", "text": "a"}], "stop_reason": "end_turn", "usage": ANTHROPIC_USAGE}
            ),
            Usage(7, 8, 15, 2, None, 4),
        ),
        (
            providers.Bedrock,
            encode_frame("messageStop", {"stopReason": "end_turn"})
            + encode_frame("metadata", {"usage": BEDROCK_USAGE}),
            Usage(7, 8, 15, 2, None, 4),
        ),
    ],
    ids=get_provider_name,
)
def test_decoder_with_vendor_specific_usage_fields_normalizes_usage(serve, provider_class, body, expected_usage):
    result = stream_response_body(serve, provider_class, body)
    assert result.usage == expected_usage
    assert result.total_usage == expected_usage


def test_total_usage_after_cancel_is_estimated(serve):
    callback = RecordingCallback()
    call_records = []
    provider = serve(Reply("word" * 50, Stall())).provider(observers=[call_records.append])
    handle = provider.stream_chat("word" * 100, callback)
    assert callback.first_content_received.wait(TEST_TIMEOUT)
    assert handle.cancel()
    partial_result, _ = capture_result(handle.result)
    expected_usage = Usage(104, 50, 154, estimated=True)
    assert partial_result.usage is None
    assert partial_result.total_usage == expected_usage
    assert call_records[0].total_usage == expected_usage


def test_total_usage_after_retries_includes_only_attempts_with_output(serve):
    server = serve(Reply.error(500), Reply("word" * 50, Cut()), Reply("a", usage=Usage(3, 1, 4)))
    result, _ = run_stream(server.provider(retry=FAST_RETRY), RecordingCallback(restart=True))
    assert result.usage == Usage(3, 1, 4)
    assert result.total_usage == Usage(8, 51, 59, estimated=True)

    rejected_result, _ = run_stream(serve(Reply.error(401)).provider())
    assert rejected_result.total_usage == Usage(0, 0, 0)


CITATION_URL = "https://example.com/a"
CITATION = {"url": CITATION_URL, "title": "A"}
BEDROCK_CITATION_DELTA = {
    "contentBlockIndex": 0,
    "delta": {"citation": {"title": "A", "location": {"web": {"url": CITATION_URL}}}},
}
GEMINI_GROUNDING_METADATA = {"groundingChunks": [{"web": {"uri": CITATION_URL, "title": "A"}}]}


@pytest.mark.parametrize(
    ("provider_class", "body"),
    [
        (providers.OpenAI, encode_chunk("a", annotations=[{"url_citation": CITATION}]) * 2 + STOP_EVENTS),
        (
            providers.OpenAI,
            encode_chunk("a") + encode_event({"choices": [], "search_results": [CITATION]}) + STOP_EVENTS,
        ),
        (providers.Anthropic, encode_anthropic_message({"type": "text", "text": "a", "citations": [CITATION]})),
        (
            providers.OpenAIResponses,
            encode_completed_event({"type": "message", "content": [{"text": "a", "annotations": [CITATION]}]}),
        ),
        (
            providers.GeminiNative,
            encode_gemini_chunk({"text": "a"}, finishReason="STOP", groundingMetadata=GEMINI_GROUNDING_METADATA),
        ),
        (
            providers.Bedrock,
            encode_frame("contentBlockDelta", BEDROCK_CITATION_DELTA)
            + encode_frame("messageStop", {"stopReason": "end_turn"}),
        ),
    ],
    ids=get_provider_name,
)
def test_decoder_with_any_vendor_citation_format_normalizes_citation(serve, provider_class, body):
    assert stream_response_body(serve, provider_class, body).citations == (Citation(CITATION_URL, "A"),)


def test_result_with_unrecognized_fields_stores_them_in_extra_with_api_key_redacted(serve):
    def encode_logprobs_chunk(text):
        return encode_event({"choices": [{"delta": {"content": text}, "logprobs": {"content": [{"token": text}]}}]})

    gateway_chunk = encode_event({"choices": [], "gateway": {"key": "sk-fake-key", "region": "eu"}})
    body = "".join(map(encode_logprobs_chunk, "abc")) + gateway_chunk + STOP_EVENTS
    extra = stream_response_body(serve, providers.OpenAI, body).extra
    assert extra["logprobs"] == {"content": [{"token": text} for text in "abc"]}
    assert extra["gateway"]["region"] == "eu"
    assert "sk-fake-key" not in str(extra)


IMAGE_PART = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


@pytest.mark.parametrize(
    ("provider_class", "body"),
    [
        (providers.OpenRouter, encode_chunk(images=[IMAGE_PART]) + STOP_EVENTS),
        (providers.OpenAIResponses, encode_completed_event({"type": "image_generation_call", "result": "AAAA"})),
        (
            providers.GeminiNative,
            encode_gemini_chunk({"inlineData": {"mimeType": "image/png", "data": "AAAA"}}, finishReason="STOP"),
        ),
    ],
    ids=get_provider_name,
)
def test_router_with_image_only_response_does_not_fail_over(serve, provider_class, body):
    router = Router([serve(build_raw_reply(body)).provider(provider_class), serve("b").provider()])
    result, _ = run_stream(router)
    assert result.extra["images"] == [IMAGE_PART]
    assert len(result.stats.attempts) == 1
