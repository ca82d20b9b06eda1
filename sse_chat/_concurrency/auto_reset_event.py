"""An event that any thread, finalizer or signal handler can set."""

import threading


class AutoResetEvent:
    """An event that wakes one waiter and then resets. The waiter must check its own condition after `wait`.

    Unlike `threading.Event.set`, `set` never blocks, so a finalizer or a signal handler may call it.
    """

    __slots__ = ("_lock",)

    def __init__(self) -> None:
        self._lock = threading.Lock()  # locked while the event is not set
        self._lock.acquire()

    def set(self) -> None:
        """Wake the waiter, or make the next `wait` return immediately."""
        if self._lock.locked():
            try:
                self._lock.release()
            except RuntimeError:  # another thread has just set the event
                return

    def wait(self, timeout: float | None = None) -> None:
        """Block until the event is set or `timeout` seconds have passed, and reset it. None disables the timeout."""
        self._lock.acquire(timeout=-1 if timeout is None else min(max(timeout, 0), threading.TIMEOUT_MAX))
