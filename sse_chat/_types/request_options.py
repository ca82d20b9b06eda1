"""Validation and normalization of the options of a `ChatRequest`."""

import json
from collections.abc import Callable, Mapping
from typing import Any, Literal, cast, get_args, get_origin

from .exceptions import ConfigError
from .headers import normalize_request_headers
from .messages import copy_json
from .output import Json
from .settings import Timeouts
from .typed_format import TypedFormat
from .validation import check_count, check_number, check_type, describe_unknown_name

type Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max", "default"]
EFFORTS: tuple[str, ...] = get_args(Effort.__value__)


def _copy_option(name: str, value: object) -> Any:
    """Return a deep copy of `value`, the value of the option `name`, as JSON data.

    Raises ConfigError if `value` is not JSON-serializable, or contains NaN or infinity, which `orjson` would convert to
    null.
    """
    copy = copy_json(name, value)
    try:
        json.dumps(value, allow_nan=False, default=lambda _: None)
    except ValueError:
        raise ConfigError(f"{name} contains NaN or infinity, which can't be serialized as JSON") from None
    return copy


def _normalize_stop(name: str, value: object) -> tuple[str, ...]:
    sequences = [value] if isinstance(value, str) else value
    if not isinstance(sequences, list | tuple) or not all(isinstance(item, str) and item for item in sequences):
        raise ConfigError(f"{name} must be a non-empty string or a list of non-empty strings")
    return tuple(copy_json(name, sequences))


def _normalize_thinking(name: str, value: object) -> bool | str:
    if isinstance(value, bool):
        return value
    effort = str(value).strip().lower()
    if effort not in EFFORTS:
        details = describe_unknown_name("effort", value, EFFORTS)
        raise ConfigError(f"{name} must be True, False or an effort level: {details}")
    return False if effort == "none" else effort


def _normalize_tools(name: str, value: object) -> tuple[Json, ...]:
    check_type(name, value, (list, tuple), "a list")
    for index, tool in enumerate(cast(list[object], value)):
        # `copy_json` converts a Pydantic model instance, such as another SDK's tool definition, to a dict.
        if callable(tool) or not (isinstance(tool, Mapping) or hasattr(tool, "model_dump")):
            raise ConfigError(
                f"{name}[{index}] must be a dict, not {type(tool).__name__}; to run a function, a FunctionTool or an "
                "McpToolset, use ToolLoop(client, tools); to only declare a function, pass FunctionTool(...).schema"
            )
    tools = _copy_option(name, value)
    for index, tool in enumerate(tools):
        if not _is_tool_definition(tool):
            expected_form = "{'type': 'function', 'function': {'name': ..., 'parameters': ...}}"
            raise ConfigError(f"{name}[{index}] must have the form {expected_form}")
    return tuple(tools)


def _is_tool_definition(tool: object) -> bool:
    match tool:
        case {"type": "function", "function": {"name": str()}}:
            return True
        case {"type": str(tool_type)}:
            return tool_type != "function"  # any other type is a built-in tool of the vendor
    return False


def _normalize_tool_choice(name: str, value: object) -> object:
    match value:
        case "auto" | "none" | "required" | {"type": "function", "function": {"name": str()}}:
            return _copy_option(name, value)
    expected_form = "{'type': 'function', 'function': {'name': ...}}"
    raise ConfigError(f"{name} must be 'auto', 'none', 'required' or {expected_form}")


def _normalize_response_format(name: str, value: object) -> object:
    if isinstance(value, TypedFormat):
        return value
    if isinstance(get_origin(value) or value, type):
        return TypedFormat.create_format(cast(type, value))
    response_format = _copy_option(name, value)
    match response_format:
        case {"type": "text" | "json_object"}:
            return response_format
        case {"type": "json_schema", "json_schema": {"schema": dict()} as definition}:
            return {**response_format, "json_schema": {"name": "response", **definition}}
    expected_form = "{'type': 'json_schema', 'json_schema': {'name': ..., 'schema': {...}}}"
    raise ConfigError(f"{name} must be a class, {{'type': 'json_object'}} or {expected_form}")


def _normalize_extra_body(name: str, value: object) -> object:
    check_type(name, value, Mapping, "a dict")
    extra_body = _copy_option(name, value)
    if extra_body.get("n") not in (None, 1):
        raise ConfigError(f"{name}['n'] must be 1, because a call returns one choice; make several calls instead")
    return extra_body


def _normalize_approvals(name: str, value: Any) -> dict[str, bool]:
    check_type(name, value, Mapping, "a dict such as {call.id: True}")
    for call_id, decision in value.items():
        check_type(f"each key of {name}", call_id, str, "the id of a tool call")
        check_type(f"{name}[{call_id!r:.100}]", decision, bool, "True or False")
    return dict(value)


def copy_metadata(name: str, value: object) -> Any:
    """Return a copy of the mapping `value`, the value of the option `name`, as a dict.

    Nested mappings, lists, tuples and sets are copied. Other objects are shared, because an object such as an ORM
    record cannot be copied safely.
    """
    check_type(name, value, Mapping, "a dict")
    try:
        return _copy_containers(value)
    except RecursionError:
        raise ConfigError(f"{name} contains itself, or is nested too deeply") from None


def _copy_containers(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: _copy_containers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_copy_containers(item) for item in value]
    if type(value) is tuple:  # a named tuple would lose its field names
        return tuple([_copy_containers(item) for item in value])
    return set(value) if isinstance(value, set) else value


# A validator takes the name and the value of an option, and raises ConfigError if the value is invalid.
# It returns the normalized value, or None to leave the value unchanged.
OPTION_VALIDATORS: dict[str, Callable[[str, Any], object]] = {
    "temperature": check_number,
    "top_p": lambda name, value: check_number(name, value, maximum=1),
    "top_k": lambda name, value: check_count(name, value, minimum=-1),
    "max_tokens": check_count,
    "max_history_tokens": check_count,
    "stop": _normalize_stop,
    "thinking": _normalize_thinking,
    "tools": _normalize_tools,
    "tool_choice": _normalize_tool_choice,
    "response_format": _normalize_response_format,
    "extra_body": _normalize_extra_body,
    "headers": lambda name, value: normalize_request_headers(value),
    "continue_on_cut": lambda name, value: check_type(name, value, bool, "True or False"),
    "tenant": lambda name, value: check_type(name, value, (str, int), "a string or an integer"),
    "metadata": copy_metadata,
    "timeouts": lambda name, value: check_type(name, value, Timeouts, "a Timeouts, such as Timeouts(total=60)"),
    "tier": lambda name, value: check_type(name, value, str, "the name of a tier"),
    "approvals": _normalize_approvals,
}
