"""A fuzzer for the parsers, which requires `atheris`.

Usage: `python -m tests.stress.fuzz -max_total_time=300 -timeout=2`.

`sse_chat` is imported only inside functions, so that `main` can instrument its first import.
"""

import json
import re
import socket
import sys
import tempfile
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

# The first byte of an input selects the fuzz target. Any other value selects `check_response`.
_UI_MESSAGES_SELECTOR = b"\xf0"
_PEER_PROTOCOL_SELECTOR = b"\xf1"
_RATE_LIMIT_HEADERS_SELECTOR = b"\xf2"
_PARTIAL_JSON_SELECTOR = b"\xf3"

# The bits of the first byte of an input for `check_response`.
_PROTOCOL_INDEX_MASK = 0b0111
_THINK_TAGS_FLAG = 0b1000

_SEED_SPLIT_OFFSET = 9
_MAX_SOCKET_INPUT_BYTES = 60_000
_PARTIAL_JSON_DELTA_LENGTH = 7

_TOOL_PART = {"type": "tool-f", "toolCallId": "1", "state": "output-available", "input": {"a": 1}, "output": [1]}
_DYNAMIC_TOOL_PART = {**_TOOL_PART, "type": "dynamic-tool", "toolName": "g"}
_PDF_PART = {"type": "file", "mediaType": "application/pdf", "url": "data:application/pdf;base64,AAAA", "filename": "a"}
_IMAGE_PART = {**_PDF_PART, "mediaType": "image/png", "url": "data:image/png;base64,AAAA"}
_TEXT_PART = {"type": "text", "text": "a"}
UI_MESSAGES = [
    {"role": "user", "parts": [_TEXT_PART, _PDF_PART, _IMAGE_PART]},
    {"role": "assistant", "parts": [_TEXT_PART, _TOOL_PART, {"type": "step-start"}, _DYNAMIC_TOOL_PART]},
    {"role": "user", "parts": [_TEXT_PART]},
]
_NON_TERMINAL_EVENTS = [
    'thinking {"text":"t"}',
    'content {"text":"a"}',
    'data {"name":"n","data":1}',
    'tool_call {"id":"1","name":"f","arguments":"{}","runs_on_server":true}',
    'tool_result {"id":"1","name":"f","output":1,"is_error":false}',
]
_TERMINAL_EVENTS = [
    'done {"finish_reason":"stop","usage":{"total_tokens":1},"citations":[{"url":"u","title":"t"}]}',
    'cancelled {"reason":"stop"}',
    'error {"kind":"ChatError"}',
    "done {}",
]
_TERMINAL_EVENT_PATTERN_BY_FORMAT = {
    "sse": rb"event: (done|cancelled|error)\n",
    "ai-sdk": rb"data: \[DONE\]\n\n$",
}


def run_fuzz_target(data):
    """Run the fuzz target that the first byte of `data` selects."""
    target_by_selector = {
        _UI_MESSAGES_SELECTOR: check_ui_messages,
        _PEER_PROTOCOL_SELECTOR: check_peer_protocol,
        _RATE_LIMIT_HEADERS_SELECTOR: check_rate_limit_headers,
        _PARTIAL_JSON_SELECTOR: check_partial_json,
    }
    if target := target_by_selector.get(data[:1]):
        target(data[1:])
    else:
        check_response(data)


def check_ui_messages(data):
    """Check that converting the JSON in `data` to a request of each protocol raises no exception except ConfigError."""
    from sse_chat import ConfigError
    from sse_chat._types.request import build_request
    from sse_chat.wsgi import from_ui_messages

    try:
        ui_messages = json.loads(data)
    except ValueError, RecursionError:
        return
    for provider in _get_providers():
        with suppress(ConfigError):
            provider.prepare_and_build_request(build_request(from_ui_messages(ui_messages), {}), True)


@cache
def _get_providers():
    from ..support.offline import PROVIDER_BY_PATH

    return [
        provider_class("m", api_key="k", base_url="http://127.0.0.1:9") for provider_class in PROVIDER_BY_PATH.values()
    ]


@contextmanager
def _open_input_socket(data):
    """Yield a socket that receives `data`, truncated to `_MAX_SOCKET_INPUT_BYTES`, and then EOF."""
    local_socket, peer_socket = socket.socketpair()
    with local_socket, peer_socket:
        peer_socket.sendall(data[:_MAX_SOCKET_INPUT_BYTES])
        peer_socket.shutdown(socket.SHUT_WR)
        yield local_socket


def check_peer_protocol(data):
    """Parse `data` as a request and as a response from a peer worker, and check that a relay sends a terminal event."""
    from sse_chat import UnknownStreamError
    from sse_chat.wsgi import _peers
    from sse_chat.wsgi._formats import DEFAULT_VISIBLE_EVENTS, create_renderer
    from sse_chat.wsgi._memory_store import StreamRegistry
    from sse_chat.wsgi._relay import LogRelay

    with _open_input_socket(data) as sock:
        _peers.handle_peer_request(sock, StreamRegistry(1))
    with _open_input_socket(data) as sock:
        _peers.send_find_request(sock, "key")
    for format_name, terminal_event_pattern in _TERMINAL_EVENT_PATTERN_BY_FORMAT.items():
        # The prefix is the event count of the response, which makes `start` read up to the terminal event or EOF.
        with _open_input_socket(b"99999" + data) as sock, suppress(UnknownStreamError):
            watcher = _peers.LogReplica(sock, lambda: None).start_replication("id", "")
            renderer, _ = create_renderer(format_name, [*DEFAULT_VISIBLE_EVENTS, "tool_result"], "m")
            relay = LogRelay(watcher, 0, renderer, 0)
            body = b"".join(iter(relay.read_output, b""))
            assert re.search(terminal_event_pattern, body)
            assert relay.is_finished


def check_rate_limit_headers(data):
    """Check that the header lines in `data` never delay a request by more than 120 seconds."""
    from sse_chat._limits.rate_limit_headers import ZERO_COST, RequestCost, parse_rate_limit_headers

    headers = {}
    for line in data.decode("latin-1").splitlines():
        name, _, value = line.partition(": ")
        headers[name] = value
    for status in parse_rate_limit_headers(headers, 0).values():
        assert status.compute_delay(RequestCost(1, 50, 90), ZERO_COST, 0, 0, refills_gradually=True) <= 120


def check_partial_json(data):
    """Check that parsing `data` incrementally raises no exception."""
    from sse_chat._executor.partial_json import PartialJson

    parser = PartialJson()
    text = data.decode(errors="replace")
    for offset in range(0, len(text), _PARTIAL_JSON_DELTA_LENGTH):
        if parser.add_delta(text[offset : offset + _PARTIAL_JSON_DELTA_LENGTH]):
            list(parser.parse_value())


def check_response(data):
    """Check that the body in `data` decodes to the same result or ChatError regardless of the chunk boundaries.

    The first byte of `data` selects the protocol and enables think tags. The second byte determines the split offsets
    and the HTTP status. The remaining bytes are the body.
    """
    from sse_chat import ChatError, sse
    from sse_chat._framing.http_body import ChunkedBody, Inflater
    from sse_chat._framing.lenient_json import UNPARSEABLE, parse_lenient_json
    from sse_chat._protocols.error_classification import classify_vendor_error, parse_vendor_error
    from sse_chat._protocols.retry_after import parse_retry_after

    from ..support.offline import PROVIDER_BY_PATH, decode_response, split_body_at_offsets

    mode, split_offset = data[:2].ljust(2, b"\0")
    body = data[2:]
    paths = list(PROVIDER_BY_PATH)
    path = paths[(mode & _PROTOCOL_INDEX_MASK) % len(paths)]
    think_tags = bool(mode & _THINK_TAGS_FLAG)
    chunks = split_body_at_offsets(body, [split_offset, split_offset * 7])
    assert decode_response(path, chunks, think_tags=think_tags) == decode_response(path, [body], think_tags=think_tags)
    assert list(sse.decode(chunks)) == list(sse.decode([body]))

    chunked_body = ChunkedBody()
    inflater = Inflater("gzip")
    for chunk in filter(None, chunks):
        chunked_body.feed_bytes(chunk)
        with suppress(ChatError):
            inflater.feed_bytes(chunk)

    text = body.decode(errors="replace")
    payload = parse_lenient_json(body)
    headers = {"retry-after": text, "retry-after-ms": text}
    vendor_error = parse_vendor_error(400 + split_offset, text if payload is UNPARSEABLE else payload, headers)
    classify_vendor_error(vendor_error)
    parse_retry_after(vendor_error)


def iter_seed_inputs():
    """Yield the seed corpus, starting with a streaming and a non-streaming response for each protocol."""
    from sse_chat import Usage
    from sse_chat.testing import Thinking, Tool
    from sse_chat.testing._encoders import create_encoder

    from ..support.offline import PROVIDER_BY_PATH
    from ..support.response_bodies import BODIES_WITH_TEXT_AB, BODIES_WITH_TWO_CALLS, ERROR_CASES

    steps = [Thinking("t"), "<think>", "a", "b", Tool("f", {"a": 1})]
    usage = Usage(1, 2, 3)
    for protocol_index, path in enumerate(PROVIDER_BY_PATH):
        prefix = bytes([protocol_index, _SEED_SPLIT_OFFSET])
        encoder = create_encoder(path, "m", is_padded=True)
        deltas = [delta for step in steps for delta in encoder.encode_step(step)]
        yield prefix + b"".join(deltas) + encoder.encode_stream_end("stop", usage)
        yield prefix + encoder.encode_non_streaming_response("stop", usage)

    bodies = [
        *BODIES_WITH_TEXT_AB.values(),
        *BODIES_WITH_TWO_CALLS.values(),
        *(body for body, _, _ in ERROR_CASES.values()),
        "1\r\na\r\n0\r\n\r\n",
        "Wed, 21 Oct 2026 07:28:00 GMT",
    ]
    for body in bodies:
        yield bytes([0, _SEED_SPLIT_OFFSET]) + body.encode()

    yield _UI_MESSAGES_SELECTOR + json.dumps(UI_MESSAGES).encode()

    for line in (b"watch a-b c\n", b"cancel a-b \n", b"find k\n", b"12 a-b\n"):
        yield _PEER_PROTOCOL_SELECTOR + line
    for terminal_event in _TERMINAL_EVENTS:
        yield _PEER_PROTOCOL_SELECTOR + "\n".join(["", *_NON_TERMINAL_EVENTS, terminal_event, ""]).encode()

    for reset_time in ("1m2.5s", "7", "1900000000", "2030-01-01T00:00:00Z\ndate: Tue, 01 Jan 2030 00:00:00 GMT"):
        fields = {"limit": 100, "remaining": 3, "reset": reset_time}
        header_lines = [f"x-ratelimit-{name}-tokens: {value}" for name, value in fields.items()]
        yield _RATE_LIMIT_HEADERS_SELECTOR + "\n".join(header_lines).encode()

    yield _PARTIAL_JSON_SELECTOR + b'```json\n{"a": [1.5e3, "\\ud83d\\ude00", {"b": null}]}'


def run_fuzzer():
    import atheris

    with atheris.instrument_imports(include=["sse_chat"]):
        import sse_chat  # noqa: F401
    with tempfile.TemporaryDirectory() as corpus_directory:
        for index, seed_input in enumerate(iter_seed_inputs()):
            Path(corpus_directory, str(index)).write_bytes(seed_input)
        atheris.Setup([*sys.argv, corpus_directory], run_fuzz_target)
        atheris.Fuzz()


if __name__ == "__main__":
    run_fuzzer()
