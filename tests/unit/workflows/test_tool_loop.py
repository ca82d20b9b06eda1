"""Tests of `ToolLoop`, and of the typed functions that it runs as tools."""

import datetime
import threading
from dataclasses import dataclass
from functools import partial, update_wrapper, wraps
from typing import Annotated, Literal, TypedDict

import pydantic
import pytest

import sse_chat
from sse_chat import ConfigError, Router, ToolError, ToolLoop, providers
from sse_chat.testing import Cut, Reply, Thinking, Tool

from ...support import vendor_rules
from ...support.calls import (
    NO_RETRY,
    TEST_TIMEOUT,
    RecordingCallback,
    build_raw_reply,
    capture_result,
    encode_event,
    run_stream,
)
from ...support.protocols import HISTORY_PROVIDERS

UNHASHABLE_DEFAULT = []


class Address(TypedDict, total=False):
    street: str


@dataclass
class Item:
    name: str


@pytest.fixture
def requested_orders():
    """Return the list in which `refund_tool` records the `order` argument of each call."""
    return []


@pytest.fixture
def refund_tool(requested_orders):
    """Return a `refund_order` tool that appends `order` to `requested_orders`.

    The tool raises ToolError if `order` is 0, and ValueError if `order` exceeds 31.
    """

    def refund_order(order: int) -> dict:
        """Refund an order."""
        requested_orders.append(order)
        if order == 0:
            raise ToolError("There is no such order.")
        return {"on": datetime.date(2030, 1, order)}

    return refund_order


def build_refund_call(order, **options):
    return Tool("refund_order", {"order": order}, **options)


def get_roles(messages):
    return [message["role"] for message in messages]


def count_tool_calls(messages):
    """Return the number of tool calls in each of `messages`."""
    return [len(message.get("tool_calls", ())) for message in messages]


@pytest.mark.parametrize("provider_class", HISTORY_PROVIDERS)
def test_tool_loop_on_every_protocol_runs_tools_and_sends_results(serve, provider_class, refund_tool, requested_orders):
    server = serve(Reply(Thinking("t"), "One moment. ", build_refund_call("1"), build_refund_call(2)), "Done.")
    stream = ToolLoop(server.provider(provider_class), [refund_tool]).stream("hi", tool_choice="required")
    events = list(stream.events())
    expected_event_types = ["thinking", "content", "tool_call", "tool_call", "tool_result", "tool_result", "content"]
    assert [event.type for event in events] == expected_event_types
    call_event = events[2]
    result_event = events[4]
    assert result_event.call == call_event.call
    assert result_event.output == '{"on":"2030-01-01"}'
    assert result_event.output.value == {"on": "2030-01-01"}

    result = stream.result()
    assert result.content == "One moment. Done."
    assert result.tool_calls == ()
    assert result.finish_reason == "stop"
    assert requested_orders == [1, 2]
    assert get_roles(result.messages) == ["assistant", "tool", "tool", "assistant"]

    second_request = server.requests[1]
    vendor_rules.validate_request_body(provider_class, second_request.json)
    assert b"2030-01-02" in second_request.body
    assert "tool_choice" not in second_request.json
    assert "toolChoice" not in second_request.json


def test_tool_loop_with_typed_function_derives_schema_from_signature_and_docstring(serve):
    def ship_order(
        user,
        items: list[Item],
        to: Address | None,
        speed: Literal["slow", "fast"] = "slow",
        *,
        tags: list[str] = UNHASHABLE_DEFAULT,
        count: Annotated[int, pydantic.Field(ge=1)] = 1,
        shop=None,
    ):
        """Ship an order.

        Args:
            items (list): What to
                send.
            speed: How soon.

        :param to: Where.
        """
        return repr((user, items, to, speed, shop))

    valid_call = Tool("ship_order", {"items": [{"name": "a"}], "to": {}})
    call_with_bound_argument = Tool("ship_order", {"items": [], "to": None, "shop": 1})
    server = serve(Reply(valid_call, call_with_bound_argument), "a")
    messages = ToolLoop(server.provider(), [partial(ship_order, 7, shop="ours")]).chat("hi").messages

    (declaration,) = (tool["function"] for tool in server.requests[0].json["tools"])
    properties = declaration["parameters"]["properties"]
    assert declaration["name"] == "ship_order"
    assert declaration["description"] == "Ship an order."
    assert list(properties) == ["items", "to", "speed", "tags", "count"]
    assert declaration["parameters"]["required"] == ["items", "to"]
    assert properties["items"]["description"] == "What to send."
    assert properties["to"]["description"] == "Where."
    assert properties["speed"]["description"] == "How soon."
    assert properties["speed"]["enum"] == ["slow", "fast"]
    assert properties["count"]["minimum"] == 1
    assert messages[1]["content"] == "(7, [Item(name='a')], {}, 'slow', 'ours')"
    assert "shop" in messages[2]["content"]
    assert messages[2]["is_error"]


def test_tool_loop_with_wrapped_partial_hides_bound_arguments_from_model(serve):
    class Shop:
        def refund_order(self, user: Unimported, order: int, db=None):  # noqa: F821
            return user

    bound_tool = update_wrapper(partial(Shop().refund_order, user=7), Shop.refund_order)

    @wraps(bound_tool)
    def call_bound_tool(**arguments):
        return bound_tool(**arguments)

    for tool in (partial(bound_tool, db=1), call_bound_tool, partial(Shop().refund_order, 7)):
        server = serve(Reply(Tool("refund_order", {"order": 1, "user": 9}), build_refund_call(1)), "a")
        error_message, success_message = ToolLoop(server.provider(), [tool]).chat("hi").messages[1:3]
        assert error_message["is_error"] is True
        assert success_message["content"] == "7"
        assert "user" not in str(server.requests[0].json["tools"])


def test_tools_with_equal_defaults_of_different_types_use_own_default(serve):
    for default in (1, True, 1.0):

        def format_value(value=default):
            return repr(value)

        provider = serve(Reply(Tool("format_value")), "a").provider()
        result = ToolLoop(provider, [format_value]).chat("hi")
        assert result.messages[1]["content"] == repr(default)


def test_tool_loop_with_unevaluable_lazy_result_raises_callback_error(serve):
    async def create_coroutine(): ...

    def create_failing_generator():
        return (1 / 0 for _ in range(1))

    def call_factory(factory):
        return factory()

    for factory in (create_coroutine, create_failing_generator):
        provider = serve(Reply(Tool("call_factory")), "a").provider()
        _, error = run_stream(ToolLoop(provider, [partial(call_factory, factory)]))
        assert type(error) is sse_chat.CallbackError


def test_tool_loop_with_invalid_json_arguments_reports_error_to_model(serve, refund_tool, requested_orders):
    server = serve(Reply(Tool("refund_order", '{"order": 1')), Reply(build_refund_call(1)), "Done.")
    result, _ = run_stream(ToolLoop(server.provider(), [refund_tool]))
    assert result.content == "Done."
    assert requested_orders == [1]
    assert "not a JSON object" in server.requests[1].json["messages"][-1]["content"]


def test_workflow_with_failed_inner_loop_retains_tool_messages(serve, refund_tool):
    loop = ToolLoop(serve(Reply(build_refund_call(1)), Reply.error(400)).provider(), [refund_tool])
    result, error = run_stream(sse_chat.Workflow(lambda run, request: loop.chat(request)))
    assert error.status == 400
    assert get_roles(result.messages) == ["assistant", "tool"]


def test_tool_loop_with_recoverable_tool_failures_reports_errors_to_model(serve, refund_tool, requested_orders):
    server = serve(Reply(build_refund_call("x"), Tool("refnud_order"), build_refund_call(0)), "Sorry.")
    assert ToolLoop(server.provider(), [refund_tool]).chat("hi").content == "Sorry."
    assert requested_orders == [0]
    tool_messages = server.requests[1].json["messages"][2:]
    validation_error, unknown_tool_error, tool_error = (message["content"] for message in tool_messages)
    assert "order: Input should be a valid integer" in validation_error
    assert "did you mean 'refund_order'" in unknown_tool_error
    assert tool_error == "There is no such order."


def test_tool_loop_on_tool_exception_fails_without_storing_exception_text(serve, refund_tool, requested_orders):
    tool_calls = [build_refund_call(order) for order in (1, 99, 2)]
    result, error = run_stream(ToolLoop(serve(Reply(*tool_calls)).provider(), [refund_tool]))
    assert type(error) is sse_chat.CallbackError
    assert type(error.__cause__) is ValueError
    assert requested_orders == [1, 99]
    assert get_roles(result.messages) == ["assistant", "tool", "tool"]
    assert count_tool_calls(result.messages) == [2, 0, 0]
    assert "range" not in str(result.messages)
    assert result.messages[2]["is_error"]


@pytest.mark.parametrize(
    "value",
    [
        pytest.param(None, id="none"),
        pytest.param(b"\xff", id="invalid_utf8"),
        pytest.param(object(), id="opaque_object"),
        pytest.param(1 << 99, id="large_integer"),
        pytest.param(float("nan"), id="nan"),
        pytest.param("\ud800", id="unpaired_surrogate"),
        pytest.param({1: {2}}, id="integer_key_and_set"),
    ],
)
def test_tool_loop_with_any_return_type_produces_nonempty_tool_message(serve, value):
    def get_value():
        return value

    provider = serve(Reply(Tool("get_value")), "a").provider()
    assert ToolLoop(provider, [get_value]).chat("hi").messages[1]["content"]


def test_tool_loop_with_failover_runs_tool_once(serve, refund_tool, requested_orders):
    tool_call = build_refund_call(1)
    primary_server = serve(Reply(tool_call, Cut()), Reply.error(500))
    fallback_server = serve(Reply(tool_call), "Done.")
    router = Router([primary_server.provider(name="first", retry=NO_RETRY), fallback_server.provider()])
    assert ToolLoop(router, [refund_tool]).chat("hi").content == "Done."
    assert requested_orders == [1]
    assert len(primary_server.requests) == 2


def test_tool_loop_on_cancellation_during_tool_retains_result_and_skips_remaining_tools(serve):
    tool_started_event = threading.Event()
    resume_event = threading.Event()
    tool_run_count = 0

    def refund_order() -> str:
        nonlocal tool_run_count
        tool_started_event.set()
        resume_event.wait(TEST_TIMEOUT)
        tool_run_count += 1
        return "Refunded."

    server = serve(Reply(Thinking("t"), Tool("refund_order"), Tool("refund_order")), "a")
    provider = server.provider(providers.Anthropic)
    handle = ToolLoop(provider, [refund_order]).stream_chat("hi")
    assert tool_started_event.wait(TEST_TIMEOUT)
    assert handle.cancel()
    resume_event.set()
    result, error = capture_result(handle.result)
    assert type(error) is sse_chat.StreamCancelled
    assert tool_run_count == 1
    assert result.tool_calls == ()
    assert get_roles(result.messages) == ["assistant", "tool"]
    assert [message["content"] for message in result.messages] == [None, "Refunded."]
    assert count_tool_calls(result.messages) == [1, 0]

    provider.chat([{"role": "user", "content": "hi"}, *result.messages, {"role": "user", "content": "And?"}])
    vendor_rules.validate_request_body(providers.Anthropic, server.requests[1].json)


def test_tool_loop_cancelled_in_on_tool_call_runs_no_tool(serve, refund_tool, requested_orders):
    handle_assigned_event = threading.Event()

    class CancellingCallback(RecordingCallback):
        def on_tool_call(self, call):
            handle_assigned_event.wait(TEST_TIMEOUT)
            handle.cancel()

    loop = ToolLoop(serve(Reply(build_refund_call(1))).provider(), [refund_tool])
    handle = loop.stream_chat("hi", CancellingCallback())
    handle_assigned_event.set()
    result, _ = capture_result(handle.result)
    assert result.messages == []
    assert requested_orders == []


def test_tool_loop_exceeding_max_turns_raises_too_many_turns_error(serve, refund_tool, requested_orders):
    server = serve(Reply(build_refund_call(1, id="same")))
    result, error = run_stream(ToolLoop(server.provider(), [refund_tool], max_turns=3))
    assert type(error) is sse_chat.TooManyTurnsError
    assert len(server.requests) == 3
    assert requested_orders == [1, 1]
    assert get_roles(result.messages) == ["assistant", "tool"] * 2


def test_tool_loop_after_pause_turn_stop_reason_continues_response(serve):
    search_block = {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {}}
    server = serve(build_raw_reply(encode_event({"content": [search_block], "stop_reason": "pause_turn"})), "a")
    result = ToolLoop(server.provider(providers.Anthropic), [{"type": "web_search_20250305"}]).chat("hi")
    assert result.content == "a"
    assert result.is_whole is True
    assert len(result.messages) == 2
    assert server.requests[1].json["messages"][1]["content"] == [search_block]


def test_tool_loop_with_response_format_parses_final_response(serve, refund_tool):
    def build_loop():
        server = serve(Reply("Wait.", build_refund_call(1)), Reply('{"name":', ' "a"}'))
        return ToolLoop(server.provider(), [refund_tool])

    assert build_loop().chat("hi", response_format=Item).parsed == Item("a")
    assert list(build_loop().stream("hi", response_format=Item).partials()) == [{}, {"name": "a"}]


def test_tool_loop_with_invalid_tools_raises_config_error_at_construction(serve, refund_tool):
    def accept_variadic_values(*values): ...
    def accept_unsupported_type(thread: threading.Thread): ...
    async def run_coroutine(): ...

    tools_by_error_pattern = {
        "name": [lambda: 1],
        "args": [accept_variadic_values],
        "JSON": [accept_unsupported_type],
        "plain": [run_coroutine],
        "two": [refund_tool, refund_tool],
        "itself": [{"type": "function"}],
        "list": refund_tool,
    }
    for error_pattern, tools in tools_by_error_pattern.items():
        with pytest.raises(ConfigError, match=error_pattern):
            ToolLoop(serve().provider(), tools)


def test_tool_loop_with_tool_choice_none_sends_option_in_every_turn(serve, refund_tool):
    server = serve(Reply(build_refund_call(1)), "Done.")
    ToolLoop(server.provider(), [refund_tool]).chat("hi", tool_choice="none")
    assert [request.json.get("tool_choice") for request in server.requests] == ["none", "none"]
