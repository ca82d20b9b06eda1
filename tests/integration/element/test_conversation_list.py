"""Tests of the list of conversations."""

import threading

from playwright.sync_api import expect

from sse_chat import Workflow
from sse_chat.testing import Reply, Wait

from .chat_page import wait_for_sent_texts


def test_new_chat_during_response_keeps_draft_and_list_resumes_response(serve, open_chat):
    resume_event = threading.Event()
    upstream = serve(Reply("one", Wait(resume_event), " two"), "other")
    chat = open_chat(upstream)
    chat.send_message("first")
    expect(chat.text).to_have_text("one")
    chat.input.fill("second")
    chat.get_button("New chat").click()
    expect(chat.responses).to_have_count(0)
    chat.page.keyboard.press("Enter")
    assert wait_for_sent_texts(upstream, 2) == ["second"]
    expect(chat.titles).to_have_text(["second", "first"])
    chat.get_button("first").click()
    expect(chat.text).to_have_text("one")
    resume_event.set()
    expect(chat.text).to_have_text("one two")


def test_delete_after_confirmation_removes_conversation(serve, open_chat):
    chat = open_chat(serve("ok"))
    chat.ask_question("first")
    chat.get_button("Delete first").click()
    chat.get_button("Cancel").click()
    assert len(chat.app.service.list_conversations("alice")["conversations"]) == 1
    chat.get_button("Delete first").click()
    chat.get_button("Delete").click()
    expect(chat.titles).to_have_count(0)
    expect(chat.responses).to_have_count(0)
    assert chat.app.service.list_conversations("alice")["conversations"] == []


def test_list_in_narrow_window_opens_on_request_and_loads_further_pages(open_chat):
    chat = open_chat(Workflow(lambda run, request: "ok"), viewport={"width": 320, "height": 568})
    for index in range(55):
        chat.app.ask_question(f"q{index}", id=f"chat-{index}")
    chat.page.reload()
    expect(chat.titles.first).to_be_hidden()
    chat.get_button("Chats").click()
    chat.get_button("Show more").click()
    expect(chat.titles).to_have_count(55)
    chat.get_button("q0").click()
    expect(chat.questions).to_have_text(["q0"])
    expect(chat.input).to_be_focused()
