"""A SIGTERM handler that drains running calls in a process that has no other SIGTERM handler.

Without a handler, the process would terminate without running its exit hooks.
The drain runs on a dedicated thread, because a server such as waitress writes responses on the main thread.
"""

import _thread
import ctypes
import os
import signal
import threading
import time
from functools import cache
from types import FrameType

from .per_process import PerProcess
from .shutdown import shutdown_coordinator
from .wsgi_server import find_adapter_class

_FLUSH_DELAY = 0.2
"""Seconds for the server to send the end of a response that it has buffered."""
_SIGTERM_EXIT_STATUS = 128 + signal.SIGTERM
"""The status that a shell reports for a process that SIGTERM has terminated."""


class _TerminationState:
    """The state of one process between its first SIGTERM and its exit."""

    def __init__(self) -> None:
        self._is_draining = False
        self._is_drained = False

    def handle_signal(self) -> None:
        """Handle one SIGTERM according to the state of the drain.

        The first signal starts the drain. A signal during the drain calls `skip_drain`. A signal after the drain, or in
        a process without a `ShutdownCoordinator`, terminates the process.
        """
        coordinator = shutdown_coordinator.get_if_created()
        if coordinator is None or self._is_drained:
            _terminate_process()
        elif self._is_draining:
            coordinator.skip_drain()
        else:
            self._is_draining = True
            try:
                # `Thread.start` waits for the new thread, which gevent forbids in a signal handler.
                _thread.start_new_thread(self._drain_calls_and_resend_sigterm, ())
            except RuntimeError:
                self._drain_calls_and_resend_sigterm()

    def _drain_calls_and_resend_sigterm(self) -> None:
        try:
            shutdown_coordinator.get().drain_calls(is_main_thread_running=True)
            time.sleep(_FLUSH_DELAY)
        finally:
            self._is_drained = True
            os.kill(os.getpid(), signal.SIGTERM)  # only the main thread can restore the default action


_termination_state = PerProcess(_TerminationState)


def install_sigterm_handler() -> None:
    """Install a SIGTERM handler that drains before exit, unless the application or server handles or ignores SIGTERM.

    Only the main thread can install a handler. From another thread, this takes effect when the main thread next runs.
    """
    if os.name != "posix" or not _has_default_action():
        return
    try:
        signal.signal(signal.SIGTERM, _handle_sigterm)
    except ValueError:
        ctypes.pythonapi.Py_AddPendingCall(_build_install_callback(), None)
    else:
        _block_sigterm_during_forks()


@cache
def _build_install_callback() -> object:
    """Return `install_sigterm_handler` as a C callback, which the cache retains until the main thread calls it."""

    def install_handler(argument: object) -> int:
        install_sigterm_handler()
        return 0

    return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(install_handler)


def _has_default_action() -> bool:
    """Return whether SIGTERM has its default action, and the server will not install a handler later."""
    if find_adapter_class().handles_sigterm or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        return False
    # `signal.getsignal` does not see a handler that C code has installed, so query the operating system too.
    get_native_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    return get_native_handler(signal.SIGTERM) is None


def _handle_sigterm(signal_number: int, frame: FrameType | None) -> None:
    _termination_state.get().handle_signal()


def _terminate_process() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)
    os._exit(_SIGTERM_EXIT_STATUS)  # the default action does not apply to PID 1, as in a container


@cache
def _block_sigterm_during_forks() -> None:
    """Register fork hooks that block SIGTERM for the duration of each `fork`.

    Python discards a handled signal that reaches a child right after `fork`, so `Process.terminate()` would be lost.
    """
    thread_state = threading.local()

    def block_sigterm() -> None:
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        thread_state.was_blocked = signal.SIGTERM in previous_mask

    def restore_signal_mask() -> None:
        if not getattr(thread_state, "was_blocked", True):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])

    os.register_at_fork(before=block_sigterm, after_in_parent=restore_signal_mask, after_in_child=restore_signal_mask)
