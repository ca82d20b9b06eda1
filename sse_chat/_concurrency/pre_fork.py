"""Thread shutdown for a server that forks its workers without running Python's fork hooks.

A worker would inherit each thread's entry in the interpreter's wait queues, or a GIL that no thread will release, and
then crash or hang. The server's adapter decides when to stop the threads: see `WsgiServerAdapter`.
"""

import threading
import time
import weakref
from collections.abc import Callable

CALL_TIMEOUT = 20.0
"""Seconds for running calls to finish, before they are cancelled."""
_EXIT_TIMEOUT = 10.0
"""Seconds after `CALL_TIMEOUT` for terminal callbacks to run and threads to exit."""
_POLL_INTERVAL = 0.01

type ForkPreparer = Callable[[bool], object]
"""A non-blocking function that signals a thread to exit as soon as it has no running call.

Its argument is whether to cancel the running calls.
"""

_library_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


def register_library_thread(thread: threading.Thread) -> None:
    """Record that `thread` belongs to the library, so that `stop_threads` waits for it."""
    _library_threads.add(thread)


def is_library_thread(thread: threading.Thread) -> bool:
    return thread in _library_threads


def stop_threads(preparers: set[ForkPreparer]) -> set[threading.Thread]:
    """Call each of `preparers` repeatedly until the library's threads have exited, and return any that have not.

    Running calls are cancelled after `CALL_TIMEOUT` (20 s), and the wait ends `_EXIT_TIMEOUT` (10 s) later. Other
    threads may add to `preparers` meanwhile.
    """
    cancel_at = time.monotonic() + CALL_TIMEOUT
    threads: set[threading.Thread] = set()
    while time.monotonic() < cancel_at + _EXIT_TIMEOUT:
        # An exiting thread leaves `enumerate()` while it still needs the GIL, but `is_alive()` stays true.
        threads.update(thread for thread in threading.enumerate() if is_library_thread(thread))
        threads = {thread for thread in threads if thread.is_alive() or thread in threading.enumerate()}
        for prepare_for_fork in preparers.copy():
            prepare_for_fork(time.monotonic() >= cancel_at)
        time.sleep(_POLL_INTERVAL)
        if not threads:
            break
    return threads
