"""Tests of tool approval, in a `ToolLoop` and in a loop of the application's own."""

import json
from dataclasses import replace

import pytest

from sse_chat import (
    ApprovalRequestEvent,
    CallbackError,
    ConfigError,
    FunctionTool,
    StreamAsyncExecutor,
    StreamCancelled,
    ToolLoop,
    Workflow,
    get_tool_context,
)
from sse_chat.testing import Reply, Tool

from ...support.calls import TEST_TIMEOUT

QUESTION = {"role": "user", "content": "Refund order 7."}
DENIAL_TEXT = "The user did not allow this, so the tool was not run."
REFUND_CALL = Tool("refund_order", {"order_id": 7}, id="refund_7")


class Shop:
    """Two tools that record their executions. `refund_order` requires approval."""

    def __init__(self):
        self.executions = []

    def get_order(self, order_id: int):
        self.executions.append(("get_order", order_id))
        return "Delivered."

    def refund_order(self, order_id: int):
        self.executions.append((get_tool_context().call_id, order_id))
        return "Refunded."

    def create_loop(self, server, requires_approval=True, **options):
        refund = FunctionTool(self.refund_order, requires_approval=requires_approval)
        return ToolLoop(server.provider(), [self.get_order, refund], **options)


@pytest.fixture
def shop():
    return Shop()


def request_refund(shop, server):
    """Run the loop until it requests approval, and return the history after a round trip through JSON."""
    return json.loads(json.dumps([QUESTION, *shop.create_loop(server).chat([QUESTION]).messages]))


def list_sent_results(server):
    messages = server.requests[-1].json["messages"]
    return [(message["tool_call_id"], message["content"]) for message in messages if message["role"] == "tool"]


@pytest.mark.parametrize("max_concurrent_tools", [1, 4])
def test_loop_with_approval_runs_other_calls_then_ends_and_frees_worker(serve, shop, max_concurrent_tools):
    server = serve(Reply("Checking.", REFUND_CALL, Tool("get_order", {"order_id": 7}, id="get_7")))
    with StreamAsyncExecutor(1) as executor:
        loop = shop.create_loop(server, executor=executor, max_concurrent_tools=max_concurrent_tools)
        stream = loop.stream([QUESTION])
        events = list(stream.events())
        result = stream.result(TEST_TIMEOUT)
        assert executor.stats().running == 0
    assert [event.type for event in events] == ["content", "tool_call", "tool_call", "tool_result", "approval_request"]
    assert events[-1] == ApprovalRequestEvent(result.pending_approvals[0])
    assert [call.id for call in result.pending_approvals] == [call.id for call in result.tool_calls] == ["refund_7"]
    assert [call["id"] for call in result.messages[0]["tool_calls"]] == ["refund_7", "get_7"]
    assert (result.finish_reason, result.is_whole) == ("tool_calls", True)
    assert shop.executions == [("get_order", 7)]
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("new_messages", "approvals", "expected_text"),
    [
        ([], {"refund_7": True}, "Refunded."),
        ([], {"refund_7": False}, DENIAL_TEXT),
        ([{"role": "user", "content": "Never mind."}], None, DENIAL_TEXT),
        ([{"role": "user", "content": "Yes."}], {"refund_7": True}, "Refunded."),
    ],
)
def test_loop_with_stored_history_applies_decision_once(serve, shop, new_messages, approvals, expected_text):
    server = serve(Reply(REFUND_CALL), "Done.")
    history = request_refund(shop, server) + new_messages
    result = shop.create_loop(server).chat(history, approvals=approvals, tool_choice="required" if approvals else None)
    assert list_sent_results(server) == [("refund_7", expected_text)]
    assert "tool_choice" not in server.requests[-1].json
    assert [message["content"] for message in result.messages] == [expected_text, "Done."]
    assert result.pending_approvals == ()
    with pytest.raises(ConfigError, match="'refund_7' already has a result"):
        shop.create_loop(server).stream(history + result.messages, approvals={"refund_7": True})
    assert shop.executions == ([("refund_7", 7)] if expected_text == "Refunded." else [])


def test_loop_with_partial_decisions_keeps_other_calls_pending(serve, shop):
    server = serve(Reply(REFUND_CALL, Tool("refund_order", {"order_id": 8}, id="refund_8")), "Done.")
    history = request_refund(shop, server)
    loop = shop.create_loop(server)
    assert [call.id for call in loop.chat(history).pending_approvals] == ["refund_7", "refund_8"]
    result = loop.chat(history, approvals={"refund_8": True})
    assert ([call.id for call in result.pending_approvals], result.finish_reason) == (["refund_7"], "tool_calls")
    assert len(server.requests) == 1
    assert loop.chat(history + result.messages, approvals={"refund_7": False}).content == "Done."
    assert list_sent_results(server) == [("refund_7", DENIAL_TEXT), ("refund_8", "Refunded.")]
    assert shop.executions == [("refund_8", 8)]


@pytest.mark.parametrize(
    ("approvals", "expected_message"),
    [
        ({"refund_7": True, "other": True}, "does not end in a tool call 'other'"),
        ({"refund_7": "false"}, "must be True or False"),
        (["refund_7"], "must be a dict"),
    ],
)
def test_loop_with_invalid_approvals_raises_and_runs_nothing(serve, shop, approvals, expected_message):
    server = serve(Reply(REFUND_CALL))
    history = request_refund(shop, server)
    with pytest.raises(ConfigError, match=expected_message):
        shop.create_loop(server).chat(history, approvals=approvals)
    assert shop.executions == []


def test_approval_after_model_has_answered_later_question_raises(serve, shop):
    server = serve(Reply(REFUND_CALL))
    history = [*request_refund(shop, server), QUESTION, {"role": "assistant", "content": "No."}, QUESTION]
    with pytest.raises(ConfigError, match="does not end in a tool call"):
        shop.create_loop(server).chat(history, approvals={"refund_7": True})


def test_provider_with_approvals_raises(serve):
    with pytest.raises(ConfigError, match="option of a ToolLoop"):
        serve("Hi").provider().chat("Hi", approvals={"refund_7": True})


def test_approved_call_with_invalid_stored_arguments_does_not_run(serve, shop):
    server = serve(Reply(REFUND_CALL), "Done.")
    history = request_refund(shop, server)
    history[-1]["tool_calls"][0]["function"]["arguments"] = '{"order_id": "all"}'
    result = shop.create_loop(server).chat(history, approvals={"refund_7": True})
    assert result.messages[0]["is_error"]
    assert shop.executions == []


@pytest.mark.parametrize("approvals", [None, {"refund_7": True}])
def test_unanswered_call_without_approval_requirement_never_runs(serve, shop, approvals):
    server = serve(Reply(REFUND_CALL), "Done.")
    history = request_refund(shop, server)
    assert shop.create_loop(server, requires_approval=False).chat(history, approvals=approvals).content == "Done."
    assert "was not run or did not finish" in list_sent_results(server)[0][1]
    assert shop.executions == []


def test_approval_predicate_that_raises_fails_call_without_running_tool(serve, shop):
    loop = shop.create_loop(serve(Reply(REFUND_CALL)), requires_approval=lambda order_id: 1 / 0)
    with pytest.raises(CallbackError) as error_info:
        loop.chat([QUESTION])
    assert "was not run" in error_info.value.partial.messages[-1]["content"]
    assert shop.executions == []


def test_approved_call_after_stop_gets_result_that_it_did_not_run(serve, shop):
    server = serve(Reply(Tool("stop_loop", id="stop"), REFUND_CALL))

    def stop_loop():
        loop.close()

    loop = ToolLoop(
        server.provider(), [FunctionTool(tool, requires_approval=True) for tool in (stop_loop, shop.refund_order)]
    )
    history = [QUESTION, *loop.chat([QUESTION]).messages]
    with pytest.raises(StreamCancelled) as error_info:
        loop.chat(history, approvals={"stop": True, "refund_7": True})
    assert "was not run" in error_info.value.partial.messages[-1]["content"]
    assert shop.executions == []


@pytest.mark.parametrize(
    "call_loop", [lambda run, loop, request: run.answer(loop, request), lambda run, loop, request: loop.chat(request)]
)
def test_workflow_around_loop_reports_approvals_and_cannot_reuse_decision(serve, shop, call_loop):
    server = serve(Reply(REFUND_CALL), "Done.")
    loop = shop.create_loop(server)
    stream = Workflow(lambda run, request: call_loop(run, loop, request)).stream([QUESTION])
    assert [event.type for event in stream.events()] == ["tool_call", "approval_request"]
    assert [call.id for call in stream.result().pending_approvals] == ["refund_7"]
    repeating_workflow = Workflow(lambda run, request: [call_loop(run, loop, request) for _ in range(2)])
    with pytest.raises(ConfigError, match="already has a result"):
        repeating_workflow.chat([QUESTION, *stream.result().messages], approvals={"refund_7": True})
    assert shop.executions == [("refund_7", 7)]


@pytest.mark.parametrize(("is_approved", "expected_text"), [(True, "Refunded."), (False, DENIAL_TEXT)])
def test_own_loop_requests_and_continues_approval_through_run(serve, shop, is_approved, expected_text):
    server = serve(Reply(REFUND_CALL), "Done.")
    model = server.provider()

    def run_own_loop(run, request):
        run.runs_tools = True
        history = list(request.messages)
        for call in run.unanswered_calls:
            is_allowed = request.approvals[call.id]
            history.append(run.add_tool_result(call, "Refunded.") if is_allowed else run.deny_tool_call(call))
        result = run.answer(model, replace(request, messages=history), tools=[FunctionTool(shop.refund_order).schema])
        for call in result.tool_calls:
            run.request_approval(call)

    result = Workflow(run_own_loop).chat([QUESTION])
    approvals = {call.id: is_approved for call in result.pending_approvals}
    assert Workflow(run_own_loop).chat([QUESTION, *result.messages], approvals=approvals).content == "Done."
    assert list_sent_results(server) == [("refund_7", expected_text)]
