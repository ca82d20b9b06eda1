"""Tests of requests that have both `tools` and `response_format`."""

from dataclasses import dataclass

import pytest

from sse_chat import MalformedError, Router, ToolLoop, providers
from sse_chat._provider.registry import load_vendors
from sse_chat.testing import Reply, Tool

from ...support.calls import run_stream

SCHEMA_FORMAT = {"type": "json_schema", "json_schema": {"schema": {"required": ["count"]}}}
TOOLS = [{"type": "function", "function": {"name": "count_items"}}]
# Providers that accept tools and an enforced format in the same request.
FORMAT_WITH_TOOLS_PROVIDERS = [providers.OpenAI, providers.AzureOpenAI, providers.OpenAIResponses, providers.Anthropic]
OTHER_PROVIDERS = sorted(
    set(load_vendors().values()) - set(FORMAT_WITH_TOOLS_PROVIDERS), key=lambda vendor: vendor.name
)


@dataclass
class Stock:
    count: int


def count_items():
    return "17 in stock"


def is_format_enforced(request):
    fields = request.json | request.json.get("generationConfig", {})
    return bool(
        fields.keys() & {"response_format", "format", "responseMimeType", "outputConfig", "output_config", "text"}
    )


def build_constrained_reply(request):
    """Return JSON if `request` enforces a format, else plain text if it has a tool result, else a tool call.

    This simulates a model that cannot call tools under an enforced format, and that ignores format instructions.
    """
    has_tool_result = b"17 in stock" in request.body
    if is_format_enforced(request):
        assert "tools" not in request.json
        return Reply('{"count": 17}' if has_tool_result else '{"count": 0}')
    return Reply("Seventeen.") if has_tool_result else Reply(Tool("count_items"))


@pytest.mark.parametrize("provider_class", OTHER_PROVIDERS)
def test_tool_loop_without_native_format_with_tools_runs_tool_then_enforces_format(serve, provider_class):
    arguments = {"project": "p"} if provider_class is providers.VertexAI else {}
    server = serve(build_constrained_reply)
    loop = ToolLoop(server.provider(provider_class, **arguments), [count_items])
    assert loop.chat("hi", response_format=Stock).parsed == Stock(17)
    assert run_stream(loop, response_format=Stock)[0].parsed == Stock(17)
    assert b"JSON schema" in server.requests[0].body


@pytest.mark.parametrize(
    "response_format", [SCHEMA_FORMAT, {"type": "json_object"}], ids=["json_schema", "json_object"]
)
def test_tool_loop_with_router_enforces_dict_response_format(serve, response_format):
    loop = ToolLoop(Router([serve(build_constrained_reply).provider()]), [count_items])
    assert loop.chat("hi", response_format=response_format).json() == {"count": 17}
    assert run_stream(loop, response_format=response_format)[0].json() == {"count": 17}


def test_tool_loop_with_valid_final_response_sends_no_extra_request(serve):
    server = serve(Reply(Tool("count_items")), '{"count": 17}')
    assert ToolLoop(server.provider(), [count_items]).chat("hi", response_format=Stock).parsed == Stock(17)
    assert len(server.requests) == 2


def test_provider_stream_violating_unenforced_format_raises_malformed_error(serve):
    error = run_stream(serve("Seventeen.").provider(), tools=TOOLS, response_format=SCHEMA_FORMAT)[1]
    assert type(error) is MalformedError


@pytest.mark.parametrize("provider_class", [*FORMAT_WITH_TOOLS_PROVIDERS, providers.Bedrock])
def test_provider_supporting_format_with_tools_sends_both_in_one_request(serve, provider_class):
    server = serve('{"count": 17}')
    server.provider(provider_class, "claude").chat("hi", tools=TOOLS, response_format=Stock)
    assert is_format_enforced(server.requests[0])
    assert b"count_items" in server.requests[0].body
