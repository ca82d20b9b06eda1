"""The provider for Amazon Bedrock: endpoint URLs, authentication and model-specific request fields."""

import os
import re
import threading
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar, Unpack, override
from urllib.parse import SplitResult, quote

from .._concurrency.per_process import PerProcess
from .._http.request import HttpRequest
from .._protocols.anthropic.thinking_fallback import (
    disable_thinking_on_mismatch,
    repair_thinking,
    use_thinking_budget,
)
from .._protocols.bedrock.decoder import ConverseDecoder
from .._protocols.bedrock.frames import AwsFraming
from .._protocols.bedrock.request import build_converse_body
from .._protocols.error_classification import VendorError
from .._protocols.history_normalization import HistoryRules
from .._protocols.message_helpers import hash_state_scope, without_unset
from .._provider.provider import ChatProvider, ProviderArguments
from .._types.exceptions import (
    APIError,
    AuthenticationError,
    BadRequestError,
    ConfigError,
    QuotaError,
    RateLimitError,
    ServerError,
)
from .._types.output import Json
from .._types.request import ChatRequest

_API_KEY_VARIABLE = "AWS_BEARER_TOKEN_BEDROCK"
_URL_REGION_PATTERN = re.compile(r"\.([a-z]{2}(?:-[a-z]+)+-\d)\.")
_NEAREST_SUPPORTED_EFFORTS = {"minimal": "low", "xhigh": "high", "max": "high"}  # for models other than Claude
_DEFAULT_CLAUDE_MAX_TOKENS = 8192  # for a request that has a thinking budget and no `max_tokens`
_MAX_BOTOCORE_MESSAGE_LENGTH = 300


class Bedrock(ChatProvider):
    """A provider for the Converse API of Amazon Bedrock.

    `base_url` defaults to `https://bedrock-runtime.<region>.amazonaws.com`, and `api_key` to the environment variable
    `AWS_BEARER_TOKEN_BEDROCK`. Without an API key, each attempt is signed with the AWS credentials that botocore finds,
    which requires the extra `sse-chat[bedrock]`.

    Args:
        model: The id or ARN of a model or an inference profile.
        region: The AWS region, such as "us-east-1". Defaults to the first that is set of: the region in `base_url`,
            `AWS_REGION`, `AWS_DEFAULT_REGION` and, without an API key, the region in the AWS configuration.
        profile: The AWS profile whose credentials sign the requests, even if `AWS_BEARER_TOKEN_BEDROCK` is set. Ignored
            if `api_key` is passed. Default: the profile that botocore selects.
        **arguments: The options in `ProviderArguments`, which all providers accept.

    Raises:
        ConfigError: An argument is invalid, a region is required and none is found, or there is no API key and
            botocore is not installed or cannot read the AWS configuration.
    """

    name = "bedrock"
    api_key_env = _API_KEY_VARIABLE
    requires_api_key = False
    request_id_headers = ("x-amzn-requestid", "x-request-id")
    framing = AwsFraming
    decoder = ConverseDecoder
    think_tags = True
    history_rules = HistoryRules(attachments_in_results=True, accepts_text_files=True)
    error_codes: ClassVar[Mapping[str, type[APIError]]] = {
        **dict.fromkeys(
            ("throttlingexception", "servicequotaexceededexception", "modelnotreadyexception"), RateLimitError
        ),
        **dict.fromkeys(
            ("accessdeniedexception", "unrecognizedclientexception", "expiredtokenexception"), AuthenticationError
        ),
        **dict.fromkeys(("modelerrorexception", "modelstreamerrorexception"), ServerError),
    }
    _needs_thinking_budget = False  # set when the model rejects adaptive thinking

    def __init__(
        self,
        model: str,
        *,
        region: str | None = None,
        profile: str | None = None,
        **arguments: Unpack[ProviderArguments],
    ) -> None:
        base_url = arguments.get("base_url")
        uses_environment_key = not profile and bool(os.environ.get(_API_KEY_VARIABLE, "").strip())
        has_api_key = bool(arguments.get("api_key")) or uses_environment_key
        self._botocore_session = None if has_api_key else _create_botocore_session(profile)
        # The lambda looks up `threading.Lock` on first use, so that later gevent patching takes effect.
        self._session_lock = PerProcess(lambda: threading.Lock())
        self.region = region or _find_default_region(base_url, self._botocore_session)
        if self.region is None and (self._botocore_session is not None or base_url is None):
            raise ConfigError("bedrock needs a region: pass region=, or set AWS_REGION")
        if self.region is not None and not re.fullmatch("[a-z0-9-]+", str(self.region)):
            raise ConfigError("region must be an AWS region name such as 'us-east-1'")
        if base_url is None:
            arguments["base_url"] = f"https://bedrock-runtime.{self.region}.amazonaws.com"
        super().__init__(model, **arguments)
        self.supports_format_with_tools = "claude" in self.model

    @property
    @override
    def state_scope(self) -> str:
        """A hash of `server` and `model`, because a model rejects the stored reasoning of another model."""
        return hash_state_scope(*self.server, self.model)

    @override
    def endpoint_url(self, base: SplitResult) -> SplitResult:
        """Return the URL of `/model/<model>/converse` under `base`."""
        return base._replace(path=f"{base.path}/model/{quote(self.model, safe='')}/converse")

    @override
    def stream_url(self, endpoint: SplitResult) -> SplitResult:
        """Return the `converse-stream` URL that corresponds to `endpoint`."""
        return endpoint._replace(path=f"{endpoint.path}-stream")

    @override
    def build_request_body(self, request: ChatRequest, stream: bool) -> Json:
        """Build the Converse request body for `request`, with a thinking budget if `_needs_thinking_budget` is set.

        `stream` is unused, because the URL selects streaming.
        """
        body = build_converse_body(request, self.state_owner, self.model)
        model_fields = self._build_model_specific_fields(request)
        if model_fields:
            body["additionalModelRequestFields"] = model_fields
        if self._needs_thinking_budget:
            _convert_to_thinking_budget(body)
            disable_thinking_on_mismatch(model_fields, body["messages"])
        return body

    @override
    def needs_signing(self) -> bool:
        """Return whether the provider uses AWS credentials, or a subclass overrides `sign_request`."""
        return self._botocore_session is not None or type(self).sign_request is not Bedrock.sign_request

    @override
    def sign_request(self, http: HttpRequest) -> None:
        """Add AWS Signature Version 4 headers to `http`, unless the provider uses an API key.

        Runs on a separate thread for each attempt, and blocks while botocore loads or refreshes the credentials.

        Args:
            http: The final request. Its `headers` are updated in place.

        Raises:
            ConfigError: botocore found no credentials.
            AuthenticationError: botocore failed to load or refresh the credentials.
        """
        if self._botocore_session is None:
            return
        from botocore.auth import SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            with self._session_lock.get():
                credentials = self._botocore_session.get_credentials()
            if credentials is None:
                raise ConfigError("bedrock found no AWS credentials: configure them, or pass api_key=")
            aws_request = AWSRequest(http.method, http.url, data=http.body)
            signer = SigV4Auth(credentials.get_frozen_credentials(), "bedrock", str(self.region))
            signer.add_auth(aws_request)
        except (BotoCoreError, ClientError) as error:
            error_message = str(error)[:_MAX_BOTOCORE_MESSAGE_LENGTH]
            raise AuthenticationError(f"bedrock: failed to obtain AWS credentials: {error_message}") from None
        http.headers.update(aws_request.headers.items())

    @override
    def classify_error(self, error: VendorError) -> type[APIError]:
        """Return the exception class for `error`, which is QuotaError for a "tokens per day" rate limit.

        A BadRequestError is reclassified if `error_codes` contains the type in the `x-amzn-errortype` header.
        """
        error_class = super().classify_error(error)
        if error_class is RateLimitError and "tokens per day" in error.message:
            return QuotaError
        if error_class is BadRequestError:
            aws_error_type = error.headers.get("x-amzn-errortype", "").partition(":")[0].lower()
            return self.error_codes.get(aws_error_type, error_class)
        return error_class

    @override
    def repair_request_body(self, body: Json, error: APIError) -> Json | None:
        """Modify `body` to resolve the thinking error that `error` reports, and return `body`.

        Depending on the error message, stale thinking blocks are removed, adaptive thinking is replaced with a token
        budget, or thinking is disabled. Returns None if `error` is not a BadRequestError.
        """
        if not isinstance(error, BadRequestError):
            return None
        convert_to_budget = partial(_convert_to_thinking_budget, body)
        if repair_thinking(
            body.get("additionalModelRequestFields", {}), body["messages"], str(error), convert_to_budget
        ):
            self._needs_thinking_budget = True
        return body

    def _build_model_specific_fields(self, request: ChatRequest) -> Json:
        """Return the `additionalModelRequestFields` for `request`, which Converse forwards to the model.

        Converse has no standard fields for `thinking` or `top_k`, so each model family has its own format.
        """
        if "nova" in self.model:
            return _build_nova_fields(request)
        # The id of an application inference profile has no "<vendor>." prefix, and usually refers to a Claude model.
        has_vendor_prefix = "." in self.model.rpartition("/")[2]
        if has_vendor_prefix and "claude" not in self.model:
            return without_unset(top_k=request.top_k, reasoning_effort=_select_reasoning_effort(request.thinking))
        return _build_claude_fields(request)


def _build_nova_fields(request: ChatRequest) -> Json:
    fields: Json = {}
    if request.top_k:
        fields["inferenceConfig"] = {"topK": request.top_k}
    if effort := _select_reasoning_effort(request.thinking):
        fields["reasoningConfig"] = {"type": "enabled", "maxReasoningEffort": effort}
    return fields


def _build_claude_fields(request: ChatRequest) -> Json:
    thinking = request.thinking
    fields = without_unset(top_k=request.top_k)
    if thinking is not None:
        fields["thinking"] = {"type": "adaptive", "display": "summarized"} if thinking else {"type": "disabled"}
    if isinstance(thinking, str) and thinking != "default":
        fields["output_config"] = {"effort": "low" if thinking == "minimal" else thinking}
    return fields


def _select_reasoning_effort(thinking: bool | str | None) -> str | None:
    """Map `thinking` to an effort level for a model other than Claude. Return None if `thinking` is False or None."""
    if not thinking:
        return None
    if isinstance(thinking, str) and thinking != "default":
        return _NEAREST_SUPPORTED_EFFORTS.get(thinking, thinking)
    return "medium"


def _convert_to_thinking_budget(body: Json) -> bool:
    """Replace adaptive thinking in `body` with a token budget, and return whether `body` changed."""
    max_tokens = body.get("inferenceConfig", {}).get("maxTokens", _DEFAULT_CLAUDE_MAX_TOKENS)
    has_changed = use_thinking_budget(body.get("additionalModelRequestFields", {}), max_tokens)
    if has_changed:
        body.setdefault("inferenceConfig", {})["maxTokens"] = max_tokens  # must be greater than the budget
    return has_changed


def _find_default_region(base_url: str | None, botocore_session: Any) -> str | None:
    """Return the region from `base_url`, `AWS_REGION`, `AWS_DEFAULT_REGION` or `botocore_session`, or else None."""
    if match := _URL_REGION_PATTERN.search(str(base_url)):
        return match[1]
    if environment_region := os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION"):
        return environment_region
    if botocore_session is None:
        return None
    configured_region: str | None = botocore_session.get_config_variable("region")
    return configured_region


def _create_botocore_session(profile: str | None) -> Any:
    try:
        import botocore.session
        from botocore.exceptions import BotoCoreError
    except ImportError:
        raise ConfigError(
            f"bedrock needs an API key: set {_API_KEY_VARIABLE}, or pass api_key=; "
            "to use AWS credentials instead, install the extra sse-chat[bedrock]"
        ) from None
    session = botocore.session.Session(profile=profile)
    try:
        session.get_scoped_config()
    except BotoCoreError as error:
        raise ConfigError(f"bedrock failed to read the AWS configuration: {error}") from None
    return session
