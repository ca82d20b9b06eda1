"""The provider for OpenAI's Responses API."""

import re
from typing import override

from .._framing.lenient_json import coerce_dict
from .._protocols.history_normalization import HistoryRules
from .._protocols.responses.decoder import ResponsesDecoder
from .._protocols.responses.request import build_responses_body
from .._protocols.strict_format import enable_strict_format
from .._provider.provider import ChatProvider
from .._types.exceptions import APIError
from .._types.output import Json
from .._types.request import ChatRequest
from ._openai import OpenAI

_ENCRYPTED_REASONING_FIELD = "reasoning.encrypted_content"
_INVALID_REASONING_ERROR_PATTERN = re.compile(
    "encrypted.content.*(verified|decrypted)|invalid_encrypted", re.IGNORECASE
)


class OpenAIResponses(ChatProvider):
    """A provider for OpenAI's Responses API. Each request contains the complete history, and `stop` is not supported.

    `base_url` defaults to `https://api.openai.com/v1`, and `api_key` to the environment variable `OPENAI_API_KEY`.

    Args:
        model: The model name.
        **arguments: The options in `ProviderArguments`, which all providers accept.

    Raises:
        ConfigError: An argument is invalid, or no API key is found.
    """

    name = "openai-responses"
    default_base_url = OpenAI.default_base_url
    api_key_env = OpenAI.api_key_env
    path = "/responses"
    decoder = ResponsesDecoder
    history_rules = HistoryRules(any_order=True, later_system=True, attachments_in_results=True)
    supports_format_with_tools = True
    # Neither the model name nor the API key shows whether these options are allowed. Each flag is cleared when the
    # vendor rejects its option.
    _supports_encrypted_reasoning = True
    _supports_reasoning_summary = True

    @override
    def build_request_body(self, request: ChatRequest, stream: bool) -> Json:
        """Build the Responses request body for `request`, as a streaming request if `stream` is True.

        Reasoning options that the vendor has rejected are omitted.
        """
        body = {"model": self.model, **build_responses_body(enable_strict_format(request), self.state_owner)}
        if self._supports_encrypted_reasoning:
            body["include"] = [_ENCRYPTED_REASONING_FIELD]
        if not self._supports_reasoning_summary:
            body.get("reasoning", {}).pop("summary", None)
        if stream:
            body["stream"] = True
        return body

    @override
    def repair_request_body(self, body: Json, error: APIError) -> Json | None:
        """Remove the reasoning data that `error` reports as unsupported or invalid from `body`, and return `body`.

        That data is the `include` option, the `reasoning.summary` option or the stored `reasoning` items. Later
        requests also omit a rejected option. Returns None if `error` concerns none of these.
        """
        error_message = str(error)
        if "Encrypted content is not supported" in error_message:
            included_fields = body.pop("include", None)
            if included_fields == [_ENCRYPTED_REASONING_FIELD]:
                self._supports_encrypted_reasoning = False
                return body
        if "reasoning summar" in error_message:  # matches "summary" and "summaries"
            summary_option = coerce_dict(body.get("reasoning")).pop("summary", None)
            if summary_option:
                self._supports_reasoning_summary = False
                return body
        if _INVALID_REASONING_ERROR_PATTERN.search(f"{error_message} {error.code}"):
            body["input"] = _remove_reasoning_items(body["input"])
            return body
        return None


def _remove_reasoning_items(items: list[Json]) -> list[Json]:
    """Return `items` without `reasoning` items and without `id` fields, which link an item to its `reasoning` item."""
    other_items = [item for item in items if item.get("type") != "reasoning"]
    return [{name: value for name, value in item.items() if name != "id"} for item in other_items]
