"""The load server of `sse-chat bench`, extended with the features that only the benchmarks use.

It serves every `BenchmarkWorkload`, with or without streaming. `GET /departures` returns the monotonic time at which
each client disconnected, keyed by the "label" field of its request body. With a command-line argument, the server uses
TLS, and writes its CA certificate to the path in that argument.
"""

import functools
import re
import ssl
import sys
import time
import zlib
from collections import deque
from pathlib import Path
from typing import override

import orjson

from sse_chat._bench.renderer import ResponseRenderer, encode_response_head
from sse_chat._bench.server import RESPONSE_CACHE_SIZE, LoadServer, serve_until_stdin_closes
from sse_chat.testing import Thinking, Tool
from sse_chat.testing._certificates import create_server_ssl_context
from sse_chat.testing._encoders import is_streaming_path

from .workload import CHARACTERS_PER_JSON_DELTA, BenchmarkWorkload

_STREAM_FIELD_PATTERN = re.compile(rb'"stream": ?true')
_LABEL_FIELD_PATTERN = re.compile(rb'"label": ?"(\w+)"')
# Only the end of a request is searched for the label, because a prompt can be several megabytes.
_LABEL_SEARCH_BYTES = 200
_MAX_RECORDED_DISCONNECTS = 10_000
# The placeholder and its replacement have the same length, so the size of the HTTP chunk stays valid.
_CLOCK_PLACEHOLDER = b"0" * 16
_CLOCK_FORMAT = b"%016.6f"
# The creation time that the encoders write into each chunk.
_ENCODER_TIMESTAMP = 1_700_000_000
_GZIP_WBITS = 31


def _encode_json_response(body):
    return encode_response_head("application/json", f"Content-Length: {len(body)}") + body


def _compress_deltas(deltas):
    """Return `deltas` as one gzip stream that is flushed after each delta."""
    compressor = zlib.compressobj(wbits=_GZIP_WBITS)
    compressed_deltas = [compressor.compress(delta) + compressor.flush(zlib.Z_SYNC_FLUSH) for delta in deltas]
    compressed_deltas[-1] += compressor.flush()
    return compressed_deltas


class BenchmarkRenderer(ResponseRenderer):
    """A renderer that supports the token types, envelopes and framings of `BenchmarkWorkload`."""

    def __init__(self, path, workload):
        super().__init__(path, workload, is_padded=workload.envelope == "padded")

    def render_non_streaming_response(self):
        """Return the non-streaming HTTP response as a list of one segment."""
        # The encoder builds the body from the steps that it has encoded.
        self._encode_deltas()
        return [_encode_json_response(self._encoder.encode_non_streaming_response("stop", self._usage))]

    @override
    def _build_steps(self):
        if self._workload.token_type == "clock":
            return [_CLOCK_PLACEHOLDER.decode()] * self._workload.token_count
        tokens = super()._build_steps()
        if self._workload.token_type == "tool":
            return [Tool("f", "".join(tokens), fragment=CHARACTERS_PER_JSON_DELTA)]
        if self._workload.token_type == "thinking":
            return [Thinking(token) for token in tokens]
        return tokens

    @override
    def _encode_deltas(self):
        deltas = super()._encode_deltas()
        if self._workload.envelope != "varying":
            return deltas
        return [
            delta.replace(b"%d" % _ENCODER_TIMESTAMP, b"%d" % (_ENCODER_TIMESTAMP + index))
            for index, delta in enumerate(deltas)
        ]

    @override
    def _frame_deltas(self, deltas):
        match self._workload.framing:
            case "close":
                return [encode_response_head(self._encoder.content_type, "Connection: close"), *deltas]
            case "crlf":
                return super()._frame_deltas([delta.replace(b"\n", b"\r\n") for delta in deltas])
            case "gzip":
                return super()._frame_deltas(_compress_deltas(deltas), "Content-Encoding: gzip")
            case _:
                return super()._frame_deltas(deltas)


@functools.lru_cache(maxsize=RESPONSE_CACHE_SIZE)
def _render_response(path, is_streaming):
    """Return the `BenchmarkWorkload` that `path` encodes, and the segments of its response.

    If `is_streaming` is false, the response is one segment with a JSON body.
    """
    workload = BenchmarkWorkload.parse_path(path)
    renderer = BenchmarkRenderer(path, workload)
    segments = renderer.render_stream() if is_streaming else renderer.render_non_streaming_response()
    return workload, segments


class BenchmarkServer(LoadServer):
    """A load server for `BenchmarkWorkload` requests, which uses TLS unless `ssl_context` is None."""

    _default_workload = BenchmarkWorkload()
    _would_block_errors = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)

    def __init__(self, ssl_context):
        super().__init__()
        self._ssl_context = ssl_context
        self._label_by_connection = {}
        self._disconnect_times = deque(maxlen=_MAX_RECORDED_DISCONNECTS)

    @override
    def _register_socket(self, sock):
        if self._ssl_context:
            sock = self._ssl_context.wrap_socket(sock, server_side=True, do_handshake_on_connect=False)
        super()._register_socket(sock)

    @override
    def _handle_request(self, connection, path, request, body_offset):
        if path == "/departures":
            self._write_data(connection, _encode_json_response(orjson.dumps(dict(self._disconnect_times))))
            return
        label_match = _LABEL_FIELD_PATTERN.search(request[-_LABEL_SEARCH_BYTES:])
        self._label_by_connection[connection] = label_match[1].decode() if label_match else None
        is_streaming = is_streaming_path(path) or _STREAM_FIELD_PATTERN.search(request, body_offset) is not None
        workload, segments = _render_response(path, is_streaming)
        self._start_response(connection, workload, segments)

    @override
    def _write_data(self, connection, data):
        workload = connection.workload
        if workload.token_type == "clock":
            data = data.replace(_CLOCK_PLACEHOLDER, _CLOCK_FORMAT % time.monotonic())
        super()._write_data(connection, data)
        if workload.framing == "close":
            has_remaining_segments = connection.next_segment_index < len(connection.response_segments)
            if not has_remaining_segments and not connection.send_buffer:
                self._close_connection(connection)

    @override
    def _close_connection(self, connection):
        label = self._label_by_connection.pop(connection, None)
        if label:
            self._disconnect_times.append((label, time.monotonic()))
        super()._close_connection(connection)


def run_load_server():
    ssl_context = create_server_ssl_context(Path(sys.argv[1])) if len(sys.argv) > 1 else None
    serve_until_stdin_closes(BenchmarkServer(ssl_context))


if __name__ == "__main__":
    run_load_server()
