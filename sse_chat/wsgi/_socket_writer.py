"""Non-blocking output of a relay to the socket of a browser or another worker, without a dedicated thread."""

import math
import socket
import struct
import time
from contextlib import suppress

from .._concurrency.auto_reset_event import AutoResetEvent
from .._concurrency.locks import create_lock
from .._concurrency.log import log
from .._concurrency.selector_loop import READ, WRITE, SocketHandler, selector_loop
from .._concurrency.timers import Timer, timer_service
from .._types.size_limits import MIB
from ._relay import Relay

HEARTBEAT_COMMENT = b": heartbeat\n\n"
DEFAULT_STALL_TIMEOUT = 60.0  # seconds

_LAST_HTTP_CHUNK = b"0\r\n\r\n"
_BLOCKED_WRITE_CHECK_INTERVAL = 0.25
_CHECK_TIME_ROUNDING_FRACTION = 0.1
_RECEIVE_BUFFER_BYTES = 64 * 1024
_MAX_DISCARDED_BYTES = 16 * MIB
"""The maximum size of the input to read and discard. The only expected input is the remainder of a request body."""


class SocketWriter(SocketHandler):
    """A writer that copies the output of `relay` to `sock`.

    The thread that produces an event also writes it. The selector thread detects a disconnect, and resumes writing when
    a full socket becomes writable. The timer thread sends heartbeats.

    Args:
        sock: The connected socket.
        relay: The source of the output.
        initial_data: Bytes to send unchanged before the output of `relay`.
        is_chunked: Whether to apply HTTP chunked transfer encoding.
        heartbeat_interval: Seconds without a write after which an SSE comment is sent.
        stall_timeout: Seconds for which the socket may accept no data before the connection is closed.
        expects_trailing_data: Whether the connection stays open for `send_trailing_data` after `relay` has finished,
            until `finish_body` is called.
    """

    def __init__(
        self,
        sock: socket.socket,
        relay: Relay,
        initial_data: bytes,
        *,
        is_chunked: bool = False,
        heartbeat_interval: float = math.inf,
        stall_timeout: float = DEFAULT_STALL_TIMEOUT,
        expects_trailing_data: bool = False,
    ) -> None:
        self.sock = sock
        self._relay = relay
        self._selector_loop = selector_loop.get()
        self._is_chunked = is_chunked
        self._heartbeat_interval = heartbeat_interval
        self._stall_timeout = stall_timeout
        # Guards the attributes below, and `sock`, because a closed descriptor may be reused for another connection.
        self._lock = create_lock()
        self._unsent_data: bytes | memoryview = initial_data
        self._is_socket_full = False
        self._is_closed = False
        self._last_write_time = time.monotonic()
        self._discarded_bytes = 0
        self._expects_trailing_data = expects_trailing_data
        self._trailing_data = b""
        self._trailing_data_consumed = AutoResetEvent()
        self._idle_timer: Timer | None = None

    def start_writing(self) -> None:
        """Take ownership of `sock` and the relay, register with the selector loop, and write the pending output.

        Closes both and re-raises if configuring `sock` (OSError) or starting a thread (BusyError) fails.
        """
        try:
            with self._lock:
                self.sock.setblocking(False)
                self._set_reset_on_close(enabled=True)
                self._selector_loop.register_handler(self)
                self._idle_timer = timer_service.get().call_at(self._get_next_check_time(), self._check_idle_socket)
                self._relay.start_relaying(self._handle_relay_change)
                self._write_pending_output()
        except BaseException:
            self.close()
            raise

    def send_trailing_data(self, data: bytes) -> bool:
        """Queue `data` to be sent after the relay's output, and block until sending of `data` has begun.

        Return False if `sock` is closed, and True otherwise.
        """
        with self._lock:
            self._trailing_data = self._encode_chunk(data)
            self._write_pending_output()
        while self._trailing_data and not self._is_closed:
            self._trailing_data_consumed.wait()
        return not self._is_closed

    def finish_body(self, *, is_complete: bool) -> None:
        """Mark the end of the trailing data, so that `sock` is closed once the relay has finished.

        If `is_complete` is true and the body is chunked, `_LAST_HTTP_CHUNK` is sent before `sock` is closed.
        """
        with self._lock:
            self._expects_trailing_data = False
            self._trailing_data = _LAST_HTTP_CHUNK if self._is_chunked and is_complete else b""
            self._write_pending_output()

    def has_pending_output(self) -> bool:
        """Return whether `sock` is open, and either its send buffer is full or the relay has not finished."""
        return not self._is_closed and (self._is_socket_full or not self._relay.is_finished)

    def handle_events(self, events: int) -> None:
        with self._lock:
            if events & READ and not self._is_closed and self._discard_input():
                self.close()
            elif events & WRITE:
                self._write_pending_output()

    def _check_idle_socket(self, now: float) -> float:
        """Check the stall timeout and the heartbeat interval at the time `now`, and return the time of the next check.

        Close `sock` if it has accepted no data for `_stall_timeout` seconds while output is pending. Send a heartbeat
        if the unfinished relay has been idle for `_heartbeat_interval` seconds.
        """
        if now < (check_time := self._get_next_check_time()):
            return check_time
        with self._lock:
            # Trailing data may end in the middle of an event, which a heartbeat would corrupt.
            can_send_heartbeat = not (self._unsent_data or self._relay.is_finished)
            if can_send_heartbeat and now - self._last_write_time >= self._heartbeat_interval:
                self._unsent_data = self._encode_chunk(HEARTBEAT_COMMENT)
            # Write even to a full socket: a slow peer frees buffer space long before the kernel reports it as writable.
            self._write_pending_output()
            if self._is_socket_full and not self._is_closed and now - self._last_write_time > self._stall_timeout:
                log.info("Closing a relay whose client has read nothing for %g s (stall)", self._stall_timeout)
                self.close()
        check_time = self._get_next_check_time()
        return check_time if check_time > now else now + _BLOCKED_WRITE_CHECK_INTERVAL

    def _get_next_check_time(self) -> float:
        """Return the time at which a heartbeat or the stall timeout is next due.

        The time is rounded up, so that the timer thread wakes once for many sockets instead of once for each.
        """
        interval = min(self._heartbeat_interval, self._stall_timeout)
        check_time = self._last_write_time + interval
        return check_time + (-check_time % (interval * _CHECK_TIME_ROUNDING_FRACTION))

    def close(self) -> None:
        with self._lock:
            if self._is_closed:
                return
            self._is_closed = True
            self._unsent_data = b""
            if self._idle_timer:
                self._idle_timer.cancel()
            self._selector_loop.unregister_handler(self)
            self.sock.close()
        self._trailing_data_consumed.set()
        self._relay.close()

    def _handle_relay_change(self) -> None:
        with self._lock:
            if not self._is_socket_full:
                self._write_pending_output()

    def _write_pending_output(self) -> None:
        """Write the pending output until `sock` would block, and close `sock` after the end of the body.

        The caller must hold `_lock`.
        """
        data = self._unsent_data
        while not self._is_closed:
            if not data:
                data = self._read_next_output()
                if not data:
                    break
            try:
                sent_bytes = self.sock.send(data)
            except BlockingIOError:
                break
            except OSError:
                self.close()
                return
            self._last_write_time = time.monotonic()
            data = b"" if sent_bytes == len(data) else memoryview(data)[sent_bytes:]
        self._unsent_data = data
        is_socket_full = bool(data)
        if is_socket_full != self._is_socket_full:
            self._is_socket_full = is_socket_full
            self._selector_loop.modify_handler(self, READ | WRITE if is_socket_full else READ)
        if self._relay.is_finished and not (is_socket_full or self._expects_trailing_data or self._is_closed):
            self._close_gracefully()

    def _read_next_output(self) -> bytes:
        """Return the next output of the relay, followed by `_trailing_data` if the relay has finished."""
        data = self._encode_chunk(self._relay.read_output())
        if self._relay.is_finished:
            data += self._trailing_data
            self._trailing_data = b""
            self._trailing_data_consumed.set()
        return data

    def _encode_chunk(self, data: bytes) -> bytes:
        """Return `data` as an HTTP chunk, or unchanged if `data` is empty or `_is_chunked` is False."""
        if data and self._is_chunked:
            return b"%x\r\n%b\r\n" % (len(data), data)
        return data

    def _close_gracefully(self) -> None:
        with suppress(OSError):
            self._set_reset_on_close(enabled=False)
            self.sock.shutdown(socket.SHUT_WR)
        self._discard_input()  # closing with unread input would reset the connection, and lose the terminal event
        self.close()

    def _set_reset_on_close(self, *, enabled: bool) -> None:
        """Set whether closing `sock` resets the connection, by setting SO_LINGER to `enabled` with a timeout of 0.

        Until the terminal event is sent, any close must be a reset, even if the process is killed. A proxy may treat a
        normal close as a complete response.
        """
        linger = struct.pack("ii", 1 if enabled else 0, 0)
        self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)

    def _discard_input(self) -> bool:
        """Read and discard the available input of `sock`.

        Return True if the peer has disconnected or has sent more than `_MAX_DISCARDED_BYTES` (16 MiB).
        """
        try:
            while data := self.sock.recv(_RECEIVE_BUFFER_BYTES):
                if self._discarded_bytes >= _MAX_DISCARDED_BYTES:
                    break
                self._discarded_bytes += len(data)
        except BlockingIOError:
            return False
        except OSError:
            pass
        return True
