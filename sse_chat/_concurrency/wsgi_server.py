"""The interface to the WSGI server that hosts this process. `_integrations` registers a subclass for each server."""

import sys
lazy import socket

from .per_process import PerProcess
from .pre_fork import ForkPreparer


class WsgiServerAdapter:
    """The server's state and operations. The defaults describe a process that runs under no known server.

    `wsgi_server` creates one instance per process, on first use. The class-level hooks need no instance, because they
    are used while the application loads, when the server may not have initialized its worker yet.

    Attributes:
        listen_addresses: The addresses of a server with several workers, and otherwise empty. They identify the
            application: all of its workers have the same addresses, across reloads too.
        graceful_timeout: Seconds between the server's request that this worker stop and its kill signal, or None.
    """

    handles_sigterm = False
    """Whether the server installs its own SIGTERM handler, now or later."""

    @classmethod
    def is_detected(cls) -> bool:
        """Return whether this class applies to the current process."""
        return True

    @classmethod
    def stop_threads_before_fork(cls, preparer: ForkPreparer | None) -> None:
        """Schedule `pre_fork.stop_threads` to run before the fork, if the server forks without Python's fork hooks.

        This method is called before each thread starts. `preparer` is the function that stops that thread, or None for
        a thread that exits by itself within a second of its last call.
        """

    def __init__(self) -> None:
        self.listen_addresses: list[str] = []
        self.graceful_timeout: float | None = None

    @property
    def is_stopping(self) -> bool:
        """Whether the server has asked this worker to stop. The drain starts then, before the process exits."""
        return False

    @property
    def requires_heartbeat(self) -> bool:
        """Whether the server aborts this worker if a request on the current thread exceeds the worker timeout."""
        return False

    @property
    def was_interrupted(self) -> bool:
        """Whether the process is exiting because of Ctrl-C or an equivalent request to quit immediately."""
        return isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)

    def stop_listening(self) -> None:
        """Close this worker's listening sockets, so that new connections do not wait for a worker that is draining."""

    def send_worker_heartbeat(self) -> None:
        """Send a heartbeat to the server, which resets the server's timeout for this worker."""


_adapter_classes: list[type[WsgiServerAdapter]] = []


def register_adapter_class(adapter_class: type[WsgiServerAdapter]) -> None:
    """Append `adapter_class` to the classes that `find_adapter_class` tests in order."""
    _adapter_classes.append(adapter_class)


def find_adapter_class() -> type[WsgiServerAdapter]:
    """Return the first registered adapter class whose `is_detected()` is true, or else `WsgiServerAdapter`."""
    for adapter_class in _adapter_classes:
        if adapter_class.is_detected():
            return adapter_class
    return WsgiServerAdapter


def is_under_gevent() -> bool:
    """Return whether gevent or eventlet has monkey-patched the `socket` module."""
    return socket.socket.__module__ != "socket"


def _create_adapter() -> WsgiServerAdapter:
    adapter_class = find_adapter_class()
    return adapter_class()


wsgi_server = PerProcess(_create_adapter)
