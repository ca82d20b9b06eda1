"""The providers for self-hosted Chat Completions servers. None of them requires an API key."""

from typing import override

from .._protocols.message_helpers import hash_state_scope
from .._types.output import Json
from .._types.request import ChatRequest
from ._openai_style import OpenAIStyleProvider


class OpenAICompatible(OpenAIStyleProvider):
    """A provider for any server that implements the Chat Completions protocol.

    `base_url` has no default and is required. `api_key` is optional, and is not read from any environment variable.

    Args:
        model: The model name.
        **arguments: The options in `ProviderArguments`, which all providers accept.

    Raises:
        ConfigError: An argument is invalid, or `base_url` is missing.
    """

    name = "openai-compatible"
    requires_api_key = False
    has_developer_role = True
    think_tags = True
    message_fields = frozenset(
        {"name", "cache_control", "partial", "prefix", "reasoning_content", "reasoning_details", "extra_content"}
    )

    @override
    def restore_state(self, message: Json, state: Json, request: ChatRequest) -> None:
        """Copy the provider state in `state` to the assistant `message`. `request` is only passed to the base method.

        If `message` has tool calls, the reasoning text is included, because several vendors require it. It is sent in
        the field in which the server returned it, whose name is `state["thinking_field"]`.
        """
        super().restore_state(message, state, request)
        if message.get("tool_calls") and "thinking" in state and "thinking_field" in state:
            message[state["thinking_field"]] = state["thinking"]

    @property
    @override
    def state_owner(self) -> str:
        """The vendor name and a hash of the server address, so that each server counts as a separate vendor.

        The address is hashed because applications may send stored messages to a browser.
        """
        return f"{self.vendor}@{hash_state_scope(self._network_settings.host_and_port)}"


class _ChatTemplateProvider(OpenAIStyleProvider):
    """The base class for servers that control thinking and prefills through the model's chat template."""

    requires_api_key = False
    bare_host_path = "/v1"
    think_tags = True
    message_fields = frozenset({"name", "reasoning", "reasoning_content"})

    @override
    def thinking_fields(self, thinking: bool | str) -> Json:
        """Return the request field `chat_template_kwargs`, which enables thinking unless `thinking` is False.

        If `thinking` is an effort level, it is also returned as the field `reasoning_effort`.
        """
        is_enabled = bool(thinking)
        # Each template reads one of these two variables, and ignores the other.
        fields: Json = {"chat_template_kwargs": {"enable_thinking": is_enabled, "thinking": is_enabled}}
        if isinstance(thinking, str):
            fields["reasoning_effort"] = thinking
        return fields

    @override
    def as_prefill(self, body: Json) -> Json:
        """Return a copy of `body` that makes the chat template continue the final assistant message."""
        return body | {"continue_final_message": True, "add_generation_prompt": False}


class VLLM(_ChatTemplateProvider):
    """A provider for a vLLM server.

    `base_url` defaults to `http://localhost:8000/v1`. `api_key` is optional, and defaults to the environment variable
    `VLLM_API_KEY`.

    Args:
        model: The model name.
        **arguments: The options in `ProviderArguments`, which all providers accept.

    Raises:
        ConfigError: An argument is invalid.
    """

    name = "vllm"
    default_base_url = "http://localhost:8000/v1"
    api_key_env = "VLLM_API_KEY"
    thinking_replay_field = "reasoning"


class LlamaCpp(_ChatTemplateProvider):
    """A provider for a llama.cpp server.

    `base_url` defaults to `http://127.0.0.1:8080/v1`. `api_key` is optional, and defaults to the environment variable
    `LLAMACPP_API_KEY`.

    Args:
        model: The model name.
        **arguments: The options in `ProviderArguments`, which all providers accept.

    Raises:
        ConfigError: An argument is invalid.
    """

    name = "llamacpp"
    default_base_url = "http://127.0.0.1:8080/v1"
    api_key_env = "LLAMACPP_API_KEY"
    thinking_replay_field = "reasoning_content"
