"""Tests of calls that an application makes while the uWSGI master process loads it, before the fork."""

import json

import pytest

from sse_chat.testing import Pause, Reply, Stall

from ..support.browser import SSEClient, join_content
from ..support.calls import TEST_TIMEOUT
from ..support.programs import linux_only
from ..support.web_servers import SERVERS, deploy_app, load_documented_app

pytestmark = linux_only
APP_PREFIX = (
    load_documented_app("flask")
    + """
import threading
import uwsgi
import sse_chat

inherited_thread_names = []

def record_inherited_threads():
    inherited_thread_names.extend(thread.name for thread in threading.enumerate())

uwsgi.post_fork_hook = record_inherited_threads

@app.post("/threads")
def list_inherited_threads():
    return inherited_thread_names

@app.post("/find")
def find_startup_stream():
    return {"id": hub.find("startup")}

"""
)
STARTUP_CALLS = {
    "chat": "client.chat('hi')",
    "stream": "list(client.stream('hi'))",
    "unawaited stream_chat": "handle = client.stream_chat('slow')",
    "map": "list(client.map(['hi'] * 4))",
    "unexhausted map": """
results = client.map(["hi"])
next(results)
""",
    "chat on application thread": """
chat_thread = threading.Thread(target=client.chat, args=["hi"])
chat_thread.start()
chat_thread.join()
""",
    "hedged request with DNS lookup": """
localhost_url = os.environ["BASE_URL"].replace("127.0.0.1", "localhost")
localhost_provider = providers.OpenAICompatible("n", base_url=localhost_url)
sse_chat.Router([client, localhost_provider], hedge=0.05).chat("slow")
""",
    "workflow": "list(sse_chat.Workflow(lambda run, messages: run.answer(client, messages)).stream('hi'))",
    "hub": """
finished_event = threading.Event()
hub.start(client, "hi", key="startup", on_end=lambda *arguments: finished_event.set())
finished_event.wait()
""",
}


def assert_worker_is_healthy(port, master):
    http_client = SSEClient(port)
    assert http_client.post_json("/threads") == (200, ["MainThread"])
    assert http_client.post_json("/find") == (200, {"id": None})
    with http_client.send_request("POST", "/ask", {"prompt": "hi"}) as response:
        assert join_content(response.events) == "ab"
    master.terminate()
    assert master.wait(TEST_TIMEOUT) == 0


def build_reply(request):
    delay_seconds = 0.3 if "slow" in json.dumps(request.json) else 0
    return Reply(Pause(delay_seconds), "a", "b")


@pytest.mark.parametrize("call_name", STARTUP_CALLS)
def test_startup_call_in_master_leaves_no_thread_at_fork(serve, tmp_path, call_name):
    with deploy_app(tmp_path, APP_PREFIX + STARTUP_CALLS[call_name], serve(build_reply), "uwsgi") as (port, master):
        assert_worker_is_healthy(port, master)


@pytest.mark.parametrize(
    "loader_options", ["--module app:create_app()", "--wsgi-file app.py --callable app", "--mount /=app:app"]
)
def test_startup_call_with_other_loader_leaves_no_thread_at_fork(serve, tmp_path, monkeypatch, loader_options):
    monkeypatch.setitem(SERVERS, "uwsgi", SERVERS["uwsgi"].replace("--module app:app", loader_options))
    source = f"""{APP_PREFIX}
client.chat("hi")

def create_app():
    list(client.stream("hi"))
    return app
"""
    with deploy_app(tmp_path, source, serve(build_reply), "uwsgi") as (port, master):
        assert_worker_is_healthy(port, master)


def test_startup_call_with_redis_leaves_no_thread_at_fork(serve, tmp_path, redis_server):
    source = f"""{APP_PREFIX}
from sse_chat.redis import RedisLimit, RedisStore
hub = StreamHub(RedisStore("{redis_server.url}"))
limit = RedisLimit("{redis_server.url}", "startup", 2)
limited_provider = providers.OpenAICompatible("m", base_url=os.environ["BASE_URL"], max_concurrency=limit)
stream_id = hub.start(limited_provider, "hi")
list(hub.relay(stream_id))
"""
    with deploy_app(tmp_path, source, serve(build_reply), "uwsgi") as (port, master):
        assert_worker_is_healthy(port, master)


def test_startup_stream_with_stalled_response_is_cancelled_before_fork(serve, tmp_path):
    source = f"""{APP_PREFIX}
from sse_chat._concurrency import pre_fork
pre_fork.CALL_TIMEOUT = 0.1
stream = client.stream("stall")
next(stream)
"""
    with deploy_app(tmp_path, source, serve(Reply("a", Stall()), Reply("a", "b")), "uwsgi") as (port, master):
        assert_worker_is_healthy(port, master)
