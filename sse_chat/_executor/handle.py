"""The handle through which a caller cancels a stream or waits for its result."""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from .._concurrency.app_scope import release_idle_connections
from .._concurrency.cancellation import CANCEL, CancellationToken
from .._concurrency.log import call_and_log_errors
from .._concurrency.selector_loop import selector_loop
from .._types.exceptions import ChatError, ConfigError
from .._types.results import ChatResult
from .._types.validation import check_type

_MAX_WAIT_SECONDS = 1e6
"""The cap on a timeout, since `Lock.acquire` raises OverflowError for very large values such as `math.inf`."""


class Completion:
    """The completion state of a call, which the call and the executor write and its `CancellationHandle` reads."""

    __slots__ = (
        "_pending_lock",
        "done_callbacks",
        "hedge_thread_id",
        "is_done",
        "outcome",
        "thread_id",
        "waiting_thread_ids",
    )

    def __init__(self) -> None:
        self.outcome: ChatResult | ChatError | None = None
        """The result or the error of the call. Set before the terminal callback runs."""
        self.is_done = False
        self.thread_id: int | None = None
        """The ID of the executor thread that is running the call's callbacks."""
        self.hedge_thread_id: int | None = None
        """The ID of the thread that is running the call's hedged request."""
        self.waiting_thread_ids: set[int] = set()
        """The IDs of the threads that are waiting in `CancellationHandle.result`."""
        self.done_callbacks: deque[Callable[[], object]] = deque()
        # Held until the call is done. The lock replaces a `threading.Event`, at a tenth of the cost.
        self._pending_lock = threading.Lock()
        self._pending_lock.acquire()

    @property
    def could_wait_deadlock(self) -> bool:
        """Whether waiting for the call on the current thread could deadlock.

        That is the case on the selector thread, and on the threads identified by `thread_id` and `hedge_thread_id`.
        """
        return (
            threading.get_ident() in (self.thread_id, self.hedge_thread_id) or selector_loop.get().is_selector_thread()
        )

    def wait_until_done(self, timeout: float | None) -> None:
        """Block until the call is done, or for at most `timeout` seconds if `timeout` is not None."""
        lock_timeout = -1 if timeout is None else min(max(timeout, 0), _MAX_WAIT_SECONDS)
        if self._pending_lock.acquire(timeout=lock_timeout):
            self._pending_lock.release()

    def mark_done(self) -> None:
        """Set `is_done`, and wake the threads that are blocked in `wait_until_done`."""
        self.is_done = True
        self._pending_lock.release()

    def run_done_callbacks(self) -> BaseException | None:
        """Run and remove all done callbacks, log their exceptions, and return the first exception, if any."""
        first_error = None
        with suppress(IndexError):  # raised by `popleft` when no callback is left
            while True:
                error = call_and_log_errors("a done callback", self.done_callbacks.popleft())
                first_error = first_error or error
        return first_error


class CancellationHandle[T = Any]:
    """A handle for cancelling a streaming call or waiting for it.

    `stream_chat` returns a handle, and `ChatStream.handle` is one. Applications do not create handles. Any thread may
    call any method. `T` is the type of `result().parsed`.
    """

    __slots__ = ("_cancellation", "_completion")

    def __init__(self, cancellation: CancellationToken, completion: Completion) -> None:
        self._cancellation = cancellation
        self._completion = completion

    def cancel(self) -> bool:
        """Cancel the call in any phase, including in the queue, while connecting, and during a backoff. Never blocks.

        The call's socket is shut down, and `on_cancel` then runs on an executor thread. At most one more delta is
        delivered.

        Returns:
            True if the call ends, or has already ended, as cancelled. False if it had already succeeded or failed.
        """
        return self._cancellation.cancel()

    def cancelled(self) -> bool:
        """Return whether the call has been cancelled.

        Returns:
            True as soon as a cancellation has succeeded, which can be before `done()` returns True.
        """
        return self._cancellation.reason == CANCEL

    def done(self) -> bool:
        """Return whether the call has finished, whether by success, failure or cancellation.

        Returns:
            True once the terminal callback has returned and the call's executor slot has been released.
        """
        return self._completion.is_done

    def wait(self, timeout: float | None = None) -> bool:
        """Block until the call is done or `timeout` expires. Does not raise the call's error.

        In one of the call's own callbacks, or on the selector thread, this method returns immediately, because
        waiting could deadlock.

        Args:
            timeout: The maximum time to wait, in seconds. Defaults to None, for no limit.

        Returns:
            Whether the call is done.
        """
        if not (self._completion.is_done or self._completion.could_wait_deadlock):
            release_idle_connections()
            self._completion.wait_until_done(timeout)
        return self._completion.is_done

    def result(self, timeout: float | None = None) -> ChatResult[T]:
        """Block until the call is done or `timeout` expires, and return the call's result.

        In the call's terminal callback or in a done callback, this method returns or raises without waiting.

        Args:
            timeout: The maximum time to wait, in seconds. Defaults to None, for no limit.

        Returns:
            The result of the call, if the call succeeded.

        Raises:
            StreamCancelled: The call was cancelled.
            ChatError: The call failed. The exception is the one that `on_error` receives.
            TimeoutError: `timeout` expired first. The call keeps running.
            ConfigError: The call has no result yet, and this method was called from one of the call's own callbacks
                or on the selector thread, where waiting could deadlock.
        """
        completion = self._completion
        if not completion.could_wait_deadlock:
            completion.waiting_thread_ids.add(threading.get_ident())
            try:
                if not self.wait(timeout):
                    raise TimeoutError(f"The call is still running after timeout={timeout} s")
            finally:
                completion.waiting_thread_ids.discard(threading.get_ident())
        if completion.outcome is None:
            raise ConfigError("Calling result() in the call's own callback would deadlock; use on_complete instead")
        if isinstance(completion.outcome, ChatError):
            raise completion.outcome
        return completion.outcome

    def add_done_callback(self, fn: Callable[[CancellationHandle[T]], object]) -> None:
        """Register `fn` to be called with this handle once the call is done.

        Done callbacks run on an executor thread, in the order in which they were added. If the call is already done,
        `fn` runs immediately on the current thread. An exception from `fn` is logged, and is not propagated.

        Args:
            fn: A function that takes this handle as its only argument.

        Raises:
            ConfigError: `fn` is not callable.
        """
        check_type("fn", fn, Callable, "a function that takes the handle")  # type: ignore[arg-type]
        completion = self._completion
        callback = partial(fn, self)
        completion.done_callbacks.append(callback)
        if completion.is_done:
            # `remove` raises if the executor thread has popped the callback (ValueError) or is popping callbacks
            # concurrently (RuntimeError). In both cases that thread runs the callback.
            with suppress(ValueError, RuntimeError):
                completion.done_callbacks.remove(callback)
                call_and_log_errors("a done callback", callback)
