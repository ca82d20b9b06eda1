"""Tests of providers against real Ollama and llama.cpp servers that run a small model."""

import pydantic
import pytest

from sse_chat import BadRequestError, ContextLengthError, Router, StreamCancelled, providers
from sse_chat.testing import Cut, Reply

from ..support import model_servers
from ..support.calls import RecordingCallback
from ..support.programs import run_python

PROMPT = "What is the capital of France?"
CITY_SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris"]}},
    "required": ["city"],
    "additionalProperties": False,
}
# Each case is the name of the fixture that provides the server URL, and a provider class.
NATIVE_PROVIDER_CASES = [("ollama_url", providers.Ollama), ("llama_cpp_url", providers.LlamaCpp)]
ALL_PROVIDER_CASES = [
    *NATIVE_PROVIDER_CASES,
    ("llama_cpp_url", providers.Anthropic),
    ("llama_cpp_url", providers.OpenAIResponses),
]


class Capital(pydantic.BaseModel):
    country: str = pydantic.Field(max_length=20)
    city: str = pydantic.Field(max_length=20)


@pytest.fixture(scope="module")
def ollama_url():
    with model_servers.run_ollama() as url:
        yield url


@pytest.fixture(scope="module")
def llama_cpp_url():
    with model_servers.run_llama_cpp() as (url, _):
        yield url


@pytest.fixture(params=ALL_PROVIDER_CASES, ids=lambda case: f"{case[0]}-{case[1].name}")
def provider(request):
    url_fixture_name, provider_class = request.param
    with provider_class("smol", base_url=request.getfixturevalue(url_fixture_name), api_key="unused") as provider:
        yield provider


def test_provider_with_real_model_returns_completion_in_each_call_mode(provider):
    callback = RecordingCallback()
    options = {"temperature": 0, "max_tokens": 20, "system": "Answer briefly."}
    result = provider.stream_chat(PROMPT, callback, **options).result(100)
    assert "Paris" in result.content
    assert len(callback.get_values("content")) > 2
    assert result.usage.completion_tokens > 2
    assert "Paris" in provider.chat(PROMPT, **options).content
    history = [{"role": "user", "content": PROMPT}, result.message, {"role": "user", "content": "And of Italy?"}]
    assert "Rome" in provider.chat(history, **options).content


def test_model_server_after_stream_cancellation_serves_next_request(provider):
    with provider.stream("Count from 1 to 500.", temperature=0, max_tokens=900) as stream:
        first_delta = next(stream)
    with pytest.raises(StreamCancelled) as exc_info:
        stream.result(10)
    assert exc_info.value.partial.content.startswith(first_delta)
    assert provider.chat("Hi", max_tokens=2).content


@pytest.mark.parametrize(("url_fixture_name", "provider_class"), NATIVE_PROVIDER_CASES)
def test_provider_with_json_schema_format_returns_conforming_json(request, url_fixture_name, provider_class):
    provider = provider_class("smol", base_url=request.getfixturevalue(url_fixture_name))
    options = {
        "response_format": {"type": "json_schema", "json_schema": {"schema": CITY_SCHEMA}},
        "temperature": 0,
        "max_tokens": 60,
    }
    assert provider.chat(PROMPT, **options).json() == {"city": "Paris"}
    assert provider.stream(PROMPT, **options).result().json() == {"city": "Paris"}


@pytest.mark.parametrize(("url_fixture_name", "provider_class"), NATIVE_PROVIDER_CASES)
def test_provider_with_pydantic_format_returns_parsed_model_and_partials(request, url_fixture_name, provider_class):
    provider = provider_class("smol", base_url=request.getfixturevalue(url_fixture_name))
    options = {"response_format": Capital, "temperature": 0, "max_tokens": 80}
    assert type(provider.chat(PROMPT, **options).parsed) is Capital
    stream = provider.stream(PROMPT, **options)
    partials = list(stream.partials())
    assert len(partials) > 3
    assert partials[0] == {}
    assert partials[-1] == stream.result().parsed.model_dump()


@pytest.mark.parametrize("provider_class", [providers.LlamaCpp, providers.Anthropic])
def test_router_after_truncation_continues_response_on_real_model(serve, llama_cpp_url, provider_class):
    truncating_provider = serve(Reply("The capital of", " France is", Cut())).provider()
    fallback_provider = provider_class("smol", base_url=llama_cpp_url, api_key="unused")
    router = Router([truncating_provider, fallback_provider], continue_on_cut=True)
    content = "".join(router.stream(PROMPT, temperature=0, max_tokens=20))
    assert content.startswith("The capital of France is Paris")


def test_provider_with_invalid_request_raises_matching_error_class(ollama_url, llama_cpp_url):
    with pytest.raises(BadRequestError, match="not found"):
        providers.Ollama("absent", base_url=ollama_url).chat("Hi")
    with pytest.raises(ContextLengthError):
        providers.LlamaCpp("smol", base_url=llama_cpp_url).chat("word " * 3000)


@pytest.mark.parametrize("is_streaming", [True, False])
def test_ollama_with_history_exceeding_context_window_raises_context_length_error(ollama_url, is_streaming):
    history = [{"role": role, "content": "word " * 120} for role in ("user", "assistant") * 10]
    history.append({"role": "user", "content": PROMPT})
    provider = providers.Ollama("smol", base_url=ollama_url)
    with pytest.raises(ContextLengthError):
        if is_streaming:
            provider.stream(history).result(100)
        else:
            provider.chat(history)


def test_ollama_before_0_12_6_with_prompt_above_window_raises_context_length_error():
    """Assert ContextLengthError for a prompt above `num_ctx`, which Ollama 0.12.5 truncates instead of rejecting."""
    history = [{"role": role, "content": "word " * 60} for role in ("user", "assistant") * 3]
    history.append({"role": "user", "content": PROMPT})
    with model_servers.run_ollama("old-ollama") as url:
        provider = providers.Ollama("smol", base_url=url, num_ctx=256)
        assert provider.chat(PROMPT, max_tokens=3).content
        for oversized_prompt in (history, "word " * 400):
            with pytest.raises(ContextLengthError, match=r"Ollama 0\.12\.5 .* upgrade"):
                provider.stream(oversized_prompt, max_tokens=3).result(100)


def test_ollama_on_reaching_num_ctx_reports_length_finish_reason(ollama_url):
    provider = providers.Ollama("smol", base_url=ollama_url, num_ctx=64, keep_alive=0)
    result = provider.chat("Write a long story.", temperature=0)
    assert result.finish_reason == "length"
    assert result.usage.total_tokens < 300


def test_ask_command_with_ollama_prints_response(ollama_url):
    script = """
        import sys
        from sse_chat._cli.main import main
        sys.exit(main())
    """
    output = run_python(script, "ask", "-m", "ollama/smol", "--base-url", ollama_url, "-t", 0, PROMPT, input="")
    assert "Paris" in output
