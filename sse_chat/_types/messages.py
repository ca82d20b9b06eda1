"""Validation, normalization and copying of a conversation, which is a list of OpenAI-style message dicts."""

from collections.abc import Mapping
from typing import Any

import orjson

from .attachments import normalize_attachment, read_attachment_paths
from .exceptions import ConfigError
from .output import STATE_KEY, Json
from .validation import describe_unknown_name

ROLES = ("system", "developer", "user", "assistant", "tool")
INVALID_STATE_MESSAGE = f"the {STATE_KEY!r} field is damaged; store result.message unmodified, or omit that field"

# Fields that are commonly used by mistake instead of "content".
_INCORRECT_CONTENT_FIELDS = ("text", "parts", "message", "contents")


def copy_json(name: str, value: object) -> Any:
    """Return a deep copy of `value` as plain JSON data.

    Raises a ConfigError that mentions `name` if `value` is not JSON-serializable.
    """
    try:
        return orjson.loads(orjson.dumps(value, default=_convert_to_dict))
    except TypeError as error:
        raise ConfigError(f"{name} can't be serialized as JSON: {error}") from None


def _convert_to_dict(value: object) -> object:
    """Convert `value`, a mapping or a Pydantic model such as a message from another SDK, to a dict.

    This is the `default` hook of `orjson.dumps`. Raises TypeError if `value` has any other type.
    """
    if isinstance(value, Mapping):
        return dict(value)
    model_dump = getattr(value, "model_dump", None)
    if callable(model_dump):
        return model_dump(mode="json", exclude_none=True)
    raise TypeError


def copy_messages(prompt: object) -> list[Json]:
    """Return `prompt` as a new list of validated, normalized messages. A string becomes one user message."""
    if isinstance(prompt, str):
        if not prompt or prompt.isspace():
            raise ConfigError("the prompt is empty; pass a non-empty string or a list of messages")
        if not prompt.isascii():
            _check_unicode("the prompt", prompt)
        return [{"role": "user", "content": prompt}]
    if not isinstance(prompt, list | tuple):
        expected_types = "a string, a list of message dicts or a ChatRequest"
        raise ConfigError(f"the prompt must be {expected_types}, not {type(prompt).__name__}")
    if not prompt:
        raise ConfigError("messages is empty; pass at least one, such as {'role': 'user', 'content': 'Hi'}")
    return [_copy_message(index, message) for index, message in enumerate(prompt)]


def _check_unicode(name: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ConfigError(f"{name} can't be serialized as JSON: it contains an unpaired surrogate") from None


def _copy_message(index: int, message: Any) -> Json:
    # Fast path for the most common message: a role and a string, which is immutable and needs no deep copy.
    if type(message) is dict and len(message) == 2:
        role = message.get("role")
        text = message.get("content")
        if type(text) is str and (role == "user" or role == "assistant"):
            if not text.isascii():
                _check_unicode("a message", text)
            return {"role": role, "content": text}
    if isinstance(message, Mapping) and isinstance(message.get("content"), list | tuple):
        message = {**message, "content": [read_attachment_paths(part) for part in message["content"]]}
    copy: Json = _normalize_message(copy_json(f"messages[{index}]", message))
    error_message = _find_message_error(copy) or _normalize_attachments(copy)
    if error_message:
        raise ConfigError(f"messages[{index}]: {error_message}")
    return copy


def _normalize_message(message: Any) -> Any:
    """Return `message` in canonical form, without null fields or an empty `tool_calls`.

    Other libraries serialize every field of their message types, and vendors reject the empty ones.
    """
    if not isinstance(message, dict):
        return message
    normalized = {name: value for name, value in message.items() if value is not None or name == "content"}
    role = normalized.get("role")
    content = normalized.get("content")
    if role == "assistant":
        if not content and normalized.get("refusal"):
            content = normalized["refusal"]
        normalized["content"] = content
    elif role == "tool" and content is None:
        normalized["content"] = ""
    if isinstance(content, list):
        normalized["content"] = [_normalize_part(part) for part in content]
    tool_calls = normalized.get("tool_calls")
    if not tool_calls:
        normalized.pop("tool_calls", None)
    elif isinstance(tool_calls, list):
        for tool_call in tool_calls:
            _serialize_arguments(tool_call)
    return normalized


def _serialize_arguments(tool_call: object) -> None:
    """Convert the `arguments` field of `tool_call` from a dict to JSON text. A null or missing field becomes "{}"."""
    match tool_call:
        case {"function": {"arguments": dict() as arguments} as function}:
            function["arguments"] = orjson.dumps(arguments).decode()
        case {"function": dict() as function} if function.get("arguments") is None:
            function["arguments"] = "{}"


def _normalize_part(part: Any) -> Any:
    """Return `part` without null fields. A `refusal`, `input_text` or `output_text` part becomes a `text` part."""
    match part:
        case {"type": "refusal", "refusal": str(text)} | {"type": "input_text" | "output_text", "text": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "image_url" | "file" as part_type} if isinstance(part.get(part_type), dict):
            part[part_type] = _drop_null_fields(part[part_type])
    return _drop_null_fields(part) if isinstance(part, dict) else part


def _drop_null_fields(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def _find_message_error(message: object) -> str | None:
    """Return a description of the first structural error in `message`, or None if there is none."""
    if not isinstance(message, dict):
        return f"a message must be a dict with 'role' and 'content', not {type(message).__name__}"
    role = message.get("role")
    if role not in ROLES:
        return describe_unknown_name("role", role, ROLES)
    if role == "tool" and not isinstance(message.get("tool_call_id"), str):
        return "a tool result requires 'tool_call_id', the ID of the corresponding tool call"
    tool_calls = message.get("tool_calls")
    if tool_calls and not (
        role == "assistant" and isinstance(tool_calls, list) and all(map(_is_tool_call, tool_calls))
    ):
        return "each tool call requires 'id', and 'function' with 'name' and with 'arguments' as JSON text"
    state = message.get(STATE_KEY)
    if state and not (isinstance(state, dict) and "vendor" in state):
        return INVALID_STATE_MESSAGE
    return _find_content_error(message)


def _find_content_error(message: Json) -> str | None:
    content = message.get("content")
    if content is None:
        for field_name in _INCORRECT_CONTENT_FIELDS:
            if message.get(field_name):
                return f"a message's text goes in 'content', not in {field_name!r}"
        if message["role"] == "assistant":
            return None
    if isinstance(content, str) or (isinstance(content, list) and all(map(_is_part, content))):
        return None
    return "'content' must be a string, or a list of parts such as {'type': 'text', 'text': 'Hi'}"


def _normalize_attachments(message: Json) -> str | None:
    """Normalize the image and file parts of `message` in place. Return the first error message, or None."""
    content = message.get("content")
    if isinstance(content, list):
        for part in content:
            if error_message := normalize_attachment(part):
                return error_message
    return None


def _is_tool_call(tool_call: object) -> bool:
    match tool_call:
        case {"id": str(), "function": {"name": str(), "arguments": str()}}:
            return True
    return False


def _is_part(part: object) -> bool:
    match part:
        case {"type": "text", "text": str()}:
            return True
        case {"type": str(part_type)}:
            return part_type != "text"
    return False
