"""The providers for OpenAI's Chat Completions API, and for Azure OpenAI."""

import os
import re
from typing import ClassVar, Unpack, override
from urllib.parse import SplitResult, quote, urlencode

from .._protocols.history_normalization import HistoryRules
from .._protocols.strict_format import enable_strict_format
from .._provider.provider import ProviderArguments
from .._types.attachments import attachment_in, check_media_type
from .._types.exceptions import ConfigError
from .._types.output import Json
from .._types.request import ChatRequest
from ._openai_style import OpenAIStyleProvider


class OpenAI(OpenAIStyleProvider):
    """A provider for OpenAI's Chat Completions API. To use tools with current models, use `OpenAIResponses`.

    `base_url` defaults to `https://api.openai.com/v1`, and `api_key` to the environment variable `OPENAI_API_KEY`.

    Args:
        model: The model name.
        **arguments: The options in `ProviderArguments`, which all providers accept.

    Raises:
        ConfigError: An argument is invalid, or no API key is found.
    """

    name = "openai"
    default_base_url: ClassVar[str | None] = "https://api.openai.com/v1"
    api_key_env = "OPENAI_API_KEY"
    max_tokens_field = "max_completion_tokens"
    history_rules = HistoryRules(any_order=True, later_system=True)
    has_developer_role = True
    tool_call_id_pattern = re.compile(".{1,40}")
    supports_format_with_tools = True

    @override
    def build_request_body(self, request: ChatRequest, stream: bool) -> Json:
        """Build the Chat Completions request body for `request`, as a streaming request if `stream` is True.

        Strict mode is enabled if `request.response_format` is a class that supports it.
        """
        return super().build_request_body(enable_strict_format(request), stream)

    @override
    def file_part(self, address: str, part: Json) -> Json:
        """Validate that `part` is a PDF file and `address` is a `data:` URL, as Chat Completions requires.

        Args:
            address: The URL or `data:` URL of the file.
            part: The content part.

        Returns:
            `part`, unchanged.

        Raises:
            ConfigError: `address` is not a `data:` URL, or the file is not a PDF.
        """
        if not address.startswith("data:"):
            raise ConfigError(
                "Chat Completions accepts a file only as a Path or a data: URL; for other URLs, use OpenAIResponses"
            )
        if attachment := attachment_in(part):
            check_media_type(attachment, ["application/pdf"], "Chat Completions")
        return part


class AzureOpenAI(OpenAI):
    """A provider for the Chat Completions API of Azure OpenAI.

    `base_url` defaults to the environment variable `AZURE_OPENAI_ENDPOINT`. `api_key` is an API key or a Microsoft
    Entra token, and defaults to the environment variable `AZURE_OPENAI_API_KEY`.

    Args:
        model: The name of the deployment.
        api_version: The version of the dated API, such as "2024-10-21". The default, None, selects the v1 API, unless
            `base_url` has an `api-version` parameter or a deployment path. For a deployment path, the version defaults
            to `OPENAI_API_VERSION`.
        **arguments: The options in `ProviderArguments`, which all providers accept.

    Raises:
        ConfigError: An argument is invalid, or no endpoint, API key or required API version is found.
    """

    name = "azure"
    default_base_url = None
    api_key_env = "AZURE_OPENAI_API_KEY"
    think_tags = True
    request_id_headers = ("x-request-id", "apim-request-id")

    def __init__(self, model: str, *, api_version: str | None = None, **arguments: Unpack[ProviderArguments]) -> None:
        self._api_version = api_version
        super().__init__(model, **arguments)

    @override
    def endpoint_url(self, base: SplitResult) -> SplitResult:
        """Return the Chat Completions URL under `base`, for the v1 API or for the deployment.

        Args:
            base: The parsed `base_url`.

        Returns:
            The endpoint URL. A deployment URL includes the `api-version` parameter.

        Raises:
            ConfigError: `base` has a deployment path, and no API version is found.
        """
        path = base.path
        query = base.query
        has_version_parameter = "api-version=" in query
        if path in ("", "/openai"):
            if self._api_version or has_version_parameter:
                path = f"/openai/deployments/{quote(self.model, safe='')}"
            else:
                path = "/openai/v1"
        if "/deployments/" in path and not has_version_parameter:
            api_version = self._api_version or os.environ.get("OPENAI_API_VERSION")
            if not api_version:
                raise ConfigError("a deployment URL needs an API version: pass api_version=, or set OPENAI_API_VERSION")
            version_parameter = urlencode({"api-version": api_version})
            query = f"{query}&{version_parameter}" if query else version_parameter
        return base._replace(path=path + self.path, query=query)

    @override
    def build_headers(self, api_key: str | None) -> dict[str, str]:
        """Return the `api-key` header for `api_key`, or the `Authorization` header if `api_key` is an Entra token."""
        if api_key and not _is_json_web_token(api_key):
            return {"api-key": api_key}
        return super().build_headers(api_key)

    @override
    def _get_default_base_url(self) -> str:
        if endpoint := os.environ.get("AZURE_OPENAI_ENDPOINT"):
            return endpoint
        raise ConfigError("azure needs an endpoint URL: set AZURE_OPENAI_ENDPOINT, or pass base_url=")


def _is_json_web_token(credential: str) -> bool:
    """Return whether `credential` has three dot-separated segments and starts with a base64-encoded JSON object."""
    return credential.startswith("eyJ") and credential.count(".") == 2
