"""Tests of the path, headers and body of the request for each protocol and vendor."""

from typing import NamedTuple

import pytest

from sse_chat import ChatRequest, ConfigError, OpenAIStyleProvider, providers
from sse_chat._provider.registry import load_vendors
from sse_chat.testing import Reply

from ...support.calls import NO_RETRY, run_stream
from ...support.protocols import capture_request
from ...support.sample_request import CALL, HISTORY, IMAGE_URLS, OPTIONS, PARTS, SCHEMA, TOOL


def test_request_without_options_contains_only_model_and_messages(serve):
    assert capture_request(serve, stream=False).json == {"model": "m", "messages": [{"role": "user", "content": "hi"}]}


def test_chat_completions_request_with_all_options_matches_wire_format(serve):
    request = capture_request(serve, providers.OpenAI, HISTORY, stop="END", top_p=0.5, tenant="t", **OPTIONS)
    assert (request.path, request.headers["Authorization"]) == ("/v1/chat/completions", "Bearer sk-fake-key")
    assert request.json == {
        "model": "m",
        "messages": [{"role": "system", "content": "Be brief"}, *HISTORY],
        **{name: OPTIONS[name] for name in ("temperature", "tools", "tool_choice", "response_format")},
        "top_p": 0.5,
        "max_completion_tokens": 9,
        "stop": ["END"],
        "reasoning_effort": "high",
        "stream": True,
        "stream_options": {"include_usage": True},
    }


def test_anthropic_request_with_all_options_matches_wire_format(serve):
    request = capture_request(serve, providers.Anthropic, HISTORY, stop="END", **OPTIONS)
    assert (request.path, request.headers["x-api-key"]) == ("/v1/messages", "sk-fake-key")
    assert request.headers["anthropic-version"] == "2023-06-01"
    assert "authorization" not in request.headers
    strict_schema = {**SCHEMA, "additionalProperties": False}
    image_sources = [
        {"type": "base64", "media_type": "image/png", "data": "AAAA"},
        {"type": "url", "url": IMAGE_URLS[1]},
    ]
    tool_use_blocks = [
        {"type": "tool_use", "id": call_id, "name": "weather", "input": {"city": "Oslo"}} for call_id in ("c1", "c2")
    ]
    tool_result_blocks = [
        {"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": message["content"]}
        for message in HISTORY[2:]
    ]
    assert request.json == {
        "model": "m",
        "system": "Be brief",
        "messages": [
            {"role": "user", "content": [PARTS[0], *({"type": "image", "source": source} for source in image_sources)]},
            {"role": "assistant", "content": [{"type": "text", "text": "Checking"}, *tool_use_blocks]},
            {"role": "user", "content": tool_result_blocks},
        ],
        "temperature": 0,
        "max_tokens": 9,
        "stop_sequences": ["END"],
        "thinking": {"type": "adaptive", "display": "summarized"},
        "output_config": {"effort": "high", "format": {"type": "json_schema", "schema": strict_schema}},
        "tools": [{"name": "weather", "description": "Look it up", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "weather"},
        "stream": True,
    }


def test_responses_request_with_all_options_matches_wire_format(serve):
    request = capture_request(serve, providers.OpenAIResponses, HISTORY, **OPTIONS)
    image_parts = [{"type": "input_image", "image_url": url, "detail": "auto"} for url in IMAGE_URLS]
    assert request.path == "/v1/responses"
    assert request.json == {
        "model": "m",
        "instructions": "Be brief",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Look"}, *image_parts]},
            {"type": "message", "role": "assistant", "content": "Checking"},
            *({"type": "function_call", "call_id": call_id, **CALL["function"]} for call_id in ("c1", "c2")),
            *(
                {"type": "function_call_output", "call_id": message["tool_call_id"], "output": message["content"]}
                for message in HISTORY[2:]
            ),
        ],
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "temperature": 0,
        "max_output_tokens": 9,
        "reasoning": {"effort": "high", "summary": "auto"},
        "tools": [{"type": "function", "strict": False, **TOOL["function"]}],
        "tool_choice": {"type": "function", "name": "weather"},
        "text": {"format": {"type": "json_schema", "name": "n", "schema": SCHEMA, "strict": True}},
        "stream": True,
    }


def test_request_with_json_object_format_uses_protocol_specific_field(serve):
    json_format = {"type": "json_object"}
    assert capture_request(serve, response_format=json_format).json["response_format"] == json_format
    responses_body = capture_request(serve, providers.OpenAIResponses, response_format=json_format).json
    assert responses_body["text"] == {"format": json_format}
    assert "JSON" in capture_request(serve, providers.Anthropic, response_format=json_format).json["system"]


class ThinkingFields(NamedTuple):
    """The fields that `thinking=True` and `thinking=False` add to the request body."""

    enabled: dict
    disabled: dict


class Dialect(NamedTuple):
    """The expected defaults and request fields of a vendor that uses the Chat Completions protocol."""

    address: str
    api_key_variable: str
    token_limit_field: str
    has_stream_options: bool
    thinking_fields: ThinkingFields


def build_effort_fields(effort):
    return ThinkingFields({"reasoning_effort": effort}, {"reasoning_effort": "none"})


MEDIUM_EFFORT = build_effort_fields("medium")
HIGH_EFFORT = build_effort_fields("high")
THINKING_FLAG = ThinkingFields({"enable_thinking": True}, {"enable_thinking": False})
THINKING_OBJECT = ThinkingFields({"thinking": {"type": "enabled"}}, {"thinking": {"type": "disabled"}})
REASONING_OBJECT = ThinkingFields({"reasoning": {"enabled": True}}, {"reasoning": {"effort": "none"}})
TEMPLATE_KWARGS = ThinkingFields(
    {"chat_template_kwargs": {"enable_thinking": True, "thinking": True}},
    {"chat_template_kwargs": {"enable_thinking": False, "thinking": False}},
)
DIALECTS = {
    "AIHubMix": Dialect("aihubmix.com:443", "AIHUBMIX_API_KEY", "max_tokens", True, MEDIUM_EFFORT),
    "BaiLian": Dialect("dashscope.aliyuncs.com:443", "DASHSCOPE_API_KEY", "max_tokens", True, THINKING_FLAG),
    "DeepSeek": Dialect("api.deepseek.com:443", "DEEPSEEK_API_KEY", "max_tokens", True, THINKING_OBJECT),
    "Gemini": Dialect("generativelanguage.googleapis.com:443", "GOOGLE_API_KEY", "max_tokens", True, MEDIUM_EFFORT),
    "Groq": Dialect("api.groq.com:443", "GROQ_API_KEY", "max_completion_tokens", False, MEDIUM_EFFORT),
    "LlamaCpp": Dialect("127.0.0.1:8080", "LLAMACPP_API_KEY", "max_tokens", True, TEMPLATE_KWARGS),
    "Mistral": Dialect("api.mistral.ai:443", "MISTRAL_API_KEY", "max_tokens", False, HIGH_EFFORT),
    "Moonshot": Dialect("api.moonshot.ai:443", "MOONSHOT_API_KEY", "max_completion_tokens", True, THINKING_OBJECT),
    "OpenAI": Dialect("api.openai.com:443", "OPENAI_API_KEY", "max_completion_tokens", True, MEDIUM_EFFORT),
    "OpenRouter": Dialect("openrouter.ai:443", "OPENROUTER_API_KEY", "max_completion_tokens", False, REASONING_OBJECT),
    "SiliconFlow": Dialect("api.siliconflow.cn:443", "SILICONFLOW_API_KEY", "max_tokens", True, THINKING_FLAG),
    "VLLM": Dialect("localhost:8000", "VLLM_API_KEY", "max_tokens", True, TEMPLATE_KWARGS),
    "XAI": Dialect("api.x.ai:443", "XAI_API_KEY", "max_completion_tokens", True, HIGH_EFFORT),
    "Zhipu": Dialect("api.z.ai:443", "ZAI_API_KEY", "max_tokens", True, THINKING_OBJECT),
}


@pytest.mark.parametrize("class_name", DIALECTS)
def test_provider_with_default_settings_matches_vendor_dialect(serve, monkeypatch, class_name):
    provider_class = getattr(providers, class_name)
    dialect = DIALECTS[class_name]
    assert f"//{dialect.address.removesuffix(':443')}" in provider_class.default_base_url

    monkeypatch.setenv(dialect.api_key_variable, "sk-from-environment\n")
    default_request = capture_request(serve, provider_class, arguments={"api_key": None}, max_tokens=5)
    assert default_request.headers["authorization"] == "Bearer sk-from-environment"
    expected_keys = {"model", "messages", "stream", dialect.token_limit_field}
    if dialect.has_stream_options:
        expected_keys.add("stream_options")
    assert set(default_request.json) == expected_keys

    enabled_body = capture_request(serve, provider_class, max_tokens=5, thinking=True).json
    assert enabled_body == default_request.json | dialect.thinking_fields.enabled
    disabled_body = capture_request(serve, provider_class, max_tokens=5, thinking=False).json
    assert disabled_body == default_request.json | dialect.thinking_fields.disabled


def test_bailian_chat_with_thinking_sends_streaming_request(serve):
    assert capture_request(serve, providers.BaiLian, stream=False, thinking=True).json["stream"] is True
    assert "stream" not in capture_request(serve, providers.BaiLian, stream=False, thinking=False).json


def test_mistral_with_unsupported_content_in_history_omits_only_that_content(serve):
    calls = [{**CALL, "id": "abcdefghi"}]
    history = [
        {"role": "developer", "content": [{"type": "text", "text": ""}, PARTS[0]]},
        {"role": "user", "content": "q"},
        {"role": "assistant", "content": ""},
        {"role": "assistant", "content": "a", "reasoning_content": "from another library", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "abcdefghi", "content": "b", "is_error": True},
    ]
    assert capture_request(serve, providers.Mistral, history).json["messages"] == [
        {"role": "system", "content": PARTS[:1]},
        {"role": "user", "content": "q"},
        {"role": "assistant", "content": "a", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "abcdefghi", "content": "b"},
    ]


def test_anthropic_with_duplicate_tool_call_ids_sends_unique_ids(serve):
    messages = capture_request(serve, providers.Anthropic, HISTORY + HISTORY[1:]).json["messages"]
    call_ids = [block["id"] for message in messages[1::2] for block in message["content"][1:]]
    result_ids = [block["tool_use_id"] for message in messages[2::2] for block in message["content"]]
    assert len(set(call_ids)) == 4
    assert call_ids == result_ids


def test_request_with_thinking_default_sends_vendor_specific_reasoning_effort(serve):
    efforts = [
        capture_request(serve, provider_class, thinking="default").json["reasoning_effort"]
        for provider_class in (providers.Groq, providers.OpenAI)
    ]
    assert efforts == ["default", "medium"]


def test_responses_api_after_encrypted_content_rejection_omits_include_field(serve):
    server = serve(Reply.error(400, "Encrypted content is not supported with this model."), "a")
    provider = server.provider(providers.OpenAIResponses)
    assert [len(provider.chat("hi").stats.attempts) for _ in range(2)] == [2, 1]
    assert ["include" in request.json for request in server.requests] == [True, False, False]
    assert len({request.headers["idempotency-key"] for request in server.requests}) == 3


def test_request_repair_after_rejection_counts_toward_attempt_limit(serve):
    server = serve(Reply.error(400, "Encrypted content is not supported with this model."))
    _, error = run_stream(server.provider(providers.OpenAIResponses, retry=NO_RETRY))
    assert error.attempts == 1
    assert len(server.requests) == 1

    _, error = run_stream(server.provider(providers.OpenAIResponses))
    assert error.attempts == 2
    assert len(server.requests) == 3


def test_request_with_extra_body_overrides_generated_fields(serve):
    body = capture_request(serve, temperature=1, extra_body={"seed": 1, "temperature": 2, "stream_options": None}).json
    assert body["seed"] == 1
    assert body["temperature"] == 2
    assert "stream_options" not in body


def test_chat_request_after_input_mutation_sends_original_values(serve):
    messages = [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]
    tools = [dict(TOOL)]
    request = ChatRequest(messages, tools=tools)
    messages[0]["content"][0]["text"] = "changed"
    tools[0]["type"] = "changed"
    messages.clear()
    body = capture_request(serve, prompt=request, temperature=1).json
    assert (body["messages"][0]["content"][0]["text"], body["tools"], body["temperature"]) == ("hi", [TOOL], 1)


@pytest.mark.parametrize(
    ("provider_class", "url_suffix", "expected_path"),
    [
        (providers.OpenAICompatible, "/v1/", "/v1/chat/completions"),
        (providers.OpenAICompatible, "/v1/chat/completions/ \n", "/v1/chat/completions"),
        (providers.OpenAICompatible, "/v1?team=a", "/v1/chat/completions?team=a"),
        *((providers.Ollama, suffix, "/api/chat") for suffix in ("", "/v1", "/api/chat", "/v1/chat/completions")),
        (providers.GeminiNative, "", "/v1beta/models/fake:generateContent"),
        (providers.Anthropic, "", "/v1/messages"),
        (providers.Anthropic, "/gateway/v1/messages", "/gateway/v1/messages"),
        (providers.OpenAIResponses, "/v1/responses", "/v1/responses"),
        (providers.AzureOpenAI, "/", "/openai/v1/chat/completions"),
        (
            providers.AzureOpenAI,
            "/openai/deployments/d/chat/completions?api-version=1",
            "/openai/deployments/d/chat/completions?api-version=1",
        ),
    ],
)
def test_provider_with_any_base_url_suffix_resolves_endpoint_path(serve, provider_class, url_suffix, expected_path):
    server = serve("a")
    server.provider(provider_class, base_url=server.url.removesuffix("/v1") + url_suffix).chat("hi")
    assert server.requests[0].path == expected_path


def test_azure_with_api_version_and_credential_builds_matching_path_and_auth_header(serve, monkeypatch):
    server = serve("a")
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", server.url.removesuffix("v1"))
    providers.AzureOpenAI("my model", api_key="key-1", api_version="2024-10-21").chat("hi")
    providers.AzureOpenAI("m", api_key=lambda: "eyJa.b.c").chat("hi")
    api_key_request, entra_token_request = server.requests
    assert api_key_request.path == "/openai/deployments/my%20model/chat/completions?api-version=2024-10-21"
    assert api_key_request.headers["api-key"] == "key-1"
    assert entra_token_request.headers["authorization"] == "Bearer eyJa.b.c"


@pytest.mark.parametrize("provider_class", load_vendors().values())
def test_create_with_registered_name_returns_matching_provider(serve, provider_class):
    server = serve(Reply("a", headers={provider_class.request_id_headers[0].upper(): "id-1"}))
    for name in (provider_class.name.upper(), provider_class.__name__):
        provider = providers.create(f"{name}/org/Model:7b", base_url=server.url, api_key="k")
        result = provider.chat("hi")
        assert type(provider) is provider_class
        assert (result.model, result.provider, result.request_id) == ("org/Model:7b", provider_class.name, "id-1")


@pytest.mark.parametrize("spec", ["nobody/m", "qwen3", "ollama/"])
def test_create_with_invalid_spec_raises_config_error_listing_vendors(serve, spec):
    with pytest.raises(ConfigError, match=r"anthropic.*zhipu"):
        providers.create(spec, base_url=serve().url)


def test_chat_request_after_body_mutation_in_hook_is_unchanged(serve):
    class BodyMutatingProvider(OpenAIStyleProvider):
        def customize_request_body(self, body, request):
            body["messages"][0]["content"] += "!"

    request = ChatRequest([{"role": "user", "content": "hi"}])
    assert capture_request(serve, BodyMutatingProvider, request).json["messages"][0]["content"] == "hi!"
    assert request.messages[0]["content"] == "hi"
