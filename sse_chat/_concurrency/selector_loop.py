"""The selector thread, which waits on many sockets so that each token does not wake a separate thread.

A worker delegates the reads of a vendor's socket to it, and sleeps. Sockets to browsers and to other worker processes
have no worker, and are served only by the selector thread.
"""

import contextvars
import selectors
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .._types.exceptions import BusyError
from .background_loop import start_daemon_thread
from .cancellation import CancellationToken
from .descriptors import descriptor_budget, is_descriptor_shortage
from .event_dispatcher import ReadyEventDispatcher
from .locks import create_lock
from .log import log
from .per_process import PerProcess, close_in_child_processes
from .read_batch import copy_context_variables
from .timers import Timer, timer_service
from .wsgi_server import is_under_gevent

READ = selectors.EVENT_READ
WRITE = selectors.EVENT_WRITE
_THREAD_NAME = "sse-chat-selector"

_MIN_COALESCED_PASS_SECONDS = 0.001
"""A pass over the ready sockets that uses no more CPU time than this is followed by the next pass immediately."""
_COALESCING_FACTOR = 2
"""The ratio of the sleep after a longer pass to the CPU time of that pass."""
_MAX_COALESCING_SECONDS = 0.12
_SELECT_TIMEOUT = 0.5
"""The interval in seconds at which an idle selector thread checks whether it can exit."""
_FALLBACK_SELECT_TIMEOUT = 0.02
"""The `select` timeout in seconds without epoll or kqueue: other selectors ignore a socket registered during a wait."""
_BLOCKED_READ_CHECK_INTERVAL = 0.1

is_selector_enabled = contextvars.ContextVar("sse_chat.is_selector_enabled", default=True)
"""The `use_selector` setting of the executor that runs the current call, including its hedges and workflow steps."""


class SocketHandler:
    """The callbacks for one socket that is registered with the selector loop. None of them may block."""

    sock: Any

    def handle_events(self, events: int) -> None:
        """Handle `events`, a mask of `READ` and `WRITE`. The call may be spurious: the socket may not be ready."""

    def close(self) -> None:
        """Close the handler permanently. The selector loop calls this if `handle_events` raises."""


class _DelegatedRead(SocketHandler):
    """The handler for a vendor's socket while the selector thread reads it on behalf of a sleeping worker."""

    def __init__(
        self, loop: SelectorLoop, sock: Any, read_step: Callable[[], bool], cancellation: CancellationToken
    ) -> None:
        self.sock = sock
        self._loop = loop
        self._read_step = read_step
        self._worker_wakeup = cancellation.wakeup
        self.context = contextvars.copy_context()  # the worker has entered the original, so no other thread can
        self.step_lock = threading.Lock()  # held during a step; only the worker ever waits for it
        self.is_open = True
        self.step_count = 0
        self.has_blocked = False
        self.error: BaseException | None = None

    def handle_events(self, events: int) -> None:
        if not self.is_open:
            return
        with self.step_lock:
            self._loop.running_reads[self] = threading.get_ident()
            self.step_count += 1
            try:
                if not self.is_open or self.context.run(self._read_step):
                    return
            except BaseException as error:
                self.error = error
            finally:
                self._loop.running_reads.pop(self, None)
            self._loop.unregister_handler(self)
            self.close()

    def close(self) -> None:
        """Set `is_open` to False, and wake the worker so that it resumes reading `sock`."""
        self.is_open = False
        self._worker_wakeup.set()

    def release_step(self) -> None:
        """Set `is_open` to False, and delete `_read_step`, which retains the call's request.

        The selector thread may reference this object until its next loop iteration.
        """
        self.is_open = False
        del self._read_step


class SelectorLoop:
    """A selector and its thread, which exist only while a handler is registered.

    Attributes:
        running_reads: The ID of the thread that runs each delegated read whose step is in progress.
    """

    def __init__(self) -> None:
        # Guards the creation and removal of _selector and _thread. No per-socket system call is made under it:
        # with a CPU-bound thread in the process, each holder would wait for the GIL while blocking all other threads.
        self._lock = create_lock()
        self._selector: selectors.BaseSelector | None = None
        self._thread: threading.Thread | None = None  # a selector thread exits when it is no longer this thread
        # Each handler's file descriptor, and the lock that guards its registration in the selector.
        self._registrations: dict[SocketHandler, tuple[int, threading.RLock]] = {}
        self._watchdog_timer: Timer | None = None
        self._dispatcher = ReadyEventDispatcher(_THREAD_NAME)
        self.running_reads: dict[_DelegatedRead, int] = {}
        # The running reads and their `step_count` at the previous `_replace_blocked_thread` call.
        self._last_observed_steps: set[tuple[_DelegatedRead, int]] = set()
        has_kernel_event_queue = hasattr(selectors, "EpollSelector") or hasattr(selectors, "KqueueSelector")
        # Under gevent a waiting stream is a greenlet, which is already cheap to wake.
        self._supports_delegation = has_kernel_event_queue and not is_under_gevent()

    def accepts_delegated_reads(self) -> bool:
        """Return whether the platform supports delegation, and the selector thread is not starved of the GIL."""
        return self._supports_delegation and time.monotonic() >= self._dispatcher.starved_until

    def is_selector_thread(self) -> bool:
        """Return whether the current thread is the selector thread, or runs a delegated read for it."""
        return threading.current_thread() is self._thread or threading.get_ident() in self.running_reads.values()

    def delegate_reads(self, sock: Any, read_step: Callable[[], bool], cancellation: CancellationToken) -> bool:
        """Register `sock` with the selector thread, and block until it is unregistered.

        The selector thread calls `read_step` each time `sock` is readable. The delegation ends when `read_step` returns
        False, raises or blocks, when `cancellation` is triggered, or when the thread is starved of the GIL. It does not
        begin if another thread holds the loop's lock. An exception from `read_step` is re-raised here.

        Returns:
            Whether the caller may delegate `sock` again. False if `read_step` blocked or registration failed.
        """
        delegated_read = _DelegatedRead(self, sock, read_step, cancellation)
        try:
            if not self.register_handler(delegated_read):
                return True
        except (OSError, BusyError) as error:
            if is_descriptor_shortage(error):
                descriptor_budget.get().log_shortage("a stream is read by its worker instead of the selector thread")
            return False
        try:
            while delegated_read.is_open and not cancellation.reason:
                cancellation.wakeup.wait()
        finally:
            with delegated_read.step_lock:
                delegated_read.release_step()
                self.unregister_handler(delegated_read)
        copy_context_variables(delegated_read.context)
        if delegated_read.error:
            raise delegated_read.error
        return not delegated_read.has_blocked

    def register_handler(self, handler: SocketHandler, events: int = READ) -> bool:
        """Register `handler.sock` for `events`, and start the selector thread if it is not running.

        Returns:
            True, except for a delegated read that was not registered because another thread holds the loop's lock.

        Raises:
            OSError: The selector cannot be created, or rejects the socket.
            BusyError: A thread cannot be started.
        """
        descriptor = handler.sock.fileno()
        registration_lock = threading.RLock()
        self._dispatcher.registration_change_count += 1
        is_delegated_read = isinstance(handler, _DelegatedRead)
        # With a CPU-bound thread in the process, a contended lock admits one waiter every 5 ms. A worker is then
        # faster reading the socket itself.
        if not self._lock.acquire(blocking=not is_delegated_read):
            return False
        try:
            if self._selector is None:
                self._open_selector()
            selector = self._selector
            self._registrations[handler] = (descriptor, registration_lock)
        finally:
            self._lock.release()
        assert selector is not None
        if not is_delegated_read:
            close_in_child_processes(handler.sock)
        try:
            with registration_lock:
                selector.register(descriptor, events, handler)
        except BaseException:
            del self._registrations[handler]
            raise
        return True

    def modify_handler(self, handler: SocketHandler, events: int) -> None:
        """Set the event mask of `handler` to `events`. Do nothing if `handler` is not registered."""
        if registration := self._registrations.get(handler):
            descriptor, registration_lock = registration
            with registration_lock:
                if self._selector and handler in self._registrations:
                    self._selector.modify(descriptor, events, handler)

    def unregister_handler(self, handler: SocketHandler) -> None:
        """Unregister `handler`. Call this before closing its socket. Idempotent."""
        if registration := self._registrations.get(handler):
            descriptor, registration_lock = registration
            with registration_lock:
                if self._selector and handler in self._registrations:
                    self._selector.unregister(descriptor)
                    del self._registrations[handler]
                    self._dispatcher.registration_change_count += 1

    def _replace_blocked_thread(self, now: float) -> float:
        """Replace the selector thread if it is blocked in the same read step as at the previous call.

        That happens when a callback blocks although it declared `blocks = False`. The old thread finishes that step and
        exits, and a new thread serves the other sockets. Returns the time of the next check,
        `_BLOCKED_READ_CHECK_INTERVAL` (0.1 s) after `now`.
        """
        running_steps = {(read, read.step_count) for read in self.running_reads.copy() if read.is_open}
        blocked_steps = running_steps & self._last_observed_steps
        self._last_observed_steps = running_steps
        if blocked_steps:
            with self._lock, suppress(BusyError):
                if self._selector:
                    self._start_thread()
        for blocked_read, _ in blocked_steps:
            blocked_read.has_blocked = True
            self.unregister_handler(blocked_read)
            blocked_read.close()
        return now + _BLOCKED_READ_CHECK_INTERVAL

    def _open_selector(self) -> None:
        """Create the selector and start its thread. The caller holds `_lock`."""
        self._selector = selectors.DefaultSelector()
        try:
            self._watchdog_timer = timer_service.get().call_at(
                time.monotonic() + _BLOCKED_READ_CHECK_INTERVAL, self._replace_blocked_thread
            )
            self._start_thread()
        except BaseException:
            self._close_selector()
            raise

    def _start_thread(self) -> None:
        selector = self._selector
        assert selector is not None
        dispatcher = ReadyEventDispatcher(_THREAD_NAME, self._return_reads_to_workers)
        self._thread = start_daemon_thread(_THREAD_NAME, lambda: self._run_loop(selector, dispatcher))
        self._dispatcher = dispatcher

    def _close_selector(self) -> None:
        """Close the selector, and make its thread exit. The caller holds `_lock`."""
        if self._watchdog_timer:
            self._watchdog_timer.cancel()
        if self._selector:
            self._selector.close()
        self._selector = None
        self._thread = None
        self._last_observed_steps = set()

    def _run_loop(self, selector: selectors.BaseSelector, dispatcher: ReadyEventDispatcher) -> None:
        with self._lock:  # waits until `_start_thread` has stored `_thread`
            current_thread = threading.current_thread()
            select_timeout = _SELECT_TIMEOUT if self._supports_delegation else _FALLBACK_SELECT_TIMEOUT

        def handle_event(ready_event: tuple[selectors.SelectorKey, int]) -> None:
            key, events = ready_event
            try:
                if self._thread is current_thread:
                    key.data.handle_events(events)
            except Exception:
                self._close_failed_handler(key.data)

        while self._thread is current_thread:
            ready_events = selector.select(select_timeout)
            if ready_events:
                initial_cpu_time = time.thread_time()
                dispatcher.dispatch_events(handle_event, ready_events)
                _coalesce_next_pass(time.thread_time() - initial_cpu_time)
            else:
                with self._lock:
                    if not self._registrations and self._thread is current_thread:
                        self._close_selector()
        dispatcher.close()

    def _return_reads_to_workers(self) -> None:
        """Close every delegated read, so that its idle worker resumes reading. Called on GIL starvation.

        The dispatcher's pool is too small for these reads, because each TLS record releases the GIL.
        """
        for handler in self._registrations.copy():
            if isinstance(handler, _DelegatedRead):
                handler.close()

    def _close_failed_handler(self, handler: SocketHandler) -> None:
        """Log the exception that is being handled, and unregister and close `handler`."""
        log.exception("Relaying a stream raised an exception")
        self.unregister_handler(handler)
        with suppress(Exception):
            handler.close()


def _coalesce_next_pass(pass_cpu_seconds: float) -> None:
    """Sleep in proportion to `pass_cpu_seconds`, the CPU time of the last pass, up to `_MAX_COALESCING_SECONDS`.

    Much of a token's cost is per read and per write, so it is cheaper if the next pass finds several tokens on each
    socket. A pass under light load is shorter than `_MIN_COALESCED_PASS_SECONDS`, and adds no delay.
    """
    if pass_cpu_seconds > _MIN_COALESCED_PASS_SECONDS:
        time.sleep(min(pass_cpu_seconds * _COALESCING_FACTOR, _MAX_COALESCING_SECONDS))


selector_loop = PerProcess(SelectorLoop)
