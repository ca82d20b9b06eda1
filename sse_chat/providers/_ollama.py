"""The provider for Ollama's native protocol.

Ollama's OpenAI-compatible endpoint is not used, because it drops the start of a long history without an error.
"""

import re
from collections.abc import Callable
from typing import Unpack, override
from urllib.parse import SplitResult

import orjson

from .._framing.lenient_json import coerce_dict, coerce_str, find_token_count
from .._protocols.message_helpers import parts_of, text_of
from .._protocols.ollama.decoder import OllamaDecoder
from .._protocols.ollama.request import build_ollama_body, select_tools
from .._provider.provider import ChatProvider, ProviderArguments
from .._types.exceptions import ContextLengthError, MalformedError
from .._types.output import Json
from .._types.request import ChatRequest
from .._types.results import ChatResult
from .._types.validation import check_count, check_type

_VERSION_PATTERN = re.compile(r"(\d{1,4})\.(\d{1,4})\.(\d{1,4})")
_FIRST_RELEASE_VERSION = (0, 1, 0)
"""The lowest release version. A build from source reports 0.0.0, which must not be treated as an outdated release."""
_MIN_VERSION_REJECTING_OVERFLOW = (0, 12, 6)
"""The first version that rejects a history that exceeds the context window.

Older versions ignore the request fields `truncate` and `shift`, and truncate the history.
"""
_MIN_DEFAULT_CONTEXT_TOKENS = 2048
_TOKENS_PER_IMAGE = 1024
_LONGEST_TOKEN_PATTERN = re.compile(r"[0-9]{1,3}|[\u3040-\u9fff\uac00-\ud7af]{1,3}|[^\W\d_]{1,20}")
"""Matches approximately the longest text that one token can represent: digits, CJK characters, or a word."""


class Ollama(ChatProvider):
    """A provider for the `/api/chat` endpoint of an Ollama server.

    `base_url` defaults to `http://localhost:11434`. `api_key` is optional, and defaults to the environment variable
    `OLLAMA_API_KEY`.

    Args:
        model: The model name, such as "qwen3".
        num_ctx: The size of the context window, in tokens. The default, None, uses the server's setting.
        keep_alive: How long the model stays loaded after a request, in seconds or as a duration such as "10m". The
            default, None, uses the server's setting.
        **arguments: The options in `ProviderArguments`, which all providers accept.

    Raises:
        ConfigError: An argument is invalid.
    """

    name = "ollama"
    default_base_url = "http://localhost:11434"
    api_key_env = "OLLAMA_API_KEY"
    think_tags = True
    requires_api_key = False
    path = "/api/chat"
    decoder = OllamaDecoder
    _server_rejects_overflow = False  # set when the server reports a version that rejects an oversized history
    _has_version_endpoint = True

    def __init__(
        self,
        model: str,
        *,
        num_ctx: int | None = None,
        keep_alive: float | str | None = None,
        **arguments: Unpack[ProviderArguments],
    ) -> None:
        if num_ctx is not None:
            check_count("num_ctx", num_ctx)
        if keep_alive is not None:
            check_type("keep_alive", keep_alive, (int, float, str), "seconds, or a duration such as '10m'")
        self.num_ctx = num_ctx
        self.keep_alive = keep_alive
        super().__init__(model, **arguments)

    @property
    @override
    def state_scope(self) -> str:
        """An empty scope, because the stored reasoning is plain text that is valid on any server."""
        return ""

    @override
    def endpoint_url(self, base: SplitResult) -> SplitResult:
        """Return the URL of `/api/chat`. A `/v1` or `/api` suffix of `base` is removed."""
        return base._replace(path=base.path.removesuffix("/v1").removesuffix("/api") + self.path)

    @override
    def build_request_body(self, request: ChatRequest, stream: bool) -> Json:
        """Build the `/api/chat` request body for `request`, as a streaming request if `stream` is True.

        The attributes `num_ctx` and `keep_alive` are included if they are not None.
        """
        return build_ollama_body(
            request, self.model, stream, state_owner=self.state_owner, num_ctx=self.num_ctx, keep_alive=self.keep_alive
        )

    @override
    def check_reply(self, request: ChatRequest, result: ChatResult, fetch: Callable[[str], Json | None]) -> None:
        """Verify that the server did not truncate `request.messages`, and that `result` satisfies `tool_choice`.

        Runs on the thread of the call, and may block for up to 2 seconds to request the server version.

        Args:
            request: The request that was sent.
            result: The decoded response.
            fetch: A function that sends a GET request for a sibling path of the endpoint, and returns the JSON object.

        Raises:
            ContextLengthError: The server truncated the history, or is older than 0.12.6 and may have done so.
            MalformedError: `tool_choice` requires a tool call, and the response has none.
        """
        if not self._server_rejects_overflow and self._may_exceed_context_window(request, result):
            self._check_history_truncation(request, result, fetch)
        requires_tool_call = request.tool_choice not in (None, "auto", "none") and bool(select_tools(request))
        if requires_tool_call and result.is_whole and not result.tool_calls:
            # This message is sent to the model in the request for a corrected response.
            error = MalformedError("the reply must call a tool (tool_choice), and it called none")
            error.is_format_violation = True
            raise error

    def _check_history_truncation(
        self, request: ChatRequest, result: ChatResult, fetch: Callable[[str], Json | None]
    ) -> None:
        """Raise ContextLengthError if the server may have truncated `request.messages`.

        `fetch` is called to request the server version. The error is raised for a release older than
        `_MIN_VERSION_REJECTING_OVERFLOW` (0.12.6). If the version is unknown, the error is raised if
        `result.usage.prompt_tokens` is less than the estimated minimum token count of the messages.
        """
        version_response = fetch("version") if self._has_version_endpoint else None
        version_text = coerce_str(coerce_dict(version_response).get("version"))
        if match := _VERSION_PATTERN.match(version_text):
            version = tuple(map(int, match.groups()))
            if _FIRST_RELEASE_VERSION <= version < _MIN_VERSION_REJECTING_OVERFLOW:
                raise ContextLengthError(
                    f"Ollama {match[0]} silently truncates a history that exceeds the context window, and this history "
                    "may exceed it; upgrade Ollama to 0.12.6 or newer, or increase num_ctx"
                )
            self._server_rejects_overflow = True
            return
        if version_response is not None:
            self._has_version_endpoint = False
        min_prompt_tokens = sum(map(_estimate_min_tokens, request.messages))
        if result.usage and 0 < result.usage.prompt_tokens < min_prompt_tokens:
            raise ContextLengthError(
                f"Ollama truncated the history: prompt_eval_count is {result.usage.prompt_tokens}, but the messages "
                f"have at least {min_prompt_tokens} tokens; increase num_ctx, or shorten the history"
            )

    def _may_exceed_context_window(self, request: ChatRequest, result: ChatResult) -> bool:
        """Return whether `request.messages` may have exceeded the context window of `num_ctx` tokens.

        The estimate is `result.total_usage.total_tokens` plus the tokens of the largest message other than the last.
        Ollama drops a message only if it does not fit in the context window together with the evaluated messages.
        `num_ctx` is read from `request.extra_body` or the provider, or else is `_MIN_DEFAULT_CONTEXT_TOKENS` (2048).
        """
        extra_body = request.extra_body or {}
        requested_num_ctx = coerce_dict(extra_body.get("options")).get("num_ctx") or extra_body.get("num_ctx")
        context_tokens = find_token_count(requested_num_ctx) or self.num_ctx or _MIN_DEFAULT_CONTEXT_TOKENS
        droppable_messages = request.messages[:-1]  # Ollama never drops the last message
        max_message_tokens = max(map(_estimate_max_tokens, droppable_messages), default=0)
        return result.total_usage.total_tokens + max_message_tokens > context_tokens


def _estimate_min_tokens(message: Json) -> int:
    """Return an approximate lower bound for the token count of the text in `message`."""
    _, match_count = _LONGEST_TOKEN_PATTERN.subn("", text_of(message))
    return match_count


def _estimate_max_tokens(message: Json) -> int:
    """Return an upper bound for the token count of `message`. A text token is at least one byte long."""
    image_parts = [part for part in parts_of(message) if part["type"] != "text"]
    encoded_message = orjson.dumps({**message, "content": text_of(message)})
    return len(encoded_message) + len(image_parts) * _TOKENS_PER_IMAGE
