"""Tests of the native protocols of Ollama, Gemini, Vertex AI and Bedrock (Converse)."""

import json
import sys

import orjson
import pytest
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from botocore.eventstream import EventStreamBuffer

import sse_chat
from sse_chat import ConfigError, Router, Usage, providers
from sse_chat.testing import Cut, Reply, Stall, Thinking, Tool
from sse_chat.testing._encoders.bedrock import encode_frame

from ...support import vendor_rules
from ...support.calls import (
    NO_RETRY,
    TEST_TIMEOUT,
    RecordingCallback,
    build_raw_reply,
    capture_result,
    encode_event,
    run_stream,
)
from ...support.protocols import capture_request, encode_gemini_chunk
from ...support.sample_request import HISTORY, OPTIONS, PARTS, SCHEMA, TOOL

NATIVE_PROVIDERS = [providers.Ollama, providers.GeminiNative, providers.VertexAI, providers.Bedrock]
INLINE_IMAGE_HISTORY = [{"role": "user", "content": PARTS[:2]}, *HISTORY[1:]]
TOOL_ARGUMENTS = {"city": "Oslo"}
STOP_FRAME = encode_frame("messageStop", {"stopReason": "end_turn"})


def encode_text_frame(text):
    return encode_frame("contentBlockDelta", {"contentBlockIndex": 0, "delta": {"text": text}})


def build_tool_use_block(call_id):
    return {"toolUse": {"toolUseId": call_id, "name": "weather", "input": TOOL_ARGUMENTS}}


@pytest.mark.parametrize("provider_class", NATIVE_PROVIDERS)
def test_native_provider_with_streaming_returns_same_result_as_without_streaming(serve, provider_class):
    reply = Reply(Thinking("t"), "a", "b", Tool("f", TOOL_ARGUMENTS), Tool("g"), usage=Usage(3, 4, 7))
    provider = serve(reply).provider(provider_class)
    recorder = RecordingCallback()
    streamed_result, _ = run_stream(provider, recorder)
    results = [streamed_result, provider.chat("hi")]
    assert recorder.event_types == ["thinking", "content", "content", "tool_call", "tool_call", "complete"]
    for result in results:
        assert (result.content, result.thinking, result.finish_reason) == ("ab", "t", "tool_calls")
        parsed_calls = [(call.name, json.loads(call.arguments)) for call in result.tool_calls]
        assert parsed_calls == [("f", TOOL_ARGUMENTS), ("g", {})]
        assert result.usage == result.total_usage == Usage(3, 4, 7)
        assert result.model == "fake"
    assert len({call.id for result in results for call in result.tool_calls}) == 4


@pytest.mark.parametrize("provider_class", NATIVE_PROVIDERS)
def test_native_provider_on_stream_interruption_ends_call(serve, provider_class):
    server = serve(Reply("a", Cut()), Reply("a", finish_reason=None), Reply("a", Stall(0.01)))
    provider = server.provider(provider_class, retry=NO_RETRY)
    for _ in range(2):  # a dropped connection, then a body that ends without a finish reason
        _, error = run_stream(provider)
        assert type(error) is sse_chat.TruncatedError

    partial_result, error = run_stream(provider, timeouts=sse_chat.Timeouts(idle=0.1))
    assert (partial_result.content, error.phase) == ("a", "idle")

    recorder = RecordingCallback()
    handle = provider.stream_chat("hi", recorder)
    assert recorder.first_content_received.wait(TEST_TIMEOUT)
    assert handle.cancel()
    assert server.requests[3].client_left.wait(TEST_TIMEOUT)


def test_ollama_request_with_all_options_matches_wire_format(serve, monkeypatch):
    # Allow `response_format` together with `tools`, so that one request contains every field.
    monkeypatch.setattr(providers.Ollama, "supports_format_with_tools", True)
    arguments = {"num_ctx": 8192, "keep_alive": "1h"}
    request = capture_request(serve, providers.Ollama, INLINE_IMAGE_HISTORY, arguments=arguments, **OPTIONS)
    calls = [{"id": call_id, "function": {"name": "weather", "arguments": TOOL_ARGUMENTS}} for call_id in ("c1", "c2")]
    assert request.json == {
        "model": "m",
        "messages": [
            {"role": "system", "content": "Be brief"},
            {"role": "user", "content": "Look", "images": ["AAAA"]},
            {"role": "assistant", "content": "Checking", "tool_calls": calls},
            *({**message, "tool_name": "weather"} for message in HISTORY[2:]),
        ],
        "stream": True,
        "truncate": False,
        "shift": False,
        "keep_alive": "1h",
        "think": "high",
        "options": {"num_ctx": 8192, "num_predict": 9, "temperature": 0},
        "tools": [TOOL],
        "format": SCHEMA,
    }
    with pytest.raises(ConfigError, match="Path or a data: URL"):
        capture_request(serve, providers.Ollama, HISTORY)


def test_router_config_with_vendor_specific_argument_includes_it_in_request(serve, tmp_path):
    server = serve()
    config_path = tmp_path / "r.toml"
    config_path.write_text(f'[providers.a]\nmodel="ollama/m"\nbase_url="{server.url}"\nnum_ctx=99')
    Router.from_toml(config_path).chat("hi", extra_body={"options": {"seed": 1}})
    assert server.requests[0].json["options"] == {"num_ctx": 99, "seed": 1}


def test_gemini_request_with_all_options_matches_wire_format(serve, monkeypatch):
    # Allow `response_format` together with `tools`, so that one request contains every field.
    monkeypatch.setattr(providers.GeminiNative, "supports_format_with_tools", True)
    request = capture_request(serve, providers.GeminiNative, INLINE_IMAGE_HISTORY, **OPTIONS)
    assert request.path == "/v1/models/m:streamGenerateContent?alt=sse"
    assert request.headers["x-goog-api-key"] == "sk-fake-key"
    call_part = {"functionCall": {"name": "weather", "args": TOOL_ARGUMENTS}}
    signed_call_part = {**call_part, "thoughtSignature": "skip_thought_signature_validator"}
    result_parts = [
        {"functionResponse": {"name": "weather", "response": {"output": text}}} for text in ("Rain", "Wind")
    ]
    assert request.json == {
        "systemInstruction": {"parts": [{"text": "Be brief"}]},
        "contents": [
            {"role": "user", "parts": [{"text": "Look"}, {"inlineData": {"mimeType": "image/png", "data": "AAAA"}}]},
            {"role": "model", "parts": [{"text": "Checking"}, signed_call_part, call_part]},
            {"role": "user", "parts": result_parts},
        ],
        "generationConfig": {
            "temperature": 0,
            "maxOutputTokens": 9,
            "responseMimeType": "application/json",
            "responseJsonSchema": SCHEMA,
            "thinkingConfig": {"includeThoughts": True, "thinkingLevel": "HIGH"},
        },
        "tools": [
            {"functionDeclarations": [{"name": "weather", "description": "Look it up", "parametersJsonSchema": SCHEMA}]}
        ],
        "toolConfig": {"functionCallingConfig": {"mode": "ANY", "allowedFunctionNames": ["weather"]}},
    }
    vendor_rules.validate_request_body(providers.GeminiNative, request.json)


def test_vertex_with_project_and_location_derives_endpoint_url(serve):
    arguments = {"api_key": lambda: "fresh", "project": "p", "location": "europe-west4"}
    request = capture_request(serve, providers.VertexAI, stream=False, arguments=arguments)
    assert request.path == "/v1/projects/p/locations/europe-west4/publishers/google/models/m:generateContent"
    assert request.headers["Authorization"] == "Bearer fresh"

    # The default host is derived only if `base_url` is omitted. These providers send no request.
    hosts = [
        providers.VertexAI("m", api_key="k", project="p", location=location).server[0]
        for location in (None, "us", "us-east5")
    ]
    assert hosts == [
        "aiplatform.googleapis.com",
        "aiplatform.us.rep.googleapis.com",
        "us-east5-aiplatform.googleapis.com",
    ]
    with pytest.raises(ConfigError, match="GOOGLE_CLOUD_PROJECT"):
        providers.VertexAI("m", api_key="k")


def test_gemini_with_thought_signature_replays_signature_on_original_part(serve):
    parts = [
        {"text": "a"},
        {"text": "b", "thoughtSignature": "c2ln"},
        {"text": "c"},
        {"text": "", "thoughtSignature": "ZW5k"},
    ]
    response_body = "".join(map(encode_gemini_chunk, parts)) + encode_gemini_chunk(finishReason="STOP")
    server = serve(build_raw_reply(response_body), "a")
    provider = server.provider(providers.GeminiNative)
    result, _ = run_stream(provider)
    provider.chat([HISTORY[0], result.message, HISTORY[0]])
    assert server.requests[1].json["contents"][1]["parts"] == parts


@pytest.mark.parametrize(
    ("terminal_event", "expected_status"),
    [
        (encode_gemini_chunk(finishReason="MAX_TOKENS"), "length"),
        (encode_gemini_chunk(finishReason="IMAGE_SAFETY"), "content_filter"),
        (encode_gemini_chunk(finishReason="MALFORMED_FUNCTION_CALL"), sse_chat.ServerError),
        (encode_gemini_chunk(finishReason="OTHER"), sse_chat.ServerError),
        (encode_event({"promptFeedback": {"blockReason": "SAFETY"}}), sse_chat.ModerationError),
        (json.dumps({"error": {"code": 429, "status": "RESOURCE_EXHAUSTED"}}, indent=2), sse_chat.RateLimitError),
    ],
)
def test_gemini_on_terminal_event_reports_matching_final_status(serve, terminal_event, expected_status):
    server = serve(build_raw_reply(encode_gemini_chunk({"text": "a"}), terminal_event))
    result, error = run_stream(server.provider(providers.GeminiNative))
    final_status = type(error) if error else result.finish_reason
    assert (result.content, final_status) == ("a", expected_status)


def test_bedrock_request_with_all_options_matches_wire_format(serve):
    server = serve()
    provider = server.provider(providers.Bedrock, "us.anthropic.claude-x-v1:0")
    provider.stream_chat(INLINE_IMAGE_HISTORY, **OPTIONS).result(TEST_TIMEOUT)
    (request,) = server.requests
    assert request.path == "/v1/model/us.anthropic.claude-x-v1%3A0/converse-stream"
    assert request.headers["Authorization"] == "Bearer sk-fake-key"
    body = request.json
    vendor_rules.validate_request_body(providers.Bedrock, body)
    tool_use_blocks = [build_tool_use_block(call_id) for call_id in ("c1", "c2")]
    tool_result_blocks = [
        {"toolResult": {"toolUseId": message["tool_call_id"], "content": [{"text": message["content"]}]}}
        for message in HISTORY[2:]
    ]
    assert [message["content"] for message in body["messages"]] == [
        [{"text": "Look"}, {"image": {"format": "png", "source": {"bytes": "AAAA"}}}],
        [{"text": "Checking"}, *tool_use_blocks],
        tool_result_blocks,
    ]
    assert (body["system"], body["inferenceConfig"]) == ([{"text": "Be brief"}], {"maxTokens": 9, "temperature": 0})
    assert body["toolConfig"]["toolChoice"] == {"tool": {"name": "weather"}}
    assert body["additionalModelRequestFields"]["output_config"] == {"effort": "high"}


def test_bedrock_with_aws_credentials_signs_each_attempt_and_redacts_session_token(serve, monkeypatch):
    credentials = Credentials("AKIDEXAMPLE", "secret-of-the-test", "token-of-the-test")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", credentials.access_key)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", credentials.secret_key)
    monkeypatch.setenv("AWS_SESSION_TOKEN", credentials.token)
    server = serve(Reply.error(503), Reply.error(403, "The canonical string had token-of-the-test"))
    retry_policy = sse_chat.RetryPolicy(backoff=0)
    provider = server.provider(providers.Bedrock, "a:0", api_key=None, region="eu-west-1", retry=retry_policy)
    _, error = run_stream(provider)
    assert type(error) is sse_chat.AuthenticationError
    assert "token-of" not in str(error) + error.body
    assert len(server.requests) == 2

    signer = SigV4Auth(credentials, "bedrock", "eu-west-1")
    for request in server.requests:
        signed_headers = {name: request.headers[name] for name in ("Host", "X-Amz-Date", "X-Amz-Security-Token")}
        aws_request = AWSRequest("POST", server.url.removesuffix("/v1") + request.path, signed_headers, request.body)
        aws_request.context["timestamp"] = signed_headers["X-Amz-Date"]
        string_to_sign = signer.string_to_sign(aws_request, signer.canonical_request(aws_request))
        expected_signature = signer.signature(string_to_sign, aws_request)
        assert request.headers["Authorization"].endswith(f"Signature={expected_signature}")


def test_bedrock_with_missing_prerequisite_names_prerequisite_in_error_message(serve, monkeypatch):
    server = serve()
    with pytest.raises(ConfigError, match="AWS_REGION"):
        providers.Bedrock("m", api_key="k")

    _, error = run_stream(server.provider(providers.Bedrock, api_key=None, region="us-east-1"))
    assert "no AWS credentials" in str(error)

    monkeypatch.setitem(sys.modules, "botocore.session", None)
    with pytest.raises(ConfigError, match=r"sse-chat\[bedrock\]"):
        server.provider(providers.Bedrock, api_key=None)
    assert server.requests == []


def test_bedrock_with_surrogate_pair_split_across_frames_decodes_one_character(serve):
    high_surrogate_frame = encode_text_frame(orjson.Fragment(r'"\ud83d"'))
    low_surrogate_frame = encode_text_frame(orjson.Fragment(r'"\ude00"'))
    server = serve(build_raw_reply(high_surrogate_frame + low_surrogate_frame + STOP_FRAME))
    result, _ = run_stream(server.provider(providers.Bedrock))
    assert result.content == "😀"


def test_encode_frame_with_json_payload_round_trips_through_botocore():
    stream_buffer = EventStreamBuffer()
    stream_buffer.add_data(STOP_FRAME)
    decoded_frames = [(frame.headers[":event-type"], frame.payload) for frame in stream_buffer]
    assert decoded_frames == [("messageStop", b'{"stopReason":"end_turn"}')]


@pytest.mark.parametrize(
    ("remaining_frames", "error_class"),
    [
        (encode_frame("throttlingException", {"message": "m"}, "exception"), sse_chat.RateLimitError),
        (encode_frame("validationException", {"message": "m"}, "exception"), sse_chat.BadRequestError),
        (encode_frame("modelStreamErrorException", {}, "exception"), sse_chat.ServerError),
        (
            encode_frame("messageStop", {"stopReason": "malformed_tool_use"}) + encode_frame("metadata", {"usage": {}}),
            sse_chat.ServerError,
        ),
        (encode_text_frame("lost").replace(b"lost", b"last") + STOP_FRAME, sse_chat.MalformedError),
        (b"\xff" + encode_text_frame("b")[1:] + STOP_FRAME, sse_chat.ProtocolError),
        (STOP_FRAME[:-1], sse_chat.TruncatedError),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_bedrock_on_mid_stream_failure_raises_matching_error_class_with_partial_content(
    serve, remaining_frames, error_class
):
    server = serve(build_raw_reply(encode_text_frame("a") + remaining_frames))
    result, error = run_stream(server.provider(providers.Bedrock))
    assert (result.content, type(error)) == ("a", error_class)


@pytest.mark.parametrize(
    ("status", "aws_error_type", "error_class"),
    [
        (400, "ThrottlingException", sse_chat.RateLimitError),
        (400, "ValidationException", sse_chat.BadRequestError),
        (424, "ModelErrorException", sse_chat.ServerError),
    ],
)
def test_bedrock_with_error_type_header_raises_matching_error_class(serve, status, aws_error_type, error_class):
    headers = {"X-Amzn-Errortype": f"{aws_error_type}:http://internal/"}
    server = serve(build_raw_reply('{"message": "m1"}', status=status, headers=headers))
    _, error = capture_result(lambda: server.provider(providers.Bedrock, retry=NO_RETRY).chat("hi"))
    assert type(error) is error_class
    assert "m1" in str(error)


def test_ollama_with_sampling_parameters_sends_them_in_options_object(serve):
    server = serve()
    server.provider(providers.Ollama).chat("hi", temperature=0, extra_body={"seed": 7, "options": {"num_gpu": 1}})
    assert server.requests[0].json["options"] == {"temperature": 0, "seed": 7, "num_gpu": 1}


def test_bedrock_with_non_streaming_response_at_token_limit_discards_tool_calls(serve):
    blocks = [build_tool_use_block(call_id) for call_id in ("complete", "truncated")]
    reply = build_raw_reply(json.dumps({"output": {"message": {"content": blocks}}, "stopReason": "max_tokens"}))
    result = serve(reply).provider(providers.Bedrock).chat("hi")
    assert [call.id for call in result.tool_calls] == []
    assert result.finish_reason == "length"
