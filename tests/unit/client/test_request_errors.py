"""Tests of request-specific errors, which the circuit breaker does not count, and of retries after invalid output."""

import json
import time

import pytest
from pydantic import BaseModel

import sse_chat
from sse_chat import Router, Timeouts, ToolLoop
from sse_chat.providers import Anthropic, Bedrock, GeminiNative, Groq, LlamaCpp, Ollama, OpenAIResponses, OpenRouter
from sse_chat.testing import Reply, Stall, Thinking, Tool

from ...support.calls import FAST_RETRY, NO_RETRY, build_raw_reply, capture_result, encode_event, run_stream


def build_failed_response(code):
    return build_raw_reply(
        encode_event({"type": "response.failed", "response": {"status": "failed", "error": {"code": code}}})
    )


def build_gemini_reply(finish_reason):
    return build_raw_reply(encode_event({"candidates": [{"finishReason": finish_reason}]}))


def build_bedrock_error(message):
    return build_raw_reply(
        json.dumps({"message": message}), status=424, headers={"x-amzn-errortype": "ModelErrorException"}
    )


INVALID_REQUESTS = {
    "invalid image": (OpenAIResponses, build_failed_response("invalid_base64_image")),
    "image size": (OpenAIResponses, build_failed_response("image_too_small")),
    "policy": (OpenAIResponses, build_failed_response("misalignment_policy_violation")),
    "no image": (GeminiNative, build_gemini_reply("NO_IMAGE")),
    "signature": (GeminiNative, build_gemini_reply("MISSING_THOUGHT_SIGNATURE")),
    "file access": (GeminiNative, Reply.error(403, "You do not have permission to access the File f1.")),
    "file id": (Anthropic, Reply.error(404, "File not found: file_1")),
    "modality": (OpenRouter, Reply.error(404, "No endpoints found that support image input")),
    "template": (LlamaCpp, Reply.error(500, "Jinja Exception: Conversation roles must alternate")),
    "image format": (Ollama, Reply.error(500, "failed to process inputs: image: unknown format")),
}
INVALID_OUTPUTS = {
    "groq": (Groq, Reply.error(400, "The call is invalid.", code="tool_use_failed")),
    "groq json": (Groq, Reply.error(400, "The JSON is invalid.", code="json_validate_failed")),
    "ollama": (Ollama, Reply.error(500, "error parsing tool call: raw='insufficient balance'")),
    "llama.cpp": (
        LlamaCpp,
        build_raw_reply(encode_event({"error": {"code": 500, "message": "Failed to parse input at pos 4: <a>"}})),
    ),
    "gemini": (GeminiNative, build_gemini_reply("MALFORMED_FUNCTION_CALL")),
    "anthropic": (Anthropic, Reply(Thinking("Hm."), finish_reason="schema_enforcement_failed")),
    "bedrock": (Bedrock, build_bedrock_error("Model produced invalid sequence as part of ToolUse.")),
    "bedrock reason": (Bedrock, Reply(Thinking("Hm."), finish_reason="malformed_tool_use")),
    "arguments": (Groq, Reply(Tool("get_order_status", '{"order_id": '))),
}


class Label(BaseModel):
    name: str


def get_order_status(order_id: int) -> str:
    """Get the status of an order."""
    return "delivered"


@pytest.mark.parametrize("case_name", INVALID_REQUESTS | INVALID_OUTPUTS)
def test_breaker_after_request_specific_error_counts_no_failure(serve, case_name):
    provider_class, reply = (INVALID_REQUESTS | INVALID_OUTPUTS)[case_name]
    router = Router([serve(reply).provider(provider_class, name="primary", retry=NO_RETRY)])
    assert not run_stream(router)[0].is_whole
    assert router.health()["primary"].failures == 0


@pytest.mark.parametrize(("provider_timeout", "expected_failure_count"), [(300, 0), (None, 0), (0.05, 1)])
def test_breaker_with_call_timeout_below_provider_timeout_counts_no_failure(
    serve, provider_timeout, expected_failure_count
):
    provider = serve(Reply(Stall())).provider(name="primary", timeouts=Timeouts(first_token=provider_timeout))
    router = Router([provider])
    assert run_stream(router, timeouts=Timeouts(first_token=0.05))[1] is not None
    assert router.health()["primary"].failures == expected_failure_count


@pytest.mark.parametrize("is_routed", [False, True])
@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("case_name", INVALID_OUTPUTS)
def test_tool_loop_after_invalid_output_requests_another_generation(serve, case_name, is_streamed, is_routed):
    provider_class, reply = INVALID_OUTPUTS[case_name]
    server = serve(reply, Reply(Tool("get_order_status", {"order_id": 7})), "Delivered.")
    provider = server.provider(provider_class, retry=NO_RETRY)
    tool_loop = ToolLoop(Router([provider]) if is_routed else provider, [get_order_status])
    result = tool_loop.stream("hi").result() if is_streamed else tool_loop.chat("hi")
    assert result.content == "Delivered."


@pytest.mark.parametrize("case_name", ["groq json", "ollama", "gemini", "bedrock"])
def test_typed_chat_after_invalid_output_requests_another_generation(serve, case_name):
    provider_class, reply = INVALID_OUTPUTS[case_name]
    provider = serve(reply, '{"name": "billing"}').provider(provider_class, retry=FAST_RETRY)
    assert provider.chat("hi", response_format=Label).parsed == Label(name="billing")


def test_typed_chat_with_repeated_invalid_output_stops_at_attempt_limit(serve):
    server = serve(INVALID_OUTPUTS["groq json"][1])
    error = capture_result(lambda: server.provider(Groq, retry=FAST_RETRY).chat("hi", response_format=Label))[1]
    assert isinstance(error, sse_chat.MalformedError)
    assert isinstance(error, sse_chat.APIError)
    assert error.code == "json_validate_failed"
    assert len(server.requests) == FAST_RETRY.attempts


@pytest.mark.parametrize(
    "message",
    [
        "Trying to keep the first 9000 tokens when context the overflows.",
        "The model is loaded with context length of only 4096 tokens, which is not enough.",
        "Reached context length of 4096 tokens with model (arch: llama)",
        "Cannot truncate prompt with n_keep (9000) >= n_ctx (4096)",
        "The number of tokens to keep from the initial prompt is greater than the context length",
    ],
)
def test_provider_on_lm_studio_overflow_message_raises_context_length_error(serve, message):
    body = {"error": message}
    error_event = "event: error\n" + encode_event({"error": {"message": message}, "message": message})
    for reply in (
        build_raw_reply(json.dumps(body), status=400),
        build_raw_reply(json.dumps(body)),
        build_raw_reply(encode_event(body)),
        build_raw_reply(error_event),
    ):
        assert type(run_stream(serve(reply).provider())[1]) is sse_chat.ContextLengthError


@pytest.mark.parametrize("fragment", ["a", "1", " ", "a.", "a: ", "invalid_image", "retry in 1", "Limit 1 "])
def test_error_classification_with_long_repetitive_text_finishes_within_cpu_time_limit(serve, fragment):
    text = fragment * (400_000 // len(fragment))
    provider = serve(build_raw_reply(encode_event({"error": {"message": text, "code": text}}))).provider(retry=NO_RETRY)
    start_time = time.thread_time()
    with pytest.raises(sse_chat.APIError):
        provider.chat("hi")
    assert time.thread_time() - start_time < 2
