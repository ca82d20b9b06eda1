"""A wrapper around `ThreadPoolExecutor` that can stop idle threads, and recovers when a thread fails to start."""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from .._types.exceptions import BusyError
from .background_loop import build_thread_start_error
from .pre_fork import register_library_thread
from .shutdown import shutdown_coordinator


class WorkerPool:
    """A thread pool that replaces its `ThreadPoolExecutor` in order to stop threads.

    Only one thread may call `submit_task` and `shut_down_executor`.
    """

    def __init__(self, max_workers: int, thread_name_prefix: str) -> None:
        self._max_workers = max_workers
        self._thread_name_prefix = thread_name_prefix
        self._executor: ThreadPoolExecutor | None = None
        self._threads: list[threading.Thread] = []
        self._exiting_threads: list[threading.Thread] = []
        """The threads of executors that have been shut down."""

    @property
    def thread_count(self) -> int:
        """The number of threads in the current executor."""
        return len(self._threads)

    def submit_task(self, task: Callable[[], object]) -> BusyError | None:
        """Submit `task` and return None, or return a BusyError if no thread could start and `task` will never run."""
        if self._executor is None:
            self._executor = ThreadPoolExecutor(
                self._max_workers, self._thread_name_prefix, initializer=_register_thread, initargs=(self._threads,)
            )
        # An executor that fails to start a thread has already queued the task, so another thread may still run it.
        # Whichever side acquires this lock first decides whether the task runs or is reported as failed.
        claim_lock = threading.Lock()

        def run_task_if_unclaimed() -> None:
            if claim_lock.acquire(blocking=False):
                task()

        try:
            self._executor.submit(run_task_if_unclaimed)
        except RuntimeError as error:
            # The executor would now count an idle thread that does not exist, and leave a later task waiting for it.
            self.shut_down_executor()
            if claim_lock.acquire(blocking=False):
                return build_thread_start_error(error)
        return None

    def shut_down_executor(self) -> None:
        """Shut down `_executor` without waiting, so that its threads exit once idle. Later tasks use a new executor.

        A `ThreadPoolExecutor` never stops an idle thread unless it is shut down.
        """
        if self._executor is not None:
            self._executor.shutdown(wait=False)
            self._exiting_threads = [thread for thread in (*self._exiting_threads, *self._threads) if thread.is_alive()]
            self._executor = None
            self._threads = []

    def join_threads(self) -> None:
        """Block until the threads stopped by `shut_down_executor` have exited. Any thread may call this method."""
        for thread in self._exiting_threads:
            if thread is not threading.current_thread():
                thread.join()


def _register_thread(threads: list[threading.Thread]) -> None:
    """Add the current thread to `threads`, and register it for fork and shutdown handling."""
    threads.append(threading.current_thread())
    register_library_thread(threading.current_thread())
    shutdown_coordinator.get().register_worker_thread()
