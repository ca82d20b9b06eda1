"""Tests of the transfer of finished streams by `MachineStore`, across worker restarts and listener failures."""

import signal
import socket
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from sse_chat import UnknownStreamError, sse
from sse_chat.testing import Reply, Stall
from sse_chat.wsgi import MachineStore, StreamHub

from ..support.browser import SSEClient, join_content, parse_events
from ..support.calls import TEST_TIMEOUT, capture_result, wait_until
from ..support.programs import posix_only, run_python
from ..support.web_servers import deploy_app, list_workers
from ..support.worker_app import WORKER_APP_SOURCE

pytestmark = posix_only
EXITING_WORKER_SCRIPT = """
import sys
from sse_chat import providers, wsgi
hub = wsgi.StreamHub(wsgi.MachineStore("app"), retention=float(sys.argv[2]))
print(hub.start(providers.OpenAICompatible("m", base_url=sys.argv[1]), "hi", owner="alice"), end="")
"""


@pytest.fixture
def socket_root(monkeypatch):
    with tempfile.TemporaryDirectory() as directory:
        monkeypatch.setattr(tempfile, "tempdir", directory)
        monkeypatch.setenv("TMPDIR", directory)
        yield Path(directory)


def find_standby_processes(master):
    processes = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            arguments = process.cmdline()
            if arguments[-1:] == [str(master.pid)] and "run_standby" in " ".join(arguments):
                processes.append(process)
    return processes


def read_stream_content(client, path):
    """Read the stream at `path` with `client`, assert that its terminal event is `done`, and return its content."""
    with client.send_request("GET", path) as response:
        assert response.status == 200
        events = list(response.events)
    assert events[-1].event == "done"
    return join_content(events)


@pytest.mark.parametrize(
    ("server", "options"),
    [("sync", ""), ("gthread", "--workers 2"), ("gevent", ""), ("sync", "--max-requests 2"), ("uwsgi", "")],
)
def test_finished_streams_after_repeated_restarts_remain_available(serve, tmp_path, server, options):
    with deploy_app(tmp_path, WORKER_APP_SOURCE, serve("a"), server, options) as (port, master):
        client = SSEClient(port)
        paths = []
        for _ in range(3):
            paths.append(client.start_stream())
            old_workers = set(list_workers(master))
            assert read_stream_content(client, paths[-1]) == "a"
            if server == "uwsgi":  # the master replaces a worker that exits
                next(iter(old_workers)).send_signal(signal.SIGHUP)
            elif "--max-requests" not in options:
                master.send_signal(signal.SIGHUP)
            wait_until(lambda old_workers=old_workers: old_workers.isdisjoint(list_workers(master)), 3 * TEST_TIMEOUT)
        assert [read_stream_content(client, path) for path in paths] == ["a"] * 3
        assert SSEClient(port).post_json(f"{paths[0]}/stop")[0] == 404
        assert client.post_json(f"{paths[0]}/stop") == (200, {"stopped": False})
        worker_count = 2 if "--workers" in options else 1
        assert 1 <= len(find_standby_processes(master)) <= worker_count
        master.terminate()
        master.wait(3 * TEST_TIMEOUT)
        wait_until(lambda: not find_standby_processes(master))
        assert list(Path(master.temporary_directory).glob("sse-chat-*")) == []


def test_worker_on_exit_transfers_stream_with_owner_and_expiry(serve, socket_root):
    receiving_hub = StreamHub(MachineStore("app"))
    receiving_hub.start(serve("own").provider(), "hi")
    stream_id = run_python(EXITING_WORKER_SCRIPT, serve("a").url, "3")
    for hub in (receiving_hub, StreamHub(MachineStore("app"))):
        assert join_content(sse.decode(hub.relay(stream_id, owner="alice"))) == "a"
        with pytest.raises(UnknownStreamError):
            hub.relay(stream_id, owner="bob")

    def is_stream_expired():
        _, error = capture_result(lambda: receiving_hub.cancel(stream_id, owner="alice"))
        return isinstance(error, UnknownStreamError)

    wait_until(is_stream_expired)


@pytest.mark.parametrize(
    "transfer_bytes",
    [b"id  60 2\ncontent {}\n", b"id  60 1\ndone {", b"id  60 -1\nend\n", b"\xff\n"],
    ids=["missing_event", "truncated_event", "negative_event_count", "invalid_utf8"],
)
def test_transfer_with_malformed_input_is_rejected(serve, socket_root, transfer_bytes):
    hub = StreamHub(MachineStore("app"))
    hub.start(serve("a").provider(), "hi")
    (socket_path,) = socket_root.glob("*/socket")
    with socket.socket(socket.AF_UNIX) as sock:
        sock.settimeout(TEST_TIMEOUT)
        sock.connect(str(socket_path))
        sock.sendall(b"adopt\n")
        assert sock.recv(16) == b"ready\n"
        sock.sendall(transfer_bytes)
        sock.shutdown(socket.SHUT_WR)
        assert sock.recv(16) == b"0\n"
    with pytest.raises(UnknownStreamError):
        hub.relay("id")


def test_machine_store_after_missing_temporary_directory_is_created_starts_listener(serve, socket_root):
    socket_root.rmdir()
    hub = StreamHub(MachineStore("app"))
    stream_id = hub.start(serve(Reply(Stall())).provider(), "hi")
    socket_root.mkdir()
    wait_until(lambda: list(socket_root.glob("*/socket")))
    other_hub = StreamHub(MachineStore("app"))
    assert other_hub.cancel(stream_id)
    assert parse_events(other_hub.relay(stream_id))[-1][0] == "cancelled"
