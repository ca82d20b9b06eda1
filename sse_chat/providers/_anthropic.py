"""The provider for Anthropic and other servers that implement the Messages API."""

from functools import partial
from typing import ClassVar, override
from urllib.parse import SplitResult

from .._protocols.anthropic.decoder import MessagesDecoder
from .._protocols.anthropic.request import build_messages_body
from .._protocols.anthropic.thinking_fallback import (
    disable_thinking_on_mismatch,
    repair_thinking,
    use_thinking_budget,
)
from .._protocols.history_normalization import HistoryRules
from .._provider.provider import ChatProvider
from .._types.exceptions import APIError, BadRequestError
from .._types.output import Json
from .._types.request import ChatRequest

_API_VERSION = "2023-06-01"


class Anthropic(ChatProvider):
    """A provider for Anthropic's Messages API, or for another server that implements it.

    `base_url` defaults to `https://api.anthropic.com`, and `api_key` to the environment variable `ANTHROPIC_API_KEY`.

    Args:
        model: The model name.
        **arguments: The options in `ProviderArguments`, which all providers accept.

    Attributes:
        default_max_tokens: The `max_tokens` for a request that sets none, because the API requires it. Default: 8192.

    Raises:
        ConfigError: An argument is invalid, or no API key is found.
    """

    name = "anthropic"
    supports_format_with_tools = True
    prefill = "trimmed"
    default_base_url = "https://api.anthropic.com"
    api_key_env = "ANTHROPIC_API_KEY"
    path = "/v1/messages"
    decoder = MessagesDecoder
    default_max_tokens: ClassVar[int] = 8192
    history_rules = HistoryRules(
        any_order=True,
        attachments_in_results=True,
        allows_textless_messages=True,
        accepts_text_files=True,
    )
    _needs_thinking_budget = False  # set when the model rejects adaptive thinking

    @override
    def build_request_body(self, request: ChatRequest, stream: bool) -> Json:
        """Build the Messages request body for `request`, as a streaming request if `stream` is True.

        If `_needs_thinking_budget` is set, a thinking budget replaces adaptive thinking.
        """
        body = {"model": self.model, **build_messages_body(request, self.state_owner, self.default_max_tokens)}
        if self._needs_thinking_budget:
            use_thinking_budget(body, body["max_tokens"])
            disable_thinking_on_mismatch(body, body["messages"])
        if stream:
            body["stream"] = True
        return body

    @override
    def repair_request_body(self, body: Json, error: APIError) -> Json | None:
        """Modify `body` to resolve the thinking error that `error` reports, and return `body`.

        Depending on the error message, stale thinking blocks are removed, adaptive thinking is replaced with a token
        budget, or thinking is disabled. Returns None if `error` is not a BadRequestError.
        """
        if not isinstance(error, BadRequestError):
            return None
        convert_to_budget = partial(use_thinking_budget, body, body.get("max_tokens", 0))
        if repair_thinking(body, body["messages"], str(error), convert_to_budget):
            self._needs_thinking_budget = True
        return body

    @override
    def as_prefill(self, body: Json) -> Json:
        """Return `body` unchanged, because the API continues a final assistant message.

        Claude 4.6 and later reject a prefill. The continuation is then requested with an instruction.
        """
        return body

    @override
    def endpoint_url(self, base: SplitResult) -> SplitResult:
        """Return the URL of `/v1/messages`, whether or not `base` ends with `/v1`."""
        return base._replace(path=base.path.removesuffix("/v1") + self.path)

    @override
    def build_headers(self, api_key: str | None) -> dict[str, str]:
        """Return the `anthropic-version` header, and the `x-api-key` header if `api_key` is set."""
        headers = {"anthropic-version": _API_VERSION}
        if api_key:
            headers["x-api-key"] = api_key
        return headers
