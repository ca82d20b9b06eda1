"""Fixtures that open the `<sse-chat>` element in headless Chromium."""

from contextlib import ExitStack

import pytest

from sse_chat import RetryPolicy

from ...support.chromium import launch_chromium
from ...support.conversations import ChatApp
from .chat_page import ChatPage


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def open_url(browser):
    """Yield a function that opens a URL, in a new browser context unless one is passed, and returns a ChatPage.

    An uncaught JavaScript error or a violation of the Content-Security-Policy fails the test.
    """
    page_errors = []

    def record_policy_violation(message):
        if "Content Security Policy" in message.text:
            page_errors.append(message.text)

    def open_page(url, context=None, **context_options):
        options = {"viewport": {"width": 900, "height": 600}, **context_options}
        page = (context or exit_stack.enter_context(browser.new_context(**options))).new_page()
        page.on("pageerror", lambda error: page_errors.append(error))
        page.on("console", record_policy_violation)
        page.goto(url)
        return ChatPage(page)

    with ExitStack() as exit_stack:
        yield open_page
    assert page_errors == []


@pytest.fixture
def open_chat(open_url):
    """Yield a function that serves a client or a FakeServer with Flask, and returns the ChatPage of `/_ui/`.

    The ChatPage has the ChatApp as `app`. A FakeServer's provider makes one attempt.
    """

    def open_page(client, service_options=None, **context_options):
        if hasattr(client, "wait_for_request"):
            client = client.provider(retry=RetryPolicy(attempts=1))
        app = ChatApp(client, **service_options or {})
        chat = open_url(exit_stack.enter_context(app.run_server()) + "/_ui/", **context_options)
        chat.app = app
        return chat

    with ExitStack() as exit_stack:
        yield open_page
