"""Tests of incomplete responses and `ChatResult.is_whole`.

`is_whole` is true only for allowlisted finish reasons, and tool calls are delivered only if it is true.
"""

import json

import pytest

from sse_chat import MalformedError, ToolLoop, Usage, providers
from sse_chat.testing import Cut, Reply, Tool

from ...support.calls import (
    DONE_EVENT,
    FAST_RETRY,
    NO_RETRY,
    STOP_EVENTS,
    RecordingCallback,
    build_raw_reply,
    encode_chunk,
    encode_event,
)

ARGUMENTS = {"order_id": 7}


def build_completions_payloads(reason):
    call = {"id": "c1", "function": {"name": "refund_order", "arguments": json.dumps(ARGUMENTS)}}
    message = {"content": "{}", "tool_calls": [call]}
    document = {"choices": [{"message": message, "finish_reason": reason}]}
    return document, encode_chunk(finish_reason=reason, **message) + DONE_EVENT


def build_messages_payloads(reason):
    blocks = [
        {"type": "text", "text": "{}"},
        {"type": "tool_use", "id": "c1", "name": "refund_order", "input": ARGUMENTS},
    ]
    events = [
        {"type": "content_block_start", "index": index, "content_block": block} for index, block in enumerate(blocks)
    ]
    events += [{"type": "message_delta", "delta": {"stop_reason": reason}}, {"type": "message_stop"}]
    return {"content": blocks, "stop_reason": reason}, "".join(map(encode_event, events))


def build_responses_payloads(reason):
    call = {"type": "function_call", "call_id": "c1", "name": "refund_order", "arguments": json.dumps(ARGUMENTS)}
    output = [{"type": "message", "content": [{"text": "{}"}]}, call]
    events = [
        {"type": "response.output_item.done", "output_index": index, "item": item} for index, item in enumerate(output)
    ]
    if reason is None:
        return {"output": output}, "".join(map(encode_event, events)) + DONE_EVENT
    status = "completed" if reason == "stop" else "incomplete"
    document = {"output": output, "status": status, "incomplete_details": {"reason": reason}}
    return document, "".join(map(encode_event, [*events, {"type": f"response.{status}", "response": document}]))


def build_ollama_payloads(reason):
    message = {"content": "{}", "tool_calls": [{"function": {"name": "refund_order", "arguments": ARGUMENTS}}]}
    document = {"message": message, "done": True, "done_reason": reason}
    return document, json.dumps(document) + "\n"


def build_gemini_payloads(reason):
    parts = [{"text": "{}"}, {"functionCall": {"name": "refund_order", "args": ARGUMENTS}}]
    gemini_reason = None if reason is None else reason.upper()
    document = {"candidates": [{"content": {"parts": parts}, "finishReason": gemini_reason}]}
    return document, encode_event(document) + DONE_EVENT


def build_converse_payloads(reason):
    content = [{"text": "{}"}, {"toolUse": {"toolUseId": "c1", "name": "refund_order", "input": ARGUMENTS}}]
    return {"output": {"message": {"content": content}}, "stopReason": reason}, None


# Each function takes a finish reason, and returns (non-streaming document, streaming body or None).
PAYLOAD_BUILDERS = {
    providers.OpenAI: build_completions_payloads,
    providers.Anthropic: build_messages_payloads,
    providers.OpenAIResponses: build_responses_payloads,
    providers.Ollama: build_ollama_payloads,
    providers.GeminiNative: build_gemini_payloads,
    providers.Bedrock: build_converse_payloads,
}


@pytest.mark.parametrize("provider_class", PAYLOAD_BUILDERS)
@pytest.mark.parametrize("reason", ["stop", None, "repetition", "max_tokens", "safety"])
def test_provider_with_incomplete_finish_reason_discards_tool_calls(serve, provider_class, reason):
    document, stream_body = PAYLOAD_BUILDERS[provider_class](reason)
    results = [serve(build_raw_reply(json.dumps(document))).provider(provider_class, retry=NO_RETRY).chat("hi")]
    if stream_body:
        callback = RecordingCallback()
        provider = serve(build_raw_reply(stream_body)).provider(provider_class)
        results.append(provider.stream_chat("hi", callback).result())
        assert callback.get_values("tool_call") == list(results[-1].tool_calls)
    is_complete = reason == "stop"
    for result in results:
        assert result.is_whole is is_complete
        assert bool(result.tool_calls) is is_complete
        assert ("tool_calls" in result.message) is is_complete
        if reason in (None, "repetition"):
            assert result.json() == {}


@pytest.mark.parametrize("provider_class", PAYLOAD_BUILDERS)
@pytest.mark.parametrize("reason", ["length", "content_filter"])
def test_tool_loop_with_incomplete_stream_executes_no_tool(serve, provider_class, reason):
    refunded_ids = []

    def refund_order(order_id: int) -> None:
        """Refund an order."""
        refunded_ids.append(order_id)

    provider = serve(Reply(Tool("refund_order", ARGUMENTS), finish_reason=reason)).provider(provider_class)
    result = ToolLoop(provider, [refund_order]).stream_chat("hi").result()
    assert refunded_ids == []
    assert not result.is_whole


@pytest.mark.parametrize("reason", ["tool_calls", "repetition"])
@pytest.mark.parametrize("suffix", [DONE_EVENT, STOP_EVENTS], ids=["end marker", "second finish reason"])
def test_stream_with_trailing_events_preserves_incomplete_finish_reason(serve, reason, suffix):
    provider = serve(build_raw_reply(encode_chunk("a"), encode_chunk(finish_reason=reason), suffix)).provider()
    result = provider.stream_chat("hi").result()
    assert result.finish_reason == reason
    assert not result.is_whole


def test_stream_with_placeholder_finish_reason_on_each_delta_is_complete(serve):
    reply = build_raw_reply(
        encode_chunk("a", finish_reason="none"), encode_chunk("b", finish_reason="none"), STOP_EVENTS
    )
    assert serve(reply).provider().stream_chat("hi").result().is_whole


def test_stream_with_refusal_delivers_no_tool_call(serve):
    _, stream_body = build_completions_payloads("tool_calls")
    result = serve(build_raw_reply(encode_chunk(refusal="No."), stream_body)).provider().stream_chat("hi").result()
    assert result.finish_reason == "content_filter"
    assert result.tool_calls == ()


@pytest.mark.parametrize("prefix", ["data: ", ""], ids=["data field", "bare line"])
@pytest.mark.parametrize("payload", ['"choices":[{"delta":{"content":"x"}}]}', 'x"}}]}', "}]}", "{", '[{"delta":'])
def test_stream_with_corrupt_json_line_raises_malformed_error(serve, prefix, payload):
    reply = build_raw_reply(encode_chunk("a"), f"{prefix}{payload}\n\n", encode_chunk("b"), STOP_EVENTS)
    provider = serve(reply).provider(retry=NO_RETRY)
    with pytest.raises(MalformedError) as raised:
        provider.stream_chat("hi").result()
    assert raised.value.partial.content == "ab"


@pytest.mark.parametrize("line", ["data: keep-alive", 'data: "ping"', "data: [ping]", 'meta: {"a": 1}', ': {"a"'])
def test_decoder_with_non_payload_line_skips_line(serve, line):
    reply = build_raw_reply(encode_chunk("a"), f"{line}\n\n", encode_chunk("b"), STOP_EVENTS)
    result = serve(reply).provider().stream_chat("hi").result()
    assert result.content == "ab"
    assert result.is_whole


def test_estimated_completion_tokens_after_continuation_covers_all_attempts(serve):
    server = serve(Reply("abcd" * 100, Cut()), Reply(" End.", usage=Usage(110, 2, 112)))
    result = server.provider(retry=FAST_RETRY).stream_chat("hi", continue_on_cut=True).result()
    assert result.estimated_completion_tokens == 102
