"""Tests of the routes and the admin of `sse_chat.django`, on gunicorn with SQLite and PostgreSQL."""

import base64
import json
import re
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest
import requests

from sse_chat.testing import FakeServer, Reply, Stall, Tool, Wait

from ..support.calls import TEST_TIMEOUT, wait_until
from ..support.django_store import build_sqlite_settings
from ..support.postgres import postgres_server  # noqa: F401
from ..support.programs import ROOT, posix_only
from ..support.web_servers import deploy_app

pytestmark = posix_only

CONCURRENT_RUN_COUNT = 40
events_by_question = {}


class User(requests.Session):
    """An HTTP session for the server at `origin`, which sends the CSRF token if it has the cookie."""

    def __init__(self, origin):
        super().__init__()
        self.origin = origin

    def request(self, method, path, headers=None, **options):
        headers = {"X-CSRFToken": self.cookies.get("csrftoken"), **(headers or {})}
        return super().request(method, self.origin + path, headers=headers, timeout=TEST_TIMEOUT, **options)

    def post_question(self, text, conversation_id="c1", prefix="/api/chat", file_parts=(), **options):
        question = {"id": secrets.token_hex(4), "role": "user", "parts": [*file_parts, {"type": "text", "text": text}]}
        return self.post(prefix, json={"id": conversation_id, "messages": [question]}, **options)

    def get_answer(self, conversation_id="c1"):
        return self.get(f"/api/chat/{conversation_id}/messages").json()[-1]

    def approve_call(self):
        """Approve the call that ends the last message of the conversation "c1", and return the HTTP response."""
        answer = self.get_answer()
        answer["parts"][-1]["state"] = "approval-responded"
        answer["parts"][-1]["approval"]["approved"] = True
        return self.post("/api/chat", json={"id": "c1", "messageId": answer["id"], "messages": [answer]})


def build_reply(request):
    message = request.json["messages"][-1]
    text = str(message["content"])
    if message["role"] == "user" and text.startswith("create "):
        return Reply(Tool("create_user", {"name": text.removeprefix("create ")}))
    if text in events_by_question:
        return Reply("Hel", Wait(events_by_question[text]), "lo")
    return Reply("Hel", Stall()) if text == "stall" else Reply("Hello")


@pytest.fixture(scope="module")
def upstream():
    with FakeServer(build_reply) as server:
        yield server


@contextmanager
def deploy_project(directory, upstream, database_settings, **environment):
    """Run `django_project.py` on 2 workers with 2 threads each, and yield its origin."""
    source = (ROOT / "tests/support/django_project.py").read_text("utf-8")
    environment |= {"DJANGO_DATABASE": json.dumps(database_settings), "PYTHONPATH": str(ROOT)}
    with deploy_app(directory, source, upstream, "gthread", "--workers 2", **environment) as (port, _):
        yield f"http://127.0.0.1:{port}"


def create_database(server, name):
    """Create the database `name` on the PostgreSQL `server`, and return its entry of `DATABASES`."""
    with server.open_connection() as connection:
        connection.execute(f"CREATE DATABASE {name}")
    return {**server.django_settings, "NAME": name}


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def origin(request, tmp_path_factory, upstream):
    """Provide the origin of the project with RelayMiddleware, on each database."""
    directory = tmp_path_factory.mktemp("project")
    if request.param == "sqlite":
        database_settings = build_sqlite_settings(directory / "db.sqlite3")
    else:
        database_settings = create_database(request.getfixturevalue("postgres_server"), "relay")
    with deploy_project(directory, upstream, database_settings, USE_RELAY="1") as origin:
        yield origin


@pytest.fixture(scope="module")
def blocking_origin(tmp_path_factory, upstream, postgres_server):  # noqa: F811
    """Provide the origin of the project without RelayMiddleware, on the PostgreSQL database `blocking`."""
    database_settings = create_database(postgres_server, "blocking")
    with deploy_project(tmp_path_factory.mktemp("project"), upstream, database_settings) as origin:
        yield origin


def log_in_user(origin):
    user = User(origin)
    user.owner = user.get(f"/login/{secrets.token_hex(4)}").text
    return user


@pytest.fixture
def user(origin):
    with log_in_user(origin) as user:
        yield user


def read_until_text(response):
    """Read the stream `response` up to its first text delta, and return the iterator of the remaining lines."""
    lines = response.iter_lines(chunk_size=None)
    assert any(b"text-delta" in line for line in lines)
    return lines


@pytest.mark.parametrize("prefix", ["/api/chat", "/api/chat/", "/teams/blue/chat/"])
def test_routes_under_prefix_store_list_and_delete_conversation(user, prefix):
    response = user.post_question("Hi", prefix=prefix)
    assert response.headers["Content-Encoding"] == "identity"
    assert response.text.endswith("data: [DONE]\n\n")
    conversation_path = f"{prefix.rstrip('/')}/c1"
    assert user.get(f"{conversation_path}/messages").json()[-1]["parts"][-1]["text"] == "Hello"
    assert user.get(f"{prefix}/c1/stream").status_code == 204  # the URL that `useChat` builds
    assert [conversation["id"] for conversation in user.get(prefix).json()["conversations"]] == ["c1"]
    assert user.delete(conversation_path).status_code == 204
    assert user.get(prefix).json()["conversations"] == []


def test_prefix_without_slash_does_not_match_longer_segment(user):
    assert user.get("/api/chatbot").text == "chatbot"
    assert user.get("/api/chatc1/messages").status_code == 404


def test_default_owner_with_other_user_hides_conversation(user, origin):
    user.post_question("Hi")
    assert log_in_user(origin).get("/api/chat/c1/messages").json() == []
    assert len(User(origin).get("/header/c1/messages", headers={"X-Owner": user.owner}).json()) == 2


@pytest.mark.parametrize(("path", "expected_status"), [("/api/chat", 401), ("/header", 401), ("/name", 302)])
def test_anonymous_user_with_login_required_middleware_is_refused(origin, path, expected_status):
    assert User(origin).get(path, allow_redirects=False).status_code == expected_status


def test_unsafe_methods_without_csrf_token_get_403_until_get_sets_cookie(user, upstream):
    del user.cookies["csrftoken"]
    request_count = len(upstream.requests)
    assert user.post_question("Hi").status_code == 403
    assert "csrftoken" in user.get("/api/chat/c1/messages").cookies
    assert user.post_question("Hi", headers={"X-CSRFToken": None}).status_code == 403
    assert user.delete("/api/chat/c1", headers={"X-CSRFToken": None}).status_code == 403
    assert len(upstream.requests) == request_count
    assert user.post_question("Hi", headers={"Origin": user.origin}).status_code == 200


def test_running_response_with_atomic_requests_is_committed_and_can_be_stopped(user):
    with user.post_question("stall", stream=True) as response:
        lines = read_until_text(response)
        assert user.get_answer()["metadata"]["status"] == "running"
        assert user.head("/api/chat/c1/stream").status_code == 200
        assert user.post("/api/chat/c1/stop").json() == {"stopped": True}
        list(lines)
    assert user.get_answer()["metadata"]["status"] == "stopped"


def test_tool_with_approval_runs_only_after_decision(user):
    user.post_question(f"create user{user.owner}")
    assert user.get_answer()["metadata"]["status"] == "awaiting_approval"
    assert user.get(f"/users/user{user.owner}").text == "False"
    assert "Hello" in user.approve_call().text
    assert user.get_answer()["metadata"]["status"] == "complete"
    assert user.get(f"/users/user{user.owner}").text == "True"


def test_body_above_django_limit_is_limited_only_by_service(user):
    url = "data:image/png;base64," + base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(3_000_000)).decode()
    photo = {"type": "file", "mediaType": "image/png", "url": url}
    assert "Hello" in user.post_question("Describe it", file_parts=[photo]).text
    response = user.post("/api/chat", data=bytes(32 * 2**20 + 1), headers={"Content-Type": "application/json"})
    assert response.status_code == 413
    assert "32 MiB" in response.text


def test_concurrent_runs_above_thread_and_connection_limits_all_complete(user):
    question = secrets.token_hex(4)
    events_by_question[question] = threading.Event()
    conversation_ids = [f"c{index}" for index in range(CONCURRENT_RUN_COUNT)]
    with ExitStack() as stack, ThreadPoolExecutor(4) as pool:
        responses = pool.map(lambda name: user.post_question(question, name, stream=True), conversation_ids)
        streams = [read_until_text(stack.enter_context(response)) for response in responses]
        events_by_question[question].set()
        assert not any(b'"error"' in line for lines in streams for line in lines)
    assert {user.get_answer(name)["metadata"]["status"] for name in conversation_ids} == {"complete"}


def test_admin_shows_conversation_as_escaped_text(user):
    user.post_question(f"create <b>{user.owner}</b>")
    user.approve_call()
    list_page = user.get("/admin/sse_chat/conversation/", params={"q": user.owner}).text
    (detail_path,) = re.findall(rf'href="([^"]+/change/)[^"]*">create &lt;b&gt;{user.owner}&lt;', list_page)
    detail_page = user.get(detail_path).text
    assert "[tool call] create_user(" in detail_page
    assert re.search(r"Latest run:.*?\d{4}, (.*?[ap]\.m\.|noon|midnight)<", detail_page, re.DOTALL)
    assert f"[tool result] Created &lt;i&gt;&lt;b&gt;{user.owner}&lt;" in detail_page
    assert f"<b>{user.owner}" not in list_page + detail_page


@pytest.mark.parametrize("model_name", ["conversation", "runusage"])
def test_admin_with_superuser_allows_only_viewing(user, model_name):
    user.post_question("Hi")
    list_path = f"/admin/sse_chat/{model_name}/"
    list_page = user.get(list_path).text
    assert "delete_selected" not in list_page
    row_path = re.search(f"({list_path}[0-9a-f]+/)change/", list_page)[1]
    assert user.get(f"{row_path}change/").status_code == 200
    for path in (f"{list_path}add/", f"{row_path}change/", f"{row_path}delete/"):
        response = user.post(path, data={"post": "yes"})
        assert response.status_code == 403
        assert "CSRF" not in response.text


def test_stream_without_relay_holds_no_connection(blocking_origin, postgres_server):  # noqa: F811
    user = log_in_user(blocking_origin)
    query = "SELECT count(*) FROM pg_stat_activity WHERE datname = 'blocking'"
    user.post_question("create ada")
    events_by_question["Created <i>ada</i>"] = threading.Event()
    with ThreadPoolExecutor(1) as pool, postgres_server.open_connection() as connection:
        future = pool.submit(user.approve_call)
        try:
            with log_in_user(blocking_origin) as other_user:
                wait_until(lambda: other_user.get("/users/ada").text == "True")
            wait_until(lambda: connection.execute(query).fetchone() == (0,))
            assert not future.done()
        finally:
            events_by_question["Created <i>ada</i>"].set()
        assert future.result().status_code == 200
        wait_until(lambda: connection.execute(query).fetchone() == (0,))


def test_post_with_database_down_gets_503_without_model_call(blocking_origin, postgres_server, upstream):  # noqa: F811
    user = log_in_user(blocking_origin)
    request_count = len(upstream.requests)
    with postgres_server.open_connection() as connection:
        connection.execute("ALTER DATABASE blocking ALLOW_CONNECTIONS false")
        try:
            session_response = user.post_question("Hi")
            store_response = user.post_question("Hi", prefix="/header", headers={"X-Owner": "ada"})
        finally:
            connection.execute("ALTER DATABASE blocking ALLOW_CONNECTIONS true")
    for response in (session_response, store_response):
        assert response.status_code == 503
        assert "database" in response.text
    assert len(upstream.requests) == request_count
    assert user.post_question("Hi").status_code == 200
