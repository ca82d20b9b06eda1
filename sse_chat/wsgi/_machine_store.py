"""`MachineStore`, the default store. Each worker holds its streams in memory and serves them on a Unix socket."""

import os
import socket
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from .._concurrency.per_process import PerProcess
from .._concurrency.shutdown import shutdown_coordinator
from .._concurrency.wsgi_server import wsgi_server
from .._types.exceptions import NetworkError, UnknownStreamError
from .._types.size_limits import MIB
from .._types.validation import check_count, check_type
from . import _socket_directory
from ._event_log import EventLog, Watcher
from ._machine_worker import MachineWorker
from ._memory_store import parse_process_tag
from ._peers import PEER_TIMEOUT, LogReplica, handle_peer_request, send_find_request, send_stream_request
from ._standby import is_process_running
from ._store import LocalStream, Store

_UNREAD_STREAM_EXIT_DELAY = 2.0
"""Seconds that a worker delays its exit after a terminal event that no relay has read. A browser may be connecting."""
_SERVER_POLL_INTERVAL = 0.1
"""Seconds between the standby process's checks for remaining streams and for a running server."""
_MAX_SEARCH_PASSES = 3


class MachineStore(Store):
    """A store that lets any worker of one application on one machine relay or cancel any of its streams.

    Streams are held in memory and shared over Unix sockets, so no text is written to disk. An exiting worker transfers
    its unexpired streams to another process. On Windows, or without a writable temporary directory, a stream is
    available only in the process that started it.

    The methods implement `Store`, which documents their arguments and results. A request to another worker blocks
    the calling thread, with a socket timeout of 5 seconds.

    Args:
        name: A name for the store. Processes that pass the same name share their streams. By default, processes share
            them if the same module creates the store, and they run under a gunicorn or uWSGI server at the same
            address. Under other servers, that module must be the same file.
        max_bytes: The memory limit for the finished streams of one process (default 64 MiB). Above it, the oldest
            expire early.

    Raises:
        ConfigError: `name` is not a string, or `max_bytes` is not a positive integer.
    """

    def __init__(self, name: str | None = None, *, max_bytes: int = 64 * MIB) -> None:
        if name is not None:
            check_type("name", name, str, "a string")
        check_count("max_bytes", max_bytes)
        module_path = None
        if name is None:
            name, module_path = _socket_directory.get_caller_identity()
        self._worker = PerProcess(partial(_create_worker, name, module_path, max_bytes))

    def add(self, stream: LocalStream) -> str:
        """Register `stream`, start listening for other workers, and return the stream id. See `Store.add`."""
        return self._worker.get().add_stream(stream)

    def finish(self, stream_id: str) -> None:
        """Start the retention period of the stream `stream_id`. See `Store.finish`."""
        registry = self._worker.get().registry
        event_log = registry.streams[stream_id].log
        if event_log.events:
            was_read = partial(_was_read_or_freed, weakref.ref(event_log))
            shutdown_coordinator.get().delay_exit(_UNREAD_STREAM_EXIT_DELAY, can_exit=was_read)
        registry.finish_stream(stream_id)

    def watch(self, stream_id: str, owner: str) -> Watcher:
        """Return a watcher of the log of `stream_id`, if `owner` matches. See `Store.watch`.

        If another worker stores the stream, the watched log is a replica.
        """
        worker = self._worker.get()
        replica_key = (stream_id, owner)
        if replica_log := worker.replica_logs.get(replica_key):
            watcher = replica_log.try_watch()
            if watcher:
                return watcher

        def watch_in_process(process_tag: str) -> Watcher:
            if process_tag == worker.process_tag:
                return worker.registry.get_stream(stream_id, owner).log.watch()
            with _connect_to_peer(worker.app_id, process_tag) as (directory, sock):
                replica = LogReplica(sock, partial(_socket_directory.remove_directory_if_stale, directory))
                watcher = replica.start_replication(stream_id, owner)
            worker.replica_logs[replica_key] = watcher.log
            return watcher

        return _route_request(worker, stream_id, watch_in_process)

    def cancel(self, stream_id: str, owner: str) -> bool:
        """Cancel the stream `stream_id` if `owner` matches, and return whether it was running. See `Store.cancel`.

        If another worker stores the stream, the request is sent to that worker.
        """
        worker = self._worker.get()

        def cancel_stream_in_process(process_tag: str) -> bool:
            if process_tag == worker.process_tag:
                return worker.registry.get_stream(stream_id, owner).stop(None)
            with _connect_to_peer(worker.app_id, process_tag) as (_, sock), sock:
                running_flag, _ = send_stream_request(sock, "cancel", stream_id, owner)
                return running_flag != 0

        return _route_request(worker, stream_id, cancel_stream_in_process)

    def newest_running(self, key: str) -> str | None:
        """Query every worker, and return the id of the newest running stream with `key`, or None.

        See `Store.newest_running`.

        Raises:
            NetworkError: No stream was found, and a worker that may have one did not respond.
        """
        worker = self._worker.get()
        network_error = None
        matches = [worker.registry.find_newest_running_stream(key)]
        for peer_tag in worker.list_peer_tags():
            try:
                with suppress(UnknownStreamError), _connect_to_peer(worker.app_id, peer_tag) as (_, sock), sock:
                    matches.append(send_find_request(sock, key))
            except NetworkError as error:
                network_error = error
        newest = max(filter(None, matches), default=None)
        if newest:
            return newest.stream_id
        if network_error:
            raise network_error
        return None


def run_standby(app_id: str, max_bytes: str, server_pid: str) -> None:
    """Run the standby process for `app_id`, which serves the streams that it receives on standard input.

    The process stores up to `max_bytes` bytes of streams, until they expire or the process `server_pid` exits.

    `start_standby` imports this function by name in a new interpreter, and passes command-line arguments. During a
    deploy, the caller may be from the previous release.
    """
    worker = MachineWorker(app_id, int(max_bytes), int(server_pid))
    handle_peer_request(socket.socket(fileno=os.dup(sys.stdin.fileno())), worker.registry, worker.adopt_streams)
    while worker.registry.streams and is_process_running(int(server_pid)):
        time.sleep(_SERVER_POLL_INTERVAL)
    worker.transfer_streams()


def _create_worker(store_name: str, module_path: str | None, max_bytes: int) -> MachineWorker:
    app_id = _socket_directory.compute_app_id(store_name, module_path)
    server_pid = os.getppid() if wsgi_server.get().listen_addresses else None
    return MachineWorker(app_id, max_bytes, server_pid)


def _route_request[T](worker: MachineWorker, stream_id: str, send_request: Callable[[str], T]) -> T:
    """Call `send_request` with the tag of the process that stores the stream `stream_id`, and return its result.

    The process that started the stream is tried first. If that is a peer of `worker` and no longer stores the stream,
    `worker` and its other peers are searched up to `_MAX_SEARCH_PASSES` (3) times, because one of them may have adopted
    it. Raises UnknownStreamError if no process has the stream, or NetworkError if a process that may have it does not
    respond.
    """
    origin_tag = parse_process_tag(stream_id) or worker.process_tag
    try:
        return send_request(origin_tag)
    except UnknownStreamError as error:
        if origin_tag == worker.process_tag:
            raise
        unknown_stream_message = str(error)
    network_error_message = None
    searched_tags = None
    # A stream can move between two requests of a pass. Its previous process then exits, which changes the set of tags.
    for _ in range(_MAX_SEARCH_PASSES):
        peer_tags = worker.list_peer_tags() - {origin_tag}
        if peer_tags == searched_tags:
            break
        searched_tags = peer_tags
        for process_tag in (worker.process_tag, *peer_tags):
            try:
                with suppress(UnknownStreamError):
                    return send_request(process_tag)
            except NetworkError as error:
                network_error_message = str(error)
    if network_error_message:
        raise NetworkError(network_error_message)
    raise UnknownStreamError(unknown_stream_message)


def _was_read_or_freed(log_reference: weakref.ref[EventLog]) -> bool:
    event_log = log_reference()
    return event_log is None or event_log.was_read_to_end


@contextmanager
def _connect_to_peer(app_id: str, peer_tag: str) -> Iterator[tuple[Path, socket.socket]]:
    """Connect to the process `peer_tag` of the application `app_id`, and yield its socket directory and the socket.

    The caller must close the socket.

    An OSError from connecting or from the `with` block becomes UnknownStreamError if the peer no longer exists, and
    NetworkError otherwise.
    """
    try:
        if os.name != "posix":
            raise FileNotFoundError
        directory = _socket_directory.get_directory_path(app_id, peer_tag)
        yield directory, _socket_directory.connect_socket(directory, PEER_TIMEOUT)
    except FileNotFoundError, ConnectionError:
        raise UnknownStreamError(
            "The stream was started by another process, which has exited or belongs to another application or "
            "machine; for several machines, use StreamHub(RedisStore(url)) from sse_chat.redis"
        ) from None
    except OSError as error:
        raise NetworkError(f"The worker that has the stream did not respond: {error.strerror or error}") from None
