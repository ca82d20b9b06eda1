"""The providers for hosted vendors that implement the Chat Completions protocol."""

import re
from collections.abc import Mapping
from typing import ClassVar, override

from .._framing.lenient_json import coerce_dict
from .._protocols.error_classification import VendorError
from .._protocols.gemini.request import PLACEHOLDER_THOUGHT_SIGNATURE
from .._protocols.history_normalization import HistoryRules
from .._protocols.message_helpers import hash_state_scope, parts_of
from .._types.exceptions import APIError, ContextLengthError, ModerationError, QuotaError, RateLimitError, ServerError
from .._types.output import Json
from .._types.request import ChatRequest
from ._openai_style import OpenAIStyleProvider

_ErrorClassesByCode = Mapping[str, type[APIError]]

_REASONING_PLACEHOLDER = " "
"""The `reasoning_content` of an assistant message without reasoning, for vendors that require the field."""
_RULES_WITH_LATER_SYSTEM_MESSAGES = HistoryRules(later_system=True)
_ZHIPU_QUOTA_CODES = (1113, *range(1308, 1312), *range(1313, 1322))
_GROQ_CAPACITY_EXCEEDED_STATUS = 498


def _set_last_message_flag(body: Json, flag_name: str) -> Json:
    """Set the field `flag_name` of the last message in `body` to True, and return `body`."""
    body["messages"][-1][flag_name] = True
    return body


class _ModelScopedStateProvider(OpenAIStyleProvider):
    """The base class for vendors whose stored reasoning is valid only for the model and server that produced it."""

    @property
    @override
    def state_scope(self) -> str:
        """A hash of `server` and `model`, so that stored reasoning is not sent to another model."""
        return hash_state_scope(*self.server, self.model)


class _GatewayProvider(_ModelScopedStateProvider):
    """The base class for gateways that forward requests to the models of many vendors."""

    think_tags = True
    history_rules = _RULES_WITH_LATER_SYSTEM_MESSAGES
    message_fields = frozenset({"name", "cache_control", "reasoning_details"})


class _ThinkingTypeProvider(OpenAIStyleProvider):
    """The base class for DeepSeek, Moonshot and Zhipu, which enable and disable thinking with `thinking.type`."""

    history_rules = _RULES_WITH_LATER_SYSTEM_MESSAGES
    message_fields = frozenset({"name", "partial", "prefix", "reasoning_content"})
    thinking_replay_field = "reasoning_content"

    @override
    def thinking_fields(self, thinking: bool | str) -> Json:
        """Return the request field `thinking.type`, which is "enabled" unless `thinking` is False.

        If `thinking` is an effort level, it is also returned as the field `reasoning_effort`.
        """
        fields: Json = {"thinking": {"type": "enabled" if thinking else "disabled"}}
        if isinstance(thinking, str):
            fields["reasoning_effort"] = thinking
        return fields


class BaiLian(OpenAIStyleProvider):
    """A provider for Alibaba Cloud BaiLian (DashScope).

    `base_url` defaults to `https://dashscope.aliyuncs.com/compatible-mode/v1`. Outside China, pass the `dashscope-intl`
    URL. `api_key` defaults to the environment variable `DASHSCOPE_API_KEY` or else `BAILIAN_API_KEY`.

    Args:
        model: The model name.
        **arguments: The options in `ProviderArguments`, which all providers accept.

    Raises:
        ConfigError: An argument is invalid, or no API key is found.
    """

    name = "bailian"
    aliases = ("dashscope",)
    default_base_url = "https://dashscope.aliyuncs.com/compatible-mode/v1"
    api_key_env = ("DASHSCOPE_API_KEY", "BAILIAN_API_KEY")
    think_tags = True
    thinking_replay_field = "reasoning_content"
    message_fields = frozenset({"name", "cache_control", "partial", "reasoning_content"})
    # This vendor reports its per-minute rate limit as "insufficient_quota".
    error_codes: ClassVar[_ErrorClassesByCode] = {"insufficient_quota": RateLimitError}

    @override
    def thinking_fields(self, thinking: bool | str) -> Json:
        """Return the field `enable_thinking`, which is True if `thinking` is True or an effort level."""
        return {"enable_thinking": bool(thinking)}

    @override
    def needs_streaming(self, request: ChatRequest) -> bool:
        """Return whether `request` enables thinking, which some models support only in a streaming response."""
        extra_body = request.extra_body or {}
        return bool(extra_body.get("enable_thinking", request.thinking))

    @override
    def as_prefill(self, body: Json) -> Json:
        """Mark the last message in `body` as `partial`, so that the model continues it, and return `body`."""
        return _set_last_message_flag(body, "partial")


class SiliconFlow(OpenAIStyleProvider):
    """A provider for SiliconFlow.

    `base_url` defaults to `https://api.siliconflow.cn/v1`, and `api_key` to the environment variable
    `SILICONFLOW_API_KEY`.

    Args:
        model: The model name.
        **arguments: The options in `ProviderArguments`, which all providers accept.

    Raises:
        ConfigError: An argument is invalid, or no API key is found.
    """

    name = "siliconflow"
    default_base_url = "https://api.siliconflow.cn/v1"
    api_key_env = "SILICONFLOW_API_KEY"
    think_tags = True
    request_id_headers = ("x-siliconcloud-trace-id", "x-request-id")
    thinking_replay_field = "reasoning_content"
    message_fields = frozenset({"name", "reasoning_content"})
    error_codes: ClassVar[_ErrorClassesByCode] = {"30001": QuotaError, "50505": ServerError}

    @override
    def thinking_fields(self, thinking: bool | str) -> Json:
        """Return the request field `enable_thinking`, which is True if `thinking` is True or an effort level.

        If `thinking` is "high" or "max", it is also returned as the field `reasoning_effort`.
        """
        fields: Json = {"enable_thinking": bool(thinking)}
        if thinking in ("high", "max"):
            fields["reasoning_effort"] = thinking
        return fields


class AIHubMix(_GatewayProvider):
    """A provider for the AIHubMix gateway.

    `base_url` defaults to `https://aihubmix.com/v1`, and `api_key` to the environment variable `AIHUBMIX_API_KEY`.

    Args:
        model: The model name.
        **arguments: The options in `ProviderArguments`, which all providers accept.

    Raises:
        ConfigError: An argument is invalid, or no API key is found.
    """

    name = "aihubmix"
    default_base_url = "https://aihubmix.com/v1"
    api_key_env = "AIHUBMIX_API_KEY"


class DeepSeek(_ThinkingTypeProvider):
    """A provider for DeepSeek. The vendor does not enforce JSON schemas, so a schema is sent in the system message.

    `base_url` defaults to `https://api.deepseek.com`, and `api_key` to the environment variable `DEEPSEEK_API_KEY`.

    Args:
        model: The model name.
        **arguments: The options in `ProviderArguments`, which all providers accept.

    Raises:
        ConfigError: An argument is invalid, or no API key is found.
    """

    name = "deepseek"
    default_base_url = "https://api.deepseek.com"
    api_key_env = "DEEPSEEK_API_KEY"
    request_id_headers = ("x-ds-trace-id", "x-request-id")
    takes_schemas = False

    @override
    def thinking_fields(self, thinking: bool | str) -> Json:
        """Return the base class's request fields for `thinking`, with the effort level "minimal" mapped to "low"."""
        return super().thinking_fields("low" if thinking == "minimal" else thinking)

    @override
    def as_prefill(self, body: Json) -> Json:
        """Mark the last message in `body` as a `prefix`, so that the model continues it, and return `body`."""
        return _set_last_message_flag(body, "prefix")

    @override
    def prefill_url(self, url: str) -> str:
        """Return `url` with the path of the beta endpoint, which accepts a prefill."""
        return re.sub("(/v1|/beta)?/chat/completions", "/beta/chat/completions", url)

    @override
    def restore_state(self, message: Json, state: Json, request: ChatRequest) -> None:
        """Add the reasoning in `state` to `message`.

        If `request.tools` is set and `request.thinking` is not False, the field `reasoning_content` of `message`
        defaults to `_REASONING_PLACEHOLDER`.
        """
        super().restore_state(message, state, request)
        if request.tools and request.thinking is not False:
            message.setdefault("reasoning_content", _REASONING_PLACEHOLDER)


class Moonshot(_ThinkingTypeProvider):
    """A provider for Moonshot AI (Kimi).

    `base_url` defaults to `https://api.moonshot.ai/v1`. In China, pass the `.cn` URL. `api_key` defaults to the
    environment variable `MOONSHOT_API_KEY` or else `KIMI_API_KEY`.

    Args:
        model: The model name.
        **arguments: The options in `ProviderArguments`, which all providers accept.

    Raises:
        ConfigError: An argument is invalid, or no API key is found.
    """

    name = "moonshot"
    default_base_url = "https://api.moonshot.ai/v1"
    api_key_env = ("MOONSHOT_API_KEY", "KIMI_API_KEY")
    allows_reference_conflicts = False
    request_id_headers = ("x-trace-id", "x-request-id")
    max_tokens_field = "max_completion_tokens"

    @override
    def thinking_fields(self, thinking: bool | str) -> Json:
        """Return the field `reasoning_effort` if `thinking` is an effort level, or else the field `thinking.type`."""
        if isinstance(thinking, str):
            # The models that accept an effort level always use thinking, and have no `thinking.type` field.
            return {"reasoning_effort": thinking}
        return super().thinking_fields(thinking)

    @override
    def as_prefill(self, body: Json) -> Json:
        """Mark the last message in `body` as `partial`, so that the model continues it, and return `body`."""
        return _set_last_message_flag(body, "partial")

    @override
    def restore_state(self, message: Json, state: Json, request: ChatRequest) -> None:
        """Add the reasoning in `state` to `message`.

        If `message` has tool calls and `request.thinking` is not False, its field `reasoning_content` defaults to
        `_REASONING_PLACEHOLDER`.
        """
        super().restore_state(message, state, request)
        if message.get("tool_calls") and request.thinking is not False:
            message.setdefault("reasoning_content", _REASONING_PLACEHOLDER)


class Zhipu(_ThinkingTypeProvider):
    """A provider for Zhipu (Z.ai). The vendor does not enforce JSON schemas, so a schema is sent in the system message.

    `base_url` defaults to `https://api.z.ai/api/paas/v4`. In China, pass the `open.bigmodel.cn` URL. `api_key` defaults
    to the environment variable `ZAI_API_KEY` or else `ZHIPUAI_API_KEY`.

    Args:
        model: The model name.
        **arguments: The options in `ProviderArguments`, which all providers accept.

    Raises:
        ConfigError: An argument is invalid, or no API key is found.
    """

    name = "zhipu"
    default_base_url = "https://api.z.ai/api/paas/v4"
    api_key_env = ("ZAI_API_KEY", "ZHIPUAI_API_KEY")
    think_tags = True
    takes_schemas = False
    error_codes: ClassVar[_ErrorClassesByCode] = {
        **dict.fromkeys(map(str, _ZHIPU_QUOTA_CODES), QuotaError),
        "1261": ContextLengthError,
        "1301": ModerationError,
        "1302": RateLimitError,
    }


class OpenRouter(_GatewayProvider):
    """A provider for the OpenRouter gateway.

    `base_url` defaults to `https://openrouter.ai/api/v1`, and `api_key` to the environment variable
    `OPENROUTER_API_KEY`.

    Args:
        model: The model name.
        **arguments: The options in `ProviderArguments`, which all providers accept.

    Raises:
        ConfigError: An argument is invalid, or no API key is found.
    """

    name = "openrouter"
    default_base_url = "https://openrouter.ai/api/v1"
    api_key_env = "OPENROUTER_API_KEY"
    request_id_headers = ("x-generation-id", "x-request-id")
    max_tokens_field = "max_completion_tokens"
    sends_stream_options = False

    @override
    def thinking_fields(self, thinking: bool | str) -> Json:
        """Return the request field `reasoning` for the `thinking` option.

        True sets `reasoning.enabled`. An effort level sets `reasoning.effort`, and False sets that field to "none".
        """
        if thinking is True:
            return {"reasoning": {"enabled": True}}
        return {"reasoning": {"effort": thinking or "none"}}

    @override
    def classify_error(self, error: VendorError) -> type[APIError]:
        """Return ModerationError if `error` reports flagged input, or else the default exception class."""
        if error.status == 403 and re.search("moderation|flagged", error.message, re.IGNORECASE):
            return ModerationError
        error_fields = coerce_dict(coerce_dict(error.body).get("error"))
        if "flagged_input" in coerce_dict(error_fields.get("metadata")):
            return ModerationError
        return super().classify_error(error)


class Groq(_ModelScopedStateProvider):
    """A provider for Groq.

    `base_url` defaults to `https://api.groq.com/openai/v1`, and `api_key` to the environment variable `GROQ_API_KEY`.

    Args:
        model: The model name.
        **arguments: The options in `ProviderArguments`, which all providers accept.

    Raises:
        ConfigError: An argument is invalid, or no API key is found.
    """

    name = "groq"
    default_base_url = "https://api.groq.com/openai/v1"
    api_key_env = "GROQ_API_KEY"
    think_tags = True
    max_tokens_field = "max_completion_tokens"
    sends_stream_options = False
    history_rules = _RULES_WITH_LATER_SYSTEM_MESSAGES
    thinking_replay_field = "reasoning"
    error_codes: ClassVar[_ErrorClassesByCode] = {"capacity_exceeded": ServerError}

    @override
    def customize_request_body(self, body: Json, request: ChatRequest) -> None:
        """Set `reasoning_effort` in `body` to "default" if `request.thinking` is "default".

        That value enables thinking on models without effort levels.
        """
        if request.thinking == "default":
            body["reasoning_effort"] = "default"

    @override
    def classify_error(self, error: VendorError) -> type[APIError]:
        """Return ServerError if `error.status` is 498 (capacity exceeded), or else the default exception class."""
        if error.status == _GROQ_CAPACITY_EXCEEDED_STATUS:
            return ServerError
        return super().classify_error(error)


class Mistral(OpenAIStyleProvider):
    """A provider for Mistral AI.

    `base_url` defaults to `https://api.mistral.ai/v1`, and `api_key` to the environment variable `MISTRAL_API_KEY`.

    Args:
        model: The model name.
        **arguments: The options in `ProviderArguments`, which all providers accept.

    Raises:
        ConfigError: An argument is invalid, or no API key is found.
    """

    name = "mistral"
    default_base_url = "https://api.mistral.ai/v1"
    api_key_env = "MISTRAL_API_KEY"
    think_tags = True
    request_id_headers = ("mistral-correlation-id", "x-kong-request-id", "x-request-id")
    sends_stream_options = False
    tool_call_id_pattern = re.compile("[A-Za-z0-9]{9}")
    message_fields = frozenset({"prefix"})
    prefill = "echoed"

    @override
    def file_part(self, address: str, part: Json) -> Json:
        """Return a `document_url` part for the file at the URL `address`. `part` is unused."""
        return {"type": "document_url", "document_url": address}

    @override
    def as_prefill(self, body: Json) -> Json:
        """Mark the last message in `body` as a `prefix`, so that the model continues it, and return `body`."""
        return _set_last_message_flag(body, "prefix")

    @override
    def thinking_fields(self, thinking: bool | str) -> Json:
        """Return `thinking` as the field `reasoning_effort`, with "high" for True and "none" for False."""
        return super().thinking_fields("high" if thinking is True else thinking)

    @override
    def restore_state(self, message: Json, state: Json, request: ChatRequest) -> None:
        """Insert the reasoning in `state` as a `thinking` part at the start of the content of `message`.

        `request` is unused.
        """
        if thinking := state.get("thinking"):
            thinking_part = {"type": "thinking", "thinking": [{"type": "text", "text": thinking}]}
            message["content"] = [thinking_part, *parts_of(message)]


class Gemini(_ModelScopedStateProvider):
    """A provider for the OpenAI-compatible endpoint of the Gemini API. For thinking and citations, use `GeminiNative`.

    `base_url` defaults to `https://generativelanguage.googleapis.com/v1beta/openai`, and `api_key` to the environment
    variable `GEMINI_API_KEY` or else `GOOGLE_API_KEY`.

    Args:
        model: The model name.
        **arguments: The options in `ProviderArguments`, which all providers accept.

    Raises:
        ConfigError: An argument is invalid, or no API key is found.
    """

    name = "gemini"
    default_base_url = "https://generativelanguage.googleapis.com/v1beta/openai"
    api_key_env = ("GEMINI_API_KEY", "GOOGLE_API_KEY")
    think_tags = True
    message_fields = frozenset({"name", "extra_content"})

    @override
    def file_part(self, address: str, part: Json) -> Json:
        """Return an `image_url` part for the file at the URL `address`. `part` is unused.

        This endpoint accepts any media type in an `image_url` part.
        """
        return {"type": "image_url", "image_url": {"url": address}}

    @override
    def restore_state(self, message: Json, state: Json, request: ChatRequest) -> None:
        """Add the thought signatures in `state` to `message`.

        If the first tool call has no signature, add `PLACEHOLDER_THOUGHT_SIGNATURE`. `request` is only passed to the
        base method.
        """
        super().restore_state(message, state, request)
        if calls := message.get("tool_calls"):
            calls[0].setdefault("extra_content", {"google": {"thought_signature": PLACEHOLDER_THOUGHT_SIGNATURE}})


class XAI(OpenAIStyleProvider):
    """A provider for xAI (Grok).

    `base_url` defaults to `https://api.x.ai/v1`, and `api_key` to the environment variable `XAI_API_KEY`.

    Args:
        model: The model name.
        **arguments: The options in `ProviderArguments`, which all providers accept.

    Raises:
        ConfigError: An argument is invalid, or no API key is found.
    """

    name = "xai"
    default_base_url = "https://api.x.ai/v1"
    api_key_env = "XAI_API_KEY"
    history_rules = _RULES_WITH_LATER_SYSTEM_MESSAGES
    request_id_headers = ("x-trace-id", "x-request-id")
    max_tokens_field = "max_completion_tokens"

    @override
    def thinking_fields(self, thinking: bool | str) -> Json:
        """Return `thinking` as the field `reasoning_effort`, with "high" for True and "none" for False."""
        return super().thinking_fields("high" if thinking is True else thinking)
