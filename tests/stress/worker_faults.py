"""The reloads and kills of gunicorn workers in the web stress tests, and the check of the server's log."""

import math
import re
import signal
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

from ..support.web_servers import list_workers

CALLS_PER_WORKER_FAULT = 120
KILL_TIME_TOLERANCE_SECONDS = 0.2


@dataclass
class RequestRecord:
    """The start time and worker of one HTTP request. `worker_pid` is None until the X-Pid response header is read."""

    start_time: float = field(default_factory=time.monotonic)
    worker_pid: int | None = None


class WorkerFaultInjector:
    """An object that reloads or kills the workers of the gunicorn process `master`."""

    def __init__(self, master):
        self.master = master
        self.kill_time_by_pid = {}
        self._lock = threading.Lock()  # serializes the faults

    def inject_scheduled_fault(self, call_index, rng):
        """For one `call_index` in CALLS_PER_WORKER_FAULT (120), alternately reload the workers or kill one."""
        fault_index, offset = divmod(call_index, CALLS_PER_WORKER_FAULT)
        if offset == CALLS_PER_WORKER_FAULT // 2:
            if fault_index % 2 == 0:
                self.reload_workers()
            else:
                self.kill_random_worker(rng)

    def reload_workers(self):
        """Send SIGHUP to the gunicorn master, which gracefully replaces all workers."""
        with self._lock:
            self.master.send_signal(signal.SIGHUP)

    def kill_random_worker(self, rng):
        """Send SIGKILL to a worker that `rng` selects, and record the time in `kill_time_by_pid`."""
        with self._lock, suppress(psutil.NoSuchProcess):
            worker = rng.choice(list_workers(self.master))
            # Another thread can observe the disconnect before `kill()` returns, so add the entry first.
            self.kill_time_by_pid[worker.pid] = math.inf
            try:
                worker.kill()
            finally:
                self.kill_time_by_pid[worker.pid] = time.monotonic()

    def was_worker_killed(self, request):
        """Return whether the worker that handled `request` was killed.

        If `request` received no response, its worker is unknown, so return whether any worker was killed after it
        started.
        """
        if request.worker_pid is not None:
            return request.worker_pid in self.kill_time_by_pid
        kill_times = self.kill_time_by_pid.copy().values()
        return any(kill_time > request.start_time - KILL_TIME_TOLERANCE_SECONDS for kill_time in kill_times)


def assert_no_logged_errors(master):
    """Assert that the log of the gunicorn process `master` has no traceback and no abandoned call."""
    # Tracebacks and abandoned calls are errors. An abandoned relay is not: it occurs if another worker requests
    # a finished stream just as the worker that holds the stream exits.
    logged_errors = re.findall(r".*\n(?:Traceback.*\n(?: .*\n)+.*|.*abandoned \d+ calls.*)", master.read_log())
    assert not logged_errors, "\n".join(logged_errors)
