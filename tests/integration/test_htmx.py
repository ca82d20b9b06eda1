"""Tests of the application in docs/htmx.md, on gunicorn and in Chromium, with the real htmx package."""

import shutil
import threading
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from sse_chat.testing import Cut, Reply, Stall, Wait

from ..support.calls import TEST_TIMEOUT
from ..support.chromium import launch_chromium
from ..support.docs import find_code_blocks
from ..support.programs import posix_only, skip_or_fail_test
from ..support.use_chat import PACKAGE_DIRECTORY
from ..support.web_servers import deploy_app, list_workers

pytestmark = posix_only
(APP_SOURCE,) = find_code_blocks("docs/htmx.md", "python")
(PAGE_SOURCE,) = find_code_blocks("docs/htmx.md", "html")
HTMX_DIRECTORY = PACKAGE_DIRECTORY / "node_modules/htmx.org/dist"
RECONNECT_WAIT_MILLISECONDS = 1500  # hx-sse reconnects within 650 ms if reconnection is enabled


class HtmxPage:
    """The documented page in the Playwright `page`, which the gunicorn process `master` serves."""

    def __init__(self, page, master):
        self.page = page
        self.master = master
        self.question = page.locator("#question")
        self.response = page.locator("#response")
        self.status = page.get_by_role("status")
        self.button = page.get_by_role("button")
        self.requested_urls = []
        page.on("request", lambda request: self.requested_urls.append(request.url))

    def submit_question(self, text):
        self.page.get_by_label("Question").fill(text)
        self.page.get_by_label("Question").press("Enter")

    def count_questions_after_reconnect_delay(self):
        """Wait for `RECONNECT_WAIT_MILLISECONDS`, and return the number of requests that the page has sent to /ask."""
        self.page.wait_for_timeout(RECONNECT_WAIT_MILLISECONDS)
        return sum(url.endswith("/ask") for url in self.requested_urls)


@pytest.fixture(scope="module")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def open_page(browser, tmp_path):
    """Yield `open_htmx_page(upstream, options)`, which runs the application on one `sync` worker and opens its page."""
    if not HTMX_DIRECTORY.exists():
        skip_or_fail_test("htmx is not installed: run npm install --prefix tests/integration/use_chat")
    static_directory = tmp_path / "static"
    static_directory.mkdir()
    (static_directory / "index.html").write_text(PAGE_SOURCE)
    for script_path in ("htmx.min.js", "ext/hx-sse.min.js"):
        shutil.copy(HTMX_DIRECTORY / script_path, static_directory)
    script_errors = []

    with ExitStack() as exit_stack:

        def open_htmx_page(upstream, options=""):
            port, master = exit_stack.enter_context(deploy_app(tmp_path, APP_SOURCE, upstream, options=options))
            page = exit_stack.enter_context(browser.new_context()).new_page()
            page.on("pageerror", lambda error: script_errors.append(error))
            page.goto(f"http://127.0.0.1:{port}/")
            return HtmxPage(page, master)

        yield open_htmx_page
    assert script_errors == []


def test_page_with_successful_response_streams_text_and_posts_once(serve, open_page):
    resume_event = threading.Event()
    upstream = serve(Reply("Hello", Wait(resume_event), " world"))
    htmx_page = open_page(upstream)

    htmx_page.submit_question("Hi")
    expect(htmx_page.response).to_have_text("Hello")
    expect(htmx_page.status).to_have_text("Generating...")
    expect(htmx_page.button).to_be_disabled()
    htmx_page.submit_question("Submitted while the button is disabled")
    resume_event.set()

    expect(htmx_page.status).to_have_text("Done")
    expect(htmx_page.response).to_have_text("Hello world")
    assert htmx_page.count_questions_after_reconnect_delay() == 1
    assert [request.json["messages"] for request in upstream.requests] == [[{"role": "user", "content": "Hi"}]]


def test_page_with_markup_in_question_and_response_displays_literal_text(serve, open_page):
    question = "What do <b>bold</b> and &amp; mean?"
    deltas = ["<i>a", "</i> &lt; 优点\n\n", "event: done\n", '  <p id="status" hx-swap-oob="true">b</p>']
    htmx_page = open_page(serve(Reply(*deltas)))

    htmx_page.submit_question(question)

    expect(htmx_page.status).to_have_text("Done")
    assert htmx_page.question.text_content() == question
    assert htmx_page.response.text_content() == "".join(deltas)
    expect(htmx_page.page.locator("#question *, #response *")).to_have_count(0)


@pytest.mark.parametrize(
    ("reply", "expected_text", "expected_status"),
    [
        (Reply.error(401), "", "Failed: AuthenticationError"),
        (Reply("Partial", finish_reason=None), "Partial", "Failed: TruncatedError"),
        (Reply("Partial", Cut()), "Partial", "Failed: TruncatedError"),
        (Reply("Partial", finish_reason="length"), "Partial", "Incomplete: length"),
    ],
    ids=["error_response", "no_finish_reason", "closed_connection", "token_limit"],
)
def test_page_with_unsuccessful_model_call_reports_status_and_accepts_next_question(
    serve, open_page, reply, expected_text, expected_status
):
    htmx_page = open_page(serve(reply, Reply("Recovered")))
    htmx_page.page.evaluate("addEventListener('error', () => { window.hasErrorEvent = true; })")

    htmx_page.submit_question("Hi")
    expect(htmx_page.status).to_have_text(expected_status)
    expect(htmx_page.response).to_have_text(expected_text)
    assert htmx_page.count_questions_after_reconnect_delay() == 1
    assert htmx_page.page.evaluate("window.hasErrorEvent") is None

    htmx_page.submit_question("Again")
    expect(htmx_page.status).to_have_text("Done")
    expect(htmx_page.response).to_have_text("Recovered")


def test_page_with_rejected_request_reports_http_status(serve, open_page):
    upstream = serve()
    htmx_page = open_page(upstream)
    htmx_page.page.get_by_label("Question").evaluate("input => input.required = false")

    htmx_page.submit_question("")

    expect(htmx_page.status).to_have_text("Failed: HTTP 400")
    expect(htmx_page.button).to_be_enabled()
    assert upstream.requests == []


def test_page_with_killed_worker_keeps_partial_text_and_reports_failure(serve, open_page):
    htmx_page = open_page(serve(Reply("Complete"), Reply("Partial", Stall())))
    htmx_page.submit_question("First")
    expect(htmx_page.status).to_have_text("Done")
    htmx_page.submit_question("Second")
    expect(htmx_page.response).to_have_text("Partial")

    (worker,) = list_workers(htmx_page.master)
    worker.kill()

    expect(htmx_page.status).to_have_text("Failed: no connection to the server")
    expect(htmx_page.response).to_have_text("Partial")
    assert htmx_page.count_questions_after_reconnect_delay() == 2


def test_page_with_server_shutdown_reports_cancellation(serve, open_page):
    htmx_page = open_page(serve(Reply("Partial", Stall())), "--graceful-timeout 3")
    htmx_page.submit_question("Hi")
    expect(htmx_page.response).to_have_text("Partial")

    htmx_page.master.terminate()

    expect(htmx_page.status).to_have_text("Cancelled: shutdown")


def test_open_stream_on_single_thread_worker_allows_other_requests(serve, open_page):
    htmx_page = open_page(serve(Reply("Partial", Stall())))
    htmx_page.submit_question("Hi")
    expect(htmx_page.response).to_have_text("Partial")

    assert htmx_page.page.request.get(htmx_page.page.url).text() == PAGE_SOURCE
    expect(htmx_page.status).to_have_text("Generating...")


def test_page_closed_during_response_cancels_model_call(serve, open_page):
    upstream = serve(Reply("Partial", Stall()))
    htmx_page = open_page(upstream)
    htmx_page.submit_question("Hi")
    expect(htmx_page.response).to_have_text("Partial")

    htmx_page.page.close()

    assert upstream.requests[0].client_left.wait(TEST_TIMEOUT)
