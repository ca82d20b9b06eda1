"""The public API for implementing a wire protocol.

A protocol consists of a request builder (`ChatProvider.build_request_body`), a framing and a `Decoder`.
See docs/writing-a-provider.md for a complete example.
"""

from ._concurrency.per_process import PerProcess
from ._framing.chunk_template import Envelope
from ._framing.framings import ByteFraming, EventFraming
from ._framing.json_framing import JsonFraming
from ._http.request import HttpRequest
from ._protocols.answer import Answer, ErrorFrame, required_text
from ._protocols.decoder import Decoder
from ._protocols.error_classification import VendorError
from ._protocols.history_normalization import HistoryRules
from ._protocols.message_helpers import (
    acceptable_id,
    arguments_of,
    own_state,
    parts_of,
    text_of,
    without_unset,
)
from ._protocols.schemas import schema_of
from ._protocols.tool_calls import PendingCall
from ._provider.provider import ChatProvider
from ._provider.registry import register
from ._types.attachments import Attachment, attachment_in
from ._types.exceptions import (
    APIError,
    AuthenticationError,
    BadRequestError,
    ConfigError,
    ContextLengthError,
    MalformedError,
    ModerationError,
    QuotaError,
    RateLimitError,
    ServerError,
)
from ._types.output import Json
from ._types.request import ChatRequest
from ._types.results import ChatResult
from ._types.usage import Usage

__all__ = [
    "APIError",
    "Answer",
    "Attachment",
    "AuthenticationError",
    "BadRequestError",
    "ByteFraming",
    "ChatProvider",
    "ChatRequest",
    "ChatResult",
    "ConfigError",
    "ContextLengthError",
    "Decoder",
    "Envelope",
    "ErrorFrame",
    "EventFraming",
    "HistoryRules",
    "HttpRequest",
    "Json",
    "JsonFraming",
    "MalformedError",
    "ModerationError",
    "PendingCall",
    "PerProcess",
    "QuotaError",
    "RateLimitError",
    "ServerError",
    "Usage",
    "VendorError",
    "acceptable_id",
    "arguments_of",
    "attachment_in",
    "own_state",
    "parts_of",
    "register",
    "required_text",
    "schema_of",
    "text_of",
    "without_unset",
]
