"""Tests of the element in an application's own page, with Flask and with Django."""

import json
import sys

import flask
import pytest
from playwright.sync_api import expect

from sse_chat.conversations import ConversationService, MemoryConversationStore
from sse_chat.flask import create_blueprint
from sse_chat.testing import Reply, Stall, Tool
from sse_chat.wsgi import MemoryStore, StreamHub

from ...support.django_store import build_sqlite_settings
from ...support.network import find_free_port
from ...support.programs import ROOT, run_server_process
from ...support.web_servers import run_threaded_server
from .test_tools_and_files import PNG_FILE

STRICT_POLICY = (
    "default-src 'none'; script-src 'nonce-test'; style-src 'nonce-test'; connect-src 'self'; "
    "require-trusted-types-for 'script'"
)
HOST_PAGE = """<!doctype html>
<style nonce="test">button { display: none } sse-chat { --sse-chat-accent: rgb(1, 2, 3) }</style>
<script type="module" nonce="test" src="/shop/chat/_ui/chat.js"></script>
<form><sse-chat endpoint="/shop/chat" csrf-token="secret"><span slot="title">Support</span></sse-chat></form>
"""


@pytest.fixture
def shop_origin(serve):
    """Yield the origin of a Flask application that has its own CSRF check and a strict Content-Security-Policy."""
    app = flask.Flask(__name__)
    service = ConversationService(serve("**ok**").provider(), MemoryConversationStore(), StreamHub(MemoryStore()))
    app.register_blueprint(create_blueprint(service, lambda request: "alice"), url_prefix="/shop/chat")

    @app.before_request
    def check_csrf_token():
        if flask.request.method != "GET" and flask.request.headers.get("X-CSRFToken") != "secret":
            flask.abort(403)

    @app.get("/")
    def show_page():
        return HOST_PAGE, {"Content-Security-Policy": STRICT_POLICY}

    with run_threaded_server(app) as origin:
        yield origin


def test_element_in_page_with_strict_policy_is_themed_and_sends_csrf_token(shop_origin, open_url):
    chat = open_url(shop_origin)
    expect(chat.page.get_by_text("Support")).to_be_visible()
    expect(chat.get_button("Send")).to_have_css("background-color", "rgb(1, 2, 3)")
    chat.page.locator("input[type=file]").set_input_files(PNG_FILE)
    expect(chat.page.locator(".attachment")).to_be_visible()
    chat.ask_question("hi")
    expect(chat.text.locator("strong")).to_have_text("ok")
    expect(chat.page.get_by_role("img")).to_be_visible()


def test_element_after_removal_and_insertion_restores_conversation(shop_origin, open_url):
    chat = open_url(shop_origin)
    chat.ask_question("hi")
    chat.input.fill("a draft")
    chat.page.locator("sse-chat").evaluate("(element) => document.body.append(element)")
    expect(chat.text).to_have_text("ok")
    expect(chat.input).to_have_value("a draft")


@pytest.mark.parametrize(
    ("csrf_settings", "page_path"),
    [
        ({}, "api/chat/_ui/"),
        ({"CSRF_USE_SESSIONS": True, "CSRF_HEADER_NAME": "HTTP_X_XSRF_TOKEN"}, "teams/1/chat/_ui"),
    ],
    ids=["default", "session_token"],
)
def test_element_with_django_passes_csrf_check_on_each_route(serve, open_url, tmp_path, csrf_settings, page_path):
    upstream = serve(Reply(Tool("create_user", {"name": "bob"})), Reply("Created", Stall()), Reply(" it."))
    environment = {
        "DJANGO_DATABASE": json.dumps(build_sqlite_settings(tmp_path / "db.sqlite3")),
        "DJANGO_EXTRA_SETTINGS": json.dumps(csrf_settings),
        "BASE_URL": upstream.url,
        "USE_RELAY": "1",
    }
    port = find_free_port()
    command = [sys.executable, "-m", "gunicorn", "--bind", f"127.0.0.1:{port}", "tests.support.django_project:app"]
    with run_server_process(command, port, environment, cwd=ROOT):
        chat = open_url(f"http://127.0.0.1:{port}/login/ada")
        chat.page.goto(f"http://127.0.0.1:{port}/{page_path}")
        chat.ask_question("Add bob")
        chat.get_button("Approve").click()
        expect(chat.text).to_have_text("Created")
        chat.get_button("Stop").click()
        chat.get_button("Continue").click()
        expect(chat.text).to_have_text("Created it.")
        chat.get_button("Delete Add bob").click()
        chat.get_button("Delete").click()
        expect(chat.titles).to_have_count(0)
