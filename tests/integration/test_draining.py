"""Tests of the draining of running streams at process exit."""

import json
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack

import pytest

from sse_chat.testing import Pause, Reply, Stall, Wait

from ..support.browser import SSEClient, join_content
from ..support.calls import TEST_TIMEOUT, wait_until
from ..support.programs import posix_only, run_python
from ..support.web_servers import deploy_app, list_workers, load_documented_app

pytestmark = posix_only
APP_SOURCE = (
    load_documented_app("flask")
    + """
import threading, time
drain_timeout = float(os.environ.get("DRAIN", 20))
hub = StreamHub(drain=drain_timeout)
database_pool = threading.Semaphore(5)
app.view_functions["stream_response"] = lambda: SSEResponse(
    client.stream(request.json["prompt"]), drain=drain_timeout
)

def record_result(result, error):  # overrides the `on_end` callback of the documented application
    with database_pool, open("saved", "a") as file:
        time.sleep(0.1)
        print(result.content, error.reason if error else None, file=file)
"""
)
SCRIPT_PREFIX = """
import logging, os, signal, sys, time
from sse_chat import providers, wsgi
logging.basicConfig(stream=sys.stdout, format="%(message)s")
signal.signal(signal.SIGINT, signal.default_int_handler)
client = providers.OpenAICompatible("m", base_url=sys.argv[1])
def save_result(result, error):
    time.sleep(1)
    print(repr(result.content), error.reason if error else None, flush=True)
"""


def read_saved_results(app_directory):
    """Return the sorted lines that the application's `on_end` callback has written in `app_directory`."""
    path = app_directory / "saved"
    if not path.exists():
        return []
    return sorted(path.read_text().splitlines())


def summarize_response(response):
    """Read `response` to the end, and return its content, terminal event name and cancellation reason (or None)."""
    events = list(response.events)
    terminal_event = events[-1]
    return join_content(events), terminal_event.event, json.loads(terminal_event.data).get("reason")


@pytest.mark.parametrize(
    ("server", "exit_trigger"),
    [
        ("sync", "SIGTERM"),
        ("gthread", "SIGTERM"),
        ("gthread", "SIGHUP"),
        ("gevent", "SIGTERM"),
        ("sync", "--max-requests 45"),
        ("uwsgi", "SIGHUP"),
        ("uwsgi", "SIGTERM"),
    ],
)
def test_worker_on_exit_drains_streams_and_saves_all_results(serve, tmp_path, server, exit_trigger):
    uses_max_requests = exit_trigger.startswith("--max-requests")
    options = exit_trigger if uses_max_requests else ""
    resume_event = threading.Event()

    def build_reply(request):
        if "quick" in str(request.json):
            return Reply("a", Wait(resume_event), "b")
        return Reply("a", Stall(), "b")

    upstream = serve(build_reply)
    with (
        deploy_app(tmp_path, APP_SOURCE, upstream, server, options, DRAIN="2") as (port, master),
        ExitStack() as exit_stack,
    ):
        client = SSEClient(port)
        prompts = ["quick", "slow"]
        paths = [client.start_stream(prompt) for prompt in prompts * 20]
        (worker,) = list_workers(master)
        responses = [exit_stack.enter_context(client.send_request("GET", path)) for path in paths[:2]]
        responses += [
            exit_stack.enter_context(client.send_request("POST", "/ask", {"prompt": prompt})) for prompt in prompts
        ]
        upstream.wait_for_request(42)

        if uses_max_requests:
            client.post_json("/streams/0/stop")  # the 45th request
        else:
            master.send_signal(getattr(signal, exit_trigger))
        threading.Timer(0.5, resume_event.set).start()
        summaries = [summarize_response(response) for response in responses]
        assert summaries == [("ab", "done", None), ("a", "cancelled", "shutdown")] * 2
        wait_until(lambda: not worker.is_running())
        assert read_saved_results(tmp_path) == ["a shutdown"] * 20 + ["ab None"] * 20
        assert "abandoned" not in master.read_log()


def test_drain_with_blocking_relay_ends_within_graceful_timeout(serve, tmp_path):
    source = APP_SOURCE + "app.wsgi_app = app.wsgi_app.app"  # removes RelayMiddleware
    with deploy_app(tmp_path, source, serve(Reply("a", Stall())), "gthread", "--graceful-timeout 3") as (port, master):
        client = SSEClient(port)
        with client.send_request("GET", client.start_stream()) as response:
            next(response.events)
            master.terminate()
            assert [event.event for event in response.events] == ["cancelled"]
        assert master.wait(TEST_TIMEOUT) == 0
        assert read_saved_results(tmp_path) == ["a shutdown"]


def test_drain_exceeding_worker_timeout_completes_stream(serve, tmp_path):
    with deploy_app(tmp_path, APP_SOURCE, serve(Reply("a", Pause(4), "b")), options="--timeout 2") as (port, master):
        SSEClient(port).start_stream()
        master.send_signal(signal.SIGHUP)
        assert wait_until(lambda: read_saved_results(tmp_path)) == ["ab None"]


@pytest.mark.parametrize("server", ["sync", "gthread", "werkzeug"])
def test_server_on_sigint_skips_drain_and_saves_partial_result(serve, tmp_path, server):
    source = APP_SOURCE
    if server == "werkzeug":
        source = "import signal\nsignal.signal(signal.SIGINT, signal.default_int_handler)\n" + source
    with deploy_app(tmp_path, source, serve(Reply("a", Stall())), server) as (port, master):
        client = SSEClient(port)
        with client.send_request("GET", client.start_stream()) as response:
            next(response.events)
            master.send_signal(signal.SIGINT)
            master.wait(TEST_TIMEOUT)
        assert read_saved_results(tmp_path) == ["a shutdown"]


def test_worker_without_running_streams_exits_before_drain_timeout(serve, tmp_path):
    with deploy_app(tmp_path, APP_SOURCE, serve("a")) as (port, master):
        client = SSEClient(port)
        with client.send_request("GET", client.start_stream()) as response:
            assert join_content(response.events) == "a"
        master.terminate()
        assert master.wait(TEST_TIMEOUT) == 0


def test_interpreter_on_exit_drains_only_hub_streams(serve):
    script = f"""{SCRIPT_PREFIX}
client.stream_chat("other").add_done_callback(lambda handle: print(handle.cancelled(), flush=True))
wsgi.StreamHub().start(client, "hi", on_end=save_result)
"""
    assert run_python(script, serve(Reply("a", Pause(1), "b")).url) == "True\n'ab' None"


def test_stream_started_by_on_end_during_drain_completes(serve):
    script = f"""{SCRIPT_PREFIX}
def generate_title(result, error):
    return client.stream_chat("title", print)
wsgi.StreamHub().start(client, "hi", on_end=generate_title)
"""
    assert run_python(script, serve(Reply(Pause(0.3), "a"), Reply(Pause(1), "A title")).url) == "A title"


def test_drain_with_on_end_exceeding_timeout_logs_abandoned_call(serve):
    script = f"""{SCRIPT_PREFIX}
from sse_chat._concurrency import shutdown
shutdown.DEFAULT_DRAIN_TIMEOUT = 0
shutdown._TERMINAL_CALLBACK_TIMEOUT = 1
wsgi.StreamHub(drain=0).start(client, "hi", on_end=lambda result, error: time.sleep(600))
"""
    assert "abandoned 1 calls" in run_python(script, serve(Reply(Stall())).url)


@pytest.mark.parametrize("last_statement", ["time.sleep(600)", "pass"], ids=["before_drain", "during_drain"])
def test_script_on_sigint_cancels_stream_and_runs_on_end(serve, last_statement):
    script = f"""{SCRIPT_PREFIX}
wsgi.StreamHub().start(client, "hi", on_end=save_result)
{last_statement}
"""
    server = serve(Reply(Pause(0.5), Stall()))
    command = [sys.executable, "-c", script, server.url]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        assert not server.wait_for_request().client_left.wait(0.5)
        process.send_signal(signal.SIGINT)
        stdout, _ = process.communicate(timeout=TEST_TIMEOUT)
        assert stdout == "'' shutdown\n"
