"""Tests of a conversation's runs: write-ahead, approvals, leases and store failures."""

import json
import threading

import pytest

from sse_chat import FunctionTool, NetworkError, StreamAsyncExecutor, ToolLoop, providers
from sse_chat._workflows.tool_base import Toolset
from sse_chat.conversations import _checkpointer
from sse_chat.testing import Cut, Reply, Stall, Thinking, Tool, Wait

from ...support.calls import NO_RETRY, TEST_TIMEOUT, wait_until
from ...support.conversations import CHAT_ID, REFUND_REPLY, ChatApp, Shop, build_question, list_sent_texts, parse_chunks

TWO_REFUNDS = Reply(
    Tool("refund_order", {"order_id": 7}, id="call_7"), Tool("refund_order", {"order_id": 8}, id="call_8")
)


@pytest.fixture(autouse=True)
def short_checkpoint_interval(monkeypatch):
    monkeypatch.setattr(_checkpointer, "_CHECKPOINT_INTERVAL", 0.05)


def raise_database_error(*arguments):
    raise OSError("private SQL parameters")


def test_run_stores_question_calls_results_and_partial_text_ahead(serve):
    snapshots = []
    replies = [TWO_REFUNDS, Reply("partial", Stall())]

    def handle_request(request):
        snapshots.append(shop.app.list_texts()[0])
        return replies.pop(0)

    shop = Shop(serve(handle_request).provider())
    shop.on_refund = lambda: snapshots.append(json.dumps(shop.app.get_messages()).count("call_"))
    shop.app.post_message(build_question("first"))
    wait_until(lambda: shop.app.list_texts() == ["first", "partial"])
    assert snapshots == ["first", 2, 2, "first"]
    assert (shop.app.get_status(), shop.list_tool_states()) == ("running", ["output-available"] * 2)
    assert shop.app.send_request("POST", f"/{CHAT_ID}/stop").json == {"stopped": True}
    wait_until(lambda: shop.app.get_status() == "stopped")
    assert shop.app.send_request("GET", f"/{CHAT_ID}/stream").status_code == 204


def test_approval_uses_stored_arguments_and_runs_once(serve):
    shop = Shop(serve(TWO_REFUNDS, "Done.").provider(), requires_approval=True)
    shop.app.ask_question("first")
    assert shop.app.post_decision("unknown", True).status_code == 409
    parse_chunks(shop.app.post_decision("call_8", True, input={"order_id": 999}))
    assert shop.app.post_decision("call_8", True).status_code == 409
    assert shop.app.get_status() == "awaiting_approval"
    assert shop.list_tool_states() == ["approval-requested", "output-available"]
    parse_chunks(shop.app.post_decision("call_7", False))
    assert shop.app.post_decision("call_7", True).status_code == 409
    assert (shop.app.get_status(), shop.list_tool_states()) == ("complete", ["output-denied", "output-available"])
    assert shop.refunded_ids == [8]


def test_approved_call_runs_although_tool_no_longer_requires_approval(serve):
    shop = Shop(serve(REFUND_REPLY, "Done.").provider(), requires_approval=lambda: not is_always_allowed)
    is_always_allowed = False
    shop.app.ask_question("first")
    is_always_allowed = True
    parse_chunks(shop.app.post_decision("call_7", True))
    assert (shop.refunded_ids, shop.list_tool_states()) == ([7], ["output-available"])


@pytest.mark.parametrize(("is_approved", "expected_text"), [(True, "ended before this call"), (False, "did not allow")])
def test_decided_call_is_reported_as_not_run_if_toolset_is_down(serve, is_approved, expected_text):
    class UnreliableToolset(Toolset):
        is_down = False

        def list_tools(self, cancellation):
            if self.is_down:
                raise NetworkError("connection refused")
            return []

    server = serve(REFUND_REPLY, "Sorry.")
    toolset = UnreliableToolset()
    refund_tool = FunctionTool(lambda order_id: pytest.fail("the tool ran"), "refund_order", requires_approval=True)
    app = ChatApp(ToolLoop(server.provider(), [toolset, refund_tool]))
    app.ask_question("first")
    toolset.is_down = True
    parse_chunks(app.post_decision("call_7", is_approved))
    metadata = app.get_messages()[-1]["metadata"]
    assert (metadata["status"], metadata["hasToolResults"]) == ("failed", False)
    toolset.is_down = False
    parse_chunks(app.send_request("POST", f"/{CHAT_ID}/continue"))
    assert expected_text in list_sent_texts(server)[-1]


def test_failed_response_reports_hidden_tool_result_in_metadata(serve):
    provider = serve(REFUND_REPLY, Reply.error(401)).provider()
    app = ChatApp(ToolLoop(provider, [FunctionTool(lambda order_id: "Refunded.", "refund_order")]), show=())
    app.ask_question("first")
    response = app.get_messages()[-1]
    assert "toolCallId" not in json.dumps(response)
    assert (response["metadata"]["status"], response["metadata"]["hasToolResults"]) == ("failed", True)


def test_regeneration_that_fails_after_whitespace_restores_previous_response(serve):
    app = ChatApp(serve("Good.", Reply("\n\n", Cut())).provider(retry=NO_RETRY))
    app.ask_question("first")
    app.ask_question("first", trigger="regenerate-message", restoreOnFailure=True)
    assert app.list_texts() == ["first", "Good."]


def test_new_question_denies_pending_call_permanently(serve):
    server = serve(REFUND_REPLY, "Fine.")
    shop = Shop(server.provider(), requires_approval=True)
    message_id = shop.app.ask_question("first")[0]["messageId"]
    shop.app.ask_question("second")
    shop.app.ask_question("third")
    assert json.dumps(list_sent_texts(server)).count("did not allow") == 1
    part = {"state": "approval-responded", "approval": {"id": "call_7", "approved": True}}
    assert shop.app.post_message({"id": message_id, "role": "assistant", "parts": [part]}).status_code == 409
    assert shop.app.post_decision("call_7", True).status_code == 409
    assert shop.refunded_ids == []


@pytest.mark.parametrize("requires_approval", [False, True])
def test_run_that_lost_its_lease_cannot_overwrite_successor_or_run_more_tools(serve, monkeypatch, requires_approval):
    monkeypatch.setattr(_checkpointer, "_CHECKPOINT_INTERVAL", 3600)
    server = serve(TWO_REFUNDS, "Successor.")
    shop = Shop(server.provider(), requires_approval)
    resume_event = threading.Event()
    shop.on_refund = lambda: resume_event.wait(TEST_TIMEOUT)
    response = shop.app.post_message(build_question("first"))
    if requires_approval:
        parse_chunks(response)
        parts = [{"state": "approval-responded", "approval": {"id": f"call_{n}", "approved": True}} for n in (7, 8)]
        response = shop.app.post_message({**shop.app.get_messages()[-1], "parts": parts})
    wait_until(lambda: shop.refunded_ids)
    shop.app.store.expire_lease()
    assert (shop.app.get_status(), shop.list_tool_states()) == ("interrupted", ["output-error"] * 2)
    assert shop.app.post_decision("call_7", True).status_code == 409
    parse_chunks(shop.app.send_request("POST", f"/{CHAT_ID}/continue"))
    assert ["outcome of this call is unknown" in text for text in list_sent_texts(server)[2:]] == [True, True]
    successor_messages = shop.app.get_messages()
    resume_event.set()
    assert parse_chunks(response)[-1]["type"] == "error"
    assert shop.app.get_messages() == successor_messages
    assert shop.refunded_ids == [7]


def test_store_that_is_down_at_start_gives_503_without_model_call(serve, caplog):
    server = serve("a")
    app = ChatApp(server.provider())
    app.store.before_save = raise_database_error
    response = app.post_message(build_question("first"))
    assert (response.status_code, server.requests) == (503, [])
    assert "private" not in response.text + caplog.text
    assert "in raise_database_error" in caplog.text


def test_failed_write_stops_tools_and_final_state_is_stored_after_recovery(serve):
    shop = Shop(serve(TWO_REFUNDS, "Done.").provider())
    shop.on_refund = lambda: setattr(shop.app.store, "before_save", raise_database_error)
    assert shop.app.ask_question("first")[-1]["type"] == "error"
    assert shop.refunded_ids == [7]
    shop.app.store.before_save = lambda messages: None
    wait_until(lambda: shop.app.get_status() == "failed")
    assert shop.list_tool_states() == ["output-available", "output-error"]


def test_failed_checkpoint_that_was_committed_ends_run_and_releases_lease(serve):
    app = ChatApp(serve(Reply("a", Stall()), "b").provider())

    def fail_once(messages):
        if '"text":"a"' in messages[-1].data:
            app.store.after_save = lambda messages: None
            raise_database_error()

    app.store.after_save = fail_once
    assert app.ask_question("first")[-1] == {"type": "error", "errorText": "NetworkError"}
    assert app.get_status() == "failed"
    app.ask_question("second")
    assert app.list_texts() == ["first", "a", "second", "b"]


def test_full_executor_gives_503_and_keeps_approval_pending(serve):
    release_event = threading.Event()
    with StreamAsyncExecutor(1, max_queue=0) as executor:
        server = serve(REFUND_REPLY, Reply(Wait(release_event), "other"), "Done.")
        provider = server.provider(executor=executor)
        shop = Shop(provider, requires_approval=True)
        shop.app.ask_question("first")
        wait_until(lambda: executor.stats().running == 0)
        handle = provider.stream_chat("other")
        assert shop.app.post_decision("call_7", True).status_code == 503
        release_event.set()
        handle.result(TEST_TIMEOUT)
        parse_chunks(shop.app.post_decision("call_7", True))
    assert shop.refunded_ids == [7]


def test_signed_reasoning_is_hidden_from_browser_and_sent_to_vendor_again(serve):
    server = serve(Reply(Thinking("private thought"), "Hi."))
    app = ChatApp(server.provider(providers.Anthropic), show=[], thinking=True)
    assert "private" not in json.dumps([app.ask_question("first"), app.get_messages()])
    app.ask_question("second")
    thinking_block = server.requests[-1].json["messages"][1]["content"][0]
    assert (thinking_block["thinking"], bool(thinking_block["signature"])) == ("private thought", True)
