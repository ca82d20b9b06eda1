"""The provider class for each supported vendor, and the base classes for custom providers."""

import sys

from .._provider.provider import ChatProvider, ProviderArguments
from .._provider.registry import create, register, set_builtin_loader
from ._openai_style import OpenAIStyleProvider
lazy from .._protocols.error_classification import VendorError
lazy from ._anthropic import Anthropic
lazy from ._bedrock import Bedrock
lazy from ._gemini import GeminiNative, VertexAI
lazy from ._hosted import (
    XAI,
    AIHubMix,
    BaiLian,
    DeepSeek,
    Gemini,
    Groq,
    Mistral,
    Moonshot,
    OpenRouter,
    SiliconFlow,
    Zhipu,
)
lazy from ._ollama import Ollama
lazy from ._openai import AzureOpenAI, OpenAI
lazy from ._openai_responses import OpenAIResponses
lazy from ._self_hosted import VLLM, LlamaCpp, OpenAICompatible

__all__ = [
    "VLLM",
    "XAI",
    "AIHubMix",
    "Anthropic",
    "AzureOpenAI",
    "BaiLian",
    "Bedrock",
    "ChatProvider",
    "DeepSeek",
    "Gemini",
    "GeminiNative",
    "Groq",
    "LlamaCpp",
    "Mistral",
    "Moonshot",
    "Ollama",
    "OpenAI",
    "OpenAICompatible",
    "OpenAIResponses",
    "OpenAIStyleProvider",
    "OpenRouter",
    "ProviderArguments",
    "SiliconFlow",
    "VendorError",
    "VertexAI",
    "Zhipu",
    "create",
    "register",
]


def _load_builtin_classes() -> list[type[ChatProvider]]:
    """Import every vendor's module, and return the provider classes in `__all__` that have a vendor name."""
    exports = (getattr(sys.modules[__name__], name) for name in __all__)
    return [cls for cls in exports if isinstance(cls, type) and issubclass(cls, ChatProvider) and cls.name]


set_builtin_loader(_load_builtin_classes)
