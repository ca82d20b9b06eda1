"""A page object for the `<sse-chat>` element, and the servers that the element's tests use."""

import sys
from contextlib import contextmanager

from playwright.sync_api import expect

from ...support.network import find_free_port
from ...support.programs import run_server_process

XSS_PAYLOAD = "<script>window.injected = 1</script><img src=x onerror='window.injected = 1'>"
_SERVE_SCRIPT = """
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
import sse_chat.__main__
"""


class ChatPage:
    """The element on the Playwright `page`. `text`, `notice` and `status` locate parts of the last response."""

    def __init__(self, page):
        self.page = page
        self.input = page.get_by_label("Message", exact=True)
        self.log = page.get_by_role("log")
        self.questions = page.locator(".question .text")
        self.responses = page.locator(".response")
        self.text = self.responses.last.locator(".blocks .markdown").last
        self.notice = self.responses.last.locator(".notice")
        self.status = self.responses.last.locator(".status")
        self.alert = page.locator(".main > .notice")
        self.titles = page.locator("nav .title")

    def get_button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def send_message(self, text):
        self.input.fill(text)
        self.page.keyboard.press("Enter")

    def ask_question(self, text):
        """Send `text`, and wait for the end of its response."""
        response_count = self.responses.count()
        self.send_message(text)
        expect(self.page.locator(".response:not(.running)")).to_have_count(response_count + 1)

    def intercept_request(self, url_pattern, trigger_request, method="POST"):
        """Call `trigger_request()`, and return the blocked route of its first `method` request to `url_pattern`."""
        routes = []

        def handle_route(route):
            if route.request.method == method and not routes:
                routes.append(route)
            else:
                route.continue_()

        self.page.route(url_pattern, handle_route)
        trigger_request()
        while not routes:
            self.page.wait_for_timeout(10)
        return routes[0]


@contextmanager
def run_serve_command(*arguments, port=None):
    """Run `sse-chat serve` with `arguments` on `port`, and yield the process, with the attributes `port` and `url`."""
    port = port or find_free_port()
    with run_server_process(
        [sys.executable, "-c", _SERVE_SCRIPT, "serve", "--port", str(port), *arguments], port
    ) as server:
        server.port = port
        server.url = f"http://127.0.0.1:{port}/"
        yield server


def wait_for_sent_texts(upstream, request_number):
    """Wait until `upstream` receives request `request_number` (from 1), and return the content of each message."""
    return [message["content"] for message in upstream.wait_for_request(request_number).json["messages"]]
