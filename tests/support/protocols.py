"""Provider classes and request helpers for tests that cover several wire protocols."""

from sse_chat import providers
from sse_chat.testing import Reply, Tool

from .calls import TEST_TIMEOUT, encode_event

# One provider class for each wire protocol.
PROTOCOL_PROVIDERS = [
    providers.OpenAI,
    providers.OpenAIResponses,
    providers.Anthropic,
    providers.Bedrock,
    providers.GeminiNative,
    providers.Ollama,
]

# The same classes and Mistral, which has stricter rules for message histories than OpenAI.
HISTORY_PROVIDERS = [
    providers.OpenAI,
    providers.Mistral,
    providers.OpenAIResponses,
    providers.Anthropic,
    providers.Ollama,
    providers.GeminiNative,
    providers.Bedrock,
]


def capture_request(
    serve, provider_class=providers.OpenAICompatible, prompt="hi", stream=True, arguments=None, **options
):
    """Send `prompt` with `options` to a FakeServer started by `serve`, and return the first request that it received.

    `arguments` is a dict of keyword arguments for `provider_class`. The call uses `stream_chat` if `stream` is true,
    and otherwise `chat`.
    """
    server = serve(Reply(Tool("weather")) if "tool_choice" in options else "a")
    provider = server.provider(provider_class, "m", **(arguments or {}))
    if stream:
        provider.stream_chat(prompt, **options).result(TEST_TIMEOUT)
    else:
        provider.chat(prompt, **options)
    return server.requests[0]


def build_message(role, content, **extra_fields):
    """Return a message dict with `role`, `content` and `extra_fields`."""
    return {"role": role, "content": content, **extra_fields}


def encode_gemini_chunk(*parts, **candidate_fields):
    """Return the SSE event for a Gemini chunk whose only candidate has `parts` and `candidate_fields`."""
    return encode_event({"candidates": [{"content": {"parts": list(parts)}, **candidate_fields}]})
