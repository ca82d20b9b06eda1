"""Tests of the parsing of HTTP status lines and headers from servers and proxies."""

import pytest

from sse_chat import TruncatedError
from sse_chat.providers import OpenAICompatible
from sse_chat.testing import Reply

from ...support.calls import NO_RETRY, encode_chunk, run_stream
from ...support.network import TcpServer

BODY = encode_chunk("a", "stop")
RESPONSE_PREFIX = "HTTP/1.1 200 OK\r\nX-Request-Id:  r1 \r\n"
# Each suffix consists of the last header, the blank line and the body.
CONTENT_LENGTH_SUFFIX = f"Content-Length: {len(BODY)}\r\n\r\n{BODY}"
CHUNKED_SUFFIX = f"transfer-encoding: Chunked\r\n\r\n{len(BODY):x}\r\n{BODY}\r\n0\r\n\r\n"


def stream_raw_response(response):
    """Stream from a server that sends the HTTP message `response` and disconnects. Return (result, error or None)."""

    def handle_connection(sock):
        sock.recv(65536)
        sock.sendall(response.encode())

    with TcpServer(handle_connection) as server:
        return run_stream(OpenAICompatible("m", base_url=f"http://127.0.0.1:{server.port}", retry=NO_RETRY))


VALID_RESPONSES = {
    "content-length": RESPONSE_PREFIX + CONTENT_LENGTH_SUFFIX,
    "chunked": RESPONSE_PREFIX + CHUNKED_SUFFIX.replace("Chunked", "chunked"),
    "connection close": RESPONSE_PREFIX + "Connection: close\r\n" + CONTENT_LENGTH_SUFFIX,
    "duplicate header": RESPONSE_PREFIX + "Set-Cookie: a\r\nSet-Cookie: b\r\n" + CONTENT_LENGTH_SUFFIX,
    "folded and non-ASCII headers": RESPONSE_PREFIX + "X-Folded: a\r\n b\r\nX-Wide: é\r\n" + CONTENT_LENGTH_SUFFIX,
    "chunked overrides content-length": RESPONSE_PREFIX + "Content-Length: 3\r\n" + CHUNKED_SUFFIX,
    "non-numeric content-length": RESPONSE_PREFIX + "Content-Length: lots\r\n\r\n" + BODY,
    "HTTP 1.0 with LF terminators": RESPONSE_PREFIX.replace("1.1", "1.0").replace("\r", "") + "\n" + BODY,
    "interim 100 response": "HTTP/1.1 100 Continue\r\n\r\n" + RESPONSE_PREFIX + CONTENT_LENGTH_SUFFIX,
}


@pytest.mark.parametrize("response", VALID_RESPONSES.values(), ids=VALID_RESPONSES)
def test_provider_with_any_valid_response_header_syntax_returns_content_and_request_id(response):
    result, error = stream_raw_response(response)
    assert error is None
    assert result.content == "a"
    assert result.request_id == "r1"


@pytest.mark.parametrize(
    "response",
    ["HTTP/1.1 204 No Content\r\n\r\n", RESPONSE_PREFIX + CONTENT_LENGTH_SUFFIX[:-30], RESPONSE_PREFIX],
    ids=["status 204", "truncated body", "truncated headers"],
)
def test_provider_with_incomplete_response_body_raises_truncated_error(response):
    _, error = stream_raw_response(response)
    assert type(error) is TruncatedError


def test_reply_with_custom_header_replaces_default_header_case_insensitively(serve):
    result = serve(Reply("a", headers={"content-type": "text/plain"})).provider().chat("hi")
    assert result.headers["content-type"] == "text/plain"
