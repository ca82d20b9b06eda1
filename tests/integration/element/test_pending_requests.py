"""Tests of the user's actions while an earlier request is pending, and of the timeouts of requests."""

import threading

import pytest
from playwright.sync_api import expect

from sse_chat.testing import Reply, Stall, Wait

from .chat_page import wait_for_sent_texts
from .test_tools_and_files import PNG_FILE


def reload_with_pending_messages(chat):
    """Reload the page of `chat`, and return the blocked route of its request for the messages."""
    return chat.intercept_request("**/messages", chat.page.reload, method="GET")


def test_question_during_load_stays_in_input_until_it_is_sent(serve, open_chat):
    upstream = serve("one", "two")
    chat = open_chat(upstream)
    chat.ask_question("first")
    route = reload_with_pending_messages(chat)
    chat.send_message("second")
    expect(chat.get_button("Sending…")).to_be_visible()
    expect(chat.input).to_have_value("second")
    route.continue_()
    expect(chat.text).to_have_text("two")
    expect(chat.input).to_have_value("")
    assert wait_for_sent_texts(upstream, 2) == ["first", "one", "second"]


def test_question_during_load_of_running_response_stays_in_input(serve, open_chat):
    resume_event = threading.Event()
    upstream = serve(Reply("one", Wait(resume_event), " two"))
    chat = open_chat(upstream)
    chat.send_message("first")
    expect(chat.text).to_have_text("one")
    route = reload_with_pending_messages(chat)
    chat.send_message("second")
    route.continue_()
    expect(chat.get_button("Stop")).to_be_visible()
    resume_event.set()
    expect(chat.get_button("Send")).to_be_visible()
    expect(chat.input).to_have_value("second")
    assert len(upstream.requests) == 1


@pytest.mark.parametrize("action", ["type", "new_chat"])
def test_pending_question_after_other_action_is_not_sent(serve, open_chat, action):
    chat = open_chat(serve("one"))
    chat.ask_question("first")
    route = reload_with_pending_messages(chat)
    chat.send_message("second")
    expect(chat.get_button("Sending…")).to_be_visible()
    if action == "type":
        chat.page.keyboard.type("!")
    else:
        chat.get_button("New chat").click()
    expect(chat.get_button("Send")).to_be_visible()
    route.continue_()
    expect(chat.questions).to_have_text(["first"] if action == "type" else [])
    expect(chat.input).to_have_value("second!" if action == "type" else "second")


def test_question_during_unanswered_stop_request_is_sent_after_timeout(serve, open_chat):
    resume_event = threading.Event()
    chat = open_chat(serve(Reply("one", Wait(resume_event)), "two"))
    chat.page.clock.install()
    chat.send_message("first")
    expect(chat.text).to_have_text("one")
    chat.intercept_request("**/stop", chat.get_button("Stop").click)
    resume_event.set()
    expect(chat.get_button("Send")).to_be_visible()
    expect(chat.get_button("Edit").or_(chat.get_button("Regenerate"))).to_have_count(0)
    chat.send_message("second")
    expect(chat.get_button("Sending…")).to_be_visible()
    expect(chat.input).to_have_value("second")
    chat.page.clock.fast_forward("00:30")
    expect(chat.text).to_have_text("two")


def test_load_without_http_response_shows_timeout(serve, open_chat):
    chat = open_chat(serve())
    expect(chat.input).to_be_visible()
    chat.page.clock.install()
    reload_with_pending_messages(chat)
    chat.page.clock.fast_forward("00:30")
    expect(chat.alert).to_have_text("The server did not respond in time.")


def test_slow_post_and_long_stream_do_not_time_out(serve, open_chat):
    resume_event = threading.Event()
    chat = open_chat(serve(Reply("one", Wait(resume_event), " two")))
    chat.page.clock.install()
    failed_requests = []
    chat.page.on("requestfailed", lambda request: failed_requests.append(request.url))
    route = chat.intercept_request("**/api/chat/", lambda: chat.send_message("hi"))
    chat.page.clock.fast_forward("15:00")
    route.continue_()
    expect(chat.text).to_have_text("one")
    expect(chat.titles).to_have_text(["hi"])
    chat.page.clock.fast_forward("01:00:00")
    expect(chat.notice).to_contain_text("No output from the model")
    assert failed_requests == []
    resume_event.set()
    expect(chat.text).to_have_text("one two")


def test_post_without_http_response_returns_question_to_input(serve, open_chat):
    chat = open_chat(serve(Reply(Stall())))
    chat.page.clock.install()
    chat.intercept_request("**/api/chat/", lambda: chat.send_message("hi"))
    chat.page.clock.fast_forward("20:00")
    expect(chat.alert).to_have_text("The server did not respond in time.")
    expect(chat.input).to_have_value("hi")


def test_question_that_fails_after_new_chat_returns_to_its_conversation(serve, open_chat):
    chat = open_chat(serve("one", "two"))
    chat.ask_question("first")
    chat.page.locator("input[type=file]").set_input_files(PNG_FILE)
    expect(chat.page.locator(".attachment")).to_be_visible()
    route = chat.intercept_request("**/api/chat/", lambda: chat.send_message("second"))
    chat.get_button("New chat").click()
    route.abort()
    expect(chat.alert).to_have_text("The server cannot be reached.")
    expect(chat.input).to_have_value("second")
    expect(chat.page.locator(".attachment span")).to_have_text(["box.png"])
    chat.input.press("Enter")
    expect(chat.text).to_have_text("two")
    expect(chat.questions).to_have_text(["first", "second"])


def test_edit_that_fails_after_new_chat_returns_to_its_editor(serve, open_chat):
    chat = open_chat(serve("one"))
    chat.ask_question("first")
    chat.get_button("Edit").click()
    chat.page.get_by_label("Edited text").fill("changed")
    route = chat.intercept_request("**/api/chat/", chat.get_button("Save").click)
    chat.get_button("New chat").click()
    route.abort()
    expect(chat.alert).to_have_text("The server cannot be reached.")
    expect(chat.page.get_by_label("Edited text")).to_have_value("changed")
