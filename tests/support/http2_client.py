"""A blocking HTTP/2 client that sends all its requests on one connection."""

import json
import socket
from dataclasses import dataclass, field

import h2.config
import h2.connection
import h2.errors
import h2.events

from sse_chat import sse

from .calls import TEST_TIMEOUT


@dataclass
class Http2Response:
    """The headers and the body that have been received on one HTTP/2 stream."""

    stream_id: int
    headers: dict = field(default_factory=dict)
    body: bytes = b""
    is_complete: bool = False

    def parse_events(self):
        """Return the server-sent events in `body`."""
        return list(sse.decode([self.body]))


class Http2Client:
    """A client that uses TLS with ALPN if `tls_context` is given, and otherwise cleartext with prior knowledge."""

    def __init__(self, port, tls_context=None):
        self.sock = socket.create_connection(("127.0.0.1", port), timeout=TEST_TIMEOUT)
        self.scheme = "https" if tls_context else "http"
        if tls_context:
            tls_context.set_alpn_protocols(["h2"])
            self.sock = tls_context.wrap_socket(self.sock, server_hostname="127.0.0.1")
        self.connection = h2.connection.H2Connection(h2.config.H2Configuration(header_encoding="utf-8"))
        self.connection.initiate_connection()
        self.responses = {}
        self.cookie_headers = []

    def close(self):
        """Close the socket without sending a GOAWAY frame."""
        self.sock.close()

    def queue_request(self, method, path, payload=None):
        """Queue a `method` request for `path` with `payload` as its JSON body, and return its Http2Response.

        The next `receive_until` sends the last frame of the request.
        """
        body = b"" if payload is None else json.dumps(payload).encode()
        stream_id = self.connection.get_next_available_stream_id()
        response = Http2Response(stream_id)
        self.responses[stream_id] = response
        headers = [(":method", method), (":path", path), (":scheme", self.scheme), (":authority", "localhost")]
        headers += [("content-type", "application/json"), ("content-length", str(len(body))), *self.cookie_headers]
        self.connection.send_headers(stream_id, headers, end_stream=not body)
        while body:
            self.receive_until(lambda: self.connection.local_flow_control_window(stream_id) != 0)
            window_size = self.connection.local_flow_control_window(stream_id)
            frame_size = min(window_size, self.connection.max_outbound_frame_size)
            self.connection.send_data(stream_id, body[:frame_size], end_stream=frame_size >= len(body))
            body = body[frame_size:]
        return response

    def post_json(self, path, payload=None):
        """POST `payload` as JSON to `path`, and return the parsed JSON response."""
        response = self.queue_request("POST", path, payload)
        self.receive_until(lambda: response.is_complete)
        return json.loads(response.body)

    def reset_stream(self, response):
        """Send RST_STREAM with the error code CANCEL on the stream of `response`."""
        self.connection.reset_stream(response.stream_id, error_code=h2.errors.ErrorCodes.CANCEL)
        self.sock.sendall(self.connection.data_to_send())

    def receive_until(self, predicate):
        """Send the queued frames, then process incoming frames until `predicate()` is truthy."""
        self.sock.sendall(self.connection.data_to_send())
        while not predicate():
            data = self.sock.recv(65536)
            assert data, "the server closed the connection"
            for event in self.connection.receive_data(data):
                self._handle_event(event)
            self.sock.sendall(self.connection.data_to_send())

    def _handle_event(self, event):
        """Update the response that the h2 `event` belongs to, and store any cookie that it sets."""
        match event:
            case h2.events.ResponseReceived():
                headers = dict(event.headers)
                self.responses[event.stream_id].headers = headers
                if "set-cookie" in headers:
                    self.cookie_headers = [("cookie", headers["set-cookie"].partition(";")[0])]
            case h2.events.DataReceived():
                self.responses[event.stream_id].body += event.data
                self.connection.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            case h2.events.StreamEnded():
                self.responses[event.stream_id].is_complete = True
