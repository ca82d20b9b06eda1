"""The encoders that convert scripted output to each wire protocol, and their selection by request path."""

import re
from collections.abc import Iterator
from itertools import count
from urllib.parse import unquote

from .anthropic import MessagesEncoder
from .base import Encoder
from .bedrock import ConverseEncoder
from .completions import CompletionsEncoder
from .gemini import GeminiEncoder
from .ollama import OllamaEncoder
from .responses import ResponsesEncoder

__all__ = ["Encoder", "create_encoder", "is_streaming_path"]

_ENCODER_CLASS_BY_PATH_PATTERN: dict[str, type[Encoder]] = {
    "/messages$": MessagesEncoder,
    "/responses$": ResponsesEncoder,
    "/api/chat$": OllamaEncoder,
    "/(models|tunedModels|endpoints)/(?P<model>.+):(streamG|g)enerateContent$": GeminiEncoder,
    "/model/(?P<model>.+)/converse(-stream)?$": ConverseEncoder,
}
_STREAMING_PATH_SUFFIXES = (":streamGenerateContent", "/converse-stream")


def create_encoder(
    path: str, model: str, is_padded: bool = False, tool_call_numbers: Iterator[int] | None = None
) -> Encoder:
    """Create an encoder for the protocol that `path` selects, or for Chat Completions if no path pattern matches.

    A model name in `path` takes precedence over `model`. See `Encoder` for `is_padded` and `tool_call_numbers`.
    """
    tool_call_numbers = tool_call_numbers or count()
    for path_pattern, encoder_class in _ENCODER_CLASS_BY_PATH_PATTERN.items():
        if match := re.search(path_pattern, _strip_query_string(path)):
            path_model = unquote(match.groupdict().get("model", ""))
            return encoder_class(path_model or model, is_padded, tool_call_numbers)
    return CompletionsEncoder(model, is_padded, tool_call_numbers)


def is_streaming_path(path: str) -> bool:
    """Return whether `path` is a Gemini or Converse streaming endpoint.

    The other protocols select streaming with the `stream` field of the request body.
    """
    return _strip_query_string(path).endswith(_STREAMING_PATH_SUFFIXES)


def _strip_query_string(path: str) -> str:
    return path.partition("?")[0]
