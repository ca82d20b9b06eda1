"""Tests of sending, displaying, editing and copying messages."""

import threading

import pytest
from playwright.sync_api import expect

from sse_chat import Router, Workflow
from sse_chat.testing import Reply, Stall, Thinking, Wait

from ...support.calls import TEST_TIMEOUT
from .chat_page import XSS_PAYLOAD, wait_for_sent_texts

LITERAL_TEXTS = ["2*3*4 = 24", r"C:\Users\me\.ssh", "__init__.py", r"\(x\)"]


def test_element_after_reload_resumes_response_with_escaped_text(serve, open_chat):
    resume_event = threading.Event()
    upstream = serve(Reply(Thinking("hmm"), "one ", Wait(resume_event), "two ", XSS_PAYLOAD), Reply(Stall()))
    chat = open_chat(upstream, {"system": "Be brief"})
    chat.send_message(XSS_PAYLOAD)
    expect(chat.text).to_have_text("one")
    chat.page.reload()
    expect(chat.text).to_have_text("one")
    resume_event.set()
    expect(chat.status).to_contain_text("first token")
    expect(chat.text).to_have_text(f"one two {XSS_PAYLOAD}")
    expect(chat.titles).to_have_text([XSS_PAYLOAD])
    assert chat.page.evaluate("window.injected") is None
    expect(chat.page.get_by_text("hmm")).to_be_hidden()
    chat.page.get_by_text("Thinking").click()
    expect(chat.page.get_by_text("hmm")).to_be_visible()

    chat.send_message("Go on")
    assert wait_for_sent_texts(upstream, 2) == ["Be brief", XSS_PAYLOAD, f"one two {XSS_PAYLOAD}", "Go on"]
    chat.get_button("Stop").click()
    expect(chat.status).to_contain_text("Stopped")
    expect(chat.input).to_be_focused()
    assert upstream.requests[1].client_left.wait(TEST_TIMEOUT)


def test_response_after_navigation_to_other_page_completes(serve, open_chat):
    resume_event = threading.Event()
    chat = open_chat(serve(Reply("one", Wait(resume_event), " two")))
    chat.send_message("hi")
    expect(chat.text).to_have_text("one")
    chat.input.fill("a draft")
    chat.page.goto("about:blank")
    resume_event.set()
    chat.page.go_back()
    expect(chat.text).to_have_text("one two")
    expect(chat.input).to_have_value("a draft")


def test_send_button_on_double_click_sends_one_request_and_does_not_stop_it(serve, open_chat):
    resume_event = threading.Event()
    upstream = serve(Reply("a", Wait(resume_event), "b"))
    chat = open_chat(upstream)
    chat.input.fill("hi")
    chat.get_button("Send").dblclick(delay=100)
    expect(chat.text).to_have_text("a")
    resume_event.set()
    expect(chat.text).to_have_text("ab")
    assert len(upstream.requests) == 1


def test_response_with_markdown_syntax_in_literal_text_loses_no_character(serve, open_chat):
    table = "| Name | Type |\n| - | - |\n| limit | `int | None` |"
    paragraphs = [*LITERAL_TEXTS, table, "**优点：**速度快", "See https://example.com/a_b."]
    chat = open_chat(serve(Reply(*"\n\n".join(paragraphs))))
    chat.ask_question("hi")
    expect(chat.text.locator("p")).to_have_text([*LITERAL_TEXTS, "优点：速度快", "See https://example.com/a_b."])
    expect(chat.text.locator("td")).to_have_text(["limit", "int | None"])
    expect(chat.text.locator("strong")).to_have_text("优点：")
    expect(chat.text.get_by_role("link")).to_have_attribute("href", "https://example.com/a_b")


def test_response_with_only_number_in_narrow_window_shows_it_as_text(serve, open_chat):
    chat = open_chat(serve("7006652."), viewport={"width": 320, "height": 568})
    chat.ask_question("1234 * 5678?")
    expect(chat.text.locator("p")).to_have_text("7006652.")
    expect(chat.text.locator("p")).to_be_in_viewport(ratio=1)


def test_response_with_blank_thinking_has_no_thinking_block(serve, open_chat):
    chat = open_chat(serve(Reply(Thinking("\n\n"), "ok")))
    chat.ask_question("hi")
    expect(chat.text).to_have_text("ok")
    expect(chat.page.get_by_text("Thinking")).to_have_count(0)


def test_response_after_failover_names_provider_and_model_that_responded(serve, open_chat):
    primary = serve(Reply.error(401)).provider(name="primary", model="large")
    backup = serve("ok").provider(name="backup", model="small")
    chat = open_chat(Router([primary, backup]))
    chat.ask_question("hi")
    for _ in ("live", "reloaded"):
        expect(chat.status).to_contain_text("backup/small")
        expect(chat.status).not_to_contain_text("primary")
        chat.page.reload()


def test_edit_replaces_question_and_later_messages(serve, open_chat):
    upstream = serve("one", "two", "three")
    chat = open_chat(upstream)
    chat.ask_question("first")
    chat.ask_question("second")
    chat.get_button("Edit").first.click()
    expect(chat.page.get_by_label("Edited text")).to_have_value("first")
    chat.page.get_by_label("Edited text").fill("changed")
    chat.page.keyboard.press("Enter")
    expect(chat.text).to_have_text("three")
    assert wait_for_sent_texts(upstream, 3) == ["changed"]
    for _ in ("live", "reloaded"):
        expect(chat.questions).to_have_text(["changed"])
        chat.page.reload()


def test_edit_that_cannot_be_sent_keeps_text_and_later_messages(serve, open_chat):
    chat = open_chat(serve("one"))
    chat.ask_question("first")
    chat.get_button("Edit").click()
    chat.page.get_by_label("Edited text").fill("changed")
    chat.intercept_request("**/api/chat/", chat.get_button("Save").click).abort()
    expect(chat.alert).to_have_text("The server cannot be reached.")
    expect(chat.page.get_by_label("Edited text")).to_have_value("changed")
    expect(chat.text).to_have_text("one")


def test_regenerate_on_double_click_replaces_response_once(serve, open_chat):
    upstream = serve("one", "two")
    chat = open_chat(upstream)
    chat.ask_question("hi")
    chat.get_button("Regenerate").dblclick()
    expect(chat.text).to_have_text("two")
    expect(chat.get_button("Regenerate")).to_be_visible()
    expect(chat.responses).to_have_count(1)
    assert [wait_for_sent_texts(upstream, 2), len(upstream.requests)] == [["hi"], 2]


def test_continue_inside_code_block_extends_block_and_copy_gives_source(serve, open_chat):
    upstream = serve(Reply("**Code**\n```py\nfirst = ", finish_reason="length"), Reply("1\n```"))
    chat = open_chat(upstream, permissions=["clipboard-read", "clipboard-write"])
    chat.ask_question("hi")
    expect(chat.notice).to_contain_text("reached the token limit")
    chat.get_button("Continue").click()
    expect(chat.text.locator("pre")).to_contain_text("first = 1")
    expect(chat.notice).to_be_hidden()
    chat.responses.get_by_role("button", name="Copy").click()
    expect(chat.get_button("Copied")).to_be_visible()
    assert chat.page.evaluate("navigator.clipboard.readText()") == "**Code**\n```py\nfirst = 1\n```"


@pytest.mark.parametrize("is_other_response_running", [False, True])
def test_question_after_other_tab_added_messages_displays_them(serve, open_chat, is_other_response_running):
    second_reply = Reply("two", Stall()) if is_other_response_running else Reply("two")
    upstream = serve("one", second_reply, "three")
    chat = open_chat(upstream)
    chat.ask_question("first")
    with chat.page.expect_popup() as popup:  # inherits the session storage, like a duplicated tab
        chat.page.evaluate("open(location.href)")
    other_chat = type(chat)(popup.value)
    expect(other_chat.text).to_have_text("one")
    other_chat.send_message("second")
    expect(other_chat.text).to_have_text("two")
    expect(other_chat.get_button("Stop" if is_other_response_running else "Regenerate")).to_be_visible()
    chat.send_message("third")
    if is_other_response_running:
        expect(chat.input).to_have_value("third")
        expect(chat.text).to_have_text("two")
        chat.get_button("Stop").click()
        expect(other_chat.status).to_contain_text("Stopped")
    else:
        expect(chat.text).to_have_text("three")
        expect(chat.questions).to_have_text(["first", "second", "third"])


def test_long_conversation_displays_latest_messages_and_earlier_ones_on_request(open_chat):
    chat = open_chat(Workflow(lambda run, request: "ok"))
    for index in range(60):
        chat.app.ask_question(f"q{index}")
    chat.page.reload()
    chat.titles.click()
    expect(chat.questions).to_have_count(50)
    expect(chat.questions.last).to_be_in_viewport()
    chat.get_button("Show earlier messages").click()
    expect(chat.questions).to_have_text([f"q{index}" for index in range(60)])
    expect(chat.questions.nth(10)).to_be_in_viewport()
