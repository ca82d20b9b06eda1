"""The chat request, and the keyword options from which it is built."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, InitVar, dataclass, field, fields, replace
from typing import Any, Protocol, TypedDict

from .exceptions import ConfigError
from .messages import copy_json, copy_messages
from .output import Json
from .request_options import EFFORTS as EFFORTS
from .request_options import OPTION_VALIDATORS, Effort
from .secrets import clear_traceback_locals
from .settings import Timeouts
from .typed_format import TypedFormat
from .usage import estimate_prompt_tokens
from .validation import check_type, describe_unknown_name


class NamedProvider(Protocol):
    """The structural type of a provider in the `prefer` option. This layer cannot import `ChatProvider`."""

    name: str


class ChatOptions[T = Any](TypedDict, total=False):
    """The keyword options of `chat`, `stream_chat` and `stream`.

    An option that is omitted or None is not sent to the vendor. An unknown option or an invalid value raises
    `ConfigError` before any request is made. `T` is the class that is passed as `response_format`.

    Attributes:
        system: A system prompt, which is inserted as the first message.
        temperature: The sampling temperature, 0 or more.
        top_p: The cumulative probability for nucleus sampling, from 0 to 1.
        top_k: The number of most likely tokens to sample from, -1 or more.
        max_tokens: The maximum number of tokens to generate, 1 or more.
        max_history_tokens: The maximum size of the messages that are sent, as `estimate_tokens` counts it. The oldest
            turns are dropped to satisfy it. System messages and the last turn are always sent.
        stop: A stop sequence, or a list of stop sequences.
        thinking: True or False to enable or disable reasoning, or an effort level: `minimal`, `low`, `medium`, `high`,
            `xhigh`, `max` or `default`. `"none"` is equivalent to False. None uses the default of the vendor.
        tools: Tool definitions in OpenAI's format. A vendor's built-in tools are sent unchanged.
        tool_choice: `"auto"`, `"none"`, `"required"` or `{"type": "function", "function": {"name": ...}}`.
        response_format: A dict whose `type` is `text`, `json_object` or `json_schema`; or a Pydantic model, dataclass
            or TypedDict, in which case `ChatResult.parsed` contains the validated response.
        extra_body: Fields to add to the request body, or to replace in it. A value of None removes the field.
        headers: HTTP headers to add or replace. A value of None removes the header.
        continue_on_cut: Whether a stream that is interrupted after partial text is continued, by the same provider or
            the next one. None uses the setting of the `Router`, and otherwise means False.
        tenant: The key by which the executor applies `max_per_tenant`. Also reported as `CallRecord.tenant`.
        metadata: Application data for `CallRecord.metadata`, such as a user id. Never sent to the vendor.
        timeouts: The timeouts for this call, which replace those of the provider.
        tier: The name of the tier to use. Requires a `Router`.
        prefer: The provider to try first, given as its name, its model or the provider object. Requires a `Router`.
        approvals: True or False for the ID of each call in `ChatResult.pending_approvals` that has been decided.
            Requires a `ToolLoop` or a `Workflow`.
    """

    system: str | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    max_tokens: int | None
    max_history_tokens: int | None
    stop: str | Sequence[str] | None
    thinking: bool | Effort | None
    tools: Sequence[Json] | None
    tool_choice: str | Json | None
    response_format: Json | type[T] | None
    extra_body: Mapping[str, Any] | None
    headers: Mapping[str, str | None] | None
    continue_on_cut: bool | None
    tenant: str | int | None
    metadata: Mapping[str, Any] | None
    timeouts: Timeouts | None
    tier: str | None
    prefer: str | NamedProvider | None
    approvals: Mapping[str, bool] | None


@dataclass(frozen=True, slots=True)
class ChatRequest:
    """A conversation and its options, validated and deep-copied on construction.

    All options are keyword-only, and default to None, which means that they are not sent. `ChatOptions` describes
    the accepted values. The `system` argument is inserted into `messages`, and is not stored separately. The
    constructor reads any `pathlib.Path` in `messages` from disk. Use `dataclasses.replace` to make a modified copy.

    Attributes:
        messages: The conversation, as a tuple of OpenAI-style message dicts. A string becomes one user message.
        temperature: The sampling temperature.
        top_p: The cumulative probability for nucleus sampling.
        top_k: The number of most likely tokens to sample from.
        max_tokens: The maximum number of tokens to generate.
        max_history_tokens: The maximum estimated token count of the messages that are sent.
        stop: The stop sequences, as a tuple.
        thinking: True, False or a lower-case effort level. `"none"` is stored as False.
        tools: The tool definitions, as a tuple.
        tool_choice: `"auto"`, `"none"`, `"required"`, or a dict that names the function to call.
        response_format: The required output format, as a dict. A class is converted to its JSON schema.
        extra_body: Fields to add to the request body, or to replace in it. A value of None removes the field.
        headers: HTTP headers to add or replace. A value of None removes the header.
        continue_on_cut: Whether an interrupted stream is continued, by the same provider or the next one.
        tenant: The key by which the executor applies `max_per_tenant`.
        metadata: Application data for `CallRecord.metadata`, as a dict. Only the containers in it are copied.
        timeouts: The timeouts for this call, which replace those of the provider.
        tier: The name of the `Router` tier to use.
        prefer: The provider that a `Router` tries first.
        approvals: The decision for each tool call ID, with which a workflow continues the history.

    Raises:
        ConfigError: A message or an option is invalid.
    """

    messages: Sequence[Json] = field(repr=False)
    _: KW_ONLY
    system: InitVar[str | None] = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    max_tokens: int | None = None
    max_history_tokens: int | None = None
    stop: str | Sequence[str] | None = None
    thinking: bool | Effort | None = None
    tools: Sequence[Json] | None = None
    tool_choice: str | Json | None = None
    response_format: Json | None = None
    extra_body: Mapping[str, Any] | None = field(default=None, repr=False)
    headers: Mapping[str, str | None] | None = field(default=None, repr=False)
    continue_on_cut: bool | None = None
    tenant: str | int | None = None
    metadata: Mapping[str, Any] | None = field(default=None, repr=False)
    timeouts: Timeouts | None = None
    tier: str | None = None
    prefer: str | NamedProvider | None = None
    approvals: Mapping[str, bool] | None = None

    def __post_init__(self, system: str | None) -> None:
        messages = copy_messages(self.messages)
        if system is not None:
            check_type("system", system, str, "a string")
        if system:
            messages.insert(0, {"role": "system", "content": copy_json("system", system)})
        object.__setattr__(self, "messages", tuple(messages))
        for name, validate_option in OPTION_VALIDATORS.items():
            value = getattr(self, name)
            if value is None:
                continue
            normalized_value = validate_option(name, value)
            if normalized_value is not None:
                object.__setattr__(self, name, normalized_value)


# The `headers` and `extra_body` arguments may contain credentials.
ChatRequest.__init__ = clear_traceback_locals(ChatRequest.__init__)  # type: ignore[method-assign]

_OPTION_NAMES = [field.name for field in fields(ChatRequest) if field.name != "messages"]

type Prompt = str | Sequence[Json] | ChatRequest


def build_request(prompt: Prompt, options: ChatOptions) -> ChatRequest:
    """Build a validated ChatRequest from `prompt` and `options`.

    If `prompt` is a ChatRequest, the result is a copy in which `options` replace the fields of the same names.
    """
    for name in options:
        if name not in ChatOptions.__optional_keys__:
            error_message = describe_unknown_name("option", name, list(ChatOptions.__annotations__))
            raise ConfigError(f"{error_message}. Pass vendor-specific fields in extra_body")
    if isinstance(prompt, ChatRequest):
        return replace(prompt, **options)  # type: ignore[arg-type]  # __post_init__ converts a class to its schema
    return ChatRequest(prompt, **options)  # type: ignore[arg-type]  # __post_init__ converts a string to a message


def estimate_tokens(messages: Prompt) -> int:
    """Estimate the number of input tokens in `messages` from character counts, without a tokenizer or a request.

    A token is 4 ASCII characters or 1.5 other characters. Each message adds 4 tokens, and each image or file adds 1000.
    `max_history_tokens`, `RateLimit` and estimated usage use the same estimate.

    Args:
        messages: A string, a list of OpenAI-style message dicts, or a `ChatRequest`, whose `tools` are also counted.

    Returns:
        The estimated token count, which is 0 for an empty string or list.

    Raises:
        ConfigError: `messages` is neither empty nor a valid prompt.
    """
    if messages in ("", [], ()):
        return 0
    if isinstance(messages, ChatRequest):
        return estimate_prompt_tokens(messages.messages, messages.tools)
    return estimate_prompt_tokens(copy_messages(messages), tools=None)


def copy_request(request: ChatRequest) -> ChatRequest:
    """Return a deep copy of `request` without validating it again."""
    copy = object.__new__(ChatRequest)
    set_field = object.__setattr__
    # A shallow copy is sufficient, and faster, for a message that has only a role and a string.
    messages = [
        message.copy() if len(message) == 2 and type(message.get("content")) is str else _copy_value(message)
        for message in request.messages
    ]
    set_field(copy, "messages", tuple(messages))
    for name in _OPTION_NAMES:
        value = getattr(request, name)
        set_field(copy, name, None if value is None else _copy_value(value))
    return copy


def replace_fields_without_validation(request: ChatRequest, **changes: object) -> ChatRequest:
    """Return a shallow copy of `request` with the field values in `changes`, which must already be valid."""
    copy = object.__new__(ChatRequest)
    for name in ("messages", *_OPTION_NAMES):
        object.__setattr__(copy, name, changes.get(name, getattr(request, name)))
    return copy


def _copy_value(value: Any) -> Any:
    """Return a recursive copy of `value` if it is a dict, a TypedFormat, a list or a tuple, and otherwise `value`."""
    value_type = type(value)
    if value_type is dict:
        return {key: _copy_value(item) for key, item in value.items()}
    if value_type is TypedFormat:
        return TypedFormat(_copy_value(dict(value)), value.adapter)
    if value_type is list or value_type is tuple:
        return value_type(map(_copy_value, value))
    return value
