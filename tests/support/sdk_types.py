"""Validators that check a request body against the types in the vendor's SDK, and raise if the body is invalid."""

import functools
import json
import types
import typing
from collections.abc import Mapping

import typing_extensions


@functools.cache
def _get_field_types(typed_dict):
    """Return a dict that maps each key of `typed_dict` to its type."""
    return typing_extensions.get_type_hints(typed_dict)


@functools.cache
def _get_required_keys(typed_dict):
    """Return the keys of `typed_dict` that are annotated with `Required`."""
    hints = typing_extensions.get_type_hints(typed_dict, include_extras=True)
    return {key for key, hint in hints.items() if typing.get_origin(hint) is typing.Required}


def _find_union_violation(value, member_types, key_path):
    """Return None if `value` matches one of `member_types`, and otherwise a violation message.

    `key_path` is the location of `value`. Each member type produces a message, and the one with the longest key path is
    returned.
    """
    violations = [_find_type_violation(value, member_type, key_path) for member_type in member_types]
    if not all(violations):
        return None
    return max(violations, key=lambda violation: violation.index(" "))


def _find_typed_dict_violation(value, typed_dict, key_path):
    """Return None if the dict `value` matches `typed_dict`, and otherwise a message that starts with `key_path`.

    The message reports the unknown and missing keys, or else the first invalid item.
    """
    field_types = _get_field_types(typed_dict)
    unknown_keys = value.keys() - field_types.keys()
    missing_keys = _get_required_keys(typed_dict) - value.keys()
    if unknown_keys or missing_keys:
        return f"{key_path} has unknown keys {sorted(unknown_keys)} and missing keys {sorted(missing_keys)}"
    for key, item in value.items():
        if violation := _find_type_violation(item, field_types[key], f"{key_path}.{key}"):
            return violation
    return None


def _find_type_violation(value, expected_type, key_path="body"):
    """Return None if the JSON data `value` matches `expected_type`, and otherwise a violation message.

    The message starts with `key_path`, extended to the invalid item. Unlike pydantic, this function rejects unknown
    keys.
    """
    origin = typing.get_origin(expected_type)
    type_arguments = typing.get_args(expected_type)
    is_typed_dict = typing_extensions.is_typeddict(expected_type)
    if origin in (typing.Union, types.UnionType):
        return _find_union_violation(value, type_arguments, key_path)
    if origin is typing.Literal:
        return None if value in type_arguments else f"{key_path} must be one of {type_arguments}, not {value!r}"
    if is_typed_dict and isinstance(value, dict):
        return _find_typed_dict_violation(value, expected_type, key_path)
    if origin is not None and issubclass(origin, Mapping):
        is_valid = isinstance(value, dict)
    elif origin is not None and isinstance(value, list):
        for item in value:
            if violation := _find_type_violation(item, type_arguments[0], f"{key_path}[]"):
                return violation
        return None
    else:
        accepted_types = (int, float) if expected_type is float else expected_type
        is_valid = origin is None and not is_typed_dict and isinstance(value, accepted_types)
    return None if is_valid else f"{key_path} is not of type {expected_type}"


def _assert_body_matches_type(body, typed_dict):
    """Assert that `body` matches `typed_dict`. Ignore the key "stream", which the SDKs declare in subclasses."""
    fields = {key: value for key, value in body.items() if key != "stream"}
    violation = _find_type_violation(fields, typed_dict)
    assert violation is None, f"{violation}: {body}"


def validate_completions_body(body):
    """Validate a Chat Completions request `body` against the types of the openai package."""
    from openai.types.chat.completion_create_params import CompletionCreateParamsBase

    _assert_body_matches_type(body, CompletionCreateParamsBase)


def validate_responses_body(body):
    """Validate a Responses request `body` against the types of the openai package."""
    from openai.types.responses.response_create_params import ResponseCreateParamsBase

    _assert_body_matches_type(body, ResponseCreateParamsBase)


def validate_messages_body(body):
    """Validate a Messages request `body` against the types of the anthropic package."""
    from anthropic.types.message_create_params import MessageCreateParamsBase

    _assert_body_matches_type(body, MessageCreateParamsBase)


def validate_ollama_body(body):
    """Validate an Ollama chat request `body` against the pydantic models of the ollama package."""
    from ollama._types import ChatRequest, Message

    for message in body["messages"]:
        # The Ollama server accepts "tool_call_id", although the Message model does not declare it.
        assert message.keys() <= {*Message.model_fields, "tool_call_id"}
        images = [{"value": image} for image in message.get("images", ())]
        Message.model_validate({**message, "images": images})
    ChatRequest.model_validate({**body, "messages": []})


def validate_gemini_body(body):
    """Validate a Gemini request `body` against the pydantic models of the google-genai package."""
    from google.genai import types

    model_by_key = {
        "contents": types.Content,
        "systemInstruction": types.Content,
        "tools": types.Tool,
        "generationConfig": types.GenerationConfig,
        "toolConfig": types.ToolConfig,
    }
    for key, value in body.items():
        items = value if isinstance(value, list) else [value]
        for item in items:
            model_by_key[key].model_validate_json(json.dumps(item))


@functools.cache
def _load_converse_input_shape():
    """Return botocore's input shape for the Bedrock Converse operation."""
    import botocore.session

    return botocore.session.Session().get_service_model("bedrock-runtime").operation_model("Converse").input_shape


def validate_converse_body(body):
    """Validate a Bedrock Converse request `body` against botocore's service model."""
    from botocore.validate import validate_parameters

    validate_parameters({"modelId": "m", **body}, _load_converse_input_shape())
