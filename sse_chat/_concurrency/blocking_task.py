"""Execution of an uninterruptible function on a dedicated thread, with a cancellable wait for its result."""

from collections.abc import Callable
from typing import cast

from .._types.exceptions import BusyError
from .auto_reset_event import AutoResetEvent
from .background_loop import start_daemon_thread
from .cancellation import CancellationToken


class BlockingTask[T]:
    """One execution of a blocking function on a dedicated thread. Any number of threads may wait for it.

    Attributes:
        is_done: Whether the function has returned or raised, or its thread has failed to start.
        error: The exception that the function raised, a BusyError if its thread could not start, or None.
    """

    def __init__(self) -> None:
        self.is_done = False
        self.error: BaseException | None = None
        self._result: T | None = None
        self._waiter_events: list[AutoResetEvent] = []

    def start_thread(self, thread_name: str, function: Callable[[], T]) -> None:
        """Run `function` on a new thread named `thread_name`. On failure to start it, store a BusyError in `error`."""
        # The thread removes `function` from this list, so that a traceback cannot retain it through the Thread object.
        pending_functions = [function]
        try:
            start_daemon_thread(thread_name, lambda: self._run_function(pending_functions))
        except BusyError as error:
            self.error = error
            self._mark_done()

    def wait_until_done(self, cancellation: CancellationToken) -> bool:
        """Block until the task is done and return True, or return False if `cancellation` is triggered first."""
        self._waiter_events.append(cancellation.wakeup)
        while not self.is_done:
            if cancellation.reason:
                return False
            cancellation.wakeup.wait()
        return True

    def get_result(self) -> T:
        """Return the function's result. Valid only if `is_done` is true and `error` is None."""
        return cast(T, self._result)

    def _run_function(self, pending_functions: list[Callable[[], T]]) -> None:
        try:
            self._result = pending_functions.pop()()
        except BaseException as error:
            self.error = error
        self._mark_done()

    def _mark_done(self) -> None:
        self.is_done = True
        for event in self._waiter_events:
            event.set()
