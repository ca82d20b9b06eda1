"""Tests of the conversion of a history with tool calls to a format that each vendor accepts."""

import copy
import json
import re

import pytest

from sse_chat import providers
from sse_chat.testing import Reply, Thinking, Tool

from ...support import vendor_rules
from ...support.protocols import PROTOCOL_PROVIDERS, capture_request

USER_MESSAGE = {"role": "user", "content": "Hello"}
TOOLS = [{"type": "function", "function": {"name": "search"}}]
CLAUDE_PROVIDERS = [providers.Anthropic, providers.Bedrock]
PROVIDERS_WITH_CALL_IDS = [
    *CLAUDE_PROVIDERS,
    providers.OpenAI,
    providers.OpenAIResponses,
    providers.Mistral,
    providers.Ollama,
]


def build_tool_step(call_id="call_1", name="search", **result_fields):
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": call_id, "content": "No match", **result_fields}
    return [{"role": "assistant", "content": None, "tool_calls": [call]}, result]


def find_field_values(request, *keys):
    """Return the string value of each JSON field in `request.body` whose name is in `keys`, in order."""
    return re.findall(f'"(?:{"|".join(keys)})":"([^"]*)"', request.body.decode())


@pytest.mark.parametrize("provider_class", PROTOCOL_PROVIDERS)
@pytest.mark.parametrize("name", ["catalog.search", "search<|channel|>commentary", "搜索", "x" * 200])
def test_provider_with_invalid_tool_name_in_history_sends_sanitized_name(serve, provider_class, name):
    server = serve(Reply(Thinking("Plan"), Tool(name)), "Done")
    provider = server.provider(provider_class)
    result = provider.chat([USER_MESSAGE], tools=TOOLS)
    history = [
        USER_MESSAGE,
        result.message,
        {"role": "tool", "tool_call_id": result.tool_calls[0].id, "content": "Error"},
    ]
    provider.chat(history, tools=TOOLS)
    vendor_rules.validate_request_body(provider_class, server.requests[1].json)
    sent_names = find_field_values(server.requests[1], "name", "tool_name")
    assert len(set(sent_names)) == 2
    assert all(re.fullmatch("[A-Za-z0-9_-]{1,64}", sent_name) for sent_name in sent_names)
    assert history[1]["tool_calls"][0]["function"]["name"] == name


def test_provider_with_invalid_tool_name_in_tool_result_sends_sanitized_name(serve):
    call_message, result = build_tool_step(name="a b")
    request = capture_request(serve, providers.OpenAI, [USER_MESSAGE, call_message, {**result, "name": "a b"}])
    assert find_field_values(request, "name") == ["a_b", "a_b"]


def test_provider_with_dot_in_declared_tool_name_preserves_name(serve):
    tools = [{"type": "function", "function": {"name": "catalog.search"}}]
    request = capture_request(
        serve, providers.GeminiNative, [USER_MESSAGE, *build_tool_step(name="catalog.search")], tools=tools
    )
    assert find_field_values(request, "name") == ["catalog.search"] * 3


@pytest.mark.parametrize("provider_class", PROVIDERS_WITH_CALL_IDS)
def test_provider_with_repeated_call_ids_in_history_sends_unique_deterministic_ids(serve, provider_class):
    call_ids = ["a", "a_2", "a", "a", "a_3", "", "call_1", "", "x" * 64, "x" * 64]
    history = [USER_MESSAGE, *(message for call_id in call_ids for message in build_tool_step(call_id))]
    original_history = copy.deepcopy(history)
    id_keys = ("id", "call_id", "tool_call_id", "tool_use_id", "toolUseId")
    request = capture_request(serve, provider_class, history, tools=TOOLS)
    vendor_rules.validate_request_body(provider_class, request.json)
    sent_ids = find_field_values(request, *id_keys)
    assert sent_ids[::2] == sent_ids[1::2]
    assert len(set(sent_ids)) == len(call_ids)
    assert find_field_values(capture_request(serve, provider_class, history[:9], tools=TOOLS), *id_keys) == sent_ids[:8]
    assert history == original_history


@pytest.mark.parametrize("provider_class", PROTOCOL_PROVIDERS)
def test_provider_with_repeated_call_id_in_provider_state_sends_valid_request(serve, provider_class):
    server = serve(Reply(Thinking("Plan"), Tool("search", id="a")), "Done")
    provider = server.provider(provider_class)
    result = provider.chat([USER_MESSAGE], tools=TOOLS)
    step = [result.message, {"role": "tool", "tool_call_id": result.tool_calls[0].id, "content": "No match"}]
    provider.chat([USER_MESSAGE, *step, *step], tools=TOOLS)
    vendor_rules.validate_request_body(provider_class, server.requests[1].json)
    result_ids = find_field_values(server.requests[1], "tool_call_id", "tool_use_id")
    assert len(set(result_ids)) == len(result_ids)


@pytest.mark.parametrize(
    ("model", "expected_fields"),
    [
        ("global.anthropic.claude-sonnet-5", {"content": [{"text": "No match"}], "status": "error"}),
        ("us.amazon.nova-pro-v1:0", {"content": [{"text": "No match"}], "status": "error"}),
        ("meta.llama4-scout-v1:0", {"content": [{"text": "The tool call failed: No match"}]}),
        ("application-inference-profile/a1b2", {"content": [{"text": "The tool call failed: No match"}]}),
    ],
)
def test_bedrock_with_tool_error_uses_model_specific_result_format(serve, model, expected_fields):
    server = serve("Done")
    server.provider(providers.Bedrock, model).chat([USER_MESSAGE, *build_tool_step(is_error=True)], tools=TOOLS)
    tool_result = server.requests[0].json["messages"][2]["content"][0]["toolResult"]
    assert tool_result == {"toolUseId": "call_1", **expected_fields}


def test_bedrock_without_declared_tools_sends_tool_error_as_text(serve):
    server = serve("Done")
    server.provider(providers.Bedrock, "anthropic.claude").chat([USER_MESSAGE, *build_tool_step(is_error=True)])
    assert b"The tool call failed: No match" in server.requests[0].body


def get_thinking_type(request):
    return request.json.get("additionalModelRequestFields", request.json)["thinking"]["type"]


def build_budget_model_reply(request):
    """Return an HTTP 400 reply if `request` uses adaptive thinking, and otherwise a reply with a tool call.

    This simulates a model that requires a thinking token budget.
    """
    if get_thinking_type(request) == "adaptive":
        return Reply.error(400, "adaptive thinking is not supported on this model")
    return Reply(Thinking("Plan"), Tool("search"))


@pytest.mark.parametrize("provider_class", CLAUDE_PROVIDERS)
def test_claude_without_thinking_block_in_tool_turn_disables_budget_thinking(serve, provider_class):
    server = serve(build_budget_model_reply)
    provider = server.provider(provider_class)
    unsigned_history = [USER_MESSAGE, *build_tool_step()]
    for history in (
        unsigned_history,
        unsigned_history,
        [*unsigned_history, {"role": "assistant", "content": "No"}, USER_MESSAGE],
    ):
        provider.chat(history, tools=TOOLS, thinking=True)
    assert list(map(get_thinking_type, server.requests)) == ["adaptive", "disabled", "disabled", "enabled"]


@pytest.mark.parametrize("provider_class", CLAUDE_PROVIDERS)
def test_claude_with_thinking_block_in_first_tool_step_enables_budget_thinking(serve, provider_class):
    server = serve(build_budget_model_reply)
    provider = server.provider(provider_class)
    result = provider.chat([USER_MESSAGE], tools=TOOLS, thinking=True)
    first_result = {"role": "tool", "tool_call_id": result.tool_calls[0].id, "content": "No match"}
    provider.chat([USER_MESSAGE, result.message, first_result, *build_tool_step("second")], tools=TOOLS, thinking=True)
    assert get_thinking_type(server.requests[-1]) == "enabled"
    assert "fake-signature" in json.dumps(server.requests[-1].json)


@pytest.mark.parametrize("provider_class", CLAUDE_PROVIDERS)
def test_claude_after_missing_thinking_block_error_disables_thinking(serve, provider_class):
    mismatch_reply = Reply.error(400, "A final `assistant` message must start with a thinking block.")
    server = serve(build_budget_model_reply, mismatch_reply, "Done")
    history = [USER_MESSAGE, *build_tool_step(), {"role": "assistant", "content": "No"}, USER_MESSAGE]
    assert server.provider(provider_class).chat(history, tools=TOOLS, thinking=True).content == "Done"
    assert list(map(get_thinking_type, server.requests)) == ["adaptive", "enabled", "disabled"]
