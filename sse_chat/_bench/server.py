"""The load server, which streams cached responses from one thread.

`FakeServer` starts a thread for each connection, so under load it would be the bottleneck of the measurement.
When run as a module, the server prints its port and serves until its standard input is closed.
"""

import functools
import heapq
import itertools
import os
import re
import selectors
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import ClassVar, NoReturn

from .processes import raise_open_file_limit
from .renderer import ResponseRenderer
from .workload import Workload

RESPONSE_CACHE_SIZE = 8

_LISTEN_BACKLOG = 8192
_MAX_BYTES_PER_SOCKET_CALL = 256 * 1024
# The selector is polled again after this many timers, so that a backlog of timers does not starve the sockets.
_MAX_TIMERS_PER_ITERATION = 200
_HEAD_TERMINATOR = b"\r\n\r\n"
_CONTENT_LENGTH_PATTERN = re.compile(rb"(?i)content-length: *(\d+)")


@functools.lru_cache(maxsize=RESPONSE_CACHE_SIZE)
def _render_response(path: str) -> tuple[Workload, list[bytes]]:
    """Return the workload that `path` encodes, and the segments of its response."""
    workload = Workload.parse_path(path)
    return workload, ResponseRenderer(path, workload).render_stream()


class Connection:
    """The state of one client connection and of its current response."""

    def __init__(self, sock: socket.socket, workload: Workload) -> None:
        self.sock = sock
        self.receive_buffer = bytearray()
        self.send_buffer = memoryview(b"")
        self.workload = workload
        self.response_segments: list[bytes] = []
        self.next_segment_index = 0
        self.response_start_time = 0.0
        self.is_closed = False


class LoadServer:
    """A non-blocking HTTP server on a loopback port. The benchmarks subclass it to add TLS and other responses."""

    _default_workload: ClassVar[Workload] = Workload()
    """The initial `Connection.workload`, which applies until the first request on the connection."""
    _would_block_errors: ClassVar[tuple[type[OSError], ...]] = (BlockingIOError,)

    def __init__(self) -> None:
        self.listener = socket.create_server(("127.0.0.1", 0), backlog=_LISTEN_BACKLOG)
        self.listener.setblocking(False)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self.listener, selectors.EVENT_READ)
        # A heap of (send time, sequence number, connection). The sequence number breaks ties.
        self._timers: list[tuple[float, int, Connection]] = []
        self._timer_sequence = itertools.count()

    def serve_forever(self) -> NoReturn:
        """Run the event loop in the current thread."""
        timers = self._timers
        while True:
            timeout = timers[0][0] - time.monotonic() if timers else None
            for key, events in self._selector.select(timeout):
                if key.data is None:
                    self._accept_pending_connections()
                elif events & selectors.EVENT_READ:
                    self._read_request(key.data)
                else:
                    self._write_data(key.data, b"")
            now = time.monotonic()
            for _ in range(_MAX_TIMERS_PER_ITERATION):
                if not timers or timers[0][0] > now:
                    break
                _, _, connection = heapq.heappop(timers)
                self._send_scheduled_segments(connection, now)

    def _accept_pending_connections(self) -> None:
        """Accept connections until the listen queue is empty."""
        with suppress(OSError):
            while True:
                sock, _ = self.listener.accept()
                sock.setblocking(False)
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._register_socket(sock)

    def _register_socket(self, sock: socket.socket) -> None:
        self._selector.register(sock, selectors.EVENT_READ, Connection(sock, self._default_workload))

    def _read_request(self, connection: Connection) -> None:
        """Read the available bytes from `connection`, and handle the request if it is complete."""
        try:
            data = connection.sock.recv(_MAX_BYTES_PER_SOCKET_CALL)
            if not data:
                raise ConnectionResetError
            connection.receive_buffer += data
            request = connection.receive_buffer
            body_offset = find_body_offset(request)
            if body_offset is not None:
                connection.receive_buffer = bytearray()
                path = request[:body_offset].split(b" ", 2)[1].decode()
                self._handle_request(connection, path, request, body_offset)
        except self._would_block_errors:
            pass
        except OSError, ValueError, LookupError, AttributeError:
            # The client disconnected, or the request does not encode a workload.
            self._close_connection(connection)

    def _handle_request(self, connection: Connection, path: str, request: bytearray, body_offset: int) -> None:
        """Start sending the response for the workload that `path` encodes on `connection`.

        `request` and `body_offset` are unused here. A subclass can read the request body as `request[body_offset:]`.
        """
        workload, segments = _render_response(path)
        self._start_response(connection, workload, segments)

    def _start_response(self, connection: Connection, workload: Workload, segments: list[bytes]) -> None:
        """Send the first of `segments` on `connection`, and schedule the others `workload.interval` seconds apart."""
        connection.workload = workload
        connection.response_segments = segments
        connection.next_segment_index = 0
        connection.response_start_time = time.monotonic()
        self._send_scheduled_segments(connection, connection.response_start_time)

    def _send_scheduled_segments(self, connection: Connection, now: float) -> None:
        """Send each segment of `connection` that is scheduled at or before `now`, and set a timer for the next one.

        Overdue segments are sent together, so that a delay in the server does not lengthen the response.
        """
        if connection.is_closed:
            return
        interval = connection.workload.interval
        segments = connection.response_segments
        start_index = connection.next_segment_index
        if interval:
            elapsed_intervals = int((now - connection.response_start_time) / interval)
            end_index = max(start_index, elapsed_intervals) + 1
        else:
            end_index = len(segments)
        connection.next_segment_index = end_index
        if end_index < len(segments):
            next_send_time = connection.response_start_time + end_index * interval
            heapq.heappush(self._timers, (next_send_time, next(self._timer_sequence), connection))
        self._write_data(connection, b"".join(segments[start_index:end_index]))

    def _write_data(self, connection: Connection, data: bytes) -> None:
        """Append `data` to `connection.send_buffer`, and send until it is empty or the socket would block."""
        was_blocked = bool(connection.send_buffer)
        if data:
            connection.send_buffer = memoryview(bytes(connection.send_buffer) + data if was_blocked else data)
        try:
            while connection.send_buffer:
                sent_byte_count = connection.sock.send(connection.send_buffer[:_MAX_BYTES_PER_SOCKET_CALL])
                connection.send_buffer = connection.send_buffer[sent_byte_count:]
        except self._would_block_errors:
            pass
        except OSError:
            self._close_connection(connection)
            return
        is_blocked = bool(connection.send_buffer)
        if is_blocked != was_blocked:
            events = selectors.EVENT_READ | selectors.EVENT_WRITE if is_blocked else selectors.EVENT_READ
            self._selector.modify(connection.sock, events, connection)

    def _close_connection(self, connection: Connection) -> None:
        connection.is_closed = True
        self._selector.unregister(connection.sock)
        connection.sock.close()


def find_body_offset(request: bytearray) -> int | None:
    """Return the offset of the body in `request`, or None if the head or the body is incomplete."""
    terminator_offset = request.find(_HEAD_TERMINATOR)
    if terminator_offset < 0:
        return None
    body_offset = terminator_offset + len(_HEAD_TERMINATOR)
    match = _CONTENT_LENGTH_PATTERN.search(request, 0, body_offset)
    content_length = int(match[1]) if match else 0
    return body_offset if len(request) >= body_offset + content_length else None


def serve_until_stdin_closes(server: LoadServer) -> NoReturn:
    """Print the port of `server`, run the server until standard input is closed, and then exit the process."""
    raise_open_file_limit()
    print(server.listener.getsockname()[1], flush=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    sys.stdin.read()
    os._exit(0)


if __name__ == "__main__":
    serve_until_stdin_closes(LoadServer())
