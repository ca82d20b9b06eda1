"""Tests of SIGTERM handling in a process whose server installs no signal handler."""

import json
import signal
import subprocess
import sys
import textwrap
import threading

import pytest

from sse_chat.testing import Pause, Reply, Stall, Wait

from ..support.browser import SSEClient, join_content
from ..support.calls import TEST_TIMEOUT, wait_until
from ..support.programs import posix_only, run_python
from ..support.web_servers import SERVERS, deploy_app, load_documented_app

pytestmark = posix_only
APP_SOURCE = (
    load_documented_app("flask")
    + """
def record_result(result, error):  # overrides the `on_end` callback of the documented application
    with open("saved", "a") as file:
        print(result.content, error.reason if error else None, file=file)
"""
)
SCRIPT_PREFIX = """
import os, signal, sys, threading, time
from sse_chat import providers, wsgi
client = providers.OpenAICompatible("m", base_url=sys.argv[1])
def print_result(result, error):
    print(result.content, error.reason if error else None, flush=True)
"""


def run_script(code, server, prefix=""):
    """Run `prefix`, `SCRIPT_PREFIX` and `code` in a subprocess that calls `server`. Return the exit code and stdout."""
    command = [sys.executable, "-c", prefix + SCRIPT_PREFIX + textwrap.dedent(code), server.url]
    process = subprocess.run(command, capture_output=True, text=True, timeout=TEST_TIMEOUT)
    return process.returncode, process.stdout.strip()


def wait_until_draining(client):
    """Poll `POST /streams` with `client` until the server responds with ClosedError."""
    wait_until(lambda: client.post_json("/streams", {"prompt": "probe"})[1].get("error") == "ClosedError")


def test_sigterm_handler_under_waitress_drains_responses_then_terminates_process(serve, tmp_path):
    resume_event = threading.Event()
    upstream = serve(Reply("a", Wait(resume_event), "b"))
    with deploy_app(tmp_path, APP_SOURCE, upstream, "waitress") as (port, process):
        client = SSEClient(port)
        with (
            client.send_request("GET", client.start_stream()) as hub_response,
            client.send_request("POST", "/ask", {"prompt": "hi"}) as direct_response,
        ):
            assert join_content([next(hub_response.events), next(direct_response.events)]) == "aa"
            process.terminate()
            wait_until_draining(client)
            resume_event.set()
            for response in (hub_response, direct_response):
                assert [event.event for event in response.events] == ["content", "done"]
        assert process.wait(TEST_TIMEOUT) == -signal.SIGTERM
    assert set((tmp_path / "saved").read_text().splitlines()) == {"ab None"}


def test_process_on_second_sigterm_skips_drain_and_runs_on_end(serve, tmp_path):
    with deploy_app(tmp_path, APP_SOURCE, serve(Reply("a", Stall())), "waitress") as (port, process):
        client = SSEClient(port)
        with client.send_request("GET", client.start_stream()) as response:
            next(response.events)
            process.terminate()
            wait_until_draining(client)
            process.terminate()
            assert [json.loads(event.data)["reason"] for event in response.events] == ["shutdown"]
        assert process.wait(TEST_TIMEOUT) == -signal.SIGTERM
    assert "a shutdown" in (tmp_path / "saved").read_text()


def test_sigterm_handler_with_response_on_main_thread_drains_response(serve, tmp_path, monkeypatch):
    monkeypatch.setitem(SERVERS, "waitress", "app.py {port}")
    source = f"""{APP_SOURCE}
import sys, wsgiref.simple_server
wsgiref.simple_server.make_server("127.0.0.1", int(sys.argv[1]), app).serve_forever()
"""
    with deploy_app(tmp_path, source, serve(Reply("a", Pause(1), "b")), "waitress") as (port, process):
        with SSEClient(port).send_request("POST", "/ask", {"prompt": "hi"}) as response:
            next(response.events)
            process.terminate()
            assert [event.event for event in response.events] == ["content", "done"]
        assert process.wait(TEST_TIMEOUT) == -signal.SIGTERM


@pytest.mark.parametrize("prefix", ["", "from gevent import monkey; monkey.patch_all()"], ids=["threads", "gevent"])
def test_sigterm_handler_without_wsgi_server_runs_on_end(serve, prefix):
    code = """
        wsgi.StreamHub().start(client, "hi", on_end=print_result)
        threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGTERM]).start()
        time.sleep(600)
    """
    assert run_script(code, serve(Reply(Pause(0.5), "a")), prefix) == (-signal.SIGTERM, "a None")


def test_hub_created_on_non_main_thread_installs_sigterm_handler(serve):
    code = """
        thread = threading.Thread(target=lambda: wsgi.StreamHub().start(client, "hi", on_end=print_result))
        thread.start()
        thread.join()
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(600)
    """
    assert run_script(code, serve(Reply(Pause(0.5), "a"))) == (-signal.SIGTERM, "a None")


def test_forked_child_on_sigterm_terminates_without_draining_parent_streams(serve):
    code = """
        hub = wsgi.StreamHub()
        hub.start(client, "hi", on_end=print_result)
        exit_codes = set()
        for _ in range(20):
            child_pid = os.fork()
            if child_pid == 0:
                while True:
                    time.sleep(0.05)
            os.kill(child_pid, signal.SIGTERM)
            exit_codes.add(os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1]))
        assert exit_codes == {-signal.SIGTERM}
        assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])
    """
    assert run_script(code, serve(Reply(Pause(0.5), "a"))) == (0, "a None")


@pytest.mark.parametrize(
    "handler_setup_code",
    [
        "signal.signal(signal.SIGTERM, lambda *arguments: None)",
        "signal.signal(signal.SIGTERM, signal.SIG_IGN)",
        "faulthandler.register(signal.SIGTERM, open(os.devnull, 'w'))",
    ],
    ids=["python", "ignored", "native"],
)
def test_hub_and_middleware_with_existing_sigterm_handler_do_not_replace_handler(handler_setup_code):
    code = f"""
        import faulthandler, os, signal
        from sse_chat import wsgi
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
        {handler_setup_code}
        wsgi.StreamHub()
        wsgi.RelayMiddleware(print)
        signal.raise_signal(signal.SIGTERM)
        print("running")
    """
    assert run_python(code) == "running"
