"""Tests of unbounded responses and decompression bombs in a process with limited memory."""

import gzip
import re

import pytest

from sse_chat.testing import Raw

from ..support.calls import STOP_EVENTS, build_raw_reply, encode_chunk, run_stream
from ..support.network import TcpServer
from ..support.programs import linux_only, run_python

UNBOUNDED_REPEAT_COUNT = 10**9
MEMORY_LIMITED_CLIENT_SCRIPT = """
import resource
import sys

import sse_chat

max_data_bytes = 600 << 20
resource.setrlimit(resource.RLIMIT_DATA, (max_data_bytes, max_data_bytes))
provider = sse_chat.providers.OpenAICompatible("m", base_url=sys.argv[1], retry=sse_chat.RetryPolicy(attempts=1))
try:
    provider.stream_chat("hi").result()
except sse_chat.ChatError as error:
    print(type(error).__name__, str(error)[:200])
"""


def build_unbounded_reply(text, prefix="", **reply_options):
    """Return a Reply that sends `prefix` and then repeats `text` indefinitely, in writes of at least 60 kB.

    `reply_options` are keyword arguments for `Reply`.
    """
    block = text * (1 + 60_000 // len(text))
    return build_raw_reply(prefix, Raw(block, UNBOUNDED_REPEAT_COUNT), **reply_options)


# Each value is a Reply and a pattern for the class name and the message of the expected error.
OVERSIZED_RESPONSE_CASES = {
    "unbounded line": (
        build_unbounded_reply("x", "data: "),
        "ProtocolError an event is larger than the limit of 16 MiB",
    ),
    "unbounded JSON document": (build_unbounded_reply("x", '{"a":"'), "ProtocolError .* limit of 64 MiB"),
    "unbounded multiline event": (
        build_unbounded_reply("data: " + "x" * 200 + "\n", 'data: {"a":\n'),
        "ProtocolError an event is larger",
    ),
    "repeated small events": (
        build_unbounded_reply('data: {"choices":[{"delta":{"content":"a"}}]}\n\n'),
        "ProtocolError the response is larger",
    ),
    "repeated large events": (
        build_unbounded_reply(encode_chunk("x" * 50_000)),
        "ProtocolError the response is larger",
    ),
    "repeated tool calls": (
        build_unbounded_reply(encode_chunk(tool_calls=[{"function": {"name": "f", "arguments": "{}"}}])),
        "ProtocolError the response is larger",
    ),
    "repeated spaces": (build_unbounded_reply(" "), "ProtocolError an event is larger"),
    "repeated newlines": (build_unbounded_reply("\n"), "ProtocolError the data received without output"),
    "repeated whitespace lines": (build_unbounded_reply(" \n"), "ProtocolError the data received without output"),
    "repeated heartbeats": (build_unbounded_reply(": ping\n\n"), "ProtocolError the data received without output"),
    "gzip bomb": (
        build_raw_reply(Raw(gzip.compress(b"x" * 50_000_000), 100), headers={"Content-Encoding": "gzip"}),
        "ProtocolError an event",
    ),
    "deeply nested payload": (
        build_raw_reply('data: {"a":' + "[" * 1_000_000 + "\n\n" + encode_chunk("a") + STOP_EVENTS),
        "MalformedError",
    ),
    "deeply nested error body": (build_raw_reply("[" * 60_000, status=500), "ServerError"),
    "unbounded error body": (build_unbounded_reply("x", status=500), "ServerError"),
}


@linux_only
@pytest.mark.parametrize(("reply", "expected_pattern"), OVERSIZED_RESPONSE_CASES.values(), ids=OVERSIZED_RESPONSE_CASES)
def test_stream_chat_with_oversized_response_raises_chat_error_within_memory_limit(serve, reply, expected_pattern):
    output = run_python(MEMORY_LIMITED_CLIENT_SCRIPT, serve(reply).url)
    assert re.match(expected_pattern, output)


@linux_only
@pytest.mark.parametrize("repeated_bytes", [b"X-More: 1\r\n", b"x"], ids=["header count", "header length"])
def test_stream_chat_with_oversized_headers_raises_network_error(repeated_bytes):
    def send_oversized_headers(sock):
        sock.sendall(b"HTTP/1.1 200 OK\r\n" + repeated_bytes * 1_000_000)

    with TcpServer(send_oversized_headers) as server:
        output = run_python(MEMORY_LIMITED_CLIENT_SCRIPT, f"http://127.0.0.1:{server.port}")
    assert output.startswith("NetworkError")


def test_provider_with_large_response_below_size_limits_returns_complete_content(serve):
    streaming_result, _ = run_stream(serve("x" * 15_000_000).provider())
    assert len(streaming_result.content) == 15_000_000

    non_streaming_result = serve("x" * 20_000_000).provider().chat("hi")
    assert len(non_streaming_result.content) == 20_000_000
