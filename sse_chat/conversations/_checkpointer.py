"""The thread that writes the partial text of all runs in one process, and renews their leases."""

import time

from .._concurrency.app_scope import close_thread_connections
from .._concurrency.background_loop import BackgroundLoop
from .._concurrency.log import call_and_log_errors
from ._run import ConversationRun

_CHECKPOINT_INTERVAL = 4.0
_EXIT_CHECK_INTERVAL = 0.5


class Checkpointer:
    """A background loop that calls `write_checkpoint` on each unfinished run every `_CHECKPOINT_INTERVAL` (4 s).

    One pass serves all runs, so that they share one database connection.
    """

    def __init__(self) -> None:
        self._runs: set[ConversationRun] = set()
        self._next_pass_time = 0.0
        self._loop = BackgroundLoop("checkpoints", self._run_iteration)

    def add_run(self, run: ConversationRun) -> None:
        """Write checkpoints of `run` until it is finished. Raises BusyError if the thread cannot be started."""
        if not self._runs:
            self._next_pass_time = time.monotonic() + _CHECKPOINT_INTERVAL
        self._runs.add(run)
        self._loop.ensure_running()

    def _run_iteration(self) -> bool:
        """Wait for the next pass and run it, or return early. Return whether any run is unfinished."""
        time.sleep(max(0.0, min(self._next_pass_time - time.monotonic(), _EXIT_CHECK_INTERVAL)))
        if time.monotonic() >= self._next_pass_time:
            self._next_pass_time = time.monotonic() + _CHECKPOINT_INTERVAL
            for run in self._runs.copy():
                call_and_log_errors("Writing a conversation checkpoint", run.write_checkpoint)
            close_thread_connections()
        self._runs.difference_update([run for run in self._runs.copy() if run.is_finished])
        return bool(self._runs)
