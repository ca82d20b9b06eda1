"""A smoke test of the element in Firefox. Playwright cannot drive Firefox ESR, so a script in the page does."""

import queue
import subprocess
from pathlib import Path

import flask

from sse_chat import FunctionTool, ToolLoop
from sse_chat.conversations import ConversationService, MemoryConversationStore
from sse_chat.flask import create_blueprint
from sse_chat.testing import Reply, Stall, Tool
from sse_chat.wsgi import MemoryStore, StreamHub

from ...support.programs import find_program
from ...support.web_servers import run_threaded_server

STARTUP_TIMEOUT = 90
PAGE = """<!doctype html>
<script type="module" src="/api/chat/_ui/chat.js"></script>
<script type="module" src="/firefox_scenario.js"></script>
<sse-chat endpoint="/api/chat"></sse-chat>
"""


def refund_order():
    return "ok"


def test_element_in_firefox_attaches_approves_resumes_and_stops(serve, tmp_path):
    upstream = serve(Reply(Tool("refund_order", {})), Reply("It is **done**", Stall()))
    loop = ToolLoop(upstream.provider(), [FunctionTool(refund_order, requires_approval=True)])
    service = ConversationService(loop, MemoryConversationStore(), StreamHub(MemoryStore()))
    reports = queue.Queue()
    app = flask.Flask(__name__)
    app.register_blueprint(create_blueprint(service, lambda request: "alice"), url_prefix="/api/chat")

    @app.get("/")
    def show_page():
        return PAGE, {"Content-Security-Policy": "default-src 'self'"}

    @app.get("/firefox_scenario.js")
    def send_scenario():
        return flask.send_file(Path(__file__).with_name("firefox_scenario.js"))

    @app.post("/report")
    def receive_report():
        reports.put(flask.request.get_json(force=True))
        return ""

    (tmp_path / "user.js").write_text('user_pref("network.dns.disabled", true);')
    command = [find_program("firefox-esr", "firefox"), "--headless", "--no-remote", "--profile", tmp_path]
    with run_threaded_server(app) as origin, subprocess.Popen([*command, origin], env={"HOME": tmp_path}) as firefox:
        try:
            report = reports.get(timeout=STARTUP_TIMEOUT)
        finally:
            firefox.terminate()
    assert report == {"text": "It is done", "boldText": "done", "title": "Refund it", "previewWidth": 3}
