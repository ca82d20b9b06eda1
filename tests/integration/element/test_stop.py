"""Tests of the Stop button."""

import pytest
from playwright.sync_api import expect

from sse_chat.testing import Reply, Stall

from ...support.calls import TEST_TIMEOUT

# An insecure origin has no Web Locks.
REMOVE_LOCKS_SCRIPT = "delete Navigator.prototype.locks"


@pytest.mark.parametrize(("tab_count", "has_locks"), [(8, True), (6, False)])
def test_stop_with_many_streaming_tabs_cancels_only_that_response(serve, open_chat, open_url, tab_count, has_locks):
    upstream = serve(Reply("Partial", Stall()))
    first_chat = open_chat(upstream)
    context = first_chat.page.context
    if not has_locks:
        context.add_init_script(REMOVE_LOCKS_SCRIPT)
    chats = [open_url(first_chat.page.url, context) for _ in range(tab_count)]
    for chat in chats:
        chat.send_message("hi")
        expect(chat.text).to_have_text("Partial")
    for index in (-1, 0):
        assert not upstream.requests[index].client_left.is_set()
        chats[index].get_button("Stop").click()
        expect(chats[index].status).to_contain_text("Stopped")
        expect(chats[index].text).to_have_text("Partial")
        assert upstream.requests[index].client_left.wait(TEST_TIMEOUT)


def test_stop_with_slow_server_gives_feedback_before_request_completes(serve, open_chat):
    upstream = serve(Reply("Partial", Stall()))
    chat = open_chat(upstream)
    chat.send_message("hi")
    expect(chat.text).to_have_text("Partial")
    route = chat.intercept_request("**/stop", chat.get_button("Stop").click)
    expect(chat.get_button("Stopping…")).to_be_visible()
    route.continue_()
    expect(chat.status).to_contain_text("Stopped")
    assert upstream.requests[0].client_left.wait(TEST_TIMEOUT)


def test_stop_before_question_reaches_server_cancels_response(serve, open_chat):
    chat = open_chat(serve(Reply(Stall())))
    route = chat.intercept_request("**/api/chat/", lambda: chat.send_message("hi"))
    with chat.page.expect_response("**/stop") as early_response:
        chat.get_button("Stop").click()
    assert early_response.value.json() == {"stopped": False}
    expect(chat.status).to_have_text("Stopping…")
    route.continue_()
    expect(chat.status).to_contain_text("Stopped")


def test_stop_request_that_arrives_late_does_not_stop_next_response(serve, open_chat):
    upstream = serve(Reply("Partial", Stall()), "Next")
    chat = open_chat(upstream)
    chat.send_message("hi")
    expect(chat.text).to_have_text("Partial")
    route = chat.intercept_request("**/stop", chat.get_button("Stop").click)
    (conversation,) = chat.app.service.list_conversations("alice")["conversations"]
    chat.app.service.stop_response("alice", conversation["id"])
    expect(chat.status).to_contain_text("Stopped")
    chat.send_message("again")
    with chat.page.expect_response("**/stop") as late_response:
        route.continue_()
    assert late_response.value.json() == {"stopped": False}
    expect(chat.text).to_have_text("Next")


def test_stop_that_server_refuses_shows_error_and_can_be_repeated(serve, open_chat):
    upstream = serve(Reply("Partial", Stall()))
    chat = open_chat(upstream)
    chat.send_message("hi")
    expect(chat.text).to_have_text("Partial")
    chat.intercept_request("**/stop", chat.get_button("Stop").click).fulfill(status=403)
    expect(chat.alert).to_contain_text("The response was not stopped. The server refused the request (status 403).")
    assert not upstream.requests[0].client_left.is_set()
    chat.get_button("Stop").click()
    expect(chat.status).to_contain_text("Stopped")
    expect(chat.alert).to_be_hidden()


def test_stop_with_server_error_shows_error_until_repeated_request_succeeds(serve, open_chat):
    chat = open_chat(serve(Reply("Partial", Stall())))
    chat.send_message("hi")
    expect(chat.text).to_have_text("Partial")
    chat.page.route("**/stop", lambda route: route.fulfill(status=502))
    chat.get_button("Stop").click()
    expect(chat.alert).to_have_text("The response was not stopped. The server responded with status 502.")
    chat.page.unroute("**/stop")
    expect(chat.status).to_contain_text("Stopped")
    expect(chat.alert).to_be_hidden()


def test_stop_refused_after_new_chat_reopens_running_response(serve, open_chat):
    chat = open_chat(serve(Reply("Partial", Stall())))
    chat.send_message("hi")
    expect(chat.text).to_have_text("Partial")
    route = chat.intercept_request("**/stop", chat.get_button("Stop").click)
    chat.get_button("New chat").click()
    route.fulfill(status=403)
    expect(chat.alert).to_contain_text("not stopped")
    chat.get_button("Stop").click()
    expect(chat.status).to_contain_text("Stopped")
