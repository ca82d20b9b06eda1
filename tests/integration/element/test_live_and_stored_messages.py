"""Tests that the browser builds the same content from a stream as the server builds from a stored message."""

import json
import threading

import pytest
from playwright.sync_api import expect

from sse_chat import FunctionTool, ToolLoop
from sse_chat.testing import Raw, Reply, Thinking, Tool

from ...support.calls import TEST_TIMEOUT

REPLAY_DURATION_MS = 500
CITATION = {"type": "url_citation", "url_citation": {"url": "https://example.com/policy", "title": "Refund policy"}}
CITATION_CHUNK = {"choices": [{"index": 0, "delta": {"annotations": [CITATION]}}]}


def find_order(order_id: str):
    return {"total": 42}


def refund_order(order_id: str):
    return {"receipt": "R-1"}


def read_response_html(chat):
    """Return the HTML of the last response, without the state of its `details` elements."""
    return chat.responses.last.inner_html().replace(' open=""', "")


@pytest.mark.parametrize(("button_name", "expected_state"), [("Approve", "Done"), ("Deny", "Denied")])
def test_response_with_each_part_type_after_reload_has_same_content(serve, open_chat, button_name, expected_state):
    upstream = serve(
        Reply(Thinking("Find "), Thinking("it."), "Checking.", Tool("find_order", {"order_id": "1"})),
        Reply("Found **it**.", Tool("refund_order", {"order_id": "1"})),
        Reply(Thinking("Cite it."), "See the ", "policy.", Raw(f"data: {json.dumps(CITATION_CHUNK)}\n\n")),
    )
    tools = [FunctionTool(find_order), FunctionTool(refund_order, requires_approval=True)]
    chat = open_chat(ToolLoop(upstream.provider(), tools), {"show": ["thinking", "tool_call", "tool_result"]})
    chat.ask_question("Refund it")
    chat.get_button(button_name).click()
    expect(chat.responses.locator(".markdown")).to_have_text(["Checking.", "Found it.", "See the policy."])
    expect(chat.get_button("Regenerate")).to_be_visible()
    expect(chat.responses.locator(".thinking p")).to_have_text(["Find it.", "Cite it."])
    expect(chat.responses.locator(".tool-state")).to_have_text(["Done", expected_state])
    expect(chat.responses.locator(".sources a")).to_have_text(["Refund policy"])
    live_html = read_response_html(chat)
    chat.page.reload()
    expect(chat.get_button("Regenerate")).to_be_visible()
    assert read_response_html(chat) == live_html


def test_approved_call_in_replayed_stream_is_displayed_as_approved(serve, open_chat):
    release_event = threading.Event()

    def refund_slowly():
        release_event.wait(TEST_TIMEOUT * 3)

    upstream = serve(Reply(Tool("find_order", {"order_id": "1"}), Tool("refund_slowly", {})), "Refunded.")
    tools = [FunctionTool(function, requires_approval=True) for function in (find_order, refund_slowly)]
    chat = open_chat(ToolLoop(upstream.provider(), tools))
    tool_states = chat.page.locator(".tool-state")
    chat.ask_question("Refund it")
    chat.get_button("Approve").first.click()
    expect(tool_states).to_have_text(["Approved", "Needs approval"])
    chat.get_button("Approve").click()
    expect(tool_states).to_have_text(["Done", "Approved"])
    with chat.page.expect_response("**/stream"):
        chat.page.reload()
    chat.page.wait_for_timeout(REPLAY_DURATION_MS)  # the stored message, which the replay replaces, looks the same
    expect(tool_states).to_have_text(["Done", "Approved"])
    release_event.set()
    expect(chat.text).to_have_text("Refunded.")
