"""Adapters for gunicorn, uWSGI and the development servers. They import no server and replace no signal handler."""

import os
import signal
import sys
import threading
from contextlib import suppress
from typing import Any, override
from wsgiref.types import WSGIEnvironment
lazy import socket

from .._concurrency.pre_fork import ForkPreparer
from .._concurrency.wsgi_server import WsgiServerAdapter, is_under_gevent, register_adapter_class
from .uwsgi_fork import pre_fork_hook


class GunicornAdapter(WsgiServerAdapter):
    """The adapter for a gunicorn worker, and for a child process that the application has forked from one.

    Such a child reports the worker's `listen_addresses`, but must not act on the worker.
    """

    @classmethod
    @override
    def is_detected(cls) -> bool:
        return _find_gunicorn_worker() is not None

    def __init__(self) -> None:
        super().__init__()
        self._worker: Any = None
        self._has_received_quit_signal = False
        worker = _find_gunicorn_worker()
        if worker is None:
            return
        with suppress(OSError, AttributeError):  # the worker has already closed its sockets
            self.listen_addresses = sorted(map(_get_socket_address, worker.sockets))
        if worker.pid == os.getpid():
            self._worker = worker
            self.graceful_timeout = worker.cfg.graceful_timeout
            self._install_worker_hooks()

    @property
    @override
    def is_stopping(self) -> bool:
        # gunicorn waits for open requests before it exits, and that time is part of the drain.
        return self._worker is not None and not self._worker.alive

    @property
    @override
    def requires_heartbeat(self) -> bool:
        # The sync worker serves requests on the main thread, and notifies the arbiter only between them.
        return self._worker is not None and threading.current_thread() is threading.main_thread()

    @property
    @override
    def was_interrupted(self) -> bool:
        return self._has_received_quit_signal or super().was_interrupted

    @override
    def stop_listening(self) -> None:
        if self._worker:
            for listener in self._worker.sockets:
                listener.close()

    @override
    def send_worker_heartbeat(self) -> None:
        # gunicorn aborts a worker that sends no heartbeat for `timeout` seconds, even one that is draining.
        if self._worker:
            self._worker.notify()

    def _install_worker_hooks(self) -> None:
        """Wrap the `worker_int` hook to record SIGINT and SIGQUIT, and disable closing of the heartbeat file."""
        application_hook = self._worker.cfg.worker_int

        def record_quit_signal(worker: Any) -> None:
            self._has_received_quit_signal = True
            application_hook(worker)

        self._worker.cfg.set("worker_int", record_quit_signal)
        self._worker.tmp.close = lambda: None  # `notify` needs the file after the worker's main loop has returned


class UwsgiAdapter(WsgiServerAdapter):
    """The adapter for any uWSGI process: the master, a worker, a mule or a spooler."""

    handles_sigterm = True  # uWSGI installs its handler after it has loaded the application

    @classmethod
    @override
    def is_detected(cls) -> bool:
        return get_uwsgi_module() is not None

    @classmethod
    @override
    def stop_threads_before_fork(cls, preparer: ForkPreparer | None) -> None:
        uwsgi = get_uwsgi_module()
        # Mules and spoolers also have the worker id 0. Without --master, the process that loads the application forks.
        if uwsgi.worker_id() == 0 and uwsgi.masterpid() in (0, os.getpid()):
            pre_fork_hook.get().install_hook(preparer)

    def __init__(self) -> None:
        super().__init__()
        self.listen_addresses = sorted(map(_get_descriptor_address, get_uwsgi_module().sockets))


class DevelopmentServerAdapter(WsgiServerAdapter):
    """The adapter for Werkzeug's server and Django's `runserver`.

    This class applies to every process that has no other server, because a development server can start after the
    adapter has been created: a script may make a call before `app.run()`.
    """

    @property
    @override
    def was_interrupted(self) -> bool:
        # These servers catch KeyboardInterrupt, and Ctrl-C is the only way to stop them.
        is_werkzeug = "WERKZEUG_SERVER_FD" in os.environ
        is_runserver = "django.core.management.commands.runserver" in sys.modules and "runserver" in sys.argv
        return is_werkzeug or is_runserver or super().was_interrupted


def register_hooks() -> None:
    """Register the adapter classes. `DevelopmentServerAdapter` is last, because it applies to any process."""
    register_adapter_class(GunicornAdapter)
    register_adapter_class(UwsgiAdapter)
    register_adapter_class(DevelopmentServerAdapter)


def get_uwsgi_module() -> Any:
    """Return the `uwsgi` module that uWSGI provides to its processes, or None outside uWSGI."""
    module = sys.modules.get("uwsgi")
    return module if hasattr(module, "connection_fd") else None


def get_client_descriptor(environ: WSGIEnvironment) -> int | None:
    """Return the client socket's file descriptor for `environ`, if the server writes unencrypted HTTP/1 directly to it.

    Return None for TLS, HTTP/2 or an unknown server, under gevent, and on a system that is not POSIX.
    """
    if os.name != "posix" or is_under_gevent():
        return None
    if not environ.get("SERVER_PROTOCOL", "").startswith("HTTP/1."):
        return None
    if "uwsgi.version" in environ:
        uwsgi = get_uwsgi_module()
        if uwsgi:
            return int(uwsgi.connection_fd())
    sock = environ.get("gunicorn.socket") or environ.get("werkzeug.socket") or environ.get("sse_chat.socket")
    return sock.fileno() if type(sock) is socket.socket else None  # `isinstance` would also accept an SSLSocket


def _find_gunicorn_worker() -> Any:
    """Return gunicorn's `Worker` object, or None.

    An application can reach it only through the signal handlers, which are its bound methods.
    """
    base_module = sys.modules.get("gunicorn.workers.base")
    if base_module is None:
        return None
    worker = getattr(signal.getsignal(signal.SIGQUIT), "__self__", None)
    return worker if isinstance(worker, base_module.Worker) else None


def _get_socket_address(listener: Any) -> str:
    address = listener.getsockname()
    if isinstance(address, str):  # the path of a Unix socket, which may be relative
        return os.path.abspath(address)
    return str(address)


def _get_descriptor_address(descriptor: int) -> str:
    with socket.socket(fileno=os.dup(descriptor)) as listener:
        return _get_socket_address(listener)
