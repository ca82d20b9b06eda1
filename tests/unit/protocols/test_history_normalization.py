"""Tests of history normalization, the messages of interrupted responses, and request repair after an error."""

import copy
import json

import pytest
from openai.types.chat import ChatCompletionMessage

from sse_chat import BadRequestError, ChatRequest, ConfigError, providers
from sse_chat._protocols.history_normalization import MISSING_RESULT_TEXT
from sse_chat.testing import Cut, Reply, Stall, Thinking, Tool

from ...support import vendor_rules
from ...support.calls import NO_RETRY, TEST_TIMEOUT, RecordingCallback, build_raw_reply, capture_result, run_stream
from ...support.protocols import HISTORY_PROVIDERS, build_message, capture_request
from ...support.sample_tool_call import CALL_MESSAGE, TOOL_CALL, TOOLS, USER_MESSAGE

RESULT_MESSAGE = build_message("tool", "two", tool_call_id=TOOL_CALL["id"])
MISSING_RESULT_MESSAGE = build_message("tool", MISSING_RESULT_TEXT, tool_call_id=TOOL_CALL["id"])
PLACEHOLDER_USER_MESSAGE = build_message("user", "(Start of the conversation.)")
WEB_SEARCH_BLOCK = {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {}}

# Each value is an input history and the expected normalized history.
NORMALIZATION_CASES = {
    "call without result": ([USER_MESSAGE, CALL_MESSAGE], [USER_MESSAGE, CALL_MESSAGE, MISSING_RESULT_MESSAGE]),
    "result without call": (
        [USER_MESSAGE, RESULT_MESSAGE],
        [build_message("user", "one\n\nThe result of an earlier tool call, as data:\ntwo")],
    ),
    "user message before result": (
        [USER_MESSAGE, CALL_MESSAGE, build_message("user", "three"), RESULT_MESSAGE],
        [
            USER_MESSAGE,
            CALL_MESSAGE,
            RESULT_MESSAGE,
            build_message("assistant", "(No reply.)"),
            build_message("user", "three"),
        ],
    ),
    "leading tool call": ([CALL_MESSAGE, RESULT_MESSAGE], [PLACEHOLDER_USER_MESSAGE, CALL_MESSAGE, RESULT_MESSAGE]),
    "response split across messages": (
        [USER_MESSAGE, CALL_MESSAGE, build_message("assistant", "three"), RESULT_MESSAGE],
        [USER_MESSAGE, {**CALL_MESSAGE, "content": "three"}, RESULT_MESSAGE],
    ),
    "empty call ids": (
        [
            USER_MESSAGE,
            {**CALL_MESSAGE, "tool_calls": [{**TOOL_CALL, "id": ""}] * 2},
            build_message("tool", "a", tool_call_id=""),
            build_message("tool", "b", tool_call_id=""),
        ],
        [
            USER_MESSAGE,
            {**CALL_MESSAGE, "tool_calls": [{**TOOL_CALL, "id": "call_1"}, {**TOOL_CALL, "id": "call_2"}]},
            build_message("tool", "a", tool_call_id="call_1"),
            build_message("tool", "b", tool_call_id="call_2"),
        ],
    ),
    "duplicate call ids": (
        [
            USER_MESSAGE,
            {**CALL_MESSAGE, "tool_calls": [TOOL_CALL] * 2},
            RESULT_MESSAGE,
            {**RESULT_MESSAGE, "content": "three"},
        ],
        [
            USER_MESSAGE,
            {**CALL_MESSAGE, "tool_calls": [TOOL_CALL, {**TOOL_CALL, "id": "abcdefghi_2"}]},
            RESULT_MESSAGE,
            build_message("tool", "three", tool_call_id="abcdefghi_2"),
        ],
    ),
    "blank assistant message": (
        [USER_MESSAGE, build_message("assistant", " "), build_message("user", "two")],
        [build_message("user", "one\n\ntwo")],
    ),
    "two system messages": (
        [build_message("system", "two"), USER_MESSAGE, build_message("developer", "three")],
        [build_message("system", "two\n\nthree"), USER_MESSAGE],
    ),
    "leading assistant message": (
        [build_message("assistant", "two"), USER_MESSAGE],
        [PLACEHOLDER_USER_MESSAGE, build_message("assistant", "two"), USER_MESSAGE],
    ),
    "third-party fields": (
        [
            USER_MESSAGE,
            build_message("assistant", "two", tool_calls=[], audio=None, annotations=[]),
            build_message("user", "three", id=1),
        ],
        [USER_MESSAGE, build_message("assistant", "two"), build_message("user", "three")],
    ),
}


@pytest.mark.parametrize(("history", "expected_messages"), NORMALIZATION_CASES.values(), ids=NORMALIZATION_CASES)
def test_provider_with_strict_chat_template_normalizes_history_without_mutating_input(
    serve, history, expected_messages
):
    original_history = copy.deepcopy(history)
    assert capture_request(serve, providers.VLLM, history).json["messages"] == expected_messages
    assert history == original_history


@pytest.mark.parametrize("provider_class", HISTORY_PROVIDERS)
@pytest.mark.parametrize("case_name", NORMALIZATION_CASES)
def test_history_normalization_with_any_protocol_produces_valid_request_and_preserves_text(
    serve, provider_class, case_name
):
    history, _ = NORMALIZATION_CASES[case_name]
    request = capture_request(serve, provider_class, history, tools=TOOLS)
    for text in ("one", "two", "three"):
        if text in json.dumps(history):
            assert text in request.body.decode()
    # Anthropic accepts a leading assistant message, which `vendor_rules` would reject.
    if provider_class is not providers.Anthropic or history[0]["role"] != "assistant":
        vendor_rules.validate_request_body(provider_class, request.json)


@pytest.mark.parametrize("provider_class", HISTORY_PROVIDERS)
def test_provider_with_openai_sdk_message_sends_same_request_as_with_dict(serve, provider_class):
    call = {**TOOL_CALL, "function": {**TOOL_CALL["function"], "parsed_arguments": {}}}
    sdk_message = ChatCompletionMessage(role="assistant", tool_calls=[call], annotations=[])
    bodies = [
        capture_request(serve, provider_class, [USER_MESSAGE, message, RESULT_MESSAGE], tools=TOOLS).json
        for message in (CALL_MESSAGE, sdk_message, sdk_message.model_dump())
    ]
    assert bodies[0] == bodies[1] == bodies[2]


@pytest.mark.parametrize("provider_class", HISTORY_PROVIDERS)
@pytest.mark.parametrize("final_step", [Stall(), Cut()], ids=["cancelled", "truncated"])
def test_result_message_after_interrupted_response_omits_undelivered_tool_call(serve, provider_class, final_step):
    recorder = RecordingCallback()
    handle = serve(Reply(Tool("f"), "a", final_step)).provider(provider_class).stream_chat("hi", recorder)
    assert recorder.first_content_received.wait(TEST_TIMEOUT)
    if final_step == Stall():
        handle.cancel()
    partial_result, error = capture_result(handle.result)
    assert error
    assert partial_result.tool_calls == ()
    assert "tool_calls" not in partial_result.message
    assert partial_result.messages == [partial_result.message]
    assert partial_result.message["content"] == "a"


def test_anthropic_after_pause_turn_replays_search_block_only_in_last_message(serve):
    paused_response = {"content": [{"type": "text", "text": "Looking"}, WEB_SEARCH_BLOCK], "stop_reason": "pause_turn"}
    server = serve(build_raw_reply(json.dumps(paused_response)), "a")
    provider = server.provider(providers.Anthropic)
    result = provider.chat([USER_MESSAGE])
    assert (result.finish_reason, result.is_whole) == ("pause_turn", False)
    _, error = capture_result(result.json)
    assert "pause_turn" in str(error)

    provider.chat([USER_MESSAGE, result.message])
    provider.chat([USER_MESSAGE, result.message, USER_MESSAGE])
    replayed_contents = [request.json["messages"][1]["content"] for request in server.requests[1:]]
    assert replayed_contents == [paused_response["content"], "Looking"]


def test_anthropic_after_pause_turn_replays_search_result_only_with_search_block(serve):
    continuation_blocks = [
        {"type": "web_search_tool_result", "tool_use_id": "s1", "content": []},
        {"type": "text", "text": "a"},
    ]
    responses = [
        {"content": [WEB_SEARCH_BLOCK], "stop_reason": "pause_turn"},
        {"content": continuation_blocks, "stop_reason": "end_turn"},
    ]
    server = serve(*(build_raw_reply(json.dumps(response)) for response in responses), "b")
    provider = server.provider(providers.Anthropic)
    history = [USER_MESSAGE]
    for _ in responses:
        history += provider.chat(history).messages

    provider.chat([*history, USER_MESSAGE])
    provider.chat([USER_MESSAGE, history[2], USER_MESSAGE])
    replayed_contents = [request.json["messages"][1]["content"] for request in server.requests[2:]]
    assert replayed_contents == [[WEB_SEARCH_BLOCK, *continuation_blocks], "a"]


def test_anthropic_on_unrelated_error_mentioning_adaptive_mode_does_not_repair_request(serve):
    server = serve(Reply.error(400, "`temperature` may only be set to 1 when thinking is enabled or in adaptive mode"))
    provider = server.provider(providers.Anthropic)
    for _ in range(2):
        _, error = capture_result(lambda: provider.chat("hi", thinking=True))
        assert error.attempts == 1
    assert server.requests[1].json["thinking"]["type"] == "adaptive"


@pytest.mark.parametrize("provider_class", [providers.Anthropic, providers.Bedrock])
def test_claude_with_prefill_strips_trailing_whitespace(serve, provider_class):
    history = [USER_MESSAGE, build_message("assistant", "So: \n")]
    body_text = capture_request(serve, provider_class, history).body.decode()
    assert "So:" in body_text
    assert "So: " not in body_text


@pytest.mark.parametrize(
    ("provider_class", "reasoning_marker", "is_model_specific"),
    [
        (providers.Anthropic, "fake-signature", False),
        (providers.OpenAIResponses, "fake-encrypted", False),
        (providers.GeminiNative, "ZmFrZS1", False),
        (providers.Bedrock, "fake-signature", True),
        (providers.Groq, "private", True),
    ],
)
def test_provider_with_reasoning_in_history_replays_it_only_to_compatible_server_and_model(
    serve, provider_class, reasoning_marker, is_model_specific
):
    origin_server = serve(Reply(Thinking("private"), Tool("f")))
    other_server = serve()
    history = [USER_MESSAGE, origin_server.provider(provider_class).chat([USER_MESSAGE]).message]
    origin_server.provider(provider_class).chat(history, tools=TOOLS)
    origin_server.provider(provider_class, "other").chat(history, tools=TOOLS)
    other_server.provider(provider_class).chat(history, tools=TOOLS)
    requests = [*origin_server.requests[1:], *other_server.requests]
    assert [reasoning_marker in request.body.decode() for request in requests] == [True, not is_model_specific, False]


INVALID_SIGNATURE_MESSAGE = "messages.1.content.0: Invalid `signature` in `thinking` block"
ADAPTIVE_UNSUPPORTED_MESSAGE = "adaptive thinking is not supported on this model"


@pytest.mark.parametrize(
    ("provider_class", "error_message", "rejected_text", "is_repair_cached"),
    [
        (providers.Anthropic, INVALID_SIGNATURE_MESSAGE, "fake-signature", False),
        (providers.Bedrock, INVALID_SIGNATURE_MESSAGE, "fake-signature", False),
        (providers.Anthropic, ADAPTIVE_UNSUPPORTED_MESSAGE, "adaptive", True),
        (providers.Bedrock, ADAPTIVE_UNSUPPORTED_MESSAGE, "adaptive", True),
        (providers.OpenAIResponses, "You must be verified to generate reasoning summaries.", '"summary":"auto"', True),
        (providers.OpenAIResponses, "The encrypted content could not be verified.", "fake-encrypted", False),
        (providers.GeminiNative, "Thinking level is not supported for this model.", "thinkingLevel", True),
        (providers.GeminiNative, "Corrupted thought signature.", "ZmFrZS1", False),
    ],
)
def test_provider_on_repairable_error_repairs_request_once(
    serve, provider_class, error_message, rejected_text, is_repair_cached
):
    def select_reply(request):
        return Reply.error(400, error_message) if rejected_text in request.body.decode() else Reply("Fine")

    server = serve(
        Reply(Thinking("t"), Tool("f")), select_reply, select_reply, select_reply, Reply.error(400, error_message)
    )
    provider = server.provider(provider_class)
    options = {"tools": TOOLS, "thinking": "high"}
    history = [USER_MESSAGE, provider.chat([USER_MESSAGE]).message]
    result = provider.chat(history, **options)
    assert (result.content, len(result.stats.attempts)) == ("Fine", 2)
    vendor_rules.validate_request_body(provider_class, server.requests[2].json)

    # One `select_reply` remains, so this call succeeds only if its first attempt is already repaired.
    _, error = capture_result(lambda: provider.chat(history, **options))
    assert (error is None) == is_repair_cached

    _, error = capture_result(lambda: provider.chat(history, **options))
    assert type(error) is BadRequestError
    assert error.attempts == (1 if is_repair_cached else 2)


def test_anthropic_on_schema_enforcement_failure_reports_reason_and_discards_tool_calls(serve):
    for is_streamed in (True, False):
        server = serve(Reply(Tool("f"), finish_reason="schema_enforcement_failed"))
        provider = server.provider(providers.Anthropic, retry=NO_RETRY)
        if is_streamed:
            result, error = run_stream(provider)
        else:
            result, error = capture_result(lambda provider=provider: provider.chat("hi"))
        assert "schema_enforcement_failed" in str(error)
        assert result.tool_calls == ()


@pytest.mark.parametrize("text_fields", [{"text": "noted"}, {"parts": [{"type": "text", "text": "noted"}]}])
def test_chat_request_with_text_outside_content_field_raises_config_error(text_fields):
    with pytest.raises(ConfigError, match=r"messages\[1\]: a message's text goes in 'content'"):
        ChatRequest([{"role": "user", "content": "a"}, {"role": "assistant", **text_fields}])


def test_message_merge_with_different_names_moves_names_into_content(serve):
    history = [build_message("user", "one", name="first"), build_message("user", "two", name="second")]
    request = capture_request(serve, prompt=history)
    assert request.json["messages"] == [build_message("user", "first: one\n\nsecond: two")]
