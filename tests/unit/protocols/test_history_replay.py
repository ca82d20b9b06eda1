"""Tests of replaying `result.message` to the same or another vendor, and of `ChatResult.json()`."""

import json

import pytest

import sse_chat
from sse_chat import ChatResult, ToolCall, providers
from sse_chat.testing import Reply, Thinking, Tool

from ...support.calls import STOP_EVENTS, TEST_TIMEOUT, build_raw_reply, encode_chunk

TOOLS = [{"type": "function", "function": {"name": "weather"}}]
TOOL_CALL_REPLY = Reply(
    Thinking("private"), Thinking(" thought"), "Checking", Tool("weather", {"city": "Oslo"}, id="fn.weather:0")
)
REASONING_PROVIDERS = [providers.DeepSeek, providers.Anthropic, providers.OpenAIResponses]


def replay_response(serve, source_class, target_class, reply=TOOL_CALL_REPLY, is_streamed=True, edited_fields=None):
    """Receive `reply` through `source_class`, store the history as JSON, and send it through `target_class`.

    `serve` starts the FakeServer for both calls. The first call streams if `is_streamed` is true. `edited_fields`
    overrides fields of the assistant message before it is stored.

    Returns:
        The messages that follow the user message in the body of the second request.
    """
    server = serve(reply, "Rain")
    history = [{"role": "user", "content": "Weather?"}]
    provider = server.provider(source_class)
    if is_streamed:
        result = provider.stream_chat(history, tools=TOOLS).result(TEST_TIMEOUT)
    else:
        result = provider.chat(history, tools=TOOLS)
    history.append({**result.message, **(edited_fields or {})})
    history.extend({"role": "tool", "tool_call_id": call.id, "content": "wet"} for call in result.tool_calls)
    assert server.provider(target_class).chat(json.loads(json.dumps(history)), tools=TOOLS).content == "Rain"
    body = server.requests[1].json
    assert "provider_state" not in str(body)
    return (body.get("messages") or body["input"])[1:]


@pytest.mark.parametrize("is_streamed", [True, False])
def test_replay_to_same_vendor_includes_reasoning(serve, is_streamed):
    message, tool_result = replay_response(serve, providers.DeepSeek, providers.DeepSeek, is_streamed=is_streamed)
    assert (message["reasoning_content"], message["content"]) == ("private thought", "Checking")
    assert message["tool_calls"][0]["id"] == tool_result["tool_call_id"] == "fn.weather:0"

    signed_reply = Reply(Thinking("t"), "Checking", Tool("weather", {"city": "Oslo"}, id="toolu_1"))
    message, tool_result = replay_response(serve, providers.Anthropic, providers.Anthropic, signed_reply, is_streamed)
    assert message["content"] == [
        {"type": "thinking", "thinking": "t", "signature": "fake-signature"},
        {"type": "text", "text": "Checking"},
        {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {"city": "Oslo"}},
    ]
    assert tool_result["content"][0]["tool_use_id"] == "toolu_1"

    items = replay_response(serve, providers.OpenAIResponses, providers.OpenAIResponses, is_streamed=is_streamed)
    assert [item["type"] for item in items] == ["reasoning", "message", "function_call", "function_call_output"]
    assert items[0]["encrypted_content"] == "fake-encrypted"
    assert items[2]["call_id"] == items[3]["call_id"]


@pytest.mark.parametrize("source_class", REASONING_PROVIDERS)
@pytest.mark.parametrize(
    "target_class", [*REASONING_PROVIDERS, providers.OpenAI, providers.Mistral, providers.Moonshot]
)
def test_replay_to_other_vendor_includes_tool_calls_and_omits_reasoning(serve, source_class, target_class):
    sent_text = str(replay_response(serve, source_class, target_class))
    assert all(text in sent_text for text in ("Checking", "weather", "Oslo", "wet"))
    has_reasoning = any(marker in sent_text for marker in ("private", "fake-signature", "fake-encrypted"))
    assert has_reasoning == (source_class is target_class)


def test_replay_to_other_vendor_adapts_call_ids_and_required_fields(serve):
    message, tool_result = replay_response(serve, providers.Moonshot, providers.Mistral)
    assert set(message) == {"role", "content", "tool_calls"}
    assert message["tool_calls"][0]["id"] == tool_result["tool_call_id"]
    assert tool_result["tool_call_id"].isalnum()
    assert len(tool_result["tool_call_id"]) == 9

    message, tool_result = replay_response(serve, providers.Moonshot, providers.Anthropic)
    assert message["content"][1]["id"] == tool_result["content"][0]["tool_use_id"]
    assert message["content"][1]["id"].isalnum()

    for target_class in (providers.DeepSeek, providers.Moonshot):
        assert replay_response(serve, providers.Anthropic, target_class)[0]["reasoning_content"] == " "

    call = replay_response(serve, providers.Anthropic, providers.Gemini)[0]["tool_calls"][0]
    assert call["extra_content"] == {"google": {"thought_signature": "skip_thought_signature_validator"}}


def test_replay_after_fragmented_reasoning_includes_reassembled_fields(serve):
    extra_content = {"google": {"thought_signature": "sig"}}
    call_chunk = encode_chunk(tool_calls=[{"id": "", "function": {"name": "weather"}}])
    signature_chunk = encode_chunk(tool_calls=[{"extra_content": extra_content}])
    reply = build_raw_reply(call_chunk + signature_chunk + STOP_EVENTS)
    message = replay_response(serve, providers.Gemini, providers.Gemini, reply)[0]
    assert message["tool_calls"][0]["extra_content"] == extra_content

    text_detail = {"type": "reasoning.text", "index": 0}
    encrypted_detail = {"type": "reasoning.encrypted", "index": 0, "data": "x"}
    fragments = [
        {**text_detail, "text": "a"},
        {**text_detail, "text": "b"},
        {**text_detail, "signature": "sig"},
        encrypted_detail,
    ]
    chunks = [encode_chunk(reasoning=fragment.get("text"), reasoning_details=[fragment]) for fragment in fragments]
    reply = build_raw_reply("".join(chunks) + encode_chunk("c") + STOP_EVENTS)
    message = replay_response(serve, providers.OpenRouter, providers.OpenRouter, reply)[0]
    assert message["reasoning_details"] == [{**text_detail, "text": "ab", "signature": "sig"}, encrypted_detail]

    message = replay_response(serve, providers.Mistral, providers.Mistral)[0]
    assert [part["type"] for part in message["content"]] == ["thinking", "text"]


@pytest.mark.parametrize("provider_class", REASONING_PROVIDERS)
def test_replay_after_content_edit_sends_edited_content(serve, provider_class):
    sent_text = str(replay_response(serve, provider_class, provider_class, edited_fields={"content": "Edited"}))
    assert "Edited" in sent_text
    assert "Checking" not in sent_text


@pytest.mark.parametrize("provider_class", [*REASONING_PROVIDERS, providers.GeminiNative, providers.Bedrock])
def test_replay_after_arguments_edit_sends_edited_arguments(serve, provider_class):
    server = serve(TOOL_CALL_REPLY)
    message = server.provider(provider_class).chat("hi").message
    message["tool_calls"][0]["function"]["arguments"] = '{"city": "Bergen"}'
    server.provider(provider_class).chat([{"role": "user", "content": "hi"}, message], tools=TOOLS)
    assert b"Bergen" in server.requests[1].body
    assert b"Oslo" not in server.requests[1].body


def test_compatible_provider_with_reasoning_in_history_replays_it_only_to_origin_server(serve):
    origin_server = serve(TOOL_CALL_REPLY)
    other_server = serve()
    history = [{"role": "user", "content": "hi"}, origin_server.provider().chat("hi").message]
    origin_server.provider().chat(history)
    other_server.provider().chat(history)
    assert origin_server.requests[1].json["messages"][1]["reasoning_content"] == "private thought"
    assert "private" not in str(other_server.requests[0].json)


def test_replay_with_reasoning_details_object_sends_object(serve):
    fragments = [{"thinking": "a"}, {"thinking": "b"}, {"signature": "sig"}]
    chunks = [encode_chunk(reasoning_details={"type": "thinking", **fragment}) for fragment in fragments]
    reply = build_raw_reply("".join(chunks) + encode_chunk("c") + STOP_EVENTS)
    message = replay_response(serve, providers.AIHubMix, providers.AIHubMix, reply)[0]
    assert message["reasoning_details"] == {"type": "thinking", "thinking": "ab", "signature": "sig"}


def test_result_message_with_reasoning_round_trips_in_format_version_1(serve):
    """Assert the exact format of `result.message`. Applications persist it, so later releases must still read it."""
    stored_message = {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}}],
        "provider_state": {"version": 1, "vendor": "deepseek", "thinking": "t", "thinking_field": "reasoning_content"},
    }
    server = serve(Reply(Thinking("t"), Tool("f", id="c")))
    provider = server.provider(providers.DeepSeek)
    assert provider.chat("hi").message == stored_message
    provider.chat([{"role": "user", "content": "hi"}, stored_message])
    assert server.requests[1].json["messages"][1]["reasoning_content"] == "t"


@pytest.mark.parametrize("provider_class", REASONING_PROVIDERS)
def test_result_json_with_incomplete_response_raises_error_matching_finish_reason(serve, provider_class):
    server = serve('{"a": 1}', Reply("12", finish_reason="length"), Reply(finish_reason="content_filter"))
    provider = server.provider(provider_class)
    assert provider.chat("hi").json() == {"a": 1}
    with pytest.raises(sse_chat.TruncatedError, match="max_tokens"):
        provider.chat("hi").json()
    with pytest.raises(sse_chat.ModerationError, match="refused"):
        provider.chat("hi").json()


def test_result_json_without_schema_accepts_only_json_content():
    assert ChatResult("```json\n[1]\n```\n").json() == [1]
    with pytest.raises(sse_chat.MalformedError, match="not JSON"):
        ChatResult("Sure!").json()
    with pytest.raises(sse_chat.MalformedError, match="tool"):
        ChatResult(tool_calls=(ToolCall("1", "f"),)).json()
