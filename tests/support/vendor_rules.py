"""The known constraints of each vendor on a message history.

`validate_request_body` raises for a request that the real API would reject with status 400.
"""

import re
from itertools import pairwise
from typing import NamedTuple

from sse_chat import providers

from . import sdk_types

_PROVIDERS_WITH_ANY_ROLE_ORDER = (providers.OpenAI,)
_PROVIDERS_WITH_ONLY_LEADING_SYSTEM_MESSAGE = (
    providers.VLLM,
    providers.LlamaCpp,
    providers.Gemini,
    providers.Mistral,
    providers.Ollama,
)
_MESSAGE_FIELDS = {"role", "content", "name", "tool_calls", "tool_call_id"}
_REASONING_FIELDS = {"reasoning", "reasoning_content", "reasoning_details"}


class _ToolIds(NamedTuple):
    """The ids of the tool calls and of the tool results in one turn."""

    call_ids: list
    result_ids: list


class _Block(NamedTuple):
    """A content block in a form that is common to the Messages and Converse protocols.

    `value` is the text of a "text" block, the signature of a "thinking" block, or the tool call id of a "tool_use"
    or "tool_result" block.
    """

    type: str
    value: object


def _assert_roles_alternate(roles):
    """Assert that `roles` starts with "user" and that no two consecutive roles are equal."""
    assert roles[0] == "user", roles
    assert all(role != next_role for role, next_role in pairwise(roles)), roles


def _assert_tool_results_follow_calls(turns):
    """Assert that the `result_ids` of each item of `turns` equal the `call_ids` of the previous item."""
    empty_turn = _ToolIds([], [])
    for turn, next_turn in pairwise([empty_turn, *turns, empty_turn]):
        assert turn.call_ids == next_turn.result_ids, turns


def _assert_strict_role_order(roles):
    """Assert that `roles` alternate after one optional system message. Consecutive "tool" roles count as one."""
    assert roles[:2] != ["system", "system"], roles
    assert ("tool", "user") not in pairwise(roles), roles
    if roles[0] in ("system", "developer"):
        roles = roles[1:]
    merged_roles = [
        role for previous_role, role in pairwise([None, *roles]) if (previous_role, role) != ("tool", "tool")
    ]
    _assert_roles_alternate(merged_roles)


def _validate_chat_messages(provider_class, messages):
    """Validate the content, tool call ids and role order of Chat Completions or Ollama `messages`.

    `provider_class` determines which role orders are allowed.
    """
    turns = []
    previous_role = None
    for message in messages:
        role = message["role"]
        call_ids = [call["id"] for call in message.get("tool_calls", ())]
        if role == "assistant" and not call_ids:
            assert str(message["content"] or "").strip(), "an assistant message has no content and no tool_calls"
        assert message.get("tool_calls") != []
        assert None not in [value for key, value in message.items() if key != "content"]
        if role != "tool":
            turns.append(_ToolIds(call_ids, []))
        elif previous_role == "tool":
            turns[-1].result_ids.append(message["tool_call_id"])
        else:
            turns.append(_ToolIds(call_ids, [message["tool_call_id"]]))
        previous_role = role
    _assert_tool_results_follow_calls(turns)
    roles = [message["role"] for message in messages]
    if not issubclass(provider_class, _PROVIDERS_WITH_ANY_ROLE_ORDER):
        _assert_strict_role_order(roles)
    if provider_class in _PROVIDERS_WITH_ONLY_LEADING_SYSTEM_MESSAGE:
        assert "system" not in roles[1:]


def _validate_completions_request(provider_class, body):
    """Validate the `body` of a Chat Completions request from `provider_class`."""
    _validate_chat_messages(provider_class, body["messages"])
    for message in body["messages"]:
        assert message.keys() <= _MESSAGE_FIELDS | _REASONING_FIELDS, message
        if message["role"] == "tool":
            assert "image_url" not in str(message["content"])
        for call in message.get("tool_calls", ()):
            assert call["function"].keys() == {"name", "arguments"}
            if provider_class is providers.Mistral:
                assert re.fullmatch("[A-Za-z0-9]{9}", call["id"])
    if body.get("response_format") == {"type": "json_object"}:
        assert "json" in str(body["messages"]).lower()
    if issubclass(provider_class, providers.OpenAI):
        sdk_types.validate_completions_body(body)


def _validate_responses_request(provider_class, body):
    """Validate the `body` of an OpenAI Responses request. `provider_class` is unused."""
    items = body["input"]
    call_ids = [item["call_id"] for item in items if item.get("type") == "function_call"]
    result_ids = [item["call_id"] for item in items if item.get("type") == "function_call_output"]
    assert call_ids == result_ids
    for item, next_item in pairwise([*items, {}]):
        if item.get("type") == "reasoning":
            assert next_item.get("type") in ("message", "function_call", "reasoning")
    if body.get("text") == {"format": {"type": "json_object"}}:
        assert "json" in str(items).lower()
    sdk_types.validate_responses_body(body)


def _get_block_values(blocks, block_type):
    """Return the values of the items of `blocks` whose type is `block_type`."""
    return [block.value for block in blocks if block.type == block_type]


def _validate_claude_messages(messages, parse_content):
    """Validate `messages` against Claude's rules. `parse_content` converts a message's content to a list of _Block."""
    _assert_roles_alternate([message["role"] for message in messages])
    turns = []
    for message in messages:
        blocks = parse_content(message["content"])
        turn = _ToolIds(_get_block_values(blocks, "tool_use"), _get_block_values(blocks, "tool_result"))
        turns.append(turn)
        assert blocks
        assert blocks[-1].type != "thinking"
        assert all(text.strip() for text in _get_block_values(blocks, "text"))
        assert all(block.type == "tool_result" for block in blocks[: len(turn.result_ids)])
        assert all(_get_block_values(blocks, "thinking")), "a thinking block has an empty signature"
    _assert_tool_results_follow_calls(turns)
    call_ids = [call_id for turn in turns for call_id in turn.call_ids]
    assert len(set(call_ids)) == len(call_ids)
    assert all(re.fullmatch("[A-Za-z0-9_-]+", call_id) for call_id in call_ids)


def _parse_messages_content(content):
    """Convert the `content` of an Anthropic message to a list of _Block."""
    if isinstance(content, str):
        return [_Block("text", content)]
    value_key_by_type = {"text": "text", "thinking": "signature", "tool_use": "id", "tool_result": "tool_use_id"}
    return [_Block(block["type"], block[value_key_by_type.get(block["type"], "type")]) for block in content]


def _validate_messages_request(provider_class, body):
    """Validate the `body` of an Anthropic Messages request. `provider_class` is unused."""
    _validate_claude_messages(body["messages"], _parse_messages_content)
    sdk_types.validate_messages_body(body)


def _parse_converse_content(content):
    """Convert the `content` of a Bedrock Converse message to a list of _Block."""
    blocks = []
    for block in content:
        ((key, value),) = block.items()
        match key:
            case "toolUse":
                blocks.append(_Block("tool_use", value["toolUseId"]))
            case "toolResult":
                blocks.append(_Block("tool_result", value["toolUseId"]))
            case "reasoningContent":
                blocks.append(_Block("thinking", value["reasoningText"]["signature"]))
            case _:
                blocks.append(_Block(key, value))
    return blocks


def _validate_converse_request(provider_class, body):
    """Validate the `body` of a Bedrock Converse request. `provider_class` is unused."""
    _validate_claude_messages(body["messages"], _parse_converse_content)
    for message in body["messages"]:
        if any("toolUse" in block or "toolResult" in block for block in message["content"]):
            assert "toolConfig" in body
    sdk_types.validate_converse_body(body)


def _validate_gemini_request(provider_class, body):
    """Validate the `body` of a native Gemini request. Tool results are matched to calls by function name.

    `provider_class` is unused.
    """
    _assert_roles_alternate([content["role"] for content in body["contents"]])
    turns = []
    for content in body["contents"]:
        parts = content["parts"]
        assert parts
        call_parts = [part for part in parts if "functionCall" in part]
        if call_parts:
            assert "thoughtSignature" in call_parts[0]
        call_names = [part["functionCall"]["name"] for part in call_parts]
        result_names = [part["functionResponse"]["name"] for part in parts if "functionResponse" in part]
        turns.append(_ToolIds(call_names, result_names))
    _assert_tool_results_follow_calls(turns)
    sdk_types.validate_gemini_body(body)


def _validate_ollama_request(provider_class, body):
    """Validate the `body` of a native Ollama request from `provider_class`."""
    _validate_chat_messages(provider_class, body["messages"])
    sdk_types.validate_ollama_body(body)


_VALIDATOR_BY_BASE_CLASS = {
    providers.OpenAIStyleProvider: _validate_completions_request,
    providers.OpenAIResponses: _validate_responses_request,
    providers.Anthropic: _validate_messages_request,
    providers.Ollama: _validate_ollama_request,
    providers.GeminiNative: _validate_gemini_request,
    providers.Bedrock: _validate_converse_request,
}


def validate_request_body(provider_class, body):
    """Raise an exception if the API of `provider_class` is known to reject the request `body`.

    Raises LookupError if `_VALIDATOR_BY_BASE_CLASS` has no base class of `provider_class`.
    """
    for base_class, validator in _VALIDATOR_BY_BASE_CLASS.items():
        if issubclass(provider_class, base_class):
            validator(provider_class, body)
            return
    raise LookupError(f"no validator exists for provider_class={provider_class.__name__}")
