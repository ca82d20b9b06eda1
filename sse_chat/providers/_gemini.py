"""The providers for Google's native Gemini protocol: the Gemini API and Vertex AI."""

import os
import re
from typing import ClassVar, Unpack, override
from urllib.parse import SplitResult, quote

from .._framing.lenient_json import coerce_dict
from .._protocols.gemini.decoder import GeminiDecoder
from .._protocols.gemini.request import PLACEHOLDER_THOUGHT_SIGNATURE, build_gemini_body
from .._protocols.history_normalization import HistoryRules
from .._provider.provider import ChatProvider, ProviderArguments
from .._types.exceptions import APIError, BadRequestError, ConfigError
from .._types.output import Json
from .._types.request import ChatRequest

_BUDGET_TOKENS_BY_THINKING_LEVEL = {"MINIMAL": 512, "LOW": 1024, "MEDIUM": 8192, "HIGH": 24576}
_DYNAMIC_THINKING_BUDGET = -1  # the model selects the budget
_THINKING_LEVEL_ERROR_PATTERN = re.compile("thinking.level", re.IGNORECASE)
_INVALID_SIGNATURE_ERROR_PATTERN = re.compile(
    "(corrupted|invalid) thought.?signature|signature is not valid", re.IGNORECASE
)


class GeminiNative(ChatProvider):
    """A provider for the native `generateContent` protocol of the Gemini API, which returns thinking and citations.

    `base_url` defaults to `https://generativelanguage.googleapis.com/v1beta`, and `api_key` to the environment variable
    `GEMINI_API_KEY` or else `GOOGLE_API_KEY`.

    Args:
        model: The model name.
        **arguments: The options in `ProviderArguments`, which all providers accept.

    Raises:
        ConfigError: An argument is invalid, or no API key is found.
    """

    name = "gemini-native"
    default_base_url: ClassVar[str | None] = "https://generativelanguage.googleapis.com/v1beta"
    api_key_env: ClassVar[str | tuple[str, ...] | None] = ("GEMINI_API_KEY", "GOOGLE_API_KEY")
    bare_host_path = "/v1beta"
    decoder = GeminiDecoder
    history_rules = HistoryRules(attachments_in_results=True, accepts_text_files=True)
    _needs_thinking_budget = False  # set when the model rejects `thinkingLevel`

    @override
    def endpoint_url(self, base: SplitResult) -> SplitResult:
        """Return the `generateContent` URL of `model` under `base`. An `/openai` suffix of `base` is removed."""
        model_path = self.model if self.model.startswith(("models/", "tunedModels/")) else f"models/{self.model}"
        base_path = (base.path or self.bare_host_path).removesuffix("/openai")
        return base._replace(path=f"{base_path}/{quote(model_path)}:generateContent")

    @override
    def stream_url(self, endpoint: SplitResult) -> SplitResult:
        """Return the `streamGenerateContent` URL that corresponds to `endpoint`, with the parameter `alt=sse`."""
        path = endpoint.path.removesuffix("generateContent") + "streamGenerateContent"
        query = f"{endpoint.query}&alt=sse" if endpoint.query else "alt=sse"
        return endpoint._replace(path=path, query=query)

    @override
    def build_headers(self, api_key: str | None) -> dict[str, str]:
        """Return the `x-goog-api-key` header if `api_key` is set."""
        return {"x-goog-api-key": api_key} if api_key else {}

    @override
    def build_request_body(self, request: ChatRequest, stream: bool) -> Json:
        """Build the `generateContent` body for `request`, with a thinking budget if `_needs_thinking_budget` is set.

        `stream` is unused, because the URL selects streaming.
        """
        body = build_gemini_body(request, self.state_owner)
        if self._needs_thinking_budget:
            _convert_to_thinking_budget(body)
        return body

    @override
    def repair_request_body(self, body: Json, error: APIError) -> Json | None:
        """Replace `thinkingLevel` with `thinkingBudget` in `body`, or each `thoughtSignature` with a placeholder.

        A field is replaced only if `error` reports it as invalid.

        Returns `body`, or None if `error` is not a BadRequestError.
        """
        if not isinstance(error, BadRequestError):
            return None
        error_message = str(error)
        if _THINKING_LEVEL_ERROR_PATTERN.search(error_message) and _convert_to_thinking_budget(body):
            self._needs_thinking_budget = True
        elif _INVALID_SIGNATURE_ERROR_PATTERN.search(error_message):
            _replace_thought_signatures(body)
        return body


def _convert_to_thinking_budget(body: Json) -> bool:
    """Replace `thinkingLevel` in `body` with a token budget, and return whether `body` changed.

    Models before Gemini 3 do not accept `thinkingLevel`.
    """
    generation_config = coerce_dict(body.get("generationConfig"))
    thinking_config = coerce_dict(generation_config.get("thinkingConfig"))
    level = thinking_config.pop("thinkingLevel", None)
    if not level:
        return False
    thinking_config["thinkingBudget"] = _BUDGET_TOKENS_BY_THINKING_LEVEL.get(level, _DYNAMIC_THINKING_BUDGET)
    return True


def _replace_thought_signatures(body: Json) -> None:
    """Replace each thought signature in `body` with `PLACEHOLDER_THOUGHT_SIGNATURE`, which disables validation."""
    for content in body["contents"]:
        for part in content["parts"]:
            if "thoughtSignature" in part:
                part["thoughtSignature"] = PLACEHOLDER_THOUGHT_SIGNATURE


class VertexAI(GeminiNative):
    """A provider for Gemini models on Google Cloud Vertex AI.

    `base_url` defaults to the endpoint for `location`, which is `https://aiplatform.googleapis.com` for "global".

    `api_key` is an OAuth access token with the `cloud-platform` scope, and defaults to the environment variable
    `VERTEX_ACCESS_TOKEN`. Tokens expire, so prefer a function that returns a current token.

    Args:
        model: The model name, or a resource name that starts with "projects/", "publishers/" or "endpoints/".
        project: The Google Cloud project. Defaults to `GOOGLE_CLOUD_PROJECT`. Required unless `base_url` is passed or
            `model` starts with "projects/".
        location: The location, such as "europe-west4". Defaults to `GOOGLE_CLOUD_LOCATION`, or else "global".
        **arguments: The options in `ProviderArguments`, which all providers accept.

    Raises:
        ConfigError: An argument is invalid, or no access token or required project is found.
    """

    name = "vertex"
    default_base_url = None
    api_key_env = "VERTEX_ACCESS_TOKEN"
    bare_host_path = "/v1beta1"

    def __init__(
        self,
        model: str,
        *,
        project: str | None = None,
        location: str | None = None,
        **arguments: Unpack[ProviderArguments],
    ) -> None:
        self.project = project or os.environ.get("GOOGLE_CLOUD_PROJECT")
        self.location = location or os.environ.get("GOOGLE_CLOUD_LOCATION") or "global"
        if not re.fullmatch("[a-z0-9-]+", str(self.location)):
            raise ConfigError("location must be a Google Cloud location name such as 'global' or 'europe-west4'")
        if arguments.get("base_url") is None:
            if not self.project and not str(model).startswith("projects/"):
                raise ConfigError("vertex needs a project: pass project=, or set GOOGLE_CLOUD_PROJECT")
            arguments["base_url"] = f"https://{_get_vertex_host(self.location)}"
        super().__init__(model, **arguments)

    @override
    def endpoint_url(self, base: SplitResult) -> SplitResult:
        """Return the `generateContent` URL of `model` under `base`.

        `project`, `location` and the publisher are added to the path if it does not contain them.
        """
        base_path = base.path or self.bare_host_path
        model_path = self.model.removeprefix("google/").removeprefix("models/")
        if not model_path.startswith("projects/"):
            if self.project and "/projects/" not in base_path:
                base_path += f"/projects/{quote(str(self.project), safe='')}/locations/{self.location}"
            if not model_path.startswith(("publishers/", "endpoints/")):
                model_path = f"publishers/google/models/{model_path}"
        base_path = base_path.removesuffix("/publishers/google")
        return base._replace(path=f"{base_path}/{quote(model_path, safe='/@')}:generateContent")

    @override
    def build_headers(self, api_key: str | None) -> dict[str, str]:
        """Return an `Authorization` header with `api_key` as the bearer token, if `api_key` is set."""
        return {"Authorization": f"Bearer {api_key}"} if api_key else {}


def _get_vertex_host(location: str) -> str:
    if location == "global":
        return "aiplatform.googleapis.com"
    if "-" in location:  # a region, such as "europe-west4"
        return f"{location}-aiplatform.googleapis.com"
    return f"aiplatform.{location}.rep.googleapis.com"  # a multi-region, such as "eu"
