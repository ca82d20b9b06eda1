"""The per-process state of a `MachineStore`: its streams, and the server that makes them available to peers.

A peer is another process of the same application on this machine.
"""

import os
import time
import weakref
from contextlib import suppress
from pathlib import Path

from .._concurrency.background_loop import BackgroundLoop
from .._concurrency.descriptors import descriptor_budget, is_descriptor_shortage
from .._concurrency.locks import create_lock
from .._concurrency.log import log
from .._concurrency.per_process import close_in_child_processes
from .._concurrency.shutdown import shutdown_coordinator
from .._concurrency.wsgi_server import wsgi_server
from .._types.exceptions import BusyError
from . import _socket_directory
from ._event_log import EventLog
from ._memory_store import FinishedStream, StreamRegistry, generate_process_tag
from ._peers import handle_peer_request
from ._standby import is_process_running, start_standby
from ._store import LocalStream
from ._transfer import send_streams

_POLL_INTERVAL = 0.5
"""Seconds between checks that the listener is still needed and its file still exists, and between retries."""
_TRANSFER_TIMEOUT = 2.0
"""Seconds that an exiting worker waits for each response from a peer."""


class MachineWorker:
    """The streams of one process, and a Unix socket server that serves them to peers while `registry` is not empty.

    A dedicated thread accepts the connections, because the peer's request thread is blocked until it gets a response.

    Args:
        app_id: The id that all processes of the application share.
        max_bytes: The memory limit for finished streams.
        server_pid: The pid of the master process that replaces this worker when it exits, or None.
    """

    def __init__(self, app_id: str, max_bytes: int, server_pid: int | None) -> None:
        self.app_id = app_id
        self.process_tag = generate_process_tag()
        self.registry = StreamRegistry(max_bytes)
        self.replica_logs: weakref.WeakValueDictionary[tuple[str, str], EventLog] = weakref.WeakValueDictionary()
        """The log replicas of streams that peers store, keyed by `(stream_id, owner)`."""
        self._max_bytes = max_bytes
        self._server_pid = server_pid
        self._lock = create_lock()  # guards _listener, _is_exiting, and adding a stream
        self._listener: _PeerListener | None = None
        self._socket_directory: Path | None = None
        self._has_logged_listen_error = False
        self._is_exiting = False
        self._accept_loop = BackgroundLoop("hub", self._serve_next_request)

    def add_stream(self, stream: LocalStream) -> str:
        with self._lock:
            self._start_serving()
            return self.registry.add_stream(stream, self.process_tag)

    def adopt_streams(self, streams: list[FinishedStream]) -> bool:
        """Store the `streams` of an exiting process and return True, or return False if `_is_exiting` is set."""
        with self._lock:
            if self._is_exiting:
                return False
            self._start_serving()
            self.registry.import_finished_streams(streams)
            return True

    def transfer_streams(self) -> None:
        """Send the unexpired finished streams to a peer or a standby process. Call this at exit, after the drain."""
        with self._lock:
            if self._is_exiting:
                return
            self._is_exiting = True
        streams = self.registry.export_finished_streams()
        if not streams:
            return
        try:
            for peer_tag in self.list_peer_tags():
                if self._send_to_peer(peer_tag, streams):
                    return
            if (
                self._server_pid is None
                or wsgi_server.get().was_interrupted
                or not is_process_running(self._server_pid)
            ):
                return
            if not start_standby(self.app_id, self._max_bytes, self._server_pid, streams):
                raise ConnectionError("the standby process did not accept the streams")
        except OSError as error:
            log.warning("exiting: could not transfer %d finished streams: %s", len(streams), error)

    def list_peer_tags(self) -> set[str]:
        """Return the process tags of the peers that have a socket directory."""
        try:
            return _socket_directory.list_process_tags(self.app_id) - {self.process_tag}
        except OSError:  # there is no temporary directory
            return set()

    def _send_to_peer(self, peer_tag: str, streams: list[FinishedStream]) -> bool:
        try:
            directory = _socket_directory.get_directory_path(self.app_id, peer_tag)
            with _socket_directory.connect_socket(directory, _TRANSFER_TIMEOUT) as sock:
                return send_streams(sock, streams)
        except OSError:
            return False

    def _start_serving(self) -> None:
        if os.name == "posix" and self._listener is None:
            shutdown_coordinator.get().post_drain_callbacks.add(self.transfer_streams)
            self._socket_directory = None
            self._open_listener()

    def _serve_next_request(self) -> bool:
        """Wait up to `_POLL_INTERVAL` (0.5 s) for a connection, and serve its request.

        Return False, which stops the thread, if `_listener` is None and `registry` has no streams.
        """
        with self._lock:
            if self._listener is None and not self.registry.streams:
                shutdown_coordinator.get().post_drain_callbacks.discard(self.transfer_streams)
                return False
            if self._listener is None:
                self._open_listener()
            listener = self._listener
        if listener is None:
            time.sleep(_POLL_INTERVAL)
            return True
        self._accept_connection(listener)
        if not self.registry.streams or listener.was_socket_file_removed():
            with self._lock:
                self._listener = None
                listener.close()
                if self.registry.streams:
                    self._open_listener()
        return True

    def _accept_connection(self, listener: _PeerListener) -> None:
        try:
            with suppress(TimeoutError):
                peer_socket, _ = listener.sock.accept()
                handle_peer_request(peer_socket, self.registry, self.adopt_streams)
        except OSError as error:
            if is_descriptor_shortage(error):
                descriptor_budget.get().log_shortage("requests from other workers must wait")
            time.sleep(_POLL_INTERVAL)

    def _open_listener(self) -> None:
        """Start the accept thread and create `_listener`. Log a warning on the first OSError or BusyError.

        After a failure, `_serve_next_request` retries while `registry` has streams.
        """
        try:
            self._accept_loop.ensure_running()
            if self._socket_directory is None:
                self._socket_directory = _socket_directory.get_directory_path(self.app_id, self.process_tag)
            self._listener = _PeerListener(self._socket_directory)
        except (OSError, BusyError) as error:
            if not self._has_logged_listen_error:
                self._has_logged_listen_error = True
                log.warning(
                    "Cannot listen on a Unix socket, so other workers cannot reach the streams of this worker; "
                    "set TMPDIR to a writable directory: %s",
                    error,
                )


class _PeerListener:
    """A listening Unix socket in `directory`. The directory is removed by `close`, or when the process exits."""

    def __init__(self, directory: Path) -> None:
        _socket_directory.remove_stale_directories(directory.parent)
        self.sock = _socket_directory.create_listening_socket(directory)
        self._socket_path = directory / _socket_directory.SOCKET_FILE_NAME
        self.sock.settimeout(_POLL_INTERVAL)
        self._next_check_time = 0.0
        self._remove_directory = weakref.finalize(self, _remove_directory_if_creator, directory, os.getpid())
        close_in_child_processes(self.sock)

    def was_socket_file_removed(self) -> bool:
        """Return whether `_socket_path` was deleted, for example by a temporary-file cleaner.

        The file is checked at most once per `_POLL_INTERVAL`. Between checks, the result is False.
        """
        now = time.monotonic()
        if now < self._next_check_time:
            return False
        self._next_check_time = now + _POLL_INTERVAL
        return not os.path.exists(self._socket_path)

    def close(self) -> None:
        self._remove_directory()
        self.sock.close()


def _remove_directory_if_creator(directory: Path, creator_pid: int) -> None:
    if os.getpid() == creator_pid:  # a forked child also runs the exit hooks of its parent
        _socket_directory.remove_directory(directory)
