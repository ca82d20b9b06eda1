"""Tests of relays that occupy the only thread of a gunicorn sync worker for longer than `--timeout`."""

from concurrent.futures import ThreadPoolExecutor

from sse_chat.testing import Pause, Reply, Stall

from ..support.browser import SSEClient, join_content
from ..support.calls import wait_until
from ..support.programs import posix_only
from ..support.web_servers import deploy_app

pytestmark = posix_only
APP_SOURCE = """
import os, threading
from sse_chat import providers
from sse_chat.wsgi import RelayMiddleware, SSEResponse, StreamHub

client = providers.create(os.environ["MODEL"], base_url=os.environ["BASE_URL"])
hub = StreamHub(heartbeat=600)

def relay_stream(environ, start_response):
    return SSEResponse(client.stream("hi"), 600)(environ, start_response)

def relay_hub_stream(environ, start_response):
    return hub.relay(hub.start(client, "hi"))(environ, start_response)

def wait_for_result(environ, start_response):
    stream = client.stream("hi")
    yield from SSEResponse(stream, 600)(environ, start_response)
    stream.result()

def append_comment(environ, start_response):
    yield from relay_stream(environ, start_response)
    yield b": appended\\n\\n"

def block_forever(environ, start_response):
    start_response("200 OK", [])
    yield b"blocking"
    threading.Event().wait()

ROUTES = {
    "/direct": relay_stream,
    "/hub": relay_hub_stream,
    "/result": RelayMiddleware(wait_for_result),
    "/append": RelayMiddleware(append_comment),
    "/detached": RelayMiddleware(relay_stream),
    "/block": block_forever,
}

def app(environ, start_response):
    return ROUTES[environ["PATH_INFO"]](environ, start_response)
"""


def test_relay_longer_than_worker_timeout_completes(serve, tmp_path):
    paths = ["/direct", "/hub", "/result", "/append"]
    upstream = serve(Reply("a", Pause(4), "b"))
    options = f"--preload --timeout 2 --workers {len(paths)}"
    with deploy_app(tmp_path, APP_SOURCE, upstream, options=options) as (port, master):

        def read_events(path):
            with SSEClient(port).send_request("GET", path) as response:
                return list(response.events)

        with ThreadPoolExecutor(len(paths)) as pool:
            for events in pool.map(read_events, paths):
                assert join_content(events) == "ab"
                assert events[-1].event == "done"
        assert "WORKER TIMEOUT" not in master.read_log()


def test_worker_timeout_with_detached_relay_remains_enabled(serve, tmp_path):
    with (
        deploy_app(tmp_path, APP_SOURCE, serve(Reply(Stall())), options="--preload --timeout 1") as (port, master),
        SSEClient(port).send_request("GET", "/detached"),
        SSEClient(port).send_request("GET", "/block"),
    ):
        wait_until(lambda: "WORKER TIMEOUT" in master.read_log())
