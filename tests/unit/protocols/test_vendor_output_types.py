"""Tests of protocol-specific output: fallbacks, compaction, streamed arguments, commentary and custom tools."""

import json

import pytest

from sse_chat import MalformedError, providers

from ...support.calls import NO_RETRY, STOP_EVENTS, build_raw_reply, encode_chunk, encode_event

USER_MESSAGE = {"role": "user", "content": "hi"}
TOOL_USE_BLOCK = {"type": "tool_use", "id": "t1", "name": "delete_drafts", "input": {}}
FALLBACK_BLOCK = {"type": "fallback", "from": {"model": "first"}, "to": {"model": "second"}}
TEXT_BLOCK = {"type": "text", "text": "Hi"}


def build_block_events(index, block, *deltas, **stop_fields):
    return [
        {"type": "content_block_start", "index": index, "content_block": block},
        *({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": index, **stop_fields},
    ]


def build_anthropic_reply(events, stop_reason="end_turn", usage=None):
    start_event = {"type": "message_start", "message": {"model": "first", "content": []}}
    delta_event = {"type": "message_delta", "delta": {"stop_reason": stop_reason}, "usage": usage}
    return build_raw_reply(*map(encode_event, [start_event, *events, delta_event, {"type": "message_stop"}]))


def capture_replayed_blocks(server, result):
    """Send `result.message` in a second request to `server`, and return the content blocks sent for that message."""
    server.provider(providers.Anthropic).chat([USER_MESSAGE, result.message, USER_MESSAGE])
    return server.requests[-1].json["messages"][1]["content"]


@pytest.mark.parametrize("is_incomplete", [True, False])
def test_anthropic_after_model_fallback_discards_tool_calls_and_thinking_of_first_model(serve, is_incomplete):
    events = [
        *build_block_events(0, {"type": "thinking", "thinking": "Hm", "signature": "s"}),
        *build_block_events(1, TOOL_USE_BLOCK, incomplete=is_incomplete),
        *build_block_events(1 if is_incomplete else 2, FALLBACK_BLOCK),
        *build_block_events(3, TEXT_BLOCK),
    ]
    server = serve(build_anthropic_reply(events), "ok")
    result = server.provider(providers.Anthropic).stream_chat("hi").result()
    assert (result.tool_calls, result.model, result.is_whole) == ((), "second", True)
    assert capture_replayed_blocks(server, result) == [FALLBACK_BLOCK, TEXT_BLOCK]


def test_anthropic_with_incomplete_tool_call_in_complete_response_raises_malformed_error(serve):
    reply = build_anthropic_reply(build_block_events(0, TOOL_USE_BLOCK, incomplete=True), "tool_use")
    with pytest.raises(MalformedError):
        serve(reply).provider(providers.Anthropic).stream_chat("hi").result()


@pytest.mark.parametrize("summary_fields", [{"content": "Summary"}, {}])
def test_anthropic_after_compaction_delta_replays_encrypted_content(serve, summary_fields):
    delta = {"type": "compaction_delta", "encrypted_content": "opaque", **summary_fields}
    events = [*build_block_events(0, {"type": "compaction"}, delta), *build_block_events(1, TEXT_BLOCK)]
    server = serve(build_anthropic_reply(events), "ok")
    result = server.provider(providers.Anthropic).stream_chat("hi").result()
    expected_block = {"type": "compaction", "encrypted_content": "opaque", **summary_fields}
    assert capture_replayed_blocks(server, result)[0] == expected_block


def test_anthropic_usage_with_iterations_counts_each_billed_iteration_once(serve):
    iterations = [
        {"type": "message", "model": "unbilled", "input_tokens": 9000, "output_tokens": 0},
        {"type": "message", "model": "first", "input_tokens": 1000, "output_tokens": 100},
        {"type": "message", "model": "second", "input_tokens": 4, "output_tokens": 1},
        {"type": "advisor_message", "model": "advisor", "input_tokens": 200, "output_tokens": 20},
        {"type": "fallback_message", "model": "second", "input_tokens": 6, "output_tokens": 2},
    ]
    usage = {"input_tokens": 10, "output_tokens": 3, "iterations": iterations}
    reply = build_anthropic_reply(build_block_events(0, TEXT_BLOCK), usage=usage)
    result = serve(reply).provider(providers.Anthropic).stream_chat("hi").result()
    assert (result.total_usage.prompt_tokens, result.total_usage.completion_tokens) == (1210, 123)
    assert result.extra["iterations"] == iterations


def build_gemini_reply(parts):
    candidates = [*({"content": {"parts": [part]}} for part in parts), {"finishReason": "STOP"}]
    return build_raw_reply(*(encode_event({"candidates": [candidate]}) for candidate in candidates))


def build_argument_part(json_path, **fields):
    return {"functionCall": {"partialArgs": [{"jsonPath": json_path, **fields}], "willContinue": True}}


CALL_START_PART = {"functionCall": {"name": "order", "willContinue": True}, "thoughtSignature": "s"}
CALL_END_PART = {"functionCall": {}}


def test_gemini_with_partial_args_assembles_and_replays_tool_calls(serve):
    parts = [
        CALL_START_PART,
        build_argument_part("$.items[0].name", stringValue="te", willContinue=True),
        build_argument_part("$.items[0].name", stringValue="a"),
        build_argument_part(r"$.items[1]['it\'s.a key']", numberValue=0),
        build_argument_part("$.gift", boolValue=False),
        build_argument_part('$["coupon"]', nullValue=None),
        CALL_END_PART,
        {"functionCall": {"name": "pay", "partialArgs": [{"jsonPath": "$.sum", "numberValue": 2}]}},
    ]
    expected = [{"items": [{"name": "tea"}, {"it's.a key": 0}], "gift": False, "coupon": None}, {"sum": 2}]
    server = serve(build_gemini_reply(parts), "ok")
    provider = server.provider(providers.VertexAI)
    result = provider.stream_chat("hi").result()
    assert [json.loads(call.arguments) for call in result.tool_calls] == expected

    outputs = [{"role": "tool", "tool_call_id": call.id, "content": "ok"} for call in result.tool_calls]
    provider.chat([USER_MESSAGE, result.message, *outputs])
    assert server.requests[-1].json["contents"][1]["parts"] == [
        {"functionCall": {"name": "order", "args": expected[0]}, "thoughtSignature": "s"},
        {"functionCall": {"name": "pay", "args": expected[1]}},
    ]


@pytest.mark.parametrize("json_path", [None, "$.a[999999999]", "$[0]", "$..a", "$" + ".a" * 200])
def test_gemini_with_malformed_partial_args_raises_malformed_error(serve, json_path):
    parts = (
        [CALL_START_PART, build_argument_part(json_path, numberValue=1), CALL_END_PART]
        if json_path
        else [CALL_START_PART]
    )
    with pytest.raises(MalformedError) as exc_info:
        serve(build_gemini_reply(parts)).provider(providers.VertexAI).stream_chat("hi").result()
    assert exc_info.value.partial.tool_calls == ()


def build_message_item(phase, text):
    return {"type": "message", "id": phase, "phase": phase, "content": [{"type": "output_text", "text": text}]}


def build_responses_reply(output, is_streamed):
    response = {"status": "completed", "output": output}
    if not is_streamed:
        return build_raw_reply(json.dumps(response))
    events = []
    for index, item in enumerate(output):
        empty_item = {**item, "content": []} if "content" in item else {**item, "input": ""}
        events.append({"type": "response.output_item.added", "output_index": index, "item": empty_item})
        for part in item.get("content", ()):
            for character in part["text"]:
                events.append({"type": "response.output_text.delta", "output_index": index, "delta": character})
            events.append({"type": "response.output_text.done", "output_index": index, "text": part["text"]})
        events.append({"type": "response.output_item.done", "output_index": index, "item": item})
    return build_raw_reply(*map(encode_event, [*events, {"type": "response.completed", "response": response}]))


@pytest.mark.parametrize("is_streamed", [True, False])
@pytest.mark.parametrize("response_format", [{"type": "json_object"}, None])
def test_responses_api_with_json_format_delivers_commentary_as_thinking(serve, is_streamed, response_format):
    output = [build_message_item("commentary", "Searching."), build_message_item("final_answer", '{"a": 1}')]
    server = serve(build_responses_reply(output, is_streamed), "ok")
    provider = server.provider(providers.OpenAIResponses)
    result = provider.stream_chat("hi", response_format=response_format).result()
    expected = ("Searching.", '{"a": 1}') if response_format else ("", 'Searching.{"a": 1}')
    assert (result.thinking, result.content) == expected

    provider.chat([USER_MESSAGE, result.message, USER_MESSAGE])
    assert server.requests[-1].json["input"][1:-1] == output


@pytest.mark.parametrize("is_streamed", [True, False])
@pytest.mark.parametrize("id_fields", [{"id": "ctc_1"}, {}])
def test_responses_api_with_custom_tool_delivers_and_replays_tool_call(serve, is_streamed, id_fields):
    call = {"type": "custom_tool_call", "call_id": "c1", "name": "run_sql", "input": 'SELECT "a"', **id_fields}
    output = [{"type": "reasoning", "id": "rs_1", "summary": []}, call] if id_fields else [call]
    tools = [{"type": "custom", "name": "run_sql"}]
    server = serve(build_responses_reply(output, is_streamed), "ok")
    provider = server.provider(providers.OpenAIResponses)
    result = provider.stream_chat("hi", tools=tools).result()
    assert [json.loads(call.arguments) for call in result.tool_calls] == [{"input": 'SELECT "a"'}]

    provider.chat([USER_MESSAGE, result.message, {"role": "tool", "tool_call_id": "c1", "content": "1"}], tools=tools)
    *_, replayed_call, replayed_output = server.requests[-1].json["input"]
    assert replayed_call == call
    assert replayed_output == {"type": "custom_tool_call_output", "call_id": "c1", "output": "1"}


@pytest.mark.parametrize("item_type", ["apply_patch_call", "computer_call", "shell_call", "mcp_approval_request"])
def test_responses_api_with_unsupported_client_tool_call_returns_incomplete_result(serve, item_type):
    message = build_message_item("commentary", "Working.")
    output = [message, {"type": "reasoning", "id": "rs_1"}, {"type": item_type, "call_id": "c1"}]
    server = serve(build_responses_reply(output, is_streamed=True), "ok")
    provider = server.provider(providers.OpenAIResponses)
    result = provider.stream_chat("hi").result()
    assert not result.is_whole

    provider.chat([USER_MESSAGE, result.message, USER_MESSAGE])
    assert server.requests[-1].json["input"][1:-1] == [message]


def test_responses_api_with_server_side_shell_call_returns_complete_result(serve):
    calls = [{"type": item_type, "call_id": "c1"} for item_type in ("shell_call", "shell_call_output")]
    reply = build_responses_reply([*calls, build_message_item("final_answer", "Hi")], is_streamed=True)
    assert serve(reply).provider(providers.OpenAIResponses).stream_chat("hi").result().is_whole


def test_chat_completions_with_custom_tool_call_raises_malformed_error(serve):
    call = {"index": 0, "id": "c1", "type": "custom", "custom": {"name": "run_sql", "input": "SELECT 1"}}
    provider = serve(build_raw_reply(encode_chunk("a", tool_calls=[call]), STOP_EVENTS)).provider(retry=NO_RETRY)
    with pytest.raises(MalformedError, match="custom tool"):
        provider.stream_chat("hi").result()
