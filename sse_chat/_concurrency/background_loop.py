"""Daemon threads, and a loop whose thread runs only while it has work."""

import threading
from collections.abc import Callable

from .._types.exceptions import BusyError
from .locks import create_lock
from .pre_fork import ForkPreparer, register_library_thread
from .wsgi_server import find_adapter_class


class BackgroundLoop:
    """A daemon thread that calls `run_iteration` until it returns False. `ensure_running` restarts the thread.

    The thread is named `sse-chat-<name>`. The loop does not sleep, so `run_iteration` must do its own waiting.
    """

    def __init__(
        self, name: str, run_iteration: Callable[[], bool], prepare_for_fork: ForkPreparer | None = None
    ) -> None:
        self._thread_name = f"sse-chat-{name}"
        self._run_iteration = run_iteration
        self._prepare_for_fork = prepare_for_fork
        self._lock = create_lock()  # guards _is_running, and the decision to stop
        self._is_running = False
        self._is_iteration_requested = False

    def ensure_running(self) -> None:
        """Request at least one more call of `run_iteration`, and start the thread if needed. Call after adding work.

        Raises:
            BusyError: The thread is not running and cannot be started.
        """
        with self._lock:
            self._is_iteration_requested = True
            if not self._is_running:
                start_daemon_thread(self._thread_name, self._run_loop, self._prepare_for_fork)
                self._is_running = True

    def _run_loop(self) -> None:
        try:
            while True:
                self._is_iteration_requested = False
                if not self._run_iteration():
                    with self._lock:
                        if not self._is_iteration_requested:
                            self._is_running = False
                            return
        except BaseException:
            with self._lock:
                self._is_running = False
            raise


def start_daemon_thread(
    name: str,
    target: Callable[[], object],
    prepare_for_fork: ForkPreparer | None = None,
    *,
    is_server_thread: bool = False,
) -> threading.Thread:
    """Start and return a daemon thread named `name` that runs `target`.

    Args:
        name: The thread's name.
        target: The function to run.
        prepare_for_fork: A function that stops the thread before the server forks. Not needed for a thread that exits
            by itself within a second of its last call.
        is_server_thread: Whether the thread serves requests for the WSGI server, instead of working for the library.

    Raises:
        BusyError: The thread cannot be started.
    """
    find_adapter_class().stop_threads_before_fork(prepare_for_fork)
    thread = threading.Thread(target=target, name=name, daemon=True)
    if not is_server_thread:
        register_library_thread(thread)
    try:
        thread.start()
    except RuntimeError as error:
        raise build_thread_start_error(error) from error
    return thread


def build_thread_start_error(cause: RuntimeError) -> BusyError:
    return BusyError(f"Could not start a thread for the call: {cause}")
