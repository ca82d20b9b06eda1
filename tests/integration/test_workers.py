"""Tests of `MachineStore`, the default store, with several worker processes on one machine."""

import json
import os
import signal
import stat
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from sse_chat import UnknownStreamError
from sse_chat.testing import Reply, Stall, Wait
from sse_chat.wsgi import MachineStore, StreamHub

from ..support.browser import SSEClient, join_content, parse_events
from ..support.calls import TEST_TIMEOUT, capture_result, wait_until
from ..support.programs import posix_only
from ..support.web_servers import deploy_app, list_workers
from ..support.worker_app import WORKER_APP_SOURCE

pytestmark = posix_only
FORKING_WORKER_SCRIPT = """
import os, sys
from sse_chat import providers, wsgi
hub = wsgi.StreamHub(wsgi.MachineStore("app"))
print(hub.start(providers.OpenAICompatible("m", base_url=sys.argv[1]), "hi"), flush=True)
input()
if os.fork() != 0:
    print("forked", end="", flush=True)
sys.stdin.read()
os._exit(0)
"""


@pytest.fixture
def socket_root(monkeypatch):
    """Yield an empty directory in which MachineStore creates the socket directories of this process.

    `monkeypatch` sets `tempfile.tempdir` to that directory.
    """
    with tempfile.TemporaryDirectory() as directory:
        monkeypatch.setattr(tempfile, "tempdir", directory)
        yield Path(directory)


def start_stream(client):
    """Start a stream with `client`, and return its URL path and the worker process that produces it."""
    with client.send_request("POST", "/streams", {"prompt": "hi"}) as response:
        path = "/streams/" + json.loads(response.read())["id"]
        return path, psutil.Process(int(response.getheader("X-Pid")))


def open_relay_on_other_worker(exit_stack, excluded_worker, client, path):
    """Request `path` with `client` until a worker other than `excluded_worker` responds, and return that response.

    The response stays open until `exit_stack` is closed.
    """
    while True:
        with ExitStack() as attempt_stack:
            response = attempt_stack.enter_context(client.send_request("GET", path))
            if response.getheader("X-Pid") != str(excluded_worker.pid):
                exit_stack.push(attempt_stack.pop_all())
                return response


def list_socket_directories(master):
    return sorted(Path(master.temporary_directory).glob("sse-chat-*"))


@pytest.mark.parametrize(
    ("server", "options"),
    [
        ("sync", "--workers 4"),
        ("gthread", "--workers 4"),
        ("gevent with preload", "--workers 4"),
        ("uwsgi", "--processes 4"),
        ("uwsgi", "--processes 4 --lazy-apps"),
        ("sync", "--workers 4 --env REDIS_URL={redis}"),
    ],
)
def test_hub_with_multiple_workers_relays_resumes_and_cancels_stream_on_any_worker(
    serve, tmp_path, request, server, options
):
    if "redis" in options:
        options = options.format(redis=request.getfixturevalue("redis_server").url)
    upstream = serve(Reply("a", "b", Stall()))
    cross_worker_relay_count = 0
    with deploy_app(tmp_path, WORKER_APP_SOURCE, upstream, server, options) as (port, _):
        client = SSEClient(port)
        while cross_worker_relay_count < 10:
            path, producing_worker = start_stream(client)
            with client.send_request("GET", path) as response:
                first_event = next(response.events)
            with client.send_request("GET", path, headers={"Last-Event-ID": first_event.id}) as response:
                assert join_content([first_event, next(response.events)]) == "ab"
                assert SSEClient(port).post_json(f"{path}/stop")[0] == 404
                assert client.post_json(f"{path}/stop") == (200, {"stopped": True})
                assert [event.event for event in response.events] == ["cancelled"]
                if response.getheader("X-Pid") != str(producing_worker.pid):
                    cross_worker_relay_count += 1
    assert all(upstream_request.client_left.wait(TEST_TIMEOUT) for upstream_request in upstream.requests)


def test_machine_store_after_worker_is_killed_relays_error_and_removes_socket_directory(serve, tmp_path):
    upstream = serve(Reply("private", Stall()))
    with (
        deploy_app(tmp_path, WORKER_APP_SOURCE, upstream, options="--workers 3") as (port, master),
        ExitStack() as exit_stack,
    ):
        client = SSEClient(port)
        path, worker = start_stream(client)
        response = open_relay_on_other_worker(exit_stack, worker, client, path)
        assert join_content([next(response.events)]) == "private"
        (socket_directory,) = list_socket_directories(master)
        assert stat.S_IMODE(socket_directory.stat().st_mode) == 0o700
        assert [entry.is_socket() for entry in socket_directory.iterdir()] == [True]

        worker.kill()
        (terminal_event,) = response.events
        assert terminal_event.event == "error"
        assert json.loads(terminal_event.data) == {"kind": "NetworkError"}
        with client.send_request("GET", path, headers={"Last-Event-ID": terminal_event.id}) as response:
            assert response.status == 204
        wait_until(lambda: worker not in list_workers(master))
        assert client.post_json(f"{path}/stop")[0] == 404
        assert list_socket_directories(master) == []


@pytest.mark.parametrize("server", ["sync", "gthread"])
def test_new_worker_during_reload_relays_and_cancels_streams_of_draining_worker(serve, tmp_path, server):
    resume_event = threading.Event()
    upstream = serve(Reply("a", Wait(resume_event), "b"), Reply(Stall()))
    with deploy_app(tmp_path, WORKER_APP_SOURCE, upstream, server) as (port, master), ExitStack() as exit_stack:
        client = SSEClient(port)
        path, old_worker = start_stream(client)
        upstream.wait_for_request()
        stalled_path, _ = start_stream(client)
        old_worker_response = exit_stack.enter_context(client.send_request("GET", path))
        master.send_signal(signal.SIGHUP)
        new_worker_response = open_relay_on_other_worker(exit_stack, old_worker, client, path)
        assert client.post_json(f"{stalled_path}/stop") == (200, {"stopped": True})
        resume_event.set()
        for response in (old_worker_response, new_worker_response):
            events = list(response.events)
            assert join_content(events) == "ab"
            assert events[-1].event == "done"
        wait_until(lambda: old_worker not in list_workers(master))
        assert len(list_socket_directories(master)) == 1  # the standby process stores the finished streams


def test_servers_with_same_source_do_not_share_streams(serve, tmp_path):
    upstream = serve(Reply(Stall()))
    with (
        deploy_app(tmp_path, WORKER_APP_SOURCE, upstream) as (port, master),
        deploy_app(tmp_path, WORKER_APP_SOURCE, upstream, TMPDIR=master.temporary_directory) as (other_port, _),
    ):
        client = SSEClient(port)
        path = client.start_stream()
        client.port = other_port
        assert client.post_json(f"{path}/stop")[0] == 404
        client.port = port
        assert client.post_json(f"{path}/stop")[0] == 200


def test_default_hubs_in_same_process_do_not_share_streams(serve):
    other_hub = StreamHub()
    stream_id = StreamHub().start(serve().provider(), "hi")
    with pytest.raises(UnknownStreamError):
        other_hub.relay(stream_id)


def test_machine_store_with_invalid_socket_directory_is_unreachable_until_directory_is_recreated(serve, socket_root):
    local_hub = StreamHub(MachineStore("app"))
    remote_hub = StreamHub(MachineStore("app"))
    stream_id = local_hub.start(serve("a").provider(), "hi")
    (socket_directory,) = socket_root.iterdir()
    socket_directory.chmod(0o755)
    with pytest.raises(UnknownStreamError):
        remote_hub.relay(stream_id)

    socket_directory.rename(socket_root / "removed")
    wait_until((socket_directory / "socket").exists)
    assert parse_events(remote_hub.relay(stream_id))[-1][0] == "done"


def test_concurrent_relays_of_unknown_stream_all_raise_unknown_stream_error(serve, socket_root):
    local_hub = StreamHub(MachineStore("app"))
    remote_hub = StreamHub(MachineStore("app"))
    unknown_id = local_hub.start(serve("a").provider(), "hi")[:-4] + "0000"

    def get_relay_error_class(_request_index):
        _, error = capture_result(lambda: remote_hub.relay(unknown_id))
        return type(error)

    with ThreadPoolExecutor(6) as pool:
        assert set(pool.map(get_relay_error_class, range(300))) == {UnknownStreamError}


def test_hub_without_temporary_directory_relays_locally_and_logs_warning(serve, socket_root, caplog):
    tempfile.tempdir = str(socket_root / "missing")
    hub = StreamHub()
    stream_id = hub.start(serve("a").provider(), "hi")
    assert parse_events(hub.relay(stream_id))[-1][0] == "done"
    assert "TMPDIR" in caplog.text


def test_relay_from_killed_worker_with_forked_child_sends_error(serve, socket_root):
    command = [sys.executable, "-W", "ignore", "-c", FORKING_WORKER_SCRIPT, serve(Reply(Stall())).url]
    environment = {**os.environ, "TMPDIR": str(socket_root)}
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as worker:
        stream_id = worker.stdout.readline().decode().strip()
        relay = StreamHub(MachineStore("app")).relay(stream_id)
        worker.stdin.write(b"\n")
        assert worker.stdout.read(6) == b"forked"
        worker.kill()
        assert parse_events(relay) == [("error", {"kind": "NetworkError"})]


def test_relay_with_event_spanning_multiple_socket_reads_delivers_complete_event(serve, socket_root):
    local_hub = StreamHub(MachineStore("app"))
    remote_hub = StreamHub(MachineStore("app"))
    text = "x" * 300_000
    events = parse_events(remote_hub.relay(local_hub.start(serve(text).provider(), "hi")))
    assert [(name, payload.get("text") == text) for name, payload in events] == [("content", True), ("done", False)]
