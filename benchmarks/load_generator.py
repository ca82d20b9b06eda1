"""A TLS model server and the HTTP clients of a web service, on one epoll loop. Requires Linux.

The generator shares the machine with the service that it measures. Each token therefore costs one write of precomputed
bytes and at most one read, and the responses are parsed only after the load has ended.
"""

import heapq
import itertools
import select
import socket
import ssl
import time
from array import array
from contextlib import suppress

from sse_chat._bench.server import find_body_offset

_LISTEN_BACKLOG = 4096
_MAX_READ_BYTES = 65_536
_MAX_POLL_SECONDS = 0.1
# Send times are rounded to the resolution of the epoll timeout.
_TICK_SECONDS = 0.001


def create_listener():
    """Return a listening socket on a free loopback port. Its connections inherit `TCP_NODELAY`."""
    listener = socket.create_server(("127.0.0.1", 0), backlog=_LISTEN_BACKLOG)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class EventLoop:
    """A level-triggered epoll loop with timers. Times are from `time.monotonic()`."""

    def __init__(self):
        self._epoll = select.epoll()
        self._socket_by_fd = {}
        self._handler_by_fd = {}
        # A heap of (due time, sequence number, callback). The sequence number breaks ties.
        self._timers = []
        self._timer_sequence = itertools.count()

    def register_socket(self, sock, handler, events=select.EPOLLIN):
        """Call `handler()` whenever `sock` has one of `events`, in place of any previous handler of `sock`."""
        fd = sock.fileno()
        if fd in self._socket_by_fd:
            self._epoll.modify(fd, events)
        else:
            self._epoll.register(fd, events)
        self._socket_by_fd[fd] = sock
        self._handler_by_fd[fd] = handler

    def close_socket(self, sock):
        """Unregister and close `sock`, unless it is already closed."""
        if (fd := sock.fileno()) >= 0:
            self._epoll.unregister(fd)
            del self._socket_by_fd[fd], self._handler_by_fd[fd]
            sock.close()

    def call_at(self, due_time, callback):
        """Call `callback()` at `due_time`."""
        heapq.heappush(self._timers, (due_time, next(self._timer_sequence), callback))

    def run_until(self, is_finished, timeout):
        """Run timers and socket handlers until `is_finished()` is true, or for at most `timeout` seconds."""
        timers = self._timers
        handler_by_fd = self._handler_by_fd
        deadline = time.monotonic() + timeout
        while not is_finished() and (now := time.monotonic()) < deadline:
            while timers and timers[0][0] <= now:
                _, _, callback = heapq.heappop(timers)
                callback()
            poll_timeout = max(timers[0][0] - time.monotonic(), 0) if timers else _MAX_POLL_SECONDS
            for fd, _ in self._epoll.poll(poll_timeout):
                handler_by_fd[fd]()

    def close(self):
        """Close the registered sockets and the epoll descriptor."""
        for sock in self._socket_by_fd.values():
            sock.close()
        self._epoll.close()


class ModelServer:
    """A keep-alive HTTPS server on `loop`, which sends the same response to every request.

    Attributes:
        url: The base URL for a provider.
        segments: The bytes of the response. Segment n is sent n times `interval` seconds after the request.
        send_delays: For each segment after the first, the seconds from its due time until its batch was sent.
    """

    def __init__(self, loop, ssl_context, interval):
        self._loop = loop
        self._ssl_context = ssl_context
        self._interval_ticks = round(interval / _TICK_SECONDS)
        self._streams_by_tick = {}
        self._listener = create_listener()
        self._listener.setblocking(False)
        self.url = f"https://127.0.0.1:{self._listener.getsockname()[1]}/v1"
        self.segments = []
        self.send_delays = array("d")
        loop.register_socket(self._listener, self._accept_connection)

    def _accept_connection(self):
        with suppress(BlockingIOError, ConnectionError):
            plain_socket, _ = self._listener.accept()
            plain_socket.setblocking(False)
            # The first reads perform the handshake.
            sock = self._ssl_context.wrap_socket(plain_socket, server_side=True, do_handshake_on_connect=False)
            request = bytearray()
            self._loop.register_socket(sock, lambda: self._read_request(sock, request))

    def _read_request(self, sock, request):
        """Append the available bytes of `sock` to the buffer `request`, and respond if the request is complete."""
        try:
            data = sock.recv(_MAX_READ_BYTES)
            if not data:
                raise ConnectionResetError
            request += data
            if find_body_offset(request) is not None:
                request.clear()
                self._start_response(sock)
        except ssl.SSLWantReadError:
            pass
        except OSError:
            self._loop.close_socket(sock)

    def _start_response(self, sock):
        """Send the first of `segments` on `sock`, and schedule the others."""
        remaining_segments = iter(self.segments)
        sock.write(next(remaining_segments))
        current_tick = round(time.monotonic() / _TICK_SECONDS)
        self._schedule_streams(current_tick + self._interval_ticks, [(sock, remaining_segments)])

    def _schedule_streams(self, tick, streams):
        """Send the next segment of each of `streams` at `tick`. The streams of one tick share a timer."""
        if tick not in self._streams_by_tick:
            self._streams_by_tick[tick] = []
            self._loop.call_at(tick * _TICK_SECONDS, lambda: self._send_segments(tick))
        self._streams_by_tick[tick] += streams

    def _send_segments(self, tick):
        """Send the next segment of each stream that is due at `tick`, and reschedule the streams that had one."""
        open_streams = []
        for stream in self._streams_by_tick.pop(tick):
            sock, remaining_segments = stream
            try:
                sock.write(next(remaining_segments))
            except StopIteration:
                continue
            except OSError, ValueError:
                # The socket is closed, or its send buffer is full. The client then counts the stream as failed.
                self._loop.close_socket(sock)
                continue
            open_streams.append(stream)
        if open_streams:
            self.send_delays.extend([time.monotonic() - tick * _TICK_SECONDS] * len(open_streams))
            self._schedule_streams(tick + self._interval_ticks, open_streams)


class RecordedRequest:
    """A request for `path` on the loopback `port`, which starts immediately on `loop`.

    The method is GET, or POST if `json_body` is set, which must be bytes that fit in the socket's send buffer.
    `on_close(request)` is called when the connection has closed or failed.

    Attributes:
        start_time: The time at which the connection was initiated.
        chunks: The bytes of each read, including the HTTP framing.
        chunk_times: The time of each read.
    """

    def __init__(self, loop, port, path, on_close, json_body=b""):
        self.start_time = time.monotonic()
        self.chunks = []
        self.chunk_times = array("d")
        self._loop = loop
        head = f"{'POST' if json_body else 'GET'} {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
        if json_body:
            head += f"Content-Type: application/json\r\nContent-Length: {len(json_body)}\r\n"
        self._request_bytes = f"{head}\r\n".encode() + json_body
        self._on_close = on_close
        self._sock = socket.socket()
        self._sock.setblocking(False)
        self._sock.connect_ex(("127.0.0.1", port))
        loop.register_socket(self._sock, self._send_request, select.EPOLLOUT)

    def _send_request(self):
        # After a connection error, the first read also fails, and closes the socket.
        with suppress(OSError):
            self._sock.send(self._request_bytes)
        self._loop.register_socket(self._sock, self._read_chunk)

    def _read_chunk(self):
        try:
            chunk = self._sock.recv(_MAX_READ_BYTES)
        except BlockingIOError:
            return
        except OSError:
            chunk = b""
        if chunk:
            self.chunks.append(chunk)
            self.chunk_times.append(time.monotonic())
        else:
            self._loop.close_socket(self._sock)
            self._on_close(self)
