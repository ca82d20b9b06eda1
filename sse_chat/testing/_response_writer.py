"""The writer that executes one scripted `Reply` on one connection."""

import socket
import struct

from .._http.sockets import is_readable
from ._encoders import Encoder
from ._script import Cut, Pause, Raw, Reply, Stall, Step, Thinking, Tool, Wait

_EVENT_POLL_INTERVAL_SECONDS = 0.002
_STALL_POLL_INTERVAL_SECONDS = 60
# SO_LINGER enabled with a timeout of 0 makes close() send a TCP reset.
_LINGER_RESET_ON_CLOSE = struct.pack("ii", 1, 0)
_LAST_CHUNK = b"0\r\n\r\n"


class ClientDisconnected(Exception):
    """Raised when the client closes the connection before the response is complete."""


class ResponseWriter:
    """The writer of one HTTP response. The response headers are sent with the first write to the body."""

    def __init__(self, sock: socket.socket, reply: Reply, encoder: Encoder, *, is_streaming: bool) -> None:
        self._socket = sock
        self._reply = reply
        self._encoder = encoder
        self._is_streaming = is_streaming
        self._has_sent_headers = False
        self._is_first_delta = True

    def write_response(self) -> bool:
        """Execute `_reply.steps`, and return whether the connection can be reused.

        Raises ClientDisconnected if the client closes the connection before the response is complete.
        """
        for step in self._reply.steps:
            if isinstance(step, Cut):
                if step.reset:
                    self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _LINGER_RESET_ON_CLOSE)
                return False
            self._execute_step(step)
        self._write_body(self._encode_final_data(), is_last=True)
        return self._reply.chunked

    def _execute_step(self, step: Step) -> None:
        match step:
            case Raw(data, repeat_count):
                for _ in range(repeat_count):
                    self._write_body(data.encode() if isinstance(data, str) else data)
            case Pause(seconds):
                self._sleep_while_connected(seconds)
            case Wait(event):
                while not event.wait(_EVENT_POLL_INTERVAL_SECONDS):
                    self._sleep_while_connected(0)
            case Stall(heartbeat_interval):
                self._stall_until_disconnected(heartbeat_interval)
            case _ if not isinstance(step, Cut):
                self._write_deltas(step)

    def _stall_until_disconnected(self, heartbeat_interval: float | None) -> None:
        while True:
            self._sleep_while_connected(heartbeat_interval or _STALL_POLL_INTERVAL_SECONDS)
            if heartbeat_interval:
                self._write_body(self._encoder.heartbeat if self._is_streaming else b"\n")

    def _write_deltas(self, step: str | Thinking | Tool) -> None:
        """Encode the deltas of `step`, and send them `_reply.interval` seconds apart.

        If `_is_streaming` is false, nothing is sent yet: the encoder retains the deltas for the non-streaming body.
        """
        for encoded_delta in self._encoder.encode_step(step):
            if not self._is_first_delta and self._reply.interval:
                self._sleep_while_connected(self._reply.interval)
            self._is_first_delta = False
            if self._is_streaming:
                self._write_body(encoded_delta)

    def _encode_final_data(self) -> bytes:
        """Return the terminal events of a streaming response, or the body of a non-streaming response."""
        reply = self._reply
        if not reply.finish_reason:
            return b""
        if self._is_streaming:
            return self._encoder.encode_stream_end(reply.finish_reason, reply.usage)
        return self._encoder.encode_non_streaming_response(reply.finish_reason, reply.usage)

    def _sleep_while_connected(self, seconds: float) -> None:
        """Block for `seconds`. Raises ClientDisconnected as soon as the client closes the connection."""
        # A client sends no data during a response, so a readable socket means that it has disconnected.
        if is_readable(self._socket, seconds):
            raise ClientDisconnected

    def _write_body(self, data: bytes, *, is_last: bool = False) -> None:
        if self._reply.chunked:
            if data:
                data = b"%x\r\n%b\r\n" % (len(data), data)
            if is_last:
                data += _LAST_CHUNK
        if not self._has_sent_headers:
            data = self._encode_headers() + data
            self._has_sent_headers = True
        try:
            self._socket.sendall(data)
        except OSError:
            raise ClientDisconnected from None

    def _encode_headers(self) -> bytes:
        """Return the status line, the header lines and the empty line that follows them."""
        headers = {"Content-Type": self._encoder.content_type if self._is_streaming else "application/json"}
        if self._reply.chunked:
            headers["Transfer-Encoding"] = "chunked"
        else:
            headers["Connection"] = "close"
        overridden_names = {name.lower() for name in self._reply.headers}
        headers = {name: value for name, value in headers.items() if name.lower() not in overridden_names}
        headers.update(self._reply.headers)
        status_line = f"HTTP/1.1 {self._reply.status} Scripted\r\n"
        header_lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        return f"{status_line}{header_lines}\r\n".encode()
