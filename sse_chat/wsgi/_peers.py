"""The protocol between the workers of a `MachineStore`. Each Unix socket connection carries one request.

    Request              Response
    watch <id> <owner>   The current event count, then one line per event, up to the terminal event
    cancel <id> <owner>  1 if the stream was running, otherwise 0
    find <key>           The start time of the newest running stream with that key, a space, and its id
    adopt                "ready"; the exchange continues as _transfer.py describes

The response to any request may also be "unknown".

Workers of two releases run together during a deploy, so add a new command instead of changing an existing one.
"""

import re
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Literal

from .._concurrency.locks import create_lock
from .._concurrency.selector_loop import SocketHandler, selector_loop
from .._types.exceptions import BusyError, NetworkError, UnknownStreamError
from ._event_log import EventLog, Watcher
from ._events import EventSplitter, encode_lines
from ._memory_store import RunningStream, StreamRegistry
from ._relay import LogRelay
from ._socket_writer import SocketWriter
from ._store import build_unknown_stream_error
from ._transfer import AdoptStreams, receive_streams

PEER_TIMEOUT = 5.0
"""The socket timeout of the worker that sends a request, in seconds."""
_REQUEST_READ_TIMEOUT = 3.0
"""The socket timeout of the worker that serves a request, in seconds."""
_MAX_LINE_BYTES = 256
_MAX_NUMBER_DIGITS = 15
_RECEIVE_BUFFER_BYTES = 64 * 1024
_FIND_RESPONSE_PATTERN = re.compile(rb"([0-9]{1,20}) ([\w-]+)")


def handle_peer_request(
    sock: socket.socket, registry: StreamRegistry, adopt_streams: AdoptStreams | None = None
) -> None:
    """Read one request from the accepted connection `sock`, and respond to it. Takes ownership of `sock`.

    The `watch`, `cancel` and `find` requests look up streams in `registry`.

    An `adopt` request passes its streams to `adopt_streams`, or receives "unknown" if `adopt_streams` is None.

    This blocks only to read the request, which a peer sends immediately. A `SocketWriter` sends the events of a
    `watch` request asynchronously.
    """
    response = b"unknown\n"
    with suppress(OSError, BusyError):
        sock.settimeout(_REQUEST_READ_TIMEOUT)
        with suppress(UnknownStreamError):
            request_line, _ = _read_line(sock)
            match request_line.decode(errors="replace").split(" "):
                case ["watch", stream_id, owner]:
                    log = registry.get_stream(stream_id, owner).log
                    relay = LogRelay(log.watch(), last_event_number=0, render_events=encode_lines, drain_timeout=0)
                    SocketWriter(sock, relay, b"%d\n" % len(log.events)).start_writing()
                    return
                case ["cancel", stream_id, owner]:
                    was_running = registry.get_stream(stream_id, owner).stop(None)
                    response = b"1\n" if was_running else b"0\n"
                case ["find", key] if key:
                    if newest := registry.find_newest_running_stream(key):
                        response = b"%d %b\n" % (newest.started_at_microseconds, newest.stream_id.encode())
                case ["adopt"] if adopt_streams:
                    response = receive_streams(sock, adopt_streams)
        sock.send(response)
    sock.close()


def send_stream_request(
    sock: socket.socket, command: Literal["watch", "cancel"], stream_id: str, owner: str
) -> tuple[int, bytes]:
    """Send `command` for `stream_id` and `owner` on `sock`, and read the first line of the response.

    Return the number on that line, and any bytes received after it. Raises UnknownStreamError if the line is not a
    number of at most `_MAX_NUMBER_DIGITS` (15) digits, and OSError if `sock` fails or times out.
    """
    sock.sendall(f"{command} {stream_id} {owner}\n".encode())
    line, remainder = _read_line(sock)
    if not line.isdigit() or len(line) > _MAX_NUMBER_DIGITS:
        raise build_unknown_stream_error()
    return int(line), remainder


def send_find_request(sock: socket.socket, key: str) -> RunningStream | None:
    """Send a `find` request on `sock`, and return the peer's newest running stream with `key`, or None.

    Raises OSError if `sock` fails or times out.
    """
    sock.sendall(f"find {key}\n".encode())
    line, _ = _read_line(sock)
    if match := _FIND_RESPONSE_PATTERN.fullmatch(line):
        return RunningStream(int(match[1]), match[2].decode())
    return None


def _read_line(sock: socket.socket) -> tuple[bytes, bytes]:
    """Read from `sock`, and return the first line and any bytes received after it.

    Both are empty if EOF or `_MAX_LINE_BYTES` (256) is reached without a line break.
    """
    data = b""
    while b"\n" not in data and len(data) < _MAX_LINE_BYTES:
        chunk = sock.recv(_RECEIVE_BUFFER_BYTES)
        if not chunk:
            break
        data += chunk
    line, separator, remainder = data.partition(b"\n")
    if not separator:
        return b"", b""
    return line, remainder


class LogReplica(SocketHandler):
    """A replica of a peer's event log, which is updated from `sock` for as long as it has a watcher.

    `on_disconnect` is called if the peer closes the connection before the terminal event.
    """

    def __init__(self, sock: socket.socket, on_disconnect: Callable[[], object]) -> None:
        self.sock = sock
        self._on_disconnect = on_disconnect
        self.log = EventLog(on_unwatched=self.close)
        self._lock = create_lock()  # guards `sock`, because a closed descriptor may be reused for another connection
        self._splitter = EventSplitter()

    def start_replication(self, stream_id: str, owner: str) -> Watcher:
        """Send a `watch` request for `stream_id` and `owner`, and return the first watcher of `log`.

        Blocks until the existing events have arrived. The selector thread receives the later events. Raises
        UnknownStreamError if the peer has no such stream, OSError if `sock` fails or times out, and BusyError if the
        selector thread cannot be started.
        """
        watcher = self.log.watch()
        try:
            event_count, data = send_stream_request(self.sock, "watch", stream_id, owner)
            self._process_data(data)
            while len(self.log.events) < event_count and not self.log.ended:
                self._process_data(self.sock.recv(_RECEIVE_BUFFER_BYTES) or None)
            if not self.log.ended:
                self.sock.setblocking(False)
                selector_loop.get().register_handler(self)
        except BaseException:
            watcher.close()
            raise
        return watcher

    def handle_events(self, events: int) -> None:
        try:
            with self._lock:
                data = self.sock.recv(_RECEIVE_BUFFER_BYTES) or None
        except BlockingIOError:
            return
        except OSError:
            data = None
        self._process_data(data)

    def close(self) -> None:
        with self._lock:
            selector_loop.get().unregister_handler(self)
            self.sock.close()

    def _process_data(self, data: bytes | None) -> None:
        """Append the events in `data` to `log`, and close `sock` if `log` has ended.

        If `data` is None, the connection has ended, and `log` is marked as failed with a NetworkError.
        """
        if data is None:
            if self.sock.fileno() >= 0:  # otherwise this process closed the connection
                self._on_disconnect()
            self.log.fail(NetworkError("Lost the connection to the worker that was producing the stream"))
        else:
            self.log.extend(self._splitter.split_events(data))
        if self.log.ended:
            self.close()
