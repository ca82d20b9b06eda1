"""Tests of the element's behavior when the model, the network or the server fails."""

import re
import threading

import pytest
from playwright.sync_api import expect

from sse_chat import Router
from sse_chat.conversations import RequestRejected
from sse_chat.testing import Cut, Pause, Reply, Stall, Wait

from .chat_page import wait_for_sent_texts

CONTEXT_LENGTH_MESSAGE = "This model's maximum context length is 1024 tokens."


@pytest.mark.parametrize(
    ("reply", "expected_notice"),
    [
        (Reply.error(401, "private vendor text"), "The model's vendor rejected the API key."),
        (Reply("Half", Cut()), "The response was interrupted."),
        (Reply("Half", Pause(0.1), Cut(reset=True)), "The response was interrupted."),
        (Reply(), "The model's response was empty."),
    ],
    ids=["invalid_api_key", "truncated_response", "connection_reset", "empty_response"],
)
def test_failed_response_shows_notice_and_retry_replaces_it(serve, open_chat, reply, expected_notice):
    upstream = serve(reply, "Complete")
    chat = open_chat(upstream)
    chat.send_message("hi")
    expect(chat.notice).to_have_text(expected_notice)
    chat.page.reload()
    expect(chat.notice).to_have_text(expected_notice)
    chat.get_button("Retry").click()
    expect(chat.text).to_have_text("Complete")
    expect(chat.responses).to_have_count(1)
    expect(chat.notice).to_be_hidden()
    assert wait_for_sent_texts(upstream, 2) == ["hi"]


@pytest.mark.parametrize(
    ("first_reply", "button_name"),
    [(Reply("Half", Cut()), "Retry"), (Reply("Half", Cut()), "Continue"), (Reply("Half"), "Regenerate")],
)
def test_new_attempt_while_model_is_down_keeps_previous_text(serve, open_chat, first_reply, button_name):
    upstream = serve(first_reply, Reply.error(503), Reply.error(401), "ok")
    chat = open_chat(upstream)
    chat.ask_question("hi")
    for expected_cause in ("had an error", "rejected the API key"):
        chat.get_button(button_name).click()
        expect(chat.page.locator(".main")).to_contain_text(expected_cause)
        expect(chat.text).to_have_text("Half")
    chat.page.reload()
    expect(chat.text).to_have_text("Half")
    chat.ask_question("next")
    assert wait_for_sent_texts(upstream, 4) == ["hi", "Half", "next"]


def test_question_after_oversized_paste_is_sent_without_paste(serve, open_chat):
    def build_reply(request):
        return Reply.error(400, CONTEXT_LENGTH_MESSAGE) if len(str(request.json)) > 5000 else Reply("ok")

    upstream = serve(build_reply)
    chat = open_chat(upstream)
    chat.ask_question("before")
    chat.ask_question("paste " * 2000)
    expect(chat.notice).to_have_text(re.compile("too long for the model.*will not see this message"))
    chat.ask_question("short")
    expect(chat.text).to_have_text("ok")
    assert wait_for_sent_texts(upstream, len(upstream.requests)) == ["before", "ok", "short"]


@pytest.mark.parametrize("is_routed", [False, True])
def test_rate_limit_with_long_retry_after_states_delay(serve, open_chat, is_routed):
    provider = serve(Reply.error(429, retry_after=120)).provider()
    chat = open_chat(Router([provider]) if is_routed else provider)
    chat.send_message("hi")
    expect(chat.notice).to_contain_text("Try again in 120 s.")


def test_running_response_shows_retry_and_stall_notices(serve, open_chat):
    first_delta_event = threading.Event()
    delayed_reply = Reply(Wait(first_delta_event), "a", Stall())
    chat = open_chat(serve(Reply.error(503, retry_after=2), delayed_reply).provider())
    chat.send_message("hi")
    expect(chat.notice).to_have_text("The model's server had an error. Trying again in 2 s…")
    first_delta_event.set()
    expect(chat.notice).to_contain_text("No output from the model for")


def test_response_with_unknown_finish_reason_is_marked_incomplete(serve, open_chat):
    chat = open_chat(serve(Reply("a", finish_reason="unknown_reason")))
    chat.send_message("hi")
    expect(chat.notice).to_contain_text("may be incomplete")


def test_rejected_question_returns_to_input_with_application_message(open_chat):
    def reject_run(context):
        raise RequestRejected("You have used <b>today's</b> budget.", 429)

    chat = open_chat(reject_run)
    chat.send_message("hi")
    expect(chat.alert).to_have_text("You have used <b>today's</b> budget.")
    expect(chat.input).to_have_value("hi")
    expect(chat.questions).to_have_count(0)


def test_question_whose_http_response_is_lost_is_not_duplicated(serve, open_chat):
    upstream = serve("ok")
    chat = open_chat(upstream)
    route = chat.intercept_request("**/api/chat/", lambda: chat.send_message("hi"))
    route.fetch()
    route.abort()
    expect(chat.text).to_have_text("ok")
    expect(chat.input).to_have_value("")
    assert len(upstream.requests) == 1


def test_question_after_reload_during_post_returns_to_input(serve, open_chat):
    chat = open_chat(serve("ok"))
    chat.intercept_request("**/api/chat/", lambda: chat.send_message("hi"))
    chat.page.reload()
    expect(chat.alert).to_contain_text("reloaded before your message was sent")
    expect(chat.input).to_have_value("hi")


def test_response_after_lost_connection_resumes_without_duplicate_text(serve, open_chat):
    resume_event = threading.Event()
    chat = open_chat(serve(Reply("one", Wait(resume_event), " two")))
    chat.send_message("hi")
    expect(chat.text).to_have_text("one")
    chat.page.route("**/stream", lambda route: route.abort())
    chat.page.evaluate("window.stop()")  # ends the open connections
    expect(chat.notice).to_contain_text("Reconnecting")
    chat.page.unroute("**/stream")
    expect(chat.notice).not_to_contain_text("Reconnecting")
    resume_event.set()
    expect(chat.status).to_contain_text("first token")
    expect(chat.text).to_have_text("one two")


def test_element_without_owner_asks_user_to_sign_in(serve, open_chat):
    chat = open_chat(serve(), extra_http_headers={"X-User": ""})
    expect(chat.alert).to_contain_text("Sign in")
