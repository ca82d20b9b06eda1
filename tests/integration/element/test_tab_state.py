"""Tests of the draft and the unconfirmed questions that a tab keeps across a reload."""

import re

import pytest
from playwright.sync_api import expect

OWNER_ROUTES_PATTERN = re.compile(r"/api/chat/(\w+/messages)?$")
READ_STORAGE_SCRIPT = "JSON.stringify(sessionStorage)"


def reload_as_user(chat, user_id):
    chat.page.set_extra_http_headers({"X-User": user_id})
    chat.page.reload()


@pytest.fixture
def chat(serve, open_chat):
    """Return the ChatPage of the user alice, with the question "first" and the response "ok"."""
    chat = open_chat(serve("ok"))
    chat.ask_question("first")
    expect(chat.titles).to_have_text(["first"])
    return chat


def test_draft_and_unconfirmed_question_after_other_user_signs_in_are_discarded(chat):
    chat.intercept_request("**/api/chat/", lambda: chat.send_message("private question"))
    chat.input.fill("private draft")
    reload_as_user(chat, "bob")
    chat.page.wait_for_function(f"() => !{READ_STORAGE_SCRIPT}.includes('private')")
    expect(chat.input).to_have_value("")
    chat.ask_question("from bob")
    expect(chat.questions).to_have_text(["from bob"])
    expect(chat.input).to_have_value("")


def test_draft_while_signed_out_is_hidden_and_returns_for_same_user(chat):
    chat.input.fill("private draft")
    reload_as_user(chat, "")
    expect(chat.alert).to_contain_text("Sign in")
    expect(chat.input).to_have_value("")
    reload_as_user(chat, "alice")
    expect(chat.input).to_have_value("private draft")


@pytest.mark.parametrize(("user_id", "expected_text"), [("alice", "stored\n\ntyped"), ("bob", "typed")])
def test_text_typed_before_owner_is_known_is_retained(chat, user_id, expected_text):
    chat.input.fill("stored")
    routes = []
    chat.page.route(OWNER_ROUTES_PATTERN, lambda route: routes.append(route))
    reload_as_user(chat, user_id)
    expect(chat.input).to_have_value("")
    chat.input.fill("typed")
    while len(routes) < 2:
        chat.page.wait_for_timeout(10)
    for route in routes:
        route.continue_()
    chat.page.wait_for_function(f"() => {READ_STORAGE_SCRIPT}.includes('typed')")
    expect(chat.input).to_have_value(expected_text)


def test_unsent_question_after_new_chat_and_reload_returns_to_its_conversation(chat):
    chat.intercept_request("**/api/chat/", lambda: chat.send_message("second"))
    chat.get_button("New chat").click()
    chat.page.reload()
    expect(chat.alert).to_contain_text("reloaded before your message was sent")
    expect(chat.input).to_have_value("second")
    expect(chat.questions).to_have_text(["first"])


@pytest.mark.parametrize("is_stored", [False, True])
def test_unconfirmed_question_after_failed_load_returns_only_if_server_lacks_it(chat, is_stored):
    route = chat.intercept_request("**/api/chat/", lambda: chat.send_message("second"))
    if is_stored:
        route.fetch()
    chat.page.route("**/messages", lambda route: route.fulfill(status=502))
    chat.page.reload()
    expect(chat.titles).to_have_text(["first"])
    expect(chat.alert).to_contain_text("status 502")
    expect(chat.input).to_have_value("")
    with chat.page.expect_response(lambda response: response.url.endswith("/messages") and response.ok) as response:
        chat.page.unroute("**/messages")
    response.value.finished()
    chat.page.reload()
    expect(chat.questions).to_have_text(["first", "second"] if is_stored else ["first"])
    expect(chat.input).to_have_value("" if is_stored else "second")
