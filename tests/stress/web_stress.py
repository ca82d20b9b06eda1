"""Stress test of gunicorn workers that are reloaded and killed: `python -m tests.stress.web_stress --calls 10000`."""

import argparse
import http.client
import json
import random
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from sse_chat.testing import FakeServer

from ..support.browser import SSEClient, join_content
from ..support.calls import wait_until
from ..support.web_servers import deploy_app, list_workers
from .fault_injector import TOOL_RESULT, FaultInjector, assert_valid_text
from .worker_faults import RequestRecord, WorkerFaultInjector, assert_no_logged_errors

CLIENT_THREAD_COUNT = 24
WORKER_COUNT = 3
TIMEOUT_SECONDS = 60
MAX_IDLE_DESCRIPTOR_COUNT = 13
MAX_IDLE_THREAD_COUNT = 2
TERMINAL_SSE_EVENT_TYPES = ("done", "cancelled", "error")
APP_SOURCE = """
import json
import os

from flask import Flask, request

from sse_chat import BreakerPolicy, ChatError, RateLimit, RetryPolicy, Router, Timeouts, ToolLoop, providers
from sse_chat.wsgi import RelayMiddleware, SSEResponse, StreamHub

app = Flask(__name__)
app.wsgi_app = RelayMiddleware(app.wsgi_app)
hub = StreamHub(retention=5)
provider_options = {
    "base_url": os.environ["BASE_URL"],
    "api_key": "k",
    "retry": RetryPolicy(backoff=0.002),
    "timeouts": Timeouts(first_token=0.5, idle=0.3),
    "rate_limit": RateLimit(40, per=0.2),
}
router = Router(
    [providers.OpenAICompatible("m", **provider_options), providers.Anthropic("m", **provider_options)],
    breaker=BreakerPolicy(cooldown=0.02),
    hedge=0.05,
    continue_on_cut=True,
)

def append_journal_entry(entry_type, call_id, text):
    with open("journal", "a") as journal:
        journal.write(json.dumps([entry_type, call_id, text]) + "\\n")

def record_tool_run(call_id: str):
    append_journal_entry("tool", call_id, None)
    return os.environ["TOOL_RESULT"]

clients = {"plain": router, "tools": ToolLoop(router, [record_tool_run])}

@app.post("/start/<client_name>/<call_id>")
def start_hub_stream(client_name, call_id):
    def record_final_result(result, error):
        append_journal_entry("end", call_id, result.content)

    return {"id": hub.start(clients[client_name], call_id, on_end=record_final_result)}

@app.get("/stream/<client_name>/<call_id>")
def relay_direct_stream(client_name, call_id):
    return SSEResponse(clients[client_name].stream(call_id))

@app.get("/watch/<stream_id>")
def relay_hub_stream(stream_id):
    return hub.relay(stream_id, last_event_id=request.headers.get("Last-Event-ID"))

@app.post("/cancel/<stream_id>")
def cancel_hub_stream(stream_id):
    return {"cancelled": hub.cancel(stream_id)}

@app.errorhandler(ChatError)
def handle_chat_error(error):
    return {"error": type(error).__name__}, 404

@app.after_request
def add_pid_header(response):
    response.headers["X-Pid"] = os.getpid()
    return response
"""


@dataclass
class CallTrace:
    """The requests that a client sent for one call, and the events that it received."""

    call_id: str
    requests: list = field(default_factory=list)
    events: list = field(default_factory=list)
    is_stream_unknown: bool = False  # whether the last request for the hub stream got status 404

    def record_request(self):
        """Append a RequestRecord with the current time to `requests`, and return it."""
        request = RequestRecord()
        self.requests.append(request)
        return request

    @property
    def terminal_event_type(self):
        """The type of the last event if it is a terminal event, and otherwise None."""
        if self.events and self.events[-1].event in TERMINAL_SSE_EVENT_TYPES:
            return self.events[-1].event
        return None


class LoadGenerator:
    """A client that makes calls to the application on `port`, and reloads or kills the workers of `master`."""

    def __init__(self, seed, port, master):
        self.seed = seed
        self.client = SSEClient(port)
        self.master = master
        self.worker_faults = WorkerFaultInjector(master)
        self.producer_pid_by_call_id = {}  # the worker that started each hub stream
        self.received_text_by_call_id = {}  # only for calls that ended with "done" or "cancelled"
        self.completed_tool_call_ids = set()  # the calls that had a "tool_call" event and ended with "done"

    def run_random_call(self, call_index):
        """Make call number `call_index` with pseudorandom options, verify its events, and return its final status.

        Once per CALLS_PER_WORKER_FAULT (120) calls, first reload the workers or kill one.
        """
        rng = random.Random(f"{self.seed}/{call_index}")
        call_id = f"call{call_index}"
        self.worker_faults.inject_scheduled_fault(call_index, rng)

        client_name = rng.choice(["plain", "tools"])
        trace = CallTrace(call_id)
        with suppress(OSError, http.client.HTTPException):
            if rng.random() < 0.3:
                self.read_events(f"/stream/{client_name}/{call_id}", trace)
            else:
                self.run_hub_call(client_name, trace, rng)

        event_types = [event.event for event in trace.events]
        terminal_type = trace.terminal_event_type
        text = join_content(trace.events)
        assert set(event_types[:-1]).isdisjoint(TERMINAL_SSE_EVENT_TYPES), (call_id, event_types)
        assert event_types.count("tool_call") <= 1, (call_id, event_types)
        assert_valid_text(call_id, text, is_complete=terminal_type == "done", allows_continuation=True)
        if terminal_type in ("done", "cancelled"):
            self.received_text_by_call_id[call_id] = text
        if terminal_type == "done" and "tool_call" in event_types:
            self.completed_tool_call_ids.add(call_id)
        if terminal_type:
            return terminal_type
        if trace.is_stream_unknown:
            return "unknown"
        # A stream may lack a terminal event only if the worker that handled its last request was killed.
        assert self.worker_faults.was_worker_killed(trace.requests[-1]), (call_id, event_types, trace.requests)
        return "interrupted"

    def run_hub_call(self, client_name, trace, rng):
        """Start a hub stream for `client_name`, and read it into `trace`.

        `rng` determines whether to reconnect and whether to cancel.
        """
        start_request = trace.record_request()
        with self.client.send_request("POST", f"/start/{client_name}/{trace.call_id}") as response:
            stream_id = json.loads(response.read())["id"]
            producer_pid = int(response.getheader("X-Pid"))
            start_request.worker_pid = producer_pid
            self.producer_pid_by_call_id[trace.call_id] = producer_pid
        if rng.random() < 0.4:
            self.read_events(f"/watch/{stream_id}", trace, max_event_count=rng.randrange(1, 4))
        if rng.random() < 0.2:
            trace.record_request()
            self.client.post_json(f"/cancel/{stream_id}")
        if trace.terminal_event_type:
            return
        status = self.read_events(f"/watch/{stream_id}", trace)
        if status == 404:
            # A finished stream is lost when its worker exits, which is the only valid reason for this status.
            wait_until(
                lambda: producer_pid not in [worker.pid for worker in list_workers(self.master)], TIMEOUT_SECONDS
            )
            trace.is_stream_unknown = True

    def read_events(self, path, trace, max_event_count=None):
        """GET `path`, append its events to `trace.events`, and return the status code, which must be 200 or 404.

        Resume after the last event in `trace`, and disconnect when `trace` has `max_event_count` events.
        """
        request = trace.record_request()
        headers = {"Last-Event-ID": trace.events[-1].id} if trace.events else {}
        with self.client.send_request("GET", path, headers=headers) as response:
            request.worker_pid = int(response.getheader("X-Pid"))
            assert response.status in (200, 404), (path, response.status)
            if response.status == 200:
                for event in response.events:
                    trace.events.append(event)
                    if len(trace.events) == max_event_count:
                        break
            return response.status

    def verify_journal(self, journal_path):
        """Assert that the journal at `journal_path` records each tool run and each `on_end` call once.

        Also assert that the text saved by `on_end` equals the text in `received_text_by_call_id`.
        """
        entries = [json.loads(line) for line in journal_path.read_text().splitlines()]
        entry_counts = Counter((entry_type, call_id) for entry_type, call_id, _ in entries)
        assert max(entry_counts.values()) == 1
        saved_text_by_call_id = {call_id: text for entry_type, call_id, text in entries if entry_type == "end"}
        for call_id, producer_pid in self.producer_pid_by_call_id.items():
            if producer_pid not in self.worker_faults.kill_time_by_pid:
                assert call_id in saved_text_by_call_id, f"on_end did not run for {call_id}"
        for call_id, received_text in self.received_text_by_call_id.items():
            if call_id in self.producer_pid_by_call_id:
                assert saved_text_by_call_id[call_id] == received_text
        for call_id in self.completed_tool_call_ids:
            assert ("tool", call_id) in entry_counts


def is_worker_idle(worker, upstream_port):
    """Return whether the thread count and the file descriptor count of `worker` are within the idle limits.

    The limits are MAX_IDLE_THREAD_COUNT (2) and MAX_IDLE_DESCRIPTOR_COUNT (13). Connections to `upstream_port` are not
    counted, because the connection pool retains them for 60 s.
    """
    descriptor_count = worker.num_fds()
    for connection in worker.net_connections():
        if connection.raddr and connection.raddr[1] == upstream_port:
            descriptor_count -= 1
    return descriptor_count <= MAX_IDLE_DESCRIPTOR_COUNT and worker.num_threads() <= MAX_IDLE_THREAD_COUNT


def is_server_idle(master, upstream_port):
    """Return whether `master` has WORKER_COUNT (3) workers, and `is_worker_idle` is true for each of them.

    Connections to `upstream_port` are not counted.
    """
    try:
        workers = list_workers(master)
        return len(workers) == WORKER_COUNT and all(is_worker_idle(worker, upstream_port) for worker in workers)
    except psutil.NoSuchProcess:
        return False


def run_stress_test(call_count, seed):
    """Make `call_count` calls to gunicorn, verify its journal and its log, and return a report dict.

    `seed` determines the pseudorandom options and faults.
    """
    server_options = f"--workers {WORKER_COUNT}"
    with (
        tempfile.TemporaryDirectory() as directory,
        FakeServer(FaultInjector(seed, intervals=(0, 0.01, 0.03)), record=False) as upstream,
        redirect_stdout(None),
        deploy_app(Path(directory), APP_SOURCE, upstream, options=server_options, TOOL_RESULT=TOOL_RESULT) as server,
    ):
        port, master = server
        load_generator = LoadGenerator(seed, port, master)
        with ThreadPoolExecutor(CLIENT_THREAD_COUNT) as client_pool:
            status_counts = Counter(client_pool.map(load_generator.run_random_call, range(call_count)))
        wait_until(lambda: is_server_idle(master, upstream.port), TIMEOUT_SECONDS)
        master.terminate()
        master.wait(TIMEOUT_SECONDS)
        load_generator.verify_journal(Path(directory, "journal"))
        assert_no_logged_errors(master)
    return {
        "calls": status_counts.total(),
        "final_statuses": dict(status_counts.most_common()),
        "killed": len(load_generator.worker_faults.kill_time_by_pid),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=1000)
    parser.add_argument("--seed", default="0")
    arguments = parser.parse_args()
    print(json.dumps(run_stress_test(arguments.calls, arguments.seed)))
