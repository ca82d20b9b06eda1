"""Tests of the `think_tags` defaults, which determine whether reasoning in the content is delivered as thinking."""

import pytest

from sse_chat import providers
from sse_chat.testing import Reply

from ...support.calls import RecordingCallback

PROVIDER_CLASS_NAMES = (
    "AIHubMix",
    "AzureOpenAI",
    "BaiLian",
    "Bedrock",
    "Gemini",
    "Groq",
    "LlamaCpp",
    "Mistral",
    "Ollama",
    "OpenAICompatible",
    "OpenRouter",
    "SiliconFlow",
    "VLLM",
    "Zhipu",
)


@pytest.mark.parametrize("class_name", PROVIDER_CLASS_NAMES)
def test_provider_with_default_settings_extracts_think_block_as_thinking(serve, class_name):
    provider = serve(Reply("<th", "ink>secret</thi", "nk>Hi")).provider(getattr(providers, class_name))
    for result in (provider.chat("hi"), provider.stream_chat("hi").result()):
        assert (result.thinking, result.content) == ("secret", "Hi")


@pytest.mark.parametrize("tag", ["thinking", "thought"])
def test_provider_with_alternative_think_tag_name_extracts_thinking(serve, tag):
    reply = Reply(*f"<{tag}>a</think>b</{tag}>Hi")
    result = serve(reply).provider(providers.Groq).stream_chat("hi").result()
    assert (result.thinking, result.content) == ("a</think>b", "Hi")


def test_provider_with_think_tags_disabled_preserves_think_block_in_content(serve):
    provider = serve("<think>a</think>b").provider(providers.Groq, think_tags=False)
    assert provider.chat("hi").content == "<think>a</think>b"


def test_provider_without_leading_think_tag_preserves_content(serve):
    recorder = RecordingCallback()
    result = serve(Reply(" ", "<th", "> a ", "<think>")).provider(providers.Groq).stream_chat("hi", recorder).result()
    assert result.content == "".join(recorder.get_values("content")) == " <th> a <think>"
