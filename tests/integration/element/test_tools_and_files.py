"""Tests of tool calls, approvals and attachments."""

import base64
import threading
from pathlib import Path

import pytest
from playwright.sync_api import expect

from sse_chat import FunctionTool, RetryPolicy, ToolLoop
from sse_chat.testing import Reply, Tool, Wait

from ...support.calls import wait_until
from .chat_page import XSS_PAYLOAD

PNG_BASE64 = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
PNG_FILE = {"name": "box.png", "mimeType": "image/png", "buffer": base64.b64decode(PNG_BASE64)}


@pytest.fixture
def refunded_ids():
    return []


@pytest.fixture
def open_refund_chat(serve, open_chat, refunded_ids):
    """Return a function that opens a chat whose model sends the given replies, and has a tool that needs approval."""

    def refund_order(order_id: str):
        refunded_ids.append(order_id)
        return {"receipt": "R-1"}

    def open_page(*replies, requires_approval=True, **service_options):
        model = serve(*replies).provider(retry=RetryPolicy(attempts=1))
        tool = FunctionTool(refund_order, requires_approval=requires_approval)
        return open_chat(ToolLoop(model, [tool]), service_options)

    return open_page


def build_refund_call(order_id):
    return Tool("refund_order", {"order_id": order_id})


@pytest.mark.parametrize("show", [["tool_call"], ["tool_call", "tool_result"], []], ids=str)
def test_approve_after_reload_runs_tool_once_in_same_message(open_refund_chat, refunded_ids, show):
    chat = open_refund_chat(Reply("Sure.", build_refund_call(XSS_PAYLOAD)), "Refunded.", show=show)
    chat.ask_question("Refund it")
    chat.page.reload()
    expect(chat.page.locator(".tool-input")).to_contain_text(XSS_PAYLOAD)
    assert refunded_ids == []
    chat.get_button("Approve").dblclick()
    for _ in ("live", "reloaded"):
        expect(chat.responses.locator(".markdown")).to_have_text(["Sure.", "Refunded."])
        expect(chat.page.locator(".tool-state")).to_have_text("Done")
        assert ("R-1" in chat.page.locator(".tool").text_content()) == ("tool_result" in show)
        chat.page.reload()
    assert refunded_ids == [XSS_PAYLOAD]


def test_two_pending_calls_are_sent_after_both_decisions(open_refund_chat, refunded_ids):
    chat = open_refund_chat(Reply(build_refund_call("1"), build_refund_call("2")), "One refunded.")
    chat.ask_question("Refund both")
    chat.get_button("Deny").first.click()
    expect(chat.page.locator(".tool-state")).to_have_text(["Denied", "Needs approval"])
    chat.get_button("Approve").click()
    expect(chat.text).to_have_text("One refunded.")
    expect(chat.page.locator(".tool-state")).to_have_text(["Denied", "Done"])
    assert refunded_ids == ["2"]


def test_new_question_withdraws_approval_buttons(open_refund_chat, refunded_ids):
    chat = open_refund_chat(Reply(build_refund_call("1")), "OK.")
    chat.ask_question("Refund it")
    chat.ask_question("Never mind")
    expect(chat.page.locator(".tool-state")).to_have_text("Not run")
    expect(chat.get_button("Approve")).to_have_count(0)
    assert refunded_ids == []


def test_approval_that_cannot_be_sent_is_requested_again(open_refund_chat, refunded_ids):
    chat = open_refund_chat(Reply(build_refund_call("1")), "Refunded.")
    chat.ask_question("Refund it")
    chat.intercept_request("**/api/chat/", chat.get_button("Approve").click).abort()
    expect(chat.alert).to_contain_text("cannot be reached")
    chat.get_button("Approve").click()
    expect(chat.text).to_have_text("Refunded.")
    assert refunded_ids == ["1"]


def test_regenerate_after_tool_requires_confirmation(open_refund_chat, refunded_ids):
    replies = [Reply(build_refund_call("1")), "Refunded.", "Regenerated."]
    chat = open_refund_chat(*replies, requires_approval=False, show=())
    chat.ask_question("Refund it")
    chat.get_button("Regenerate").click()
    expect(chat.page.locator(".confirmation")).to_contain_text("may run them again")
    expect(chat.text).to_have_text("Refunded.")
    chat.get_button("Regenerate anyway").click()
    expect(chat.text).to_have_text("Regenerated.")
    expect(chat.page.locator(".confirmation")).to_have_count(0)


def test_failure_after_tool_offers_continue_but_not_retry(open_refund_chat, refunded_ids):
    chat = open_refund_chat(Reply(build_refund_call("1")), Reply.error(500), "Refunded.")
    chat.ask_question("Refund it")
    chat.get_button("Approve").click()
    expect(chat.notice).to_contain_text("had an error")
    expect(chat.get_button("Retry")).to_have_count(0)
    chat.get_button("Continue").click()
    expect(chat.text).to_have_text("Refunded.")
    assert refunded_ids == ["1"]


@pytest.mark.parametrize("is_reloaded", [False, True], ids=["live", "reloaded"])
def test_failure_after_hidden_tool_offers_continue_but_not_retry(open_refund_chat, refunded_ids, is_reloaded):
    replies = [Reply(build_refund_call("1")), Reply.error(500), "Refunded."]
    chat = open_refund_chat(*replies, requires_approval=False, show=())
    chat.ask_question("Refund it")
    if is_reloaded:
        chat.page.reload()
    expect(chat.get_button("Continue")).to_be_visible()
    expect(chat.page.locator(".tool")).to_have_count(0)
    expect(chat.get_button("Retry").or_(chat.get_button("Regenerate"))).to_have_count(0)
    chat.get_button("Continue").click()
    expect(chat.text).to_have_text("Refunded.")
    assert refunded_ids == ["1"]


def test_retry_after_tool_ran_while_disconnected_reloads_response_instead(open_refund_chat, refunded_ids):
    tool_call_event = threading.Event()
    replies = [Reply("Sure.", Wait(tool_call_event), build_refund_call("1")), Reply.error(500), "Retried."]
    chat = open_refund_chat(*replies, requires_approval=False, show=())
    chat.send_message("Refund it")
    expect(chat.text).to_have_text("Sure.")
    chat.page.route("**/stream", lambda route: route.fulfill(status=401))
    chat.page.evaluate("window.stop()")  # ends the open connections
    expect(chat.get_button("Retry")).to_be_visible()
    chat.page.unroute("**/stream")
    tool_call_event.set()
    service = chat.app.service
    (conversation,) = service.list_conversations("alice")["conversations"]
    wait_until(lambda: service.list_messages("alice", conversation["id"])[-1]["metadata"]["status"] == "failed")
    chat.get_button("Retry").click()
    expect(chat.notice).to_contain_text("had an error")
    expect(chat.get_button("Continue")).to_be_visible()
    assert refunded_ids == ["1"]


def test_attachments_reach_model_and_are_displayed_after_reload(serve, open_chat):
    upstream = serve("ok")
    chat = open_chat(upstream)
    csv_file = {"name": "größe.csv", "mimeType": "application/vnd.ms-excel", "buffer": "a;ü\r\n".encode()}
    chat.page.locator("input[type=file]").set_input_files([PNG_FILE, csv_file, PNG_FILE | {"name": "removed.png"}])
    chat.get_button("Remove removed.png").click()
    chat.ask_question("What is this?")
    image_part, *text_parts = upstream.requests[0].json["messages"][0]["content"]
    assert image_part["image_url"]["url"] == f"data:image/png;base64,{PNG_BASE64}"
    assert "a;ü" in text_parts[0]["text"]
    assert text_parts[-1]["text"] == "What is this?"
    chat.page.reload()
    expect(chat.page.get_by_role("img")).to_have_accessible_name("box.png")
    with chat.page.expect_download() as download:
        chat.get_button("größe.csv").click()
    assert Path(download.value.path()).read_bytes() == csv_file["buffer"]


@pytest.mark.parametrize(("size", "expected_cause"), [(0, "it is empty"), (6 * 1024 * 1024, "limited to 5 MiB")])
def test_attachment_with_invalid_size_is_refused_and_others_are_retained(serve, open_chat, size, expected_cause):
    chat = open_chat(serve())
    invalid_file = {"name": "notes.txt", "mimeType": "text/plain", "buffer": b"a" * size}
    chat.page.locator("input[type=file]").set_input_files([invalid_file, PNG_FILE])
    expect(chat.page.locator(".composer .notice")).to_contain_text(expected_cause)
    expect(chat.page.locator(".attachment span")).to_have_text(["box.png"])
