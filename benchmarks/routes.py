"""The measurement of single requests to the conversation routes, through Flask, Django and `sse-chat serve`."""

import statistics
import threading
import time
import timeit
import urllib.request
import uuid
from types import ModuleType

import orjson

from sse_chat import FunctionTool, ToolLoop
from sse_chat._cli.page_app import OWNER, PageApp
from sse_chat._cli.serve import _create_server
from sse_chat._types.size_limits import MIB
from sse_chat.conversations import ConversationService, MemoryConversationStore
from sse_chat.wsgi import RelayMiddleware

from .clients import ClientConfig
from .conversations import store_conversation
from .databases import DjangoDatabase, SQLAlchemyDatabase
from .scripted_model import build_image_url, start_scripted_model
from .tool_calls import read_report

_REQUEST_COUNT = 7
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def start_web_server(app):
    """Serve the WSGI application `app` on a thread, with the HTTP server of `sse-chat serve`, and return its origin."""
    server = _create_server(0)
    server.set_app(RelayMiddleware(app))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://127.0.0.1:{server.server_port}"


def _create_app(interface, provider, database_url):
    """Return the WSGI application of `interface` for `provider`, and its store, at `database_url` or in memory."""
    tool_loop = ToolLoop(provider, [FunctionTool(read_report, requires_approval=True)])
    if interface == "django":
        from django.core.wsgi import get_wsgi_application
        from django.urls import include, path

        urlconf = ModuleType("urls")
        store = DjangoDatabase(database_url, ROOT_URLCONF=urlconf, ALLOWED_HOSTS=["127.0.0.1"]).store
        from sse_chat.django import create_urlpatterns

        patterns = create_urlpatterns(ConversationService(tool_loop, store), get_owner=lambda _: OWNER)
        urlconf.urlpatterns = [path("api/chat", include(patterns))]
        return get_wsgi_application(), store
    store = SQLAlchemyDatabase(database_url).store if database_url else MemoryConversationStore()
    if interface == "serve":  # the command has no tools
        return PageApp(ConversationService(provider, store)), store
    from flask import Flask

    from sse_chat.flask import create_blueprint

    app = Flask(__name__)
    blueprint = create_blueprint(ConversationService(tool_loop, store), get_owner=lambda _: OWNER)
    app.register_blueprint(blueprint, url_prefix="/api/chat")
    return app, store


def _build_question(text, *file_parts):
    return {"id": uuid.uuid4().hex, "role": "user", "parts": [{"type": "text", "text": text}, *file_parts]}


def _measure_first_tokens(url, conversation_id, has_tools, attachment_count):
    """Add `attachment_count` images to the conversation, and return the median time to first token of each action."""

    def post_message(message, **fields):
        """Return the time at which each type of chunk first arrived, and the chunk, both by type."""
        times, chunks = {}, {}
        body = orjson.dumps({"id": conversation_id, "messages": [message], **fields})
        start_time = time.perf_counter()
        with _OPENER.open(urllib.request.Request(url, body, {"Content-Type": "application/json"})) as response:
            for line in response:
                if line.startswith(b"data: {"):
                    chunk = orjson.loads(line[6:])
                    times.setdefault(chunk["type"], time.perf_counter() - start_time)
                    chunks.setdefault(chunk["type"], chunk)
        return times, chunks

    image_part = {"type": "file", "mediaType": "image/png", "url": build_image_url(MIB)}
    for _ in range(attachment_count):
        assert "text-delta" in post_message(_build_question("Describe this.", image_part))[1]
    samples = {"question": [], "regeneration": [], "approval": []}
    for _ in range(_REQUEST_COUNT):
        question = _build_question("Hello")
        samples["question"].append(post_message(question)[0]["text-delta"])
        samples["regeneration"].append(post_message(question, trigger="regenerate-message")[0]["text-delta"])
        if has_tools:
            # This edit of the last question adds no messages to the branch.
            edit = _build_question("call read_report 10") | {"id": question["id"]}
            _, chunks = post_message(edit, messageId=question["id"])
            approval = {"id": chunks["tool-approval-request"]["approvalId"], "approved": True}
            parts = [{"state": "approval-responded", "approval": approval}]
            decision = {"id": chunks["start"]["messageId"], "role": "assistant", "parts": parts}
            samples["approval"].append(post_message(decision)[0]["text-delta"])
    return {action: statistics.median(durations) for action, durations in samples.items() if durations}


def measure_routes(origin, interface, database_url):
    """Return the median duration, in seconds, of each request to `interface`, with keys such as "question small".

    The store is the empty database at `database_url`, or in memory if that is None. `origin` is unused.
    """
    app, store = _create_app(interface, ClientConfig(start_scripted_model()).create_provider(), database_url)
    url = f"{start_web_server(app)}/api/chat"
    metrics = {}
    inputs = {"small": (10, 0), "large": (2000, 0), "attachments": (10, 10)}
    for label, (message_count, attachment_count) in inputs.items():
        conversation_id = store_conversation(store, message_count, OWNER)
        durations = _measure_first_tokens(url, conversation_id, interface != "serve", attachment_count)
        metrics |= {f"{action} {label}": duration for action, duration in durations.items()}
    conversation_count = len(inputs)
    for label, target_count in {"small": 10, "large": 10_000}.items():
        for _ in range(target_count - conversation_count):
            store_conversation(store, 2, OWNER)
        conversation_count = target_count
        assert len(orjson.loads(_OPENER.open(url).read())["conversations"]) == min(target_count, 50)
        durations = timeit.repeat(lambda: _OPENER.open(url).read(), number=1, repeat=_REQUEST_COUNT)
        metrics[f"list {label}"] = statistics.median(durations)
    return metrics
