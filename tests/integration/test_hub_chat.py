"""Tests of tests/support/hub_chat_app.py, which serves `useChat` with a hub and its own tables.

The application runs on four synchronous gunicorn workers, and the client is the real `ai` package.
"""

import json
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from unittest.mock import ANY

import pytest

from sse_chat import providers
from sse_chat.testing import Reply, Stall, Tool, Wait

from ..support import vendor_rules
from ..support.browser import SSEClient
from ..support.calls import TEST_TIMEOUT, wait_until
from ..support.programs import ROOT, posix_only
from ..support.use_chat import MAJOR_VERSIONS, open_use_chat, summarize_parts
from ..support.web_servers import deploy_app

pytestmark = [posix_only, pytest.mark.parametrize("major_version", MAJOR_VERSIONS)]
TEST_HOOKS_SOURCE = """
import functools, pathlib, time

@app.post("/order")
def create_order():
    db.create_all()
    db.session.add(Article(text="Refunds take a day."))
    order = Order(owner=get_owner(), status="delivered")
    db.session.add(order)
    db.session.commit()
    return {"id": order.id}

original_refund = refund_order

@functools.wraps(original_refund)
def refund_when_unblocked(owner, number):
    pathlib.Path("refund_started").touch()
    while pathlib.Path("refund_blocked").exists():
        time.sleep(0.01)
    return original_refund(owner, number)

refund_order = refund_when_unblocked
"""
APP_SOURCE = (ROOT / "tests/support/hub_chat_app.py").read_text() + TEST_HOOKS_SOURCE
PAGE_SCRIPT = """
const { setMessages, resumeStream } = useChat({ id });
useEffect(() => {
  const load = async () => (await fetch(`/api/chat/${id}`)).json();
  const awaitsAnswer = (messages) => messages.at(-1)?.role === "user";
  load().then(async (loaded) => {
    setMessages(loaded);
    if (!awaitsAnswer(loaded)) return;
    await resumeStream();
    const saved = await load(); // the answer may have ended just before the resume
    setMessages((shown) => (awaitsAnswer(shown) ? saved : shown));
  });
}, [id]);
"""
SEARCH_PARTS = [("data-status", {"text": "Searching"}), ("data-sources", ["Refunds take a day."])]


class SupportApp:
    """A deployed support app, with one user who has one delivered order."""

    def __init__(self, major_version, port, directory, upstream, pending_replies):
        self.major_version = major_version
        self.directory = directory
        self.upstream = upstream
        self._pending_replies = pending_replies
        self.api_url = f"http://127.0.0.1:{port}/api/chat"
        self.http_client = SSEClient(port)
        _, order = self.http_client.post_json("/order")
        self.refund_tool_call = Tool("refund_order", {"number": order["id"]})

    def set_model_replies(self, *replies):
        self._pending_replies[:] = replies

    def fetch_stored_messages(self):
        with self.http_client.send_request("GET", "/api/chat/chat-1") as response:
            return json.loads(response.read())

    @contextmanager
    def open_chat(self):
        """Yield a UseChatClient for `self.api_url`, initialized with the stored messages as on a page load."""
        messages = self.fetch_stored_messages()
        headers = self.http_client.cookie
        with open_use_chat(self.major_version, self.api_url, headers=headers, messages=messages) as chat:
            yield chat

    def stop_stream(self, http_client=None):
        """Post a stop request with `http_client` (default: `self.http_client`). Return whether a stream stopped."""
        http_client = http_client or self.http_client
        _, body = http_client.post_json("/api/chat/chat-1/stop")
        return body["stopped"]

    def query_order_status(self):
        with closing(sqlite3.connect(self.directory / "shop.db")) as database:
            return database.execute("SELECT status FROM 'order'").fetchone()[0]

    def send_follow_up(self):
        """Open a new chat client, send the message "And now?", and assert that the response completes.

        Returns:
            The `(role, content)` pairs that the model receives between the first and the last user message.
        """
        self.set_model_replies(Reply("refund"), Reply("Fine."))
        with self.open_chat() as chat:
            assert chat.resume_stream().wait_until_finished()["status"] == "ready"
            state = chat.send_message("And now?").wait_until_finished()
        assert state["status"] == "ready"
        assert summarize_parts(state) == [*SEARCH_PARTS, ("text", "Fine.")]
        request_body = self.upstream.requests[-1].json
        vendor_rules.validate_request_body(providers.OpenAICompatible, request_body)
        assert "Refund it" in str(request_body)
        assert "And now?" in request_body["messages"][-1]["content"]
        return [(message["role"], message["content"]) for message in request_body["messages"][2:-1]]


@pytest.fixture
def support_app(serve, tmp_path, major_version):
    pending_replies = []
    upstream = serve(lambda request: pending_replies.pop(0))
    database_url = f"sqlite:///{tmp_path}/shop.db"
    with deploy_app(tmp_path, APP_SOURCE, upstream, options="--workers 4", DATABASE_URL=database_url) as (port, master):
        yield SupportApp(major_version, port, tmp_path, upstream, pending_replies)
        assert "Traceback" not in master.read_log()


def wait_until_stopped(chat):
    """Wait for the response in `chat` to finish, assert that `stopped` is set, and return its summarized parts."""
    state = chat.wait_until_finished()
    assert state["status"] == "ready"
    assert state["messages"][-1]["metadata"] == {"stopped": True, "usage": ANY}
    return summarize_parts(state)


def test_stop_request_before_first_token_stores_no_response(support_app):
    stall_during_search = ([Reply(Stall())], SEARCH_PARTS[:1])
    stall_before_first_token = ([Reply("refund"), Reply(Stall())], SEARCH_PARTS)
    for replies, expected_parts in (stall_during_search, stall_before_first_token):
        support_app.set_model_replies(*replies)
        with support_app.open_chat() as chat:
            stalled_request_number = len(support_app.upstream.requests) + len(replies)
            chat.send_message("Refund it")
            stalled_request = support_app.upstream.wait_for_request(stalled_request_number)
            assert support_app.stop_stream()
            assert stalled_request.client_left.wait(TEST_TIMEOUT)
            assert wait_until_stopped(chat) == expected_parts
    assert support_app.send_follow_up() == []
    assert not support_app.stop_stream()


def test_stop_request_during_tool_call_completes_tool_and_stores_result(support_app):
    block_file = support_app.directory / "refund_blocked"
    block_file.touch()
    support_app.set_model_replies(Reply("refund"), Reply("One moment.", support_app.refund_tool_call))
    with support_app.open_chat() as chat:
        chat.send_message("Refund it").wait_for_text("tool-refund_order")
        wait_until((support_app.directory / "refund_started").exists)
        assert support_app.stop_stream()
        block_file.unlink()
        assert wait_until_stopped(chat) == [
            *SEARCH_PARTS,
            ("text", "One moment."),
            ("tool-refund_order", "(Not shown.)"),
        ]
    assert support_app.query_order_status() == "refunded"
    assert support_app.send_follow_up()[:2] == [("assistant", "One moment."), ("tool", "Refunded.")]


def test_stop_request_after_mid_stream_reload_stores_partial_response(support_app):
    resume_event = threading.Event()
    support_app.set_model_replies(
        Reply("refund"), Reply(support_app.refund_tool_call), Reply("It is", Wait(resume_event), " done", Stall())
    )
    with support_app.open_chat() as chat:
        chat.send_message("Refund it").wait_for_text("It is")
    for _ in range(4):
        # A client without the session cookie is another user, whose chat with the same id is a separate chat.
        assert not support_app.stop_stream(SSEClient(support_app.http_client.port))
    for _ in range(3):
        with support_app.open_chat() as chat:
            state = chat.resume_stream().wait_for_text("It is")
            assert [message["role"] for message in state["messages"]] == ["user", "assistant"]
    with support_app.open_chat() as chat:
        resume_event.set()
        chat.resume_stream().wait_for_text("It is done")
        assert support_app.stop_stream()
        assert wait_until_stopped(chat) == [
            *SEARCH_PARTS,
            ("tool-refund_order", "(Not shown.)"),
            ("text", "It is done"),
        ]
    assert [message["metadata"]["incomplete"] for message in support_app.fetch_stored_messages()] == [None, True]
    assert support_app.send_follow_up() == [("assistant", None), ("tool", "Refunded."), ("assistant", "It is done")]


@pytest.mark.parametrize("finishes_before_resume", [False, True])
def test_page_script_loaded_mid_stream_shows_complete_response(support_app, finishes_before_resume):
    resume_event = threading.Event()
    support_app.set_model_replies(Reply("refund"), Reply("It is", Wait(resume_event), " done"))
    with support_app.open_chat() as first_chat:
        first_chat.send_message("Refund it").wait_for_text("It is")
        with open_use_chat(
            support_app.major_version,
            support_app.api_url,
            headers=support_app.http_client.cookie,
            page_script=PAGE_SCRIPT,
        ) as second_chat:
            second_chat.wait_for_text("Refund it")
            if finishes_before_resume:
                resume_event.set()
                first_chat.wait_until_finished()
                second_chat.resume_stream()
            else:
                second_chat.resume_stream().wait_for_text("It is")
                resume_event.set()
            assert len(second_chat.wait_for_text("It is done")["messages"]) == 2


def test_support_app_with_concurrent_posts_to_same_chat_starts_one_stream(support_app):
    barrier = threading.Barrier(4)

    def post_message(chat_id):
        barrier.wait(TEST_TIMEOUT)
        body = {"id": chat_id, "messages": [{"role": "user", "parts": [{"type": "text", "text": "a"}]}]}
        with support_app.http_client.send_request("POST", "/api/chat", body) as response:
            return response.status

    support_app.set_model_replies(*[Reply(Stall())] * 40)
    with ThreadPoolExecutor(4) as pool:
        for chat_id in map(str, range(10)):
            assert sorted(pool.map(post_message, [chat_id] * 4)) == [200, 409, 409, 409]
            assert support_app.http_client.post_json(f"/api/chat/{chat_id}/stop")[1]["stopped"]


def test_support_app_with_invalid_post_returns_400_and_stores_no_message(support_app):
    text_part = {"type": "text", "text": "a"}
    image_part = {"type": "file", "mediaType": "image/png", "url": "data:,"}
    invalid_bodies = [
        {},
        {"messages": [{"role": "user", "parts": [image_part]}]},
        {"messages": [{"role": "assistant", "parts": [text_part]}]},
        {"messages": [{"role": "user", "parts": [text_part]}], "trigger": "regenerate-message"},
    ]
    for body in invalid_bodies:
        status, _ = support_app.http_client.post_json("/api/chat", {"id": "chat-1", **body})
        assert status == 400, body
    assert support_app.fetch_stored_messages() == []
