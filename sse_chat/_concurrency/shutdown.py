"""The drain at process exit, which gives running responses and terminal callbacks time to finish.

ThreadPoolExecutor joins its workers before `atexit` hooks run, so such a hook would run only after every stream had
finished. This module uses the private `threading._register_atexit` instead, as the pool itself does: a hook that is
registered later runs earlier. No other module of this package uses private attributes of the standard library.
"""

import math
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Collection, Set
from concurrent.futures import thread as pool_module
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from .._types.exceptions import ClosedError
from .cancellation import CancellationToken
from .locks import create_lock
from .log import log
from .per_process import PerProcess
from .pre_fork import is_library_thread
from .timers import Timer, timer_service
from .wsgi_server import wsgi_server

DEFAULT_DRAIN_TIMEOUT = 20.0
_TERMINAL_CALLBACK_TIMEOUT = 8.0
"""Seconds that terminal callbacks may run after the drain timeout has expired.

This value plus `DEFAULT_DRAIN_TIMEOUT` (20 s) is below gunicorn's default graceful timeout of 30 s.
"""
_REMOTE_CALL_EXTRA_TIMEOUT = _TERMINAL_CALLBACK_TIMEOUT / 2
"""Seconds after the drain timeout for the terminal event of a call in another process to arrive."""
_SKIPPED_DRAIN_TIMEOUT = 3.0
"""Seconds that terminal callbacks may run when the drain is skipped, for example after Ctrl-C."""
_STALL_TIMEOUT = 0.7
"""Seconds without progress after which the drain stops waiting.

This limits the wait for a blocked callback of a cancelled stream, and for a client that does not read.
"""
_MAX_DRAIN_FRACTION = 2 / 3
"""The maximum drain timeout, as a fraction of the server's graceful timeout. The rest is for terminal callbacks."""
_MAX_SHUTDOWN_FRACTION = 0.95
"""The fraction of the server's graceful timeout after which unfinished calls are abandoned."""
_POLL_INTERVAL = 0.01
_STOP_CHECK_INTERVAL = 0.5
_MIN_CANCEL_BATCH_SIZE = 8
_CANCEL_BATCH_COUNT = 100
"""The divisor of the registration count that gives the number of calls to cancel per poll.

That number is at least `_MIN_CANCEL_BATCH_SIZE` (8). Calls are cancelled in batches, because a thousand terminal
callbacks must not open database connections at once.
"""
_MAX_EXIT_DELAYS = 4096
_MAIN_THREAD_ENDED_MESSAGE = (
    "Cannot start a stream after the main thread has ended; keep it running, for example by joining your threads"
)
_SIGTERM_MESSAGE = "Cannot start a stream: the process has received SIGTERM and is draining"


@dataclass(eq=False, slots=True)
class DrainRegistration:
    """The record of a call or relay that delays process exit, because a hub or a browser is waiting for it.

    Attributes:
        drain_timeout: Seconds that the call or relay may run after the drain has started.
        cancel_call: A non-blocking function that cancels the call when `drain_timeout` expires. None once called.
        handle: The handle of the call, if the call runs in this process.
        is_remote: Whether the call runs in another process. Its terminal event may then arrive after `drain_timeout`.
        needs_main_thread: Whether the main thread writes the response, which cannot finish once that thread has ended.
    """

    drain_timeout: float
    cancel_call: Callable[[], object] | None = None
    handle: object = None
    is_remote: bool = False
    needs_main_thread: bool = False


class Call(Protocol):
    """The members of a call that the drain uses."""

    @property
    def handles(self) -> tuple[object, ...]: ...
    @property
    def cancellation(self) -> CancellationToken: ...
    @property
    def is_finishing(self) -> bool: ...


class Scheduler(Protocol):
    """The members of an executor's scheduler that the drain uses."""

    def cancel_all_calls(self, excluded_handles: Set[object] = ...) -> None: ...
    def list_unfinished_calls(self) -> Collection[Call]: ...


class ShutdownCoordinator:
    """The registry of one process's schedulers, worker threads and awaited responses, which it drains at exit.

    Attributes:
        post_drain_callbacks: Functions to call when the drain has ended. They must not raise.
    """

    def __init__(self) -> None:
        self._lock = create_lock()  # guards the weak sets, _is_exit_hook_installed and _stop_check_timer
        self._schedulers: weakref.WeakSet[Scheduler] = weakref.WeakSet()
        self._worker_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._registrations: set[DrainRegistration] = set()
        self._server = wsgi_server.get()
        self._is_exit_hook_installed = False
        self._stop_check_timer: Timer | None = None
        self._is_exiting = False
        self._is_drain_skipped = False
        self._rejection_message = _MAIN_THREAD_ENDED_MESSAGE
        self._drain_started_at = math.inf
        self._exit_delays: deque[tuple[float, Callable[[], bool]]] = deque(maxlen=_MAX_EXIT_DELAYS)
        self.post_drain_callbacks: set[Callable[[], object]] = set()

    def register_scheduler(self, scheduler: Scheduler) -> None:
        """Include the calls of `scheduler` in the drain.

        Raises:
            ClosedError: The main thread ended before the exit hook could be installed.
        """
        with self._lock:
            self._install_exit_hook()
            self._schedulers.add(scheduler)

    def register_worker_thread(self) -> None:
        """Register the current thread as a pool worker that the interpreter must not join after the drain."""
        with self._lock:
            self._worker_threads.add(threading.current_thread())

    def raise_if_exiting(self) -> None:
        """Raise ClosedError if the process is exiting, unless the current thread belongs to the library.

        A terminal callback may start a stream, for example to generate a title, and must not fail only during a deploy.
        """
        if self._is_exiting and not is_library_thread(threading.current_thread()):
            raise ClosedError(self._rejection_message)

    def add_registration(self, registration: DrainRegistration) -> None:
        """Add `registration` to the drain, so that process exit waits for it until `remove_registration` is called.

        Raises:
            BusyError: The timer thread is not running and cannot be started.
        """
        with self._lock, suppress(ClosedError):
            self._install_exit_hook()
            if self._server.graceful_timeout is not None and self._stop_check_timer is None:
                self._stop_check_timer = timer_service.get().call_at(time.monotonic(), self._check_server_stop)
        self._registrations.add(registration)

    def remove_registration(self, registration: DrainRegistration) -> None:
        self._registrations.discard(registration)

    def delay_exit(self, seconds: float, can_exit: Callable[[], bool]) -> None:
        """Delay process exit for `seconds` from now, or until `can_exit()` returns True.

        This applies only under a server with several workers, where another worker may be about to request a stream.
        """
        if self._server.listen_addresses:
            self._exit_delays.append((time.monotonic() + seconds, can_exit))

    def _check_server_stop(self, now: float) -> float:
        """Cancel the calls whose drain timeout has expired at `now`, and return the monotonic time for the next check.

        This applies only while the server is stopping this worker and the exit hook has not run yet.
        """
        if self._server.is_stopping and not self._is_exiting:
            self._drain_started_at = min(self._drain_started_at, now)
            self._cancel_expired_registrations(now)
            return now + _POLL_INTERVAL
        return now + _STOP_CHECK_INTERVAL

    def skip_drain(self) -> None:
        """Signal a running `drain_calls` to cancel all calls immediately. Never blocks.

        Their terminal callbacks then have `_SKIPPED_DRAIN_TIMEOUT` (3 s) to finish.
        """
        self._is_drain_skipped = True

    def drain_calls(self, *, is_main_thread_running: bool = False) -> None:
        """Reject new streams, cancel unregistered calls, and block until the rest have finished or timed out.

        Args:
            is_main_thread_running: True after SIGTERM, when the main thread still serves responses. False at exit.
        """
        if is_main_thread_running:
            self._rejection_message = _SIGTERM_MESSAGE
        else:
            self._remove_main_thread_registrations()
        self._is_exiting = True
        self._drain_started_at = min(self._drain_started_at, time.monotonic())
        try:
            self._server.stop_listening()
            self._cancel_unregistered_calls()
            with suppress(KeyboardInterrupt, SystemExit):
                self._wait_for_calls(should_skip_drain=self._server.was_interrupted)
                return
            # Reached only if Ctrl-C or a quit signal has interrupted the wait above.
            self._wait_for_calls(should_skip_drain=True)
        finally:
            self._abandon_unfinished_calls()
            for callback in self.post_drain_callbacks.copy():
                callback()

    def _install_exit_hook(self) -> None:
        if not self._is_exit_hook_installed:
            try:
                threading._register_atexit(_drain_calls_at_exit)  # type: ignore[attr-defined]
            except RuntimeError:
                raise ClosedError(_MAIN_THREAD_ENDED_MESSAGE) from None
            self._is_exit_hook_installed = True

    def _remove_main_thread_registrations(self) -> None:
        for registration in self._registrations.copy():
            if registration.needs_main_thread:
                self._registrations.discard(registration)

    def _wait_for_calls(self, *, should_skip_drain: bool) -> None:
        """Block until all calls and registrations have finished, or the exit deadline expires.

        The wait also ends after `_STALL_TIMEOUT` (0.7 s) without progress. If `should_skip_drain` is True, every drain
        timeout counts as expired, and the exit deadline is `_SKIPPED_DRAIN_TIMEOUT` (3 s) from now.
        """
        max_drain_timeout = max((registration.drain_timeout for registration in self._registrations.copy()), default=0)
        process_drain_timeout = max(max_drain_timeout, DEFAULT_DRAIN_TIMEOUT)
        if should_skip_drain:
            self._drain_started_at = -math.inf  # so that every drain timeout has already expired
            exit_deadline = time.monotonic() + _SKIPPED_DRAIN_TIMEOUT
        else:
            exit_deadline = self._compute_exit_deadline(process_drain_timeout)
            if self._registrations:
                log.info(
                    "Exiting: waiting up to %g s for running responses to finish",
                    self._cap_drain_timeout(max_drain_timeout),
                )
        previous_unfinished_count = math.inf
        last_progress_at = time.monotonic()
        while (now := time.monotonic()) < exit_deadline:
            if self._is_drain_skipped and not should_skip_drain:
                self._wait_for_calls(should_skip_drain=True)
                return
            self._server.send_worker_heartbeat()
            is_draining = self._cancel_expired_registrations(now)
            if now >= self._drain_started_at + self._cap_drain_timeout(process_drain_timeout):
                self._cancel_unregistered_calls()  # calls that terminal callbacks have started during the drain
            calls = self._list_unfinished_calls()
            has_active_call = self._has_active_call(calls)
            unfinished_count = len(calls) + len(self._registrations)
            if is_draining or has_active_call or unfinished_count < previous_unfinished_count:
                previous_unfinished_count = unfinished_count
                last_progress_at = now
            is_exit_delayed = not should_skip_drain and self._is_exit_delayed(now)
            is_stalled = now - last_progress_at > _STALL_TIMEOUT
            if not is_exit_delayed and (unfinished_count == 0 or is_stalled):
                return
            time.sleep(_POLL_INTERVAL)

    def _has_active_call(self, calls: list[Call]) -> bool:
        """Return whether any of `calls` is running its terminal callback, is registered, or is not cancelled."""
        registered_handles = self._get_registered_handles()
        return any(
            call.is_finishing or registered_handles.intersection(call.handles) or not call.cancellation.reason
            for call in calls
        )

    def _is_exit_delayed(self, now: float) -> bool:
        return any(expires_at > now and not can_exit() for expires_at, can_exit in self._exit_delays.copy())

    def _list_schedulers(self) -> list[Scheduler]:
        with self._lock:
            return list(self._schedulers)

    def _list_unfinished_calls(self) -> list[Call]:
        return [call for scheduler in self._list_schedulers() for call in scheduler.list_unfinished_calls()]

    def _get_registered_handles(self) -> set[object]:
        return {registration.handle for registration in self._registrations.copy()}

    def _cancel_unregistered_calls(self) -> None:
        for scheduler in self._list_schedulers():
            scheduler.cancel_all_calls(excluded_handles=self._get_registered_handles())

    def _cancel_expired_registrations(self, now: float) -> bool:
        """Cancel one batch of the registered calls whose drain timeout has expired at `now`.

        Returns:
            True if this invocation cancelled a call, or if the drain timeout of any registration has not expired yet.
        """
        registrations = self._registrations.copy()
        expired = [registration for registration in registrations if now >= self._compute_drain_deadline(registration)]
        cancellable = [registration for registration in expired if registration.cancel_call]
        batch_size = max(_MIN_CANCEL_BATCH_SIZE, len(registrations) // _CANCEL_BATCH_COUNT)
        for registration in cancellable[:batch_size]:
            # Read and clear with no call in between, because the timer thread may be running this loop too.
            cancel_call = registration.cancel_call
            registration.cancel_call = None
            if cancel_call:
                cancel_call()
        return bool(cancellable) or len(expired) < len(registrations)

    def _compute_drain_deadline(self, registration: DrainRegistration) -> float:
        deadline = self._drain_started_at + self._cap_drain_timeout(registration.drain_timeout)
        if registration.is_remote:
            deadline += _REMOTE_CALL_EXTRA_TIMEOUT
        return deadline

    def _compute_exit_deadline(self, drain_timeout: float) -> float:
        max_timeout = (self._server.graceful_timeout or math.inf) * _MAX_SHUTDOWN_FRACTION
        return self._drain_started_at + min(drain_timeout + _TERMINAL_CALLBACK_TIMEOUT, max_timeout)

    def _cap_drain_timeout(self, drain_timeout: float) -> float:
        """Return `drain_timeout`, capped at `_MAX_DRAIN_FRACTION` (2/3) of the server's `graceful_timeout`.

        The cap lets terminal callbacks run before the server kills the worker.
        """
        return min(drain_timeout, (self._server.graceful_timeout or math.inf) * _MAX_DRAIN_FRACTION)

    def _abandon_unfinished_calls(self) -> None:
        """Log the number of unfinished calls and relays, and exclude `_worker_threads` from the join at exit."""
        call_count = len(self._list_unfinished_calls())
        if call_count:
            log.error(
                "Exiting: abandoned %d calls whose callbacks had not finished; data that they save may be lost",
                call_count,
            )
        relays = [registration for registration in self._registrations.copy() if registration.handle is None]
        if relays:
            log.warning("Exiting: abandoned %d relays before their terminal event", len(relays))
        with self._lock:  # a worker that is blocked in a callback must not keep the process alive
            for thread in self._worker_threads:
                pool_module._threads_queues.pop(thread, None)  # type: ignore[attr-defined]


def _drain_calls_at_exit() -> None:
    shutdown_coordinator.get().drain_calls()


shutdown_coordinator = PerProcess(ShutdownCoordinator)
