"""An in-process client for the conversation routes, and a memory store with injectable faults."""

import json
from contextlib import contextmanager
from dataclasses import replace

import flask

from sse_chat import FunctionTool, ToolLoop
from sse_chat.conversations import ConversationService, MemoryConversationStore
from sse_chat.flask import create_blueprint
from sse_chat.testing import Reply, Tool
from sse_chat.wsgi import MemoryStore, StreamHub

from .web_servers import run_threaded_server

CHAT_ID = "chat-1"
REFUND_REPLY = Reply("Checking.", Tool("refund_order", {"order_id": 7}, id="call_7"))


class FaultyStore(MemoryConversationStore):
    """A store that calls `before_save(messages)` and `after_save(messages)`, which may raise or block."""

    def __init__(self):
        super().__init__()
        self.before_save = lambda messages: None
        self.after_save = lambda messages: None

    def save_conversation(self, conversation, messages):
        self.before_save(messages)
        is_saved = super().save_conversation(conversation, messages)
        self.after_save(messages)
        return is_saved

    def expire_lease(self, owner="alice"):
        conversation = self.get_conversation(owner, CHAT_ID)
        assert super().save_conversation(
            replace(conversation, version=conversation.version + 1, lease_expires_at=0), []
        )


def build_question(text, message_id=None):
    return {"id": message_id or text.split()[0], "role": "user", "parts": [{"type": "text", "text": text}]}


def parse_chunks(response):
    """Return the JSON chunks of the UI message stream in the Flask test `response`."""
    assert response.status_code == 200, response.text
    return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]


class ChatApp:
    """A Flask application for `client`, whose owner is the `X-User` header, with methods that send requests to it."""

    def __init__(self, client, **options):
        self.store = FaultyStore()
        self.service = ConversationService(client, self.store, StreamHub(MemoryStore()), **options)
        self._app = flask.Flask(__name__)
        blueprint = create_blueprint(self.service, lambda request: request.headers.get("X-User", "alice") or None)
        self._app.register_blueprint(blueprint, url_prefix="/api/chat")

    def send_request(self, method, path="", **options):
        return self._app.test_client().open(f"/api/chat{path}", method=method, **options)

    def post_message(self, message, headers=None, **fields):
        """Post `message` with the body `fields`, and return the response without reading its body."""
        return self.send_request("POST", json={"id": CHAT_ID, "messages": [message], **fields}, headers=headers)

    def ask_question(self, text, message_id=None, **fields):
        """Post the question `text`, and return the chunks of the complete response."""
        return parse_chunks(self.post_message(build_question(text, message_id), **fields))

    def post_decision(self, call_id, is_approved, **part_fields):
        part = {"state": "approval-responded", "approval": {"id": call_id, "approved": is_approved}, **part_fields}
        return self.post_message({"id": self.get_messages()[-1]["id"], "role": "assistant", "parts": [part]})

    def get_messages(self, **options):
        return self.send_request("GET", f"/{CHAT_ID}/messages", **options).json

    def get_status(self):
        return self.get_messages()[-1]["metadata"]["status"]

    def list_texts(self):
        """Return the text of each message of the current branch."""
        messages = self.get_messages()
        return ["".join(part["text"] for part in message["parts"] if part["type"] == "text") for message in messages]

    @contextmanager
    def run_server(self):
        """Serve the application on a loopback port, and yield the URL of its routes."""
        with run_threaded_server(self._app) as origin:
            yield f"{origin}/api/chat"


class Shop:
    """A conversation application with one tool, which records its calls and then runs `on_refund`."""

    def __init__(self, provider, requires_approval=False):
        self.refunded_ids = []
        self.on_refund = lambda: None
        self.app = ChatApp(ToolLoop(provider, [FunctionTool(self.refund_order, requires_approval=requires_approval)]))

    def refund_order(self, order_id: int):
        self.refunded_ids.append(order_id)
        self.on_refund()
        return "Refunded."

    def list_tool_states(self):
        return [part["state"] for part in self.app.get_messages()[-1]["parts"] if "toolCallId" in part]


def list_sent_texts(server):
    """Return the `content` of each message in the last request to the FakeServer `server`."""
    return [message["content"] for message in server.requests[-1].json["messages"]]
